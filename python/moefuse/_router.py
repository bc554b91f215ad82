"""Choosing each token's experts."""

import numbers
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from moefuse._arguments import MAX_EXPERTS, check_readable, dense, dense_or_none, require_type
from moefuse._native import lib
from moefuse._ops import is_tracing, route

_MAX_RANK = 4  # Of the library's tensors.


class Routes:
    """Global expert ids [T, k] (int32 or int64, -1 for an empty slot) and final weights [T, k]."""

    __slots__ = ("_ids", "_weights")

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
            return self._ids.to(torch.int16).view(torch.bfloat16)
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
        bits = weights.to(torch.bfloat16).view(torch.int16).to(torch.int32)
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

    def __post_init__(self) -> None:
        require_type("method", self.method, str)
        require_type("scale", self.scale, numbers.Real, optional=True)
        require_type("renormalize", self.renormalize, bool, optional=True)
        require_type("bias", self.bias, torch.Tensor, optional=True)
        require_type("table", self.table, torch.Tensor, optional=True)
        lib.validate_router(router_to_native(self))

    def to(self, device: torch.device | str | int) -> "Router":
        """The same router, with its bias and table on `device`."""
        bias, table = (
            None if tensor is None else tensor.to(torch.device(device))
            for tensor in (self.bias, self.table)
        )
        return replace(self, bias=bias, table=table)

    def __call__(
        self, logits: torch.Tensor, input_ids: torch.Tensor | None = None, *, packed: bool = False
    ) -> Routes:
        """Routes logits [..., E] to int32 ids and FP32 weights [..., top_k], best expert first.

        Hash routing also takes the tokens' vocabulary ids [...]. With `packed`, the routes are
        written in the packed form, whose weights are BF16.
        """
        require_type("logits", logits, torch.Tensor)
        require_type("input_ids", input_ids, torch.Tensor, optional=True)
        if is_tracing():
            options = (self.bias, self.n_group, self.topk_group, self.scale, self.renormalize)
            routes = Routes(
                *route(logits, input_ids, self.method, self.top_k, *options, self.table)
            )
            return Routes.from_packed(routes.packed()) if packed else routes
        if logits.ndim > _MAX_RANK:
            leading = logits.shape[:-1]
            if input_ids is not None:
                if input_ids.shape != leading:
                    raise ValueError(
                        f"input_ids has shape {list(input_ids.shape)}; it must be {list(leading)}"
                    )
                input_ids = input_ids.flatten()
            flat = self(logits.flatten(0, -2), input_ids, packed=packed)
            if packed:
                return Routes.from_packed(flat.packed().unflatten(0, leading))
            return Routes(flat.ids.unflatten(0, leading), flat.weights.unflatten(0, leading))
        ids = torch.empty((*logits.shape[:-1], self.top_k), dtype=torch.int32, device=logits.device)
        weights = None if packed else torch.empty_like(ids, dtype=torch.float32)
        fields = router_to_native(self)
        try:
            lib.route_logits(dense(logits), fields, ids, weights, dense_or_none(input_ids))
        except (RuntimeError, BufferError):
            check_readable(logits=logits, input_ids=input_ids)
            raise
        return Routes.from_packed(ids) if weights is None else Routes(ids, weights)


def router_to_native(router: Router) -> list[Any]:
    """What the binding's to_router() reads. It may hold dense copies, so keep it alive."""
    return [
        router.method,
        router.top_k,
        dense_or_none(router.bias),
        router.n_group,
        router.topk_group,
        None if router.scale is None else float(router.scale),
        router.renormalize,
        dense_or_none(router.table),
    ]


def routes_to_native(routes: Routes) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The ids and weights as they are stored: the packed form has no weights."""
    return routes._ids, routes._weights
