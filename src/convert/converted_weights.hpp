#pragma once

#include <filesystem>
#include <span>

#include "convert/conversion_plan.hpp"
#include "convert/dense_matrix.hpp"
#include "loader/export.hpp"

namespace rankwise {

/// The relative Frobenius error of the converted K and V projection weights over all layers. With
/// `truncate_from_position`, it is the error of the truncated latent.
struct KvWeightError {
  double keys = 0;
  double values = 0;
};

/// Writes the converted weights and config.json, with one layer's attention in memory at a time. `source` matches
/// `conversion.source`. `second_moments` is empty, or holds the second moments of each layer's input.
KvWeightError write_converted_checkpoint(const Checkpoint& source, const ConversionPlan& conversion,
                                         std::span<const DenseMatrix> second_moments,
                                         const std::filesystem::path& directory, const ProgressCallbacks& progress);

}  // namespace rankwise
