#include "moefuse/devices.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <array>

#include "backend/cuda_device.h"
#include "backend/memory.h"
#include "cpu/backend.h"

namespace moefuse {
namespace {

std::string cpu_name() {
#ifdef __x86_64__
  constexpr unsigned kFirstBrandLeaf = 0x80000002;
  std::array<unsigned, 13> words{};  // Three leaves of four words, and a terminator.
  for (std::size_t leaf = 0; leaf < 3; ++leaf) {
    unsigned* word = &words[4 * leaf];
    __get_cpuid(kFirstBrandLeaf + leaf, word, word + 1, word + 2, word + 3);
  }
  const std::string name = reinterpret_cast<const char*>(words.data());
  return name.substr(0, name.find_last_not_of(' ') + 1);
#else
  return "Arm";  // These have no name to read.
#endif
}

}  // namespace

std::string_view version() { return MOEFUSE_VERSION; }

bool built_with_cuda() {
#ifdef MOEFUSE_WITH_CUDA
  return true;
#else
  return false;
#endif
}

DeviceInfo device_info(Device device) {
  require_device(device);
#ifdef MOEFUSE_WITH_CUDA
  if (device.type == DeviceType::kCuda) {
    const cuda::DeviceProperties& gpu = cuda::device_properties(device.index);
    return {device, gpu.name, gpu.compute_capability, gpu.multiprocessors, gpu.memory_bytes};
  }
#endif
  return {.device = device, .name = cpu_name()};
}

std::vector<DeviceInfo> devices() {
  std::vector<DeviceInfo> found = {device_info({})};
#ifdef MOEFUSE_WITH_CUDA
  for (int index = 0; index < cuda::device_count(); ++index) {
    found.push_back(device_info({DeviceType::kCuda, index}));
  }
#endif
  return found;
}

std::string why_no_gpu() {
#ifdef MOEFUSE_WITH_CUDA
  return cuda::why_no_devices();
#else
  return "this moefuse was built for the CPU only; build it again with nvcc on the PATH";
#endif
}

std::string why_no_amx() { return cpu::why_no_amx(); }

std::vector<std::string> backends(Device device) {
  if (device.type == DeviceType::kCpu) {
    std::vector<std::string> names = cpu::available_backends();
    names.emplace_back("reference");
    return names;
  }
  if (device_info(device).compute_capability < 80) return {};
#ifdef MOEFUSE_WITH_CUDA
  if (cuda::device_properties(device.index).runs_hopper_code) return {"hopper", "portable"};
#endif
  return {"portable"};
}

}  // namespace moefuse
