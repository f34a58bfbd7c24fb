#include <cmath>
#include <numeric>

#include "kernels/fixtures.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

constexpr float kHeadEpsilon = 0.01F;
constexpr Index kRows = 70;

double compute_sum_of_squares(Row row, Range columns) {
  const Row part = row.subspan(columns.begin, columns.size());
  return std::inner_product(part.begin(), part.end(), part.begin(), 0.0);
}

/// Returns [Q|K|V] with Q and K normalized, and V if `normalizes_values`. `means` has no columns for a per-head norm.
HostMatrix normalize_qk(const HostMatrix& qkv, const Heads& heads, Row weight, const HostMatrix& means,
                        bool normalizes_values) {
  HostMatrix result(qkv.get_row_count(), qkv.get_column_count());
  for (Index row = 0; row < qkv.get_row_count(); ++row) {
    std::ranges::copy(qkv[row], result[row].begin());
    for (Index column = 0; column < heads.get_key_columns().end; ++column) {
      const Index part = column < heads.get_query_columns().end ? 0 : 1;
      const Index element = column % heads.key_size;
      const bool per_head = means.get_column_count() == 0;
      const double head_mean =
          compute_sum_of_squares(qkv[row], Range{0, heads.key_size}.shift_by(column - element)) / heads.key_size;
      result[row][column] *= weight[per_head ? part * heads.key_size + element : column] /
                             std::sqrt((per_head ? head_mean
                                                 : (part == 0 ? std::reduce(means[row].begin(), means[row].end() - 1)
                                                              : means[row].back())) +
                                       kHeadEpsilon);
    }
    const Range values = heads.get_value_columns();
    for (Index column = values.begin; normalizes_values && column < values.end; ++column) {
      const Range head = Range{0, heads.value_size}.shift_by(column - (column - values.begin) % heads.value_size);
      result[row][column] /= std::sqrt(compute_sum_of_squares(qkv[row], head) / heads.value_size + kHeadEpsilon);
    }
  }
  return result;
}

