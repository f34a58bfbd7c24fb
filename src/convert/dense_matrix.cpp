#include "convert/dense_matrix.hpp"

#include <algorithm>
#include <cstddef>

#include "core/error.hpp"
#include "core/shared_library.hpp"

namespace rankwise {
namespace {

/// The Fortran ABI: scalars are passed by reference, string lengths come last, and matrices are column-major, so
/// LAPACK sees the transpose of a `DenseMatrix`.
struct OpenBlas {
  using Size = const int&;
  using Dgemm = void(const char*, const char*, Size, Size, Size, const double&, const double*, Size, const double*,
                     Size, const double&, double*, Size, std::size_t, std::size_t);
  using Dgelqf = void(Size, Size, double*, Size, double*, double*, Size, int&);
  using Dorglq = void(Size, Size, Size, double*, Size, const double*, double*, Size, int&);
  using Dsyevd = void(const char*, const char*, Size, double*, Size, double*, double*, Size, int*, Size, int&,
                      std::size_t, std::size_t);

  SharedLibrary library{"libopenblas.so.0"};
  Dgemm* dgemm = library.get_function<Dgemm>("dgemm_");
  Dgelqf* dgelqf = library.get_function<Dgelqf>("dgelqf_");
  Dorglq* dorglq = library.get_function<Dorglq>("dorglq_");
  Dsyevd* dsyevd = library.get_function<Dsyevd>("dsyevd_");
};

const OpenBlas& get_openblas() {
  static const OpenBlas functions;
  return functions;
}

/// Calls `routine(work, work_size, status)` twice: as a LAPACK workspace query, then with that workspace.
void call_with_workspace(const char* name, const auto& routine) {
  double optimal_size = 0;
  int status = 0;
  routine(&optimal_size, -1, status);
  std::vector<double> work(static_cast<Index>(optimal_size));
  if (status == 0) routine(work.data(), std::ssize(work), status);
  require(status == 0, "LAPACK's {} failed with status {}", name, status);
}

}  // namespace

void load_openblas() { get_openblas(); }

void add_matmul(GemmOperand left, GemmOperand right, DenseMatrix& accumulator) {
  require(left.get_row_count() == accumulator.row_count && left.get_column_count() == right.get_row_count() &&
              right.get_column_count() == accumulator.column_count,
          "matmul shape mismatch: [{}, {}] x [{}, {}] into [{}, {}]", left.get_row_count(), left.get_column_count(),
          right.get_row_count(), right.get_column_count(), accumulator.row_count, accumulator.column_count);
  const auto get_transpose_flag = [](GemmOperand operand) { return operand.is_transposed ? "T" : "N"; };
  get_openblas().dgemm(get_transpose_flag(right), get_transpose_flag(left), accumulator.column_count,
                       accumulator.row_count, left.get_column_count(), 1, right.matrix->values.data(),
                       right.matrix->column_count, left.matrix->values.data(), left.matrix->column_count, 1,
                       accumulator.values.data(), accumulator.column_count, 1, 1);
}

DenseMatrix operator*(GemmOperand left, GemmOperand right) {
  DenseMatrix result(left.get_row_count(), right.get_column_count());
  add_matmul(left, right, result);
  return result;
}

DenseMatrix compute_orthonormal_basis(DenseMatrix matrix) {
  const Index column_count = matrix.column_count;
  std::vector<double> reflectors(column_count);
  call_with_workspace("dgelqf", [&](double* work, int size, int& status) {
    get_openblas().dgelqf(column_count, matrix.row_count, matrix.values.data(), column_count, reflectors.data(), work,
                          size, status);
  });
  call_with_workspace("dorglq", [&](double* work, int size, int& status) {
    get_openblas().dorglq(column_count, matrix.row_count, column_count, matrix.values.data(), column_count,
                          reflectors.data(), work, size, status);
  });
  return matrix;
}

Eigendecomposition compute_eigendecomposition(DenseMatrix symmetric, Index eigenvector_count) {
  const Index order = symmetric.row_count;
  Eigendecomposition decomposition{std::vector<double>(order), DenseMatrix(eigenvector_count, order)};
  std::vector<int> integer_workspace(3 + 5 * order);
  call_with_workspace("dsyevd", [&](double* work, int size, int& status) {
    get_openblas().dsyevd("V", "L", order, symmetric.values.data(), order, decomposition.eigenvalues.data(), work, size,
                          integer_workspace.data(), std::ssize(integer_workspace), status, 1, 1);
  });
  std::ranges::reverse(decomposition.eigenvalues);
  for (Index i = 0; i < eigenvector_count; ++i) {
    std::ranges::copy(symmetric.get_row(order - 1 - i), decomposition.eigenvectors.get_row(i).begin());
  }
  return decomposition;
}

}  // namespace rankwise
