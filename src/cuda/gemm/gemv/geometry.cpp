#include "cuda/gemm/gemv/geometry.h"

#include <algorithm>
#include <utility>

#include "cuda/gemm/mma/geometry.h"
#include "cuda/weights/weights.h"

namespace moefuse::cuda::gemv {
namespace {

constexpr int kSwizzleBytes = 1024;
constexpr int kLeastStages = 12;
constexpr int kMaxSteps = 512;
constexpr int kLeadBytes = 128 << 10;

// A block of each launch fits a multiprocessor beside the other, but never beside its like, which
// would leave another idle: GEMM1 has over half the shared memory, and GEMM2 of the registers.
constexpr int kFirstSharedBytes = 115 << 10;
constexpr int kFirstWarps = 12;
constexpr int kSecondWarps = 16;

int slice_bytes_of(const GemmWeights& weights) {
  return with_policy(weights.policy,
                     []<typename Policy>(Policy) { return mma::kStepBytes<Policy>; });
}

int fold_log2_of(const GemmWeights& weights, bool is_gemm2, const GpuLimits& limits) {
  const bool folds = !is_gemm2 && weights.experts == 1 && !is_packed(weights.policy) &&
                     weights.units() < limits.multiprocessors &&
                     input_row_bytes(weights) % (slice_bytes_of(weights) << kFoldLog2) == 0;
  return folds ? kFoldLog2 : 0;
}

void describe(Job& job, const GemmWeights& weights, const Work& work, const GpuLimits& limits) {
  job.fold_log2 = fold_log2_of(weights, work.is_gemm2, limits);
  job.units = ceil_div(weights.features, weights.unit_features() >> job.fold_log2);
  job.is_packed = is_packed(weights.policy);
  job.slice_bytes = slice_bytes_of(weights);
  job.row_slices = ceil_div(input_row_bytes(weights), job.slice_bytes);
  job.slices = job.row_slices >> job.fold_log2;
  job.part_slices = job.fold_log2 > 0 ? job.slices : 0;
  job.box_bytes = job.is_packed ? weights.chunk_bytes * (job.slice_bytes / kChunkInputBytes)
                                : kUnitRows * job.slice_bytes;
  job.stage_bytes = round_up(job.box_bytes, 128);
  job.shares = std::min(job.slices, work.warps);
}

}  // namespace

WeightMaps maps_of(const GemmWeights& weights, bool is_gemm2, const GpuLimits& limits) {
  const int parts = 1 << fold_log2_of(weights, is_gemm2, limits);
  const int rows = is_packed(weights.policy) ? 1 : kStripRows / parts;
  const int chunks = slice_bytes_of(weights) / kChunkInputBytes;
  return {weight_map(weights, 0, rows, chunks, parts), weight_map(weights, 1, rows, chunks, parts)};
}

void plan_work(Work& work, const GemmWeights& routed, const GemmWeights* shared, int slots,
               const GpuLimits& limits) {
  const bool second = work.is_gemm2;
  const int budget =
      second ? 2 * limits.shared_bytes_for(2) - kFirstSharedBytes : kFirstSharedBytes;
  work.warps = second ? kSecondWarps : kFirstWarps;
  Job& main = work.jobs[0];
  Job& side = work.jobs[1];
  describe(main, routed, work, limits);
  work.lead = kLeadBytes / main.stage_bytes;
  if (shared != nullptr) describe(side, *shared, work, limits);

  const int clusters = std::max(1, limits.multiprocessors / work.cluster);
  const int turns = ceil_div(main.units, clusters);
  // GEMM2 has no more clusters than share its units evenly.
  work.blocks = second ? ceil_div(main.units, turns) * work.cluster : clusters;
  const int rows[] = {second ? ceil_div(slots, work.cluster) : 1, 1};
  const std::int64_t items[] = {
      second ? std::int64_t{turns} * rows[0]
             : ceil_div<std::int64_t>(std::int64_t{slots} * main.units, clusters),
      ceil_div(side.units, clusters)};
  const std::int64_t steps[] = {items[0] * main.slices, items[1] * side.slices};
  if (std::max(items[0], items[1]) > kMaxPerWarp || slots > kMaxPerWarp ||
      std::max(steps[0], steps[1]) > kMaxSteps) {
    return;
  }

  int size = kHeaderBytes;
  const auto take = [&](std::int64_t bytes) {
    return std::exchange(size, size + round_up(static_cast<int>(bytes), 16));
  };
  const int jobs = shared == nullptr ? 1 : 2;
  for (int i = 0; i < jobs; ++i) {
    Job& job = work.jobs[i];
    job.steps_offset = take(steps[i] * sizeof(Step));
    job.barriers_offset = take(steps[i] * sizeof(std::uint64_t));
    job.scales_offset = take(sizeof(float) * rows[i] * job.row_slices);
    job.sums_offset = take(items[i] * job.shares * kSumsBytes);
    job.input_offset = take(rows[i] * job.row_slices * job.slice_bytes);
  }
  if (second) work.results_offset = take(turns * (slots + 1) * kSumsBytes);

  // GEMM1's jobs use one ring in turn. GEMM2's fill theirs at once, and share the room by size.
  size = round_up(size, kSwizzleBytes);
  double weights = 0;
  for (int i = 0; i < jobs; ++i) {
    weights += static_cast<double>(steps[i]) * work.jobs[i].stage_bytes;
  }
  int end = size;
  for (int i = jobs - 1; i >= 0; --i) {
    Job& job = work.jobs[i];
    job.ring_offset = second ? round_up(end, kSwizzleBytes) : size;
    const int room = budget - job.ring_offset;
    const int fitting = second && i == 1
                            ? static_cast<int>(room * static_cast<double>(steps[i]) / weights)
                            : room / job.stage_bytes;
    const int least = second && i == 1 ? 1 : kLeastStages;
    job.stages = std::min<std::int64_t>(steps[i], std::max(least, fitting));
    end = std::max(end, job.ring_offset + job.stages * job.stage_bytes);
  }
  if (end <= limits.shared_bytes_per_block) work.shared_bytes = std::max(end, budget);
}

}  // namespace moefuse::cuda::gemv
