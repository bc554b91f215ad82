#include "layer/routing.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backend/host_routing.h"
#include "cuda/routing/logits.h"
#include "cuda/routing/route.h"
#include "layer/checks.h"

namespace moefuse {
namespace {

constexpr std::size_t kRowAlignment = 16;
constexpr std::int64_t kMaxTokens = std::numeric_limits<int>::max() - 1024;  // Room to round up.
constexpr std::int64_t kMaxDepth = 1 << 24;

// What the weights sum to, and whether Router::renormalize may change it.
enum class Sum : std::uint8_t { kFree, kOne, kAlwaysFree, kAlwaysOne };

struct MethodInfo {
  std::string_view name;
  Score score;
  Sum sum;
  bool rank_by_score;  // Softmax keeps the order of the logits, so it needs this only with a bias.
  bool takes_bias;
};

constexpr std::array<MethodInfo, 14> kMethods = {{
    {"softmax", Score::kSoftmax, Sum::kFree, false, true},
    {"renormalize", Score::kSoftmaxSelected, Sum::kAlwaysOne, false, false},
    {"deepseek_v3", Score::kSigmoid, Sum::kOne, true, true},
    {"llama4", Score::kSigmoid, Sum::kAlwaysFree, false, false},
    {"renormalize_naive", Score::kSoftmaxSelected, Sum::kAlwaysOne, false, false},
    {"topk", Score::kLogit, Sum::kAlwaysFree, false, false},
    {"sigmoid_renorm", Score::kSigmoid, Sum::kOne, true, true},
    {"minimax2", Score::kSigmoid, Sum::kOne, true, true},
    {"sigmoid", Score::kSigmoid, Sum::kFree, true, true},
    {"topk_sigmoid", Score::kSigmoid, Sum::kFree, false, false},
    {"hash", Score::kSqrtSoftplus, Sum::kOne, false, false},
    {"sqrt_softplus", Score::kSqrtSoftplus, Sum::kOne, true, true},
    {"logit_bias_sigmoid_renorm", Score::kSigmoid, Sum::kOne, false, true},
    {"logit_bias_sigmoid", Score::kSigmoid, Sum::kFree, false, true},
}};

constexpr auto kMethodNames = [] {
  std::array<std::string_view, kMethods.size()> names;
  std::ranges::transform(kMethods, names.begin(), &MethodInfo::name);
  return names;
}();

const MethodInfo& method_info(RoutingMethod method) {
  name_of(method);  // Refuses an unknown value.
  return kMethods[static_cast<std::size_t>(method)];
}

bool sums_to_one(const MethodInfo& info) {
  return info.sum == Sum::kOne || info.sum == Sum::kAlwaysOne;
}

void check_floats(std::string_view name, const TensorView& tensor, Device device) {
  check_tensor(name, tensor, device, {DType::kFloat32, DType::kBFloat16, DType::kFloat16});
}

void check_range(std::string_view name, std::int64_t value, std::int64_t low, std::int64_t high) {
  if (value < low || value > high) {
    throw ValueError(message(name, " is ", value, "; expected ", low, " to ", high));
  }
}

void check_groups(const Router& router) {
  check_range("n_group", router.n_group, 0, kMaxRouterGroups);
  if (router.n_group <= 1) {
    if (router.topk_group == 0 || router.topk_group == 1) return;
    throw ValueError(message("topk_group is ", router.topk_group, ", but n_group is not above 1"));
  }
  if (router.method != RoutingMethod::kDeepSeekV3) {
    throw ValueError(message("n_group is ", router.n_group, ", but ", name_of(router.method),
                             " routing has no groups; deepseek_v3 has"));
  }
  check_range("topk_group", router.topk_group, 1, router.n_group);
}

void check_group_size(const Router& router, int num_experts) {
  const int size = num_experts / router.n_group;
  if (num_experts % router.n_group != 0 || size < 2) {
    throw ValueError(message("n_group is ", router.n_group, "; it must divide the ", num_experts,
                             " experts into equal groups of at least 2"));
  }
  if (router.top_k > size * router.topk_group) {
    throw ValueError(message("top_k is ", router.top_k, ", but topk_group = ", router.topk_group,
                             " groups of ", size, " hold fewer experts"));
  }
}

void check_router_tensors(const Router& router, Device bias_device, Device table_device) {
  if (router.bias.present()) check_floats("bias", router.bias, bias_device);
  if (router.method == RoutingMethod::kHash) {
    check_tensor("table", router.table, table_device, {DType::kInt32, DType::kInt64});
    check_shape("table", router.table, {row_count(router.table), router.top_k});
  }
}

// The host can see the ids, so it refuses what a GPU has to leave empty.
void check_table_lookups(const RoutingJob& job) {
  for (int token = 0; token < job.tokens; ++token) {
    const std::int64_t word = load_integer(job.input_ids, job.input_id_dtype, token);
    check_range("an entry of input_ids", word, 0, job.rule.vocabulary - 1);
    for (int slot = 0; slot < job.rule.top_k; ++slot) {
      check_range("an entry of table",
                  load_integer(job.rule.table, job.rule.table_dtype, word * job.rule.top_k + slot),
                  -1, job.rule.num_experts - 1);
    }
  }
}

}  // namespace

std::string_view name_of(RoutingMethod method) {
  return name_at("method", static_cast<std::size_t>(method), kMethodNames);
}

RoutingMethod parse_routing_method(std::string_view name) {
  return static_cast<RoutingMethod>(find_name("method", name, kMethodNames));
}

void validate(const Router& router) {
  const MethodInfo& info = method_info(router.method);
  check_range("top_k", router.top_k, 1, kMaxRouterTopK);
  if (router.method == RoutingMethod::kLlama4 && router.top_k != 1) {
    throw ValueError(message("top_k is ", router.top_k,
                             ", but llama4 routing picks one expert; topk_sigmoid picks more"));
  }
  check_groups(router);
  if (!std::isfinite(router.scale)) {
    throw ValueError(message("scale is ", router.scale, "; expected a finite number"));
  }
  const bool sum_is_fixed = info.sum == Sum::kAlwaysFree || info.sum == Sum::kAlwaysOne;
  if (sum_is_fixed && router.renormalize == !sums_to_one(info)) {
    throw ValueError(message("renormalize is ", sums_to_one(info) ? "false" : "true", ", but ",
                             info.name, " routing ", sums_to_one(info) ? "always" : "never",
                             " renormalises; softmax and sigmoid obey the flag"));
  }
  if (router.bias.present() && !info.takes_bias) {
    throw ValueError(message("bias was given, but ", info.name,
                             " routing has none; the methods that rank by a score take one"));
  }
  if (router.table.present() && router.method != RoutingMethod::kHash) {
    throw ValueError(message("table was given, but only hash routing reads it, not ", info.name));
  }
  check_router_tensors(router, router.bias.device, router.table.device);
  logits_job(kWeightName, router.weight, router.logit_bias, router.weight.device);
}

RoutingRule routing_rule(const Router& router, int num_experts, Device device) {
  validate(router);
  check_range("the router's number of experts", num_experts, 1, kMaxRouterExperts);
  if (router.top_k > num_experts) {
    throw ValueError(
        message("top_k is ", router.top_k, ", but there are only ", num_experts, " experts"));
  }
  if (router.n_group > 1) check_group_size(router, num_experts);
  check_router_tensors(router, device, device);
  if (router.bias.present()) check_shape("bias", router.bias, {num_experts});
  if (router.weight.present()) {
    check_shape(kWeightName, router.weight, {num_experts, router.weight.shape[1]});
  }

  const MethodInfo& info = method_info(router.method);
  if (router.table.present() && router.table.shape[0] == 0) {
    throw ValueError("table is empty; expected a row for every token id");
  }
  return {.num_experts = num_experts,
          .top_k = router.top_k,
          .score = info.score,
          .rank_by_score = info.rank_by_score || (is_softmax(info.score) && router.bias.present()),
          .renormalize = router.renormalize.value_or(sums_to_one(info)),
          .floor_sum = router.method == RoutingMethod::kSigmoidRenorm ||
                       router.method == RoutingMethod::kHash,
          .scale = router.scale,
          .groups = std::max(router.n_group, 1),
          .kept_groups = std::max(router.topk_group, 1),
          .bias = router.bias.data,
          .bias_dtype = router.bias.dtype,
          .table = router.table.data,
          .table_dtype = router.table.dtype,
          .vocabulary = router.table.shape[0]};
}

LogitsJob logits_job(std::string_view name, const TensorView& weight, const TensorView& bias,
                     Device device) {
  if (!weight.present()) {
    if (bias.present()) throw ValueError(message("logit_bias was given, but ", name, " was not"));
    return {};
  }
  check_floats(name, weight, device);
  const auto [experts, depth] = std::pair{weight.shape[0], weight.shape[1]};
  if (weight.rank != 2 || experts < 1 || experts > kMaxRouterExperts || depth < 1 ||
      depth > kMaxDepth || depth % 16 != 0) {
    throw ValueError(message(name, " has shape ", shape_text(shape_of(weight)), "; expected 1 to ",
                             kMaxRouterExperts, " rows of a multiple of 16 values"));
  }
  check_aligned(name, weight, kRowAlignment);
  if (bias.present()) {
    check_floats("logit_bias", bias, device);
    check_shape("logit_bias", bias, {experts});
  }
  return {static_cast<int>(experts),
          static_cast<int>(depth),
          weight.data,
          weight.dtype,
          bias.data,
          bias.dtype};
}

void check_router_input(std::string_view name, const TensorView& input, const LogitsJob& job,
                        Device device) {
  check_floats(name, input, device);
  if (input.rank == 0 || last_dimension(input) != job.depth) {
    throw ValueError(message(name, " has rows of ", last_dimension(input),
                             " elements, but the router's weight has rows of ", job.depth));
  }
  check_aligned(name, input, kRowAlignment);
}

void router_logits(const Router& router, const TensorView& input, const TensorView& out,
                   [[maybe_unused]] Stream stream) {
  if (!router.weight.present()) throw ValueError("the router has no weight to compute logits with");
  const Device device = router.weight.device;
  LogitsJob job = logits_job(kWeightName, router.weight, router.logit_bias, device);
  check_router_input("x", input, job, device);
  check_range("the number of rows of x", row_count(input), 0, kMaxTokens);
  TensorView shape = input;
  shape.shape[shape.rank - 1] = job.experts;
  check_tensor("out", out, device, {DType::kFloat32});
  check_shape("out", out, shape_of(shape));
  check_disjoint("out", out, "x", input);
  job.tokens = static_cast<int>(row_count(input));
  job.input = input.data;
  job.input_dtype = input.dtype;
  job.logits = static_cast<float*>(out.data);
  if (job.tokens == 0) return;
  if (device.type == DeviceType::kCpu) return compute_logits(job);
#ifdef MOEFUSE_WITH_CUDA
  cuda::compute_logits(job, device.index, stream);
#else
  refuse_cuda();
#endif
}

void route(const Router& router, const TensorView& logits, const Routes& out,
           [[maybe_unused]] Stream stream, const TensorView& input_ids) {
  const Device device = logits.device;
  check_floats("logits", logits, device);
  if (logits.rank == 0) throw ValueError("logits is a scalar; expected [..., experts]");
  check_range("the last dimension of logits", last_dimension(logits), 1, kMaxRouterExperts);
  check_range("the number of rows of logits", row_count(logits), 0,
              std::numeric_limits<int>::max());
  const RoutingJob job{
      .rule = routing_rule(router, static_cast<int>(last_dimension(logits)), device),
      .tokens = static_cast<int>(row_count(logits)),
      .logits = logits.data,
      .logit_dtype = logits.dtype,
      .input_ids = input_ids.data,
      .input_id_dtype = input_ids.dtype,
      .ids = static_cast<std::int32_t*>(out.ids.data),
      .weights = static_cast<float*>(out.weights.data)};

  TensorView slots = logits;
  slots.shape[slots.rank - 1] = router.top_k;
  const auto check_output = [&](std::string_view name, const TensorView& tensor, DType dtype) {
    check_tensor(name, tensor, device, {dtype});
    check_shape(name, tensor, shape_of(slots));
    check_disjoint(name, tensor, "logits", logits);
  };
  check_output("out.ids", out.ids, DType::kInt32);
  if (out.weights.present()) check_output("out.weights", out.weights, DType::kFloat32);
  check_disjoint("out.ids", out.ids, "out.weights", out.weights);

  if (router.method == RoutingMethod::kHash) {
    check_tensor("input_ids", input_ids, device, {DType::kInt32, DType::kInt64});
    check_shape("input_ids", input_ids, shape_of(logits).first(logits.rank - 1));
    if (device.type == DeviceType::kCpu) check_table_lookups(job);
  } else if (input_ids.present()) {
    throw ValueError(message("input_ids was given, but only hash routing reads it, not ",
                             name_of(router.method)));
  }
  if (job.tokens == 0) return;
  if (device.type == DeviceType::kCpu) return choose_routes(job);
#ifdef MOEFUSE_WITH_CUDA
  cuda::route(job, device.index, stream);
#else
  refuse_cuda();
#endif
}

}  // namespace moefuse
