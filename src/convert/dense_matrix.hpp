#pragma once

// Linear algebra in f64, using OpenBLAS, which is loaded on first use.

#include <span>
#include <vector>

#include "core/range.hpp"

namespace rankwise {

/// An owning, zero-initialized, row-major matrix.
struct DenseMatrix {
  DenseMatrix(Index row_count, Index column_count)
      : row_count(row_count), column_count(column_count), values(row_count * column_count) {}

  std::span<double> get_row(Index index) { return std::span(values).subspan(index * column_count, column_count); }
  std::span<const double> get_row(Index index) const {
    return std::span(values).subspan(index * column_count, column_count);
  }

  Index row_count;
  Index column_count;
  std::vector<double> values;
};

/// A non-owning GEMM operand: a matrix or its transpose.
struct GemmOperand {
  GemmOperand(const DenseMatrix& matrix, bool is_transposed = false) : matrix(&matrix), is_transposed(is_transposed) {}

  Index get_row_count() const { return is_transposed ? matrix->column_count : matrix->row_count; }
  Index get_column_count() const { return is_transposed ? matrix->row_count : matrix->column_count; }

  const DenseMatrix* matrix;
  bool is_transposed;
};

inline GemmOperand transpose(const DenseMatrix& matrix) { return {matrix, true}; }

/// Loads OpenBLAS eagerly, so that a missing library is reported before any conversion work.
void load_openblas();

void add_matmul(GemmOperand left, GemmOperand right, DenseMatrix& accumulator);
DenseMatrix operator*(GemmOperand left, GemmOperand right);

/// Returns an orthonormal basis of the column space (Q of the thin QR). Requires `column_count <= row_count`.
DenseMatrix compute_orthonormal_basis(DenseMatrix matrix);

struct Eigendecomposition {
  std::vector<double> eigenvalues;  ///< All eigenvalues, in descending order.
  DenseMatrix eigenvectors;         ///< Orthonormal rows, for the largest eigenvalues.
};

/// Returns all eigenvalues of `symmetric`, and its top `eigenvector_count` eigenvectors.
Eigendecomposition compute_eigendecomposition(DenseMatrix symmetric, Index eigenvector_count);

}  // namespace rankwise
