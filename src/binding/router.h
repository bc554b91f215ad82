#pragma once

#include "binding/convert.h"
#include "moefuse/router.h"

namespace moefuse::binding {

// Views what _router.router_to_native() returns:
// [method, top_k, bias, n_group, topk_group, scale, renormalize, table], None for a default.
Router to_router(const ffi::Array<ffi::Any>& fields);

}  // namespace moefuse::binding
