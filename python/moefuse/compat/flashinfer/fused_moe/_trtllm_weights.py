"""From the weights of a trtllm function to the arguments of a native layer."""

from typing import Any, NamedTuple

import torch

from moefuse._quantized import QuantizedTensor
from moefuse.compat._checks import (
    E2M1_DTYPES,
    E4M3,
    SCALE_BYTES,
    as_bytes,
    ranked,
    reshaped,
    shaped,
    typed,
)
from moefuse.compat._copies import Tensors
from moefuse.compat.flashinfer._layouts import unshuffle_rows, unswizzle
from moefuse.compat.flashinfer.fused_moe._constants import (
    activation_arguments,
    per_expert,
    require_ones,
    scale_per_expert,
    static_multiplier,
)
from moefuse.compat.flashinfer.tllm_enums import ActivationType

GATE_SCALAR = "output1_scale_gate_scalar"
UP_SCALAR = "output1_scale_scalar"
DOWN_SCALAR = "output2_scale_scalar"
SCALARS = (GATE_SCALAR, UP_SCALAR, DOWN_SCALAR)
ACTIVATION_CONSTANTS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit")

GROUPS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "mxint4": 32}
_FOUR_BIT = ("nvfp4", "mxfp4", "mxint4")


class Options(NamedTuple):
    format: str
    act_format: str
    activation: ActivationType
    shuffled: bool
    blocked: bool
    hidden: int
    intermediate: int
    num_experts: int
    expert_offset: int
    local_experts: int
    shared_experts: int
    weight_on_input: bool


def _codes(
    name: str, stored: torch.Tensor, options: Options, shape: tuple[int, int, int], gated: bool
) -> torch.Tensor:
    experts, rows, columns = shape
    if options.format in _FOUR_BIT:
        stored, columns = as_bytes(typed(name, stored, *E2M1_DTYPES)), columns // 2
    else:
        typed(name, stored, torch.bfloat16 if options.format == "bf16" else E4M3)
    if options.blocked:
        width = max(ranked(name, stored, "experts", "blocks", "rows", "block").shape[3], 1)
        stored = shaped(name, stored, experts, -(-columns // width), rows, width).transpose(1, 2)
    else:
        shaped(name, stored, experts, rows, columns)
    if options.shuffled and options.format == "fp8_block":
        stored = unshuffle_rows(stored, 64, gated=False)
    elif options.shuffled:
        stored = unshuffle_rows(stored, 128, gated)
    return shaped(name, stored.flatten(2), experts, rows, columns)


def _scales(
    name: str, stored: torch.Tensor, format: str, shape: tuple[int, int, int], gated: bool
) -> torch.Tensor:
    experts, rows, columns = shape
    if format == "fp8_block":
        blocks = (-(-rows // 128), -(-columns // 128))
        return reshaped(name, typed(name, stored, torch.float32), experts, *blocks)
    if format == "mxint4":
        typed(name, stored, torch.bfloat16)
    else:
        stored = as_bytes(typed(name, stored, *SCALE_BYTES))
    plain = unswizzle(name, stored, experts, rows, columns // GROUPS[format])
    plain = unshuffle_rows(plain, 128, gated)
    return plain.view(E4M3) if format == "nvfp4" else plain


def convert(options: Options, tensors: Tensors) -> dict[str, Any]:
    format, kind = options.format, options.activation
    experts = options.local_experts + options.shared_experts
    arguments: dict[str, Any] = {}

    # FlashInfer's scalars multiply sums of codes, so x's codes keep a multiplier of 1. Biases and
    # limits are in the units of those sums.
    units: list[Any] = [1, 1]
    multipliers: list[Any] = [None, None]
    if format in ("fp8_tensor", "nvfp4"):
        gate, up, down = (scale_per_expert(name, tensors.get(name), experts) for name in SCALARS)
        h_global = up / gate if kind.is_gated and kind is not ActivationType.Situ else up
        units, multipliers = [gate, down], [gate, down * h_global]
        arguments |= {"x_scale": 1.0, "h_scale": static_multiplier(h_global)}
    else:
        for name in SCALARS:
            require_ones(name, tensors.get(name))

    rows = options.intermediate * (2 if kind.is_gated else 1)
    shapes = (experts, rows, options.hidden), (experts, options.hidden, options.intermediate)
    for gemm, shape, unit, multiplier in zip((1, 2), shapes, units, multipliers, strict=True):
        gated = gemm == 1 and kind.is_gated
        name = f"gemm{gemm}_weights"
        codes = _codes(name, tensors[name], options, shape, gated)
        scales = tensors.get(f"{name}_scale")
        if scales is not None:
            scales = _scales(f"{name}_scale", scales, format, shape, gated)
        arguments[f"w{gemm}"] = QuantizedTensor(format, codes, scales, tensor_scale=multiplier)
        if (name := f"gemm{gemm}_bias") in tensors:
            bias = typed(name, tensors[name], torch.float32, torch.bfloat16)
            bias = unshuffle_rows(shaped(name, bias, *shape[:2])[..., None], 128, gated)
            arguments[f"w{gemm}_bias"] = (bias[..., 0].T * unit).T

    beta_unit = 1 if kind is ActivationType.Situ else units[0]
    constants = (
        per_expert(name, tensors[name], experts) * unit if name in tensors else None
        for name, unit in zip(ACTIVATION_CONSTANTS, (1, beta_unit, units[0]), strict=True)
    )
    return {
        **arguments,
        **activation_arguments(kind, *constants),
        "act_format": options.act_format,
        "num_experts": options.num_experts,
        "expert_offset": options.expert_offset,
        "shared_experts": options.shared_experts,
        "weight_on_input": options.weight_on_input,
    }
