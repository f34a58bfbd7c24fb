#include "kernels/fixtures.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace rankwise::testing {
namespace {

constexpr float kEpsilon = 0.125F;  // Large enough to affect the result in every type.

}  // namespace

std::string describe(const Heads& heads) {
  return fmt::format("{} query and {} KV heads, group {}, offset {}, sizes {} and {}", heads.query_count,
                     heads.kv_count, heads.group_size, heads.group_offset, heads.key_size, heads.value_size);
}

float get_test_scale(const Heads& heads) { return 2 / std::sqrt(static_cast<float>(heads.key_size)); }

HostMatrix slice_table(const HostMatrix& table, Range rows, Range columns) {
  HostMatrix part(rows.size(), columns.size());
  for (Index row = 0; row < part.get_row_count(); ++row) {
    std::ranges::copy(table[rows.begin + row].subspan(columns.begin, columns.size()), part[row].begin());
  }
  return part;
}

HostMatrix concatenate_columns(const std::vector<HostMatrix>& tables) {
  Index columns = 0;
  for (const HostMatrix& table : tables) columns += table.get_column_count();
  HostMatrix result(tables[0].get_row_count(), columns);
  for (Index row = 0; row < result.get_row_count(); ++row) {
    auto next = result[row].begin();
    for (const HostMatrix& table : tables) next = std::ranges::copy(table[row], next).out;
  }
  return result;
}

void expect_same_bits(const HostMatrix& actual, const HostMatrix& expected) {
  Comparison comparison("bits", actual);
  for (Index row = 0; row < expected.get_row_count(); ++row) {
    comparison.expect_written(row);
    for (Index column = 0; const double value : expected[row]) {
      if (std::signbit(value) != std::signbit(actual[row][column]) && value == 0) FAIL_CHECK("a zero changed its sign");
      comparison.expect(row, column++, {value});
    }
  }
  comparison.report();
}

HostMatrix round_to_fp8(const HostMatrix& table, float scale) {
  HostMatrix rounded(table.get_row_count(), table.get_column_count());
  for (Index row = 0; row < table.get_row_count(); ++row) {
    std::ranges::transform(table[row], rounded[row].begin(), [scale](double value) {
      const double scaled = std::clamp<double>(static_cast<float>(value) * (1 / scale), -448, 448);
      const double spacing = std::ldexp(1, std::clamp(std::ilogb(scaled), -6, 8) - 3);
      return std::nearbyint(scaled / spacing) * spacing * scale;
    });
  }
  return rounded;
}

NormOptions NormOptions::make_from_bits(Index number) {
  return {(number & 1) != 0 ? NormKind::layer : NormKind::rms, (number & 2) != 0, (number & 4) != 0, (number & 8) != 0,
          number % 3 == 0};
}

std::string NormOptions::describe() const {
  return fmt::format("{} norm{}{}{}", kind == NormKind::rms ? "rms" : "layer", residual ? " +residual" : "",
                     update_bias ? " +update_bias" : "", bias ? " +norm_bias" : "");
}

NormFixture::NormFixture(Backend& backend, Random& random, Index rows, Index columns, NormOptions options)
    : precision_(backend),
      options_(options),
      residual_(HostMatrix::make_random(random, rows, columns, precision_.activations, 2)),
      update_(HostMatrix::make_random(random, rows, columns, precision_.activations, 1, 0.5)),
      update_bias_(HostMatrix::make_random(random, 1, columns, DType::f32)),
      weight_(HostMatrix::make_random(random, 1, columns, DType::f32, 0.25, 1)),
      bias_(HostMatrix::make_random(random, 1, columns, DType::f32, 0.5)),
      device_residual_(backend, residual_),
      device_update_(backend, update_),
      sum_(backend, rows, columns),
      output_(backend, rows, columns),
      device_update_bias_(upload_vector(backend, update_bias_)),
      device_weight_(upload_vector(backend, weight_)),
      device_bias_(upload_vector(backend, bias_)),
      device_sum_scale_(backend, std::vector{kSumScale}) {}

AddNormOp NormFixture::get_op() const {
  return {.residual = options_.residual ? device_residual_.get_view() : Matrix{},
          .update = device_update_.get_view(),
          .update_bias = options_.update_bias ? device_update_bias_.data() : nullptr,
          .sum = sum_.get_view(),
          .norm = {options_.kind, kEpsilon, device_weight_.data(), options_.bias ? device_bias_.data() : nullptr},
          .output = output_.get_view(),
          .sum_scale = options_.sum_scale ? device_sum_scale_.data() : nullptr};
}

