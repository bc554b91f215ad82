// Copies a job's input rows into shared memory, whole, and quantises them on the way if asked.
#pragma once

#include "cuda/gemm/gemv/items.cuh"
#include "cuda/gemm/mma/quantize.cuh"

namespace moefuse::cuda::gemv {

__device__ __forceinline__ int row_slices(const Job& job) { return job.steps << job.split_log2; }

// The product of a row's scales, as far as they are the same along it.
__device__ __forceinline__ float& input_factor(const Job& job, int row) {
  return shared_at<float>(job.scales_offset)[job.input_rows * row_slices(job) + row];
}

// By the block's first `warps` warps. Rows are padded with zeros to whole slices.
template <bool kIsGemm2>
__device__ __forceinline__ void stage_input(const Work& work, int which, int warps) {
  constexpr int kLoads = 2;
  const Job& job = work.jobs[which];
  const GemmInput& input = job.gemm.input;
  const int rows = kIsGemm2 ? local_slots().input_rows[which] : job.units > 0 ? 1 : 0;
  const auto source_of = [&](int row) {
    if (!kIsGemm2 || which == 1) return token_index();
    return token_index() * job.gemm.routes.slots() + local_slots().slot[entry_of(work, row)];
  };
  if (rows == 0) return;
  const bool is_block_scaled = job.gemm.weights.policy == PolicyId::kFp8BlockRows;
  const float tensor_scale = input.tensor_scale == nullptr ? 1.0F : *input.tensor_scale;
  const unsigned row_pieces = row_slices(job) * job.slice_bytes / (input.unquantized ? 8 : 16);
  const int pieces = rows * row_pieces;
  float* scales = shared_at<float>(job.scales_offset);
#pragma unroll 1
  for (int first = warp_index() * 32; first < pieces; first += kLoads * warps * 32) {
    Words<4> words[kLoads] = {};
    float given_scales[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int index = first + i * warps * 32 + lane_index();
      const int row = kIsGemm2 ? index / row_pieces : 0;
      const int piece = index - row * row_pieces;
      if (index >= pieces || 16 * piece >= input.row_bytes) continue;
      const std::int64_t source = source_of(row);
      words[i] = load_as<Words<4>>(input.rows + source * input.row_bytes, piece);
      if (input.block_scales != nullptr) {
        given_scales[i] = input.block_scales[source * job.gemm.weights.depth_blocks() + piece / 8];
      }
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int index = first + i * warps * 32 + lane_index();
      if (index - lane_index() >= pieces) break;
      if (input.unquantized) {
        float scale = 1.0F;
        const Words<2> codes =
            is_block_scaled ? mma::quantize_piece<true>(words[i], scale)
                            : mma::quantize_piece<false>(words[i], scale = 1.0F / tensor_scale);
        if (index >= pieces) continue;
        shared_at<Words<2>>(job.input_offset)[index] = codes;
        if (index % 16 == 0) scales[index / 16] = scale;
      } else if (index < pieces) {
        shared_at<Words<4>>(job.input_offset)[index] = words[i];
        if (is_block_scaled && index % 8 == 0) scales[index / 8] = given_scales[i];
      }
    }
  }
  if (const int row = threadIdx.x; row < rows) {
    input_factor(job, row) =
        tensor_scale * (input.row_scales == nullptr ? 1.0F : input.row_scales[source_of(row)]);
  }
}

}  // namespace moefuse::cuda::gemv
