// The CPU backend's GEMMs for quantized weights: integer dot products, and their floating-point alternative.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "kernels/quantized_fixture.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

HostMatrix run_gemm(Backend& backend, const HostMatrix& input, const Weight& weight) {
  const GuardedMatrix device_input(backend, input);
  const GuardedMatrix output(backend, input.get_row_count(), weight.get_row_count());
  backend.run(
      LinearOp{.input = device_input.get_view(), .weight = &weight, .epilogue = StoreEpilogue{output.get_view()}});
  return output.read();
}

/// Each row has the values 0, m and -m for a power of two m, which every partition into blocks quantizes without error.
HostMatrix make_ternary_input(Random& random, Index row_count, Index column_count) {
  HostMatrix input(row_count, column_count);
  for (Index row = 0; row < row_count; ++row) {
    for (double& value : input[row]) {
      value = std::ldexp(static_cast<double>(sample_uniform_index(random, 3) - 1), static_cast<int>(row % 5) - 2);
    }
  }
  return input;
}

void check_against_float64(Backend& backend) {
  constexpr Index kOutputSize = 83;
  constexpr Index kInputSize = 1101;
  Random random(60);
  for (const WeightFormat& format : list_quantized_formats(kInputSize)) {
    const QuantizedFixture fixture(random, kOutputSize, kInputSize, format, ScaleKind::arbitrary);
    for (const Range columns : {Range{0, 1056}, Range{3, kInputSize}, Range{64, 64}}) {
      CAPTURE(format.encoding, format.scale_type, format.get_group_count(), columns.begin);
      const auto weight = fixture.make_weight(backend, {0, kOutputSize}, columns);
      const HostMatrix values = slice_table(fixture.get_values(), {0, kOutputSize}, columns);
      const HostMatrix ternary = make_ternary_input(random, 3, columns.size());
      const HostMatrix normal = HostMatrix::make_random(random, 3, columns.size(), DType::f32);
      Comparison lossless("GEMM of a ternary input", run_gemm(backend, ternary, *weight));
      Comparison rounded("GEMM of a normal input", run_gemm(backend, normal, *weight));
      for (Index row = 0; row < 3; ++row) {
        const NoisyRow input = add_input_quantization_error(make_exact_row(normal[row]), format.encoding, backend);
        for (const Index column : sample_indices(random, kOutputSize, 20)) {
          lossless.expect(row, column, dot(make_exact_row(ternary[row]), values[column]));
          rounded.expect(row, column, dot(input, values[column]));
        }
      }
      lossless.report();
      rounded.report();
    }
  }
}

void check_batch_invariance(Backend& backend) {
  constexpr Index kInputSize = 600;
  constexpr Index kOutputSize = 70;
  Random random(61);
  const HostMatrix input = HostMatrix::make_random(random, 23, kInputSize, DType::f32);
  for (const WeightFormat& format : list_quantized_formats(kInputSize)) {
    CAPTURE(format.encoding, format.scale_type, format.get_group_count());
    const QuantizedFixture fixture(random, kOutputSize, kInputSize, format, ScaleKind::arbitrary);
    const auto weight = fixture.make_weight(backend, {0, kOutputSize}, {0, kInputSize});
    const HostMatrix expected = run_gemm(backend, input, *weight);
    for (const Index row_count : {1, 2, 3, 4, 5, 6}) {
      const Range rows{row_count, 2 * row_count};
      expect_same_bits(run_gemm(backend, slice_table(input, rows, {0, kInputSize}), *weight),
                       slice_table(expected, rows, {0, kOutputSize}));
    }
  }
}

void check_extreme_inputs(Backend& backend) {
  constexpr Index kInputSize = 1024;
  using enum WeightEncoding;
  HostMatrix input(5, kInputSize, 1 - 0x1p-20);
  std::ranges::fill(input[1], -1 + 0x1p-20);
  std::ranges::fill(input[2], 0);
  input[3][700] = std::numeric_limits<double>::quiet_NaN();
  input[4][5] = kInfinity;
  for (const auto& [format, code] :
       {std::pair<WeightFormat, int>{{int8}, 128}, {{int4}, 15}, {{fp4_e2m1, {0}, ScaleType::e8m0}, 7}}) {
    CAPTURE(format.encoding);
    const auto weight = backend.make_weight(1, kInputSize, format);
    weight->write_quantized_rows({std::vector(kInputSize, static_cast<std::byte>(code)), std::vector{1.0F}},
                                 std::vector{0});
    const HostMatrix output = run_gemm(backend, input, *weight);
    for (const Index row : {0, 1, 2}) {
      const double expected = input[row][0] * kInputSize * get_code_value(format.encoding, code);
      CHECK(std::abs(output[row][0] - expected) <= 0x1p-14 * std::abs(expected));
    }
    CHECK_FALSE(std::isfinite(output[3][0]));
    CHECK_FALSE(std::isfinite(output[4][0]));
  }
}

