// The GEMM of a quantized weight and a quantized input, with integer dot products.
// Highway compiles this file once for each instruction set.
#if defined(RANKWISE_CPU_INTEGER_GEMM_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_CPU_INTEGER_GEMM_INL
#undef RANKWISE_CPU_INTEGER_GEMM_INL
#else
#define RANKWISE_CPU_INTEGER_GEMM_INL
#endif

#include <cstddef>
#include <cstring>
#include <utility>

#include "kernels/cpu/dequantize-inl.hpp"
#include "kernels/cpu/gemm-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace rankwise::cpu::HWY_NAMESPACE {

using IntTag = hn::RebindToSigned<FloatTag>;
using ShortTag = hn::Repartition<std::int16_t, FloatTag>;
inline constexpr IntTag kInts;
inline constexpr ShortTag kShorts;

/// x86 without VNNI multiplies bytes into two 16-bit lanes for each output, which are added when a block ends.
inline constexpr bool kHasShortSums = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_AVX3;
inline constexpr bool kHasVnni = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL;

/// Returns `sums`. `operand` stays live until here, so that GCC updates sums in place and in source order. Otherwise it
/// spills parts of a tile.
template <class Sums, class Vector>
HWY_INLINE Sums pin_sums(Sums sums, [[maybe_unused]] Vector operand) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  asm volatile("" : "+v"(sums.raw) : "v"(operand.raw));
#endif
  return sums;
}

/// Returns `sums` plus, in each 32-bit lane, the dot product of two 16-bit pairs.
HWY_INLINE hn::Vec<IntTag> add_pair_products(hn::Vec<ShortTag> a, hn::Vec<ShortTag> b, hn::Vec<IntTag> sums) {
  if constexpr (kHasVnni) return pin_sums(hn::SatWidenMulPairwiseAccumulate(kInts, a, b, sums), a);
  const auto products = hn::WidenMulPairwiseAdd(kInts, a, b);
  return pin_sums(sums + products, products);
}

/// Returns `sums` plus, in each 32-bit lane, the dot product of four unsigned and four signed bytes.
template <class Sums>
HWY_INLINE Sums add_quad_products(hn::Vec<ByteTag> a, hn::Vec<hn::RebindToSigned<ByteTag>> b, Sums sums) {
  if constexpr (std::is_same_v<Sums, hn::Vec<ShortTag>>) {
    const auto products = hn::SatWidenMulPairwiseAdd(kShorts, a, b);
    return pin_sums(sums + products, products);
  } else {
    return pin_sums(hn::SumOfMulQuadAccumulate(kInts, a, b, sums), a);
  }
}

template <class T>
HWY_INLINE T read_unaligned(const std::byte* source) {
  T value{};
  std::memcpy(&value, source, sizeof value);
  return value;
}

/// Returns the four bytes at `source` in every 32-bit lane.
template <class T>
HWY_INLINE auto broadcast_word(const std::byte* source) {
  return hn::BitCast(hn::Repartition<T, FloatTag>(), splat(read_unaligned<float>(source)));
}

/// The arithmetic of one step of an encoding.
template <WeightEncoding kEncoding>
struct IntegerStep {
  static constexpr bool kHasNibbles = get_code_bits(kEncoding) == 4;
  static constexpr IntegerTraits kTraits = get_integer_traits(kEncoding);
  static constexpr Index kCodeBytes = kTraits.columns_per_step * get_code_bits(kEncoding) / 8;
  static constexpr Index kInputBytes = kTraits.columns_per_step * kTraits.input_bytes;
  /// A 4-bit step needs more registers for its constants.
  static constexpr Index kMaxTileRows = kHasNibbles ? kTileRows - 1 : kTileRows;
  using SumTag = std::conditional_t<kHasNibbles && kHasShortSums, ShortTag, IntTag>;
  using Sums = hn::Vec<SumTag>;

