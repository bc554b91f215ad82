// One warp routes one token. Lane l holds experts l, l + 32, ... in registers, and ends up holding
// slot l. Latency is what counts: one trip to memory, then two warp reductions for each slot.
#include "cuda/routing/route.h"

#include <type_traits>

#include "backend/cuda_device.h"
#include "cuda/routing/route_common.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kTokensPerBlock = 4;
// Four spare words after every 32 keep eight teams of four lanes on different banks.
constexpr int kPitch = kLanes + 4;

// A lane's elements of a row, as loaded. Decoding them later lets all the loads overlap.
template <int kHeld>
struct RawRow {
  std::uint32_t bits[kHeld] = {};

  __device__ __forceinline__ void load(const void* data, DType dtype, std::int64_t start, int count,
                                       int lane) {
    const auto load_from = [&](const auto* row) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i * kLanes + lane < count) bits[i] = row[i * kLanes + lane];
      }
    };
    if (dtype == DType::kFloat32) {
      load_from(static_cast<const std::uint32_t*>(data) + start);
    } else {
      load_from(static_cast<const std::uint16_t*>(data) + start);
    }
  }

  __device__ __forceinline__ float decode(DType dtype, int i) const {
    return decode_float(bits[i], dtype);
  }
};

__device__ __forceinline__ float warp_max(float value) {
  return key_of(__reduce_max_sync(kAllLanes, rank_of(value)));
}

// Logits past the row's end are -infinity.
template <int kHeld>
__device__ __forceinline__ SoftmaxTerms softmax_terms(Score score, const float (&logits)[kHeld]) {
  if (!is_softmax(score)) return {};
  float largest = -INFINITY;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) largest = fmaxf(largest, logits[i]);
  largest = warp_max(largest);
  if (score == Score::kSoftmaxSelected) return {largest, 1.0F};
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) sum = __fadd_rn(sum, expf(logits[i] - largest));
  return {largest, 1.0F / warp_sum(sum)};
}

// A team of adjacent lanes scores each group, from a copy of the keys in shared memory.
template <int kHeld>
__device__ __forceinline__ void discard_groups(const RoutingRule& rule, const float (&keys)[kHeld],
                                               std::uint32_t (&ranks)[kHeld], int lane,
                                               float* row) {
#pragma unroll
  for (int i = 0; i < kHeld; ++i) row[i * kPitch + lane] = keys[i];
  __syncwarp();

  const unsigned size = rule.num_experts / rule.groups;
  const int team_bits = __clz(rule.groups - 1) - 27;  // 32 over the next power of two.
  const int team = 1 << team_bits;
  const int group = lane >> team_bits;
  const unsigned end = group < rule.groups ? (group + 1) * size : 0;
  GroupScore score;
#pragma unroll 4
  for (unsigned id = group * size + (lane & (team - 1)); id < end; id += team) {
    score.add(row[id / kLanes * kPitch + id % kLanes]);
  }
  for (int step = 1; step < team; step *= 2) {
    const float first = __shfl_xor_sync(kAllLanes, score.first, step);
    const float second = __shfl_xor_sync(kAllLanes, score.second, step);
    score.add(first);
    score.add(second);
  }

  const std::uint32_t rank = score.rank();
  int better_groups = 0;
#pragma unroll 4
  for (int other = 0; other < rule.groups; ++other) {
    const std::uint32_t other_rank = __shfl_sync(kAllLanes, rank, other << team_bits);
    better_groups += other_rank > rank || (other_rank == rank && other < group);
  }
  const std::uint32_t kept_teams = __ballot_sync(kAllLanes, better_groups < rule.kept_groups);
  // Exact for ids below 2048 and groups of at most 1024.
  const unsigned reciprocal = ceil_div(1U << 22, size);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const unsigned own_group = (i * kLanes + lane) * reciprocal >> 22;
    // Only ids past the row's end, which are out of the race already, need the remainder.
    if ((kept_teams >> ((own_group << team_bits) % kLanes) & 1U) == 0) ranks[i] = kOutOfRace;
  }
}

struct Candidate {
  std::uint32_t rank = kOutOfRace;
  int index = 0;  // Among the lane's experts.
};

