// The router's GEMM on the host. A task converts a few rows of each side to FP32, some columns at a
// time, and keeps 16 partial sums for each logit, whatever the width of the processor's vectors.
#include <algorithm>
#include <array>
#include <cstring>

#include "backend/host_routing.h"
#include "backend/parallel.h"
#include "backend/x86_clones.h"

namespace moefuse {
namespace {

constexpr int kLanes = 16;
constexpr int kTaskRows = 16;  // Of tokens, and of experts.
constexpr int kExpertsAtOnce = 4;
constexpr int kColumnsAtOnce = 256;

using Lanes = float __attribute__((vector_size(4 * kLanes)));
using Panel = std::array<std::array<Lanes, kColumnsAtOnce / kLanes>, kTaskRows>;

template <DType kDType>
[[gnu::always_inline]] inline void convert(const void* data, std::int64_t first, int count,
                                           float* values) {
  for (int i = 0; i < count; ++i) values[i] = load_float(data, kDType, first + i);
}

// Columns [first, first + count) of `rows` rows, which lie `depth` apart.
[[gnu::always_inline]] inline void fill(Panel& panel, const void* data, DType dtype,
                                        std::int64_t first, int rows, int depth, int count) {
  for (int row = 0; row < rows; ++row, first += depth) {
    auto* values = reinterpret_cast<float*>(panel[row].data());
    if (dtype == DType::kBFloat16) {
      convert<DType::kBFloat16>(data, first, count, values);
    } else if (dtype == DType::kFloat16) {
      convert<DType::kFloat16>(data, first, count, values);
    } else {
      convert<DType::kFloat32>(data, first, count, values);
    }
  }
}

MOEFUSE_X86_CLONES("avx512f", "avx2")
void run_task(const LogitsJob& job, std::int64_t first_token, std::int64_t first_expert) {
  const int tokens = std::min<std::int64_t>(kTaskRows, job.tokens - first_token);
  const int experts = std::min<std::int64_t>(kTaskRows, job.experts - first_expert);
  alignas(sizeof(Lanes)) Panel inputs;
  alignas(sizeof(Lanes)) Panel weights{};
  alignas(sizeof(Lanes)) std::array<std::array<Lanes, kTaskRows>, kTaskRows> sums{};
  for (int column = 0; column < job.depth; column += kColumnsAtOnce) {
    const int count = std::min(kColumnsAtOnce, job.depth - column);
    fill(inputs, job.input, job.input_dtype, first_token * job.depth + column, tokens, job.depth,
         count);
    fill(weights, job.weight, job.weight_dtype, first_expert * job.depth + column, experts,
         job.depth, count);
    for (int token = 0; token < tokens; ++token) {
      for (int expert = 0; expert < experts; expert += kExpertsAtOnce) {
        Lanes partial[kExpertsAtOnce] = {};
        for (int i = 0; i < count / kLanes; ++i) {
          for (int j = 0; j < kExpertsAtOnce; ++j) {
            partial[j] += inputs[token][i] * weights[expert + j][i];
          }
        }
        for (int j = 0; j < kExpertsAtOnce; ++j) sums[token][expert + j] += partial[j];
      }
    }
  }
  for (int token = 0; token < tokens; ++token) {
    float* logits = job.logits + (first_token + token) * job.experts + first_expert;
    for (int expert = 0; expert < experts; ++expert) {
      float sum = 0;
      for (int lane = 0; lane < kLanes; ++lane) sum += sums[token][expert][lane];
      logits[expert] = sum + job.bias_of(first_expert + expert);
    }
  }
}

}  // namespace

void compute_logits(const LogitsJob& job) {
  const std::int64_t columns = ceil_div(job.experts, kTaskRows);
  parallel_for(ceil_div(job.tokens, kTaskRows) * columns, [&](std::int64_t task) {
    run_task(job, task / columns * kTaskRows, task % columns * kTaskRows);
  });
}

}  // namespace moefuse
