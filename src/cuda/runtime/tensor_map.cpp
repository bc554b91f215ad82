#include "cuda/runtime/tensor_map.h"

#include <cudaTypedefs.h>

#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda {

CUtensorMap tensor_map(const void* data, bool packed, const std::array<cuuint64_t, 4>& sizes,
                       const std::array<cuuint64_t, 3>& strides, const Box& box) {
  static const PFN_cuTensorMapEncodeTiled_v12000 encode_tiled =
      driver_function("cuTensorMapEncodeTiled");
  const Box dense{1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode_tiled(&map, packed ? CU_TENSOR_MAP_DATA_TYPE_UINT64 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 4,
                   const_cast<void*>(data), sizes.data(), strides.data(), box.data(), dense.data(),
                   CU_TENSOR_MAP_INTERLEAVE_NONE,
                   packed ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status, "cuTensorMapEncodeTiled");
  return map;
}

CUtensorMap row_map(const void* rows, std::int64_t count, int row_bytes, int box_rows) {
  const auto stride = static_cast<cuuint64_t>(row_bytes);
  return tensor_map(rows, false, {stride, 1, static_cast<cuuint64_t>(count), 1},
                    {stride, stride, stride}, {128, 1, static_cast<cuuint32_t>(box_rows), 1});
}

}  // namespace moefuse::cuda
