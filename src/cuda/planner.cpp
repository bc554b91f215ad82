#include "cuda/planner.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cuda/gemm/gemv/family.h"
#include "cuda/gemm/mma/family.h"
#include "cuda/gemm/wgmma/family.h"

namespace moefuse::cuda {

int Problem::expected_tiles(const PassShape& shape, int tile_tokens) const {
  const int tokens = shape.tokens;
  const double share =
      std::min(1.0, shape.expected_rows > 0 ? load(shape) / tokens
                                            : static_cast<double>(shape.top_k) / spec.num_experts);
  const double active = 1 - std::pow(1 - share, tokens);
  const double tiles = std::max(active, tokens * share / tile_tokens + active / 2);
  const double routed = spec.routed_experts * (tokens <= tile_tokens ? active : tiles);
  return std::max(1, static_cast<int>(std::lround(routed)) +
                         spec.shared_experts * ceil_div(tokens, tile_tokens));
}

Planner::Planner(const Problem& problem, [[maybe_unused]] bool hopper) {
  families_.push_back(mma::make_family(problem));
#ifdef MOEFUSE_WITH_HOPPER
  if (hopper) families_.insert(families_.begin(), wgmma::make_family(problem));
  if (hopper) families_.push_back(gemv::make_family(problem));
#endif

  // Families add in different orders, so such a layer keeps the one that suits long prompts.
  if (problem.spec.batch_invariant) {
    std::swap(families_[0], families_[cheapest({std::numeric_limits<int>::max(), 1})]);
    families_.resize(1);
  }
}

std::size_t Planner::cheapest(const PassShape& shape) const {
  std::size_t best = 0;
  double least = INFINITY;
  for (std::size_t index = 0; index < families_.size(); ++index) {
    if (const double cost = families_[index]->cost(shape); cost <= least) {
      least = cost;
      best = index;
    }
  }
  return best;
}

Tactic Planner::choose(const PassShape& shape) const {
  return families_[cheapest(shape)]->choose(shape);
}

std::vector<Tactic> Planner::candidates(const PassShape& shape) const {
  const Tactic chosen = choose(shape);
  std::vector<Tactic> tactics{chosen};
  for (const auto& family : families_) {
    for (const Tactic& tactic : family->tactics(shape, chosen)) {
      if (std::ranges::find(tactics, tactic) == tactics.end()) tactics.push_back(tactic);
    }
  }
  return tactics;
}

const Family& Planner::family_of(const Tactic& tactic) const {
  return **std::ranges::find(families_, tactic.kernel, &Family::kernel);
}

}  // namespace moefuse::cuda
