"""One call of a layer: straight into the library, or as an operator that torch can record.

An operator cannot take a Python object, so it takes a number that names a Runner.
"""

import itertools
import math
import secrets
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like, is_grad_enabled

from moefuse._arguments import (
    check_readable,
    dense,
    is_costly,
    is_dense,
    require_type,
    trial_without_rows,
)
from moefuse._native import follow_torch_threads, lib
from moefuse._ops import TRAINABLE, define_op, forbid_backward, is_direct
from moefuse._quantized import (
    OPERANDS,
    QuantizedTensor,
    emptied,
    from_operands,
    tensors_of,
    to_native,
    to_operands,
)
from moefuse._torch_internals import count_write, is_recording, is_tracing

_run = lib.layer_run
_runners: "weakref.WeakValueDictionary[int, Runner]" = weakref.WeakValueDictionary()
_op_ids = itertools.count()
_NO_PAIRS = (None, None)
_MAX_RANK = 3  # Of an x that the library gets unflattened.

Input = Tensor | QuantizedTensor
# Logits, input ids, expert ids, their weights and the router's input. Ids without weights are
# packed routes. Without logits or ids, the layer's router computes the logits.
Routing = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None, Tensor | None]
NO_ROUTING: Routing = (None, None, None, None, None)
_ROUTING_NAMES = ("routing", "input_ids", "routing", "routes.weights", "router_input")
Adapting = tuple[Tensor | None, Tensor | None, Tensor | None]
ADAPTING_NAMES = ("adapter_ids", "w1_delta", "h_out")
NO_ADAPTING: Adapting = (None, None, None)


class ExpertOutputs(NamedTuple):
    """A call without its last sum. A token has K = top_k + shared_experts slots, and one more
    for a SharedExpert.

    Token t's result is the sum, over its slots k whose row is not -1, of
    `weights[t, k] * outputs[rows[t * K + k]]`. Rows of `outputs` that nothing names are garbage.
    """

    outputs: Tensor  # BF16 [T * K, H]
    weights: Tensor  # FP32 [T, K]
    rows: Tensor  # int32 [T * K]


def _token_shapes(x: Input, routing: Routing) -> list[torch.Size]:
    logits, input_ids, *rest = routing
    shapes = [part.shape[:-1] for part in (x, logits, *rest) if part is not None]
    return shapes if input_ids is None else [*shapes, input_ids.shape]


def _refuse_token_shapes(x: Input, routing: Routing) -> None:
    given = zip(_ROUTING_NAMES, routing, strict=True)
    shapes = (f"{name} {list(part.shape)}" for name, part in given if part is not None)
    raise ValueError(
        f"x has shape {list(x.shape)}, {', '.join(shapes)}; "
        "their leading dimensions must be equal, or flattened to one"
    )


def _check_token_shapes(x: Input, routing: Routing) -> None:
    """The library only counts rows, so it would pair [2, 3] tokens with the routes of [3, 2]."""
    shapes = _token_shapes(x, routing)
    if shapes.count(shapes[0]) < len(shapes) and len({s for s in shapes if len(s) > 1}) > 1:
        _refuse_token_shapes(x, routing)


def _dense_adapting(x: Input, routing: Routing, adapting: Adapting) -> Adapting:
    ids, delta, h_out = adapting
    for name, part, tail in zip(ADAPTING_NAMES, adapting, (0, 2, 2), strict=True):
        if part is not None and part.ndim - tail > 1:
            tokens = part.shape[: part.ndim - tail]
            if any(len(each) > 1 and each != tokens for each in _token_shapes(x, routing)):
                raise ValueError(
                    f"x has shape {list(x.shape)}, {name} {list(part.shape)}; their leading "
                    "dimensions must be equal, and the routing's too, or flattened to one"
                )
    if h_out is not None:
        count_write((h_out,))
    return None if ids is None else ids.contiguous(), None if delta is None else dense(delta), h_out


