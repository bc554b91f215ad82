"""AITER's shuffles. Callers treat the order as opaque, so these copy and keep the plain one.

`fused_moe` can then take shuffled and plain tensors alike, without the `is_shuffled` mark, which
a view of another dtype drops.
"""

import torch

from moefuse._arguments import require_type
from moefuse.compat._checks import as_bytes, refuse

__all__ = [
    "moe_shuffle_scale",
    "moe_shuffle_weight",
    "shuffle_scale",
    "shuffle_scale_a16w4",
    "shuffle_weight",
    "shuffle_weight_a16w4",
]


def _plain_copy(name: str, tensor: torch.Tensor) -> torch.Tensor:
    require_type(name, tensor, torch.Tensor)
    return as_bytes(tensor.detach()).clone(memory_format=torch.contiguous_format).view(tensor.dtype)


def shuffle_weight(
    x: torch.Tensor,
    layout: tuple[int, int] = (16, 16),
    use_int4: bool = False,
    is_guinterleave: bool = False,
    gate_up: bool = False,
) -> torch.Tensor:
    """A copy of `x` with `is_shuffled` set, the same for every layout and gate mode."""
    refuse(use_int4=use_int4)
    copy = _plain_copy("x", x)
    vars(copy)["is_shuffled"] = True
    return copy


def shuffle_weight_a16w4(src: torch.Tensor, NLane: int, gate_up: bool) -> torch.Tensor:
    """The same as `shuffle_weight`."""
    return shuffle_weight(src)


def shuffle_scale_a16w4(src: torch.Tensor, experts_cnt: int, gate_up: bool) -> torch.Tensor:
    """A copy of `src`."""
    return _plain_copy("src", src)


def moe_shuffle_weight(
    src: torch.Tensor,
    experts_cnt: int | None = None,
    is_guinterleave: bool = False,
    gate_up: bool = False,
) -> torch.Tensor:
    """The same as `shuffle_weight`."""
    return shuffle_weight(src)


def shuffle_scale(
    src: torch.Tensor | None,
    experts_cnt: int | None = None,
    is_guinterleave: bool = False,
    gate_up: bool = False,
) -> torch.Tensor | None:
    """A copy of `src`, without padding."""
    return None if src is None else _plain_copy("src", src)


moe_shuffle_scale = shuffle_scale
