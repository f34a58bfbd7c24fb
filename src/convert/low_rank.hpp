#pragma once

#include "convert/dense_matrix.hpp"

namespace rankwise {

/// K ≈ key_up · down and V ≈ value_up · down. The first n components are the optimal rank-n factorization.
struct KvFactors {
  DenseMatrix down;            ///< [latent_dim, hidden_size]
  DenseMatrix key_up;          ///< [kv_head_count * key_size, latent_dim]
  DenseMatrix value_up;        ///< [kv_head_count * value_size, latent_dim]
  double retained_energy = 1;  ///< The fraction of the scaled K and V energy that the factors retain.
};

/// Computes the truncated SVD of the stacked K and V projections. `second_moments` is Σ x xᵀ over a sample of their
/// inputs; if it is null, all input directions have equal weight.
KvFactors factorize_kv(const DenseMatrix& keys, const DenseMatrix& values, const DenseMatrix* second_moments,
                       Index latent_dim);

}  // namespace rankwise
