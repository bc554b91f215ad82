"""Quantised tensors and the quantisers."""

import operator
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from moefuse._arguments import as_int, as_int_or_none, dense, dense_or_none, is_dense, require_type
from moefuse._native import lib

_CODE_BITS: dict[str, int] = {str(name): bits for name, bits in lib.format_bits().items()}
_PARTS = ("data", "scale", "tensor_scale", "zero_point")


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

    def __post_init__(self) -> None:
        require_type("format", self.format, str)
        if self.format not in _CODE_BITS:
            known = ", ".join(_CODE_BITS)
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
        if _CODE_BITS[self.format] != 4 or self.data.ndim == 0:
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
        out = torch.empty(self.shape, dtype=dtype, device=self.device)
        lib.dequantize_into(out, to_native(self, "tensor"))
        return out

    def _parts(self) -> dict[str, torch.Tensor]:
        return {name: part for name in _PARTS if (part := getattr(self, name)) is not None}

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format!r}, shape={list(self.shape)}, device='{self.device}')"


def to_native(tensor: torch.Tensor | QuantizedTensor, name: str) -> Any:
    """What the binding's to_quantized() reads. It may hold dense copies, so keep it alive."""
    if isinstance(tensor, torch.Tensor):
        return dense(tensor)
    if not isinstance(tensor, QuantizedTensor):
        raise TypeError(f"{name} must be a Tensor or QuantizedTensor, got {type(tensor).__name__}")
    parts = (dense_or_none(getattr(tensor, part)) for part in _PARTS[1:])
    return [tensor.format, dense(tensor.data), *parts, *map(operator.index, tensor.block_offset)]


def weight_format(name: str) -> str:
    """The library also knows fp8_channel by the name of its activations."""
    return "fp8_channel" if name == "fp8_token" else name


def bytes_per_element(format: str, columns: int, *, group_size: int | None = None) -> float:
    """The bytes of codes and block scales for each weight, in rows of `columns` weights."""
    sizes = as_int("columns", columns), as_int_or_none("group_size", group_size)
    return float(lib.format_bytes(format, *sizes))


def _allocate(
    format: str, layout: Any, device: torch.device, tensor_scale: float | torch.Tensor | None
) -> QuantizedTensor:
    data, scale, multipliers = (
        part and torch.empty(tuple(part[1:]), dtype=getattr(torch, part[0]), device=device)
        for part in layout
    )
    if tensor_scale is not None:
        if multipliers is None:
            raise ValueError(f"tensor_scale was given, but {format} has none")
        given = torch.as_tensor(tensor_scale).detach().float().reshape(-1)
        if given.numel() not in (1, multipliers.numel()):
            raise ValueError(
                f"tensor_scale has {given.numel()} values; expected {multipliers.numel()}"
            )
        if given.is_cpu:
            lib.check_multipliers(given.contiguous())
        if given.numel() == 1:
            multipliers.fill_(given[0])  # Unlike a copy from the host, a graph can capture this.
        else:
            multipliers.copy_(given)
    return QuantizedTensor(format, data, scale, tensor_scale=multipliers)


def quantize(
    tensor: torch.Tensor,
    format: str,
    *,
    group_size: int | None = None,
    tensor_scale: float | torch.Tensor | None = None,
) -> QuantizedTensor:
    """Quantises [N, K] or [E, N, K] weights on their device; the CPU and GPU give the same bits.

    `group_size` is int4's: 32, 64 or 128 (the default). `tensor_scale` fixes the multiplier of
    fp8_tensor and nvfp4, for all experts or for each, instead of taking it from the weights.
    """
    require_type("tensor", tensor, torch.Tensor)
    require_type("format", format, str)
    format = weight_format(format)
    group_size = as_int_or_none("group_size", group_size)
    tensor = tensor.detach()
    given = tensor_scale is not None
    # An expert's codes can be written alone if they fill a multiple of 16 bytes.
    if tensor.ndim != 3 or is_dense(tensor) or tensor.shape[1:].numel() % 32 != 0:
        tensor = dense(tensor)
        layout = lib.weights_layout(tensor, format, group_size)
        out = _allocate(format, layout, tensor.device, tensor_scale)
        lib.quantize_weights(tensor, to_native(out, "out"), given)
        return out

    # Strided experts are copied one at a time, so that memory does not grow with their number.
    one_expert = lib.weights_layout(dense(tensor[:1]), format, group_size)
    layout = [part and [part[0], len(tensor), *part[2:]] for part in one_expert]
    out = _allocate(format, layout, tensor.device, tensor_scale)
    for expert, weights in enumerate(tensor):
        parts = (out.data, out.scale, out.tensor_scale)
        views = (None if part is None else part[expert] for part in parts)
        lib.quantize_weights(dense(weights), [format, *views, None, 0, 0], given)
    return out


def quantize_activations(
    x: torch.Tensor, act_format: str, *, tensor_scale: float | torch.Tensor | None = None
) -> QuantizedTensor:
    """Quantises x [..., H] exactly as a layer of that `act_format` does, and can stand in for it.

    `tensor_scale` is the static multiplier of fp8_tensor and nvfp4. Without it, the multiplier
    comes from the largest magnitude in all of x, so a token's codes depend on its neighbours.
    """
    require_type("x", x, torch.Tensor)
    require_type("act_format", act_format, str)
    x = dense(x)
    out = _allocate(act_format, lib.activations_layout(x, act_format), x.device, tensor_scale)
    lib.quantize_tokens(x, to_native(out, "out"), tensor_scale is not None)
    return out
