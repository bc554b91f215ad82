"""Every use of a part of torch that it does not promise to keep. Check these for each release."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _python_dispatch, _pytree

_C: Any = torch._C

# Copy-on-write marks of storages.
is_marked = _C._is_cow_tensor
lazy_clone = torch._lazy_clone

# What the benchmark measures a device's ceilings with.
has_avx512_bf16 = torch.cpu._is_avx512_bf16_supported
scaled_mm = torch._scaled_mm

apply_to_module = torch.nn.Module._apply  # What `to`, `cuda` and their like call.

count_write = _C._increment_version  # Of each tensor in a tuple; autograd notices it.
below_autograd = _C._AutoDispatchBelowAutograd
without_dispatch_modes = _python_dispatch._disable_current_modes
no_torch_function = _C._disabled_torch_function_impl
as_subclass = torch.Tensor._make_subclass  # Unlike the public one, it records no view.
is_transforming = _C._are_functorch_transforms_active

_is_dynamo_tracing = torch.compiler.is_dynamo_compiling
_is_jit_tracing = _C._is_tracing
_dispatch_mode_count = _C._len_torch_dispatch_stack
_has_function_mode = _C._is_torch_function_mode_enabled
_RECORDING_MODES = (_C._TorchDispatchModeKey.PROXY, _C._TorchDispatchModeKey.FAKE)


def version_of(tensor: torch.Tensor) -> int:
    """Counts in-place operations, except in inference mode and through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def layout_check(*tensors: torch.Tensor) -> Callable[..., bool]:
    """Tells, in one call, whether as many distinct tensors are like these in all but their memory.

    That covers their class, device, dtype, shape, strides and requires_grad, and inference mode.
    """
    guards = _C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    check: Callable[..., bool] = guards.check
    return check


def allocator_like(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """`empty_like` of a dense tensor, as compiled code allocates: at half the cost."""
    layout, device = (tuple(tensor.shape), tensor.stride(), tensor.dtype), tensor.device
    if not tensor.is_cuda:
        return partial(_C._dynamo.guards._empty_strided_cpu, *layout)
    on_current = partial(_C._dynamo.guards._empty_strided_cuda, *layout)
    elsewhere = partial(torch.empty, layout[0], dtype=tensor.dtype, device=device)
    index, current = device.index, _C._cuda_getDevice
    return lambda: on_current() if current() == index else elsewhere()


def is_external(stream: torch.cuda.Stream) -> bool:
    """Whether someone else made the stream, and may destroy it. torch's own are never destroyed.

    Its id is then its address, where torch's own have odd ids, or 0 for the default.
    """
    return stream.stream_id != 0 and stream.stream_id % 2 == 0


def is_forward_ad_on() -> bool:
    return forward_ad._current_level >= 0


def _is_tracing_before_dispatch() -> bool:
    """Slow to ask, and implies a function mode."""
    return _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch)


def is_tracing() -> bool:
    """Whether something expects to see every operator: a tracer, a transform or a dispatch mode."""
    return (
        _is_dynamo_tracing()
        or _dispatch_mode_count() > 0
        or _is_jit_tracing()
        or is_transforming()
        or (_has_function_mode() and _is_tracing_before_dispatch())
        or forward_ad._current_level >= 0
    )


def is_recording() -> bool:
    """Whether tensors stand for others, in a graph or a transform that checks nothing on reuse.

    torch.compile is not such a case: it guards its graphs, and runs what it cannot trace.
    """
    if _is_dynamo_tracing():
        return torch.compiler._is_exporting_flag  # Dynamo takes is_exporting() for always true.
    return (
        _is_jit_tracing()
        or is_transforming()
        or _is_tracing_before_dispatch()
        or (_dispatch_mode_count() > 0 and any(map(_C._get_dispatch_mode, _RECORDING_MODES)))
    )


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether its class defines its operators, so that its memory need not hold its values."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that this call of an operator would write."""
    declared = op._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    return _pytree.tree_leaves([given.get(each.name) for each in declared if each.is_write])


def register_container(
    kind: type, parts: Callable[[Any], tuple[dict[str, Any], Any]], build: Callable[..., Any]
) -> None:
    """Lets tracers see the tensors in an argument or a result, and not take it for a constant.

    `parts` gives the tensors by name, and the rest as JSON; `build` takes the same two.
    """

    def flatten(value: Any) -> tuple[list[Any], Any]:
        tensors, rest = parts(value)
        return list(tensors.values()), [list(tensors), rest]

    def flatten_with_keys(value: Any) -> tuple[list[Any], Any]:
        tensors, context = flatten(value)
        return list(zip(map(_pytree.GetAttrKey, context[0]), tensors, strict=True)), context

    _pytree.register_pytree_node(
        kind,
        flatten,
        lambda tensors, context: build(dict(zip(context[0], tensors, strict=True)), context[1]),
        serialized_type_name=f"moefuse.{kind.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )
