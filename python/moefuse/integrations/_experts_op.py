"""An operator that runs experts straight from a model's parameters.

A parameter can change without a trace, as in `weight.data += delta`, and can be offloaded after any
call. So every call reads the parameters anew, and nothing here keeps their memory alive.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.weak import WeakIdKeyDictionary

from moefuse._activation import Activation
from moefuse._layer import MoE
from moefuse._ops import define_op
from moefuse._router import Routes

# The activation's name, alpha, beta and limit, and whether gate and up are interleaved.
_Form = tuple[str, float | None, float | None, float | None, bool]
_ALIGNMENT = 16
_BIAS_COLUMNS = 64
_FEW_ROWS = 3  # Packing an expert takes about as long as multiplying this many in place.


def _build(form: _Form, **arguments: Any) -> MoE:
    *activation, interleaved = form
    return MoE(
        activation=Activation(*activation),  # type: ignore[arg-type]
        gate_up="interleaved" if interleaved else "gate_first",
        **arguments,
    )


def _is_readable(weight: torch.Tensor) -> bool:
    aligned = weight.data_ptr() % _ALIGNMENT == 0
    return weight.dtype == torch.bfloat16 and weight.is_contiguous() and aligned


def _run_packing(x: torch.Tensor, routes: Routes, form: _Form, **tensors: Any) -> torch.Tensor:
    """For back ends that pack: each chosen expert in turn goes through a layer of one expert.

    Those with too few rows to repay that are multiplied where they are, if they can be read there.
    """
    experts, layer = len(tensors["w1"]), None
    x = x.float()
    y = x.new_zeros(x.shape)
    chosen, places, rows = routes.ids.unique(return_inverse=True, return_counts=True)
    for expert in chosen.tolist():
        if not -1 <= expert <= experts:
            raise ValueError(f"top_k_index holds {expert}, but there are {experts} experts")
    is_readable = _is_readable(tensors["w1"]) and _is_readable(tensors["w2"])
    in_place = rows <= _FEW_ROWS * is_readable
    if in_place.any():
        whole = _build(form, **tensors, num_experts=experts + 1, backend="_in_place")
        whole(x, Routes(routes.ids.where(in_place[places], -1), routes.weights), out=y)
    for expert in chosen[~in_place].tolist():
        if expert in (-1, experts):
            continue
        one = {name: each[expert, None] for name, each in tensors.items() if each is not None}
        one |= {name: one[name].bfloat16().contiguous() for name in ("w1", "w2")}
        if layer is None or layer._pinned:  # Loading would overwrite what it borrows.
            layer = _build(form, **one)
        else:
            layer.load_weights(**one)
        tokens, slots = torch.where(routes.ids == expert)
        alone = Routes(torch.zeros_like(tokens)[:, None], routes.weights[tokens, slots, None])
        y.index_add_(0, tokens, layer(x[tokens], alone))
    return y


class _InPlace:
    """For back ends that read BF16 weights in place. A call can be captured in a CUDA graph.

    Any other weights go through a copy, whose chosen experts each call writes again. The layer
    would keep its own copy of a bias, so W1's becomes a further column, which meets a 1 in x.
    """

    def __init__(self, form: _Form, w1: torch.Tensor, w2: torch.Tensor, biased: bool) -> None:
        self._padding = _BIAS_COLUMNS * biased
        self._copies = None
        if biased or not all(map(_is_readable, (w1, w2))):
            (experts, rows, hidden), width = w1.shape, w2.shape[2]
            with torch.inference_mode(False):  # Later calls may write to them outside it.
                w1 = w1.new_zeros(experts, rows, hidden + self._padding, dtype=torch.bfloat16)
                w2 = w1.new_zeros(experts, hidden + self._padding, width)
            self._copies = w1, w2
        # transformers gives another rank's slots the next id.
        self._layer = _build(form, w1=w1, w2=w2, num_experts=len(w1) + 1)
        self._layer._pinned.clear()  # It runs only for tensors that are at these addresses.

    def run(
        self, x: torch.Tensor, routes: Routes, w1: Any, w2: Any, w1_bias: Any, w2_bias: Any
    ) -> torch.Tensor:
        if self._copies is None:
            return self._layer(x, routes)
        experts, _, hidden = w1.shape
        ids = routes.ids.long().clamp(0, experts - 1)
        chosen = ids.flatten() if ids.numel() < experts else slice(None)
        self._copies[0][chosen, :, :hidden] = w1[chosen].bfloat16()
        self._copies[1][chosen, :hidden] = w2[chosen].bfloat16()
        if not self._padding:
            return self._layer(x, routes)
        self._copies[0][:, :, hidden] = w1_bias
        y = self._layer(F.pad(x, (0, self._padding), value=1), routes)[:, :hidden]
        weights = routes.weights.float().masked_fill(ids != routes.ids, 0)
        shares = weights.new_zeros(len(x), experts).scatter_add_(1, ids, weights)
        with torch.autocast(x.device.type, enabled=False):
            return y + shares @ w2_bias.float()


# From W1's storage, and then its address there, to a description of the weights and their layer.
_layers = WeakIdKeyDictionary()


def _run_in_place(x: torch.Tensor, routes: Routes, form: _Form, **tensors: Any) -> torch.Tensor:
    w1, w2, biased = tensors["w1"], tensors["w2"], tensors["w1_bias"] is not None
    key = (form, biased, *((w.data_ptr(), w.shape, w.stride(), w.dtype) for w in (w1, w2)))
    known = _layers.setdefault(w1.untyped_storage(), {})
    entry = known.get(w1.data_ptr())
    if entry is None or entry[0] != key:
        entry = known[w1.data_ptr()] = key, _InPlace(form, w1, w2, biased)
    return entry[1].run(x, routes, **tensors)


_RUNNERS = {"cpu": _run_packing, "cuda": _run_in_place}


def _run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *rest: Any) -> torch.Tensor:
    w1, w2, w1_bias, w2_bias = (None if each is None else each.detach() for each in rest[:4])
    *activation, transposed, interleaved = rest[4:]
    if any(each is not None and each.device != x.device for each in rest[:4]):
        devices = ", ".join({str(each.device) for each in rest[:4] if each is not None})
        raise ValueError(f"x is on {x.device}, but the experts are on {devices}")
    if x.device.type not in _RUNNERS:
        raise NotImplementedError(f"x is on {x.device}; moefuse runs on cpu and cuda")
    if transposed:
        w1, w2 = w1.mT, w2.mT  # type: ignore[union-attr]
    weights = weights.float() if weights.dtype == torch.float16 else weights
    routes = Routes(ids.flatten(0, -2), weights.detach().flatten(0, -2))
    tensors = {"w1": w1, "w2": w2, "w1_bias": w1_bias, "w2_bias": w2_bias}
    form: Any = (*activation, interleaved)
    y = _RUNNERS[x.device.type](x.detach().flatten(0, -2), routes, form, **tensors)
    return y.to(x.dtype).contiguous().view(x.shape)


experts_op = define_op(
    "transformers_experts(Tensor x, Tensor ids, Tensor weights, Tensor w1, Tensor w2, "
    "Tensor? w1_bias, Tensor? w2_bias, str activation, float? alpha, float? beta, float? limit, "
    "bool transposed, bool interleaved) -> Tensor",
    _run,
    lambda x, *rest: x.new_empty(x.shape),
)
