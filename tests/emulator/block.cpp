#include "emulator/block.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <random>

namespace rankwise::emulator {
namespace {

/// A time slice runs at most this many warps, each until it blocks.
constexpr std::size_t kMaxSliceLength = 128;

std::vector<Warp*>& get_warp_pool() {
  static auto* const pool = new std::vector<Warp*>;  // Static objects may run kernels at exit.
  return *pool;
}

Warp* acquire_warp() {
  std::vector<Warp*>& pool = get_warp_pool();
  if (pool.empty()) return new Warp;
  Warp* const warp = pool.back();
  pool.pop_back();
  return warp;
}

}  // namespace

std::size_t draw_random(std::size_t bound) {
  static const char* const kSeed = std::getenv("RANKWISE_EMULATOR_SEED");
  static std::mt19937_64 generator(kSeed == nullptr ? 0 : std::stoull(kSeed));
  return generator() % bound;
}

void WarpBarrier::release_if_complete(int expected_count) {
  if (arrived_count < expected_count) return;
  for (Warp* warp : waiting_warps) {
    warp->results.fill(true_predicate_count);
    warp->resume_joined_lanes();
  }
  waiting_warps.clear();
  arrived_count = true_predicate_count = 0;
  ++progress_count;
}

Block::Block(const Kernel& kernel, uint3 index, std::shared_ptr<Cluster> cluster)
    : kernel_(kernel), index_(index), cluster_(std::move(cluster)), shared_memory_(kernel.shared_bytes, kSharedBase) {
  const auto [width, height, depth] = kernel.block_shape;
  for (unsigned i = 0; i < width * height * depth; ++i) {
    if (i % kWarpSize == 0) warps_.push_back(acquire_warp());
    Warp& warp = *warps_.back();
    Thread& thread = warp.threads[i % kWarpSize];
    thread.index = height * depth == 1 ? uint3{i, 0, 0} : uint3{i % width, i / width % height, i / width / height};
    thread.wgmma_group_count = 0;
    thread.max_polled_address = 0;
    warp.live_lanes |= thread.get_mask();
  }
  for (Warp* warp : warps_) {
    warp->block = this;
    warp->ready_lanes = warp->live_lanes;
    warp->first_lane = static_cast<int>(draw_random(kWarpSize));
  }
  live_warp_count_ = static_cast<int>(warps_.size());
  cluster_->live_warp_count += live_warp_count_;
  cluster_->blocks.push_back(this);
}

Block::~Block() { get_warp_pool().append_range(warps_); }

bool Block::run_time_slice(bool is_grid_dependency_complete) {
  is_grid_dependency_complete_ = is_grid_dependency_complete;
  for (Warp* warp : warps_) {
    warp->ready_lanes |= std::exchange(warp->polling_lanes, 0);
    if (is_grid_dependency_complete) warp->ready_lanes |= std::exchange(warp->grid_dependent_lanes, 0);
  }
  if (select_ready_warp() == nullptr && !copy_unit_.has_awaited_copies()) return false;

  current_block = this;
  blockIdx = index_;
  blockDim = kernel_.block_shape;
  gridDim = kernel_.grid_shape;
  std::ranges::copy(saved_static_memory_, static_section_.begin());
  // The slice ends at `launch_dependent_grid`, so that the dependent grid starts as early as it may.
  const bool had_launched_dependents = has_launched_dependents_;
  for (std::size_t turn = draw_random(kMaxSliceLength);
       turn < kMaxSliceLength && has_launched_dependents_ == had_launched_dependents; ++turn) {
    if (Warp* const warp = select_ready_warp()) {
      switch_to(warp->select_next_thread());
    } else if (!copy_unit_.complete_awaited_copies()) {
      break;
    }
  }
  if (has_exited()) {
    copy_unit_.check_idle(warps_);
    std::ranges::replace(cluster_->blocks, this, static_cast<Block*>(nullptr));
  } else {
    saved_static_memory_.assign_range(static_section_);
  }
  current_block = nullptr;
  return true;
}

Warp* Block::select_ready_warp() const {
  std::array<Warp*, kWarpSize> ready_warps;
  std::size_t count = 0;
  for (Warp* warp : warps_) {
    ready_warps[count] = warp;
    count += warp->ready_lanes != 0 ? 1 : 0;
  }
  return count == 0 ? nullptr : ready_warps[draw_random(count)];
}

std::string Block::describe() const {
  Dl_info module{};
  dladdr(kernel_.function, &module);
  return fmt::format("block ({}, {}, {}) of the kernel that `addr2line -Cfe {} {:#x}` names", index_.x, index_.y,
                     index_.z, module.dli_fname,
                     static_cast<const char*>(kernel_.function) - static_cast<const char*>(module.dli_fbase));
}

std::string Block::describe_warps() const {
  std::string text;
  for (std::size_t i = 0; i < warps_.size(); ++i) {
    const Warp& warp = *warps_[i];
    const auto append = [&](LaneMask lanes, std::string_view state) {
      if (lanes != 0) text += fmt::format("\n  warp {}, lanes {:#010x}: {}", i, lanes, state);
    };
    const LaneMask running_lanes = warp.ready_lanes | warp.polling_lanes;
    append(warp.joined_lanes,
           warp.joined_lanes == warp.live_lanes ? fmt::format("barrier {}", warp.arrival.barrier) : "warp collective");
    append(running_lanes, "polling");
    append(warp.grid_dependent_lanes, "grid dependency");
    append(warp.live_lanes & ~(running_lanes | warp.joined_lanes | warp.grid_dependent_lanes), "mbarrier");
  }
  return text;
}

Block& Block::get_cluster_block(int rank) const {
  verify(rank >= 0 && rank < std::ssize(cluster_->blocks), "cluster rank {} is outside a cluster of {} blocks", rank,
         cluster_->blocks.size());
  verify(cluster_->blocks[rank] != nullptr, "access to the shared memory of cluster rank {}, which has exited", rank);
  return *cluster_->blocks[rank];
}

bool Block::arrive_at_barrier(Warp& warp) {
  const auto [index, thread_count, waits] = warp.arrival;
  verify(index >= 0 && index <= kClusterBarrier && thread_count % kWarpSize == 0, "invalid barrier {} for {} threads",
         index, thread_count);
  WarpBarrier& barrier = index == kClusterBarrier ? cluster_->barrier : barriers_[index];
  ++barrier.arrived_count;
  barrier.true_predicate_count += std::popcount(std::exchange(warp.predicates, 0));
  if (waits) barrier.waiting_warps.push_back(&warp);
  const int live_count = index == kClusterBarrier ? cluster_->live_warp_count : live_warp_count_;
  barrier.release_if_complete(thread_count == kAllLiveThreads ? live_count : thread_count / kWarpSize);
  return !waits;
}

void Block::retire_warp(const Warp& warp) {
  verify(warp.wgmmas.empty(), "a warp exited with {} WGMMAs in flight", warp.wgmmas.size());
  barriers_[0].release_if_complete(--live_warp_count_);
  cluster_->barrier.release_if_complete(--cluster_->live_warp_count);
  ++progress_count;
}

void Block::claim_static_memory(std::span<std::byte> section) {
  if (!static_section_.empty()) return;
  static_section_ = section;
  std::memset(section.data(), kPoison, section.size());
}

Thread* join_barrier(BarrierArrival arrival, bool predicate) {
  Warp& warp = *current_thread->warp;
  warp.arrival = arrival;
  if (predicate) warp.predicates |= current_thread->get_mask();
  return join_collective([](Warp& joined) { return joined.block->arrive_at_barrier(joined); });
}

Thread* suspend_until_grid_dependency() {
  if (current_block->is_grid_dependency_complete()) return current_thread;
  current_thread->warp->grid_dependent_lanes |= current_thread->get_mask();
  return suspend_thread();
}

void launch_dependent_grid() {
  // The warp stays ready, and continues in the block's next time slice.
  if (current_block->launch_dependents()) switch_to(&scheduler_thread);
}

void claim_static_shared_memory(std::byte* begin, std::byte* end) { current_block->claim_static_memory({begin, end}); }

std::byte* get_dynamic_shared_memory() { return current_block->resolve_address(Block::kSharedBase, 0, 1); }

SharedAddress get_shared_address(const void* pointer) {
  const std::size_t offset = static_cast<const std::byte*>(pointer) - get_dynamic_shared_memory();
  verify(offset <= current_block->get_kernel().shared_bytes, "{} is not in dynamic shared memory", pointer);
  return Block::kSharedBase + offset;
}

}  // namespace rankwise::emulator
