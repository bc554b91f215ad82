// The two gemv kernels, which serve every format.
//
// One token's time is mostly latency, so each launch does what it can before its predecessor ends:
//
//   GEMM1, beside the router's GEMM   stages x, and runs the shared expert
//   GEMM2, beside GEMM1               chooses the routes again, and fills its rings with weights
//
// Blocks wait only for an earlier kernel or within a cluster, so none can hang for want of room.
#include "cuda/gemm/gemv/epilogue.cuh"
#include "cuda/gemm/gemv/stream.cuh"

namespace moefuse::cuda::gemv {
namespace {

// A block may write to another's shared memory only once that block has started.
__device__ __forceinline__ void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;" ::: "memory");
#endif
}

__device__ __forceinline__ void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void fetch_own_terms(const Work& work) {
  for_own_items(work, [&](int which, int index) { fetch_terms(work.jobs[which], index); });
}

template <bool kIsGemm2>
__device__ __forceinline__ void stage_inputs(const Work& work, int warps) {
#pragma unroll 1
  for (int which = 0; which < 2; ++which) stage_input<kIsGemm2>(work, which, warps);
  asm volatile("bar.sync 1, %0;" ::"r"(32 * warps) : "memory");
}

template <bool kIsGemm2>
__device__ __forceinline__ void finish_own_items(const Work& work) {
  commit_copies();
  wait_for_copies<0>(0);
  __syncthreads();
  for_own_items(work, [&](int which, int index) { finish_item<kIsGemm2>(work, which, index); });
}

__global__ void __maxnreg__(64) gemv1_kernel(const __grid_constant__ Work work) {
  const bool routes = warp_index() == work.warps - 1;
  if (warp_index() == work.warps - 2) list_items<false>(work, 1);
  if (routes || !work.x_is_ready) wait_for_predecessor();
  if (routes) {
    list_slots<false>(work);
    list_items<false>(work, 0);
  } else {
    stage_inputs<false>(work, work.warps - 1);
  }
#pragma unroll 1
  for (int which = routes || work.jobs[1].units == 0 ? 0 : 1; which >= 0; --which) {
    if (which == 0) __syncthreads();
    WeightStream stream(work, which);
    if (which == 0) fetch_own_terms(work);
    stream.run(which == 0);
  }
  finish_own_items<false>(work);
}

__global__ void __maxnreg__(64) gemv2_kernel(const __grid_constant__ Work work) {
  const bool is_clustered = work.cluster > 1 && work.combine.out != nullptr;
  if (is_clustered) arrive_in_cluster();
  release_successor();
  if (warp_index() == 0) {
    list_slots<true>(work);
#pragma unroll 1
    for (int which = 0; which < 2; ++which) list_items<true>(work, which);
  }
  __syncthreads();
  const Job& side = work.jobs[1];
  WeightStream stream(work, side.units > 0 && warp_index() >= side.first_warp ? 1 : 0);
  fetch_own_terms(work);
  if (is_clustered) wait_for_cluster();
  wait_for_predecessor();
  stage_inputs<true>(work, work.warps);
  stream.run(false);
  finish_own_items<true>(work);
  if (work.combine.out == nullptr) return;
  if (is_clustered) {
    arrive_in_cluster();
    wait_for_cluster();
  } else {
    __syncthreads();
  }
  if (cluster_rank(work) == 0) combine_results(work);
}

}  // namespace

void configure(const GpuLimits& limits) {
  for (const auto kernel : {gemv1_kernel, gemv2_kernel}) {
    allow_shared_memory(kernel, limits.shared_bytes_per_block);
  }
}

void launch_work(const Work& work, int tokens, const Queue& queue) {
  const Grid grid{.blocks = static_cast<unsigned>(work.blocks),
                  .threads = 32U * work.warps,
                  .shared_bytes = static_cast<std::size_t>(work.shared_bytes),
                  .cluster = static_cast<unsigned>(work.cluster),
                  .rows = static_cast<unsigned>(tokens)};
  launch("gemv", work.is_gemm2 ? gemv2_kernel : gemv1_kernel, grid, queue, work);
}

}  // namespace moefuse::cuda::gemv
