// Weights and activations are held as the FP32 values that their codes stand for. Sums and the
// activation function are FP64. h passes through BF16 before it is quantised.
#include "reference/backend.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <utility>

#include "backend/arena.h"
#include "backend/host_adapters.h"
#include "backend/host_routing.h"
#include "backend/host_rows.h"
#include "backend/parallel.h"
#include "backend/x86_clones.h"

namespace moefuse::reference {
namespace {

constexpr int kRowsPerTask = 16;
constexpr int kPairsAtOnce = 64;     // Share one decoding of a weight row.
constexpr int kColumnsAtOnce = 512;  // Decoded onto the stack.

using Sums = std::array<double, kPairsAtOnce>;

// A [rows, columns] array in the workspace.
struct Rows {
  std::span<float> values;
  std::size_t columns;

  std::span<float> operator[](std::size_t row) const {
    return values.subspan(row * columns, columns);
  }
};

struct Scratch {
  PairsByExpert sorted;
  Rows x;      // By token.
  Rows h;      // By pair.
  Rows y;      // By pair.
  Rows terms;  // By pair: what adapters add to GEMM1, if the pass has any.
};

double dot(std::span<const float> left, std::span<const float> right) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (std::size_t i = 0; i < left.size(); ++i) sum += double{left[i]} * right[i];
  return sum;
}

// A row holds a multiple of 16 values.
MOEFUSE_X86_CLONES("avx2")
float dot_in_fp32(const std::uint16_t* bf16, std::span<const float> values) {
  std::array<float, 16> sums{};
  for (std::size_t first = 0; first < values.size(); first += sums.size()) {
    __builtin_prefetch(bf16 + first + values.size());  // The next row.
#pragma omp simd
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sums[i] += decode_bf16(bf16[first + i]) * values[first + i];
    }
  }
  return std::reduce(sums.begin(), sums.end());
}

// One weight row times the inputs of some pairs. Pair p reads inputs[p / pairs_per_input].
Sums multiply(const Matrix& weights, int expert, int row, std::span<const int> pairs,
              const Rows& inputs, int pairs_per_input, bool in_fp32) {
  Sums sums{};
  if (in_fp32 && weights.element == Element::kBf16) {
    const auto* codes = reinterpret_cast<const std::uint16_t*>(weights.row_data(expert, row));
    for (std::size_t i = 0; i < pairs.size(); ++i) {
      sums[i] = dot_in_fp32(codes, inputs[pairs[i] / pairs_per_input]);
    }
    return sums;
  }
  std::array<float, kColumnsAtOnce> buffer;
  for (int first = 0; first < weights.columns; first += kColumnsAtOnce) {
    const auto decoded = std::span(buffer).first(std::min(kColumnsAtOnce, weights.columns - first));
    read_values(weights, expert, row, first, decoded);
    for (std::size_t i = 0; i < pairs.size(); ++i) {
      sums[i] += dot(decoded, inputs[pairs[i] / pairs_per_input].subspan(first));
    }
  }
  return sums;
}

double bias_of(const Projection& projection, int expert, int row) {
  return projection.bias.data == nullptr ? 0.0 : projection.bias.value(expert, row, 0);
}

// Calls body(expert, row, pairs) for each of `rows` weight rows and all the expert's pairs.
template <typename Body>
void for_each_weight_row(const PairsByExpert& sorted, int rows, const Tactic& tactic,
                         const Body& body) {
  const int tile = std::clamp(tactic.tile_tokens, 1, kPairsAtOnce);
  const std::int64_t bands = ceil_div(rows, kRowsPerTask);
  parallel_for((std::ssize(sorted.starts) - 1) * bands, [&](std::int64_t task) {
    const int expert = static_cast<int>(task / bands);
    const int first_row = static_cast<int>(task % bands) * kRowsPerTask;
    const int end = sorted.starts[expert + 1];
    for (int first = sorted.starts[expert]; first < end; first += tile) {
      const auto pairs = sorted.pairs.subspan(first, std::min(tile, end - first));
      for (int row = first_row; row < std::min(rows, first_row + kRowsPerTask); ++row) {
        body(expert, row, pairs);
      }
    }
  });
}

class ReferenceBackend final : public Backend {
 public:
  ReferenceBackend(LayerSpec spec, bool in_fp32) : spec_(std::move(spec)), in_fp32_(in_fp32) {}

