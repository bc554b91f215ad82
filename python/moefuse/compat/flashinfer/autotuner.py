"""FlashInfer's tuning context, on the layer's own tuner."""

import functools
import json
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from moefuse._json import read_json
from moefuse._layer import MoE
from moefuse._layer_arguments import int_list
from moefuse.compat._copies import Copy, is_capturing, shortcuts
from moefuse.compat.flashinfer._buckets import get_hybrid_num_tokens_buckets, map_to_hybrid_bucket

__all__ = ["AutoTuner", "autotune"]

_Path = str | os.PathLike[str]


class _Results:
    """What the process has tuned or loaded. It is in files, so it outlives the layers."""

    def __init__(self) -> None:
        self.files: dict[torch.device, Path] = {}

    @functools.cached_property
    def _folder(self) -> Path:
        folder, owner = tempfile.mkdtemp(), os.getpid()  # A forked child must not remove it.
        weakref.finalize(
            self, lambda: shutil.rmtree(folder, True) if os.getpid() == owner else None
        )
        return Path(folder)

    def file(self, device: torch.device) -> Path:
        return self.files.setdefault(device, self._folder / str(device))


@dataclass
class _Context:
    cache: str | None = None
    tunes: bool = False
    buckets: list[int] | None = None
    is_open: bool = False
    results: _Results = field(default_factory=_Results)
    informed: weakref.WeakSet[MoE] = field(default_factory=weakref.WeakSet, init=False)


_context = _Context()


def _enter(context: _Context) -> None:
    global _context
    _context = context
    shortcuts.clear()


@contextmanager
def autotune(
    tune_mode: bool = True,
    cache: _Path | None = None,
    tuning_buckets: Iterable[int] | None = None,
    round_up: bool | None = None,
    skip_ops: Iterable[str] | str | None = None,
    cuda_graph_profile_replays: int | None = None,
    tie_tolerance: float | None = None,
) -> Iterator[None]:
    """Makes each MoE call tune its layer for every bucket up to its own, or for `tuning_buckets`.

    `cache` is a moefuse tuning file, which also serves calls after the context. All MoE calls are
    one operator here, so an entry of `skip_ops` that contains "moe" skips them all. Whatever
    `round_up` says, a call takes the result of the bucket above it. The last two arguments adjust
    FlashInfer's own way of timing.
    """
    skipped = [skip_ops] if isinstance(skip_ops, str) else skip_ops or ()
    tunes = tune_mode and not any("moe" in name.lower() for name in skipped)
    outer = _context
    path = None if cache is None else os.path.abspath(os.path.expanduser(cache))
    buckets = None if tuning_buckets is None else int_list("tuning_buckets", tuning_buckets)
    inherited = outer.cache if outer.is_open else None
    _enter(_Context(path or inherited, bool(tunes), buckets, True, outer.results))
    try:
        yield
    finally:
        after = outer if outer.is_open or path is None else _Context(path)
        _enter(replace(after, results=_context.results))


def _judge(device: torch.device) -> MoE:
    """A layer that checks and starts the device's tuning files."""
    zeros = torch.zeros(1, 16, 16, dtype=torch.bfloat16, device=device)
    return MoE(zeros, zeros, activation="relu")


def _best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _merge(judge: MoE, source: Path, target: Path) -> None:
    """Adds one tuning file's results to another, which need not exist."""
    judge.load_tuning(source)
    kinds: dict[str, dict[tuple[int, ...], Any]] = {}
    if target.exists():
        judge.load_tuning(target)
    for path in (target, source) if target.exists() else (source,):
        document = read_json(path)
        for entry in document["layers"]:
            results = kinds.setdefault(json.dumps(entry["layer"], sort_keys=True), {})
            results |= {(r["tokens"], r["top_k"], r["chunk_size"]): r for r in entry["results"]}
    document["layers"] = [
        {"layer": json.loads(kind), "results": [*results.values()]}
        for kind, results in kinds.items()
    ]
    target.parent.mkdir(parents=True, exist_ok=True)
    whole = target.with_name(f"{target.name}.{os.getpid()}")
    whole.write_text(json.dumps(document, indent=2) + "\n")
    whole.replace(target)


class AutoTuner:
    """The results of this process. `get()` gives the one object."""

    @classmethod
    @functools.cache
    def get(cls) -> "AutoTuner":
        return cls()

    @property
    def is_tuning_mode(self) -> bool:
        return _context.tunes

    def save_configs(self, path: _Path) -> None:
        """Adds the results to a moefuse tuning file: those of the last device that got any."""
        layer = _judge(next(reversed(_context.results.files), _best_device()))
        layer.save_tuning(own := _context.results.file(layer.device))  # So that it exists.
        _merge(layer, own, Path(path).expanduser().resolve())

    def load_configs(self, path: _Path) -> bool:
        """Makes the results of a moefuse tuning file serve later calls. The file may then go."""
        source = Path(path).expanduser()
        try:
            (layer := _judge(torch.device("cpu"))).load_tuning(source)
        except ValueError:  # It is the GPU's, or else that says what is wrong with it.
            layer = _judge(_best_device())
        _merge(layer, source, _context.results.file(layer.device))
        _enter(replace(_context))
        return True

    def clear_cache(self) -> None:
        """Forgets the results. Weights that are already converted keep their tactics."""
        _enter(
            replace(
                _context, cache=_context.cache if _context.is_open else None, results=_Results()
            )
        )


def _buckets(tokens: int, most: int) -> list[int]:
    """Up to the one that `tokens` rounds up to."""
    return list(get_hybrid_num_tokens_buckets(map_to_hybrid_bucket(tokens, most)))


def _before_call(copy: Copy, tokens: int, top_k: int, tune_max_num_tokens: int) -> None:
    context, layer = _context, copy.layer
    if layer not in context.informed:
        if (own := context.results.files.get(layer.device)) and own.exists():
            layer.load_tuning(own)
        try:
            if context.cache is not None and os.path.exists(context.cache):
                layer.load_tuning(context.cache)
        except (OSError, ValueError) as error:
            if context.is_open:
                raise
            warnings.warn(f"autotune's cache: {error}", RuntimeWarning, stacklevel=2)
        context.informed.add(layer)
    copy.wants_shortcut &= not context.tunes
    if context.tunes and not is_capturing(layer.device):
        own = context.results.file(layer.device)
        counts = context.buckets or _buckets(tokens, tune_max_num_tokens)
        layer.tune(counts, top_k=top_k, path=context.cache or own)
        if context.cache is not None:
            layer.save_tuning(own)