// Returns the expert of slot `lane`, or -1 past top_k. Each lane offers its best two experts in
// turn, so the registers are searched again only when one lane has won twice.
template <int kHeld>
__device__ __forceinline__ int select(const std::uint32_t (&ranks)[kHeld], int top_k, int lane) {
  using Mask = std::conditional_t<(kHeld > 32), std::uint64_t, std::uint32_t>;
  Mask taken = 0;
  int selected = -1;
  for (int slot = 0; slot < top_k;) {
    Candidate first;
    Candidate second;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const Candidate next{(taken >> i & 1U) != 0 ? kOutOfRace : ranks[i], i};
      const bool leads = next.rank > first.rank;
      second = leads ? first : next.rank > second.rank ? next : second;
      first = leads ? next : first;
    }
    std::uint32_t lanes_that_won = 0;
    bool exhausted = false;
    for (; slot < top_k && !exhausted; ++slot) {
      const std::uint32_t best = __reduce_max_sync(kAllLanes, first.rank);
      const unsigned offer = first.index * kLanes + lane;
      const unsigned id = __reduce_min_sync(kAllLanes, first.rank == best ? offer : ~0U);
      if (lane == slot) selected = static_cast<int>(id);
      if (id == offer) {
        taken |= Mask{1} << first.index;
        first = second;
      }
      const std::uint32_t winner = 1U << (id % kLanes);
      exhausted = (lanes_that_won & winner) != 0;
      lanes_that_won |= winner;
    }
  }
  return selected;
}

template <int kHeld>
__device__ __forceinline__ int rank_and_select(const RoutingJob& job, std::int64_t token, int lane,
                                               SoftmaxTerms& row, float* scratch) {
  const RoutingRule& rule = job.rule;
  RawRow<kHeld> logits;
  RawRow<kHeld> bias;
  logits.load(job.logits, job.logit_dtype, token * rule.num_experts, rule.num_experts, lane);
  if (rule.bias != nullptr) bias.load(rule.bias, rule.bias_dtype, 0, rule.num_experts, lane);

  const auto exists = [&](int i) { return i * kLanes + lane < rule.num_experts; };
  float keys[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    keys[i] = exists(i) ? logits.decode(job.logit_dtype, i) : -INFINITY;
  row = softmax_terms(rule.score, keys);
  if (rule.rank_by_score || rule.bias != nullptr) {
    const auto add_scores = [&](Score score) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        keys[i] = __fadd_rn(score_of(score, keys[i], row), bias.decode(rule.bias_dtype, i));
      }
    };
    // A constant score keeps each case's code short and in one place.
    if (!rule.rank_by_score) {
      add_scores(Score::kLogit);
    } else if (rule.score == Score::kSigmoid) {
      add_scores(Score::kSigmoid);
    } else if (rule.score == Score::kSoftmax) {
      add_scores(Score::kSoftmax);
    } else {
      add_scores(Score::kSqrtSoftplus);
    }
  }

  std::uint32_t ranks[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) ranks[i] = exists(i) ? rank_of(keys[i]) : kOutOfRace;
  if (rule.groups > 1) discard_groups(rule, keys, ranks, lane, scratch);
  return select(ranks, rule.top_k, lane);
}

template <int kHeld>
__global__ void __launch_bounds__(kTokensPerBlock* kLanes) route_kernel(const RoutingJob job) {
  release_successor();
  const int lane = threadIdx.x % kLanes;
  const std::int64_t token = std::int64_t{blockIdx.x} * kTokensPerBlock + threadIdx.x / kLanes;
  wait_for_predecessor();
  if (token >= job.tokens) return;

  __shared__ float scratch[kTokensPerBlock][kHeld * kPitch];
  SoftmaxTerms row;
  int id = -1;
  if (job.rule.table == nullptr) {
    id = rank_and_select<kHeld>(job, token, lane, row, scratch[threadIdx.x / kLanes]);
  } else if (lane < job.rule.top_k) {
    id = table_expert(job, token, lane);
  }
  const float score = slot_score(job, token, id, row);
  const float weight = final_weight(job.rule, score, warp_sum(score));
  if (lane < job.rule.top_k) store_route(job, token, lane, id, weight);
}

}  // namespace

void route(const RoutingJob& job, const Queue& queue) {
  if (suits_blocks(job)) return route_by_blocks(job, queue);
  const int held = job.rule.table != nullptr ? 1 : ceil_div(job.rule.num_experts, kLanes);
  auto* const kernel = held <= 2    ? route_kernel<2>
                       : held <= 4  ? route_kernel<4>
                       : held <= 8  ? route_kernel<8>
                       : held <= 16 ? route_kernel<16>
                       : held <= 32 ? route_kernel<32>
                                    : route_kernel<64>;
  const Grid grid{ceil_div<unsigned>(job.tokens, kTokensPerBlock), kTokensPerBlock * kLanes};
  launch("routing", kernel, grid, queue, job);
}

void route(const RoutingJob& job, int device, Stream stream) {
  const DeviceGuard guard(device);
  route(job, {stream, device_properties(device).runs_hopper_code});
}

}  // namespace moefuse::cuda
