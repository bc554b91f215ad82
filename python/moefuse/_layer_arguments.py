"""Turns what a layer is built from into the plain values that the binding reads."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from moefuse._arguments import (
    INT_MAX,
    as_floats,
    as_int,
    as_list,
    check_stack_limits,
    dense_or_none,
    is_costly,
    require_own_values,
    require_type,
)
from moefuse._quantized import QuantizedTensor, check_parts, tensors_of, to_native

Weight = torch.Tensor | QuantizedTensor
Scale = float | torch.Tensor | None


def _static_scale(name: str, scale: Scale) -> float | None:
    if scale is None:
        return None
    values = as_floats(name, scale)
    if len(values) != 1:
        raise ValueError(f"{name} has {len(values)} values; it must be one, such as their largest")
    return values[0]


def split_w1(w1: Weight | Sequence[Weight]) -> tuple[Weight, Weight | None]:
    """The stacked tensor and None, or gate and up."""
    if isinstance(w1, Weight):
        return w1, None
    if not isinstance(w1, tuple | list) or not all(isinstance(half, Weight) for half in w1):
        raise TypeError(
            f"w1 must be a Tensor, a QuantizedTensor or a pair of them, got {type(w1).__name__}"
        )
    if len(w1) != 2:
        raise ValueError(f"w1 has {len(w1)} tensors; it must be one, or the pair (gate, up)")
    return w1[0], w1[1]


def _by_name(
    w1: Weight | Sequence[Weight],
    w2: Weight,
    w1_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
) -> dict[str, Weight]:
    first, up = split_w1(w1)
    optional = {"w1 (up)": up, "w1_bias": w1_bias, "w2_bias": w2_bias}
    return {"w1": first, "w2": w2} | {k: v for k, v in optional.items() if v is not None}


def require_grad(*weights: Any) -> bool:
    """Whether any of w1, w2, w1_bias and w2_bias does."""
    given = _by_name(*weights).items()
    return any(part.requires_grad for name, each in given for part in tensors_of(each, name))


def _check_before_copying(
    given: dict[str, Weight], sizes: Sequence[int] | None, is_stack: bool
) -> None:
    """A layer cannot be tried without its rows, so the shapes are compared here."""
    sizes = sizes or given["w2"].shape
    if len(sizes) != 2 + is_stack:
        axes = "experts, " * is_stack + "hidden, intermediate"
        raise ValueError(f"w2 has shape {list(sizes)}; expected [{axes}]")
    *experts, hidden, width = sizes
    shapes = {
        "w1": [[*experts, 2 * width, hidden], [*experts, width, hidden]],
        "w1 (up)": [[*experts, width, hidden]],
        "w2": [[*experts, hidden, width]],
        "w1_bias": [[*experts, 2 * width], [*experts, width]],
        "w2_bias": [[*experts, hidden]],
    }
    for name, tensor in given.items():
        if list(tensor.shape) not in shapes[name]:
            expected = " or ".join(map(str, shapes[name]))
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")
        check_stack_limits(name, tensor.shape if is_stack else torch.Size((1, *tensor.shape)))
        if tensor.device != given["w2"].device:
            raise ValueError(f"{name} is on {tensor.device}, but w2 is on {given['w2'].device}")
        if isinstance(tensor, QuantizedTensor):
            check_parts(name, tensor)
        elif tensor.dtype != torch.bfloat16 and not name.endswith("bias"):
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected torch.bfloat16")


def count_experts(*weights: Any) -> int:
    """The experts in w1, w2, w1_bias and w2_bias, checked for being taken one at a time."""
    given = _by_name(*weights)
    parts = [(name, part) for name, each in given.items() for part in tensors_of(each, name)]
    _check_before_copying(given, None, is_stack=True)
    count = given["w2"].shape[0]
    for name, part in parts:
        require_own_values(name, part)
        if (len(part) if part.ndim else 1) != count:
            raise ValueError(f"a part of {name} has shape {list(part.shape)} for {count} experts")
    return count


def weights_to_native(
    w1: Weight | Sequence[Weight],
    w2: Weight,
    w1_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    x_scale: Scale,
    h_scale: Scale,
    sizes: Sequence[int] | None = None,
    is_stack: bool = True,
) -> dict[str, Any]:
    """Keys begin with the matrix that they belong to. Values may be dense copies.

    `sizes` is the shape that w2 must have, if that is settled. Without `is_stack` the tensors are
    one expert's, and lack the first axis.
    """
    first, up = split_w1(w1)
    require_type("w1_bias", w1_bias, torch.Tensor, optional=True)
    require_type("w2_bias", w2_bias, torch.Tensor, optional=True)
    given = _by_name(w1, w2, w1_bias, w2_bias)
    parts = [(name, part) for name, each in given.items() for part in tensors_of(each, name)]
    for name, part in parts:
        require_own_values(name, part)
    if any(is_costly(part) for _, part in parts):
        _check_before_copying(given, sizes, is_stack)
    return {
        "w1": to_native(first),
        "w1_up": None if up is None else to_native(up),
        "w1_bias": dense_or_none(w1_bias),
        "w2": to_native(w2),
        "w2_bias": dense_or_none(w2_bias),
        "x_scale": _static_scale("x_scale", x_scale),
        "h_scale": _static_scale("h_scale", h_scale),
    }


def pin(name: str, native: Any) -> dict[str, torch.Tensor]:
    """The memory behind a native value, which `parameter.data = ...` cannot then take away."""
    parts = enumerate(native if isinstance(native, list) else [native])
    return {f"{name} {i}": part.detach() for i, part in parts if isinstance(part, torch.Tensor)}


def int_list(name: str, values: Iterable[int] | torch.Tensor) -> list[int]:
    items = as_list(name, values)
    return [as_int(f"{name}[{index}]", item) for index, item in enumerate(items)]


def expert_map_to_native(expert_map: Sequence[int] | torch.Tensor | None) -> list[int]:
    if expert_map is None:
        return []
    entries = int_list("expert_map", expert_map)
    if not entries:
        raise ValueError("expert_map is empty; it needs an entry for each global id")
    return entries


def chunk_table_to_native(table: Sequence[tuple[float, int]] | None) -> list[list[int]]:
    rows = []
    for index, entry in enumerate(as_list("chunk_table", table or ())):
        name = f"chunk_table[{index}]"
        if not isinstance(entry, Sequence) or len(entry) != 2:
            raise ValueError(f"{name} is {entry!r}; it must be (token_boundary, chunk_size)")
        boundary, size = entry
        if boundary == math.inf or (isinstance(boundary, int) and boundary > INT_MAX):
            boundary = INT_MAX  # No call is longer.
        rows.append([as_int(name, boundary), as_int(name, size)])
    return rows
