// One block routes one token, with a thread for each expert. For a few tokens and many experts this
// is a shorter chain of dependent instructions than a warp's, and gives the same bits.
#include "cuda/routing/route_common.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kMostBlockExperts = 1024;

// The largest of the warp's values, and the largest of the rest.
__device__ __forceinline__ uint2 best_two(std::uint32_t value, int lane) {
  const std::uint32_t first = __reduce_max_sync(kAllLanes, value);
  const int holder = __ffs(__ballot_sync(kAllLanes, value == first)) - 1;
  return {first, __reduce_max_sync(kAllLanes, lane == holder ? kOutOfRace : value)};
}

// How many of the `count` entries beat `own`.
template <typename T>
__device__ __forceinline__ int count_above(const T* entries, int count, T own) {
  int above = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) above += entries[i] > own;
  return above;
}

// Ranks in the high half, so that ties go to the lower index.
__device__ __forceinline__ std::uint64_t entry_of(std::uint32_t rank, unsigned index) {
  return std::uint64_t{rank} << 32 | ~index;
}

__global__ void __launch_bounds__(kMostBlockExperts) route_block_kernel(const RoutingJob job) {
  __shared__ uint2 leaders[kLanes];
  __shared__ std::uint64_t candidates[kMostBlockExperts];
  __shared__ int candidate_count;
  __shared__ int slot_ids[kLanes];
  __shared__ float slot_scores[kLanes];
  const RoutingRule& rule = job.rule;
  const int id = threadIdx.x;
  const int lane = id % kLanes;
  const int warps = blockDim.x / kLanes;
  const bool exists = id < rule.num_experts;
  release_successor();
  if (id == 0) candidate_count = 0;
  wait_for_predecessor();

  RawRow<1> logits;
  RawRow<1> bias;
  logits.load(job.logits, job.logit_dtype, blockIdx.x * rule.num_experts, rule.num_experts, id);
  if (rule.bias != nullptr) bias.load(rule.bias, rule.bias_dtype, 0, rule.num_experts, id);
  const float logit = logits.decode(job.logit_dtype, 0);
  const float score = score_of(rule.score, logit, {});
  const float key = rule.rank_by_score ? __fadd_rn(score, bias.decode(rule.bias_dtype, 0)) : logit;
  std::uint32_t rank = exists ? rank_of(key) : kOutOfRace;
  const uint2 best = best_two(rank, lane);
  if (lane == 0) leaders[id / kLanes] = best;
  __syncthreads();

  // Lane l now speaks for warp l, which with groups is group l.
  uint2 theirs = lane < warps ? leaders[lane] : uint2{kOutOfRace, kOutOfRace};
  if (rule.groups > 1) {
    const std::uint32_t own = GroupScore{key_of(theirs.x), key_of(theirs.y)}.rank();
    int better = 0;
#pragma unroll 8
    for (int other = 0; other < warps; ++other) {
      better += entry_of(__shfl_sync(kAllLanes, own, other), other) > entry_of(own, lane);
    }
    if (better >= rule.kept_groups) theirs = {kOutOfRace, kOutOfRace};
    if (__shfl_sync(kAllLanes, better, id / kLanes) >= rule.kept_groups) rank = kOutOfRace;
  }

  // An expert that top_k of those leaders beat is out. The few others count who beats them.
  int beaten_by = 0;
#pragma unroll 8
  for (int other = 0; other < warps; ++other) {
    beaten_by += __shfl_sync(kAllLanes, theirs.x, other) > rank;
    beaten_by += __shfl_sync(kAllLanes, theirs.y, other) > rank;
  }
  const bool competes = rank != kOutOfRace && beaten_by < rule.top_k;
  if (competes) candidates[atomicAdd(&candidate_count, 1)] = entry_of(rank, id);
  __syncthreads();
  if (competes) {
    const int slot = count_above(candidates, candidate_count, entry_of(rank, id));
    if (slot < rule.top_k) {
      slot_ids[slot] = id;
      slot_scores[slot] = score;
    }
  }
  __syncthreads();

  if (id >= kLanes) return;
  const float own_score = id < rule.top_k ? slot_scores[id] : 0.0F;
  const float weight = final_weight(rule, own_score, warp_sum(own_score));
  if (id < rule.top_k) store_route(job, blockIdx.x, id, slot_ids[id], weight);
}

}  // namespace

// Scores must need nothing of the rest of the row, and a group must be one warp's experts.
bool suits_blocks(const RoutingJob& job) {
  const RoutingRule& rule = job.rule;
  return job.tokens <= 128 && rule.num_experts > 64 && rule.num_experts <= kMostBlockExperts &&
         rule.table == nullptr && !is_softmax(rule.score) &&
         (rule.groups == 1 || rule.groups * kLanes == rule.num_experts);
}

void route_by_blocks(const RoutingJob& job, const Queue& queue) {
  const Grid grid{static_cast<unsigned>(job.tokens),
                  round_up<unsigned>(job.rule.num_experts, kLanes)};
  launch("routing", route_block_kernel, grid, queue, job);
}

}  // namespace moefuse::cuda
