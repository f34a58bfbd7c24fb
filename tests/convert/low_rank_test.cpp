#include "convert/low_rank.hpp"

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <cmath>
#include <numeric>
#include <random>

namespace rankwise::testing {
namespace {

constexpr double kTolerance = 1e-9;

/// Seeded random matrices, and reference linear algebra that does not use OpenBLAS.
class MatrixFixture {
 protected:
  DenseMatrix make_random_matrix(Index row_count, Index column_count, double scale = 1) {
    DenseMatrix matrix(row_count, column_count);
    for (double& value : matrix.values) value = scale * std::normal_distribution()(generator_);
    return matrix;
  }

  DenseMatrix make_orthonormal_rows(Index row_count, Index column_count) {
    DenseMatrix matrix = make_random_matrix(row_count, column_count);
    for (Index row = 0; row < row_count; ++row) {
      const std::span vector = matrix.get_row(row);
      for (Index other = 0; other <= row; ++other) {
        const double overlap = std::inner_product(vector.begin(), vector.end(), matrix.get_row(other).begin(), 0.0);
        for (Index i = 0; i < column_count; ++i) {
          vector[i] = other < row ? vector[i] - overlap * matrix.get_row(other)[i] : vector[i] / std::sqrt(overlap);
        }
      }
    }
    return matrix;
  }

  static DenseMatrix transpose_reference(const DenseMatrix& matrix) {
    DenseMatrix result(matrix.column_count, matrix.row_count);
    for (Index row = 0; row < matrix.row_count; ++row) {
      for (Index column = 0; column < matrix.column_count; ++column) {
        result.get_row(column)[row] = matrix.get_row(row)[column];
      }
    }
    return result;
  }

  /// Multiplies the first `term_count` columns of `left` by the first `term_count` rows of `right`; 0 means all.
  static DenseMatrix multiply_reference(const DenseMatrix& left, const DenseMatrix& right, Index term_count = 0) {
    DenseMatrix result(left.row_count, right.column_count);
    for (Index row = 0; row < left.row_count; ++row) {
      for (Index term = 0; term < (term_count > 0 ? term_count : left.column_count); ++term) {
        for (Index i = 0; i < right.column_count; ++i) {
          result.get_row(row)[i] += left.get_row(row)[term] * right.get_row(term)[i];
        }
      }
    }
    return result;
  }

  static double compute_norm(const DenseMatrix& matrix) {
    return std::sqrt(std::inner_product(matrix.values.begin(), matrix.values.end(), matrix.values.begin(), 0.0));
  }

  static double compute_relative_error(DenseMatrix actual, const DenseMatrix& expected) {
    for (std::size_t i = 0; i < actual.values.size(); ++i) actual.values[i] -= expected.values[i];
    return compute_norm(actual) / compute_norm(expected);
  }

