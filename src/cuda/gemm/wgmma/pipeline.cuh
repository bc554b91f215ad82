// The shared memory and barriers through which the wgmma kernel's warps hand work to each other.
#pragma once

#include "cuda/gemm/wgmma/geometry.h"
#include "cuda/gemm/wgmma/ptx.cuh"

namespace moefuse::cuda::wgmma {

inline constexpr int kConsumerWarps = 8;
inline constexpr int kLoaderWarps = 3;
inline constexpr int kLoaderThreads = 32 * kLoaderWarps;
inline constexpr int kGatherRows = kLoaderThreads / 8 * 2;
inline constexpr int kTaskSlots = 2;
// The first block of a pair draws for both, and is never this many tasks ahead of the second.
inline constexpr int kMailboxes = 4;

template <typename Policy>
inline constexpr int kMaxWidth = round_up(kMaxTileTokensOf<Policy>, kRoundTokens);

// Lanes that read what cp.async wrote each arrive for themselves, so that racecheck sees the order.
template <typename Policy>
inline constexpr int kReleasingLanes = Fp8InPlace<Policy> ? 32 : 1;

// Only FP8 activations commonly have a scale for each row.
template <typename Policy>
inline constexpr bool kKeepsRowFactors = Fp8Operands<Policy> && !BlockScaled<Policy>;

template <typename Policy>
struct alignas(16) TaskSlot {
  // Ready when the task is posted.
  int expert;
  int rows;  // Negative: there are no more tasks. The second block of a pair may have none.
  int first_row;
  int first_block;
  int end_block;
  bool shares_weights;
  std::uint8_t earlier_blocks;  // Of earlier tasks, modulo 256.
  // Ready when it is described. Rows past the last are -1.
  ExpertTerms terms;
  float factors[kKeepsRowFactors<Policy> ? kMaxWidth<Policy> : 1];
  // GEMM1's rows of an input that is not sorted, or GEMM2's rows of the output.
  alignas(16) int unsorted[round_up(kMaxWidth<Policy>, kGatherRows)];

  __device__ int sorted_row(int row) const { return row < rows ? first_row + row : -1; }
  __device__ int source(const GemmInput& input, int row) const {
    return input.sorted ? sorted_row(row) : unsorted[row];
  }
  __device__ int target(const GemmOutput& output, int row) const {
    return output.sorted ? sorted_row(row) : unsorted[row];
  }

  // Of the barriers that have one phase for each block.
  __device__ std::uint32_t parity_of(int block) const {
    return (earlier_blocks + block - first_block) & 1;
  }
};

// The product of the scales of one of a task's rows.
template <typename Policy>
__device__ __forceinline__ float row_factor(const Gemm& gemm, const TaskSlot<Policy>& task,
                                            int row) {
  if constexpr (kKeepsRowFactors<Policy>) return task.factors[row];
  if (!gemm.has_row_factors() || row >= task.rows) return 1.0F;
  return gemm.row_factor(gemm.tiles.pairs[task.first_row + row], task.source(gemm.input, row));
}

// Where a token's scale is among a stage's. Of every 16 tokens, the four that a thread's sums
// belong to (2t, 2t + 1, 2t + 8, 2t + 9) are adjacent.
__device__ __forceinline__ int scale_index(unsigned token) {
  return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

struct Barriers {
  std::uint64_t stage_full[kMaxStages];
  std::uint64_t stage_free[kMaxStages];
  std::uint64_t task_posted[kTaskSlots];
  std::uint64_t task_described[kTaskSlots];
  std::uint64_t task_free[kTaskSlots];
  std::uint64_t task_wanted[kTaskSlots];
  std::uint64_t block_staged;
  std::uint64_t block_stored;
  std::uint64_t ticket_sent[kMailboxes];
  unsigned tickets[kMailboxes];
};

// A place in a ring of barriers.
struct RingCursor {
  int index = 0;
  std::uint32_t parity = 0;

  __device__ __forceinline__ void advance(int size) {
    if (++index < size) return;
    index = 0;
    parity ^= 1;
  }
};

// The same for the ring of tasks, in one register.
struct TaskCursor {
  unsigned count = 0;

  __device__ __forceinline__ int index() const { return count % kTaskSlots; }
  __device__ __forceinline__ std::uint32_t parity() const { return count / kTaskSlots % 2; }
};

// Calls `body` with a run-time index in [kFirst, kEnd) as a constant. Registers have no run-time
// index, so this is how a loop that is not unrolled reaches the sums.
template <int kFirst, int kEnd, typename Body>
__device__ __forceinline__ void with_constant(int index, const Body& body) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kEnd - kFirst == 1) {
    body(std::integral_constant<int, kFirst>{});
  } else if (index < kMiddle) {
    with_constant<kFirst, kMiddle>(index, body);
  } else {
    with_constant<kMiddle, kEnd>(index, body);
  }
}

