#include "layer/tuner.h"

#include <gmock/gmock.h>

#include <algorithm>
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
