// The router's GEMM, by mma.sync straight from global memory. It is small, so what counts is that
// every multiprocessor has a share and that few loads wait for each other.
//
// A lane loads eight adjacent columns of a row, on both sides alike, so they can stand for any of
// an MMA's columns. A block's warps form a grid of tokens by experts by *chains*: the chains take
// the depth in turns, and their sums are added in order.
//
// FP16 and FP32 values are cut into two or three BF16 terms, whose products are exact.
#include <algorithm>
#include <cmath>

#include "backend/cuda_device.h"
#include "cuda/routing/logits.h"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/ptx.cuh"
#include "cuda/weights/codecs/bf16x2.h"

namespace moefuse::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kStepColumns = 32;
constexpr int kGroupRows = 8;

struct Cut {
  int chains = 0;
  int expert_warps = 0;
  int warp_experts = 0;
  int expert_blocks = 0;
  int blocks = 0;
};

struct Jobs {
  LogitsJob job[2];
  Cut cut[2];
};

// Eight values that are BF16 already.
struct Narrow {
  uint4 words;

  __device__ __forceinline__ void load(const void* data, DType /*dtype*/, std::int64_t index) {
    words = *reinterpret_cast<const uint4*>(static_cast<const std::uint16_t*>(data) + index);
  }
  __device__ __forceinline__ static int terms(DType /*dtype*/) { return 1; }
  __device__ __forceinline__ uint4 term(DType /*dtype*/, int /*index*/) const { return words; }
};

// Eight values of any dtype.
struct Wide {
  uint4 words[2];

  __device__ __forceinline__ void load(const void* data, DType dtype, std::int64_t index) {
    const auto* from = static_cast<const uint4*>(data) + index / 16 * float_bytes(dtype) +
                       index % 16 * float_bytes(dtype) / 16;
    words[0] = from[0];
    if (dtype == DType::kFloat32) words[1] = from[1];
  }

  __device__ __forceinline__ static int terms(DType dtype) {
    return dtype == DType::kBFloat16 ? 1 : dtype == DType::kFloat16 ? 2 : 3;
  }

  // A term is the top half of what the earlier ones leave.
  __device__ __forceinline__ uint4 term(DType dtype, int index) const {
    if (dtype == DType::kBFloat16) return words[0];
    const std::uint32_t bits[] = {words[0].x, words[0].y, words[0].z, words[0].w,
                                  words[1].x, words[1].y, words[1].z, words[1].w};
    std::uint32_t rest[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float value =
          dtype == DType::kFloat16 ? fp16_value(bits[i / 2], i % 2) : float_from_bits(bits[i]);
      if (index > 0) value -= high_value(bits_of(value));
      if (index > 1) value -= high_value(bits_of(value));
      rest[i] = bits_of(value);
    }
    const auto tops = [&](int i) { return __byte_perm(rest[i], rest[i + 1], 0x7632); };
    return {tops(0), tops(2), tops(4), tops(6)};
  }
};

