// What follows from the format table. Code that serves several formats asks here, and states what
// it assumes of them in a static_assert, so that a row that breaks the assumption does not compile.
#pragma once

#include <algorithm>

#include "formats/elements.h"
#include "formats/scalars.h"
#include "moefuse/quantized.h"

namespace moefuse {

template <typename Predicate>
constexpr bool every_format(const Predicate& holds) {
  return std::all_of(kFormats.begin(), kFormats.end(), holds);
}

// The element with the format's dtype and width.
constexpr Element element_of(Format format) {
  const FormatInfo& info = format_info(format);
  int index = 0;
  for (; index < kElementCount; ++index) {
    const ElementInfo element = element_info(static_cast<Element>(index));
    if (element.dtype == info.data_dtype && element.bits == info.bits) break;
  }
  return static_cast<Element>(index);
}

constexpr bool has_row_scales(Format format) {
  return format_info(format).block_columns == FormatInfo::kWholeRow;
}

constexpr bool takes_zero_points(Format format) { return format == Format::kInt4; }

// How many of a row's `columns` share a scale.
constexpr int block_columns_of(Format format, int columns) {
  const int own = format_info(format).block_columns;
  return own > 0 ? own : columns;
}

struct ActFormatInfo {
  std::string_view name;
  Format storage;
};

// The name is empty past the last.
constexpr ActFormatInfo act_format_info(ActFormat format) {
  // clang-format off
  switch (format) {
    case ActFormat::kAuto:      return {"auto",       Format::kBf16};
    case ActFormat::kBf16:      return {"bf16",       Format::kBf16};
    case ActFormat::kFp8Tensor: return {"fp8_tensor", Format::kFp8Tensor};
    case ActFormat::kFp8Token:  return {"fp8_token",  Format::kFp8Channel};
    case ActFormat::kFp8Block:  return {"fp8_block",  Format::kFp8Block};
    case ActFormat::kMxfp8:     return {"mxfp8",      Format::kMxfp8};
    case ActFormat::kNvfp4:     return {"nvfp4",      Format::kNvfp4};
    case ActFormat::kMxfp4:     return {"mxfp4",      Format::kMxfp4};
    case ActFormat::kAdaptive:  return {"adaptive",   Format::kBf16};
  }
  // clang-format on
  return {};
}

inline constexpr auto kActFormats = detail::table_of<ActFormat, act_format_info>();

// storage_format() for a value that is known to be valid.
constexpr Format stored_as(ActFormat format) { return act_format_info(format).storage; }

constexpr bool stores_activations(Format format) {
  return std::any_of(kActFormats.begin(), kActFormats.end(),
                     [=](const ActFormatInfo& info) { return info.storage == format; });
}

// What every back end assumes.
static_assert(every_format([](const FormatInfo& info) {
                return bits_per_element(element_of(info.format)) == info.bits;
              }),
              "a format's dtype and width need a row in formats/elements.h");
static_assert(every_format([](const FormatInfo& info) {
                return info.format == Format::kBf16 || info.bits == 8 || info.bits == 4;
              }),
              "a quantised code is a byte or a nibble, and anything wider is taken for a value");
static_assert(every_format([](const FormatInfo& info) {
                return float_bytes(info.scale_dtype) > 0;
              }),
              "scales are read by load_float()");
static_assert(every_format([](const FormatInfo& info) {
                return info.block_columns <= 0 ||
                       (info.block_columns >= 16 && 128 % info.block_columns == 0);
              }),
              "a block has 16, 32, 64 or 128 columns");
static_assert(every_format([](const FormatInfo& info) {
                return info.block_rows == 1 || info.format == Format::kFp8Block;
              }),
              "only fp8_block's scales span rows");

}  // namespace moefuse
