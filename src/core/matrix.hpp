#pragma once

#include <cstddef>

#include "core/dtype.hpp"
#include "core/range.hpp"

namespace rankwise {

/// A non-owning row-major view of host or device memory.
struct Matrix {
  void* data = nullptr;
  DType type = DType::f32;
  Index row_count = 0;
  Index column_count = 0;
  Index stride = 0;  ///< The distance between rows, in elements.

  template <class T = std::byte>
  constexpr T* get_row(Index index) const {
    return static_cast<T*>(static_cast<void*>(static_cast<std::byte*>(data) + index * stride * get_element_size(type)));
  }
  constexpr bool empty() const { return row_count == 0 || column_count == 0; }
  constexpr Index get_byte_count() const { return row_count * stride * get_element_size(type); }

  constexpr Matrix slice_first_rows(Index count) const { return {data, type, count, column_count, stride}; }
  constexpr Matrix slice_rows(Range range) const {
    return {get_row(range.begin), type, range.size(), column_count, stride};
  }
  constexpr Matrix slice_columns(Range range) const {
    return {get_row(0) + range.begin * get_element_size(type), type, row_count, range.size(), stride};
  }
};

}  // namespace rankwise
