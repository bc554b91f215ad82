// A call that is kept, and run again on other tensors of the same sizes. It spares Python the
// views, lists and allocations that describe a call with quantised x or a router of its own.
#include <mutex>
#include <optional>

#include "backend/memory.h"
#include "binding/layer.h"
#include "binding/quantize.h"
#include "binding/router.h"
#include "cuda/rows/gather_scales.h"
#include "formats/host_device.h"
#include "layer/checks.h"

namespace moefuse::binding {
namespace {

// Scratch memory that a layer's small calls pass on, as an allocation costs as much as a launch.
// It serves one stream, and one call at a time.
struct Spare {
  static constexpr std::size_t kMostBytes = 1 << 20;

  std::mutex mutex;
  Stream stream = nullptr;
  std::size_t bytes = 0;
  ffi::Tensor memory;

  const ffi::Tensor& take(std::size_t needed, Device device, Stream on) {
    if (needed > bytes || on != stream) {
      memory = torch_bytes(needed, device);
      bytes = needed;
      stream = on;
    }
    return memory;
  }
};

ffi::ObjectRef make_spare() { return make_handle(std::make_shared<Spare>()); }

// Only the views' shapes and dtypes count: their addresses are stale.
struct KeptCall {
  std::shared_ptr<MoE> layer;
  Call call;
  std::optional<Router> router;
  TensorView logits;
  TensorView scattered_scale;  // If present, x.scale is gathered from it.
  cuda::GatherScales gather;
};

// Takes the tensor's bytes as they lie, whatever dtype and shape it gives them.
void point_at(TensorView& view, ffi::AnyView argument, std::string_view name) {
  if (!view.present()) return;
  const DLTensor* tensor = argument.cast<DLTensor*>();
  if (ffi::GetDataSize(*tensor) != byte_count(view)) {
    throw ValueError(message(name, " must have ", byte_count(view), " bytes, as in the kept call"));
  }
  view.data = static_cast<std::byte*>(tensor->data) + tensor->byte_offset;
}

// With a router, `ids` and `weights` are examples of what it writes.
ffi::ObjectRef keep_call(Handle layer, ffi::AnyView out, ffi::AnyView workspace, ffi::AnyView x,
                         ffi::AnyView ids, ffi::AnyView weights, ffi::AnyView router,
                         ffi::AnyView logits) {
  const auto kept = std::make_shared<KeptCall>(KeptCall{from_handle<MoE>(layer)});
  kept->call = {.x = to_quantized(x, "x"),
                .routes = {to_view(ids, "ids"), to_view(weights, "weights")},
                .out = to_view(out, "out"),
                .workspace = to_view(workspace, "workspace")};
  if (router != nullptr) kept->router = to_router(router.cast<ffi::Array<ffi::Any>>());
  kept->logits = to_view(logits, "logits");
  return make_handle(kept);
}

// From now on the scale has `source_bytes`. The caller vouches that the strides stay inside it.
void keep_scale_strides(Handle handle, std::int64_t source_bytes, std::int64_t word,
                        std::int64_t row, std::int64_t band, std::int64_t tile) {
  KeptCall& kept = *from_handle<KeptCall>(handle);
  const auto bytes = static_cast<std::int64_t>(byte_count(kept.call.x.scale));
  kept.scattered_scale = {.dtype = DType::kUInt8, .rank = 1, .shape = {source_bytes}};
  kept.gather = {word, row, band, tile, bytes / row_count(kept.call.x.data), bytes};
}

void gather(const cuda::GatherScales& job, [[maybe_unused]] Device device,
            [[maybe_unused]] Stream stream) {
#ifdef MOEFUSE_WITH_CUDA
  if (device.type == DeviceType::kCuda) return cuda::gather_scales(job, device.index, stream);
#endif
  for (std::int64_t byte = 0; byte < job.bytes; ++byte) job.write(byte);
}

// The caller vouches that each tensor is dense and on the layer's device. Without a tensor_scale,
// the kept one must still exist. A call that a graph captures must have no `spare`.
void repeat_call(Handle handle, ffi::AnyView out, ffi::AnyView workspace, ffi::AnyView x,
                 ffi::AnyView scale, ffi::AnyView tensor_scale, ffi::AnyView ids,
                 ffi::AnyView weights, ffi::AnyView logits, ffi::AnyView bias, ffi::AnyView spare) {
  KeptCall kept = *from_handle<KeptCall>(handle);
  Call& call = kept.call;
  const Device device = kept.layer->info().device;
  call.stream = current_stream(device);
  point_at(call.out, out, "out");
  point_at(call.workspace, workspace, "workspace");
  point_at(call.x.data, x, "x");
  const bool gathers = kept.scattered_scale.present();
  point_at(gathers ? kept.scattered_scale : call.x.scale, scale, "x.scale");
  if (tensor_scale != nullptr) point_at(call.x.tensor_scale, tensor_scale, "x.tensor_scale");

  // One allocation serves the routes, the gathered scales and the workspace.
  const TensorView& slots = call.routes.ids;
  const std::size_t half = kept.router ? round_up(byte_count(slots), kAlignment) : 0;
  const std::size_t head =
      2 * half + (gathers ? round_up(byte_count(call.x.scale), kAlignment) : 0);
  const std::size_t rest =
      call.workspace.present() ? 0 : kept.layer->workspace_size(slots.shape[0], slots.shape[1]);
  ffi::Tensor scratch;
  std::unique_lock<std::mutex> lock;
  std::byte* memory = nullptr;
  if (head + rest > 0) {
    const bool may_reuse = spare != nullptr && head + rest <= Spare::kMostBytes;
    Spare* own = may_reuse ? from_handle<Spare>(spare.cast<Handle>()).get() : nullptr;
    if (may_reuse) lock = std::unique_lock(own->mutex, std::try_to_lock);
    scratch = lock ? own->take(head + rest, device, call.stream) : torch_bytes(head + rest, device);
    memory = static_cast<std::byte*>(scratch.data_ptr());
  }
  if (rest > 0) {
    call.workspace = to_view(scratch, "workspace");
    call.workspace.data = memory + head;
    call.workspace.shape[0] = static_cast<std::int64_t>(rest);
  }
  if (gathers) {
    call.x.scale.data = memory + 2 * half;
    kept.gather.source = static_cast<const std::uint8_t*>(kept.scattered_scale.data);
    kept.gather.out = static_cast<std::uint8_t*>(call.x.scale.data);
    gather(kept.gather, device, call.stream);
  }
  if (kept.router) {
    call.routes.ids.data = memory;
    call.routes.weights.data = memory + half;
    point_at(kept.logits, logits, "logits");
    point_at(kept.router->bias, bias, "bias");
    route(*kept.router, kept.logits, call.routes, call.stream);
  } else {
    point_at(call.routes.ids, ids, "ids");
    point_at(call.routes.weights, weights, "weights");
  }
  kept.layer->run(call);
}

}  // namespace

MOEFUSE_EXPORT(make_spare)
MOEFUSE_EXPORT(keep_call)
MOEFUSE_EXPORT(keep_scale_strides)
MOEFUSE_EXPORT(repeat_call)

}  // namespace moefuse::binding
