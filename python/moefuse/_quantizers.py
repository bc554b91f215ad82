"""Quantises weights and activations."""

from typing import Any

import torch

from moefuse._arguments import (
    as_int_or_none,
    dense,
    is_costly,
    is_dense,
    require_type,
    trial_without_rows,
    without_rows,
)
from moefuse._native import follow_torch_threads, lib
from moefuse._ops import TRAINABLE, define_op, history_of, is_direct
from moefuse._quantized import QuantizedTensor, to_native, weight_format
from moefuse._torch_internals import is_tracing, without_dispatch_modes

Scale = float | torch.Tensor | None
_ABSENT = torch.bool  # The dtype of an operator's result that the format does not have.


def _layout(values: torch.Tensor, format: str, is_weights: bool, group_size: int | None) -> Any:
    """[dtype, size, ...] or None, for the codes, the scales and the multipliers."""
    if is_weights:
        return lib.weights_layout(values, format, group_size)
    return lib.activations_layout(values, format)


def _allocate(
    format: str, layout: Any, device: torch.device, tensor_scale: Scale
) -> QuantizedTensor:
    data, scale, multipliers = (
        part and torch.empty(tuple(part[1:]), dtype=getattr(torch, part[0]), device=device)
        for part in layout
    )
    if tensor_scale is not None:
        if multipliers is None:
            raise ValueError(f"tensor_scale was given, but {format} has none")
        given = torch.as_tensor(tensor_scale)
        if given.numel() not in (1, multipliers.numel()):
            raise ValueError(
                f"tensor_scale has {given.numel()} values; expected {multipliers.numel()}"
            )
        given = given.detach().float().reshape(-1)
        if given.is_cpu:
            lib.check_multipliers(given.contiguous())
        if given.numel() == 1:
            multipliers.fill_(given[0])  # Unlike a copy from the host, a graph can capture this.
        else:
            multipliers.copy_(given)
    return QuantizedTensor(format, data, scale, tensor_scale=multipliers)


def _run(
    values: torch.Tensor, format: str, is_weights: bool, group_size: int | None, tensor_scale: Scale
) -> QuantizedTensor:
    if is_costly(values):
        name = "tensor" if is_weights else "x"
        empty = without_rows(name, values)
        with trial_without_rows(name, values.shape):
            _run(empty, format, is_weights, group_size, tensor_scale)
    follow_torch_threads()
    values = values.detach()
    fill = lib.quantize_weights if is_weights else lib.quantize_tokens
    given = tensor_scale is not None
    # An expert's codes can be written alone if they fill a multiple of 16 bytes.
    if not is_weights or values.ndim != 3 or is_dense(values) or values.shape[1:].numel() % 32:
        values = dense(values)
        layout = _layout(values, format, is_weights, group_size)
        out = _allocate(format, layout, values.device, tensor_scale)
        fill(values, to_native(out), given)
        return out

    # Strided experts are copied one at a time, so that memory does not grow with their number.
    one_expert = _layout(dense(values[:1]), format, is_weights, group_size)
    layout = [part and [part[0], len(values), *part[2:]] for part in one_expert]
    out = _allocate(format, layout, values.device, tensor_scale)
    for expert, weights in enumerate(values):
        parts = (out.data, out.scale, out.tensor_scale)
        views = (None if part is None else part[expert] for part in parts)
        fill(dense(weights), [format, *views, None, 0, 0], given)
    return out


def _run_op(values: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    out = _run(values, *rest)
    parts = (out.data, out.scale, out.tensor_scale)
    return tuple(values.new_empty(0, dtype=_ABSENT) if part is None else part for part in parts)


def _fake_op(
    values: torch.Tensor, format: str, is_weights: bool, group_size: int | None, tensor_scale: Scale
) -> tuple[torch.Tensor, ...]:
    """Asks the library about an empty tensor, so that the leading sizes can stay symbolic."""
    kept = 2 if is_weights else 1
    leading, sizes = values.shape[:-kept], [int(size) for size in values.shape[-kept:]]
    with without_dispatch_modes():
        empty = torch.empty((0, *sizes), dtype=values.dtype, device="cpu")
        data, scale, multipliers = _layout(empty, format, is_weights, group_size)
    parts = [part and [part[0], *leading, *part[2:]] for part in (data, scale)]
    parts.append(multipliers and [multipliers[0], *(leading if is_weights and leading else [1])])
    return tuple(
        values.new_empty(part[1:], dtype=getattr(torch, part[0]))
        if part
        else values.new_empty(0, dtype=_ABSENT)
        for part in parts
    )


_quantize_op = define_op(
    "_quantize(Tensor values, str format, bool is_weights, int? group_size, Tensor? tensor_scale) "
    "-> (Tensor, Tensor, Tensor)",
    _run_op,
    _fake_op,
)


def _quantize(
    values: torch.Tensor, format: str, is_weights: bool, group_size: int | None, tensor_scale: Scale
) -> QuantizedTensor:
    if is_direct((values, tensor_scale)):
        return _run(values, format, is_weights, group_size, tensor_scale)
    # Weights are often quantised so that the originals can go, which their history would prevent.
    outlives = is_weights and values.requires_grad and not is_tracing()
    history = TRAINABLE if outlives and torch.is_grad_enabled() else history_of(values)
    if tensor_scale is not None:
        tensor_scale = torch.as_tensor(tensor_scale)
    parts = _quantize_op(values.detach(), format, is_weights, group_size, tensor_scale)
    data, scale, multipliers = (None if part.dtype == _ABSENT else part for part in parts)
    assert data is not None
    return QuantizedTensor(format, data, scale, tensor_scale=multipliers, _history=history)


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
    group_size = as_int_or_none("group_size", group_size)
    return _quantize(tensor, weight_format(format), True, group_size, tensor_scale)


def quantize_activations(
    x: torch.Tensor, act_format: str, *, tensor_scale: float | torch.Tensor | None = None
) -> QuantizedTensor:
    """Quantises x [..., H] exactly as a layer of that `act_format` does, and can stand in for it.

    `tensor_scale` is the static multiplier of fp8_tensor and nvfp4. Without it, the multiplier
    comes from the largest magnitude in all of x, so a token's codes depend on its neighbours.
    """
    require_type("x", x, torch.Tensor)
    require_type("act_format", act_format, str)
    return _quantize(x, act_format, False, None, tensor_scale)
