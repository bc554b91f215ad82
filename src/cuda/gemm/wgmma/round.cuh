// One round of the epilogue's stores. Sums have features down and tokens across, so 32 tokens are
// transposed into shared memory. From there neighbouring threads store whole lines of each token's
// row.
#pragma once

#include "cuda/gemm/wgmma/main_loop.cuh"
#include "cuda/gemm/wgmma/row_writer.cuh"

namespace moefuse::cuda::wgmma {

static_assert(kRoundTokens == 32 && kRoundRowBytes == 2 * kHalfRows,
              "A round is two slices of a warpgroup's features");
static_assert(kFp8BlockColumns == kHalfRows, "A scale block of h must lie in one round");

using Slice = float[2][8];  // A thread's values of 16 tokens, for each MMA.

struct Rounded {
  std::uint32_t matrices[2][4];  // For each MMA, four of 8 features by 8 tokens.
};

__device__ __forceinline__ Rounded round_slice(const Slice& z) {
  Rounded rounded;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    rounded.matrices[i / 4][i % 4] = round_pair(z[i / 4][i % 4 * 2], z[i / 4][i % 4 * 2 + 1]);
  }
  return rounded;
}

// The first feature, within the warpgroup, of a warp's strip in its first or second MMA.
template <typename Policy>
__device__ __forceinline__ int strip_feature(bool gated, int warp, int mma) {
  if (gated) return warp * kStripRows;
  return (Packed<Policy> ? 2 * warp + mma : 4 * mma + warp) * kStripRows;
}

// A scale block of a gated layer spans both warpgroups, which then stage and store together.
template <typename Policy>
__device__ __forceinline__ bool stores_jointly(bool gated, GemmOutput::Kind kind) {
  return BlockScaled<Policy> && gated && kind == GemmOutput::Kind::kFp8Block;
}

template <typename Policy>
class Round {
 public:
  __device__ __forceinline__ Round(const Consumer& self, const TaskBuffer<Policy>& task, int band,
                                   bool gated, GemmOutput::Kind kind)
      : output_(self.gemm.output),
        task_(task),
        gated_(gated),
        joint_(stores_jointly<Policy>(gated, kind)),
        barrier_(joint_ ? kConsumersBarrier : kFirstGroupBarrier + self.group),
        thread_(thread_index() % (joint_ ? 2 * kGroupThreads : kGroupThreads)),
        row_threads_(gated && !joint_ ? 8 : 16),
        writer_(
            self.gemm, kind,
            8 * ((joint_ ? band : 2 * band + self.group) * row_threads_ + thread_ % row_threads_)) {
    const int staging =
        self.pipeline.geometry.staging_offset + (joint_ ? 0 : self.group * kStagingBytes / 2);
    const int lane = thread_ % 32;
#pragma unroll
    for (int mma = 0; mma < 2; ++mma) {
      const int piece = (joint_ ? 8 * self.group : 0) +
                        strip_feature<Policy>(gated, self.warp, mma) / 8 + lane / 8 % 2;
      stage_at_[mma] =
          Pipeline::address(staging + swizzled(lane / 16 * 8 + lane % 8, piece, kRoundRowBytes));
    }
    load_at_ = staging + swizzled(thread_ / row_threads_, thread_ % row_threads_, kRoundRowBytes);
  }

  // Before staging, so that the last round has been read, and again before storing.
  __device__ __forceinline__ void sync() const {
    sync_threads(barrier_, joint_ ? 2 * kGroupThreads : kGroupThreads);
  }

  __device__ __forceinline__ void stage(const Rounded& slice, int first_token) const {
    store_transposed(stage_at_[0] + first_token * kRoundRowBytes, slice.matrices[0]);
    if (!gated_) store_transposed(stage_at_[1] + first_token * kRoundRowBytes, slice.matrices[1]);
  }

  // A thread stores eight features, of every 8th token or (gated) every 16th.
  __device__ __forceinline__ void store(int first_row) const {
    Words<4> values[4] = {};
    int targets[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (gated_ && i % 2 == 1) continue;
      values[i] = load_as<Words<4>>(wgmma_shared + load_at_ + 8 * i * kRoundRowBytes, 0);
      const int row = first_row + 8 * i + thread_ / row_threads_;
      targets[i] = gated_ ? task_.sorted_row(row) : task_.target(output_, row);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (gated_ && i % 2 == 1) continue;
      writer_.store(values[i], targets[i]);
    }
  }

 private:
  const GemmOutput& output_;
  const TaskBuffer<Policy>& task_;
  bool gated_;
  bool joint_;
  int barrier_;
  unsigned thread_;
  unsigned row_threads_;
  RowWriter<Policy> writer_;
  std::uint32_t stage_at_[2];
  int load_at_;
};

}  // namespace moefuse::cuda::wgmma
