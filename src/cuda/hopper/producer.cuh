// The loading warpgroup. One warp draws tasks, one thread starts the weights' bulk copies, and two
// warps gather input rows, which the copy engine cannot do.
#pragma once

#include "cuda/hopper/gemm.h"
#include "cuda/hopper/pipeline.cuh"

namespace moefuse::cuda::hopper {

// Fills in the rows and terms of a posted task.
template <typename Policy>
__device__ __forceinline__ void describe_task(const Gemm& gemm, const Task& task,
                                              TaskSlot<Policy>& slot) {
  constexpr int kLaneRows = kMaxWidth<Policy> / 32;
  const int lane = threadIdx.x % 32;
  int pairs[kLaneRows];
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    pairs[i] = 32 * i + lane < task.rows ? gemm.tiles.pairs[task.first_row + 32 * i + lane] : -1;
  }
  if (lane < ExpertTerms::kWords) {
    const float* term = gemm.term_address(task.expert, lane);
    reinterpret_cast<float*>(&slot.terms)[lane] = term == nullptr ? 1.0F : *term;
  }
  wait_for_predecessor();
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    const int source = pairs[i] < 0 ? -1 : static_cast<int>(pairs[i] / gemm.input.pairs_per_row);
    slot.pairs[32 * i + lane] = pairs[i];
    slot.sources[32 * i + lane] = source;
    if constexpr (kKeepsRowFactors<Policy>) {
      slot.factors[32 * i + lane] = source < 0 ? 0.0F : gemm.row_factor(pairs[i], source);
    }
  }
}

// The next ticket of this block or pair. Called by one thread.
__device__ __forceinline__ unsigned draw(const Gemm& gemm, const Pipeline& pipeline,
                                         const RingCursor& mailbox) {
  unsigned& mail = pipeline.control().tickets[mailbox.index];
  const std::uint32_t sent = pipeline.ticket_sent(mailbox.index);
  if (pipeline.rank() == 1) {
    arrive_expecting(sent, sizeof mail);
    wait(sent, mailbox.parity);
    return mail;
  }
  const unsigned ticket = atomicAdd(gemm.ticket, 1);
  if (pipeline.geometry.cluster > 1) {
    send_word(in_block(shared_address(&mail), 1), ticket, in_block(sent, 1));
  }
  return ticket;
}

// Tasks are drawn from a counter, and only when the last one's loads are nearly all under way, so
// that a slow or absent block holds back no work.
template <typename Policy>
__device__ __forceinline__ void schedule(const Gemm& gemm, const Pipeline& pipeline) {
  const Geometry& geometry = pipeline.geometry;
  const bool leader = threadIdx.x % 32 == 0;
  const int pair_shift = geometry.cluster - 1;
  unsigned index = blockIdx.x >> pair_shift;
  for (RingCursor slot, mailbox;; slot.advance(kTaskSlots), mailbox.advance(kMailboxes)) {
    Task task = gemm.tiles.task(index, geometry.parts);
    const bool ended = task.rows == 0;
    const int share = round_up((task.rows + pair_shift) >> pair_shift, kWidthStep);
    task.first_row += pipeline.rank() * share;
    task.rows = min(share, max(task.rows - pipeline.rank() * share, 0));

    TaskSlot<Policy>& posted = pipeline.task<Policy>(slot.index);
    wait(pipeline.task_free(slot.index), slot.parity ^ 1);
    if (leader) {
      posted.expert = task.expert;
      posted.rows = ended ? -1 : task.rows;
      posted.first_block = task.part * geometry.run;
      posted.end_block = min((task.part + 1) * geometry.run, geometry.blocks);
      posted.shares_weights = task.shares_weights;
      arrive(pipeline.task_posted(slot.index));
    }
    if (ended) break;
    describe_task(gemm, task, posted);
    arrive(pipeline.task_described(slot.index));

    wait(pipeline.task_wanted(slot.index), slot.parity);
    if (leader) index = (gridDim.x >> pair_shift) + draw(gemm, pipeline, mailbox);
    index = __shfl_sync(0xFFFFFFFFU, index, 0);
  }
  // Even an idle block waits: the successor takes this kernel's end for all earlier ones'.
  wait_for_predecessor();
}

template <typename Policy>
__device__ __forceinline__ void stream_weights(const Gemm& gemm, const WeightMaps& maps,
                                               const Pipeline& pipeline) {
  const Geometry& geometry = pipeline.geometry;
  prefetch_map(maps.halves[0]);
  prefetch_map(maps.halves[1]);
  RingCursor stage;
  for (RingCursor slot;; slot.advance(kTaskSlots)) {
    wait(pipeline.task_posted(slot.index), slot.parity);
    const TaskSlot<Policy>& task = pipeline.task<Policy>(slot.index);
    if (task.rows < 0) return;
    const int expert = task.expert;
    const std::uint64_t policy = weight_cache_policy(task.shares_weights || !gemm.evicts_weights);

    constexpr int kLookahead = 8;  // Steps that hide the drawing of the next task.
    int block = task.first_block;
    int left = (task.end_block - block) * geometry.steps;
    const int want_at = min(left, kLookahead);
    arrive(pipeline.task_free(slot.index));
#pragma unroll 1
    for (int step = 0; left > 0; --left, stage.advance(geometry.stages)) {
      if (left == want_at) arrive(pipeline.task_wanted(slot.index));
      const std::uint32_t to = Pipeline::address(pipeline.weights(stage.index));
      const std::uint32_t full = pipeline.stage_full(stage.index);
      wait(pipeline.stage_free(stage.index), stage.parity ^ 1);
      arrive_expecting(full, geometry.weight_bytes);
      if constexpr (Packed<Policy>) {
        copy_box(to, maps.halves[0], {0, 2 * step, block * kBlockUnits, expert}, full, policy);
      } else {
        // Each block of a pair loads one half for both. L2 could not feed them separately.
        constexpr int kHalfRows = kBlockRows / 2;
        const auto copy_half = [&](int half, const auto& copy) {
          const int row = (gemm.weights.gated ? block : 2 * block + half) * kHalfRows;
          copy(to + half * kHalfRows * kStepBytes, maps.halves[half],
               int4{step * kStepBytes, 0, row, expert}, full, policy);
        };
        if (geometry.cluster > 1) {
          copy_half(pipeline.rank(), copy_box_to_pair);
        } else {
          copy_half(0, copy_box);
          copy_half(1, copy_box);
        }
      }
      if (++step == geometry.steps) {
        step = 0;
        ++block;
      }
    }
  }
}

