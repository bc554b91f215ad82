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
  // The kernel multiplies whole matrices, with the groups' scales folded into the weights. A task's
  // inputs are then evenly spaced and padded with zeros to whole cache lines, and kMatrixRows more
  // rows, of any content, follow them.
  bool matrices = false;
};

enum class ScaleKind : std::uint8_t { kNone, kE8M0, kE4M3, kBf16, kFp16, kFp32, kTwoBlocks };

// The scales of a vector of fp8_block rows, which meet at most two blocks.
struct TwoBlocks {
  float first;
  float second;
  std::int64_t lanes_in_first;
};

// Kernels decode E4M3 to 1/256 of its value, as FP16 hardware does. Row multipliers make up for it.
// Matrices take E4M3 codes in full, or small weights would underflow.
inline constexpr float kE4M3Shortfall = 256.0F;

// The columns that are decoded at once for many tokens, and the group of unscaled formats.
inline constexpr int kSlabColumns = 128;

inline constexpr int kMaxTileTokens = 192;

// The most rows that a kernel which reads whole matrices takes at once.
inline constexpr int kMatrixRows = 16;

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

inline constexpr int kMaxRank = 128;

// What is added to one token's projections: B * low + delta.
struct TokenAdapter {
  const std::uint16_t* b;      // BF16 [rows, rank], or null.
  const float* low;            // [rank]
  const std::uint16_t* delta;  // BF16 [rows], or null.
};

struct BandAdapters {
  const TokenAdapter* tokens;  // Null: the pass has no adapters.
  int rank;
  // Output n has row first_rows[0] + n * row_step. Its up row counts from first_rows[1].
  int first_rows[2];
  int row_step;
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
  std::int64_t input_stride;  // In bytes, for a kernel that reads matrices.
  void* const* outputs;
  BandAdapters adapters;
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
  // out = BF16 matrix * one input. Rows and columns are multiples of 16.
  void (*multiply_rows)(const std::uint16_t* matrix, int rows, int columns, const void* input,
                        float* out);
};

extern const BandKernel kScalarKernel;
extern const BandKernel kAvx2Kernel;
extern const BandKernel kAvx512Kernel;
extern const BandKernel kAvx512Bf16Kernel;
extern const BandKernel kAmxKernel;

}  // namespace moefuse::cpu