 private:
  std::mt19937 generator_{7};
};

TEST_CASE_METHOD(MatrixFixture, "truncating the factors discards only the trailing singular values") {
  const auto [output_count, hidden_size] = GENERATE(std::pair{6, 20}, std::pair{9, 6}, std::pair{6, 12});
  constexpr Index kLatentDim = 6;
  const DenseMatrix inputs = make_orthonormal_rows(kLatentDim, hidden_size);
  // K and V share right singular vectors, with singular values 1, 1/2, 1/4, ..., so the K/V scales have no effect.
  const auto make_projection = [&, output_count = output_count](double scale) {
    DenseMatrix directions = make_orthonormal_rows(kLatentDim, output_count);
    for (Index i = 0; i < kLatentDim; ++i) {
      for (double& value : directions.get_row(i)) value *= std::ldexp(scale, -i);
    }
    return multiply_reference(transpose_reference(directions), inputs);
  };
  const DenseMatrix keys = make_projection(30);
  const DenseMatrix values = make_projection(0.1);
  const KvFactors factors = factorize_kv(keys, values, nullptr, kLatentDim);
  for (Index latent_dim = 1; latent_dim <= kLatentDim; ++latent_dim) {
    CAPTURE(output_count, hidden_size, latent_dim);
    const double discarded_energy =
        (std::pow(4, -latent_dim) - std::pow(4, -kLatentDim)) / (1 - std::pow(4, -kLatentDim));
    CHECK(std::abs(compute_relative_error(multiply_reference(factors.key_up, factors.down, latent_dim), keys) -
                   std::sqrt(discarded_energy)) < kTolerance);
    CHECK(std::abs(compute_relative_error(multiply_reference(factors.value_up, factors.down, latent_dim), values) -
                   std::sqrt(discarded_energy)) < kTolerance);
    CHECK(std::abs(factorize_kv(keys, values, nullptr, latent_dim).retained_energy - (1 - discarded_energy)) <
          kTolerance);
  }
}

TEST_CASE_METHOD(MatrixFixture, "full rank reconstructs K and V from bounded factors, even for singular inputs") {
  const auto [output_count, hidden_size] = GENERATE(std::pair{8, 30}, std::pair{20, 12}, std::pair{8, 16});
  const Index true_rank = GENERATE(2, 30);
  const double key_scale = GENERATE(1e-4, 1.0, 1e4);
  CAPTURE(output_count, hidden_size, true_rank, key_scale);
  const DenseMatrix keys = multiply_reference(make_random_matrix(output_count, true_rank, key_scale),
                                              make_random_matrix(true_rank, hidden_size));
  const DenseMatrix values =
      multiply_reference(make_random_matrix(output_count, true_rank), make_random_matrix(true_rank, hidden_size));
  const DenseMatrix sample = make_random_matrix(3, hidden_size);
  const DenseMatrix second_moments = multiply_reference(transpose_reference(sample), sample);

  for (const DenseMatrix* weighting : {static_cast<const DenseMatrix*>(nullptr), &second_moments}) {
    const Index latent_dim = std::min(2 * output_count, hidden_size);
    const KvFactors factors = factorize_kv(keys, values, weighting, latent_dim);
    CHECK(compute_relative_error(multiply_reference(factors.key_up, factors.down), keys) < kTolerance);
    CHECK(compute_relative_error(multiply_reference(factors.value_up, factors.down), values) < kTolerance);
    // Rounding errors grow with the product of the factors' norms, and the latent's range with the norm of `down`.
    CHECK(compute_norm(factors.key_up) * compute_norm(factors.down) < 4 * std::sqrt(latent_dim) * compute_norm(keys));
    CHECK(compute_norm(factors.value_up) * compute_norm(factors.down) <
          4 * std::sqrt(latent_dim) * compute_norm(values));
    CHECK(compute_norm(factors.down) < compute_norm(keys) + compute_norm(values));
  }
}

TEST_CASE_METHOD(MatrixFixture, "a zero projection stays zero, and the other one uses the entire latent") {
  const DenseMatrix values = make_random_matrix(4, 10);
  const KvFactors factors = factorize_kv(DenseMatrix(4, 10), values, nullptr, 4);
  CHECK(compute_norm(multiply_reference(factors.key_up, factors.down)) < kTolerance);
  CHECK(compute_relative_error(multiply_reference(factors.value_up, factors.down), values) < kTolerance);
}

TEST_CASE_METHOD(MatrixFixture, "with second moments, the latent spans the subspace of the inputs") {
  const Index output_count = GENERATE(8, 24);
  const DenseMatrix keys = make_random_matrix(output_count, 32);
  const DenseMatrix values = make_random_matrix(output_count, 32);
  const DenseMatrix inputs = multiply_reference(make_random_matrix(32, 4), make_random_matrix(4, 50));
  const DenseMatrix second_moments = multiply_reference(inputs, transpose_reference(inputs));
  const auto compute_key_error = [&](const KvFactors& factors) {
    return compute_relative_error(multiply_reference(factors.key_up, multiply_reference(factors.down, inputs)),
                                  multiply_reference(keys, inputs));
  };
  CHECK(compute_key_error(factorize_kv(keys, values, &second_moments, 4)) < 0.01);
  CHECK(compute_key_error(factorize_kv(keys, values, nullptr, 4)) > 0.5);
}

}  // namespace
}  // namespace rankwise::testing
