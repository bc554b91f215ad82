"""Tells, without reading a tensor, whether it may have been written since an earlier look.

torch's version counter misses writes through `.data` and is absent in inference mode. The
copy-on-write mark of a storage misses neither: torch clears it before it hands out a writable
pointer. With no clone alive, clearing it copies nothing and moves nothing.
"""

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from moefuse._torch_internals import (
    as_subclass,
    is_external,
    is_marked,
    lazy_clone,
    no_torch_function,
    version_of,
    written_by,
)


@dataclass(eq=False)
class _Watch:
    """Stands for one storage in keys. Unlike an address, it is never reused."""

    marked: bool = False
    accesses: int = 0
    waits_when_freed: bool = False
    handed_over_on: torch.device | None = None  # Its storage is then a stand-in, on meta.


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch] = weakref.WeakKeyDictionary()


class Stamp(NamedTuple):
    place: tuple[Any, ...]  # Equal for views that read the same memory in the same way.
    version: int
    accesses: int  # Of the storage, for writing.


def stamp(tensor: torch.Tensor) -> Stamp:
    storage = tensor.untyped_storage()
    watch = _watches.get(storage) or _watches.setdefault(storage, _Watch())
    if watch.marked and not is_marked(tensor):
        watch.marked = False
        watch.accesses += 1
    place = (watch, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)
    return Stamp(place, version_of(tensor), watch.accesses)


def device_of(tensor: torch.Tensor) -> torch.device:
    """For a stand-in, that of the tensor that it stands for."""
    watch = _watches.get(tensor.untyped_storage()) if tensor.is_meta else None
    return (watch and watch.handed_over_on) or tensor.device


class StandIn(torch.Tensor):
    """Takes the place of weights that were handed over. It and its views refuse to be written."""

    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(isinstance(each, cls) for each in written_by(op, args, kwargs or {})):
            raise ValueError(
                "these weights were handed over, so they cannot be written; "
                "pass new weights as new tensors"
            )
        with torch.inference_mode(False):  # A view shares its base's version counter.
            result = super().__torch_dispatch__(op, types, args, kwargs or {})
            if not op.is_view:
                return result
            if isinstance(result, torch.Tensor):
                return as_subclass(cls, result)
            return [as_subclass(cls, each) for each in result]


def stand_in_for(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor without memory, which takes the place of this one's storage in stamps."""
    with torch.inference_mode(False):
        plain = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
        )
        stand_in: torch.Tensor = as_subclass(StandIn, plain)
    watch = _watches[stand_in.untyped_storage()] = _watches.pop(tensor.untyped_storage())
    watch.marked, watch.handed_over_on = False, tensor.device
    return stand_in


def is_stamped(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage() in _watches


def _wait_for(device: torch.device) -> None:
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(device)


def _outlast_current_stream(tensor: torch.Tensor) -> None:
    """Does the caller's record_stream, which the allocator overlooks once the storage is marked."""
    stream = torch.cuda.current_stream(tensor.device)
    storage = tensor.untyped_storage()
    if not is_external(stream):
        tensor.record_stream(stream)
    elif not _watches[storage].waits_when_freed:
        # The allocator would abort the process if a recorded stream were gone by then.
        _watches[storage].waits_when_freed = True
        weakref.finalize(storage, _wait_for, tensor.device).atexit = False


def watch_from_now(tensor: torch.Tensor) -> None:
    """Later stamps show the accesses after this call, and not those since the last stamp."""
    if tensor.is_meta:
        return
    tensor = tensor.detach()
    if tensor.is_cuda:
        _outlast_current_stream(tensor)
    try:
        lazy_clone(tensor)
    except RuntimeError:  # Memory that torch does not own has only the version counter.
        return
    _watches[tensor.untyped_storage()].marked = True
