// A pass is: sort the pairs, stage x, GEMM1 with the activation, quantise h if asked, GEMM2, and
// combine. Each step is one parallel_for whose tasks write disjoint results.
#include "cpu/backend.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <span>

#include "backend/arena.h"
#include "backend/host_routing.h"
#include "backend/host_rows.h"
#include "backend/parallel.h"
#include "cpu/adapters.h"
#include "cpu/instruction_sets.h"
#include "cpu/packing.h"
#include "cpu/rows.h"
#include "cpu/schedule.h"
#include "moefuse/error.h"

namespace moefuse::cpu {
namespace {

constexpr std::array kTileTokenChoices = {96, 48, kMaxTileTokens};  // The default is first.
constexpr int kCachedInputBytes = 768 << 10;  // Of the 2 MB of L2 that a core with AMX has.
constexpr int kMostTokensWithoutPanels = 96;  // About where panels draw level for NVFP4.
constexpr int kCombineColumns = 1024;
// malloc maps a workspace of this size anew for each call, which then faults on each of its pages.
constexpr std::size_t kFreshBytes = 32 << 20;

bool has_fp32_scales(ActFormat format) {
  return format == ActFormat::kFp8Token || format == ActFormat::kFp8Block;
}

struct Scratch {
  PairsByExpert sorted;
  std::span<Tile> tiles;
  Rows x;                    // By token, as the kernel's inputs.
  Rows sorted_x;             // The same by sorted position, for matrices. In the memory of y.
  std::span<int> positions;  // Of each pair, for matrices.
  Rows h;                    // By sorted position, as the kernel's inputs.
  Rows y;                    // By pair, in BF16.
  std::span<float> staging;  // Rows of x, and then of h, while they are quantised.
  const PassAdapters* adapters = nullptr;
};

class CpuBackend final : public Backend {
 public:
  CpuBackend(const InstructionSet& set, const LayerSpec& spec, const ExpertWeights& weights)
      : name_(set.name),
        kernel_(has_fp32_scales(spec.act_format) ? *set.fp32_kernel : *set.kernel),
        input_dtype_(kernel_.geometry.paired ? DType::kBFloat16 : DType::kFloat32),
        spec_(spec),
        w1_(kernel_.geometry, weights.gemm(0)),
        w2_(kernel_.geometry, weights.gemm(1)) {}

  [[nodiscard]] std::string_view name() const override { return name_; }

  [[nodiscard]] bool borrows_weights(int /*gemm*/) const override { return false; }

  [[nodiscard]] std::vector<RowShape> own_rows() const override {
    return {{"w1_packed", w1_.row_bytes()}, {"w2_packed", w2_.row_bytes()}};
  }

  void bind(const Binding& rows) override {
    w1_.bind(rows.own[0], spec_.stored_experts());
    w2_.bind(rows.own[1], spec_.stored_experts());
    activation_params_ = rows.activation_params;
  }

  void pack(int first_row, const ExpertWeights& weights, Stream /*stream*/) override {
    w1_.pack(first_row, weights.gemm(0));
    w2_.pack(first_row, weights.gemm(1));
    x_scale_ = weights.x_scale;
    h_scale_ = weights.h_scale;
  }

  void unpack(int first_row, const ExpertWeights& out, Stream /*stream*/) const override {
    w1_.unpack(first_row, out.gemm(0));
    w2_.unpack(first_row, out.gemm(1));
  }

  [[nodiscard]] std::size_t workspace_size(int tokens, int top_k) const override {
    Arena arena;
    cut(arena, tokens, top_k);
    return arena.size();
  }

  [[nodiscard]] std::size_t adapter_workspace_size(int tokens, int top_k,
                                                   const AdapterJob& job) const override {
    return PassAdapters::workspace_size(std::size_t{1} * tokens * (top_k + spec_.shared_experts),
                                        job);
  }

  [[nodiscard]] std::vector<Tactic> tactics(const PassShape& shape) const override {
    std::vector<Tactic> found = {default_tactic(shape)};
    for (const int tile_tokens : kTileTokenChoices) {
      const bool allowed = shape.chunk_size == 0 || tile_tokens <= shape.chunk_size;
      const bool matters = shape.tokens > std::min(tile_tokens, found[0].tile_tokens);
      if (allowed && matters && tile_tokens != found[0].tile_tokens) {
        found.push_back({.tile_tokens = tile_tokens});
      }
    }
    return found;
  }

