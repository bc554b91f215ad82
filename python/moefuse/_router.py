"""Choosing each token's experts."""

import numbers
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from moefuse._arguments import (
    MAX_EXPERTS,
    check_readable,
    dense,
    dense_or_none,
    is_costly,
    require_own_values,
    require_type,
    trial_without_rows,
    without_rows,
)
from moefuse._native import follow_torch_threads, lib
from moefuse._ops import define_op, forbid_backward, history_of, is_direct
from moefuse._torch_internals import is_recording, is_tracing, is_wrapper, register_container

_MAX_RANK = 4  # Of the library's tensors.
_TENSORS = ("bias", "table", "weight", "logit_bias")
_ROUTES_PARTS = ("_ids", "_weights", "_history")


def _copy_bits(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.view(dtype).clone()


_copy_bits_op = define_op(
    "_copy_bits(Tensor tensor, ScalarType dtype) -> Tensor", _copy_bits, _copy_bits
)


def _same_bits(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Neither jit.trace nor vmap can take a view in another dtype."""
    return _copy_bits_op(tensor, dtype) if is_recording() else tensor.view(dtype)


class Routes:
    """Global expert ids [T, k] (int32 or int64, -1 for an empty slot) and final weights [T, k]."""

    _history: torch.Tensor | None = None  # Of packed weights: see history_of.

    def __init__(self, ids: torch.Tensor, weights: torch.Tensor) -> None:
        require_type("ids", ids, torch.Tensor)
        require_type("weights", weights, torch.Tensor)
        self._ids = ids
        self._weights: torch.Tensor | None = weights  # None: _ids is the packed form.

    @classmethod
    def from_packed(cls, packed: torch.Tensor) -> "Routes":
        """Wraps, without copying, int32 [T, k] of ids (high half) and BF16 weights (low half)."""
        require_type("packed", packed, torch.Tensor)
        if packed.dtype != torch.int32:
            raise TypeError(f"packed has dtype {packed.dtype}; expected torch.int32")
        routes = cls(packed, packed)
        routes._weights = None
        return routes

    @property
    def ids(self) -> torch.Tensor:
        return self._ids >> 16 if self._weights is None else self._ids

    @property
    def weights(self) -> torch.Tensor:
        if self._weights is None:
            weights = _same_bits(self._ids.to(torch.int16), torch.bfloat16)
            return weights if self._history is None else forbid_backward(weights, self._history)
        return self._weights

    def packed(self) -> torch.Tensor:
        """The packed form, which rounds the weights to BF16.

        An id that 16 bits cannot hold becomes -32768, so that it stays outside every layer.
        """
        ids, weights = self._ids, self._weights
        if weights is None:
            return ids
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"ids has dtype {ids.dtype}; expected torch.int32 or torch.int64")
        if weights.dtype not in (torch.float32, torch.bfloat16):
            raise TypeError(
                f"weights has dtype {weights.dtype}; expected torch.float32 or torch.bfloat16"
            )
        if weights.shape != ids.shape:
            raise ValueError(
                f"weights has shape {list(weights.shape)}, but ids has {list(ids.shape)}"
            )
        if weights.device != ids.device:
            raise ValueError(f"weights is on {weights.device}, but ids is on {ids.device}")
        ids = ids.masked_fill((ids < -MAX_EXPERTS) | (ids >= MAX_EXPERTS), -MAX_EXPERTS)
        bits = _same_bits(weights.to(torch.bfloat16), torch.int16).to(torch.int32)
        return ids.to(torch.int32) << 16 | bits & 0xFFFF

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter((self.ids, self.weights))

    def __repr__(self) -> str:
        return f"Routes(ids={self.ids}, weights={self.weights})"


@dataclass(frozen=True, eq=False)
class Router:
    """Turns logits into routes. An option is either obeyed or refused, never ignored.

    `bias` [E] affects the choice and not the weight. `n_group` and `topk_group` are deepseek_v3's.
    `scale` multiplies the final weights, and `renormalize` overrides whether they sum to one before
    that. `table` [vocabulary, top_k] gives hash routing the experts of each token id.

    With `weight` [E, K] and an optional `logit_bias` [E], a layer computes the logits itself.
    """

    method: str
    top_k: int
    _: KW_ONLY
    bias: torch.Tensor | None = None
    n_group: int | None = None
    topk_group: int | None = None
    scale: float | None = None
    renormalize: bool | None = None
    table: torch.Tensor | None = None
    weight: torch.Tensor | None = None
    logit_bias: torch.Tensor | None = None

    def __post_init__(self) -> None:
        require_type("method", self.method, str)
        require_type("scale", self.scale, numbers.Real, optional=True)
        require_type("renormalize", self.renormalize, bool, optional=True)
        for name in _TENSORS:
            require_type(name, getattr(self, name), torch.Tensor, optional=True)
        tensors = self._tensors().values()
        if not is_tracing() and not any(map(is_wrapper, tensors)):  # Or else the operator does.
            lib.validate_router(router_to_native(self))

    def _tensors(self) -> dict[str, Any]:
        return {name: each for name in _TENSORS if (each := getattr(self, name)) is not None}

    def to(self, device: torch.device | str | int) -> "Router":
        """The same router, with its tensors on `device`."""
        target = torch.device(device)
        return replace(self, **{name: each.to(target) for name, each in self._tensors().items()})

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        """FP32 [..., E]: x @ weight.T + logit_bias as a layer computes it: nothing narrowed."""
        require_type("x", x, torch.Tensor)
        if self.weight is None:
            raise ValueError("the router has no weight to compute logits with")
        run = _run_logits if is_direct((x, self.weight, self.logit_bias)) else _logits
        return run(x, self.weight, self.logit_bias)

    def __call__(
        self, logits: torch.Tensor, input_ids: torch.Tensor | None = None, *, packed: bool = False
    ) -> Routes:
        """Routes logits [..., E] to int32 ids and FP32 weights [..., top_k], best expert first.

        Hash routing also takes the tokens' vocabulary ids [...]. With `packed`, the routes are
        written in the packed form, whose weights are BF16.
        """
        require_type("logits", logits, torch.Tensor)
        require_type("input_ids", input_ids, torch.Tensor, optional=True)
        bias = self.bias
        if bias is not None and bias.requires_grad:
            bias = bias.detach()  # It only affects the choice, which has no derivative.
        if is_direct((logits, input_ids, bias, self.table)):
            return self._run(logits, input_ids, packed)
        scale = None if self.scale is None else float(self.scale)
        options = (bias, self.n_group, self.topk_group, scale, self.renormalize, self.table)
        routes = Routes(*_route(logits, input_ids, self.method, self.top_k, *options))
        if not packed:
            return routes
        result = Routes.from_packed(routes.packed())
        result._history = history_of(logits)
        return result

    def _run(self, logits: torch.Tensor, input_ids: torch.Tensor | None, packed: bool) -> Routes:
        costly = is_costly(logits) or is_costly(input_ids)
        leading = logits.shape[:-1]
        if (
            input_ids is not None
            and (costly or logits.ndim > _MAX_RANK)
            and input_ids.shape != leading
        ):
            raise ValueError(
                f"input_ids has shape {list(input_ids.shape)}; it must be {list(leading)}"
            )
        if costly:
            empty = without_rows("logits", logits)
            empty_ids = None if input_ids is None else input_ids.new_empty(empty.shape[:-1])
            with trial_without_rows("logits", logits.shape):
                self._run(empty, empty_ids, packed)
        if logits.ndim > _MAX_RANK:
            flat_ids = None if input_ids is None else input_ids.flatten()
            flat = self._run(logits.flatten(0, -2), flat_ids, packed)
            if packed:
                return Routes.from_packed(flat.packed().unflatten(0, leading))
            return Routes(flat.ids.unflatten(0, leading), flat.weights.unflatten(0, leading))
        ids = torch.empty((*leading, self.top_k), dtype=torch.int32, device=logits.device)
        weights = None if packed else torch.empty_like(ids, dtype=torch.float32)
        fields = router_to_native(self)
        follow_torch_threads()
        try:
            lib.route_logits(dense(logits), fields, ids, weights, dense_or_none(input_ids))
        except (RuntimeError, BufferError):
            check_readable(logits=logits, input_ids=input_ids)
            raise
        return Routes.from_packed(ids) if weights is None else Routes(ids, weights)


def router_to_native(router: Router) -> list[Any]:
    """What the binding's to_router() reads. It may hold dense copies, so keep it alive."""
    bias, table, weight = router.bias, router.table, router.weight
    for name, tensor in router._tensors().items():
        require_own_values(name, tensor)
        if name != "table" and is_costly(tensor):
            entry = "contiguous row" if name == "weight" else "value"
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; it must have one {entry} for each expert"
            )
    if table is not None and is_costly(table):
        with trial_without_rows("table", table.shape):
            replace(router, table=without_rows("table", table))
    return [
        router.method,
        router.top_k,
        dense_or_none(bias),
        router.n_group,
        router.topk_group,
        None if router.scale is None else float(router.scale),
        router.renormalize,
        dense_or_none(table),
        None if weight is None else dense(weight),
        dense_or_none(router.logit_bias),
    ]


def routes_to_native(routes: Routes) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The ids and weights as they are stored: the packed form has no weights."""
    if routes._history is not None:
        return routes.ids, routes.weights
    return routes._ids, routes._weights


def _routes_from(tensors: dict[str, Any], _: None) -> Routes:
    routes = object.__new__(Routes)  # torch also puts other things in the tensors' places.
    for name in _ROUTES_PARTS:
        setattr(routes, name, tensors.get(name))
    return routes


def _parts_of(routes: Routes) -> tuple[dict[str, Any], None]:
    parts = {name: getattr(routes, name) for name in _ROUTES_PARTS}
    return {name: part for name, part in parts.items() if part is not None}, None


register_container(Routes, _parts_of, _routes_from)


def _run_route(
    logits: torch.Tensor, input_ids: torch.Tensor | None, method: str, top_k: int, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    names = ("bias", "n_group", "topk_group", "scale", "renormalize", "table")
    router = Router(method, top_k, **dict(zip(names, rest, strict=True)))
    routes = router._run(logits, input_ids, packed=False)
    return routes.ids, routes.weights


def _fake_route(
    logits: torch.Tensor, input_ids: torch.Tensor | None, method: str, top_k: int, *rest: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


_route = define_op(
    "route(Tensor logits, Tensor? input_ids, str method, int top_k, Tensor? bias, int? n_group, "
    "int? topk_group, float? scale, bool? renormalize, Tensor? table) -> (Tensor, Tensor)",
    _run_route,
    _fake_route,
)


def _fake_logits(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], len(weight)), dtype=torch.float32)


def _run_logits(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    check_readable(x=x)
    if is_costly(x):
        with trial_without_rows("x", x.shape):
            _run_logits(without_rows("x", x), weight, bias)
    fields = router_to_native(Router("topk", 1, weight=weight, logit_bias=bias))
    out = _fake_logits(x, weight, bias)
    follow_torch_threads()
    lib.compute_router_logits(out, fields, dense(x))
    return out


_logits = define_op(
    "_router_logits(Tensor x, Tensor weight, Tensor? bias) -> Tensor", _run_logits, _fake_logits
)
