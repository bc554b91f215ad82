// Copies each token's row and scales to the sorted rows of its local pairs.
#pragma once

#include <cstdint>

#include "cuda/runtime/launch.cuh"
#include "formats/route_table.h"

namespace moefuse::cuda {

struct SpreadRows {
  RouteTable routes;
  int tokens = 0;
  const int* places = nullptr;  // Sort::places.
  const std::uint8_t* rows = nullptr;
  int row_bytes = 0;
  std::uint8_t* sorted_rows = nullptr;
  const float* scales = nullptr;
  int row_scales = 0;  // How many a row has.
  float* sorted_scales = nullptr;
};

// One kernel, which releases its successor only once its predecessor has ended.
void spread_rows(const SpreadRows& job, const Queue& queue);

}  // namespace moefuse::cuda
