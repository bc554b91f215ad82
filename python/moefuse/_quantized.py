"""Quantised tensors and the forms in which the library and operators take them."""

import operator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from moefuse._arguments import (
    as_int,
    as_int_or_none,
    dense,
    dense_or_none,
    is_costly,
    require_type,
    trial_without_rows,
    without_rows,
)
from moefuse._native import follow_torch_threads, lib
from moefuse._ops import define_op, is_direct
from moefuse._torch_internals import register_container

CODE_BITS: dict[str, int] = {str(name): bits for name, bits in lib.format_bits().items()}
_PARTS = ("data", "scale", "tensor_scale", "zero_point")
_TENSORS = (*_PARTS, "_history")
_FP8_BLOCK = 128

# How an operator takes a QuantizedTensor, or without a format a plain one.
OPERANDS = (
    "str? format, int row_offset, int column_offset, Tensor data, Tensor? scale, "
    "Tensor? tensor_scale, Tensor? zero_point, Tensor? history"
)


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedTensor:
    """Plain row-major codes: value = (code - zero_point) * scale * tensor_scale.

    Dtypes and shapes are checked where the tensor is used. `block_offset` is the (row, column) at
    which a shard starts inside its first fp8_block scale block.
    """

    format: str
    data: torch.Tensor
    scale: torch.Tensor | None = None
    _: KW_ONLY
    tensor_scale: torch.Tensor | None = None
    zero_point: torch.Tensor | None = None
    block_offset: tuple[int, int] = (0, 0)
    _history: torch.Tensor | None = None  # See history_of.

    def __post_init__(self) -> None:
        require_type("format", self.format, str)
        if self.format not in CODE_BITS:
            known = ", ".join(CODE_BITS)
            raise ValueError(f"format is {self.format!r}; expected one of {known}")
        for name in _PARTS:
            require_type(name, getattr(self, name), torch.Tensor, optional=name != "data")
        if len(self.block_offset) != 2:
            raise ValueError(f"block_offset is {self.block_offset}; expected (row, column)")
        for start in self.block_offset:
            as_int("block_offset", start)

    @property
    def shape(self) -> torch.Size:
        """The shape of the values, which for four-bit formats is twice as wide as `data`."""
        if CODE_BITS[self.format] != 4 or self.data.ndim == 0:
            return self.data.shape
        return torch.Size((*self.data.shape[:-1], 2 * self.data.shape[-1]))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and of every scale."""
        return sum(part.nbytes for part in self._parts().values())

    def to(self, device: torch.device | str | int) -> "QuantizedTensor":
        """The same tensor on `device`."""
        target = torch.device(device)
        moved: dict[str, Any] = {name: part.to(target) for name, part in self._parts().items()}
        return replace(self, **moved)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values, in float32 or bfloat16."""
        if is_direct(tensors_of(self, "tensor")):
            return _dequantize(self, dtype)
        return _dequantize_op(dtype, *to_operands(self))

    def _parts(self) -> dict[str, torch.Tensor]:
        return {name: part for name in _PARTS if (part := getattr(self, name)) is not None}

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format!r}, shape={list(self.shape)}, device='{self.device}')"


def tensors_of(tensor: torch.Tensor | QuantizedTensor, name: str) -> list[torch.Tensor]:
    if isinstance(tensor, torch.Tensor):
        return [tensor]
    if not isinstance(tensor, QuantizedTensor):
        raise TypeError(f"{name} must be a Tensor or QuantizedTensor, got {type(tensor).__name__}")
    parts = (tensor.data, tensor.scale, tensor.tensor_scale, tensor.zero_point, tensor._history)
    return [part for part in parts if part is not None]


def to_native(tensor: torch.Tensor | QuantizedTensor) -> Any:
    """What the binding's to_quantized() reads. It may hold dense copies, so keep it alive."""
    if isinstance(tensor, torch.Tensor):
        return dense(tensor)
    parts = (dense_or_none(getattr(tensor, part)) for part in _PARTS[1:])
    return [tensor.format, dense(tensor.data), *parts, *map(operator.index, tensor.block_offset)]


