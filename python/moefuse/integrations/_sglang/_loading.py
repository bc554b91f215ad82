"""Makes sure that SGLang's loaders fill the experts' parameters.

Its models skip a checkpoint's tensor in silence if no parameter has the name that they expect.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from moefuse._expert_rows import as_rows
from moefuse.integrations._engines._weights import expert_parameters
from moefuse.integrations._sglang._activations import row_order

_MARK = b"nothing is here."


def _heads(layer: Any, names: Iterable[str]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
    """The first bytes of each expert's gate, up and down in those parameters, and their mark."""
    has_halves = row_order(layer.moe_runner_config) == "gate_first"
    for name in names:
        parameter = getattr(layer, name)
        is_transposed = getattr(parameter, "is_transposed", False)
        rows = as_rows(parameter[:, 0] if is_transposed else parameter)
        for part in rows.chunk(2 if has_halves and name.startswith("w13_") else 1, dim=1):
            heads = part[:, : len(_MARK)]
            yield name, heads, heads.new_tensor(list(_MARK[: heads.shape[1]]))


def mark_unloaded(layer: Any, names: Iterable[str]) -> None:
    for _, heads, mark in _heads(layer, names):
        heads.copy_(mark)


def require_loaded(layer: Any, names: Iterable[str], where: str) -> None:
    for name, heads, mark in _heads(layer, names):
        if missing := (heads == mark).all(1).nonzero().flatten().tolist():
            raise ValueError(
                f"{where}: SGLang did not fill {name} for {len(missing)} of this rank's "
                f"{len(heads)} experts, the first being {missing[0]}. The checkpoint lacks a "
                "tensor, or has a name that this model's loader does not know. For a shared "
                "expert in another format, pass --disable-shared-experts-fusion"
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
