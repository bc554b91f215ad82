// A block's list of steps, which needs no routes, and the routes that give it its experts.
#pragma once

#include "cuda/gemm/gemv/geometry.h"
#include "cuda/gemm/wgmma/ptx.cuh"

namespace moefuse::cuda::gemv {

inline constexpr unsigned kAllLanes = ~0U;

extern __shared__ __align__(1024) std::uint8_t gemv_shared[];

template <typename T>
__device__ __forceinline__ T* shared_at(int offset) {
  return reinterpret_cast<T*>(gemv_shared + offset);
}

__device__ __forceinline__ std::uint32_t address_at(int offset) {
  return shared_address(gemv_shared) + offset;
}

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }
__device__ __forceinline__ int cluster_log2(const Work& work) { return work.cluster / 2; }
__device__ __forceinline__ int cluster_rank(const Work& work) {
  return blockIdx.x & (work.cluster - 1);
}

__device__ __forceinline__ bool is_block_scaled(const Job& job) {
  return job.gemm.weights.policy == PolicyId::kFp8BlockRows;
}

// GEMM2: the units of this cluster, and the entry of a staged row.
__device__ __forceinline__ int unit_of(const Work& work, int turn) {
  return (blockIdx.x + turn * work.blocks) >> cluster_log2(work);
}
__device__ __forceinline__ unsigned cluster_turns(const Work& work) {
  return ceil_div<unsigned>(work.jobs[0].units - unit_of(work, 0),
                            work.blocks >> cluster_log2(work));
}
__device__ __forceinline__ int entry_of(const Work& work, int row) {
  return (row << cluster_log2(work)) + cluster_rank(work);
}

// Lane e holds the token's entry e. The shared expert has one entry, of expert 0.
struct Entries {
  int count = 1;
  int slot = 0;
  int expert = 0;

  __device__ __forceinline__ static Entries of(const RouteTable& routes) {
    Entries entries{.slot = lane_index(), .expert = -1};
    if (entries.slot < routes.slots()) {
      entries.expert = routes.local_expert(0, entries.slot);
    }
    const unsigned local = __ballot_sync(kAllLanes, entries.expert >= 0);
    entries.count = __popc(local);
    if ((local & (local + 1)) != 0) {
      unsigned rest = local;
#pragma unroll 1
      for (int i = 0; i < entries.count; ++i, rest &= rest - 1) {
        if (i == lane_index()) entries.slot = __ffs(rest) - 1;
      }
      entries.expert = __shfl_sync(kAllLanes, entries.expert, entries.slot);
    }
    return entries;
  }
};

inline constexpr int kListingWarps = 2;
inline constexpr int kNoEntry = 255;

// Of item `lane` of a job, or kNoEntry.
__device__ __forceinline__ std::uint8_t& item_entry(int which) {
  return *shared_at<std::uint8_t>(kEntriesOffset + 32 * which + lane_index());
}

// By kListingWarps warps, of which this is `warp`. Writes a job's steps and sets up their barriers.
// The shared expert goes to the blocks that have the least of the others.
template <bool kIsGemm2>
__device__ __forceinline__ void list_steps(const Work& work, int which, int warp) {
  const Job& job = work.jobs[which];
  if (job.units == 0) {
    if (warp == 0) item_entry(which) = kNoEntry;
    return;
  }
  const unsigned item = lane_index();
  int entry = 0;
  int unit = 0;
  int turn = 0;
  int row = 0;
  if constexpr (kIsGemm2) {
    const unsigned turns = cluster_turns(work);
    row = item / turns;
    turn = item - row * turns;
    unit = unit_of(work, turn);
    entry = which == 0 ? entry_of(work, row) : row + work.cluster - 1 - cluster_rank(work);
  } else {
    const unsigned overall =
        (which == 0 ? blockIdx.x : work.blocks - 1 - blockIdx.x) + item * work.blocks;
    entry = overall / job.units;
    unit = overall - entry * job.units;
  }
  if (entry >= job.gemm.routes.slots()) entry = kNoEntry;
  if (warp == 0) item_entry(which) = entry;

  const int steps = __popc(__ballot_sync(kAllLanes, entry != kNoEntry)) * job.slices;
#pragma unroll 1
  for (int first = 32 * warp; first < steps; first += 32 * kListingWarps) {
    const unsigned step = first + lane_index();
    const int owner = step / job.slices;
    const int slice = step - owner * job.slices;
    const auto of_owner = [&](int value) { return __shfl_sync(kAllLanes, value, owner); };
    // A warp's last step of an item is among the item's last `shares`.
    const int share = slice - (job.slices - job.shares);
    const Step listed{of_owner(unit),
                      share < 0 ? 0 : job.sums_offset + (owner * job.shares + share) * kSumsBytes,
                      static_cast<std::uint16_t>(slice),
                      static_cast<std::uint16_t>(of_owner(row) * job.row_slices + slice),
                      static_cast<std::uint8_t>(of_owner(entry)),
                      static_cast<std::uint8_t>(of_owner(turn))};
    if (step >= steps) continue;
    shared_at<Step>(job.steps_offset)[step] = listed;
    wgmma::init_barrier(address_at(job.barriers_offset) + 8 * step, 1);
  }
  wgmma::fence_async_proxy();
}

// How many of the listed items the token has.
__device__ __forceinline__ int count_items(int which, int entries) {
  return __popc(__ballot_sync(kAllLanes, item_entry(which) < entries));
}

}  // namespace moefuse::cuda::gemv
