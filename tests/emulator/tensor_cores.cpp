// ldmatrix, mma.sync and WGMMA, each computed once per warp. Every output is a chain of f32 additions in order of K.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "emulator/block.hpp"

namespace rankwise::emulator {
namespace {

using Floats8 = float __attribute__((vector_size(32)));
using Words8 = std::uint32_t __attribute__((vector_size(32)));
using Halves8 = std::uint16_t __attribute__((vector_size(16)));

/// Four 8 x 8 tiles, in the order of a fragment's words: element (row, k) is `tiles[row / 8 + k / 8 * 2][row % 8][k %
/// 8]`.
struct LeftOperand {
  Floats8 tiles[4][8];
};
/// [16, 8]: a right operand, or accumulators.
struct ColumnTile {
  Floats8 rows[16];
};

/// Converts the high 16 bits of each word.
RANKWISE_INLINE Floats8 convert_high_halves(Words8 words, bool is_f16) {
  if (!is_f16) return std::bit_cast<Floats8>(words & 0xFFFF0000);
  // The conversion avoids f32 subnormals, which are slow on some processors.
  const Words8 magnitude = (words & 0x7FFF0000) >> 3;
  const Words8 rebased = magnitude + (112 << 23);
  const auto subnormal = std::bit_cast<Words8>(std::bit_cast<Floats8>(rebased + (1 << 23)) - 0x1p-14F);
  const Words8 finite = magnitude < (1 << 23) ? subnormal : rebased;
  return std::bit_cast<Floats8>((magnitude >= (31 << 23) ? magnitude | 0x7F800000 : finite) | (words & 0x80000000));
}

/// Converts the eight values at `chunk`.
RANKWISE_INLINE Floats8 convert_chunk(const void* chunk, bool is_f16) {
  Halves8 halves;
  std::memcpy(&halves, chunk, sizeof(halves));
  return convert_high_halves(__builtin_convertvector(halves, Words8) << 16, is_f16);
}

RANKWISE_INLINE void convert_left_operand(const std::uint32_t (&words)[4][kWarpSize], bool is_f16, LeftOperand& a) {
  for (int tile = 0; tile < 4; ++tile) {
    for (int row = 0; row < 8; ++row) a.tiles[tile][row] = convert_chunk(&words[tile][4 * row], is_f16);
  }
}

/// `words[k / 2][column]` holds the values for k and k + 1.
RANKWISE_INLINE void convert_right_operand(const std::uint32_t (&words)[8][8], bool is_f16, ColumnTile& b) {
  for (int pair = 0; pair < 8; ++pair) {
    Words8 row;
    std::memcpy(&row, words[pair], sizeof(row));
    b.rows[2 * pair] = convert_high_halves(row << 16, is_f16);
    b.rows[2 * pair + 1] = convert_high_halves(row, is_f16);
  }
}

void multiply_tile(const LeftOperand& a, const ColumnTile& b, ColumnTile& sums) {
  for (int half = 0; half < 2; ++half) {
    Floats8 rows[8];
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) rows[row] = sums.rows[8 * half + row];
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
#pragma GCC unroll 8
      for (int row = 0; row < 8; ++row) rows[row] += a.tiles[half + k / 8 * 2][row][k % 8] * b.rows[k];
    }
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) sums.rows[8 * half + row] = rows[row];
  }
}

/// Calls `copy(tile_pair, lane_pair)` for each pair of the 8 accumulator columns from `column`.
RANKWISE_INLINE void visit_accumulators(ColumnTile& tile, const PerLane<float*>& lanes, int column, auto copy) {
  auto* const values = reinterpret_cast<float*>(&tile);
#pragma GCC unroll 8
  for (int lane = 0; lane < kWarpSize; ++lane) {
    float* const registers = lanes[lane] + column / 2;
    copy(values + 2 * lane, registers);
    copy(values + 2 * lane + 64, registers + 2);
  }
}

void gather_accumulators(ColumnTile& tile, const PerLane<float*>& lanes, int column) {
  visit_accumulators(tile, lanes, column, [](float* target, const float* source) { std::memcpy(target, source, 8); });
}

