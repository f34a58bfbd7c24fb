#pragma once

// Every rank makes the same calls, in the same order and with the same arguments, and gets the same results.
// Errors are thrown as std::runtime_error, with a message that can be shown to a user.

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

namespace rankwise {

class World;

/// The ranks that mpirun or srun started, or this process alone. A process creates one Job, which initializes and
/// finalizes MPI, and which must outlive every object that is constructed with it.
class [[gnu::visibility("default")]] Job {
 public:
  Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  int rank() const;
  /// Returns the tensor-parallel size.
  int size() const;
  bool is_root() const { return rank() == 0; }

  /// Internal to the library.
  const World& world() const { return *world_; }

 private:
  std::unique_ptr<const World> world_;
};

enum class Hardware : std::uint8_t { automatic, cpu, cuda };
enum class Precision : std::uint8_t { automatic, f32, f16, bf16 };

/// Selects each rank's device, dtype and threads.
struct ComputeOptions {
  Hardware hardware = Hardware::automatic;     ///< Automatic is CUDA if every rank sees a GPU.
  Precision precision = Precision::automatic;  ///< Automatic is the checkpoint's, or f32 for a layer.
  std::optional<int> threads = {};             ///< Per rank; by default, the cores divided among ranks.
  std::vector<int> gpus = {};                  ///< Device indices on each host; by default, all.
};

}  // namespace rankwise
