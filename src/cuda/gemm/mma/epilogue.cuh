// Sums the warps' shares of a task in a fixed order, applies the activation and stores.
//
// Each warp hands its share over as [token][row], in the place of the weights that it has just
// used. A thread then finishes one feature, for every (kThreads / features)-th token.
#pragma once

#include "cuda/gemm/mma/operands.cuh"
#include "cuda/gemm/mma/tasks.cuh"

namespace moefuse::cuda::mma {

template <int kGroups, bool kUsesHost>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const Gemm& gemm, const Geometry& geometry,
                                      const TaskTable<kGroups>& table, int entry)
      : gemm_(gemm), geometry_(geometry), table_(table), entry_(entry) {}

  // Starts the loads of what is not in the table. They can run while the task multiplies.
  __device__ __forceinline__ void load_terms() {
    const GemmWeights& weights = gemm_.weights;
    const TaskHeader& task = table_.headers[entry_];
    feature_ = (task.part << geometry_.features_log2) + local_feature();
    if (weights.row_terms != nullptr) {
      const GemmWeights& source = gemm_.weights_in(kUsesHost && task.in_host);
      rows_[0] = *source.terms_of(task.expert, 0, feature_);
      rows_[1] = *source.terms_of(task.expert, weights.halves() - 1, feature_);
    }
    if (gemm_.has_row_factors()) {
      for (int i = 0; i < ceil_div(kGroups, 4); ++i) {
        const int row = min(i * 32 + threadIdx.x % 32, task.rows - 1);
        factors_[i] = gemm_.row_factor(table_.pairs[entry_][row], table_.sources[entry_][row]);
      }
    }
  }

  __device__ __forceinline__ void run(const Sums<kGroups>& sums, int rows,
                                      std::uint8_t* stage) const {
    const GemmWeights& weights = gemm_.weights;
    const int lane = threadIdx.x % 32;
    const int warp_floats = geometry_.warp_bytes / 4;
    float* mine = reinterpret_cast<float*>(stage) + threadIdx.x / 32 * warp_floats +
                  lane % 4 * 2 * kPitch + lane / 4;
    const int unit = local_feature() >> (weights.gated ? 4 : 5);
    const float* shares = reinterpret_cast<const float*>(stage) +
                          (unit << geometry_.split_log2) * warp_floats +
                          (local_feature() & (weights.unit_features() - 1));

    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < (kGroups == 1 ? 1 : rows); first += kGroupTokens) {
      if (first > 0) __syncthreads();
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (kGroups > 1 && group * kGroupTokens != first) continue;
#pragma unroll
        for (int i = 0; i < 8; ++i) mine[i % 2 * kPitch + i / 2 * 8] = sums[i / 4][group][i % 4];
      }
      __syncthreads();
      const int count = min(rows - first, kGroupTokens);
      if (__builtin_expect(weights.activation == ActivationKind::kIdentity, 1)) {
        finish<ActivationKind::kIdentity>(shares, first, count);
      } else {
        with_activation(weights.activation, [&](auto kind) { finish<kind>(shares, first, count); });
      }
    }
  }

 private:
  static constexpr int kPitch = 36;  // Spreads a warp's stores over the banks.

  __device__ __forceinline__ int local_feature() const {
    return threadIdx.x & ((1 << geometry_.features_log2) - 1);
  }

  template <ActivationKind kKind>
  __device__ __forceinline__ void finish(const float* shares, int first, int count) const {
    constexpr int kHalves = is_gated(kKind) ? 2 : 1;
    const int features = gemm_.weights.features;
    const ExpertTerms& terms = table_.terms[entry_];
    const float factors = first < 32 ? factors_[0] : factors_[(kGroups - 1) / 4];
    auto* out = reinterpret_cast<std::uint16_t*>(gemm_.output.rows) + feature_;
#pragma unroll 1
    for (int base = 0; base < count; base += kThreads >> geometry_.features_log2) {
      const int token = base + (threadIdx.x >> geometry_.features_log2);
      const float factor = __shfl_sync(0xFFFFFFFFU, factors, first + token) * terms.input_scale;
      if (token >= count || feature_ >= features) continue;
      const float* share = shares + token * kPitch;
      float z[2] = {share[0], kHalves == 2 ? share[kStripRows] : 0.0F};
#pragma unroll 1
      for (int turn = 1; turn < 1 << geometry_.split_log2; ++turn) {
        share += geometry_.warp_bytes / 4;
        for (int half = 0; half < kHalves; ++half) z[half] += share[half * kStripRows];
      }
      for (int half = 0; half < kHalves; ++half) {
        z[half] = z[half] * (terms.scales[half] * rows_[half].scale) * factor + rows_[half].bias;
      }
      out[std::int64_t{table_.pairs[entry_][first + token]} * features] =
          round_pair(activate<kKind>(z[0], z[1], terms.activation), 0.0F);
    }
  }

  const Gemm& gemm_;
  const Geometry& geometry_;
  const TaskTable<kGroups>& table_;
  int entry_;
  int feature_;
  RowTerms rows_[2] = {{1.0F, 0.0F}, {1.0F, 0.0F}};
  float factors_[2] = {1.0F, 1.0F};  // Of row 32 * i + lane.
};

}  // namespace moefuse::cuda::mma
