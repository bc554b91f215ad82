"""Translates between torch tensors and a layer's rows of experts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from moefuse._arguments import require_type
from moefuse._quantized import QuantizedTensor

# What follows a matrix's name in those of its parts, in the order of `to_native`.
_SUFFIXES = ("", "_scale", "_tensor_scale", "_zero_point")


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as uint8 [experts, bytes]. `parameter.data = ...` cannot take it away."""
    return tensor.detach().reshape(len(tensor) if tensor.ndim else 1, -1).view(torch.uint8)


def rows_to_native(tensors: Mapping[str, torch.Tensor] | None) -> dict[str, torch.Tensor]:
    require_type("expert_tensors", tensors, Mapping, optional=True)
    for name, tensor in (tensors or {}).items():
        require_type("an expert tensor's name", name, str)
        require_type(f"expert tensor {name}", tensor, torch.Tensor)
        if not tensor.is_contiguous() or tensor.numel() == 0:
            raise ValueError(f"expert tensor {name} is strided or empty; it must be contiguous")
    return {name: as_rows(tensor) for name, tensor in (tensors or {}).items()}


def borrowed_parts(weights: dict[str, Any], info: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Those of `weights_to_native` that the layer reads in place, by their names as rows."""
    parts: dict[str, torch.Tensor] = {}
    for name, native in weights.items():
        if info.get(f"borrows_{name[:2]}"):
            tensors = native[1:] if isinstance(native, list) else [native]
            named = zip(_SUFFIXES, tensors, strict=False)
            parts |= {name + suffix: part.detach() for suffix, part in named if part is not None}
    return parts


def _each_part(value: Any, change: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value, False)
    if isinstance(value, QuantizedTensor):
        parts = value._parts().items()
        return replace(value, **{key: change(part, key == "tensor_scale") for key, part in parts})
    if isinstance(value, tuple | list):
        return tuple(_each_part(half, change) for half in value)
    return value


def moved(value: Any, device: torch.device, expert: int | None = None) -> Any:
    """A matrix, pair or bias on `device`: all of it, or one expert's as a stack of one."""

    def move(part: torch.Tensor, _: bool) -> torch.Tensor:
        return (part if expert is None or part.ndim == 0 else part[expert : expert + 1]).to(device)

    return _each_part(value, move)


def stack_of_one(name: str, value: Any) -> Any:
    """One expert's matrix, pair or bias, with a first axis for the experts."""
    wanted = 1 if name.endswith("bias") else 2
    for each in value if isinstance(value, tuple | list) else [value]:
        if isinstance(each, torch.Tensor | QuantizedTensor) and len(each.shape) != wanted:
            raise ValueError(
                f"{name} has shape {list(each.shape)}; one expert's has {wanted} dimensions"
            )
    return _each_part(value, lambda part, is_scalar: part if is_scalar else part[None])


def empty_expert(layout: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """w1, w2 and any biases of one expert, from the binding's layout of a stack of one."""

    def empty(part: Any) -> Any:
        return part and torch.empty(tuple(part[2:]), dtype=getattr(torch, part[0]), device=device)

    def matrix(format: str, *rest: Any) -> Any:
        data, scale, tensor_scale, zero_point = map(empty, rest[:4])
        if format == "bf16":
            return data
        extras = {"tensor_scale": tensor_scale, "zero_point": zero_point}
        return QuantizedTensor(str(format), data, scale, block_offset=rest[4:], **extras)

    w1 = matrix(*layout["w1"])
    biases = {name: empty(layout[name]) for name in ("w1_bias", "w2_bias") if layout[name]}
    up = layout["w1_up"]
    return {"w1": (w1, matrix(*up)) if up else w1, "w2": matrix(*layout["w2"]), **biases}
