#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "core/range.hpp"

namespace rankwise {

/// A type in which kernels compute. The storage of a weight is a `WeightFormat`.
enum class DType : std::uint8_t { f32, f16, bf16 };

inline constexpr std::array kDTypes = {DType::f32, DType::f16, DType::bf16};

constexpr Index get_element_size(DType type) {
  switch (type) {
    case DType::f32: return 4;
    case DType::f16:
    case DType::bf16: return 2;
  }
  __builtin_unreachable();  // Device code cannot call std::unreachable.
}

/// Returns the name that flags and JSON output use, such as "bf16".
std::string_view get_dtype_name(DType type);
std::optional<DType> parse_dtype(std::string_view name);
/// Parses a name in config.json, such as "bfloat16".
std::optional<DType> parse_torch_dtype(std::string_view name);
/// Parses a name in a safetensors header, such as "BF16".
std::optional<DType> parse_safetensors_dtype(std::string_view name);

/// Converts `count` values in host memory, rounding to nearest even.
void convert_elements(const void* source, DType source_type, void* target, DType target_type, Index count);

}  // namespace rankwise
