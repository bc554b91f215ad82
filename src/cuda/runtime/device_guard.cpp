// Since CUDA 12, cudaSetDevice creates the device's context. Restoring "the previous device" with
// it would take hundreds of megabytes on GPU 0 in a thread that has never used that GPU. The
// driver's stack of contexts restores exactly what was there, even if that was nothing.
#include <cudaTypedefs.h>

#include <map>
#include <mutex>

#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda {
namespace {

struct Driver {
  PFN_cuCtxGetDevice_v2000 current_device = driver_function("cuCtxGetDevice");
  PFN_cuCtxPushCurrent_v4000 push = driver_function("cuCtxPushCurrent");
  PFN_cuCtxPopCurrent_v4000 pop = driver_function("cuCtxPopCurrent");
  PFN_cuDevicePrimaryCtxRetain_v7000 retain = driver_function("cuDevicePrimaryCtxRetain");
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

// The context that the runtime uses. Like the runtime, this keeps it until the process ends.
CUcontext primary_context(int device) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, CUcontext>;  // Static layers may outlive a static.
  const std::lock_guard lock(mutex);
  CUcontext& context = contexts[device];
  if (context == nullptr) check(driver().retain(&context, device), "creating a CUDA context");
  return context;
}

}  // namespace

DriverFunction driver_function(const char* name) {
  constexpr unsigned kCuda12 = 12000;
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, kCuda12, cudaEnableDefault), name);
  return {address};
}

DeviceGuard::DeviceGuard(int device) {
  CUdevice current = 0;
  if (driver().current_device(&current) == CUDA_SUCCESS && current == device) return;
  check(driver().push(primary_context(device)), "switching to a GPU");
  pushed_ = true;
}

DeviceGuard::~DeviceGuard() {
  CUcontext popped = nullptr;
  if (pushed_) driver().pop(&popped);
}

}  // namespace moefuse::cuda
