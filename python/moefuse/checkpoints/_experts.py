"""Builds a layer from stored experts, or from one rank's part of them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from moefuse._layer import MoE
from moefuse.checkpoints._checkpoint import Expert
from moefuse.checkpoints._matrix import Matrix, dtype_name
from moefuse.checkpoints._stack import Stack

_WIDTH_UNIT = 16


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
    layer: MoE
    formats: tuple[str, str]  # Of W1 and W2.
    nbytes: int


@dataclass(frozen=True)
class Stacked:
    weights: dict[str, Any]  # The arguments of `MoE` and of its `load_weights`.
    formats: tuple[str, str]
    nbytes: int


def layout(expert: Expert) -> list[object]:
    return [matrix.layout() for matrix in expert]


def _describe(matrix: Matrix) -> str:
    details = [f"groups of {matrix.block[1]}"] if matrix.format == "int4" else []
    if matrix.format == "int4" and matrix.scale is not None:
        details.append(f"{dtype_name(matrix.scale.dtype)} scales")
    details += ["zero points"] * (matrix.zero_point is not None)
    details += ["bias"] * (matrix.bias is not None)
    return matrix.format + (f" ({', '.join(details)})" if details else "")


def cut_width(expert: Expert, share: Share) -> Expert | None:
    """The expert's part of I, cut between scale groups. None if there are too few to go round."""
    if share == WHOLE:
        return expert
    *w1, down = expert
    columns = share.of(down.shape[1], math.lcm(_WIDTH_UNIT, down.column_unit))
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


def stack_experts(
    count: int,
    read: Callable[[int], Expert | None],
    name: Callable[[int], str],
    device: torch.device,
) -> Stacked | None:
    """`read(0)` to `read(count - 1)`, or None if this rank holds nothing."""
    first = read(0) if count else None
    if first is None:
        return None
    if len({_describe(matrix) for matrix in first[:-1]}) > 1:
        raise NotImplementedError(
            f"{name(0)}: gate is {_describe(first[0])} and up is {_describe(first[1])}; "
            "they must have the same format"
        )
    stacks = [Stack(matrix, count, device) for matrix in first]
    for index in range(count):
        expert = (read(index) or ()) if index else first
        if layout(expert) != layout(first):
            raise NotImplementedError(
                f"{name(index)}: this expert is {', '.join(map(_describe, expert))}, but the first "
                f"is {', '.join(map(_describe, first))}; a block's experts must have one format"
            )
        for stack, matrix in zip(stacks, expert, strict=True):
            stack.put(index, matrix)

    w1_zero_points = any(stack.has_zero_points() for stack in stacks[:-1])
    w1 = [stack.finish(w1_zero_points) for stack in stacks[:-1]]
    w2 = stacks[-1].finish(stacks[-1].has_zero_points())
    biases = [part.bias for part in w1 if part.bias is not None]
    weights = {
        "w1": (w1[0].weights, w1[1].weights) if len(w1) == 2 else w1[0].weights,
        "w2": w2.weights,
        "w1_bias": torch.cat(biases, dim=1) if biases else None,
        "w2_bias": w2.bias,
    }
    return Stacked(weights, (w1[0].format, w2.format), sum(part.nbytes for part in (*w1, w2)))


def build_experts(
    count: int,
    read: Callable[[int], Expert | None],
    name: Callable[[int], str],
    device: torch.device,
    **options: Any,
) -> Experts | None:
    stacked = stack_experts(count, read, name, device)
    if stacked is None:
        return None
    return Experts(MoE(**stacked.weights, **options), stacked.formats, stacked.nbytes)
