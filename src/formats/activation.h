// The activation formulas, once, for every back end.
#pragma once

#include <cmath>
#include <type_traits>

#include "formats/host_device.h"
#include "moefuse/options.h"

namespace moefuse {

// One expert's constants, with the activation's defaults filled in. No clamp is an infinite limit.
struct ActivationParams {
  float alpha;
  float beta;
  float limit;
};

MOEFUSE_HD constexpr bool is_gated(ActivationKind kind) {
  return kind < ActivationKind::kRelu2 || kind == ActivationKind::kPowlu;
}

// Unlike fmin and fmax, these two keep a NaN value.
template <typename Real>
MOEFUSE_HD Real at_most(Real value, Real bound) {
  return value > bound ? bound : value;
}

template <typename Real>
MOEFUSE_HD Real at_least(Real value, Real bound) {
  return value < bound ? bound : value;
}

template <typename Real>
MOEFUSE_HD Real sigmoid(Real value) {
  return 1 / (1 + std::exp(-value));
}

template <typename Real>
MOEFUSE_HD Real tanh_of(Real value, Real divisor) {
  using std::tanh;  // The CPU's vectors bring their own.
  return tanh(value / divisor);
}

// v ^ (numerator / (sqrt(v) + 1)) for a positive v, and any other v itself.
template <typename Real>
MOEFUSE_HD Real fading_power(Real value, Real numerator) {
  return value > 0 ? std::exp(std::log(value) * numerator / (std::sqrt(value) + 1)) : value;
}

#ifdef __CUDA_ARCH__
// The same in one instruction each, or two for the sigmoid's exponential and reciprocal.
MOEFUSE_HD float at_most(float value, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}

MOEFUSE_HD float at_least(float value, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}

MOEFUSE_HD float sigmoid(float value) {
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(value * -1.44269504F));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(1.0F + value));
  return value;
}

// An IEEE division is a subroutine call, and a call serialises a kernel's wgmma. The series serves
// where the sigmoid would cancel.
MOEFUSE_HD float tanh_of(float value, float divisor) {
  value *= __fdividef(1.0F, divisor);
  const float square = value * value;
  const float series =
      fmaf(fmaf(fmaf(-17.0F / 315, square, 2.0F / 15), square, -1.0F / 3), square, 1.0F);
  return square < 0.04F ? value * series : fmaf(2.0F, sigmoid(2 * value), -1.0F);
}

MOEFUSE_HD float fading_power(float value, float numerator) {
  float share = 0;
  float power = 0;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(value));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1.0F + share));
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value));
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(power * share * numerator));
  return value > 0 ? power : value;
}
#endif

template <typename Real>
MOEFUSE_HD Real gelu(Real value) {
  return value * Real(0.5) * (1 + std::erf(value * Real(0.70710678118654752)));
}

// Activations that are not gated read `gate` alone.
template <ActivationKind kKind, typename Real>
MOEFUSE_HD Real activate(Real gate, Real up, const ActivationParams& params) {
  const Real alpha = params.alpha;
  const Real beta = params.beta;
  const Real limit = params.limit;
  [[maybe_unused]] const Real low_gate = at_most(gate, limit);
  [[maybe_unused]] const Real low_up = at_least(at_most(up, limit), -limit);
  if constexpr (kKind == ActivationKind::kSwiglu) {
    return low_gate * sigmoid(alpha * low_gate) * (low_up + beta);
  } else if constexpr (kKind == ActivationKind::kGeglu) {
    return gelu(gate) * up;
  } else if constexpr (kKind == ActivationKind::kGegluTanh) {
    // (1 + tanh(v)) / 2 is sigmoid(2v), and the constant is 2 sqrt(2 / pi).
    const Real cubic = gate + Real(0.044715) * gate * gate * gate;
    return gate * sigmoid(Real(1.5957691216057307) * cubic) * up;
  } else if constexpr (kKind == ActivationKind::kSwigluStep) {
    return at_most(gate * sigmoid(gate), limit) * low_up;
  } else if constexpr (kKind == ActivationKind::kSitu) {
    return alpha * tanh_of(low_gate, alpha) * sigmoid(low_gate) * beta * tanh_of(low_up, beta);
  } else if constexpr (kKind == ActivationKind::kRelu2) {
    return at_least(gate, Real(0)) * at_least(gate, Real(0));
  } else if constexpr (kKind == ActivationKind::kRelu) {
    return at_least(gate, Real(0));
  } else if constexpr (kKind == ActivationKind::kGelu) {
    return gelu(gate);
  } else if constexpr (kKind == ActivationKind::kSilu) {
    return gate * sigmoid(gate);
  } else if constexpr (kKind == ActivationKind::kClampedRelu2) {
    const Real bounded = limit * tanh_of(at_least(gate, Real(0)), limit);
    return bounded * bounded;
  } else if constexpr (kKind == ActivationKind::kPowlu) {
    return at_most(fading_power(gate, alpha) * sigmoid(gate), limit) * low_up;
  } else {
    return gate;
  }
}

// Calls `body` with `kind` as a std::integral_constant, so that a loop inside it has no branch.
template <ActivationKind kLast = ActivationKind::kPowlu, typename Body>
MOEFUSE_HD void with_activation(ActivationKind kind, const Body& body) {
  if (kind == kLast) {
    body(std::integral_constant<ActivationKind, kLast>{});
  } else if constexpr (kLast != ActivationKind::kSwiglu) {
    with_activation<static_cast<ActivationKind>(static_cast<int>(kLast) - 1)>(kind, body);
  }
}

}  // namespace moefuse
