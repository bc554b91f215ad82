#include "cuda/gemm/wgmma/gemm.h"

#include "cuda/runtime/tensor_map.h"
#include "cuda/weights/weights.h"

namespace moefuse::cuda::wgmma {
namespace {

KernelPointer kernel_for(PolicyId policy, bool narrow) {
  return with_policy(policy, [&]<typename Policy>(Policy) { return kernel_of<Policy>(narrow); });
}

}  // namespace

WeightMaps configure(const GemmWeights& weights, const GpuLimits& limits) {
  for (const bool narrow : {false, true}) {
    allow_shared_memory(kernel_for(weights.policy, narrow), limits.shared_bytes_per_block);
  }
  const int rows = is_packed(weights.policy) ? kBandUnits : kHalfRows;
  return {{weight_map(weights, 0, rows, 1), weight_map(weights, 1, rows, 1)}};
}

void launch_gemm(const Gemm& gemm, const WeightMaps& weight_maps, int pairs, int expected_tiles,
                 const GpuLimits& limits, const Queue& queue) {
  const Geometry geometry = geometry_of(gemm, expected_tiles, limits);
  Maps maps{weight_maps, {}};
  if (gemm.input.sorted) {
    maps.input = {{row_map(gemm.input.rows, pairs, gemm.input.row_bytes, kWidthStep),
                   row_map(gemm.input.rows, pairs, gemm.input.row_bytes, kInputBoxRows)}};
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
