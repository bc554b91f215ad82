#include "cuda/gemm/wgmma/family.h"

#include <cmath>
#include <utility>

#include "cuda/gemm/wgmma/gemm.h"

namespace moefuse::cuda::wgmma {
namespace {

class WgmmaFamily final : public Family {
 public:
  explicit WgmmaFamily(const Problem& problem)
      : Family(problem),
        widest_(std::min(max_tile_tokens(problem.gemms[0]), max_tile_tokens(problem.gemms[1]))),
        usual_(std::min(widest_, kMaxTileTokens)) {}

  [[nodiscard]] Kernel kernel() const override { return Kernel::kWgmma; }

  // The yardstick: no other family is faster once this one is bound by arithmetic.
  [[nodiscard]] double cost(const PassShape& /*shape*/) const override { return 1; }

  [[nodiscard]] Tactic choose(const PassShape& shape) const override {
    const double load = problem_.load(shape);
    const double rows = problem_.is_dense() ? load : load + std::sqrt(load);
    if (problem_.is_dense()) {
      const int bands = ceil_div(problem_.gemms[0].units(), kBandUnits);
      const double width = rows / std::max(1, problem_.limits.multiprocessors / bands);
      if (width <= usual_) {
        return tactic_of(shape,
                         round_up(std::max<int>(std::ceil(width), kNarrowTileTokens), kWidthStep));
      }
    }
    if (rows <= kNarrowTileTokens && has_narrow_kernel(policy(0)) && has_narrow_kernel(policy(1))) {
      return tactic_of(shape, kNarrowTileTokens);
    }
    const auto fit = [&](int width) {
      // Clusters would turn three tiles into four.
      const int tiles = static_cast<int>(std::ceil(rows / width));
      const int cluster = can_cluster() && tiles > 1 && tiles != 3 ? 2 : 1;
      return std::pair{round_up(tiles, cluster), cluster * width};
    };
    // The widest tiles of BF16 cost a stage, so they must save a thread block.
    return tactic_of(shape, std::min(fit(usual_), fit(widest_)).second);
  }

  [[nodiscard]] std::vector<Tactic> tactics(const PassShape& shape,
                                            const Tactic& /*chosen*/) const override {
    std::vector<Tactic> tactics;
    for (const int width : {widest_, usual_, 128, 64, kNarrowTileTokens}) {
      tactics.push_back(tactic_of(shape, width));
    }
    if (can_cluster()) {
      for (const int width : {widest_, usual_}) tactics.push_back(tactic_of(shape, 2 * width));
    }
    return tactics;
  }

  // Gathering costs a GEMM that is bound by arithmetic nearly a tenth of its time. That is more
  // than sorting x costs once a row meets enough weight rows.
  [[nodiscard]] Forms forms(const PassShape& shape, const Tactic& /*tactic*/) const override {
    constexpr int kLeastWeightRows = 5120;
    const GemmWeights& first = problem_.gemms[0];
    const bool sorted_x = problem_.load(shape) >= (is_packed(first.policy) ? 96 : 256) &&
                          first.halves() * first.features >= kLeastWeightRows;
    // The sorted x lies where GEMM2 writes.
    return {.sorted_x = sorted_x, .sorted_h = true, .h_kind = h_kind(), .overlaps = !sorted_x};
  }

  void reserve(Arena& arena, std::int64_t pairs, FamilyScratch& scratch) const override {
    scratch.places = arena.take<int>(pairs);
  }

  void prepare() override {
    for (int i = 0; i < 2; ++i) maps_[i] = configure(problem_.gemms[i], problem_.limits);
  }

  void launch(const Launch& step, const Queue& queue) const override {
    const PassShape& shape = step.shape;
    Gemm gemm = step.gemm;
    // Measured: in large batches, weights read in place load more slowly if marked for eviction.
    gemm.evicts_weights = is_packed(gemm.weights.policy) || shape.tokens <= 128;
    if (step.which == 1 && gemm.tiles.progress != nullptr) {
      gemm.awaited_bands = ceil_div(problem_.gemms[0].units(), kBandUnits);
    }
    launch_gemm(gemm, maps_[step.which], problem_.pairs(shape),
                problem_.expected_tiles(shape, step.tactic.tile_tokens), problem_.limits, queue);
  }

 private:
  [[nodiscard]] PolicyId policy(int which) const { return problem_.gemms[which].policy; }

  // The two blocks of a cluster share in-place weights. Packed ones are too small to gain from it.
  [[nodiscard]] bool can_cluster() const { return !is_packed(policy(0)) && policy(0) == policy(1); }

  // GEMM1 quantises h itself when a task's features decide their own scale.
  [[nodiscard]] GemmOutput::Kind h_kind() const {
    using Kind = GemmOutput::Kind;
    if (!has_fp8_operands(policy(0)) || !has_fp8_operands(policy(1))) return Kind::kBf16;
    if (problem_.spec.act_format == ActFormat::kFp8Block) return Kind::kFp8Block;
    return problem_.spec.act_format == ActFormat::kFp8Tensor ? Kind::kFp8Static : Kind::kBf16;
  }

  [[nodiscard]] Tactic tactic_of(const PassShape& shape, int width) const {
    return {kernel(), capped(shape, std::min(width, round_up(shape.tokens, kWidthStep)))};
  }

  int widest_;
  int usual_;
  std::array<WeightMaps, 2> maps_{};
};

}  // namespace

std::unique_ptr<Family> make_family(const Problem& problem) {
  return std::make_unique<WgmmaFamily>(problem);
}

}  // namespace moefuse::cuda::wgmma
