// Memory on any device, for the work done once when something is built.
#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <vector>

#include "moefuse/tensor.h"

namespace moefuse {

inline constexpr std::size_t kAlignment = 256;

// Throws unless this build can use the device and the device exists.
void require_device(Device device);

// The default Allocator: the heap, or cudaMalloc.
std::shared_ptr<void> allocate_memory(std::size_t bytes, Device device);

// Copies between the host and `device`, or within it, in stream order, and waits for the copy.
void copy_and_wait(void* to, const void* from, std::size_t bytes, Device device, Stream stream);

// In stream order.
void fill_bytes(void* to, int byte, std::size_t bytes, Device device, Stream stream);

// Waits for the stream's work. The CPU has none.
void synchronize(Device device, Stream stream);

// For work that must wait for the GPU, which would ruin a graph that is being captured.
void refuse_during_capture(std::string_view action, Device device, Stream stream);

template <typename T>
std::vector<T> download(const T* from, std::size_t count, Device device, Stream stream) {
  std::vector<T> values(count);
  copy_and_wait(values.data(), from, count * sizeof(T), device, stream);
  return values;
}

template <typename T>
std::shared_ptr<T> upload(const std::vector<T>& values, const Allocator& allocate, Device device,
                          Stream stream) {
  auto memory = std::static_pointer_cast<T>(allocate(values.size() * sizeof(T), device));
  copy_and_wait(memory.get(), values.data(), values.size() * sizeof(T), device, stream);
  return memory;
}

}  // namespace moefuse
