// Routing and the experts' grouped GEMMs, against float64 references.

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <ranges>
#include <set>
#include <span>

#include "kernels/quantized_fixture.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

/// Returns the indices of the `count` largest values, largest first, and lowest index first among equal ones.
std::vector<std::int32_t> find_top_indices(const std::vector<double>& values, Index count) {
  std::vector<std::int32_t> indices(values.size());
  std::ranges::iota(indices, 0);
  std::ranges::stable_sort(indices, std::greater{}, [&](std::int32_t i) { return values[i]; });
  indices.resize(count);
  return indices;
}

struct ReferenceRoute {
  std::vector<std::int32_t> ids;
  std::vector<double> weights;
};

ReferenceRoute compute_reference_route(Row logits, Row bias, const RoutingRule& rule) {
  double exp_sum = 0;
  for (const double logit : logits) exp_sum += std::exp(logit);
  std::vector<double> scores;
  std::vector<double> keys;
  for (const double logit : logits) {
    scores.push_back(std::exp(logit) / (rule.scoring == ScoringFunction::softmax ? exp_sum : 1 + std::exp(logit)));
    keys.push_back(scores.back() + (bias.empty() ? 0 : bias[keys.size()]));
  }
  const Index group_size = std::ssize(logits) / rule.group_count;
  std::vector<double> group_scores;
  for (const auto group : keys | std::views::chunk(group_size)) {
    std::vector<double> sorted(group.begin(), group.end());
    std::ranges::sort(sorted, std::greater{});
    group_scores.push_back(sorted[0] + (rule.sums_top_two ? sorted[1] : 0));
  }
  const std::vector<std::int32_t> groups = find_top_indices(group_scores, rule.selected_group_count);
  for (Index id = 0; id < std::ssize(keys); ++id) {
    if (!std::ranges::contains(groups, id / group_size)) keys[id] = -kInfinity;
  }
  ReferenceRoute route{find_top_indices(keys, rule.top_k)};
  double sum = 0;
  for (const std::int32_t id : route.ids) sum += scores[id];
  for (const std::int32_t id : route.ids) {
    route.weights.push_back(rule.scale * scores[id] / (rule.normalizes ? sum : 1));
  }
  return route;
}

