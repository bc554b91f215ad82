// Vectors of one instruction set, and the arithmetic that needs no instruction of its own.
// Everything in this folder has internal linkage, because each file is built with its own flags.
#pragma once

#include <cstdint>
#include <cstring>

namespace moefuse::cpu {
namespace {

constexpr float kE2M1Values[16] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                   -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
constexpr float kInt4Values[16] = {0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1};

// A sign-extended E4M3 byte, shifted left by 7 and masked with this, is the FP16 of 1/256 of its
// value, subnormals included: s eeee mmm becomes s 0eeee mmm0000000.
constexpr std::int16_t kE4M3AsFp16 = ~0x4000;

template <int kCount>
struct Vectors {
  static constexpr int kLanes = kCount;
  // NOLINTBEGIN(modernize-use-using): GCC drops a dependent vector_size from an alias.
  typedef float Floats __attribute__((vector_size(4 * kCount)));
  typedef std::uint32_t Words __attribute__((vector_size(4 * kCount)));
  typedef std::int32_t Ints __attribute__((vector_size(4 * kCount)));
  // NOLINTEND(modernize-use-using)
};

// One value for each row of a band.
template <typename Isa>
struct BandRow {
  typename Isa::Floats vectors[Isa::kVectors];
};

template <typename T>
T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <typename To, typename From>
To same_bits(From value) {
  return __builtin_bit_cast(To, value);
}

template <typename Isa>
typename Isa::Floats splat(float value) {
  return value - typename Isa::Floats{};
}

// Rounds to nearest even, leaving the BF16 in the high half of each word.
template <typename Isa>
typename Isa::Words round_to_high_half(typename Isa::Floats values) {
  using Words = typename Isa::Words;
  const auto bits = same_bits<Words>(values);
  const Words rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) & 0xFFFF0000U;
  return (bits & 0x7FFFFFFFU) > 0x7F800000U ? Words{} + 0x7FC00000U : rounded;
}

// The `Real` with which formats/activation.h works on whole vectors.
template <typename Isa>
struct Reals {
  using Floats = typename Isa::Floats;
  Floats lanes;

  Reals(Floats values) : lanes(values) {}
  Reals(double value) : lanes(splat<Isa>(static_cast<float>(value))) {}

  friend Reals operator+(Reals left, Reals right) { return left.lanes + right.lanes; }
  friend Reals operator-(Reals left, Reals right) { return left.lanes - right.lanes; }
  friend Reals operator*(Reals left, Reals right) { return left.lanes * right.lanes; }
  friend Reals operator/(Reals left, Reals right) { return left.lanes / right.lanes; }
  friend Reals operator-(Reals value) { return -value.lanes; }

  friend Reals at_most(Reals value, Reals bound) {
    return value.lanes > bound.lanes ? bound.lanes : value.lanes;
  }

  friend Reals at_least(Reals value, Reals bound) {
    return value.lanes < bound.lanes ? bound.lanes : value.lanes;
  }

  // The first coefficient belongs to the highest power.
  template <typename... Rest>
  [[nodiscard]] Reals polynomial(Reals highest, Rest... rest) const {
    ((highest = Isa::fma(highest.lanes, lanes, Reals(rest).lanes)), ...);
    return highest;
  }

  // exp(v) = 2^n exp(r) with |r| <= ln(2) / 2. It overflows to infinity from v = 88.4.
  friend Reals exponential(Reals value) {
    constexpr double kRounder = 0x1.8p23 + 127;  // Leaves n, with FP32's bias, in the low bits.
    value = at_most(at_least(value, -87.0), 89.0);
    const Reals shifted = value * 1.4426950408889634 + kRounder;
    const Reals power = shifted - kRounder;
    const Reals rest = value - power * 0.693359375 + power * 2.12194440054691e-4;
    const auto scale = same_bits<Floats>(same_bits<typename Isa::Words>(shifted.lanes) << 23);
    return rest.polynomial(1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1.0, 1.0) * scale;
  }

  // Of a positive v = 2^n m with m within sqrt(2) of 1, where log(m) = 2 atanh((m - 1) / (m + 1)).
  friend Reals logarithm(Reals value) {
    constexpr std::int32_t kRootOfHalf = 0x3F3504F3;
    const auto bits = same_bits<typename Isa::Ints>(at_least(value, 0x1p-126).lanes) - kRootOfHalf;
    const Reals power = __builtin_convertvector(bits >> 23, Floats);
    const Reals rest = same_bits<Floats>((bits & 0x7FFFFF) + kRootOfHalf);
    const Reals z = (rest - 1.0) / (rest + 1.0);
    return power * 0.6931471805599453 + z * (z * z).polynomial(2.0 / 7, 2.0 / 5, 2.0 / 3, 2.0);
  }

  friend Reals fading_power(Reals value, Reals numerator) {
    const Reals log = logarithm(value);
    const Reals power = exponential(log * numerator / (exponential(0.5 * log) + 1.0));
    return value.lanes > 0.0F ? power.lanes : value.lanes;
  }

  friend Reals sigmoid(Reals value) { return 1.0 / (1.0 + exponential(-value)); }

  friend Reals tanh(Reals value) {
    const Reals square = value * value;
    const Reals near_zero = value * square.polynomial(-17.0 / 315, 2.0 / 15, -1.0 / 3, 1.0);
    return square.lanes < 0.04F ? near_zero.lanes : (2.0 * sigmoid(2.0 * value) - 1.0).lanes;
  }

  // The normal tail by Abramowitz and Stegun's formula 26.2.17, to within 1e-7.
  friend Reals gelu(Reals value) {
    const Reals ratio = 1.0 / (1.0 + 0.2316419 * at_least(value, -value));
    const Reals series =
        ratio.polynomial(1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530, 0.0);
    const Reals tail = 0.3989422804014327 * series / exponential(0.5 * value * value);
    return value * (value.lanes < 0.0F ? tail.lanes : (1.0 - tail).lanes);
  }
};

}  // namespace
}  // namespace moefuse::cpu
