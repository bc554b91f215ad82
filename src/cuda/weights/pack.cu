#include "cuda/weights/pack.h"

#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "cuda/runtime/launch.cuh"
#include "cuda/weights/codecs/unpack.h"
#include "formats/table.h"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 256;

struct Sources {
  Matrix weights[2];
  Matrix biases[2];
  bool channel_scales;
  int first_row;
};

__device__ ExpertScales& scales_of(const GemmWeights& target, const Sources& sources, int expert) {
  return const_cast<ExpertScales&>(target.expert_scales[sources.first_row + expert]);
}

// In the kernels that have a block for each unit of each expert: its chunks.
__device__ std::uint8_t* unit_data(const GemmWeights& target, const Sources& sources) {
  return const_cast<std::uint8_t*>(target.data[0]) + sources.first_row * target.expert_stride[0] +
         blockIdx.x * target.row_stride[0];
}

template <typename Codec>
__device__ ChunkSource source_of(const GemmWeights& target, const Sources& sources, int chunk) {
  const int expert = blockIdx.x / target.units();
  return chunk_source(sources.weights, target.gated, scales_of(target, sources, expert).gains,
                      target.layout, expert, blockIdx.x % target.units(),
                      chunk * kChunkDepth<Codec>);
}

// A scale's magnitude, and where its codes are.
struct ScaleBlock {
  float scale;
  const std::uint32_t* words;
  int count;
  std::uint32_t magnitude_bits;

  [[nodiscard]] __device__ bool is_zero() const {
    std::uint32_t bits = 0;
    for (int i = 0; i < count; ++i) bits |= words[i];
    return (bits & magnitude_bits) == 0;
  }
};

// Visits the scale blocks of an expert's four-bit matrix, shared among the threads.
template <typename Visit>
__device__ void for_each_scale_block(const Matrix& matrix, int expert, const Visit& visit) {
  const int count = matrix.block_columns / 8;
  for (int row = threadIdx.x / 32; row < matrix.rows; row += kThreads / 32) {
    const auto* words = reinterpret_cast<const std::uint32_t*>(matrix.row_data(expert, row));
    const std::int64_t first = matrix.scale_index(expert, row, 0);
    for (int i = threadIdx.x % 32; i < matrix.scale_columns; i += 32) {
      visit(ScaleBlock{fabsf(load_float(matrix.scale, matrix.scale_dtype, first + i)),
                       words + i * count, count,
                       element_info(matrix.element).is_integer ? ~0U : 0x77777777U});
    }
  }
}

// The whole block calls it.
template <typename Policy>
__device__ float gain_of(const Matrix& matrix, int expert) {
  if constexpr (!Policy::kGainNeedsScales) return Policy::gain(0);
  __shared__ std::uint32_t largest;
  if (threadIdx.x == 0) largest = 0;
  __syncthreads();
  float mine = 0;
  for_each_scale_block(matrix, expert, [&](const ScaleBlock& each) {
    if (each.scale > mine && isfinite(each.scale) && !each.is_zero()) mine = each.scale;
  });
  atomicMax(&largest, bits_of(mine));
  __syncthreads();
  return Policy::gain(float_from_bits(largest));
}

// One block for each expert.
template <typename Codec>
__global__ void loss_kernel(const __grid_constant__ Matrix matrix, Loss loss,
                            unsigned* first_lossy) {
  static_assert(kCodesPerByte<Codec> == 2, "for_each_scale_block() reads four-bit codes");
  using Sum = cub::BlockReduce<float, kThreads>;
  __shared__ typename Sum::TempStorage storage;
  const float gain = gain_of<Codec>(matrix, blockIdx.x);
  float excess = 0;  // Over what may be lost.
  for_each_scale_block(matrix, blockIdx.x, [&](const ScaleBlock& each) {
    if (loss == Loss::kAny) {
      excess += !Codec::keeps(each.scale, gain) && !each.is_zero();
    } else if constexpr (Fp8Operands<Codec>) {
      const float scale = each.scale / gain;
      if (isfinite(scale) && !each.is_zero())
        excess += scale * ((scale < Codec::kLeastScale) - 0x1p-10F);
    }
  });
  excess = Sum(storage).Sum(excess);
  if (threadIdx.x == 0 && excess > 0) atomicMin(first_lossy, blockIdx.x);
}

// One block for each expert and half.
template <typename Policy>
__global__ void gain_kernel(const __grid_constant__ GemmWeights target,
                            const __grid_constant__ Sources sources) {
  const float gain = gain_of<Policy>(sources.weights[blockIdx.x % 2], blockIdx.x / 2);
  if (threadIdx.x != 0) return;
  const int half = blockIdx.x % 2;
  ExpertScales& scales = scales_of(target, sources, blockIdx.x / 2);
  scales.gains[half] = gain;
  scales.scales[half] = gain * sources.weights[half].expert_scale(blockIdx.x / 2);
  if (half == 0) scales.lossy = 0;
}

// One block for each unit of each expert.
template <typename Codec>
__global__ void pack_kernel(const __grid_constant__ GemmWeights target,
                            const __grid_constant__ Sources sources) {
  const int chunk_words = target.chunk_bytes / 4;
  auto* words = reinterpret_cast<std::uint32_t*>(unit_data(target, sources));
  for (int i = threadIdx.x; i < target.row_stride[0] / 4; i += kThreads) {
    words[i] =
        chunk_word<Codec>(source_of<Codec>(target, sources, i / chunk_words), i % chunk_words);
  }
}

