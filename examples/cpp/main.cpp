// Quantises a small layer to MXFP4 and runs it from router logits, on the CPU.
#include <moefuse/layer.h>

#include <cmath>
#include <cstdint>
#include <iostream>
#include <vector>

using moefuse::DType;

constexpr int kExperts = 8, kHidden = 64, kIntermediate = 32, kTokens = 4;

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

int main() {
  const Mxfp4 w1(2 * kIntermediate, kHidden), w2(kHidden, kIntermediate);
  const moefuse::MoE layer(
      {.w1 = w1.view, .w2 = w2.view},
      {.router = moefuse::Router{.method = moefuse::RoutingMethod::kRenormalize, .top_k = 2}});

  std::vector<float> x(kTokens * kHidden, 1.0F), logits(kTokens * kExperts), y(x.size());
  std::vector<std::byte> workspace(layer.workspace_size(kTokens));
  layer.run({.x = {.data = {x.data(), DType::kFloat32, {}, 2, {kTokens, kHidden}}},
             .logits = {logits.data(), DType::kFloat32, {}, 2, {kTokens, kExperts}},
             .out = {y.data(), DType::kFloat32, {}, 2, {kTokens, kHidden}},
             .workspace = {workspace.data(), DType::kUInt8, {}, 1, {std::ssize(workspace)}}});

  const float expected = 1 / (1 + std::exp(-1.0F));  // silu(1) * 1
  std::cout << layer.info().backend << " gives " << y[0] << ", expected " << expected << '\n';
  return std::abs(y[0] - expected) < 0.01F ? 0 : 1;
}
