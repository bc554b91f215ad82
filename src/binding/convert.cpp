#include "binding/convert.h"

#include <tvm/ffi/dtype.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <string>
#include <system_error>

#include "backend/memory.h"
#include "moefuse/error.h"

namespace moefuse::binding {
namespace {

constexpr std::pair<DLDataType, DType> kDTypes[] = {
    {{kDLBfloat, 16, 1}, DType::kBFloat16},
    {{kDLFloat, 32, 1}, DType::kFloat32},
    {{kDLInt, 32, 1}, DType::kInt32},
    {{kDLUInt, 8, 1}, DType::kUInt8},
    {{kDLInt, 64, 1}, DType::kInt64},
    {{kDLFloat, 16, 1}, DType::kFloat16},
    {{kDLInt, 8, 1}, DType::kInt8},
    {{kDLFloat8_e4m3fn, 8, 1}, DType::kFloat8E4M3},
    {{kDLFloat8_e8m0fnu, 8, 1}, DType::kFloat8E8M0},
    {{kDLFloat4_e2m1fn, 4, 2}, DType::kFloat4E2M1x2},
};

DType to_dtype(DLDataType dtype, std::string_view name) {
  for (const auto& [theirs, ours] : kDTypes) {
    if (theirs == dtype) return ours;
  }
  throw TypeError(std::string(name) + " has dtype " + ffi::DLDataTypeToString(dtype).c_str() +
                  ", which moefuse does not read; values are bfloat16, float16 or float32, and "
                  "8-bit codes are float8_e4m3fn");
}

Device to_device(DLDevice device, std::string_view name) {
  if (device.device_type == kDLCUDA) return {DeviceType::kCuda, device.device_id};
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  throw UnsupportedError(std::string(name) + " is on neither the CPU nor an NVIDIA GPU");
}

DLDevice dlpack_device(Device device) {
  return {device.type == DeviceType::kCpu ? kDLCPU : kDLCUDA, device.index};
}

const DLTensor& dense_tensor(ffi::AnyView argument, std::string_view name) {
  const auto tensor = argument.try_cast<DLTensor*>();
  if (!tensor) {
    throw TypeError(std::string(name) + " must be a tensor, got " + argument.GetTypeKey());
  }
  if (ffi::GetDataSize(**tensor) != 0 && !ffi::IsContiguous(**tensor)) {
    throw ValueError(std::string(name) + " is strided; it must be contiguous");
  }
  return **tensor;
}

TensorView view_without_shape(const DLTensor& tensor, std::string_view name) {
  return {.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset,
          .dtype = to_dtype(tensor.dtype, name),
          .device = to_device(tensor.device, name)};
}

}  // namespace

TensorView to_view(ffi::AnyView tensor, std::string_view name) {
  if (tensor == nullptr) return {};
  const DLTensor& dense = dense_tensor(tensor, name);
  if (dense.ndim > TensorView::kMaxRank) {
    throw ValueError(std::string(name) + " has " + std::to_string(dense.ndim) +
                     " dimensions; the most is " + std::to_string(TensorView::kMaxRank));
  }
  TensorView view = view_without_shape(dense, name);
  view.rank = dense.ndim;
  std::copy_n(dense.shape, dense.ndim, view.shape.begin());
  return view;
}

TensorView to_rows(ffi::AnyView tensor, std::string_view name) {
  if (tensor == nullptr) return {};
  const DLTensor& dense = dense_tensor(tensor, name);
  if (dense.ndim == 0) return to_view(tensor, name);
  TensorView view = view_without_shape(dense, name);
  view.rank = 2;
  view.shape = {1, dense.shape[dense.ndim - 1]};
  for (int axis = 0; axis + 1 < dense.ndim; ++axis) view.shape[0] *= dense.shape[axis];
  return view;
}

ffi::Any from_view(const TensorView& view, std::shared_ptr<void> owner) {
  struct Shared {
    std::shared_ptr<void> owner;
    void* data;

    void AllocData(DLTensor* tensor) const { tensor->data = data; }
    void FreeData(DLTensor* /*tensor*/) const {}
  };
  if (owner == nullptr) return nullptr;
  const auto* dtype = std::ranges::find(kDTypes, view.dtype, &std::pair<DLDataType, DType>::second);
  return ffi::Tensor::FromNDAlloc(Shared{std::move(owner), view.data},
                                  {view.shape.data(), static_cast<std::size_t>(view.rank)},
                                  dtype->first, dlpack_device(view.device));
}

Device to_device(int index) { return index < 0 ? Device{} : Device{DeviceType::kCuda, index}; }

int from_device(Device device) { return device.type == DeviceType::kCpu ? -1 : device.index; }

Stream current_stream(Device device) {
  return device.type == DeviceType::kCpu ? nullptr : TVMFFIEnvGetStream(kDLCUDA, device.index);
}

ffi::Tensor torch_bytes(std::size_t bytes, Device device) {
  const auto size = static_cast<std::int64_t>(bytes);
  try {
    return ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {&size, 1}, {kDLUInt, 8, 1},
                                     dlpack_device(device));
  } catch (const ffi::Error& error) {
    if (error.kind() != "MemoryError") throw;
    throw ffi::Error("OutOfMemoryError", error.message(), "");
  }
}

std::shared_ptr<void> allocate_from_torch(std::size_t bytes, Device device) {
  std::size_t space = bytes + kAlignment;  // torch aligns host memory to 64 bytes only.
  const auto tensor = std::make_shared<ffi::Tensor>(torch_bytes(space, device));
  void* memory = (*tensor).data_ptr();
  return {tensor, std::align(kAlignment, bytes, memory, space)};
}

void check_signals() {
  if (TVMFFIEnvCheckSignals() != 0) throw ffi::EnvErrorAlreadySet();
}

void rethrow_for_python() {
  try {
    throw;
  } catch (const ValueError& error) {
    throw ffi::Error("ValueError", error.what(), "");
  } catch (const TypeError& error) {
    throw ffi::Error("TypeError", error.what(), "");
  } catch (const UnsupportedError& error) {
    throw ffi::Error("NotImplementedError", error.what(), "");
  } catch (const Error& error) {
    throw ffi::Error("RuntimeError", error.what(), "");
  } catch (const std::system_error& error) {
    throw ffi::Error("OSError", error.what(), "");
  } catch (const std::bad_alloc&) {
    throw ffi::Error("MemoryError", "out of host memory", "");
  }
}

}  // namespace moefuse::binding
