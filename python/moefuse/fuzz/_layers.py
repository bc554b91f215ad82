"""Random layers. Codes and scales are drawn directly, so no quantiser is involved."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch

import moefuse as mf
from moefuse._plain import GATED
from moefuse.fuzz._oracle import Arguments

# After "int4" comes the group size, and "z" for zero points.
INT4_FORMATS = ["int4/32", "int4/32z", "int4/64", "int4/64z", "int4/128", "int4/128z"]
FP8_FORMATS = ["fp8_tensor", "fp8_channel", "fp8_block", "mxfp8"]
FORMATS = ["bf16", *FP8_FORMATS, "nvfp4", "mxfp4", "mxint4", "int4/64z"]

STATIC_SCALES = {"fp8_tensor": (0.0123, 0.077), "nvfp4": (0.0021, 0.013)}


def group_of(format: str) -> int:
    """What H and I must be multiples of."""
    if format.startswith("int4"):
        return int(format[5:].rstrip("z"))
    return 32 if format.startswith("mx") else 16


class Random:
    def __init__(self, device: torch.device, seed: int) -> None:
        generator = torch.Generator(device).manual_seed(seed)
        self.options: dict[str, Any] = {"device": device, "generator": generator}

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, **self.options)

    def uniform(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, **self.options)

    def integers(
        self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.uint8
    ) -> torch.Tensor:
        return torch.randint(low, high, shape, dtype=dtype, **self.options)

    def around(self, middle: float, *shape: int) -> torch.Tensor:
        """Within a factor of two of `middle`."""
        return middle * torch.exp2(2 * self.uniform(*shape) - 1)


def random_weights(
    format: str, shape: tuple[int, int, int], random: Random, gain: float = 1
) -> Any:
    """Values of about gain / sqrt(columns), whose scales differ from block to block."""
    experts, rows, columns = shape
    size = gain * columns**-0.5
    if format == "bf16":
        return random.normal(*shape).mul_(size).bfloat16()
    blocks = (experts, rows, columns // group_of(format))

    def exponents(middle: float) -> torch.Tensor:
        power = 127 + round(math.log2(middle))
        return random.integers(power - 1, power + 2, *blocks)

    if format in FP8_FORMATS:
        data = random.normal(*shape).mul_(64).clamp_(-448, 448).to(torch.float8_e4m3fn)
        size /= 64
        if format == "fp8_tensor":
            return mf.QuantizedTensor(format, data, tensor_scale=random.around(size, experts))
        if format == "mxfp8":
            return mf.QuantizedTensor(format, data, exponents(size))
        grid = (rows, 1) if format == "fp8_channel" else (-(-rows // 128), -(-columns // 128))
        return mf.QuantizedTensor(format, data, random.around(size, experts, *grid))

    data = random.integers(0, 256, experts, rows, columns // 2)
    if format == "mxfp4":
        return mf.QuantizedTensor(format, data, exponents(size / 4))
    if format == "nvfp4":
        scale = random.around(128, *blocks).to(torch.float8_e4m3fn)
        multiplier = random.around(size / 512, experts)
        return mf.QuantizedTensor(format, data, scale, tensor_scale=multiplier)
    zero_point = random.integers(-8, 8, *blocks, dtype=torch.int8) if "z" in format else None
    scale = random.around(size / 7, *blocks).bfloat16()
    return mf.QuantizedTensor(format.split("/")[0], data, scale, zero_point=zero_point)


def random_arguments(
    device: torch.device,
    format: str = "bf16",
    act_format: str = "bf16",
    *,
    experts: int = 4,
    hidden: int = 256,
    intermediate: int = 128,
    bias: bool = False,
    paired: bool = False,
    w2_format: str | None = None,
    gains: tuple[float, float] = (1, 1),
    seed: int = 0,
    **options: Any,
) -> Arguments:
    """Arguments for MoE. `experts` counts those stored; sizes round up to the format's group."""
    random = Random(device, seed)
    group = max(group_of(format), group_of(w2_format or format))
    hidden, intermediate = (-(-size // group) * group for size in (hidden, intermediate))
    activation = options.get("activation", "swiglu")
    rows = intermediate * (2 if getattr(activation, "name", activation) in GATED else 1)
    if paired:
        half = (experts, rows // 2, hidden)
        w1 = tuple(random_weights(format, half, random, gains[0]) for _ in range(2))
    else:
        w1 = random_weights(format, (experts, rows, hidden), random, gains[0])
    w2 = random_weights(w2_format or format, (experts, hidden, intermediate), random, gains[1])
    arguments = {"w1": w1, "w2": w2, "act_format": act_format}
    if act_format in ("fp8_token", "adaptive"):
        arguments["allow_requantize"] = True
    if bias:
        arguments["w1_bias"] = random.normal(experts, rows).bfloat16() / 2
        arguments["w2_bias"] = random.normal(experts, hidden) / 2
    if act_format in STATIC_SCALES:
        arguments["x_scale"], arguments["h_scale"] = STATIC_SCALES[act_format]
    return arguments | options


def map_parts(weights: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """`weights`, with `change` applied to its data and to each of its scales."""
    if isinstance(weights, torch.Tensor):
        return change(weights)
    if isinstance(weights, tuple):
        return tuple(map_parts(half, change) for half in weights)
    names = ["data", "scale", "tensor_scale", "zero_point"]
    parts: dict[str, Any] = {
        name: change(part) for name in names if (part := getattr(weights, name)) is not None
    }
    return dataclasses.replace(weights, **parts)


def map_weights(arguments: Arguments, change: Callable[[torch.Tensor], torch.Tensor]) -> Arguments:
    return arguments | {name: map_parts(w, change) for name, w in weights_of(arguments).items()}


def weights_of(arguments: Arguments) -> Arguments:
    return {
        name: arguments[name] for name in ("w1", "w2", "w1_bias", "w2_bias") if name in arguments
    }
