"""Random weights, made on the device where they are used."""

from dataclasses import dataclass, replace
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

    def first_expert(self) -> dict[str, Any]:
        """Its plain matrices and biases, by name."""

        def first(value: Any) -> Any:
            if isinstance(value, mf.QuantizedTensor):
                return replace(value, **{part: first(getattr(value, part)) for part in _PARTS})
            return None if value is None else value[0]

        return {name: first(value) for name, value in vars(self).items()}


@dataclass(frozen=True)
class BlockWeights:
    """What a block holds beside its routed experts. The router's and the gate's are BF16."""

    router: torch.Tensor
    shared: Weights | None
    gate: torch.Tensor | None

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in vars(self).values() if part is not None)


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


def random_adapters(case: Case, generator: torch.Generator) -> mf.Adapters:
    """Each changes its matrices by about half their size, so no check can miss it."""
    workload, rank = case.workload, case.adapter_rank

    def factor(rows: int, columns: int, gain: float) -> torch.Tensor:
        shape = (case.adapters, workload.local_experts, rows, columns)
        values = torch.randn(shape, generator=generator, device=generator.device)
        return values.mul_(gain * columns**-0.5).bfloat16()

    w1 = factor(rank, workload.hidden, 1), factor(workload.w1_rows, rank, 0.5)
    return mf.Adapters(
        *w1, factor(rank, workload.intermediate, 1), factor(workload.hidden, rank, 0.5)
    )


def random_block_weights(case: Case, count: int, generator: torch.Generator) -> list[BlockWeights]:
    """The routers are copies of one orthogonal matrix, so that x can be given any logits."""
    workload, device = case.workload, generator.device
    # On the CPU, because loading a GPU's solver takes longer than the work.
    router = torch.empty(workload.experts, workload.hidden)
    torch.nn.init.orthogonal_(router, generator=torch.Generator().manual_seed(case.seed))

    def gate() -> torch.Tensor:
        values = torch.randn(1, workload.hidden, generator=generator, device=device)
        return (values * workload.hidden**-0.5).bfloat16()

    return [
        BlockWeights(
            router.to(device, torch.bfloat16),
            random_weights(case.shared, generator) if case.shared else None,
            gate() if workload.shared and workload.shared.gate else None,
        )
        for _ in range(count)
    ]
