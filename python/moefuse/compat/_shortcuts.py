"""Lets a call that is like an earlier one skip its translation.

Two calls are alike if their options are equal, their weights are the same unwritten memory, and
their inputs differ only in their values. Every check would then end as it did.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from moefuse._arguments import is_dense
from moefuse._native import follow_torch_threads, lib
from moefuse._ops import is_direct, refuse_recording
from moefuse._quantized import to_native
from moefuse._router import Routes, router_to_native, routes_to_native
from moefuse._torch_internals import (
    allocator_like,
    count_write,
    is_marked,
    is_tracing,
    layout_check,
)
from moefuse.compat._copies import STATELESS, shortcuts
from moefuse.compat._jobs import Call, Job, Strides
from moefuse.compat._writes import StandIn, is_stamped

_MOST_KEYS, _MOST_FOR_A_KEY = 4096, 4
_IMMUTABLE = (type(None), int, float, str, torch.dtype)
_repeat = lib.repeat_call
_is_capturing = torch.cuda.is_current_stream_capturing
_storage_of, _offset_of = Tensor.untyped_storage, Tensor.storage_offset


class Names(NamedTuple):
    """Of an interface's parameters."""

    x: str
    w1: str
    nested: str  # May be a list or tuple of tensors.


def _getter(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """An itemgetter that gives a sequence, however few the positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _states(tensors: Sequence[Tensor], parts: Sequence[Tensor]) -> list[Any]:
    """Only `parts` are smaller than their storages, so only they could lie elsewhere in them."""
    return [*map(id, map(_storage_of, tensors)), *map(is_marked, tensors), *map(_offset_of, parts)]


def _source_of(view: Tensor | None, tensors: Sequence[Tensor]) -> Tensor | None:
    """The one that has just the view's bytes."""

    def place(tensor: Tensor) -> tuple[Any, ...]:
        return tensor.untyped_storage(), tensor.storage_offset() * tensor.itemsize, tensor.nbytes

    if view is None:
        return None
    found = [each for each in tensors if place(each) == place(view)]
    if len(found) != 1:
        raise LookupError
    return found[0]


def _input_sources(job: Job, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Those of `tensors` that hold x, its scale and its tensor scale, and the scale's Strides."""
    x = job.x
    if isinstance(x, Tensor):
        if x.dtype != job.dtype:
            raise LookupError
        return None if job.remake else x, None, None, None
    own = None if x.tensor_scale is job.copy.one else x.tensor_scale
    scale, strides = job.scattered or (_source_of(x.scale, tensors), None)
    if strides is None and x.scale is not None and not x.scale.is_contiguous():
        if x.scale.itemsize != 4 or not x.scale.T.is_contiguous():
            raise LookupError
        strides = Strides(word=4 * len(x.scale), row=4, band=4 * 32, tile=4 * 128)
    return x.data, scale, _source_of(own, tensors), strides


def _routing_sources(job: Job) -> tuple[Tensor | None, ...]:
    """The ids, their weights, the logits and their bias."""
    if isinstance(job.routing, Routes):
        return *routes_to_native(job.routing), None, None
    router, logits = job.routing
    return None, None, logits, router.bias


def _keep(job: Job, result: Tensor) -> Any:
    ids, weights, logits, _ = _routing_sources(job)
    router = None
    if not isinstance(job.routing, Routes):
        router = router_to_native(job.routing[0])
        ids = result.new_empty((len(result), job.routing[0].top_k), dtype=torch.int32)
        weights = empty_like(ids, dtype=torch.float32)
    handle, x = job.copy.layer._runner.handle, to_native(job.x)
    return lib.keep_call(handle, result, job.workspace, x, ids, weights, router, logits)


class _Shortcut:
    """Runs a job on other inputs. Raises LookupError for one that took more than views of them.

    `values` are a call's arguments, then the elements of the nested one, and None.
    """

    def __init__(self, job: Job, result: Tensor, values: list[Any], nested: int | None) -> None:
        first: dict[int, int] = {}  # Each tensor's first position.
        self._twins, options = [], []
        for index, value in enumerate(values):
            if isinstance(value, Tensor):
                if (earlier := first.setdefault(id(value), index)) != index:
                    self._twins.append((earlier, index))
            elif isinstance(value, _IMMUTABLE):
                options.append(index)
            elif index != nested:
                raise LookupError
        # Whatever a conversion has read has been stamped.
        stamped = [index for index in first.values() if is_stamped(values[index])]
        if not all(is_marked(values[index]) or values[index].is_meta for index in stamped):
            raise LookupError
        parts = [i for i in stamped if values[i].nbytes != _storage_of(values[i]).nbytes()]
        self._options, self._tensors, self._stamped, self._parts = map(
            _getter, (options, [*first.values()], stamped, parts)
        )
        self._expected = (is_grad_enabled(), self._options(values))
        self._have_the_layout = layout_check(*self._tensors(values))
        self._states = _states(self._stamped(values), self._parts(values))

        tensors = self._tensors(values)
        x, scale, tensor_scale, strides = _input_sources(job, tensors)
        operands = (job.out, job.workspace, x, *_routing_sources(job))
        if not all(each is None or is_dense(each) for each in operands):
            raise LookupError
        given = (*operands, scale, tensor_scale)
        self._operands = _getter([-1 if each is None else first[id(each)] for each in given])
        remake = job.remake
        self._remake = remake and (remake[0], _getter([first[id(each)] for each in remake[1]]))

        self._copy, self._layer = job.copy, job.copy.layer  # The layer keeps alive what it reads.
        self._kept = _keep(job, result)
        if strides is not None:
            lib.keep_scale_strides(self._kept, scale.nbytes, *strides)
        self._is_on_gpu, self._empty = result.is_cuda, allocator_like(result)

    def attempt(self, values: list[Any]) -> Tensor | None:
        """The result, or None for a call that is not alike."""
        if (
            (is_grad_enabled(), self._options(values)) != self._expected
            or not self._have_the_layout(*self._tensors(values))
            or _states(self._stamped(values), self._parts(values)) != self._states
            or (self._twins and any(values[i] is not values[j] for i, j in self._twins))
        ):
            return None
        out, workspace, x, ids, weights, logits, bias, scale, tensor_scale = self._operands(values)
        spare = self._copy.spare
        if self._is_on_gpu and _is_capturing():
            self._copy.captured, spare = True, None
        if self._remake is not None:
            x = self._remake[0](*self._remake[1](values))
        if out is not None:
            count_write((out,))
        else:
            out = self._empty()
        follow_torch_threads()
        kept = self._kept
        _repeat(kept, out, workspace, x, scale, tensor_scale, ids, weights, logits, bias, spare)
        result: Tensor = out
        return result


def perform(
    translate: Callable[[Call], Any], call: Call, names: Names, kind: Hashable = None
) -> Any:
    """Runs the Job that `translate` returns. Anything else that it returns is the result.

    Calls of one `translate` and `kind` have the same names, in the same order.
    """
    key = None
    if not is_tracing():
        nested = call.get(names.nested)
        is_nested = type(nested) is list or type(nested) is tuple
        values = [*call.values(), *nested, None] if is_nested else [*call.values(), None]  # type: ignore[misc]
        try:
            key = (
                translate,
                kind,
                is_nested,
                len(values),
                id(call[names.w1].untyped_storage()),
                call[names.x].shape[0],
            )
            for shortcut in shortcuts.get(key, ()):
                if (result := shortcut.attempt(values)) is not None:
                    return result
        except (AttributeError, LookupError, TypeError, ValueError, RuntimeError):
            key = None  # The translation copes with it, as with a misaligned x, or names the cause.
    elif is_dynamo_compiling():  # Identities and marks mean nothing to its stand-ins for tensors.
        refuse_recording(STATELESS)
        return torch.compiler.disable(perform)(translate, call, names, kind)

    job = translate(call)
    if not isinstance(job, Job):
        return job
    result = job.run()
    if (
        key is not None
        and result.numel()
        and is_direct(each for each in (*values, result) if type(each) is not StandIn)
        and job.copy.wants_shortcut
    ):
        if len(shortcuts) >= _MOST_KEYS:
            shortcuts.clear()
        with contextlib.suppress(LookupError):
            new = _Shortcut(job, result, values, [*call].index(names.nested) if is_nested else None)
            shortcuts[key] = [new, *shortcuts.get(key, ())][:_MOST_FOR_A_KEY]
    return result
