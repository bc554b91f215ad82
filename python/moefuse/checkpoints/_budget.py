"""Shares GPU memory for experts among layers, whose other experts stay in host memory."""

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from moefuse._layer import MoE
from moefuse._native import lib


class Demand(NamedTuple):
    """The routed experts of one layer that is yet to be built."""

    experts: int
    row_bytes: int
    top_k: int

    @property
    def fewest(self) -> int:
        return min(max(self.top_k, 2), self.experts)


def row_bytes(layer: MoE) -> int:
    """Of each expert. A layer of one expert, without a cache, shows it for any like it."""
    return sum(rows.shape[1] for rows in layer.expert_tensors().values())


def require_gpu(expert_memory: int | str | None, devices: Iterable[torch.device]) -> None:
    """`devices` hold the experts."""
    if expert_memory is not None and not any(device.type == "cuda" for device in devices):
        raise ValueError(
            f"expert_memory is {expert_memory!r}, but no expert is on a GPU; pass device='cuda'"
        )


def _size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB ({nbytes} bytes)"


def share_budget(name: str, budget: int, demands: Sequence[Demand]) -> list[int | None]:
    """Each layer's `resident_experts`, or None where all fit. `name` says whose budget it is.

    Each has the fewest that it can run with, and further rows go to whichever has the least share.
    """
    rows = [each.fewest for each in demands]
    least = sum(each.fewest * each.row_bytes for each in demands)
    if budget < least:
        raise ValueError(
            f"{name} is {_size(budget)}, but {len(demands)} layers need at least {_size(least)} "
            f"on the GPU, for {max(rows)} experts of {max(each.row_bytes for each in demands)} "
            "bytes in each"
        )
    left = budget - least
    queue = sorted((each.fewest / each.experts, index) for index, each in enumerate(demands))
    while queue:
        index = heapq.heappop(queue)[1]
        demand = demands[index]
        if rows[index] < demand.experts and demand.row_bytes <= left:
            rows[index] += 1
            left -= demand.row_bytes
            heapq.heappush(queue, (rows[index] / demand.experts, index))
    return [n if n < each.experts else None for n, each in zip(rows, demands, strict=True)]


def available_host_bytes() -> int:
    """Within the limits of this process's cgroups."""
    return int(lib.available_host_bytes())


def require_host_memory(demands: Sequence[Demand], resident: Sequence[int | None]) -> None:
    """A layer with a cache keeps all its experts in host memory, the resident ones too."""
    cached = [each for each, rows in zip(demands, resident, strict=True) if rows]
    needed = sum(each.experts * each.row_bytes for each in cached)
    if cached and needed > (available := available_host_bytes()):
        raise ValueError(
            f"the experts of {len(cached)} layers need {_size(needed)} of pinned host memory, "
            f"but {_size(available)} are available"
        )
