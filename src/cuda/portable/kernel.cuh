// The mma.sync kernel. A fixed grid strides over the tasks. A block looks up a batch of them at
// once, then streams their steps through one ring of stages, so that the next task's weights are
// in flight while this one finishes.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/portable/operands.cuh"

namespace moefuse::cuda::portable {

template <int kGroups>
struct TaskTable {
  static constexpr int kTokens = kGroups * kGroupTokens;
  static constexpr int kTasks = kThreads / kTokens;

  Task tasks[kTasks];
  int pairs[kTasks][kTokens];
  int tokens[kTasks][kTokens];
};

// A step of a task of the batch.
struct Cursor {
  unsigned remaining;  // A bit for each task not yet finished.
  int step = 0;
  int stage = 0;

  [[nodiscard]] __device__ int task() const { return __ffs(remaining) - 1; }

  __device__ void advance(const Geometry& geometry) {
    if (++stage == geometry.stages) stage = 0;
    if (++step < geometry.steps) return;
    step = 0;
    remaining &= remaining - 1;
  }
};

template <typename Policy, int kGroups>
class Block {
 public:
  using Table = TaskTable<kGroups>;
  static_assert(sizeof(Table) <= kTaskTableBytes);

  __device__ Block(const Gemm& gemm, const Geometry& geometry, std::uint8_t* shared)
      : gemm_(gemm),
        geometry_(geometry),
        table_(*reinterpret_cast<Table*>(shared)),
        ring_(shared + kTaskTableBytes),
        warp_(threadIdx.x / 32),
        warp_unit_(warp_ >> geometry.split_log2),
        warp_turn_(warp_ & ((1 << geometry.split_log2) - 1)) {}

  __device__ void run() {
    bool early = gemm_.routes_are_ready;
    if (!early) wait_for_predecessor();
    release_successor();
    const unsigned tasks = gemm_.tiles.capacity * geometry_.parts;
    for (unsigned first = blockIdx.x; first < tasks; first += Table::kTasks * gridDim.x) {
      const unsigned batch = look_up(first);
      if (batch == 0 && gemm_.tiles.entries != nullptr) break;
      run_batch(batch, early);
      early = false;
      __syncthreads();
    }
    // Even an idle block waits: the successor takes this kernel's end for all earlier ones'.
    wait_for_predecessor();
  }

 private:
  // What a thread needs to finish its feature of a task, loaded while the task multiplies.
  struct Terms {
    float expert_scales[2];
    RowTerms rows[2];
    ActivationParams activation;
    float factors[ceil_div(Table::kTokens, 32)];  // Of row 32 * i + lane.
  };

  // Fills the table, and returns a bit for each task that has rows.
  __device__ unsigned look_up(unsigned first) {
    const int slot = threadIdx.x / Table::kTokens;
    const int row = threadIdx.x % Table::kTokens;
    const unsigned index = first + slot * gridDim.x;
    const TileList& list = gemm_.tiles;
    Task task{};
    if (list.entries != nullptr) {
      task = list.task(index, geometry_.parts);
      if (row < task.rows) {
        table_.pairs[slot][row] = list.pairs[task.first_row + row];
        table_.tokens[slot][row] = list.tokens[task.first_row + row];
      }
    } else if (const unsigned pair = index / geometry_.parts; pair < list.capacity) {
      const unsigned token = pair / gemm_.routes.slots();
      task.expert = gemm_.routes.local_expert(token, pair - token * gemm_.routes.slots());
      task.rows = task.expert >= 0 ? 1 : 0;
      task.part = index - pair * geometry_.parts;
      table_.pairs[slot][row] = pair;
      table_.tokens[slot][row] = token;
    }
    if (row == 0) table_.tasks[slot] = task;
    __syncthreads();
    const int lane = threadIdx.x % 32;
    return __ballot_sync(0xFFFFFFFFU, lane < Table::kTasks && table_.tasks[lane].rows > 0);
  }

