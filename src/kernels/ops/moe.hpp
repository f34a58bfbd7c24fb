#pragma once

// Mixture of experts: routing, and the grouped GEMMs of the selected experts. See operations.hpp for the common
// contract.

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>

#include "kernels/ops/gemm.hpp"

namespace rankwise {

/// The maximum number of routed experts in a layer.
inline constexpr int kMaxExpertCount = 1024;
/// The size of a reduction block of an expert's intermediate dimension.
inline constexpr int kExpertBlockSize = 64;

enum class ScoringFunction : std::uint8_t { softmax, sigmoid };

/// How a row's router logits select and weight its experts. Ties go to the lower index.
struct RoutingRule {
  int top_k = 1;
  ScoringFunction scoring = ScoringFunction::softmax;
  bool normalizes = false;  ///< Divides the selected scores by their sum.
  float scale = 1;          ///< Multiplies the weights last.
  /// The experts form `group_count` equal, contiguous groups, and only the best `selected_group_count` are eligible.
  int group_count = 1;
  int selected_group_count = 1;
  bool sums_top_two = false;  ///< A group's score is the sum of its two best scores, instead of the best.

  constexpr bool is_grouped() const { return selected_group_count < group_count; }
  /// Returns the weight of a selected expert. `score_sum` is the sum of the selected experts' scores.
  constexpr float compute_weight(float score, float score_sum) const {
    constexpr float kEpsilon = 1e-20F;  // Every sigmoid may underflow.
    return (normalizes ? score / (score_sum + kEpsilon) : score) * scale;
  }
  /// Returns the score of the group whose experts have the scores `get_score(0)` to `get_score(size - 1)`.
  template <class GetScore>
  constexpr float compute_group_score(int size, const GetScore& get_score) const {
    float best = -std::numeric_limits<float>::infinity();
    float second = best;
    for (int i = 0; i < size; ++i) {
      second = std::max(second, std::min(best, get_score(i)));
      best = std::max(best, get_score(i));
    }
    return sums_top_two ? best + second : best;
  }
};

/// The distinct experts of each row. An assignment is one slot of one row, and has index row * slot_count + slot.
struct Routes {
  std::int32_t* expert_ids = nullptr;
  float* weights = nullptr;
  Index row_count = 0;
  int slot_count = 0;

  constexpr Index get_assignment_count() const { return row_count * slot_count; }
};

/// Fills the first `rule.top_k` slots of each row, best expert first. The ids are valid even for NaN logits. If there
/// is one more slot, it gets the shared expert, whose id follows the routed ones. Its weight is 1 unless gated.
struct RouteOp {
  Matrix logits;                           ///< f32 [rows, routed experts], and one more column if `has_shared_gate`
  const float* correction_bias = nullptr;  ///< Optional. It is added to the scores for the selection only.
  RoutingRule rule;
  Routes routes;
  bool has_shared_gate = false;          ///< The shared expert's weight is the sigmoid of the last logit.
  const float* expert_scales = nullptr;  ///< Optional: a factor of each routed expert's weight.

  constexpr int get_expert_count() const { return static_cast<int>(logits.column_count) - (has_shared_gate ? 1 : 0); }
  constexpr float get_expert_scale(int id) const { return expert_scales == nullptr ? 1 : expert_scales[id]; }
};

/// One rank's shard of an expert. Experts may differ in their intermediate size, which may be zero, and in format.
struct Expert {
  const Weight* gate_up = nullptr;      ///< [2 * intermediate size, hidden size], with gate and up rows interleaved
  const Weight* down = nullptr;         ///< [hidden size, intermediate size]
  const float* gate_up_bias = nullptr;  ///< Optional, as is the next. Neither needs alignment.
  /// It is added even if the intermediate size is zero, so only one rank may have it. In fixed point, its product with
  /// the route's weight is a reduction block of its own.
  const float* down_bias = nullptr;

  Index get_intermediate_size() const { return down->get_column_count(); }
};

/// y[row] = Σ down(weight * activation(gate(input[row])) * up(input[row])) + weight * down_bias, over the row's slots.
/// It reads only the weights of the selected experts. `output` may alias `input`.
struct ExpertsOp {
  Matrix input;
  Routes routes;
  std::span<const Expert> experts;   ///< In host memory.
  const std::byte* table = nullptr;  ///< From `Backend::make_expert_table(experts)`.
  bool has_shared_expert = false;    ///< The last expert is in every row's last slot.
  Activation activation = Activation::silu;
  SwigluParams swiglu;
  Matrix intermediate;    ///< Scratch: [assignments, largest intermediate size]
  Matrix expert_outputs;  ///< Scratch: [assignments, hidden size]. Unused with `sums`.
  Matrix output;
  /// If not empty, y is written here instead of to `output`, as the sum of blocks of `kExpertBlockSize` columns.
  FixedPointSums sums;

  constexpr bool is_fixed_point() const { return sums.row_count > 0; }
};

}  // namespace rankwise
