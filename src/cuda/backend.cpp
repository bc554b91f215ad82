// A pass on the GPU is one chain of kernels:
//
//   [sort]  [stage x]  [spread x]  GEMM1  [stage h]  GEMM2  combine
#include "cuda/backend.h"

#include <array>

#include "backend/arena.h"
#include "backend/memory.h"
#include "cuda/planner.h"
#include "cuda/routing/sort.h"
#include "cuda/rows/combine.h"
#include "cuda/rows/spread_rows.h"
#include "cuda/rows/stage_rows.h"
#include "cuda/weights/pack.h"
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
  FamilyScratch family;
  TileList tiles;
  Operand x;
  std::uint8_t* h_values = nullptr;  // BF16.
  Operand h;                         // The same rows, unless GEMM2 reads FP8.
  std::uint8_t* y = nullptr;         // Until GEMM2, the spread rows of x and their scales.
};

Problem problem_of(const LayerSpec& spec, const ExpertWeights& weights) {
  const int device = spec.device.index;
  Problem problem{
      spec,
      {describe_weights(spec, weights.gemm(0)), describe_weights(spec, weights.gemm(1))},
      {attribute(cudaDevAttrMultiProcessorCount, device),
       attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
       attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor, device)}};
  problem.gemms[0].activation = spec.activation;
  return problem;
}

// What belongs to the layer and not to an expert.
struct Constants {
  float static_scales[2];  // Of x and of h.
  int scratch;
};

class GpuBackend final : public Backend {
 public:
  GpuBackend(const LayerSpec& spec, const ExpertWeights& weights, bool chained, bool hopper)
      : problem_(problem_of(spec, weights)),
        planner_(problem_, hopper),
        name_(hopper ? "hopper" : "portable"),
        chained_(chained),
        constants_(
            std::static_pointer_cast<Constants>(spec.allocate(sizeof(Constants), spec.device))) {}

  [[nodiscard]] std::string_view name() const override { return name_; }

  void check_weights(const ExpertWeights& weights, Stream stream) const override {
    const DeviceGuard guard(spec_.device.index);
    for (int i = 0; i < 2; ++i) {
      require_packable(gemms_[i], weights.gemm(i), spec_.allow_requantize, &constants_->scratch,
                       stream);
    }
  }

  [[nodiscard]] bool borrows_weights(int gemm) const override {
    return !is_packed(gemms_.at(gemm - 1).policy);
  }

  [[nodiscard]] std::vector<RowShape> own_rows() const override {
    std::vector<RowShape> shapes;
    list_rows(gemms_[0], "w1", shapes);
    list_rows(gemms_[1], "w2", shapes);
    return shapes;
  }

  void bind(const Binding& rows) override {
    const DeviceGuard guard(spec_.device.index);
    std::span own = rows.own;
    for (int i = 0; i < 2; ++i) {
      bind_weights(problem_.gemms[i], rows.in_place.gemm(i), own);
      problem_.gemms[i].activation_params = rows.activation_params;
    }
    for (const auto& family : planner_.families()) family->prepare();
  }

  void pack(int first_row, const ExpertWeights& weights, Stream stream) override {
    const DeviceGuard guard(spec_.device.index);
    for (int i = 0; i < 2; ++i) {
      cuda::pack(gemms_[i], first_row, weights.gemm(i).first, weights.gemm(i).second, stream);
    }
    const std::array scales{weights.x_scale, weights.h_scale};
    copy_and_wait(constants_->static_scales, scales.data(), sizeof scales, spec_.device, stream);
  }

  void unpack(int first_row, const ExpertWeights& out, Stream stream) const override {
    const DeviceGuard guard(spec_.device.index);
    for (int i = 0; i < 2; ++i) {
      require_unpackable(gemms_[i], out.gemm(i).name, first_row, out.down.weights.experts,
                         spec_.device, stream);
    }
    for (int i = 0; i < 2; ++i) {
      cuda::unpack(gemms_[i], first_row, out.gemm(i).first.weights, out.gemm(i).second.weights,
                   stream);
    }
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
    const PassShape shape{pass.x.rows, pass.routes.top_k};
    const Family& family = planner_.family_of(pass.tactic);
    const Forms forms = family.forms(shape, pass.tactic);
    Arena arena(pass.workspace);
    const Workspace space = lay_out(arena, shape.tokens, shape.top_k);

    Gemm gemm{.weights = gemms_[0], .routes = pass.routes};
    sort(gemm, pass, forms, space, queue);
    gemm.input = input_of_gemm1(pass, forms, space.x, queue);
    gemm.input.pairs_per_row = pass.routes.slots();
    gemm.input.weighted = spec_.weight_on_input;
    gemm.routes_are_ready = forms.sorted_x || gemm.input.rows == space.x.rows;
    if (forms.sorted_x) spread(gemm.input, pass, space, queue);
    gemm.output = output_of_gemm1(forms, space);
    family.launch(0, gemm, shape, pass.tactic, queue);

    gemm.weights = gemms_[1];
    gemm.input = input_of_gemm2(pass, forms, space, queue);
    gemm.input.sorted = forms.sorted_h;
    gemm.output = {.rows = pass.finalize ? space.y : static_cast<std::uint8_t*>(pass.out)};
    if (gemm.ticket != nullptr) ++gemm.ticket;
    gemm.routes_are_ready = true;
    family.launch(1, gemm, shape, pass.tactic, queue);

    if (pass.finalize) {
      combine({pass.routes, shape.tokens, spec_.hidden, !spec_.weight_on_input, space.y, pass.out,
               pass.out_dtype},
              queue);
    }
  }

 private:
  [[nodiscard]] bool reads_fp8(int gemm) const { return has_fp8_operands(gemms_[gemm].policy); }

