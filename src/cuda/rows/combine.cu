#include "cuda/rows/combine.h"

#include <cuda_fp16.h>

#include "cuda/runtime/lock.cuh"
#include "cuda/weights/codecs/chunk.h"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kThreadColumns = 8;
constexpr int kLoadsInFlight = 8;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ void add(float (&sums)[kThreadColumns], float weight, uint4 values) {
  const std::uint32_t words[] = {values.x, values.y, values.z, values.w};
  for (int i = 0; i < 4; ++i) {
    sums[2 * i] += weight * low_value(words[i]);
    sums[2 * i + 1] += weight * high_value(words[i]);
  }
}

__device__ void store(const Combine& job, std::int64_t index, const float (&sums)[kThreadColumns]) {
  if (job.out_dtype == DType::kFloat32) {
    auto* out = reinterpret_cast<float4*>(static_cast<float*>(job.out) + index);
    out[0] = {sums[0], sums[1], sums[2], sums[3]};
    out[1] = {sums[4], sums[5], sums[6], sums[7]};
    return;
  }
  Words<4> words;
  for (int i = 0; i < 4; ++i) {
    const __half2_raw halves = __floats2half2_rn(sums[2 * i], sums[2 * i + 1]);
    words.word[i] = job.out_dtype == DType::kFloat16 ? halves.x | std::uint32_t{halves.y} << 16
                                                     : round_pair(sums[2 * i], sums[2 * i + 1]);
  }
  static_cast<Words<4>*>(job.out)[index / kThreadColumns] = words;
}

// A thread has kPieces pieces of one token, kThreads apart. With more pieces it loads fewer slots
// at a time, which suits tokens with few local experts.
template <int kPieces>
__global__ void __launch_bounds__(kThreads, kPieces == 1 ? 8 : 5)
    combine_kernel(const __grid_constant__ Combine job, unsigned blocks_per_token) {
  constexpr int kSlots = kLoadsInFlight / kPieces;
  release_successor();
  const unsigned token = blockIdx.x / blocks_per_token;
  const int piece = (blockIdx.x - token * blocks_per_token) * kThreads * kPieces + threadIdx.x;
  const int pieces = job.hidden / kThreadColumns;
  const int slots = job.routes.slots();
  const uint4* rows =
      static_cast<const uint4*>(job.expert_rows) + std::int64_t{token} * slots * pieces + piece;

  float sums[kPieces][kThreadColumns] = {};
  for (int first = 0; first < slots; first += 32) {
    const int slot = first + threadIdx.x % 32;
    const float weight = slot < slots && job.weighted ? job.routes.weight(token, slot) : 1.0F;
    unsigned local =
        __ballot_sync(kAllLanes, slot < slots && job.routes.local_expert(token, slot) >= 0);
    wait_for_predecessor();
    while (local != 0) {
      uint4 values[kSlots][kPieces];
      float weights[kSlots];
#pragma unroll
      for (int i = 0; i < kSlots; ++i, local &= local - 1) {
        const int lane = __ffs(local) - 1;
        const float lane_weight = __shfl_sync(kAllLanes, weight, lane);
        weights[i] = local != 0 ? lane_weight : 0.0F;
#pragma unroll
        for (int j = 0; j < kPieces; ++j) {
          const bool present = local != 0 && piece + j * kThreads < pieces;
          values[i][j] = present ? __ldcs(rows + (first + lane) * pieces + j * kThreads) : uint4{};
        }
      }
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        add(sums[i % kPieces], weights[i / kPieces], values[i / kPieces][i % kPieces]);
      }
    }
  }
  if (job.lock != nullptr && blockIdx.x == 0 && threadIdx.x == 0) give_up_lock(*job.lock);
#pragma unroll
  for (int j = 0; j < kPieces; ++j) {
    const int at = piece + j * kThreads;
    if (at >= pieces) break;
    const std::int64_t index = std::int64_t{token} * job.hidden + at * kThreadColumns;
    if (job.shared.rows != nullptr) {
      const float weight = job.shared.weight(token);
      add(sums[j], weight, __ldcs(reinterpret_cast<const uint4*>(job.shared.rows + index)));
    }
    store(job, index, sums[j]);
  }
}

template <int kPieces>
void launch_combine(const Combine& job, const Queue& queue) {
  const unsigned blocks_per_token = ceil_div(job.hidden, kThreads * kThreadColumns * kPieces);
  launch("combine", combine_kernel<kPieces>, {job.tokens * blocks_per_token, kThreads}, queue, job,
         blocks_per_token);
}

}  // namespace

void combine(const Combine& job, const Queue& queue) {
  const RouteTable& routes = job.routes;
  const int local_slots =
      routes.top_k * routes.routed_experts / routes.num_experts + routes.shared_experts;
  if (job.tokens >= 256 && local_slots <= 4) {
    launch_combine<4>(job, queue);
  } else {
    launch_combine<1>(job, queue);
  }
}

}  // namespace moefuse::cuda
