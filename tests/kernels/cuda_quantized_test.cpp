// The CUDA backend's kernels for quantized weights, in every format. linear_test.cpp checks them with every epilogue.

#include <algorithm>
#include <cmath>
#include <limits>
#include <ranges>

#include "kernels/quantized_fixture.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

HostMatrix compute_product(Backend& backend, const HostMatrix& input, const Weight& weight, DType output_type) {
  const GuardedMatrix device_input(backend, input);
  const GuardedMatrix output(backend, input.get_row_count(), weight.get_row_count(), output_type);
  backend.run(
      LinearOp{.input = device_input.get_view(), .weight = &weight, .epilogue = StoreEpilogue{output.get_view()}});
  return output.read();
}

/// Checks a sample of `actual` against input weightᵀ. A kernel may round each element of `weight` to `weight_type`.
void check_product(Random& random, HostMatrix actual, const HostMatrix& input, const HostMatrix& weight,
                   DType weight_type, DType output_type) {
  Comparison output("product", std::move(actual));
  for (Index row = 0; row < input.get_row_count(); ++row) output.expect_written(row);
  for (const Index column : sample_indices(random, weight.get_row_count(), 16)) {
    NoisyRow elements = make_exact_row(weight[column]);
    for (auto [value, error] : std::views::zip(elements.values, elements.errors)) {
      error = Bounded{value}.round_to(weight_type).error;
    }
    for (const Index row : sample_indices(random, input.get_row_count(), 5)) {
      output.expect(row, column, dot(elements, input[row]).round_to(output_type));
    }
  }
  output.report();
}

void check_every_format(Backend& backend) {
  constexpr Index kOutputSize = 150;
  constexpr Index kInputSize = 648;
  const DType dtype = backend.get_dtype();
  Random random(70);
  for (const WeightFormat& format : list_quantized_formats(kInputSize)) {
    const QuantizedFixture fixture(random, kOutputSize, kInputSize, format, ScaleKind::arbitrary);
    // These shards have scale slots of each width, and groups that no slot fits.
    for (const auto& [columns, row_counts] : {std::pair<Range, std::vector<Index>>{{0, kInputSize}, {1, 7, 130}},
                                              {{64, 264}, {1, 12, 50}},
                                              {{96, 299}, {1, 20}},
                                              {{3, 40}, {2}}}) {
      const auto weight = fixture.make_weight(backend, {0, kOutputSize}, columns);
      const HostMatrix values = slice_table(fixture.get_values(), {0, kOutputSize}, columns);
      for (const Index row_count : row_counts) {
        CAPTURE(format.encoding, format.scale_type, format.get_group_count(), columns.begin, row_count);
        const HostMatrix input = HostMatrix::make_random(random, row_count, columns.size(), dtype);
        check_product(random, compute_product(backend, input, *weight, dtype), input, values, dtype, dtype);
      }
    }
  }
}

void check_every_element(Backend& backend) {
  constexpr Index kOutputSize = 21;
  constexpr Index kInputSize = 200;
  Random random(71);
  HostMatrix identity(kInputSize, kInputSize);
  for (Index i = 0; i < kInputSize; ++i) identity[i][i] = 1;
  for (const WeightFormat& format : list_quantized_formats(kInputSize)) {
    const QuantizedFixture fixture(random, kOutputSize, kInputSize, format, ScaleKind::power_of_two);
    const auto weight = fixture.make_weight(backend, {0, kOutputSize}, {0, kInputSize});
    for (const Range rows : {Range{0, kInputSize}, Range{100, 164}, Range{199, 200}}) {
      CAPTURE(format.encoding, format.scale_type, format.get_group_count(), rows.size());
      HostMatrix expected(rows.size(), kOutputSize);
      for (Index row = 0; row < rows.size(); ++row) {
        for (Index column = 0; column < kOutputSize; ++column) {
          expected[row][column] = fixture.get_values()[column][rows.begin + row] + 0.0;  // A sum turns -0 into +0.
        }
      }
      expect_same_bits(
          compute_product(backend, slice_table(identity, rows, {0, kInputSize}), *weight, backend.get_dtype()),
          expected);
    }
  }
}

