#pragma once

// Every operation that a backend computes. The contract that they share:
// - Pointers and matrices are in device memory, and matrix rows start on 16-byte boundaries.
// - A matrix has the backend's activation type unless its comment names another. Sums are accumulated in f32.
// - An operation writes nothing outside the rows and columns of its outputs, and its result does not depend on memory
//   outside those of its inputs.

#include <variant>

#include "kernels/ops/attention.hpp"
#include "kernels/ops/delta_net.hpp"
#include "kernels/ops/elementwise.hpp"
#include "kernels/ops/embedding.hpp"
#include "kernels/ops/gemm.hpp"
#include "kernels/ops/kv_cache.hpp"
#include "kernels/ops/moe.hpp"
#include "kernels/ops/norm.hpp"
#include "kernels/ops/sampling.hpp"

namespace rankwise {

using Operation = std::variant<EmbedOp, GatherOp, RopeCosSinOp, ScaleQueriesOp,                  //
                               AddNormOp, MeanSquaresOp, QkNormOp,                               //
                               LinearOp, RoundSumsOp, HeadGemmOp,                                //
                               SigmoidGateOp, SoftcapOp,                                         //
                               RouteOp, ExpertsOp,                                               //
                               CacheLatentsOp, ZeroPagesOp, CopyPagesOp,                         //
                               PagedAttentionOp, MergeAttentionOp, ScorePagesOp, SelectPagesOp,  //
                               LinearAttentionOp, GatedDeltaNetOp, DenseAttentionOp,             //
                               PenalizeOp, MaskLogitsOp, SampleOp, HistogramOp, SelectThresholdOp, LogprobsOp>;

/// Throws if the shapes or types of the operands are inconsistent. Returns false if `operation` has no work.
bool validate_operation(const Operation& operation, DType activation_type);

}  // namespace rankwise
