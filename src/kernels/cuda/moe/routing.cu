// Selects each row's experts, sorts the assignments by expert, and sums the experts' outputs.

#include <cub/block/block_scan.cuh>

#include "kernels/cuda/common/device.cuh"
#include "kernels/cuda/moe/moe.hpp"

namespace rankwise::cuda {
namespace {

constexpr int kSortThreads = 512;
constexpr int kSlotSumThreads = 128;

__device__ float compute_sigmoid(float logit) { return 1 / (1 + expf(-logit)); }

/// Returns the index of `key` in the descending order of `keys`.
__device__ int count_greater_keys(const PackedArgmax* keys, int count, PackedArgmax key) {
  int greater_count = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) greater_count += keys[i] > key ? 1 : 0;
  return greater_count;
}

/// A block for each row, and a thread for each expert, which finds its own slot.
__global__ void __launch_bounds__(kMaxExpertCount) route_kernel(RouteOp op) {
  __shared__ PackedArgmax keys[kMaxExpertCount];
  __shared__ PackedArgmax group_keys[kMaxExpertCount];
  __shared__ float selected_scores[kMaxExpertCount];
  __shared__ float reduction_slots[2][kWarpSize];
  const RoutingRule& rule = op.rule;
  const auto expert = static_cast<int>(threadIdx.x);
  const int expert_count = op.get_expert_count();
  const bool is_expert = expert < expert_count;
  const float bias = is_expert && op.correction_bias != nullptr ? op.correction_bias[expert] : 0;
  chain_grid_dependency();

  const float logit = is_expert ? op.logits.get_row<float>(blockIdx.x)[expert] : -INFINITY;
  float score = 0;
  if (rule.scoring == ScoringFunction::sigmoid) {
    score = compute_sigmoid(logit);
  } else {
    const auto thread_count = static_cast<int>(blockDim.x);
    score = expf(logit - reduce_threads(logit, Max{}, reduction_slots[0], thread_count));
    score /= reduce_threads(score, Sum{}, reduction_slots[1], thread_count);
  }
  PackedArgmax key = is_expert ? pack_argmax(score + bias, expert) : 0;
  keys[expert] = key;
  __syncthreads();

  if (rule.is_grouped()) {
    const int size = expert_count / rule.group_count;
    if (const int group = expert; group < rule.group_count) {
      const auto get_score = [&](int i) { return unpack_score(keys[group * size + i]); };
      group_keys[group] = pack_argmax(rule.compute_group_score(size, get_score), group);
    }
    __syncthreads();
    if (is_expert &&
        count_greater_keys(group_keys, rule.group_count, group_keys[expert / size]) >= rule.selected_group_count) {
      keys[expert] = key = 0;
    }
    __syncthreads();
  }

  const int slot = count_greater_keys(keys, expert_count, key);
  if (slot < rule.top_k) selected_scores[slot] = score;
  __syncthreads();
  const auto assign = [&](int target_slot, int id, float weight) {
    const Index assignment = Index{blockIdx.x} * op.routes.slot_count + target_slot;
    op.routes.expert_ids[assignment] = id;
    op.routes.weights[assignment] = weight;
  };
  if (expert == 0 && op.routes.slot_count > rule.top_k) {
    assign(rule.top_k, expert_count,
           op.has_shared_gate ? compute_sigmoid(op.logits.get_row<float>(blockIdx.x)[expert_count]) : 1);
  }
  if (slot >= rule.top_k) return;
  float score_sum = 0;
  for (int i = 0; i < rule.top_k; ++i) score_sum += selected_scores[i];
  assign(slot, expert, rule.compute_weight(score, score_sum) * op.get_expert_scale(expert));
}

/// A counting sort in one block. The order within an expert is arbitrary, and affects no result.
__global__ void __launch_bounds__(kSortThreads)
    sort_assignments_kernel(Routes routes, int expert_count, int tile_size, SortedAssignments sorted) {
  // One scan computes both offsets: the position in the low word, and the tile index in the high word.
  using Scan = cub::BlockScan<std::uint64_t, kSortThreads>;
  __shared__ typename Scan::TempStorage scan_storage;
  __shared__ int cursors[kMaxExpertCount + 1];
  const auto thread = static_cast<int>(threadIdx.x);
  const auto assignment_count = static_cast<int>(routes.get_assignment_count());
  for (int id = thread; id < expert_count; id += kSortThreads) cursors[id] = 0;
  chain_grid_dependency();
  __syncthreads();
#pragma unroll 4
  for (int i = thread; i < assignment_count; i += kSortThreads) atomicAdd(&cursors[routes.expert_ids[i]], 1);
  __syncthreads();

  const Range ids = partition_evenly(expert_count, thread, kSortThreads);
  std::uint64_t offsets[1] = {};
  for (Index id = ids.begin; id < ids.end; ++id) {
    offsets[0] += static_cast<std::uint64_t>(ceil_div(cursors[id], tile_size)) << 32 | cursors[id];
  }
  std::uint64_t totals = 0;
  Scan(scan_storage).ExclusiveSum(offsets, offsets, totals);
  auto position = static_cast<int>(offsets[0]);
  auto tile = static_cast<int>(offsets[0] >> 32);
  for (auto id = static_cast<int>(ids.begin); id < ids.end; ++id) {
    const int end = position + cursors[id];
    cursors[id] = position;
    for (; position < end; position += tile_size) sorted.tiles[tile++] = {id, position, min(tile_size, end - position)};
    position = end;
  }
  for (auto i = static_cast<int>(totals >> 32) + thread; i < sorted.tile_count; i += kSortThreads) sorted.tiles[i] = {};
  __syncthreads();
#pragma unroll 4
  for (int i = thread; i < assignment_count; i += kSortThreads) {
    sorted.assignments[atomicAdd(&cursors[routes.expert_ids[i]], 1)] = i;
  }
}

/// The grid is [rows, groups of columns].
template <class T>
__global__ void __launch_bounds__(kSlotSumThreads) sum_slots_kernel(Matrix terms, int slot_count, Matrix output) {
  chain_grid_dependency();
  const auto column = static_cast<int>(blockIdx.y * kSlotSumThreads + threadIdx.x) * kRowAlignment;
  const auto valid = static_cast<int>(output.column_count - column);
  if (valid <= 0) return;
  Floats<kRowAlignment> sums = {};
#pragma unroll 4
  for (int slot = 0; slot < slot_count; ++slot) {
    const auto term =
        load_packed<kRowAlignment>(terms.get_row<T>(Index{blockIdx.x} * slot_count + slot) + column).unpack();
#pragma unroll
    for (int i = 0; i < kRowAlignment; ++i) sums.values[i] += term.values[i];
  }
  store(output.get_row<T>(blockIdx.x) + column, sums, valid);
}

}  // namespace

