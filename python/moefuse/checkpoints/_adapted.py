"""What holds a model's active LoRA adapter. Another is copied over it, so no address moves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.nn import Buffer
from torch.nn.utils import parametrize

from moefuse._layer import MoE


class Update(NamedTuple):
    """Adds `b @ a` to a matrix, or to each of a stack. Gate's rows come before up's."""

    a: torch.Tensor
    b: torch.Tensor

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


class Place(NamedTuple):
    """The experts that a layer holds, and its part of their `width`."""

    layer: MoE
    ids: Sequence[int]
    columns: range

    def cut(self, w1: Update | None, w2: Update | None) -> tuple[Update | None, Update | None]:
        ids, columns = list(self.ids), slice(self.columns.start, self.columns.stop)
        if w1:
            halves = self.layer._info["w1_rows"] // len(self.columns)
            w1 = Update(w1.a[ids], w1.b.unflatten(1, (halves, -1))[ids, :, columns].flatten(1, 2))
        return w1, w2 and Update(w2.a[ids, :, columns], w2.b[ids])


class LowRank(torch.nn.Module):
    """The update of one dense matrix, in the dtype and on the device of `like`. It starts at 0."""

    def __init__(self, like: torch.Tensor) -> None:
        super().__init__()
        self.a: torch.Tensor = Buffer(like.new_zeros(0, like.shape[1]), persistent=False)
        self.b: torch.Tensor = Buffer(like.new_zeros(like.shape[0], 0), persistent=False)

    def reserve(self, rank: int) -> bool:
        """Whether it grew."""
        if (more := rank - len(self.a)) > 0:
            self.a, self.b = F.pad(self.a, (0, 0, 0, more)), F.pad(self.b, (0, more))
        return more > 0

    def write(self, update: Update | None) -> None:
        self.a.zero_()
        self.b.zero_()
        if update:
            self.a[: update.rank], self.b[:, : update.rank] = update

    def added_to(self, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return y + F.linear(F.linear(x.to(self.a.dtype), self.a), self.b).to(y.dtype)

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return torch.addmm(weight, self.b, self.a)


def _add_term(module: Any, inputs: tuple[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
    return module.low_rank.added_to(y, inputs[0])


class Attached:
    """Adapts a module's `weight`: by a term of its result if it `is_linear`, or else as read."""

    def __init__(self, module: Any, is_linear: bool) -> None:
        self._module, self._hook = module, None
        self.term = LowRank(module.weight)
        if is_linear:
            module.low_rank = self.term
            self._hook = module.register_forward_hook(_add_term)
        else:
            parametrize.register_parametrization(module, "weight", self.term)

    def remove(self) -> None:
        if self._hook is None:
            parametrize.remove_parametrizations(self._module, "weight", leave_parametrized=False)
        else:
            self._hook.remove()
            del self._module.low_rank


class Adapted:
    """A packed module's part of an adapter, by role.

    The roles are "w1" and "w2", the same after "shared_", and those of a block's `terms`.
    """

    def __init__(self, device: torch.device) -> None:
        self.places: dict[str, Sequence[Place]] = {}  # Of the layers that have room, by prefix.
        self.terms: dict[str, LowRank] = {}
        self.attached: list[Attached] = []  # Of those terms, the ones that add themselves.
        # For a layer with a SharedExpert, which takes no adapters: the rest of it, and a copy.
        self.apart: tuple[Any, Any] | None = None
        self.ranks: dict[str, int] = {}
        self.updates: Mapping[str, Update] = {}
        self._in_layers: Mapping[str, Update] = {}
        self._id = torch.full((), -1, dtype=torch.int32, device=device)

    def is_live(self) -> bool:
        """A graph includes the adapter even while it is off, so as to follow a switch."""
        return (
            torch.compiler.is_compiling()
            or bool(self.updates)
            or (self._id.is_cuda and torch.cuda.is_current_stream_capturing())
        )

    def options(self, prefix: str, x: torch.Tensor) -> dict[str, Any]:
        """For a call of the routed or the shared experts' layer."""
        return {"adapter_ids": self._id.expand(x.shape[:-1])} if prefix in self.places else {}

    def added_to(self, role: str, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        if role not in self.terms:
            return y
        with torch.autocast(x.device.type, enabled=False):
            return self.terms[role].added_to(y, x)

    def reserve(self, ranks: Mapping[str, int]) -> bool:
        """Whether anything grew. `places` and `terms` must already cover the roles."""
        ranks = self.ranks | {role: max(n, self.ranks.get(role, 0)) for role, n in ranks.items()}
        for prefix, places in self.places.items():
            for place in places:
                place.layer.reserve_adapters(1, [ranks.get(prefix + w, 0) for w in ("w1", "w2")])
        for role, term in self.terms.items():
            term.reserve(ranks.get(role, 0))
        before, self.ranks = self.ranks, ranks
        return ranks != before

    def write(self, updates: Mapping[str, Update]) -> None:
        if updates and updates is not self._in_layers:
            self._in_layers = {}
            for prefix, places in self.places.items():
                w1, w2 = (updates.get(prefix + each) for each in ("w1", "w2"))
                for place in places:
                    place.layer.load_adapter(0, *place.cut(w1, w2))
            self._in_layers = updates
        for role, term in self.terms.items():
            term.write(updates.get(role))
        self._id.fill_(0 if updates else -1)
        self.updates = updates

    def release(self) -> None:
        for each in self.attached:
            each.remove()
        for places in self.places.values():
            for place in places:
                place.layer.release_adapters()
