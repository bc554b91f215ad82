"""The router, and a layer's arguments taken apart, in FP64 torch and without the library.

`arguments` are MoE's own, as a dictionary.
"""

import math
import os
from collections.abc import Callable
from typing import Any

import torch

import moefuse as mf
from moefuse._plain import decode

Arguments = dict[str, Any]


def rounds_on_decoding(weights: Any) -> bool:
    """Whether BF16 cannot hold a code times its block's scale."""
    return getattr(weights, "format", None) in ("fp8_block", "mxint4", "int4")


def cpu_backend_of(arguments: Arguments) -> str:
    """The back end that the layer has on a CPU."""
    backends = mf.backends("cpu")
    name = arguments.get("backend") or os.environ.get("MOEFUSE_BACKEND")
    return str(name if name in backends else backends[0])


def activation_of(arguments: Arguments) -> mf.Activation:
    activation = arguments.get("activation", "swiglu")
    return mf.Activation(activation) if isinstance(activation, str) else activation


def halves(
    arguments: Arguments, gated: bool, rows: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gate's and up's among rows that are in the layer's order."""
    order = arguments.get("gate_up", "gate_first")
    if not gated:
        return rows, rows
    if order == "interleaved":
        return rows[0::2], rows[1::2]
    first, second = rows.chunk(2)
    return (first, second) if order == "gate_first" else (second, first)


def gate_and_up(
    arguments: Arguments, gated: bool, expert: int, decode: Callable[..., torch.Tensor] = decode
) -> list[tuple[torch.Tensor, Any]]:
    """The matrix and bias of the gate and then of up. Without gating they are the same."""
    w1, bias = arguments["w1"], arguments.get("w1_bias")
    if type(w1) is tuple:
        matrices = tuple(decode(w, expert) for w in w1)
    else:
        matrices = halves(arguments, gated, decode(w1, expert))
    biases = (0, 0) if bias is None else halves(arguments, gated, bias[expert].double())
    return list(zip(matrices, biases, strict=True))


def local_slots(arguments: Arguments, routes: mf.Routes) -> tuple[torch.Tensor, torch.Tensor]:
    """Each slot's stored expert (-1 for none) and weight, with the shared experts' appended."""
    shared = arguments.get("shared_experts", 0)
    routed = arguments["w2"].shape[0] - shared
    ids = routes.ids.long().flatten(0, -2)
    if arguments.get("expert_map") is not None:
        table = torch.as_tensor(arguments["expert_map"], device=ids.device).long()
        local = torch.where((ids >= 0) & (ids < len(table)), table[ids % len(table)], -1)
    else:
        local = ids - arguments.get("expert_offset", 0)
        local = torch.where((local >= 0) & (local < routed), local, -1)
    extra = torch.arange(routed, routed + shared, device=ids.device).expand(len(ids), shared)
    weights = routes.weights.double().flatten(0, -2)
    return torch.cat([local, extra], 1), torch.cat([weights, torch.ones_like(extra)], 1)


def logits_of(router: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits, and how far from them sums in FP32 may lie.

    Each of the K additions, and a few that join partial sums, may cut the last bit off a sum that
    is about as large as the result plus the norm of its terms.
    """
    x, weight = x.double(), router.weight.double()
    bias = x.new_zeros(()) if router.logit_bias is None else router.logit_bias.double()
    sums = x @ weight.T
    sizes = sums.abs() + (x.square() @ weight.square().T).sqrt() + bias.abs()
    return sums + bias, (x.shape[-1] + 64) * 2.0**-23 * sizes


def _best(keys: torch.Tensor, doubts: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """The indices of each row's largest keys, and whether another key could take their place."""
    ids = keys.sort(dim=-1, descending=True, stable=True).indices[..., :count]
    rival = (keys + doubts).scatter(-1, ids, -math.inf).amax(-1)
    lead = (keys - doubts).gather(-1, ids).amin(-1) - rival
    return ids, (lead != 0) & (lead < 2e-6)


def route(
    router: mf.Router,
    logits: torch.Tensor,
    input_ids: torch.Tensor | None = None,
    doubts: torch.Tensor | None = None,
) -> tuple[mf.Routes, torch.Tensor]:
    """The routes, and for each token whether its choice is too close for FP32 to be sure of.

    `doubts` says how far each logit may be off. Softmax aside, no score moves further than that.
    """
    method, logits = router.method, logits.double()
    doubts = torch.zeros_like(logits) if doubts is None else doubts
    if method in ("softmax", "renormalize", "renormalize_naive"):
        scores = logits.softmax(-1)
        doubts = scores * (doubts + doubts.amax(-1, keepdim=True)).expm1()
    elif method in ("sqrt_softplus", "hash"):
        scores = torch.nn.functional.softplus(logits).sqrt()
    else:
        scores = logits if method == "topk" else logits.sigmoid()
    keys = logits if method.startswith("logit_bias") else scores
    keys = keys if router.bias is None else keys + router.bias
    close = torch.zeros_like(keys[..., 0], dtype=torch.bool)
    if router.n_group and router.topk_group:
        groups = keys.unflatten(-1, (router.n_group, -1))
        of_two = 2 * doubts.view_as(groups).amax(-1)
        kept, close = _best(groups.topk(2).values.sum(-1), of_two, router.topk_group)
        mask = torch.full_like(groups[..., 0], -math.inf).scatter(-1, kept, 0)
        keys = (groups + mask[..., None]).flatten(-2)
    ids, last_is_close = _best(keys, doubts, router.top_k)
    if router.table is not None:
        ids = router.table[input_ids].long()
    weights = scores.gather(-1, ids)
    free = method in ("softmax", "llama4", "topk", "sigmoid", "topk_sigmoid", "logit_bias_sigmoid")
    if not free if router.renormalize is None else router.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return mf.Routes(ids.int(), (weights * (router.scale or 1)).float()), close | last_is_close
