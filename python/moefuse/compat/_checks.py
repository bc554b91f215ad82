"""Checks that name an argument as the other library does."""

import functools
import math
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, TypeVar

import torch

from moefuse._arguments import dense, require_type

E4M3 = torch.float8_e4m3fn
HALVES = (torch.bfloat16, torch.float16)
E2M1_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_BYTES = (torch.uint8, E4M3, torch.float8_e8m0fnu)

_Member = TypeVar("_Member", bound=Enum)
_Function = TypeVar("_Function", bound=Callable[..., Any])


def also_named(**names: str) -> Callable[[_Function], _Function]:
    """Lets a function take each of these keywords for the parameter that it names."""

    def decorate(function: Any) -> Any:
        @functools.wraps(function)
        def renaming(*arguments: Any, **options: Any) -> Any:
            renamed = {names[key]: options.pop(key) for key in names if key in options}
            return function(*arguments, **options, **renamed)

        return renaming

    return decorate


def member(name: str, value: Any, kind: type[_Member]) -> _Member:
    try:
        return kind(value)
    except ValueError:
        known = ", ".join(f"{each.name} ({each.value})" for each in kind)
        raise ValueError(f"{name} is {value!r}; expected one of {known}") from None


def refuse(**is_asked_for: object) -> None:
    for name, asked in is_asked_for.items():
        if asked:
            raise NotImplementedError(f"moefuse does not support {name}; leave it at its default")


def refuse_given(call: Mapping[str, Any], *names: str) -> None:
    refuse(**{name: call.get(name) is not None for name in names})


def typed(name: str, tensor: Any, *dtypes: torch.dtype) -> torch.Tensor:
    require_type(name, tensor, torch.Tensor)
    if tensor.dtype not in dtypes:
        expected = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {expected}")
    return tensor


def shaped(name: str, tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    require_type(name, tensor, torch.Tensor)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}")
    return tensor


def ranked(name: str, tensor: torch.Tensor, *axes: str) -> torch.Tensor:
    require_type(name, tensor, torch.Tensor)
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [{', '.join(axes)}]")
    return tensor


def reshaped(name: str, tensor: torch.Tensor, *shape: int) -> torch.Tensor:
    """For tensors that callers also pass with their leading dimensions merged, or flat."""
    require_type(name, tensor, torch.Tensor)
    merged = tensor.ndim < len(shape) or tensor.squeeze().ndim <= 1
    if merged and tensor.numel() == math.prod(shape):
        return tensor.reshape(shape)
    return shaped(name, tensor, *shape)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """torch can index and copy bytes, which is not so for every narrow dtype."""
    if tensor.element_size() > 1 and tensor.stride(-1) != 1:
        tensor = dense(tensor).flatten().view(tensor.shape)
    return tensor.view(torch.uint8)
