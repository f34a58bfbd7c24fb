// The GEMM microkernel, for linear layers and for both GEMMs of attention.
// Highway compiles this file once for each instruction set.
#if defined(RANKWISE_CPU_GEMM_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef RANKWISE_CPU_GEMM_INL
#undef RANKWISE_CPU_GEMM_INL
#else
#define RANKWISE_CPU_GEMM_INL
#endif

#include <hwy/cache_control.h>

#include <bit>
#include <cstring>

#include "kernels/cpu/memory.hpp"
#include "kernels/cpu/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace rankwise::cpu::HWY_NAMESPACE {

using PairTag = hn::Repartition<Bf16, FloatTag>;

/// The number of K elements that one multiply instruction consumes.
template <class T>
inline constexpr Index kDepthPerInstruction = std::is_same_v<Operand<T>, Bf16> ? 2 : 1;
/// The number of adjacent columns that a panel stores together.
template <class T>
inline constexpr Index kColumnsPerStep = std::is_same_v<T, Bf16> ? 2 : 1;

/// Returns the offset in bytes of `row` in a step whose rows have `row_bytes` each.
constexpr Index get_row_offset(std::size_t row, Index row_bytes, Index strip_stride) {
  return static_cast<Index>(row / kStripRows) * strip_stride + static_cast<Index>(row % kStripRows) * row_bytes;
}

template <class T>
Index get_strip_stride(const GemmParams& gemm) {
  return gemm.strip_stride > 0 ? gemm.strip_stride : kStripRows * kColumnsPerStep<T> * Index{sizeof(T)};
}

/// Typed pointers to the current rows of a GEMM's operands.
template <class T>
struct Cursor {
  const Operand<T>* left;
  const float* start;
  float* output;
  const std::byte* prefetch_address;
  Index prefetch_stride;  ///< The advance of `prefetch_address` per step.
  Index strip_stride;
};

/// Calls `visit(row, vector)` for each vector of a tile, unrolled so that the tile stays in registers.
template <Index kRows, Index kVectors, class Visit>
HWY_INLINE void for_each_tile_vector(const Visit& visit) {
#pragma GCC unroll 24
  for (Index i = 0; i < kRows * kVectors; ++i) visit(i / kVectors, i % kVectors);
}

/// Prefetches one cache line into L2 from each strip that `kVectors` vectors span.
template <Index kVectors>
HWY_INLINE void prefetch_strips(const std::byte* address, Index strip_stride) {
#pragma GCC unroll 4
  for (Index strip = 0; strip * kStripRows < kVectors * kLanes; ++strip) {
    __builtin_prefetch(address + strip * strip_stride, 0, 2);
  }
}

/// `hn::MulAdd` lets GCC choose the instruction that overwrites a factor, after which it spills parts of a tile.
HWY_INLINE Floats multiply_add_in_place(Floats a, Floats b, Floats sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
  return sum;
#else
  return hn::MulAdd(a, b, sum);
#endif
}

/// Calls `multiply_part(0)` to `multiply_part(kPartCount - 1)`. Each reloads its operands, which saves registers.
template <Index kPartCount, class MultiplyPart>
HWY_INLINE void for_each_step_part(const MultiplyPart& multiply_part) {
  multiply_part(0);
  if constexpr (kPartCount == 2) {
    HWY_FENCE;
    multiply_part(1);
  }
}

/// This is not a constant, so that it is reloaded after each fence: a full AVX2 tile has no register to hold it.
inline constinit std::uint32_t high_half_mask = 0xFFFF0000;

