// A pass on the GPU is one chain of kernels, of which a family may take over several:
//
//   [logits]  [route]  [sort]  [stage x]  [spread x]  GEMM1  [stage h]  GEMM2  combine
//
// A shared expert that the family cannot take has a chain of its own, on a second stream. With a
// cache of experts, all from the sort to GEMM2 runs once for each of the cache's waves.
#include "cuda/backend.h"

#include <array>
#include <optional>

#include "backend/cuda_device.h"
#include "backend/memory.h"
#include "cuda/adapters/stage.h"
#include "cuda/cache/cache.h"
#include "cuda/chain.h"
#include "cuda/routing/logits.h"
#include "cuda/routing/route.h"
#include "cuda/runtime/side_stream.h"
#include "cuda/weights/pack.h"
#include "cuda/weights/weights.h"

namespace moefuse::cuda {
namespace {

Problem problem_of(const LayerSpec& spec, const ExpertWeights& weights) {
  const DeviceProperties& gpu = device_properties(spec.device.index);
  Problem problem{
      spec,
      {describe_weights(spec, weights.gemm(0)), describe_weights(spec, weights.gemm(1))},
      {gpu.multiprocessors, static_cast<int>(gpu.shared_bytes_per_block),
       static_cast<int>(gpu.shared_bytes_per_multiprocessor)}};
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
        adapter_stage_(problem_, hopper),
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
    const auto bind_to = [](std::array<GemmWeights, 2>& gemms, const Binding& to) {
      std::span own = to.own;
      for (int i = 0; i < 2; ++i) {
        bind_weights(gemms[i], to.in_place.gemm(i), own);
        gemms[i].activation_params = to.activation_params;
        gemms[i].experts = to.in_place.down.weights.experts;
      }
    };
    bind_to(gemms_, rows);
    bind_to(problem_.gemms, rows.resident == nullptr ? rows : *rows.resident);
    cache_ = static_cast<ExpertCache*>(rows.cache);
    for (const auto& family : planner_.families()) family->prepare();
    adapter_stage_.bind();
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

  [[nodiscard]] std::size_t adapter_workspace_size(int tokens, int top_k,
                                                   const AdapterJob& job) const override {
    return adapter_stage_.workspace_size(tokens, top_k, job);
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
    if (pass.shared.backend == nullptr) return run_pass(pass, queue, {});
    const auto& shared = static_cast<const GpuBackend&>(*pass.shared.backend);
    const PassShape shape = pass.shape();
    const Family& family = planner_.family_of(pass.tactic);
    if (!pass.adapters.present() && family.takes_shared(shape, pass.tactic, shared.problem_)) {
      const Pass own = pass.shared.pass(pass, &pass.tactic);
      Chain beside = shared.chain_of(own, queue);
      return run_pass(pass, queue, {.gate = pass.shared.gate, .shared = &beside});
    }

    // Blocks with dealt work must all start at once, so the two chains then divide the GPU. The
    // shared expert gets more than its due, and its kernels take no room before they can use it.
    double share = 0;
    if (family.forms(shape, pass.tactic).is_dealt) {
      const double effort = 1.3 * shared.problem_.effort({shape.tokens, 0});
      share = std::clamp(effort / (effort + problem_.effort(shape)), 0.08, 0.9);
    }
    const SideStream& side = SideStream::of(pass.stream, spec_.device.index);
    Pass own = pass.shared.pass(pass);
    own.stream = side.fork();
    shared.run_pass(own, {own.stream, chained_ && share == 0},
                    {.gate = pass.shared.gate, .gpu_share = share == 0 ? 1 : share});
    run_pass(pass, queue, {.side = &side, .gpu_share = 1 - share});
  }

 private:
  // How a chain meets the shared expert: in the same launches, or from another stream.
  struct Meeting {
    LogitsJob gate;
    Chain* shared = nullptr;
    const SideStream* side = nullptr;
    double gpu_share = 1;
  };

  [[nodiscard]] Chain chain_of(const Pass& pass, const Queue& queue,
                               const Setting& setting = {}) const {
    return {problem_, planner_, constants_->static_scales, pass, queue, setting};
  }

  void run_pass(const Pass& pass, const Queue& queue, Meeting meeting) const {
    Setting setting{.follows_logits = pass.logits.experts > 0 || meeting.gate.experts > 0};
    if (setting.follows_logits) {
      compute_logits(pass.logits, meeting.gate, problem_.limits.multiprocessors, queue);
    }
    if (pass.routing.tokens > 0) route(pass.routing, queue);
    if (cache_ == nullptr)
      return run_chain(chain_of(pass, queue, setting), pass.routes, meeting, true);

    ExpertCache::Lease lease(*cache_, pass, chain_of(pass, queue).forms().reads_host, queue);
    setting.lock = lease.lock();
    setting.is_wave = lease.waves() > 1;
    setting.cached_rows = lease.cached_rows();
    setting.host_weights = gemms_.data();
    Pass part = pass;
    for (int wave = 0; wave < lease.waves(); ++wave) {
      part.routes = lease.start(wave);
      run_chain(chain_of(part, queue, setting), pass.routes, meeting, wave + 1 == lease.waves());
      meeting.shared = nullptr;
      setting.follows_logits = false;
    }
  }

  // `routes` are those of the whole pass, which the last chain ends.
  void run_chain(Chain chain, const RouteTable& routes, const Meeting& meeting,
                 bool is_last) const {
    const auto& [gate, shared, side, gpu_share] = meeting;
    const Pass& pass = chain.pass();
    const Queue& queue = chain.queue();
    Combine sum = chain.last_sum();
    const bool combines = pass.finalize && chain.forms().combines && side == nullptr;
    if (pass.adapters.present()) {
      adapter_stage_.run(chain, routes, gpu_share);
    } else {
      const bool is_direct =
          chain.takes_x_as_it_is() && (shared == nullptr || shared->takes_x_as_it_is());
      for (const auto gemm : {&Chain::gemm1, &Chain::gemm2}) {
        Launch step = (chain.*gemm)();
        std::optional<Launch> beside;
        if (shared != nullptr) step.shared = &beside.emplace((shared->*gemm)());
        step.combine = combines && step.which == 1 ? &sum : nullptr;
        step.gpu_share = gpu_share;
        step.x_is_ready = chain.setting().follows_logits && is_direct;
        step.family.launch(step, queue);
      }
    }
    if (!is_last) return;
    if (side != nullptr) side->join();
    sum.routes = routes;
    if (pass.finalize && !combines) combine(sum, queue);
  }

  Problem problem_;
  const LayerSpec& spec_ = problem_.spec;
  std::array<GemmWeights, 2> gemms_ = problem_.gemms;  // On all the rows, resident or not.
  Planner planner_;
  AdapterStage adapter_stage_;
  ExpertCache* cache_ = nullptr;
  std::string_view name_;
  bool chained_;
  std::shared_ptr<Constants> constants_;  // On the device.
};

}  // namespace

std::unique_ptr<Backend> make_backend(const LayerSpec& spec, const ExpertWeights& weights,
                                      bool portable) {
  const bool is_hopper = device_properties(spec.device.index).runs_hopper_code;
  return std::make_unique<GpuBackend>(spec, weights, is_hopper, is_hopper && !portable);
}

}  // namespace moefuse::cuda
