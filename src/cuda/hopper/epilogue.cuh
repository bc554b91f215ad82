// From a block's sums to rows of the output: scales, bias, activation and quantisation.
//
// Sums have features down and tokens across. A round transposes 32 tokens into shared memory, from
// where neighbouring threads store whole lines of each token's row.
#pragma once

#include "cuda/hopper/main_loop.cuh"

namespace moefuse::cuda::hopper {

template <typename Policy>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Consumer& self, const TaskSlot& task, int block)
      : self_(self), weights_(self.gemm.weights), task_(task), block_(block) {}

  // An FP8 block of a gated layer spans both warpgroups, which then stage and store together.
  __device__ __forceinline__ bool joint() const {
    return BlockScaled<Policy> && weights_.gated &&
           self_.gemm.output.kind == GemmOutput::Kind::kFp8Block;
  }

  // The first feature of this warpgroup.
  __device__ __forceinline__ int group_feature() const {
    return (2 * block_ + self_.group) * (weights_.gated ? 64 : 128);
  }

  __device__ __forceinline__ void prefetch_terms() const {
    if (weights_.row_terms == nullptr) return;
    prefetch(terms_of(threadIdx.x % 2, threadIdx.x / 2 % 2));
  }

  __device__ __forceinline__ void run(const Sums (&sums)[2]) const {
    RowTerms terms[2][2];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      RowTerms& row = terms[i / 2][i % 2];
      row = weights_.row_terms == nullptr ? RowTerms{1.0F, 0.0F} : *terms_of(i / 2, i % 2);
      row.scale *= task_.expert_scales[i / 2];
    }
    const int rows = task_.rows;
