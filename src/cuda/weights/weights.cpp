#include "cuda/weights/weights.h"

#include <string>

#include "backend/arena.h"
#include "cuda/weights/pack.h"
#include "moefuse/error.h"

namespace moefuse::cuda {
namespace {

PolicyId policy_for(const Projection& projection, ActFormat activations) {
  const Matrix& matrix = projection.weights;
  const bool to_fp8 = activations == ActFormat::kFp8Token;
  switch (projection.format) {
    case Format::kBf16:
      return PolicyId::kBf16Rows;
    case Format::kFp8Tensor:
    case Format::kFp8Channel:
      return activations == ActFormat::kFp8Tensor || activations == ActFormat::kFp8Token
                 ? PolicyId::kFp8Rows
                 : PolicyId::kScaledE4M3;
    case Format::kFp8Block:
      // A shard whose blocks straddle the activations' would change scale inside an MMA step.
      return activations == ActFormat::kFp8Block && matrix.column_offset % kFp8BlockColumns == 0
                 ? PolicyId::kFp8BlockRows
                 : PolicyId::kScaledE4M3;
    case Format::kMxfp8:
      return PolicyId::kMxfp8;
    case Format::kNvfp4:
      return to_fp8 ? PolicyId::kNvfp4ToFp8 : PolicyId::kNvfp4;
    case Format::kMxfp4:
      return to_fp8 ? PolicyId::kMxfp4ToFp8 : PolicyId::kMxfp4;
    case Format::kMxInt4:
      return to_fp8 ? PolicyId::kMxInt4ToFp8 : PolicyId::kMxInt4;
    case Format::kInt4:
      break;
  }
  return matrix.block_columns == kSlabDepth && matrix.scale_dtype == DType::kBFloat16 &&
                 matrix.zero_point == nullptr
             ? PolicyId::kMxInt4
             : PolicyId::kInt4;
}

// The kernels give one FP8 block scale to each 16 x 16 fragment.
void require_whole_fragments(const Matrix& matrix) {
  const int strip_span = kStripRows * matrix.row_step;
  if (matrix.row_offset % strip_span == 0 && matrix.column_offset % 16 == 0) return;
  throw UnsupportedError("block_offset is (" + std::to_string(matrix.row_offset) + ", " +
                         std::to_string(matrix.column_offset) + "); the GPU needs multiples of (" +
                         std::to_string(strip_span) + ", 16)");
}

bool has_row_terms(const Projection& projection) {
  return projection.bias.data != nullptr || projection.format == Format::kFp8Channel;
}

}  // namespace

DeviceWeights::DeviceWeights(const LayerSpec& spec, const Projection& first,
                             const Projection* second)
    : may_round_(spec.allow_requantize) {
  const Projection& other = second == nullptr ? first : *second;
  const Matrix& matrix = first.weights;
  if (first.format == Format::kFp8Block) {
    require_whole_fragments(matrix);
    require_whole_fragments(other.weights);
  }
  view_.policy = policy_for(first, spec.act_format);
  view_.gated = second != nullptr;
  view_.experts = matrix.experts;
  view_.features = matrix.rows;
  view_.depth = matrix.columns;
  view_.layout = {matrix.scale_dtype, matrix.zero_point != nullptr,
                  matrix.block_columns == kSlabDepth};

  with_policy(view_.policy, [&]<typename Policy>(Policy) {
    if constexpr (Packed<Policy>) view_.chunk_bytes = chunk_bytes<Policy>(view_.layout);
  });
  for (int half = 0; half < 2; ++half) {
    const Matrix& source = half == 0 ? matrix : other.weights;
    if (is_packed(view_.policy)) {
      view_.row_stride[half] =
          std::int64_t{ceil_div(input_row_bytes(view_), kChunkInputBytes)} * view_.chunk_bytes;
      view_.expert_stride[half] = view_.row_stride[half] * view_.units();
    } else {
      view_.data[half] = source.row_data(0, 0);
      view_.splits_scale_blocks |=
          view_.policy == PolicyId::kFp8BlockRows &&
          (source.row_step != 1 || (source.first_row + source.row_offset) % source.block_rows != 0);
      view_.row_stride[half] = source.row_bytes() * source.row_step;
      view_.expert_stride[half] = source.row_bytes() * source.stored_rows;
    }
  }

  const std::int64_t halves = std::int64_t{view_.experts} * view_.halves();
  const auto lay_out = [&](Arena arena) {
    if (is_packed(view_.policy)) {
      view_.data[0] = arena.take<std::uint8_t>(view_.experts * view_.expert_stride[0]);
    }
    view_.expert_scales = arena.take<float>(std::int64_t{2} * view_.experts);
    if (has_row_terms(first) || has_row_terms(other)) {
      view_.row_terms = arena.take<RowTerms>(halves * view_.features);
    }
    if (view_.policy == PolicyId::kFp8BlockRows) {
      view_.strip_scales = arena.take<float>(halves * view_.strips() * view_.depth_blocks());
    }
    flag_ = arena.take<int>(1);
    return arena.size();
  };
  memory_ = spec.allocate(lay_out(Arena()), spec.device);
  lay_out(Arena(memory_.get()));
}

void DeviceWeights::require_packable(const char* name, const Projection& projection,
                                     Stream stream) const {
  const bool to_fp8 = has_fp8_operands(view_.policy);
  if (to_fp8 && may_round_) return;
  const int expert = find_inexact_expert(view_.policy, projection.weights, flag_, stream);
  if (expert < 0) return;
  throw UnsupportedError(
      std::string(name) + ".scale of expert " + std::to_string(expert) +
      (to_fp8 ? " gives weights that FP8 cannot hold exactly; pass allow_requantize=True to round "
                "them, or use act_format bf16"
              : " spans more than 2^100 over blocks that are not zero; the GPU takes that only if "
                "no scale is above 2"));
}

void DeviceWeights::load(const Projection& first, const Projection* second, Stream stream) {
  pack(view_, first, second == nullptr ? first : *second, stream);
}

void DeviceWeights::set_activation(ActivationKind kind, const ActivationParams* params) {
  view_.activation = kind;
  view_.activation_params = params;
}

}  // namespace moefuse::cuda
