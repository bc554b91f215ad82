"""From the weights of cutlass_fused_moe to the arguments of a native layer."""

from typing import Any, NamedTuple

import torch

from moefuse._quantized import QuantizedTensor
from moefuse.compat._checks import E4M3, HALVES, as_bytes, ranked, reshaped, shaped, typed
from moefuse.compat._copies import Tensors
from moefuse.compat.flashinfer._layouts import TWO_BYTES, unfold, unswizzle
from moefuse.compat.flashinfer.fused_moe._constants import (
    activation_arguments,
    per_expert,
    require_ones,
    scale_per_expert,
    static_multiplier,
)
from moefuse.compat.flashinfer.tllm_enums import ActivationType

# What each entry of quant_scales is. "blocks" are the weights' block scales, "sum" multiplies a
# GEMM's sum of codes, and "input" multiplies its input before that is quantised.
ROLES = {
    "bf16": (),
    "fp8_tensor": ("sum1", "input2", "sum2", "reciprocal of input1"),
    "fp8_block": ("blocks1", "blocks2"),
    "nvfp4": ("input1", "blocks1", "sum1", "input2", "blocks2", "sum2"),
    "mx": ("blocks1", "sum1", "blocks2", "sum2"),
    "mxfp4": ("blocks1", "blocks2"),
    "int4": ("blocks1", "blocks2", "input1", "input2", "zeros1", "zeros2", "sum1", "sum2"),
}
_STEP = 16  # Of a native layer's sizes.
_SWIGLU = ("swiglu_alpha", "swiglu_beta", "swiglu_limit")
_OWN_CONSTANTS = {
    ActivationType.Situ: ("situ_beta", "situ_linear_beta", "swiglu_limit"),
    ActivationType.ClampedRelu2: ("swiglu_alpha", "swiglu_beta", "clamped_relu2_limit"),
}
CONSTANTS = (*_SWIGLU, "situ_beta", "situ_linear_beta", "clamped_relu2_limit")


def constant_names(kind: ActivationType) -> tuple[str, ...]:
    """The parameters that give its alpha, beta and limit."""
    return _OWN_CONSTANTS.get(kind, _SWIGLU)


class Options(NamedTuple):
    mode: str  # A key of ROLES.
    format: str
    act_format: str
    activation: ActivationType
    input_is_quantized: bool
    ep_size: int
    ep_rank: int
    constants: tuple[float | None, ...]  # Alpha, beta and limit, where no tensor gives them.


def _codes(name: str, stored: torch.Tensor, format: str) -> torch.Tensor:
    ranked(name, stored, "experts", "rows", "columns")
    if format == "bf16":
        return typed(name, stored, *HALVES)
    if "fp8" in format:
        return typed(name, stored, E4M3)
    return as_bytes(typed(name, stored, torch.uint8, torch.int64, torch.float4_e2m1fn_x2))


