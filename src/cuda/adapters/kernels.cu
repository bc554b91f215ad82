#include "cuda/adapters/kernels.h"

#include "backend/backend.h"
#include "cuda/adapters/products.cuh"

namespace moefuse::cuda {
namespace adapters {
namespace {

struct UnitScales {
  ExpertScales rows[kMaxStoredExperts] = {};

  constexpr UnitScales() {
    for (ExpertScales& row : rows) row = {{1, 1}, {1, 1}, 0};
  }
};

__device__ UnitScales unit_table;

__global__ void keys_kernel(const __grid_constant__ AdapterWork work, int groups,
                            std::int32_t* keys) {
  release_successor();
  wait_for_predecessor();
  const unsigned pair = blockIdx.x * kThreads + threadIdx.x;
  if (pair >= work.pairs) return;
  const unsigned slots = work.routes.slots();
  const int expert = work.routes.local_expert(pair / slots, pair % slots);
  keys[pair] = expert < 0 ? -1 : expert * groups + (work.job.of(pair / slots) + 1) % groups;
}

// Where feature 0 of gate or up is among the rows of B1 and the columns of delta, and the next.
struct Half {
  int first;
  int step;

  __device__ Half(const GemmWeights& weights, GateUp order, int half)
      : first(!weights.gated ? 0
              : order == GateUp::kInterleaved
                  ? half
                  : (half ^ (order == GateUp::kUpFirst)) * weights.features),
        step(weights.gated && order == GateUp::kInterleaved ? 2 : 1) {}
};

// A warp finishes 32 features of 16 rows. `place` and `factor` are those of row `lane`.
template <int kHalves>
__device__ __forceinline__ void activate_patch(const AdapterWork& work, const Activate& step,
                                               const Rows& rows, const Shrunk& shrunk, int place,
                                               float factor, int first_row, int first_feature) {
  const GemmWeights& weights = step.weights;
  const AdapterJob& job = work.job;
  const int features = weights.features;
  const int feature = first_feature + lane() % 4 * 8;
  int places[2];
  Words<4> raw[kHalves][2];
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    places[lower] = Rows::of_group(place, first_row / 8 + lower);
    if (feature >= features) places[lower] = -1;
    const std::uint16_t* from = step.z.data + places[lower] * step.z.row_stride +
                                feature / kStripRows * step.z.strip_stride + feature % kStripRows;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      raw[half][lower] = load_if<4>(places[lower] >= 0, from + half * step.z.half_stride);
      if (places[lower] >= 0 && feature + kThreads < features) {
        prefetch_to_l2(from + half * step.z.half_stride +
                       kThreads / kStripRows * step.z.strip_stride);
      }
    }
  }

  float z[kHalves][2][8];
#pragma unroll
  for (int half = 0; half < kHalves; ++half) {
    const Half order(weights, job.gate_up, half);
    Expanded low_rank;
    if (const int rank = job.w1.rank; rows.matrix >= 0) {
      const std::int64_t row =
          rows.matrix * kHalves * features + order.first + first_feature * order.step;
      low_rank.add(shrunk, first_row, job.w1.b + row * rank, order.step * rank,
                   features - first_feature, rank);
    }
    const float scale = weights.expert_scales[rows.weight_row].scales[half];
    const float factors[] = {Rows::of_group(factor, first_row / 8),
                             Rows::of_group(factor, first_row / 8 + 1)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const RowTerms terms = weights.row_terms == nullptr
                                 ? RowTerms{1.0F, 0.0F}
                                 : *weights.terms_of(rows.weight_row, half, feature + i);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        z[half][lower][i] = value_at(raw[half][lower], i) * (scale * terms.scale) +
                            (low_rank.at(lower, i) * factors[lower] + terms.bias);
      }
    }
  }