BACKEND_TEST("routing selects and weights the experts of each rule", "[moe]") {
  struct Case {
    int expert_count;
    RoutingRule rule;
    bool has_bias = false;
    int shared_count = 0;
    bool has_scales = false;  ///< Of the routed experts; the shared expert then has a gate.
  };
  constexpr auto kSigmoid = ScoringFunction::sigmoid;
  Random random(1);
  for (const auto& [expert_count, rule, has_bias, shared_count, has_scales] : {
           Case{1, {}},
           Case{6, {.top_k = 6}},
           Case{40, {.top_k = 8, .normalizes = true, .scale = 0.25}},
           Case{160, {.top_k = 6, .scale = 16, .group_count = 8, .selected_group_count = 3}, false, 1},
           Case{12, {3, kSigmoid, true, 2.5, 4, 2, true}, true, 1},
           Case{32, {.top_k = 4, .normalizes = true}, false, 1, true},
           Case{256, {8, kSigmoid, true, 2.5, 8, 4, true}, true},
           Case{kMaxExpertCount, {.top_k = 10, .scoring = kSigmoid}, true},
       }) {
    CAPTURE(expert_count);
    // Row 0 is all ties, and row 1 is NaN.
    HostMatrix logits(select_size(40, 6), expert_count + (has_scales ? 1 : 0));
    std::ranges::fill(logits[1], std::numeric_limits<double>::quiet_NaN());
    for (Index row = 2; row < logits.get_row_count(); ++row) {
      for (double& logit : logits[row]) logit = static_cast<float>(2 * sample_normal(random));
    }
    const HostMatrix bias = HostMatrix::make_random(random, 1, expert_count, DType::f32, 0.5, -0.5);
    const GuardedMatrix device_logits(backend, logits, DType::f32);
    const GuardedArray<float> device_bias = upload_vector(backend, bias);
    const HostMatrix scales = HostMatrix::make_random(random, 1, expert_count, DType::f32, 0.1, 1);
    const GuardedArray<float> device_scales = upload_vector(backend, scales);
    const int slot_count = rule.top_k + shared_count;
    const GuardedArray<std::int32_t> device_ids(backend, logits.get_row_count() * slot_count);
    const GuardedArray<float> device_weights(backend, logits.get_row_count() * slot_count);
    backend.run(RouteOp{device_logits.get_view(),
                        has_bias ? device_bias.data() : nullptr,
                        rule,
                        {device_ids.data(), device_weights.data(), logits.get_row_count(), slot_count},
                        has_scales,
                        has_scales ? device_scales.data() : nullptr});

    const std::vector<std::int32_t> all_ids = device_ids.read();
    const std::vector<float> weights = device_weights.read();
    for (Index row = 0; row < logits.get_row_count(); ++row) {
      CAPTURE(row);
      const std::vector ids(&all_ids[row * slot_count], &all_ids[row * slot_count] + slot_count);
      if (row == 1) {
        CHECK(std::ssize(std::set(ids.begin(), ids.end())) == slot_count);
        CHECK(std::ranges::all_of(ids, [&](Index id) { return Range{0, expert_count + shared_count}.contains(id); }));
        CHECK(std::isnan(weights[row * slot_count]));
        continue;
      }
      ReferenceRoute expected =
          compute_reference_route(logits[row].first(expert_count), has_bias ? bias[0] : Row{}, rule);
      if (has_scales) {
        for (const auto [id, weight] : std::views::zip(expected.ids, expected.weights)) weight *= scales[0][id];
        expected.weights.push_back(1 / (1 + std::exp(-logits[row].back())));
      }
      expected.ids.resize(slot_count, expert_count);
      expected.weights.resize(slot_count, 1);
      CHECK(ids == expected.ids);
      for (const auto [slot, weight] : std::views::enumerate(expected.weights)) {
        CHECK(std::abs(weights[row * slot_count + slot] - weight) <= 1e-5 * weight);
      }
    }
  }
}

/// Random experts, inputs and routes. Expert 0 is in no route, and its dense weights are NaN.
class ExpertsFixture {
 public:
  /// With `is_quantized`, the experts' encodings rotate through int8, FP8 and dense. `format_indices` overrides them,
  /// from expert 1 on, with elements of `list_quantized_formats`.
  ExpertsFixture(Backend& backend, Index row_count, Index hidden_size, const std::vector<Index>& intermediate_sizes,
                 int slot_count, bool is_quantized = false, std::span<const int> format_indices = {})
      : backend_(backend),
        slot_count_(slot_count),
        input_(HostMatrix::make_random(random_, row_count, hidden_size, backend.get_dtype(), is_quantized ? 0.25 : 1)) {
    for (const auto [id, size] : std::views::enumerate(intermediate_sizes)) {
      const auto encoding = static_cast<WeightEncoding>(is_quantized ? 2 * id % 3 : 0);
      const auto get_format = [&](Index column_count) {
        if (id == 0 || id > std::ssize(format_indices)) return WeightFormat{encoding, {0, column_count / 4 * 2}};
        return list_quantized_formats(column_count).at(format_indices[id - 1]);
      };
      gate_ups_.push_back(make_random_weight(2 * size, hidden_size, get_format(hidden_size), id == 0));
      downs_.push_back(make_random_weight(hidden_size, size, get_format(size), id == 0));
    }
    for (Index row = 0; row < row_count; ++row) {
      for (const std::int32_t id : make_permutation(random_, std::ssize(downs_) - 1) | std::views::take(slot_count)) {
        ids_.push_back(id + 1);
        weights_.push_back(static_cast<float>(1 + sample_uniform_index(random_, 1000)) / 1000);
      }
    }
  }