def _block_scales(
    name: str, stored: torch.Tensor, mode: str, shape: tuple[int, ...]
) -> torch.Tensor:
    experts, rows, columns = shape
    if mode == "fp8_block":
        return reshaped(name, stored, experts, -(-rows // 128), -(-columns // 128))
    if mode == "int4":
        return unfold(name, typed(name, stored, *TWO_BYTES).view(torch.bfloat16), shape, 128)
    if mode == "mxfp4":
        return unfold(name, as_bytes(stored), shape, 32)
    if mode == "nvfp4":
        return unswizzle(name, as_bytes(stored), experts, rows, columns // 16).view(E4M3)
    return unswizzle(name, as_bytes(stored), experts, rows, columns // 32)


def _activation(options: Options, tensors: Tensors, experts: int) -> dict[str, Any]:
    constants = (
        per_expert(name, tensors[name], experts) if name in tensors else number
        for name, number in zip(constant_names(options.activation), options.constants, strict=True)
    )
    return activation_arguments(options.activation, *constants)


def _padded(matrix: torch.Tensor, height: int, columns: int) -> torch.Tensor:
    """With zeros after each run of `height` rows, and `columns` of them after each row."""
    runs = matrix.unflatten(1, (-1, height))
    return torch.nn.functional.pad(runs, (0, columns, 0, -height % _STEP)).flatten(1, 2)


def _fold_into_up(arguments: dict[str, Any], name: str, multipliers: torch.Tensor) -> None:
    """Multiplying a column of h is multiplying that row of up, if h is linear in up."""
    activation = arguments["activation"]
    is_linear = activation.name in ("swiglu", "geglu", "geglu_tanh")
    if not is_linear or activation.beta is not None or activation.limit is not None:
        raise NotImplementedError(
            f"{name} differs between columns, which needs Swiglu or Geglu without beta or limit"
        )
    rows = torch.cat([multipliers, torch.ones_like(multipliers)])
    arguments["w1"].scale.mul_(rows[:, None])
    if arguments["w1_bias"] is not None:
        arguments["w1_bias"] = arguments["w1_bias"] * rows


def convert(options: Options, tensors: Tensors) -> dict[str, Any]:
    mode, format = options.mode, options.format
    names = {role: f"quant_scales[{index}]" for index, role in enumerate(ROLES[mode])}
    matrices = ("fc1_expert_weights", "fc2_expert_weights")
    codes = [_codes(name, tensors[name], format) for name in matrices]
    experts, hidden, intermediate = QuantizedTensor(format, codes[1]).shape
    rows = intermediate * (2 if options.activation.is_gated else 1)
    packing = intermediate // max(codes[1].shape[2], 1)
    shaped("fc1_expert_weights", codes[0], experts, rows, hidden // max(packing, 1))
    if format == "bf16":
        codes = [each.bfloat16() for each in codes]

    def scalars(role: str) -> torch.Tensor:
        return scale_per_expert(names[role], tensors.get(names[role]), experts)

    arguments: dict[str, Any] = {
        **_activation(options, tensors, experts),
        "w1_bias": tensors.get("fc1_expert_biases"),
        "w2_bias": tensors.get("fc2_expert_biases"),
        "act_format": options.act_format,
        "num_experts": experts * options.ep_size,
        "expert_offset": experts * options.ep_rank,
    }
    if format == "bf16" and (hidden % _STEP or intermediate % _STEP):
        for index, (height, width) in enumerate([(intermediate, hidden), (hidden, intermediate)]):
            if (bias := arguments[key := f"w{index + 1}_bias"]) is not None:
                shaped(f"fc{index + 1}_expert_biases", bias, *codes[index].shape[:2])
                arguments[key] = _padded(bias[..., None], height, 0)[..., 0]
            codes[index] = _padded(codes[index], height, -width % _STEP)
    shapes = (experts, rows, hidden), (experts, hidden, intermediate)
    for gemm, data, shape, static in zip("12", codes, shapes, ("x_scale", "h_scale"), strict=True):
        scales = multiplier = None
        if name := names.get(f"blocks{gemm}"):
            scales = _block_scales(name, tensors[name], mode, shape)
        if mode in ("fp8_tensor", "nvfp4"):
            multiplier, arguments[static] = scalars(f"sum{gemm}"), 1.0
            if gemm == "2" or not options.input_is_quantized:
                role = f"input{gemm}"
                factor = scalars(role) if role in names else 1 / scalars(f"reciprocal of {role}")
                multiplier, arguments[static] = multiplier * factor, static_multiplier(factor)
        elif mode == "mx":
            require_ones(names[f"sum{gemm}"], tensors.get(names[f"sum{gemm}"]))
        elif mode == "int4" and scales is not None:
            if tensors[name := names[f"zeros{gemm}"]].numel():
                raise NotImplementedError(f"{name} holds zero points; it must be empty")
            scales = scales.float() * scalars(f"sum{gemm}")[:, None, None]
        arguments[f"w{gemm}"] = QuantizedTensor(format, data, scales, tensor_scale=multiplier)

    if mode == "int4":
        name = names["input2"]
        multipliers = reshaped(name, tensors[name], intermediate).float()
        if bool((multipliers == multipliers[0]).all()):
            arguments["w2"].scale.mul_(multipliers[0])
        else:
            _fold_into_up(arguments, name, multipliers)
    return arguments
