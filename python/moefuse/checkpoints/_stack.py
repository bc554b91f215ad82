"""Gathers experts, one at a time, into the stacked tensors that a layer is built from."""

import math
import mmap
import os
import tempfile
from dataclasses import dataclass

import torch

from moefuse._quantized import QuantizedTensor
from moefuse.checkpoints._matrix import Matrix

_LARGEST_STACK_IN_MEMORY = 64 << 20


def _staging(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A stack lives only until the layer has packed it, but both exist at that moment.

    On the CPU a large one is therefore a mapped temporary file, whose pages the system can evict.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size <= _LARGEST_STACK_IN_MEMORY:
        return torch.empty(shape, dtype=dtype, device=device)
    with tempfile.TemporaryFile() as file:
        try:  # Without this, a full disk would end the process with SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            raise OSError(
                error.errno,
                f"no room in {tempfile.gettempdir()} to stage {size / 1e9:.2f} GB of experts "
                f"({error.strerror}); set TMPDIR to a larger disk",
            ) from error
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(shape)


@dataclass(frozen=True)
class Projection:
    """One projection of every expert."""

    weights: torch.Tensor | QuantizedTensor
    bias: torch.Tensor | None
    format: str
    nbytes: int


class Stack:
    """Collects matrices whose `layout()` equals that of the first."""

    def __init__(self, first: Matrix, count: int, device: torch.device) -> None:
        self._first = first
        self._count = count
        self._device = device
        self._parts: dict[str, torch.Tensor] = {}

    def put(self, index: int, matrix: Matrix) -> None:
        parts = {
            "data": matrix.data(),
            "scale": matrix.scale,
            "zero_point": matrix.zero_point,
            "tensor_scale": matrix.multiplier(),
            "bias": None if matrix.bias is None else matrix.bias.float(),
        }
        for name, part in parts.items():
            if part is None:
                continue
            if name not in self._parts:
                dtype = torch.bfloat16 if (name, matrix.format) == ("data", "bf16") else part.dtype
                self._parts[name] = _staging((self._count, *part.shape), dtype, self._device)
            target = self._parts[name][index]
            if part.element_size() == 1:  # torch cannot copy every one-byte dtype as itself.
                target, part = target.view(torch.uint8), part.view(torch.uint8)
            target.copy_(part)

    def has_zero_points(self) -> bool:
        """GPTQ stores zero points even where all are zero."""
        return "zero_point" in self._parts and bool(self._parts["zero_point"].count_nonzero())

    def finish(self, keep_zero_points: bool) -> Projection:
        parts, format = self._parts, self._first.format
        if not keep_zero_points:
            parts.pop("zero_point", None)
        nbytes = sum(part.nbytes for part in parts.values())
        bias = parts.pop("bias", None)
        if format == "bf16":
            return Projection(parts["data"], bias, format, nbytes)
        weights = QuantizedTensor(format, block_offset=self._first.block_offset, **parts)
        return Projection(weights, bias, format, nbytes)
