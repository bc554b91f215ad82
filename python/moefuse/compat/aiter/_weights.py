"""From the weights of AITER's fused_moe to the arguments of a native layer."""

from typing import Any, NamedTuple

import torch

from moefuse._activation import Activation
from moefuse._quantized import QuantizedTensor
from moefuse.compat._checks import SCALE_BYTES, as_bytes, ranked, reshaped, shaped, typed
from moefuse.compat._copies import Tensors
from moefuse.compat.aiter._enums import ActivationType

_GATED = {
    ActivationType.Silu: "swiglu",
    ActivationType.Gelu: "geglu",
    ActivationType.Swiglu: "swiglu",
    ActivationType.Situv2: "situ",
}
_NOT_GATED = {
    ActivationType.No: "identity",
    ActivationType.Silu: "silu",
    ActivationType.Gelu: "gelu",
}


class Options(NamedTuple):
    format: str
    act_format: str
    activation: ActivationType
    limit: float | None
    beta: float | None
    linear_beta: float | None
    weight_on_input: bool
    hidden_pad: int
    intermediate_pad: int


def _activation(options: Options, gated: bool) -> Activation:
    kind = options.activation
    name = (_GATED if gated else _NOT_GATED).get(kind)
    if name is None:
        rows = "twice" if gated else "just"
        raise ValueError(f"activation is {kind.name}, but w1 has {rows} as many rows as w2 columns")
    if kind is not ActivationType.Situv2 and (options.beta, options.linear_beta) != (None, None):
        raise ValueError(f"beta or linear_beta is given, but activation is {kind.name}, not Situv2")
    if kind is ActivationType.Swiglu:
        return Activation(name, 1.702, 1.0, options.limit or 7.0)
    return Activation(name, options.beta, options.linear_beta, options.limit)


def _quantized(
    format: str, codes: torch.Tensor, name: str, scales: torch.Tensor | None
) -> QuantizedTensor:
    if format == "bf16":
        return QuantizedTensor(format, codes.bfloat16())
    experts, rows, columns = QuantizedTensor(format, codes).shape
    if format.startswith("mx"):
        scales = as_bytes(typed(name, scales, *SCALE_BYTES))
        return QuantizedTensor(format, codes, reshaped(name, scales, experts, rows, columns // 32))
    scales = typed(name, scales, torch.float32)
    if format == "fp8_tensor":
        scales = scales.flatten().repeat(experts) if scales.numel() == 1 else scales
        return QuantizedTensor(format, codes, tensor_scale=reshaped(name, scales, experts))
    blocks = (rows, 1) if format == "fp8_channel" else (-(-rows // 128), -(-columns // 128))
    return QuantizedTensor(format, codes, reshaped(name, scales, experts, *blocks))


def _without_padding(
    matrix: torch.Tensor, halves: int, rows: int, kept_columns: int | None = None
) -> torch.Tensor:
    """A copy with zeros in the last `rows` of each half, and past `kept_columns` bytes."""
    copy = as_bytes(matrix).clone(memory_format=torch.contiguous_format)
    parts = copy.unflatten(1, (halves, -1))
    parts[:, :, parts.shape[2] - rows :] = 0
    if kept_columns is not None:
        copy[..., kept_columns:] = 0
    return copy.view(matrix.dtype)


def convert(options: Options, tensors: Tensors) -> dict[str, Any]:
    format = options.format
    for name in ("w1", "w2"):
        ranked(name, tensors[name], "experts", "rows", "columns")
    experts, hidden, intermediate = QuantizedTensor(format, tensors["w2"]).shape
    halves = 1 if tensors["w1"].shape[1] == intermediate else 2
    packing = 2 if format == "mxfp4" else 1
    shaped("w1", tensors["w1"], experts, halves * intermediate, hidden // packing)
    pads = options.intermediate_pad, options.hidden_pad
    if not (0 <= pads[0] < intermediate and 0 <= pads[1] < hidden) or any(
        p % packing for p in pads
    ):
        raise ValueError(
            f"intermediate_pad and hidden_pad are {pads}; they must be whole bytes of the "
            f"{intermediate} and {hidden} columns, and leave some"
        )

    arguments: dict[str, Any] = {
        "activation": _activation(options, halves == 2),
        "act_format": options.act_format,
        "weight_on_input": options.weight_on_input,
    }
    sizes = ((1, halves, pads[0], hidden - pads[1]), (2, 1, pads[1], intermediate - pads[0]))
    for gemm, parts, padded_rows, columns in sizes:
        codes, bias = tensors[f"w{gemm}"], tensors.get(f"bias{gemm}")
        if bias is not None:
            shaped(f"bias{gemm}", bias, *codes.shape[:2])
            bias = _without_padding(bias[..., None], parts, padded_rows)[..., 0]
        if any(pads):
            kept = columns * codes.element_size() // packing
            codes = _without_padding(codes, parts, padded_rows, kept)
        name = f"w{gemm}_scale"
        arguments[f"w{gemm}"] = _quantized(format, codes, name, tensors.get(name))
        arguments[f"w{gemm}_bias"] = bias

    if options.act_format == "fp8_tensor":  # Without a1_scale, the input brings its own.
        arguments["x_scale"] = tensors["a1_scale"].max() if "a1_scale" in tensors else 1.0
        arguments["h_scale"] = tensors["a2_scale"].max()
    if "expert_mask" in tensors:
        is_local = ranked("expert_mask", tensors["expert_mask"], "experts") != 0
        if (count := int(is_local.sum())) != experts:
            raise ValueError(f"expert_mask marks {count} local experts, but w1 holds {experts}")
        arguments["expert_map"] = torch.where(is_local, is_local.cumsum(0) - 1, -1).tolist()
    return arguments
