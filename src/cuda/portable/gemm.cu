#include "cuda/portable/gemm.h"

#include "cuda/portable/kernel.cuh"

namespace moefuse::cuda::portable {
namespace {

using KernelPointer = void (*)(Gemm, Geometry);

KernelPointer kernel_for(PolicyId policy, int tile_tokens) {
  return with_policy(policy, [&]<typename Policy>(Policy) -> KernelPointer {
    if (tile_tokens <= 8) return mma_gemm_kernel<Policy, 1>;
    if (tile_tokens <= 16) return mma_gemm_kernel<Policy, 2>;
    if (tile_tokens <= 32) return mma_gemm_kernel<Policy, 4>;
    return mma_gemm_kernel<Policy, kMaxTileTokens / kGroupTokens>;
  });
}

}  // namespace

void configure(PolicyId policy, const GpuLimits& limits) {
  for (const int tile_tokens : {8, 16, 32, kMaxTileTokens}) {
    allow_shared_memory(kernel_for(policy, tile_tokens), limits.shared_bytes_per_block);
  }
}

void launch_gemm(const Gemm& gemm, int split, const GpuLimits& limits, const Queue& queue) {
  const int mode = getenv("M") ? getenv("M")[gemm.routes_are_ready] - '0' : 0;
  // mode 0: two per SM; 1: one, all smem; 2: one, just over half; 3: one, just under half
  Geometry geometry = geometry_of(gemm.weights, gemm.tiles.tile_tokens, split, limits, mode == 1 ? 1 : 2);
  if (mode != 0) geometry.blocks_per_multiprocessor = 1;
  const std::int64_t tasks = std::int64_t{gemm.tiles.capacity} * geometry.parts;
  const int resident = limits.multiprocessors * geometry.blocks_per_multiprocessor;
  Grid grid{static_cast<unsigned>(std::min<std::int64_t>(tasks, resident)), kThreads,
                  std::size_t{kTaskTableBytes} + geometry.ring_bytes};
  if (mode == 1 || mode == 2) grid.shared_bytes = std::max<std::size_t>(grid.shared_bytes, 114 * 1024);
  launch("mma.sync GEMM", kernel_for(gemm.weights.policy, gemm.tiles.tile_tokens), grid, queue, gemm,
         geometry);
}

}  // namespace moefuse::cuda::portable
