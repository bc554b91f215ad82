// One grouped GEMM, as every kernel takes it. For every local pair:
//
//   output[pair] = activation(weights[expert] * input[row of the pair] * scales + bias)
//
// A sorted input or output has the pair in its place in TileList::pairs instead.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/routing/tiles.h"
#include "cuda/weights/codecs/policy.h"
#include "formats/activation.h"
#include "formats/route_table.h"

namespace moefuse::cuda {

inline constexpr int kFp8BlockColumns = 128;

struct alignas(8) RowTerms {
  float scale;
  float bias;
};

// What one GEMM keeps for each expert. Each array has one for each half.
struct ExpertScales {
  float scales[2];  // The tensor scale times the gain.
  float gains[2];
  int lossy;  // Not 0: the row does not unpack to the codes and scales that went in.
};

// The halves of a gated matrix are gate and up. Otherwise there is one, listed twice.
struct GemmWeights {
  PolicyId policy = PolicyId::kBf16Rows;
  bool gated = false;
  int experts = 0;
  int features = 0;  // Rows of one half.
  int depth = 0;

  const std::uint8_t* data[2] = {};  // In place: each half. Packed: the chunks.
  std::int64_t expert_stride[2] = {};
  std::int64_t row_stride[2] = {};  // Packed: between units.
  int chunk_bytes = 0;
  ScaleLayout layout;
  float deficit = 1;  // What decoding leaves out besides the gain. Its input has no tensor scale.

  bool has_row_terms = false;
  const ExpertScales* expert_scales = nullptr;  // [experts]
  const RowTerms* row_terms = nullptr;          // [experts, halves, features], or null.
  const float* strip_scales = nullptr;  // Fp8BlockRows: [experts, halves, strips, depth blocks].
  bool splits_scale_blocks = false;     // Some 128 rows from a multiple of 128 differ in scale.

  ActivationKind activation = ActivationKind::kIdentity;
  int expert_strips = 0;  // From one expert's strip scales to the next's.
  const ActivationParams* activation_params = nullptr;  // [experts]

  [[nodiscard]] MOEFUSE_HD int halves() const { return gated ? 2 : 1; }
  [[nodiscard]] MOEFUSE_HD int unit_features() const { return gated ? kStripRows : 2 * kStripRows; }
  [[nodiscard]] MOEFUSE_HD int strips() const { return features / kStripRows; }
  [[nodiscard]] MOEFUSE_HD int units() const { return gated ? strips() : (strips() + 1) / 2; }
  [[nodiscard]] MOEFUSE_HD int depth_blocks() const { return ceil_div(depth, kFp8BlockColumns); }

  // The lookups below take any feature, and read the last one's entry in place of padding.
  [[nodiscard]] MOEFUSE_HD const RowTerms* terms_of(int expert, int half, int feature) const {
    return row_terms + std::int64_t{expert * halves() + half} * features +
           at_most(feature, features - 1);
  }
  [[nodiscard]] MOEFUSE_HD int strip_row(int expert, int half, int strip) const {
    return expert * expert_strips + half * strips() + at_most(strip, strips() - 1);
  }
  [[nodiscard]] MOEFUSE_HD const float* scales_of(int expert, int half, int strip) const {
    return strip_scales + std::int64_t{strip_row(expert, half, strip)} * depth_blocks();
  }
};

inline int input_row_bytes(const GemmWeights& weights) {
  return weights.depth * (has_fp8_operands(weights.policy) ? 1 : 2);
}

// What a GEMM streams for one expert, without its tables.
inline std::int64_t expert_bytes(const GemmWeights& weights) {
  if (is_packed(weights.policy)) return weights.expert_stride[0];
  return std::int64_t{weights.halves()} * weights.features * input_row_bytes(weights);
}

// What an epilogue needs to know of a task's expert.
struct ExpertTerms {
  static constexpr int kWords = 6;

  float scales[2];
  ActivationParams activation;
  float input_scale;  // GemmInput::tensor_scale, or else GemmWeights::deficit.
};

// E4M3 codes if the weights have FP8 operands, and BF16 otherwise.
struct GemmInput {
  const std::uint8_t* rows = nullptr;
  int row_bytes = 0;
  unsigned pairs_per_row = 1;           // The slots of a token for x, and 1 for h.
  const float* block_scales = nullptr;  // Fp8BlockRows: [rows, depth blocks].
  const float* row_scales = nullptr;    // [rows], or null.
  const float* tensor_scale = nullptr;  // One value, or null.
  bool unquantized = false;             // BF16 for FP8 weights, which the kernel quantises itself.
  bool weighted = false;                // The routing weight multiplies the row.
  bool sorted = false;  // Rows and scales are in the sort's order. Only for the wgmma kernel.
};

// [pairs, features]. Only the wgmma kernel writes FP8, or in the sort's order.
struct GemmOutput {
  enum class Kind : std::uint8_t { kBf16, kFp8Static, kFp8Block };

  Kind kind = Kind::kBf16;
  std::uint8_t* rows = nullptr;
  float* block_scales = nullptr;        // kFp8Block: [pairs, ceil(features / 128)].
  const float* static_scale = nullptr;  // kFp8Static.
  bool sorted = false;
};

struct Gemm {
  GemmWeights weights;
  GemmInput input;
  GemmOutput output;
  RouteTable routes;
  TileList tiles;
  unsigned* ticket = nullptr;  // Zero at launch.

  // Only the input is still being written when the kernel starts, so weights can load meanwhile.
  bool routes_are_ready = false;
  // Not 0: it awaits TileList::progress of this many bands, and not the predecessor's end.
  int awaited_bands = 0;
  // Weights that one tile alone reads should be the first to leave L2.
  bool evicts_weights = true;
  // Until the routes exist, L2 fetches this many of the weights' first bytes, on a guess.
  int likely_bytes = 0;

  // With Forms::reads_host, unless null: the row of `weights` that holds each routed expert, or -1
  // for one that is read from `host_weights`, which has them all.
  const int* cached_rows = nullptr;
  GemmWeights host_weights;

  [[nodiscard]] MOEFUSE_HD const GemmWeights& weights_in(bool host) const {
    return host ? host_weights : weights;
  }

  // Where word `index` of ExpertTerms is. An absent input scale has no address.
  [[nodiscard]] MOEFUSE_HD const float* term_address(int expert, int index,
                                                     bool in_host = false) const {
    if (index < 2) return weights_in(in_host).expert_scales[expert].scales + index;
    if (index == 5) return input.tensor_scale;
    return &weights_in(in_host).activation_params[expert].alpha + (index - 2);
  }

  [[nodiscard]] MOEFUSE_HD bool has_row_factors() const {
    return input.row_scales != nullptr || input.weighted;
  }

  // The product of the scales that differ between rows and are the same along one.
  [[nodiscard]] MOEFUSE_HD float row_factor(int pair, int row) const {
    const float factor = input.row_scales == nullptr ? 1.0F : input.row_scales[row];
    const int token = input.sorted ? static_cast<int>(pair / input.pairs_per_row) : row;
    return input.weighted ? factor * routes.weight(token, pair - token * routes.slots()) : factor;
  }
};

// What a launch needs to know of the GPU.
struct GpuLimits {
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  int shared_bytes_per_multiprocessor = 0;

  // The most that each of `blocks` blocks on one multiprocessor can have.
  [[nodiscard]] int shared_bytes_for(int blocks) const {
    constexpr int kReservedByDriver = 1024;
    return std::min(shared_bytes_per_block,
                    shared_bytes_per_multiprocessor / blocks - kReservedByDriver);
  }
};

}  // namespace moefuse::cuda
