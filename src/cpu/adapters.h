// A pass's LoRA adapters. Before each GEMM every pair's input is multiplied by its A. The GEMM's
// tasks then multiply the results by their rows of B, so nothing as wide as an output is stored.
#pragma once

#include "backend/backend.h"
#include "backend/host_rows.h"
#include "cpu/kernel.h"
#include "cpu/rows.h"
#include "cpu/schedule.h"

namespace moefuse::cpu {

class PassAdapters {
 public:
  static std::size_t workspace_size(std::size_t pairs, const AdapterJob& job);

  // Orders each expert's pairs by adapter, so that an adapter's matrices are fetched once.
  PassAdapters(const LayerSpec& spec, const Pass& pass, const PairsByExpert& sorted, Arena& arena);

  // For W1 (`gemm` is 0) the inputs are by token, and for W2 by sorted position.
  void shrink(int gemm, const BandKernel& kernel, Rows inputs) const;

  // Fills a place in `tokens` for each of the tile's.
  [[nodiscard]] BandAdapters describe(int gemm, const Tile& tile, TokenAdapter* tokens) const;

 private:
  [[nodiscard]] const LowRank& matrices(int gemm) const;

  // Which of the [adapters, stored experts] matrices serves the pair, or -1.
  [[nodiscard]] std::int64_t matrix_of(int gemm, int pair) const;

  const LayerSpec& spec_;
  const Pass& pass_;
  PairsByExpert sorted_;
  float* low_;  // [sorted position, rank]
};

}  // namespace moefuse::cpu