  [[nodiscard]] Tactic default_tactic(const PassShape& shape) const override {
    const int cap = shape.chunk_size > 0 ? shape.chunk_size : kMaxTileTokens;
    // AMX outruns memory, so it reads an expert once for as many tokens as stay in the cache.
    const int cached = kCachedInputBytes / (2 * spec_.hidden) / kMatrixRows * kMatrixRows;
    const int wanted =
        std::clamp(kernel_.geometry.matrices ? cached : 0, kTileTokenChoices[0], kMaxTileTokens);
    return {.tile_tokens = std::min(wanted, cap)};
  }

  void run(const Pass& pass) const override {
    run_preludes(pass);
    Arena arena(pass.workspace);
    Scratch scratch = cut(arena, pass.x.rows, pass.routes.top_k);
    if (arena.size() >= kFreshBytes) ask_for_huge_pages(pass.workspace, arena.size());
    if (!pass.finalize) scratch.y = {static_cast<std::byte*>(pass.out), 2UL * spec_.hidden};
    scratch.sorted.sort(pass.routes, pass.x.rows);
    scratch.tiles = list_tiles(scratch.sorted.starts, pass.tactic.tile_tokens, scratch.tiles);

    std::optional<PassAdapters> adapters;
    if (pass.adapters.present())
      scratch.adapters = &adapters.emplace(spec_, pass, scratch.sorted, arena);
    stage_inputs(pass, scratch);
    project_up(pass, scratch);
    stage_intermediates(pass, scratch);
    project_down(scratch);
    if (pass.finalize) {
      parallel_for(pass.x.rows, [&](std::int64_t token) { combine(pass, scratch.y, token); });
    }
  }

 private:
  Scratch cut(Arena& arena, std::size_t tokens, int top_k) const {
    const std::size_t pairs = tokens * (top_k + spec_.shared_experts);
    const std::size_t input_size = kernel_.geometry.paired ? 2 : 4;
    const std::size_t staged_h = spec_.act_format == ActFormat::kBf16 ? 0 : pairs;
    const std::size_t padded_pairs = pairs + (kernel_.geometry.matrices ? kMatrixRows : 0);
    const Rows y = take_rows(arena, padded_pairs, 2UL * spec_.hidden);
    return {{arena.take_span<int>(spec_.stored_experts() + 1), arena.take_span<int>(pairs)},
            arena.take_span<Tile>(pairs),
            take_rows(arena, tokens, input_size * spec_.hidden),
            y,
            arena.take_span<int>(kernel_.geometry.matrices ? pairs : 0),
            take_rows(arena, padded_pairs, input_size * spec_.intermediate),
            y,
            arena.take_span<float>(std::max(tokens * spec_.hidden, staged_h * spec_.intermediate))};
  }

  void stage_inputs(const Pass& pass, const Scratch& scratch) const {
    const auto stage = [&](ActFormat format) {
      const bool spreads = kernel_.geometry.matrices && format == spec_.act_format;
      parallel_for(pass.x.rows, [&](std::int64_t token) {
        if (!pass.routes.has_local_expert(token)) return;
        stage_x(pass.x, format, scratch, token);
        if (spreads) spread_x(pass.routes, scratch, token);
      });
    };
    for (int at = 0; kernel_.geometry.matrices && at < scratch.sorted.starts.back(); ++at) {
      scratch.positions[scratch.sorted.pairs[at]] = at;
    }
    if (pass.adapters.ids != nullptr) {  // Adapters see x before it is quantised.
      stage(ActFormat::kBf16);
      scratch.adapters->shrink(0, kernel_, scratch.x);
      if (spec_.act_format == ActFormat::kBf16) return;
    }
    stage(spec_.act_format);
  }

