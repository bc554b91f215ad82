// A pass on the GPU is one chain of kernels:
//
//   [sort]  [stage x]  [spread x]  GEMM1  [stage h]  GEMM2  combine
#include "cuda/backend.h"

#include <array>

#include "backend/arena.h"
#include "cuda/gemm/mma/gemm.h"
#include "cuda/gemm/wgmma/gemm.h"
#include "cuda/planner.h"
#include "cuda/routing/sort.h"
#include "cuda/rows/combine.h"
#include "cuda/rows/spread_rows.h"
#include "cuda/rows/stage_rows.h"
#include "cuda/weights/weights.h"

namespace moefuse::cuda {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "reading a device attribute");
  return value;
}

// Rows that a GEMM reads: BF16, or E4M3 codes and their scales.
struct Operand {
  std::uint8_t* rows = nullptr;
  float* scales = nullptr;
};

struct Workspace {
  unsigned* tickets = nullptr;
  int* local_pairs = nullptr;
  int* block_counts = nullptr;
  int* places = nullptr;
  TileList tiles;
  Operand x;
  std::uint8_t* h_values = nullptr;  // BF16.
  Operand h;                         // The same rows, unless GEMM2 reads FP8.
  std::uint8_t* y = nullptr;         // Until GEMM2, the spread rows of x and their scales.
};