void scatter_accumulators(ColumnTile& tile, const PerLane<float*>& lanes, int column) {
  visit_accumulators(tile, lanes, column, [](const float* source, float* target) { std::memcpy(target, source, 8); });
}

void check_full_warp(const Warp& warp) {
  verify(warp.live_lanes == ~LaneMask{0}, "a tensor core instruction needs 32 lanes, got {:#x}", warp.live_lanes);
}

template <bool kTransposed>
bool execute_matrix_load(Warp& warp) {
  check_full_warp(warp);
  for (int tile = 0; tile < 4; ++tile) {
    std::uint16_t rows[8][8];
    for (int row = 0; row < 8; ++row) {
      std::memcpy(rows[row], warp.block->resolve_address(warp.operands[8 * tile + row], 16, 16), 16);
    }
#pragma GCC unroll 32
    for (int lane = 0; lane < kWarpSize; ++lane) {
      std::uint32_t& word = warp.fragments[lane].words[tile];
      if constexpr (kTransposed) {
        word = rows[lane % 4 * 2][lane / 4] | std::uint32_t{rows[lane % 4 * 2 + 1][lane / 4]} << 16;
      } else {
        std::memcpy(&word, &rows[lane / 4][lane % 4 * 2], sizeof(word));
      }
    }
  }
  return true;
}

template <bool kIsF16>
bool execute_mma(Warp& warp) {
  check_full_warp(warp);
  LeftOperand a;
  ColumnTile b;
  ColumnTile sums;
  convert_left_operand(warp.a_words, kIsF16, a);
  convert_right_operand(warp.b_words, kIsF16, b);
  gather_accumulators(sums, warp.accumulators, 0);
  multiply_tile(a, b, sums);
  scatter_accumulators(sums, warp.accumulators, 0);
  return true;
}

/// A WGMMA operand in shared memory. Its rows run along M or N.
class MatrixDescriptor {
 public:
  MatrixDescriptor(const Block& block, std::uint64_t bits)
      : block_(block),
        start_((bits & 0x3FFF) << 4),
        leading_bytes_((bits >> 16 & 0x3FFF) << 4),
        stride_bytes_((bits >> 32 & 0x3FFF) << 4),
        swizzle_bytes_(bits >> 62 == 0 ? 16 : 256 >> (bits >> 62)) {
    verify((bits & 0x3FFF'C000'C000'C000) == 0, "the WGMMA descriptor {:#x} sets reserved or base offset bits", bits);
  }

  /// Returns the values of `row` for 8 `k_half` <= k < 8 `k_half` + 8, in a K-major layout.
  const std::byte* get_row_chunk(unsigned row, unsigned k_half) const {
    return resolve_chunk(row / 8 * stride_bytes_ + row % 8 * swizzle_bytes_ +
                         k_half * (is_swizzled() ? 16 : leading_bytes_));
  }

  /// Returns the values of the 8 rows from `row` at `k`, in a transposed layout.
  const std::byte* get_column_chunk(unsigned row, unsigned k) const {
    if (!is_swizzled()) return resolve_chunk(row / 8 * stride_bytes_ + k / 8 * leading_bytes_ + k % 8 * 16);
    return resolve_chunk(2 * row / swizzle_bytes_ * leading_bytes_ + 2 * row % swizzle_bytes_ + k / 8 * stride_bytes_ +
                         k % 8 * swizzle_bytes_);
  }

 private:
  bool is_swizzled() const { return swizzle_bytes_ > 16; }
  const std::byte* resolve_chunk(unsigned offset) const {
    return block_.resolve_address(apply_swizzle(start_ + offset, swizzle_bytes_), 16, 1);
  }

  const Block& block_;
  unsigned start_;
  unsigned leading_bytes_;
  unsigned stride_bytes_;
  unsigned swizzle_bytes_;
};

/// Reads the left operand as the fragments of each lane.
void load_left_words(const Warp& warp, const PendingWgmma& wgmma, std::uint32_t (&words)[4][kWarpSize]) {
  if (wgmma.operands.a_descriptor == 0) {
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int tile = 0; tile < 4; ++tile) words[tile][lane] = wgmma.a_fragments[lane].words[tile];
    }
  } else {
    const MatrixDescriptor matrix(*warp.block, wgmma.operands.a_descriptor);
    const unsigned first_row = warp.threads[0].index.x / kWarpSize % 4 * 16;
    for (int tile = 0; tile < 4; ++tile) {
      for (int row = 0; row < 8; ++row) {
        std::memcpy(&words[tile][4 * row], matrix.get_row_chunk(first_row + tile % 2 * 8 + row, tile / 2), 16);
      }
    }
  }
}

