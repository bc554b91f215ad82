// What only a C++ caller can get wrong or observe. The layer's maths is tested from Python.
#include "moefuse/layer.h"

#include <gmock/gmock.h>

#include <algorithm>

#include "backend/memory.h"
#include "moefuse/devices.h"
#include "moefuse/error.h"

namespace moefuse {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int kSize = 16;
constexpr int kTokens = 5;

// One expert whose matrices are the identity, so that the layer computes weight * relu(x).
class Layer : public testing::Test {
 public:
  Layer() {
    for (int row = 0; row < kSize; ++row) eye[row * kSize + row] = 0x3F80;  // BF16 1.0
    for (int index = 0; index < kTokens * kSize; ++index) x[index] = static_cast<float>(index - 9);
    weights.w1.data = weights.w2.data = {eye.data(), DType::kBFloat16, {}, 3, {1, kSize, kSize}};
    options.activation.kind = ActivationKind::kRelu;
  }

  Call call_for(const MoE& layer) {
    workspace.resize(layer.workspace_size(kTokens, 1));
    return {.x = {.data = {x.data(), DType::kFloat32, {}, 2, {kTokens, kSize}}},
            .routes = {{ids.data(), DType::kInt32, {}, 2, {kTokens, 1}},
                       {halves.data(), DType::kFloat32, {}, 2, {kTokens, 1}}},
            .out = {out.data(), DType::kFloat32, {}, 2, {kTokens, kSize}},
            .workspace = {workspace.data(), DType::kUInt8, {}, 1, {std::ssize(workspace)}}};
  }

  void expect_result() const {
    for (std::size_t index = 0; index < x.size(); ++index) {
      EXPECT_EQ(out[index], std::max(x[index], 0.0F) / 2);
    }
  }

