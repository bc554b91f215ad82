"""Puts the updates of experts, however PEFT stored them, into the layout that layers take."""

from typing import Any, NamedTuple

import torch

from moefuse.checkpoints._adapted import Update
from moefuse.integrations._packed_experts import matrix_names


class Stacks(NamedTuple):
    """What transformers' own experts module says of a packed one."""

    experts: int
    shapes: dict[str, tuple[int, ...]]  # [N, K] of W1 and W2, by their parameters' names.
    is_transposed: bool
    is_marked: bool  # As transposed.
    is_interleaved: bool

    @classmethod
    def of(cls, module: Any) -> "Stacks":
        is_marked = getattr(module, "is_transposed", False)
        is_llama4 = not hasattr(module, "has_gate")  # The one family without the interface.
        names = ("gate_up_proj", "down_proj") if is_llama4 else matrix_names(module)
        step = -1 if is_marked or is_llama4 else 1
        shapes = {name: tuple(getattr(module, name).shape[1:])[::step] for name in names}
        is_interleaved = not is_llama4 and module.has_gate and not module.is_concatenated
        return cls(len(module.down_proj), shapes, step < 0, is_marked, is_interleaved)

    @property
    def is_gated(self) -> bool:
        return "gate_up_proj" in self.shapes

    def parts(self) -> dict[str, tuple[int, ...]]:
        """The shapes of one expert's projections."""
        down = self.shapes["down_proj"]
        return dict.fromkeys(["gate", "up"][not self.is_gated :], down[::-1]) | {"down": down}

    def unpack(self, name: str, packed: Update, turned: bool) -> Update:
        """Expert e has a run of A's rows, but every E-th column of B.

        If they are `turned`, their product is the transpose of the update.
        """
        a = packed.a.unflatten(0, (self.experts, -1))
        b = packed.b.unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        a, b = (b.mT, a.mT) if turned else (a, b)
        if self.is_interleaved and name != "down_proj":
            b = torch.cat([b[:, ::2], b[:, 1::2]], dim=1)
        return Update(a.contiguous(), b.contiguous())


def stacked(updates: dict[int, Update], count: int) -> Update:
    """Experts that have none get zeros, and so do lower ranks."""
    first, rank = next(iter(updates.values())), max(each.rank for each in updates.values())
    a = first.a.new_zeros(count, rank, first.a.shape[1])
    b = first.b.new_zeros(count, first.b.shape[0], rank)
    for index, each in updates.items():
        a[index, : each.rank], b[index, :, : each.rank] = each
    return Update(a, b)


def side_by_side(gate: Update | None, up: Update | None) -> Update:
    """As one update of W1, whose rank is the sum of theirs."""
    halves = {index: each for index, each in enumerate((gate, up)) if each}
    blocks = [each.b.new_zeros(len(each.b), 2, *each.b.shape[1:]) for each in halves.values()]
    for block, (index, each) in zip(blocks, halves.items(), strict=True):
        block[:, index] = each.b
    a = torch.cat([each.a for each in halves.values()], dim=1)
    return Update(a, torch.cat(blocks, dim=-1).flatten(1, 2))