// The same blocks. Writes the sources, or with `compares` notes whether that would change them.
template <typename Codec>
__global__ void unpack_kernel(const __grid_constant__ GemmWeights target,
                              const __grid_constant__ Sources sources, bool compares) {
  const int pieces = target.row_stride[0] / target.chunk_bytes * kChunkPieces<Codec>;
  bool differs = false;
  for (int i = threadIdx.x; i < pieces; i += kThreads) {
    const int chunk = i / kChunkPieces<Codec>;
    unpack_piece<Codec>(unit_data(target, sources) + std::int64_t{chunk} * target.chunk_bytes,
                        source_of<Codec>(target, sources, chunk), piece_at(i % kChunkPieces<Codec>),
                        [&](const std::uint8_t* place, std::uint32_t byte) {
                          if (compares) {
                            differs |= *place != byte;
                          } else {
                            *const_cast<std::uint8_t*>(place) = byte;
                          }
                        });
  }
  if (differs) scales_of(target, sources, blockIdx.x / target.units()).lossy = 1;
}

// One block for each expert and half.
__global__ void tables_kernel(const __grid_constant__ GemmWeights target,
                              const __grid_constant__ Sources sources) {
  const int expert = blockIdx.x / 2;
  const int half = blockIdx.x % 2;
  const Matrix& matrix = sources.weights[half];
  const Matrix& bias = sources.biases[half];
  const int stored = sources.first_row + expert;
  if (half >= target.halves()) return;
  if (target.row_terms != nullptr) {
    for (int row = threadIdx.x; row < target.features; row += kThreads) {
      *const_cast<RowTerms*>(target.terms_of(stored, half, row)) = {
          sources.channel_scales ? matrix.block_scale(expert, row, 0) : 1.0F,
          bias.data == nullptr ? 0.0F : bias.code(expert, row, 0)};
    }
  }
  if (target.strip_scales != nullptr) {
    const int columns = target.depth_blocks();
    for (int i = threadIdx.x; i < target.strips() * columns; i += kThreads) {
      const_cast<float*>(target.scales_of(stored, half, 0))[i] =
          matrix.block_scale(expert, i / columns * kStripRows, i % columns * kFp8BlockColumns);
    }
  }
}

Grid unit_grid(const GemmWeights& target, const Matrix& matrix) {
  return {static_cast<unsigned>(matrix.experts * target.units()), kThreads};
}

}  // namespace

void pack(const GemmWeights& target, int first_row, const Projection& first,
          const Projection& second, Stream stream) {
  const Sources sources{{first.weights, second.weights},
                        {first.bias, second.bias},
                        has_row_scales(first.format),
                        first_row};
  const Queue queue{stream};
  const Grid halves{2U * first.weights.experts, kThreads};
  with_policy(target.policy, [&]<typename Policy>(Policy) {
    launch("finding gains", gain_kernel<Policy>, halves, queue, target, sources);
    if constexpr (Packed<Policy> && !OnlyDecodes<Policy>) {
      Sources coded = sources;
      // The epilogue applies a channel's scale exactly, so the codec must not.
      if (sources.channel_scales) coded.weights[0].scale = coded.weights[1].scale = nullptr;
      const Grid units = unit_grid(target, first.weights);
      launch("packing weights", pack_kernel<Policy>, units, queue, target, coded);
      if (Policy::kMayLose) {
        launch("checking packed weights", unpack_kernel<Policy>, units, queue, target, coded, true);
      }
    }
  });
  launch("writing scale tables", tables_kernel, halves, queue, target, sources);
}

void unpack(const GemmWeights& packed, int first_row, const Matrix& first, const Matrix& second,
            Stream stream) {
  with_policy(packed.policy, [&]<typename Policy>(Policy) {
    if constexpr (Packed<Policy> && !OnlyDecodes<Policy>) {
      launch("unpacking weights", unpack_kernel<Policy>, unit_grid(packed, first), {stream}, packed,
             Sources{.weights = {first, second}, .first_row = first_row}, false);
    }
  });
}

int find_lossy_expert(PolicyId policy, Loss loss, const Matrix& matrix, int* scratch,
                      Stream stream) {
  return with_policy(policy, [&]<typename Policy>(Policy) {
    int expert = -1;
    if constexpr (Policy::kGainNeedsScales) {
      const auto queue = static_cast<cudaStream_t>(stream);
      check(cudaMemsetAsync(scratch, 0xFF, sizeof(int), queue), "clearing a flag");
      launch("checking scales", loss_kernel<Policy>,
             {static_cast<unsigned>(matrix.experts), kThreads}, {stream}, matrix, loss,
             reinterpret_cast<unsigned*>(scratch));
      check(cudaMemcpyAsync(&expert, scratch, sizeof expert, cudaMemcpyDeviceToHost, queue),
            "reading a flag");
      check(cudaStreamSynchronize(queue), "checking scales");
    }
    return expert;
  });
}

}  // namespace moefuse::cuda
