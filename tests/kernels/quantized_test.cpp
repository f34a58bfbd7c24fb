// 8-bit weights. linear_test.cpp checks them with every epilogue.

#include <array>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <ranges>

#include "kernels/quantized_fixture.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

constexpr std::array kQuantizedEncodings = {WeightEncoding::fp8_e4m3, WeightEncoding::int8};

HostMatrix multiply_to_f32(Backend& backend, const HostMatrix& input, const Weight& weight) {
  const GuardedMatrix device_input(backend, input);
  const GuardedMatrix output(backend, input.get_row_count(), weight.get_row_count(), DType::f32);
  backend.run(
      LinearOp{.input = device_input.get_view(), .weight = &weight, .epilogue = StoreEpilogue{output.get_view()}});
  return output.read();
}

std::vector<std::int64_t> multiply_to_words(Backend& backend, const HostMatrix& input, const Weight& weight,
                                            Index block_size) {
  FixedPointSums sums{nullptr, input.get_row_count(), weight.get_row_count()};
  const GuardedMatrix device_input(backend, input);
  const GuardedArray<std::int64_t> words(backend, sums.get_word_count());
  sums.data = words.data();
  backend.run(LinearOp{.input = device_input.get_view(),
                       .weight = &weight,
                       .epilogue = FixedPointEpilogue{{block_size, 0, block_size}, sums}});
  return words.read();
}

}  // namespace

BACKEND_TEST("every 8-bit code decodes to its exact value", "[quantized]") {
  for (const WeightEncoding encoding : kQuantizedEncodings) {
    std::vector<std::byte> codes;
    HostMatrix expected(1, 256);
    for (int i = 0; i < 256; ++i) {
      const int code = encoding == WeightEncoding::fp8_e4m3 && i % 128 == 127 ? 0 : i;
      codes.push_back(static_cast<std::byte>(code));
      expected[0][i] = get_code_value(encoding, code) + 0.0;  // The GEMM's addition turns -0 into +0.
    }
    CHECK(std::ranges::equal(codes, expected[0], {}, [&](std::byte code) {
      return double{decode_weight(encoding, std::to_underlying(code))};
    }));
    const auto weight = backend.make_weight(256, 1, {encoding});
    weight->write_quantized_rows({codes, std::vector(256, 1.0F)},
                                 std::views::iota(0, 256) | std::ranges::to<std::vector>());
    expect_same_bits(multiply_to_f32(backend, HostMatrix(1, 1, 1), *weight), expected);
  }
}

BACKEND_TEST("consecutive GEMMs with quantized weights and arbitrary scales match float64", "[quantized]") {
  struct Gemm {
    QuantizedFixture fixture;
    std::unique_ptr<Weight> weight;
    std::unique_ptr<GuardedMatrix> output;
  };
  constexpr Index kInputSize = 648;
  Random random(50);
  for (const Index row_count : {1, 7, 70}) {
    const HostMatrix input = HostMatrix::make_random(random, row_count, kInputSize, backend.get_dtype());
    const GuardedMatrix device_input(backend, input);
    std::vector<Gemm> gemms;
    for (const auto& [output_size, group_size] :
         {std::pair<Index, Index>{70, 128}, {131, kInputSize}, {64, 32}, {33, 128}}) {
      const WeightFormat format =
          make_grouped_format({kQuantizedEncodings.at(gemms.size() % 2)}, group_size, kInputSize);
      const QuantizedFixture fixture(random, output_size, kInputSize, format, ScaleKind::arbitrary);
      gemms.emplace_back(fixture, fixture.make_weight(backend, {0, output_size}, {0, kInputSize}),
                         std::make_unique<GuardedMatrix>(backend, row_count, output_size, DType::f32));
    }
    // Nothing synchronizes between these, although on a GPU the weights share one dequantization buffer.
    for (const Gemm& gemm : gemms) {
      backend.run(LinearOp{.input = device_input.get_view(),
                           .weight = gemm.weight.get(),
                           .epilogue = StoreEpilogue{gemm.output->get_view()}});
    }
    for (const auto& [fixture, weight, device_output] : gemms) {
      Comparison output("quantized GEMM", device_output->read());
      for (Index column = 0; column < weight->get_row_count(); ++column) {
        NoisyRow values = make_exact_row(fixture.get_values()[column]);
        for (auto [value, error] : std::views::zip(values.values, values.errors)) {
          error = Bounded{value}.round_to(backend.get_activation_type()).error;
        }
        for (const Index row : sample_indices(random, row_count, 3)) {
          const NoisyRow x =
              add_input_quantization_error(make_exact_row(input[row]), weight->get_format().encoding, backend);
          output.expect(row, column, dot(values, input[row]) + Bounded{0, dot(x, values.values).error});
        }
      }
      output.report();
    }
  }
}

