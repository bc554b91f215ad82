// Brings block scales from another library's layout into plain rows.
#pragma once

#include <cstdint>

#include "formats/host_device.h"
#include "moefuse/tensor.h"

namespace moefuse::cuda {

// The source keeps words of four bytes together. Its rows come in bands of 32, and those in tiles
// of four bands.
struct GatherScales {
  std::int64_t word_stride = 0;  // All in bytes.
  std::int64_t row_stride = 0;
  std::int64_t band_stride = 0;
  std::int64_t tile_stride = 0;
  std::int64_t row_bytes = 0;
  std::int64_t bytes = 0;  // Of `out`.
  const std::uint8_t* source = nullptr;
  std::uint8_t* out = nullptr;

  MOEFUSE_HD void write(std::int64_t byte) const {
    const std::int64_t row = byte / row_bytes;
    const std::int64_t column = byte % row_bytes;
    out[byte] = source[row / 128 * tile_stride + row / 32 % 4 * band_stride +
                       row % 32 * row_stride + column / 4 * word_stride + column % 4];
  }
};

// Enqueues one kernel that writes every byte.
void gather_scales(const GatherScales& job, int device, Stream stream);

}  // namespace moefuse::cuda
