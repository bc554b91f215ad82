#include "cuda/cache/cache.h"

#include <exception>

#include "backend/arena.h"
#include "backend/cuda_device.h"
#include "backend/host_memory.h"
#include "backend/memory.h"
#include "cuda/backend.h"
#include "cuda/runtime/side_stream.h"

namespace moefuse::cuda {
namespace {

// Not from the layer's allocator: torch's rounds pinned memory up to a power of two.
std::shared_ptr<void> pin(std::size_t bytes, int device) {
  const std::string need = "the experts need " + size_text(bytes) + " of pinned host memory";
  if (const std::size_t available = available_host_bytes(); bytes > available) {
    throw ValueError(need + ", but " + size_text(available) + " are available");
  }
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
        (need + ", but pinning it").c_str());
  return own(memory, cudaFreeHost, device);
}

std::vector<std::byte*> take_tensors(Arena& arena, std::span<const std::size_t> row_bytes,
                                     int rows) {
  std::vector<std::byte*> tensors;
  for (const std::size_t bytes : row_bytes) tensors.push_back(arena.take<std::byte>(rows * bytes));
  return tensors;
}

}  // namespace

ExpertCache::ExpertCache(const LayerSpec& spec, std::span<const std::size_t> row_bytes,
                         Stream stream)
    : spec_(spec) {
  const DeviceGuard guard(spec.device.index);
  const int experts = spec.routed_experts;
  const int rows = spec.resident_experts;
  const auto cut_tables = [&](Arena& arena) {
    view_.control = arena.take<CacheControl>(1);
    view_.policy = {.experts = experts,
                    .rows = rows,
                    .scores = arena.take<float>(experts),
                    .row_of = arena.take<int>(experts + rows),  // And expert_in, to clear both.
                    .visits = arena.take<Visit>(experts),
                    .queue = arena.take<int>(experts),
                    .order = arena.take<int>(rows)};
    translated_ = arena.take<std::int32_t>(rows);
    maps_ = arena.take<std::int32_t>(std::size_t{2} * spec.num_experts);
  };
  Arena host;
  Arena device;
  take_tensors(host, row_bytes, spec.stored_experts());
  cut_tables(device);
  const std::size_t table_bytes = device.size();
  take_tensors(device, row_bytes, rows + spec.shared_experts);
  device_memory_ = spec.allocate(device.size(), spec.device);
  host_memory_ = pin(host.size(), spec.device.index);

  host = Arena(host_memory_.get());
  device = Arena(device_memory_.get());
  host_ = take_tensors(host, row_bytes, spec.stored_experts());
  cut_tables(device);
  device_ = take_tensors(device, row_bytes, rows + spec.shared_experts);
  view_.policy.expert_in = view_.policy.row_of + experts;
  if (row_bytes.size() > CacheView::kMostTensors) throw Error("an expert has too many tensors");
  for (std::size_t i = 0; i < row_bytes.size(); ++i) {
    view_.tensors[view_.tensor_count++] = {host_[i], device_[i],
                                           static_cast<std::int64_t>(row_bytes[i])};
  }
  fill_bytes(device_memory_.get(), 0, table_bytes, spec.device, stream);
  last_pass_ = make_event(spec.device.index);
  configure_cache_kernels();
}

void ExpertCache::clear_tables(Stream stream) const {
  const CachePolicy& policy = view_.policy;
  fill_bytes(policy.row_of, 0xFF, sizeof(int) * (policy.experts + policy.rows), spec_.device,
             stream);
}

void ExpertCache::forget(Stream stream) {
  const CachePolicy& policy = view_.policy;
  clear_tables(stream);
  for (const auto& [host, device, bytes] : std::span(view_.tensors, view_.tensor_count)) {
    copy_and_wait(device + policy.rows * bytes, host + policy.experts * bytes,
                  spec_.shared_experts * bytes, spec_.device, stream);
  }
}

CacheStats ExpertCache::stats(Stream stream) const {
  const CacheControl control = download(view_.control, 1, spec_.device, stream).front();
  CacheStats stats{static_cast<std::int64_t>(control.hits),
                   static_cast<std::int64_t>(control.misses)};
  for (int i = 0; i < view_.tensor_count; ++i) stats.row_bytes += view_.tensors[i].row_bytes;
  stats.bytes_copied = stats.misses * stats.row_bytes;
  return stats;
}

// Streams can share a queue of the hardware, so a pass must not wait for the lock ahead of its
// holder's kernels. The event keeps passes in the order of their calls.
ExpertCache::Lease::Lease(ExpertCache& cache, const Pass& pass, bool reads_host, const Queue& queue)
    : cache_(cache),
      lock_(cache.mutex_),
      routes_(pass.routes),
      queue_(queue),
      is_captured_(is_capturing(cache.spec_.device.index, queue.stream)),
      has_last_sum_(pass.finalize) {
  const CachePolicy& policy = cache.view_.policy;
  const int pairs = pass.x.rows * routes_.top_k;
  if (pairs > policy.rows) way_ = reads_host ? Way::kInPlace : Way::kStreamed;
  if (way_ == Way::kStreamed) waves_ = policy.waves(pairs);
  if (!is_captured_) {
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(queue.stream), cache.last_pass_.get()),
          "cudaStreamWaitEvent");
  }
  look_up(cache.view_, routes_, pass.x.rows, way_ == Way::kTranslated ? cache.translated_ : nullptr,
          way_ == Way::kStreamed, queue);
}

ExpertCache::Lease::~Lease() {
  try {
    // The lookup has entered experts that may not have been fetched.
    const bool has_failed = std::uncaught_exceptions() > 0;
    if (has_failed) cache_.clear_tables(queue_.stream);
    if (has_failed || !has_last_sum_) unlock(cache_.view_, queue_);
  } catch (const DeviceError&) {  // The stream has failed, and says so at its next use.
    return;
  }
  if (is_captured_) return;
  cudaEventRecord(cache_.last_pass_.get(), static_cast<cudaStream_t>(queue_.stream));
}

std::int32_t* ExpertCache::Lease::map_of(int wave) const {
  return way_ != Way::kStreamed
             ? nullptr
             : cache_.maps_ + std::ptrdiff_t{wave % 2} * cache_.spec_.num_experts;
}

// Wave 0 may read any row. After it, the second stream stays one wave ahead of the first.
RouteTable ExpertCache::Lease::start(int wave) {
  const auto fetch = [&](int which, const Queue& queue) {
    if (which < waves_) fetch_wave(cache_.view_, routes_, which, map_of(which), queue);
  };
  if (wave == 0) {
    fetch(0, queue_);
  } else {
    const SideStream& side = SideStream::of(queue_.stream, cache_.spec_.device.index);
    const Queue beside{side.fork()};
    if (wave == 1) fetch(1, beside);
    side.join();
    fetch(wave + 1, beside);
  }
  if (way_ == Way::kInPlace) return routes_;
  RouteTable routes = routes_;
  routes.routed_experts = cache_.view_.policy.rows;
  routes.expert_offset = 0;
  routes.expert_map = map_of(wave);
  if (way_ == Way::kTranslated) {
    routes.ids = cache_.translated_;
    routes.id_dtype = DType::kInt32;
    // Kernels judge by the ratio of the two how many pairs are local.
    routes.num_experts = routes.routed_experts * routes_.num_experts / routes_.routed_experts;
  }
  return routes;
}

std::unique_ptr<RowCache> make_cache(const LayerSpec& spec, std::span<const std::size_t> row_bytes,
                                     Stream stream) {
  return std::make_unique<ExpertCache>(spec, row_bytes, stream);
}

}  // namespace moefuse::cuda
