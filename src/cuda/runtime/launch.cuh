// Error checks and chained launches.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <array>
#include <cstddef>
#include <memory>
#include <string>
#include <type_traits>

#include "moefuse/error.h"
#include "moefuse/tensor.h"

namespace moefuse::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, so that the next call does not report it again.
  throw DeviceError(std::string(action) + " failed: " + cudaGetErrorString(status));
}

inline void check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  throw DeviceError(std::string(action) + " failed with driver error " + std::to_string(status));
}

// A function of the driver, which the library does not link. Converts to its pointer type.
struct DriverFunction {
  void* address;

  template <typename Pointer>
  operator Pointer() const {
    return reinterpret_cast<Pointer>(address);
  }
};

DriverFunction driver_function(const char* name);

// Makes a device current for a scope, and touches no other.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  bool pushed_ = false;
};

template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

// Owns a resource of `device`, and frees it with that device current.
template <typename Handle>
Owned<Handle> own(Handle handle, cudaError_t (*destroy)(Handle), int device) {
  return {handle, [destroy, device](Handle owned) {
            try {
              const DeviceGuard guard(device);
              destroy(owned);
            } catch (const DeviceError&) {  // The driver has shut down, and has freed everything.
            }
          }};
}

// Where kernels go. On a chained queue a kernel may start before its predecessor has finished
// (programmatic dependent launch), so it must call wait_for_predecessor() before it writes, or
// reads what an earlier kernel may have written. Only the sm_90a code contains that wait: chain on
// compute capability 9.0 alone.
struct Queue {
  Stream stream = nullptr;
  bool chained = false;
};

struct Grid {
  unsigned blocks = 1;
  unsigned threads = 1;
  std::size_t shared_bytes = 0;
  unsigned cluster = 1;
};

template <typename... Params, typename... Args>
void launch(const char* name, void (*kernel)(Params...), const Grid& grid, const Queue& queue,
            const Args&... args) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = queue.chained ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {grid.cluster, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = grid.blocks;
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(queue.stream);
  config.attrs = attributes.data();
  config.numAttrs = grid.cluster > 1 ? 2 : queue.chained ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, args...), name);
}

template <typename... Params>
void allow_shared_memory(void (*kernel)(Params...), int bytes) {
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                             cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "raising the shared memory limit");
}

// A kernel that splits L1 otherwise leaves no room for a GEMM's block beside its own.
template <typename... Params>
void prefer_shared_memory(void (*kernel)(Params...)) {
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                             cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "asking for all the shared memory");
}

#ifdef __CUDACC__
// Returns once the previous kernel has finished and its writes are visible.
__device__ __forceinline__ void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start once every block has called this or has exited.
__device__ __forceinline__ void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
#endif

}  // namespace moefuse::cuda
