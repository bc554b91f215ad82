"""AITER's shuffle of MX scales."""

import torch

from moefuse.compat.aiter.ops.shuffle import _plain_copy

__all__ = ["e8m0_shuffle"]


def e8m0_shuffle(scale: torch.Tensor | None) -> torch.Tensor | None:
    """A copy in the plain order, without padding."""
    return None if scale is None else _plain_copy("scale", scale)
