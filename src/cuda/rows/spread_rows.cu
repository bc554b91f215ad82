#include "cuda/rows/spread_rows.h"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kLoadsInFlight = 4;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;

// A block has one token.
__global__ void __launch_bounds__(kThreads) spread_kernel(const __grid_constant__ SpreadRows job) {
  wait_for_predecessor();
  release_successor();
  const std::int64_t token = blockIdx.x;
  const int slots = job.routes.slots();
  const int pieces = job.row_bytes / sizeof(uint4);
  const uint4* from = reinterpret_cast<const uint4*>(job.rows) + token * pieces;

  for (int first_slot = 0; first_slot < slots; first_slot += 32) {
    const int slot = first_slot + threadIdx.x % 32;
    const bool is_local = slot < slots && job.routes.local_expert(token, slot) >= 0;
    const int place = is_local ? job.places[token * slots + slot] : 0;
    const unsigned local = __ballot_sync(kAllLanes, is_local);
    for (int first = 0; first < pieces && local != 0; first += kLoadsInFlight * kThreads) {
      const int piece = first + threadIdx.x;
      uint4 values[kLoadsInFlight] = {};
#pragma unroll
      for (int i = 0; i < kLoadsInFlight; ++i) {
        if (piece + i * kThreads < pieces) values[i] = __ldcs(from + piece + i * kThreads);
      }
      for (unsigned left = local; left != 0; left &= left - 1) {
        const std::int64_t row = __shfl_sync(kAllLanes, place, __ffs(left) - 1);
        uint4* to = reinterpret_cast<uint4*>(job.sorted_rows) + row * pieces + piece;
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
          if (piece + i * kThreads < pieces) to[i * kThreads] = values[i];
        }
        // A scale covers eight pieces or more, so each has a thread in some round.
        const int scale = first / kLoadsInFlight + threadIdx.x;
        if (scale < job.row_scales) {
          job.sorted_scales[row * job.row_scales + scale] =
              job.scales[token * job.row_scales + scale];
        }
      }
    }
  }
}

}  // namespace

void spread_rows(const SpreadRows& job, const Queue& queue) {
  launch("spreading rows", spread_kernel, {static_cast<unsigned>(job.tokens), kThreads}, queue,
         job);
}

}  // namespace moefuse::cuda