void route_rows(CudaStream& stream, const RouteOp& op) {
  launch(stream, route_kernel,
         {dim3(op.logits.row_count), static_cast<int>(round_up(op.get_expert_count(), kWarpSize))}, op);
}

SortedAssignments sort_assignments(CudaStream& stream, const Routes& routes, int expert_count, int tile_size) {
  if (routes.row_count == 1) return {.tile_count = routes.slot_count};
  const Index assignment_count = routes.get_assignment_count();
  const Index tile_count = std::min(assignment_count, assignment_count / tile_size + expert_count);
  auto* const assignments = reinterpret_cast<std::int32_t*>(
      stream.get_scratch(assignment_count * Index{sizeof(std::int32_t)} + tile_count * Index{sizeof(AssignmentTile)}));
  const SortedAssignments sorted{assignments, reinterpret_cast<AssignmentTile*>(assignments + assignment_count),
                                 static_cast<int>(tile_count)};
  launch(stream, sort_assignments_kernel, {dim3(1), kSortThreads}, routes, expert_count, tile_size, sorted);
  return sorted;
}

void sum_slots(CudaStream& stream, const Matrix& terms, const Matrix& output) {
  const Grid grid{dim3(output.row_count, ceil_div(output.column_count, kSlotSumThreads * kRowAlignment)),
                  kSlotSumThreads};
  dispatch_type(output.type, [&]<class T>(T) {
    launch(stream, sum_slots_kernel<T>, grid, terms, static_cast<int>(terms.row_count / output.row_count), output);
  });
}

}  // namespace rankwise::cuda
