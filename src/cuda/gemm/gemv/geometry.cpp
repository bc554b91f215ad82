#include "cuda/gemm/gemv/geometry.h"

#include <bit>

#include "cuda/routing/route.h"

namespace moefuse::cuda::gemv {

int knob(const char* name, int value) {  // TUNING
  const char* text = std::getenv(name);
  return text == nullptr ? value : std::atoi(text);
}

namespace {

void describe(Job& job, const GemmWeights& weights) {
  job.units = weights.units();
  job.is_packed = is_packed(weights.policy);
  job.slice_bytes =
      with_policy(weights.policy, []<typename Policy>(Policy) { return mma::kStepBytes<Policy>; });
  job.weight_bytes = job.is_packed ? weights.chunk_bytes * (job.slice_bytes / kChunkInputBytes)
                                   : kUnitRows * job.slice_bytes;
  job.stage_bytes = job.weight_bytes + (weights.policy == PolicyId::kFp8BlockRows ? 32 : 0);
  job.row_bytes =
      job.is_packed ? static_cast<int>(weights.row_stride[0]) : input_row_bytes(weights);
  const unsigned slices = ceil_div(input_row_bytes(weights), job.slice_bytes);
  // DRAM is slower in short pieces of many rows.
  const unsigned split =
      job.is_packed ? 1 : std::min<unsigned>(knob("G_SPLIT", 4), slices & -slices);
  job.split_log2 = std::countr_zero(split);
  job.steps = ceil_div(slices, split);
  job.item_bytes = sizeof(Item) + (weights.has_row_terms ? kUnitRows * sizeof(RowTerms) : 0);
}

}  // namespace

void plan_work(Work& work, const GemmWeights& routed, const GemmWeights* shared, int tokens,
               int slots, const GpuLimits& limits) {
  const bool second = work.is_gemm2;
  Job& main = work.jobs[0];
  Job& side = work.jobs[1];
  describe(main, routed);
  if (shared != nullptr) describe(side, *shared);

  work.warps = second ? knob("G_W2", 16) : knob("G_W1", 16);
  work.release_lead = knob("G_LEAD", 4);
  work.prefetched = second ? knob("G_PF2", 4) : knob("G_PF1", 0);
  work.blocks = std::max(1, limits.multiprocessors / tokens / work.cluster) * work.cluster;
  int items[2] = {ceil_div(slots * main.units, work.blocks), ceil_div(side.units, work.blocks)};
  int side_warps = work.warps - 4;  // One of the others is choosing the routes.
  int main_warps = work.warps;
  main.input_rows = side.input_rows = 1;
  if (second) {
    // No more clusters than share the units evenly.
    items[1] = ceil_div(main.units, work.blocks / work.cluster);
    work.blocks = ceil_div(main.units, items[1]) * work.cluster;
    main.input_rows = ceil_div(slots, work.cluster);
    items[0] = items[1] * main.input_rows;
    const bool is_wide =
        shared != nullptr && 2 * expert_bytes(*shared) > main.input_rows * expert_bytes(routed);
    side_warps = shared == nullptr ? 0 : is_wide ? work.warps / 8 * 4 : 4;
    main_warps -= side_warps;
    side.first_warp = main_warps;
  }
  main.teams = main_warps >> main.split_log2;
  side.teams = side_warps >> side.split_log2;

  std::int64_t size =
      round_up<int>(sizeof(Slots), 128) + route_scratch_bytes(kMaxRoutedExperts / 32);
  const auto take = [&](std::int64_t bytes) {
    return static_cast<int>(std::exchange(size, size + round_up<std::int64_t>(bytes, 128)));
  };
  constexpr int kSumsBytes = kUnitRows * sizeof(float);
  for (int i = 0; i < (shared == nullptr ? 1 : 2); ++i) {
    Job& job = work.jobs[i];
    const std::int64_t slices = std::int64_t{job.input_rows} * job.steps << job.split_log2;
    job.input_offset = take(slices * job.slice_bytes);
    job.scales_offset = take((slices + job.input_rows) * sizeof(float));
    job.items_offset = take(std::int64_t{items[i]} * job.item_bytes);
    job.sums_offset = take((std::int64_t{items[i] + job.teams} << job.split_log2) * kSumsBytes);
  }
  if (second) work.results_offset = take(std::int64_t{items[1]} * (slots + 1) * kSumsBytes);
  work.ring_offset = take(0);

  // GEMM2 starts beside GEMM1 if both keep to their shares. GEMM1's is over half, so that no two of
  // its blocks meet on a multiprocessor while another idles.
  const int first_share = knob("G_S1", 136) * 1024;
  const int share =
      second ? limits.shared_bytes_per_multiprocessor - first_share - 2048 : first_share;
  const int stage_bytes = std::max(main.stage_bytes, side.stage_bytes);
  const int least = (second ? knob("G_MIN2", 1) : knob("G_MIN1", 1)) * stage_bytes;
  work.ring_bytes = std::max<std::int64_t>(least, (share - size) / work.warps / 32 * 32);
  for (Job& job : work.jobs) {
    if (job.units > 0) job.stages = std::min(kMaxStages, work.ring_bytes / job.stage_bytes);
  }
  size += work.warps * work.ring_bytes;
  work.shared_bytes = size <= limits.shared_bytes_per_block ? static_cast<int>(size) : 0;
}

}  // namespace moefuse::cuda::gemv