  const ActivationParams params = weights.activation_params[rows.weight_row];
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const std::int64_t pair = Rows::of_group(rows.pair, first_row / 8 + lower);
    if (places[lower] < 0) continue;
    if (job.delta != nullptr) {
#pragma unroll
      for (int i = 0; i < 8 * kHalves; ++i) {
        const Half order(weights, job.gate_up, i / 8);
        z[i / 8][lower][i % 8] += decode_bf16(
            job.delta[pair * kHalves * features + order.first + (feature + i % 8) * order.step]);
      }
    }
    Words<4> h;
    with_activation(weights.activation, [&](auto kind) {
      if constexpr (is_gated(kind) == (kHalves == 2)) {
        const auto of = [&](int i) {
          return moefuse::activate<kind>(z[0][lower][i], z[kHalves - 1][lower][i], params);
        };
#pragma unroll
        for (int i = 0; i < 4; ++i) h.word[i] = round_pair(of(2 * i), of(2 * i + 1));
      }
    });
    *reinterpret_cast<Words<4>*>(step.h + std::int64_t{places[lower]} * features + feature) = h;
    if (job.h != nullptr) *reinterpret_cast<Words<4>*>(job.h + pair * features + feature) = h;
  }
}

// A block takes a tile and a chunk of features from x to A2 * h.
template <int kHalves>
__global__ void __launch_bounds__(kThreads, 2)
    activate_kernel(const __grid_constant__ AdapterWork work,
                    const __grid_constant__ Activate step) {
  __shared__ __align__(8) Shrunk shrunk;
  const auto& [a1, b1, rank1] = work.job.w1;
  const auto& [a2, b2, rank2] = work.job.w2;
  const int features = step.weights.features;
  const int chunk = blockIdx.x % work.chunks;
  const int begin = chunk * kAdapterChunk;
  const int end = min(begin + kAdapterChunk, features);
  release_successor();
  for_each_adapter(work, blockIdx.x / work.chunks, [&](const Rows& rows) {
    const int slots = work.routes.slots();
    const int token = rows.pair < 0 ? -1 : rows.pair / slots;
    const int place = rows.pair < 0 || step.places == nullptr ? rows.pair : step.places[rows.pair];
    const float factor =
        step.weighted && token >= 0 ? work.routes.weight(token, rows.pair % slots) : 1.0F;
    if (rows.matrix >= 0) {
      const std::uint16_t* a = a1 + rows.matrix * rank1 * work.hidden;
      if (work.chunks == 1 && __popc(rows.mask) <= 4) {
        prefetch(a, 2 * rank1 * work.hidden);
        prefetch(b1 + rows.matrix * kHalves * features * rank1, 2 * kHalves * features * rank1);
        prefetch(a2 + rows.matrix * rank2 * features, 2 * rank2 * features);
      }
      shrink(step.x, token, a, rank1, work.hidden, 0, work.hidden,
             [&](int row, int at, float2 two) {
               *reinterpret_cast<std::uint32_t*>(&shrunk[row][at]) = round_pair(two.x, two.y);
             });
    }
    wait_for_predecessor();
#pragma unroll 1
    for (int feature = begin + threadIdx.x / 32 * 32; feature < end; feature += kThreads) {
#pragma unroll 1
      for (int row = 0; row < kAdapterTileRows; row += 16) {
        if ((rows.mask >> row & 0xFFFF) == 0) continue;
        activate_patch<kHalves>(work, step, rows, shrunk, place, factor, row, feature);
      }
    }
    if (rows.matrix < 0) return;
    __syncthreads();
    shrink(step.h, place, a2 + rows.matrix * rank2 * features, rank2, features, begin, end,
           [&](int row, int at, float2 two) {
             const std::int64_t pair = __shfl_sync(kAllLanes, rows.pair, row);
             if (pair < 0) return;
             *reinterpret_cast<float2*>(work.shrunk_h + (pair * work.chunks + chunk) * rank2 + at) =
                 two;
           });
  });
  // Even an idle block waits: the successor takes this kernel's end for all earlier ones'.
  wait_for_predecessor();
}

