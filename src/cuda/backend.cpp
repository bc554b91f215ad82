// A pass on the GPU is one chain of kernels, of which a family may take over several:
//
//   [logits]  [route]  [sort]  [stage x]  [spread x]  GEMM1  [stage h]  GEMM2  combine
//
// A shared expert that the family cannot take has a chain of its own, on a second stream.
#include "cuda/backend.h"

#include <array>
#include <optional>

#include "backend/memory.h"
#include "cuda/chain.h"
#include "cuda/routing/logits.h"
#include "cuda/routing/route.h"
#include "cuda/runtime/side_stream.h"
#include "cuda/weights/pack.h"
#include "cuda/weights/weights.h"
#include "moefuse/error.h"

namespace moefuse::cuda {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "reading a device attribute");
  return value;
}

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

  void check_weights(int first_row, const ExpertWeights& weights, Stream stream) const override {
    const DeviceGuard guard(spec_.device.index);
    for (int i = 0; i < 2; ++i) {
      require_packable(gemms_[i], weights.gemm(i), first_row, spec_.allow_requantize,
                       &constants_->scratch, stream);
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
    lay_out(arena, problem_, planner_, tokens, top_k);
    return arena.size();
  }

  [[nodiscard]] std::vector<Tactic> tactics(const PassShape& shape) const override {
    return planner_.candidates(shape);
  }

  [[nodiscard]] Tactic default_tactic(const PassShape& shape) const override {
    return planner_.choose(shape);
  }

  void run(const Pass& pass) const override {
    if (pass.adapters.present()) throw UnsupportedError("the GPU back end has no adapters");
    const DeviceGuard guard(spec_.device.index);
    Chain chain = chain_of(pass, chained_);
    if (pass.shared.backend == nullptr) return run_chain(chain, {});
    const auto& shared = static_cast<const GpuBackend&>(*pass.shared.backend);
    const PassShape shape{pass.x.rows, pass.routes.top_k};
    if (planner_.family_of(pass.tactic).takes_shared(shape, pass.tactic, shared.problem_)) {
      const Pass own = pass.shared.pass(pass, &pass.tactic);
      Chain beside = shared.chain_of(own, chained_);
      return run_chain(chain, {.gate = pass.shared.gate, .shared = &beside});
    }

    // Blocks with dealt work must all start at once, so the two chains then divide the GPU. The
    // shared expert gets more than its due, and its kernels take no room before they can use it.
    double share = 0;
    if (chain.forms().is_dealt) {
      const double effort = 1.3 * shared.problem_.effort({shape.tokens, 0});
      share = std::clamp(effort / (effort + problem_.effort(shape)), 0.08, 0.9);
    }
    const SideStream& side = SideStream::of(pass.stream, spec_.device.index);
    Pass own = pass.shared.pass(pass);
    own.stream = side.fork();
    Chain beside = shared.chain_of(own, chained_ && share == 0);
    shared.run_chain(beside, {.gate = pass.shared.gate, .gpu_share = share == 0 ? 1 : share});
    run_chain(chain, {.side = &side, .gpu_share = 1 - share});
  }

 private:
  // How a chain meets the shared expert: in the same launches, or from another stream.
  struct Meeting {
    LogitsJob gate;
    Chain* shared = nullptr;
    const SideStream* side = nullptr;
    double gpu_share = 1;
  };

  [[nodiscard]] Chain chain_of(const Pass& pass, bool chained) const {
    return {problem_, planner_, constants_->static_scales, pass, {pass.stream, chained}};
  }

  void run_chain(Chain& chain, const Meeting& meeting) const {
    const auto& [gate, shared, side, gpu_share] = meeting;
    const Pass& pass = chain.pass();
    const Queue& queue = chain.queue();
    const bool has_logits = pass.logits.experts > 0 || gate.experts > 0;
    if (has_logits) compute_logits(pass.logits, gate, problem_.limits.multiprocessors, queue);

    if (pass.routing.tokens > 0) route(pass.routing, queue);

    const bool is_direct =
        chain.takes_x_as_it_is() && (shared == nullptr || shared->takes_x_as_it_is());
    const Combine sum = chain.last_sum();
    const bool combines = pass.finalize && chain.forms().combines && side == nullptr;
    for (const auto gemm : {&Chain::gemm1, &Chain::gemm2}) {
      Launch step = (chain.*gemm)();
      std::optional<Launch> beside;
      if (shared != nullptr) step.shared = &beside.emplace((shared->*gemm)());
      step.combine = combines && step.which == 1 ? &sum : nullptr;
      step.gpu_share = gpu_share;
      step.x_is_ready = has_logits && is_direct;
      step.family.launch(step, queue);
    }
    if (side != nullptr) side->join();
    if (pass.finalize && !combines) combine(sum, queue);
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
