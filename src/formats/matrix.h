// One validated view of quantised data, whatever its format, for the host and the device.
#pragma once

#include <cstdint>

#include "formats/elements.h"
#include "formats/scalars.h"
#include "moefuse/options.h"

namespace moefuse {

// `rows` of the rows of a dense [experts, stored_rows, columns] tensor: the gate, up or down
// projection of every local expert, or (with one expert) the tokens of a pass.
//
//   value = (code - zero_point) * block_scale * tensor_scale
struct Matrix {
  Element element = Element::kBf16;
  int experts = 0;
  int rows = 0;
  int columns = 0;
  const std::uint8_t* data = nullptr;

  // Row r of the view is stored row first_row + r * row_step.
  int stored_rows = 0;
  int first_row = 0;
  int row_step = 1;

  // [experts, scale_rows, scale_columns], or null. Exponent-only scales say kFloat8E8M0 here even
  // if they arrived as bytes. The offsets place stored element (0, 0) inside its scale block.
  const void* scale = nullptr;
  DType scale_dtype = DType::kFloat32;
  int scale_rows = 0;
  int scale_columns = 0;
  int block_rows = 1;
  int block_columns = 1;
  int row_offset = 0;
  int column_offset = 0;

  const std::int8_t* zero_point = nullptr;  // Shaped like `scale`, or null.
  const float* tensor_scale = nullptr;      // [experts], or null.

  [[nodiscard]] MOEFUSE_HD int stored_row(int row) const { return first_row + row * row_step; }

  [[nodiscard]] MOEFUSE_HD std::int64_t row_bytes() const {
    return std::int64_t{columns} * bits_per_element(element) / 8;
  }

  [[nodiscard]] MOEFUSE_HD const std::uint8_t* row_data(int expert, int row) const {
    return data + (std::int64_t{expert} * stored_rows + stored_row(row)) * row_bytes();
  }

  [[nodiscard]] MOEFUSE_HD std::int64_t scale_index(int expert, int row, int column) const {
    const int scale_row = (stored_row(row) + row_offset) / block_rows;
    return (std::int64_t{expert} * scale_rows + scale_row) * scale_columns +
           (column + column_offset) / block_columns;
  }

  [[nodiscard]] MOEFUSE_HD float block_scale(int expert, int row, int column) const {
    if (scale == nullptr) return 1.0F;
    return load_float(scale, scale_dtype, scale_index(expert, row, column));
  }

  [[nodiscard]] MOEFUSE_HD float expert_scale(int expert) const {
    return tensor_scale == nullptr ? 1.0F : tensor_scale[expert];
  }

  // The element less its zero point, before any scale.
  [[nodiscard]] MOEFUSE_HD float code(int expert, int row, int column) const {
    const bool shifted = element_info(element).is_integer && zero_point != nullptr;
    return decode_element(element, row_data(expert, row), column,
                          shifted ? zero_point[scale_index(expert, row, column)] : 0);
  }

  [[nodiscard]] MOEFUSE_HD float value(int expert, int row, int column) const {
    return code(expert, row, column) * block_scale(expert, row, column) * expert_scale(expert);
  }
};

// One projection of every local expert.
struct Projection {
  Format format = Format::kBf16;
  Matrix weights;
  Matrix bias;  // [experts, rows, 1]; its `data` is null when there is none.
};

}  // namespace moefuse
