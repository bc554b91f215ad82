// A pass is: sort the pairs, stage x, GEMM1 with the activation, quantise h if asked, GEMM2, and
// combine. Each step is one parallel_for whose tasks write disjoint results.
#include "cpu/backend.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "backend/arena.h"
#include "backend/host_routing.h"
#include "backend/host_rows.h"
#include "backend/parallel.h"
#include "cpu/packing.h"
#include "cpu/schedule.h"
#include "moefuse/error.h"

namespace moefuse::cpu {
namespace {

// __builtin_cpu_supports also checks that the operating system saves the registers. Every
// processor with AVX2 and FMA has F16C.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vbmi");
}

// Zen 5 decodes four-bit codes on spare pipes, in the shadow of six tokens' BF16 dot products, so
// a decoded panel only adds work. Zen 4 stores too slowly for such tiles. Of the processors with
// BF16, only Zen 5 has VP2INTERSECT.
bool decodes_nibbles_for_free() { return __builtin_cpu_supports("avx512vp2intersect"); }

struct InstructionSet {
  std::string_view name;
  const BandKernel* kernel;
  const BandKernel* fp32_kernel;  // For inputs that BF16 cannot hold.
  bool (*is_available)();
};

constexpr std::array<InstructionSet, 4> kInstructionSets = {{
    {"avx512_bf16", &kAvx512Bf16Kernel, &kAvx512Kernel, has_avx512_bf16},
    {"avx512", &kAvx512Kernel, &kAvx512Kernel, has_avx512},
    {"avx2", &kAvx2Kernel, &kAvx2Kernel, has_avx2},
    {"scalar", &kScalarKernel, &kScalarKernel, [] { return true; }},
}};

constexpr std::array kTileTokenChoices = {96, 48, kMaxTileTokens};  // The default is first.
constexpr int kMostTokensWithoutPanels = 96;  // About where panels draw level for NVFP4.
constexpr int kCombineColumns = 1024;

bool has_fp32_scales(ActFormat format) {
  return format == ActFormat::kFp8Token || format == ActFormat::kFp8Block;
}

// A [rows, columns] array of BF16 or FP32.
struct Rows {
  std::byte* data = nullptr;
  std::size_t stride = 0;

  void* operator[](std::size_t row) const { return data + row * stride; }
};

struct Scratch {
  PairsByExpert sorted;
  std::span<Tile> tiles;
  Rows x;                    // By token, as the kernel's inputs.
  Rows h;                    // By sorted position, as the kernel's inputs.
  Rows y;                    // By pair, in BF16.
  std::span<float> staging;  // Rows of x, and then of h, while they are quantised.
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
    return {.tile_tokens = std::min(kTileTokenChoices[0], cap)};
  }

  void run(const Pass& pass) const override {
    if (pass.adapters.present()) throw UnsupportedError("this CPU back end has no adapters");
    run_preludes(pass);
    Arena arena(pass.workspace);
    Scratch scratch = cut(arena, pass.x.rows, pass.routes.top_k);
    if (!pass.finalize) scratch.y = {static_cast<std::byte*>(pass.out), 2UL * spec_.hidden};
    scratch.sorted.sort(pass.routes, pass.x.rows);
    scratch.tiles = list_tiles(scratch.sorted.starts, pass.tactic.tile_tokens, scratch.tiles);

    parallel_for(pass.x.rows, [&](std::int64_t token) {
      if (pass.routes.has_local_expert(token)) stage_x(pass.x, scratch, token);
    });
    project_up(pass, scratch);
    if (spec_.act_format != ActFormat::kBf16) {
      parallel_for(scratch.sorted.starts.back(), [&](std::int64_t row) { stage_h(scratch, row); });
    }
    project_down(scratch);
    if (pass.finalize) {
      parallel_for(pass.x.rows, [&](std::int64_t token) { combine(pass, scratch.y, token); });
    }
  }

