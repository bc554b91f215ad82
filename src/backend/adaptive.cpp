#include "backend/adaptive.h"

#include <algorithm>
#include <utility>

namespace moefuse {
namespace {

class AdaptiveBackend final : public Backend {
 public:
  AdaptiveBackend(LayerSpec spec, std::unique_ptr<Backend> small, std::unique_ptr<Backend> large)
      : spec_(std::move(spec)), small_(std::move(small)), large_(std::move(large)) {}

  [[nodiscard]] std::string_view name() const override { return large_->name(); }

  void check_weights(int first_row, const ExpertWeights& weights, Stream stream) const override {
    small_->check_weights(first_row, weights, stream);
    large_->check_weights(first_row, weights, stream);
  }

  [[nodiscard]] bool borrows_weights(int gemm) const override {
    return large_->borrows_weights(gemm);
  }

  [[nodiscard]] std::vector<RowShape> own_rows() const override { return large_->own_rows(); }

  void bind(const Binding& rows) override {
    small_->bind(rows);
    large_->bind(rows);
  }

  void pack(int first_row, const ExpertWeights& weights, Stream stream) override {
    large_->pack(first_row, weights, stream);
  }

  void unpack(int first_row, const ExpertWeights& out, Stream stream) const override {
    large_->unpack(first_row, out, stream);
  }

  [[nodiscard]] std::size_t workspace_size(int tokens, int top_k) const override {
    return std::max(small_->workspace_size(tokens, top_k), large_->workspace_size(tokens, top_k));
  }

  [[nodiscard]] std::size_t adapter_workspace_size(int tokens, int top_k,
                                                   const AdapterJob& job) const override {
    return std::max(small_->adapter_workspace_size(tokens, top_k, job),
                    large_->adapter_workspace_size(tokens, top_k, job));
  }

  [[nodiscard]] std::vector<Tactic> tactics(const PassShape& shape) const override {
    return backend_for(shape).tactics(shape);
  }

  [[nodiscard]] Tactic default_tactic(const PassShape& shape) const override {
    return backend_for(shape).default_tactic(shape);
  }

  void run(const Pass& pass) const override { backend_for(pass.shape()).run(pass); }

 private:
  [[nodiscard]] const Backend& backend_for(const PassShape& shape) const {
    return act_format_of(spec_, shape) == ActFormat::kBf16 ? *small_ : *large_;
  }

  LayerSpec spec_;
  std::unique_ptr<Backend> small_;
  std::unique_ptr<Backend> large_;
};

}  // namespace

// Measured on Hopper. The more instructions FP8's decoder takes, the more rows must share them.
int least_fp8_rows(const ExpertWeights& weights) {
  const auto rows = [](Format format) {
    return format == Format::kMxfp4 ? 32 : format == Format::kMxInt4 ? 48 : 128;
  };
  return std::max(rows(weights.gate.format), rows(weights.down.format));
}

ActFormat act_format_of(const LayerSpec& spec, const PassShape& shape) {
  if (spec.act_format != ActFormat::kAdaptive) return spec.act_format;
  const bool is_large = shape.expected_rows > 0
                            ? shape.expected_rows >= spec.least_fp8_rows
                            : std::int64_t{shape.tokens} * shape.top_k >=
                                  std::int64_t{spec.least_fp8_rows} * spec.num_experts;
  return is_large ? ActFormat::kFp8Token : ActFormat::kBf16;
}

std::unique_ptr<Backend> make_adaptive_backend(const LayerSpec& spec,
                                               std::unique_ptr<Backend> small,
                                               std::unique_ptr<Backend> large) {
  return std::make_unique<AdaptiveBackend>(spec, std::move(small), std::move(large));
}

}  // namespace moefuse
