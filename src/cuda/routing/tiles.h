// The list of work that the sort leaves for the GEMMs.
#pragma once

#include <cstdint>

#include "formats/host_device.h"

namespace moefuse::cuda {

// A tile is some of one expert's sorted rows. An expert's tiles form groups, whose tasks run side
// by side and so share weights and tokens in L2. The list has one entry for each tile, which
// describes the tile's group. Entries past the last tile have no rows.
struct alignas(16) TileGroup {
  int expert;
  int first_row;
  int rows;
  int first_tile;
};

// The widest tile that one block of any kernel takes. A wider one takes a cluster of two.
inline constexpr int kMaxBlockTokens = 192;

// With 132 blocks at work, this many tiles make the patch that they cover about square.
MOEFUSE_HD constexpr int most_group_tiles(int tile_tokens) {
  return tile_tokens > kMaxBlockTokens ? 7 : 14;
}

// The entry for tile `tile` of an expert with `rows` rows.
MOEFUSE_HD TileGroup group_of(const TileGroup& expert, int tile, int tile_tokens) {
  const int tiles = ceil_div(expert.rows, tile_tokens);
  const int group_tiles = ceil_div(tiles, ceil_div(tiles, most_group_tiles(tile_tokens)));
  const int first = tile / group_tiles * group_tiles;
  const int remaining = expert.rows - first * tile_tokens;
  const int full = group_tiles * tile_tokens;
  return {expert.expert, expert.first_row + first * tile_tokens,
          remaining < full ? remaining : full, expert.first_tile + first};
}

// One tile, and one of the parts into which a kernel cuts the weight rows.
struct Task {
  int expert;
  int first_row;
  int rows;  // 0: the list has ended.
  int part;
  bool shares_weights;  // Other tiles read the same weights at about the same time.
  int group;            // The first tile of its group,
  int group_rows;       // and the rows of all of them.
};

struct TileList {
  // Null: each block sorts `unsorted_pairs`, or if that is 0, pair p is tile p where it is local.
  TileGroup* entries = nullptr;
  int capacity = 0;
  int tile_tokens = 0;
  int* pairs = nullptr;  // The pair of each sorted row.
  int unsorted_pairs = 0;
  // Unless null: at each group's first tile, the rows that GEMM1 has written, once for each band.
  unsigned* progress = nullptr;

  [[nodiscard]] MOEFUSE_HD bool is_one_token() const {
    return entries == nullptr && unsorted_pairs == 0;
  }

  // Task `index` when each tile has `parts` tasks. A group's tiles are as even as whole MMA widths
  // allow: a narrow remainder would load as many weights as a full tile and do little with them.
  // Without `even`, all but the last are full.
  [[nodiscard]] MOEFUSE_HD Task task(unsigned index, unsigned parts, bool even = true) const {
    const unsigned entry = index / parts;
    if (entry >= static_cast<unsigned>(capacity)) return {};
    const TileGroup group = entries[entry];
    const unsigned local = index - group.first_tile * parts;
    if (group.rows <= tile_tokens) {
      return {group.expert, group.first_row,  group.rows, static_cast<int>(local),
              false,        group.first_tile, group.rows};
    }
    const auto tiles = ceil_div<unsigned>(group.rows, tile_tokens);
    const unsigned tile = local % tiles;
    const unsigned granule = !even ? tile_tokens : tile_tokens % 16 == 0 ? 16 : 1;
    const auto granules = ceil_div<unsigned>(group.rows, granule);
    const auto begin = static_cast<int>(granules * tile / tiles * granule);
    const auto end = static_cast<int>(granules * (tile + 1) / tiles * granule);
    return {group.expert,
            group.first_row + begin,
            (end < group.rows ? end : group.rows) - begin,
            static_cast<int>(local / tiles),
            true,
            group.first_tile,
            group.rows};
  }
};

// The most tiles that `pairs` rows can form.
constexpr int tile_capacity(int pairs, int experts, int tile_tokens) {
  const std::int64_t bound = std::int64_t{experts} + pairs / tile_tokens;
  return bound < pairs ? static_cast<int>(bound) : pairs;
}

}  // namespace moefuse::cuda
