#include "cuda/routing/list_pairs.h"
#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda {
namespace {

constexpr unsigned kThreads = 256;

__global__ void list_pairs_kernel(const PairList list) {
  const unsigned pair = blockIdx.x * kThreads + threadIdx.x;
  if (pair < static_cast<unsigned>(list.tokens * list.slots())) list.write(static_cast<int>(pair));
}

}  // namespace

void list_pairs(const PairList& list, int device, Stream stream) {
  const DeviceGuard guard(device);
  launch("list_pairs", list_pairs_kernel,
         {ceil_div(static_cast<unsigned>(list.tokens * list.slots()), kThreads), kThreads},
         {stream}, list);
}

}  // namespace moefuse::cuda
