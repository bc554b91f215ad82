// One round of the epilogue's stores. Sums have features down and tokens across, so 32 tokens are
// transposed into shared memory. From there neighbouring threads store whole lines of each token's
// row, quantising them if GEMM2 reads FP8.
#pragma once

#include "cuda/hopper/main_loop.cuh"

namespace moefuse::cuda::hopper {

using Slice = float[2][8];  // A thread's values of 16 tokens, for each MMA.

struct Rounded {
  std::uint32_t matrices[2][4];  // For each MMA, four of 8 features by 8 tokens.
};

__device__ __forceinline__ Rounded round_slice(const Slice& z) {
  Rounded rounded;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    rounded.matrices[i / 4][i % 4] = round_pair(z[i / 4][i % 4 * 2], z[i / 4][i % 4 * 2 + 1]);
  }
  return rounded;
}

// The first feature, within the warpgroup, of a warp's strip in its first or second MMA.
template <typename Policy>
__device__ __forceinline__ int strip_feature(bool gated, int warp, int mma) {
  if (gated) return warp * kStripRows;
  return (Packed<Policy> ? 2 * warp + mma : 4 * mma + warp) * kStripRows;
}

// An FP8 block of a gated layer spans both warpgroups, which then stage and store together.
template <typename Policy>
__device__ __forceinline__ bool stores_jointly(bool gated, GemmOutput::Kind kind) {
  return BlockScaled<Policy> && gated && kind == GemmOutput::Kind::kFp8Block;
}

template <typename Policy>
class Round {
 public:
  __device__ __forceinline__ Round(const Consumer& self, const TaskSlot<Policy>& task, int block,
                                   bool gated, GemmOutput::Kind kind)
      : output_(self.gemm.output),
        pairs_(task.pairs),
        gated_(gated),
        kind_(kind),
        joint_(stores_jointly<Policy>(gated, kind)),
        barrier_(joint_ ? 3 : 1 + self.group) {
    const int features = self.gemm.weights.features;
    const int staging =
        self.pipeline.geometry.staging_offset + (joint_ ? 0 : self.group * kStagingBytes / 2);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int mma = 0; mma < 2; ++mma) {
      const int piece = (joint_ ? 8 * self.group : 0) +
                        strip_feature<Policy>(gated, self.warp, mma) / 8 + lane / 8 % 2;
      stage_at_[mma] =
          Pipeline::address(staging + swizzled(lane / 16 * 8 + lane % 8, piece, kRoundRowBytes));
    }

