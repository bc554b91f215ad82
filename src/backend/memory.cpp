#include "backend/memory.h"

#include <cstring>
#include <new>
#include <string>

#include "backend/cuda_device.h"
#include "moefuse/error.h"

namespace moefuse {

void require_device(Device device) {
  if (device.type == DeviceType::kCpu) return;
#ifdef MOEFUSE_WITH_CUDA
  cuda::device_properties(device.index);
#else
  throw UnsupportedError(
      "a tensor is on a GPU, but this moefuse was built for the CPU only; "
      "build it again with nvcc on the PATH");
#endif
}

std::shared_ptr<void> allocate_memory(std::size_t bytes, Device device) {
  require_device(device);
#ifdef MOEFUSE_WITH_CUDA
  if (device.type == DeviceType::kCuda) return cuda::allocate(bytes, device.index);
#endif
  return {::operator new (bytes, std::align_val_t{kAlignment}),
          [](void* memory) { ::operator delete (memory, std::align_val_t{kAlignment}); }};
}

void copy_and_wait(void* to, const void* from, std::size_t bytes, Device device,
                   [[maybe_unused]] Stream stream) {
  if (bytes == 0) return;
  require_device(device);
#ifdef MOEFUSE_WITH_CUDA
  if (device.type == DeviceType::kCuda) {
    return cuda::copy_and_wait(to, from, bytes, device.index, stream);
  }
#endif
  std::memmove(to, from, bytes);
}

void fill_bytes(void* to, int byte, std::size_t bytes, [[maybe_unused]] Device device,
                [[maybe_unused]] Stream stream) {
  if (bytes == 0) return;
#ifdef MOEFUSE_WITH_CUDA
  if (device.type == DeviceType::kCuda) {
    return cuda::fill_bytes(to, byte, bytes, device.index, stream);
  }
#endif
  std::memset(to, byte, bytes);
}

void synchronize([[maybe_unused]] Device device, [[maybe_unused]] Stream stream) {
#ifdef MOEFUSE_WITH_CUDA
  if (device.type == DeviceType::kCuda) cuda::synchronize(device.index, stream);
#endif
}

void refuse_during_capture([[maybe_unused]] std::string_view action, [[maybe_unused]] Device device,
                           [[maybe_unused]] Stream stream) {
#ifdef MOEFUSE_WITH_CUDA
  if (device.type == DeviceType::kCuda && cuda::is_capturing(device.index, stream)) {
    throw Error(std::string(action) + " cannot be captured in a CUDA graph; do it before or after");
  }
#endif
}

}  // namespace moefuse
