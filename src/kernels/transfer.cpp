#include "kernels/transfer.hpp"

namespace rankwise {

void upload_matrix(Backend& backend, std::span<const float> values, const Matrix& target) {
  std::vector<std::byte> bytes(target.get_byte_count());
  Matrix host_matrix = target;
  host_matrix.data = bytes.data();
  for (Index row = 0; row < host_matrix.row_count; ++row) {
    convert_elements(values.data() + row * host_matrix.column_count, DType::f32, host_matrix.get_row(row),
                     host_matrix.type, host_matrix.column_count);
  }
  backend.copy(target.data, host_matrix.data, host_matrix.get_byte_count());
}

std::vector<float> download_matrix(Backend& backend, const Matrix& source) {
  std::vector<std::byte> bytes(source.get_byte_count());
  Matrix host_matrix = source;
  host_matrix.data = bytes.data();
  backend.copy(host_matrix.data, source.data, host_matrix.get_byte_count());
  backend.synchronize();
  std::vector<float> values(host_matrix.row_count * host_matrix.column_count);
  for (Index row = 0; row < host_matrix.row_count; ++row) {
    convert_elements(host_matrix.get_row(row), host_matrix.type, values.data() + row * host_matrix.column_count,
                     DType::f32, host_matrix.column_count);
  }
  return values;
}

}  // namespace rankwise
