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
  const Geometry geometry = geometry_of(gemm.weights, gemm.tiles.tile_tokens, split, limits, (gemm.knobs & 2) ? 1 : 2);
  const std::int64_t tasks = std::int64_t{gemm.tiles.capacity} * geometry.parts;
  const int resident = limits.multiprocessors * geometry.blocks_per_multiprocessor;
  const Grid grid{static_cast<unsigned>(std::min<std::int64_t>(tasks, resident)), kThreads,
                  std::size_t{kTaskTableBytes} + geometry.stages * geometry.stage_bytes};
  launch("mma.sync GEMM", kernel_for(gemm.weights.policy, gemm.tiles.tile_tokens), grid, queue, gemm,
         geometry);
}

}  // namespace moefuse::cuda::portable
