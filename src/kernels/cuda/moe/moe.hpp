#pragma once

// The launchers of the mixture-of-experts kernels. Grids depend only on shapes, so a step can be captured in a graph.

#include "kernels/cuda/common/stream.hpp"

namespace rankwise::cuda {

/// The input rows of one block of a grouped GEMM: consecutive sorted assignments of one expert.
struct AssignmentTile {
  std::int32_t expert_id = 0;
  std::int32_t first_position = 0;
  std::int32_t count = 0;  ///< Zero in the unused tiles at the end.
};

/// The assignments of a step, sorted by expert. Both arrays are null for a single row, whose experts are distinct:
/// each of its slots is then a tile.
struct SortedAssignments {
  std::int32_t* assignments = nullptr;
  AssignmentTile* tiles = nullptr;
  int tile_count = 0;  ///< An upper bound for any routing.
};

// routing.cu
void route_rows(CudaStream& stream, const RouteOp& op);
/// A tile has at most `tile_size` assignments. The result is in the stream's scratch memory.
SortedAssignments sort_assignments(CudaStream& stream, const Routes& routes, int expert_count, int tile_size);
/// Sets each row of `output` to the sum of its assignments' rows of `terms`, in slot order.
void sum_slots(CudaStream& stream, const Matrix& terms, const Matrix& output);

// grouped_gemm.cu
Buffer upload_expert_table(Backend& backend, std::span<const Expert> experts);
void run_experts(CudaStream& stream, const ExpertsOp& op);

}  // namespace rankwise::cuda
