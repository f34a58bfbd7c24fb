// Fixed-point sums, and GEMMs whose results do not depend on the shard or on other rows.

#include <array>
#include <cmath>
#include <tuple>

#include "kernels/fixtures.hpp"
#include "support/backends.hpp"

namespace rankwise::testing {
namespace {

using Words = std::vector<std::int64_t>;

/// `FixedPointSums` on the host.
struct HostSums {
  Words words;
  FixedPointSums shape;

  std::span<const std::int64_t> get_row(Index index) const {
    return std::span(words).subspan(index * shape.get_stride(), shape.get_stride());
  }
  bool has_overflow(Index index, Index group) const {
    return get_row(index)[shape.get_group_count() * FixedPointSums::kGroupSize + group] > 0;
  }
};

HostSums multiply_fixed_point(Backend& backend, const HostMatrix& input, const HostMatrix& weight,
                              const ReductionBlocks& blocks) {
  const FixedPointSums shape{nullptr, input.get_row_count(), weight.get_row_count()};
  const GuardedMatrix device_input(backend, input);
  const GuardedArray<std::int64_t> words(backend, shape.get_word_count());
  const auto device_weight = make_weight(backend, weight);
  const FixedPointEpilogue epilogue{blocks, {words.data(), shape.row_count, shape.column_count}};
  backend.run(LinearOp{.input = device_input.get_view(), .weight = device_weight.get(), .epilogue = epilogue});
  return {words.read(), shape};
}

HostMatrix round_sums(Backend& backend, const HostSums& sums) {
  const GuardedArray words(backend, sums.words);
  const GuardedMatrix output(backend, sums.shape.row_count, sums.shape.column_count);
  backend.run(RoundSumsOp{{words.data(), sums.shape.row_count, sums.shape.column_count}, output.get_view()});
  return output.read();
}

struct BlockedShape {
  Index output_size;
  Index input_size;
  ReductionBlocks blocks;
};

std::string describe_blocks(const BlockedShape& shape) {
  return fmt::format("weight [{}, {}]; blocks of {} up to {}, then of {}", shape.output_size, shape.input_size,
                     shape.blocks.size, shape.blocks.boundary_column, shape.blocks.second_size);
}

constexpr std::array kBlockedShapes = {BlockedShape{64, 2176, {128, 2176, 128}}, BlockedShape{131, 1290, {80, 400, 64}},
                                       BlockedShape{450, 200, {64, 0, 32}},      BlockedShape{70, 717, {20, 60, 64}},
                                       BlockedShape{33, 1500, {768, 1500, 768}}, BlockedShape{70, 0, {64, 0, 64}}};

/// Multiplies a range of the input rows by a range of the weight rows, and reads the output.
class ShardedProjection {
 public:
  static constexpr Index kInputRows = 150;
  enum class Kind : std::uint8_t { store, store_f32, activate, gate, rotate };

  ShardedProjection(Backend& backend, Index outputs, Index inputs, int head_size)
      : backend_(backend),
        head_size_(head_size),
        random_(outputs),
        weight_(HostMatrix::make_random(random_, outputs, inputs, backend.get_dtype(), 1 / std::sqrt(inputs))),
        bias_(upload_vector(backend, HostMatrix::make_random(random_, 1, outputs, DType::f32))),
        cos_sin_(backend, HostMatrix::make_random(random_, kInputRows, head_size, DType::f32), DType::f32),
        slots_(backend, std::vector<std::int32_t>(kInputRows, -1)),
        norm_(backend, random_, kInputRows, inputs, {.residual = true}) {}

