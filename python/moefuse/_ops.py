"""The layer and the router as torch operators, which torch.compile keeps whole.

An operator cannot take a Python object, so it takes a layer's `op_id`.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from moefuse._layer import MoE

_LIBRARY = torch.library.Library("moefuse", "DEF")
_layers: "weakref.WeakValueDictionary[int, MoE]" = weakref.WeakValueDictionary()
_ids = itertools.count()

is_tracing = torch.compiler.is_dynamo_compiling


def register_layer(layer: "MoE") -> int:
    op_id = next(_ids)
    _layers[op_id] = layer
    return op_id


def define_op(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """An operator whose results have no gradient. `real` copes with any strides."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"moefuse::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.moefuse, name).default


def _moe(
    layer: int,
    x: torch.Tensor,
    routing: torch.Tensor,
    weights: torch.Tensor | None = None,
    input_ids: torch.Tensor | None = None,
    **buffers: Any,
) -> torch.Tensor:
    from moefuse._router import Routes  # That module imports this one.

    if layer not in _layers:
        raise ValueError(f"layer is {layer}, which is not the op_id of a living MoE")
    routes: torch.Tensor | Routes = routing
    if weights is not None:
        routes = Routes(routing, weights)
    elif not routing.is_floating_point():
        routes = Routes.from_packed(routing)
    return _layers[layer](x, routes, input_ids=input_ids, **buffers)


def _moe_fake(
    layer: int,
    x: torch.Tensor,
    routing: torch.Tensor,
    weights: torch.Tensor | None = None,
    input_ids: torch.Tensor | None = None,
) -> torch.Tensor:
    return x.new_empty(x.shape)


def _moe_out(*arguments: Any) -> None:
    *inputs, out, workspace = arguments
    _moe(*inputs, out=out, workspace=workspace)


def _route(
    logits: torch.Tensor, input_ids: torch.Tensor | None, method: str, top_k: int, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    from moefuse._router import Router

    names = ("bias", "n_group", "topk_group", "scale", "renormalize", "table")
    routes = Router(method, top_k, **dict(zip(names, rest, strict=True)))(logits, input_ids)
    return routes.ids, routes.weights


def _route_fake(
    logits: torch.Tensor, input_ids: torch.Tensor | None, method: str, top_k: int, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


def _refuse_gradient(gradient: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError("moefuse is for inference: its experts have no backward pass")


moe = define_op(
    "moe(int layer, Tensor x, Tensor routing, Tensor? weights=None, Tensor? input_ids=None) "
    "-> Tensor",
    _moe,
    _moe_fake,
)
moe_out = define_op(
    "moe_out(int layer, Tensor x, Tensor routing, Tensor? weights, Tensor? input_ids, "
    "Tensor(a!) out, Tensor(b!)? workspace) -> ()",
    _moe_out,
    lambda *arguments: None,
)
route = define_op(
    "route(Tensor logits, Tensor? input_ids, str method, int top_k, Tensor? bias, int? n_group, "
    "int? topk_group, float? scale, bool? renormalize, Tensor? table) -> (Tensor, Tensor)",
    _route,
    _route_fake,
)
# An operator, so that it raises when a backward pass runs and not when one is merely traced.
_no_backward = define_op(
    "_no_backward(Tensor gradient) -> Tensor", _refuse_gradient, torch.empty_like
)


def traced_call(
    op_id: int,
    x: torch.Tensor,
    routing: torch.Tensor,
    weights: torch.Tensor | None,
    input_ids: torch.Tensor | None,
    out: torch.Tensor | None,
    workspace: torch.Tensor | None,
) -> torch.Tensor:
    """What a layer's call is to torch.compile."""
    if out is None and workspace is None:
        return moe(op_id, x, routing, weights, input_ids)
    if out is None:
        out = x.new_empty(x.shape)
    moe_out(op_id, x, routing, weights, input_ids, out, workspace)
    return out


class _InferenceOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return y.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor]:
        return None, _no_backward(gradient)


def forbid_backward(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Inside a model, a missing gradient would go unnoticed: the residual path supplies one."""
    if x.requires_grad and torch.is_grad_enabled():
        return _InferenceOnly.apply(y.detach(), x)
    return y