class Runner:
    """Calls one layer of the library, for as long as the MoE that owns it lives."""

    def __init__(
        self,
        handle: Any,
        device: torch.device,
        info: dict[str, Any],
        top_k: int,
        routed_only: bool = False,
    ) -> None:
        self.is_trainable = False  # Whether the weights require grad.
        self.handle = handle
        self._device = device
        self._top_k = top_k
        self._hidden = int(info["hidden"])
        self._routed_only = routed_only
        self._shared_experts = info["shared_experts"] + (
            info["has_shared_expert"] and not routed_only
        )
        # op_id repeats from run to run, so that torch.compile's cache hits. A graph that can be
        # saved gets the other number, which names no layer of another process.
        self.op_id = next(_op_ids)
        self._unique_id = 2**52 + secrets.randbits(52)
        _runners[self.op_id] = _runners[self._unique_id] = self

    def graph_id(self) -> int:
        """What an operator is given."""
        return self._unique_id if is_recording() else self.op_id

    def call_block(self, x: Input) -> Any:
        """`call` with nothing but x. A decode step makes one for each layer, so it is kept flat."""
        if (
            type(x) is not Tensor
            or is_tracing()
            or (is_grad_enabled() and (self.is_trainable or x.requires_grad))
            or not is_dense(x)
            or x.ndim > _MAX_RANK
        ):
            return self.call(x, NO_ROUTING, None, None, True)
        out = empty_like(x)
        follow_torch_threads()
        try:
            # fmt: off
            _run(self.handle, out, None, x, None, None, None, None, None, None, None,
                 self._routed_only, None, None, None)
            # fmt: on
        except (RuntimeError, BufferError):
            check_readable(x=x)
            raise
        return out

    def call(
        self,
        x: Input,
        routing: Routing,
        out: Any,
        workspace: Any,
        finalize: bool,
        adapting: Adapting = NO_ADAPTING,
    ) -> Tensor | ExpertOutputs:
        parts = (x,) if type(x) is Tensor else tensors_of(x, "x")
        if is_direct((*parts, *routing, out, workspace, *adapting)):
            result = self.run(x, routing, out, workspace, finalize, _NO_PAIRS, adapting)
        else:
            result = self._dispatch(x, routing, out, workspace, finalize, adapting)
        if self.is_trainable and is_grad_enabled() and not is_recording():
            y = result if isinstance(result, Tensor) else result.outputs
            y.copy_(forbid_backward(y, TRAINABLE))
        return result

    def run(
        self,
        x: Input,
        routing: Routing,
        out: Any = None,
        workspace: Any = None,
        finalize: bool = True,
        pairs: tuple[Any, ...] = _NO_PAIRS,
        adapting: Adapting = NO_ADAPTING,
    ) -> Any:
        """A decode step runs this once for each layer, so it is kept flat."""
        logits, input_ids, ids, weights, router_input = routing
        choices = ids if logits is None else logits
        shape = x.shape
        if routing is not NO_ROUTING and (len(shape) > 2 or choices is None or choices.ndim > 2):
            _check_token_shapes(x, routing)
        if adapting is not NO_ADAPTING:
            adapting = _dense_adapting(x, routing, adapting)
        native_x: Any = x
        if not (
            isinstance(x, Tensor)
            and is_dense(x)
            and (choices is None or choices.is_contiguous())
            and (weights is None or weights.is_contiguous())
            and input_ids is None
            and (router_input is None or is_dense(router_input))
        ):
            self._check_before_copying(x, routing, out, workspace, finalize)
            logits, input_ids, ids, weights = (
                None if part is None else part.contiguous() for part in routing[:4]
            )
            router_input = None if router_input is None else dense(router_input)
            native_x = to_native(x)
        if len(shape) > _MAX_RANK and isinstance(x, Tensor):
            native_x = native_x.flatten(0, -2)
        if out is None and finalize and native_x is x:
            out = empty_like(x)
        else:
            if pairs is _NO_PAIRS and not (finalize and type(out) is Tensor and out.shape == shape):
                out, pairs = self._results(x, ids, out, finalize)
            count_write((out,))

        follow_torch_threads()
        try:
            # fmt: off
            _run(self.handle, out, workspace, native_x, logits, input_ids, ids, weights,
                 router_input, *pairs, self._routed_only, *adapting)
            # fmt: on
        except (RuntimeError, BufferError):
            buffers = {"out": out, "workspace": workspace, "router_input": router_input}
            buffers |= zip(ADAPTING_NAMES, adapting, strict=True)
            check_readable(x=x, routing=choices, weights=weights, input_ids=input_ids, **buffers)
            raise
        return out if finalize else ExpertOutputs(out, *pairs)

    def _pair_shape(self, x: Input, ids: Tensor | None) -> tuple[int, int]:
        top_k = ids.shape[-1] if ids is not None and ids.ndim else self._top_k
        return math.prod(x.shape[:-1]), top_k + self._shared_experts

    def _checked_shape(self, x: Input, ids: Tensor | None, out: Any, finalize: bool) -> Any:
        """The shape of the result, which `out` must have if it is given."""
        shape = x.shape if finalize else (math.prod(self._pair_shape(x, ids)), self._hidden)
        if out is not None and not isinstance(out, Tensor):
            raise TypeError(f"out must be a tensor, got {type(out).__name__}")
        if out is not None and out.shape != shape:
            raise ValueError(f"out has shape {list(out.shape)}; it must be {list(shape)}")
        return shape

    def _results(
        self, x: Input, ids: Tensor | None, out: Any, finalize: bool
    ) -> tuple[Tensor, tuple[Any, ...]]:
        """`out`, and the pairs' weights and rows, for the call to fill."""
        shape, device = self._checked_shape(x, ids, out, finalize), self._device
        if out is None:
            dtype = x.dtype if finalize and isinstance(x, Tensor) else torch.bfloat16
            out = torch.empty(shape, dtype=dtype, device=device)
        if finalize:
            return out, _NO_PAIRS
        weights = torch.empty(self._pair_shape(x, ids), dtype=torch.float32, device=device)
        return out, (weights, torch.empty(shape[0], dtype=torch.int32, device=device))

    def _check_before_copying(
        self, x: Input, routing: Routing, out: Any, workspace: Any, finalize: bool
    ) -> None:
        """Lets the library judge the same call without its tokens."""
        if not any(map(is_costly, (*tensors_of(x, "x"), *routing))):
            return
        if len({each.numel() for each in _token_shapes(x, routing)}) > 1:
            _refuse_token_shapes(x, routing)
        self._checked_shape(x, routing[2], out, finalize)
        empty_x = emptied("x", x)
        empty_routing: Any = tuple(
            None
            if part is None
            else part.new_empty((0,) if name == "input_ids" else (0, *part.shape[-1:]))
            for name, part in zip(_ROUTING_NAMES, routing, strict=True)
        )
        if out is not None:
            out = out.new_empty(self._checked_shape(empty_x, routing[2], None, finalize))
        with trial_without_rows("x", x.shape):
            self.run(empty_x, empty_routing, out, workspace, finalize)

    def _dispatch(
        self,
        x: Input,
        routing: Routing,
        out: Any,
        workspace: Any,
        finalize: bool,
        adapting: Adapting,
    ) -> Tensor | ExpertOutputs:
        require_type("workspace", workspace, Tensor, optional=True)
        layer = self.graph_id()
        logits, input_ids, ids, weights, router_input = routing
        is_plain = all(each is None for each in (out, workspace, *adapting))
        if isinstance(x, Tensor) and finalize and is_plain:
            if logits is None and ids is None:
                return _moe_block(layer, x, router_input, input_ids)
            if router_input is None and logits is None:
                return _moe(layer, x, ids, weights, input_ids)
            if router_input is None and logits is not None and logits.is_floating_point():
                # `moe` would take other logits for packed routes.
                return _moe(layer, x, logits, None, input_ids)
        out, pairs = self._results(x, ids, out, finalize)
        _moe_into(layer, out, workspace, *pairs, *routing, *adapting, *to_operands(x))
        return out if finalize else ExpertOutputs(out, *pairs)


