#include "backend/cuda_device.h"
#include "cuda/routing/logits_kernels.h"
#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda {
namespace {

enum class Kernel : std::uint8_t { kDots, kMma, kWgmma };

// From the job alone, so that its bits are the same whatever runs beside it. A gate on a few tokens
// takes the router's kernel, to share its launch.
Kernel kernel_for(const LogitsJob& job, bool is_hopper) {
  if (job.batch_invariant) return Kernel::kMma;
  if (job.tokens == 1 || (job.experts == 1 && job.tokens > 512)) return Kernel::kDots;
  const bool is_large = job.tokens > 128 && std::int64_t{job.tokens} * job.experts >= 96 * 1024;
  return is_hopper && is_large && !is_wide(job) ? Kernel::kWgmma : Kernel::kMma;
}

}  // namespace

void compute_logits(const LogitsJob& first, const LogitsJob& second, int multiprocessors,
                    const Queue& queue) {
  if (first.experts == 0) return compute_logits(second, first, multiprocessors, queue);
  // Of the device and not of the back end, which a router on its own does not know.
  int device = 0;
  check(cudaGetDevice(&device), "cudaGetDevice");
  const bool is_hopper = device_properties(device).runs_hopper_code;
  const Kernel kernel = kernel_for(first, is_hopper);
  if (second.experts > 0 && (kernel == Kernel::kWgmma || kernel != kernel_for(second, is_hopper) ||
                             first.depth != second.depth)) {
    compute_logits(second, {}, multiprocessors, queue);
    return compute_logits(first, {}, multiprocessors, queue);
  }
  if (kernel == Kernel::kDots) return logits_by_dots(first, second, multiprocessors, queue);
#ifdef MOEFUSE_WITH_HOPPER
  if (kernel == Kernel::kWgmma) return logits_by_wgmma(first, multiprocessors, queue);
#endif
  logits_by_mma(first, second, multiprocessors, is_hopper, queue);
}

void compute_logits(const LogitsJob& job, int device, Stream stream) {
  const DeviceGuard guard(device);
  compute_logits(job, {}, device_properties(device).multiprocessors, {stream});
}

}  // namespace moefuse::cuda
