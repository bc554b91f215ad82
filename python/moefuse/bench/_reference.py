"""The layer in plain FP32 torch. It shares no arithmetic with the library that it checks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from moefuse.bench._routings import local_ids
from moefuse.bench._weights import CHUNK_ELEMENTS, Weights
from moefuse.bench._workloads import Workload

_E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_E4M3_MAX = 448.0
_FP8_BLOCK = 128
_PLAIN: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu2": lambda z: z.relu().square(),
    "relu": torch.relu,
    "gelu": F.gelu,
    "silu": F.silu,
    "identity": lambda z: z,
}


def tolerance(act_format: str) -> float:
    """The largest relative L2 error of a row. Narrow formats amplify a different rounding of h."""
    if act_format == "bf16":
        return 0.01
    return 0.08 if act_format.endswith("fp4") else 0.04


def static_scales(act_format: str) -> tuple[float | None, float | None]:
    """Multipliers that cover x and h as the benchmark draws them, where the format needs them."""
    largest = {"fp8_tensor": _E4M3_MAX, "nvfp4": 6 * _E4M3_MAX}.get(act_format)
    # Round numbers would put BF16 inputs exactly between two codes, where either may be chosen.
    return (6.0731 / largest, 63.719 / largest) if largest else (None, None)


def _select(tensor: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)[experts].view(tensor.dtype)


def _dequantize(weights: Any, experts: torch.Tensor, act_format: str) -> torch.Tensor:
    if isinstance(weights, torch.Tensor):
        return weights[experts].float()
    data = _select(weights.data, experts)
    if data.dtype == torch.float8_e4m3fn:
        values = data.float()
    else:
        codes = (
            [*range(8), *range(-8, 0)] if "int4" in weights.format else _E2M1 + [-v for v in _E2M1]
        )
        pairs = torch.tensor([(low, high) for high in codes for low in codes], device=data.device)
        values = pairs.float()[data.view(torch.uint8).int()].flatten(-2)
    if weights.scale is not None:
        scale = _select(weights.scale, experts)
        if weights.format in ("mxfp4", "mxfp8"):
            scale = torch.exp2(scale.view(torch.uint8).float() - 127)
        _, rows, columns = values.shape
        if weights.format == "fp8_block":
            scale = scale.repeat_interleave(_FP8_BLOCK, 1).repeat_interleave(_FP8_BLOCK, 2)
            values *= scale[:, :rows, :columns]
        else:
            values.view(*scale.shape, -1).mul_(scale.float().unsqueeze(-1))
    if values.is_cuda and act_format == "fp8_token" and weights.format in ("nvfp4", "mxint4"):
        fraction, exponent = torch.frexp(values)  # The FP8 tensor cores keep four bits of each.
        values = torch.ldexp((16 * fraction).round() / 16, exponent)
    if weights.tensor_scale is not None:
        values *= weights.tensor_scale[experts].view(-1, 1, 1)
    return values


def _round_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn).float()


def _round_e2m1(values: torch.Tensor) -> torch.Tensor:
    step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return ((values / step).round() * step).clamp(-6, 6)


def round_activations(values: torch.Tensor, act_format: str, static: float | None) -> torch.Tensor:
    """Quantises and dequantises each row."""
    values = values.bfloat16().float()
    if act_format == "bf16":
        return values
    columns = values.shape[-1]
    block = {"fp8_block": _FP8_BLOCK, "mxfp8": 32, "mxfp4": 32, "nvfp4": 16}.get(
        act_format, columns
    )
    blocks = F.pad(values, (0, -columns % block)).unflatten(-1, (-1, block))
    round_code, largest = (
        (_round_e2m1, 6.0) if act_format.endswith("fp4") else (_round_e4m3, _E4M3_MAX)
    )
    # A tensor as the divisor: on a GPU torch would multiply by a number's rounded reciprocal.
    scale = blocks.abs().amax(-1, keepdim=True) / values.new_tensor(largest)
    if act_format.startswith("mx"):
        scale = torch.exp2(scale.log2().ceil())
    elif static is not None:
        multiplier = values.new_tensor(static)
        scale = (
            _round_e4m3(scale / multiplier) * multiplier if act_format == "nvfp4" else multiplier
        )
    rounded = torch.where(scale > 0, round_code(blocks / scale) * scale, 0.0)
    return rounded.flatten(-2)[..., :columns]


def _activate(workload: Workload, z: torch.Tensor) -> torch.Tensor:
    name = workload.activation
    if not workload.gated:
        return _PLAIN[name](z)
    gate, up = z.chunk(2, -1)
    if name == "swiglu_step":
        limit = workload.limit or 7.0
        return F.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
    if name in ("geglu", "geglu_tanh"):
        return F.gelu(gate, approximate="tanh" if name == "geglu_tanh" else "none") * up
    if workload.limit is not None:
        gate, up = gate.clamp(max=workload.limit), up.clamp(-workload.limit, workload.limit)
    alpha = workload.alpha or 1.0
    if name == "situ":
        beta = workload.beta or 1.0
        return alpha * (gate / alpha).tanh() * gate.sigmoid() * beta * (up / beta).tanh()
    return gate * (alpha * gate).sigmoid() * (up + (workload.beta or 0.0))


def reference_rows(
    workload: Workload,
    weights: Weights,
    act_format: str,
    x: torch.Tensor,
    ids: torch.Tensor,
    route_weights: torch.Tensor,
) -> torch.Tensor:
    """The layer's FP32 result for a few tokens, each of which names an expert at most once.

    Every token goes through every expert that any of them uses, and the routes select afterwards.
    That wastes arithmetic to dequantise each expert once, in a few large operations.
    """
    x_scale, h_scale = static_scales(act_format)
    x = round_activations(x, act_format, x_scale)
    local = local_ids(workload, ids).T
    table = x.new_zeros(workload.local_experts + 1, len(x))
    share = table.scatter(0, local, route_weights.T.float()).unsqueeze(-1)
    routed = table.scatter(0, local, 1.0).unsqueeze(-1)
    used = routed[:-1].any(1).flatten().nonzero().flatten()
    # The CPU is quicker on an expert that stays in its cache.
    at_once = CHUNK_ELEMENTS // (workload.w1_rows * workload.hidden) if x.is_cuda else 1
    out = torch.zeros_like(x)
    for start in range(0, len(used), max(1, at_once)):
        experts = used[start : start + max(1, at_once)]
        z = x @ _dequantize(weights.w1, experts, act_format).mT
        if workload.weight_on_input:
            z *= share[experts]
        if weights.w1_bias is not None:
            z += weights.w1_bias[experts].unsqueeze(1)
        h = round_activations(_activate(workload, z), act_format, h_scale)
        y = h @ _dequantize(weights.w2, experts, act_format).mT
        if weights.w2_bias is not None:
            y += weights.w2_bias[experts].unsqueeze(1)
        out += (y * (routed if workload.weight_on_input else share)[experts]).sum(0)
    return out
