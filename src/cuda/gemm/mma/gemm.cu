#include "cuda/gemm/mma/gemm.h"

#include <cmath>

#include "cuda/gemm/mma/kernel.cuh"

namespace moefuse::cuda::mma {
namespace {

using KernelPointer = void (*)(Gemm, Geometry);

KernelPointer kernel_for(PolicyId policy, bool quantizes, int tile_tokens) {
  return with_policy(policy, [&]<typename Policy>(Policy) -> KernelPointer {
    if constexpr (Fp8InPlace<Policy>) {
      if (quantizes) return mma_gemm_kernel<Quantizing<Policy>, 1>;
    }
    if (tile_tokens <= 8) return mma_gemm_kernel<Policy, 1>;
    if (tile_tokens <= 16) return mma_gemm_kernel<Policy, 2>;
    constexpr int kMostGroups = kMaxTileTokensOf<Policy> / kGroupTokens;
    if (tile_tokens <= 32) return mma_gemm_kernel<Policy, std::min(4, kMostGroups)>;
    return mma_gemm_kernel<Policy, kMostGroups>;
  });
}

// Deals out most of the expected tasks, and leaves the rest to be drawn a few at a time. Drawing
// empties a block's pipeline, so short kernels do without.
void share_out(Geometry& geometry, const Gemm& gemm, int expected_tiles, unsigned blocks) {
  constexpr double kFixedShare = 0.9;
  constexpr int kDrawnBytes = 128 * 1024;
  constexpr int kLeastDraws = 12;
  const std::int64_t task_bytes = std::int64_t{geometry.steps} * kWarps * geometry.warp_bytes;
  const double rounds = static_cast<double>(expected_tiles) * geometry.parts / blocks;
  if (gemm.ticket == nullptr || rounds * task_bytes < kLeastDraws * kDrawnBytes) {
    geometry.fixed_rounds =
        ceil_div<std::int64_t>(std::int64_t{gemm.tiles.capacity} * geometry.parts, blocks);
    return;
  }
  geometry.fixed_rounds = std::max(1, static_cast<int>(rounds * kFixedShare));
  geometry.drawn_tasks = ceil_div<std::int64_t>(kDrawnBytes, task_bytes);
}

}  // namespace

void configure(PolicyId policy, const GpuLimits& limits) {
  allow_shared_memory(kernel_for(policy, true, 1), limits.shared_bytes_per_block);
  for (const int tile_tokens : {8, 16, 32, kMaxTileTokens}) {
    allow_shared_memory(kernel_for(policy, false, tile_tokens), limits.shared_bytes_per_block);
  }
}

void launch_gemm(const Gemm& gemm, int split, int expected_tiles, double gpu_share,
                 const GpuLimits& limits, const Queue& queue) {
  const int tile_tokens = gemm.tiles.tile_tokens;
  Geometry geometry = geometry_of(gemm.weights, gemm.input.unquantized, tile_tokens, split, limits);
  std::size_t shared_bytes = kTaskTableBytes + geometry.ring_bytes;
  // One token has so few tasks that no two may share a multiprocessor while another idles. Asking
  // for half of the shared memory sees to that.
  if (gemm.tiles.is_one_token()) {
    geometry.blocks_per_multiprocessor = 1;
    shared_bytes = std::max<std::size_t>(shared_bytes, limits.shared_bytes_per_multiprocessor / 2);
  }
  const auto blocks = static_cast<unsigned>(
      std::min<std::int64_t>(std::int64_t{gemm.tiles.capacity} * geometry.parts,
                             std::max(1L, std::lround(gpu_share * limits.multiprocessors *
                                                      geometry.blocks_per_multiprocessor))));
  share_out(geometry, gemm, expected_tiles, blocks);
  launch("mma.sync GEMM", kernel_for(gemm.weights.policy, gemm.input.unquantized, tile_tokens),
         {blocks, kThreads, shared_bytes}, queue, gemm, geometry);
}

}  // namespace moefuse::cuda::mma
