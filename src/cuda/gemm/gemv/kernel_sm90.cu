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
#include "cuda/runtime/lock.cuh"

namespace moefuse::cuda::gemv {
namespace {

constexpr int kRegisters = 72;

// Warps that repeat each other's work take each other's issue slots, so few take part.
template <bool kIsGemm2>
__device__ __forceinline__ void start_block(const Work& work, int warp) {
  if (warp < 2 * kListingWarps)
    list_steps<kIsGemm2>(work, warp / kListingWarps, warp % kListingWarps);
  if (warp == 2 * kListingWarps && lane_index() < 4 && work.jobs[lane_index() / 2].units > 0) {
    wgmma::prefetch_map(work.maps[lane_index() / 2][lane_index() % 2]);
  }
}

// x and the routes may still be written, but a prefetch is never wrong.
__device__ __forceinline__ void prefetch_call(const Gemm& gemm) {
  const int byte = (blockIdx.x * 32 + lane_index()) * 128;
  if (byte < gemm.input.row_bytes) prefetch_to_l2(gemm.input.rows + byte);
  if (byte == 0 && gemm.routes.top_k > 0) prefetch_to_l2(gemm.routes.ids);
}

__global__ void __maxnreg__(kRegisters) gemv1_kernel(const __grid_constant__ Work work) {
  const int warp = wgmma::uniform(threadIdx.x / 32);
  if (warp == work.warps - 1) prefetch_call(work.jobs[0].gemm);
  start_block<false>(work, warp);
  __syncthreads();
  int items[2] = {0, count_items(1, 1)};
  Entries entries;
  Finisher<false> finisher;
  // The first round is the shared expert's, which may be empty.
  const int first = work.x_is_ready || items[1] > 0 ? 1 : 0;
#pragma unroll 1
  for (int which = first; which >= 0; --which) {
    const auto stream = [&] {
      return WeightStream(work, which, warp, which == 0 ? items[0] : items[1], entries.expert);
    };
    const auto wait = [&] {
      if (which == 0 || !work.x_is_ready) wait_for_predecessor();
    };
    float2 scales;
    const auto start = [&] {
      if (which == 0) {
        entries = Entries::of(work.jobs[0].gemm.routes);
        items[0] = count_items(0, entries.count);
        if (stream().is_short()) release_successor();
      }
      scales = stream().first_scales();
      stream().fill_ring();
    };
    if (which == first) {
      stage_input<false>(work, entries, items[1] > 0, warp, wait, start);
    } else {
      wait();
      start();
    }
    finisher = which == 0 ? Finisher<false>(work, entries, items, warp) : Finisher<false>();
    stream().run(scales, which == 0);
    if (which == 1) __syncthreads();
  }
  finish_items(work, items, warp, finisher);
}

__global__ void __maxnreg__(kRegisters) gemv2_kernel(const __grid_constant__ Work work) {
  const int warp = wgmma::uniform(threadIdx.x / 32);
  const bool combines = work.combine.out != nullptr;
  const bool has_shared = work.jobs[1].units > 0;
  release_successor();
  if (threadIdx.x == 0) wgmma::init_barrier(address_at(0), 1);
  start_block<true>(work, warp);
  const Entries entries = Entries::of(work.jobs[0].gemm.routes);
  __syncthreads();
  const int items[2] = {count_items(0, entries.count), count_items(1, 1)};
  const WeightStream routed(work, 0, warp, items[0], entries.expert);
  const WeightStream shared(work, 1, warp, items[1], 0);
  const float2 scales[] = {routed.first_scales(), shared.first_scales()};
  routed.fill_ring();
  shared.fill_ring();
  const Finisher<true> finisher(work, entries, items, warp);
  const int terms = entries.count + (has_shared ? 1 : 0);
  if (combines && work.cluster > 1) {
    // The other blocks send their results to the first, which must have started by then.
    const int remote = terms - ((entries.count + work.cluster - 1) >> cluster_log2(work));
    if (threadIdx.x == 0 && cluster_rank(work) == 0) {
      wgmma::arrive_expecting(address_at(0), remote * cluster_turns(work) * kSumsBytes);
    }
    wgmma::sync_cluster();
  }
  stage_input<true>(
      work, entries, items[1] > 0, warp, [] { wait_for_predecessor(); }, [] {});
#pragma unroll 1
  for (int which = 0; which < (items[1] > 0 ? 2 : 1); ++which) {
    WeightStream(work, which, warp, which == 0 ? items[0] : items[1],
                 which == 0 ? entries.expert : 0)
        .run(which == 0 ? scales[0] : scales[1], false);
  }
  finish_items(work, items, warp, finisher);
  if (combines && cluster_rank(work) == 0) {
    __syncthreads();
    if (work.cluster > 1) wgmma::wait(address_at(0), 0);
    combine_results(work, terms, warp);
  }
  if (work.combine.lock == nullptr) return;
  __syncthreads();
  if (threadIdx.x == 0) give_up_lock(*work.combine.lock, gridDim.x);
}

}  // namespace

void configure(const GpuLimits& limits) {
  for (const auto kernel : {gemv1_kernel, gemv2_kernel}) {
    allow_shared_memory(kernel, limits.shared_bytes_per_block);
    prefer_shared_memory(kernel);
  }
}

void launch_work(const Work& work, const Queue& queue) {
  const Grid grid{.blocks = static_cast<unsigned>(work.blocks),
                  .threads = 32U * work.warps,
                  .shared_bytes = static_cast<std::size_t>(work.shared_bytes),
                  .cluster = static_cast<unsigned>(work.cluster)};
  launch("gemv", work.is_gemm2 ? gemv2_kernel : gemv1_kernel, grid, queue, work);
}

}  // namespace moefuse::cuda::gemv
