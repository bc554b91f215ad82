"""Makes sure that SGLang's loaders fill the experts' parameters.

Its models skip a checkpoint's tensor in silence if no parameter has the name that they expect.
"""

from collections.abc import Callable
from typing import Any

import torch

from moefuse.integrations._engines._weights import expert_parameters

_MARK = b"nothing is here."


def _heads(layer: Any) -> dict[str, torch.Tensor]:
    """The first bytes of each expert's codes, for W1 and W2."""
    parameters = expert_parameters(layer)
    largest = (
        max((name for name in parameters if name.startswith(w)), key=lambda n: parameters[n].nbytes)
        for w in ("w13_", "w2_")
    )
    return {
        name: parameters[name].data.flatten(1).view(torch.uint8)[:, : len(_MARK)]
        for name in largest
    }


def _mark(like: torch.Tensor) -> torch.Tensor:
    return like.new_tensor(list(_MARK))


def mark_unloaded(layer: Any) -> None:
    for heads in _heads(layer).values():
        heads.copy_(_mark(heads))


def require_loaded(layer: Any, where: str) -> None:
    for name, heads in _heads(layer).items():
        if missing := (heads == _mark(heads)).all(1).nonzero().flatten().tolist():
            raise ValueError(
                f"{where}: SGLang loaded nothing into {name} for {len(missing)} of this rank's "
                f"{len(heads)} experts, the first being {missing[0]}. The checkpoint lacks them, "
                "or has names that this model's loader does not know"
            )


def settle_dummy_scales(layer: Any) -> None:
    """SGLang's random values may be negative, and a whole matrix's scale must not be."""
    for name, parameter in expert_parameters(layer).items():
        if "scale" in name and parameter.dtype == torch.float32:
            parameter.data.fill_(1)


def accept_packed_names(layer: Any) -> None:
    """Few models rename compressed-tensors' `weight_packed` to the MXFP4 method's `weight`."""
    for name in ("w13_weight", "w2_weight"):
        stock = getattr(layer, name)
        alias = torch.nn.Parameter(stock.data, requires_grad=False)
        vars(alias).update(vars(stock))
        setattr(layer, f"{name}_packed", alias)


def transpose_zero_points(layer: Any) -> None:
    """The INT4 scheme holds all its tensors transposed, but the loader turns only the others."""

    def turning(load: Callable[..., None]) -> Callable[..., None]:
        return lambda parameter, tensor, *a, **k: load(parameter, tensor.T, *a, **k)

    for name, parameter in expert_parameters(layer).items():
        if name.endswith("zero_point"):
            vars(parameter)["weight_loader"] = turning(vars(parameter)["weight_loader"])