/// On 8 SMs, these select each tile width of the tiled GEMM, several tiles for a block, and 8 splits of K.
void check_large_shapes(Backend& backend) {
  if (backend.is_exact() || backend.get_dtype() == DType::f32) return;  // These dequantize every shape alike.
  struct Case {
    Index output_size;
    Index input_size;
    std::vector<Index> row_counts;
    DType output_type;
  };
  const DType dtype = backend.get_dtype();
  Random random(74);
  for (const auto& [output_size, input_size, row_counts, output_type] : {
           Case{1100, 136, {1, 3, 40}, DType::f32},
           Case{40, 4360, {1, 9, 64}, dtype},
           Case{600, 1160, {1}, dtype},
           Case{200, 648, {400, 700}, dtype},
           Case{300, 264, {600}, DType::f32},
           Case{1200, 136, {70}, dtype},
       }) {
    for (const WeightFormat& format :
         {make_grouped_format({WeightEncoding::int4, {0}, ScaleType::bf16}, 32, input_size), {WeightEncoding::int8}}) {
      const QuantizedFixture fixture(random, output_size, input_size, format, ScaleKind::arbitrary);
      const auto weight = fixture.make_weight(backend, {0, output_size}, {0, input_size});
      for (const Index row_count : row_counts) {
        CAPTURE(format.encoding, output_size, input_size, row_count);
        const HostMatrix input = HostMatrix::make_random(random, row_count, input_size, dtype);
        check_product(random, compute_product(backend, input, *weight, output_type), input, fixture.get_values(), dtype,
                      output_type);
      }
    }
  }
}

/// Returns rows that `encoding` represents exactly with their own scales. Row 1 is zero.
HostMatrix make_representable_input(Random& random, Index row_count, Index column_count, WeightEncoding encoding) {
  const int max_code = encoding == WeightEncoding::int8 ? 127 : 126;
  HostMatrix input(row_count, column_count);
  for (Index row = 0; row < row_count; ++row) {
    const double scale = row == 1 ? 0 : std::ldexp(1, -8 - static_cast<int>(row % 3));
    for (double& value : input[row]) {
      const auto code = static_cast<int>(sample_uniform_index(random, max_code + 1));
      value = get_code_value(encoding, code) * (sample_uniform_index(random, 2) == 0 ? scale : -scale);
    }
    input[row][row % column_count] = -get_code_value(encoding, max_code) * scale;
  }
  return input;
}

void check_quantized_inputs(Backend& backend) {
  if (backend.is_exact() || backend.get_dtype() == DType::f32) return;  // These never quantize an input.
  using enum WeightEncoding;
  constexpr Index kOutputSize = 200;
  constexpr Index kInputSize = 652;
  Random random(75);
  for (WeightFormat format : {{int8}, {fp8_e4m3}, make_grouped_format({fp8_e4m3}, 128, kInputSize)}) {
    format.allows_quantized_input = true;
    const QuantizedFixture fixture(random, kOutputSize, kInputSize, format, ScaleKind::arbitrary);
    const auto weight = fixture.make_weight(backend, {0, kOutputSize}, {0, kInputSize});
    for (const auto& [row_count, output_type] : {std::pair{Index{130}, DType::f32}, {600, backend.get_dtype()}}) {
      CAPTURE(format.encoding, format.get_group_count(), row_count);
      // The error of a bf16 weight also covers the reduced precision in which Hopper accumulates FP8 products.
      const HostMatrix input = make_representable_input(random, row_count, kInputSize, format.encoding);
      check_product(random, compute_product(backend, input, *weight, output_type), input, fixture.get_values(),
                    DType::bf16, output_type);
    }

    // The rows of a random matrix overlap in memory, and those of a slice do not.
    HostMatrix input =
        slice_table(HostMatrix::make_random(random, 130, kInputSize, backend.get_dtype()), {0, 130}, {0, kInputSize});
    input[7][300] = std::numeric_limits<double>::quiet_NaN();
    Comparison output("product", compute_product(backend, input, *weight, DType::f32));
    for (Index row = 0; row < input.get_row_count(); ++row) output.expect_written(row, row != 7);
    for (const Index row : {0, 8, 129}) {
      NoisyRow rounded = make_exact_row(input[row]);
      const double max_magnitude = std::abs(std::ranges::max(input[row], {}, [](double x) { return std::abs(x); }));
      for (auto [value, error] : std::views::zip(rounded.values, rounded.errors)) {
        error = format.encoding == int8 ? max_magnitude / 254 : std::abs(value) / 16;
      }
      for (const Index column : sample_indices(random, kOutputSize, 20)) {
        output.expect(row, column, dot(rounded, fixture.get_values()[column]));
      }
    }
    output.report();
  }
}

