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
    # The rest of `hidden` and `intermediate` is unread padding, for which W2 has no rows.
    used_hidden: int
    used_intermediate: int


def scale_names(format: str) -> list[str]:
    suffix = "per_channel_weight_scale" if format == "fp8_channel" else "weights_scale"
    return [] if format in ("bf16", "fp8_tensor") else [f"gemm{gemm}_{suffix}" for gemm in (1, 2)]


def crop_halves(tensor: torch.Tensor, dim: int, halves: int, kept: int) -> torch.Tensor:
    """The first `kept` entries of each half of that dimension."""
    return tensor.unflatten(dim, (halves, -1)).narrow(dim + 1, 0, kept).flatten(dim, dim + 1)


def _crop(
    part: torch.Tensor, shape: tuple[int, ...], used: tuple[int, int], halves: int
) -> torch.Tensor:
    """Of codes or scales [E, rows, columns], the share that belongs to the `used` values."""
    if used == shape[1:]:
        return part
    rows, columns = (
        -(-size * kept // whole)
        for size, kept, whole in zip(part.shape[1:], used, shape[1:], strict=True)
    )
    return crop_halves(as_bytes(part[..., :columns]), 1, halves, rows // halves).view(part.dtype)


def _plain_rows(stored: torch.Tensor, options: Options, gated: bool) -> torch.Tensor:
    if not options.shuffled:
        return stored
    if options.format == "fp8_block":
        return unshuffle_rows(stored, 64, gated=False)
    return unshuffle_rows(stored, 128, gated)


def _codes(
    name: str, stored: torch.Tensor, options: Options, shape: tuple[int, int, int], gated: bool
) -> torch.Tensor:
    experts, rows, columns = shape
    if options.format in _FOUR_BIT:
        stored, columns = as_bytes(typed(name, stored, *E2M1_DTYPES)), columns // 2
    else:
        typed(name, stored, torch.bfloat16 if options.format == "bf16" else E4M3)
    if options.format == "mxint4" and stored.ndim == 3 and columns % 128 == 0:
        # Only its shape is plain.
        stored = shaped(name, stored, experts, rows, columns).reshape(experts, -1, rows, 128)
    if options.blocked:
        width = max(ranked(name, stored, "experts", "blocks", "rows", "block").shape[3], 1)
        stored = shaped(name, stored, experts, -(-columns // width), rows, width).transpose(1, 2)
    else:
        shaped(name, stored, experts, rows, columns)
    return shaped(name, _plain_rows(stored, options, gated).flatten(2), experts, rows, columns)


def _scales(
    name: str, stored: torch.Tensor, format: str, shape: tuple[int, int, int], gated: bool
) -> torch.Tensor:
    experts, rows, columns = shape
    if format == "fp8_block":
        blocks = (-(-rows // 128), -(-columns // 128))
        return reshaped(name, typed(name, stored, torch.float32), experts, *blocks)
    if format == "fp8_channel":
        stored = reshaped(name, typed(name, stored, torch.float32), experts, rows)
        return unshuffle_rows(stored[..., None], 128, gated)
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
    if format in ("fp8_tensor", "fp8_channel", "nvfp4"):
        gate, up, down = (scale_per_expert(name, tensors.get(name), experts) for name in SCALARS)
        h_global = up / gate if kind.is_gated and kind is not ActivationType.Situ else up
        units, multipliers = [gate, down], [gate, down * h_global]
        if format != "fp8_channel":
            arguments |= {"x_scale": 1.0, "h_scale": static_multiplier(h_global)}
    else:
        for name in SCALARS:
            require_ones(name, tensors.get(name))

    scales_of = dict(enumerate(scale_names(format), 1))
    for gemm, unit, multiplier in zip((1, 2), units, multipliers, strict=True):
        gated = gemm == 1 and kind.is_gated
        halves = 2 if gated else 1
        if gemm == 1:
            shape = (experts, halves * options.intermediate, options.hidden)
            used = (halves * options.used_intermediate, options.used_hidden)
        else:
            shape = (experts, options.used_hidden, options.intermediate)
            used = (options.used_hidden, options.used_intermediate)
        name = f"gemm{gemm}_weights"
        codes = _crop(_codes(name, tensors[name], options, shape, gated), shape, used, halves)
        scales = None
        if name := scales_of.get(gemm, ""):
            scales = _crop(_scales(name, tensors[name], format, shape, gated), shape, used, halves)
            if format == "fp8_channel":
                scales, multiplier = scales * multiplier[:, None, None], None
        arguments[f"w{gemm}"] = QuantizedTensor(format, codes, scales, tensor_scale=multiplier)
        if (name := f"gemm{gemm}_bias") in tensors:
            bias = typed(name, tensors[name], torch.float32, torch.bfloat16)
            bias = _plain_rows(shaped(name, bias, *shape[:2])[..., None], options, gated)[..., 0]
            arguments[f"w{gemm}_bias"] = (
                crop_halves(bias, 1, halves, used[0] // halves).T * unit
            ).T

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
