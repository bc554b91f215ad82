// Turns the rows of x or h into the operand that a GEMM reads.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "cuda/weights/codecs/chunk.h"
#include "formats/matrix.h"
#include "formats/route_table.h"

namespace moefuse::cuda {

// Ready tokens were written before the predecessor started, and are staged beside it.
enum class RowRole : std::uint8_t { kNone, kTokens, kReadyTokens, kPairs };

struct StageRows {
  // Values (rounded to BF16 first, then quantised to `format`), or codes already in `format`.
  Matrix source;
  ActFormat format = ActFormat::kBf16;
  // The static multiplier of fp8_tensor and nvfp4, on the device. Codes bring their own instead.
  const float* static_scale = nullptr;

  // With `scales`, from values to fp8_*: `out` takes E4M3 codes [rows, columns], and `scales`
  // takes every multiplier as FP32 [rows, ceil(columns / 128)] for fp8_block, or else [rows].
  // Without: `out` takes BF16 [rows, columns] holding code * block scale, which is exact except for
  // fp8_token and fp8_block; the GEMM applies the static or tensor scale. It may alias BF16 values.
  void* out = nullptr;
  float* scales = nullptr;
  ColumnOrder order;  // Of fp8_token codes.

  // Rows without a local expert need be neither read nor written.
  RowRole role = RowRole::kNone;
  RouteTable routes;
  const int* sorted_rows = nullptr;  // If the pairs are sorted, how many are local.
};

// One kernel, which for kTokens releases its successor only once its predecessor has ended.
void stage_rows(const StageRows& job, const Queue& queue);

}  // namespace moefuse::cuda