  [[nodiscard]] std::string_view name() const override { return in_fp32_ ? kInPlace : "reference"; }

  [[nodiscard]] bool borrows_weights(int /*gemm*/) const override { return true; }

  [[nodiscard]] std::vector<RowShape> own_rows() const override { return {}; }

  void bind(const Binding& rows) override {
    weights_ = rows.in_place;
    activation_params_ = rows.activation_params;
  }

  void pack(int /*first_row*/, const ExpertWeights& weights, Stream /*stream*/) override {
    x_scale_ = weights.x_scale;
    h_scale_ = weights.h_scale;
  }

  void unpack(int /*first_row*/, const ExpertWeights& /*out*/, Stream /*stream*/) const override {}

  [[nodiscard]] std::size_t workspace_size(int tokens, int top_k) const override {
    Arena arena;
    cut(arena, tokens, top_k, false);
    return arena.size();
  }

  [[nodiscard]] std::size_t adapter_workspace_size(int tokens, int top_k,
                                                   const AdapterJob& /*job*/) const override {
    Arena arena;
    cut(arena, tokens, top_k, true);
    return arena.size() - workspace_size(tokens, top_k);
  }

  [[nodiscard]] std::vector<Tactic> tactics(const PassShape& shape) const override {
    return {default_tactic(shape)};
  }

  [[nodiscard]] Tactic default_tactic(const PassShape& shape) const override {
    return {.tile_tokens =
                shape.chunk_size > 0 ? std::min(shape.chunk_size, kPairsAtOnce) : kPairsAtOnce};
  }

  void run(const Pass& pass) const override {
    run_preludes(pass);
    Arena arena(pass.workspace);
    const Scratch scratch = cut(arena, pass.x.rows, pass.routes.top_k, pass.adapters.present());
    scratch.sorted.sort(pass.routes, pass.x.rows);
    if (pass.adapters.present()) adapt_up(pass, scratch);
    read_input(pass, scratch);
    project_up(pass, scratch);
    if (pass.adapters.present()) adapt_down(pass, scratch);
    parallel_for(scratch.sorted.starts.back(), [&](std::int64_t position) {
      quantize(scratch.h[scratch.sorted.pairs[position]], h_scale_);
    });
    project_down(pass, scratch);
    if (pass.finalize) {
      parallel_for(pass.x.rows, [&](std::int64_t token) { combine(pass, scratch, token); });
    } else {
      parallel_for(scratch.sorted.starts.back(), [&](std::int64_t position) {
        const std::int64_t pair = scratch.sorted.pairs[position];
        write_values(scratch.y[pair], pass.out, DType::kBFloat16, pair * spec_.hidden);
      });
    }
  }

 private:
  Scratch cut(Arena& arena, std::size_t tokens, int top_k, bool adapted) const {
    const std::size_t pairs = tokens * (top_k + spec_.shared_experts);
    const auto rows = [&](std::size_t count, std::size_t columns) {
      return Rows{arena.take_span<float>(count * columns), columns};
    };
    return {
        {arena.take_span<int>(spec_.stored_experts() + 1), arena.take_span<int>(pairs)},
        rows(tokens, spec_.hidden),
        rows(pairs, spec_.intermediate),
        rows(pairs, spec_.hidden),
        rows(adapted ? pairs : 0, (is_gated(spec_.activation) ? 2UL : 1UL) * spec_.intermediate)};
  }

  void quantize(std::span<float> row, float static_scale) const {
    quantize_in_place(row, spec_.act_format, static_scale);
    for (float& value : row) value *= static_scale;
  }

  void read_input(const Pass& pass, const Scratch& scratch) const {
    const bool already_quantized = bits_per_element(pass.x.element) < 16;
    parallel_for(pass.x.rows, [&](std::int64_t token) {
      if (!pass.routes.has_local_expert(token)) return;
      read_values(pass.x, 0, static_cast<int>(token), 0, scratch.x[token]);
      if (!already_quantized) quantize(scratch.x[token], x_scale_);
    });
  }

