"""Has vLLM's loader give each rank whole scale groups, so that the last ranks hold fewer or none.

vLLM would cut every tensor into equal parts, wherever its groups end.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def _load_part(
    load: Callable[..., None],
    moe: Any,
    *,
    expert_data: torch.Tensor,
    shard_dim: int,
    loaded_weight: torch.Tensor,
    load_full: bool = False,
    **others: Any,
) -> None:
    part = expert_data
    if "shard_id" in others and moe.is_act_and_mul:
        part = part.chunk(2, shard_dim)[others["shard_id"] == "w3"]
    size, found = part.shape[shard_dim], loaded_weight.shape[shard_dim]
    whole = -(-moe.intermediate_size * size // moe.intermediate_size_per_partition)
    if found != whole:
        raise ValueError(
            f"an expert's tensor has the shape {tuple(loaded_weight.shape)}, but a width of "
            f"{moe.intermediate_size} needs {whole} in place of {found}"
        )
    start = min(moe.tp_rank * size, whole)
    own = loaded_weight.narrow(shard_dim, start, min(size, whole - start))
    part.zero_()
    load(expert_data=expert_data, shard_dim=shard_dim, loaded_weight=own, load_full=True, **others)


def _load_zeros(
    load: Callable[..., Any],
    moe: Any,
    axis: int,
    param: torch.Tensor,
    loaded_weight: torch.Tensor,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Zero points of AWQ or GPTQ, [groups, outputs / 8], which MoeWNA16Method cuts by itself."""
    shape = list(loaded_weight.shape)
    width = moe.tp_size * moe.intermediate_size_per_partition
    shape[axis] = shape[axis] * (width - moe.intermediate_size) // moe.intermediate_size
    padded = torch.cat((loaded_weight, loaded_weight.new_zeros(shape)), axis)
    return load(param, padded, *arguments, **options)


def load_whole_groups(layer: Any, method: Any) -> None:
    moe = layer.moe_config
    for name in ("_load_w13", "_load_w2"):
        vars(layer)[name] = partial(_load_part, getattr(layer, name), moe)
    if type(method).__name__ == "MoeWNA16Method" and method.quant_config.has_zp:
        for axis, zeros in enumerate((layer.w2_qzeros, layer.w13_qzeros)):
            zeros.weight_loader = partial(_load_zeros, zeros.weight_loader, moe, axis)
