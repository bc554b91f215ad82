#include "backend/host_rows.h"

#include <algorithm>
#include <numeric>

#include "formats/quantizers.h"
#include "formats/table.h"

namespace moefuse {
namespace {

template <Element kElement>
void read_codes(Matrix matrix, int expert, int row, int first, std::span<float> values) {
  matrix.element = kElement;  // A constant, so that the loop has no switch and is vectorised.
  const int count = static_cast<int>(values.size());
  for (int i = 0; i < count; ++i) values[i] = matrix.code(expert, row, first + i);
}

template <Format kFormat>
void quantize_scale_blocks(std::span<float> row, GlobalScale global) {
  using Rule = Quantizer<kFormat>;
  const std::size_t block_columns = block_columns_of(kFormat, static_cast<int>(row.size()));
  for (std::size_t first = 0; first < row.size(); first += block_columns) {
    const std::span scale_block = row.subspan(first, std::min(block_columns, row.size() - first));
    std::uint32_t peak = 0;
    for (const float value : scale_block) peak = std::max(peak, Rule::peak(value));
    const BlockScale scale = Rule::scale(peak, global);
    for (float& value : scale_block) {
      value = Rule::decode(Rule::encode(Rule::scaled(value, scale))) * scale.value;
    }
  }
}

}  // namespace

void read_values(const Matrix& matrix, int expert, int row, int first, std::span<float> values) {
  with_element(matrix.element,
               [&](auto element) { read_codes<element()>(matrix, expert, row, first, values); });
  if (matrix.scale == nullptr && matrix.tensor_scale == nullptr) return;
  const float expert_scale = matrix.expert_scale(expert);
  const int count = static_cast<int>(values.size());
  for (int i = 0; i < count;) {
    const int in_scale_block = (first + i + matrix.column_offset) % matrix.block_columns;
    const int end = std::min(count, i + matrix.block_columns - in_scale_block);
    const float block_scale = matrix.block_scale(expert, row, first + i);
    for (; i < end; ++i) values[i] = values[i] * block_scale * expert_scale;
  }
}

void quantize_in_place(std::span<float> row, ActFormat format, float static_scale) {
  for (float& value : row) value = round_to_bf16(value);
  if (format == ActFormat::kBf16) return;
  with_quantized_format(stored_as(format), [&](auto stored) {
    quantize_scale_blocks<stored()>(row, given_global_scale(static_scale));
  });
}

void write_values(std::span<const float> values, void* out, DType dtype, std::int64_t first) {
  if (dtype == DType::kBFloat16) {
    std::ranges::transform(values, static_cast<std::uint16_t*>(out) + first,
                           [](float value) { return encode_bf16(value); });
  } else if (dtype == DType::kFloat16) {
    std::ranges::transform(values, static_cast<std::uint16_t*>(out) + first, encode_fp16);
  } else {
    std::ranges::copy(values, static_cast<float*>(out) + first);
  }
}

void PairsByExpert::sort(const RouteTable& routes, int tokens) const {
  const auto for_each_local_pair = [&](const auto& visit) {
    for (int token = tokens - 1; token >= 0; --token) {
      for (int slot = routes.slots() - 1; slot >= 0; --slot) {
        const int expert = routes.local_expert(token, slot);
        if (expert >= 0) visit(token * routes.slots() + slot, expert);
      }
    }
  };
  std::ranges::fill(starts, 0);
  for_each_local_pair([&](int /*pair*/, int expert) { ++starts[expert]; });
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  // Each expert's range fills from its end, which leaves its entry at its start.
  for_each_local_pair([&](int pair, int expert) { pairs[--starts[expert]] = pair; });
}

}  // namespace moefuse