extern __shared__ __align__(1024) std::uint8_t wgmma_shared[];

// Offsets into wgmma_shared, and the barriers' addresses.
struct Pipeline {
  const Geometry& geometry;

  __device__ Barriers& control() const {
    return *reinterpret_cast<Barriers*>(wgmma_shared + geometry.control_offset);
  }
  template <typename Policy>
  __device__ TaskSlot<Policy>& task(int slot) const {
    static_assert(sizeof(Barriers) % 16 == 0);
    static_assert(sizeof(Barriers) + kTaskSlots * sizeof(TaskSlot<Policy>) <= kControlBytes);
    return reinterpret_cast<TaskSlot<Policy>*>(&control() + 1)[slot];
  }
  __device__ int rank() const { return blockIdx.x & (geometry.cluster - 1); }
  __device__ static std::uint32_t address(int offset) {
    return shared_address(wgmma_shared) + offset;
  }

  __device__ int input(int stage) const { return stage * geometry.input_bytes; }
  __device__ int weights(int stage) const {
    return geometry.weights_offset + stage * geometry.weight_bytes;
  }
  // One for each token, then one for each strip in the order of the stage's weights.
  __device__ int scales(int stage) const {
    return geometry.scales_offset + stage * 4 * kStageScales;
  }

  __device__ std::uint32_t stage_full(int i) const { return at(control().stage_full, i); }
  __device__ std::uint32_t stage_free(int i) const { return at(control().stage_free, i); }
  __device__ std::uint32_t task_posted(int i) const { return at(control().task_posted, i); }
  __device__ std::uint32_t task_described(int i) const { return at(control().task_described, i); }
  __device__ std::uint32_t task_free(int i) const { return at(control().task_free, i); }
  __device__ std::uint32_t task_wanted(int i) const { return at(control().task_wanted, i); }
  __device__ std::uint32_t ticket_sent(int i) const { return at(control().ticket_sent, i); }
  __device__ std::uint32_t block_staged() const { return at(&control().block_staged, 0); }
  __device__ std::uint32_t block_stored() const { return at(&control().block_stored, 0); }

  // Deferred stores take all but one of the loading warps.
  __device__ int loading_warps() const { return geometry.defers_stores ? 1 : kLoaderWarps; }

  template <typename Policy>
  __device__ void init() const {
    const int i = threadIdx.x;
    if (i < kMaxStages) {
      init_barrier(stage_full(i), 1 + 32 * loading_warps());
      init_barrier(stage_free(i),
                   kConsumerWarps * (kReleasingLanes<Policy> + geometry.cluster - 1));
    }
    if (i < kTaskSlots) {
      init_barrier(task_posted(i), 1);
      init_barrier(task_described(i), 32);
      init_barrier(task_wanted(i), 1);
      init_barrier(task_free(i), 32 * kConsumerWarps + kLoaderThreads);
    }
    if (i == 0) {
      init_barrier(block_staged(), kConsumerWarps);
      init_barrier(block_stored(), kLoaderWarps - 1);
    }
    if (i < kMailboxes) init_barrier(ticket_sent(i), 1);
    fence_async_proxy();
    if (geometry.cluster > 1) {
      sync_cluster();
    } else {
      __syncthreads();
    }
  }

 private:
  __device__ static std::uint32_t at(const std::uint64_t* barriers, int i) {
    return shared_address(barriers) + 8 * i;
  }
};

}  // namespace moefuse::cuda::wgmma
