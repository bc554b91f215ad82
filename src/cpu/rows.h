#pragma once

#include <cstddef>

#include "backend/arena.h"

namespace moefuse::cpu {

// A [rows, columns] array of BF16 or FP32.
struct Rows {
  std::byte* data = nullptr;
  std::size_t stride = 0;

  void* operator[](std::size_t row) const { return data + row * stride; }
};

inline Rows take_rows(Arena& arena, std::size_t count, std::size_t row_bytes) {
  // An odd number of cache lines, so that a tile's rows fall in different cache sets.
  const std::size_t stride = (ceil_div<std::size_t>(row_bytes, 64) | 1U) * 64;
  return {arena.take<std::byte>(count * stride), stride};
}

}  // namespace moefuse::cpu
