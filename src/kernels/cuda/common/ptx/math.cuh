#pragma once

// PTX for arithmetic: conversions, and the tensor core instructions. mma_layout.cuh describes their operands.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/common/ptx/sync.cuh"
#include "kernels/weight.hpp"

namespace rankwise::cuda {

/// Rounds two values to the 16-bit type T with one instruction.
template <class T>
__device__ std::uint32_t pack_pair(float low, float high) {
  std::uint32_t pair = 0;
  if constexpr (std::is_same_v<T, half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

/// Returns a * b + c for each half of the words, which are pairs of T. Subnormal values are not flushed.
template <class T>
__device__ std::uint32_t multiply_add_pairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  std::uint32_t pair = 0;
  if constexpr (std::is_same_v<T, half>) {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

/// Returns (word & mask) | bits. With two constants, the compiler would use two instructions.
__device__ inline std::uint32_t mask_and_set(std::uint32_t word, std::uint32_t mask, std::uint32_t bits) {
  std::uint32_t result = 0;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

/// Rounds two values to FP8 E4M3, with saturation. The result for a NaN is unspecified.
__device__ inline std::uint16_t pack_fp8_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  std::uint16_t pair = 0;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return encode_fp8(low) | encode_fp8(high) << 8;
#endif
}

__device__ inline float exp2_approx(float exponent) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

/// A lane's part of a 16 x 16 left operand, or of two 16 x 8 right operands.
struct Fragment {
  std::uint32_t words[4];
};

/// ldmatrix: loads four 8 x 8 tiles. Lane l gives the address of row l % 8 of tile l / 8.
template <bool kTransposed = false>
__device__ Fragment load_tiles(SharedAddress row) {
  Fragment tiles;
  auto& [a, b, c, d] = tiles.words;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d)
                 : "r"(row)
                 : "memory");
  }
  return tiles;
}

// Inline assembly takes only string literals and written-out operands, hence these macros.
// clang-format off
#define RANKWISE_BY_TYPE(instruction, ...) \
  if constexpr (std::is_same_v<T, half>) { instruction("f16", __VA_ARGS__); } else { instruction("bf16", __VA_ARGS__); }

#define RANKWISE_SUMS_4(kind, i) kind(sums[i]), kind(sums[(i) + 1]), kind(sums[(i) + 2]), kind(sums[(i) + 3])
#define RANKWISE_SUMS_8(kind, i) RANKWISE_SUMS_4(kind, i), RANKWISE_SUMS_4(kind, (i) + 4)
#define RANKWISE_SUMS_16(kind, i) RANKWISE_SUMS_8(kind, i), RANKWISE_SUMS_8(kind, (i) + 8)
#define RANKWISE_SUMS_32(kind, i) RANKWISE_SUMS_16(kind, i), RANKWISE_SUMS_16(kind, (i) + 16)
#define RANKWISE_SUMS_48(kind, i) RANKWISE_SUMS_32(kind, i), RANKWISE_SUMS_16(kind, (i) + 32)
#define RANKWISE_SUMS_64(kind, i) RANKWISE_SUMS_32(kind, i), RANKWISE_SUMS_32(kind, (i) + 32)
#define RANKWISE_SUMS_96(kind, i) RANKWISE_SUMS_64(kind, i), RANKWISE_SUMS_32(kind, (i) + 64)
#define RANKWISE_SUMS_128(kind, i) RANKWISE_SUMS_64(kind, i), RANKWISE_SUMS_64(kind, (i) + 64)
#define RANKWISE_NAMES_4 "%0,%1,%2,%3"
#define RANKWISE_NAMES_8 RANKWISE_NAMES_4 ",%4,%5,%6,%7"
#define RANKWISE_NAMES_16 RANKWISE_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define RANKWISE_NAMES_32 RANKWISE_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define RANKWISE_NAMES_48 RANKWISE_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47"
#define RANKWISE_NAMES_64 RANKWISE_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define RANKWISE_NAMES_96 RANKWISE_NAMES_64 \
  ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79" \
  ",%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95"
#define RANKWISE_NAMES_128 RANKWISE_NAMES_96 \
  ",%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111" \
  ",%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"
#define RANKWISE_WORDS(a) "r"((a).words[0]), "r"((a).words[1]), "r"((a).words[2]), "r"((a).words[3])

#define RANKWISE_MMA(type, unused) \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : RANKWISE_SUMS_4("+f", 0) : RANKWISE_WORDS(a), "r"(b0), "r"(b1))
#define RANKWISE_WGMMA(type, n, count, flag, operands, ...)                                              \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n    \
               "k16.f32." type "." type " {" RANKWISE_NAMES_##count "}, " operands "; }"                 \
               : RANKWISE_SUMS_##count("+f", 0) : "r"(int{accumulate}), __VA_ARGS__)
#define RANKWISE_FROM_SHARED(n, count, flag, operands) \
  if constexpr (kCount == (count)) { RANKWISE_BY_TYPE(RANKWISE_WGMMA, n, count, flag, operands ", add, 1, 1, 0, 0", "l"(a), "l"(b)) }
#define RANKWISE_FROM_REGISTERS(n, count, flag, operands) \
  if constexpr (kCount == (count)) { RANKWISE_BY_TYPE(RANKWISE_WGMMA, n, count, flag, operands, RANKWISE_WORDS(a), "l"(b), "n"(int{kTransposed})) }
#define RANKWISE_BYTE_WGMMA(types, kind, n, count, flag, operands, ...)                                  \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, " flag ", 0; wgmma.mma_async.sync.aligned.m64n" #n    \
               "k32." types " {" RANKWISE_NAMES_##count "}, " operands "; }"                             \
               : RANKWISE_SUMS_##count(kind, 0) : "r"(int{accumulate}), __VA_ARGS__)
#define RANKWISE_FROM_BYTES(n, count, flag, operands, ...)                                                              \
  if constexpr (kCount == (count) && std::is_same_v<Sum, int>) { RANKWISE_BYTE_WGMMA("s32.s8.s8", "+r", n, count, flag, operands, __VA_ARGS__); } \
  else if constexpr (kCount == (count)) { RANKWISE_BYTE_WGMMA("f32.e4m3.e4m3", "+f", n, count, flag, operands ", 1, 1", __VA_ARGS__); }

/// mma.sync: a warp adds a [16, 16] x [16, 8] product to four accumulators per lane.
template <class T>
__device__ void multiply_add(float* sums, const Fragment& a, std::uint32_t b0, std::uint32_t b1) {
  RANKWISE_BY_TYPE(RANKWISE_MMA, 0)
}

/// A warpgroup starts a [64, 16] x [16, 2 kCount] WGMMA. `a` and `b` are shared memory descriptors.
template <class T, int kCount>
__device__ void start_wgmma(float (&sums)[kCount], std::uint64_t a, std::uint64_t b, bool accumulate) {
  RANKWISE_FROM_SHARED(8, 4, "%4", "%5, %6")
  RANKWISE_FROM_SHARED(16, 8, "%8", "%9, %10")
  RANKWISE_FROM_SHARED(32, 16, "%16", "%17, %18")
  RANKWISE_FROM_SHARED(64, 32, "%32", "%33, %34")
  RANKWISE_FROM_SHARED(128, 64, "%64", "%65, %66")
  RANKWISE_FROM_SHARED(192, 96, "%96", "%97, %98")
  RANKWISE_FROM_SHARED(256, 128, "%128", "%129, %130")
}

/// The same with the left operand in registers. A transposed right operand has its 2 kCount columns contiguous.
template <class T, bool kTransposed, int kCount>
__device__ void start_wgmma(float (&sums)[kCount], const Fragment& a, std::uint64_t b, bool accumulate) {
  RANKWISE_FROM_REGISTERS(32, 16, "%16", "{%17,%18,%19,%20}, %21, add, 1, 1, %22")
  RANKWISE_FROM_REGISTERS(64, 32, "%32", "{%33,%34,%35,%36}, %37, add, 1, 1, %38")
  RANKWISE_FROM_REGISTERS(96, 48, "%48", "{%49,%50,%51,%52}, %53, add, 1, 1, %54")
  RANKWISE_FROM_REGISTERS(128, 64, "%64", "{%65,%66,%67,%68}, %69, add, 1, 1, %70")
  RANKWISE_FROM_REGISTERS(192, 96, "%96", "{%97,%98,%99,%100}, %101, add, 1, 1, %102")
}

/// A [64, 32] x [32, 2 kCount] WGMMA of bytes, which are int8 if `Sum` is int, and FP8 E4M3 if it is float.
template <class Sum, int kCount>
__device__ void start_byte_wgmma(Sum (&sums)[kCount], std::uint64_t a, std::uint64_t b, bool accumulate) {
  RANKWISE_FROM_BYTES(128, 64, "%64", "%65, %66, add", "l"(a), "l"(b))
  RANKWISE_FROM_BYTES(256, 128, "%128", "%129, %130, add", "l"(a), "l"(b))
}

/// The same with the left operand in registers.
template <class Sum, int kCount>
__device__ void start_byte_wgmma(Sum (&sums)[kCount], const Fragment& a, std::uint64_t b, bool accumulate) {
  RANKWISE_FROM_BYTES(128, 64, "%64", "{%65,%66,%67,%68}, %69, add", RANKWISE_WORDS(a), "l"(b))
}  // clang-format on

/// Orders earlier register accesses before the WGMMAs that use those registers.
__device__ inline void fence_wgmma() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ inline void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until at most `kPending` committed groups of WGMMAs are incomplete.
template <int kPending>
__device__ void wait_for_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace rankwise::cuda
