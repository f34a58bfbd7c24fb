#pragma once

// A row-parallel layer's output, before and after its all-reduce. Layers return a `Partial` and consume a `Reduced`,
// and only a `Communicator` converts one to the other, so a forgotten all-reduce does not compile.

#include <optional>

#include "kernels/backend.hpp"
#include "parallel/overlap.hpp"

namespace rankwise {

struct Rank;
struct WeightSpec;

/// A layer's global output, identical on every rank.
class Reduced {
 public:
  const Matrix& get_values() const { return values_; }
  /// Returns the bias that the consumer must still add to each row, or null.
  const float* get_bias() const { return bias_; }

 private:
  friend class Communicator;
  Reduced(const Matrix& values, const float* bias) : values_(values), bias_(bias) {}

  Matrix values_;
  const float* bias_;
};

/// Device memory for a row-parallel GEMM's output: an activation matrix and, under --exact, its fixed-point sums.
class PartialBuffer {
 public:
  PartialBuffer() = default;
  PartialBuffer(const Rank& rank, Index max_row_count, Index column_count);

  Matrix get_rows(Index row_count) const { return values_.view.slice_first_rows(row_count); }

 private:
  friend class Partial;

  OwnedMatrix values_;
  Buffer fixed_point_sums_;
};

/// How `rank` sums a row-parallel weight's input dimension: in floating point, or under --exact in fixed point.
class ReductionPlan {
 public:
  /// Throws if --exact is set and `weight` has more than `kMaxReductionBlocks` sharding units.
  ReductionPlan(const Rank& rank, const WeightSpec& weight);

 private:
  friend class Partial;

  Backend* backend_;
  double mean_input_size_ = 0;  ///< Over the ranks.
  std::optional<ReductionBlocks> blocks_;
};

/// One rank's term of a layer's output.
class [[nodiscard]] Partial {
 public:
  /// `term` is already computed. The all-reduce overwrites it.
  explicit Partial(const Matrix& term) : values_(term) {}
  /// The term is input · weightᵀ. The GEMM runs in `Communicator::all_reduce`, which may fuse the two.
  Partial(const ReductionPlan& plan, const Matrix& input, const Weight& weight, const float* bias,
          const PartialBuffer& output);
  /// The term is the result of `experts`, which runs here. `output` replaces its output matrix and sums.
  Partial(Backend& backend, ExpertsOp experts, const PartialBuffer& output);

 private:
  friend class Communicator;

  /// These two require `gemm_`.
  Partial slice_rows(Range rows) const;
  OverlapCandidate get_overlap_candidate() const;
  /// Enqueues the rounding of the fixed-point sums, if there are any.
  void round_sums() const;

  Matrix values_;
  const float* bias_ = nullptr;
  FixedPointSums sums_;  ///< If not empty, the GEMM writes these, and `values_` receives their rounded total.
  Backend* backend_ = nullptr;
  std::optional<LinearOp> gemm_;
  double mean_input_size_ = 0;  ///< Of `gemm_`, over the ranks.
};

}  // namespace rankwise
