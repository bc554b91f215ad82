"""Checks of Python types, and tensors in the form that the library reads."""

import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from moefuse._torch_internals import is_wrapper

INT_MAX = 2**31 - 1
MAX_EXPERTS = 1 << 15  # Over all ranks. No list of options needs more entries.
_ALIGNMENT = 16
_MAX_ROWS, _MAX_COLUMNS = INT_MAX - 1024, 1 << 24  # Of any matrix that the library takes.
_MAX_LOCAL_EXPERTS = 4096
_CHEAP_COPY = _MAX_COLUMNS  # Elements.


def require_type(name: str, value: object, kind: type, *, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        raise TypeError(f"{name} must be of type {kind.__name__}, got {type(value).__name__}")


def check_readable(**arguments: object) -> None:
    """Explains a failed call: torch cannot even hand the library a tensor on, say, meta."""
    for name, value in arguments.items():
        device = getattr(value, "device", None)
        if isinstance(device, torch.device) and device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on {device}; moefuse runs on cpu and cuda") from None


def as_int(name: str, value: Any) -> int:
    """An integer of any kind, if it fits the library's."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an int, got {type(value).__name__}") from None
    if abs(number) > INT_MAX:
        raise ValueError(f"{name} is {number}; the limit is {INT_MAX}")
    return number


def as_int_or_none(name: str, value: Any) -> int | None:
    return None if value is None else as_int(name, value)


def _check_length(name: str, length: int) -> None:
    if length > MAX_EXPERTS:
        raise ValueError(f"{name} has more entries than the limit of {MAX_EXPERTS}")


def as_list(name: str, values: Any) -> list[Any]:
    """The items of a tensor or of any iterable, which may be endless."""
    if isinstance(values, torch.Tensor):
        _check_length(name, values.numel())
        values = values.tolist()
    if not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a sequence, got {type(values).__name__}")
    items = list(itertools.islice(values, MAX_EXPERTS + 1))
    _check_length(name, len(items))
    return items


def as_floats(name: str, value: Any) -> list[float]:
    """The values of a number, a sequence or a tensor."""
    if isinstance(value, torch.Tensor | Sequence):
        _check_length(name, value.numel() if isinstance(value, torch.Tensor) else len(value))
    try:
        values = torch.as_tensor(value, dtype=torch.float64, device="cpu").flatten().tolist()
    except (TypeError, ValueError):
        raise TypeError(f"{name} must hold numbers, got {value!r}") from None
    if not values:
        raise ValueError(f"{name} is empty; leave it unset for the default")
    return values


def require_own_values(name: str, tensor: torch.Tensor | None) -> None:
    """For tensors that the library keeps, so that no operator can unwrap them."""
    if tensor is not None and is_wrapper(tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a plain tensor")


def is_costly(tensor: torch.Tensor | None) -> bool:
    """Whether making it dense takes so much memory that its call is better checked first."""
    return tensor is not None and not tensor.is_contiguous() and tensor.numel() > _CHEAP_COPY


def _check_matrix_limits(name: str, shape: torch.Size) -> None:
    if shape[:-1].numel() > _MAX_ROWS or shape[-1:].numel() > _MAX_COLUMNS:
        raise ValueError(
            f"{name} has shape {list(shape)}; "
            f"the limits are {_MAX_ROWS} rows of {_MAX_COLUMNS} values"
        )


def check_stack_limits(name: str, shape: torch.Size) -> None:
    """For a tensor with an entry for each of a layer's experts."""
    if len(shape) > 1 and shape[0] > _MAX_LOCAL_EXPERTS:
        raise ValueError(f"{name} has {shape[0]} experts; the limit is {_MAX_LOCAL_EXPERTS}")
    _check_matrix_limits(name, shape)


def without_rows(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor that is otherwise alike, after the checks that it would escape."""
    shape = tensor.shape
    _check_matrix_limits(name, shape)
    return tensor.new_empty((*shape[:-2], 0, *shape[-1:]))


@contextlib.contextmanager
def trial_without_rows(name: str, shape: Sequence[int]) -> Iterator[None]:
    """Explains the zeros in what the library says of the results of `without_rows`."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{error} ({name} is {list(shape)}, checked without its rows)") from None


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
