// Which experts the cache holds, and how a pass gets at the others. Written once for a thread block
// and for the host, where it is tested.
//
// A pass runs in waves. Wave 0 has its hits and the misses that the cache admits. If the pass needs
// more experts than there are rows, the rest stream through the least valued rows: one half of
// those is filled while the other is multiplied. GEMMs that can read host memory need no streaming.
#pragma once

#include "formats/host_device.h"

namespace moefuse::cuda {

// When and where a pass finds an expert.
struct Visit {
  int wave;  // -1: the pass does not need it.
  int row;
};

struct MissCounts {
  int all;
  int admitted;  // These come first in the queue.
};

struct CachePolicy {
  // An expert's score is the share of tokens that chose it, summed over passes that fade at this
  // rate. So a prompt of any length weighs as much as one decoded token.
  static constexpr float kDecay = 0.98F;

  int experts = 0;
  int rows = 0;
  float* scores = nullptr;   // [experts]
  int* row_of = nullptr;     // [experts], or -1.
  int* expert_in = nullptr;  // [rows], or -1.

  // The plan of the pass that is running.
  Visit* visits = nullptr;  // [experts]
  int* queue = nullptr;     // Its misses, best score first.
  int* order = nullptr;     // Scratch: rows, worst first.

  // A long prompt displaces at most twice this many experts that score above its own.
  [[nodiscard]] MOEFUSE_HD int wave_rows() const { return rows < 32 ? 1 : rows / 16; }

  // Enough for any routes.
  [[nodiscard]] MOEFUSE_HD int waves(int pairs) const {
    if (pairs <= rows) return 1;
    return 1 + ceil_div(pairs < experts - rows ? pairs : experts - rows, wave_rows());
  }

  // The part of the queue that is copied for a wave. The best misses stream last, and so stay.
  MOEFUSE_HD void span_of(int wave, const MissCounts& misses, int& begin, int& end) const {
    end = wave == 0 ? misses.admitted : misses.all - (wave - 1) * wave_rows();
    begin = wave == 0 ? 0 : end - wave_rows();
    if (wave > 0 && begin < misses.admitted) begin = misses.admitted;
  }

  // Makes the plan, and leaves the tables as they will be after the pass. `choices` counts the
  // pass's pairs for each expert, and the scores include them. Team::each(n, f) calls f(0) to
  // f(n - 1) in any order and waits for all, and Team::count(n, f) also counts those that are true.
  template <typename Team>
  MOEFUSE_HD MissCounts plan(const Team& team, const int* choices, bool streams) const {
    const auto is_miss = [&](int expert) { return choices[expert] > 0 && row_of[expert] < 0; };
    const auto is_hit = [&](int row) { return expert_in[row] >= 0 && choices[expert_in[row]] > 0; };
    const int hits = team.count(rows, is_hit);
    const int misses = team.count(experts, [&](int expert) {
      visits[expert] = {choices[expert] > 0 ? 0 : -1, row_of[expert]};
      if (!is_miss(expert)) return false;
      queue[rank(expert, experts, [&](int i) { return is_miss(i) ? -scores[i] : 1.0F; })] = expert;
      return true;
    });
    if (misses == 0) return {};

    constexpr float kLast = 3e38F;
    sort_rows(team, [&](int row) { return is_hit(row) ? kLast : score_of_row(row); });
    const bool fits = hits + misses <= rows;
    const int admitted = team.count(fits ? misses : rows - hits, [&](int i) {
      return fits || scores[queue[i]] > score_of_row(order[i]);
    });
    team.each(admitted, [&](int i) { place(queue[i], {0, order[i]}, true); });
    if (admitted == misses || !streams) return {misses, admitted};

    sort_rows(team, [&](int row) { return score_of_row(row); });
    const int streamed = misses - admitted;
    const int ring = 2 * wave_rows();
    team.each(streamed, [&](int turn) {
      place(queue[misses - 1 - turn], {1 + turn / wave_rows(), order[turn % ring]},
            turn + ring >= streamed);
    });
    return {misses, admitted};
  }

 private:
  // The place of `item` when all are sorted by rising key, and then by number.
  template <typename Key>
  MOEFUSE_HD static int rank(int item, int items, const Key& key) {
    const float own = key(item);
    int before = 0;
    for (int other = 0; other < items; ++other) {
      const float theirs = key(other);
      before += theirs < own || (theirs == own && other < item) ? 1 : 0;
    }
    return before;
  }

  template <typename Team, typename Key>
  MOEFUSE_HD void sort_rows(const Team& team, const Key& key) const {
    team.each(rows, [&](int row) { order[rank(row, rows, key)] = row; });
  }

  [[nodiscard]] MOEFUSE_HD float score_of_row(int row) const {
    return expert_in[row] < 0 ? -1.0F : scores[expert_in[row]];
  }

  MOEFUSE_HD void place(int expert, Visit visit, bool stays) const {
    visits[expert] = visit;
    if (!stays) return;
    if (expert_in[visit.row] >= 0) row_of[expert_in[visit.row]] = -1;
    expert_in[visit.row] = expert;
    row_of[expert] = visit.row;
  }
};

}  // namespace moefuse::cuda
