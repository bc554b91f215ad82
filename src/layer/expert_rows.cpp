#include "layer/expert_rows.h"

#include <algorithm>

#include "backend/memory.h"
#include "cuda/backend.h"
#include "layer/checks.h"
#include "layer/parts.h"
#include "layer/spec.h"
#include "layer/support.h"

namespace moefuse {
namespace {

constexpr std::string_view kActivationRows = "activation";
constexpr std::size_t kRowsAlignment = 16;

template <typename Tensors>
auto* find_tensor(Tensors& tensors, std::string_view name) {
  const auto found = std::ranges::find(tensors, name, &ExpertTensor::name);
  return found == tensors.end() ? nullptr : &*found;
}

}  // namespace

ExpertRows::ExpertRows(const Weights& weights, const LayerOptions& options, Stream stream,
                       bool is_shared)
    : gate_up_(options.gate_up), layout_(weights) {
  const Device device = weights.w1.data.device;
  const std::string backend = choose_backend(options.backend, device);
  const ActFormat act_format = resolve_act_format(options.act_format, weights, device);
  shapes_ = expert_weights(weights, options.activation.kind, gate_up_, act_format, stream);
  spec_ = layer_spec(options, shapes_, act_format, device);
  if (is_shared) std::swap(spec_.routed_experts, spec_.shared_experts);
  params_ = activation_params(options.activation, spec_.stored_experts());
  backend_ = make_backend(backend, spec_, shapes_);
  create_tensors(weights, options.expert_tensors, stream);
  write_rows(0, weights, std::span(params_).first(shapes_.down.weights.experts), stream);
}

Weights ExpertRows::layout(std::int64_t experts) const {
  Weights weights = layout_;
  for (const Part& part : parts_of(weights)) {
    if (!part.tensor.present()) continue;
    part.tensor.data = nullptr;
    part.tensor.rank = std::max(part.tensor.rank, 1);  // One expert's tensor scale may be a scalar.
    part.tensor.shape[0] = experts;
  }
  return weights;
}

void ExpertRows::create_tensors(const Weights& weights, std::span<const ExpertTensor> given,
                                Stream stream) {
  const std::int64_t stored = spec_.stored_experts();
  const std::int64_t filled = weights.w2.data.shape[0];
  const auto add = [&](std::string_view name, std::size_t row_bytes, void* data = nullptr) {
    const std::array<std::int64_t, 4> shape{stored, static_cast<std::int64_t>(row_bytes)};
    tensors_.push_back({std::string(name), {data, DType::kUInt8, spec_.device, 2, shape}});
  };
  Weights source = weights;
  for (const Part& part : parts_of(source)) {
    const bool in_place = backend_->borrows_weights(part.gemm);
    if (!part.tensor.present() || (!in_place && part.is_packed)) continue;
    add(part.key, byte_count(part.tensor) / filled,
        in_place && filled == stored ? part.tensor.data : nullptr);
  }
  for (const RowShape& shape : backend_->own_rows()) add(shape.name, shape.row_bytes);
  add(kActivationRows, sizeof(ActivationParams));

  replace_tensors(given);
  if (spec_.resident_experts > 0) create_cache(stream);
  for (ExpertTensor& tensor : tensors_) {
    if (tensor.bytes.data != nullptr) continue;
    tensor.owner = spec_.allocate(byte_count(tensor.bytes), spec_.device);
    tensor.bytes.data = tensor.owner.get();
  }
  bind_backend();
  // Every scale and value is then NaN, so a row that nobody fills cannot pass for an expert.
  for (const ExpertTensor& tensor : tensors_) {
    const TensorView unfilled = rows_of(tensor.name, filled, stored - filled);
    fill_bytes(unfilled.data, 0xFF, byte_count(unfilled), spec_.device, stream);
  }
}

void ExpertRows::create_cache([[maybe_unused]] Stream stream) {
#ifdef MOEFUSE_WITH_CUDA
  std::vector<std::size_t> row_bytes(tensors_.size());
  std::ranges::transform(tensors_, row_bytes.begin(),
                         [](const ExpertTensor& tensor) { return tensor.bytes.shape[1]; });
  cache_ = cuda::make_cache(spec_, row_bytes, stream);
  for (std::size_t i = 0; i < tensors_.size(); ++i) {
    tensors_[i].bytes.data = cache_->host_tensors()[i];
  }
#endif
}

void ExpertRows::refuse_if_cached(std::string_view action) const {
  if (cache_ == nullptr) return;
  throw UnsupportedError(message(action,
                                 " is not offered with resident_experts, as the cache would ",
                                 "not follow a changed row; pack and unpack experts instead"));
}

// Changes nothing unless all are right.
void ExpertRows::replace_tensors(std::span<const ExpertTensor> given) {
  std::vector<ExpertTensor> next = tensors_;
  std::vector<std::string_view> names(next.size());
  std::ranges::transform(tensors_, names.begin(), &ExpertTensor::name);
  for (const ExpertTensor& tensor : given) {
    ExpertTensor& target = next[find_name("an expert tensor's name", tensor.name, names)];
    const std::string name = "expert tensor " + tensor.name;
    check_tensor(name, tensor.bytes, spec_.device, {DType::kUInt8});
    check_shape(name, tensor.bytes, shape_of(target.bytes));
    if (tensor.bytes.data != target.bytes.data) check_aligned(name, tensor.bytes, kRowsAlignment);
    // Binding a tensor again must not free the memory that it points to.
    if (tensor.owner != nullptr || tensor.bytes.data != target.bytes.data) target = tensor;
  }
  for (const ExpertTensor& tensor : given) {
    for (const ExpertTensor& other : next) {
      if (other.name == tensor.name || other.bytes.data == nullptr) continue;
      check_disjoint("expert tensor " + tensor.name, tensor.bytes, other.name, other.bytes);
    }
  }
  tensors_ = std::move(next);
}

void ExpertRows::bind_backend() {
  // `own` takes the addresses that the binding points to.
  const auto binding = [&](const std::vector<ExpertTensor>& tensors, int rows,
                           std::vector<std::byte*>& own) {
    Weights in_place = layout(rows);
    for (const Part& part : parts_of(in_place)) {
      if (const auto* tensor = find_tensor(tensors, part.key))
        part.tensor.data = tensor->bytes.data;
    }
    for (const RowShape& shape : backend_->own_rows()) {
      own.push_back(static_cast<std::byte*>(find_tensor(tensors, shape.name)->bytes.data));
    }
    const void* params = find_tensor(tensors, kActivationRows)->bytes.data;
    return Binding{placed_weights(shapes_, in_place), own,
                   static_cast<const ActivationParams*>(params)};
  };
  std::array<std::vector<std::byte*>, 2> own;
  Binding all = binding(tensors_, spec_.stored_experts(), own[0]);
  if (cache_ == nullptr) return backend_->bind(all);

  std::vector<ExpertTensor> on_device = tensors_;
  for (std::size_t i = 0; i < on_device.size(); ++i) {
    on_device[i].bytes.data = cache_->device_tensors()[i];
  }
  const Binding resident =
      binding(on_device, spec_.resident_experts + spec_.shared_experts, own[1]);
  all.cache = cache_.get();
  all.resident = &resident;
  backend_->bind(all);
}

// Absent if the layer has no such tensor.
TensorView ExpertRows::rows_of(std::string_view name, int first_row, int count) const {
  const ExpertTensor* tensor = find_tensor(tensors_, name);
  if (tensor == nullptr) return {};
  TensorView rows = tensor->bytes;
  rows.data = static_cast<std::byte*>(rows.data) + first_row * rows.shape[1];
  rows.shape[0] = count;
  return rows;
}

std::vector<ExpertTensor> ExpertRows::tensors() const {
  refuse_if_cached("expert_tensors");
  for (const ExpertTensor& one : tensors_) {
    for (const ExpertTensor& other : tensors_) {
      if (&one < &other) check_disjoint(one.name, one.bytes, other.name, other.bytes);
    }
  }
  return tensors_;
}

void ExpertRows::bind(std::span<const ExpertTensor> tensors) {
  refuse_if_cached("bind");
  replace_tensors(tensors);
  bind_backend();
}

ExpertWeights ExpertRows::validated(const Weights& weights, Stream stream) const {
  return expert_weights(weights, spec_.activation, gate_up_, spec_.act_format, stream);
}

int ExpertRows::checked_count(int first_row, const Weights& weights) const {
  const std::int64_t count = weights.w2.data.rank == 3 ? weights.w2.data.shape[0] : 1;
  if (first_row < 0 || count < 1 || count > spec_.stored_experts() - first_row) {
    throw ValueError(message("the weights are ", count, " experts from row ", first_row,
                             ", but the layer's rows are 0 to ", spec_.stored_experts() - 1));
  }
  check_same_layout(weights, layout(count));
  return static_cast<int>(count);
}

// Nothing is overwritten until everything has passed.
void ExpertRows::write_rows(int first_row, const Weights& weights,
                            std::span<const ActivationParams> params, Stream stream) {
  const ExpertWeights experts = validated(weights, stream);
  backend_->check_weights(first_row, experts, stream);
  Weights source = weights;
  const std::vector<Part> parts = parts_of(source);
  const auto target_of = [&](const Part& part) {
    const TensorView rows = rows_of(part.key, first_row, experts.down.weights.experts);
    return rows.data == part.tensor.data ? TensorView{} : rows;
  };
  for (const Part& part : parts) {
    const std::string name = "the layer's " + part.name;
    for (const Part& other : parts) {
      check_disjoint(other.name, other.tensor, name, target_of(part));
      if (&other == &part) continue;
      check_disjoint("the layer's " + other.name, target_of(other), name, target_of(part));
    }
  }
  for (const Part& part : parts) {
    const TensorView rows = target_of(part);
    copy_and_wait(rows.data, part.tensor.data, byte_count(rows), spec_.device, stream);
  }
  copy_and_wait(rows_of(kActivationRows, first_row, 0).data, params.data(), params.size_bytes(),
                spec_.device, stream);
  backend_->pack(first_row, experts, stream);
  if (cache_ != nullptr) cache_->forget(stream);
  synchronize(spec_.device, stream);
}

void ExpertRows::load(const Weights& weights, Stream stream) {
  Weights fresh = weights;
  if (!fresh.x_scale) fresh.x_scale = layout_.x_scale;
  if (!fresh.h_scale) fresh.h_scale = layout_.h_scale;
  check_same_layout(fresh, layout(spec_.stored_experts()));
  write_rows(0, fresh, params_, stream);
  layout_.x_scale = fresh.x_scale;
  layout_.h_scale = fresh.h_scale;
}

void ExpertRows::pack(int first_row, const Weights& weights,
                      const std::optional<Activation>& activation, Stream stream) {
  const int count = checked_count(first_row, weights);
  Weights fresh = weights;
  for (const auto& [name, scale] :
       {std::pair{"x_scale", &Weights::x_scale}, {"h_scale", &Weights::h_scale}}) {
    if (fresh.*scale && fresh.*scale != layout_.*scale) {
      throw ValueError(message(name,
                               " is not the layer's; all experts share it, so only "
                               "load_weights can change it"));
    }
    fresh.*scale = layout_.*scale;
  }
  if (!activation) {
    return write_rows(first_row, fresh, std::span(params_).subspan(first_row, count), stream);
  }
  if (activation->kind != spec_.activation) {
    throw ValueError(message("activation is ", name_of(activation->kind), ", but the layer's is ",
                             name_of(spec_.activation), "; only its constants may differ"));
  }
  write_rows(first_row, fresh, activation_params(*activation, count), stream);
}

void ExpertRows::unpack(int first_row, const Weights& out, Stream stream) const {
  const int count = checked_count(first_row, out);
  Weights target = out;
  const std::vector<Part> parts = parts_of(target);
  for (const Part& part : parts) {
    for (const ExpertTensor& tensor : tensors_) {
      check_disjoint(part.name, part.tensor, "the layer's " + tensor.name, tensor.bytes);
    }
  }
  backend_->unpack(first_row, placed_weights(shapes_, target), stream);
  for (const Part& part : parts) {
    const TensorView rows = rows_of(part.key, first_row, count);
    copy_and_wait(part.tensor.data, rows.data, byte_count(rows), spec_.device, stream);
  }
  synchronize(spec_.device, stream);
}

}  // namespace moefuse
