// The public headers of release dfcf7bc, used as a program written then would use them. Change
// nothing here to make it compile: a field is added last, and an argument with a default.
#include <gtest/gtest.h>

#include <cstdlib>
#include <type_traits>

#include "moefuse/devices.h"
#include "moefuse/error.h"
#include "moefuse/layer.h"
#include "moefuse/options.h"
#include "moefuse/quantized.h"
#include "moefuse/router.h"
#include "moefuse/tactic.h"
#include "moefuse/tensor.h"

namespace {

namespace mf = moefuse;

constexpr int kSize = 32;
constexpr int kExperts = 2;
constexpr int kTokens = 3;
constexpr mf::Device kCpu{mf::DeviceType::kCpu, 0};

// A program may have stored an enum's number.
template <typename... Enum>
constexpr bool count_from_zero(Enum... values) {
  int next = 0;
  return ((static_cast<int>(values) == next++) && ...);
}

constexpr bool enums_are_kept() {
  using D = mf::DType;
  using F = mf::Format;
  using A = mf::ActFormat;
  using K = mf::ActivationKind;
  using R = mf::RoutingMethod;
  return count_from_zero(D::kUInt8, D::kInt8, D::kInt32, D::kInt64, D::kFloat16, D::kBFloat16,
                         D::kFloat32, D::kFloat8E4M3, D::kFloat8E8M0, D::kFloat4E2M1x2) &&
         count_from_zero(F::kBf16, F::kFp8Tensor, F::kFp8Channel, F::kFp8Block, F::kMxfp8,
                         F::kNvfp4, F::kMxfp4, F::kMxInt4, F::kInt4) &&
         count_from_zero(A::kAuto, A::kBf16, A::kFp8Tensor, A::kFp8Token, A::kFp8Block, A::kMxfp8,
                         A::kNvfp4, A::kMxfp4) &&
         count_from_zero(K::kSwiglu, K::kGeglu, K::kGegluTanh, K::kSwigluStep, K::kSitu, K::kRelu2,
                         K::kRelu, K::kGelu, K::kSilu, K::kIdentity) &&
         count_from_zero(R::kSoftmax, R::kRenormalize, R::kDeepSeekV3, R::kLlama4,
                         R::kRenormalizeNaive, R::kTopK, R::kSigmoidRenorm, R::kMiniMax2,
                         R::kSigmoid, R::kTopKSigmoid, R::kHash, R::kSqrtSoftplus) &&
         count_from_zero(mf::GateUp::kGateFirst, mf::GateUp::kUpFirst, mf::GateUp::kInterleaved) &&
         count_from_zero(mf::Kernel::kHost, mf::Kernel::kMma, mf::Kernel::kWgmma) &&
         count_from_zero(mf::DeviceType::kCpu, mf::DeviceType::kCuda) &&
         count_from_zero(mf::TensorScale::kCompute, mf::TensorScale::kGiven);
}

template <typename... Errors>
constexpr bool kAreErrors = (std::is_base_of_v<mf::Error, Errors> && ...);

static_assert(enums_are_kept());
static_assert(std::is_base_of_v<std::runtime_error, mf::Error>);
static_assert(kAreErrors<mf::ValueError, mf::TypeError, mf::UnsupportedError, mf::DeviceError>);
static_assert(std::is_nothrow_move_constructible_v<mf::MoE>);
static_assert(std::is_nothrow_move_assignable_v<mf::MoE>);
static_assert(mf::kMaxTopK >= 32 && mf::kMaxRouterTopK >= 32 && mf::kMaxRouterGroups >= 32);
static_assert(mf::kMaxRouterExperts >= 2048 && mf::TensorView::kMaxRank >= 4);
static_assert(mf::kFormats.size() >= 9 && mf::kFormats[0].format == mf::Format::kBf16);
static_assert(mf::format_info(mf::Format::kBf16).block_columns == mf::FormatInfo::kNoBlocks);
static_assert(mf::format_info(mf::Format::kFp8Channel).block_columns == mf::FormatInfo::kWholeRow);

// Expert e multiplies relu(x) by e + 1, and the logits send token t to expert t % 2.
class ReleasedApi : public testing::Test {
 public:
  ReleasedApi() {
    for (int row = 0; row < kExperts * kSize; ++row) {
      w1[row * kSize + row % kSize] = 0x3F80;                         // BF16 1.0
      w2[row * kSize + row % kSize] = row < kSize ? 0x3F80 : 0x4000;  // and 2.0
    }
    for (int index = 0; index < kTokens * kSize; ++index) x[index] = index % 2 == 0 ? 1.5F : -1.0F;
  }

