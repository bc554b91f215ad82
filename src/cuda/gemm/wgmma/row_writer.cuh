// A thread's stores of eight features of output rows, which it quantises if GEMM2 reads FP8.
#pragma once

#include "cuda/gemm/wgmma/pipeline.cuh"

namespace moefuse::cuda::wgmma {

template <typename Policy>
class RowWriter {
 public:
  __device__ __forceinline__ RowWriter(const Gemm& gemm, GemmOutput::Kind kind, int feature)
      : output_(gemm.output),
        kind_(kind),
        feature_(feature),
        inside_(feature < gemm.weights.features) {
    const int element_bytes = kind == GemmOutput::Kind::kBf16 ? 2 : 1;
    row_bytes_ = gemm.weights.features * element_bytes;
    first_row_ = output_.rows + feature * element_bytes;
    if (!BlockScaled<Policy> && kind == GemmOutput::Kind::kFp8Static) {
      static_inverse_ = reciprocal(*output_.static_scale);
    }
  }

  // `values` are BF16. The whole warp calls it, and rows whose target is negative are left out.
  __device__ __forceinline__ void store(const Words<4>& values, int target) const {
    const bool wanted = inside_ && target >= 0;
    std::uint8_t* to = first_row_ + std::int64_t{target} * row_bytes_;
    if (kind_ == GemmOutput::Kind::kBf16) {
      store_if(wanted, to, values);
    } else {
      const float inverse =
          BlockScaled<Policy> ? inverse_scale(values, target, wanted) : static_inverse_;
      store_if(wanted, to, quantize(values, inverse));
    }
  }

 private:
  __device__ __forceinline__ static float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
  }

  // Sixteen lanes hold a scale block of 128 features. Stores its scale, and returns the inverse.
  __device__ __forceinline__ float inverse_scale(const Words<4>& values, int target,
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
    const int scales = ceil_div(row_bytes_, kFp8BlockColumns);
    store_if(wanted && feature_ % kFp8BlockColumns == 0,
             output_.block_scales + feature_ / kFp8BlockColumns + std::int64_t{target} * scales,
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
  GemmOutput::Kind kind_;
  int feature_;
  bool inside_;
  int row_bytes_;
  std::uint8_t* first_row_;
  float static_inverse_ = 1.0F;
};

}  // namespace moefuse::cuda::wgmma
