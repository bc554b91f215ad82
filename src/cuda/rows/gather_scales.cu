#include "cuda/rows/gather_scales.h"
#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda {
namespace {

constexpr std::int64_t kThreads = 256;

__global__ void gather_scales_kernel(const GatherScales job) {
  const std::int64_t byte = blockIdx.x * kThreads + threadIdx.x;
  if (byte < job.bytes) job.write(byte);
}

}  // namespace

void gather_scales(const GatherScales& job, int device, Stream stream) {
  const DeviceGuard guard(device);
  launch("gathering scales", gather_scales_kernel,
         {static_cast<unsigned>(ceil_div(job.bytes, kThreads)), kThreads}, {stream}, job);
}

}  // namespace moefuse::cuda
