// One block routes one token, with a thread for each expert. For a few tokens and many experts this
// is a shorter chain of dependent instructions than a warp's, and gives the same bits.
#include "cuda/routing/route_common.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kMostBlockExperts = 1024;

// The largest of the warp's values, and the largest of the rest.
__device__ __forceinline__ uint2 best_two(std::uint32_t value) {
  const std::uint32_t first = __reduce_max_sync(kAllLanes, value);
  const bool is_first = value == first;
  const std::uint32_t holders = __ballot_sync(kAllLanes, is_first);
  const std::uint32_t second = __reduce_max_sync(kAllLanes, is_first ? kOutOfRace : value);
  return {first, (holders & (holders - 1)) != 0 ? first : second};
}

// How many of the `count` entries beat `own`. Zeros follow them, up to a multiple of kAtOnce.
template <int kAtOnce, typename T>
__device__ __forceinline__ int count_above(const T* entries, int count, T own) {
  int above[2] = {};
  const T* end = entries + count;
#pragma unroll 1
  do {
    const auto* batch = static_cast<const T*>(__builtin_assume_aligned(entries, 16));
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) above[i % 2] += batch[i] > own;
    entries += kAtOnce;
  } while (entries < end);
  return above[0] + above[1];
}

// Ranks in the high half, so that ties go to the lower index.
__device__ __forceinline__ std::uint64_t entry_of(std::uint32_t rank, unsigned index) {
  return std::uint64_t{rank} << 32 | ~index;
}

// One over the sum of a row, in a warp's order. Zeros follow the row, up to a multiple of 128.
__device__ __forceinline__ float inverse_sum(const float* row, int count, int lane) {
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < count; first += 4 * kLanes) {
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = __fadd_rn(sum, row[first + i * kLanes + lane]);
  }
  return 1.0F / warp_sum(sum);
}

