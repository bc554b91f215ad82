// How the CPU's work is shared out.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <cfenv>
#include <stdexcept>
#include <vector>

#include "backend/parallel.h"
#include "cpu/instruction_sets.h"
#include "cpu/schedule.h"

namespace moefuse::cpu {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;

TEST(Schedule, OneTokenHasWorkFor64Cores) {
  // Eight experts of Qwen3-30B, in the tallest bands: W1 has 1536 rows and W2 2048.
  const Geometry geometry = instruction_sets().front().kernel->geometry;
  const int band_rows = geometry.vectors * geometry.lanes;
  for (const int rows : {1536, 2048}) {
    EXPECT_GE(8 * Schedule(8, rows / band_rows, band_rows, 64).tasks_per_tile, 3 * 64);
  }
}

TEST(Schedule, ABusyExpertIsCutEvenlyAndShortTilesComeLast) {
  const std::vector<int> starts = {0, 1, 1, 201, 206};
  std::vector<Tile> room(206);
  const std::span<Tile> tiles = list_tiles(starts, 96, room);
  ASSERT_EQ(tiles.size(), 5U);
  EXPECT_THAT(std::vector(tiles.begin() + 2, tiles.end()),
              ElementsAre(FieldsAre(2, 135, 66), FieldsAre(3, 201, 5), FieldsAre(0, 0, 1)));
}

TEST(ParallelFor, RoundsToNearestAndRestoresTheCallersMode) {
  volatile float tiny = 0x1p-30F;
  volatile float inside = 0;
  std::fesetround(FE_UPWARD);
  parallel_for(1, [&](std::int64_t /*task*/) { inside = 1 + tiny; });
  const volatile float after = 1 + tiny;
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(inside, 1.0F);
  EXPECT_GT(after, 1.0F);
}

TEST(ParallelFor, AWorkersErrorReachesTheCallerAndTheNextCallWorks) {
  const auto fail_late = [](std::int64_t task) {
    if (task >= 500) throw std::out_of_range("late");
  };
  EXPECT_THROW(parallel_for(1000, fail_late), std::out_of_range);
  std::atomic<std::int64_t> sum = 0;
  parallel_for(1000, [&](std::int64_t task) { sum += task; });
  EXPECT_EQ(sum, 999 * 500);
}

}  // namespace
}  // namespace moefuse::cpu