  static mf::TensorView matrices(std::vector<std::uint16_t>& values) {
    return {values.data(), mf::DType::kBFloat16, kCpu, 3, {kExperts, kSize, kSize}};
  }

  static mf::TensorView rows(void* data, std::int64_t columns, mf::DType dtype) {
    return {.data = data, .dtype = dtype, .device = kCpu, .rank = 2, .shape = {kTokens, columns}};
  }

  static mf::TensorView rows(std::vector<float>& values) {
    return rows(values.data(), std::ssize(values) / kTokens, mf::DType::kFloat32);
  }

  mf::TensorView workspace_for(const mf::MoE& layer) {
    workspace.resize(layer.workspace_size(kTokens));
    return {workspace.data(), mf::DType::kUInt8, kCpu, 1, {std::ssize(workspace)}};
  }

  mf::MoE plain_layer() {
    return mf::MoE({.w1 = {.data = matrices(w1)}, .w2 = {.data = matrices(w2)}},
                   {.activation = {.kind = mf::ActivationKind::kRelu},
                    .router = mf::Router{.method = mf::RoutingMethod::kRenormalize, .top_k = 1}});
  }

  void expect_result(float factor) const {
    for (int index = 0; index < kTokens * kSize; ++index) {
      const float gain = index / kSize % 2 == 0 ? factor : 2 * factor;
      EXPECT_EQ(out[index], index % 2 == 0 ? 1.5F * gain : 0.0F) << index;
    }
  }

