// How Hopper's copy engine finds a tensor. Reads past an edge give zeros.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace moefuse::cuda {

using Box = std::array<cuuint32_t, 4>;

// With `packed`, elements are words of 8 bytes. Otherwise they are bytes, a box's rows are 128 of
// them, and they arrive as swizzled() lays them out. Sizes go from the innermost axis outwards.
CUtensorMap tensor_map(const void* data, bool packed, const std::array<cuuint64_t, 4>& sizes,
                       const std::array<cuuint64_t, 3>& strides, const Box& box);

// A box is 128 bytes of `box_rows` rows, whose corner is {byte, 0, row, 0}.
CUtensorMap row_map(const void* rows, std::int64_t count, int row_bytes, int box_rows);

}  // namespace moefuse::cuda
