// Completes an instruction set that has no BF16 dot product: one step is one FP32 column.
#pragma once

#include "cpu/isa/vectors.h"
#include "formats/matrix.h"

namespace moefuse::cpu {
namespace {

template <typename Base>
struct FloatOperands : Base {
  using Input = float;
  using Operand = typename Base::Floats;
  static constexpr int kStepColumns = 1;

  static Operand broadcast(const Input* input) { return splat<Base>(*input); }

  static Operand ones() { return splat<Base>(1.0F); }

  static Operand dot(Operand sums, Operand weights, Operand inputs) {
    return Base::fma(weights, inputs, sums);
  }

  // The weights of one of the line's steps.
  template <Element kElement>
  static Operand decode(const std::uint8_t* line, int step) {
    if constexpr (kElement == Element::kE4M3) {
      return Base::load_e4m3(line + step * Base::kLanes);
    } else if constexpr (kElement == Element::kBf16) {
      const auto words = load<typename Base::Words>(line);
      return same_bits<Operand>(step == 0 ? words << 16 : words & 0xFFFF0000U);
    } else {
      static_assert(kElement == Element::kE2M1 || kElement == Element::kInt4,
                    "this element needs a decoder");
      const auto words = load<typename Base::Words>(line);
      return Base::template decode_nibble<kElement>(words, step / 2 * 4 + step % 2 * 16);
    }
  }
};

// The INT4 code at bit `position` of each word.
template <typename Isa>
typename Isa::Floats signed_nibble(typename Isa::Words words, int position) {
  const auto codes = same_bits<typename Isa::Ints>(words << (28 - position)) >> 28;
  return __builtin_convertvector(codes, typename Isa::Floats);
}

}  // namespace
}  // namespace moefuse::cpu
