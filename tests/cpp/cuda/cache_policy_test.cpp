// The cache's plans, carried out on rows that hold only an expert's number.
#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "cuda/cache/policy.h"

namespace moefuse::cuda {
namespace {

// Takes items in a random order, as threads may.
struct ShuffledTeam {
  std::mt19937& random;

  template <typename Test>
  [[nodiscard]] int count(int items, const Test& test) const {
    std::vector<int> order(items);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), random);
    return static_cast<int>(std::ranges::count_if(order, test));
  }

  template <typename Body>
  void each(int items, const Body& body) const {
    std::ignore = count(items, [&](int item) { return body(item), true; });
  }
};

class Cache {
 public:
  Cache(int experts, int rows)
      : scores_(experts),
        row_of_(experts, -1),
        expert_in_(rows, -1),
        contents_(rows, -1),
        visits_(experts),
        queue_(experts),
        order_(rows),
        policy_{experts,           rows,           scores_.data(), row_of_.data(),
                expert_in_.data(), visits_.data(), queue_.data(),  order_.data()} {}

  // Returns the number of experts copied, or unless it `streams`, read in place.
  int run(const std::vector<int>& ids, int tokens, bool streams = true) {
    std::vector<int> choices(policy_.experts);
    for (const int id : ids) ++choices[id];
    for (int expert = 0; expert < policy_.experts; ++expert) {
      scores_[expert] = scores_[expert] * CachePolicy::kDecay +
                        static_cast<float>(choices[expert]) / static_cast<float>(tokens);
    }
    const MissCounts misses = policy_.plan(ShuffledTeam{random_}, choices.data(), streams);
    int copied = fetch(0, misses);
    for (int expert = 0; !streams && expert < policy_.experts; ++expert) {
      if (std::exchange(choices[expert], 0) > 0 && row_of_[expert] < 0) ++copied;
    }
    for (int wave = 0; streams && wave < policy_.waves(static_cast<int>(ids.size())); ++wave) {
      if (wave == 1) copied += fetch(1, misses);
      if (wave > 0) copied += fetch(wave + 1, misses);  // It overtakes this wave's GEMMs.
      for (int expert = 0; expert < policy_.experts; ++expert) {
        if (visits_[expert].wave != wave) continue;
        EXPECT_EQ(contents_[visits_[expert].row], expert);
        EXPECT_GT(std::exchange(choices[expert], 0), 0);
      }
    }
    EXPECT_THAT(choices, testing::Each(0));
    EXPECT_EQ(copied, misses.all);
    EXPECT_EQ(contents_, expert_in_);
    for (int expert = 0; expert < policy_.experts; ++expert) {
      const auto row = std::ranges::find(contents_, expert);
      EXPECT_EQ(row_of_[expert], row == contents_.end() ? -1 : row - contents_.begin());
    }
    return copied;
  }

 private:
  int fetch(int wave, const MissCounts& misses) {
    int begin = 0;
    int end = 0;
    policy_.span_of(wave, misses, begin, end);
    for (int place = begin; place < end; ++place) {
      contents_[visits_[queue_[place]].row] = queue_[place];
    }
    return std::max(end - begin, 0);
  }

  std::mt19937 random_{1};
  std::vector<float> scores_;
  std::vector<int> row_of_;
  std::vector<int> expert_in_;
  std::vector<int> contents_;
  std::vector<Visit> visits_;
  std::vector<int> queue_;
  std::vector<int> order_;
  CachePolicy policy_;
};

std::vector<int> range(int begin, int end) {
  std::vector<int> ids(end - begin);
  std::iota(ids.begin(), ids.end(), begin);
  return ids;
}

TEST(CachePolicy, EveryNeededExpertIsInItsRowInExactlyOneWave) {
  std::mt19937 random(7);
  const auto below = [&](int end) { return static_cast<int>(random() % end); };
  for (int trial = 0; trial < 100; ++trial) {
    const int experts = 2 + below(90);
    Cache cache(experts, 2 + below(experts - 1));
    for (int pass = 0; pass < 20; ++pass) {
      std::vector<int> ids(1 + below(below(2) == 0 ? 8 : 300));
      const int span = 1 + below(experts);
      const int first = below(experts);
      std::ranges::generate(ids, [&] { return (first + below(span)) % experts; });
      cache.run(ids, 1 + below(4), below(3) > 0);
    }
  }
}

TEST(CachePolicy, EvictsTheLeastUsedAndNotTheOldest) {
  Cache cache(8, 2);
  for (int pass = 0; pass < 3; ++pass) cache.run({0}, 1);
  cache.run({1}, 1);
  cache.run({2}, 1);
  EXPECT_EQ(cache.run({0}, 1), 0);
}

TEST(CachePolicy, ALongPromptLeavesAllButAnEighth) {
  Cache cache(128, 32);
  for (int first = 0; first < 32; first += 8) cache.run(range(first, first + 8), 1);
  std::vector<int> prompt(4096 * std::size_t{8});
  std::ranges::generate(prompt, [next = 0]() mutable { return next++ % 128; });
  EXPECT_EQ(cache.run(prompt, 4096), 96);
  EXPECT_EQ(cache.run(range(0, 32), 4), 4);
}

}  // namespace
}  // namespace moefuse::cuda
