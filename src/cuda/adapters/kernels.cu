#include "cuda/adapters/kernels.h"

#include "backend/backend.h"
#include "cuda/adapters/products.cuh"
#include "cuda/gemm/mma/quantize.cuh"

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
  const unsigned pair = blockIdx.x * kThreads + thread();
  if (pair >= work.pairs) return;
  const unsigned slots = work.routes.slots();
  const int expert = work.routes.local_expert(pair / slots, pair % slots);
  keys[pair] = expert < 0 ? -1 : expert * groups + (work.job.of(pair / slots) + 1) % groups;
}

// Among the rows of B1 and the columns of delta, feature f of a half is at
// first + half * half_step + f * step.
struct Order {
  int first = 0;
  int half_step = 0;
  int step = 1;

  __device__ Order(GateUp order, int halves, int features) {
    if (halves == 1) return;
    first = order == GateUp::kUpFirst ? features : 0;
    half_step = order == GateUp::kInterleaved ? 1 : features - 2 * first;
    step = order == GateUp::kInterleaved ? 2 : 1;
  }
};

// A chunk of a tile's h. The padding puts two rows' 64 bytes on different banks.
extern __shared__ __align__(16) std::uint16_t chunk_of_h[];

MOEFUSE_HD constexpr int pitch_of_h(int features) {
  return round_up(features < kAdapterChunk ? features : kAdapterChunk, 64) + 32;
}

__device__ __forceinline__ const std::uint16_t* raw_at(const RawSums& z, int place, int feature) {
  return z.data + place * z.row_stride +
         (feature / kStripRows * z.strip_stride + feature % kStripRows);
}

// A warp activates 32 features of 16 rows. `place` and `factor` are those of row `lane`.
template <int kHalves>
__device__ __forceinline__ void activate_patch(const AdapterWork& work, const Activate& step,
                                               const Rows& rows, const Shrunk& shrunk, int place,
                                               float factor, int first_row, int first_feature) {
  const GemmWeights& weights = step.weights;
  const AdapterJob& job = work.job;
  const int features = weights.features;
  const int feature = first_feature + lane() % 4 * 8;
  const Order order(job.gate_up, kHalves, features);
  bool present[2];
  Words<4> raw[kHalves][2];
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const int own = Rows::of_group(place, first_row / 8 + lower);
    present[lower] = own >= 0 && feature < features;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      raw[half][lower] =
          load_if<4>(present[lower], raw_at(step.z, own, feature) + half * step.z.half_stride);
    }
  }
  Expanded<kHalves> low_rank;
  if (const int rank = job.w1.rank; rows.matrix >= 0) {
    const std::int64_t row =
        rows.matrix * kHalves * features + order.first + first_feature * order.step;
    low_rank.add(shrunk, first_row, job.w1.b + row * rank, order.half_step * rank,
                 order.step * rank, features - first_feature, rank);
  }

  const ActivationParams params = weights.activation_params[rows.weight_row];
  const float* scales = weights.expert_scales[rows.weight_row].scales;
  const float own_scales[] = {scales[0], scales[1]};
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    const std::int64_t pair = Rows::of_group(rows.pair, first_row / 8 + lower);
    const float own_factor = Rows::of_group(factor, first_row / 8 + lower);
    if (!present[lower]) continue;
    float z[kHalves][8];
#pragma unroll
    for (int i = 0; i < 8 * kHalves; ++i) {
      z[i / 8][i % 8] = value_at(raw[i / 8][lower], i % 8) * own_scales[i / 8];
    }
    if (weights.has_row_terms) {
#pragma unroll
      for (int i = 0; i < 8 * kHalves; ++i) {
        const RowTerms terms = weights.terms_of(rows.weight_row, i / 8, feature)[i % 8];
        z[i / 8][i % 8] = z[i / 8][i % 8] * terms.scale + terms.bias;
      }
    }
    if (job.delta != nullptr) {
      const std::uint16_t* delta = job.delta + pair * kHalves * features + order.first;
#pragma unroll
      for (int i = 0; i < 8 * kHalves; ++i) {
        z[i / 8][i % 8] +=
            decode_bf16(delta[i / 8 * order.half_step + (feature + i % 8) * order.step]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * kHalves; ++i) {
      z[i / 8][i % 8] += low_rank.at(i / 8, lower, i % 8) * own_factor;
    }
    Words<4> h;
    const auto apply = [&](auto kind) {
      if constexpr (is_gated(kind) == (kHalves == 2)) {
        const auto of = [&](int i) {
          return moefuse::activate<kind>(z[0][i], z[kHalves - 1][i], params);
        };
#pragma unroll
        for (int i = 0; i < 4; ++i) h.word[i] = round_pair(of(2 * i), of(2 * i + 1));
      }
    };
    if (weights.activation == ActivationKind::kSwiglu) {
      apply(std::integral_constant<ActivationKind, ActivationKind::kSwiglu>{});
    } else {
      with_activation(weights.activation, apply);
    }
    const int row = first_row + 8 * lower + lane() / 4;
    *reinterpret_cast<Words<4>*>(chunk_of_h + row * pitch_of_h(features) +
                                 feature % kAdapterChunk) = h;
  }
}

