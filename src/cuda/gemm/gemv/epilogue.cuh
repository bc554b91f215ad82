// From the warps' sums to h, or to the token's result. A warp finishes an item, a lane for each
// row.
#pragma once

#include <cuda_fp16.h>

#include "cuda/gemm/gemv/steps.cuh"

namespace moefuse::cuda::gemv {

// Made well before the sums exist, so that its loads and its arithmetic are off the critical path.
template <bool kIsGemm2>
class Finisher {
 public:
  // `index` counts the block's routed items, and then its shared ones.
  __device__ __forceinline__ Finisher(const Work& work, const Entries& entries,
                                      const int (&items)[2], int index) {
    if (index >= items[0] + items[1]) return;
    const bool is_shared = index >= items[0];
    const Job& job = work.jobs[is_shared ? 1 : 0];
    const Gemm& gemm = job.gemm;
    const GemmWeights& weights = gemm.weights;
    const int item = is_shared ? index - items[0] : index;
    const Step step = shared_at<Step>(job.steps_offset)[item * job.slices];
    const int expert = is_shared ? 0 : __shfl_sync(kAllLanes, entries.expert, step.entry);
    const int slot = is_shared ? 0 : __shfl_sync(kAllLanes, entries.slot, step.entry);
    const int half = weights.gated ? lane_index() / kStripRows : 0;
    const int feature =
        step.unit * weights.unit_features() + (lane_index() & (weights.unit_features() - 1));
    which_ = is_shared ? 1 : 0;
    sums_ = job.sums_offset + item * job.shares * kSumsBytes + sizeof(float) * lane_index();
    pair_ = token_index() * gemm.routes.slots() + slot;
    scale_ = weights.expert_scales[expert].scales[half];
    if (weights.has_row_terms) row_ = *weights.terms_of(expert, half, feature);
    if (gemm.input.tensor_scale != nullptr) factor_ = *gemm.input.tensor_scale;
    if constexpr (!kIsGemm2) params_ = weights.activation_params[expert];
    if (kIsGemm2 && work.combine.out != nullptr) {
      if (is_shared) {
        weight_ = work.combine.shared.weight(token_index());
      } else if (work.combine.weighted) {
        weight_ = gemm.routes.weight(token_index(), slot);
      }
      const int entry = is_shared ? entries.count : step.entry;
      place_ = work.results_offset + sizeof(float) * lane_index() +
               (step.turn * (work.jobs[0].gemm.routes.slots() + 1) + entry) * kSumsBytes;
    } else {
      place_ = feature < weights.features && half == 0 ? feature : -1;
    }
  }

  __device__ __forceinline__ void run(const Work& work) const {
    if (which_ < 0) return;
    const Job& job = work.jobs[which_];
    const Gemm& gemm = job.gemm;
    float sums[4] = {};
#pragma unroll 1
    for (int first = 0; first < job.shares; first += 12) {
#pragma unroll
      for (int i = 0; i < 12; ++i) {
        if (first + i < job.shares) sums[i % 4] += shared_at<float>(sums_)[(first + i) * kUnitRows];
      }
    }
    float factor = factor_;
    if (gemm.has_row_factors()) factor *= gemm.row_factor(pair_, kIsGemm2 ? pair_ : token_index());
    float value =
        ((sums[0] + sums[1]) + (sums[2] + sums[3])) * (scale_ * row_.scale) * factor + row_.bias;
    if constexpr (!kIsGemm2) {
      const float up = __shfl_xor_sync(kAllLanes, value, kStripRows);
      const auto apply = [&](auto kind) { value = activate<kind>(value, up, params_); };
      if (gemm.weights.activation == ActivationKind::kSwiglu) {
        apply(std::integral_constant<ActivationKind, ActivationKind::kSwiglu>{});
      } else {
        with_activation(gemm.weights.activation, apply);
      }
    }
    const std::uint32_t rounded = round_pair(value, 0.0F);
    if (kIsGemm2 && work.combine.out != nullptr) {
      const float weighted = weight_ * low_value(rounded);
      if (cluster_rank(work) == 0) {
        *shared_at<float>(place_) = weighted;
      } else {
        wgmma::send_word(wgmma::in_block(address_at(place_), 0), bits_of(weighted),
                         wgmma::in_block(address_at(0), 0));
      }
    } else if (place_ >= 0) {
      reinterpret_cast<std::uint16_t*>(
          gemm.output.rows)[std::int64_t{pair_} * gemm.weights.features + place_] = rounded;
    }
  }

 private:
  int which_ = -1;
  int sums_ = 0;
  int pair_ = 0;
  int place_ = 0;  // The feature, or else the offset among the cluster's results.
  float scale_ = 0;
  RowTerms row_{1.0F, 0.0F};
  float factor_ = 1.0F;
  float weight_ = 1.0F;
  ActivationParams params_{};
};

// The whole block calls it, with the Finisher of item `warp`.
template <bool kIsGemm2>
__device__ __forceinline__ void finish_items(const Work& work, const int (&items)[2], int warp,
                                             Finisher<kIsGemm2> finisher) {
  __syncthreads();
#pragma unroll 1
  for (int index = warp;;) {
    finisher.run(work);
    index += work.warps;
    if (index >= items[0] + items[1]) return;
    finisher = {work, Entries::of(work.jobs[0].gemm.routes), items, index};
  }
}

// By the first block of a cluster, in slot order.
__device__ __forceinline__ void combine_results(const Work& work, int terms, int warp) {
  const Combine& job = work.combine;
#pragma unroll 1
  for (int turn = warp; unit_of(work, turn) < work.jobs[0].units; turn += work.warps) {
    const float* results = shared_at<float>(work.results_offset) + lane_index() +
                           turn * (job.routes.slots() + 1) * kUnitRows;
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < terms; first += 12) {
#pragma unroll
      for (int i = 0; i < 12; ++i)
        sum += first + i < terms ? results[(first + i) * kUnitRows] : 0.0F;
    }
    const int feature = unit_of(work, turn) * kUnitRows + lane_index();
    if (feature >= job.hidden) continue;
    const std::int64_t index = std::int64_t{token_index()} * job.hidden + feature;
    if (job.out_dtype == DType::kBFloat16) {
      static_cast<std::uint16_t*>(job.out)[index] = round_pair(sum, 0.0F);
    } else if (job.out_dtype == DType::kFloat16) {
      static_cast<__half*>(job.out)[index] = __float2half_rn(sum);
    } else {
      static_cast<float*>(job.out)[index] = sum;
    }
  }
}

}  // namespace moefuse::cuda::gemv