void check_quantized_embedding(Backend& backend) {
  constexpr Index kWidth = 141;
  Random random(72);
  const QuantizedFixture fixture(random, 70, kWidth, {WeightEncoding::int8}, ScaleKind::power_of_two);
  const auto table = fixture.make_weight(backend, {0, 70}, {0, kWidth});
  const std::vector<Token> ids{10, 79, 9, 33, 80};
  const GuardedArray device_ids(backend, ids);
  const GuardedMatrix output(backend, std::ssize(ids), kWidth);
  backend.run(
      EmbedOp{.table = table.get(), .first_id = 10, .ids = device_ids.data(), .output = output.get_view(), .scale = 2});
  HostMatrix expected(std::ssize(ids), kWidth);
  for (const Index row : {0, 1, 3}) {
    std::ranges::transform(fixture.get_values()[ids[row] - 10], expected[row].begin(), [](double x) { return 2 * x; });
  }
  expect_same_bits(output.read(), expected);
}

/// Weights of many sizes fill several slabs, while others are freed.
void check_weight_lifetimes(Backend& backend) {
  constexpr Index kInputSize = 64;
  Random random(73);
  std::vector<std::pair<HostMatrix, std::unique_ptr<Weight>>> weights;
  std::vector<std::unique_ptr<Weight>> unused;
  for (Index i = 0; i < 12; ++i) {
    if (i % 5 == 4) unused.clear();
    unused.push_back(backend.make_weight(sample_uniform_index(random, 20'000), kInputSize));
    if (i % 3 == 0) continue;
    const HostMatrix values = HostMatrix::make_random(random, 1 + i, kInputSize, backend.get_dtype());
    weights.emplace_back(values, make_weight(backend, values));
  }
  const HostMatrix input = HostMatrix::make_random(random, 1, kInputSize, backend.get_dtype());
  for (const auto& [values, weight] : weights) {
    check_product(random, compute_product(backend, input, *weight, DType::f32), input, values, DType::f32, DType::f32);
  }
}

}  // namespace

TEST_CASE("CUDA GEMMs match float64 for every quantized format and shard", "[cuda][quantized]") {
  run_on_backends(get_cuda_backends(), check_every_format);
}

TEST_CASE("CUDA GEMMs decode every element of a quantized weight exactly", "[cuda][quantized]") {
  run_on_backends(get_cuda_backends(), check_every_element);
}

TEST_CASE("quantized CUDA GEMMs match float64 with every tiling", "[cuda][quantized]") {
  run_on_backends(get_cuda_backends(), check_large_shapes);
}

TEST_CASE("CUDA GEMMs of 8-bit inputs match float64, and propagate NaN", "[cuda][quantized]") {
  run_on_backends(get_cuda_backends(), check_quantized_inputs);
}

TEST_CASE("the CUDA backend embeds from an int8 table", "[cuda][quantized]") {
  run_on_backends(get_cuda_backends(), check_quantized_embedding);
}

TEST_CASE("weights that share a slab keep their values when others are freed", "[cuda][linear]") {
  run_on_backends(get_cuda_backends(), check_weight_lifetimes);
}

}  // namespace rankwise::testing
