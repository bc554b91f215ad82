"""FlashInfer's tuning context, on the layer's own tuner."""

import os
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from moefuse._layer import MoE
from moefuse._layer_arguments import int_list
from moefuse.compat._copies import is_capturing

__all__ = ["autotune"]


@dataclass
class _Context:
    cache: str | None = None
    scratch: str | None = None  # While tuning: where layers without a cache share results.
    buckets: list[int] | None = None
    is_open: bool = False
    informed: weakref.WeakSet[MoE] = field(default_factory=weakref.WeakSet)


_context = _Context()


@contextmanager
def autotune(
    tune_mode: bool = True,
    cache: str | os.PathLike[str] | None = None,
    tuning_buckets: Iterable[int] | None = None,
    round_up: bool | None = None,
    skip_ops: Iterable[str] | str | None = None,
) -> Iterator[None]:
    """Makes each MoE call tune its layer for every bucket up to its own, or for `tuning_buckets`.

    `cache` is a moefuse tuning file, which also serves calls after the context. All MoE calls are
    one operator here, so an entry of `skip_ops` that contains "moe" skips them all. Whatever
    `round_up` says, a call takes the result of the bucket above it.
    """
    global _context
    skipped = [skip_ops] if isinstance(skip_ops, str) else skip_ops or ()
    tunes = tune_mode and not any("moe" in name.lower() for name in skipped)
    outer = _context
    path = None if cache is None else os.path.abspath(os.path.expanduser(cache))
    buckets = None if tuning_buckets is None else int_list("tuning_buckets", tuning_buckets)
    with tempfile.TemporaryDirectory() as scratch:
        inherited = outer.cache if outer.is_open else None
        _context = _Context(path or inherited, scratch if tunes else None, buckets, is_open=True)
        try:
            yield
        finally:
            _context = outer if outer.is_open or path is None else _Context(path)


def _buckets(tokens: int, most: int) -> list[int]:
    """Up to the one that `tokens` rounds up to."""
    sizes = [1]
    while (size := sizes[-1]) < min(tokens, most):
        step = 256 if 256 <= size < 2048 else 512 if 2048 <= size < 4096 else size
        sizes.append(min(size + step, most))
    return sizes


def _before_call(layer: MoE, tokens: int, top_k: int, tune_max_num_tokens: int) -> None:
    context = _context
    if context.cache is not None and layer not in context.informed:
        try:
            if os.path.exists(context.cache):
                layer.load_tuning(context.cache)
        except (OSError, ValueError) as error:
            if context.is_open:
                raise
            warnings.warn(f"autotune's cache: {error}", RuntimeWarning, stacklevel=2)
        context.informed.add(layer)
    if context.scratch is not None and not is_capturing(layer.device):
        path = context.cache or os.path.join(context.scratch, str(layer.device))
        layer.tune(context.buckets or _buckets(tokens, tune_max_num_tokens), top_k=top_k, path=path)
