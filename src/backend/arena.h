// Cuts one stretch of memory into arrays. Without memory, it only measures.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "formats/host_device.h"

namespace moefuse {

class Arena {
 public:
  Arena() = default;
  explicit Arena(void* memory) : base_(static_cast<std::byte*>(memory)) {}

  template <typename T>
  T* take(std::size_t count) {
    constexpr std::size_t kAlignment = 256;
    T* array = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + size_);
    size_ += round_up(count * sizeof(T), kAlignment);
    return array;
  }

  template <typename T>
  std::span<T> take_span(std::size_t count) {
    return {take<T>(count), base_ == nullptr ? 0 : count};
  }

  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::byte* base_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace moefuse
