#include "layer/planner.h"

#include <gmock/gmock.h>

#include "moefuse/error.h"

namespace moefuse {
namespace {

constexpr Tactic kNarrow{Kernel::kMma, 8};
constexpr Tactic kWide{Kernel::kWgmma, 64};
constexpr Tactic kSplit{Kernel::kMma, 8, 4, 4};

// Prefers kWide from 100 tokens on, and offers kSplit from 40 tokens on.
class ShapesOnly final : public Backend {
 public:
  [[nodiscard]] std::string_view name() const override { return "shapes only"; }
  [[nodiscard]] std::vector<RowShape> own_rows() const override { return {}; }
  void bind(const Binding& /*rows*/) override {}
  void pack(int /*first_row*/, const ExpertWeights& /*weights*/, Stream /*stream*/) override {}
  void unpack(int /*first_row*/, const ExpertWeights& /*out*/, Stream /*stream*/) const override {}
  [[nodiscard]] bool borrows_weights(int /*gemm*/) const override { return false; }
  void run(const Pass& /*pass*/) const override {}

  [[nodiscard]] std::size_t workspace_size(int tokens, int top_k) const override {
    return std::size_t{14'336} * tokens * (top_k + 1);
  }

  [[nodiscard]] Tactic default_tactic(const PassShape& shape) const override {
    return shape.tokens < 100 ? kNarrow : kWide;
  }

  [[nodiscard]] std::vector<Tactic> tactics(const PassShape& shape) const override {
    if (shape.tokens < 40) return {kNarrow, kWide};
    return {default_tactic(shape), shape.tokens < 100 ? kWide : kNarrow, kSplit};
  }
};

std::vector<int> tokens_served(const TuneResult& result) {
  const ShapesOnly backend;
  Planner planner(backend, {});
  planner.adopt(result);
  std::vector<int> served;
  for (int tokens = 1; tokens <= 600; ++tokens) {
    const PassShape shape{tokens, result.top_k};
    const PassPlan pass = planner.plan_pass(shape);
    EXPECT_EQ(pass.tactic, pass.tuned ? result.tactic : backend.default_tactic(shape));
    EXPECT_FALSE(planner.plan_pass({tokens, result.top_k - 1}).tuned);
    if (pass.tuned) served.push_back(tokens);
  }
  return {served.front(), served.back()};
}

TEST(Planner, ATunedTacticReachesDownToHalfItsSize) {
  EXPECT_THAT(tokens_served({512, 2, 0, kNarrow}), testing::ElementsAre(257, 512));
  EXPECT_THAT(tokens_served({1, 2, 0, kWide}), testing::ElementsAre(1, 1));
}

TEST(Planner, ATunedTacticStopsWhereTheDefaultChanges) {
  EXPECT_THAT(tokens_served({128, 2, 0, kSplit}), testing::ElementsAre(100, 128));
}

TEST(Planner, ATunedTacticStopsWhereItIsNoCandidate) {
  EXPECT_THAT(tokens_served({64, 2, 0, kSplit}), testing::ElementsAre(40, 64));
}

TEST(Planner, AForcedTacticOverridesTuningOrIsRefused) {
  const ShapesOnly backend;
  Planner planner(backend, {});
  planner.adopt({64, 2, 0, kWide});
  planner.force(kSplit);
  EXPECT_EQ(planner.plan_pass({64, 2}).tactic, kSplit);
  EXPECT_THROW((void)planner.plan_pass({39, 2}), ValueError);
}

TEST(Planner, AWorkspaceServesEverySmallerCall) {
  const ShapesOnly backend;
  const Planner planner(backend, {.router = Router{}});
  std::size_t for_fewer_tokens = 0;
  for (std::int64_t tokens = 1; tokens < 1'000'000; tokens += tokens / 8 + 1) {
    std::size_t for_fewer_slots = 0;
    for (int top_k = 1; top_k <= kMaxTopK; ++top_k) {
      const std::size_t bytes = planner.workspace_size(tokens, top_k);
      EXPECT_GE(bytes, for_fewer_slots) << tokens << " tokens, top_k " << top_k;
      EXPECT_GT(bytes, backend.workspace_size(planner.first_pass(tokens, top_k).tokens, top_k));
      EXPECT_LT(bytes, Planner::kDefaultWorkspaceLimit);
      for_fewer_slots = bytes;
    }
    EXPECT_GE(for_fewer_slots, for_fewer_tokens) << tokens << " tokens";
    for_fewer_tokens = for_fewer_slots;
  }
}

}  // namespace
}  // namespace moefuse
