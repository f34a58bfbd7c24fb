#include "convert/low_rank.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "core/error.hpp"

namespace rankwise {
namespace {

/// The ratio of K's energy to V's after scaling, without calibration; with it the ratio is 1. Both were tuned on
/// perplexity.
constexpr double kUncalibratedKeyWeight = 0.25;
/// The fraction of the mean eigenvalue added to the diagonal of the second moments. It keeps input directions that a
/// short sample misses ordered by the weights.
constexpr double kDamping = 1e-3;

double compute_dot_product(std::span<const double> first, std::span<const double> second) {
  return std::inner_product(first.begin(), first.end(), second.begin(), 0.0);
}

/// Returns W times the damped second moments. Multiplying the result by Wᵀ gives Σ y yᵀ over the outputs y.
DenseMatrix apply_second_moments(const DenseMatrix& weight, const DenseMatrix* second_moments) {
  DenseMatrix result = weight;
  if (second_moments == nullptr) return result;
  double trace = 0;
  for (Index i = 0; i < second_moments->row_count; ++i) trace += second_moments->get_row(i)[i];
  for (double& value : result.values) value *= kDamping * trace / static_cast<double>(second_moments->row_count);
  add_matmul(weight, *second_moments, result);
  return result;
}

/// Returns the left singular vectors and the squared singular values. The vectors are orthonormal even where the
/// singular values are near zero.
Eigendecomposition compute_left_singular_vectors(const DenseMatrix& weight, const DenseMatrix* second_moments,
                                                 Index vector_count) {
  if (weight.row_count <= weight.column_count) {
    return compute_eigendecomposition(apply_second_moments(weight, second_moments) * transpose(weight), vector_count);
  }
  // A tall `weight`: solve the smaller eigenproblem in its column space.
  const DenseMatrix basis = compute_orthonormal_basis(weight);
  Eigendecomposition decomposition =
      compute_left_singular_vectors(transpose(basis) * weight, second_moments, vector_count);
  decomposition.eigenvectors = decomposition.eigenvectors * transpose(basis);
  return decomposition;
}

/// Returns the scales that balance K's and V's energy. Neither exceeds 1, so the latent's norm is at most that of
/// [K; V], and the latent cannot overflow a dtype that holds K and V.
std::pair<double, double> compute_kv_scales(const DenseMatrix& keys, const DenseMatrix& values,
                                            const DenseMatrix* second_moments) {
  const auto compute_energy = [&](const DenseMatrix& weight) {
    return compute_dot_product(apply_second_moments(weight, second_moments).values, weight.values);
  };
  const double key_energy = compute_energy(keys);
  const double value_energy = compute_energy(values);
  require(std::isfinite(key_energy + value_energy),
          "a layer's K or V is not finite; check the model's weights with `rankwise logits`");
  const double key_weight = second_moments != nullptr ? 1 : kUncalibratedKeyWeight;
  const double ratio = key_energy > 0 && value_energy > 0 ? std::sqrt(key_weight * value_energy / key_energy) : 1;
  return {std::min(1.0, ratio), std::min(1.0, 1 / ratio)};
}

}  // namespace

KvFactors factorize_kv(const DenseMatrix& keys, const DenseMatrix& values, const DenseMatrix* second_moments,
                       Index latent_dim) {
  const auto [key_scale, value_scale] = compute_kv_scales(keys, values, second_moments);
  DenseMatrix stacked(keys.row_count + values.row_count, keys.column_count);
  auto target = stacked.values.begin();
  for (const double value : keys.values) *target++ = value * key_scale;
  for (const double value : values.values) *target++ = value * value_scale;

  const auto [energies, singular_vectors] = compute_left_singular_vectors(stacked, second_moments, latent_dim);
  KvFactors factors{singular_vectors * stacked, DenseMatrix(keys.row_count, latent_dim),
                    DenseMatrix(values.row_count, latent_dim)};
  for (Index component = 0; component < latent_dim; ++component) {
    const double* singular_vector = singular_vectors.get_row(component).data();
    for (Index row = 0; row < keys.row_count; ++row) {
      factors.key_up.get_row(row)[component] = *singular_vector++ / key_scale;
    }
    for (Index row = 0; row < values.row_count; ++row) {
      factors.value_up.get_row(row)[component] = *singular_vector++ / value_scale;
    }
  }
  if (energies.front() > 0) {
    factors.retained_energy =
        std::reduce(energies.begin(), energies.begin() + latent_dim) / std::reduce(energies.begin(), energies.end());
  }
  return factors;
}

}  // namespace rankwise