  std::vector<std::uint16_t> eye = std::vector<std::uint16_t>(std::size_t{kSize} * kSize);
  std::vector<float> x = std::vector<float>(std::size_t{kTokens} * kSize);
  std::vector<float> out = x;
  std::vector<std::int32_t> ids = std::vector<std::int32_t>(kTokens);
  std::vector<float> halves = std::vector<float>(kTokens, 0.5F);
  std::vector<std::byte> workspace;
  Weights weights;
  LayerOptions options;
};

TEST_F(Layer, BorrowsAdaptersOfOneMatrixAndRefusesBadOnes) {
  MoE layer(weights, options);
  const TensorView factor{eye.data(), DType::kBFloat16, {}, 4, {1, 1, kSize, kSize}};
  layer.set_adapters(Adapters{.w2_a = factor, .w2_b = factor});  // Doubles W2.
  const auto refuses = [&](const Adapters& adapters, const char* text) {
    EXPECT_THAT([&] { layer.set_adapters(adapters); }, ThrowsMessage<ValueError>(HasSubstr(text)));
  };
  TensorView a = factor;
  TensorView b = factor;
  a.shape[2] = b.shape[3] = 8;
  refuses({.w1_a = factor}, "adapters.w1_b is missing");
  refuses({.w1_a = a, .w1_b = factor}, "expected [1, 1, 16, 16]");
  refuses({.w1_a = a, .w1_b = b}, "rank 8; it must be a multiple of 16");

  std::ranges::fill(halves, 0.25F);
  Call call = call_for(layer);
  call.adapter_ids = {ids.data(), DType::kInt32, {}, 1, {kTokens}};
  layer.run(call);
  expect_result();
}

TEST_F(Layer, RunsInSlicesOnEveryBackEndAndAfterAMove) {
  options.slice_tokens = 2;
  for (const std::string& backend : backends({})) {
    options.backend = backend;
    MoE first(weights, options);
    const MoE layer = std::move(first);
    std::ranges::fill(out, -1.0F);
    layer.run(call_for(layer));
    expect_result();
  }
}

TEST_F(Layer, AWholeBlockRunsFromXAlone) {
  // The logit, and so the routed expert's weight, is x[0] / 4 + 3. The gate is sigmoid(0).
  std::vector<float> router_weight(kSize);
  std::vector<float> gate_weight(kSize);
  router_weight[0] = 0.25F;
  float logit_bias = 3;
  options.router = {.method = RoutingMethod::kTopK,
                    .top_k = 1,
                    .weight = {router_weight.data(), DType::kFloat32, {}, 2, {1, kSize}},
                    .logit_bias = {&logit_bias, DType::kFloat32, {}, 1, {1}}};
  const QuantizedView matrix{.data = {eye.data(), DType::kBFloat16, {}, 2, {kSize, kSize}}};
  options.shared = {.weights = {.w1 = matrix, .w2 = matrix},
                    .gate_weight = {gate_weight.data(), DType::kFloat32, {}, 2, {1, kSize}},
                    .activation = Activation{ActivationKind::kIdentity}};
  options.slice_tokens = 2;

  std::vector<float> logits(kTokens);
  router_logits(*options.router, {x.data(), DType::kFloat32, {}, 2, {kTokens, kSize}},
                {logits.data(), DType::kFloat32, {}, 2, {kTokens, 1}});
  EXPECT_THAT(logits, testing::ElementsAre(0.75F, 4.75F, 8.75F, 12.75F, 16.75F));

  for (const std::string& backend : backends({})) {
    options.backend = backend;
    const MoE layer(weights, options);
    Call call = call_for(layer);
    call.routes = {};
    for (const bool routed_only : {false, true}) {
      call.routed_only = routed_only;
      layer.run(call);
      for (std::size_t index = 0; index < x.size(); ++index) {
        const float routed = logits[index / kSize] * std::max(x[index], 0.0F);
        EXPECT_EQ(out[index], routed + (routed_only ? 0 : x[index] / 2)) << backend;
      }
    }
  }
}

TEST_F(Layer, TakesItsMemoryFromTheAllocatorAndACallTakesNone) {
  std::vector<std::weak_ptr<void>> blocks;
  options.expert_map = {0, -1};
  options.allocate = [&](std::size_t bytes, Device device) {
    std::shared_ptr<void> block = allocate_memory(bytes, device);
    blocks.push_back(block);
    return block;
  };
  {
    const MoE layer(weights, options);
    const std::size_t after_building = blocks.size();
    layer.run(call_for(layer));
    EXPECT_GT(after_building, 0);
    EXPECT_EQ(blocks.size(), after_building);
  }
  EXPECT_TRUE(std::ranges::all_of(blocks, &std::weak_ptr<void>::expired));
}

TEST_F(Layer, NoTokensNeedNoPointers) {
  options.router = {.method = RoutingMethod::kSoftmax, .top_k = 1};
  const TensorView rows{nullptr, DType::kBFloat16, {}, 2, {0, kSize}};
  const Call call{
      .x = {.data = rows}, .logits = {nullptr, DType::kFloat32, {}, 2, {0, 1}}, .out = rows};
  EXPECT_NO_THROW(MoE(weights, options).run(call));
}

TEST_F(Layer, ValuesOutsideAnEnumAreRefused) {
  const auto expect_refused = [&](const LayerOptions& bad, const char* name) {
    EXPECT_THAT([&] { return MoE(weights, bad); },
                ThrowsMessage<ValueError>(testing::AllOf(HasSubstr(name), HasSubstr("99"))));
  };
  const Activation relu = options.activation;
  expect_refused({.activation = {ActivationKind{99}}}, "activation");
  expect_refused({.activation = relu, .gate_up = GateUp{99}}, "gate_up");
  expect_refused({.activation = relu, .router = Router{RoutingMethod{99}, 1}}, "method");
  expect_refused({.activation = relu, .act_format = ActFormat{99}}, "act_format");
  weights.w2.format = Format{99};
  expect_refused(options, "format");
}

TEST_F(Layer, MissingOrContradictoryTensorsAreRefused) {
  EXPECT_THAT([] { return MoE({}); }, ThrowsMessage<ValueError>(HasSubstr("w1 is missing")));
  const MoE layer(weights, options);
  const auto expect_refused = [&](const char* text, const auto& spoil) {
    Call call = call_for(layer);
    spoil(call);
    EXPECT_THAT([&] { layer.run(call); }, ThrowsMessage<ValueError>(HasSubstr(text)));
  };
  expect_refused("x is missing", [](Call& call) { call.x = {}; });
  expect_refused("out is missing", [](Call& call) { call.out = {}; });
  expect_refused("workspace is missing", [](Call& call) { call.workspace = {}; });
  expect_refused("no data", [](Call& call) { call.routes.ids.data = nullptr; });
  expect_refused("one kind of routing", [](Call& call) { call.logits = call.routes.weights; });
  expect_refused("routes.ids is missing", [](Call& call) { call.routes.ids = {}; });
  layer.run(call_for(layer));
  expect_result();
}

}  // namespace
}  // namespace moefuse
