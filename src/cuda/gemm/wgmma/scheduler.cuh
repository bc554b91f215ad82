// The warp that draws tasks and looks up their rows.
#pragma once

#include "cuda/gemm/wgmma/gemm.h"
#include "cuda/gemm/wgmma/pipeline.cuh"

namespace moefuse::cuda::wgmma {

// GEMM2 starts on the multiprocessors that GEMM1 leaves. All of GEMM1's blocks are resident by
// then, and none waits for GEMM2.
__device__ __forceinline__ void await_input(const Gemm& gemm, const Task& task) {
  if (gemm.awaited_bands == 0) return wait_for_predecessor();
  const unsigned wanted = task.group_rows * gemm.awaited_bands;
  for (unsigned written;; __nanosleep(100)) {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(written)
                 : "l"(gemm.tiles.progress + task.group)
                 : "memory");
    if (written == wanted) break;
  }
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// What GEMM1 adds to TileList::progress once every thread has finished a task.
struct Report {
  int group = 0;
  unsigned rows = 0;

  __device__ __forceinline__ void send(const Gemm& gemm, const Pipeline& pipeline,
                                       TaskCursor cursor) const {
    if (rows == 0) return;
    wait(pipeline.task_free(cursor.index()), cursor.parity());
    if (threadIdx.x % 32 != 0) return;
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(gemm.tiles.progress + group),
                 "r"(rows)
                 : "memory");
  }
};

// Fills in the rows and terms of a posted task.
template <typename Policy>
__device__ __forceinline__ void describe_task(const Gemm& gemm, const Task& task,
                                              TaskBuffer<Policy>& buffer) {
  constexpr int kLaneRows = kMaxWidth<Policy> / 32;
  static_assert(kMaxWidth<Policy> % 32 == 0);
  static_assert(sizeof(ExpertTerms) == ExpertTerms::kWords * sizeof(float));
  const int lane = threadIdx.x % 32;
  int pairs[kLaneRows];
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    pairs[i] = 32 * i + lane < task.rows ? gemm.tiles.pairs[task.first_row + 32 * i + lane] : -1;
  }
  if (lane < ExpertTerms::kWords) {
    const float* term = gemm.term_address(task.expert, lane);
    reinterpret_cast<float*>(&buffer.terms)[lane] = term == nullptr ? gemm.weights.deficit : *term;
  }
  await_input(gemm, task);
#pragma unroll
  for (int i = 0; i < kLaneRows; ++i) {
    const int row = task.first_row + 32 * i + lane;
    const int source = pairs[i] < 0        ? -1
                       : gemm.input.sorted ? row
                                           : static_cast<int>(pairs[i] / gemm.input.pairs_per_row);
    buffer.unsorted[32 * i + lane] = gemm.output.sorted ? source : pairs[i];
    if constexpr (kKeepsRowFactors<Policy>) {
      buffer.factors[32 * i + lane] = source < 0 ? 0.0F : gemm.row_factor(pairs[i], source);
    }
  }
}

// The next ticket of this block or cluster. Called by one thread.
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
  const int cluster_shift = geometry.cluster - 1;
  unsigned index = blockIdx.x >> cluster_shift;
  std::uint8_t bands = 0;
  RingCursor mailbox;
  Report report;
  for (TaskCursor cursor;; ++cursor.count, mailbox.advance(kMailboxes)) {
    // A wide tile of FP8 takes as long as a full one, so it might as well be full.
    Task task = gemm.tiles.task(index, geometry.parts, !Fp8InPlace<Policy>);
    const bool ended = task.rows == 0;
    int share = round_up((task.rows + cluster_shift) >> cluster_shift, kWidthStep);
    if (Fp8InPlace<Policy> && share > kMaxColumnsOf<Policy>) {
      share = geometry.input_bytes / kStepBytes;
    }
    task.first_row += pipeline.rank() * share;
    task.rows = min(share, max(task.rows - pipeline.rank() * share, 0));

    TaskBuffer<Policy>& posted = pipeline.task<Policy>(cursor.index());
    wait(pipeline.task_free(cursor.index()), cursor.parity() ^ 1);
    if (leader) {
      posted.expert = task.expert;
      posted.rows = ended ? -1 : task.rows;
      posted.first_row = task.first_row;
      posted.first_band = task.part * geometry.run;
      posted.end_band = min((task.part + 1) * geometry.run, geometry.bands);
      posted.shares_weights = task.shares_weights;
      posted.earlier_bands = bands;
      bands += posted.end_band - posted.first_band;
      arrive(pipeline.task_posted(cursor.index()));
    }
    if (!ended) {
      describe_task(gemm, task, posted);
      arrive(pipeline.task_described(cursor.index()));
    }
    report.send(gemm, pipeline, {cursor.count - 1});
    if (ended) break;
    if (gemm.output.sorted && gemm.tiles.progress != nullptr) {
      report = {task.group,
                static_cast<unsigned>(
                    task.rows * min(geometry.run, geometry.bands - task.part * geometry.run))};
    }

    wait(pipeline.task_wanted(cursor.index()), cursor.parity());
    if (leader) index = (gridDim.x >> cluster_shift) + draw(gemm, pipeline, mailbox);
    index = __shfl_sync(0xFFFFFFFFU, index, 0);
  }
  // Even an idle block waits: the successor takes this kernel's end for all earlier ones'.
  wait_for_predecessor();
}

}  // namespace moefuse::cuda::wgmma
