// Runs a whole block on the CPU: a router, experts quantised to MXFP4 and a shared expert in BF16.
#include <moefuse/layer.h>

#include <bit>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <vector>

using moefuse::DType;

constexpr int kExperts = 8, kHidden = 64, kIntermediate = 32, kShared = 128, kTokens = 4;

// Owns the codes and scales of weights [kExperts, rows, columns] that are all 1 / columns.
struct Mxfp4 {
  Mxfp4(int rows, int columns) : data(kExperts * rows * columns / 2), scale(data.size() / 16) {
    std::vector<float> values(2 * data.size(), 1.0F / columns);
    const moefuse::TensorView source{
        values.data(), DType::kFloat32, {}, 3, {kExperts, rows, columns}};
    view = moefuse::quantized_layout(source, moefuse::Format::kMxfp4);
    view.data.data = data.data();
    view.scale.data = scale.data();
    moefuse::quantize(source, view);
  }

  std::vector<std::uint8_t> data, scale;
  moefuse::QuantizedView view;
};

// Owns a matrix [rows, columns] whose values are all 1 / columns.
struct Bf16 {
  Bf16(int rows, int columns)
      : data(rows * columns, std::bit_cast<std::uint32_t>(1.0F / columns) >> 16),
        view{data.data(), DType::kBFloat16, {}, 2, {rows, columns}} {}

  std::vector<std::uint16_t> data;
  moefuse::TensorView view;
};

int main() {
  const Mxfp4 w1(2 * kIntermediate, kHidden), w2(kHidden, kIntermediate);
  const Bf16 router_weight(kExperts, kHidden);
  const Bf16 shared_w1(2 * kShared, kHidden), shared_w2(kHidden, kShared);
  const moefuse::MoE layer(
      {.w1 = w1.view, .w2 = w2.view},
      {.router = moefuse::Router{.method = moefuse::RoutingMethod::kRenormalize,
                                 .top_k = 2,
                                 .weight = router_weight.view},
       .shared = moefuse::SharedExpert{
           .weights = {.w1 = {.data = shared_w1.view}, .w2 = {.data = shared_w2.view}}}});

  std::vector<float> x(kTokens * kHidden, 1.0F), y(x.size());
  std::vector<std::byte> workspace(layer.workspace_size(kTokens));
  layer.run({.x = {.data = {x.data(), DType::kFloat32, {}, 2, {kTokens, kHidden}}},
             .out = {y.data(), DType::kFloat32, {}, 2, {kTokens, kHidden}},
             .workspace = {workspace.data(), DType::kUInt8, {}, 1, {std::ssize(workspace)}}});

  const float expected = 2 / (1 + std::exp(-1.0F));  // silu(1) * 1, routed and shared.
  std::cout << layer.info().backend << " gives " << y[0] << ", expected " << expected << '\n';
  return std::abs(y[0] - expected) < 0.01F ? 0 : 1;
}
