// A block's items, and the routes that they come from.
#pragma once

#include "cuda/gemm/gemv/geometry.h"
#include "cuda/routing/route_warp.cuh"
#include "cuda/runtime/ptx.cuh"

namespace moefuse::cuda::gemv {

extern __shared__ __align__(128) std::uint8_t gemv_shared[];

template <typename T>
__device__ __forceinline__ T* shared_at(int offset) {
  return reinterpret_cast<T*>(gemv_shared + offset);
}

__device__ __forceinline__ Slots& local_slots() { return *shared_at<Slots>(0); }
__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }
__device__ __forceinline__ int token_index() { return blockIdx.y; }

// By one warp. Both launches choose the routes for themselves, and GEMM1 leaves them for others.
template <bool kIsGemm2>
__device__ __forceinline__ void list_slots(const Work& work) {
  const RouteTable& routes = work.jobs[0].gemm.routes;
  const RoutingJob& routing = work.routing;
  const int token = token_index();
  const int slot = lane_index();
  const float shared_weight = kIsGemm2 ? work.combine.shared.weight(token) : 1.0F;
  int expert = -1;
  float weight = 1.0F;
  if (routing.tokens > 0) {
    auto* scratch = shared_at<float>(round_up<int>(sizeof(Slots), 128));
    const int held = ceil_div(routing.rule.num_experts, kLanes);
    const Route route = held <= 4   ? route_token<4>(routing, token, scratch)
                        : held <= 8 ? route_token<8>(routing, token, scratch)
                        : held <= 12
                            ? route_token<12>(routing, token, scratch)
                            : route_token<kMaxRoutedExperts / kLanes>(routing, token, scratch);
    if (slot < routes.top_k) {
      expert = routes.local_of(route.id);
      weight = route.weight;
      if (!kIsGemm2 && blockIdx.x == 0) store_route(routing, token, slot, route.id, weight);
    }
  }
  if (slot < routes.slots() && (routing.tokens == 0 || slot >= routes.top_k)) {
    weight = routes.weight(token, slot);
    expert = routes.local_expert(token, slot);
  }
  Slots& slots = local_slots();
  const unsigned local = __ballot_sync(kAllLanes, expert >= 0);
  if (expert >= 0) {
    const int entry = __popc(local & ((1U << slot) - 1));
    slots.slot[entry] = slot;
    slots.expert[entry] = expert;
    slots.weight[entry] = weight;
  }
  if (slot == 0) {
    slots.count = __popc(local);
    slots.shared_weight = shared_weight;
  }
  __syncwarp();
}

__device__ __forceinline__ Item& item_of(const Job& job, int index) {
  return *shared_at<Item>(job.items_offset + index * job.item_bytes);
}

__device__ __forceinline__ int cluster_log2(const Work& work) { return work.cluster / 2; }
__device__ __forceinline__ int cluster_rank(const Work& work) {
  return blockIdx.x & (work.cluster - 1);
}

// GEMM2: the entry in Slots of a staged row, and the units of this cluster.
__device__ __forceinline__ int entry_of(const Work& work, int row) {
  return (row << cluster_log2(work)) + cluster_rank(work);
}
__device__ __forceinline__ int unit_of(const Work& work, int turn) {
  return (blockIdx.x + turn * work.blocks) >> cluster_log2(work);
}

// By one warp, for job `which`. GEMM1's shared items do not need the routes. They are dealt from
// the other end, where blocks have fewer routed ones. In GEMM2 they go to the block with the
// fewest.
template <bool kIsGemm2>
__device__ __forceinline__ void list_items(const Work& work, int which) {
  const Job& job = work.jobs[which];
  const GemmWeights& weights = job.gemm.weights;
  Slots& slots = local_slots();
  const bool is_shared = which == 1;
  const unsigned first = is_shared ? work.blocks - 1 - blockIdx.x : blockIdx.x;
  unsigned rows = job.units > 0 ? 1 : 0;
  unsigned count = 0;
  if constexpr (kIsGemm2) {
    const int later_ranks = work.cluster - 1 - cluster_rank(work);
    rows = is_shared ? (later_ranks == 0 ? rows : 0)
                     : (slots.count + later_ranks) >> cluster_log2(work);
    count =
        rows * ceil_div<unsigned>(job.units - unit_of(work, 0), work.blocks >> cluster_log2(work));
  } else {
    count = (job.units * (is_shared ? 1 : slots.count) + work.blocks - 1 - first) / work.blocks;
  }
#pragma unroll 1
  for (unsigned index = lane_index(); index < count; index += 32) {
    Item& item = item_of(job, index);
    const unsigned overall = first + index * work.blocks;
    const int turn = kIsGemm2 ? index / rows : 0;
    const int row = kIsGemm2 ? index - turn * rows : 0;
    const int entry = !kIsGemm2   ? overall / job.units
                      : is_shared ? slots.count
                                  : entry_of(work, row);
    const int unit = kIsGemm2 ? unit_of(work, turn) : overall - entry * job.units;
    const int expert = is_shared ? 0 : slots.expert[entry];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int strip = weights.gated ? unit : min(2 * unit + half, weights.strips() - 1);
      item.strips[half] = weights.data[half] + expert * weights.expert_stride[half] +
                          (job.is_packed ? unit : strip * kStripRows) * weights.row_stride[half];
      item.strip_scales[half] =
          weights.strip_row(expert, weights.gated ? half : 0, strip) * weights.depth_blocks();
    }
    item.expert = expert;
    item.entry = entry;
    item.unit = unit;
    item.turn = turn;
    item.row = row;
  }
  if (lane_index() > 0) return;
  slots.items[which] = count;
  slots.input_rows[which] = rows;
  slots.team_steps[which] = count == 0 ? 0 : ceil_div<unsigned>(count * job.steps, job.teams);
}

}  // namespace moefuse::cuda::gemv
