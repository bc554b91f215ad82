"""The expert that every token passes through."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from moefuse import _layer_arguments as convert
from moefuse._activation import Activation, activation_to_native
from moefuse._arguments import dense, require_own_values, require_type
from moefuse._expert_rows import moved
from moefuse._layer_arguments import Scale, Weight


@dataclass(frozen=True, eq=False)
class SharedExpert:
    """An MLP of any width and format, whose result a layer adds to its routed experts'.

    `w1` is [N, H] or a pair (gate, up), and `w2` is [H, I]. With `gate_weight` [1, H], the result
    is first multiplied by sigmoid(x @ gate_weight.T). The rest mean what they do for a MoE. Where
    `activation`, `gate_up` or `act_format` is None it is the layer's, except that `act_format` is
    "auto" if these weights do not run with the layer's.
    """

    w1: Weight | Sequence[Weight]
    w2: Weight
    gate_weight: torch.Tensor | None = None
    _: KW_ONLY
    activation: str | Activation | None = None
    gate_up: str | None = None
    w1_bias: torch.Tensor | None = None
    w2_bias: torch.Tensor | None = None
    act_format: str | None = None
    x_scale: Scale = None
    h_scale: Scale = None

    def __post_init__(self) -> None:
        require_type("gate_weight", self.gate_weight, torch.Tensor, optional=True)
        require_type("gate_up", self.gate_up, str, optional=True)
        require_type("act_format", self.act_format, str, optional=True)

    @property
    def _weights(self) -> tuple[Any, Any, Any, Any]:
        return self.w1, self.w2, self.w1_bias, self.w2_bias

    def _to(self, device: torch.device) -> "SharedExpert":
        names = ("w1", "w2", "gate_weight", "w1_bias", "w2_bias")
        return replace(self, **{name: moved(getattr(self, name), device) for name in names})


def shared_to_native(shared: SharedExpert) -> dict[str, Any]:
    """What the binding's to_shared() reads. It may hold dense copies, so keep it alive."""
    activation, gate = shared.activation, shared.gate_weight
    if activation is not None and not isinstance(activation, Activation):
        activation = Activation(activation)
    require_own_values("gate_weight", gate)
    try:
        weights = convert.weights_to_native(
            *shared._weights, shared.x_scale, shared.h_scale, is_stack=False
        )
    except (TypeError, ValueError) as error:
        raise type(error)(f"shared expert: {error}") from None
    return weights | {
        "gate_weight": None if gate is None else dense(gate),
        "activation": None if activation is None else activation_to_native(activation),
        "gate_up": shared.gate_up,
        "act_format": shared.act_format,
    }
