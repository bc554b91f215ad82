#include "cuda/gemm/gemv/family.h"

#include <cmath>

#include "cuda/gemm/gemv/geometry.h"
#include "cuda/gemm/mma/geometry.h"

namespace moefuse::cuda::gemv {
namespace {

constexpr int kMaxCluster = 2;  // Larger ones do not find room beside GEMM1.

// Tactic::gemm2_split is the size of GEMM2's clusters.
class GemvFamily final : public Family {
 public:
  using Family::Family;

  [[nodiscard]] Kernel kernel() const override { return Kernel::kGemv; }

  // It saves latency, but streams a little slower than mma.sync, and is cut up for all of a token's
  // slots, whereas a rank with few of the experts may have one or none.
  [[nodiscard]] double cost(const PassShape& shape) const override {
    constexpr double kMostBytes = 128 << 20;
    const bool suits = (problem_.has_all_experts() || local_slots(shape) > 1) &&
                       fits(shape, choose(shape), nullptr) && problem_.effort(shape) <= kMostBytes;
    return suits ? 0.9 : INFINITY;
  }

  [[nodiscard]] Tactic choose(const PassShape& shape) const override {
    return {kernel(), 1, 1, local_slots(shape) >= kMaxCluster ? kMaxCluster : 1};
  }

  [[nodiscard]] std::vector<Tactic> tactics(const PassShape& shape,
                                            const Tactic& /*chosen*/) const override {
    std::vector<Tactic> tactics;
    for (int cluster = 1; cluster <= kMaxCluster; cluster *= 2) {
      const Tactic tactic{kernel(), 1, 1, cluster};
      if (fits(shape, tactic, nullptr)) tactics.push_back(tactic);
    }
    return tactics;
  }

  [[nodiscard]] Forms forms(const PassShape& /*shape*/, const Tactic& /*tactic*/) const override {
    const auto quantizes = [&](int which) {
      return mma::quantizes_input(problem_.gemms[which], problem_.spec.act_format, 1, 1);
    };
    return {.sorter = Sorter::kNobody, .quantizes = {quantizes(0), quantizes(1)}, .combines = true};
  }

  [[nodiscard]] bool takes_shared(const PassShape& shape, const Tactic& tactic,
                                  const Problem& shared) const override {
    return fits(shape, tactic, &shared);
  }

  void prepare() override {
    configure(problem_.limits);
    for (int i = 0; i < 2; ++i) maps_[i] = maps_of(problem_.gemms[i], i == 1, problem_.limits);
  }

  void launch(const Launch& step, const Queue& queue) const override {
    Work work{.is_gemm2 = step.which == 1, .x_is_ready = step.x_is_ready};
    if (step.combine != nullptr) work.combine = *step.combine;
    plan(work, step.shape, step.tactic,
         step.shared == nullptr ? nullptr : &step.shared->gemm.weights);
    for (int i = 0; i < (step.shared == nullptr ? 1 : 2); ++i) {
      const Launch& part = i == 0 ? step : *step.shared;
      Job& job = work.jobs[i];
      job.gemm = part.gemm;
      job.row_segments = ceil_div(
          job.row_slices * job.slice_bytes * (job.gemm.input.unquantized ? 2 : 1), kSegmentBytes);
      work.maps[i] = static_cast<const GemvFamily&>(part.family).maps_[step.which];
    }
    launch_work(work, queue);
  }

 private:
  [[nodiscard]] int slots(const PassShape& shape) const {
    return shape.top_k + problem_.spec.shared_experts;
  }

  [[nodiscard]] double local_slots(const PassShape& shape) const {
    const LayerSpec& spec = problem_.spec;
    return static_cast<double>(shape.top_k) * spec.routed_experts / spec.num_experts +
           spec.shared_experts;
  }

  void plan(Work& work, const PassShape& shape, const Tactic& tactic,
            const GemmWeights* shared) const {
    work.cluster = work.is_gemm2 ? tactic.gemm2_split : 1;
    plan_work(work, problem_.gemms[work.is_gemm2 ? 1 : 0], shared, slots(shape), problem_.limits);
  }

  [[nodiscard]] bool fits(const PassShape& shape, const Tactic& tactic,
                          const Problem* shared) const {
    if (shape.tokens > 1 || shape.expected_rows > 0) return false;
    for (int which = 0; which < 2; ++which) {
      Work work{.is_gemm2 = which == 1};
      plan(work, shape, tactic, shared == nullptr ? nullptr : &shared->gemms[which]);
      if (work.shared_bytes == 0) return false;
    }
    return true;
  }

  std::array<WeightMaps, 2> maps_{};
};

}  // namespace

std::unique_ptr<Family> make_family(const Problem& problem) {
  return std::make_unique<GemvFamily>(problem);
}

}  // namespace moefuse::cuda::gemv
