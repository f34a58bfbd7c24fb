#include "core/dtype.hpp"

#include <hwy/base.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace rankwise {
namespace {

template <class Visitor>
void dispatch_element_type(DType type, const Visitor& visit) {
  switch (type) {
    case DType::f32: return visit(float{});
    case DType::f16: return visit(hwy::float16_t{});
    case DType::bf16: return visit(hwy::bfloat16_t{});
  }
}

struct DTypeNames {
  std::string_view name, torch_name, safetensors_name;
};

DTypeNames get_dtype_names(DType type) {
  switch (type) {
    case DType::f32: return {"f32", "float32", "F32"};
    case DType::f16: return {"f16", "float16", "F16"};
    case DType::bf16: return {"bf16", "bfloat16", "BF16"};
  }
  std::unreachable();
}

std::optional<DType> find_dtype(std::string_view name, std::string_view DTypeNames::* convention) {
  for (const DType type : kDTypes) {
    if (get_dtype_names(type).*convention == name) return type;
  }
  return std::nullopt;
}

}  // namespace

std::string_view get_dtype_name(DType type) { return get_dtype_names(type).name; }

std::optional<DType> parse_dtype(std::string_view name) { return find_dtype(name, &DTypeNames::name); }

std::optional<DType> parse_torch_dtype(std::string_view name) { return find_dtype(name, &DTypeNames::torch_name); }

std::optional<DType> parse_safetensors_dtype(std::string_view name) {
  return find_dtype(name, &DTypeNames::safetensors_name);
}

void convert_elements(const void* source, DType source_type, void* target, DType target_type, Index count) {
  if (count == 0) return;
  if (source_type == target_type) {
    std::memcpy(target, source, count * get_element_size(source_type));
    return;
  }
  dispatch_element_type(source_type, [&]<class From>(From) {
    dispatch_element_type(target_type, [&]<class To>(To) {
      const auto* values = static_cast<const From*>(source);
      std::transform(values, values + count, static_cast<To*>(target),
                     [](From value) { return hwy::ConvertScalarTo<To>(hwy::ConvertScalarTo<float>(value)); });
    });
  });
}

}  // namespace rankwise
