// Chooses kernels and tiles from shapes alone. Plain C++, so that it is tested without a GPU.
#pragma once

#include <vector>

#include "backend/backend.h"
#include "cuda/gemm/mma/geometry.h"

namespace moefuse::cuda {

// Who sorts a pass. Pairs of one token never share an expert in practice, and need no sort.
enum class Sorter : std::uint8_t { kNobody, kEveryBlock, kKernel };

class Planner {
 public:
  Planner(const LayerSpec& spec, const GemmWeights& gemm1, const GemmWeights& gemm2,
          const GpuLimits& limits, bool has_wgmma);

  [[nodiscard]] Tactic choose(const PassShape& shape) const;
  [[nodiscard]] std::vector<Tactic> candidates(const PassShape& shape) const;

  [[nodiscard]] Sorter sorter(int tokens, int top_k, const Tactic& tactic) const;

  // Whether x is first copied into the sort's order, so that GEMM1 need not gather it.
  [[nodiscard]] bool spreads_input(int tokens, int top_k, const Tactic& tactic) const;

  // How many tiles a pass has if routing is uniform. At least one.
  [[nodiscard]] int expected_tiles(int tokens, int top_k, int tile_tokens) const;

 private:
  [[nodiscard]] int wgmma_width(double load) const;
  [[nodiscard]] Tactic wgmma_tactic(const PassShape& shape, int width) const;
  [[nodiscard]] Tactic mma_tactic(const PassShape& shape, int width) const;
  [[nodiscard]] mma::Geometry mma_geometry(const GemmWeights& weights, int tokens, int tile_tokens,
                                           int split) const;
  [[nodiscard]] bool can_pair() const;
  [[nodiscard]] bool fits(const GemmWeights& weights, int tokens, int tile_tokens, int split) const;
  [[nodiscard]] int best_split(const GemmWeights& weights, int tokens, int tile_tokens,
                               int tiles) const;

  GemmWeights gemms_[2];
  GpuLimits limits_;
  int num_experts_;
  int routed_experts_;
  int shared_experts_;
  int widest_;  // Of the wgmma kernel's tiles; 0 if there is no such kernel.
  ActFormat act_format_;
  bool batch_invariant_;
};

}  // namespace moefuse::cuda
