// The table of element types, and what their bits mean.
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/scalars.h"

namespace moefuse {

// What one element is. FP16 and FP32 are never a weight's.
enum class Element : std::uint8_t { kBf16, kFp16, kFp32, kE4M3, kE2M1, kInt4 };

struct ElementInfo {
  int bits;
  DType dtype;      // Of a tensor that holds them.
  bool is_integer;  // In two's complement. The others have a sign bit.
};

MOEFUSE_HD constexpr ElementInfo element_info(Element element) {
  // clang-format off
  switch (element) {
    case Element::kBf16: return {16, DType::kBFloat16,     false};
    case Element::kFp16: return {16, DType::kFloat16,      false};
    case Element::kFp32: return {32, DType::kFloat32,      false};
    case Element::kE4M3: return { 8, DType::kFloat8E4M3,   false};
    case Element::kE2M1: return { 4, DType::kFloat4E2M1x2, false};
    case Element::kInt4: return { 4, DType::kUInt8,        true};
  }
  // clang-format on
  return {};
}

inline constexpr int kElementCount = [] {
  int count = 0;
  while (element_info(static_cast<Element>(count)).bits != 0) ++count;
  return count;
}();

// Six bits for each element. Every address of a row needs a width, and a GPU branches on a switch.
inline constexpr std::uint64_t kElementWidths = [] {
  static_assert(6 * kElementCount <= 64);
  std::uint64_t widths = 0;
  for (int i = kElementCount - 1; i >= 0; --i) {
    widths = widths << 6 | element_info(static_cast<Element>(i)).bits;
  }
  return widths;
}();

MOEFUSE_HD constexpr int bits_per_element(Element element) {
  return static_cast<int>(kElementWidths >> (6 * static_cast<int>(element)) & 63);
}

// The stored bits of a four-bit element: even columns are low nibbles.
MOEFUSE_HD std::uint8_t nibble_at(const std::uint8_t* row, int column) {
  return (row[column / 2] >> (column % 2 * 4)) & 0xF;
}

// Only integers have a zero point.
MOEFUSE_HD float decode_element(Element element, const std::uint8_t* row, int column,
                                int zero_point = 0) {
  switch (element) {
    case Element::kBf16:
      return load_float(row, DType::kBFloat16, column);
    case Element::kFp16:
      return load_float(row, DType::kFloat16, column);
    case Element::kFp32:
      return load_float(row, DType::kFloat32, column);
    case Element::kE4M3:
      return decode_e4m3(row[column]);
    case Element::kE2M1:
      return decode_e2m1(nibble_at(row, column));
    case Element::kInt4:
      return static_cast<float>(decode_int4(nibble_at(row, column)) - zero_point);
  }
  __builtin_unreachable();
}

// Calls `body` with `value` as a std::integral_constant, and compiles it for all `kCount` values.
template <int kCount, typename Enum, typename Body>
void with_enumerator(Enum value, const Body& body) {
  constexpr auto kLast = static_cast<Enum>(kCount - 1);
  if (value == kLast) {
    body(std::integral_constant<Enum, kLast>{});
  } else if constexpr (kCount > 1) {
    with_enumerator<kCount - 1>(value, body);
  }
}

template <typename Body>
void with_element(Element element, const Body& body) {
  with_enumerator<kElementCount>(element, body);
}

}  // namespace moefuse
