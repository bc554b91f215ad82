// The router's GEMM for many BF16 tokens. A block has 128 tokens by kWidth experts: one warp feeds
// two warpgroups. L2 is the limit, so the two blocks of a cluster take the same tokens, and each
// fetches half of them for both.
#include <algorithm>

#include "cuda/gemm/wgmma/ptx.cuh"
#include "cuda/gemm/wgmma/wgmma.cuh"
#include "cuda/routing/logits_kernels.h"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/tensor_map.h"

namespace moefuse::cuda {
namespace {

constexpr int kGroupTokens = 64;
constexpr int kBlockTokens = 2 * kGroupTokens;
constexpr int kConsumers = 256;
constexpr int kRowBytes = 128;
constexpr int kAlignment = 1024;

constexpr int stage_bytes(int width) { return (kBlockTokens + width) * kRowBytes; }
constexpr int stages_of(int width) { return 200 * 1024 / stage_bytes(width); }

struct Operands {
  CUtensorMap input;
  CUtensorMap weight;
  LogitsJob job;
  int expert_tiles;  // Even.
};

// A place in the ring of stages.
template <int kStages>
struct Turn {
  int stage = 0;
  std::uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }
};

template <int kWidth>
__device__ __forceinline__ void store_logits(const wgmma::Sums& sums, const LogitsJob& job,
                                             const float* biases, int first_token,
                                             int first_expert) {
  const bool in_pairs =
      job.experts % 2 == 0 && reinterpret_cast<std::uintptr_t>(job.logits) % 8 == 0;
  const int column = threadIdx.x % 4 * 2;
  const int left = job.experts - first_expert - column;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = first_token + threadIdx.x / 32 * 16 + half * 8 + threadIdx.x % 32 / 4;
    if (token >= job.tokens) break;
    float* row = job.logits + std::int64_t{token} * job.experts + first_expert + column;
#pragma unroll
    for (int i = 0; i < kWidth; i += 8) {
      const float2 pair{sums[i / 2 + 2 * half] + biases[column + i],
                        sums[i / 2 + 2 * half + 1] + biases[column + i + 1]};
      if (in_pairs && i < left) __stwb(reinterpret_cast<float2*>(row + i), pair);
      if (!in_pairs && i < left) row[i] = pair.x;
      if (!in_pairs && i + 1 < left) row[i + 1] = pair.y;
    }
  }
}

template <int kWidth>
__global__ void __launch_bounds__(kConsumers + 32, 1)
    logits_wgmma_kernel(const __grid_constant__ Operands operands) {
  using namespace wgmma;
  constexpr int kStages = stages_of(kWidth);
  constexpr int kBytes = stage_bytes(kWidth);
  constexpr int kGroupBytes = kGroupTokens * kRowBytes;
  extern __shared__ std::uint8_t ring_memory[];
  __shared__ std::uint64_t barriers[2][kStages];
  __shared__ float biases[kWidth];
  const LogitsJob& job = operands.job;
  const std::uint32_t ring = round_up<std::uint32_t>(shared_address(ring_memory), kAlignment);
  const std::uint32_t filled = shared_address(barriers[0]);
  const std::uint32_t emptied = shared_address(barriers[1]);
  const int first_expert = blockIdx.x % operands.expert_tiles * kWidth;
  const int first_token = blockIdx.x / operands.expert_tiles * kBlockTokens;
  const int steps = ceil_div(2 * job.depth, kRowBytes);
  const int thread = threadIdx.x;
  const int group = uniform(thread / 128);

  if (thread == kConsumers) {
    prefetch_map(operands.input);
    prefetch_map(operands.weight);
    for (int stage = 0; stage < kStages; ++stage) {
      init_barrier(filled + 8 * stage, 1);
      init_barrier(emptied + 8 * stage, 2 * kConsumers / 32);  // The warps of both blocks.
    }
    fence_async_proxy();
  }
  __syncwarp();
  sync_cluster();
  wait_for_predecessor();
  release_successor();

  Turn<kStages> turn;
  if (group == 2) {
    const int rank = blockIdx.x % 2;
    const std::uint64_t policy = weight_cache_policy(true);
    for (int step = 0; step < steps; ++step, turn.advance()) {
      wait(emptied + 8 * turn.stage, turn.parity ^ 1);
      if (elect_one()) {
        const std::uint32_t to = ring + turn.stage * kBytes;
        const std::uint32_t barrier = filled + 8 * turn.stage;
        arrive_expecting(barrier, kBytes);
        copy_box_to_cluster(to + rank * kGroupBytes, operands.input,
                            {step * kRowBytes, 0, first_token + rank * kGroupTokens, 0}, barrier,
                            policy);
        copy_box(to + 2 * kGroupBytes, operands.weight, {step * kRowBytes, 0, first_expert, 0},
                 barrier, policy);
      }
      __syncwarp();
    }
  } else {
    if (thread < kWidth) biases[thread] = job.bias_of(min(first_expert + thread, job.experts - 1));
    __syncwarp();
    sync_threads(1, kConsumers);
    const std::uint32_t freed = in_block(emptied, thread % 2);
    Sums sums;
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, turn.advance()) {
      const std::uint32_t from = (ring + turn.stage * kBytes) % (1U << 18) / 16;
      wait(filled + 8 * turn.stage, turn.parity);
      begin_mmas();
#pragma unroll
      for (int i = 0; i < kRowBytes / 16; i += 2) {
        Wgmma<kWidth>::bf16(sums, from + group * (kGroupBytes / 16) + i,
                            from + 2 * kGroupBytes / 16 + i, step > 0 || i > 0);
      }
      commit_mmas();
      wait_for_mmas<1>();
      arrive_in_cluster(freed + 8 * previous, step > 0 && thread % 32 < 2);
      previous = turn.stage;
    }
    wait_for_mmas<0>();
    pin<kWidth>(sums);
    store_logits<kWidth>(sums, job, biases, first_token, first_expert);
  }
  sync_cluster();  // The other block may still arrive at this one's barriers.
}

struct Variant {
  void (*kernel)(Operands);
  int width;
};

template <int kWidth>
constexpr Variant kVariant{logits_wgmma_kernel<kWidth>, kWidth};

constexpr Variant kVariants[] = {kVariant<16>, kVariant<32>,  kVariant<64>,
                                 kVariant<96>, kVariant<128>, kVariant<192>};

}  // namespace

void logits_by_wgmma(const LogitsJob& job, int multiprocessors, const Queue& queue) {
  const auto expert_tiles = [&](int width) { return 2 * ceil_div(job.experts, 2 * width); };
  const auto blocks = [&](int width) {
    return ceil_div(job.tokens, kBlockTokens) * expert_tiles(width);
  };
  // The rows that a multiprocessor reads from L2.
  const auto [kernel, width] =
      *std::ranges::min_element(kVariants, {}, [&](const Variant& variant) {
        return ceil_div(blocks(variant.width), multiprocessors) * (kGroupTokens + variant.width);
      });
  const Operands operands{row_map(job.input, job.tokens, 2 * job.depth, kGroupTokens),
                          row_map(job.weight, job.experts, 2 * job.depth, width), job,
                          expert_tiles(width)};
  const int bytes = stages_of(width) * stage_bytes(width) + kAlignment;
  allow_shared_memory(kernel, bytes);
  const Grid grid{static_cast<unsigned>(blocks(width)), kConsumers + 32,
                  static_cast<std::size_t>(bytes), 2};
  launch("the router's GEMM", kernel, grid, queue, operands);
}

}  // namespace moefuse::cuda
