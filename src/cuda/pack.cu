#include "cuda/pack.h"

#include <algorithm>

#include "cuda/launch.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 256;

struct Sources {
  Matrix weights[2];
  Matrix biases[2];
  bool channel_scales;
};

// Calls visit(row, block, scale byte) for an expert's E8M0 scales, shared among the threads.
template <typename Visit>
__device__ void for_each_scale(const Matrix& matrix, int expert, const Visit& visit) {
  for (int row = threadIdx.x / 32; row < matrix.rows; row += kThreads / 32) {
    const auto* scales =
        static_cast<const std::uint8_t*>(matrix.scale) + matrix.scale_index(expert, row, 0);
    for (int i = threadIdx.x % 32; i < matrix.scale_columns; i += 32) visit(row, i, scales[i]);
  }
}

// Of those that are not NaN. The whole block calls it.
__device__ int largest_scale_byte(const Matrix& matrix, int expert) {
  __shared__ int largest;
  if (threadIdx.x == 0) largest = 0;
  __syncthreads();
  int mine = 0;
  for_each_scale(matrix, expert, [&](int, int, int byte) {
    if (byte != 0xFF) mine = max(mine, byte);
  });
  atomicMax(&largest, mine);
  __syncthreads();
  return largest;
}

// One block for each expert.
__global__ void span_kernel(const __grid_constant__ Matrix matrix, unsigned* first_unpackable) {
  const int largest = largest_scale_byte(matrix, blockIdx.x);
  if (Mxfp4::gain(largest) == 1.0F) return;
  for_each_scale(matrix, blockIdx.x, [&](int row, int block, int byte) {
    if (byte >= largest - Mxfp4::kMaxSpan) return;
    for (int i = 0; i < kSlabDepth; ++i) {
      if (matrix.code(blockIdx.x, row, block * kSlabDepth + i) != 0)
        atomicMin(first_unpackable, blockIdx.x);
    }
  });
}

// One block for each expert and half. Leaves the codec's gain in expert_scales.
template <typename Policy>
__global__ void gain_kernel(const __grid_constant__ GemmWeights target,
                            const __grid_constant__ Sources sources) {
  const int largest = Policy::kGainNeedsScales
                          ? largest_scale_byte(sources.weights[blockIdx.x % 2], blockIdx.x / 2)
                          : 0;
  if (threadIdx.x == 0)
    const_cast<float*>(target.expert_scales)[blockIdx.x] = Policy::gain(largest);
}

// One block for each unit of each expert.
template <typename Codec>
__global__ void pack_kernel(const __grid_constant__ GemmWeights target,
                            const __grid_constant__ Sources sources) {
  const int expert = blockIdx.x / target.units();
  const int unit = blockIdx.x % target.units();
  const int chunk_words = target.chunk_bytes / 4;
  auto* words = reinterpret_cast<std::uint32_t*>(const_cast<std::uint8_t*>(target.data[0]) +
                                                 blockIdx.x * target.row_stride[0]);
  for (int i = threadIdx.x; i < target.row_stride[0] / 4; i += kThreads) {
    const ChunkSource source =
        chunk_source(sources.weights, target.gated, target.expert_scales + 2 * expert,
                     target.layout, expert, unit, i / chunk_words);
    words[i] = chunk_word<Codec>(source, i % chunk_words);
  }
}

// One block for each expert and half. Folds the tensor scale into the gain, and writes the rest.
__global__ void tables_kernel(const __grid_constant__ GemmWeights target,
                              const __grid_constant__ Sources sources) {
  const int expert = blockIdx.x / 2;
  const int half = blockIdx.x % 2;
  const Matrix& matrix = sources.weights[half];
  const Matrix& bias = sources.biases[half];
  if (threadIdx.x == 0) {
    const_cast<float*>(target.expert_scales)[blockIdx.x] *= matrix.expert_scale(expert);
  }
  if (half >= target.halves()) return;
  if (target.row_terms != nullptr) {
    for (int row = threadIdx.x; row < target.features; row += kThreads) {
      *const_cast<RowTerms*>(target.terms_of(expert, half, row)) = {
          sources.channel_scales ? matrix.block_scale(expert, row, 0) : 1.0F,
          bias.data == nullptr ? 0.0F : bias.code(expert, row, 0)};
    }
  }
  if (target.strip_scales != nullptr) {
    const int blocks = target.depth_blocks();
    for (int i = threadIdx.x; i < target.strips() * blocks; i += kThreads) {
      const_cast<float*>(target.scales_of(expert, half, 0))[i] =
          matrix.block_scale(expert, i / blocks * kStripRows, i % blocks * kFp8BlockColumns);
    }
  }
}

}  // namespace

void pack(const GemmWeights& target, const Projection& first, const Projection& second,
          Stream stream) {
  const Sources sources{{first.weights, second.weights},
                        {first.bias, second.bias},
                        first.format == Format::kFp8Channel};
  const Queue queue{stream};
  const Grid halves{2U * target.experts, kThreads};
  with_policy(target.policy, [&]<typename Policy>(Policy) {
    launch("finding gains", gain_kernel<Policy>, halves, queue, target, sources);
    if constexpr (Packed<Policy>) {
      Sources blocks = sources;
      // The epilogue applies a channel's scale exactly, so the codec must not.
      if (sources.channel_scales) blocks.weights[0].scale = blocks.weights[1].scale = nullptr;
      const Grid units{static_cast<unsigned>(target.experts * target.units()), kThreads};
      launch("packing weights", pack_kernel<Policy>, units, queue, target, blocks);
    }
  });
  launch("writing scale tables", tables_kernel, halves, queue, target, sources);
}

int find_unpackable_expert(const Matrix& mxfp4, int* scratch, Stream stream) {
  const auto cuda_stream = static_cast<cudaStream_t>(stream);
  check(cudaMemsetAsync(scratch, 0xFF, sizeof(int), cuda_stream), "clearing a flag");
  launch("checking scales", span_kernel, {static_cast<unsigned>(mxfp4.experts), kThreads}, {stream},
         mxfp4, reinterpret_cast<unsigned*>(scratch));
  int expert = -1;
  check(cudaMemcpyAsync(&expert, scratch, sizeof expert, cudaMemcpyDeviceToHost, cuda_stream),
        "reading a flag");
  check(cudaStreamSynchronize(cuda_stream), "checking scales");
  return expert;
}

}  // namespace moefuse::cuda
