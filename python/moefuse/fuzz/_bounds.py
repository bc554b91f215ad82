"""A layer's result, and how far from it the library's may lie.

Each row may be off by its roundings and by the steps that it could have taken. Where sums are
coarse, as on FP8 tensor cores, that can be several percent. But steps go either way, and a wrong
scale goes one way, so the rows that share an expert, a slot or a block of columns are also polled.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import moefuse as mf
from moefuse.fuzz._adapters import Lora
from moefuse.fuzz._oracle import Arguments
from moefuse.fuzz._reference import Pairs

# Of a row's size, for the roundings to BF16 that follow the second GEMM.
TOLERANCE = 0.01
# The median row's error, with no allowance for steps.
TYPICAL_TOLERANCE = 0.02
# The fewest rows for a median or a poll.
TYPICAL_ROWS = 32
# Steps are added as if they were orthogonal, which they only nearly are.
_STEP_MARGIN = 1.5
_POLLED_COLUMNS = 16


@dataclass
class Errors:
    """For each row. `share` is the part of its allowance that it uses, so above 1 it is wrong."""

    relative: torch.Tensor
    allowed: torch.Tensor
    share: torch.Tensor


def _votes(excess: torch.Tensor, limit: torch.Tensor) -> torch.Tensor:
    """1 for too large, -1 for too small, and 0 within the limit."""
    return torch.where(excess.abs() > limit, excess.sign(), 0)


class Bounds:
    """For MoE(**arguments)(x, routes). `a + b` bounds the sum of two layers' results.

    `on_gpu` admits the roundings that docs/formats.md states for a GPU. By default x decides. The
    rows outside the mask `only` are zero.
    """

    def __init__(
        self,
        arguments: Arguments,
        x: torch.Tensor,
        routes: mf.Routes,
        on_gpu: bool | None = None,
        only: torch.Tensor | None = None,
        lora: Lora | None = None,
    ) -> None:
        x = x.flatten(0, -2)
        pairs = Pairs(arguments, x, routes, x.is_cuda if on_gpu is None else on_gpu, only, lora)

        def by_token(values: torch.Tensor) -> torch.Tensor:
            sums = values.new_zeros(len(values), len(x), values.shape[2])
            return sums.index_add_(1, pairs.tokens, values)

        self._layers = [pairs]
        self._tokens = len(x)
        self._answers = by_token(pairs.terms)
        # Slots can cancel each other, but their rounding errors do not.
        self._term_squares = by_token(pairs.terms.norm(dim=-1, keepdim=True) ** 2)[..., 0]
        # An expert that a token names twice takes the same steps twice.
        self._step_squares = by_token(pairs.step_squares * pairs.repeats[:, None])[..., 0]

    @classmethod
    def as_planned(
        cls,
        plan: mf.Plan,
        arguments: Arguments,
        x: torch.Tensor,
        routes: mf.Routes,
        on_gpu: bool | None = None,
        lora: Lora | None = None,
    ) -> "Bounds":
        """For an adaptive layer, each of whose passes has the format that `plan` gives it."""
        formats = [each.act_format for each in plan.passes for _ in range(each.tokens)]
        parts = []
        for format in dict.fromkeys(formats):
            only = torch.tensor([each == format for each in formats], device=x.device)
            parts.append(cls(arguments | {"act_format": format}, x, routes, on_gpu, only, lora))
        return sum(parts[1:], parts[0])

    def __add__(self, other: "Bounds") -> "Bounds":
        """Each layer rounds h in a way of its own, so the ways multiply."""
        total = copy.copy(self)
        total._layers = self._layers + other._layers
        for name in ("_answers", "_term_squares", "_step_squares"):
            sums = getattr(self, name)[:, None] + getattr(other, name)
            setattr(total, name, sums.flatten(0, 1))
        return total

    def _sizes(self, dtype: torch.dtype) -> torch.Tensor:
        sizes = torch.maximum(self._answers.norm(dim=-1), self._term_squares.sqrt())
        limits = torch.finfo(dtype)
        underflow = limits.tiny * (limits.eps if dtype == torch.float16 else 2**8)
        return sizes + (sizes > 0) * underflow * self._answers.shape[2] ** 0.5 / TOLERANCE

    def errors(self, got: torch.Tensor) -> Errors:
        """A row that should be zero must be exactly so."""
        distance = (got.flatten(0, -2).double() - self._answers).norm(dim=-1)
        distance, sizes = distance.nan_to_num(math.inf, math.inf), self._sizes(got.dtype)
        allowed = TOLERANCE * sizes + _STEP_MARGIN * self._step_squares.sqrt()
        share, nearest = torch.where(distance == 0, 0, distance / allowed).min(0, keepdim=True)
        return Errors((distance / sizes).amin(0), (allowed / sizes).gather(0, nearest)[0], share[0])

    def _polls(self, got: torch.Tensor) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """For each kind of part: the sum of the votes on each, and how many rows voted.

        A row votes on the error along the part alone, where steps count for little.
        """
        answer, sizes = self._answers[0], self._sizes(got.dtype)[0]
        error = got.flatten(0, -2).double() - answer
        for pairs in self._layers:
            terms = pairs.terms[0]
            excess = torch.linalg.vecdot(error[pairs.tokens], terms) / terms.norm(dim=-1)
            votes = _votes(excess, TOLERANCE * sizes[pairs.tokens])
            say = 1 / pairs.repeats.double()
            for name, part in [("expert", pairs.experts), ("slot", pairs.slots)]:
                yield name, part.bincount(votes * say), part.bincount(say)

        error, answer = (each.unflatten(1, (-1, _POLLED_COLUMNS)) for each in (error, answer))
        norms = answer.norm(dim=-1)
        limits = TOLERANCE * torch.maximum(norms, sizes[:, None] / norms.shape[1] ** 0.5)
        votes = _votes(torch.linalg.vecdot(error, answer) / norms, limits)
        yield f"{_POLLED_COLUMNS}-column block", votes.sum(0), (norms > 0).sum(0)

    def h_mismatch(self, got: torch.Tensor) -> str | None:
        """What is wrong with a call's `h_out`, all of whose bytes were 0xFF before, or None."""
        got = got.view(self._tokens, -1, got.shape[-1])
        is_written = (got.view(torch.uint8) != 255).any(-1)
        for pairs in self._layers:
            distance = (got[pairs.tokens, pairs.slots] - pairs.h).norm(dim=-1)
            underflow = torch.finfo(got.dtype).tiny * got.shape[-1] ** 0.5
            allowed = TOLERANCE * pairs.h.norm(dim=-1) + pairs.h_doubt.norm(dim=-1) + underflow
            if wrong := int((~(distance <= allowed)).sum()):
                return f"{wrong} of {len(distance)} rows of h are wrong"
            is_written[pairs.tokens, pairs.slots] = False
        return "h was written for a slot without a local expert" if is_written.any() else None

    def mismatch(self, got: torch.Tensor) -> str | None:
        """What is wrong, or None."""
        errors = self.errors(got)
        if bad := (errors.share > 1).nonzero().flatten().tolist():
            worst = int(errors.share.argmax())
            return (
                f"{len(bad)} of {len(errors.share)} rows are wrong (first {bad[:8]}); row {worst} "
                f"is off by {errors.relative[worst]:.3g}, where {errors.allowed[worst]:.3g} is "
                "allowed"
            )
        if errors.relative.isfinite().sum() < TYPICAL_ROWS:
            return None
        if (typical := errors.relative.nanmedian()) > TYPICAL_TOLERANCE:
            return f"the median row is off by {typical:.3g}, where {TYPICAL_TOLERANCE} is allowed"
        for name, votes, rows in self._polls(got):
            for part in ((rows >= TYPICAL_ROWS) & (2 * votes.abs() > rows)).nonzero().flatten():
                return (
                    f"{name} {int(part)} is too {'large' if votes[part] > 0 else 'small'} in most "
                    f"of its {rows[part]:.0f} rows"
                )
        return None
