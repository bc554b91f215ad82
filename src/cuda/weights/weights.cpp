#include "cuda/weights/weights.h"

#include <array>
#include <string>

#include "backend/memory.h"
#include "cuda/weights/pack.h"
#include "formats/table.h"
#include "moefuse/error.h"

namespace moefuse::cuda {
namespace {

PolicyId policy_for(const Projection& projection, const LayerSpec& spec) {
  const ActFormat activations = spec.act_format;
  const Matrix& matrix = projection.weights;
  // In BF16 and in FP8, and then the same in an adaptive layer.
  const auto four_bit = [&](std::array<PolicyId, 4> policies) {
    return policies.at(2 * spec.is_adaptive + (activations == ActFormat::kFp8Token));
  };
  switch (projection.format) {
    case Format::kBf16:
      return PolicyId::kBf16Rows;
    case Format::kFp8Tensor:
    case Format::kFp8Channel:
      return activations == ActFormat::kFp8Tensor || activations == ActFormat::kFp8Token
                 ? PolicyId::kFp8Rows
                 : PolicyId::kScaledE4M3;
    case Format::kFp8Block:
      // A shard whose scale blocks straddle the activations' would change scale inside an MMA step.
      return activations == ActFormat::kFp8Block && matrix.column_offset % kFp8BlockColumns == 0
                 ? PolicyId::kFp8BlockRows
                 : PolicyId::kScaledE4M3;
    case Format::kMxfp8:
      return PolicyId::kMxfp8;
    case Format::kNvfp4:
      return four_bit({PolicyId::kNvfp4, PolicyId::kNvfp4ToFp8, PolicyId::kAdaptiveNvfp4,
                       PolicyId::kAdaptiveNvfp4ToFp8});
    case Format::kMxfp4:
      return four_bit({PolicyId::kMxfp4, PolicyId::kMxfp4ToFp8, PolicyId::kAdaptiveMxfp4,
                       PolicyId::kAdaptiveMxfp4ToFp8});
    case Format::kMxInt4:
      return four_bit({PolicyId::kMxInt4, PolicyId::kMxInt4ToFp8, PolicyId::kAdaptiveMxInt4,
                       PolicyId::kMxInt4ToFp8});
    case Format::kInt4:
      if (matrix.scale_dtype != DType::kBFloat16) return PolicyId::kInt4;
      // MxInt4 repeats a larger group's scale.
      return matrix.zero_point == nullptr ? PolicyId::kMxInt4 : PolicyId::kOffsetInt4;
  }
  __builtin_unreachable();
}

// The kernels give one FP8 block scale to each 16 x 16 fragment.
void require_whole_fragments(const Matrix& matrix) {
  const int strip_span = kStripRows * matrix.row_step;
  if (matrix.row_offset % strip_span == 0 && matrix.column_offset % 16 == 0) return;
  throw UnsupportedError("block_offset is (" + std::to_string(matrix.row_offset) + ", " +
                         std::to_string(matrix.column_offset) + "); the GPU needs multiples of (" +
                         std::to_string(strip_span) + ", 16)");
}

// Calls visit(suffix, bytes of a row, address) for each of the GEMM's own tensors.
template <typename Weights, typename Visit>
void for_each_tensor(Weights& weights, const Visit& visit) {
  const std::size_t rows = std::size_t{1} * weights.halves() * weights.features;
  if (is_packed(weights.policy)) visit("_packed", weights.expert_stride[0], weights.data[0]);
  visit("_gains", sizeof(ExpertScales), weights.expert_scales);
  if (weights.has_row_terms) visit("_terms", rows * sizeof(RowTerms), weights.row_terms);
  if (weights.policy == PolicyId::kFp8BlockRows) {
    visit("_strips", rows / kStripRows * weights.depth_blocks() * sizeof(float),
          weights.strip_scales);
  }
}

}  // namespace

GemmWeights describe_weights(const LayerSpec& spec, const GemmSource& source) {
  const Projection& first = source.first;
  const Matrix& matrix = first.weights;
  if (first.format == Format::kFp8Block) {
    require_whole_fragments(matrix);
    require_whole_fragments(source.second.weights);
  }
  GemmWeights weights{.policy = policy_for(first, spec),
                      .gated = source.gated,
                      .experts = spec.stored_experts(),
                      .features = matrix.rows,
                      .depth = matrix.columns,
                      .layout = {matrix.scale_dtype, matrix.zero_point != nullptr,
                                 matrix.block_columns == kSlabDepth},
                      .has_row_terms = first.bias.data != nullptr || has_row_scales(first.format)};
  weights.expert_strips = weights.halves() * weights.strips();
  with_policy(weights.policy, [&]<typename Policy>(Policy) {
    if constexpr (Packed<Policy>) weights.chunk_bytes = chunk_bytes<Policy>(weights.layout);
    if constexpr (OnlyDecodes<Policy>) weights.deficit = Policy::kDeficit;
    if constexpr (Packed<Policy> && Fp8Operands<Policy>) {
      if (spec.is_adaptive) weights.layout.order = Policy::kAdaptiveOrder;
    }
  });
  // Two of an adaptive layer's BF16 chunks are one of its FP8 chunks.
  const int chunks = round_up(ceil_div(input_row_bytes(weights), kChunkInputBytes),
                              spec.is_adaptive && !has_fp8_operands(weights.policy) ? 2 : 1);
  for (int half = 0; half < 2; ++half) {
    const Matrix& rows = half == 0 ? matrix : source.second.weights;
    if (is_packed(weights.policy)) {
      weights.row_stride[half] = std::int64_t{chunks} * weights.chunk_bytes;
      weights.expert_stride[half] = weights.row_stride[half] * weights.units();
    } else {
      weights.splits_scale_blocks |=
          weights.policy == PolicyId::kFp8BlockRows &&
          (rows.row_step != 1 || (rows.first_row + rows.row_offset) % rows.block_rows != 0);
      weights.row_stride[half] = rows.row_bytes() * rows.row_step;
      weights.expert_stride[half] = rows.row_bytes() * rows.stored_rows;
    }
  }
  return weights;
}

void list_rows(const GemmWeights& weights, std::string_view name, std::vector<RowShape>& shapes) {
  for_each_tensor(weights, [&](const char* suffix, std::size_t bytes, const void* /*address*/) {
    shapes.push_back({std::string(name) + suffix, bytes});
  });
}

void bind_weights(GemmWeights& weights, const GemmSource& in_place,
                  std::span<std::byte* const>& own) {
  if (!is_packed(weights.policy)) {
    weights.data[0] = in_place.first.weights.row_data(0, 0);
    weights.data[1] = in_place.second.weights.row_data(0, 0);
  }
  for_each_tensor(weights, [&]<typename T>(const char*, std::size_t, const T*& address) {
    address = reinterpret_cast<const T*>(own.front());
    own = own.subspan(1);
  });
}

CUtensorMap weight_map(const GemmWeights& weights, int half, unsigned rows, unsigned chunks,
                       unsigned parts) {
  const bool packed = is_packed(weights.policy);
  const auto row_stride = static_cast<cuuint64_t>(weights.row_stride[half]);
  const cuuint32_t piece = packed ? weights.chunk_bytes / 2 : input_row_bytes(weights) / parts;
  const cuuint32_t element = packed ? 8 : 1;
  return tensor_map(weights.data[packed ? 0 : half], packed,
                    {piece / element, packed ? row_stride / piece : parts,
                     static_cast<cuuint64_t>(packed ? weights.units() : weights.features),
                     static_cast<cuuint64_t>(weights.experts)},
                    {piece, row_stride, static_cast<cuuint64_t>(weights.expert_stride[half])},
                    packed ? Box{piece / element, 2 * chunks, rows, 1} : Box{128, parts, rows, 1});
}

void require_packable(const GemmWeights& weights, const GemmSource& source, int first_row,
                      bool may_round, int* scratch, Stream stream) {
  const auto require = [&](Loss loss, const char* fault) {
    int expert = find_lossy_expert(weights.policy, loss, source.first.weights, scratch, stream);
    if (expert < 0 && source.gated) {
      expert = find_lossy_expert(weights.policy, loss, source.second.weights, scratch, stream);
    }
    if (expert < 0) return;
    throw UnsupportedError(std::string(source.name) + ".scale of expert " +
                           std::to_string(first_row + expert) + fault);
  };
  if (!has_fp8_operands(weights.policy)) {
    require(Loss::kAny,
            " spans more than 2^100 over blocks that are not zero; the GPU takes that only if no "
            "scale is above 2");
  } else if (!may_round) {
    require(Loss::kAny,
            " gives weights that FP8 cannot hold exactly; pass allow_requantize=True to round "
            "them, or use act_format bf16");
  } else if (!weights.layout.order.is_natural()) {
    require(Loss::kZeroed,
            " spans so much that an adaptive layer's large passes would lose over a thousandth of "
            "the weights; use act_format bf16 or fp8_token");
  }
}

void require_unpackable(const GemmWeights& weights, std::string_view name, int first_row, int count,
                        Device device, Stream stream) {
  const auto rows = download(weights.expert_scales + first_row, count, device, stream);
  for (int i = 0; i < count; ++i) {
    if (rows[i].lossy == 0) continue;
    throw UnsupportedError(
        std::string(name) + " of row " + std::to_string(first_row + i) + " cannot be unpacked: " +
        (rows[i].lossy != 1 ? "no expert has been packed into it"
                            : "packing changed its codes or scales. allow_requantize does that, "
                              "and so does a scale that is negative, NaN, or zero over codes that "
                              "are not; keep the original weights"));
  }
}

}  // namespace moefuse::cuda
