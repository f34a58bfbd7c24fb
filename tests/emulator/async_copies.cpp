#include "emulator/async_copies.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "emulator/block.hpp"

namespace rankwise::emulator {
namespace {

constexpr int kChunkBytes = 16;
constexpr int kMaxArrivalCount = 0x7FFE;

/// The 64 bits of an mbarrier. Poison has an invalid `arrival_count`.
struct MbarrierState {
  std::uint32_t parity : 1;
  std::uint32_t arrival_count : 15;
  std::uint32_t pending_count : 16;
  std::int32_t pending_bytes;
};

MbarrierState& resolve_mbarrier(const Block& block, SharedAddress barrier) {
  return *reinterpret_cast<MbarrierState*>(block.resolve_address(barrier, sizeof(MbarrierState), 8));
}

MbarrierState& resolve_initialized_mbarrier(const Block& block, SharedAddress barrier) {
  MbarrierState& state = resolve_mbarrier(block, barrier);
  verify(state.arrival_count <= kMaxArrivalCount, "the mbarrier at shared address {} is not initialized", barrier);
  return state;
}

bool is_chunk_aligned(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer) % kChunkBytes == 0; }

std::byte* poison_target(const Block& block, SharedAddress target, int bytes, unsigned alignment) {
  return static_cast<std::byte*>(std::memset(block.resolve_address(target, bytes, alignment), kPoison, bytes));
}

void copy_chunk(std::byte* target, const void* source, std::int64_t valid_bytes) {
  if (valid_bytes >= kChunkBytes) {
    std::memcpy(target, source, kChunkBytes);
  } else {
    std::memset(target, 0, kChunkBytes);
    if (valid_bytes > 0) std::memcpy(target, source, valid_bytes);
  }
}

/// Completes the thread's copies until `total_count` have completed.
void complete_thread_copies(Thread& thread, std::size_t total_count) {
  if (total_count <= thread.completed_copy_count) return;
  const auto copies = std::span(thread.pending_copies).first(total_count - thread.completed_copy_count);
  for (const auto& [target, source, valid_bytes] : copies) copy_chunk(target, source, valid_bytes);
  thread.pending_copies.erase(thread.pending_copies.begin(), thread.pending_copies.begin() + std::ssize(copies));
  thread.completed_copy_count = total_count;
}

std::size_t get_issued_copy_count(const Thread& thread) {
  return thread.completed_copy_count + thread.pending_copies.size();
}

void issue_box_copy(Block& block, SharedAddress barrier, const AsyncCopyUnit::BoxCopy& copy) {
  verify(copy.map.data != nullptr, "the tensor map is not initialized");
  verify(copy.column * copy.map.element_bytes % kChunkBytes == 0, "misaligned access: a TMA box starts at column {}",
         copy.column);
  poison_target(block, copy.target, copy.map.box_row_count * copy.map.box_row_bytes, 128);
  block.get_copy_unit().enqueue(barrier, copy);
}

}  // namespace

void AsyncCopyUnit::update_mbarrier(SharedAddress barrier, int arrival_count, int byte_count_change) {
  MbarrierState& state = resolve_initialized_mbarrier(block_, barrier);
  verify(std::cmp_less_equal(arrival_count, std::uint32_t{state.pending_count}),
         "too many arrivals at the mbarrier at shared address {}", barrier);
  state.pending_count -= arrival_count;
  state.pending_bytes += byte_count_change;
  if (state.pending_count > 0 || state.pending_bytes != 0) return;
  state.parity ^= 1;
  state.pending_count = state.arrival_count;
  ++progress_count;
  std::erase_if(waiters_, [&](const Waiter& waiter) {
    if (waiter.barrier == barrier) waiter.warp->ready_lanes |= waiter.lanes;
    return waiter.barrier == barrier;
  });
}

bool AsyncCopyUnit::add_waiter(SharedAddress barrier, int parity, const Thread& thread) {
  if (resolve_initialized_mbarrier(block_, barrier).parity != (parity & 1)) return false;
  if (waiters_.empty() || waiters_.back().barrier != barrier || waiters_.back().warp != thread.warp) {
    waiters_.emplace_back(barrier, thread.warp, 0);
  }
  waiters_.back().lanes |= thread.get_mask();
  return true;
}

bool AsyncCopyUnit::has_copies(SharedAddress barrier) const {
  return std::ranges::contains(copies_, barrier, &PendingCopy::barrier);
}

bool AsyncCopyUnit::has_awaited_copies() const {
  return std::ranges::any_of(waiters_, [&](const Waiter& waiter) { return has_copies(waiter.barrier); });
}

bool AsyncCopyUnit::complete_awaited_copies() {
  if (waiters_.empty()) return false;
  const std::size_t first = draw_random(waiters_.size());
  for (std::size_t i = 0; i < waiters_.size(); ++i) {
    const SharedAddress barrier = waiters_[(first + i) % waiters_.size()].barrier;
    const auto complete_if_awaited = [&](const PendingCopy& pending) {
      if (pending.barrier == barrier) std::visit([&](const auto& copy) { complete_copy(barrier, copy); }, pending.copy);
      return pending.barrier == barrier;
    };
    if (std::erase_if(copies_, complete_if_awaited) > 0) return true;
  }
  return false;
}

void AsyncCopyUnit::check_idle(std::span<Warp* const> warps) const {
  for (const auto& [barrier, copy] : copies_) {
    verify(std::holds_alternative<ThreadCopies>(copy), "a block exited with a TMA copy in flight");
  }
  for (const Warp* warp : warps) {
    for (const Thread& thread : warp->threads) {
      verify(thread.pending_copies.empty(), "a block exited with a cp.async in flight");
    }
  }
}

