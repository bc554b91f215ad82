#include "cpu/adapters.h"

#include <algorithm>

#include "backend/host_adapters.h"
#include "backend/parallel.h"
#include "formats/quantizers.h"
#include "moefuse/layer.h"

namespace moefuse::cpu {
namespace {

static_assert(kMaxRank == kMaxAdapterRank);

float* take_low(Arena& arena, std::size_t pairs, const AdapterJob& job) {
  return arena.take<float>(pairs * std::max(job.w1.rank, job.w2.rank));
}

}  // namespace

std::size_t PassAdapters::workspace_size(std::size_t pairs, const AdapterJob& job) {
  Arena arena;
  take_low(arena, pairs, job);
  return arena.size();
}

PassAdapters::PassAdapters(const LayerSpec& spec, const Pass& pass, const PairsByExpert& sorted,
                           Arena& arena)
    : spec_(spec),
      pass_(pass),
      sorted_(sorted),
      low_(take_low(arena, sorted.pairs.size(), pass.adapters)) {
  if (pass.adapters.ids == nullptr || pass.adapters.adapters < 2 || pass.x.rows < 3) return;
  const int slots = pass.routes.slots();
  parallel_for(spec.stored_experts(), [&](std::int64_t expert) {
    const int first = sorted.starts[expert];
    std::ranges::sort(sorted.pairs.subspan(first, sorted.starts[expert + 1] - first), {},
                      [&](int pair) { return pass.adapters.of(pair / slots); });
  });
}

const LowRank& PassAdapters::matrices(int gemm) const {
  return gemm == 0 ? pass_.adapters.w1 : pass_.adapters.w2;
}

std::int64_t PassAdapters::matrix_of(int gemm, int pair) const {
  const int slots = pass_.routes.slots();
  const std::int64_t adapter = pass_.adapters.of(pair / slots);
  if (adapter < 0 || matrices(gemm).rank == 0) return -1;
  return adapter * spec_.stored_experts() + pass_.routes.local_expert(pair / slots, pair % slots);
}

void PassAdapters::shrink(int gemm, const BandKernel& kernel, Rows inputs) const {
  const int rank = matrices(gemm).rank;
  if (pass_.adapters.ids == nullptr || rank == 0) return;
  const int slots = pass_.routes.slots();
  const int columns = gemm == 0 ? spec_.hidden : spec_.intermediate;
  const int pairs = sorted_.starts.back();
  const int run = std::clamp(pairs / thread_count() / Schedule::kTasksPerThread, 1, 64);
  parallel_for(ceil_div(pairs, run), [&](std::int64_t task) {
    const std::int64_t end = std::min<std::int64_t>(pairs, (task + 1) * run);
    for (std::int64_t position = task * run; position < end; ++position) {
      const int pair = sorted_.pairs[position];
      const std::int64_t matrix = matrix_of(gemm, pair);
      if (matrix < 0) continue;
      const std::span low(low_ + position * rank, rank);
      kernel.multiply_rows(matrices(gemm).a + matrix * rank * columns, rank, columns,
                           inputs[gemm == 0 ? pair / slots : position], low.data());
      const bool weighted = gemm == 0 && spec_.weight_on_input;
      const float weight = weighted ? pass_.routes.weight(pair / slots, pair % slots) : 1.0F;
      for (float& value : low) value = round_to_bf16(value) * weight;
    }
  });
}

BandAdapters PassAdapters::describe(int gemm, const Tile& tile, TokenAdapter* tokens) const {
  const bool gated = gemm == 0 && is_gated(spec_.activation);
  const std::int64_t rows = gemm == 0 ? (gated ? 2L : 1L) * spec_.intermediate : spec_.hidden;
  const std::int64_t rank = matrices(gemm).rank;
  const std::uint16_t* delta = gemm == 0 ? pass_.adapters.delta : nullptr;
  for (int token = 0; token < tile.tokens; ++token) {
    const int pair = sorted_.pairs[tile.first + token];
    const std::int64_t matrix = matrix_of(gemm, pair);
    tokens[token] = {.b = matrix < 0 ? nullptr : matrices(gemm).b + matrix * rows * rank,
                     .low = low_ + (tile.first + token) * rank,
                     .delta = delta == nullptr ? nullptr : delta + pair * rows};
  }
  const GateUp order = gated ? pass_.adapters.gate_up : GateUp::kGateFirst;
  const W1Rows first = w1_rows(order, spec_.intermediate, 0);
  return {.tokens = tokens,
          .rank = matrices(gemm).rank,
          .first_rows = {first.gate, first.up},
          .row_step = w1_rows(order, spec_.intermediate, 1).gate - first.gate};
}

}  // namespace moefuse::cpu