// Without kByScore the keys come from the logits, so the scores are worked out beside the ranking.
template <Score kScore, bool kByScore, bool kBiased = kByScore>
__global__ void __launch_bounds__(kMostBlockExperts)
    route_block_kernel(const __grid_constant__ RoutingJob job) {
  __shared__ __align__(16) std::uint32_t leaders[2 * kLanes];
  __shared__ __align__(16) std::uint64_t candidates[kMostBlockExperts];
  __shared__ std::uint32_t largest_ranks[kLanes];
  __shared__ std::uint32_t group_ranks[kLanes];
  __shared__ float powers[kMostBlockExperts + 3 * kLanes];
  __shared__ int candidate_count;
  __shared__ uint2 slots[kLanes];  // Id and score.
  const RoutingRule& rule = job.rule;
  const int id = threadIdx.x % kMostBlockExperts;
  const int lane = id % kLanes;
  const int warp = id / kLanes;
  const int threads = blockDim.x;
  const bool exists = id < rule.num_experts;
  release_successor();
  Element raw_logit(job.logits, job.logit_dtype, blockIdx.x * rule.num_experts + id, exists);
  Element bias(rule.bias, rule.bias_dtype, id, kBiased && exists);
  candidates[id] = 0;
  if (id < 3 * kLanes && kScore == Score::kSoftmax) powers[threads + id] = 0;
  if (id < 2 * kLanes) leaders[id] = kOutOfRace;
  if (id < kLanes) largest_ranks[id] = group_ranks[id] = kOutOfRace;
  if (id == 0) {
    candidate_count = 0;
    // This also brings the last of the parameters into the constant cache.
    prefetch_to_l2(job.weights != nullptr ? static_cast<void*>(job.weights) : job.ids);
  }
  __syncthreads();
  wait_for_predecessor();

  raw_logit.load();
  if (kBiased) bias.load();
  const float logit = exists ? raw_logit.value() : -INFINITY;
  float score = 0;
  // For softmax, given each warp's largest logit. The division by the sum is left to do.
  const auto exponentiate = [&](std::uint32_t largest) {
    score = expf(logit - key_of(__reduce_max_sync(kAllLanes, largest)));
    if (kScore == Score::kSoftmax) powers[id] = score;
  };
  if constexpr (!is_softmax(kScore)) {
    score = score_of(kScore, logit, {});
  } else if constexpr (kByScore) {
    const std::uint32_t largest = __reduce_max_sync(kAllLanes, rank_of(logit));
    if (lane == 0) largest_ranks[warp] = largest;
    __syncthreads();
    exponentiate(largest_ranks[lane]);
    __syncthreads();
    score = __fmul_rn(score, inverse_sum(powers, threads, lane));
  }
  const float key = kBiased ? __fadd_rn(kByScore ? score : logit, bias.value()) : logit;
  std::uint32_t rank = exists ? rank_of(key) : kOutOfRace;
  uint2 best = best_two(rank);

  // Warp w is group w.
  if (kByScore && rule.groups > 1) {
    const std::uint32_t own = GroupScore{key_of(best.x), key_of(best.y)}.rank();
    if (lane == 0) group_ranks[warp] = own;
    __syncthreads();
    const bool is_better = entry_of(group_ranks[lane], lane) > entry_of(own, warp);
    if (__popc(__ballot_sync(kAllLanes, is_better)) >= rule.kept_groups) {
      rank = best.x = best.y = kOutOfRace;
    }
  }
  if (lane == 0) reinterpret_cast<uint2*>(leaders)[warp] = best;
  __syncthreads();

  // An expert that top_k of those leaders beat is out. The few others count who beats them.
  if constexpr (is_softmax(kScore) && !kByScore) exponentiate(leaders[2 * lane]);
  const int beaten_by = count_above<8>(leaders, 2 * threads / kLanes, rank);
  const bool competes = rank != kOutOfRace && beaten_by < rule.top_k;
  if (competes) candidates[atomicAdd(&candidate_count, 1)] = entry_of(rank, id);
  __syncthreads();
  if (competes) {
    const int slot = count_above<16>(candidates, candidate_count, entry_of(rank, id));
    if (slot < rule.top_k) slots[slot] = {threadIdx.x, bits_of(score)};
  }
  float factor = 1;
  if (kScore == Score::kSoftmax && !kByScore && warp == 0) {
    factor = inverse_sum(powers, threads, lane);
  }
  __syncthreads();

  if (warp > 0) return;
  const uint2 slot = slots[id];
  const float own_score = id < rule.top_k ? __fmul_rn(float_from_bits(slot.y), factor) : 0.0F;
  const float weight = final_weight(rule, own_score, rule.renormalize ? warp_sum(own_score) : 0.0F);
  if (id < rule.top_k) store_route(job, blockIdx.x, id, slot.x, weight);
}

using Kernel = void (*)(RoutingJob);

template <Score kScore>
Kernel kernel_of(bool by_score) {
  return by_score ? route_block_kernel<kScore, true> : route_block_kernel<kScore, false>;
}

// The pairs of score and key that the methods have.
Kernel kernel_of(const RoutingRule& rule) {
  switch (rule.score) {
    case Score::kLogit:
      return route_block_kernel<Score::kLogit, false>;
    case Score::kSoftmaxSelected:
      return route_block_kernel<Score::kSoftmaxSelected, false>;
    case Score::kSoftmax:
      return kernel_of<Score::kSoftmax>(rule.rank_by_score);
    case Score::kSigmoid:
      return rule.rank_by_score || rule.bias == nullptr
                 ? kernel_of<Score::kSigmoid>(rule.rank_by_score)
                 : route_block_kernel<Score::kSigmoid, false, true>;
    case Score::kSqrtSoftplus:
      break;
  }
  return route_block_kernel<Score::kSqrtSoftplus, true>;
}

}  // namespace

// A group must be one warp's experts.
bool suits_blocks(const RoutingJob& job) {
  const RoutingRule& rule = job.rule;
  return job.tokens <= 128 && rule.num_experts > 64 && rule.num_experts <= kMostBlockExperts &&
         rule.table == nullptr &&
         (rule.groups == 1 || (rule.rank_by_score && rule.groups * kLanes == rule.num_experts));
}

void route_by_blocks(const RoutingJob& job, const Queue& queue) {
  const Grid grid{static_cast<unsigned>(job.tokens),
                  round_up<unsigned>(job.rule.num_experts, kLanes)};
  launch("routing", kernel_of(job.rule), grid, queue, job);
}

}  // namespace moefuse::cuda
