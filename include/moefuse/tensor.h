// Plain descriptions of memory that the caller owns.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace moefuse {

enum class DType : std::uint8_t {
  kUInt8,
  kInt8,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat8E4M3,
  kFloat8E8M0,
  kFloat4E2M1x2,  // Two codes in a byte; shapes count bytes.
};

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

// A cudaStream_t. Null is the default stream; the CPU ignores it.
using Stream = void*;

// A dense row-major tensor. A default-constructed view stands for an absent optional argument.
struct TensorView {
  static constexpr int kMaxRank = 4;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = -1;
  std::array<std::int64_t, kMaxRank> shape{};

  [[nodiscard]] bool present() const { return rank >= 0; }
};

// Supplies the memory that a layer keeps: at least `bytes`, aligned to 256.
using Allocator = std::function<std::shared_ptr<void>(std::size_t bytes, Device device)>;

}  // namespace moefuse
