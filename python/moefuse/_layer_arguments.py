"""Turns what a layer is built from into the plain values that the binding reads."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from moefuse._arguments import INT_MAX, as_floats, as_int, as_list, dense_or_none, require_type
from moefuse._quantized import QuantizedTensor, to_native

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


def weights_to_native(
    w1: Weight | Sequence[Weight],
    w2: Weight,
    w1_bias: torch.Tensor | None,
    w2_bias: torch.Tensor | None,
    x_scale: Scale,
    h_scale: Scale,
) -> dict[str, Any]:
    """Keys begin with the matrix that they belong to. Values may be dense copies."""
    first, up = split_w1(w1)
    require_type("w1_bias", w1_bias, torch.Tensor, optional=True)
    require_type("w2_bias", w2_bias, torch.Tensor, optional=True)
    return {
        "w1": to_native(first, "w1"),
        "w1_up": None if up is None else to_native(up, "w1"),
        "w1_bias": dense_or_none(w1_bias),
        "w2": to_native(w2, "w2"),
        "w2_bias": dense_or_none(w2_bias),
        "x_scale": _static_scale("x_scale", x_scale),
        "h_scale": _static_scale("h_scale", h_scale),
    }


def pin_storage(native: Any) -> list[torch.UntypedStorage]:
    """The memory behind a native value, which `parameter.data = ...` cannot then take away."""
    parts = native if isinstance(native, list) else [native]
    return [part.untyped_storage() for part in parts if isinstance(part, torch.Tensor)]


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