NoisyRow NormFixture::get_expected_sum(Index row) const {
  NoisyRow sum = make_exact_row(update_[row]);
  const Row residuals = residual_[row];
  const Row biases = update_bias_[0];
  for (Index i = 0; i < update_.get_column_count(); ++i) {
    const double residual = options_.residual ? residuals[i] : 0;
    const double bias = options_.update_bias ? biases[i] : 0;
    const double error = kUlp * (std::abs(sum.values[i]) + std::abs(residual) + std::abs(bias));
    sum.values[i] = (sum.values[i] + residual + bias) * (options_.sum_scale ? kSumScale : 1);
    sum.errors[i] = Bounded{sum.values[i], error}.round_to(precision_.activations).error;
  }
  return sum;
}

NoisyRow NormFixture::get_expected_output(Index row) const {
  return normalize_row(get_expected_sum(row), options_.kind, kEpsilon, weight_[0], options_.bias ? bias_[0] : Row{},
                       precision_);
}

void NormFixture::check_sum(Random& random) const {
  Comparison sum("sum", sum_.read());
  for (Index row = 0; row < update_.get_row_count(); ++row) sum.expect_written(row);
  for (const Index row : sample_indices(random, update_.get_row_count(), 17)) {
    const NoisyRow expected = get_expected_sum(row);
    for (Index i = 0; i < update_.get_column_count(); ++i) sum.expect(row, i, {expected.values[i], expected.errors[i]});
  }
  sum.report();
}

GuardedCache::GuardedCache(Backend& backend, const Heads& heads, Index page_count, PagePartition partition,
                           KvFormat format)
    : heads_(heads),
      page_count_(page_count),
      partition_(partition),
      format_(format),
      memory_(backend,
              get_row_count() * (heads.key_size + heads.value_size) * format.get_stored_size(backend.get_dtype())) {
  Random random(page_count);
  const Index width = heads.key_size + heads.value_size;
  if (format.is_fp8) {
    memory_.write(std::vector(get_row_count() * width, std::byte{0x7E}));
    return;
  }
  upload(backend, HostMatrix::make_random(random, get_row_count(), width, backend.get_dtype(), 8000),
         {memory_.data(), backend.get_dtype(), get_row_count(), width, width});
}

Index GuardedCache::get_row_count() const {
  const Index pair_count = partition_.is_split ? partition_.end - partition_.begin : heads_.kv_count * kPageClassCount;
  return page_count_ * kPageTokens * pair_count / kPageClassCount;
}

void GuardedCache::poison(Index page) const {
  Backend& backend = memory_.get_backend();
  const std::vector bytes(
      kPageTokens * heads_.get_kv_elements_per_token() * format_.get_stored_size(backend.get_dtype()), kGuard);
  backend.copy(memory_.data() + page * std::ssize(bytes), bytes.data(), std::ssize(bytes));
}

void GuardedCache::fill(const HostMatrix& rows, const std::vector<std::int32_t>& slots) const {
  Backend& backend = memory_.get_backend();
  KvCache cache = get_view();
  cache.heads = {heads_.kv_count, heads_.kv_count, 1, 0, heads_.key_size, heads_.value_size};
  HostMatrix identity(rows.get_column_count(), rows.get_column_count());
  for (Index i = 0; i < rows.get_column_count(); ++i) identity[i][i] = 1;
  const auto weight = make_weight(backend, identity);
  const GuardedMatrix input(backend, rows);
  const GuardedMatrix queries(backend, rows.get_row_count(), cache.heads.get_query_columns().size());
  const GuardedArray device_slots(backend, slots);
  constexpr Index kStepRows = 512;
  for (Index first = 0; first < rows.get_row_count(); first += kStepRows) {
    const Range step{first, std::min(rows.get_row_count(), first + kStepRows)};
    const RopeCacheEpilogue epilogue{
        {.row_count = step.size()}, device_slots.data() + first, cache, queries.get_view().slice_rows(step)};
    backend.run(LinearOp{.input = input.get_view().slice_rows(step), .weight = weight.get(), .epilogue = epilogue});
  }
  backend.synchronize();
}

std::vector<std::int32_t> make_permutation(Random& random, Index count) {
  std::vector<std::int32_t> numbers(count);
  std::ranges::iota(numbers, 0);
  std::ranges::shuffle(numbers, random);
  return numbers;
}

}  // namespace rankwise::testing
