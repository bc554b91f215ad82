// A set of experts as rows of a few tensors, and the back end that runs them.
//
// The rows are the caller's own tensors where the back end reads those in place. For a matrix that
// it packs, they are its packed copy, and verbatim copies of the parts that packing would blur.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "moefuse/layer.h"

namespace moefuse {

class ExpertRows {
 public:
  // Validates the weights and options, and fills the rows. Waits for `stream`. With `is_shared`,
  // the one expert serves every token, and no route names it.
  ExpertRows(const Weights& weights, const LayerOptions& options, Stream stream,
             bool is_shared = false);

  [[nodiscard]] const LayerSpec& spec() const { return spec_; }
  [[nodiscard]] const Backend& backend() const { return *backend_; }
  [[nodiscard]] const RowCache* cache() const { return cache_.get(); }
  [[nodiscard]] GateUp gate_up() const { return gate_up_; }

  // The formats and shapes of `experts` experts, without addresses.
  [[nodiscard]] Weights layout(std::int64_t experts) const;

  // These are MoE's functions of the same names.
  [[nodiscard]] std::vector<ExpertTensor> tensors() const;
  void bind(std::span<const ExpertTensor> tensors);
  void load(const Weights& weights, Stream stream);
  void pack(int first_row, const Weights& weights, const std::optional<Activation>& activation,
            Stream stream);
  void unpack(int first_row, const Weights& out, Stream stream) const;

 private:
  [[nodiscard]] ExpertWeights validated(const Weights& weights, Stream stream) const;
  [[nodiscard]] int checked_count(int first_row, const Weights& weights) const;
  [[nodiscard]] TensorView rows_of(std::string_view name, int first_row, int count) const;
  void create_tensors(const Weights& weights, std::span<const ExpertTensor> given, Stream stream);
  void create_cache(Stream stream);
  void refuse_if_cached(std::string_view action) const;
  void replace_tensors(std::span<const ExpertTensor> given);
  void bind_backend();
  void write_rows(int first_row, const Weights& weights, std::span<const ActivationParams> params,
                  Stream stream);

  LayerSpec spec_;
  GateUp gate_up_;
  std::vector<ActivationParams> params_;  // As the layer was built.
  Weights layout_;                        // The addresses of these two are stale.
  ExpertWeights shapes_;
  std::unique_ptr<RowCache> cache_;  // If there is one, tensors_ are its host memory.
  std::unique_ptr<Backend> backend_;
  std::vector<ExpertTensor> tensors_;
};

}  // namespace moefuse