  /// Runs `rows` on `rank_count` simulated ranks, which split each expert's blocks. Several ranks need
  /// `is_fixed_point`.
  HostMatrix run(Range rows, bool is_fixed_point, int rank_count = 1) const {
    const Index hidden_size = input_.get_column_count();
    const GuardedMatrix output(backend_, rows.size(), hidden_size);
    FixedPointSums sums{nullptr, is_fixed_point ? rows.size() : 0, hidden_size};
    const GuardedArray<std::int64_t> words(backend_, sums.get_word_count());
    sums.data = words.data();
    std::vector<std::int64_t> totals(sums.get_word_count());
    for (int rank = 0; rank < rank_count; ++rank) {
      run_shard(rows, rank, rank_count, output.get_view(), sums);
      std::ranges::transform(totals, words.read(), totals.begin(), std::plus{});
    }
    words.write(totals);
    if (is_fixed_point) backend_.run(RoundSumsOp{sums, output.get_view()});
    return output.read();
  }

  void check_output(HostMatrix actual) {
    const Precision precision(backend_);
    Comparison comparison("output", std::move(actual));
    for (Index row = 0; row < input_.get_row_count(); ++row) comparison.expect_written(row);
    for (const Index row : sample_indices(random_, input_.get_row_count(), 12)) {
      std::vector<Bounded> sums(input_.get_column_count());
      for (Index assignment = row * slot_count_; assignment < (row + 1) * slot_count_; ++assignment) {
        const NoisyRow intermediate = compute_intermediate(row, assignment);
        for (const auto [column, sum] : std::views::enumerate(sums)) {
          const Bounded bias = get_bias(down_biases_, assignment, column) * Bounded{weights_[assignment]};
          sum =
              sum + (dot(intermediate, downs_[ids_[assignment]].values[column]) + bias).round_to(precision.activations);
        }
      }
      for (const auto [column, sum] : std::views::enumerate(sums)) {
        // Each reduction block may be truncated to fixed point.
        comparison.expect(row, column, (sum + Bounded{0, 16 / kFixedPointScale}).round_to(precision.activations));
      }
    }
    comparison.report();
  }

  void scale_route_weight(Index assignment, float factor) { weights_[assignment] *= factor; }

  /// Adds biases, and replaces SwiGLU with its clamped form.
  void use_gpt_oss_experts() {
    for (const HostWeight& gate_up : gate_ups_) {
      gate_up_biases_.push_back(HostMatrix::make_random(random_, 1, gate_up.values.get_row_count(), DType::f32));
      down_biases_.push_back(HostMatrix::make_random(random_, 1, input_.get_column_count(), DType::f32));
    }
    activation_ = Activation::clamped_swiglu;
  }

 private:
  static constexpr SwigluParams kSwiglu{.alpha = 1.702F, .limit = 1.25F};

  struct HostWeight {
    HostMatrix values;
    std::optional<QuantizedFixture> quantized;
    WeightEncoding encoding = WeightEncoding::dense;
  };

  HostWeight make_random_weight(Index row_count, Index column_count, const WeightFormat& format, bool is_nan) {
    if (is_nan || row_count * column_count == 0) {
      return {HostMatrix(row_count, column_count, std::numeric_limits<double>::quiet_NaN())};
    }
    if (!format.is_quantized()) {
      return {
          HostMatrix::make_random(random_, row_count, column_count, backend_.get_dtype(), 1 / std::sqrt(column_count))};
    }
    const QuantizedFixture quantized(random_, row_count, column_count, format, ScaleKind::power_of_two);
    return {quantized.get_values(), quantized, format.encoding};
  }

  Bounded get_bias(const std::vector<HostMatrix>& biases, Index assignment, Index column) const {
    return {biases.empty() ? 0 : biases[ids_[assignment]][0][column]};
  }

  NoisyRow compute_intermediate(Index row, Index assignment) const {
    const NoisyRow x =
        add_input_quantization_error(make_exact_row(input_[row]), gate_ups_[ids_[assignment]].encoding, backend_);
    const HostMatrix& gate_up = gate_ups_[ids_[assignment]].values;
    NoisyRow intermediate;
    for (Index i = 0; i < gate_up.get_row_count(); i += 2) {
      const Bounded gate = dot(x, gate_up[i]) + get_bias(gate_up_biases_, assignment, i);
      const Bounded up = dot(x, gate_up[i + 1]) + get_bias(gate_up_biases_, assignment, i + 1);
      const Bounded product = activation_ == Activation::clamped_swiglu ? apply_clamped_swiglu(kSwiglu, gate, up)
                                                                        : activate(activation_, gate) * up;
      const Bounded value = (product * Bounded{weights_[assignment]}).round_to(backend_.get_dtype());
      intermediate.values.push_back(value.value);
      intermediate.errors.push_back(value.error);
    }
    return add_input_quantization_error(intermediate, downs_[ids_[assignment]].encoding, backend_);
  }