#pragma unroll 1
    for (int first = 0; first < rows; first += kWidthStep) {
      float z[2][8];
      with_constant<0, kMaxWidth<Policy> / kWidthStep>(first / kWidthStep, [&](auto slice) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          // Volatile, or the compiler turns the branches into a select among all the sums.
          asm volatile("mul.f32 %0, %1, %2;"
                       : "=f"(z[i / 8][i % 8])
                       : "f"(sums[i / 8][8 * slice + i % 8]), "f"(terms[i / 8][i / 2 % 2].scale));
        }
      });
      const float2* factors = reinterpret_cast<const float2*>(task_.factors + first) + lane() % 4;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float2 pair = factors[i % 8 / 4 * 4];
        float& value = z[i / 8][i % 8];
        value = value * (i % 2 == 0 ? pair.x : pair.y) + terms[i / 8][i / 2 % 2].bias;
      }
      if (weights_.activation != ActivationKind::kIdentity) apply_activation(z);

      const bool starts_round = first % kRoundTokens == 0;
      if (starts_round) sync();  // The last round has been read.
      stage(z[0], 0, first % kRoundTokens);
      if (!weights_.gated) stage(z[1], 1, first % kRoundTokens);
      if (!starts_round || first + kWidthStep >= rows) {
        sync();
        store_round(first / kRoundTokens * kRoundTokens, rows);
      }
    }
  }

 private:
  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }

  // The first feature, within the warpgroup, of this warp's strip in its first or second MMA.
  __device__ __forceinline__ int strip_feature(int mma) const {
    if (weights_.gated) return self_.warp * kStripRows;
    return (Packed<Policy> ? 2 * self_.warp + mma : 4 * mma + self_.warp) * kStripRows;
  }

  __device__ __forceinline__ const RowTerms* terms_of(int mma, int lower) const {
    return weights_.terms_of(task_.expert, weights_.gated ? mma : 0,
                             group_feature() + strip_feature(mma) + lane() / 4 + 8 * lower);
  }

  __device__ __forceinline__ void apply_activation(float (&z)[2][8]) const {
    const ActivationParams params = task_.activation;
    with_activation(weights_.activation, [&](auto kind) {
#pragma unroll
      for (int i = 0; i < (is_gated(kind) ? 8 : 16); ++i) {
        z[i / 8][i % 8] = activate<kind>(z[i / 8][i % 8], z[1][i % 8], params);
      }
    });
  }

  __device__ __forceinline__ void sync() const {
    sync_threads(joint() ? 3 : 1 + self_.group, joint() ? 2 * kGroupThreads : kGroupThreads);
  }

  __device__ __forceinline__ int staging() const {
    return self_.pipeline.geometry.staging_offset + (joint() ? 0 : self_.group * kStagingBytes / 2);
  }

  // One strip of 16 tokens, as four matrices of 8 features by 8 tokens.
  __device__ __forceinline__ void stage(const float (&values)[8], int mma, int first_token) const {
    std::uint32_t matrices[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) matrices[i] = round_pair(values[2 * i], values[2 * i + 1]);
    const int token = first_token + lane() / 16 * 8 + lane() % 8;
    const int piece = (joint() ? 8 * self_.group : 0) + strip_feature(mma) / 8 + lane() / 8 % 2;
    store_transposed(Pipeline::address(staging() + swizzled(token, piece, kRoundRowBytes)),
                     matrices);
  }

  __device__ __forceinline__ void store_round(int first, int rows) const {
    const int thread = joint() ? threadIdx.x : threadIdx.x % kGroupThreads;
    const bool narrow = weights_.gated && !joint();
    const int piece = thread % (narrow ? 8 : 16);
    const int feature = (joint() ? block_ * 128 : group_feature()) + 8 * piece;
    const int stride = weights_.gated ? 16 : 8;
    const bool inside = feature < weights_.features;
    // Two tokens at a time, so that their latencies overlap. All lanes go round equally often.
#pragma unroll 1
    for (int base = 0; base < kRoundTokens && first + base < rows; base += 2 * stride) {
      Words<4> values[2];
      int pairs[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int token = base + i * stride + (thread >> (narrow ? 3 : 4));
        values[i] = load_as<Words<4>>(wgmma_shared + staging() + swizzled(token, piece, kRoundRowBytes), 0);
        pairs[i] = first + token < rows && inside ? task_.pairs[first + token] : -1;
      }
      if (Fp8Operands<Policy> && self_.gemm.output.kind != GemmOutput::Kind::kBf16) {
#pragma unroll
        for (int i = 0; i < 2; ++i) store_fp8(values[i], pairs[i], feature);
      } else {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          if (pairs[i] >= 0) *output_at<Words<4>>(pairs[i], feature) = values[i];
        }
      }
    }
  }

  // Eight features of a pair's row.
  template <typename Piece>
  __device__ __forceinline__ Piece* output_at(int pair, int feature) const {
    return reinterpret_cast<Piece*>(self_.gemm.output.rows) + feature / 8 +
           std::uint64_t(unsigned(pair)) * unsigned(weights_.features / 8);
  }

  // Sixteen lanes hold a block of 128 features.
  __device__ __forceinline__ void store_fp8(const Words<4>& values, int pair, int feature) const {
    const GemmOutput& output = self_.gemm.output;
    float scale;
    if constexpr (BlockScaled<Policy>) {
      // BF16 magnitudes order as integers do, with NaN on top.
      constexpr std::uint32_t kMagnitudes = 0x7FFF7FFFU;
      std::uint32_t largest = __vmaxu2(
          __vimax3_u16x2(values.word[0] & kMagnitudes, values.word[1] & kMagnitudes,
                         values.word[2] & kMagnitudes),
          values.word[3] & kMagnitudes);
      largest = pair < 0 ? 0 : max(largest << 16, largest & 0xFFFF0000U);
#pragma unroll
      for (int distance = 1; distance < 16; distance *= 2) {
        largest = max(largest, __shfl_xor_sync(0xFFFFFFFFU, largest, distance));
      }
      scale = at_least(float_from_bits(largest) * (1.0F / 448.0F), 1e-12F);
      if (pair >= 0 && feature % kFp8BlockColumns == 0) {
        output.block_scales[std::int64_t{pair} * ceil_div(weights_.features, kFp8BlockColumns) +
                            feature / kFp8BlockColumns] = scale;
      }
    } else {
      scale = *output.static_scale;
    }
    const float inverse = __fdividef(1.0F, scale);
    Words<2> codes{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      std::uint16_t two;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(two)
          : "f"(high_value(values.word[i]) * inverse), "f"(low_value(values.word[i]) * inverse));
      codes.word[i / 2] |= std::uint32_t{two} << (i % 2 * 16);
    }
    if (pair >= 0) *output_at<Words<2>>(pair, feature) = codes;
  }

  const Consumer& self_;
  const GemmWeights& weights_;
  const TaskSlot& task_;
  int block_;
};

}  // namespace moefuse::cuda::hopper