  /// `part` selects the low or the high nibbles.
  static HWY_INLINE Sums multiply_add(const std::byte* input, const std::byte* codes, Index part, Sums sums) {
    if constexpr (kHasNibbles) {
      auto bytes = hn::LoadU(kBytes, reinterpret_cast<const std::uint8_t*>(codes));
      if (part == 1) bytes = hn::BitCast(kBytes, hn::ShiftRight<4>(hn::BitCast(kShorts, bytes)));
      return add_quad_products(decode_nibbles<kEncoding>(bytes), broadcast_word<std::int8_t>(input + 4 * part), sums);
    } else {
      const auto pairs = hn::LoadU(hn::Rebind<std::int8_t, ShortTag>(), reinterpret_cast<const std::int8_t*>(codes));
      return add_pair_products(hn::PromoteTo(kShorts, pairs), broadcast_word<std::int16_t>(input), sums);
    }
  }

  static HWY_INLINE Floats convert_sums(Sums sums) {
    if constexpr (std::is_same_v<SumTag, IntTag>) {
      return hn::ConvertTo(kFloats, sums);
    } else {
      return hn::ConvertTo(kFloats, hn::WidenMulPairwiseAdd(kInts, sums, hn::Set(kShorts, 1)));
    }
  }
};

/// Consecutive blocks of a panel, which stay in the L1 cache while every input row is multiplied by them.
struct IntegerChunk {
  static constexpr Index kMaxBlockCount = 16;
  static constexpr Index kMinCodeBytes = 16 << 10;

  std::span<const InputBlock> blocks;
  const std::byte* codes = nullptr;
  Index strip_stride = 0;
  Index column_count = 0;
  Strided<const std::byte> left;
  float* output = nullptr;
  const std::byte* prefetch_address = nullptr;
  Index prefetch_stride = 0;  ///< The advance of `prefetch_address` per step.
  std::array<GroupFactors, kMaxBlockCount> factors;
};

/// Adds the chunk's products to one [kRows, kVectors * kLanes] tile of the output.
template <class Step, Index kRows, Index kVectors>
HWY_INLINE void multiply_integer_tile(IntegerChunk& chunk, Index row_offset, Index column) {
  const Index left_stride = chunk.left.stride;
  const Index strip_stride = chunk.strip_stride;
  const Index prefetch_stride = chunk.prefetch_stride;
  const std::byte* left = chunk.left.first + row_offset * left_stride;
  const std::byte* codes = chunk.codes + get_row_offset(column, Step::kCodeBytes, strip_stride);
  const std::byte* prefetch_address = chunk.prefetch_address + (codes - chunk.codes);
  float* const output = chunk.output + row_offset * kPanelRows + column;
  const GroupFactors* factors = chunk.factors.data();
  for (const InputBlock block : chunk.blocks) {
    const std::byte* const header = std::exchange(left, left + sizeof(InputBlockHeader));
    typename Step::Sums sums[kRows][kVectors];
    for_each_tile_vector<kRows, kVectors>([&](Index row, Index vector)
                                              HWY_ATTR { sums[row][vector] = hn::Zero(typename Step::SumTag()); });
    auto step_count = block.size / Step::kTraits.columns_per_step;
    do {
      prefetch_strips<kVectors>(prefetch_address, strip_stride);
      for_each_step_part<Step::kHasNibbles ? 2 : 1>([&](Index part) HWY_ATTR {
        for_each_tile_vector<kRows, kVectors>([&](Index row, Index vector) HWY_ATTR {
          const std::byte* const right = codes + get_row_offset(vector * kLanes, Step::kCodeBytes, strip_stride);
          sums[row][vector] = Step::multiply_add(left + row * left_stride, right, part, sums[row][vector]);
        });
      });
      prefetch_address += prefetch_stride;
      codes += kStripRows * Step::kCodeBytes;
      left += Step::kInputBytes;
    } while (--step_count != 0);

    for_each_tile_vector<kRows, kVectors>([&](Index row, Index vector) HWY_ATTR {
      const auto load_field = [&](Index field)
                                  HWY_ATTR { return broadcast_word<float>(header + row * left_stride + field); };
      const Index offset = column + vector * kLanes;
      float* const target = output + row * kPanelRows + vector * kLanes;
      Floats sum = Step::convert_sums(sums[row][vector]) * load_field(offsetof(InputBlockHeader, scale));
      if constexpr (Step::kHasNibbles) {
        sum = hn::NegMulAdd(load(&factors->zero_points[offset]), load_field(offsetof(InputBlockHeader, sum)), sum);
      }
      store(hn::MulAdd(sum, load(&factors->scales[offset]), load(target)), target);
    });
    ++factors;
  }
}