// A block takes a tile and `columns` of y.
__global__ void __launch_bounds__(kThreads, 3)
    expand_kernel(const __grid_constant__ AdapterWork work, std::uint16_t* y, int columns) {
  __shared__ __align__(8) Shrunk shrunk;
  const int rank = work.job.w2.rank;
  const int parts = ceil_div(work.hidden, columns);
  const int begin = blockIdx.x % parts * columns;
  const int end = min(begin + columns, work.hidden);
  release_successor();
  for_each_adapter(work, blockIdx.x / parts, [&](const Rows& rows) {
    if (rows.matrix < 0) return;
    const std::uint16_t* b = work.job.w2.b + rows.matrix * work.hidden * rank;
    prefetch(b + begin * rank, 2 * (end - begin) * rank);
    wait_for_predecessor();
    const std::int64_t own = __shfl_sync(kAllLanes, rows.pair, threadIdx.x / 8);
    for (int at = threadIdx.x % 8 * 2; at < rank; at += kRankStep) {
      float2 sum{};
      for (int chunk = 0; own >= 0 && chunk < work.chunks; ++chunk) {
        const auto two = *reinterpret_cast<const float2*>(work.shrunk_h +
                                                          (own * work.chunks + chunk) * rank + at);
        sum = {sum.x + two.x, sum.y + two.y};
      }
      *reinterpret_cast<std::uint32_t*>(&shrunk[threadIdx.x / 8][at]) = round_pair(sum.x, sum.y);
    }
    __syncthreads();

    int pairs[4];
#pragma unroll
    for (int group = 0; group < 4; ++group) pairs[group] = Rows::of_group(rows.pair, group);
#pragma unroll 1
    for (int first = begin + threadIdx.x / 32 * 32; first < end; first += kThreads) {
      const int column = first + lane() % 4 * 8;
      const auto row_of = [&](int group) {
        return y + std::int64_t{pairs[group]} * work.hidden + column;
      };
      Words<4> values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = load_if<4>(pairs[i] >= 0 && column < end, row_of(i));
        if (pairs[i] >= 0 && column + kThreads < end) prefetch_to_l2(row_of(i) + kThreads);
      }
#pragma unroll
      for (int row = 0; row < kAdapterTileRows; row += 16) {
        if ((rows.mask >> row & 0xFFFF) == 0) continue;
        Expanded low_rank;
        low_rank.add(shrunk, row, b + std::int64_t{first} * rank, rank, end - first, rank);
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          const int group = row / 8 + lower;
          const auto sum = [&](int i) {
            return value_at(values[group], i) + low_rank.at(lower, i);
          };
          Words<4> sums;
#pragma unroll
          for (int i = 0; i < 4; ++i) sums.word[i] = round_pair(sum(2 * i), sum(2 * i + 1));
          if (pairs[group] >= 0 && column < end) *reinterpret_cast<Words<4>*>(row_of(group)) = sums;
        }
      }
    }
  });
  wait_for_predecessor();
}

}  // namespace
}  // namespace adapters

using adapters::kThreads;

const ExpertScales* unit_scales() {
  void* address = nullptr;
  check(cudaGetSymbolAddress(&address, adapters::unit_table), "finding a table");
  return static_cast<const ExpertScales*>(address);
}

void write_keys(const AdapterWork& work, int groups, std::int32_t* keys, const Queue& queue) {
  launch("adapter keys", adapters::keys_kernel,
         {ceil_div<unsigned>(work.pairs, kThreads), kThreads}, queue, work, groups, keys);
}

void activate(const AdapterWork& work, const Activate& step, const Queue& queue) {
  launch("adapters of W1",
         step.weights.gated ? adapters::activate_kernel<2> : adapters::activate_kernel<1>,
         {static_cast<unsigned>(work.tiles.capacity) * work.chunks, kThreads}, queue, work, step);
}

// Few tiles are cut finer, to have work for every multiprocessor.
void expand(const AdapterWork& work, std::uint16_t* y, const Queue& queue) {
  const int columns = work.tiles.capacity <= 128 ? kThreads : 4 * kThreads;
  launch("adapters of W2", adapters::expand_kernel,
         {static_cast<unsigned>(work.tiles.capacity) * ceil_div(work.hidden, columns), kThreads},
         queue, work, y, columns);
}

}  // namespace moefuse::cuda
