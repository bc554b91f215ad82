"""Lets a call that is like an earlier one skip its translation.

Two calls are alike if their options are equal, their weights are the same unwritten memory, and
their inputs differ only in their values. Every check would then end as it did.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty, empty_like, is_grad_enabled

from moefuse._arguments import is_dense
from moefuse._native import follow_torch_threads, lib
from moefuse._ops import is_direct
from moefuse._quantized import to_native
from moefuse._router import Routes, router_to_native, routes_to_native
from moefuse._torch_internals import count_write, is_marked, is_tracing, layout_check, version_of
from moefuse.compat._copies import shortcuts
from moefuse.compat._jobs import Call, Job
from moefuse.compat._writes import is_stamped

_MOST_KEYS, _MOST_FOR_A_KEY = 4096, 4
_IMMUTABLE = (type(None), int, float, str, torch.dtype)
_repeat = lib.repeat_call
_is_capturing = torch.cuda.is_current_stream_capturing


class Names(NamedTuple):
    """Of an interface's parameters."""

    x: str
    w1: str
    nested: str  # May be a list or tuple of tensors.


def _getter(positions: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """An itemgetter that gives a sequence, however few the positions."""
    return (
        itemgetter(*positions)
        if len(positions) > 1
        else lambda values: [values[i] for i in positions]
    )


def _states(tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    return [
        (id(t.untyped_storage()), t.storage_offset(), is_marked(t) or (t.is_meta and version_of(t)))
        for t in tensors
    ]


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
        self._options, self._tensors, self._stamped = map(
            _getter, (options, [*first.values()], stamped)
        )
        self._expected = (is_grad_enabled(), self._options(values))
        self._have_the_layout = layout_check(*self._tensors(values))
        self._states = _states(self._stamped(values))
        self._keep(job, result, values, first)

    def _keep(self, job: Job, result: Tensor, values: list[Any], first: dict[int, int]) -> None:
        def position(tensor: Tensor | None) -> int:
            if tensor is not None and not is_dense(tensor):
                raise LookupError
            return -1 if tensor is None else first[id(tensor)]

        x, routing, copy = job.x, job.routing, job.copy
        self._copy, self._layer = copy, copy.layer  # The layer keeps alive what it reads.
        self._is_on_gpu = result.is_cuda
        codes, scale, tensor_scale = (
            (x, None, None) if isinstance(x, Tensor) else (x.data, x.scale, x.tensor_scale)
        )
        if isinstance(x, Tensor) and x.dtype != job.dtype:
            raise LookupError
        self._empty = functools.partial(empty, *result.shape, dtype=job.dtype, device=result.device)
        self._is_like_x = isinstance(x, Tensor)
        self._one = copy.one if tensor_scale is copy.one else None

        remake = job.remake
        sources = [None, None]  # Of the scale and the tensor scale.
        for index, part in enumerate(
            (None if remake else scale, None if tensor_scale is copy.one else tensor_scale)
        ):
            if part is not None:
                sources[index] = source = _source_of(part, [values[i] for i in first.values()])
                if index == 0 and not part.is_contiguous():
                    copy_of = functools.partial(
                        torch.as_strided_copy, size=part.shape, stride=part.stride()
                    )
                    remake = (copy_of, (source,))
        self._remake = remake and (remake[0], _getter([first[id(each)] for each in remake[1]]))

        router = logits = bias = None
        if isinstance(routing, Routes):
            ids, weights = examples = routes_to_native(routing)
        else:
            router, logits, bias = router_to_native(routing[0]), routing[1], routing[0].bias
            ids = weights = None
            shape = (len(logits), routing[0].top_k)
            examples = (
                logits.new_empty(shape, dtype=torch.int32),
                logits.new_empty(shape, dtype=torch.float32),
            )
        self._operands = itemgetter(
            *map(position, (job.out, job.workspace, None if remake and scale is None else codes)),
            *(-1 if each is None else first[id(each)] for each in sources),
            *map(position, (ids, weights, logits, bias)),
        )
        handle = copy.layer._runner.handle
        self._kept = lib.keep_call(
            handle, result, job.workspace, to_native(x), *examples, router, logits
        )

    def attempt(self, values: list[Any]) -> Tensor | None:
        """The result, or None for a call that is not alike."""
        if (
            (is_grad_enabled(), self._options(values)) != self._expected
            or not self._have_the_layout(*self._tensors(values))
            or _states(self._stamped(values)) != self._states
            or (self._twins and any(values[i] is not values[j] for i, j in self._twins))
        ):
            return None
        out, workspace, x, scale, tensor_scale, ids, weights, logits, bias = self._operands(values)
        if self._is_on_gpu and _is_capturing():
            self._copy.captured = True
        if self._remake is not None:
            made = self._remake[0](*self._remake[1](values))
            x, scale = (made, None) if x is None else (x, made)
        if out is not None:
            count_write((out,))
        else:
            out = empty_like(x) if self._is_like_x else self._empty()
        if tensor_scale is None:
            tensor_scale = self._one
        follow_torch_threads()
        _repeat(self._kept, out, workspace, x, scale, tensor_scale, ids, weights, logits, bias)
        result: Tensor = out
        return result


def _source_of(view: Tensor, tensors: list[Tensor]) -> Tensor:
    """The one that has just the view's bytes, without gaps."""
    place = (view.untyped_storage(), view.storage_offset() * view.itemsize, view.nbytes)
    found = [
        each
        for each in tensors
        if (each.untyped_storage(), each.storage_offset() * each.itemsize, each.nbytes) == place
    ]
    if len(found) != 1 or not (
        view.is_contiguous()
        or (view.ndim == 2 and view.T.is_contiguous() and view.dtype == found[0].dtype)
    ):
        raise LookupError
    return found[0]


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

    job = translate(call)
    if not isinstance(job, Job):
        return job
    result = job.run()
    if (
        key is not None
        and result.numel()
        and is_direct((*values, result))
        and not job.copy.is_tuning
    ):
        if len(shortcuts) >= _MOST_KEYS:
            shortcuts.clear()
        with contextlib.suppress(LookupError):
            new = _Shortcut(job, result, values, [*call].index(names.nested) if is_nested else None)
            shortcuts[key] = [new, *shortcuts.get(key, ())][:_MOST_FOR_A_KEY]
    return result
