"""The steps of the layer in FP64 torch, sharing no code with the library.

`arguments` are MoE's own, as a dictionary.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

import moefuse as mf

Arguments = dict[str, Any]

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
GATED = ["swiglu", "geglu", "geglu_tanh", "swiglu_step", "situ"]
ACTIVATIONS = [*GATED, "relu2", "relu", "gelu", "silu", "identity"]


def decode(weights: Any, expert: int, to_fp8: bool = False) -> torch.Tensor:
    """One expert's matrix. `to_fp8` keeps four bits of each four-bit code times its scale."""
    if isinstance(weights, torch.Tensor):
        return weights[expert].double()
    format, codes = weights.format, weights.data[expert]
    if format in ("nvfp4", "mxfp4", "mxint4", "int4"):
        codes = codes.view(torch.uint8)
        nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
        table = [*range(8), *range(-8, 0)] if "int4" in format else E2M1 + [-v for v in E2M1]
        values = torch.tensor(table, dtype=torch.float64, device=codes.device).take(nibbles)
    else:
        values = codes.float().double()

    def spread(blocks: torch.Tensor) -> torch.Tensor:
        if format != "fp8_block":
            return blocks.repeat_interleave(values.shape[1] // blocks.shape[1], 1)
        rows, columns = (torch.arange(size, device=codes.device) for size in values.shape)
        row, column = weights.block_offset
        return blocks[(rows + row) // 128][:, (columns + column) // 128]

    if weights.zero_point is not None:
        values = values - spread(weights.zero_point[expert].double())
    if format in ("mxfp4", "mxfp8"):
        values = values * spread(torch.exp2(weights.scale[expert].view(torch.uint8).double() - 127))
    elif weights.scale is not None:
        values = values * spread(weights.scale[expert].float().double())
    if to_fp8 and format in ("nvfp4", "mxint4"):
        fraction, exponent = torch.frexp(values)
        values = torch.ldexp((16 * fraction).round() / 16, exponent)
    if weights.tensor_scale is not None:
        values = values * weights.tensor_scale[expert].double()
    return values


def rounds_on_decoding(weights: Any) -> bool:
    """Whether BF16 cannot hold a code times its block's scale."""
    return getattr(weights, "format", None) in ("fp8_block", "mxint4", "int4")


def _to_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _to_e2m1(values: torch.Tensor) -> torch.Tensor:
    size = values.abs().clamp(max=6)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return values.sign() * (size / step).round() * step


def fake_quantize(
    rows: torch.Tensor, act_format: str, static_scale: Any, scaled_like: torch.Tensor | None = None
) -> torch.Tensor:
    """FP32 rows, quantised one FP32 operation at a time and then dequantised to FP64.

    Dynamic scales come from `scaled_like` if that is given.
    """
    if act_format == "bf16":
        return rows.bfloat16().double()

    def constant(value: float) -> torch.Tensor:
        # On a GPU, dividing by a Python number multiplies by its reciprocal.
        return torch.full((), value, dtype=torch.float32, device=rows.device)

    if act_format == "fp8_tensor":
        multiplier = constant(static_scale)
        return _to_e4m3(rows * (1 / multiplier)).double() * multiplier.double()
    columns = rows.shape[-1]
    width = {"fp8_token": columns, "fp8_block": 128, "nvfp4": 16}.get(act_format, 32)

    def in_blocks(values: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(values, (0, -columns % width)).unflatten(-1, (-1, width))

    blocks = in_blocks(rows)
    largest = (blocks if scaled_like is None else in_blocks(scaled_like)).abs().amax(-1, True)
    if act_format == "nvfp4":
        multiplier = constant(static_scale)
        scale = _to_e4m3((1 / multiplier) * (largest * (1 / 6))) * multiplier
        codes = _to_e2m1(blocks * torch.where(scale > 0, 1 / scale, 0))
    elif act_format in ("mxfp8", "mxfp4"):
        top, encode = (448, _to_e4m3) if act_format == "mxfp8" else (6, _to_e2m1)
        fraction, exponent = torch.frexp(largest / constant(top))
        scale = torch.exp2((exponent - (fraction == 0.5).int()).clamp(min=-126).double()).float()
        codes = encode(blocks / scale)
    else:
        scale = (largest / constant(448)).clamp(min=1e-12 if act_format == "fp8_block" else 1e-20)
        codes = _to_e4m3(blocks / scale)
    return (codes.double() * scale.double()).flatten(-2)[..., :columns]


def activation_of(arguments: Arguments) -> mf.Activation:
    activation = arguments.get("activation", "swiglu")
    return mf.Activation(activation) if isinstance(activation, str) else activation


def activate(
    activation: mf.Activation, expert: int | torch.Tensor, gate: torch.Tensor, up: torch.Tensor
) -> torch.Tensor:
    """`expert` is one for all rows, or a column with each row's."""

    def constant(name: str, default: float) -> torch.Tensor:
        value = getattr(activation, name)
        values = torch.as_tensor(default if value is None else value).to(gate).flatten()
        return values[expert % len(values)]

    def gelu(v: torch.Tensor) -> torch.Tensor:
        return v * torch.erfc(-v / math.sqrt(2)) / 2

    def gelu_tanh(v: torch.Tensor) -> torch.Tensor:
        return v * (1 + torch.tanh(math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))) / 2

    name = activation.name
    alpha = constant("alpha", 1.0)
    beta = constant("beta", 1.0 if name == "situ" else 0.0)
    limit = constant("limit", 7.0 if name == "swiglu_step" else math.inf)
    g, u = gate.clamp(max=limit), up.clamp(-limit, limit)
    formulas: dict[str, Callable[[], torch.Tensor]] = {
        "swiglu": lambda: g * torch.sigmoid(alpha * g) * (u + beta),
        "geglu": lambda: gelu(gate) * up,
        "geglu_tanh": lambda: gelu_tanh(gate) * up,
        "swiglu_step": lambda: (gate * gate.sigmoid()).clamp(max=limit) * u,
        "situ": lambda: alpha * torch.tanh(g / alpha) * g.sigmoid() * beta * torch.tanh(u / beta),
        "relu2": lambda: gate.relu() ** 2,
        "relu": gate.relu,
        "gelu": lambda: gelu(gate),
        "silu": lambda: gate * gate.sigmoid(),
        "identity": lambda: gate,
    }
    return formulas[name]()


def gate_and_up(
    arguments: Arguments, gated: bool, expert: int, decode: Callable[..., torch.Tensor] = decode
) -> list[tuple[torch.Tensor, Any]]:
    """The matrix and bias of the gate and then of up. Without gating they are the same."""
    order, w1 = arguments.get("gate_up", "gate_first"), arguments["w1"]

    def halves(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if not gated:
            return rows, rows
        if order == "interleaved":
            return rows[0::2], rows[1::2]
        first, second = rows.chunk(2)
        return (first, second) if order == "gate_first" else (second, first)

    matrices = [decode(w, expert) for w in w1] if type(w1) is tuple else halves(decode(w1, expert))
    bias = arguments.get("w1_bias")
    biases = (0, 0) if bias is None else halves(bias[expert].double())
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


def _best(keys: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The indices of each row's largest keys, and how far the last leads the next."""
    ranked, order = torch.nn.functional.pad(keys, (0, 1), value=-math.inf).sort(
        dim=-1, descending=True, stable=True
    )
    return order[..., :count], ranked[..., count - 1] - ranked[..., count]


def route(
    router: mf.Router, logits: torch.Tensor, input_ids: torch.Tensor | None = None
) -> tuple[mf.Routes, torch.Tensor]:
    """The routes, and for each token whether its choice is too close for FP32 to be sure of."""
    method, logits = router.method, logits.double()
    if method in ("softmax", "renormalize", "renormalize_naive"):
        scores = logits.softmax(-1)
    elif method in ("sqrt_softplus", "hash"):
        scores = torch.nn.functional.softplus(logits).sqrt()
    else:
        scores = logits if method == "topk" else logits.sigmoid()
    keys = scores if router.bias is None else scores + router.bias
    leads = []
    if router.n_group and router.topk_group:
        groups = keys.unflatten(-1, (router.n_group, -1))
        kept, lead = _best(groups.topk(2).values.sum(-1), router.topk_group)
        leads.append(lead)
        mask = torch.full_like(groups[..., 0], -math.inf).scatter(-1, kept, 0)
        keys = (groups + mask[..., None]).flatten(-2)
    ids, lead = _best(keys, router.top_k)
    close = torch.stack([(each > 0) & (each < 2e-6) for each in [*leads, lead]]).any(0)
    if router.table is not None:
        ids = router.table[input_ids].long()
    weights = scores.gather(-1, ids)
    free = method in ("softmax", "llama4", "topk", "sigmoid", "topk_sigmoid")
    if not free if router.renormalize is None else router.renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return mf.Routes(ids.int(), (weights * (router.scale or 1)).float()), close