  HostMatrix run(Kind kind, Range rows, Range outputs) const {
    AddNormOp prologue = norm_.get_op();
    for (Matrix* matrix : {&prologue.residual, &prologue.update, &prologue.sum, &prologue.output}) {
      *matrix = matrix->slice_rows(rows);
    }
    const auto weight = make_weight(backend_, slice_table(weight_, outputs, {0, weight_.get_column_count()}));
    const GuardedMatrix output(backend_, rows.size(), outputs.size() / (kind == Kind::gate ? 2 : 1),
                               kind == Kind::store_f32 ? DType::f32 : backend_.get_activation_type());
    Epilogue epilogue = StoreEpilogue{output.get_view()};
    if (kind == Kind::activate) epilogue = ActivationEpilogue{Activation::gelu_tanh, false, output.get_view()};
    if (kind == Kind::gate) epilogue = ActivationEpilogue{Activation::silu, true, output.get_view()};
    if (kind == Kind::rotate) {
      const Heads heads{.query_count = static_cast<int>(outputs.size() / head_size_), .key_size = head_size_};
      epilogue =
          RopeCacheEpilogue{cos_sin_.get_view().slice_rows(rows), slots_.data(), {.heads = heads}, output.get_view()};
    }
    backend_.run(LinearOp{prologue, prologue.output, weight.get(), bias_.data() + outputs.begin, epilogue});
    return output.read();
  }

 private:
  Backend& backend_;
  int head_size_;
  Random random_;
  HostMatrix weight_;
  GuardedArray<float> bias_;
  GuardedMatrix cos_sin_;
  GuardedArray<std::int32_t> slots_;
  NormFixture norm_;
};

}  // namespace

BACKEND_TEST("fixed-point sums match float64", "[exact]") {
  Random random(20);
  for (const BlockedShape& shape : kBlockedShapes) {
    const HostMatrix weight =
        HostMatrix::make_random(random, shape.output_size, shape.input_size, backend.get_dtype(), 0.05);
    for (const Index rows : {1, 16, 17, 70}) {
      INFO(describe_blocks(shape) << "; " << rows << " rows");
      const HostMatrix input = HostMatrix::make_random(random, rows, shape.input_size, backend.get_dtype());
      const HostSums sums = multiply_fixed_point(backend, input, weight, shape.blocks);
      Comparison output("rounded sums", round_sums(backend, sums));
      for (Index row = 0; row < rows; ++row) {
        output.expect_written(row);
        const auto padding = sums.get_row(row).subspan(shape.output_size);
        if (std::ranges::count(padding, 0) != std::ssize(padding)) {
          FAIL_CHECK("row " << row << " does not end in zeros");
        }
      }
      for (const Index row : sample_indices(random, rows, 5)) {
        const NoisyRow values = make_exact_row(input[row]);
        for (const Index column : sample_indices(random, shape.output_size, 40)) {
          output.expect(row, column, dot(values, weight[column]).round_to(backend.get_activation_type()));
        }
      }
      output.report();
    }
  }
}

BACKEND_TEST("the maximum count of blocks, each just below the bound, sums exactly", "[exact]") {
  for (const Index size : {2, 16}) {
    // Each block sums to ±(2048 * 2048 - 1). In the last column, all cancel except one small block.
    HostMatrix input(1, kMaxReductionBlocks * size);
    HostMatrix weight(3, input.get_column_count());
    for (Index block = 0; block < kMaxReductionBlocks; ++block) {
      const std::array<double, 3> signs{1, -1, block >= kMaxReductionBlocks - 2 ? 0 : block % 2 == 0 ? 1.0 : -1.0};
      input[0][block * size] = 2048;
      input[0][block * size + 1] = 1;
      for (Index row = 0; row < 3; ++row) {
        weight[row][block * size] = 2048 * signs[row];
        weight[row][block * size + 1] = -signs[row];
      }
    }
    weight[2][(kMaxReductionBlocks - 1) * size + 1] = 0x1p-14;
    const HostSums sums = multiply_fixed_point(backend, input, weight, {size, input.get_column_count(), size});
    constexpr std::int64_t kTotal = kMaxReductionBlocks * (2048 * 2048 - 1) * (std::int64_t{1} << 30);
    CHECK(Words(sums.words.begin(), sums.words.begin() + 3) == Words{kTotal, -kTotal, 1 << 16});
    CHECK_FALSE(sums.has_overflow(0, 0));
  }
}

BACKEND_TEST("a block sum that is too large, infinite or NaN makes only its own groups NaN", "[exact]") {
  constexpr Index kOutputs = 150;
  constexpr Index kOutlier = 70;
  for (const auto& [size, rows] : {std::pair<Index, Index>{64, 5}, {64, 70}, {20, 5}}) {
    INFO("blocks of " << size << "; " << rows << " rows");
    HostMatrix input(rows, 3 * size, 1);
    HostMatrix weight(kOutputs, input.get_column_count());
    for (Index output = 0; output < kOutputs; ++output) weight[output][1] = 0.5;
    // In one row and column, two blocks are at the bound, and cancel.
    weight[kOutlier][size] = 2048;
    weight[kOutlier][2 * size] = -2048;
    input[rows - 1][size] = input[rows - 1][2 * size] = 2048;
    input[1][1] = -kInfinity;
    input[2][2 * size + 3] = std::nan("");

    const HostSums sums = multiply_fixed_point(backend, input, weight, {size, input.get_column_count(), size});
    const HostMatrix output = round_sums(backend, sums);
    Index error_count = 0;
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < kOutputs; ++column) {
        const Index group = column / FixedPointSums::kGroupSize;
        const bool expects_overflow =
            row == 1 || row == 2 || (row == rows - 1 && group == kOutlier / FixedPointSums::kGroupSize);
        const bool is_correct = expects_overflow ? std::isnan(output[row][column]) : output[row][column] == 0.5;
        error_count += is_correct && sums.has_overflow(row, group) == expects_overflow ? 0 : 1;
      }
    }
    CHECK(error_count == 0);
  }
}

