#include "layer/tuner.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <fstream>
#include <set>

namespace moefuse {
namespace {

// Gives these times in turn, the first to the warm-up, and then repeats the last.
Stopwatch taking(std::vector<double> times, int* runs = nullptr) {
  return [times = std::move(times), runs, next = std::size_t{0}]() mutable {
    if (runs != nullptr) ++*runs;
    return times[std::min(next++, times.size() - 1)];
  };
}

TEST(Race, TheFastestWins) {
  const Race outcome = race(std::vector{taking({100}), taking({95}), taking({80}), taking({300})});
  EXPECT_EQ(outcome.winner, 2);
  EXPECT_EQ(outcome.microseconds, 80);
  EXPECT_EQ(outcome.default_microseconds, 100);
}

TEST(Race, TheDefaultStaysWithinNoise) {
  const Race outcome = race(std::vector{taking({100}), taking({99})});
  EXPECT_EQ(outcome.winner, 0);
  EXPECT_EQ(outcome.microseconds, 100);
}

TEST(Race, OneLuckyOrUnluckySampleDecidesNothing) {
  EXPECT_EQ(race(std::vector{taking({100}), taking({1, 1, 110})}).winner, 0);
  EXPECT_EQ(race(std::vector{taking({100}), taking({900, 900, 90})}).winner, 1);
}

TEST(Race, HopelessCandidatesAreDroppedEarly) {
  int runs = 0;
  race(std::vector{taking({100}), taking({500}, &runs)});
  EXPECT_EQ(runs, 3);
}

class Tuning : public testing::Test {
 public:
  static constexpr int kSize = 16;

  MoE build() {
    const TensorView matrix{zeros.data(), DType::kBFloat16, {}, 3, {1, kSize, kSize}};
    return MoE({.w1 = {.data = matrix}, .w2 = {.data = matrix}},
               {.activation = {.kind = ActivationKind::kRelu}});
  }

  std::vector<std::uint16_t> zeros = std::vector<std::uint16_t>(std::size_t{kSize} * kSize);
};

TEST_F(Tuning, AnInterruptKeepsTheResultsSoFar) {
  MoE layer = build();
  const auto stop_after_one = [&] {
    if (layer.plan(1, 1).passes[0].tuned) throw std::domain_error("stop");
  };
  EXPECT_THROW(layer.tune(std::array{1, 8}, {.top_k = 1, .check_interrupt = stop_after_one}),
               std::domain_error);
  EXPECT_TRUE(layer.plan(1, 1).passes[0].tuned);
  EXPECT_FALSE(layer.plan(8, 1).passes[0].tuned);
}

TEST_F(Tuning, ARemovedTacticWarnsTheCallerOrElseStderr) {
  std::string folder = testing::TempDir() + "tuning-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  const std::string path = folder + "/tuning.json";
  MoE layer = build();
  layer.tune(std::array{1, 8}, {.top_k = 1});
  layer.save_tuning(path);
  std::string text;
  std::getline(std::ifstream(path), text, '\0');
  std::ofstream(path) << text.replace(text.find("host"), 4, "abacus");

  std::vector<std::string> warnings;
  EXPECT_EQ(build().load_tuning(path, [&](const std::string& each) { warnings.push_back(each); }),
            1);
  EXPECT_THAT(warnings, testing::ElementsAre(testing::HasSubstr("abacus")));
  testing::internal::CaptureStderr();
  EXPECT_EQ(build().load_tuning(path), 1);
  EXPECT_THAT(testing::internal::GetCapturedStderr(), testing::HasSubstr("abacus"));
  std::filesystem::remove_all(folder);
}

TEST(DrawRoutes, IdsAreValidAndDistinctAndSkewIsReal) {
  constexpr int kTokens = 500;
  constexpr int kTopK = 4;
  constexpr int kExperts = 64;
  const auto heaviest_load = [&](bool skewed) {
    std::mt19937 random(1);
    const std::vector<std::int32_t> ids = draw_routes(kTokens, kTopK, kExperts, skewed, random);
    std::vector<int> loads(kExperts);
    for (auto token = ids.begin(); token != ids.end(); token += kTopK) {
      EXPECT_EQ(std::set(token, token + kTopK).size(), kTopK);
    }
    for (const std::int32_t id : ids) ++loads.at(id);
    return std::ranges::max(loads);
  };
  EXPECT_LT(heaviest_load(false), 2 * kTokens * kTopK / kExperts);
  EXPECT_GT(heaviest_load(true), 6 * kTokens * kTopK / kExperts);
}

TEST(DrawRoutes, RepeatsExpertsWhenThereAreTooFew) {
  std::mt19937 random(1);
  EXPECT_THAT(draw_routes(1, 3, 1, false, random), testing::ElementsAre(0, 0, 0));
}

}  // namespace
}  // namespace moefuse