  void run_shard(Range rows, int rank, int rank_count, const Matrix& output, const FixedPointSums& sums) const {
    const Range all_columns{0, input_.get_column_count()};
    std::vector<std::unique_ptr<Weight>> device_weights;
    const auto upload_slice = [&](const HostWeight& weight, Range weight_rows, Range columns) {
      const bool has_codes = weight.quantized && !weight_rows.empty() && !columns.empty();
      device_weights.push_back(has_codes ? weight.quantized->make_weight(backend_, weight_rows, columns)
                                         : make_weight(backend_, slice_table(weight.values, weight_rows, columns)));
      return device_weights.back().get();
    };
    std::deque<GuardedArray<float>> biases;
    std::vector<Expert> experts;
    Index max_size = 0;
    for (const auto [id, down] : std::views::enumerate(downs_)) {
      const Index size = down.values.get_column_count();
      const Range blocks = partition_evenly(ceil_div(size, kExpertBlockSize), (rank + id) % rank_count, rank_count);
      const Range part{std::min(size, blocks.begin * kExpertBlockSize), std::min(size, blocks.end * kExpertBlockSize)};
      experts.push_back({upload_slice(gate_ups_[id], {2 * part.begin, 2 * part.end}, all_columns),
                         upload_slice(down, all_columns, part)});
      max_size = std::max(max_size, part.size());
      if (down_biases_.empty()) continue;
      experts.back().gate_up_bias =
          biases.emplace_back(upload_vector(backend_, gate_up_biases_[id])).data() + 2 * part.begin;
      if (rank == 0) experts.back().down_bias = biases.emplace_back(upload_vector(backend_, down_biases_[id])).data();
    }
    const Buffer table = backend_.make_expert_table(experts);
    const GuardedArray<std::int32_t> ids(backend_, ids_);
    const GuardedArray<float> weights(backend_, weights_);
    const Routes routes{ids.data() + rows.begin * slot_count_, weights.data() + rows.begin * slot_count_, rows.size(),
                        slot_count_};
    const GuardedMatrix input(backend_, slice_table(input_, rows, all_columns));
    const GuardedMatrix intermediate(backend_, routes.get_assignment_count(), max_size);
    const GuardedMatrix expert_outputs(backend_, routes.get_assignment_count(), all_columns.size());
    backend_.run(ExpertsOp{.input = input.get_view(),
                           .routes = routes,
                           .experts = experts,
                           .table = table.get(),
                           .activation = activation_,
                           .swiglu = kSwiglu,
                           .intermediate = intermediate.get_view(),
                           .expert_outputs = expert_outputs.get_view(),
                           .output = output,
                           .sums = sums});
    intermediate.read_bytes();  // These check the guards.
    expert_outputs.read_bytes();
  }

  Backend& backend_;
  Random random_{2};
  int slot_count_;
  HostMatrix input_;
  std::vector<HostWeight> gate_ups_;
  std::vector<HostWeight> downs_;
  std::vector<HostMatrix> gate_up_biases_;
  std::vector<HostMatrix> down_biases_;
  Activation activation_ = Activation::silu;
  std::vector<std::int32_t> ids_;
  std::vector<float> weights_;
};

