// The kernels that keep a cache of experts, without the host.
#pragma once

#include <cstdint>

#include "cuda/cache/policy.h"
#include "cuda/runtime/launch.cuh"
#include "formats/route_table.h"

namespace moefuse::cuda {

struct CacheControl {
  unsigned long long hits;  // NOLINT(google-runtime-int): the type that atomicAdd takes.
  unsigned long long misses;
  MissCounts planned;
  unsigned lock;  // Held by a pass from its lookup until its last GEMM has ended.
};

// One of the tensors that hold the experts.
struct CachedTensor {
  const std::byte* host;
  std::byte* device;
  std::int64_t row_bytes;
};

// All that the kernels know of a cache.
struct CacheView {
  static constexpr int kMostTensors = 24;

  CachePolicy policy;
  CacheControl* control = nullptr;
  int tensor_count = 0;
  CachedTensor tensors[kMostTensors] = {};
};

// Takes the lock and plans a pass. Unless it is null, `rows` takes the routes' ids again, with the
// cache's rows for experts; all of them must then fit. Unless it `streams`, it has one wave.
void look_up(const CacheView& cache, const RouteTable& routes, int tokens, std::int32_t* rows,
             bool streams, const Queue& queue);

// Copies a wave's experts. Unless it is null, `map` takes the row of each of the routes' ids in
// that wave, or -1.
void fetch_wave(const CacheView& cache, const RouteTable& routes, int wave, std::int32_t* map,
                const Queue& queue);

// For a pass that has no last sum to do it.
void unlock(const CacheView& cache, const Queue& queue);

// Once for each device.
void configure_cache_kernels();

}  // namespace moefuse::cuda
