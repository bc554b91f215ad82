// From the sums of a wide FP8 tile to rows of the output. A warp holds all of its tokens' features,
// so it activates, quantises and stores them without meeting another.
//
// The arithmetic is that of epilogue.cuh, in the same order, so a row's result is the same.
#pragma once

#include "cuda/gemm/wgmma/deferred.cuh"
#include "cuda/gemm/wgmma/main_loop.cuh"
#include "cuda/gemm/wgmma/row_writer.cuh"

namespace moefuse::cuda::wgmma {

template <typename Policy>
class WideEpilogue {
 public:
  __device__ __forceinline__ WideEpilogue(const Consumer& self, const TaskBuffer<Policy>& task,
                                          int band)
      : self_(self),
        weights_(self.gemm.weights),
        task_(task),
        band_(band),
        first_token_(64 * self.group + 16 * self.warp),
        lane_(thread_index() % 32) {}

  __device__ __forceinline__ void run(Sums (&sums)[2]) const {
    scale(sums);
    if (self_.pipeline.geometry.defers_stores) return stage_deferred(sums);
    if (first_token_ >= uniform(task_.rows)) return;
    activate_all(sums);
    using Kind = GemmOutput::Kind;
    if (self_.gemm.output.kind == Kind::kBf16) return store<Kind::kBf16>(sums);
    store<BlockScaled<Policy> ? Kind::kFp8Block : Kind::kFp8Static>(sums);
  }

 private:
  static constexpr int kSums = kHalfRows / 2;
  static_assert(kConsumerWarps * 8 * kRoundRowBytes <= kStagingBytes, "A warp stages eight rows");

  __device__ __forceinline__ int first_feature(int half) const {
    return (weights_.gated ? band_ : 2 * band_ + half) * kHalfRows;
  }

  __device__ __forceinline__ void scale(Sums (&sums)[2]) const {
    if (self_.gemm.has_row_factors()) {
      const int token = first_token_ + lane_ / 4;
      const float factors[] = {row_factor(self_.gemm, task_, token),
                               row_factor(self_.gemm, task_, token + 8)};
#pragma unroll
      for (int i = 0; i < 2 * kSums; ++i) sums[i / kSums][i % kSums] *= factors[i / 2 % 2];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float common = task_.terms.scales[half] * task_.terms.input_scale;
      if (weights_.row_terms == nullptr) {
#pragma unroll
        for (int i = 0; i < kSums; ++i) sums[half][i] = sums[half][i] * common + 0.0F;
        continue;
      }
#pragma unroll
      for (int i = 0; i < kSums; i += 4) {
        // The branch also limits how many loads need registers at once.
        if (i % 16 == 0 && first_feature(half) + 2 * i >= weights_.features) break;
        const int feature = min(first_feature(half) + 2 * i, weights_.features - 8) + lane_ % 4 * 2;
        const auto two = *reinterpret_cast<const float4*>(
            weights_.terms_of(task_.expert, weights_.gated ? half : 0, feature));
#pragma unroll
        for (int j = i; j < i + 4; j += 2) {
          sums[half][j] = sums[half][j] * (two.x * common) + two.y;
          sums[half][j + 1] = sums[half][j + 1] * (two.z * common) + two.w;
        }
      }
    }
  }

  // The first kCount sums of each half.
  template <ActivationKind kKind, int kCount>
  __device__ __forceinline__ static void apply(Sums (&sums)[2], const ActivationParams& params) {
#pragma unroll
    for (int i = 0; i < (is_gated(kKind) ? kCount : 2 * kCount); ++i) {
      float& value = sums[i / kCount][i % kCount];
      value = activate<kKind>(value, sums[1][i % kCount], params);
    }
  }

  // The common activations get straight-line code. The rest rotate the sums through a short loop.
  __device__ __forceinline__ void activate_all(Sums (&sums)[2]) const {
    const ActivationParams params = task_.terms.activation;
    const ActivationKind kind = weights_.activation;
    if (kind == ActivationKind::kIdentity) return;
    if (kind == ActivationKind::kSwiglu) return apply<ActivationKind::kSwiglu, kSums>(sums, params);
    if (kind == ActivationKind::kRelu2) return apply<ActivationKind::kRelu2, kSums>(sums, params);
    constexpr int kTurn = 8;
#pragma unroll 1
    for (int turn = 0; turn < kSums / kTurn; ++turn) {
      with_activation(kind, [&](auto known) { apply<known, kTurn>(sums, params); });
#pragma unroll
      for (Sums& half : sums) {
        float turned[kSums];
#pragma unroll
        for (int i = 0; i < kSums; ++i) turned[i] = half[(i + kTurn) % kSums];
#pragma unroll
        for (int i = 0; i < kSums; ++i) half[i] = turned[i];
      }
    }
  }

  // Features 32 * quarter onwards, of the warp's first or second eight tokens.
  __device__ __forceinline__ static void stage(std::uint32_t to, const Sums& sums, int eight,
                                               int quarter) {
    std::uint32_t matrices[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int first = 16 * quarter + 4 * i + 2 * eight;
      matrices[i] = round_pair(sums[first], sums[first + 1]);
    }
    store_matrices(to, matrices);
  }

  __device__ __forceinline__ void stage_deferred(const Sums (&sums)[2]) const {
    stage_band(self_.pipeline, task_.parity_of(band_), [&](std::uint32_t to) {
      if (first_token_ >= uniform(task_.rows)) return;
      to += (first_token_ + lane_ % 8) * kDeferredRowBytes + lane_ / 8 * 16;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        stage(to + i / 8 * 8 * kDeferredRowBytes + i % 8 * 64, sums[i / 4 % 2], i / 8, i % 4);
      }
    });
  }

  // Eight tokens at a time pass through the warp's own part of the staging area.
  template <GemmOutput::Kind kKind>
  __device__ __forceinline__ void store(const Sums (&sums)[2]) const {
    const int staging = self_.pipeline.geometry.staging_offset + first_token_ / 2 * kRoundRowBytes;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && weights_.gated) break;
      const RowWriter<Policy> writer(self_.gemm, kKind, first_feature(half) + lane_ % 16 * 8);
#pragma unroll
      for (int eight = 0; eight < 2; ++eight) {
        __syncwarp();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int at = swizzled(lane_ % 8, 4 * i + lane_ / 8, kRoundRowBytes);
          stage(Pipeline::address(staging + at), sums[half], eight, i);
        }
        __syncwarp();
        const int first = lane_ / 16 * 4;
        int targets[4];
        Words<4> values[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          values[i] = load_as<Words<4>>(
              wgmma_shared + staging + swizzled(first + i, lane_ % 16, kRoundRowBytes), 0);
          targets[i] = task_.target(self_.gemm.output, first_token_ + 8 * eight + first + i);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) writer.store(values[i], targets[i]);
      }
    }
  }

  const Consumer& self_;
  const GemmWeights& weights_;
  const TaskBuffer<Policy>& task_;
  int band_;
  int first_token_;
  unsigned lane_;
};

}  // namespace moefuse::cuda::wgmma
