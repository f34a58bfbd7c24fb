#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "kernels/backend.hpp"

namespace rankwise {

/// The components of a step's time. `waiting` is derived from collectives, so no operation has that category.
enum class CostCategory : std::uint8_t { gemm, attention, all_reduce, waiting, other };
inline constexpr std::array kCostCategories{CostCategory::gemm, CostCategory::attention, CostCategory::all_reduce,
                                            CostCategory::waiting, CostCategory::other};

std::string_view to_string(CostCategory category);

/// The minimum memory traffic and arithmetic of an operation or a collective.
struct Cost {
  std::string_view name;
  CostCategory category = CostCategory::other;
  double bytes = 0;                                 ///< Weight and KV cache bytes read, or a collective's message size.
  double flops = 0;                                 ///< Of matrix multiplications only.
  double activation_bytes = 0;                      ///< Activation bytes read and written.
  double int8_flops = 0;                            ///< The part of `flops` that has int8 weights.
  double four_bit_flops = 0;                        ///< The part of `flops` that has 4-bit weights.
  WeightEncoding encoding = WeightEncoding::dense;  ///< Of a GEMM's quantized weights, if it has any.
};

/// Returns the cost of `operation` on a backend whose weights have type `dtype`. Attention's cost depends on the
/// sequence lengths; unless `lengths_on_host` is true they cannot be read, and it is counted for an empty batch.
Cost compute_cost(const Operation& operation, DType dtype, bool lengths_on_host = true);
Cost compute_collective_cost(Index bytes);

/// A step's time by category, in seconds unless stated otherwise.
struct TimeBreakdown {
  double gemm = 0;
  double attention = 0;
  double all_reduce = 0;
  double waiting = 0;  ///< In collectives, before the last rank arrives.
  double other = 0;

  double& operator[](CostCategory category);
  double operator[](CostCategory category) const;
  double get_total() const { return gemm + attention + all_reduce + waiting + other; }
  /// Adds `weight * term` to each category.
  void add_scaled(const TimeBreakdown& term, double weight);
};

}  // namespace rankwise