template <class Step, Index kRows>
HWY_NOINLINE HWY_FLATTEN void multiply_integer_rows(IntegerChunk& chunk, Index row_offset) {
  constexpr Index kVectors = get_max_tile_vectors(kRows);
  for (Index column = 0; column < chunk.column_count; column += kVectors * kLanes) {
    multiply_integer_tile<Step, kRows, kVectors>(chunk, row_offset, column);
  }
}

template <WeightEncoding kEncoding>
void multiply_integer_panel(const IntegerGemmParams& gemm) {
  using Step = IntegerStep<kEncoding>;
  static constexpr auto kByHeight = []<Index... kIndices>(std::integer_sequence<Index, kIndices...>) {
    return std::array{multiply_integer_rows<Step, kIndices + 1>...};
  }(std::make_integer_sequence<Index, Step::kMaxTileRows>());
  for (Index i = 0; i < gemm.row_count * kPanelRows; i += kLanes) {
    store(gemm.start == nullptr ? splat(0) : load(gemm.start + i % kPanelRows), gemm.output + i);
  }

  const QuantizedPanels& weight = *gemm.weight;
  const Index tile_count = ceil_div(gemm.row_count, Step::kMaxTileRows);
  const Index height = gemm.row_count / tile_count;
  const Index tall_tile_count = gemm.row_count % tile_count;
  const Index term_count = weight.residual_offset > 0 ? 2 : 1;
  const std::byte* left = gemm.left.first;
  IntegerChunk chunk;
  chunk.codes = weight.codes.get_address(gemm.panel, 0);
  chunk.column_count = weight.codes.get_panel_rows(gemm.panel).size();
  chunk.strip_stride = weight.codes.get_strip_stride();
  chunk.left.stride = gemm.left.stride;
  chunk.output = gemm.output;
  chunk.prefetch_stride = ceil_div(kStripRows * Step::kCodeBytes, term_count * tile_count);
  if (Step::kHasNibbles && weight.zero_points.column_count == 0) {
    for (GroupFactors& factors : chunk.factors) fill_zero_points(kEncoding, factors);
  }
  for (std::span blocks = weight.blocks; !blocks.empty(); blocks = blocks.subspan(chunk.blocks.size())) {
    Index block_count = 0;
    Index step_count = 0;
    for (; block_count < std::min(std::ssize(blocks), IntegerChunk::kMaxBlockCount) &&
           step_count * Step::kCodeBytes * kPanelRows < IntegerChunk::kMinCodeBytes;
         ++block_count) {
      const auto [size, group] = blocks[block_count];
      const std::byte* const next_scales =
          weight.scales.get_address(gemm.panel, group + 2 * IntegerChunk::kMaxBlockCount);
      hwy::Prefetch(next_scales);
      hwy::Prefetch(next_scales + kCacheLine);
      load_group_factors(weight, gemm.panel, group, chunk.factors[block_count]);
      step_count += size / Step::kTraits.columns_per_step;
    }
    chunk.blocks = blocks.first(block_count);
    chunk.prefetch_address =
        chunk.codes + get_prefetch_distance(term_count * tile_count == 1, IntegerChunk::kMinCodeBytes);
    for (Index term = 0; term < term_count; ++term) {
      chunk.left.first = left + term * weight.residual_offset;
      for (Index tile = 0; tile < tile_count; ++tile) {
        kByHeight[tile < tall_tile_count ? height : height - 1](chunk, tile * height + std::min(tile, tall_tile_count));
        chunk.prefetch_address += step_count * chunk.prefetch_stride;
      }
    }
    chunk.codes += step_count * Step::kCodeBytes * kStripRows;
    left += block_count * Index{sizeof(InputBlockHeader)} + step_count * Step::kInputBytes;
  }
}

