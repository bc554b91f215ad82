"""Checks of Python types, and tensors in the form that the library reads."""

import torch

_ALIGNMENT = 16


def require_type(name: str, value: object, kind: type, *, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if it is contiguous and aligned, and otherwise a copy that is."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if is_dense(tensor):
        return tensor
    if tensor.element_size() == 1:  # torch cannot copy every one-byte dtype as itself.
        copy = tensor.view(torch.uint8).clone(memory_format=torch.contiguous_format)
        return copy.view(tensor.dtype)
    return tensor.clone(memory_format=torch.contiguous_format)


def dense_or_none(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """For scales and the like, which need no more than their own alignment."""
    if tensor is None or (tensor.is_contiguous() and not tensor.requires_grad):
        return tensor
    return tensor.detach() if tensor.is_contiguous() else dense(tensor)