  __device__ void run_batch(unsigned batch, bool early) {
    Cursor loading{batch};
    if (early) {
      for (Cursor ahead = loading; ahead.stage < geometry_.stages - 1; ahead.advance(geometry_)) {
        load_weights(ahead);
      }
      wait_for_predecessor();
    }
    for (; loading.stage < geometry_.stages - 1; loading.advance(geometry_)) {
      if (!early) load_weights(loading);
      load_input(loading);
      commit_copies();
    }

    for (Cursor at{batch}; at.remaining != 0;) {
      const int slot = at.task();
      const Task task = table_.tasks[slot];
      constexpr bool kSpareRegisters = kGroups <= 2;
      Terms terms;
      if (kSpareRegisters) terms = load_terms(slot, task);
      Sums<kGroups> sums = {};
      std::uint8_t* stage;
      do {
        wait_for_copies<kMaxStages - 2>(geometry_.stages - 2);
        __syncthreads();  // This stage is full, and the one before it is free.
        load_weights(loading);
        load_input(loading);
        commit_copies();
        loading.advance(geometry_);

        stage = stage_of(at);
        if (has_depth(at) && unit_of(task) < gemm_.weights.units()) {
          const auto* scales = reinterpret_cast<const float*>(stage + geometry_.scales_offset);
          const StepOperands operands{stage + warp_ * geometry_.warp_bytes,
                                      shared_address(stage) + input_offset(), scales + 2 * warp_,
                                      scales + token_scale_index(), task.rows};
          multiply_step<Policy, kGroups>(operands, gemm_.weights.layout, sums);
        }
        at.advance(geometry_);
      } while (at.step != 0);
      if (!kSpareRegisters) terms = load_terms(slot, task);
      finish(slot, task, terms, sums, stage);
    }
  }

  __device__ std::uint8_t* stage_of(const Cursor& at) const {
    return ring_ + at.stage * geometry_.stage_bytes;
  }
  __device__ int block_units() const { return kWarps >> geometry_.split_log2; }
  __device__ int unit_of(const Task& task) const { return task.part * block_units() + warp_unit_; }
  __device__ int slice_of(const Cursor& at) const {
    return (at.step << geometry_.split_log2) + warp_turn_;
  }
  __device__ bool has_depth(const Cursor& at) const {
    return slice_of(at) * kStepBytes<Policy> < gemm_.input.row_bytes;
  }
  __device__ int input_offset() const {
    return kWarps * geometry_.warp_bytes +
           warp_turn_ * gemm_.tiles.tile_tokens * kStepBytes<Policy>;
  }
  __device__ int token_scale_index() const {
    return 2 * kWarps + warp_turn_ * gemm_.tiles.tile_tokens;
  }

  __device__ __forceinline__ void load_weights(const Cursor& at) const {
    if (at.remaining == 0 || !has_depth(at)) return;
    const Task& task = table_.tasks[at.task()];
    const WeightStep step{task.expert, unit_of(task), slice_of(at),
                          weight_cache_policy(task.shares_weights || (gemm_.knobs & 1))};
    if (step.unit >= gemm_.weights.units()) return;
    const std::uint32_t stage = shared_address(stage_of(at));
    copy_weights<Policy>(gemm_.weights, step, stage + warp_ * geometry_.warp_bytes,
                         stage + geometry_.scales_offset + 8 * warp_);
  }

  // The warps that have the same turn copy their slice of the input together.
  __device__ __forceinline__ void load_input(const Cursor& at) const {
    if (at.remaining == 0 || !has_depth(at)) return;
    constexpr int kPieces = kStepBytes<Policy> / 16;
    const GemmInput& input = gemm_.input;
    const int slot = at.task();
    const int* sources = input.by_token ? table_.tokens[slot] : table_.pairs[slot];
    const int piece = threadIdx.x % kPieces;
    const int offset = slice_of(at) * kStepBytes<Policy> + piece * 16;
    const std::uint32_t stage = shared_address(stage_of(at));
    const int rows = table_.tasks[slot].rows;
#pragma unroll 1
    for (int row = (warp_unit_ * 32 + threadIdx.x % 32) / kPieces; row < rows;
         row += block_units() * (32 / kPieces)) {
      const std::int64_t source = sources[row];
      copy_async(stage + input_offset() + swizzled(row, piece, kStepBytes<Policy>),
                 input.rows + source * input.row_bytes + offset, offset < input.row_bytes);
      if (BlockScaled<Policy> && piece == 0) {
        copy_word_async(stage + geometry_.scales_offset + 4 * (token_scale_index() + row),
                        input.block_scales + source * gemm_.weights.depth_blocks() + slice_of(at));
      }
    }
  }