 private:
  Scratch cut(Arena& arena, std::size_t tokens, int top_k) const {
    const std::size_t pairs = tokens * (top_k + spec_.shared_experts);
    const std::size_t input_size = kernel_.geometry.paired ? 2 : 4;
    const auto rows = [&](std::size_t count, std::size_t row_bytes) {
      // An odd number of cache lines, so that a tile's rows fall in different cache sets.
      const std::size_t stride = (ceil_div<std::size_t>(row_bytes, 64) | 1U) * 64;
      return Rows{arena.take<std::byte>(count * stride), stride};
    };
    const std::size_t staged_h = spec_.act_format == ActFormat::kBf16 ? 0 : pairs;
    return {{arena.take_span<int>(spec_.stored_experts() + 1), arena.take_span<int>(pairs)},
            arena.take_span<Tile>(pairs),
            rows(tokens, input_size * spec_.hidden),
            rows(pairs, input_size * spec_.intermediate),
            rows(pairs, 2UL * spec_.hidden),
            arena.take_span<float>(std::max(tokens * spec_.hidden, staged_h * spec_.intermediate))};
  }

  // Inputs hold code * block scale. The static or tensor scale multiplies the sums.
  void stage_x(Matrix x, const Scratch& scratch, std::int64_t token) const {
    const int row = static_cast<int>(token);
    if (kernel_.geometry.paired && x.element == Element::kBf16 &&
        spec_.act_format == ActFormat::kBf16) {
      std::memcpy(scratch.x[token], x.row_data(0, row), x.row_bytes());
      return;
    }
    const std::span values = scratch.staging.subspan(token * spec_.hidden, spec_.hidden);
    x.tensor_scale = nullptr;
    read_values(x, 0, row, 0, values);
    if (bits_per_element(x.element) >= 16) quantize_in_place(values, spec_.act_format, x_scale_);
    write_values(values, scratch.x[token], input_dtype_, 0);
  }

  void stage_h(const Scratch& scratch, std::int64_t row) const {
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
  void multiply(const PackedWeights& weights, ActivationKind activation,
                std::span<const Tile> tiles, const Describe& describe) const {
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
      const int end_output = (band + schedule.bands_per_task) * weights.band_outputs();
      kernel_.run({.format = weights.format(),
                   .weights = weights.band(tile.expert, band),
                   .first_output = band * weights.band_outputs(),
                   .end_output = std::min(end_output, weights.outputs()),
                   .tokens = tile.tokens,
                   .inputs = inputs.data(),
                   .input_scales = input_scales.data(),
                   .outputs = outputs.data(),
                   .skips_panels = free_decoding && tile.tokens <= kMostTokensWithoutPanels,
                   .activation = activation,
                   .params = activation_params_[tile.expert],
                   .gated = is_gated(activation),
                   .feeds_gemm = &weights == &w1_});
    });
  }

  void project_up(const Pass& pass, const Scratch& scratch) const {
    const int slots = pass.routes.slots();
    const float scale = bits_per_element(pass.x.element) >= 16 ? x_scale_ : pass.x.expert_scale(0);
    multiply(w1_, spec_.activation, scratch.tiles, [&](int position) {
      const int pair = scratch.sorted.pairs[position];
      const float weight =
          spec_.weight_on_input ? pass.routes.weight(pair / slots, pair % slots) : 1.0F;
      return PairOperands{scratch.x[pair / slots], scale * weight, scratch.h[position]};
    });
  }

  void project_down(const Scratch& scratch) const {
    multiply(w2_, ActivationKind::kIdentity, scratch.tiles, [&](int position) {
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

std::vector<std::string> all_backends() {
  std::vector<std::string> names(kInstructionSets.size());
  std::ranges::transform(kInstructionSets, names.begin(), &InstructionSet::name);
  return names;
}

std::vector<std::string> available_backends() {
  std::vector<std::string> names;
  for (const InstructionSet& set : kInstructionSets) {
    if (set.is_available()) names.emplace_back(set.name);
  }
  return names;
}

std::unique_ptr<Backend> make_backend(std::string_view name, const LayerSpec& spec,
                                      const ExpertWeights& weights) {
  const auto* set = std::ranges::find(kInstructionSets, name, &InstructionSet::name);
  if (set == kInstructionSets.end() || !set->is_available()) {
    throw UnsupportedError("this processor cannot run the " + std::string(name) + " back end");
  }
  return std::make_unique<CpuBackend>(*set, spec, weights);
}

}  // namespace moefuse::cpu
