// The kernels that add LoRA adapters to a pass. They stand beside the GEMMs, which know nothing of
// adapters:
//
//   [keys  sort]  GEMM1 gives z  activate: z and the adapter give h  GEMM2  expand: adds to y
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/runtime/launch.cuh"
#include "formats/adapters.h"

namespace moefuse::cuda {

inline constexpr int kAdapterTileRows = 32;
// A block activates this many features. Their shares of A2 * h are added in order, whatever the
// pass.
inline constexpr int kAdapterChunk = 1024;

// W1 * x in BF16, without the weights' scales and biases.
struct RawSums {
  std::uint16_t* data = nullptr;
  std::int64_t row_stride = 0;
  std::int64_t half_stride = 0;  // From gate to up.
  int strip_stride = kStripRows;
};

struct AdapterWork {
  AdapterJob job;
  RouteTable routes;  // To the rows of the weights. It decides which pairs are in this launch.
  RouteTable stored;  // To the adapters' experts.
  int pairs = 0;
  int hidden = 0;
  int chunks = 0;  // Of h's features.
  // A tile has one expert, and mostly one adapter. Without entries, each pair is a tile.
  TileList tiles;
  float* shrunk_h = nullptr;  // [pairs, chunks, W2's rank]
};

struct Activate {
  GemmWeights weights;  // W1, for its scales, biases and activation.
  const std::uint16_t* x = nullptr;
  bool weighted = false;
  RawSums z;
  GemmOutput h;
  const int* places = nullptr;  // Each pair's row of z and h, unless that is its own number.
};

// Once for each device.
void configure_adapter_kernels();

// Scales of 1 for any number of experts, on the current device.
const ExpertScales* unit_scales();

// A key for each pair, in [0, stored experts * groups) or else -1, for the sort.
void write_keys(const AdapterWork& work, int groups, std::int32_t* keys, const Queue& queue);

// It reads x, the routes and the tiles before its predecessor has ended.
void activate(const AdapterWork& work, const Activate& step, const Queue& queue);

// Adds to y, which is BF16 [pairs, hidden].
void expand(const AdapterWork& work, std::uint16_t* y, const Queue& queue);

}  // namespace moefuse::cuda