def to_operands(tensor: torch.Tensor | QuantizedTensor) -> tuple[Any, ...]:
    if isinstance(tensor, torch.Tensor):
        return None, 0, 0, tensor, None, None, None, None
    return tensor.format, *tensor.block_offset, *(getattr(tensor, name) for name in _TENSORS)


def from_operands(format: str | None, row: int, column: int, *tensors: Any) -> Any:
    if format is None:
        return tensors[0]
    return _build(dict(zip(_PARTS, tensors[:-1], strict=True)), [format, row, column])


def _build(tensors: dict[str, Any], rest: list[Any]) -> QuantizedTensor:
    fields = {"format": rest[0], "block_offset": tuple(rest[1:]), **tensors}
    if torch.compiler.is_dynamo_compiling():
        return QuantizedTensor(**fields)
    tensor = object.__new__(QuantizedTensor)  # torch also puts other things in the tensors' places.
    vars(tensor).update(fields)
    return tensor


def _take_apart(tensor: QuantizedTensor) -> tuple[dict[str, Any], list[Any]]:
    parts = {name: part for name in _TENSORS if (part := getattr(tensor, name)) is not None}
    return parts, [tensor.format, *map(int, tensor.block_offset)]


register_container(QuantizedTensor, _take_apart, _build)


def emptied(name: str, tensor: Any) -> Any:
    """`without_rows`, for a QuantizedTensor too."""
    if isinstance(tensor, torch.Tensor):
        return without_rows(name, tensor)
    data, (row, column) = tensor.data, tensor.block_offset
    fits = [data.shape[:-1]]
    if tensor.format == "fp8_block" and data.ndim > 1:
        fits.append((*data.shape[:-2], -(-(data.shape[-2] + row) // _FP8_BLOCK)))
    parts = {}
    for key, part in tensor._parts().items():
        if is_costly(part) if key == "tensor_scale" else part.shape[:-1] not in fits:
            raise ValueError(
                f"{name}.{key} has shape {list(part.shape)}, "
                f"which does not go with {name}.data's {list(data.shape)}"
            )
        parts[key] = part if key == "tensor_scale" else without_rows(f"{name}.{key}", part)
    return replace(tensor, block_offset=(0, column), **parts)


def check_parts(name: str, tensor: QuantizedTensor, dtype: torch.dtype = torch.float32) -> None:
    """Refuses parts that do not go together, without copying them."""
    empty = emptied(name, tensor)
    with trial_without_rows(name, tensor.shape):
        _dequantize(empty, dtype)


def _dequantize(tensor: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    if any(map(is_costly, tensor._parts().values())):
        check_parts("tensor", tensor, dtype)
    out = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
    follow_torch_threads()
    lib.dequantize_into(out, to_native(tensor))
    return out


def _fake_dequantize(dtype: torch.dtype, *operands: Any) -> torch.Tensor:
    tensor = from_operands(*operands)
    return tensor.data.new_empty(tensor.shape, dtype=dtype)


_dequantize_op = define_op(
    f"_dequantize(ScalarType dtype, {OPERANDS}) -> Tensor",
    lambda dtype, *operands: _dequantize(from_operands(*operands), dtype),
    _fake_dequantize,
)


def weight_format(name: str) -> str:
    """The library also knows fp8_channel by the name of its activations."""
    return "fp8_channel" if name == "fp8_token" else name


def bytes_per_element(format: str, columns: int, *, group_size: int | None = None) -> float:
    """The bytes of codes and block scales for each weight, in rows of `columns` weights."""
    sizes = as_int("columns", columns), as_int_or_none("group_size", group_size)
    return float(lib.format_bytes(format, *sizes))