// A warp has kTokens by kExperts groups of eight rows, and loads kDepth steps at once.
template <typename Piece, int kTokens, int kExperts, int kDepth>
__global__ void __launch_bounds__(32 * kWarps, kTokens <= 2 ? 2 : 1)
    logits_kernel(const __grid_constant__ Jobs jobs) {
  constexpr int kTiles = ceil_div(kTokens, 2);  // Tokens are the MMA's 16 rows.
  __shared__ float shares[kWarps][kExperts][4][32];
  const int which = blockIdx.x >= jobs.cut[0].blocks;
  const LogitsJob& job = jobs.job[which];
  const Cut& cut = jobs.cut[which];
  const unsigned block = blockIdx.x - which * jobs.cut[0].blocks;
  const unsigned warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int chain = warp % cut.chains;
  const unsigned place = warp / cut.chains;
  const int token_warps = kWarps / (cut.chains * cut.expert_warps);
  const int first_expert =
      (block % cut.expert_blocks * cut.expert_warps + place % cut.expert_warps) * cut.warp_experts;
  const int first_token =
      (block / cut.expert_blocks * token_warps + place / cut.expert_warps) * kTokens * kGroupRows;
  const int experts = min(cut.warp_experts, job.experts - first_expert);
  const int tokens = job.tokens - first_token;

  // The weights may still be written, but a prefetch is never wrong.
  const int row_bytes = job.depth * float_bytes(job.weight_dtype);
  if (kTokens <= 4 && first_token == 0) {
    const auto* rows =
        static_cast<const std::uint8_t*>(job.weight) + std::int64_t{first_expert} * row_bytes;
    const std::int64_t bytes = std::int64_t{experts} * row_bytes;
    for (std::int64_t at = (chain * 32 + lane) * 128; at < bytes; at += cut.chains * 32 * 128) {
      prefetch_to_l2(rows + at);
    }
  }
  wait_for_predecessor();
  release_successor();

  float sums[kTiles][kExperts][4] = {};
  const int stride = cut.chains * kStepColumns;
#pragma unroll 1
  for (int first = chain * kStepColumns; first < job.depth; first += kDepth * stride) {
    Piece inputs[kDepth][kTokens] = {};
    Piece weights[kDepth][kExperts] = {};
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
      const int column = first + step * stride + lane % 4 * 8;
      const auto load = [&](Piece& piece, const void* data, DType dtype, int base, int rows,
                            int i) {
        const int row = i * kGroupRows + lane / 4;
        if (row >= rows || column >= job.depth) return;
        piece.load(data, dtype, std::int64_t{base + row} * job.depth + column);
      };
#pragma unroll
      for (int i = 0; i < kExperts; ++i) {
        load(weights[step][i], job.weight, job.weight_dtype, first_expert, experts, i);
      }
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        load(inputs[step][i], job.input, job.input_dtype, first_token, tokens, i);
      }
    }
#pragma unroll
    for (int step = 0; step < kDepth; ++step) {
#pragma unroll 1
      for (int weight_term = 0; weight_term < Piece::terms(job.weight_dtype); ++weight_term) {
#pragma unroll 1
        for (int input_term = 0; input_term < Piece::terms(job.input_dtype); ++input_term) {
          uint4 rows[2 * kTiles] = {};
#pragma unroll
          for (int i = 0; i < kTokens; ++i) {
            rows[i] = inputs[step][i].term(job.input_dtype, input_term);
          }
#pragma unroll
          for (int group = 0; group < kExperts; ++group) {
            if (group > 0 && group * kGroupRows >= experts) break;
            const uint4 columns = weights[step][group].term(job.weight_dtype, weight_term);
#pragma unroll
            for (int i = 0; i < 2 * kTiles; ++i) {
              const uint4& top = rows[i % kTiles * 2];
              const uint4& low = rows[i % kTiles * 2 + 1];
              float(&sum)[4] = sums[i % kTiles][group];
              if (i < kTiles) {
                mma_bf16(sum, {top.x, low.x, top.y, low.y}, columns.x, columns.y);
              } else {
                mma_bf16(sum, {top.z, low.z, top.w, low.w}, columns.z, columns.w);
              }
            }
          }
        }
      }
    }
  }

#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    if (tile > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < 4 * kExperts; ++i)
      shares[warp][i / 4][i % 4][lane] = sums[tile][i / 4][i % 4];
    __syncthreads();
#pragma unroll 1
    for (int i = chain; i < 4 * kExperts; i += cut.chains) {
      const int token = 16 * tile + i / 2 % 2 * kGroupRows + lane / 4;
      const int expert = i / 4 * kGroupRows + lane % 4 * 2 + i % 2;
      if (token >= min(tokens, kTokens * kGroupRows) || expert >= experts) continue;
      const float bias = job.bias_of(first_expert + expert);
      float sum = 0;
      for (int other = 0; other < cut.chains; ++other) {
        sum += shares[warp - chain + other][i / 4][i % 4][lane];
      }
      job.logits[std::int64_t{first_token + token} * job.experts + first_expert + expert] =
          sum + bias;
    }
  }
}

struct Variant {
  void (*kernel)(Jobs);
  bool is_wide;
  int tokens;
  int experts;
  int depth;
};