BACKEND_TEST("experts give the weighted sum of their outputs", "[moe]") {
  struct Case {
    Index row_count;
    Index hidden_size;
    std::vector<Index> intermediate_sizes;
    int slot_count;
    bool is_quantized = false;
  };
  std::vector<Index> many_sizes(600);
  for (Index& size : many_sizes | std::views::stride(select_size(1, 10))) size = 8;
  // The row counts select each tile size, and the long sums wrap each pipeline.
  for (const auto& [row_count, hidden_size, sizes, slot_count, is_quantized] : {
           Case{1, 780, {8, 40, 0, 7}, 3},
           Case{1, 44, {0, 780}, 1},
           Case{5, 72, {64, 136, 0, 24, 64, 7}, 2},
           Case{3, 24, {0, 0, 0}, 2},
           Case{20, 24, many_sizes, 4},
           Case{50, 264, {8, 72, 0, 24}, 2},
           Case{270, 44, {8, 72, 24}, 2},
           Case{1, 72, {8, 72, 24, 40}, 3, true},
           Case{30, 72, {8, 136, 24, 0, 40}, 2, true},
       }) {
    CAPTURE(row_count, hidden_size, is_quantized);
    ExpertsFixture fixture(backend, row_count, hidden_size, sizes, slot_count, is_quantized);
    fixture.check_output(fixture.run({0, row_count}, backend.is_exact()));
  }
}

BACKEND_TEST("experts add their biases, even if they are empty, and clamp SwiGLU", "[moe]") {
  for (const Index row_count : {1, 5, 50}) {
    CAPTURE(row_count);
    ExpertsFixture fixture(backend, row_count, 76, {8, 136, 0, 7}, row_count == 1 ? 3 : 2, row_count == 5);
    fixture.use_gpt_oss_experts();
    fixture.check_output(fixture.run({0, row_count}, backend.is_exact()));
  }
}

EXACT_TEST("fixed-point experts have the same bits in any batch and on any number of ranks", "[moe]") {
  for (const auto& [is_quantized, has_biases] : {std::pair{false, false}, {true, false}, {false, true}}) {
    CAPTURE(is_quantized, has_biases);
    ExpertsFixture fixture(backend, 40, 72, {8, 200, 136, 40}, 2, is_quantized);
    if (has_biases) fixture.use_gpt_oss_experts();
    const HostMatrix expected = fixture.run({0, 40}, true);
    for (const auto& [rows, rank_count] : {std::pair{Range{0, 40}, 3}, {{7, 8}, 5}, {{30, 35}, 2}}) {
      expect_same_bits(fixture.run(rows, true, rank_count), slice_table(expected, rows, {0, 72}));
    }
  }
}

BACKEND_TEST("experts take weights in every quantized format", "[moe][quantized]") {
  // The row counts select each tile size. Format 6 is in activation order, so its layer needs the general kernel.
  for (const auto& [row_count, formats] : {std::pair<Index, std::vector<int>>{1, {0, 2, 3, 4}},
                                           {1, {1, 5, 7, 8}},
                                           {14, {0, 1, 2, 3, 4, 5, 7, 8}},
                                           {30, {0, 1, 2, 3, 4, 5, 7, 8}},
                                           {70, {2, 4, 7, 8}},
                                           {3, {6, 3, 7, 8}}}) {
    CAPTURE(row_count, formats);
    std::vector<Index> sizes(formats.size() + 1, 40);
    sizes[1] = 136;
    ExpertsFixture fixture(backend, row_count, row_count == 1 ? 1160 : 264, sizes, 4, true, formats);
    if (row_count == 14) fixture.use_gpt_oss_experts();
    const HostMatrix output = fixture.run({0, row_count}, backend.is_exact());
    fixture.check_output(output);
    if (!backend.is_exact() || row_count != 30) continue;
    expect_same_bits(fixture.run({7, 9}, true, 2), slice_table(output, {7, 9}, {0, output.get_column_count()}));
  }
}

EXACT_TEST("an expert that overflows the fixed-point sums makes only its own row NaN", "[moe]") {
  ExpertsFixture fixture(backend, 3, 24, {8, 72, 24}, 2);
  const HostMatrix expected = fixture.run({0, 3}, true);
  fixture.scale_route_weight(2, 1e12F);
  const HostMatrix actual = fixture.run({0, 3}, true);
  CHECK(std::ranges::all_of(actual[1], [](double value) { return std::isnan(value); }));
  for (const Index row : {0, 2}) CHECK(std::ranges::equal(actual[row], expected[row]));
}

}  // namespace
}  // namespace rankwise::testing
