// Loads for kernels whose time is their latency. None branches or waits for its data, so a thread
// can have them all in flight at once.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/ptx.cuh"
#include "cuda/weights/codecs/bf16x2.h"

namespace moefuse::cuda {

// Makes the compiler work a value out here, ahead of the wait that follows.
template <typename T>
__device__ __forceinline__ void settle(T*& pointer) {
  asm volatile("" : "+l"(pointer));
}

// Asks for the start of a range that is aligned to 16 bytes. The predecessor may still be writing
// it, but a prefetch is never wrong.
__device__ __forceinline__ void prefetch_range(const void* start, int bytes) {
  prefetch_bulk(start, min(bytes, 1 << 15));
}

__device__ __forceinline__ uint4 load_or_zeros(const std::uint8_t* from, bool wanted) {
  uint4 words{};
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %5, 0;\n"
      "@wanted ld.global.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
      : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
      : "l"(from), "r"(int{wanted}));
  return words;
}

__device__ __forceinline__ float decode_float(std::uint32_t bits, DType dtype) {
  const float half = fp16_value(bits, 0);
  const float wide = float_from_bits(bits << (dtype == DType::kBFloat16 ? 16 : 0));
  return dtype == DType::kFloat16 ? half : wide;
}

// One element of any dtype, in three steps. It is zero if `data` is null or it is not `wanted`.
class Element {
 public:
  __device__ __forceinline__ Element(const void* data, DType dtype, std::int64_t index, bool wanted)
      : bytes_(data != nullptr && wanted ? float_bytes(dtype) : 0),
        from_(static_cast<const std::uint8_t*>(data) + index * bytes_),
        dtype_(dtype) {
    if (bytes_ > 0) prefetch_to_l2(from_);
  }

  __device__ __forceinline__ void load() {
    asm volatile(
        "{\n.reg .pred two, four;\nsetp.eq.b32 two, %3, 2;\nsetp.eq.b32 four, %3, 4;\n"
        "@two ld.global.u16 %0, [%2];\n@four ld.global.u32 %1, [%2];\n}"
        : "+r"(half_), "+r"(word_)
        : "l"(from_), "r"(bytes_));
  }

  [[nodiscard]] __device__ __forceinline__ float value() const {
    return decode_float(half_ | word_, dtype_);
  }

 private:
  int bytes_;
  const std::uint8_t* from_;
  DType dtype_;
  std::uint32_t half_ = 0;  // Loads into one register would wait for each other.
  std::uint32_t word_ = 0;
};

// Eight values that are BF16 already.
struct Narrow {
  uint4 words;

  __device__ __forceinline__ static int bytes(DType /*dtype*/) { return 2; }
  __device__ __forceinline__ static int terms(DType /*dtype*/) { return 1; }

  __device__ __forceinline__ void load(const std::uint8_t* from, DType /*dtype*/, bool wanted) {
    words = load_or_zeros(from, wanted);
  }

  __device__ __forceinline__ float value(DType /*dtype*/, int i) const {
    const std::uint32_t pairs[] = {words.x, words.y, words.z, words.w};
    return i % 2 == 0 ? low_value(pairs[i / 2]) : high_value(pairs[i / 2]);
  }

  __device__ __forceinline__ uint4 term(DType /*dtype*/, int /*index*/) const { return words; }
};

// Eight values of any dtype. FP16 and FP32 are two or three BF16 terms, whose products are exact.
struct Wide {
  uint4 words[2];

  __device__ __forceinline__ static int bytes(DType dtype) { return float_bytes(dtype); }
  __device__ __forceinline__ static int terms(DType dtype) {
    return dtype == DType::kBFloat16 ? 1 : dtype == DType::kFloat16 ? 2 : 3;
  }

  __device__ __forceinline__ void load(const std::uint8_t* from, DType dtype, bool wanted) {
    words[0] = load_or_zeros(from, wanted);
    words[1] = load_or_zeros(from + 16, wanted && dtype == DType::kFloat32);
  }

  __device__ __forceinline__ float value(DType dtype, int i) const {
    const std::uint32_t bits[] = {words[0].x, words[0].y, words[0].z, words[0].w,
                                  words[1].x, words[1].y, words[1].z, words[1].w};
    if (dtype == DType::kFloat32) return float_from_bits(bits[i]);
    return dtype == DType::kFloat16 ? fp16_value(bits[i / 2], i % 2)
                                    : Narrow{words[0]}.value(dtype, i);
  }

  // A term is the top half of what the earlier ones leave.
  __device__ __forceinline__ uint4 term(DType dtype, int index) const {
    if (dtype == DType::kBFloat16) return words[0];
    std::uint32_t rest[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float left = value(dtype, i);
      if (index > 0) left -= high_value(bits_of(left));
      if (index > 1) left -= high_value(bits_of(left));
      rest[i] = bits_of(left);
    }
    const auto tops = [&](int i) { return __byte_perm(rest[i], rest[i + 1], 0x7632); };
    return {tops(0), tops(2), tops(4), tops(6)};
  }
};

}  // namespace moefuse::cuda
