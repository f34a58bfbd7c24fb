#include "kernels/cpu/moe.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <utility>

namespace rankwise::cpu {
namespace {

float compute_sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

void compute_scores(ScoringFunction scoring, std::span<const float> logits, std::span<float> scores) {
  if (scoring == ScoringFunction::sigmoid) {
    std::ranges::transform(logits, scores.begin(), compute_sigmoid);
    return;
  }
  const float max_logit = std::ranges::max(logits);
  std::ranges::transform(logits, scores.begin(), [&](float logit) { return std::exp(logit - max_logit); });
  const float sum = std::ranges::fold_left(scores, 0.0F, std::plus{});
  for (float& score : scores) score /= sum;
}

/// Zeroes the keys of the experts outside the best groups.
void mask_groups(const RoutingRule& rule, std::span<PackedArgmax> keys) {
  const int size = static_cast<int>(keys.size()) / rule.group_count;
  std::array<PackedArgmax, kMaxExpertCount> storage;
  const std::span groups(storage.data(), rule.group_count);
  for (int group = 0; group < rule.group_count; ++group) {
    const auto get_score = [&](int i) { return unpack_score(keys[group * size + i]); };
    groups[group] = pack_argmax(rule.compute_group_score(size, get_score), group);
  }
  std::ranges::sort(groups, std::greater{});
  for (const PackedArgmax group : groups.subspan(rule.selected_group_count)) {
    std::ranges::fill(keys.subspan(Index{unpack_token(group)} * size, size), 0);
  }
}

void route_row(const RouteOp& op, Index row) {
  const int expert_count = op.get_expert_count();
  std::array<float, kMaxExpertCount> scores;
  compute_scores(op.rule.scoring, std::span(op.logits.get_row<float>(row), expert_count),
                 std::span(scores).first(expert_count));

  std::array<PackedArgmax, kMaxExpertCount> storage;
  const std::span keys(storage.data(), expert_count);
  for (int expert = 0; expert < expert_count; ++expert) {
    keys[expert] =
        pack_argmax(scores[expert] + (op.correction_bias == nullptr ? 0 : op.correction_bias[expert]), expert);
  }
  if (op.rule.is_grouped()) mask_groups(op.rule, keys);
  std::ranges::partial_sort(keys, keys.begin() + op.rule.top_k, std::greater{});

  std::int32_t* const ids = op.routes.expert_ids + row * op.routes.slot_count;
  float* const weights = op.routes.weights + row * op.routes.slot_count;
  float score_sum = 0;
  for (int slot = 0; slot < op.rule.top_k; ++slot) {
    ids[slot] = unpack_token(keys[slot]);
    score_sum += scores[ids[slot]];
  }
  for (int slot = 0; slot < op.rule.top_k; ++slot) {
    weights[slot] = op.rule.compute_weight(scores[ids[slot]], score_sum) * op.get_expert_scale(ids[slot]);
  }
  if (op.routes.slot_count == op.rule.top_k) return;
  ids[op.rule.top_k] = expert_count;
  weights[op.rule.top_k] = op.has_shared_gate ? compute_sigmoid(op.logits.get_row<float>(row)[expert_count]) : 1;
}

/// Adds the weighted down biases of the experts of `row` to its output.
void add_down_biases(const ExpertsOp& op, Index row) {
  for (Index assignment = row * op.routes.slot_count; assignment < (row + 1) * op.routes.slot_count; ++assignment) {
    const float* const bias = op.experts[op.routes.expert_ids[assignment]].down_bias;
    if (bias == nullptr) continue;
    const float weight = op.routes.weights[assignment];
    if (!op.is_fixed_point()) {
      auto* const output = op.output.get_row<float>(row);
      for (Index i = 0; i < op.output.column_count; ++i) output[i] += weight * bias[i];
      continue;
    }
    auto* const sums = reinterpret_cast<std::uint64_t*>(op.sums.get_row(row));
    for (Index i = 0; i < op.sums.column_count; ++i) {
      if (const float term = weight * bias[i]; std::abs(term) < kFixedPointBound) {
        sums[i] += static_cast<std::int64_t>(term * kFixedPointScale);
      } else {
        op.sums.get_overflow_flags(row)[i / FixedPointSums::kGroupSize] = 1;
      }
    }
  }
}

}  // namespace

void route_rows(const RouteOp& op, ThreadPool& pool) {
  constexpr Index kCostPerExpert = 16;  // An exponential and its share of the sort, in units of one copied element.
  pool.for_each_row(op.logits.row_count, kCostPerExpert * op.logits.column_count,
                    [&](Index row) { route_row(op, row); });
}

void Experts::sort_assignments(const ExpertsOp& op) {
  const std::span ids(op.routes.expert_ids, op.routes.get_assignment_count());
  std::vector<std::int32_t> cursors(op.experts.size());
  for (const std::int32_t id : ids) ++cursors[id];
  groups_.clear();
  std::int32_t position_count = 0;
  for (std::size_t id = 0; id < cursors.size(); ++id) {
    const std::int32_t count = std::exchange(cursors[id], -1);
    if (count == 0 || op.experts[id].get_intermediate_size() == 0) continue;
    cursors[id] = std::exchange(position_count, position_count + count);
    groups_.push_back({op.experts[id], {cursors[id], position_count}});
  }
  assignments_.resize(position_count);
  positions_.assign(ids.size(), -1);
  for (std::int32_t assignment = 0; assignment < std::ssize(ids); ++assignment) {
    std::int32_t& cursor = cursors[ids[assignment]];
    if (cursor < 0) continue;
    positions_[assignment] = cursor;
    assignments_[cursor++] = assignment;
  }
}

template <class GetRow>
void Experts::run_gemms(Index max_column_count, const GetRow& get_row) {
  Index byte_count = 0;
  tasks_.clear();
  for (Group& group : groups_) {
    group.packed_input = linear_.get_packed_layout(group.gemm);
    byte_count += group.packed_input.get_byte_count();
    const Index band_count = ceil_div(group.positions.size(), Linear::kMaxBandRows);
    for (Index band = 0; band < band_count; ++band) {
      for (Index panel = 0; panel * kPanelRows < group.gemm.weight->get_row_count(); ++panel) {
        tasks_.push_back({&group, partition_evenly(group.positions.size(), band, band_count), panel});
      }
    }
  }
  std::byte* memory = packed_inputs_.get_matrix(1, byte_count / Index{sizeof(float)}).get_row(0);
  for (Group& group : groups_) {
    group.packed_input.data = std::exchange(memory, memory + group.packed_input.get_byte_count());
  }

  pool_.for_each_row(std::ssize(assignments_), max_column_count, [&](Index position) {
    const Group& group =
        *std::ranges::partition_point(groups_, [&](const Group& other) { return other.positions.end <= position; });
    const ScaledRow row = get_row(position);
    linear_.pack_row(group.gemm, row.values, row.factor, group.packed_input, position - group.positions.begin);
  });
  pool_.run(std::ssize(tasks_), [&](Index index, int thread) {
    const auto& [group, rows, panel] = tasks_[index];
    linear_.run_task(group->gemm, group->packed_input, rows, panel, thread);
  });
}

template <class T>
void Experts::sum_slots(const Routes& routes, Strided<const T> terms, Strided<T> output, Index column_count) const {
  pool_.for_each_row(routes.row_count, column_count, [&](Index row) {
    T* const sums = output.first + row * output.stride;
    std::fill_n(sums, column_count, 0);
    for (const Index position : std::span(positions_).subspan(row * routes.slot_count, routes.slot_count)) {
      if (position < 0) continue;
      std::transform(sums, sums + column_count, terms.first + position * terms.stride, sums, std::plus{});
    }
  });
}

void Experts::run(const ExpertsOp& op) {
  sort_assignments(op);
  const Index hidden_size = op.input.column_count;
  const auto get_intermediate = [&](const Group& group) {
    return op.intermediate.slice_rows(group.positions).slice_columns({0, group.expert.get_intermediate_size()});
  };

  for (Group& group : groups_) {
    group.gemm = {.input = {.row_count = group.positions.size(), .column_count = hidden_size},
                  .weight = group.expert.gate_up,
                  .bias = group.expert.gate_up_bias,
                  .epilogue = ActivationEpilogue{op.activation, true, get_intermediate(group), op.swiglu}};
  }
  run_gemms(hidden_size, [&](Index position) {
    return ScaledRow{op.input.get_row<float>(assignments_[position] / op.routes.slot_count), 1};
  });

  FixedPointSums terms{nullptr, op.is_fixed_point() ? std::ssize(assignments_) : 0, hidden_size};
  terms.data = fixed_point_terms_.get_matrix(2, terms.get_word_count()).get_row<std::int64_t>(0);
  for (Group& group : groups_) {
    group.gemm = {.input = get_intermediate(group), .weight = group.expert.down};
    if (op.is_fixed_point()) {
      group.gemm.epilogue =
          FixedPointEpilogue{{kExpertBlockSize, group.expert.get_intermediate_size(), kExpertBlockSize},
                             {terms.get_row(group.positions.begin), group.positions.size(), hidden_size}};
    } else {
      group.gemm.epilogue = StoreEpilogue{op.expert_outputs.slice_rows(group.positions)};
    }
  }
  run_gemms(op.intermediate.column_count, [&](Index position) {
    return ScaledRow{op.intermediate.get_row<float>(position), op.routes.weights[assignments_[position]]};
  });

  if (op.is_fixed_point()) {
    // Unsigned, because the sums of a group whose overflow flag is set may wrap.
    const Index stride = terms.get_stride();
    sum_slots<std::uint64_t>(op.routes, {reinterpret_cast<const std::uint64_t*>(terms.data), stride},
                             {reinterpret_cast<std::uint64_t*>(op.sums.data), stride}, stride);
  } else {
    sum_slots<float>(op.routes, {op.expert_outputs.get_row<float>(0), op.expert_outputs.stride},
                     {op.output.get_row<float>(0), op.output.stride}, hidden_size);
  }
  if (std::ranges::any_of(op.experts, &Expert::down_bias)) {
    pool_.for_each_row(op.routes.row_count, hidden_size, [&](Index row) { add_down_biases(op, row); });
  }
}

}  // namespace rankwise::cpu
