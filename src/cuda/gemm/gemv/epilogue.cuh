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
  Finisher() = default;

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
    if (weights.has_row_terms) row_ = *weights.terms_of(expert, half, feature_of(job, item));
    const bool has_term = lane_index() < ExpertTerms::kWords;
    const float* term = has_term ? gemm.term_address(expert, lane_index()) : nullptr;
    word_ = has_term ? bits_of(weights.deficit) : item << 8 | slot << 1 | is_shared;
    if (term != nullptr) word_ = bits_of(*term);
    if (kIsGemm2 && work.combine.out != nullptr) {
      if (is_shared) {
        weight_ = work.combine.shared.weight(0);
      } else if (work.combine.weighted) {
        weight_ = gemm.routes.weight(0, slot);
      }
      const int entry = is_shared ? entries.count : step.entry;
      place_ = work.results_offset + sizeof(float) * lane_index() +
               (step.turn * (work.jobs[0].gemm.routes.slots() + 1) + entry) * kSumsBytes;
    }
  }

  __device__ __forceinline__ void run(const Work& work) const {
    const int where = __shfl_sync(kAllLanes, word_, ExpertTerms::kWords);
    if (where < 0) return;
    const Job& job = work.jobs[where & 1];
    const int slot = (where & 0xFF) >> 1;
    const int item = where >> 8;
    const float* shares =
        shared_at<float>(job.sums_offset + item * job.shares * kSumsBytes) + lane_index();
    const Gemm& gemm = job.gemm;
    const int feature = feature_of(job, item);
    float sums[4] = {};
#pragma unroll 1
    for (int first = 0; first < job.shares; first += 12) {
#pragma unroll
      for (int i = 0; i < 12; ++i) {
        if (first + i < job.shares) sums[i % 4] += shares[(first + i) * kUnitRows];
      }
    }
    float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    if (!kIsGemm2 && job.fold_log2 > 0) {
#pragma unroll
      for (int i = 0; i < kFoldLog2; ++i) sum += __shfl_xor_sync(kAllLanes, sum, 1 << i);
    }
    const auto term = [&](int index) {
      return float_from_bits(__shfl_sync(kAllLanes, word_, index));
    };
    const float scale = term(gemm.weights.gated ? lane_index() / kStripRows : 0);
    float factor = term(5);
    if (gemm.has_row_factors()) factor *= gemm.row_factor(slot, kIsGemm2 ? slot : 0);
    float value = sum * (scale * row_.scale) * factor + row_.bias;
    if constexpr (!kIsGemm2) {
      const float up = __shfl_xor_sync(kAllLanes, value, kStripRows);
      const ActivationParams params{term(2), term(3), term(4)};
      const auto apply = [&](auto kind) { value = activate<kind>(value, up, params); };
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
    } else if (feature < gemm.weights.features && lane_index() < gemm.weights.unit_features()) {
      reinterpret_cast<std::uint16_t*>(gemm.output.rows)[slot * gemm.weights.features + feature] =
          rounded;
    }
  }

 private:
  __device__ __forceinline__ static int feature_of(const Job& job, int item) {
    const int features = job.gemm.weights.unit_features();
    const int unit = shared_at<Step>(job.steps_offset)[item * job.slices].unit;
    return (unit * features + (lane_index() & (features - 1))) >> (kIsGemm2 ? 0 : job.fold_log2);
  }

  // Registers are short. The first lanes hold ExpertTerms, and the rest the item, slot and job.
  std::uint32_t word_ = ~0U;
  int place_ = 0;  // Among the cluster's results.
  RowTerms row_{1.0F, 0.0F};
  float weight_ = 1.0F;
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
      for (int i = 0; i < 12; ++i) {
        sum += first + i < terms ? results[(first + i) * kUnitRows] : 0.0F;
      }
    }
    const int feature = unit_of(work, turn) * kUnitRows + lane_index();
    if (feature >= job.hidden) continue;
    if (job.out_dtype == DType::kBFloat16) {
      static_cast<std::uint16_t*>(job.out)[feature] = round_pair(sum, 0.0F);
    } else if (job.out_dtype == DType::kFloat16) {
      static_cast<__half*>(job.out)[feature] = __float2half_rn(sum);
    } else {
      static_cast<float*>(job.out)[feature] = sum;
    }
  }
}

}  // namespace moefuse::cuda::gemv