  void stage_intermediates(const Pass& pass, const Scratch& scratch) const {
    if (scratch.adapters != nullptr) scratch.adapters->shrink(1, kernel_, scratch.h);
    if (spec_.act_format == ActFormat::kBf16 && pass.adapters.h == nullptr) return;
    parallel_for(scratch.sorted.starts.back(), [&](std::int64_t row) {
      if (pass.adapters.h != nullptr) hand_over_h(pass.adapters.h, scratch, row);
      if (spec_.act_format != ActFormat::kBf16) quantize_h(scratch, row);
    });
  }

  // Inputs hold code * block scale. The static or tensor scale multiplies the sums.
  void stage_x(Matrix x, ActFormat format, const Scratch& scratch, std::int64_t token) const {
    const int row = static_cast<int>(token);
    if (kernel_.geometry.paired && x.element == Element::kBf16 && format == ActFormat::kBf16) {
      std::memcpy(scratch.x[token], x.row_data(0, row), x.row_bytes());
      return;
    }
    const std::span values = scratch.staging.subspan(token * spec_.hidden, spec_.hidden);
    x.tensor_scale = nullptr;
    read_values(x, 0, row, 0, values);
    if (bits_per_element(x.element) >= 16) quantize_in_place(values, format, x_scale_);
    write_values(values, scratch.x[token], input_dtype_, 0);
  }

  // Copies a token's x to each of its pairs, and pads their rows of x and h.
  void spread_x(const RouteTable& routes, const Scratch& scratch, std::int64_t token) const {
    const auto pad = [](void* row, int columns) {
      std::fill_n(static_cast<std::uint16_t*>(row) + columns, round_up(columns, 32) - columns, 0);
    };
    for (int slot = 0; slot < routes.slots(); ++slot) {
      if (routes.local_expert(token, slot) < 0) continue;
      const int position = scratch.positions[token * routes.slots() + slot];
      std::memcpy(scratch.sorted_x[position], scratch.x[token], 2UL * spec_.hidden);
      pad(scratch.sorted_x[position], spec_.hidden);
      pad(scratch.h[position], spec_.intermediate);
    }
  }

  void hand_over_h(std::uint16_t* out, const Scratch& scratch, std::int64_t row) const {
    const std::size_t columns = spec_.intermediate;
    out += scratch.sorted.pairs[row] * columns;
    if (kernel_.geometry.paired) {
      std::memcpy(out, scratch.h[row], 2 * columns);
    } else {
      write_values({static_cast<const float*>(scratch.h[row]), columns}, out, DType::kBFloat16, 0);
    }
  }

  void quantize_h(const Scratch& scratch, std::int64_t row) const {
    const std::span values = scratch.staging.subspan(row * spec_.intermediate, spec_.intermediate);
    const Matrix h{.element = kernel_.geometry.paired ? Element::kBf16 : Element::kFp32,
                   .data = static_cast<const std::uint8_t*>(scratch.h[row])};
    read_values(h, 0, 0, 0, values);
    quantize_in_place(values, spec_.act_format, h_scale_);
    write_values(values, scratch.h[row], input_dtype_, 0);
  }

  // What a GEMM reads and writes for one sorted pair.
  struct PairOperands {
    const void* input;
    float input_scale;
    void* output;
  };

