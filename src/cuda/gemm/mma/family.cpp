#include "cuda/gemm/mma/family.h"

#include <cmath>

#include "cuda/gemm/mma/gemm.h"

namespace moefuse::cuda::mma {
namespace {

class MmaFamily final : public Family {
 public:
  using Family::Family;

  [[nodiscard]] Kernel kernel() const override { return Kernel::kMma; }

  // It keeps up with memory while one MMA's width holds nearly every expert's rows.
  [[nodiscard]] double cost(const PassShape& shape) const override {
    if (!problem_.is_dense()) return std::max(1.0, problem_.load(shape) / 4);
    // Its tasks are smaller than wgmma's, so it also wins while the GPU has room for all of them.
    const double tasks = std::ceil(shape.tokens / 32.0) * problem_.gemms[0].units();
    return std::max(1.0, tasks / problem_.limits.multiprocessors);
  }

  [[nodiscard]] Tactic choose(const PassShape& shape) const override {
    const double load = problem_.load(shape);
    return tactic_of(shape, load <= 4 ? 8 : load <= 10 ? 16 : load <= 28 ? 32 : kMaxTileTokens);
  }

  [[nodiscard]] std::vector<Tactic> tactics(const PassShape& shape,
                                            const Tactic& chosen) const override {
    std::vector<Tactic> tactics;
    for (const int width : {8, 16, 32, kMaxTileTokens}) tactics.push_back(tactic_of(shape, width));
    if (problem_.spec.batch_invariant) return tactics;

    // Each GEMM's other splits, at the width that suits the load.
    const Tactic base = chosen.kernel == kernel() ? chosen : tactic_of(shape, 16);
    for (int split = 1; split <= kWarps; split *= 2) {
      if (fits(0, shape, base.tile_tokens, split)) {
        tactics.push_back({kernel(), base.tile_tokens, split, base.gemm2_split});
      }
      if (fits(1, shape, base.tile_tokens, split)) {
        tactics.push_back({kernel(), base.tile_tokens, base.gemm1_split, split});
      }
    }
    return tactics;
  }

  [[nodiscard]] Forms forms(const PassShape& shape, const Tactic& tactic) const override {
    const auto can_read_host = [&](const GemmWeights& weights) {
      return with_policy(weights.policy,
                         [&](auto policy) { return reads_host(policy, tactic.tile_tokens); });
    };
    return {.sorter = sorter(shape, tactic),
            .quantizes = {quantizes(0, shape, tactic.tile_tokens),
                          quantizes(1, shape, tactic.tile_tokens)},
            .is_dealt = shape.tokens > 1,
            .reads_host = shape.tokens <= tactic.tile_tokens &&
                          std::ranges::all_of(problem_.gemms, can_read_host)};
  }

  void prepare() override {
    for (const GemmWeights& weights : problem_.gemms) configure(weights.policy, problem_.limits);
  }

  void launch(const Launch& step, const Queue& queue) const override {
    const Tactic& tactic = step.tactic;
    launch_gemm(step.gemm, step.which == 0 ? tactic.gemm1_split : tactic.gemm2_split,
                problem_.expected_tiles(step.shape, tactic.tile_tokens), step.gpu_share,
                problem_.limits, queue);
  }

 private:
  [[nodiscard]] bool quantizes(int which, const PassShape& shape, int tile_tokens) const {
    return quantizes_input(problem_.gemms[which], problem_.spec.act_format, shape.tokens,
                           tile_tokens);
  }

  [[nodiscard]] Geometry geometry(int which, const PassShape& shape, int tile_tokens,
                                  int split) const {
    return geometry_of(problem_.gemms[which], quantizes(which, shape, tile_tokens), tile_tokens,
                       split, problem_.limits);
  }

  [[nodiscard]] bool fits(int which, const PassShape& shape, int tile_tokens, int split) const {
    const Geometry cut = geometry(which, shape, tile_tokens, split);
    const bool has_work_for_all = split == 1 || cut.slices >= split;
    return cut.stages >= 2 && has_work_for_all;
  }

  // Pairs of one token never share an expert in practice, and need no sort. Only the sort kernel
  // clears the counters that long GEMMs balance their last tasks with.
  [[nodiscard]] Sorter sorter(const PassShape& shape, const Tactic& tactic) const {
    constexpr std::int64_t kMostBytes = 400'000'000;
    const int width = tactic.tile_tokens;
    if (shape.expected_rows > 0) return Sorter::kKernel;  // It also writes a batched pass's routes.
    if (shape.tokens == 1) return Sorter::kNobody;
    if (width > kGroupTokens || problem_.pairs(shape) > kThreads) return Sorter::kKernel;
    const int ring_bytes = std::min(geometry(0, shape, width, tactic.gemm1_split).ring_bytes,
                                    geometry(1, shape, width, tactic.gemm2_split).ring_bytes);
    const bool is_short =
        block_sort_bytes(problem_.spec.stored_experts()) <= ring_bytes &&
        problem_.expected_tiles(shape, width) * expert_bytes(problem_.gemms[0]) <= kMostBytes;
    return is_short ? Sorter::kEveryBlock : Sorter::kKernel;
  }

  // The cost is the steps of the busiest multiprocessor. An epilogue counts as part of a step, and
  // for more where decoding already takes most instructions that can be issued.
  [[nodiscard]] int best_split(int which, const PassShape& shape, int width, int tiles) const {
    const bool packed = is_packed(problem_.gemms[which].policy);
    int best = 1;
    double least = INFINITY;
    for (int split = 1; split <= kWarps && fits(which, shape, width, split); split *= 2) {
      const Geometry cut = geometry(which, shape, width, split);
      const double mean = static_cast<double>(tiles) * cut.parts / problem_.limits.multiprocessors;
      // The number of tasks is known with one token, and nearly so with two if no expert is absent.
      // That counts where a block is bound by its own decoding.
      const int blocks = shape.tokens == 1 ? 1 : cut.blocks_per_multiprocessor;
      const bool is_known =
          shape.tokens == 1 || (shape.tokens == 2 && packed && problem_.has_all_experts());
      const double tasks = is_known ? std::ceil(mean / blocks) * blocks : std::max(mean, 1.0) + 1.5;
      double cost = tasks * (cut.steps + (packed ? 0.2 : 0.04) * ceil_div(width, 8));
      if (shape.tokens > 1 && cut.blocks_per_multiprocessor < resident_blocks(width)) cost *= 1.3;
      if (!packed) cost *= 1 + 0.05 / split;  // DRAM is slower in short pieces of many rows.
      if (cost < least) {
        least = cost;
        best = split;
      }
    }
    return best;
  }

  // Without splits, the order of summation is the same at every width.
  [[nodiscard]] Tactic tactic_of(const PassShape& shape, int width) const {
    const int widest = std::min(max_tile_tokens(problem_.gemms[0].policy),
                                max_tile_tokens(problem_.gemms[1].policy));
    Tactic tactic{kernel(), capped(shape, std::min({width, widest, shape.tokens}))};
    if (!problem_.spec.batch_invariant) {
      const int tiles = problem_.expected_tiles(shape, tactic.tile_tokens);
      tactic.gemm1_split = best_split(0, shape, tactic.tile_tokens, tiles);
      tactic.gemm2_split = best_split(1, shape, tactic.tile_tokens, tiles);
    }
    return tactic;
  }
};

}  // namespace

std::unique_ptr<Family> make_family(const Problem& problem) {
  return std::make_unique<MmaFamily>(problem);
}

}  // namespace moefuse::cuda::mma
