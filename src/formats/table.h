// What the back ends need from the format table.
#pragma once

#include "moefuse/quantized.h"

namespace moefuse {

// storage_format() for a value that is known to be valid.
constexpr Format stored_as(ActFormat format) {
  constexpr std::array kStorage = {Format::kBf16,       Format::kBf16,     Format::kFp8Tensor,
                                   Format::kFp8Channel, Format::kFp8Block, Format::kMxfp8,
                                   Format::kNvfp4,      Format::kMxfp4};
  return kStorage.at(static_cast<std::size_t>(format));
}

// How many of a row's `columns` share a scale.
constexpr int block_columns_of(Format format, int columns) {
  const int own = format_info(format).block_columns;
  return own > 0 ? own : columns;
}

}  // namespace moefuse
