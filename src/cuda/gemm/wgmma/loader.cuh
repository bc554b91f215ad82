// The warps that fill the stages. The first starts the weights' bulk copies, and the last those of
// a sorted input. Any other input they gather together, which the copy engine cannot do.
#pragma once

#include "cuda/gemm/wgmma/gemm.h"
#include "cuda/gemm/wgmma/pipeline.cuh"

namespace moefuse::cuda::wgmma {

// Called by one thread.
template <typename Policy>
__device__ __forceinline__ void copy_weights(const Gemm& gemm, const WeightMaps& maps,
                                             const Pipeline& pipeline, int stage, int expert,
                                             int band, int step, std::uint64_t policy) {
  const std::uint32_t to = Pipeline::address(pipeline.weights(stage));
  const std::uint32_t full = pipeline.stage_full(stage);
  arrive_expecting(full, pipeline.geometry.weight_bytes);
  if constexpr (Packed<Policy>) {
    copy_box(to, maps.halves[0], {0, 2 * step, band * kBandUnits, expert}, full, policy);
  } else {
    // Each block of a cluster loads one half for both. L2 could not feed them separately.
    const auto copy_half = [&](int half, const auto& copy) {
      const int row = (gemm.weights.gated ? band : 2 * band + half) * kHalfRows;
      copy(to + half * kHalfRows * kStepBytes, maps.halves[half],
           int4{step * kStepBytes, 0, row, expert}, full, policy);
    };
    if (pipeline.geometry.cluster > 1) {
      copy_half(pipeline.rank(), copy_box_to_cluster);
    } else {
      copy_half(0, copy_box);
      copy_half(1, copy_box);
    }
  }
}

// Called by one thread, before its own arrival.
__device__ __forceinline__ void copy_sorted_rows(const InputMaps& maps, const Pipeline& pipeline,
                                                 int stage, int first_row, int rows, int step) {
  const std::uint32_t to = Pipeline::address(pipeline.input(stage));
  const std::uint32_t full = pipeline.stage_full(stage);
  static_assert(kInputBoxRows % kWidthStep == 0, "The boxes must add up to the expected bytes");
  const int width = round_up(rows, kWidthStep);
  expect(full, width * kStepBytes);
#pragma unroll 1
  for (int row = 0; row < width;) {
    const bool tall = width - row >= kInputBoxRows;
    copy_box(to + row * kStepBytes, maps.boxes[tall], {step * kStepBytes, 0, first_row + row, 0},
             full, weight_cache_policy(true));
    row += tall ? kInputBoxRows : kWidthStep;
  }
}

// Copies kBytes if `wanted`: a predicate, where C++ would branch. Without `present`, they are
// zeros.
template <int kBytes>
__device__ __forceinline__ void copy_if(bool wanted, std::uint32_t to, const void* from,
                                        bool present = true) {
#define MOEFUSE_COPY_IF(instruction, bytes)                                     \
  asm volatile(                                                                 \
      "{\n.reg .pred wanted, absent;\nsetp.ne.b32 wanted, %0, 0;\n"             \
      "setp.eq.b32 absent, %3, 0;\n@wanted " instruction " [%1], [%2], " #bytes \
      ", absent;"                                                               \
      "\n}" ::"r"(int{wanted}),                                                 \
      "r"(to), "l"(from), "r"(int{present})                                     \
      : "memory")
  if constexpr (kBytes == 16) {
    MOEFUSE_COPY_IF("cp.async.cg.shared.global.L2::256B", 16);
  } else {
    MOEFUSE_COPY_IF("cp.async.ca.shared.global", 4);
  }
#undef MOEFUSE_COPY_IF
}

// A thread's copies of rows into one stage. Eight lanes copy a row, and a thread has two rows in
// each of kGroups groups.
//
// A copy holds its address register until it leaves the queue to shared memory, which wgmma keeps
// busy. Copies that shared one would take turns, and a stage would take longer to issue than to
// multiply. So each has its own, and the rows are looked up before the wait for the stage.
template <int kGroups>
class RowCopies {
 public:
  __device__ __forceinline__ RowCopies(const GemmInput& input, const int* sources, unsigned thread,
                                       int step)
      : thread_(thread),
        present_(step * kStepBytes + static_cast<int>(thread % 8) * 16 < input.row_bytes) {
    const std::uint8_t* first_row = input.rows + (step * kStepBytes + thread % 8 * 16);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int2 two = reinterpret_cast<const int2*>(sources + group * kGatherRows)[thread / 8];
      from_[group][0] = row_address(first_row, two.x, input.row_bytes);
      from_[group][1] = row_address(first_row, two.y, input.row_bytes);
    }
  }

  __device__ __forceinline__ void start(std::uint32_t stage, int rows) const {
    const int first_row = thread_ / 8 * 2;
    const std::uint32_t to = stage + swizzled(first_row, thread_ % 8, kStepBytes);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int row = i / 2 * kGatherRows + i % 2;
      // Padding in the last group gets zeros, which take less power to multiply than stale rows.
      const bool is_whole = i / 2 + 1 < kGroups;
      copy_if<16>(is_whole || first_row < round_up(rows, kWidthStep) - row,
                  (to ^ i % 2 * 16) + row * kStepBytes, from_[i / 2][i % 2],
                  present_ && (is_whole || first_row < rows - row));
    }
  }

 private:
  unsigned thread_;
  bool present_;
  const void* from_[std::max(kGroups, 1)][2];
};