  std::vector<std::uint16_t> w1 = std::vector<std::uint16_t>(std::size_t{kExperts} * kSize * kSize);
  std::vector<std::uint16_t> w2 = w1;
  std::vector<float> x = std::vector<float>(std::size_t{kTokens} * kSize);
  std::vector<float> out = x;
  std::vector<float> logits = {1, 0, 0, 1, 1, 0};
  std::vector<std::byte> workspace;
};

TEST_F(ReleasedApi, FieldsByPosition) {
  int allocations = 0;
  const mf::Allocator allocate = [&](std::size_t bytes, mf::Device) {
    ++allocations;
    return std::shared_ptr<void>(std::aligned_alloc(256, (bytes / 256 + 1) * 256), std::free);
  };
  const mf::QuantizedView first{mf::Format::kBf16, matrices(w1), {}, {}, {}, {0, 0}};
  const mf::Weights weights{first, {}, {mf::Format::kBf16, matrices(w2)}, {}, {}, 1.0F, 1.0F};
  const mf::Router router{mf::RoutingMethod::kRenormalize, 1, {}, 1, 1, 0.5F, true, {}};
  const mf::Activation activation{mf::ActivationKind::kRelu, {}, {}, {}};
  // clang-format off
  const mf::LayerOptions options{activation, mf::GateUp::kGateFirst, router, kExperts, 0, {0, 1}, 0,
                                 false, mf::ActFormat::kBf16, false, 2, {{100, 8}}, true, "scalar",
                                 allocate};
  // clang-format on
  const mf::MoE layer(weights, options, mf::Stream{});
  const mf::QuantizedView input{mf::Format::kBf16, rows(x)};
  layer.run({input, rows(logits), {}, {{}, {}}, rows(out), workspace_for(layer), nullptr, {}, {}});
  expect_result(0.5F);
  EXPECT_GT(allocations, 0);
  EXPECT_EQ(layer.info().backend, "scalar");

  const mf::Plan plan = layer.plan(kTokens, 1);
  EXPECT_EQ(plan.top_k, 1);
  EXPECT_EQ(plan.chunk_size, 8);
  EXPECT_LE(plan.workspace_bytes, layer.workspace_size(kTokens, 1));
  const mf::PassPlan& last = plan.passes.at(1);
  EXPECT_EQ(last.first_token, 2);
  EXPECT_EQ(last.tokens, 1);
  EXPECT_FALSE(last.tuned);
  EXPECT_EQ(last.tactic, (mf::Tactic{mf::Kernel::kHost, last.tactic.tile_tokens, 1, 1}));
}

TEST_F(ReleasedApi, FieldsByName) {
  const mf::Router router{.method = mf::RoutingMethod::kSoftmax,
                          .top_k = 1,
                          .bias = {},
                          .n_group = 1,
                          .topk_group = 1,
                          .scale = 1.0F,
                          .renormalize = true,
                          .table = {}};
  const mf::Activation activation{
      .kind = mf::ActivationKind::kRelu, .alpha = {}, .beta = {}, .limit = {}};
  mf::validate(router);
  mf::validate(activation);
  const mf::Weights weights{.w1 = {.format = mf::Format::kBf16,
                                   .data = matrices(w1),
                                   .scale = {},
                                   .tensor_scale = {},
                                   .zero_point = {},
                                   .block_offset = {0, 0}},
                            .w1_up = {},
                            .w2 = {.data = matrices(w2)},
                            .w1_bias = {},
                            .w2_bias = {},
                            .x_scale = std::nullopt,
                            .h_scale = std::nullopt};
  mf::MoE layer(weights, {.activation = activation,
                          .gate_up = mf::GateUp::kGateFirst,
                          .router = router,
                          .num_experts = kExperts,
                          .expert_offset = 0,
                          .expert_map = {},
                          .shared_experts = 0,
                          .weight_on_input = false,
                          .act_format = mf::ActFormat::kAuto,
                          .allow_requantize = false,
                          .slice_tokens = 0,
                          .chunk_table = {{.token_boundary = 100, .chunk_size = 8}},
                          .batch_invariant = false,
                          .backend = "scalar",
                          .allocate = {}});
  layer.load_weights(weights);
  layer.load_weights(weights, nullptr);

  std::vector<std::int32_t> ids(kTokens);
  std::vector<float> scales(kTokens);
  const mf::Routes routes{.ids = rows(ids.data(), 1, mf::DType::kInt32), .weights = rows(scales)};
  mf::route(router, rows(logits), routes);
  mf::route(router, rows(logits), routes, nullptr, {});
  layer.run({.x = {.data = rows(x)},
             .logits = {},
             .input_ids = {},
             .routes = routes,
             .out = rows(out),
             .workspace = workspace_for(layer),
             .stream = nullptr,
             .pair_weights = {},
             .pair_rows = {}});
  expect_result(1.0F);

  const mf::LayerInfo& info = layer.info();
  EXPECT_EQ(info.device, (mf::Device{.type = mf::DeviceType::kCpu, .index = 0}));
  EXPECT_EQ((std::array{info.hidden, info.intermediate, info.num_experts, info.local_experts,
                        info.shared_experts}),
            (std::array{kSize, kSize, kExperts, kExperts, 0}));
  EXPECT_EQ(info.w1_format, mf::Format::kBf16);
  EXPECT_EQ(info.w2_format, mf::Format::kBf16);
  EXPECT_EQ(info.act_format, mf::ActFormat::kBf16);
  EXPECT_FALSE(layer.borrows_weights(1));
}

TEST_F(ReleasedApi, TacticsAndTuning) {
  mf::MoE layer = plain_layer();
  const mf::Tactic last = layer.tactics(kTokens, 1).back();
  layer.force_tactic(mf::Tactic{.kernel = last.kernel,
                                .tile_tokens = last.tile_tokens,
                                .gemm1_split = last.gemm1_split,
                                .gemm2_split = last.gemm2_split});
  EXPECT_EQ(layer.plan(kTokens).passes.at(0).tactic, layer.tactics(kTokens).back());
  layer.force_tactic(std::nullopt);

  const std::array counts = {kTokens};
  const mf::TuneResult result = layer.tune(counts).at(0);
  EXPECT_EQ((std::array{result.tokens, result.top_k, result.chunk_size}),
            (std::array{kTokens, 1, 0}));
  EXPECT_TRUE(result.measured);
  EXPECT_LE(result.microseconds, result.default_microseconds);
  EXPECT_FALSE(layer.tune(counts, {1, false, nullptr}).at(0).measured);
  EXPECT_FALSE(layer.tune(counts, {.top_k = 1, .skewed = true, .stream = nullptr}).at(0).measured);

  std::string folder = testing::TempDir() + "moefuse-XXXXXX";
  ASSERT_NE(mkdtemp(folder.data()), nullptr);
  layer.save_tuning(folder + "/tuning.json");
  layer = plain_layer();
  EXPECT_EQ(layer.load_tuning(folder + "/tuning.json"), 1);
  EXPECT_EQ(layer.plan(kTokens).passes.at(0).tactic, result.tactic);
  std::filesystem::remove_all(folder);
}

TEST_F(ReleasedApi, Quantisers) {
  std::vector<std::uint8_t> codes(x.size());
  std::vector<std::uint8_t> scales(kTokens);
  const auto with_memory = [&](mf::QuantizedView layout) {
    layout.data.data = codes.data();
    layout.scale.data = scales.data();
    return layout;
  };
  const auto weights = with_memory(mf::quantized_layout(rows(x), mf::Format::kMxfp4));
  mf::quantize(rows(x), weights);
  mf::quantize(rows(x), weights, mf::TensorScale::kCompute, nullptr);
  mf::dequantize(weights, rows(out));
  EXPECT_EQ(out, x);

  const auto input = with_memory(mf::quantized_layout(rows(x), mf::ActFormat::kMxfp8));
  mf::quantize_activations(rows(x), input);
  mf::quantize_activations(rows(x), input, mf::TensorScale::kCompute, nullptr);
  std::vector<float> values(x.size());
  mf::TensorView layout = mf::dequantized_layout(input);
  layout.data = values.data();
  mf::dequantize(input, layout, nullptr);
  EXPECT_EQ(values, x);

  EXPECT_TRUE(mf::quantized_layout(rows(x), mf::Format::kInt4, 32).scale.present());
  EXPECT_EQ(mf::bytes_per_element(mf::Format::kBf16, kSize), 2);
  EXPECT_EQ(mf::bytes_per_element(mf::Format::kInt4, kSize, 32), 0.5625);
  EXPECT_EQ(mf::storage_format(mf::ActFormat::kFp8Token), mf::Format::kFp8Channel);

  const mf::FormatInfo& info = mf::format_info(mf::Format::kNvfp4);
  EXPECT_EQ(info.name, "nvfp4");
  EXPECT_EQ((std::array{info.bits, info.block_rows, info.block_columns}), (std::array{4, 1, 16}));
  EXPECT_EQ(info.data_dtype, mf::DType::kFloat4E2M1x2);
  EXPECT_EQ(info.scale_dtype, mf::DType::kFloat8E4M3);
  EXPECT_TRUE(info.has_tensor_scale);
}

TEST_F(ReleasedApi, NamesAndDevices) {
  EXPECT_EQ(mf::name_of(mf::parse_format("mxfp4")), "mxfp4");
  EXPECT_EQ(mf::name_of(mf::parse_act_format("fp8_token")), "fp8_token");
  EXPECT_EQ(mf::name_of(mf::parse_activation("geglu")), "geglu");
  EXPECT_EQ(mf::name_of(mf::parse_gate_up("up_first")), "up_first");
  EXPECT_EQ(mf::name_of(mf::parse_kernel("wgmma")), "wgmma");
  EXPECT_EQ(mf::name_of(mf::parse_routing_method("hash")), "hash");
  EXPECT_THROW(mf::parse_format("none"), mf::ValueError);
  EXPECT_TRUE(mf::is_supported(mf::Format::kInt4, mf::ActFormat::kBf16));

  const mf::DeviceInfo cpu = mf::device_info(kCpu);
  EXPECT_EQ(cpu.device, mf::devices().at(0).device);
  EXPECT_FALSE(cpu.name.empty());
  EXPECT_EQ(cpu.compute_capability + cpu.multiprocessors + cpu.memory_bytes, 0U);
  EXPECT_TRUE(mf::built_with_cuda() || mf::devices().size() == 1);
  EXPECT_EQ(mf::backends(kCpu).back(), "reference");
  EXPECT_FALSE(mf::version().empty());
}

}  // namespace