template <typename Piece, int kTokens, int kExperts, int kDepth>
constexpr Variant kVariant{logits_kernel<Piece, kTokens, kExperts, kDepth>,
                           std::is_same_v<Piece, Wide>, kTokens* kGroupRows, kExperts* kGroupRows,
                           kDepth};

constexpr Variant kVariants[] = {kVariant<Narrow, 1, 1, 10>, kVariant<Narrow, 2, 2, 5>,
                                 kVariant<Narrow, 4, 4, 4>,  kVariant<Narrow, 8, 8, 1>,
                                 kVariant<Wide, 1, 1, 4>,    kVariant<Wide, 4, 4, 2>};

// The best cut for a variant, and its time in cycles: that of L2, of L1, or of the loads' latency.
// The order of summation depends on the number of chains alone.
std::pair<Cut, float> best_cut(const LogitsJob& job, const Variant& variant, int multiprocessors) {
  std::pair<Cut, float> best{{}, job.experts == 0 ? 0 : INFINITY};
  if (job.experts == 0) return best;
  const int steps = ceil_div(job.depth, kStepColumns);
  const bool has_few_tokens = job.tokens <= variant.tokens;
  const int least_chains = job.batch_invariant || has_few_tokens ? kWarps : 1;
  for (int chains = kWarps; chains >= least_chains; chains /= 2) {
    for (int expert_warps = 1; expert_warps * chains <= kWarps; expert_warps *= 2) {
      const int block_tokens = kWarps / (chains * expert_warps) * variant.tokens;
      const int token_blocks = ceil_div(job.tokens, block_tokens);
      const int columns = expert_warps * std::max(1, multiprocessors / token_blocks);
      const int warp_experts = std::min(variant.experts, ceil_div(job.experts, columns));
      const int expert_blocks = ceil_div(job.experts, expert_warps * warp_experts);
      const std::int64_t blocks = std::int64_t{token_blocks} * expert_blocks;
      const float chain_steps = ceil_div(steps, chains);
      const float rows = std::min(job.tokens, block_tokens) + expert_warps * warp_experts;
      const float l2 = rows * steps * 64 / 40;
      const float l1 = chain_steps * kWarps * (std::min(job.tokens, variant.tokens) + warp_experts);
      const float latency = std::ceil(chain_steps / variant.depth) * 400;
      const float time =
          ceil_div<std::int64_t>(blocks, multiprocessors) * (std::max(l2, l1) + latency + 500);
      if (time >= best.second) continue;
      best = {{chains, expert_warps, warp_experts, expert_blocks, static_cast<int>(blocks)}, time};
    }
  }
  return best;
}

}  // namespace

void compute_logits(const LogitsJob& first, const LogitsJob& second, int multiprocessors,
                    const Queue& queue) {
  const auto is_wide = [](const LogitsJob& job) {
    return job.experts > 0 &&
           (job.weight_dtype != DType::kBFloat16 || job.input_dtype != DType::kBFloat16);
  };
  const bool wide = is_wide(first) || is_wide(second);
  Jobs jobs{{first, second}};
  const Variant* chosen = nullptr;
  float least = INFINITY;
  for (const Variant& variant : kVariants) {
    if (variant.is_wide != wide) continue;
    const int spare = first.experts > 0 && second.experts > 0 ? 1 : 0;
    const auto [one, time] = best_cut(first, variant, std::max(1, multiprocessors - spare));
    const auto [other, more] = best_cut(second, variant, multiprocessors);
    if (time + more >= least) continue;
    least = time + more;
    chosen = &variant;
    jobs.cut[0] = one;
    jobs.cut[1] = other;
    if (std::max(first.tokens, second.tokens) <= variant.tokens) break;
  }
  const auto blocks = static_cast<unsigned>(jobs.cut[0].blocks + jobs.cut[1].blocks);
  launch("the router's GEMM", chosen->kernel, {blocks, 32 * kWarps}, queue, jobs);
}

void compute_logits(const LogitsJob& job, int device, Stream stream) {
  const DeviceGuard guard(device);
  compute_logits(job, {}, device_properties(device).multiprocessors, {stream});
}

}  // namespace moefuse::cuda
