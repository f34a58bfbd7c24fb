#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "parallel/communicator.hpp"
#include "perf/model/cost.hpp"

namespace rankwise {

/// The achieved rates of one operation category, on one GPU or on all cores of a host.
struct OperationRates {
  double overhead_seconds = 0;  ///< The fixed cost of each operation.
  double bytes_per_second = 0;
  double flops_per_second = 0;
};

/// All-reduce time as a function of message size, for one rank count and host count.
struct AllReduceCurve {
  struct Point {
    Index bytes = 0;
    double seconds = 0;
    bool is_noisy = false;  ///< It stayed slower than a larger message after it was measured again.
  };

  int rank_count = 2;
  int host_count = 1;
  std::vector<Point> points;  ///< At least two, in ascending order of `bytes`.

  /// Interpolates linearly between points, and extrapolates with the slope of the last two.
  double interpolate_seconds(Index bytes) const;
};

/// The quantized encodings that have their own GEMM rates. `fp4_e2m1` uses those of `int4`.
inline constexpr std::array kProfiledEncodings{WeightEncoding::fp8_e4m3, WeightEncoding::int8, WeightEncoding::int4};

/// The machine parameters that the cost model uses.
struct HardwareProfile {
  std::string name;
  std::string source;  ///< The provenance of the parameters.
  bool is_gpu = false;
  DType dtype = DType::bf16;  ///< The type for which the rates are valid.
  Index memory_bytes = 0;     ///< Free memory of one GPU, or of one host for CPU ranks.
  int devices_per_host = 1;   ///< GPUs, or CPU cores.
  /// Ranks are assigned to hosts in blocks of this size. If unset, all ranks run on one host of unlimited size.
  std::optional<int> ranks_per_host;
  OperationRates gemm;
  std::map<WeightEncoding, OperationRates> quantized_gemm;  ///< An absent encoding has the rates of `gemm`.
  OperationRates attention;
  OperationRates other;  ///< Its bandwidth applies to the activations of every category. It has no FLOP rate.
  std::vector<AllReduceCurve> all_reduce;  ///< Through NCCL, or MPI for CPU ranks.
  /// The direct all-reduce within one host. A curve ends at the largest message that it accepts for its rank count.
  std::vector<AllReduceCurve> direct_all_reduce;

  /// Returns the name and the source.
  std::string describe() const { return name + ": " + source; }
  /// Applies --all-reduce to later predictions. Throws if `kind` is `direct` and that cannot serve `max_tp_size`.
  void select_all_reduce(AllReduceKind kind, int max_tp_size);
  /// Returns true if small messages among `tp_size` ranks use the direct all-reduce.
  bool has_direct_all_reduce(int tp_size) const;

  int get_host_count(int tp_size) const;
  /// Returns the fraction of the profile's rates that one rank gets: CPU ranks divide their host's cores.
  double get_rate_fraction(int tp_size) const;
  Index get_memory_per_rank(int tp_size) const;

  /// Returns the time of an operation or a collective on one of `tp_size` ranks.
  double predict_seconds(const Cost& cost, int tp_size) const;
  /// Returns 0 for a single rank. Throws unless `has_all_reduce(tp_size)`.
  double predict_all_reduce_seconds(Index bytes, int tp_size) const;
  /// Returns true if the profile has a single-host or multi-host curve, whichever `tp_size` requires.
  bool has_all_reduce(int tp_size) const;
};

/// Loads a preset by name, or otherwise a file that `rankwise profile` wrote.
HardwareProfile load_profile(const std::string& preset_or_path);
/// Returns the JSON text of a profile file.
std::string serialize_profile(const HardwareProfile& profile);

/// Ignores case, spaces, hyphens and underscores, so that "RTX 4090" finds rtx4090.
std::optional<HardwareProfile> find_preset(std::string_view name);
/// Returns the names of the presets, separated by commas.
std::string list_preset_names();

}  // namespace rankwise