inline void multiply_integer(const IntegerGemmParams& gemm) {
  using enum WeightEncoding;
  if (gemm.weight->encoding == int8) return multiply_integer_panel<int8>(gemm);
  if (gemm.weight->encoding == int4) return multiply_integer_panel<int4>(gemm);
  multiply_integer_panel<fp4_e2m1>(gemm);
}

/// Writes a block's header, and its integers: the `size` values of `get_vector(i)`, rounded.
template <class T, class GetVector>
HWY_INLINE void write_input_block(Index size, float scale, std::byte* target, const GetVector& get_vector) {
  const hn::Rebind<T, FloatTag> tag;
  auto sums = hn::Zero(kInts);
  for (Index i = 0; i < size; i += kLanes) {
    const auto rounded = hn::NearestInt(get_vector(i));
    hn::StoreU(hn::DemoteTo(tag, rounded), tag, reinterpret_cast<T*>(target + sizeof(InputBlockHeader)) + i);
    sums += rounded;
  }
  const InputBlockHeader header{scale, scale * static_cast<float>(hn::ReduceSum(kInts, sums))};
  std::memcpy(target, &header, sizeof header);
}

/// Rounds each block to integers of type T. With 8 bits, the largest magnitude becomes 127. With 16 bits, the scale is
/// a power of two, so that most 16-bit values stay exact. A block that is not finite gets a scale that is not finite.
template <class T>
void quantize_blocks(const QuantizedPanels& weight, const float* values, float factor, std::byte* target) {
  constexpr float kMaxInteger = sizeof(T) == 1 ? 127 : 1 << 14;
  constexpr float kMinMagnitude = 0x1p-100F;  // Keeps the scale's reciprocal finite.
  for (const InputBlock block : weight.blocks) {
    auto magnitudes = hn::BitCast(kInts, splat(kMinMagnitude));  // As an integer, NaN exceeds every finite value.
    for (Index i = 0; i < block.size; i += kLanes) {
      magnitudes = hn::Max(magnitudes, hn::BitCast(kInts, hn::Abs(load(values + i, block.size - i))));
    }
    if constexpr (sizeof(T) == 2) magnitudes = hn::ShiftLeft<23>(hn::ShiftRight<23>(magnitudes));
    const Floats max_magnitude = hn::BitCast(kFloats, hn::MaxOfLanes(kInts, magnitudes));
    const Floats inverse_scale = splat(kMaxInteger) / max_magnitude;
    const float scale = hn::GetLane(max_magnitude) * (factor / kMaxInteger);
    const auto get_scaled = [&](Index i) HWY_ATTR { return load(values + i, block.size - i) * inverse_scale; };
    write_input_block<T>(block.size, scale, target, get_scaled);
    if (weight.residual_offset > 0) {
      write_input_block<T>(
          block.size, scale / (2 * kMaxInteger), target + weight.residual_offset,
          [&](Index i) HWY_ATTR { return (get_scaled(i) - hn::Round(get_scaled(i))) * splat(2 * kMaxInteger); });
    }
    values += block.size;
    target += sizeof(InputBlockHeader) + block.size * sizeof(T);
  }
}

inline void quantize_row(const QuantizedPanels& weight, const float* values, float factor, std::byte* target) {
  if (weight.encoding == WeightEncoding::int8) {
    return quantize_blocks<std::int16_t>(weight, values, factor, target);
  }
  quantize_blocks<std::int8_t>(weight, values, factor, target);
}

}  // namespace rankwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
