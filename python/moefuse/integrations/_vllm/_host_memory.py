"""Loads a model's experts through host memory, for layers that keep only some on the GPU."""

import mmap
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from moefuse.checkpoints._budget import require_host_memory, share_budget
from moefuse.integrations._engines._settings import EXPERT_MEMORY


def stage_on_host(parameters: Iterable[torch.Tensor]) -> None:
    """Gives each zeros that take no memory until they are loaded, and return it when dropped."""
    for each in parameters:
        pages = mmap.mmap(-1, each.nbytes, flags=mmap.MAP_PRIVATE)
        each.data = torch.frombuffer(pages, dtype=each.dtype).view(each.shape)


def share_expert_memory(methods: Sequence[Any]) -> None:
    """Sets `resident` of the layers that are yet to be loaded, or raises with the sizes."""
    fresh = [each for each in methods if not each.layers]
    if not fresh or (budget := fresh[0].settings.expert_memory) is None:
        return
    demands = [each.demand for each in fresh]
    if len(fresh) < len(methods):  # A draft model, which finds the budget spent.
        budget = sum(each.fewest * each.row_bytes for each in demands)
    resident = share_budget(EXPERT_MEMORY, budget, demands)
    require_host_memory(demands, resident)
    for method, count in zip(fresh, resident, strict=True):
        method.resident = count
