#include "cuda/gemm/wgmma/gemm.h"

#include <cudaTypedefs.h>

#include <array>

namespace moefuse::cuda::wgmma {
namespace {

KernelPointer kernel_for(PolicyId policy, bool narrow) {
  return with_policy(policy, [&]<typename Policy>(Policy) { return kernel_of<Policy>(narrow); });
}

using Box = std::array<cuuint32_t, 4>;

// Packed weights are words of 8 bytes, and anything else is bytes to be swizzled.
CUtensorMap encode(const std::uint8_t* data, bool packed, const std::array<cuuint64_t, 4>& sizes,
                   const std::array<cuuint64_t, 3>& strides, const Box& box) {
  static const PFN_cuTensorMapEncodeTiled_v12000 encode_tiled =
      driver_function("cuTensorMapEncodeTiled");
  const Box dense{1, 1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode_tiled(&map, packed ? CU_TENSOR_MAP_DATA_TYPE_UINT64 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 4,
                   const_cast<std::uint8_t*>(data), sizes.data(), strides.data(), box.data(),
                   dense.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                   packed ? CU_TENSOR_MAP_SWIZZLE_NONE : CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status, "cuTensorMapEncodeTiled");
  return map;
}

// A box is one step of a band: of half a band's rows in place, or all its units' chunks, each
// in two pieces because a box's side is at most 256 elements. Reads past an edge give zeros.
CUtensorMap map_of(const GemmWeights& weights, int half) {
  const bool packed = is_packed(weights.policy);
  const auto row_stride = static_cast<cuuint64_t>(weights.row_stride[half]);
  const cuuint32_t piece = packed ? weights.chunk_bytes / 2 : input_row_bytes(weights);
  const cuuint32_t element = packed ? 8 : 1;
  const std::array<cuuint64_t, 4> sizes{
      piece / element, packed ? row_stride / piece : 1,
      static_cast<cuuint64_t>(packed ? weights.units() : weights.features),
      static_cast<cuuint64_t>(weights.experts)};
  const std::array<cuuint64_t, 3> strides{piece, row_stride,
                                          static_cast<cuuint64_t>(weights.expert_stride[half])};
  const Box box =
      packed ? Box{piece / element, 2, kBandUnits, 1} : Box{kStepBytes, 1, kBandRows / 2, 1};
  return encode(weights.data[half], packed, sizes, strides, box);
}

// Reads past the last row give zeros.
CUtensorMap map_of(const GemmInput& input, int pairs, cuuint32_t box_rows) {
  const auto row_bytes = static_cast<cuuint64_t>(input.row_bytes);
  return encode(input.rows, false, {row_bytes, 1, static_cast<cuuint64_t>(pairs), 1},
                {row_bytes, row_bytes, row_bytes}, {kStepBytes, 1, box_rows, 1});
}

}  // namespace

WeightMaps configure(const GemmWeights& weights, const GpuLimits& limits) {
  for (const bool narrow : {false, true}) {
    allow_shared_memory(kernel_for(weights.policy, narrow), limits.shared_bytes_per_block);
  }
  return {{map_of(weights, 0), map_of(weights, is_packed(weights.policy) ? 0 : 1)}};
}

void launch_gemm(const Gemm& gemm, const WeightMaps& weight_maps, int pairs, int expected_tiles,
                 const GpuLimits& limits, const Queue& queue) {
  const Geometry geometry = geometry_of(gemm, expected_tiles, limits);
  Maps maps{weight_maps, {}};
  if (gemm.input.sorted) {
    maps.input = {
        {map_of(gemm.input, pairs, kWidthStep), map_of(gemm.input, pairs, kInputBoxRows)}};
  }
  const std::int64_t tasks = std::int64_t{gemm.tiles.capacity} * geometry.parts;
  const Grid grid{static_cast<unsigned>(
                      std::min<std::int64_t>(
                          tasks, geometry.resident * limits.multiprocessors / geometry.cluster) *
                      geometry.cluster),
                  kThreads, static_cast<std::size_t>(geometry.shared_bytes),
                  static_cast<unsigned>(geometry.cluster)};
  launch("wgmma GEMM", kernel_for(gemm.weights.policy, geometry.resident > 1), grid, queue, gemm,
         geometry, maps);
}

}  // namespace moefuse::cuda::wgmma