  // Gives the GEMMs their list of tiles, and their counters if a kernel clears those.
  void sort(Gemm& gemm, const Pass& pass, const Forms& forms, const Workspace& space,
            const Queue& queue) const {
    const int pairs = pass.x.rows * pass.routes.slots();
    const int width = pass.tactic.tile_tokens;
    if (forms.sorter == Sorter::kKernel) gemm.tiles = space.tiles;
    gemm.tiles.tile_tokens = width;
    gemm.tiles.capacity = forms.sorter == Sorter::kNobody
                              ? pairs
                              : tile_capacity(pairs, spec_.stored_experts(), width);
    if (forms.sorter == Sorter::kKernel) {
      gemm.ticket = space.tickets;
      sort_pairs({pass.routes, pairs, gemm.tiles, space.block_counts, space.tickets,
                  space.local_pairs, forms.sorted_x ? space.family.places : nullptr},
                 queue);
    } else if (forms.sorter == Sorter::kEveryBlock) {
      gemm.tiles.unsorted_pairs = pairs;
    }
  }

  Workspace lay_out(Arena& arena, std::int64_t tokens, int top_k) const {
    const std::int64_t pairs = tokens * (top_k + spec_.shared_experts);
    const auto operand = [&](int gemm, std::int64_t rows) {
      const GemmWeights& weights = gemms_[gemm];
      return Operand{arena.take<std::uint8_t>(rows * input_row_bytes(weights)),
                     reads_fp8(gemm) ? arena.take<float>(rows * weights.depth_blocks()) : nullptr};
    };
    Workspace space;
    space.tickets = arena.take<unsigned>(2);
    space.local_pairs = arena.take<int>(1);
    for (const auto& family : planner_.families()) family->reserve(arena, pairs, space.family);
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
    GemmInput input{operand.rows, input_row_bytes(gemms_[gemm])};
    if (!reads_fp8(gemm) || spec_.act_format == ActFormat::kFp8Tensor) {
      input.tensor_scale = tensor_scale;
    } else if (spec_.act_format == ActFormat::kFp8Block) {
      input.block_scales = operand.scales;
    } else {
      input.row_scales = operand.scales;
    }
    return input;
  }

  [[nodiscard]] GemmInput unquantized_input(int gemm, const std::uint8_t* rows) const {
    return {.rows = rows,
            .row_bytes = 2 * gemms_[gemm].depth,
            .tensor_scale = static_scale(gemm),
            .unquantized = true};
  }

  [[nodiscard]] const float* static_scale(int gemm) const {
    const bool is_static =
        spec_.act_format == ActFormat::kFp8Tensor || spec_.act_format == ActFormat::kNvfp4;
    return is_static ? constants_->static_scales + gemm : nullptr;
  }

  [[nodiscard]] GemmInput input_of_gemm1(const Pass& pass, const Forms& forms,
                                         const Operand& staged, const Queue& queue) const {
    const Matrix& x = pass.x;
    if (x.element == Element::kBf16 && spec_.act_format == ActFormat::kBf16) {
      return {x.data, static_cast<int>(x.row_bytes())};
    }
    if (x.element == Element::kBf16 && forms.quantizes[0]) {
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
    const int row_scales = has_blocks ? gemms_[0].depth_blocks() : scales != nullptr ? 1 : 0;
    spread_rows({pass.routes, pass.x.rows, space.family.places, input.rows, input.row_bytes,
                 space.y, scales, row_scales, sorted_scales},
                queue);
    input.rows = space.y;
    if (scales != nullptr) scales = sorted_scales;
    input.sorted = true;
  }

  [[nodiscard]] GemmOutput output_of_gemm1(const Forms& forms, const Workspace& space) const {
    using Kind = GemmOutput::Kind;
    return {forms.h_kind, forms.h_kind == Kind::kBf16 ? space.h_values : space.h.rows,
            forms.h_kind == Kind::kFp8Block ? space.h.scales : nullptr,
            forms.h_kind == Kind::kFp8Static ? static_scale(1) : nullptr, forms.sorted_h};
  }

  [[nodiscard]] GemmInput input_of_gemm2(const Pass& pass, const Forms& forms,
                                         const Workspace& space, const Queue& queue) const {
    if (forms.quantizes[1]) return unquantized_input(1, space.h_values);
    if (forms.h_kind == GemmOutput::Kind::kBf16 && spec_.act_format != ActFormat::kBf16) {
      const int pairs = pass.x.rows * pass.routes.slots();
      const Matrix h{.experts = 1,
                     .rows = pairs,
                     .columns = spec_.intermediate,
                     .data = space.h_values,
                     .stored_rows = pairs};
      stage_rows({h, spec_.act_format, static_scale(1), space.h.rows, space.h.scales,
                  RowRole::kPairs, pass.routes, forms.sorted_h ? space.local_pairs : nullptr},
                 queue);
    }
    return staged_input(1, space.h, static_scale(1));
  }

  Problem problem_;
  const LayerSpec& spec_ = problem_.spec;
  const std::array<GemmWeights, 2>& gemms_ = problem_.gemms;
  Planner planner_;
  std::string_view name_;
  bool chained_;
  std::shared_ptr<Constants> constants_;  // On the device.
};

}  // namespace

std::unique_ptr<Backend> make_backend(const LayerSpec& spec, const ExpertWeights& weights,
                                      bool portable) {
  const bool is_hopper = attribute(cudaDevAttrComputeCapabilityMajor, spec.device.index) == 9;
  return std::make_unique<GpuBackend>(spec, weights, is_hopper, is_hopper && !portable);
}

}  // namespace moefuse::cuda
