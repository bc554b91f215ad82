"""The memory of a layer's LoRA adapters."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefuse._arguments import as_floats, as_int, check_readable, require_own_values
from moefuse._expert_rows import as_rows
from moefuse._native import lib

_RANK_STEP, MAX_RANK = lib.adapter_ranks()
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)

LowRank = Sequence[Tensor]  # A and B.


class Adapters(NamedTuple):
    """BF16 tensors that calls read in place. Adapter s adds `w1_b[s, e] @ w1_a[s, e]` to W1[e]."""

    w1_a: Tensor  # [adapters, stored experts, rank, H]
    w1_b: Tensor  # [adapters, stored experts, N, rank], with rows in the layer's gate_up order.
    w2_a: Tensor  # [adapters, stored experts, rank, I]
    w2_b: Tensor  # [adapters, stored experts, H, rank]


def _padded_ranks(rank: int | Sequence[int]) -> list[int]:
    pair = list(rank) if isinstance(rank, Sequence) else [rank, rank]
    ranks = [as_int("rank", each) for each in pair]
    if len(ranks) != 2 or not all(0 <= each <= MAX_RANK for each in ranks):
        raise ValueError(f"rank is {rank}; it must be from 0 to {MAX_RANK}, or a pair of such")
    return [-(-each // _RANK_STEP) * _RANK_STEP for each in ranks]


def _corner(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(size) for size in shape)]


def _padded(name: str, given: LowRank | None, a: Tensor, b: Tensor, scale: float) -> list[Tensor]:
    """New contents for `a` and `b`, which are one adapter's."""
    if given is None:
        return [each.new_zeros(()) for each in (a, b)]
    if not (
        isinstance(given, Sequence)
        and len(given) == 2
        and all(isinstance(each, Tensor) and each.dtype in _FLOATS for each in given)
    ):
        raise TypeError(f"{name} must be a pair (A, B) of bfloat16, float16 or float32 tensors")
    for each in given:
        require_own_values(name, each)
        check_readable(**{name: each})
    (experts, most, columns), rows = a.shape, b.shape[1]
    shapes = [list(each.shape) for each in given]
    rank = shapes[0][1] if len(shapes[0]) == 3 else None
    if shapes != [[experts, rank, columns], [experts, rows, rank]]:
        raise ValueError(
            f"{name} has A {shapes[0]} and B {shapes[1]}; "
            f"they must be [{experts}, rank, {columns}] and [{experts}, {rows}, rank]"
        )
    if given[0].shape[1] > most:
        raise ValueError(f"{name} has rank {rank}, but {most} is reserved; see reserve_adapters")
    padded = [torch.zeros_like(a), torch.zeros_like(b)]
    _corner(padded[0], shapes[0]).copy_(given[0].detach())
    _corner(padded[1], shapes[1]).copy_(given[1].detach().to(b.device).float() * scale)
    return padded


class AdapterStore:
    """Keeps alive what the library borrows. MoE documents the methods."""

    def __init__(self, handle: Any, device: torch.device, info: dict[str, Any]) -> None:
        self.tensors: Adapters | None = None
        self._handle, self._device, self._info = handle, device, info

    def reserve(self, count: int, rank: int | Sequence[int]) -> None:
        count, (rank1, rank2) = as_int("count", count), _padded_ranks(rank)
        if count < 0:
            raise ValueError(f"count is {count}; it must not be negative")
        info, old = self._info, self.tensors
        stack = (count, info["local_experts"] + info["shared_experts"])
        shapes: list[tuple[int, ...]] = [
            (*stack, rank1, info["hidden"]),
            (*stack, info["w1_rows"], rank1),
            (*stack, rank2, info["intermediate"]),
            (*stack, info["hidden"], rank2),
        ]
        if old is not None:
            shapes = [tuple(map(max, s, each.shape)) for s, each in zip(shapes, old, strict=True)]
            if shapes == [each.shape for each in old]:
                return
        with torch.inference_mode(False):  # Or only that mode could load them.
            new = [torch.zeros(s, dtype=torch.bfloat16, device=self._device) for s in shapes]
        for target, source in zip(new, old or (), strict=False):
            _corner(target, source.shape).copy_(source)
        self.adopt(new)

    def adopt(self, tensors: Sequence[Tensor]) -> None:
        lib.layer_set_adapters(self._handle, *tensors)
        self.tensors = Adapters(*tensors)

    def release(self) -> None:
        lib.layer_release_adapters(self._handle)
        self.tensors = None

    def load(self, index: int, w1: LowRank | None, w2: LowRank | None, scale: float) -> None:
        index, scales = as_int("index", index), as_floats("scale", scale)
        count = 0 if self.tensors is None else len(self.tensors.w1_a)
        if self.tensors is None or not 0 <= index < count:
            raise ValueError(
                f"index is {index}, but {count} adapters are reserved; see reserve_adapters"
            )
        if len(scales) > 1 or not math.isfinite(scales[0]):
            raise ValueError(f"scale is {scale}; it must be one finite number")
        slot = Adapters(*(each[index] for each in self.tensors))
        # Nothing is overwritten until both have passed.
        values = _padded("w1", w1, slot.w1_a, slot.w1_b, scales[0])
        values += _padded("w2", w2, slot.w2_a, slot.w2_b, scales[0])
        for target, value in zip(slot, values, strict=True):
            target.copy_(value)

    def rows(self) -> dict[str, Tensor]:
        """Each adapter's part of `MoE.expert_tensors`."""
        return {
            f"adapter{index}.{name}": as_rows(one)
            for name, tensor in zip(Adapters._fields, self.tensors or (), strict=False)
            for index, one in enumerate(tensor)
            if one.numel()
        }
