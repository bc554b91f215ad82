"""Makes sure that SGLang's loaders fill the experts' parameters.

Its models skip a checkpoint's tensor in silence if no parameter has the name that they expect.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from moefuse._expert_rows import as_rows
from moefuse.integrations._engines._weights import expert_parameters

_MARK = b"nothing is here."


def _heads(stack: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The first bytes of each expert's part, and as much of the mark."""
    heads = as_rows(stack)[:, : len(_MARK)]
    return heads, heads.new_tensor(list(_MARK[: heads.shape[1]]))


def mark_unloaded(stacks: Mapping[str, torch.Tensor]) -> None:
    for heads, mark in map(_heads, stacks.values()):
        heads.copy_(mark)


def require_loaded(stacks: Mapping[str, torch.Tensor], where: str) -> None:
    for name, stack in stacks.items():
        heads, mark = _heads(stack)
        if missing := (heads == mark).all(1).nonzero().flatten().tolist():
            raise ValueError(
                f"{where}: SGLang loaded nothing into {name} for {len(missing)} of this rank's "
                f"{len(heads)} experts, the first being {missing[0]}. The checkpoint lacks them, "
                "or has names that this model's loader does not know. If that is a shared expert "
                "in another format, pass --disable-shared-experts-fusion"
            )


def settle_dummy_scales(stacks: Mapping[str, torch.Tensor]) -> None:
    """SGLang's random values may be negative, and a whole matrix's scale must not be."""
    for name, stack in stacks.items():
        if "scale" in name and stack.dtype == torch.float32:
            stack.fill_(1)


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