// Writes the chunk in the form that GEMM2 reads. Sixteen lanes hold a scale block.
__device__ __forceinline__ void store_h(const AdapterWork& work, const Activate& step,
                                        const Rows& rows, int place, int begin, int end) {
  using Kind = GemmOutput::Kind;
  const GemmOutput& out = step.h;
  const int features = step.weights.features;
  float scale = out.kind == Kind::kFp8Static ? __fdividef(1.0F, *out.static_scale) : 1.0F;
#pragma unroll 1
  for (int row = thread() / 32; row < kAdapterTileRows; row += kWarps) {
    const std::int64_t target = __shfl_sync(kAllLanes, place, row);
    const std::int64_t pair = __shfl_sync(kAllLanes, rows.pair, row);
    if (pair < 0) continue;
#pragma unroll 1
    for (int first = begin; first < end; first += 256) {
      const int feature = first + 8 * lane();
      const bool inside = feature < end;
      const Words<4> h =
          load_if<4>(inside, chunk_of_h + row * pitch_of_h(features) + feature - begin);
      if (inside && work.job.h != nullptr) {
        *reinterpret_cast<Words<4>*>(work.job.h + pair * features + feature) = h;
      }
      const std::int64_t piece = (target * features + feature) / 8;
      if (out.kind == Kind::kBf16) {
        if (inside) reinterpret_cast<Words<4>*>(out.rows)[piece] = h;
        continue;
      }
      const Words<2> codes = out.kind == Kind::kFp8Block ? mma::quantize_piece<true>(h, scale)
                                                         : mma::quantize_piece<false>(h, scale);
      if (inside) reinterpret_cast<Words<2>*>(out.rows)[piece] = codes;
      if (inside && out.kind == Kind::kFp8Block && feature % kFp8BlockColumns == 0) {
        out.block_scales[target * ceil_div(features, kFp8BlockColumns) +
                         feature / kFp8BlockColumns] = scale;
      }
    }
  }
}

