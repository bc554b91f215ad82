// Sums each token's expert results in FP32, in slot order, and rounds once.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "formats/route_table.h"
#include "formats/shared_rows.h"

namespace moefuse::cuda {

struct Combine {
  RouteTable routes;
  int tokens = 0;
  int hidden = 0;
  bool weighted = true;                // False when the weights have acted on the input.
  const void* expert_rows = nullptr;   // BF16 [pairs, hidden]
  void* out = nullptr;                 // [tokens, hidden]
  DType out_dtype = DType::kBFloat16;  // Or FP16 or FP32.
  SharedRows shared;                   // Added last.
  unsigned* lock = nullptr;            // Unless null, a cache's, to give up after the GEMMs.
};

// Reads the routes before its predecessor has finished.
void combine(const Combine& job, const Queue& queue);

}  // namespace moefuse::cuda