/// Returns `sum` plus `left` times one vector at `right`. Without bf16 dot products, `part` selects one of each pair.
template <class T>
HWY_INLINE Floats multiply_add(const Operand<T>* left, const T* right, Index part, Floats sum) {
  if constexpr (std::is_same_v<Operand<T>, Bf16>) {
    float pair = 0;
    std::memcpy(&pair, left, sizeof pair);
    Floats unused = splat(0);
    return hn::ReorderWidenMulAccumulate(kFloats, hn::BitCast(PairTag(), splat(pair)), hn::LoadU(PairTag(), right), sum,
                                         unused);
  } else if constexpr (std::is_same_v<T, Bf16>) {
    const hn::RebindToUnsigned<FloatTag> words;
    const auto pairs = hn::BitCast(words, hn::LoadU(PairTag(), right));
    const auto bits = part == 0 ? hn::ShiftLeft<16>(pairs) : pairs & hn::Set(words, high_half_mask);
    return multiply_add_in_place(splat(left[part]), hn::BitCast(kFloats, bits), sum);
  } else {
    return multiply_add_in_place(splat(*left), load(right), sum);
  }
}

/// Computes one [kRows, kVectors * kLanes] tile of the output.
template <class T, Index kRows, Index kVectors>
HWY_INLINE void multiply_tile(const GemmParams& gemm, Cursor<T>& cursor, Index column) {
  constexpr Index kStep = kColumnsPerStep<T>;
  constexpr Index kRowBytes = kStep * sizeof(T);
  Floats sums[kRows][kVectors];
  if (cursor.start == nullptr) {
    for_each_tile_vector<kRows, kVectors>([&](Index row, Index vector) HWY_ATTR { sums[row][vector] = splat(0); });
  } else {
    for_each_tile_vector<kRows, kVectors>([&](Index row, Index vector) HWY_ATTR {
      sums[row][vector] = load(cursor.start + column + row * gemm.start.stride + vector * kLanes);
    });
  }

  const Index strip_stride = cursor.strip_stride;
  const Index step_stride = gemm.right.stride * kRowBytes;
  const Index left_stride = gemm.left.stride;
  const Index prefetch_stride = cursor.prefetch_stride;
  const Index offset = get_row_offset(column, kRowBytes, strip_stride);
  const std::byte* step = static_cast<const std::byte*>(gemm.right.first) + offset;
  const std::byte* prefetch_address = cursor.prefetch_address + offset;
  for (const auto *left = cursor.left, *end = left + gemm.depth; left < end; left += kStep) {
    prefetch_strips<kVectors>(prefetch_address, strip_stride);
    for_each_step_part<kStep / kDepthPerInstruction<T>>([&](Index part) HWY_ATTR {
      for_each_tile_vector<kRows, kVectors>([&](Index row, Index vector) HWY_ATTR {
        const auto* const right =
            reinterpret_cast<const T*>(step + get_row_offset(vector * kLanes, kRowBytes, strip_stride));
        sums[row][vector] = multiply_add(left + row * left_stride, right, part, sums[row][vector]);
      });
    });
    prefetch_address += prefetch_stride;
    step += step_stride;
  }

  float* output = cursor.output + column;
  const Index stride = gemm.output.stride;
  for_each_tile_vector<kRows, kVectors>(
      [&](Index row, Index vector) HWY_ATTR { store(sums[row][vector], output + row * stride + vector * kLanes); });
}

/// Registers hold the accumulators, one row of the right operand if it is reused, and two temporaries.
constexpr Index get_max_tile_vectors(Index rows) {
  constexpr Index kRegisters = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 16 : 32;
  const std::size_t vector_count = (kRegisters - 2) / (rows == 1 ? 1 : rows + 1);
  return std::min(kPanelRows / kLanes, static_cast<Index>(std::bit_floor(vector_count)));
}

/// Computes `kRows` output rows from `column` on, halving the tile width for the remainder.
template <class T, Index kRows, Index kVectors = get_max_tile_vectors(kRows)>
HWY_INLINE void multiply_row_tile(const GemmParams& gemm, Cursor<T>& cursor, Index column) {
  for (; column + (kVectors - 1) * kLanes < gemm.column_count; column += kVectors * kLanes) {
    multiply_tile<T, kRows, kVectors>(gemm, cursor, column);
  }
  if constexpr (kVectors > 1) multiply_row_tile<T, kRows, kVectors / 2>(gemm, cursor, column);
}

