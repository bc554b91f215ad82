// Any x86-64 processor, one row at a time.
#include "cpu/isa/float_operands.h"
#include "cpu/isa/multiply.h"

namespace moefuse::cpu {
namespace {

struct Scalar : Vectors<1> {
  static constexpr int kVectors = 4;
  static constexpr int kTileTokens = 2;
  static constexpr int kResidentTokens = 1;
  static constexpr int kShortGroupTokens = 2;
  static constexpr int kStreamTokens = 2;

  static Floats fma(Floats left, Floats right, Floats addend) { return left * right + addend; }
  static Words load_bytes(const std::uint8_t* from) { return Words{*from}; }
  static Words load_halves(const std::uint8_t* from) { return Words{load<std::uint16_t>(from)}; }
  static void store_halves(std::uint16_t* to, Words halves) { *to = halves[0]; }

  static Floats load_fp16(const std::uint8_t* from) {
    return Floats{decode_fp16(load<std::uint16_t>(from))};
  }

  static Floats load_e4m3(const std::uint8_t* from) {
    return Floats{decode_e4m3(*from) / kE4M3Shortfall};
  }

  template <Element kElement>
  static Floats decode_nibble(Words words, int position) {
    if constexpr (kElement == Element::kInt4) return signed_nibble<Scalar>(words, position);
    return Floats{kE2M1Values[(words[0] >> position) & 0xFU]};
  }
};

}  // namespace

const BandKernel kScalarKernel = kKernelFor<FloatOperands<Scalar>>;

}  // namespace moefuse::cpu
