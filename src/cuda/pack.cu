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

// One block for each expert and half. Leaves the codec's gain in expert_scales.
template <typename Policy>
__global__ void gain_kernel(const __grid_constant__ GemmWeights target,
                            const __grid_constant__ Sources sources) {
  __shared__ int largest;
  if (threadIdx.x == 0) largest = 0;
  __syncthreads();
  if constexpr (Policy::kGainNeedsScales) {
    const Matrix& matrix = sources.weights[blockIdx.x % 2];
    int mine = 0;
    for (int row = threadIdx.x / 32; row < matrix.rows; row += kThreads / 32) {
      const std::uint8_t* scales =
          static_cast<const std::uint8_t*>(matrix.scale) + matrix.scale_index(blockIdx.x / 2, row, 0);
      for (int i = threadIdx.x % 32; i < matrix.scale_columns; i += 32) {
        if (scales[i] != 0xFF) mine = max(mine, scales[i]);
      }
    }
    atomicMax(&largest, mine);
    __syncthreads();
  }
  if (threadIdx.x == 0) const_cast<float*>(target.expert_scales)[blockIdx.x] = Policy::gain(largest);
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

}  // namespace moefuse::cuda