void check_norm(Backend& backend, Random& random, const Heads& heads, bool per_head, bool normalizes_values = false) {
  INFO(describe(heads) << (per_head ? "; each head" : "; all heads"));
  const Precision precision(backend);
  const HostMatrix qkv =
      HostMatrix::make_random(random, kRows, heads.get_value_columns().end, precision.activations, 3);
  const HostMatrix weight = HostMatrix::make_random(random, 1, heads.get_key_columns().end, DType::f32, 0.25, 1);
  const HostMatrix means =
      HostMatrix::make_random(random, kRows, per_head ? 0 : heads.group_size + 1, DType::f32, 0.5, 9);
  const HostMatrix expected = normalize_qk(qkv, heads, weight[0], means, normalizes_values);

  std::vector<std::int32_t> slots(kRows);
  std::ranges::iota(slots, 0);
  const GuardedMatrix input(backend, qkv);
  const GuardedMatrix device_means(backend, means, DType::f32);
  const GuardedMatrix queries(backend, kRows, heads.get_query_columns().size());
  const GuardedArray device_slots(backend, slots);
  const GuardedArray device_weight = upload_vector(backend, weight);
  const GuardedCache cache(backend, heads, 2);
  QkNormOp op{input.get_view(),
              per_head ? Matrix{} : device_means.get_view(),
              kHeadEpsilon,
              device_weight.data(),
              {.slots = device_slots.data(), .cache = cache.get_view(), .queries = queries.get_view()},
              normalizes_values};
  backend.run(op);
  cache.read();
  Comparison query_comparison("queries", queries.read());

  // The cache is opaque, so it is read by attention over a window of two.
  const GuardedMatrix output(backend, kRows, heads.get_output_width());
  const GuardedArray pages(backend, std::vector{0, 1});
  const GuardedArray sequence(backend, std::vector{SequenceRows{0, kRows, kRows, 0}});
  const float scale = 1 / std::sqrt(static_cast<float>(heads.key_size));
  backend.run(PagedAttentionOp{queries.get_view(),
                               cache.get_view(),
                               {sequence.data(), pages.data(), 1},
                               scale,
                               {.window = 2},
                               output.get_view()});
  Comparison cache_comparison("attention to the cache", output.read());

  const auto add_error_bound = [&](double value, DType type) {
    return Bounded{value, std::abs(value) * kUlp * (8 + std::sqrt(heads.key_size))}.round_to(type);
  };
  // If `queries` is as wide as the input, it also receives K and V.
  const GuardedMatrix second_input(backend, qkv);
  const GuardedMatrix full_output(backend, kRows, qkv.get_column_count());
  op.qkv = second_input.get_view();
  op.epilogue = {.slots = device_slots.data(), .cache = {.heads = heads}, .queries = full_output.get_view()};
  backend.run(op);
  Comparison qkv_comparison("[Q|K|V]", full_output.read());
  for (Index column = 0; const double value : expected[kRows - 1]) {
    qkv_comparison.expect(kRows - 1, column++, add_error_bound(value, precision.activations));
  }
  qkv_comparison.report();

  for (Index row = 1; row < kRows; ++row) {
    for (Index column = 0; column < heads.get_query_columns().end; ++column) {
      query_comparison.expect(row, column, add_error_bound(expected[row][column], precision.activations));
    }
    const auto head = static_cast<int>(row % heads.query_count);
    std::vector<AttendedKey> keys;
    for (const Row token : {expected[row - 1], expected[row]}) {
      const Index kv_head = heads.get_kv_head(head);
      keys.push_back({token.subspan(heads.get_key_columns().begin + kv_head * heads.key_size, heads.key_size),
                      token.subspan(heads.get_value_columns().begin + kv_head * heads.value_size, heads.value_size)});
      for (const double value : token.subspan(heads.get_key_columns().begin)) {
        keys.back().error = std::max(keys.back().error, add_error_bound(value, precision.weights).error);
      }
    }
    const Row query = query_comparison.get_actual()[row].subspan(Index{head} * heads.key_size, heads.key_size);
    for (Index column = Index{head} * heads.value_size;
         const Bounded value : attend(query, keys, heads.value_size, scale, precision)) {
      cache_comparison.expect(row, column++, value);
    }
  }
  query_comparison.report();
  cache_comparison.report();
}

}  // namespace

BACKEND_TEST("norms of Q and K match float64", "[rows]") {
  Random random(10);
  for (const Heads& heads : {Heads{2, 1, 2, 0, 16, 16}, Heads{7, 3, 3, 1, 128, 128}, Heads{3, 2, 2, 1, 20, 36}}) {
    for (const bool per_head : {false, true}) check_norm(backend, random, heads, per_head);
    check_norm(backend, random, heads, true, true);
  }
}

BACKEND_TEST("mean squares cover only the rank's columns, which may be empty", "[rows]") {
  Random random(11);
  const HostMatrix qkv = HostMatrix::make_random(random, kRows, 1500, backend.get_activation_type());
  const GuardedMatrix input(backend, qkv);
  for (const Range keys : {Range{1200, 1328}, Range{1328, 1328}}) {
    constexpr Index kSize = 64;
    const GuardedMatrix output(backend, kRows, 48, DType::f32);
    const std::array parts{MeanSquaresOp::Part{{0, 1088}, 3, 40}, MeanSquaresOp::Part{keys, 1, 8}};
    backend.run(MeanSquaresOp{input.get_view(), kSize, parts[0], parts[1], output.get_view()});
    Comparison means("mean squares", output.read());
    for (Index row = 0; row < kRows; ++row) {
      for (Index column = 0; const auto& [columns, first_head, global_head_count] : parts) {
        for (Index head = 0; head < global_head_count; ++head) {
          const Range local_columns =
              Range{0, kSize}.shift_by(columns.begin + (head - first_head) * kSize).intersect(columns);
          const double term = local_columns.empty() ? 0
                                                    : compute_sum_of_squares(qkv[row], local_columns) /
                                                          static_cast<double>(kSize * global_head_count);
          means.expect(row, column++, {term, term * kUlp * std::sqrt(kSize)});
        }
      }
    }
    means.report();
  }
}

}  // namespace rankwise::testing