// A block takes a tile and a chunk of features from x to h and A2 * h. Its steps are too short to
// hide the memory's latency, so it asks L2 for their operands well before.
template <int kHalves>
__global__ void __launch_bounds__(kThreads, 2)
    activate_kernel(const __grid_constant__ AdapterWork work,
                    const __grid_constant__ Activate step) {
  __shared__ __align__(8) Shrunk shrunk;
  const LowRank& w1 = work.job.w1;
  const LowRank& w2 = work.job.w2;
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
    const auto prefetch_z = [&](int first) {
      const int half = thread() / 32;
      const bool alternates = step.z.strip_stride > kStripRows;
      if (place < 0 || first >= end || half >= (alternates ? 1 : kHalves)) return;
      prefetch_run(raw_at(step.z, place, first) + half * step.z.half_stride,
                   min(end - first, kThreads) * (alternates ? 4 : 2));
    };
    if (thread() < 2) {
      prefetch_to_l2(
          thread() == 0 ? static_cast<const void*>(step.weights.activation_params + rows.weight_row)
                        : step.weights.expert_scales + rows.weight_row);
    }
    if (rows.matrix >= 0) {
      const std::uint16_t* a = w1.a + rows.matrix * w1.rank * work.hidden;
      prefetch(a, work.hidden, w1.rank, work.hidden);
      if (token >= 0 && thread() < 32)
        prefetch_run(step.x + std::int64_t{token} * work.hidden, 2 * work.hidden);
      const Order order(work.job.gate_up, kHalves, features);
      prefetch(w1.b + (rows.matrix * kHalves * features + begin * order.step) * w1.rank,
               (end - begin) * order.step * w1.rank, kHalves / order.step, features * w1.rank);
      prefetch(w2.a + rows.matrix * w2.rank * features + begin, end - begin, w2.rank, features);
      prefetch_z(begin);
      shrink(step.x, work.hidden, token, a, work.hidden, w1.rank, work.hidden,
             [&](int row, int at, float2 two) {
               *reinterpret_cast<std::uint32_t*>(&shrunk[row][at]) = round_pair(two.x, two.y);
             });
    }
    wait_for_predecessor();
#pragma unroll 1
    for (int first = begin; first < end; first += kThreads) {
      prefetch_z(first + kThreads);
      const int feature = first + thread() / 32 * 32;
#pragma unroll 1
      for (int row = 0; row < kAdapterTileRows && feature < end; row += 16) {
        if ((rows.mask >> row & 0xFFFF) == 0) continue;
        activate_patch<kHalves>(work, step, rows, shrunk, place, factor, row, feature);
      }
    }
    __syncthreads();
    store_h(work, step, rows, place, begin, end);
    if (rows.matrix < 0) return;
    shrink(chunk_of_h, pitch_of_h(features), rows.pair < 0 ? -1 : lane(),
           w2.a + rows.matrix * w2.rank * features + begin, features, w2.rank, end - begin,
           [&](int row, int at, float2 two) {
             const std::int64_t pair = __shfl_sync(kAllLanes, rows.pair, row);
             if (pair < 0) return;
             *reinterpret_cast<float2*>(work.shrunk_h + (pair * work.chunks + chunk) * w2.rank +
                                        at) = two;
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
    prefetch(b + std::int64_t{begin} * rank, (end - begin) * rank);
    if (rows.pair >= 0 && thread() < 32) {
      prefetch_run(y + std::int64_t{rows.pair} * work.hidden + begin, 2 * (end - begin));
    }
    wait_for_predecessor();
    const std::int64_t own = __shfl_sync(kAllLanes, rows.pair, thread() / 8);
    for (int at = thread() % 8 * 2; at < rank; at += kRankStep) {
      float2 sum{};
      for (int chunk = 0; own >= 0 && chunk < work.chunks; ++chunk) {
        const auto two = *reinterpret_cast<const float2*>(work.shrunk_h +
                                                          (own * work.chunks + chunk) * rank + at);
        sum = {sum.x + two.x, sum.y + two.y};
      }
      *reinterpret_cast<std::uint32_t*>(&shrunk[thread() / 8][at]) = round_pair(sum.x, sum.y);
    }
    __syncthreads();

    int pairs[4];
#pragma unroll
    for (int group = 0; group < 4; ++group) pairs[group] = Rows::of_group(rows.pair, group);
#pragma unroll 1
    for (int first = begin + thread() / 32 * 32; first < end; first += kThreads) {
      const int column = first + lane() % 4 * 8;
      const auto row_of = [&](int group) {
        return y + std::int64_t{pairs[group]} * work.hidden + column;
      };
      Words<4> values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i] = load_if<4>(pairs[i] >= 0 && column < end, row_of(i));
      }
#pragma unroll
      for (int row = 0; row < kAdapterTileRows; row += 16) {
        if ((rows.mask >> row & 0xFFFF) == 0) continue;
        Expanded<1> low_rank;
        low_rank.add(shrunk, row, b + std::int64_t{first} * rank, 0, rank, end - first, rank);
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          const int group = row / 8 + lower;
          const auto sum = [&](int i) {
            return value_at(values[group], i) + low_rank.at(0, lower, i);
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

void configure_adapter_kernels() {
  constexpr int kChunkBytes = 2 * kAdapterTileRows * adapters::pitch_of_h(kAdapterChunk);
  static_assert(kChunkBytes + sizeof(adapters::Shrunk) + sizeof(adapters::shares) <= 99 << 10,
                "Ada has no more shared memory for a block");
  for (const auto kernel : {adapters::activate_kernel<1>, adapters::activate_kernel<2>}) {
    allow_shared_memory(kernel, kChunkBytes);
  }
}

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
         {static_cast<unsigned>(work.tiles.capacity) * work.chunks, kThreads,
          sizeof(std::uint16_t) * kAdapterTileRows * adapters::pitch_of_h(step.weights.features)},
         queue, work, step);
}

// Few tiles are cut finer, to have work for every multiprocessor.
void expand(const AdapterWork& work, std::uint16_t* y, const Queue& queue) {
  const int columns = work.tiles.capacity <= 128 ? kThreads : 2 * kThreads;
  launch("adapters of W2", adapters::expand_kernel,
         {static_cast<unsigned>(work.tiles.capacity) * ceil_div(work.hidden, columns), kThreads},
         queue, work, y, columns);
}

}  // namespace moefuse::cuda
