#include "cuda/adapters/stage.h"

#include <algorithm>

#include "cuda/routing/sort.h"
#include "cuda/rows/stage_rows.h"

namespace moefuse::cuda {
namespace {

constexpr int kMostUnsortedPairs = 256;

// An expert's pairs are sorted into this many lists. If they are too few, adapters share them.
int groups_of(const LayerSpec& spec, const AdapterJob& job) {
  return std::min(job.adapters + 1, kMaxStoredExperts / spec.stored_experts());
}

}  // namespace

struct AdapterStage::Space {
  std::uint16_t* x;
  std::uint16_t* z;
  float* shrunk_h;
  std::int32_t* keys;
  Sort sort;
};

AdapterStage::AdapterStage(const Problem& problem, bool hopper)
    : problem_(problem), hopper_(hopper) {}

// A packed unit has a strip of gate and one of up, so that matrix comes out in alternating strips.
void AdapterStage::bind() {
  const GemmWeights& w1 = problem_.gemms[0];
  const std::int64_t half_bytes = w1.features * w1.row_stride[0];
  const bool is_one_matrix =
      !w1.gated || is_packed(w1.policy) ||
      (w1.data[1] == w1.data[0] + half_bytes && w1.expert_stride[0] == 2 * half_bytes);
  configure_adapter_kernels();
  plains_.clear();
  for (int half = 0; half < (is_one_matrix ? 1 : 2); ++half) {
    Problem problem = problem_;
    GemmWeights& plain = problem.gemms[0];
    plain.gated = false;
    plain.features *= is_one_matrix ? w1.halves() : 1;
    plain.activation = ActivationKind::kIdentity;
    plain.expert_scales = unit_scales();
    plain.has_row_terms = false;
    plain.row_terms = nullptr;
    plain.data[0] = plain.data[1] = w1.data[half];
    if (w1.strip_scales != nullptr) plain.strip_scales = w1.scales_of(0, half, 0);
    plains_.push_back(std::make_unique<Plain>(std::move(problem), hopper_));
    for (const auto& family : plains_.back()->planner.families()) family->prepare();
  }
}

AdapterStage::Space AdapterStage::lay_out(Arena& arena, int tokens, int top_k,
                                          const AdapterJob& job) const {
  const LayerSpec& spec = problem_.spec;
  const std::size_t pairs = problem_.pairs({tokens, top_k});
  const std::size_t keys = std::size_t{1} * spec.stored_experts() * groups_of(spec, job);
  return {arena.take<std::uint16_t>(std::size_t{1} * tokens * spec.hidden),
          arena.take<std::uint16_t>(pairs * problem_.gemms[0].halves() * spec.intermediate),
          arena.take<float>(pairs * ceil_div(spec.intermediate, kAdapterChunk) * job.w2.rank),
          arena.take<std::int32_t>(pairs),
          {.pairs = static_cast<int>(pairs),
           .tiles = {.entries = arena.take<TileGroup>(pairs), .pairs = arena.take<int>(pairs)},
           .block_counts = arena.take<int>(kMaxSortBlocks * keys),
           .tickets = arena.take<unsigned>(kTickets),
           .local_pairs = arena.take<int>(1)}};
}

std::size_t AdapterStage::workspace_size(int tokens, int top_k, const AdapterJob& job) const {
  Arena arena;
  lay_out(arena, tokens, top_k, job);
  return arena.size();
}

void AdapterStage::run(Chain& chain, const RouteTable& stored, double gpu_share) const {
  const Pass& pass = chain.pass();
  const Queue& queue = chain.queue();
  const LayerSpec& spec = problem_.spec;
  const GemmWeights& w1 = problem_.gemms[0];
  Arena arena(chain.workspace_end());
  Space space = lay_out(arena, pass.x.rows, pass.routes.top_k, pass.adapters);
  const int pairs = space.sort.pairs;
  AdapterWork work{.job = pass.adapters,
                   .routes = pass.routes,
                   .stored = stored,
                   .pairs = pairs,
                   .hidden = spec.hidden,
                   .chunks = ceil_div(spec.intermediate, kAdapterChunk),
                   .tiles = {.capacity = pairs},
                   .shrunk_h = space.shrunk_h};
  if (pairs > kMostUnsortedPairs) {
    const int groups = groups_of(spec, pass.adapters);
    const int keys = groups * (pass.routes.routed_experts + pass.routes.shared_experts);
    Sort& sort = space.sort;
    // The sort reads no weights, but without any it would take the ids for packed routes.
    sort.routes = {.ids = space.keys,
                   .weights = space.keys,
                   .top_k = 1,
                   .num_experts = keys,
                   .routed_experts = keys};
    sort.tiles.tile_tokens = kAdapterTileRows;
    sort.tiles.capacity = tile_capacity(pairs, keys, kAdapterTileRows);
    write_keys(work, groups, space.keys, queue);
    sort_pairs(sort, queue);
    work.tiles = sort.tiles;
  }
  const bool converts_x = pass.adapters.ids != nullptr && pass.x.element != Element::kBf16;
  if (converts_x) stage_rows({.source = pass.x, .out = space.x}, queue);

  const Launch first = chain.gemm1();
  const bool has_halves = plains_.size() == 2;
  const RawSums z{space.z, plains_[0]->problem.gemms[0].features,
                  has_halves             ? std::int64_t{pairs} * w1.features
                  : is_packed(w1.policy) ? kStripRows
                                         : w1.features,
                  w1.gated && is_packed(w1.policy) ? 2 * kStripRows : kStripRows};
  for (std::size_t half = 0; half < plains_.size(); ++half) {
    Gemm gemm = first.gemm;
    gemm.weights = plains_[half]->problem.gemms[0];
    gemm.output = {.rows = reinterpret_cast<std::uint8_t*>(z.data + half * z.half_stride),
                   .sorted = first.gemm.output.sorted};
    if (gemm.ticket != nullptr) gemm.ticket += 2 * half;
    const Family& family = plains_[half]->planner.family_of(pass.tactic);
    family.launch({.family = family,
                   .which = 0,
                   .gemm = gemm,
                   .shape = first.shape,
                   .tactic = first.tactic,
                   .gpu_share = gpu_share},
                  queue);
  }
  activate(work,
           {w1, converts_x ? space.x : reinterpret_cast<const std::uint16_t*>(pass.x.data),
            spec.weight_on_input, z, first.gemm.output, chain.places()},
           queue);

  Launch second = chain.gemm2();
  second.gpu_share = gpu_share;
  second.family.launch(second, queue);
  if (pass.adapters.ids != nullptr && pass.adapters.w2.rank > 0) {
    expand(work, reinterpret_cast<std::uint16_t*>(second.gemm.output.rows), queue);
  }
}

}  // namespace moefuse::cuda
