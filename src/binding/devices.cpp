#include "moefuse/devices.h"

#include "backend/host_memory.h"
#include "binding/convert.h"

namespace moefuse::binding {
namespace {

ffi::String library_version() { return std::string(version()); }

bool has_cuda() { return built_with_cuda(); }

ffi::String missing_gpu_reason() { return why_no_gpu(); }

std::int64_t available_host_bytes() {
  return static_cast<std::int64_t>(moefuse::available_host_bytes());
}

ffi::String missing_amx_reason() { return why_no_amx(); }

ffi::Array<ffi::String> list_backends(int device) {
  ffi::Array<ffi::String> names;
  for (const std::string& name : backends(to_device(device))) names.push_back(name);
  return names;
}

ffi::Array<Record> list_devices() {
  ffi::Array<Record> records;
  for (const DeviceInfo& info : devices()) {
    records.push_back({{"index", from_device(info.device)},
                       {"name", info.name},
                       {"compute_capability", info.compute_capability},
                       {"multiprocessors", info.multiprocessors},
                       {"memory_bytes", static_cast<std::int64_t>(info.memory_bytes)}});
  }
  return records;
}

}  // namespace

MOEFUSE_EXPORT(library_version)
MOEFUSE_EXPORT(has_cuda)
MOEFUSE_EXPORT(missing_gpu_reason)
MOEFUSE_EXPORT(available_host_bytes)
MOEFUSE_EXPORT(missing_amx_reason)
MOEFUSE_EXPORT(list_backends)
MOEFUSE_EXPORT(list_devices)

}  // namespace moefuse::binding
