// From the warps' sums to h, or to the token's result. A warp finishes an item, a lane for each
// row.
#pragma once

#include <cooperative_groups.h>
#include <cuda_fp16.h>

#include "cuda/gemm/gemv/input.cuh"

namespace moefuse::cuda::gemv {

// Calls visit(which, index) for this warp's items of both jobs.
template <typename Visit>
__device__ __forceinline__ void for_own_items(const Work& work, const Visit& visit) {
  const int routed = local_slots().items[0];
  const int all = routed + local_slots().items[1];
#pragma unroll 1
  for (int i = warp_index(); i < all; i += work.warps) {
    visit(i >= routed ? 1 : 0, i >= routed ? i - routed : i);
  }
}

__device__ __forceinline__ int half_of(const GemmWeights& weights) {
  return weights.gated ? lane_index() / kStripRows : 0;
}

__device__ __forceinline__ int feature_of(const GemmWeights& weights, int unit) {
  return unit * weights.unit_features() + (lane_index() & (weights.unit_features() - 1));
}

// Starts the copies, which would otherwise cost the epilogue a trip to DRAM.
__device__ __forceinline__ void fetch_terms(const Job& job, int index) {
  const Gemm& gemm = job.gemm;
  const Item& item = item_of(job, index);
  const int lane = lane_index();
  if (lane < ExpertTerms::kWords - 1) {
    copy_word_async(shared_address(item.scales) + 4 * lane, gemm.term_address(item.expert, lane));
  }
  if (!gemm.weights.has_row_terms) return;
  const RowTerms* row = gemm.weights.terms_of(item.expert, half_of(gemm.weights),
                                              feature_of(gemm.weights, item.unit));
  const std::uint32_t to = shared_address(&item + 1) + sizeof(RowTerms) * lane;
  copy_word_async(to, &row->scale);
  copy_word_async(to + 4, &row->bias);
}

// The warps' shares, in a fixed order, with scales and bias.
__device__ __forceinline__ float projected(const Job& job, int index, unsigned share) {
  const Item& item = item_of(job, index);
  const int first_team = index * job.steps / share;
  const int last_team = ((index + 1) * job.steps - 1) / share;
  const float* sums = shared_at<float>(job.sums_offset) + lane_index();
  float sum = 0;
#pragma unroll 4
  for (int i = (index + first_team) << job.split_log2;
       i < (index + last_team + 1) << job.split_log2; ++i) {
    sum += sums[i * kUnitRows];
  }
  const RowTerms row = job.gemm.weights.has_row_terms
                           ? reinterpret_cast<const RowTerms*>(&item + 1)[lane_index()]
                           : RowTerms{1.0F, 0.0F};
  float factor = input_factor(job, item.row);
  if (job.gemm.input.weighted) factor *= local_slots().weight[item.entry];
  return sum * (item.scales[half_of(job.gemm.weights)] * row.scale) * factor + row.bias;
}

// The table of weighted results, which is in the first block of the cluster.
__device__ __forceinline__ float* results_of(const Work& work, int turn) {
  float* table = shared_at<float>(work.results_offset);
#if __CUDA_ARCH__ >= 900
  if (work.cluster > 1) table = cooperative_groups::cluster_group::map_shared_rank(table, 0);
#endif
  return table + turn * (work.jobs[0].gemm.routes.slots() + 1) * kUnitRows + lane_index();
}

template <bool kIsGemm2>
__device__ __forceinline__ void finish_item(const Work& work, int which, int index) {
  const Job& job = work.jobs[which];
  const Gemm& gemm = job.gemm;
  const GemmWeights& weights = gemm.weights;
  const Slots& slots = local_slots();
  const Item& item = item_of(job, index);
  float value = projected(job, index, slots.team_steps[which]);
  if constexpr (!kIsGemm2) {
    const float up = __shfl_xor_sync(kAllLanes, value, kStripRows);
    const auto apply = [&](auto kind) { value = activate<kind>(value, up, item.activation); };
    if (weights.activation == ActivationKind::kSwiglu) {
      apply(std::integral_constant<ActivationKind, ActivationKind::kSwiglu>{});
    } else {
      with_activation(weights.activation, apply);
    }
  }
  const std::uint32_t rounded = round_pair(value, 0.0F);
  if (kIsGemm2 && work.combine.out != nullptr) {
    const float weight = which == 1              ? slots.shared_weight
                         : work.combine.weighted ? slots.weight[item.entry]
                                                 : 1.0F;
    results_of(work, item.turn)[item.entry * kUnitRows] = weight * low_value(rounded);
    return;
  }
  const int feature = feature_of(weights, item.unit);
  if (feature >= weights.features || half_of(weights) != 0) return;
  const int pair = token_index() * gemm.routes.slots() + (which == 1 ? 0 : slots.slot[item.entry]);
  reinterpret_cast<std::uint16_t*>(
      gemm.output.rows)[std::int64_t{pair} * weights.features + feature] = rounded;
}

// By the first block of the cluster, in slot order.
__device__ __forceinline__ void combine_results(const Work& work) {
  const Combine& job = work.combine;
  const int entries = local_slots().count + (work.jobs[1].units > 0 ? 1 : 0);
#pragma unroll 1
  for (int turn = warp_index(); unit_of(work, turn) < work.jobs[0].units; turn += work.warps) {
    const float* results = shared_at<float>(work.results_offset) + lane_index() +
                           turn * (work.jobs[0].gemm.routes.slots() + 1) * kUnitRows;
    float sum = 0;
#pragma unroll 4
    for (int entry = 0; entry < entries; ++entry) sum += results[entry * kUnitRows];
    const int feature = unit_of(work, turn) * kUnitRows + lane_index();
    if (feature >= job.hidden) continue;
    const std::int64_t index = std::int64_t{token_index()} * job.hidden + feature;
    if (job.out_dtype == DType::kFloat32) {
      static_cast<float*>(job.out)[index] = sum;
    } else if (job.out_dtype == DType::kFloat16) {
      static_cast<__half*>(job.out)[index] = __float2half_rn(sum);
    } else {
      static_cast<std::uint16_t*>(job.out)[index] = round_pair(sum, 0.0F);
    }
  }
}

}  // namespace moefuse::cuda::gemv
