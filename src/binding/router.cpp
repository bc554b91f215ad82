#include "binding/router.h"

#include <string>

#include "layer/checks.h"

namespace moefuse::binding {
namespace {

int to_count(const ffi::Any& value, std::string_view name) {
  const auto count = value.try_cast<std::int64_t>();
  if (!count) throw TypeError(message(name, " must be an int, got ", value.GetTypeKey()));
  if (*count != static_cast<int>(*count)) {
    throw ValueError(message(name, " is ", *count, ", which is out of range"));
  }
  return static_cast<int>(*count);
}

}  // namespace

Router to_router(const ffi::Array<ffi::Any>& fields) {
  Router router{.method = parse_routing_method(fields[0].cast<std::string>()),
                .top_k = to_count(fields[1], "top_k"),
                .bias = to_view(fields[2], "bias"),
                .table = to_view(fields[7], "table"),
                .weight = to_view(fields[8], "the router's weight"),
                .logit_bias = to_view(fields[9], "logit_bias")};
  if (fields[3] != nullptr) router.n_group = to_count(fields[3], "n_group");
  if (router.n_group > 1 && fields[4] == nullptr) {
    throw ValueError(message("n_group is ", router.n_group, ", but topk_group is missing"));
  }
  if (fields[4] != nullptr) router.topk_group = to_count(fields[4], "topk_group");
  if (fields[5] != nullptr) router.scale = fields[5].cast<float>();
  if (fields[6] != nullptr) router.renormalize = fields[6].cast<bool>();
  return router;
}

void validate_router(const ffi::Array<ffi::Any>& fields) { validate(to_router(fields)); }

void route_logits(ffi::AnyView logits, const ffi::Array<ffi::Any>& fields, ffi::AnyView ids,
                  ffi::AnyView weights, ffi::AnyView input_ids) {
  const TensorView rows = to_view(logits, "logits");
  route(to_router(fields), rows, {to_view(ids, "ids"), to_view(weights, "weights")},
        current_stream(rows.device), to_view(input_ids, "input_ids"));
}

void compute_router_logits(ffi::AnyView out, const ffi::Array<ffi::Any>& fields, ffi::AnyView x) {
  const TensorView logits = to_rows(out, "out");
  router_logits(to_router(fields), to_rows(x, "x"), logits, current_stream(logits.device));
}

MOEFUSE_EXPORT(compute_router_logits)
MOEFUSE_EXPORT(validate_router)
MOEFUSE_EXPORT(route_logits)

}  // namespace moefuse::binding
