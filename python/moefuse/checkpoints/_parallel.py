"""How a block is divided among the ranks of a torch.distributed group."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from moefuse._router import Routes
from moefuse.checkpoints._experts import WHOLE, Share

_SCHEMES = ("expert", "expert_all_to_all", "tensor")


@dataclass(frozen=True)
class Parallel:
    scheme: str | None = None
    group: "dist.ProcessGroup | None" = None
    rank: Share = WHOLE

    @classmethod
    def join(cls, scheme: str | None, group: "dist.ProcessGroup | None") -> "Parallel":
        if scheme is None and group is None:
            return cls()
        if scheme not in _SCHEMES:
            raise ValueError(f"parallel is {scheme!r}, but must be one of {', '.join(_SCHEMES)}")
        if not dist.is_initialized():
            raise ValueError(
                f"parallel is {scheme!r}, but there is no process group; start with torchrun and "
                "call torch.distributed.init_process_group() first"
            )
        if dist.get_rank(group) < 0:
            raise ValueError("this process is not a member of group")
        return cls(scheme, group, Share(dist.get_rank(group), dist.get_world_size(group)))

    @property
    def sums_outputs(self) -> bool:
        """Whether every rank has the same tokens and computes a term of their result."""
        return self.scheme in ("expert", "tensor")

    @property
    def experts(self) -> Share:
        return WHOLE if self.scheme == "tensor" else self.rank

    @property
    def routed_width(self) -> Share:
        return self.rank if self.scheme == "tensor" else WHOLE

    @property
    def shared_width(self) -> Share:
        return self.rank if self.sums_outputs else WHOLE

    def _swap(self, rows: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        result = rows.new_empty((sum(received), *rows.shape[1:]))
        dist.all_to_all_single(result, rows, received, sent, group=self.group)
        return result

    def exchange(
        self,
        x: torch.Tensor,
        routes: Routes,
        num_experts: int,
        compute: Callable[[torch.Tensor, Routes], torch.Tensor],
    ) -> torch.Tensor:
        """Sends each token once to every rank that has an expert of its, and sums the replies."""
        owned = [Share(rank, self.rank.count).of(num_experts) for rank in range(self.rank.count)]
        ids = routes.ids
        wanted = torch.stack([((ids >= part.start) & (ids < part.stop)).any(1) for part in owned])
        ones = [1] * self.rank.count
        counts = wanted.sum(1)
        sent, received = torch.stack((counts, self._swap(counts, ones, ones))).tolist()
        tokens = wanted.nonzero()[:, 1]  # In the order of their ranks.

        their_x, their_ids, their_weights = (
            self._swap(rows[tokens], sent, received) for rows in (x, ids, routes.weights)
        )
        replies = self._swap(compute(their_x, Routes(their_ids, their_weights)), received, sent)

        total = torch.zeros_like(x, dtype=torch.float32)
        # One rank at a time, so that no row is added to twice at once and the sum repeats exactly.
        for rows, reply in zip(tokens.split(sent), replies.split(sent), strict=True):
            total.index_add_(0, rows, reply.float())
        return total.to(x.dtype)