void load_left_operand(const Warp& warp, const PendingWgmma& wgmma, LeftOperand& a) {
  std::uint32_t words[4][kWarpSize];
  load_left_words(warp, wgmma, words);
  convert_left_operand(words, wgmma.operands.is_f16, a);
}

void load_right_operand(const Warp& warp, const WgmmaOperands& operands, int first_column, ColumnTile& b) {
  const MatrixDescriptor matrix(*warp.block, operands.b_descriptor);
  if (operands.is_b_transposed) {
    for (int k = 0; k < 16; ++k) b.rows[k] = convert_chunk(matrix.get_column_chunk(first_column, k), operands.is_f16);
    return;
  }
  std::uint32_t words[8][8];
  for (int column = 0; column < 8; ++column) {
    for (int k_half = 0; k_half < 2; ++k_half) {
      const std::byte* const chunk = matrix.get_row_chunk(first_column + column, k_half);
      for (int pair = 0; pair < 4; ++pair) std::memcpy(&words[4 * k_half + pair][column], chunk + 4 * pair, 4);
    }
  }
  convert_right_operand(words, operands.is_f16, b);
}

/// Returns the value of a byte operand, from the definition of its encoding.
float convert_byte(std::uint8_t code, WeightEncoding encoding) {
  static const auto fp8_magnitudes = [] {
    std::array<float, 128> magnitudes{};
    for (int i = 0; i < 127; ++i) {
      magnitudes[i] = std::ldexp(static_cast<float>(i < 8 ? i : 8 + i % 8), std::max(1, i / 8) - 10);
    }
    magnitudes.back() = std::numeric_limits<float>::quiet_NaN();
    return magnitudes;
  }();
  if (encoding == WeightEncoding::int8) return static_cast<std::int8_t>(code);
  return code < 128 ? fp8_magnitudes[code] : -fp8_magnitudes[code - 128];
}

/// Executes a WGMMA whose K is 32 bytes. The sum of that many int8 products is exact in f32.
void execute_byte_wgmma(const Warp& warp, const PendingWgmma& wgmma) {
  const WgmmaOperands& operands = wgmma.operands;
  const WeightEncoding encoding = operands.byte_encoding;
  std::uint32_t words[4][kWarpSize];
  load_left_words(warp, wgmma, words);
  LeftOperand a[2];
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 32; ++k) {
      const std::uint32_t word = words[row / 8 + k / 16 * 2][row % 8 * 4 + k % 16 / 4];
      a[k / 16].tiles[row / 8 + k % 16 / 8 * 2][row % 8][k % 8] = convert_byte(word >> k % 4 * 8, encoding);
    }
  }
  const MatrixDescriptor matrix(*warp.block, operands.b_descriptor);
  for (int first_column = 0; first_column < operands.column_count; first_column += 8) {
    ColumnTile products{};
    for (int k_half = 0; k_half < 2; ++k_half) {
      ColumnTile b;
      for (int column = 0; column < 8; ++column) {
        const std::byte* const chunk = matrix.get_row_chunk(first_column + column, k_half);
        for (int k = 0; k < 16; ++k)
          b.rows[k][column] = convert_byte(std::to_integer<std::uint8_t>(chunk[k]), encoding);
      }
      multiply_tile(a[k_half], b, products);
    }
    visit_accumulators(products, wgmma.accumulators, first_column, [&](const float* terms, float* sums) {
      if (!operands.accumulate) std::fill_n(sums, 2, 0.0F);
      for (int i = 0; i < 2; ++i) {
        sums[i] = encoding == WeightEncoding::int8
                      ? std::bit_cast<float>(std::bit_cast<unsigned>(sums[i]) + static_cast<int>(terms[i]))
                      : sums[i] + terms[i];
      }
    });
  }
}

