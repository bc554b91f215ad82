// CUDA devices and their memory, as plain C++ sees them. src/cuda defines them, in builds that have
// it. memory.h has the forms that work in every build and on every device.
#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "moefuse/tensor.h"

namespace moefuse::cuda {

struct DeviceProperties {
  std::string name;
  int compute_capability = 0;  // 90 for 9.0.
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
  std::size_t l2_bytes = 0;
  std::size_t shared_bytes_per_block = 0;  // The most that a kernel can opt in to.
  std::size_t shared_bytes_per_multiprocessor = 0;
  // Only that code waits for a kernel's predecessor, or has clusters. Hopper may run PTX instead.
  bool runs_hopper_code = false;
};

// Zero without a driver. Creates no context.
int device_count();

// Empty unless device_count() is zero.
std::string why_no_devices();

// Cached, and creates no context.
const DeviceProperties& device_properties(int index);

std::shared_ptr<void> allocate(std::size_t bytes, int index);

// Copies between any two of host and device memory, in stream order, and waits for the copy.
void copy_and_wait(void* to, const void* from, std::size_t bytes, int index, Stream stream);

void fill_bytes(void* to, int byte, std::size_t bytes, int index, Stream stream);

void synchronize(int index, Stream stream);

[[nodiscard]] bool is_capturing(int index, Stream stream);

}  // namespace moefuse::cuda
