#include "kernels/cuda/common/tensor_map.hpp"

#include <array>

#include "core/error.hpp"
#include "core/shared_library.hpp"

namespace rankwise::cuda {
namespace {

struct Driver {
  SharedLibrary library{"libcuda.so.1"};
  RANKWISE_IMPORT(library, cuTensorMapEncodeTiled);
};

CUtensorMap encode_tensor_map(const Matrix& matrix, int box_rows, bool is_wide) {
  static const Driver driver;
  const std::array extents{static_cast<cuuint64_t>(matrix.column_count / (is_wide ? 2 : 1)),
                           static_cast<cuuint64_t>(matrix.row_count)};
  const auto row_bytes = static_cast<cuuint64_t>(matrix.stride * get_element_size(matrix.type));
  const std::array<cuuint32_t, 2> box{static_cast<cuuint32_t>(is_wide ? kWideBoxColumns / 2 : kBoxColumns),
                                      static_cast<cuuint32_t>(box_rows)};
  const std::array<cuuint32_t, 2> steps{1, 1};
  CUtensorMap map{};
  const CUresult status = driver.cuTensorMapEncodeTiled(
      &map, is_wide ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, matrix.data, extents.data(),
      &row_bytes, box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      is_wide ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  require(status == CUDA_SUCCESS, "CUDA: cuTensorMapEncodeTiled failed with {} for a [{}, {}] matrix",
          static_cast<int>(status), matrix.row_count, matrix.column_count);
  return map;
}

}  // namespace

CUtensorMap make_tensor_map(const Matrix& matrix, int box_rows) { return encode_tensor_map(matrix, box_rows, false); }
CUtensorMap make_wide_tensor_map(const Matrix& matrix, int box_rows) {
  return encode_tensor_map(matrix, box_rows, true);
}

}  // namespace rankwise::cuda
