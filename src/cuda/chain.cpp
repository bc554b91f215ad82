#include "cuda/chain.h"

#include "cuda/routing/sort.h"
#include "cuda/rows/spread_rows.h"
#include "cuda/rows/stage_rows.h"

namespace moefuse::cuda {

Workspace lay_out(Arena& arena, const Problem& problem, const Planner& planner, std::int64_t tokens,
                  int top_k) {
  const LayerSpec& spec = problem.spec;
  const std::int64_t pairs = tokens * (top_k + spec.shared_experts);
  const auto operand = [&](const GemmWeights& weights, std::int64_t rows) {
    Operand taken{arena.take<std::uint8_t>(rows * input_row_bytes(weights))};
    if (has_fp8_operands(weights.policy)) {
      taken.scales = arena.take<float>(rows * weights.depth_blocks());
    }
    return taken;
  };
  Workspace space;
  space.tickets = arena.take<unsigned>(kTickets);
  space.local_pairs = arena.take<int>(1);
  for (const auto& family : planner.families()) family->reserve(arena, pairs, space.family);
  space.block_counts = arena.take<int>(std::int64_t{kMaxSortBlocks} * spec.stored_experts());
  space.tiles.entries = arena.take<TileGroup>(pairs);
  space.tiles.pairs = arena.take<int>(pairs);
  space.x = operand(problem.gemms[0], tokens);
  space.h = operand(problem.gemms[1], pairs);
  space.h_values = has_fp8_operands(problem.gemms[1].policy)
                       ? arena.take<std::uint8_t>(pairs * 2 * spec.intermediate)
                       : space.h.rows;
  space.y = arena.take<std::uint8_t>(pairs * 2 * spec.hidden);
  return space;
}

Chain::Chain(const Problem& problem, const Planner& planner, const float* static_scales,
             const Pass& pass, const Queue& queue, const Setting& setting)
    : problem_(problem),
      spec_(problem.spec),
      static_scales_(static_scales),
      pass_(pass),
      queue_(queue),
      setting_(setting),
      shape_(pass.shape()),
      family_(planner.family_of(pass.tactic)),
      forms_(family_.forms(shape_, pass.tactic)),
      gemm_{.routes = pass.routes, .cached_rows = setting.cached_rows} {
  Arena arena(pass.workspace);
  space_ = lay_out(arena, problem, planner, shape_.tokens, shape_.top_k);
  workspace_end_ = pass.workspace + arena.size();
  if (setting.is_wave) forms_.sorted_x = forms_.combines = false;
  if (pass.adapters.present()) forms_.overlaps = forms_.combines = forms_.reads_host = false;
}

int* Chain::places() const {
  const bool is_needed = forms_.sorted_x || (forms_.sorted_h && pass_.adapters.present());
  return is_needed ? space_.family.places : nullptr;
}

bool Chain::takes_x_as_it_is() const {
  return pass_.x.element == Element::kBf16 &&
         (spec_.act_format == ActFormat::kBf16 || forms_.quantizes[0]);
}

Launch Chain::gemm1() {
  using Kind = GemmOutput::Kind;
  sort();
  take_weights(0);
  gemm_.input = input_of_gemm1();
  gemm_.input.pairs_per_row = pass_.routes.slots();
  gemm_.input.weighted = spec_.weight_on_input;
  gemm_.routes_are_ready =
      forms_.sorted_x || (gemm_.input.rows == space_.x.rows && !stages_x_early());
  gemm_.likely_bytes = gemm_.routes_are_ready ? 0 : likely_bytes();
  if (forms_.sorted_x) spread();
  const Kind kind = forms_.h_kind;
  gemm_.output = {kind, kind == Kind::kBf16 ? space_.h_values : space_.h.rows,
                  kind == Kind::kFp8Block ? space_.h.scales : nullptr,
                  kind == Kind::kFp8Static ? static_scale(1) : nullptr, forms_.sorted_h};
  return {family_, 0, gemm_, shape_, pass_.tactic};
}

Launch Chain::gemm2() {
  take_weights(1);
  gemm_.input = input_of_gemm2();
  gemm_.input.sorted = forms_.sorted_h;
  gemm_.output = {.rows = pass_.finalize ? space_.y : static_cast<std::uint8_t*>(pass_.out)};
  if (gemm_.ticket != nullptr) ++gemm_.ticket;
  gemm_.routes_are_ready = true;
  gemm_.likely_bytes = 0;
  return {family_, 1, gemm_, shape_, pass_.tactic};
}

Combine Chain::last_sum() const {
  return {pass_.routes, shape_.tokens,   spec_.hidden,         !spec_.weight_on_input, space_.y,
          pass_.out,    pass_.out_dtype, pass_.shared.results, setting_.lock};
}

bool Chain::reads_fp8(int which) const { return has_fp8_operands(problem_.gemms[which].policy); }

// A rank that lacks experts needs the routes, to skip tokens.
bool Chain::stages_x_early() const { return setting_.follows_logits && problem_.has_all_experts(); }

// Memory is idle while the routes are worked out. At three rows each, 95% of the experts are
// needed. More bytes than these gain nothing.
int Chain::likely_bytes() const {
  constexpr std::int64_t kMostBytes = 8 << 20;
  if (!setting_.follows_logits || spec_.resident_experts > 0 || problem_.load(shape_) < 3) return 0;
  const GemmWeights& w1 = problem_.gemms[0];
  return static_cast<int>(std::min(kMostBytes, (w1.experts - 1) * w1.expert_stride[0]));
}

void Chain::take_weights(int which) {
  gemm_.weights = problem_.gemms[which];
  if (setting_.cached_rows != nullptr) gemm_.host_weights = setting_.host_weights[which];
}

const float* Chain::static_scale(int which) const {
  const bool is_static =
      spec_.act_format == ActFormat::kFp8Tensor || spec_.act_format == ActFormat::kNvfp4;
  return is_static ? static_scales_ + which : nullptr;
}

// Gives the GEMMs their list of tiles, and their counters if a kernel clears those.
void Chain::sort() {
  const int pairs = problem_.pairs(shape_);
  const int width = pass_.tactic.tile_tokens;
  TileList& tiles = gemm_.tiles;
  if (forms_.sorter == Sorter::kKernel) tiles = space_.tiles;
  tiles.tile_tokens = width;
  tiles.capacity = forms_.sorter == Sorter::kNobody
                       ? pairs
                       : tile_capacity(pairs, spec_.stored_experts(), width);
  if (forms_.sorter == Sorter::kKernel) {
    gemm_.ticket = space_.tickets;
    if (forms_.overlaps && !stages_h()) tiles.progress = space_.family.progress();
    sort_pairs({pass_.routes, pairs, tiles, space_.block_counts, space_.tickets, space_.local_pairs,
                places(), pass_.batches},
               queue_);
  } else if (forms_.sorter == Sorter::kEveryBlock) {
    tiles.unsorted_pairs = pairs;
  }
}

// Describes what stage_rows writes for a GEMM. `tensor_scale` is the rows' own or the static one.
GemmInput Chain::staged_input(int which, const Operand& operand, const float* tensor_scale) const {
  GemmInput input{operand.rows, input_row_bytes(problem_.gemms[which])};
  if (!reads_fp8(which) || spec_.act_format == ActFormat::kFp8Tensor) {
    input.tensor_scale = tensor_scale;
  } else if (spec_.act_format == ActFormat::kFp8Block) {
    input.block_scales = operand.scales;
  } else {
    input.row_scales = operand.scales;
  }
  return input;
}

GemmInput Chain::unquantized_input(int which, const std::uint8_t* rows) const {
  return {.rows = rows,
          .row_bytes = 2 * problem_.gemms[which].depth,
          .tensor_scale = static_scale(which),
          .unquantized = true};
}

GemmInput Chain::input_of_gemm1() const {
  const Matrix& x = pass_.x;
  GemmInput direct{x.data, static_cast<int>(x.row_bytes())};
  if (takes_x_as_it_is()) return forms_.quantizes[0] ? unquantized_input(0, x.data) : direct;
  const bool quantised = bits_per_element(x.element) < 16;
  if (quantised && reads_fp8(0)) {
    (spec_.act_format == ActFormat::kFp8Block ? direct.block_scales : direct.row_scales) =
        static_cast<const float*>(x.scale);
    direct.tensor_scale = x.tensor_scale;
    return direct;
  }
  stage_rows({x, spec_.act_format, static_scale(0), space_.x.rows, space_.x.scales,
              problem_.gemms[0].layout.order,
              stages_x_early() ? RowRole::kReadyTokens : RowRole::kTokens, pass_.routes},
             queue_);
  return staged_input(0, space_.x, quantised ? x.tensor_scale : static_scale(0));
}

// FP8 rows leave half of y for their scales.
void Chain::spread() {
  GemmInput& input = gemm_.input;
  const std::int64_t pairs = problem_.pairs(shape_);
  auto* sorted_scales = reinterpret_cast<float*>(space_.y + pairs * input.row_bytes);
  const bool is_block_scaled = input.block_scales != nullptr;
  const float*& scales = is_block_scaled ? input.block_scales : input.row_scales;
  const int row_scales = is_block_scaled     ? problem_.gemms[0].depth_blocks()
                         : scales != nullptr ? 1
                                             : 0;
  spread_rows({pass_.routes, shape_.tokens, space_.family.places, input.rows, input.row_bytes,
               space_.y, scales, row_scales, sorted_scales},
              queue_);
  input.rows = space_.y;
  if (scales != nullptr) scales = sorted_scales;
  input.sorted = true;
}

bool Chain::stages_h() const {
  return !forms_.quantizes[1] && forms_.h_kind == GemmOutput::Kind::kBf16 &&
         spec_.act_format != ActFormat::kBf16;
}

GemmInput Chain::input_of_gemm2() const {
  if (forms_.quantizes[1]) return unquantized_input(1, space_.h_values);
  if (stages_h()) {
    const int pairs = problem_.pairs(shape_);
    const Matrix h{.experts = 1,
                   .rows = pairs,
                   .columns = spec_.intermediate,
                   .data = space_.h_values,
                   .stored_rows = pairs};
    stage_rows({h, spec_.act_format, static_scale(1), space_.h.rows, space_.h.scales,
                problem_.gemms[1].layout.order, RowRole::kPairs, pass_.routes,
                forms_.sorted_h ? space_.local_pairs : nullptr},
               queue_);
  }
  return staged_input(1, space_.h, static_scale(1));
}

}  // namespace moefuse::cuda