/// Computes the next `count * kRows` output rows.
template <class T, Index kRows>
HWY_NOINLINE HWY_FLATTEN void multiply_row_tiles(const GemmParams& gemm, Cursor<T>& cursor, Index count) {
  for (Index i = 0; i < count; ++i) {
    multiply_row_tile<T, kRows>(gemm, cursor, 0);
    cursor.left += kRows * gemm.left.stride;
    cursor.start += kRows * gemm.start.stride;
    cursor.output += kRows * gemm.output.stride;
    cursor.prefetch_address += ceil_div(gemm.depth, kColumnsPerStep<T>) * cursor.prefetch_stride;
  }
}

template <class T>
void multiply(const GemmParams& gemm) {
  static constexpr std::array kByHeight = {multiply_row_tiles<T, 1>, multiply_row_tiles<T, 2>,
                                           multiply_row_tiles<T, 3>, multiply_row_tiles<T, 4>,
                                           multiply_row_tiles<T, 5>, multiply_row_tiles<T, kTileRows>};
  // Tile heights differ by at most one, because a tile of few rows is bound by FMA latency.
  const Index tile_count = ceil_div(gemm.row_count, kTileRows);
  Cursor<T> cursor{static_cast<const Operand<T>*>(gemm.left.first),
                   gemm.start.first,
                   gemm.output.first,
                   gemm.prefetch_address,
                   gemm.right.stride * kColumnsPerStep<T> * Index{sizeof(T)},
                   get_strip_stride<T>(gemm)};
  if (tile_count == 1) return kByHeight[gemm.row_count - 1](gemm, cursor, 1);
  cursor.prefetch_stride = ceil_div(cursor.prefetch_stride, tile_count);
  const Index height = gemm.row_count / tile_count;
  const Index tall_tile_count = gemm.row_count % tile_count;
  if (tall_tile_count > 0) kByHeight[height](gemm, cursor, tall_tile_count);
  kByHeight[height - 1](gemm, cursor, tile_count - tall_tile_count);
}

/// Decoding FP8 competes with the multiplications for execution ports, so with many rows each block of codes is decoded
/// once, to f32. Both paths perform the same operations on the same values.
inline void multiply_fp8(const GemmParams& gemm) {
  constexpr Index kBlockDepth = 128;
  if (gemm.row_count <= 3 * kTileRows || gemm.depth == 0) return multiply<Fp8>(gemm);
  alignas(kCacheLine) float decoded[kBlockDepth][kPanelRows];
  GemmParams block = gemm;
  block.right = {decoded, kPanelRows};
  block.strip_stride = 0;
  const Index strip_stride = get_strip_stride<Fp8>(gemm);
  for (Index first = 0; first < gemm.depth; first += kBlockDepth) {
    block.depth = std::min(kBlockDepth, gemm.depth - first);
    block.left.first = static_cast<const float*>(gemm.left.first) + first;
    block.prefetch_address = gemm.prefetch_address + first * gemm.right.stride;
    for (Index step = 0; step < block.depth; ++step) {
      const Fp8* const codes = static_cast<const Fp8*>(gemm.right.first) + (first + step) * gemm.right.stride;
      for (Index i = 0; i < gemm.column_count; i += kLanes) {
        store(load(codes + get_row_offset(i, 1, strip_stride)), &decoded[step][i]);
      }
    }
    multiply<float>(block);
    block.start = {gemm.output.first, gemm.output.stride};
  }
}

inline void add_scaled(Strided<const float> start, const float* sums, const float* scales, const Matrix& output) {
  auto* const target = output.get_row<float>(0);
  for (Index column = 0; column < output.column_count; column += kLanes) {
    const Floats scale = load(scales + column, output.column_count - column);
    for (Index row = 0; row < output.row_count; ++row) {
      const Floats addend = start.first == nullptr ? splat(0) : load(start.first + row * start.stride + column);
      const Index offset = row * output.stride + column;
      store(hn::MulAdd(load(sums + offset), scale, addend), target + offset);
    }
  }
}

}  // namespace rankwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