  template <typename Describe>
  void multiply(const PackedWeights& weights, ActivationKind activation, const Scratch& scratch,
                const Describe& describe) const {
    const std::span<const Tile> tiles = scratch.tiles;
    const bool is_first = &weights == &w1_;
    const Geometry& geometry = kernel_.geometry;
    const Schedule schedule(std::ssize(tiles), weights.bands(), geometry.vectors * geometry.lanes,
                            thread_count());
    const bool free_decoding = geometry.paired && bits_per_element(weights.format().element) == 4 &&
                               decodes_nibbles_for_free();
    parallel_for(std::ssize(tiles) * schedule.tasks_per_tile, [&](std::int64_t task) {
      const Tile& tile = tiles[task / schedule.tasks_per_tile];
      const int band = static_cast<int>(task % schedule.tasks_per_tile) * schedule.bands_per_task;
      std::array<const void*, kMaxTileTokens> inputs;
      std::array<float, kMaxTileTokens> input_scales;
      std::array<void*, kMaxTileTokens> outputs;
      for (int token = 0; token < tile.tokens; ++token) {
        const PairOperands operands = describe(tile.first + token);
        inputs[token] = operands.input;
        input_scales[token] = operands.input_scale;
        outputs[token] = operands.output;
      }
      std::array<TokenAdapter, kMaxTileTokens> token_adapters;
      const BandAdapters adapters =
          scratch.adapters == nullptr
              ? BandAdapters{}
              : scratch.adapters->describe(is_first ? 0 : 1, tile, token_adapters.data());
      const int end_output = (band + schedule.bands_per_task) * weights.band_outputs();
      kernel_.run({.format = weights.format(),
                   .weights = weights.band(tile.expert, band),
                   .first_output = band * weights.band_outputs(),
                   .end_output = std::min(end_output, weights.outputs()),
                   .tokens = tile.tokens,
                   .inputs = inputs.data(),
                   .input_scales = input_scales.data(),
                   .input_stride =
                       static_cast<std::int64_t>((is_first ? scratch.sorted_x : scratch.h).stride),
                   .outputs = outputs.data(),
                   .adapters = adapters,
                   .skips_panels = free_decoding && tile.tokens <= kMostTokensWithoutPanels,
                   .activation = activation,
                   .params = activation_params_[tile.expert],
                   .gated = is_gated(activation),
                   .feeds_gemm = is_first});
    });
  }

  void project_up(const Pass& pass, const Scratch& scratch) const {
    const int slots = pass.routes.slots();
    const float scale = bits_per_element(pass.x.element) >= 16 ? x_scale_ : pass.x.expert_scale(0);
    multiply(w1_, spec_.activation, scratch, [&](int position) {
      const int pair = scratch.sorted.pairs[position];
      const float weight =
          spec_.weight_on_input ? pass.routes.weight(pair / slots, pair % slots) : 1.0F;
      const void* x =
          kernel_.geometry.matrices ? scratch.sorted_x[position] : scratch.x[pair / slots];
      return PairOperands{x, scale * weight, scratch.h[position]};
    });
  }

  void project_down(const Scratch& scratch) const {
    multiply(w2_, ActivationKind::kIdentity, scratch, [&](int position) {
      return PairOperands{scratch.h[position], h_scale_, scratch.y[scratch.sorted.pairs[position]]};
    });
  }

  void combine(const Pass& pass, const Rows& y, std::int64_t token) const {
    const RouteTable& routes = pass.routes;
    std::array<float, kCombineColumns> buffer;
    for (int first = 0; first < spec_.hidden; first += kCombineColumns) {
      const auto sums = std::span(buffer).first(std::min(kCombineColumns, spec_.hidden - first));
      std::ranges::fill(sums, 0.0F);
      const auto add = [&](float weight, const void* row) {
        const auto* values = static_cast<const std::uint16_t*>(row) + first;
        for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += weight * decode_bf16(values[i]);
      };
      for (int slot = 0; slot < routes.slots(); ++slot) {
        if (routes.local_expert(token, slot) < 0) continue;
        add(spec_.weight_on_input ? 1.0F : routes.weight(token, slot),
            y[token * routes.slots() + slot]);
      }
      if (const SharedRows& shared = pass.shared.results; shared.rows != nullptr) {
        add(shared.weight(token), shared.rows + token * spec_.hidden);
      }
      write_values(sums, pass.out, pass.out_dtype, token * spec_.hidden + first);
    }
  }

  std::string_view name_;
  BandKernel kernel_;
  DType input_dtype_;
  LayerSpec spec_;
  PackedWeights w1_;
  PackedWeights w2_;
  const ActivationParams* activation_params_ = nullptr;
  float x_scale_ = 1.0F;
  float h_scale_ = 1.0F;
};

}  // namespace

std::unique_ptr<Backend> make_backend(std::string_view name, const LayerSpec& spec,
                                      const ExpertWeights& weights) {
  const std::span sets = instruction_sets();
  const auto set = std::ranges::find(sets, name, &InstructionSet::name);
  if (set == sets.end() || !set->is_available()) {
    throw UnsupportedError("this processor cannot run the " + std::string(name) + " back end");
  }
  return std::make_unique<CpuBackend>(*set, spec, weights);
}

}  // namespace moefuse::cpu
