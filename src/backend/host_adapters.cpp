#include "backend/host_adapters.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "backend/host_rows.h"
#include "backend/x86_clones.h"
#include "formats/quantizers.h"
#include "moefuse/layer.h"

namespace moefuse {
namespace {

// out = matrix * input, for a BF16 matrix whose rows hold a multiple of 16 values.
MOEFUSE_X86_CLONES("avx2")
void multiply(const std::uint16_t* matrix, std::span<const float> input, std::span<float> out) {
  for (float& result : out) {
    std::array<float, 16> sums{};
    for (std::size_t first = 0; first < input.size(); first += sums.size()) {
#pragma omp simd
      for (std::size_t i = 0; i < sums.size(); ++i) {
        sums[i] += decode_bf16(matrix[first + i]) * input[first + i];
      }
    }
    result = std::reduce(sums.begin(), sums.end());
    matrix += input.size();
  }
}

void low_rank_product(const LayerSpec& spec, const Pass& pass, const LowRank& matrix, int pair,
                      std::span<const float> input, std::span<float> out) {
  const int token = pair / pass.routes.slots();
  const int adapter = pass.adapters.of(token);
  if (adapter < 0 || matrix.rank == 0) return std::fill(out.begin(), out.end(), 0.0F);
  const std::size_t index = static_cast<std::size_t>(adapter) * spec.stored_experts() +
                            pass.routes.local_expert(token, pair % pass.routes.slots());
  std::array<float, kMaxAdapterRank> buffer;
  const auto low = std::span(buffer).first(matrix.rank);
  multiply(matrix.a + index * low.size() * input.size(), input, low);
  for (float& value : low) value = round_to_bf16(value);
  multiply(matrix.b + index * low.size() * out.size(), low, out);
}

}  // namespace

void w1_terms(const LayerSpec& spec, const Pass& pass, int pair, std::span<const float> x,
              std::span<float> terms) {
  low_rank_product(spec, pass, pass.adapters.w1, pair, x, terms);
  if (spec.weight_on_input) {
    const float weight = pass.routes.weight(pair / pass.routes.slots(), pair % pass.routes.slots());
    for (float& term : terms) term *= weight;
  }
  if (pass.adapters.delta == nullptr) return;
  const std::uint16_t* delta = pass.adapters.delta + pair * terms.size();
  for (std::size_t row = 0; row < terms.size(); ++row) terms[row] += decode_bf16(delta[row]);
}

void w2_terms(const LayerSpec& spec, const Pass& pass, int pair, std::span<const float> h,
              std::span<float> terms) {
  low_rank_product(spec, pass, pass.adapters.w2, pair, h, terms);
  if (pass.adapters.h == nullptr) return;
  write_values(h, pass.adapters.h, DType::kBFloat16, pair * std::ssize(h));
}

}  // namespace moefuse