// Copies kBytes from row `row`, or nothing if that is negative. A predicate, where C++ would
// branch. Without `present`, the bytes are zeros.
#define MOEFUSE_DEFINE_ROW_COPY(name, instruction, bytes)                                \
  __device__ __forceinline__ void name(std::uint32_t to, const void* first_row, int row, \
                                       int row_bytes, bool present) {                    \
    asm volatile(                                                                        \
        "{\n.reg .pred wanted;\n.reg .b64 from;\nsetp.ge.s32 wanted, %2, 0;\n"           \
        "mad.wide.s32 from, %2, %3, %1;\n@wanted " instruction " [%0], [from], " #bytes  \
        ", %4;\n}" ::"r"(to),                                                            \
        "l"(first_row), "r"(row), "r"(row_bytes), "r"(present ? bytes : 0)               \
        : "memory");                                                                     \
  }
MOEFUSE_DEFINE_ROW_COPY(copy_row_piece, "cp.async.cg.shared.global.L2::256B", 16)
MOEFUSE_DEFINE_ROW_COPY(copy_row_word, "cp.async.ca.shared.global", 4)
#undef MOEFUSE_DEFINE_ROW_COPY

// Eight lanes copy a row, and a thread has four successive rows out of every 32.
template <typename Policy>
__device__ __forceinline__ void gather(const Gemm& gemm, const Pipeline& pipeline) {
  const Geometry& geometry = pipeline.geometry;
  const GemmWeights& weights = gemm.weights;
  const GemmInput& input = gemm.input;
  const int thread = threadIdx.x % kGatherThreads;
  const int first_row = thread / 8 * 4;
  const int piece = thread % 8;
  const int scaled_token = thread / 16 * 16 + thread / 2 % 2 * 8 + thread / 4 % 4 * 2 + thread % 2;

  RingCursor stage;
  for (RingCursor slot;; slot.advance(kTaskSlots)) {
    wait(pipeline.task_posted(slot.index), slot.parity);
    const TaskSlot<Policy>& task = pipeline.task<Policy>(slot.index);
    const int rows = task.rows;
    if (rows < 0) return;
    wait(pipeline.task_described(slot.index), slot.parity);
    wait_for_predecessor();
    const int4* sources = reinterpret_cast<const int4*>(task.sources + first_row);

    for (int block = task.first_block, end = task.end_block; block < end; ++block) {
      const float* strip_scales = nullptr;
      if constexpr (BlockScaled<Policy>) {
        const int strip = thread % 16;
        strip_scales = weights.gated
                           ? weights.scales_of(task.expert, strip / 8, block * 8 + strip % 8)
                           : weights.scales_of(task.expert, 0, block * 16 + strip);
      }
#pragma unroll 1
      for (int step = 0; step < geometry.steps; ++step, stage.advance(geometry.stages)) {
        const int offset = step * kStepBytes + piece * 16;
        const std::uint32_t to =
            Pipeline::address(pipeline.input(stage.index)) + swizzled(first_row, piece, kStepBytes);
        int4 next = sources[0];
        wait(pipeline.stage_free(stage.index), stage.parity ^ 1);
#pragma unroll
        for (int base = 0; base < kMaxWidth<Policy>; base += 32) {
          if ((base == 32 || base == 96) && rows <= base) break;
          const int four[] = {next.x, next.y, next.z, next.w};
          if (base + 32 < kMaxWidth<Policy>) next = sources[base / 4 + 8];
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            copy_row_piece((to ^ i << 4) + (base + i) * kStepBytes, input.rows + offset, four[i],
                           input.row_bytes, offset < input.row_bytes);
          }
        }
        if constexpr (BlockScaled<Policy>) {
          const std::uint32_t scales = Pipeline::address(pipeline.scales(stage.index)) + 4 * thread;
#pragma unroll
          for (int base = 0; base < kMaxWidth<Policy>; base += kGatherThreads) {
            copy_row_word(scales + 4 * base, input.block_scales + step,
                          task.sources[base + scaled_token], 4 * geometry.steps, true);
          }
          if (thread < 16) copy_word_async(scales + 4 * kMaxFp8TileTokens, strip_scales + step);
        }
        arrive_after_copies(pipeline.stage_full(stage.index));
      }
    }
    arrive(pipeline.task_free(slot.index));
  }
}

}  // namespace moefuse::cuda::hopper
