#pragma once

// In-place elementwise functions that no GEMM epilogue covers. See operations.hpp for the common contract.

#include "core/matrix.hpp"

namespace rankwise {

/// values *= sigmoid(gates). The matrices have the same shape, and their rows need no alignment.
struct SigmoidGateOp {
  Matrix gates;
  Matrix values;
};

/// logits = cap * tanh(logits / cap).
struct SoftcapOp {
  Matrix logits;  ///< f32
  float cap = 1;
};

}  // namespace rankwise
