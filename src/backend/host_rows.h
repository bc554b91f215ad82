// Row-by-row steps that the host's back ends and quantisers share.
#pragma once

#include <cstdint>
#include <span>

#include "backend/backend.h"

namespace moefuse {

// The values of a row from column `first`, which is a multiple of 16.
void read_values(const Matrix& matrix, int expert, int row, int first, std::span<float> values);

// Rounds activations to BF16 and quantises them to `format`, leaving code * block scale in their
// place. `static_scale` is the multiplier of fp8_tensor and nvfp4, which the caller still applies.
void quantize_in_place(std::span<float> row, ActFormat format, float static_scale);

// Writes values to `out`, which is BF16, FP16 or FP32, from element `first`.
void write_values(std::span<const float> values, void* out, DType dtype, std::int64_t first);

// A pass's local pairs in order of expert, and in their own order within one.
struct PairsByExpert {
  std::span<int> starts;  // [stored experts + 1], into `pairs`.
  std::span<int> pairs;   // Room for every pair.

  void sort(const RouteTable& routes, int tokens) const;
};

}  // namespace moefuse