  void adapt_up(const Pass& pass, const Scratch& scratch) const {
    parallel_for(pass.x.rows, [&](std::int64_t token) {
      read_values(pass.x, 0, static_cast<int>(token), 0, scratch.x[token]);
      quantize_in_place(scratch.x[token], ActFormat::kBf16, 1.0F);
    });
    parallel_for(scratch.sorted.starts.back(), [&](std::int64_t position) {
      const int pair = scratch.sorted.pairs[position];
      w1_terms(spec_, pass, pair, scratch.x[pair / pass.routes.slots()], scratch.terms[pair]);
    });
  }

  // Leaves its terms in y.
  void adapt_down(const Pass& pass, const Scratch& scratch) const {
    parallel_for(scratch.sorted.starts.back(), [&](std::int64_t position) {
      const int pair = scratch.sorted.pairs[position];
      quantize_in_place(scratch.h[pair], ActFormat::kBf16, 1.0F);
      w2_terms(spec_, pass, pair, scratch.h[pair], scratch.y[pair]);
    });
  }

  void project_up(const Pass& pass, const Scratch& scratch) const {
    const int slots = pass.routes.slots();
    const auto project = [&](const Projection& projection, int expert, int row, int term,
                             std::span<const int> pairs) {
      Sums sums = multiply(projection.weights, expert, row, pairs, scratch.x, slots, in_fp32_);
      for (std::size_t i = 0; i < pairs.size(); ++i) {
        if (spec_.weight_on_input) {
          sums[i] *= pass.routes.weight(pairs[i] / slots, pairs[i] % slots);
        }
        sums[i] += bias_of(projection, expert, row);
        if (pass.adapters.present()) sums[i] += scratch.terms[pairs[i]][term];
      }
      return sums;
    };
    for_each_weight_row(
        scratch.sorted, spec_.intermediate, pass.tactic,
        [&](int expert, int row, std::span<const int> pairs) {
          const W1Rows terms = w1_rows(pass.adapters.gate_up, spec_.intermediate, row);
          const Sums gate = project(weights_.gate, expert, row, terms.gate, pairs);
          const Sums up = is_gated(spec_.activation)
                              ? project(weights_.up, expert, row, terms.up, pairs)
                              : Sums{};
          with_activation(spec_.activation, [&](auto kind) {
            for (std::size_t i = 0; i < pairs.size(); ++i) {
              scratch.h[pairs[i]][row] =
                  static_cast<float>(activate<kind()>(gate[i], up[i], activation_params_[expert]));
            }
          });
        });
  }

  void project_down(const Pass& pass, const Scratch& scratch) const {
    for_each_weight_row(
        scratch.sorted, spec_.hidden, pass.tactic,
        [&](int expert, int row, std::span<const int> pairs) {
          const Sums sums =
              multiply(weights_.down.weights, expert, row, pairs, scratch.h, 1, in_fp32_);
          const double bias = bias_of(weights_.down, expert, row);
          for (std::size_t i = 0; i < pairs.size(); ++i) {
            float& y = scratch.y[pairs[i]][row];
            y = static_cast<float>(pass.adapters.present() ? sums[i] + bias + y : sums[i] + bias);
          }
        });
  }

  void combine(const Pass& pass, const Scratch& scratch, std::int64_t token) const {
    const std::span<float> result = scratch.x[token];  // The input is no longer needed.
    for (int column = 0; column < spec_.hidden; ++column) {
      double sum = 0;
      for (int slot = 0; slot < pass.routes.slots(); ++slot) {
        if (pass.routes.local_expert(token, slot) < 0) continue;
        const double weight = spec_.weight_on_input ? 1.0 : pass.routes.weight(token, slot);
        sum += weight * scratch.y[token * pass.routes.slots() + slot][column];
      }
      if (const SharedRows& shared = pass.shared.results; shared.rows != nullptr) {
        sum +=
            double{shared.weight(token)} * decode_bf16(shared.rows[token * spec_.hidden + column]);
      }
      result[column] = static_cast<float>(sum);
    }
    write_values(result, pass.out, pass.out_dtype, token * spec_.hidden);
  }

  LayerSpec spec_;
  bool in_fp32_;
  ExpertWeights weights_;
  const ActivationParams* activation_params_ = nullptr;
  float x_scale_ = 1.0F;
  float h_scale_ = 1.0F;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const LayerSpec& spec) {
  return std::make_unique<ReferenceBackend>(spec, false);
}

std::unique_ptr<Backend> make_in_place_backend(const LayerSpec& spec) {
  return std::make_unique<ReferenceBackend>(spec, true);
}

}  // namespace moefuse::reference
