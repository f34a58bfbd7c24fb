#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "kernels/backend.hpp"
#include "loader/quantization/quantized_weight.hpp"
#include "loader/weight_source.hpp"
#include "parallel/rank.hpp"

namespace rankwise {

/// Maps a row of a local weight to its row on the device. Layers use it to interleave rows that an epilogue combines.
using RowOrder = std::function<Index(Index row)>;
/// Modifies a vector in host memory, before it is uploaded.
using VectorTransform = std::function<void(std::span<float>)>;

/// A call to a `WeightLoader`, by which the weight can be loaded again. Its functions must therefore capture by value.
struct LoadedWeight {
  WeightSpec spec;
  RowOrder order;
  Weight* matrix = nullptr;  ///< Null for a vector.
  float* vector = nullptr;
  VectorTransform transform;
};

/// Returns the device memory that `shard` needs for `spec`, with vectors in f32 and dense matrices in `dtype`.
Index get_local_byte_count(const WeightSource& source, const WeightSpec& spec, Shard shard, DType dtype);

/// Executes weight plans for one rank. It reads only that rank's slices, in chunks of a few megabytes.
class WeightLoader {
 public:
  WeightLoader(const WeightSource& source, const Rank& rank);

  const Rank& get_rank() const { return rank_; }

  /// Loads an [output_size, input_size] matrix. It is in the backend's dtype unless `spec.use` allows its format.
  std::unique_ptr<Weight> load_matrix(const WeightSpec& spec, const RowOrder& order = std::identity{});
  /// Like `load_matrix`, for a weight of a decoder layer that only `LinearOp` or `ExpertsOp` reads.
  std::unique_ptr<Weight> load_linear_weight(WeightSpec spec, const RowOrder& order = std::identity{});
  /// Loads an f32 vector, or a matrix flattened to one. Returns null if `spec` is empty.
  Buffer load_vector(const std::optional<WeightSpec>& spec, const RowOrder& order = std::identity{},
                     const VectorTransform& transform = {});
  /// Returns the specs of all calls to `load_matrix` and `load_vector`, in order.
  const std::vector<WeightSpec>& get_requested_specs() const { return requested_specs_; }

  /// Runs `make_layers`, in which `load_matrix` only allocates, and then loads all those matrices with one thread pool,
  /// which avoids a barrier after each. `make_layers` must keep every matrix alive, and must not read any.
  void load_batched(const std::function<void()>& make_layers);

  /// Returns the matrices and vectors that have been loaded with values.
  const std::vector<LoadedWeight>& get_loaded_weights() const { return loaded_weights_; }
  /// Overwrites `weights`, which another loader created on this rank, with this loader's source.
  void reload_weights(std::span<const LoadedWeight> weights);

 private:
  struct PendingLoad {
    Weight* weight;
    WeightSpec spec;
    WeightPlan plan;
    std::span<const std::int32_t> target_rows;
    std::optional<QuantizedWeightReader> quantized;
  };

  void enqueue_load(Weight& weight, const WeightSpec& spec, const RowOrder& order);
  std::vector<float> read_vector(const WeightSpec& spec, const RowOrder& order, const VectorTransform& transform) const;
  void load_pending();
  void load_chunk(const PendingLoad& matrix, Range rows, std::byte* memory) const;
  WeightPlan make_plan(const WeightSpec& spec) const;
  /// Reads `slice` of the planned weight into `target`.
  void read_slice(const WeightSpec& spec, const WeightPlan& plan, const Slice2D& slice, const Matrix& target) const;

  const WeightSource& source_;
  const Rank& rank_;
  std::vector<Buffer> staging_buffers_;  ///< One for each reader thread.
  std::vector<WeightSpec> requested_specs_;
  std::vector<LoadedWeight> loaded_weights_;
  bool is_batching_ = false;
  std::vector<PendingLoad> pending_loads_;
  std::set<std::vector<std::int32_t>> row_orders_;  ///< The deduplicated storage of every `target_rows`.
};

}  // namespace rankwise
