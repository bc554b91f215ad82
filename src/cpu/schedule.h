// How a GEMM is cut into tasks. The cut changes no result.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "formats/host_device.h"

namespace moefuse::cpu {

// Consecutive sorted pairs of one expert.
struct Tile {
  int expert;
  int first;
  int tokens;
};

// Cuts each expert's pairs evenly into tiles of at most `tile_tokens`, the largest tiles first, so
// that the last tasks to be handed out are the shortest. `room` has a place for every pair.
inline std::span<Tile> list_tiles(std::span<const int> starts, int tile_tokens,
                                  std::span<Tile> room) {
  std::size_t count = 0;
  for (int expert = 0; expert + 1 < std::ssize(starts); ++expert) {
    const int end = starts[expert + 1];
    for (int first = starts[expert]; first < end;) {
      const int tokens = ceil_div(end - first, ceil_div(end - first, tile_tokens));
      room[count++] = {expert, first, tokens};
      first += tokens;
    }
  }
  std::ranges::sort(room.first(count), std::greater(), &Tile::tokens);
  return room.first(count);
}

// A task is one tile times a run of consecutive bands.
struct Schedule {
  static constexpr int kTasksPerThread = 16;
  static constexpr int kMaxTaskRows = 2048;

  int bands_per_task;
  int tasks_per_tile;

  // Longer runs stream better, and more tasks balance better.
  Schedule(std::int64_t tiles, int bands, int band_rows, int threads)
      : bands_per_task(static_cast<int>(
            std::clamp<std::int64_t>(tiles * bands / (std::int64_t{threads} * kTasksPerThread), 1,
                                     kMaxTaskRows / band_rows))),
        tasks_per_tile(ceil_div(bands, bands_per_task)) {}
};

}  // namespace moefuse::cpu
