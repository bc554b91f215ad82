// What crosses between the back end and the code compiled for one instruction set. Only plain data:
// an inline function emitted by a file built for AVX-512 could be the copy that the linker keeps.
#pragma once

#include <cstdint>

#include "formats/activation.h"
#include "formats/matrix.h"

namespace moefuse::cpu {

// Weights are packed in bands of `vectors` x `lanes` rows, so that each lane is one output and no
// sum crosses lanes. A band is one stream, read from front to back:
//
//   band   = group, group, ..., FP32 multiplier of each row, [FP32 bias of each row]
//   group  = scale of each row, [zero point + 128 of each row], lines, lines, ...
//   lines  = one line for each vector, all of the same columns
//   line   = 4 bytes for each lane: 2 columns of BF16, 4 of byte codes or 8 of four-bit codes
//
// In a lane's 32 bits, even columns fill the low half and odd columns the high half. Byte codes go
// column by column instead, or with `paired` as packing.cpp draws them.
struct Geometry {
  int lanes;
  int vectors;
  bool paired;  // One instruction multiplies two BF16 columns. Inputs are BF16, or else FP32.
};

enum class ScaleKind : std::uint8_t { kNone, kE8M0, kE4M3, kBf16, kFp16, kFp32, kTwoBlocks };

// The scales of a vector of fp8_block rows, which meet at most two blocks.
struct TwoBlocks {
  float first;
  float second;
  std::int64_t lanes_in_first;
};

// Kernels decode E4M3 to 1/256 of its value, as FP16 hardware does. Row multipliers make up for it.
inline constexpr float kE4M3Shortfall = 256.0F;

// The columns that are decoded at once for many tokens, and the group of unscaled formats.
inline constexpr int kSlabColumns = 128;

inline constexpr int kMaxTileTokens = 192;

struct BandFormat {
  Element element;
  ScaleKind scale_kind;
  bool zero_points;
  bool bias;
  int columns;
  int group_columns;  // A power of two.
  int column_offset;  // The first group is this much shorter.
  int header_bytes;   // A group's scales and zero points.
  std::int64_t band_bytes;
};

// Consecutive bands of one expert, times up to kMaxTileTokens inputs.
struct BandTask {
  BandFormat format;
  const std::uint8_t* weights;
  int first_output;
  int end_output;

  int tokens;
  const void* const* inputs;
  const float* input_scales;  // Multiply the sums, before the bias.
  void* const* outputs;
  bool skips_panels;  // Every register tile decodes the weights for itself.

  // A gated band has gate rows in its first vectors, and their up rows in the rest.
  ActivationKind activation;
  ActivationParams params;
  bool gated;
  bool feeds_gemm;  // Results are rounded to BF16. With this they are stored as inputs are.
};

struct BandKernel {
  Geometry geometry;
  void (*run)(const BandTask& task);
};

extern const BandKernel kScalarKernel;
extern const BandKernel kAvx2Kernel;
extern const BandKernel kAvx512Kernel;
extern const BandKernel kAvx512Bf16Kernel;

}  // namespace moefuse::cpu
