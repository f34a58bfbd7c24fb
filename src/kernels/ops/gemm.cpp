#include "kernels/ops/gemm.hpp"

namespace rankwise {
namespace {

/// An absent matrix stays null.
void narrow_rows(Range rows, Matrix& matrix) {
  if (matrix.data != nullptr) matrix.data = matrix.get_row(rows.begin);
  if (matrix.row_count > 0) matrix.row_count = rows.size();
}

void narrow_rows(Range rows, StoreEpilogue& epilogue) { narrow_rows(rows, epilogue.output); }
void narrow_rows(Range rows, ActivationEpilogue& epilogue) { narrow_rows(rows, epilogue.output); }
void narrow_rows(Range rows, FixedPointEpilogue& epilogue) { epilogue.sums = epilogue.sums.slice_rows(rows); }

void narrow_rows(Range rows, RopeCacheEpilogue& epilogue) {
  narrow_rows(rows, epilogue.cos_sin);
  narrow_rows(rows, epilogue.queries);
  epilogue.slots += rows.begin;
}

}  // namespace

LinearOp LinearOp::slice_rows(Range rows) const {
  LinearOp op = *this;
  narrow_rows(rows, op.input);
  if (op.prologue) {
    for (Matrix* matrix : {&op.prologue->residual, &op.prologue->update, &op.prologue->sum, &op.prologue->output}) {
      narrow_rows(rows, *matrix);
    }
  }
  std::visit([&](auto& alternative) { narrow_rows(rows, alternative); }, op.epilogue);
  return op;
}

}  // namespace rankwise
