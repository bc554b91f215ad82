"""The batched call, whose rows come grouped by expert."""

from typing import Any

import torch
from torch import Tensor

from moefuse._arguments import as_int_or_none, check_readable, is_costly, require_type
from moefuse._call import Input, Runner, runner_of
from moefuse._native import follow_torch_threads, lib
from moefuse._ops import TRAINABLE, define_op, forbid_backward, is_direct
from moefuse._quantized import OPERANDS, emptied, from_operands, tensors_of, to_native, to_operands
from moefuse._torch_internals import count_write, is_recording


def call_batched(
    runner: Runner, x: Input, counts: Tensor, out: Any, workspace: Any, expected_rows: int | None
) -> Tensor:
    parts = tensors_of(x, "x")
    require_type("counts", counts, Tensor)
    require_type("out", out, Tensor, optional=True)
    require_type("workspace", workspace, Tensor, optional=True)
    expected_rows = as_int_or_none("expected_rows", expected_rows)
    if out is None:
        out = torch.empty(x.shape, dtype=torch.bfloat16, device=x.device)
    if is_direct((*parts, counts, out, workspace)):
        _run(runner, out, workspace, counts, expected_rows, x)
    else:
        _batched_into(runner.graph_id(), out, workspace, counts, expected_rows, *to_operands(x))
    if runner.is_trainable and torch.is_grad_enabled() and not is_recording():
        out.copy_(forbid_backward(out, TRAINABLE))
    return out


def _run(
    runner: Runner, out: Tensor, workspace: Any, counts: Tensor, expected_rows: int | None, x: Input
) -> None:
    if any(map(is_costly, tensors_of(x, "x"))):  # The library judges it before it is copied.
        empty = emptied("x", x)
        _run(runner, out.new_empty(empty.shape), None, counts * 0, expected_rows, empty)
    count_write((out,))
    follow_torch_threads()
    try:
        native = to_native(x), counts.contiguous()
        lib.layer_run_batched(runner.handle, out, workspace, *native, expected_rows)
    except (RuntimeError, BufferError):
        check_readable(x=x, counts=counts, out=out, workspace=workspace)
        raise


def _run_into(layer: int, out: Tensor, workspace: Any, counts: Tensor, rows: Any, *x: Any) -> None:
    _run(runner_of(layer), out, workspace, counts, rows, from_operands(*x))


_batched_into = define_op(
    "_batched_into(int layer, Tensor(a!) out, Tensor(b!)? workspace, Tensor counts, "
    f"int? expected_rows, {OPERANDS}) -> ()",
    _run_into,
    lambda *arguments: None,
    written=(1,),
)