  // A thread finishes one of the task's features, for every (kThreads / features)-th row.
  __device__ int features_log2() const { return (gemm_.weights.gated ? 7 : 8) - geometry_.split_log2; }
  __device__ int local_feature() const { return threadIdx.x & ((1 << features_log2()) - 1); }
  __device__ int feature_of(const Task& task) const {
    return (task.part << features_log2()) + local_feature();
  }

  __device__ __forceinline__ Terms load_terms(int slot, const Task& task) const {
    const GemmWeights& weights = gemm_.weights;
    Terms terms;
    for (int half = 0; half < 2; ++half) {
      terms.expert_scales[half] = weights.expert_scales[2 * task.expert + half];
      terms.rows[half] = {1.0F, 0.0F};
      if (weights.row_terms != nullptr && half < weights.halves()) {
        terms.rows[half] = *weights.terms_of(task.expert, half, feature_of(task));
      }
    }
    terms.activation = weights.activation_params[task.expert];
    for (int i = 0; i * 32 < Table::kTokens; ++i) {
      const int row = min(i * 32 + threadIdx.x % 32, task.rows - 1);
      terms.factors[i] = gemm_.row_factor(table_.pairs[slot][row], table_.tokens[slot][row]);
    }
    return terms;
  }

  // Sums the warps' shares in a fixed order, applies the activation and stores. Each warp hands
  // its share over as [token][row] in the place of the weights that it has just used.
  __device__ __forceinline__ void finish(int slot, const Task& task, const Terms& terms,
                                         const Sums<kGroups>& sums, std::uint8_t* stage) const {
    constexpr int kPitch = 36;  // Spreads a warp's stores over the banks.
    const GemmWeights& weights = gemm_.weights;
    const int lane = threadIdx.x % 32;
    const int warp_floats = geometry_.warp_bytes / 4;
    float* mine = reinterpret_cast<float*>(stage) + warp_ * warp_floats + lane % 4 * 2 * kPitch +
                  lane / 4;
    const int unit = local_feature() >> (weights.gated ? 4 : 5);
    const float* shares = reinterpret_cast<const float*>(stage) +
                          (unit << geometry_.split_log2) * warp_floats +
                          (local_feature() & (weights.unit_features() - 1));
    const int feature = feature_of(task);
    auto* out = reinterpret_cast<std::uint16_t*>(gemm_.output.rows) + feature;

    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < task.rows; first += kGroupTokens) {
      if (first > 0) __syncthreads();
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (kGroups > 1 && group * kGroupTokens != first) continue;
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          mine[i % 2 * kPitch + i / 2 * 8] = sums[i / 4][group][i % 4];
        }
      }
      __syncthreads();

      const int count = min(task.rows - first, kGroupTokens);
      const float factors = first < 32 ? terms.factors[0] : terms.factors[(kGroups - 1) / 4];
      with_activation(weights.activation, [&](auto kind) {
        constexpr int kHalves = is_gated(kind) ? 2 : 1;
#pragma unroll 1
        for (int base = 0; base < count; base += kThreads >> features_log2()) {
          const int token = base + (threadIdx.x >> features_log2());
          const float factor = __shfl_sync(0xFFFFFFFFU, factors, (first + token) % 32);
          if (token >= count || feature >= weights.features) continue;
          float z[2] = {};
#pragma unroll
          for (int turn = 0; turn < kWarps; ++turn) {
            if (turn >> geometry_.split_log2 != 0) continue;
            for (int half = 0; half < kHalves; ++half) {
              z[half] += shares[turn * warp_floats + token * kPitch + half * kStripRows];
            }
          }
          for (int half = 0; half < kHalves; ++half) {
            z[half] = z[half] * (terms.expert_scales[half] * terms.rows[half].scale) * factor +
                      terms.rows[half].bias;
          }
          out[std::int64_t{table_.pairs[slot][first + token]} * weights.features] =
              round_pair(activate<kind>(z[0], z[1], terms.activation), 0.0F);
        }
      });
    }
  }

  const Gemm& gemm_;
  const Geometry& geometry_;
  Table& table_;
  std::uint8_t* ring_;
  int warp_;
  int warp_unit_;
  int warp_turn_;
};

template <typename Policy, int kGroups>
__global__ void __launch_bounds__(kThreads, resident_blocks(kGroups * kGroupTokens))
    mma_gemm_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ Geometry geometry) {
  extern __shared__ __align__(128) std::uint8_t mma_shared[];
  Block<Policy, kGroups>(gemm, geometry, mma_shared).run();
}

}  // namespace moefuse::cuda::portable