EXACT_TEST("a quantized GEMM is bit-identical for every shard and batch, even if a shard splits a group",
           "[quantized][exact]") {
  constexpr Index kRowCount = 21;
  constexpr Index kOutputSize = 70;
  constexpr Index kInputSize = 1152;
  Random random(51);
  const HostMatrix input = HostMatrix::make_random(random, kRowCount, kInputSize, backend.get_dtype());
  for (const auto& [encoding, group_size, block_size] : {std::tuple{WeightEncoding::fp8_e4m3, Index{128}, Index{64}},
                                                         {WeightEncoding::fp8_e4m3, 128, 96},
                                                         {WeightEncoding::int8, kInputSize, 96}}) {
    CAPTURE(encoding, group_size, block_size);
    const QuantizedFixture fixture(random, kOutputSize, kInputSize,
                                   make_grouped_format({encoding}, group_size, kInputSize), ScaleKind::arbitrary);
    const auto weight = fixture.make_weight(backend, {0, kOutputSize}, {0, kInputSize});

    const Range outputs{5, 38};
    const Range rows{20, 21};
    expect_same_bits(multiply_to_f32(backend, slice_table(input, rows, {0, kInputSize}),
                                     *fixture.make_weight(backend, outputs, {0, kInputSize})),
                     slice_table(multiply_to_f32(backend, input, *weight), rows, outputs));

    const std::vector<std::int64_t> expected = multiply_to_words(backend, input, *weight, block_size);
    std::vector<std::int64_t> total(expected.size());
    constexpr int kRankCount = 5;
    for (int rank = 0; rank < kRankCount; ++rank) {
      const Range blocks = partition_evenly(kInputSize / block_size, rank, kRankCount);
      const Range columns{blocks.begin * block_size, blocks.end * block_size};
      const auto words = multiply_to_words(backend, slice_table(input, {0, kRowCount}, columns),
                                           *fixture.make_weight(backend, {0, kOutputSize}, columns), block_size);
      std::ranges::transform(total, words, total.begin(), std::plus{});
    }
    CHECK((total == expected));
    double last_output = 0;
    for (const auto [x, w] : std::views::zip(input[0], fixture.get_values()[kOutputSize - 1])) last_output += x * w;
    CHECK(std::abs(static_cast<double>(total[kOutputSize - 1]) * 0x1p-30 - last_output) < 0.05);
  }
}

TEST_CASE("invalid groups, codes and uses of a quantized weight are rejected", "[quantized]") {
  using Catch::Matchers::ContainsSubstring;
  const auto backend = make_cpu_backend(DType::f32, 1);
  for (const std::vector<Index>& starts : {std::vector<Index>{}, {1}, {0, 2, 2}, {0, 4}}) {
    CHECK_THROWS_WITH(backend->make_weight(1, 4, {WeightEncoding::int8, starts}), ContainsSubstring("group_starts"));
  }
  const auto weight = backend->make_weight(1, 2, {WeightEncoding::fp8_e4m3});
  const std::array<std::int32_t, 1> targets{0};
  const std::array scales{1.0F};
  const std::array codes{std::byte{1}, std::byte{0xFF}};
  CHECK_THROWS_WITH(weight->write_quantized_rows({codes, scales}, targets), ContainsSubstring("1 NaN values"));
  CHECK_THROWS_WITH(weight->write_quantized_rows({codes, {}}, targets), ContainsSubstring("got 2 codes and 0 scales"));
  CHECK_THROWS_WITH(weight->write_rows({}, targets), ContainsSubstring("is quantized"));
  CHECK_THROWS_WITH(backend->make_weight(1, 2)->write_quantized_rows({codes, scales}, targets),
                    ContainsSubstring("is dense"));
  CHECK_THROWS_WITH(backend->run(EmbedOp{.table = weight.get()}), ContainsSubstring("dense, or int8 with one group"));
}

}  // namespace rankwise::testing
