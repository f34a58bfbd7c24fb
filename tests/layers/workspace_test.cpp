#include "layers/workspace.hpp"

#include <catch2/catch_test_macros.hpp>

#include "loader/shape_only.hpp"

namespace rankwise::testing {
namespace {

TEST_CASE("reservations with equal names share one buffer, which fits the largest") {
  const Rank rank = make_shape_only_rank({}, DType::bf16, DType::bf16);
  const auto count_allocated_bytes = [&](const WorkspaceLayout& layout) {
    const Workspace workspace(rank, layout, {.row_count = 10, .output_count = 3, .sequence_length = 100});
    return -rank.backend->get_free_memory();
  };
  WorkspaceLayout layout(DType::bf16, 8);
  const Index partial_bytes = count_allocated_bytes(layout);

  const ScratchMatrix narrow = layout.reserve_matrix("a", 8);
  const ScratchMatrix wide = layout.reserve_matrix("a", 20);
  layout.reserve_matrix("a", 16);
  const ScratchMatrix logits = layout.reserve_output_matrix("b", 8, DType::f32);
  layout.reserve_buffer("c", [](const WorkspaceLimits& limits) { return limits.sequence_length; });

  CHECK(narrow.buffer == wide.buffer);
  CHECK(logits.buffer != wide.buffer);
  // Rows of 20 elements are padded to 24.
  CHECK(count_allocated_bytes(layout) - partial_bytes == 10 * 24 * 2 + 3 * 8 * 4 + 100);
}

}  // namespace
}  // namespace rankwise::testing
