// What this build can run on here.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "moefuse/tensor.h"

namespace moefuse {

struct DeviceInfo {
  Device device;
  std::string name;
  // The rest describe GPUs only.
  int compute_capability = 0;  // 90 for 9.0.
  int multiprocessors = 0;
  std::size_t memory_bytes = 0;
};

[[nodiscard]] std::string_view version();

[[nodiscard]] bool built_with_cuda();

[[nodiscard]] DeviceInfo device_info(Device device);

// The CPU, then every GPU. Creates no CUDA context.
[[nodiscard]] std::vector<DeviceInfo> devices();

// Why devices() lists no GPU, such as a driver that is too old. Empty if it lists one.
[[nodiscard]] std::string why_no_gpu();

// Why backends() lacks "amx" although the processor has it. Otherwise empty.
[[nodiscard]] std::string why_no_amx();

// The back ends that can run on the device, the default first.
[[nodiscard]] std::vector<std::string> backends(Device device);

}  // namespace moefuse
