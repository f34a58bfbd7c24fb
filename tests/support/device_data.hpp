#pragma once

// Copies test data to and from a backend. Guard bytes are NaN in every dtype, which exposes out-of-bounds reads too.

#include <fmt/format.h>

#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/backend.hpp"
#include "support/host_matrix.hpp"

namespace rankwise::testing {

inline constexpr std::byte kGuard{0xFF};

inline bool is_guard(std::span<const std::byte> bytes) {
  return bytes.empty() || (bytes[0] == kGuard && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

template <class T>
std::vector<T> download(Backend& backend, const T* source, Index count) {
  std::vector<T> values(count);
  if (count > 0) backend.copy(values.data(), source, count * Index{sizeof(T)});
  backend.synchronize();
  return values;
}

inline HostMatrix download(Backend& backend, Matrix matrix) {
  if (matrix.empty()) return {matrix.row_count, matrix.column_count};
  const Index extent = ((matrix.row_count - 1) * matrix.stride + matrix.column_count) * get_element_size(matrix.type);
  std::vector<std::byte> bytes = download(backend, matrix.get_row(0), extent);
  matrix.data = bytes.data();
  return HostMatrix::from_matrix(matrix);
}

/// Overwrites the full stride of each row of `matrix`, with NaN in the padding.
inline void upload(Backend& backend, const HostMatrix& table, const Matrix& matrix) {
  std::vector<std::byte> bytes(matrix.get_byte_count(), kGuard);
  table.write_to({bytes.data(), matrix.type, matrix.row_count, matrix.column_count, matrix.stride});
  if (!bytes.empty()) backend.copy(matrix.data, bytes.data(), matrix.get_byte_count());
}

/// Writes the rows in two calls, the second with its target rows in reverse order.
inline std::unique_ptr<Weight> make_weight(Backend& backend, const HostMatrix& table) {
  std::unique_ptr<Weight> weight = backend.make_weight(table.get_row_count(), table.get_column_count());
  Matrix host{nullptr, backend.get_dtype(), table.get_row_count(), table.get_column_count(), table.get_column_count()};
  if (host.empty()) return weight;
  std::vector<std::byte> bytes(host.get_byte_count());
  host.data = bytes.data();
  table.write_to(host);
  std::vector<std::int32_t> targets(host.row_count);
  std::ranges::iota(targets, 0);
  const Index split = std::max<Index>(1, host.row_count - 70);
  for (Index low = split, high = host.row_count - 1; low < high; ++low, --high) {
    std::swap(targets[low], targets[high]);
    std::swap_ranges(host.get_row(low), host.get_row(low + 1), host.get_row(high));
  }
  weight->write_rows(host.slice_first_rows(split), std::span(targets).first(split));
  if (split < host.row_count) {
    weight->write_rows(host.slice_rows({split, host.row_count}), std::span(targets).subspan(split));
  }
  return weight;
}

/// An array in device memory, with a guard region on each side.
template <class T>
class GuardedArray {
 public:
  /// The elements are initialized to guard bytes too.
  GuardedArray(Backend& backend, Index count, Index guard_bytes = 1024)
      : backend_(&backend), count_(count), guard_bytes_(round_up(guard_bytes, 256)) {
    const std::vector<std::byte> guards(2 * guard_bytes_ + get_byte_count(), kGuard);
    memory_ = backend.upload(std::span(guards));
  }
  GuardedArray(Backend& backend, const std::vector<T>& values) : GuardedArray(backend, std::ssize(values)) {
    write(values);
  }

  T* data() const { return static_cast<T*>(static_cast<void*>(memory_.get() + guard_bytes_)); }
  Backend& get_backend() const { return *backend_; }

  void write(const std::vector<T>& values) const {
    if (count_ > 0) backend_->copy(data(), values.data(), get_byte_count());
  }

  /// Also checks the guards.
  std::vector<T> read() const {
    for (const Index start : {Index{0}, guard_bytes_ + get_byte_count()}) {
      if (is_guard(download(*backend_, memory_.get() + start, guard_bytes_))) continue;
      FAIL_CHECK(
          fmt::format("memory {} an array of {} bytes was written", start == 0 ? "before" : "after", get_byte_count()));
    }
    return download(*backend_, data(), count_);
  }

 private:
  Index get_byte_count() const { return count_ * Index{sizeof(T)}; }

  Backend* backend_;
  Index count_;
  Index guard_bytes_;
  Buffer memory_;
};

/// Uploads the first row of `table` as f32.
inline GuardedArray<float> upload_vector(Backend& backend, const HostMatrix& table) {
  return {backend, std::vector<float>(table[0].begin(), table[0].end())};
}

/// A matrix in device memory, with guard rows around it and guard columns after each row. It is initialized to NaN.
class GuardedMatrix {
 public:
  GuardedMatrix(Backend& backend, Index row_count, Index column_count, DType type)
      : view_{nullptr, type, row_count, column_count, round_up(column_count, 8) + 8},
        memory_(backend, view_.get_byte_count(), kGuardRows * view_.stride * get_element_size(type)) {
    view_.data = memory_.data();
  }
  GuardedMatrix(Backend& backend, Index row_count, Index column_count)
      : GuardedMatrix(backend, row_count, column_count, backend.get_activation_type()) {}
  GuardedMatrix(Backend& backend, const HostMatrix& table, DType type)
      : GuardedMatrix(backend, table.get_row_count(), table.get_column_count(), type) {
    upload(backend, table, view_);
  }
  GuardedMatrix(Backend& backend, const HostMatrix& table)
      : GuardedMatrix(backend, table, backend.get_activation_type()) {}

  const Matrix& get_view() const { return view_; }

  /// Makes every element NaN again.
  void clear() const { memory_.write(std::vector<std::byte>(view_.get_byte_count(), kGuard)); }

  /// Returns the bytes of all rows, including padding. Also checks the guards.
  std::vector<std::byte> read_bytes() const {
    std::vector<std::byte> bytes = memory_.read();
    const Matrix host = make_host_view(bytes);
    for (Index row = 0; row < host.row_count; ++row) {
      if (is_guard({host.get_row(row) + host.column_count * get_element_size(host.type), host.get_row(row + 1)})) {
        continue;
      }
      FAIL_CHECK(
          fmt::format("row {} of a [{}, {}] matrix was written past its end", row, host.row_count, host.column_count));
      break;
    }
    return bytes;
  }

  HostMatrix read() const {
    std::vector<std::byte> bytes = read_bytes();
    return HostMatrix::from_matrix(make_host_view(bytes));
  }

 private:
  static constexpr Index kGuardRows = 4;

  Matrix make_host_view(std::vector<std::byte>& bytes) const {
    return {bytes.data(), view_.type, view_.row_count, view_.column_count, view_.stride};
  }

  Matrix view_;
  GuardedArray<std::byte> memory_;
};

}  // namespace rankwise::testing
