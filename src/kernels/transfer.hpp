#pragma once

#include <span>
#include <vector>

#include "kernels/backend.hpp"

namespace rankwise {

/// Copies dense row-major `values` to `target`, a device matrix that is not a column slice.
void upload_matrix(Backend& backend, std::span<const float> values, const Matrix& target);

/// Synchronizes `backend`, and returns `source`, which is not a column slice, as dense row-major floats.
std::vector<float> download_matrix(Backend& backend, const Matrix& source);

}  // namespace rankwise
