// From a band's sums to rows of the output: scales, bias and activation.
//
// A warp runs alone on its scheduler here, so every branch and dependent load costs its full
// latency. The common activations therefore get straight-line code. The rest share one loop.
#pragma once

#include "cuda/gemm/wgmma/deferred.cuh"
#include "cuda/gemm/wgmma/round.cuh"

namespace moefuse::cuda::wgmma {

template <typename Policy>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Consumer& self, const TaskBuffer<Policy>& task,
                                      int band)
      : self_(self),
        weights_(self.gemm.weights),
        task_(task),
        band_(band),
        thread_(thread_index()) {}

  // The first feature of this warpgroup.
  __device__ __forceinline__ int group_feature() const {
    return (2 * band_ + self_.group) * (weights_.gated ? 64 : 128);
  }

  __device__ __forceinline__ void prefetch_terms() const {
    if (weights_.row_terms == nullptr) return;
    prefetch(terms_of(thread_ % 2, thread_ / 2 % 2));
  }

  __device__ __forceinline__ void run(const Sums (&sums)[2]) const {
    Terms terms;
    load_terms(terms);

    using Kind = GemmOutput::Kind;
    const Kind output = self_.gemm.output.kind;
    const ActivationKind activation = weights_.activation;
    // What GEMM1 writes when both GEMMs have this policy.
    constexpr Kind kUsual = BlockScaled<Policy>  ? Kind::kFp8Block
                            : Fp8InPlace<Policy> ? Kind::kFp8Static
                                                 : Kind::kBf16;
    constexpr bool kHasRoomForSitu = Packed<Policy>;  // It would spill registers beside BF16 sums.
    const bool straight = kKeepsRowFactors<Policy> || !self_.gemm.has_row_factors();
    if (self_.pipeline.geometry.defers_stores) {
      run_deferred(sums, terms);
    } else if (straight && activation == ActivationKind::kIdentity && output == Kind::kBf16) {
      run_straight<ActivationKind::kIdentity, Kind::kBf16>(sums, terms);
    } else if (straight && activation == ActivationKind::kSwiglu && output == kUsual) {
      run_straight<ActivationKind::kSwiglu, kUsual>(sums, terms);
    } else if (straight && activation == ActivationKind::kRelu2 && output == kUsual) {
      run_straight<ActivationKind::kRelu2, kUsual>(sums, terms);
    } else if (straight && activation == ActivationKind::kGegluTanh && output == kUsual) {
      run_straight<ActivationKind::kGegluTanh, kUsual>(sums, terms);
    } else if (kHasRoomForSitu && straight && activation == ActivationKind::kSitu &&
               output == kUsual) {
      run_straight<ActivationKind::kSitu, kUsual>(sums, terms);
    } else if (kUsual == Kind::kFp8Static && activation == ActivationKind::kSwiglu) {
      run_straight<ActivationKind::kSwiglu, Kind::kBf16>(sums, terms);
    } else {
      run_loop(sums, terms);
    }
  }

 private:
  using Terms = RowTerms[2][2];  // [MMA][row g, row g + 8]

  __device__ __forceinline__ int lane() const { return thread_ % 32; }

  __device__ __forceinline__ const RowTerms* terms_of(int mma, int lower) const {
    const int strip = strip_feature<Policy>(weights_.gated, self_.warp, mma);
    return weights_.terms_of(task_.expert, weights_.gated ? mma : 0,
                             group_feature() + strip + lane() / 4 + 8 * lower);
  }

  __device__ __forceinline__ void load_terms(Terms& terms) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) terms[i / 2][i % 2] = {1.0F, 0.0F};
    if (weights_.row_terms != nullptr) {
#pragma unroll
      for (int i = 0; i < 4; ++i) terms[i / 2][i % 2] = *terms_of(i / 2, i % 2);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      terms[i / 2][i % 2].scale *= task_.terms.scales[i / 2] * task_.terms.input_scale;
    }
  }

  // The row of the task that value `index` of a slice of 16 tokens belongs to.
  __device__ __forceinline__ int row_of(int first, int index) const {
    return first + index / 4 * 8 + lane() % 4 * 2 + index % 2;
  }

  template <ActivationKind kKind>
  __device__ __forceinline__ static void apply(Slice& z, const ActivationParams& params) {
#pragma unroll
    for (int i = 0; i < (is_gated(kKind) ? 8 : 16); ++i) {
      z[i / 8][i % 8] = activate<kKind>(z[i / 8][i % 8], z[1][i % 8], params);
    }
  }

  // The 16 tokens from `first`, which must be a constant.
  __device__ __forceinline__ void scale(const Sums (&sums)[2], const Terms& terms, int first,
                                        Slice& z) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const RowTerms& row = terms[i / 8][i / 2 % 2];
      float sum = sums[i / 8][first / 2 + i % 8];
      if constexpr (kKeepsRowFactors<Policy>) sum *= task_.factors[row_of(first, i % 8)];
      z[i / 8][i % 8] = sum * row.scale + row.bias;
    }
  }

  __device__ __forceinline__ void run_deferred(const Sums (&sums)[2], const Terms& terms) const {
    const int rows = task_.rows;
    stage_band(self_.pipeline, task_.parity_of(band_), [&](std::uint32_t to) {
      to += (lane() / 16 * 8 + lane() % 8) * kDeferredRowBytes + self_.group * kBandRows +
            lane() / 8 % 2 * 16;
#pragma unroll
      for (int first = 0; first < kMaxColumnsOf<Policy>; first += 16) {
        if (first >= rows) break;
        Slice z;
        scale(sums, terms, first, z);
        const Rounded rounded = round_slice(z);
#pragma unroll
        for (int mma = 0; mma < 2; ++mma) {
          store_transposed(
              to + first * kDeferredRowBytes + 2 * strip_feature<Policy>(false, self_.warp, mma),
              rounded.matrices[mma]);
        }
      }
    });
  }

  template <ActivationKind kKind, GemmOutput::Kind kOutput>
  __device__ __forceinline__ void run_straight(const Sums (&sums)[2], const Terms& terms) const {
    const Round<Policy> round(self_, task_, band_, is_gated(kKind), kOutput);
    const ActivationParams params = task_.terms.activation;
    const int rows = task_.rows;
#pragma unroll
    for (int first = 0; first < kMaxColumnsOf<Policy>; first += kRoundTokens) {
      if (first > 0 && first >= rows) break;
      const int halves = first + 16 < kMaxColumnsOf<Policy> ? 2 : 1;
      Rounded rounded[2];
#pragma unroll
      for (int half = 0; half < halves; ++half) {
        Slice z;
        scale(sums, terms, first + 16 * half, z);
        apply<kKind>(z, params);
        rounded[half] = round_slice(z);
      }
      round.sync();
      round.stage(rounded[0], 0);
      if (halves == 2) round.stage(rounded[1], 16);
      round.sync();
      round.store(first);
    }
  }

  __device__ __forceinline__ void run_loop(const Sums (&sums)[2], Terms& terms) const {
    const Gemm& gemm = self_.gemm;
    const int rows = task_.rows;
#pragma unroll 1
    for (int first = 0; first < rows; first += 16) {
      Slice z;
      with_constant<0, kMaxColumnsOf<Policy> / 16>(first / 16, [&](auto slice) {
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          // Volatile, or the compiler turns the branches into a select among all the sums.
          asm volatile("mov.f32 %0, %1;"
                       : "=f"(z[i / 8][i % 8])
                       : "f"(sums[i / 8][8 * slice + i % 8]));
        }
      });
      // Beside the widest sums, there are no registers to keep them during the activation.
      if constexpr (kMaxColumnsOf<Policy> == kMaxBf16TileTokens) load_terms(terms);
      const float factor = row_factor(gemm, task_, first + lane() % 16);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        float& value = z[i / 8][i % 8];
        const RowTerms& row = terms[i / 8][i / 2 % 2];
        value = value * __shfl_sync(0xFFFFFFFFU, factor, row_of(0, i % 8)) * row.scale + row.bias;
      }
      const ActivationParams params = task_.terms.activation;
      with_activation(weights_.activation, [&](auto kind) { apply<kind>(z, params); });

      const Round<Policy> round(self_, task_, band_, weights_.gated,
                                Fp8InPlace<Policy> ? gemm.output.kind : GemmOutput::Kind::kBf16);
      const bool starts_round = first % kRoundTokens == 0;
      if (starts_round) round.sync();
      round.stage(round_slice(z), first % kRoundTokens);
      if (!starts_round || first + 16 >= rows) {
        round.sync();
        round.store(first / kRoundTokens * kRoundTokens);
      }
    }
  }

  const Consumer& self_;
  const GemmWeights& weights_;
  const TaskBuffer<Policy>& task_;
  int band_;
  unsigned thread_;
};

}  // namespace moefuse::cuda::wgmma