BACKEND_TEST("the ranks' fixed-point sums have the same total for every partition", "[exact]") {
  Random random(21);
  constexpr Index kRows = 70;
  for (const BlockedShape& shape : std::span(kBlockedShapes).first(4)) {
    INFO(describe_blocks(shape));
    const HostMatrix weight = HostMatrix::make_random(random, shape.output_size, shape.input_size, backend.get_dtype());
    const HostMatrix input = HostMatrix::make_random(random, kRows, shape.input_size, backend.get_dtype());
    const HostSums unsharded = multiply_fixed_point(backend, input, weight, shape.blocks);
    const auto [size, boundary_column, second_size] = shape.blocks;
    std::vector<Index> starts{0};
    while (starts.back() < shape.input_size) {
      starts.push_back(
          std::min(shape.input_size, starts.back() + (starts.back() < boundary_column ? size : second_size)));
    }
    for (const auto& [rank_count, rows] : {std::pair{2, Range{69, 70}}, {3, Range{5, 38}}, {9, Range{3, 12}}}) {
      Words total(rows.size() * unsharded.shape.get_stride());
      for (int rank = 0; rank < rank_count; ++rank) {
        const Range blocks = partition_evenly(std::ssize(starts) - 1, rank, rank_count);
        const Range columns{starts[blocks.begin], starts[blocks.end]};
        const HostSums local_sums = multiply_fixed_point(
            backend, slice_table(input, rows, columns), slice_table(weight, {0, shape.output_size}, columns),
            {size, columns.intersect({0, boundary_column}).size(), second_size});
        std::ranges::transform(total, local_sums.words, total.begin(), std::plus());
      }
      const bool is_equal = std::equal(total.begin(), total.end(), unsharded.get_row(rows.begin).begin());
      CHECK(is_equal);
    }
  }
}

EXACT_TEST("a projection is bit-identical for every shard and batch", "[exact]") {
  using Kind = ShardedProjection::Kind;
  for (const auto& [outputs, inputs, head_size] : {std::tuple{192, 1160, 32}, {144, 70, 6}}) {
    const ShardedProjection projection(backend, outputs, inputs, head_size);
    for (const Kind kind : {Kind::store, Kind::store_f32, Kind::activate, Kind::gate, Kind::rotate}) {
      const HostMatrix unsharded = projection.run(kind, {0, ShardedProjection::kInputRows}, {0, outputs});
      const Index per_column = kind == Kind::gate ? 2 : 1;
      for (const Range rows : {Range{149, 150}, Range{7, 16}, Range{100, 131}, Range{20, 84}}) {
        const Range shard = rows.size() % 2 == 0 ? Range{0, 96} : Range{96, 96 + head_size};
        INFO(fmt::format("weight [{}, {}], epilogue {}, {} rows", outputs, inputs, fmt::underlying(kind), rows.size()));
        expect_same_bits(projection.run(kind, rows, shard),
                         slice_table(unsharded, rows, {shard.begin / per_column, shard.end / per_column}));
      }
    }
  }
}

}  // namespace rankwise::testing
