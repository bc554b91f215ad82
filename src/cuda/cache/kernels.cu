#include "cuda/cache/kernels.h"

#include "cuda/runtime/lock.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kCopyBlocks = 32;  // Their loads in flight cover the link's latency five times.
constexpr int kLoadsInFlight = 4;
constexpr int kPieceBytes = 32 * kLoadsInFlight * 16;

struct BlockTeam {
  template <typename Test>
  __device__ int count(int items, const Test& test) const {
    int sum = 0;
    for (int first = 0; first < items; first += kThreads) {
      const int item = first + threadIdx.x;
      sum += __syncthreads_count(item < items && test(item));
    }
    return sum;
  }

  template <typename Body>
  __device__ void each(int items, const Body& body) const {
    for (int item = threadIdx.x; item < items; item += kThreads) body(item);
    __syncthreads();
  }
};

// Events order the calls of different streams, but not graphs that are replayed side by side. A
// pass that waits for the lock has only this block on the GPU. A pass that only hits reads nothing
// but its routes once its predecessor has ended.
__global__ void __launch_bounds__(kThreads, 4)
    look_up_kernel(const __grid_constant__ CacheView cache,
                   const __grid_constant__ RouteTable routes, int tokens, std::int32_t* rows,
                   bool streams) {
  extern __shared__ int choices[];
  const CachePolicy& policy = cache.policy;
  auto* scores = reinterpret_cast<float*>(choices + policy.experts);
  auto* row_of = reinterpret_cast<std::int16_t*>(scores + policy.experts);
  const BlockTeam team;
  if (threadIdx.x == 0) take_lock(cache.control->lock);
  __syncthreads();
  release_successor();
  team.each(policy.experts, [&](int expert) {
    choices[expert] = 0;
    scores[expert] = policy.scores[expert] * CachePolicy::kDecay;
    row_of[expert] = policy.row_of[expert];
  });
  const float share = __fdividef(1.0F, tokens);
  wait_for_predecessor();

  const int pairs = tokens * routes.top_k;
  const auto translate = [&](int pair, std::int64_t id, int row) {
    rows[pair] = routes.weights != nullptr ? row : row << 16 | static_cast<int>(id & 0xFFFF);
  };
  bool misses = false;
  for (int pair = threadIdx.x; pair < pairs; pair += kThreads) {
    const std::int64_t id = routes.stored_id(pair);
    const int expert = routes.local_of(id);
    const int row = expert < 0 ? -1 : row_of[expert];
    if (rows != nullptr) translate(pair, id, row);
    if (expert < 0) continue;
    misses |= row < 0;
    if (atomicAdd(choices + expert, 1) == 0 && row >= 0) atomicAdd(&cache.control->hits, 1);
  }
  const bool plans = __syncthreads_or(misses) || streams;
  for (int expert = threadIdx.x; expert < policy.experts; expert += kThreads) {
    policy.scores[expert] = scores[expert] + choices[expert] * share;
  }
  MissCounts planned{};
  if (plans) {
    __syncthreads();
    planned = policy.plan(team, choices, streams);
    for (int pair = threadIdx.x; rows != nullptr && pair < pairs; pair += kThreads) {
      const std::int64_t id = routes.stored_id(pair);
      const int expert = routes.local_of(id);
      if (expert >= 0) translate(pair, id, policy.visits[expert].row);
    }
    if (threadIdx.x == 0) cache.control->misses += planned.all;
  }
  if (threadIdx.x == 0) cache.control->planned = planned;
}

// The warp copies the first kPieceBytes of `bytes`.
template <typename Word>
__device__ void copy_piece(std::byte* to, const std::byte* from, std::int64_t bytes) {
  const int words = min(bytes, std::int64_t{kPieceBytes}) / sizeof(Word);
  for (int first = threadIdx.x % 32; first < words; first += 32 * kLoadsInFlight) {
    Word values[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int at = first + 32 * i;
      if (at < words) values[i] = __ldcs(reinterpret_cast<const Word*>(from) + at);
    }
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      if (first + 32 * i < words) reinterpret_cast<Word*>(to)[first + 32 * i] = values[i];
    }
  }
}

// Warps take turns at the pieces of all the wave's rows, so no small tensor's latency stands alone.
__global__ void __launch_bounds__(kThreads)
    fetch_kernel(const __grid_constant__ CacheView cache, const __grid_constant__ RouteTable routes,
                 int wave, std::int32_t* map) {
  constexpr int kWarps = kCopyBlocks * kThreads / 32;
  const CachePolicy& policy = cache.policy;
  const int thread = blockIdx.x * kThreads + threadIdx.x;
  if (map == nullptr) release_successor();
  wait_for_predecessor();
  int begin;
  int end;
  policy.span_of(wave, cache.control->planned, begin, end);
  for (int id = thread; map != nullptr && id < routes.num_experts; id += 32 * kWarps) {
    const int expert = routes.local_of(routes.weights != nullptr ? id : id << 16);
    map[id] = expert >= 0 && policy.visits[expert].wave == wave ? policy.visits[expert].row : -1;
  }
  std::int64_t at = std::int64_t{thread / 32} * kPieceBytes;
  for (int place = begin; place < end; ++place) {
    const int expert = policy.queue[place];
    const int row = policy.visits[expert].row;
    for (int index = 0; index < cache.tensor_count; ++index) {
      const auto& [host, device, bytes] = cache.tensors[index];
      for (; at < bytes; at += kWarps * kPieceBytes) {
        std::byte* to = device + row * bytes + at;
        const std::byte* from = host + expert * bytes + at;
        bytes % 16 == 0 ? copy_piece<uint4>(to, from, bytes - at)
                        : copy_piece<unsigned char>(to, from, bytes - at);
      }
      at -= round_up<std::int64_t>(bytes, kPieceBytes);
    }
  }
}

__global__ void unlock_kernel(CacheControl* control) {
  release_successor();
  wait_for_predecessor();
  give_up_lock(control->lock);
}

}  // namespace

void look_up(const CacheView& cache, const RouteTable& routes, int tokens, std::int32_t* rows,
             bool streams, const Queue& queue) {
  const std::size_t expert_bytes = sizeof(int) + sizeof(float) + sizeof(std::int16_t);
  launch("looking up experts", look_up_kernel, {1, kThreads, cache.policy.experts * expert_bytes},
         queue, cache, routes, tokens, rows, streams);
}

void fetch_wave(const CacheView& cache, const RouteTable& routes, int wave, std::int32_t* map,
                const Queue& queue) {
  launch("fetching experts", fetch_kernel, {kCopyBlocks, kThreads}, queue, cache, routes, wave,
         map);
}

void unlock(const CacheView& cache, const Queue& queue) {
  launch("unlocking the cache", unlock_kernel, {}, queue, cache.control);
}

void configure_cache_kernels() {
  prefer_shared_memory(look_up_kernel);
  prefer_shared_memory(fetch_kernel);
  prefer_shared_memory(unlock_kernel);
}

}  // namespace moefuse::cuda