void AsyncCopyUnit::complete_copy(SharedAddress barrier, const ThreadCopies& copies) {
  complete_thread_copies(*copies.thread, copies.count);
  update_mbarrier(barrier, 1, 0);
}

void AsyncCopyUnit::complete_copy(SharedAddress barrier, const BulkCopy& copy) {
  std::memcpy(copy.target, copy.source, copy.bytes);
  update_mbarrier(barrier, 0, -copy.bytes);
}

void AsyncCopyUnit::complete_copy(SharedAddress barrier, const BoxCopy& copy) {
  const CUtensorMap& map = copy.map;
  SharedAddress target = copy.target;
  for (int row = copy.row; row < copy.row + map.box_row_count; ++row) {
    for (int offset = 0; offset < map.box_row_bytes; offset += kChunkBytes, target += kChunkBytes) {
      const std::int64_t start = std::int64_t{copy.column} * map.element_bytes + offset;
      const bool is_inside = row >= 0 && row < map.row_count && start >= 0;
      copy_chunk(block_.resolve_address(apply_swizzle(target, map.swizzle_bytes), kChunkBytes, kChunkBytes),
                 map.data + row * map.stride_bytes + start, is_inside ? map.row_bytes - start : 0);
    }
  }
  update_mbarrier(barrier, 0, -map.box_row_count * map.box_row_bytes);
}

void initialize_mbarrier(SharedAddress barrier, int arrival_count) {
  verify(arrival_count > 0 && arrival_count <= kMaxArrivalCount, "invalid mbarrier arrival_count {}", arrival_count);
  const auto count = static_cast<std::uint32_t>(arrival_count);
  resolve_mbarrier(*current_block, barrier) = {0, count, count, 0};
}

void arrive_mbarrier_expecting(SharedAddress barrier, int bytes) {
  current_block->get_copy_unit().update_mbarrier(barrier, 1, bytes);
}

void arrive_cluster_mbarrier(SharedAddress barrier, int cluster_rank) {
  current_block->get_cluster_block(cluster_rank).get_copy_unit().update_mbarrier(barrier, 1, 0);
}

void arrive_mbarrier_after_copies(SharedAddress barrier) {
  current_block->get_copy_unit().enqueue(
      barrier, AsyncCopyUnit::ThreadCopies{current_thread, get_issued_copy_count(*current_thread)});
}

Thread* suspend_until_phase(SharedAddress barrier, int parity) {
  return current_block->get_copy_unit().add_waiter(barrier, parity, *current_thread) ? suspend_thread()
                                                                                     : current_thread;
}

void copy_async(SharedAddress target, const void* source, int valid_bytes) {
  verify(is_chunk_aligned(source), "misaligned access: cp.async from {}", source);
  verify(valid_bytes >= 0 && valid_bytes <= kChunkBytes, "cp.async has valid_bytes {}", valid_bytes);
  current_thread->pending_copies.emplace_back(poison_target(*current_block, target, kChunkBytes, kChunkBytes), source,
                                              valid_bytes);
}

void wait_for_async_copies() { complete_thread_copies(*current_thread, get_issued_copy_count(*current_thread)); }

void check_bulk_source(const void* source, int bytes) {
  verify(is_chunk_aligned(source) && bytes >= 0 && bytes % kChunkBytes == 0,
         "misaligned access: bulk copy of {} bytes from {}", bytes, source);
}

void copy_bulk(SharedAddress target, const void* source, int bytes, SharedAddress barrier) {
  check_bulk_source(source, bytes);
  std::byte* const pointer = poison_target(*current_block, target, bytes, kChunkBytes);
  if (bytes > 0) current_block->get_copy_unit().enqueue(barrier, AsyncCopyUnit::BulkCopy{pointer, source, bytes});
}

void copy_box(SharedAddress target, const CUtensorMap& map, int row, int column, SharedAddress barrier) {
  issue_box_copy(*current_block, barrier, {target, map, row, column});
}

void multicast_box(SharedAddress target, const CUtensorMap& map, int row, int column, SharedAddress barrier,
                   std::uint16_t cluster_mask) {
  for (unsigned ranks = cluster_mask; ranks != 0; ranks &= ranks - 1) {
    issue_box_copy(current_block->get_cluster_block(std::countr_zero(ranks)), barrier, {target, map, row, column});
  }
}

}  // namespace rankwise::emulator

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* element_strides, CUtensorMapInterleave /*interleave*/,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                                CUtensorMapFloatOOBfill /*fill*/) {
  using rankwise::emulator::kChunkBytes;
  rankwise::emulator::verify(rank == 2 && element_strides[0] == 1 && element_strides[1] == 1,
                             "only dense two-dimensional tensor maps are emulated");
  const int element_bytes = 1 << type;
  *map = {.data = static_cast<const std::byte*>(data),
          .row_count = static_cast<std::int64_t>(extents[1]),
          .row_bytes = static_cast<std::int64_t>(extents[0]) * element_bytes,
          .stride_bytes = static_cast<std::int64_t>(strides[0]),
          .element_bytes = element_bytes,
          .box_row_count = static_cast<int>(box[1]),
          .box_row_bytes = static_cast<int>(box[0]) * element_bytes,
          .swizzle_bytes = kChunkBytes << swizzle};
  const bool is_aligned = rankwise::emulator::is_chunk_aligned(data) && map->stride_bytes % kChunkBytes == 0 &&
                          map->box_row_bytes % kChunkBytes == 0;
  const bool has_valid_box = std::min(box[0], box[1]) > 0 && std::max(box[0], box[1]) <= 256 &&
                             (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || map->box_row_bytes == map->swizzle_bytes);
  return is_aligned && has_valid_box && extents[0] > 0 && extents[1] > 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
