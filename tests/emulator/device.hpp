#pragma once

// The emulated GPU. Enqueued work runs only when a host thread waits, on that thread, and then all streams advance.

#include <cuda_runtime_api.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <variant>
#include <vector>

#include "emulator/block.hpp"

namespace rankwise::emulator {

// An H100's limits, except the SM count and the memory.
inline constexpr int kSmCount = 8;
inline constexpr int kSharedBytesPerSm = 228 << 10;
inline constexpr int kMaxSharedBytesPerBlock = kSharedBytesPerSm - Block::kSharedBase;
inline constexpr std::size_t kDeviceMemoryBytes = 512 << 20;

/// Returns the number of blocks that fit on an SM. Registers are not emulated, so they are assumed to limit it to two.
int get_blocks_per_sm(unsigned thread_count, std::size_t shared_bytes);

/// An operation that is polled, once all earlier commands have completed, until it returns true.
struct PolledCommand {
  std::function<bool()> poll;
};

/// A kernel, an operation that completes at once when all earlier commands have, or one that is polled.
using Command = std::variant<std::shared_ptr<const Kernel>, std::function<void()>, PolledCommand>;

/// A launched kernel. Its clusters become resident in a random order.
class Grid {
 public:
  explicit Grid(std::shared_ptr<const Kernel> kernel);

  /// Replaces exited blocks with new ones, while there are SMs for them.
  void refill_blocks();
  bool is_complete() const { return pending_clusters_.empty() && blocks_.empty(); }
  bool has_launched_dependents() const;
  const std::vector<std::unique_ptr<Block>>& get_blocks() const { return blocks_; }

 private:
  std::shared_ptr<const Kernel> kernel_;
  std::vector<unsigned> pending_clusters_;
  std::vector<std::unique_ptr<Block>> blocks_;
};

struct Stream {
  bool is_idle() const { return commands.empty() && grids.empty(); }

  bool is_polling() const { return !commands.empty() && std::holds_alternative<PolledCommand>(commands.front()); }

  std::deque<Command> commands;
  std::deque<Grid> grids;  ///< Several run at once with programmatic dependent launch.
  std::optional<std::vector<Command>> captured_commands;
};

/// Guards all state of the emulator.
[[nodiscard]] std::unique_lock<std::mutex> lock_device();

// These take the lock themselves, and hold it while they run a command or call `is_done`.
cudaStream_t create_stream();
void destroy_stream(cudaStream_t stream);
void enqueue_command(cudaStream_t stream, Command command);
void synchronize_stream(cudaStream_t stream);
void synchronize_device();
/// Runs the streams until `is_done` returns true. Reports a fault if they deadlock.
void run_until(const std::function<bool()>& is_done);

/// The caller must hold the lock.
Stream& resolve_stream(cudaStream_t stream);

}  // namespace rankwise::emulator