// A warp's copy of one part of a stage's block scales: those of the strips, or of 64 tokens.
template <typename Policy>
__device__ __forceinline__ void copy_scales(const Gemm& gemm, const TaskBuffer<Policy>& task,
                                            const Pipeline& pipeline, int stage, int part, int band,
                                            int step) {
  static_assert(kStepBytes == kFp8BlockColumns, "A step is one scale block deep");
  static_assert(kMaxWidth<Policy> == 2 * 64 && kBandRows / kStripRows == 16);
  std::uint32_t to = Pipeline::address(pipeline.scales(stage));
  const int row_bytes = 4 * pipeline.geometry.steps;
  const GemmWeights& weights = gemm.weights;
  const unsigned lane = thread_index() % 32;
  if (part == 0) {
    const unsigned half = weights.gated ? lane / 8 : 0;
    const int strip = weights.gated ? band * 8 + lane % 8 : band * 16 + lane;
    copy_if<4>(lane < 16, to + 4 * (kMaxFp8TileTokens + lane),
               row_address(weights.strip_scales + step, weights.strip_row(task.expert, half, strip),
                           row_bytes));
    return;
  }
  const int first = 64 * (part - 1);
  const int2 two = {task.source(gemm.input, first + 2 * lane),
                    task.source(gemm.input, first + 2 * lane + 1)};
  to += 4 * (first + scale_index(2 * lane));
  const float* from = gemm.input.block_scales + step;
  copy_if<4>(two.x >= 0, to, row_address(from, two.x, row_bytes));
  copy_if<4>(two.y >= 0, to + 4, row_address(from, two.y, row_bytes));
}

template <typename Policy>
__device__ __forceinline__ void load(const Gemm& gemm, const Maps& maps, const Pipeline& pipeline,
                                     int warp) {
  constexpr int kLookahead = 8;  // Steps that hide the drawing of the next task.
  const Geometry& geometry = pipeline.geometry;
  const bool sorted = gemm.input.sorted;
  const bool is_last = warp == pipeline.loading_warps() - 1;
  if (warp == 0 && elect_one()) {
    for (int i = 0; i < 2; ++i) {
      prefetch_map(maps.weights.halves[i]);
      if (sorted) prefetch_map(maps.input.boxes[i]);
    }
  }
  const auto policy_of = [&](const TaskBuffer<Policy>& task) {
    return weight_cache_policy(uniform(task.shares_weights) || !gemm.evicts_weights);
  };
  int early = 0;  // Stages whose weights were asked for while the predecessor still ran.
  if (warp == 0) {
    wait(pipeline.task_posted(0), 0);
    const TaskBuffer<Policy>& task = pipeline.task<Policy>(0);
    if (uniform(task.rows) < 0) return;
    const int expert = uniform(task.expert);
    const int band = uniform(task.first_band);
    const std::uint64_t policy = policy_of(task);
    early = min((uniform(task.end_band) - band) * geometry.steps, geometry.stages);
#pragma unroll 1
    for (int i = 0; i < early; ++i) {
      if (!elect_one()) continue;
      copy_weights<Policy>(gemm, maps.weights, pipeline, i, expert, band + i / geometry.steps,
                           i % geometry.steps, policy);
    }
  }
  RingCursor stage;
  for (TaskCursor cursor;; ++cursor.count) {
    wait(pipeline.task_posted(cursor.index()), cursor.parity());
    const TaskBuffer<Policy>& task = pipeline.task<Policy>(cursor.index());
    const int rows = uniform(task.rows);
    if (rows < 0) return;
    const int expert = uniform(task.expert);
    const int first_row = uniform(task.first_row);
    int band = uniform(task.first_band);
    int left = (uniform(task.end_band) - band) * geometry.steps;
    const int want_at = is_last ? min(left, kLookahead) : 0;
    const std::uint64_t policy = policy_of(task);

    const bool awaits = gemm.awaited_bands > 0;
    if (!sorted || awaits) wait(pipeline.task_described(cursor.index()), cursor.parity());
    if (!awaits) wait_for_predecessor();
    int step = 0;
    // The last `kept` steps find their input in place.
    const int kept = geometry.keeps_input ? max(left - geometry.stages, 0) : 0;
    const auto fill = [&](auto groups, int until) {
#pragma unroll 1
      for (; left > until; --left, stage.advance(geometry.stages)) {
        if (left == want_at && elect_one()) arrive(pipeline.task_wanted(cursor.index()));
        const RowCopies<groups> copies(gemm.input, task.unsorted,
                                       thread_index() - (kThreads - kLoaderThreads), step);
        wait(pipeline.stage_free(stage.index), stage.parity ^ 1);
        if (early == 0 && warp == 0 && elect_one()) {
          copy_weights<Policy>(gemm, maps.weights, pipeline, stage.index, expert, band, step,
                               policy);
        }
        early = max(early - 1, 0);
        copies.start(Pipeline::address(pipeline.input(stage.index)), rows);
        if (groups == 0 && left > kept && is_last && elect_one()) {
          copy_sorted_rows(maps.input, pipeline, stage.index, first_row, rows, step);
        }
        if constexpr (BlockScaled<Policy>) {
#pragma unroll 1
          for (int part = warp; part < (left > kept ? 3 : 1); part += pipeline.loading_warps()) {
            copy_scales(gemm, task, pipeline, stage.index, part, band, step);
          }
        }
        arrive_after_copies(pipeline.stage_full(stage.index));
        if (++step == geometry.steps) {
          step = 0;
          ++band;
        }
      }
    };
    if (!sorted) {
      constexpr int kMaxGroups = ceil_div(kMaxTileTokensOf<Policy>, kGatherRows);
      with_constant<1, kMaxGroups + 1>(ceil_div(rows, kGatherRows),
                                       [&](auto groups) { fill(groups, kept); });
    }
    fill(std::integral_constant<int, 0>{}, 0);
    arrive(pipeline.task_free(cursor.index()));
  }
}

}  // namespace moefuse::cuda::wgmma
