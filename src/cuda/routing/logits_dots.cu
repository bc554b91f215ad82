// The router's GEMM where one side is a vector: a token against every expert, or a gate against
// every token. A block takes a few rows of the other side, and its threads share out the depth.
#include <algorithm>

#include "cuda/routing/logits_kernels.h"
#include "cuda/routing/route_common.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kStepColumns = kWarps * kLanes * 8;

struct Dots {
  const std::uint8_t* vector;
  const std::uint8_t* rows;
  const void* bias;
  float* sums;
  int count;
  int bias_stride;
  DType vector_dtype;
  DType row_dtype;
  DType bias_dtype;
};

struct Jobs {
  Dots job[2];
  int depth;
  int first_blocks;
};

// The order of the sums is the same for every kRows and kSteps.
template <typename Piece, int kRows, int kSteps>
__global__ void __launch_bounds__(kWarps* kLanes, 3)
    logits_dots_kernel(const __grid_constant__ Jobs jobs) {
  __shared__ __align__(16) float shares[kRows][kWarps];
  const int which = blockIdx.x >= jobs.first_blocks;
  const Dots& job = jobs.job[which];
  const int first_row = (blockIdx.x - which * jobs.first_blocks) * kRows;
  const int thread = threadIdx.x;
  const int vector_bytes = Piece::bytes(job.vector_dtype);
  const int row_bytes = Piece::bytes(job.row_dtype);

  const std::uint8_t* vector = job.vector + thread * 8 * vector_bytes;
  if (thread == 0 && first_row == 0) prefetch_range(job.vector, jobs.depth * vector_bytes);
  const std::uint8_t* rows[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    rows[i] = job.rows + std::int64_t{min(first_row + i, job.count - 1)} * jobs.depth * row_bytes;
    if (thread == 0) prefetch_range(rows[i], jobs.depth * row_bytes);
    rows[i] += thread * 8 * row_bytes;
    settle(rows[i]);
  }
  settle(vector);
  const bool stores = thread < kRows && first_row + thread < job.count;
  Element bias(job.bias, job.bias_dtype, (first_row + thread) * job.bias_stride, stores);
  wait_for_predecessor();
  release_successor();

  bias.load();
  float sums[kRows] = {};
  int left = jobs.depth - thread * 8;
#pragma unroll 1
  do {
    Piece ours[kSteps];
    Piece theirs[kSteps][kRows];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int column = step * kStepColumns;
      ours[step].load(vector + column * vector_bytes, job.vector_dtype, column < left);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        theirs[step][i].load(rows[i] + column * row_bytes, job.row_dtype, column < left);
      }
    }
#pragma unroll
    for (int at = 0; at < 8 * kSteps; ++at) {
      const float value = ours[at / 8].value(job.vector_dtype, at % 8);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        sums[i] = fmaf(value, theirs[at / 8][i].value(job.row_dtype, at % 8), sums[i]);
      }
    }
    vector += kSteps * kStepColumns * vector_bytes;
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] += kSteps * kStepColumns * row_bytes;
    left -= kSteps * kStepColumns;
  } while (left > 0);

#pragma unroll
  for (int i = 0; i < kRows; ++i) sums[i] = warp_sum(sums[i]);
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    if (thread % kLanes == 0) shares[i][thread / kLanes] = sums[i];
  }
  __syncthreads();
  if (!stores) return;
  const float* own = shares[thread];
  const float sum =
      ((own[0] + own[1]) + (own[2] + own[3])) + ((own[4] + own[5]) + (own[6] + own[7]));
  job.sums[first_row + thread] = sum + bias.value();
}

struct Variant {
  void (*kernel)(Jobs);
  int rows;
  int steps;
};

template <typename Piece, int kRows, int kSteps>
constexpr Variant kVariant{logits_dots_kernel<Piece, kRows, kSteps>, kRows, kSteps};

// One block for each multiprocessor and one round of loads, as far as registers allow.
Variant variant_for(int rows, int steps) {
  if (steps == 1) return rows == 1 ? kVariant<Narrow, 1, 1> : kVariant<Narrow, 4, 1>;
  if (steps == 2) return rows == 1 ? kVariant<Narrow, 1, 2> : kVariant<Narrow, 4, 2>;
  return rows <= 2 ? kVariant<Narrow, 2, 4> : kVariant<Narrow, 3, 4>;
}

Dots dots_of(const LogitsJob& job) {
  Dots dots{static_cast<const std::uint8_t*>(job.input),
            static_cast<const std::uint8_t*>(job.weight),
            job.bias,
            job.logits,
            job.tokens * job.experts,
            job.tokens == 1,
            job.input_dtype,
            job.weight_dtype,
            job.bias_dtype};
  if (job.tokens > 1) {
    std::swap(dots.vector, dots.rows);
    std::swap(dots.vector_dtype, dots.row_dtype);
  }
  return dots;
}

}  // namespace

void logits_by_dots(const LogitsJob& first, const LogitsJob& second, int multiprocessors,
                    const Queue& queue) {
  Jobs jobs{{dots_of(first), dots_of(second)}, first.depth};
  const Variant variant = is_wide(first) || is_wide(second)
                              ? kVariant<Wide, 1, 2>
                              : variant_for(ceil_div(jobs.job[0].count, multiprocessors),
                                            ceil_div(first.depth, kStepColumns));
  jobs.first_blocks = ceil_div(jobs.job[0].count, variant.rows);
  const unsigned blocks = jobs.first_blocks + ceil_div(jobs.job[1].count, variant.rows);
  launch("the router's GEMM", variant.kernel, {blocks, kWarps * kLanes}, queue, jobs);
}

}  // namespace moefuse::cuda
