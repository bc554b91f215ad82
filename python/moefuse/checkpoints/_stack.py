"""Copies stored experts into the tensors that a layer is built from."""

from collections.abc import Iterable
from typing import Any

import torch

from moefuse._quantized import QuantizedTensor
from moefuse.checkpoints._matrix import Expert, Matrix


class _Projection:
    """One projection of several experts, whose matrices have the `layout()` of the first."""

    def __init__(
        self, first: Matrix, zero_points: bool, leading: tuple[int, ...], device: torch.device
    ) -> None:
        self._first = first
        self._zero_points = zero_points
        self._leading = leading
        self._device = device
        self.parts: dict[str, torch.Tensor] = {}

    def put(self, index: int, matrix: Matrix) -> None:
        parts = {
            "data": matrix.data(),
            "scale": matrix.scale,
            "zero_point": matrix.zero_point if self._zero_points else None,
            "tensor_scale": matrix.multiplier(),
            "bias": None if matrix.bias is None else matrix.bias.float(),
        }
        for name, part in parts.items():
            if part is None:
                continue
            if name not in self.parts:
                dtype = torch.bfloat16 if (name, matrix.format) == ("data", "bf16") else part.dtype
                shape = (*self._leading, *part.shape)
                self.parts[name] = torch.empty(shape, dtype=dtype, device=self._device)
            target = self.parts[name][index] if self._leading else self.parts[name]
            if part.element_size() == 1:  # torch cannot copy every one-byte dtype as itself.
                target, part = target.view(torch.uint8), part.view(torch.uint8)
            target.copy_(part)

    def weights(self) -> torch.Tensor | QuantizedTensor:
        first, parts = self._first, {k: v for k, v in self.parts.items() if k != "bias"}
        if first.format == "bf16":
            return parts["data"]
        return QuantizedTensor(first.format, block_offset=first.block_offset, **parts)


def stack(
    experts: Iterable[Expert],
    leading: tuple[int, ...],
    zero_points: tuple[bool, bool],
    device: torch.device,
) -> dict[str, Any]:
    """w1, w2 and their biases, as copies: a view of a file is unaligned, and changes with it.

    `leading` holds the number of experts, or is empty for one expert's plain matrices.
    `zero_points` says whether W1 and W2 keep theirs.
    """
    projections: list[_Projection] = []
    for index, expert in enumerate(experts):
        projections = projections or [
            _Projection(matrix, zero_points[place == len(expert)], leading, device)
            for place, matrix in enumerate(expert, start=1)
        ]
        for projection, matrix in zip(projections, expert, strict=True):
            projection.put(index, matrix)
    *w1, w2 = projections
    biases = [half.parts["bias"] for half in w1 if "bias" in half.parts]
    return {
        "w1": (w1[0].weights(), w1[1].weights()) if len(w1) == 2 else w1[0].weights(),
        "w2": w2.weights(),
        "w1_bias": torch.cat(biases, dim=-1) if biases else None,
        "w2_bias": w2.parts.get("bias"),
    }


def count_bytes(weights: dict[str, Any]) -> int:
    """Of what `stack` gives."""
    parts = (value if isinstance(value, tuple) else (value,) for value in weights.values())
    return sum(part.nbytes for each in parts for part in each if part is not None)
