"""Buffers that show a stray read or write, or one that never came."""

from collections.abc import Callable
from typing import Any

import torch


def poisoned(shape: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Every byte is 0xFF, which is NaN in every float type."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    tensor.view(torch.uint8).fill_(255)
    return tensor


def guarded(
    tensor: torch.Tensor, offset: int = 256, device: torch.device | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A copy of `tensor` with 0xFF on both sides, and the buffer that holds it."""
    buffer = poisoned(offset + tensor.nbytes + 4096, torch.uint8, tensor.device)
    inside = slice(offset, offset + tensor.nbytes)
    buffer[inside] = tensor.contiguous().view(torch.uint8).flatten()
    buffer = buffer.to(device)
    return buffer[inside].view(tensor.dtype).view(tensor.shape), buffer


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(one.contiguous().view(torch.uint8), other.contiguous().view(torch.uint8))


class Captured:
    """A CUDA graph of `call`, which returns one tensor."""

    def __init__(self, call: Callable[[], torch.Tensor]) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.out = call()

    def replay(self) -> torch.Tensor:
        self.out.view(torch.uint8).fill_(255)
        self.graph.replay()
        return self.out
