// The two gemv kernels, which serve every format.
//
// One token's time is mostly latency, and a warp alone runs about 250 instructions a microsecond.
// So each kernel starts beside its predecessor, and does then all that it can:
//
//   GEMM1, beside the routing   lists its steps, stages x, and runs the shared expert
//   GEMM2, beside GEMM1         lists its steps, fills its rings, and prepares its epilogue
//
// Blocks wait only for an earlier kernel or within a cluster, so none can hang for want of room.
#include "cuda/gemm/gemv/epilogue.cuh"
#include "cuda/gemm/gemv/input.cuh"
#include "cuda/gemm/gemv/stream.cuh"

namespace moefuse::cuda::gemv {
namespace {

#define T(i)                                                                                   \
  do {                                                                                         \
    if (work.trace && threadIdx.x % 32 == 0) {                                                 \
      unsigned long long t;                                                                    \
      asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t));                                    \
      work.trace[((blockIdx.y * gridDim.x + blockIdx.x) * 32 + threadIdx.x / 32) * 8 + i] = t; \
    }                                                                                          \
  } while (0)  // TUNING

constexpr int kRegisters = 72;

// Returns each job's list_steps(), once every warp can use the lists.
template <bool kIsGemm2>
__device__ __forceinline__ int2 start_block(const Work& work, int warp) {
  if (threadIdx.x < 4 && work.jobs[threadIdx.x / 2].units > 0) {
    wgmma::prefetch_map(work.maps[threadIdx.x / 2][threadIdx.x % 2]);
  }
  const int2 entries{list_steps<kIsGemm2>(work, 0, warp), list_steps<kIsGemm2>(work, 1, warp)};
  wgmma::fence_async_proxy();
  __syncthreads();
  return entries;
}

// They may still be written, but a prefetch is never wrong.
__device__ __forceinline__ void prefetch_call(const Gemm& gemm) {
  const int byte = (blockIdx.x * 8 + threadIdx.x) * 128;
  if (threadIdx.x < 8 && byte < gemm.input.row_bytes) {
    prefetch_to_l2(gemm.input.rows + std::int64_t{token_index()} * gemm.input.row_bytes + byte);
  }
  if (threadIdx.x == 0 && blockIdx.x == 0 && gemm.routes.top_k > 0) prefetch_to_l2(gemm.routes.ids);
}

__global__ void __maxnreg__(kRegisters) gemv1_kernel(const __grid_constant__ Work work) {
  T(0);
  const int warp = wgmma::uniform(threadIdx.x / 32);
  prefetch_call(work.jobs[0].gemm);
  const int2 listed = start_block<false>(work, warp);
  int items[2] = {0, count_items(listed.y, {})};
  Entries entries;
  Finisher<false> finisher(work, entries, {0, 0}, 0);
  // The first round is the shared expert's, which is empty in most blocks.
  const int first = work.x_is_ready || items[1] > 0 ? 1 : 0;
#pragma unroll 1
  for (int which = first; which >= 0; --which) {
    if (which == 0 || !work.x_is_ready) wait_for_predecessor();
    T(1);
    if (which == 0) {
      entries = Entries::of(work.jobs[0].gemm.routes);
      items[0] = count_items(listed.x, entries);
    }
    T(2);
    const WeightStream stream(work, which, warp, which == 0 ? items[0] : items[1], entries.expert);
    const float2 scales = stream.start();
    if (which == 0) finisher = {work, entries, items, warp};
    if (which == first) {
      stage_input<false>(work, entries, items[1] > 0, warp, [&] {
        stream.fill_ring();
        T(3);
      });
    } else {
      stream.fill_ring();
    }
    T(4);
    stream.run(scales, which == 0);
    if (which == 1) __syncthreads();
  }
  T(5);
  finish_items(work, items, warp, finisher);
  T(6);
}

__global__ void __maxnreg__(kRegisters) gemv2_kernel(const __grid_constant__ Work work) {
  T(0);
  const int warp = wgmma::uniform(threadIdx.x / 32);
  const bool combines = work.combine.out != nullptr;
  const bool has_shared = work.jobs[1].units > 0;
  release_successor();
  const Entries entries = Entries::of(work.jobs[0].gemm.routes);
  if (threadIdx.x == 0) wgmma::init_barrier(address_at(0), 1);
  const int2 listed = start_block<true>(work, warp);
  const int items[2] = {count_items(listed.x, entries), count_items(listed.y, {})};
  T(1);
  const WeightStream routed(work, 0, warp, items[0], entries.expert);
  const WeightStream shared(work, 1, warp, items[1], 0);
  const float2 scales[] = {routed.start(), shared.start()};
  const Finisher<true> finisher(work, entries, items, warp);
  routed.fill_ring();
  shared.fill_ring();
  const int terms = entries.count + (has_shared ? 1 : 0);
  if (combines && work.cluster > 1) {
    // The other blocks send their results to the first, which must have started by then.
    const int remote = terms - ((entries.count + work.cluster - 1) >> cluster_log2(work));
    if (threadIdx.x == 0 && cluster_rank(work) == 0) {
      wgmma::arrive_expecting(address_at(0), remote * cluster_turns(work) * kSumsBytes);
    }
    wgmma::sync_cluster();
  }
  stage_input<true>(work, entries, items[1] > 0, warp, [&] {
    T(2);
    wait_for_predecessor();
    T(3);
  });
  T(4);
#pragma unroll 1
  for (int which = 0; which < (items[1] > 0 ? 2 : 1); ++which) {
    WeightStream(work, which, warp, which == 0 ? items[0] : items[1],
                 which == 0 ? entries.expert : 0)
        .run(which == 0 ? scales[0] : scales[1], false);
  }
  T(5);
  finish_items(work, items, warp, finisher);
  T(6);
  if (!combines || cluster_rank(work) > 0) return;
  __syncthreads();
  if (work.cluster > 1) wgmma::wait(address_at(0), 0);
  combine_results(work, terms, warp);
  T(7);
}

}  // namespace

void configure(const GpuLimits& limits) {
  for (const auto kernel : {gemv1_kernel, gemv2_kernel}) {
    allow_shared_memory(kernel, limits.shared_bytes_per_block);
    // Or the first would split L1 so as to leave the second no room.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "asking for all the shared memory");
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