/// Executes WGMMAs that have the same accumulators.
void execute_wgmma_chain(const Warp& warp, std::span<const PendingWgmma> chain) {
  if (chain[0].operands.byte_encoding != WeightEncoding::dense) {
    for (const PendingWgmma& wgmma : chain) execute_byte_wgmma(warp, wgmma);
    return;
  }
  static auto& left_operands = *new std::vector<LeftOperand>;  // Static objects may run kernels at exit.
  left_operands.resize(std::max(left_operands.size(), chain.size()));
  for (std::size_t i = 0; i < chain.size(); ++i) load_left_operand(warp, chain[i], left_operands[i]);
  for (int column = 0; column < chain[0].operands.column_count; column += 8) {
    ColumnTile sums;
    gather_accumulators(sums, chain[0].accumulators, column);
    for (std::size_t i = 0; i < chain.size(); ++i) {
      ColumnTile b;
      load_right_operand(warp, chain[i].operands, column, b);
      if (!chain[i].operands.accumulate) sums = {};
      multiply_tile(left_operands[i], b, sums);
    }
    scatter_accumulators(sums, chain[0].accumulators, column);
  }
}

/// WGMMAs read shared memory and write their accumulators only here, as late as the kernel allows.
bool execute_wgmma_wait(Warp& warp) {
  check_full_warp(warp);
  const auto complete_group_count = static_cast<int>(warp.operands[0]);
  const auto end =
      std::ranges::find_if(warp.wgmmas, [&](const PendingWgmma& wgmma) { return wgmma.group >= complete_group_count; });
  for (auto first = warp.wgmmas.begin(); first != end;) {
    const auto last = std::find_if(first, end, [&](const PendingWgmma& wgmma) {
      return wgmma.accumulators[0] != first->accumulators[0] ||
             wgmma.operands.column_count != first->operands.column_count;
    });
    execute_wgmma_chain(warp, {first, last});
    first = last;
  }
  for (Thread& thread : warp.threads) {
    verify(thread.wgmma_count == std::ssize(warp.wgmmas), "lane {} skipped a WGMMA", thread.lane);
    thread.wgmma_count = static_cast<int>(warp.wgmmas.end() - end);
  }
  warp.wgmmas.erase(warp.wgmmas.begin(), end);
  return true;
}

}  // namespace

Thread* join_matrix_load(SharedAddress row, bool is_transposed) {
  current_thread->warp->operands[current_thread->lane] = row;
  return join_collective(is_transposed ? execute_matrix_load<true> : execute_matrix_load<false>);
}

Thread* join_mma(bool is_f16, float* accumulators, const Fragment& a, std::uint32_t b0, std::uint32_t b1) {
  Warp& warp = *current_thread->warp;
  const unsigned lane = current_thread->lane;
  warp.accumulators[lane] = accumulators;
  for (int tile = 0; tile < 4; ++tile) warp.a_words[tile][lane] = a.words[tile];
  warp.b_words[lane % 4][lane / 4] = b0;
  warp.b_words[lane % 4 + 4][lane / 4] = b1;
  return join_collective(is_f16 ? execute_mma<true> : execute_mma<false>);
}

void issue_wgmma(const WgmmaOperands& operands, float* accumulators, const Fragment* a) {
  Thread& thread = *current_thread;
  std::vector<PendingWgmma>& wgmmas = thread.warp->wgmmas;
  if (thread.wgmma_count == std::ssize(wgmmas)) wgmmas.emplace_back(operands, thread.wgmma_group_count);
  PendingWgmma& wgmma = wgmmas[thread.wgmma_count++];
  verify(wgmma.operands == operands, "the lanes of a warp issue WGMMAs with different operands");
  wgmma.accumulators[thread.lane] = accumulators;
  if (a != nullptr) wgmma.a_fragments[thread.lane] = *a;
}

Thread* join_wgmma_wait(int max_pending_group_count) {
  current_thread->warp->operands[current_thread->lane] = current_thread->wgmma_group_count - max_pending_group_count;
  return join_collective(execute_wgmma_wait);
}

}  // namespace rankwise::emulator
