"""Reads the parameters that an engine's loader has filled, with the checkpoint readers.

An engine stacks each tensor of the checkpoint over the experts, as w13_ROLE (gate and up) and
w2_ROLE. One expert's gate, up or down is then what the checkpoint held, cut for this rank.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from moefuse.checkpoints._dialects import Reader
from moefuse.checkpoints._experts import WIDTH_UNIT, Source
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._floats import FP8_BLOCK
from moefuse.checkpoints._matrix import FLOATS, Expert, Matrix, Stored

# Activations get dynamic scales or none, and weight_shape describes the uncut matrix.
_UNUSED_ROLES = ("input_scale", "input_global_scale", "weight_shape")


def require(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise NotImplementedError(f"experts whose {name} is {value}")


def read_plain(stored: Stored) -> Matrix:
    return Matrix.of("bf16", stored.take("weight", FLOATS, *stored.shape))


def read_fp8_shard(stored: Stored, step: int, start: int) -> Matrix:
    """A shard that begins at `start` of I, with a scale repeated for every `step` by `step`."""
    offset = start % FP8_BLOCK
    offsets = (0, offset) if stored.prefix.endswith("down") else (offset, 0)
    scale = stored.take("weight_scale_inv", FLOATS, *(-(-size // step) for size in stored.shape))
    rows, columns = (
        [max(first, 0) // step for first in range(-shift, size, FP8_BLOCK)]
        for shift, size in zip(offsets, stored.shape, strict=True)
    )
    return Matrix.of(
        "fp8_block",
        stored.take("weight", (torch.float8_e4m3fn,), *stored.shape),
        scale=scale[rows][:, columns],
        block=(FP8_BLOCK, FP8_BLOCK),
        block_offset=offsets,
    )


def is_read(name: str) -> bool:
    return name.partition("_")[2] not in _UNUSED_ROLES


def expert_parameters(layer: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    found = layer.named_parameters(recurse=False)
    return {name: parameter for name, parameter in found if name.startswith(("w13_", "w2_"))}


class _Tensors(Files):
    """Tensors in memory, in place of a checkpoint's files."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._held = tensors

    def names(self, prefix: str = "") -> list[str]:
        return [name for name in self._held if name.startswith(prefix)]

    def tensor(self, name: str) -> torch.Tensor:
        return self._held[name]

    def path(self, name: str = "") -> Path:
        return Path("the engine")

    def where(self, name: str) -> str:
        return f"the engine's {name}"


def _padded(matrix: Matrix, axis: int, filled: int, size: int) -> Matrix:
    """The first `filled` rows or columns, and then zeros up to `size`."""

    def resize(part: torch.Tensor, each: int, shift: int = 0) -> torch.Tensor:
        """`each` rows or columns share one of the part's elements."""
        shape, kept = list(part.shape), -(-(filled + shift) // each)
        shape[axis] = -(-(size + shift) // each)
        result = part.new_zeros(shape)
        result.narrow(axis, 0, kept).copy_(part.narrow(axis, 0, kept))
        return result

    # One scale for a whole row serves its new columns too.
    is_channel = axis == 1 and matrix.format == "fp8_channel"
    scale, zero_point = (
        part
        if part is None or is_channel
        else resize(part, matrix.block[axis], matrix.block_offset[axis])
        for part in (matrix.scale, matrix.zero_point)
    )
    data = matrix.data()
    codes = Matrix.of(matrix.format, resize(data, matrix.shape[axis] // data.shape[axis]))
    return replace(
        matrix,
        shape=codes.shape,
        codes=codes.codes,
        scale=scale,
        block=(1, size) if is_channel else matrix.block,
        zero_point=zero_point,
        bias=matrix.bias if matrix.bias is None or axis else resize(matrix.bias, 1),
    )


@dataclass(frozen=True)
class Stacks:
    """One rank's experts, as an engine holds them."""

    name: str  # The layer's, for messages.
    tensors: Mapping[str, torch.Tensor]  # w13_ROLE and w2_ROLE, each [experts, ...].
    read: Reader
    hidden: int
    width: int  # This rank's part of I.
    gate_up: Literal["gate_first", "up_first", "interleaved"] | None  # None if there is no gate.
    output_axis: int = 0  # Where one expert's tensors join gate and up: -1 for AWQ and GPTQ.
    filled: int | None = None  # How much of the width is not the engine's padding, if not all.

    def _halves(self, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.gate_up is None:
            return {"up": tensor}
        if self.gate_up != "interleaved":
            names = ("gate", "up") if self.gate_up == "gate_first" else ("up", "gate")
            return dict(zip(names, tensor.chunk(2, self.output_axis), strict=True))
        if self.output_axis or len(tensor) != 2 * self.width:
            raise NotImplementedError("interleaved gate and up rows that share a scale or a word")
        return {"gate": tensor[0::2], "up": tensor[1::2]}

    def expert(self, index: int) -> Expert:
        prefix = f"{self.name}.{index}"
        tensors: dict[str, torch.Tensor] = {}
        for name, stack in self.tensors.items():
            matrix, _, role = name.partition("_")
            if is_read(name):
                tensor = stack.detach()[index]
                parts = {"down": tensor} if matrix == "w2" else self._halves(tensor)
                tensors |= {f"{prefix}.{key}.{role}": part for key, part in parts.items()}

        def projection(name: str) -> Matrix:
            shape = (self.hidden, self.width) if name == "down" else (self.width, self.hidden)
            stored = Stored(_Tensors(tensors), f"{prefix}.{name}", shape)
            matrix = self.read(stored)
            if "bias" in stored:
                matrix = replace(matrix, bias=stored.take("bias", FLOATS, shape[0]))
            stored.finish()
            return matrix

        *w1, down = map(projection, ("gate", "up", "down") if self.gate_up else ("up", "down"))
        filled = self.width if self.filled is None else self.filled
        unit = math.lcm(WIDTH_UNIT, down.column_unit)
        width = max(filled + -filled % unit, unit)
        if width == filled == self.width:
            return (*w1, down)
        return (*(_padded(each, 0, filled, width) for each in w1), _padded(down, 1, filled, width))

    def source(self, held: range, device: torch.device) -> Source:
        """The local experts in `held`, to stack or to build a layer from."""
        source = Source.open(
            len(held),
            lambda index: self.expert(held[index]),
            lambda index: f"{self.name}.{held[index]}",
            device,
            keep_zero_points=True,  # Rows must suit other ranks' experts, and later loads.
        )
        if source is None:
            raise NotImplementedError(f"{self.name}: this rank holds no expert")
        return source
