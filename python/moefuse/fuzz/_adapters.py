"""Random LoRA adapters, and a call's use of them."""

from dataclasses import dataclass
from typing import Any

import torch

import moefuse as mf
from moefuse.fuzz._layers import Random
from moefuse.fuzz._oracle import Arguments

_SCALES = (1.0, 0.3, 2.0, -1.7)


@dataclass
class Lora:
    """`adapters` has the arguments of each `load_adapter`, and the rest are those of a call."""

    adapters: list[Arguments]
    adapter_ids: torch.Tensor | None = None
    w1_delta: torch.Tensor | None = None

    def load(self, layer: mf.MoE) -> None:
        """Reserves for one adapter at a time, so the earlier ones must survive each growth."""
        layer.reserve_adapters(0, 0)
        for index, adapter in enumerate(self.adapters):
            ranks = [adapter[name][0].shape[1] if adapter[name] else 0 for name in ("w1", "w2")]
            layer.reserve_adapters(index + 1, ranks)
            layer.load_adapter(index, **adapter)

    def factors(self, name: str, expert: int, tokens: torch.Tensor) -> list[Any]:
        """For each adapter of w1 or w2: a mask of its `tokens`, and its A and B as stored."""
        if self.adapter_ids is None:
            return []
        return [
            (
                self.adapter_ids[tokens] == index,
                pair[0][expert].bfloat16().double(),
                (pair[1][expert].float() * adapter["scale"]).bfloat16().double(),
            )
            for index, adapter in enumerate(self.adapters)
            if (pair := adapter[name])
        ]


def w1_rows(arguments: Arguments) -> int:
    w1 = arguments["w1"]
    return int(2 * w1[0].shape[1] if isinstance(w1, tuple) else w1.shape[1])


def random_adapters(
    arguments: Arguments,
    ranks: list[tuple[int, int]],
    random: Random,
    gains: tuple[float, float] = (1, 1),
) -> list[Arguments]:
    """One for each pair of ranks. Each changes its matrices by about half their size."""
    experts, hidden, intermediate = arguments["w2"].shape

    def pair(rank: int, rows: int, columns: int, size: float) -> Any:
        if rank == 0:
            return None
        a = random.normal(experts, rank, columns) / columns**0.5
        return a.bfloat16(), random.normal(experts, rows, rank) * (size / rank**0.5)

    adapters = []
    for index, (rank1, rank2) in enumerate(ranks):
        scale = _SCALES[index % len(_SCALES)]
        w1 = pair(rank1, w1_rows(arguments), hidden, gains[0] / 2 / scale)
        w2 = pair(rank2, hidden, intermediate, gains[1] / 2 / scale)
        adapters.append({"w1": w1, "w2": w2, "scale": scale})
    return adapters
