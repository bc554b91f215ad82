"""The function between a layer's two projections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from moefuse._arguments import as_floats, require_type
from moefuse._native import lib

Constant = float | Sequence[float] | torch.Tensor | None


@dataclass(frozen=True, eq=False)
class Activation:
    """An activation and its constants, each a float or one value for each expert in `w1`.

    swiglu and situ have all three constants, powlu has `alpha` and `limit`, swiglu_step and
    clamped_relu2 have `limit`, and the others have none.
    """

    name: str
    alpha: Constant = None
    beta: Constant = None
    limit: Constant = None

    def __post_init__(self) -> None:
        require_type("activation", self.name, str)
        lib.validate_activation(activation_to_native(self))


def activation_to_native(activation: Activation) -> dict[str, Any]:
    constants = {
        name: [] if (value := getattr(activation, name)) is None else as_floats(name, value)
        for name in ("alpha", "beta", "limit")
    }
    return {"name": activation.name, **constants}
