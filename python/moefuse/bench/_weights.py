"""Random weights, made on the device where they are used."""

from dataclasses import dataclass
from typing import Any

import torch

import moefuse as mf
from moefuse.bench._workloads import Case

# Bounds the unquantised weights that exist at one time.
CHUNK_ELEMENTS = 1 << 28
_PARTS = ("data", "scale", "tensor_scale")


@dataclass(frozen=True)
class Weights:
    """W1 has its gate rows first. BF16 weights are plain tensors, the others QuantizedTensors."""

    w1: Any
    w2: Any
    w1_bias: torch.Tensor | None
    w2_bias: torch.Tensor | None

    @property
    def nbytes(self) -> int:
        """As the library's table of formats lays them out, so scales are included."""
        return sum(tensor.nbytes for tensor in vars(self).values() if tensor is not None)


def _concatenate(parts: list[Any]) -> torch.Tensor | None:
    if parts[0] is None:
        return None
    # torch.cat does not take every narrow dtype.
    return torch.cat([part.view(torch.uint8) for part in parts]).view(parts[0].dtype)


def _random_matrices(case: Case, rows: int, columns: int, generator: torch.Generator) -> Any:
    """Normal weights that keep activations near 1, with a gain that differs between experts."""
    device = generator.device
    gains = 0.7 + 0.6 * torch.rand(case.workload.local_experts, generator=generator, device=device)
    chunks: list[Any] = []
    for gain in gains.split(max(1, CHUNK_ELEMENTS // (rows * columns))):
        shape = (len(gain), rows, columns)
        values = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
        values *= (gain * columns**-0.5).to(values.dtype).view(-1, 1, 1)
        plain = case.format == "bf16"
        chunks.append(
            values if plain else mf.quantize(values, case.format, group_size=case.group_size)
        )
    if case.format == "bf16":
        return torch.cat(chunks)
    parts: Any = {part: _concatenate([getattr(c, part) for c in chunks]) for part in _PARTS}
    return mf.QuantizedTensor(case.format, **parts)


def random_weights(case: Case, generator: torch.Generator) -> Weights:
    workload = case.workload

    def bias(rows: int) -> torch.Tensor | None:
        if not workload.bias:
            return None
        values = torch.randn(
            workload.local_experts, rows, generator=generator, device=generator.device
        )
        return (0.25 * values).bfloat16()

    return Weights(
        _random_matrices(case, workload.w1_rows, workload.hidden, generator),
        _random_matrices(case, workload.hidden, workload.intermediate, generator),
        bias(workload.w1_rows),
        bias(workload.hidden),
    )
