#pragma once

// Emulates src/kernels/cuda/common/ptx/math.cuh, which documents each function.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "kernels/cuda/common/ptx/sync.cuh"

namespace rankwise::cuda {

template <class T>
std::uint32_t pack_pair(float low, float high) {
  return T(low).bits | std::uint32_t{T(high).bits} << 16;
}

template <class T>
std::uint32_t multiply_add_pairs(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  const auto multiply_add_half = [&](int shift) {
    const auto get_half = [&](std::uint32_t pair) -> float {
      return std::bit_cast<T>(static_cast<std::uint16_t>(pair >> shift));
    };
    return static_cast<float>(double{get_half(a)} * get_half(b) + get_half(c));
  };
  return pack_pair<T>(multiply_add_half(0), multiply_add_half(16));
}

inline std::uint32_t mask_and_set(std::uint32_t word, std::uint32_t mask, std::uint32_t bits) {
  return (word & mask) | bits;
}

inline std::uint16_t pack_fp8_pair(float low, float high) { return encode_fp8(low) | encode_fp8(high) << 8; }

inline float exp2_approx(float exponent) { return exponent < -126 ? 0 : exp2f(exponent); }

using emulator::Fragment;

template <bool kTransposed = false>
RANKWISE_INLINE Fragment load_tiles(SharedAddress row) {
  emulator::Thread& thread = *emulator::current_thread;
  emulator::switch_to(emulator::join_matrix_load(row, kTransposed));
  return thread.warp->fragments[thread.lane];
}

template <class T>
RANKWISE_INLINE void multiply_add(float* sums, const Fragment& a, std::uint32_t b0, std::uint32_t b1) {
  emulator::switch_to(emulator::join_mma(std::is_same_v<T, half>, sums, a, b0, b1));
}

template <class T, int kCount>
void start_wgmma(float (&sums)[kCount], std::uint64_t a, std::uint64_t b, bool accumulate) {
  emulator::issue_wgmma({std::is_same_v<T, half>, false, accumulate, 2 * kCount, a, b}, sums, nullptr);
}

template <class T, bool kTransposed, int kCount>
void start_wgmma(float (&sums)[kCount], const Fragment& a, std::uint64_t b, bool accumulate) {
  emulator::issue_wgmma({std::is_same_v<T, half>, kTransposed, accumulate, 2 * kCount, 0, b}, sums, &a);
}

template <class Sum>
inline constexpr auto kByteEncoding = std::is_same_v<Sum, int> ? WeightEncoding::int8 : WeightEncoding::fp8_e4m3;

template <class Sum, int kCount>
void start_byte_wgmma(Sum (&sums)[kCount], std::uint64_t a, std::uint64_t b, bool accumulate) {
  emulator::issue_wgmma({false, false, accumulate, 2 * kCount, a, b, kByteEncoding<Sum>},
                        reinterpret_cast<float*>(sums), nullptr);
}

template <class Sum, int kCount>
void start_byte_wgmma(Sum (&sums)[kCount], const Fragment& a, std::uint64_t b, bool accumulate) {
  emulator::issue_wgmma({false, false, accumulate, 2 * kCount, 0, b, kByteEncoding<Sum>},
                        reinterpret_cast<float*>(sums), &a);
}

inline void fence_wgmma() {}
inline void commit_wgmma() { ++emulator::current_thread->wgmma_group_count; }

template <int kPending>
RANKWISE_INLINE void wait_for_wgmma() {
  emulator::switch_to(emulator::join_wgmma_wait(kPending));
}

}  // namespace rankwise::cuda
