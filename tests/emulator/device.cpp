#include "emulator/device.hpp"

#include <algorithm>
#include <chrono>
#include <list>
#include <numeric>
#include <thread>

namespace rankwise::emulator {
namespace {

constexpr std::size_t kMaxOverlappingGrids = 3;
/// Polling threads may wait for a kernel that another host thread has yet to launch, so only a timeout ends them.
constexpr std::chrono::seconds kPollingTimeout{30};
constexpr int kPollingRoundsPerSleep = 32;

std::list<Stream>& get_streams() {
  static auto* const streams = new std::list<Stream>;  // Static objects may destroy streams at exit.
  return *streams;
}

template <class T>
void shuffle_values(std::vector<T>& values) {
  for (std::size_t count = values.size(); count > 1; --count) std::swap(values[count - 1], values[draw_random(count)]);
}

/// Retires complete grids, and starts the next command if it may start. Returns true if either happened.
bool advance_stream(Stream& stream) {
  for (Grid& grid : stream.grids) grid.refill_blocks();
  if (!stream.grids.empty() && stream.grids.front().is_complete()) {
    stream.grids.pop_front();
    return true;
  }
  if (stream.commands.empty()) return false;
  if (auto* const kernel = std::get_if<std::shared_ptr<const Kernel>>(&stream.commands.front())) {
    const bool may_start =
        stream.grids.empty() || ((*kernel)->is_programmatic_dependent && stream.grids.size() < kMaxOverlappingGrids &&
                                 stream.grids.back().has_launched_dependents());
    if (!may_start) return false;
    stream.grids.emplace_back(std::move(*kernel)).refill_blocks();
  } else if (!stream.grids.empty()) {
    return false;
  } else if (stream.is_polling()) {
    if (!std::get<PolledCommand>(stream.commands.front()).poll()) return false;
  } else {
    std::get<std::function<void()>>(stream.commands.front())();
  }
  stream.commands.pop_front();
  return true;
}

/// Gives each resident block a time slice, in random order. Returns false if nothing could run.
bool run_round() {
  bool has_run = false;
  std::vector<std::pair<Block*, bool>> blocks;
  for (Stream& stream : get_streams()) {
    if (advance_stream(stream)) {
      has_run = true;
      ++progress_count;
    }
    has_run |= stream.is_polling();
    for (const Grid& grid : stream.grids) {
      for (const auto& block : grid.get_blocks()) blocks.emplace_back(block.get(), &grid == &stream.grids.front());
    }
  }
  shuffle_values(blocks);
  for (const auto& [block, is_dependency_complete] : blocks) has_run |= block->run_time_slice(is_dependency_complete);
  return has_run;
}

[[noreturn]] void report_deadlock() {
  std::string text = "deadlock";
  for (const Stream& stream : get_streams()) {
    if (stream.grids.empty()) continue;
    for (const auto& block : stream.grids.front().get_blocks()) {
      text += "\n" + block->describe() + block->describe_warps();
    }
  }
  report_fault(text);
}

}  // namespace

int get_blocks_per_sm(unsigned thread_count, std::size_t shared_bytes) {
  return std::min(thread_count > 512 ? 1 : 2,
                  static_cast<int>(kSharedBytesPerSm / (shared_bytes + Block::kSharedBase)));
}

Grid::Grid(std::shared_ptr<const Kernel> kernel) : kernel_(std::move(kernel)) {
  const auto [width, height, depth] = kernel_->grid_shape;
  pending_clusters_.resize(width * height * depth / kernel_->cluster_size);
  std::ranges::iota(pending_clusters_, 0);
  shuffle_values(pending_clusters_);
}

void Grid::refill_blocks() {
  std::erase_if(blocks_, [](const auto& block) { return block->has_exited(); });
  const Kernel& kernel = *kernel_;
  const auto [width, height, depth] = kernel.grid_shape;
  const std::size_t capacity =
      kSmCount *
      get_blocks_per_sm(kernel.block_shape.x * kernel.block_shape.y * kernel.block_shape.z, kernel.shared_bytes);
  for (; !pending_clusters_.empty() && blocks_.size() + kernel.cluster_size <= capacity; pending_clusters_.pop_back()) {
    const auto cluster = std::make_shared<Cluster>();
    for (unsigned rank = 0; rank < kernel.cluster_size; ++rank) {
      const unsigned i = pending_clusters_.back() * kernel.cluster_size + rank;
      blocks_.push_back(
          std::make_unique<Block>(kernel, uint3{i % width, i / width % height, i / width / height}, cluster));
    }
  }
}

bool Grid::has_launched_dependents() const {
  return pending_clusters_.empty() && std::ranges::all_of(blocks_, &Block::has_launched_dependents);
}

std::unique_lock<std::mutex> lock_device() {
  static std::mutex mutex;
  return std::unique_lock(mutex);
}

Stream& resolve_stream(cudaStream_t stream) {
  if (stream != nullptr && stream != cudaStreamPerThread) return *reinterpret_cast<Stream*>(stream);
  verify(stream != nullptr, "the legacy default stream is not emulated");
  // Host threads share one stream, which orders more work than CUDA does.
  static Stream& shared_stream = get_streams().emplace_back();
  return shared_stream;
}

cudaStream_t create_stream() {
  const auto lock = lock_device();
  return reinterpret_cast<cudaStream_t>(&get_streams().emplace_back());
}

void destroy_stream(cudaStream_t stream) {
  synchronize_stream(stream);
  const auto lock = lock_device();
  get_streams().remove_if([target = &resolve_stream(stream)](const Stream& other) { return &other == target; });
}

void enqueue_command(cudaStream_t stream, Command command) {
  const auto lock = lock_device();
  Stream& target = resolve_stream(stream);
  if (target.captured_commands) {
    target.captured_commands->push_back(std::move(command));
  } else {
    target.commands.push_back(std::move(command));
  }
}

void synchronize_stream(cudaStream_t stream) {
  run_until([&] {
    verify(!resolve_stream(stream).captured_commands, "a stream was synchronized during its capture");
    return resolve_stream(stream).is_idle();
  });
}

void synchronize_device() {
  run_until([] { return std::ranges::all_of(get_streams(), &Stream::is_idle); });
}

void run_until(const std::function<bool()>& is_done) {
  using Clock = std::chrono::steady_clock;
  std::uint64_t previous_progress_count = 0;
  for (Clock::time_point deadline;; std::this_thread::sleep_for(std::chrono::microseconds(50))) {
    // The lock is released while kernels only poll, so that other host threads can launch theirs.
    const auto lock = lock_device();
    if (is_done()) return;
    const FaultSignalScope signal_scope;
    for (int polling_round_count = 0; polling_round_count < kPollingRoundsPerSleep; ++polling_round_count) {
      if (!run_round()) report_deadlock();
      if (is_done()) return;
      if (std::exchange(previous_progress_count, progress_count) == progress_count) continue;
      polling_round_count = 0;
      deadline = Clock::now() + kPollingTimeout;
    }
    if (Clock::now() > deadline) report_deadlock();
  }
}

}  // namespace rankwise::emulator