void check_embedding(Backend& backend) {
  Random random(62);
  const QuantizedFixture fixture(random, 70, 33, {WeightEncoding::int8}, ScaleKind::power_of_two);
  const auto table = fixture.make_weight(backend, {0, 70}, {0, 33});
  const std::vector<Token> ids{10, 79, 9, 73};
  const GuardedMatrix output(backend, std::ssize(ids), 33);
  backend.run(
      EmbedOp{.table = table.get(), .first_id = 10, .ids = ids.data(), .output = output.get_view(), .scale = 2});
  HostMatrix expected(std::ssize(ids), 33);
  for (const Index row : {0, 1, 3}) {
    std::ranges::transform(fixture.get_values()[ids[row] - 10], expected[row].begin(), [](double x) { return 2 * x; });
  }
  CHECK(output.read() == expected);
}

void check_fixed_point_shards(Backend& backend) {
  constexpr Index kInputSize = 480;
  constexpr Index kBlockSize = 20;
  constexpr Range kOutputs{0, 70};
  Random random(63);
  const HostMatrix input = HostMatrix::make_random(random, 7, kInputSize, DType::f32);
  for (const WeightFormat& format : list_quantized_formats(kInputSize)) {
    CAPTURE(format.encoding, format.scale_type, format.get_group_count());
    const QuantizedFixture fixture(random, kOutputs.size(), kInputSize, format, ScaleKind::arbitrary);
    const auto sum_shards = [&](int rank_count) {
      FixedPointSums sums{nullptr, input.get_row_count(), kOutputs.size()};
      std::vector<std::int64_t> words(sums.get_word_count());
      std::vector<std::int64_t> totals(words);
      sums.data = words.data();
      for (int rank = 0; rank < rank_count; ++rank) {
        const Range blocks = partition_evenly(kInputSize / kBlockSize, rank, rank_count);
        const Range columns{blocks.begin * kBlockSize, blocks.end * kBlockSize};
        const GuardedMatrix shard(backend, slice_table(input, {0, sums.row_count}, columns));
        const auto weight = fixture.make_weight(backend, kOutputs, columns);
        backend.run(LinearOp{.input = shard.get_view(),
                             .weight = weight.get(),
                             .epilogue = FixedPointEpilogue{{kBlockSize, 0, kBlockSize}, sums}});
        std::ranges::transform(totals, words, totals.begin(), std::plus{});
      }
      return totals;
    };
    const std::vector<std::int64_t> expected = sum_shards(1);
    CHECK((sum_shards(5) == expected));
    const Bounded reference = dot(make_exact_row(input[0]), fixture.get_values()[0]);
    CHECK(std::abs(static_cast<double>(expected[0]) / kFixedPointScale - reference.value) <= reference.error);
  }
}

}  // namespace

TEST_CASE("CPU GEMMs match float64 for every quantized format and shard", "[cpu][quantized]") {
  run_on_backends(get_cpu_backends(), check_against_float64);
}

TEST_CASE("a row of a quantized CPU GEMM does not depend on its batch", "[cpu][quantized]") {
  run_on_backends(get_cpu_backends(), check_batch_invariance);
}

TEST_CASE("integer sums do not overflow, and inputs that are not finite propagate", "[cpu][quantized]") {
  run_on_backends(get_cpu_backends(), check_extreme_inputs);
}

TEST_CASE("the CPU backend embeds from an int8 table", "[cpu][quantized]") {
  run_on_backends(get_cpu_backends(), check_embedding);
}

TEST_CASE("exact CPU sums of every quantized format do not depend on the rank count", "[cpu][quantized][exact]") {
  run_on_backends(get_cpu_backends(true), check_fixed_point_shards);
}

}  // namespace rankwise::testing