    // A thread stores eight features, of every 8th token or (gated) every 16th.
    const unsigned thread = joint_ ? threadIdx.x : threadIdx.x % kGroupThreads;
    const unsigned row_threads = gated && !joint_ ? 8 : 16;
    const int piece = thread % row_threads;
    token_ = thread / row_threads;
    load_at_ = staging + swizzled(token_, piece, kRoundRowBytes);
    feature_ = (joint_ ? block : 2 * block + self.group) * 8 * row_threads + 8 * piece;
    inside_ = feature_ < features;
    const int element_bytes = kind == GemmOutput::Kind::kBf16 ? 2 : 1;
    row_bytes_ = features * element_bytes;
    first_row_ = output_.rows + feature_ * element_bytes;
    if (!BlockScaled<Policy> && kind == GemmOutput::Kind::kFp8Static) {
      static_inverse_ = reciprocal(*output_.static_scale);
    }
  }

  // Before staging, so that the last round has been read, and again before storing.
  __device__ __forceinline__ void sync() const {
    sync_threads(barrier_, joint_ ? 2 * kGroupThreads : kGroupThreads);
  }

  __device__ __forceinline__ void stage(const Rounded& slice, int first_token) const {
    store_transposed(stage_at_[0] + first_token * kRoundRowBytes, slice.matrices[0]);
    if (!gated_) store_transposed(stage_at_[1] + first_token * kRoundRowBytes, slice.matrices[1]);
  }

  __device__ __forceinline__ void store(int first_row) const {
    Words<4> values[4];
    int pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (gated_ && i % 2 == 1) continue;
      values[i] = load_as<Words<4>>(wgmma_shared + load_at_ + 8 * i * kRoundRowBytes, 0);
      pairs[i] = pairs_[first_row + 8 * i + token_];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (gated_ && i % 2 == 1) continue;
      const bool wanted = inside_ && pairs[i] >= 0;
      std::uint8_t* to = first_row_ + std::int64_t{pairs[i]} * row_bytes_;
      if (kind_ == GemmOutput::Kind::kBf16) {
        store_if(wanted, to, values[i]);
      } else {
        const float inverse =
            BlockScaled<Policy> ? block_inverse(values[i], pairs[i], wanted) : static_inverse_;
        store_if(wanted, to, quantize(values[i], inverse));
      }
    }
  }

 private:
  __device__ __forceinline__ static float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }

  // Sixteen lanes hold a block of 128 features. Stores its scale, and returns the inverse.
  __device__ __forceinline__ float block_inverse(const Words<4>& values, int pair,
                                                 bool wanted) const {
    std::uint32_t peaks = values.word[0];
#pragma unroll
    for (int i = 1; i < 4; ++i) {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(peaks) : "r"(values.word[i]));
    }
    // Magnitudes order as integers do, with NaN on top.
    std::uint32_t peak = inside_ ? max(peaks << 16 & 0x7FFF0000U, peaks & 0x7FFF0000U) : 0;
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2) {
      peak = max(peak, __shfl_xor_sync(0xFFFFFFFFU, peak, distance));
    }
    const float scale = at_least(float_from_bits(peak) * (1.0F / 448.0F), 1e-12F);
    const int blocks = ceil_div(row_bytes_, kFp8BlockColumns);
    store_if(wanted && feature_ % kFp8BlockColumns == 0,
             output_.block_scales + feature_ / kFp8BlockColumns + std::int64_t{pair} * blocks,
             Words<1>{bits_of(scale)});
    return reciprocal(scale);
  }

  __device__ __forceinline__ static Words<2> quantize(const Words<4>& values, float inverse) {
    Words<2> codes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const std::uint32_t low = values.word[2 * i];
      const std::uint32_t high = values.word[2 * i + 1];
      codes.word[i] = narrow_to_e4m3(low_value(low) * inverse, high_value(low) * inverse,
                                     low_value(high) * inverse, high_value(high) * inverse);
    }
    return codes;
  }

  // A predicated store, where C++ would branch around the work that feeds it.
  template <int kCount>
  __device__ __forceinline__ static void store_if(bool wanted, void* to,
                                                  const Words<kCount>& from) {
#define MOEFUSE_STORE_IF(operation, ...)                                                        \
  asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.global" operation \
               ";\n}" ::"r"(int{wanted}),                                                       \
               "l"(to), __VA_ARGS__)
    if constexpr (kCount == 1) {
      MOEFUSE_STORE_IF(".b32 [%1], %2", "r"(from.word[0]));
    } else if constexpr (kCount == 2) {
      MOEFUSE_STORE_IF(".v2.b32 [%1], {%2, %3}", "r"(from.word[0]), "r"(from.word[1]));
    } else {
      MOEFUSE_STORE_IF(".v4.b32 [%1], {%2, %3, %4, %5}", "r"(from.word[0]), "r"(from.word[1]),
                       "r"(from.word[2]), "r"(from.word[3]));
    }
#undef MOEFUSE_STORE_IF
  }

  const GemmOutput& output_;
  const int* pairs_;
  bool gated_;
  GemmOutput::Kind kind_;
  bool joint_;
  int barrier_;
  std::uint32_t stage_at_[2];
  int load_at_;
  int token_;
  int feature_;
  bool inside_;
  int row_bytes_;
  std::uint8_t* first_row_;
  float static_inverse_ = 1.0F;
};

}  // namespace moefuse::cuda::hopper
