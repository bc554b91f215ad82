#include "backend/cuda_device.h"
#include "cuda/routing/route.h"
#include "cuda/routing/route_warp.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kTokensPerBlock = 4;

template <int kHeld>
__global__ void __launch_bounds__(kTokensPerBlock* kLanes) route_kernel(const RoutingJob job) {
  release_successor();
  const int lane = threadIdx.x % kLanes;
  const std::int64_t token = std::int64_t{blockIdx.x} * kTokensPerBlock + threadIdx.x / kLanes;
  wait_for_predecessor();
  if (token >= job.tokens) return;

  __shared__ float scratch[kTokensPerBlock][route_scratch_bytes(kHeld) / sizeof(float)];
  const Route route = route_token<kHeld>(job, token, scratch[threadIdx.x / kLanes]);
  if (lane < job.rule.top_k) store_route(job, token, lane, route.id, route.weight);
}

}  // namespace

void route(const RoutingJob& job, const Queue& queue) {
  if (suits_blocks(job)) return route_by_blocks(job, queue);
  const int held = job.rule.table != nullptr ? 1 : ceil_div(job.rule.num_experts, kLanes);
  auto* const kernel = held <= 2    ? route_kernel<2>
                       : held <= 4  ? route_kernel<4>
                       : held <= 8  ? route_kernel<8>
                       : held <= 16 ? route_kernel<16>
                       : held <= 32 ? route_kernel<32>
                                    : route_kernel<64>;
  const Grid grid{ceil_div<unsigned>(job.tokens, kTokensPerBlock), kTokensPerBlock * kLanes};
  launch("routing", kernel, grid, queue, job);
}

void route(const RoutingJob& job, int device, Stream stream) {
  const DeviceGuard guard(device);
  route(job, {stream, device_properties(device).compute_capability == 90});
}

}  // namespace moefuse::cuda
