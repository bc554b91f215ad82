"""The steps of the layer in plain torch, for the references that check the library.

They share no arithmetic with it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from moefuse._activation import Activation

ACT_FORMATS = ["bf16", "fp8_tensor", "fp8_token", "fp8_block", "mxfp8", "nvfp4", "mxfp4"]
GATED = ["swiglu", "geglu", "geglu_tanh", "swiglu_step", "situ", "powlu"]
ACTIVATIONS = [*GATED, "relu2", "relu", "gelu", "silu", "identity", "clamped_relu2"]
# The weight formats that a GPU rounds under fp8_token activations.
ROUNDED_IN_FAST_MODE = ("nvfp4", "mxint4")

_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
_FP8_BLOCK = 128


def keep_four_bits(values: torch.Tensor) -> torch.Tensor:
    """What the fast mode makes of each code times its block's scale."""
    fraction, exponent = torch.frexp(values)
    return torch.ldexp((16 * fraction).round() / 16, exponent)


def decode(
    weights: Any,
    experts: int | torch.Tensor,
    to_fp8: bool = False,
    dtype: torch.dtype = torch.float64,
) -> torch.Tensor:
    """One expert's matrix, or those of a tensor of experts. `to_fp8` rounds as the fast mode does.

    Scales are applied in place, because a batch of experts can take a gigabyte.
    """
    if isinstance(weights, torch.Tensor):
        return weights[experts].to(dtype)

    def select(part: torch.Tensor) -> torch.Tensor:
        if part.element_size() > 1:
            return part[experts]
        return part.view(torch.uint8)[experts].view(part.dtype)  # Not every dtype can be indexed.

    format, codes = weights.format, select(weights.data)
    if format in ("nvfp4", "mxfp4", "mxint4", "int4"):
        table = [*range(8), *range(-8, 0)] if "int4" in format else _E2M1 + [-v for v in _E2M1]
        nibble = torch.tensor(table, dtype=dtype, device=codes.device)
        pairs = torch.stack([nibble.repeat(16), nibble.repeat_interleave(16)], 1)
        values = pairs[codes.view(torch.uint8).int()].flatten(-2)
    else:
        values = codes.float().to(dtype)

    if format == "fp8_block":
        (row, column), (rows, columns) = weights.block_offset, values.shape[-2:]
        scale = select(weights.scale).repeat_interleave(_FP8_BLOCK, -2)
        scale = scale.repeat_interleave(_FP8_BLOCK, -1)
        values *= scale[..., row : row + rows, column : column + columns]
    elif weights.scale is not None:
        scale = select(weights.scale)
        if format in ("mxfp4", "mxfp8"):
            scale = torch.exp2(scale.view(torch.uint8).to(dtype) - 127)
        else:
            scale = scale.float()
        groups = values.unflatten(-1, (scale.shape[-1], -1))
        if weights.zero_point is not None:
            groups -= select(weights.zero_point).unsqueeze(-1)
        groups *= scale.unsqueeze(-1)
    if to_fp8 and format in ROUNDED_IN_FAST_MODE:
        values = keep_four_bits(values)
    if weights.tensor_scale is not None:
        values *= select(weights.tensor_scale)[..., None, None]
    return values


def _to_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _to_e2m1(values: torch.Tensor) -> torch.Tensor:
    size = values.abs().clamp(max=6)
    step = torch.where(size < 2, 0.5, torch.where(size < 4, 1.0, 2.0))
    return values.sign() * (size / step).round() * step


def fake_quantize(
    rows: torch.Tensor,
    act_format: str,
    static_scale: Any,
    scaled_like: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> torch.Tensor:
    """FP32 rows, quantised one FP32 operation at a time and then dequantised to `dtype`.

    Dynamic scales come from `scaled_like` if that is given.
    """
    if act_format == "bf16":
        return rows.bfloat16().to(dtype)

    def constant(value: float) -> torch.Tensor:
        # On a GPU, dividing by a Python number multiplies by its reciprocal.
        return torch.full((), value, dtype=torch.float32, device=rows.device)

    if act_format == "fp8_tensor":
        multiplier = constant(static_scale)
        return _to_e4m3(rows * (1 / multiplier)).to(dtype) * multiplier.to(dtype)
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
    return (codes.to(dtype) * scale.to(dtype)).flatten(-2)[..., :columns]


def activate(
    activation: Activation, expert: int | torch.Tensor, gate: torch.Tensor, up: torch.Tensor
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

    def fading_power(v: torch.Tensor) -> torch.Tensor:
        return torch.where(v > 0, v ** (alpha / (v.sqrt() + 1)), v)

    name = activation.name
    alpha = constant("alpha", 2.5 if name == "powlu" else 1.0)
    beta = constant("beta", 1.0 if name == "situ" else 0.0)
    limit = constant("limit", {"swiglu_step": 7.0, "clamped_relu2": 0.5}.get(name, math.inf))
    g, u = gate.clamp(max=limit), up.clamp(-limit, limit)
    formulas: dict[str, Callable[[], torch.Tensor]] = {
        "swiglu": lambda: g * torch.sigmoid(alpha * g) * (u + beta),
        "geglu": lambda: gelu(gate) * up,
        "geglu_tanh": lambda: gelu_tanh(gate) * up,
        "swiglu_step": lambda: (gate * gate.sigmoid()).clamp(max=limit) * u,
        "situ": lambda: alpha * torch.tanh(g / alpha) * g.sigmoid() * beta * torch.tanh(u / beta),
        "powlu": lambda: (fading_power(gate) * gate.sigmoid()).clamp(max=limit) * u,
        "clamped_relu2": lambda: (limit * torch.tanh(gate.relu() / limit)) ** 2,
        "relu2": lambda: gate.relu() ** 2,
        "relu": gate.relu,
        "gelu": lambda: gelu(gate),
        "silu": lambda: gate * gate.sigmoid(),
        "identity": lambda: gate,
    }
    return formulas[name]()