class GpuBackend final : public Backend {
 public:
  GpuBackend(const LayerSpec& spec, const ExpertWeights& weights, bool chained, bool has_wgmma,
             Stream stream)
      : spec_(spec),
        limits_{attribute(cudaDevAttrMultiProcessorCount, spec.device.index),
                attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, spec.device.index),
                attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, spec.device.index)},
        chained_(chained),
        has_wgmma_(has_wgmma),
        weights_{DeviceWeights(spec, weights.gate, up_of(weights)),
                 DeviceWeights(spec, weights.down, nullptr)},
        planner_(spec, weights_[0].view(), weights_[1].view(), limits_, has_wgmma) {
    const std::size_t params_bytes = spec.activation_params.size() * sizeof(ActivationParams);
    constants_ = spec.allocate(2 * sizeof(float) + params_bytes, spec.device);
    auto* params = reinterpret_cast<ActivationParams*>(static_scales() + 2);
    upload(params, spec.activation_params.data(), params_bytes, stream);
    weights_[0].set_activation(spec.activation, params);
    weights_[1].set_activation(ActivationKind::kIdentity, params);
    for (int i = 0; i < 2; ++i) {
      mma::configure(weights_[i].view().policy, limits_);
      if (has_wgmma) maps_[i] = wgmma::configure(weights_[i].view(), limits_);
    }
    check_weights(weights, stream);
    reload(weights, stream);
  }

  [[nodiscard]] std::string_view name() const override {
    return has_wgmma_ ? "hopper" : "portable";
  }

  void check_weights(const ExpertWeights& weights, Stream stream) const override {
    const DeviceGuard guard(spec_.device.index);
    weights_[0].require_packable("w1", weights.gate, stream);
    if (up_of(weights) != nullptr) weights_[0].require_packable("w1", weights.up, stream);
    weights_[1].require_packable("w2", weights.down, stream);
  }

  void reload(const ExpertWeights& weights, Stream stream) override {
    const DeviceGuard guard(spec_.device.index);
    weights_[0].load(weights.gate, up_of(weights), stream);
    weights_[1].load(weights.down, nullptr, stream);
    const std::array scales{weights.x_scale, weights.h_scale};
    upload(static_scales(), scales.data(), sizeof scales, stream);
  }

  [[nodiscard]] bool borrows_weights(int gemm) const override {
    return !is_packed(weights_.at(gemm - 1).view().policy);
  }

  [[nodiscard]] std::size_t workspace_size(int tokens, int top_k) const override {
    Arena arena;
    lay_out(arena, tokens, top_k);
    return arena.size();
  }

  [[nodiscard]] std::vector<Tactic> tactics(const PassShape& shape) const override {
    return planner_.candidates(shape);
  }

  [[nodiscard]] Tactic default_tactic(const PassShape& shape) const override {
    return planner_.choose(shape);
  }

  void run(const Pass& pass) const override {
    const DeviceGuard guard(spec_.device.index);
    const Queue queue{pass.stream, chained_};
    const int tokens = pass.x.rows;
    const int pairs = tokens * pass.routes.slots();
    Arena arena(pass.workspace);
    const Workspace space = lay_out(arena, tokens, pass.routes.top_k);

    Gemm gemm;
    gemm.routes = pass.routes;
    const Sorter sorter = planner_.sorter(tokens, pass.routes.top_k, pass.tactic);
    if (sorter == Sorter::kKernel) gemm.tiles = space.tiles;
    gemm.tiles.tile_tokens = pass.tactic.tile_tokens;
    gemm.tiles.capacity = sorter == Sorter::kNobody ? pairs
                                                    : tile_capacity(pairs, spec_.stored_experts(),
                                                                    pass.tactic.tile_tokens);
    const bool spreads = planner_.spreads_input(tokens, pass.routes.top_k, pass.tactic);
    if (sorter == Sorter::kKernel) {
      gemm.ticket = space.tickets;
      sort_pairs({pass.routes, pairs, gemm.tiles, space.block_counts, space.tickets,
                  space.local_pairs, spreads ? space.places : nullptr},
                 queue);
    } else if (sorter == Sorter::kEveryBlock) {
      gemm.tiles.unsorted_pairs = pairs;
    }

    gemm.input = input_of_gemm1(pass, space.x, queue);
    gemm.input.pairs_per_row = pass.routes.slots();
    gemm.input.weighted = spec_.weight_on_input;
    gemm.routes_are_ready = spreads || gemm.input.rows == space.x.rows;
    if (spreads) spread(gemm.input, pass, space, queue);
    gemm.output = output_of_gemm1(pass.tactic, space);
    gemm.output.sorted = pass.tactic.kernel == Kernel::kWgmma;
    multiply(0, gemm, pass, queue);

    gemm.input = input_of_gemm2(pass, space, gemm.output, queue);
    gemm.input.sorted = gemm.output.sorted;
    gemm.output = {.rows = pass.finalize ? space.y : static_cast<std::uint8_t*>(pass.out)};
    if (gemm.ticket != nullptr) ++gemm.ticket;
    gemm.routes_are_ready = true;
    multiply(1, gemm, pass, queue);

    if (pass.finalize) {
      combine({pass.routes, tokens, spec_.hidden, !spec_.weight_on_input, space.y, pass.out,
               pass.out_dtype},
              queue);
    }
  }

 private:
  [[nodiscard]] const Projection* up_of(const ExpertWeights& weights) const {
    return is_gated(spec_.activation) ? &weights.up : nullptr;
  }

  // Of x and of h.
  [[nodiscard]] float* static_scales() const { return static_cast<float*>(constants_.get()); }

  [[nodiscard]] bool reads_fp8(int gemm) const {
    return has_fp8_operands(weights_[gemm].view().policy);
  }

  // The source is pageable, so the runtime has taken a copy by the time this returns.
  static void upload(void* to, const void* from, std::size_t bytes, Stream stream) {
    check(
        cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, static_cast<cudaStream_t>(stream)),
        "copying constants to the GPU");
  }

  Workspace lay_out(Arena& arena, std::int64_t tokens, int top_k) const {
    const std::int64_t pairs = tokens * (top_k + spec_.shared_experts);
    const auto operand = [&](int gemm, std::int64_t rows) {
      const GemmWeights& weights = weights_[gemm].view();
      return Operand{arena.take<std::uint8_t>(rows * input_row_bytes(weights)),
                     reads_fp8(gemm) ? arena.take<float>(rows * weights.depth_blocks()) : nullptr};
    };
    Workspace space;
    space.tickets = arena.take<unsigned>(2);
    space.local_pairs = arena.take<int>(1);
    space.places = arena.take<int>(pairs);
    space.block_counts = arena.take<int>(std::int64_t{kMaxSortBlocks} * spec_.stored_experts());
    space.tiles.entries = arena.take<TileGroup>(pairs);
    space.tiles.pairs = arena.take<int>(pairs);
    space.x = operand(0, tokens);
    space.h = operand(1, pairs);
    space.h_values =
        reads_fp8(1) ? arena.take<std::uint8_t>(pairs * 2 * spec_.intermediate) : space.h.rows;
    space.y = arena.take<std::uint8_t>(pairs * 2 * spec_.hidden);
    return space;
  }

  // Describes what stage_rows writes for a GEMM. `tensor_scale` is the rows' own or the static one.
  [[nodiscard]] GemmInput staged_input(int gemm, const Operand& operand,
                                       const float* tensor_scale) const {
    GemmInput input{operand.rows, input_row_bytes(weights_[gemm].view())};
    if (!reads_fp8(gemm) || spec_.act_format == ActFormat::kFp8Tensor) {
      input.tensor_scale = tensor_scale;
    } else if (spec_.act_format == ActFormat::kFp8Block) {
      input.block_scales = operand.scales;
    } else {
      input.row_scales = operand.scales;
    }
    return input;
  }

  [[nodiscard]] bool quantizes_input(int gemm, const Pass& pass) const {
    return pass.tactic.kernel == Kernel::kMma &&
           mma::quantizes_input(weights_[gemm].view(), spec_.act_format, pass.x.rows,
                                pass.tactic.tile_tokens);
  }

  [[nodiscard]] GemmInput unquantized_input(int gemm, const std::uint8_t* rows) const {
    return {.rows = rows,
            .row_bytes = 2 * weights_[gemm].view().depth,
            .tensor_scale = static_scale(gemm),
            .unquantized = true};
  }

  [[nodiscard]] const float* static_scale(int gemm) const {
    const bool is_static =
        spec_.act_format == ActFormat::kFp8Tensor || spec_.act_format == ActFormat::kNvfp4;
    return is_static ? static_scales() + gemm : nullptr;
  }

  [[nodiscard]] GemmInput input_of_gemm1(const Pass& pass, const Operand& staged,
                                         const Queue& queue) const {
    const Matrix& x = pass.x;
    if (x.element == Element::kBf16 && spec_.act_format == ActFormat::kBf16) {
      return {x.data, static_cast<int>(x.row_bytes())};
    }
    if (x.element == Element::kBf16 && quantizes_input(0, pass)) {
      return unquantized_input(0, x.data);
    }
    const bool quantised = bits_per_element(x.element) < 16;
    if (quantised && reads_fp8(0)) {
      GemmInput input{x.data, static_cast<int>(x.row_bytes())};
      (spec_.act_format == ActFormat::kFp8Block ? input.block_scales : input.row_scales) =
          static_cast<const float*>(x.scale);
      input.tensor_scale = x.tensor_scale;
      return input;
    }
    stage_rows({x, spec_.act_format, static_scale(0), staged.rows, staged.scales, RowRole::kTokens,
                pass.routes},
               queue);
    return staged_input(0, staged, quantised ? x.tensor_scale : static_scale(0));
  }

  // FP8 rows leave half of y for their scales.
  void spread(GemmInput& input, const Pass& pass, const Workspace& space,
              const Queue& queue) const {
    const std::int64_t pairs = std::int64_t{pass.x.rows} * pass.routes.slots();
    auto* sorted_scales = reinterpret_cast<float*>(space.y + pairs * input.row_bytes);
    const bool has_blocks = input.block_scales != nullptr;
    const float*& scales = has_blocks ? input.block_scales : input.row_scales;
    const int row_scales = has_blocks          ? weights_[0].view().depth_blocks()
                           : scales != nullptr ? 1
                                               : 0;
    spread_rows({pass.routes, pass.x.rows, space.places, input.rows, input.row_bytes, space.y,
                 scales, row_scales, sorted_scales},
                queue);
    input.rows = space.y;
    if (scales != nullptr) scales = sorted_scales;
    input.sorted = true;
  }

  // The wgmma kernel quantises h itself when a block's features decide their own scale.
  [[nodiscard]] GemmOutput output_of_gemm1(const Tactic& tactic, const Workspace& space) const {
    if (tactic.kernel == Kernel::kWgmma && reads_fp8(0) && reads_fp8(1)) {
      if (spec_.act_format == ActFormat::kFp8Block) {
        return {GemmOutput::Kind::kFp8Block, space.h.rows, space.h.scales};
      }
      if (spec_.act_format == ActFormat::kFp8Tensor) {
        return {GemmOutput::Kind::kFp8Static, space.h.rows, nullptr, static_scale(1)};
      }
    }
    return {GemmOutput::Kind::kBf16, space.h_values};
  }

  [[nodiscard]] GemmInput input_of_gemm2(const Pass& pass, const Workspace& space,
                                         const GemmOutput& written, const Queue& queue) const {
    if (quantizes_input(1, pass)) return unquantized_input(1, space.h_values);
    if (written.kind == GemmOutput::Kind::kBf16 && spec_.act_format != ActFormat::kBf16) {
      const int pairs = pass.x.rows * pass.routes.slots();
      const Matrix h{.experts = 1,
                     .rows = pairs,
                     .columns = spec_.intermediate,
                     .data = space.h_values,
                     .stored_rows = pairs};
      stage_rows({h, spec_.act_format, static_scale(1), space.h.rows, space.h.scales,
                  RowRole::kPairs, pass.routes, written.sorted ? space.local_pairs : nullptr},
                 queue);
    }
    return staged_input(1, space.h, static_scale(1));
  }

  void multiply(int which, Gemm& gemm, const Pass& pass, const Queue& queue) const {
    const Tactic& tactic = pass.tactic;
    gemm.weights = weights_[which].view();
    const int tiles = planner_.expected_tiles(pass.x.rows, pass.routes.top_k, tactic.tile_tokens);
    if (tactic.kernel == Kernel::kWgmma) {
      // Measured: in large batches, weights read in place load more slowly if marked for eviction.
      gemm.evicts_weights = is_packed(gemm.weights.policy) || pass.x.rows <= 128;
      wgmma::launch_gemm(gemm, maps_[which], pass.x.rows * pass.routes.slots(), tiles, limits_,
                         queue);
    } else {
      mma::launch_gemm(gemm, which == 0 ? tactic.gemm1_split : tactic.gemm2_split, tiles, limits_,
                       queue);
    }
  }

  std::array<wgmma::WeightMaps, 2> maps_{};
  LayerSpec spec_;
  GpuLimits limits_;
  bool chained_;
  bool has_wgmma_;
  std::array<DeviceWeights, 2> weights_;
  Planner planner_;
  std::shared_ptr<void> constants_;  // The static scales, then each expert's ActivationParams.
};

}  // namespace

std::unique_ptr<Backend> make_backend(const LayerSpec& spec, const ExpertWeights& weights,
                                      bool portable, Stream stream) {
  const DeviceGuard guard(spec.device.index);
  const bool is_hopper = attribute(cudaDevAttrComputeCapabilityMajor, spec.device.index) == 9;
  return std::make_unique<GpuBackend>(spec, weights, is_hopper, is_hopper && !portable, stream);
}

}  // namespace moefuse::cuda