def runner_of(layer: int) -> Runner:
    runner = _runners.get(layer)
    if runner is None:
        raise ValueError(
            f"layer is {layer}, which is not the op_id of a living MoE; a graph runs only in the "
            "process that traced it, and while its layers live"
        )
    return runner


def _run_moe(
    layer: int,
    x: Tensor,
    routing: Tensor,
    weights: Tensor | None = None,
    input_ids: Tensor | None = None,
    *buffers: Any,
) -> Tensor:
    if weights is None and routing.is_floating_point():
        return runner_of(layer).run(x, (routing, input_ids, None, None, None), *buffers)
    return runner_of(layer).run(x, (None, input_ids, routing, weights, None), *buffers)


def _run_moe_block(
    layer: int, x: Tensor, router_input: Tensor | None, input_ids: Tensor | None
) -> Tensor:
    return runner_of(layer).run(x, (None, input_ids, None, None, router_input))


def _run_moe_out(*arguments: Any) -> None:
    _run_moe(*arguments)


def _run_moe_into(layer: int, out: Tensor, workspace: Tensor | None, *rest: Any) -> None:
    finalize = rest[0] is None
    pairs = _NO_PAIRS if finalize else rest[:2]
    x = from_operands(*rest[10:])
    runner_of(layer).run(x, rest[2:7], out, workspace, finalize, pairs, rest[7:10])


_moe = define_op(
    "moe(int layer, Tensor x, Tensor routing, Tensor? weights=None, Tensor? input_ids=None) "
    "-> Tensor",
    _run_moe,
    lambda layer, x, *rest: x.new_empty(x.shape),
)
_moe_block = define_op(
    "_moe_block(int layer, Tensor x, Tensor? router_input, Tensor? input_ids) -> Tensor",
    _run_moe_block,
    lambda layer, x, *rest: x.new_empty(x.shape),
)
define_op(
    "moe_out(int layer, Tensor x, Tensor routing, Tensor? weights, Tensor? input_ids, "
    "Tensor(a!) out, Tensor(b!)? workspace) -> ()",
    _run_moe_out,
    lambda *arguments: None,
    written=(5,),
)
_moe_into = define_op(
    "_moe_into(int layer, Tensor(a!) out, Tensor(b!)? workspace, Tensor(c!)? pair_weights, "
    "Tensor(d!)? pair_rows, Tensor? logits, Tensor? input_ids, Tensor? ids, Tensor? weights, "
    "Tensor? router_input, Tensor? adapter_ids, Tensor? w1_delta, Tensor(e!)? h_out, "
    f"{OPERANDS}) -> ()",
    _run_moe_into,
    lambda *arguments: None,
    written=(1, 3, 12),
)
