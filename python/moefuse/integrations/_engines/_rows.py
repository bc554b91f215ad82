"""Keeps a layer's packed rows in the memory of the parameters that the engine loads.

An engine discards, offloads and reloads Parameters, by name. So each matrix has one buffer, which
belongs to its largest parameter, the *holder*. While weights load, all the matrix's parameters are
views of that buffer. Once they are packed it holds the rows instead: the holder is then its bytes,
and the others are empty.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from moefuse._layer import MoE

_MATRICES = ("w13", "w2")
_ALIGNMENT = 256


def _end_to_end(sizes: Sequence[int]) -> tuple[list[int], int]:
    """Where each starts, and the size of all."""
    starts, end = [], 0
    for size in sizes:
        starts.append(end)
        end += size + -size % _ALIGNMENT
    return starts, end


def _storage_of(tensor: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


class Rows:
    """`row_bytes` has a layer's expert tensors, and `counts` the experts of each layer."""

    def __init__(
        self, parameters: Mapping[str, Tensor], row_bytes: Mapping[str, int], counts: Sequence[int]
    ) -> None:
        self._holders: dict[str, tuple[str, Tensor]] = {}
        self._sizes: dict[str, int] = {}
        self._places: list[dict[str, tuple[str, int, int, int]]] = [{} for _ in counts]
        self._bound: list[int] = []
        for matrix in _MATRICES:
            own = {name: each for name, each in parameters.items() if name.startswith(matrix)}
            self._holders[matrix] = max(own.items(), key=lambda item: item[1].nbytes)
            rows = [
                (places, name, count, size)
                for places, count in zip(self._places, counts, strict=True)
                for name, size in row_bytes.items()
                if name.startswith("w1") == (matrix == "w13")
            ]
            starts, self._sizes[matrix] = _end_to_end([count * size for *_, count, size in rows])
            for (places, name, count, size), start in zip(rows, starts, strict=True):
                places[name] = (matrix, start, count, size)
            self._join(list(own.values()), self._sizes[matrix])

    @staticmethod
    def _join(parameters: list[Tensor], least: int) -> None:
        """Zeroes them too: loaders skip padding."""
        starts, size = _end_to_end([each.nbytes for each in parameters])
        buffer = torch.zeros(max(size, least), dtype=torch.uint8, device=parameters[0].device)
        for each, start in zip(parameters, starts, strict=True):
            each.data = buffer[start : start + each.nbytes].view(each.dtype).view(each.shape)

    def take_over(self, parameters: Mapping[str, Tensor]) -> list[Tensor]:
        """Gives up what was loaded, and returns the holders that needed new memory.

        Only offloading makes them need it. `parameters` may be other objects than at first: some
        reloads fill new ones, and then copy them into the old.
        """
        moved = []
        for matrix, (name, holder) in self._holders.items():
            buffer = _storage_of(holder)
            if len(buffer) < self._sizes[matrix]:
                buffer = buffer.new_empty(self._sizes[matrix])
                moved.append(holder)
            for key, each in parameters.items():
                if key.startswith(matrix) and key != name:
                    # A view lets the next load find the buffer again. Otherwise the parameter may
                    # be offloaded, and an empty one cannot be pinned.
                    is_view = each.untyped_storage().data_ptr() == buffer.data_ptr()
                    each.data = each.data.flatten()[:0] if is_view else each.data.new_zeros(1)
            holder.data = parameters[name].data = buffer
        self._bound = []
        return moved

    def tensors(self) -> list[dict[str, Tensor]]:
        """Each layer's expert tensors, where they are now."""
        buffers = {matrix: holder.data for matrix, (_, holder) in self._holders.items()}
        return [
            {
                name: buffers[matrix][start : start + count * size].view(count, size)
                for name, (matrix, start, count, size) in places.items()
            }
            for places in self._places
        ]

    def follow(self, layers: Sequence[MoE]) -> None:
        """Precedes every use of the layers, which keep no memory alive that the engine has left."""
        addresses = [holder.data_ptr() for _, holder in self._holders.values()]
        if addresses != self._bound:
            for layer, tensors in zip(layers, self.tensors(), strict=True):
                layer.bind(tensors)
                for name in tensors:
                    del layer._pinned[name]
            self._bound = addresses
