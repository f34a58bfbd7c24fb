#pragma once

#include <vector>

#include "kernels/cpu/packed_weight.hpp"
#include "kernels/cpu/quantized_panels.hpp"
#include "kernels/cpu/simd.hpp"

namespace rankwise::cpu {

/// Returns true if GEMMs with weights of `encoding` quantize their input, and use integer dot products.
constexpr bool selects_integer_gemm(WeightEncoding encoding, DType dtype, bool exact) {
  return encoding != WeightEncoding::dense && encoding != WeightEncoding::fp8_e4m3 && dtype != DType::f32 && !exact;
}

/// The codes, scales and zero points of a quantized weight. For the integer GEMM, the columns are stored in group
/// order, and each group is padded to complete steps.
class QuantizedWeight final : public PackedWeight {
 public:
  QuantizedWeight(Index row_count, Index column_count, const WeightFormat& format, DType dtype, bool exact,
                  WeightStorage& storage);

  static const QuantizedWeight& downcast(const Weight& weight) { return static_cast<const QuantizedWeight&>(weight); }
  static bool uses_integer_gemm(const Weight& weight) {
    return weight.get_format().is_quantized() && !downcast(weight).layout_.blocks.empty();
  }

  const QuantizedPanels& get_layout() const { return layout_; }
  /// For 8-bit codes: returns the factor, for each row of `panel`, of the microkernel's sum over `group`.
  const float* get_scales(Index panel, Index group) const {
    return reinterpret_cast<const float*>(layout_.scales.get_address(panel, group));
  }
  /// Writes `factor` times a row of an int8 weight with one group. `codes` is scratch for the row, with padding.
  void read_row(Index row, float factor, std::byte* codes, float* values) const;

  /// Returns the size of an input row of the integer GEMM, with padding.
  Index get_input_row_bytes() const;
  /// Writes `factor * values` as an input row of the integer GEMM.
  void quantize_input_row(const Simd& simd, const float* values, float factor, std::byte* target) const;

 private:
  void store_quantized_rows(const QuantizedRows& source, std::span<const std::int32_t> targets) override;
  void store_codes(std::span<const std::byte> codes, std::span<const std::int32_t> targets) const;
  /// Fills `layout_.blocks` and `stored_columns_`, and returns the stored column count.
  Index plan_blocks();

  QuantizedPanels layout_;
  Index stored_column_count_ = 0;
  std::vector<std::int32_t> stored_columns_;  ///< The stored index of each column. Empty if there is no difference.
};

}  // namespace rankwise::cpu
