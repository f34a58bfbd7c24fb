#pragma once

#include <vector>

#include "kernels/cpu/linear.hpp"

namespace rankwise::cpu {

void route_rows(const RouteOp& op, ThreadPool& pool);

/// Runs `ExpertsOp`. The assignments are sorted by expert, and each projection is then one GEMM for each selected
/// expert. The tasks of all those GEMMs run together, so that one row keeps every thread busy.
class Experts {
 public:
  Experts(const Linear& linear, ThreadPool& pool) : linear_(linear), pool_(pool) {}

  void run(const ExpertsOp& op);

 private:
  /// The assignments of one expert, and its current GEMM.
  struct Group {
    Expert expert;
    Range positions;  ///< In `assignments_`, and the rows of the scratch matrices.
    LinearOp gemm;
    Matrix packed_input;
  };
  struct Task {
    const Group* group;
    Range rows;
    Index panel;
  };
  /// A GEMM's input row, and its factor.
  struct ScaledRow {
    const float* values;
    float factor;
  };

  void sort_assignments(const ExpertsOp& op);
  /// Runs every group's GEMM, on the input rows `get_row(position)`.
  template <class GetRow>
  void run_gemms(Index max_column_count, const GetRow& get_row);
  /// Sets each of `output`'s rows to the sum of its assignments' rows of `terms`.
  template <class T>
  void sum_slots(const Routes& routes, Strided<const T> terms, Strided<T> output, Index column_count) const;

  const Linear& linear_;
  ThreadPool& pool_;
  std::vector<Group> groups_;
  std::vector<std::int32_t> assignments_;  ///< Sorted by expert, without those of empty experts.
  std::vector<std::int32_t> positions_;    ///< The inverse of `assignments_`, or -1.
  std::vector<Task> tasks_;
  Scratch packed_inputs_;
  Scratch fixed_point_terms_;
};

}  // namespace rankwise::cpu
