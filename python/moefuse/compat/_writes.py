"""Tells, without reading a tensor, whether it may have been written since an earlier look.

torch's version counter misses writes through `.data` and is absent in inference mode. The
copy-on-write mark of a storage misses neither: torch clears it before it hands out a writable
pointer. With no clone alive, clearing it copies nothing and moves nothing.
"""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import torch

_is_marked = torch._C._is_cow_tensor  # type: ignore[attr-defined]


@dataclass(eq=False)
class _Watch:
    """Stands for one storage in keys. Unlike an address, it is never reused."""

    marked: bool = False
    accesses: int = 0


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch] = weakref.WeakKeyDictionary()


class Stamp(NamedTuple):
    place: Hashable  # Equal for views that read the same memory in the same way.
    version: int
    accesses: int  # Of the storage, for writing.


def stamp(tensor: torch.Tensor) -> Stamp:
    storage = tensor.untyped_storage()
    watch = _watches.get(storage) or _watches.setdefault(storage, _Watch())
    if watch.marked and not _is_marked(tensor):
        watch.marked = False
        watch.accesses += 1
    place = (watch, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    return Stamp(place, 0 if tensor.is_inference() else tensor._version, watch.accesses)


def watch_from_now(tensor: torch.Tensor) -> None:
    """Later stamps show the accesses after this call, and not those since the last stamp."""
    tensor = tensor.detach()
    if tensor.is_cuda:  # The allocator overlooks this request once the storage is marked.
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    try:
        torch._lazy_clone(tensor)
    except RuntimeError:  # Memory that torch does not own has only the version counter.
        return
    _watches[tensor.untyped_storage()].marked = True
