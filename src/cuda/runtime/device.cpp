#include "backend/cuda_device.h"

#include <cstdlib>
#include <sstream>
#include <vector>

#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda {
namespace {

// For tests: makes the library treat the GPU as a smaller or older one.
void impose_limits(DeviceProperties& device, const std::string& limits) {
  constexpr std::size_t kReservedByDriver = 1024;
  DeviceProperties given = device;
  std::istringstream fields(limits);
  fields >> given.compute_capability >> given.multiprocessors >>
      given.shared_bytes_per_multiprocessor;
  given.shared_bytes_per_block = given.shared_bytes_per_multiprocessor - kReservedByDriver;
  if (!fields || !fields.eof() || given.multiprocessors < 1 ||
      given.shared_bytes_per_block > device.shared_bytes_per_block) {
    throw ValueError(
        "MOEFUSE_TEST_GPU is \"" + limits +
        "\"; it must be a compute capability, a number of multiprocessors, and at most "
        "this GPU's bytes of shared memory in one, such as \"89 128 102400\"");
  }
  device = given;
}

bool has_hopper_code() {
#ifdef MOEFUSE_WITH_HOPPER
  const char* forced = std::getenv("CUDA_FORCE_PTX_JIT");
  return forced == nullptr || std::atoi(forced) == 0;
#else
  return false;
#endif
}

std::vector<DeviceProperties> query_devices() {
  std::vector<DeviceProperties> devices;
  for (int index = 0; index < device_count(); ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
    devices.push_back({.name = properties.name,
                       .compute_capability = properties.major * 10 + properties.minor,
                       .multiprocessors = properties.multiProcessorCount,
                       .memory_bytes = properties.totalGlobalMem,
                       .l2_bytes = static_cast<std::size_t>(properties.l2CacheSize),
                       .shared_bytes_per_block = properties.sharedMemPerBlockOptin,
                       .shared_bytes_per_multiprocessor = properties.sharedMemPerMultiprocessor});
    DeviceProperties& device = devices.back();
    if (const char* limits = std::getenv("MOEFUSE_TEST_GPU")) impose_limits(device, limits);
    device.runs_hopper_code = device.compute_capability == 90 && has_hopper_code();
  }
  return devices;
}

}  // namespace

int device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

std::string why_no_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return "";
  cudaGetLastError();
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  if (status != cudaErrorInsufficientDriver) return cudaGetErrorString(status);
  return "the NVIDIA driver is too old: it supports CUDA " + std::to_string(driver / 1000) + "." +
         std::to_string(driver % 1000 / 10) + ", and this moefuse was built with CUDA " +
         std::to_string(CUDART_VERSION / 1000) + "; update the driver";
}

const DeviceProperties& device_properties(int index) {
  static const std::vector<DeviceProperties> devices = query_devices();
  if (index < 0 || static_cast<std::size_t>(index) >= devices.size()) {
    if (devices.empty()) throw DeviceError("there is no GPU to use: " + why_no_devices());
    throw ValueError("device is cuda:" + std::to_string(index) + ", but there are " +
                     std::to_string(devices.size()) + " GPUs");
  }
  return devices[index];
}

std::shared_ptr<void> allocate(std::size_t bytes, int index) {
  const DeviceGuard guard(index);
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "cudaMalloc");
  return own(memory, cudaFree, index);
}

void copy_and_wait(void* to, const void* from, std::size_t bytes, int index, Stream stream) {
  const DeviceGuard guard(index);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, static_cast<cudaStream_t>(stream)),
        "cudaMemcpyAsync");
  synchronize(index, stream);
}

void fill_bytes(void* to, int byte, std::size_t bytes, int index, Stream stream) {
  const DeviceGuard guard(index);
  check(cudaMemsetAsync(to, byte, bytes, static_cast<cudaStream_t>(stream)), "cudaMemsetAsync");
}

void synchronize(int index, Stream stream) {
  const DeviceGuard guard(index);
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "cudaStreamSynchronize");
}

bool is_capturing(int index, Stream stream) {
  const DeviceGuard guard(index);
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace moefuse::cuda
