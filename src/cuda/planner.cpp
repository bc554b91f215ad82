#include "cuda/planner.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cuda/gemm/mma/geometry.h"
#include "cuda/gemm/wgmma/geometry.h"

namespace moefuse::cuda {
namespace {

int capped(const PassShape& shape, int width) {
  return shape.chunk_size > 0 ? std::min(width, shape.chunk_size) : width;
}

}  // namespace

Planner::Planner(const LayerSpec& spec, const GemmWeights& gemm1, const GemmWeights& gemm2,
                 const GpuLimits& limits, bool has_wgmma)
    : gemms_{gemm1, gemm2},
      limits_(limits),
      num_experts_(spec.num_experts),
      routed_experts_(spec.routed_experts),
      shared_experts_(spec.shared_experts),
      widest_(has_wgmma ? std::min(wgmma::max_tile_tokens(gemm1), wgmma::max_tile_tokens(gemm2))
                        : 0),
      act_format_(spec.act_format),
      batch_invariant_(spec.batch_invariant) {}

int Planner::expected_tiles(int tokens, int top_k, int tile_tokens) const {
  const double share = std::min(1.0, static_cast<double>(top_k) / num_experts_);
  const double active = 1 - std::pow(1 - share, tokens);
  const double tiles = std::max(active, tokens * share / tile_tokens + active / 2);
  const double routed = routed_experts_ * (tokens <= tile_tokens ? active : tiles);
  return std::max(
      1, static_cast<int>(std::lround(routed)) + shared_experts_ * ceil_div(tokens, tile_tokens));
}

// Only the sort kernel clears the counters that long GEMMs balance their last tasks with.
Sorter Planner::sorter(int tokens, int top_k, const Tactic& tactic) const {
  constexpr std::int64_t kMostBytes = 400'000'000;
  if (tactic.kernel != Kernel::kMma) return Sorter::kKernel;
  if (tokens == 1) return Sorter::kNobody;
  if (tactic.tile_tokens > mma::kGroupTokens ||
      std::int64_t{tokens} * (top_k + shared_experts_) > mma::kThreads) {
    return Sorter::kKernel;
  }
  const GemmWeights& first = gemms_[0];
  const std::int64_t expert_bytes =
      is_packed(first.policy)
          ? first.expert_stride[0]
          : std::int64_t{first.halves()} * first.features * input_row_bytes(first);
  const int ring_bytes =
      std::min(mma_geometry(first, tokens, tactic.tile_tokens, tactic.gemm1_split).ring_bytes,
               mma_geometry(gemms_[1], tokens, tactic.tile_tokens, tactic.gemm2_split).ring_bytes);
  const bool is_short =
      mma::block_sort_bytes(routed_experts_ + shared_experts_) <= ring_bytes &&
      expected_tiles(tokens, top_k, tactic.tile_tokens) * expert_bytes <= kMostBytes;
  return is_short ? Sorter::kEveryBlock : Sorter::kKernel;
}

// Gathering costs a GEMM that is bound by arithmetic nearly a tenth of its time. That is more than
// the copy costs once a row meets enough weight rows.
bool Planner::spreads_input(int tokens, int top_k, const Tactic& tactic) const {
  constexpr int kLeastWeightRows = 5120;
  const double load = static_cast<double>(tokens) * top_k / num_experts_;
  return tactic.kernel == Kernel::kWgmma && load >= (is_packed(gemms_[0].policy) ? 96 : 256) &&
         gemms_[0].halves() * gemms_[0].features >= kLeastWeightRows;
}

mma::Geometry Planner::mma_geometry(const GemmWeights& weights, int tokens, int tile_tokens,
                                    int split) const {
  const bool quantizes = mma::quantizes_input(weights, act_format_, tokens, tile_tokens);
  return mma::geometry_of(weights, quantizes, tile_tokens, split, limits_);
}

// Pairs of blocks share in-place weights. Packed ones are too small for that to matter.
bool Planner::can_pair() const {
  return !is_packed(gemms_[0].policy) && gemms_[0].policy == gemms_[1].policy;
}

bool Planner::fits(const GemmWeights& weights, int tokens, int tile_tokens, int split) const {
  const mma::Geometry geometry = mma_geometry(weights, tokens, tile_tokens, split);
  const bool has_work_for_all = split == 1 || geometry.slices >= split;
  return geometry.stages >= 2 && has_work_for_all;
}

// The cost is the steps of the busiest multiprocessor. An epilogue counts as part of a step, and
// for more where decoding already takes most issue slots.
int Planner::best_split(const GemmWeights& weights, int tokens, int tile_tokens, int tiles) const {
  const bool packed = is_packed(weights.policy);
  int best = 1;
  double least = INFINITY;
  for (int split = 1; split <= mma::kWarps && fits(weights, tokens, tile_tokens, split);
       split *= 2) {
    const mma::Geometry geometry = mma_geometry(weights, tokens, tile_tokens, split);
    const double mean = static_cast<double>(tiles) * geometry.parts / limits_.multiprocessors;
    // Only with one token is the number of tasks known, and their places with it.
    const double tasks = tokens == 1 ? std::ceil(mean) : std::max(mean, 1.0) + 1.5;
    double cost = tasks * (geometry.steps + (packed ? 0.2 : 0.04) * ceil_div(tile_tokens, 8));
    if (tokens > 1 && geometry.blocks_per_multiprocessor < mma::resident_blocks(tile_tokens))
      cost *= 1.3;
    if (!packed) cost *= 1 + 0.05 / split;  // DRAM is slower in short pieces of many rows.
    if (cost < least) {
      least = cost;
      best = split;
    }
  }
  return best;
}

// `load` is the mean of an expert's rows. Their standard deviation is about its root.
int Planner::wgmma_width(double load) const {
  const double rows = load + std::sqrt(load);
  if (rows <= wgmma::kNarrowTileTokens && wgmma::has_narrow_kernel(gemms_[0].policy) &&
      wgmma::has_narrow_kernel(gemms_[1].policy)) {
    return wgmma::kNarrowTileTokens;
  }
  const auto fit = [&](int widest) {
    // Pairs would turn three tiles into four.
    const int tiles = static_cast<int>(std::ceil(rows / widest));
    const int blocks = can_pair() && tiles > 1 && tiles != 3 ? 2 : 1;
    return std::pair{round_up(tiles, blocks), blocks * widest};
  };
  // The widest tiles of BF16 cost a stage, so they must save a block.
  return std::min(fit(std::min(widest_, wgmma::kMaxTileTokens)), fit(widest_)).second;
}

Tactic Planner::wgmma_tactic(const PassShape& shape, int width) const {
  return {Kernel::kWgmma,
          capped(shape, std::min(width, round_up(shape.tokens, wgmma::kWidthStep)))};
}

Tactic Planner::mma_tactic(const PassShape& shape, int width) const {
  const int widest =
      std::min(mma::max_tile_tokens(gemms_[0].policy), mma::max_tile_tokens(gemms_[1].policy));
  Tactic tactic{Kernel::kMma, capped(shape, std::min({width, widest, shape.tokens}))};
  if (!batch_invariant_) {
    const int tiles = expected_tiles(shape.tokens, shape.top_k, tactic.tile_tokens);
    tactic.gemm1_split = best_split(gemms_[0], shape.tokens, tactic.tile_tokens, tiles);
    tactic.gemm2_split = best_split(gemms_[1], shape.tokens, tactic.tile_tokens, tiles);
  }
  return tactic;
}

// A batch-invariant layer keeps to one kernel without splits, whose order of summation is the same
// at every width.
Tactic Planner::choose(const PassShape& shape) const {
  const double load = static_cast<double>(shape.tokens) * shape.top_k / num_experts_;
  if (widest_ > 0 && (batch_invariant_ || load > 4)) {
    return wgmma_tactic(shape, wgmma_width(load));
  }
  return mma_tactic(shape, load <= 4 ? 8 : load <= 10 ? 16 : load <= 28 ? 32 : mma::kMaxTileTokens);
}

std::vector<Tactic> Planner::candidates(const PassShape& shape) const {
  std::vector<Tactic> tactics{choose(shape)};
  const auto add = [&](const Tactic& tactic) {
    if (std::ranges::find(tactics, tactic) == tactics.end()) tactics.push_back(tactic);
  };
  if (widest_ > 0) {
    for (const int width :
         {widest_, std::min(widest_, wgmma::kMaxTileTokens), 128, 64, wgmma::kNarrowTileTokens}) {
      add(wgmma_tactic(shape, width));
    }
    if (can_pair()) {
      add(wgmma_tactic(shape, 2 * widest_));
      add(wgmma_tactic(shape, 2 * std::min(widest_, wgmma::kMaxTileTokens)));
    }
    if (batch_invariant_) return tactics;
  }
  for (const int width : {8, 16, 32, mma::kMaxTileTokens}) add(mma_tactic(shape, width));
  if (batch_invariant_) return tactics;

  // Each GEMM's other splits, at the width that suits the load.
  const Tactic base = tactics[0].kernel == Kernel::kMma ? tactics[0] : mma_tactic(shape, 16);
  for (int split = 1; split <= mma::kWarps; split *= 2) {
    if (fits(gemms_[0], shape.tokens, base.tile_tokens, split)) {
      add({base.kernel, base.tile_tokens, split, base.gemm2_split});
    }
    if (fits(gemms_[1], shape.tokens, base.tile_tokens, split)) {
      add({base.kernel, base.tile_tokens, base.gemm1_split, split});
    }
  }
  return tactics;
}

}  // namespace moefuse::cuda
