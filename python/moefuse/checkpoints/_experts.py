"""Builds a layer from stored experts, or from one rank's part of them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from moefuse._layer import MoE
from moefuse.checkpoints._adapted import Place
from moefuse.checkpoints._budget import row_bytes
from moefuse.checkpoints._matrix import Expert, describe, require_one_w1_format
from moefuse.checkpoints._mixed import MixedMoE
from moefuse.checkpoints._stack import count_bytes, stack

WIDTH_UNIT = 16


@dataclass(frozen=True)
class Share:
    """One of `count` contiguous parts, which differ in size by at most one unit."""

    index: int = 0
    count: int = 1

    def of(self, size: int, unit: int = 1) -> range:
        each, extra = divmod(-(-size // unit), self.count)
        start, stop = (unit * (each * i + min(i, extra)) for i in (self.index, self.index + 1))
        return range(min(start, size), min(stop, size))


WHOLE = Share()


@dataclass(frozen=True)
class Experts:
    layer: MoE | MixedMoE
    formats: tuple[str, str]  # Of W1 and W2. Where the experts have several, "+" joins them.
    nbytes: int
    columns: tuple[range, ...]  # Each layer's part of I.
    held: Sequence[Sequence[int]] = ((0,),)  # The ids of each one's experts.

    @classmethod
    def join(cls, parts: Sequence["Experts"], held: Sequence[Sequence[int]]) -> "Experts":
        """Of the `parts` that `Source.build` gave. `held` has the ids of each one's experts."""
        if len(parts) == 1:
            return replace(parts[0], held=held)
        w1, w2 = ("+".join(dict.fromkeys(part.formats[i] for part in parts)) for i in (0, 1))
        layer = MixedMoE([cast(MoE, part.layer) for part in parts], held)
        columns = tuple(part.columns[0] for part in parts)
        return cls(layer, (w1, w2), sum(part.nbytes for part in parts), columns, held)

    def places(self) -> list[Place]:
        layers = self.layer.layers if isinstance(self.layer, MixedMoE) else [self.layer]
        return [Place(*each) for each in zip(layers, self.held, self.columns, strict=True)]


def layout(expert: Expert) -> tuple[object, ...]:
    return tuple(matrix.layout() for matrix in expert)


def group_by_layout(ids: Iterable[int], read: Callable[[int], Expert]) -> list[list[int]]:
    """The experts that can share a layer. No codes are read."""
    groups: dict[tuple[object, ...], list[int]] = {}
    for index in ids:
        groups.setdefault(layout(read(index)), []).append(index)
    return list(groups.values())


def cut_width(expert: Expert, share: Share) -> Expert | None:
    """The expert's part of I, cut between scale groups. None if there are too few to go round."""
    if share == WHOLE:
        return expert
    *w1, down = expert
    columns = share.of(down.shape[1], math.lcm(WIDTH_UNIT, down.column_unit))
    if not columns:
        return None
    if share.index:  # The ranks' outputs are summed, and the output bias counts once.
        down = replace(down, bias=None)
    return (*(matrix.cut(rows=columns) for matrix in w1), down.cut(columns=columns))


def static_scales(experts: Iterable[Expert]) -> dict[str, float]:
    """The layer has one multiplier for x and one for h: the largest that any expert asks for."""
    found: dict[str, list[float | None]] = {"x_scale": [], "h_scale": []}
    for *w1, down in experts:
        found["x_scale"] += [matrix.input_scale for matrix in w1]
        found["h_scale"].append(down.input_scale)
    if any(None in values for values in found.values()):
        return {}
    return {name: max(filter(None, values)) for name, values in found.items()}


def _needed_zero_points(experts: Iterable[Expert]) -> tuple[bool, bool]:
    """Whether W1 and W2 need theirs. GPTQ stores zero points even where all are zero."""
    needed = [False, False]
    for *w1, down in experts:
        undecided = False
        for gemm, matrices in enumerate((w1, [down])):
            points = [each.zero_point for each in matrices if each.zero_point is not None]
            needed[gemm] |= any(each.any() for each in points)
            undecided |= bool(points) and not needed[gemm]
        if not undecided:
            break
    return needed[0], needed[1]


class Source:
    """The experts `read(0)` to `read(count - 1)`, which are read only as they are needed."""

    def __init__(
        self,
        first: Expert,
        count: int,
        read: Callable[[int], Expert | None],
        name: Callable[[int], str],
        device: torch.device,
        keep_zero_points: bool = False,
    ) -> None:
        require_one_w1_format(first, name(0))
        self._first, self._count, self._read, self._name = first, count, read, name
        self._device = device
        self._zero_points = (
            (True, True) if keep_zero_points else _needed_zero_points(self._experts())
        )

    @classmethod
    def open(
        cls,
        count: int,
        read: Callable[[int], Expert | None],
        name: Callable[[int], str],
        device: torch.device,
        keep_zero_points: bool = False,
    ) -> "Source | None":
        """None if this rank holds nothing."""
        first = read(0) if count else None
        return None if first is None else cls(first, count, read, name, device, keep_zero_points)

    def _experts(self, start: int = 0) -> Iterator[Expert]:
        first = self._first
        for index in range(start, self._count):
            expert = (self._read(index) or ()) if index else first
            if layout(expert) != layout(first):
                raise NotImplementedError(
                    f"{self._name(index)}: this expert is {', '.join(map(describe, expert))}, "
                    f"but the first is {', '.join(map(describe, first))}; "
                    "a layer's experts must have one format"
                )
            yield expert

    def stacked(self) -> dict[str, Any]:
        """A copy of them all, as the arguments of `MoE` and of its `load_weights`."""
        return stack(self._experts(), (self._count,), self._zero_points, self._device)

    def single(self) -> dict[str, Any]:
        """A copy of the first, as the arguments of `SharedExpert`."""
        return stack([self._first], (), self._zero_points, self._device)

    def row_bytes(self, **options: Any) -> int:
        """Of each expert, in the layer that `build` would give."""
        weights = stack([self._first], (1,), self._zero_points, self._device)
        return row_bytes(MoE(**weights, **options))

    def build(self, **options: Any) -> Experts:
        """Packs one expert at a time, so that no second copy of them all exists."""
        weights = stack([self._first], (1,), self._zero_points, self._device)
        layer = MoE(**weights, capacity=self._count, **options)
        nbytes = self._count * count_bytes(weights)
        del weights
        for row, expert in enumerate(self._experts(1), start=1):
            try:
                layer.pack_expert(row, **stack([expert], (), self._zero_points, self._device))
            except (ValueError, NotImplementedError) as error:
                raise type(error)(f"{self._name(row)}: {error}") from error
        w1, w2 = self._first[0], self._first[-1]
        columns = range(w2.first_column, w2.first_column + w2.shape[1])
        return Experts(layer, (w1.format, w2.format), nbytes, (columns,))
