"""Routed experts that are stored in several formats."""

from collections.abc import Sequence
from typing import Any

import torch

from moefuse._layer import MoE
from moefuse._router import Routes


class MixedMoE:
    """Is called like one `MoE`, and adds up the results of `layers`: one for each format.

    `held` has the ids of each layer's experts. Rows count all of them, in the order of their ids.
    Only the first layer may have a shared expert.
    """

    def __init__(self, layers: Sequence[MoE], held: Sequence[Sequence[int]]) -> None:
        self.layers, self._held = tuple(layers), held
        places = {
            expert: (layer, row)
            for layer, experts in zip(layers, held, strict=True)
            for row, expert in enumerate(experts)
        }
        self._rows = [places[expert] for expert in sorted(places)]
        first = layers[0]
        self.router, self.activation = first.router, first.activation
        self.device, self.backend = first.device, first.backend
        self.hidden_size, self.num_experts = first.hidden_size, first.num_experts
        self.local_experts = len(places)
        # The layers resolve "auto" each for itself. This is the first narrow result.
        formats = (layer.act_format for layer in layers)
        self.act_format = next((each for each in formats if each != "bf16"), "bf16")

    def __call__(
        self,
        x: torch.Tensor,
        routing: torch.Tensor | Routes | None = None,
        *,
        input_ids: torch.Tensor | None = None,
        router_input: torch.Tensor | None = None,
        adapter_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if self.router is not None and not isinstance(routing, Routes):
            if routing is None:
                routing = self.router.logits(x if router_input is None else router_input)
            routing = self.router(routing, input_ids)
        wide = x.float()  # So that the terms are rounded only once they are summed.
        first, *others = (layer(wide, routing, adapter_ids=adapter_ids) for layer in self.layers)
        return sum(others, first).to(x.dtype)

    def pack_expert(self, row: int, *weights: Any, **options: Any) -> None:
        layer, own_row = self._rows[row]
        layer.pack_expert(own_row, *weights, **options)

    def unpack_expert(self, row: int) -> dict[str, Any]:
        layer, own_row = self._rows[row]
        return layer.unpack_expert(own_row)

    def _without_shared(self) -> "MixedMoE":
        return MixedMoE([self.layers[0]._without_shared(), *self.layers[1:]], self._held)

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.layers))
