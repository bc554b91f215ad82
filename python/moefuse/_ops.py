"""How a call of the library becomes a torch operator, which tracers record and autograd refuses.

The library reads and writes memory behind torch's back. That is fast, but right only while nothing
watches: `is_direct` decides, and every other call goes through an operator.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from moefuse._torch_internals import (
    below_autograd,
    is_forward_ad_on,
    is_recording,
    is_tracing,
    is_transforming,
)

_LIBRARY = torch.library.Library("moefuse", "DEF")
_NO_DERIVATIVE = "moefuse is for inference: it has no backward pass and no other derivative"
_PLAIN = (torch.Tensor, torch.nn.Parameter)

# Stands for weights that require grad. A link to the weights themselves would keep them alive.
with torch.inference_mode(False):
    TRAINABLE = torch.zeros((), device="cpu", requires_grad=True)


def is_direct(arguments: Iterable[Any]) -> bool:
    """Whether a call may skip the dispatcher. Arguments that are not tensors do not count."""
    if is_tracing():
        return False
    for each in arguments:
        if each is None:
            continue
        if type(each) in _PLAIN:
            if each.requires_grad and torch.is_grad_enabled():
                return False
        elif isinstance(each, torch.Tensor):
            return False
    return True


def refuse_recording(action: str) -> None:
    """For what no operator stands for. A graph would keep its result, whatever the next input."""
    if is_recording():
        raise NotImplementedError(
            f"{action} cannot be traced, exported or transformed; "
            "build a moefuse.MoE beforehand, and call that"
        )


def _tensors(values: Iterable[Any]) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


class _InferenceOnly(torch.autograd.Function):
    """Gives the results of `compute` a backward pass that raises."""

    @staticmethod
    def forward(ctx: Any, compute: Callable[[], Any], *sources: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.sources = [(source.shape, source.device, source.dtype) for source in sources]
        return compute()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        refusal = _no_backward(sum(each.float().sum() for each in _tensors(gradients)))
        return None, *(refusal.to(*kind).expand(shape) for shape, *kind in ctx.sources)


def _autograd_kernel(op: Any, written: tuple[int, ...]) -> Callable[..., Any]:
    def kernel(*arguments: Any) -> Any:
        def compute() -> Any:
            with below_autograd():
                return op(*arguments)

        if is_forward_ad_on() and any(
            unpack_dual(each).tangent is not None for each in _tensors(arguments)
        ):
            raise NotImplementedError(_NO_DERIVATIVE)
        sources = _tensors(arguments) if torch.is_grad_enabled() else []
        sources = [each for each in sources if each.requires_grad]
        if not sources:
            return compute()
        if is_transforming():
            raise NotImplementedError(_NO_DERIVATIVE)
        if not written:
            return _InferenceOnly.apply(compute, *sources)
        compute()
        for out in _tensors(arguments[index] for index in written):
            if out.is_floating_point():
                out.copy_(_InferenceOnly.apply(out.clone, *sources))
        return None

    return kernel


def define_op(
    schema: str, real: Callable[..., Any], fake: Callable[..., Any], written: tuple[int, ...] = ()
) -> Any:
    """An operator whose backward pass raises. `real` copes with any strides.

    An operator either returns its results or puts them in the arguments at `written`.
    """

    def checked_fake(*arguments: Any) -> Any:
        # torch comes here if any one tensor is on meta, and nothing would fill a real result.
        if len({each.device.type == "meta" for each in _tensors(arguments)}) > 1:
            raise ValueError(
                "a tensor is on meta, and others are not; moefuse runs on cpu and cuda"
            )
        return fake(*arguments)

    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.moefuse, name).default
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, _autograd_kernel(op, written), "Autograd")
    torch.library.register_fake(f"moefuse::{name}", checked_fake, lib=_LIBRARY)
    return op


def _refuse_gradient(gradient: torch.Tensor) -> torch.Tensor:
    raise NotImplementedError(_NO_DERIVATIVE)


def _copy(y: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return y.clone()


# An operator, so that it raises when a backward pass runs and not when one is merely traced.
_no_backward = define_op(
    "_no_backward(Tensor gradient) -> Tensor", _refuse_gradient, torch.empty_like
)
_depends_on = define_op("_depends_on(Tensor y, Tensor source) -> Tensor", _copy, _copy)


def _may_be_differentiated(x: torch.Tensor) -> bool:
    """A recorded graph may be given an x that requires grad, whatever it was recorded with."""
    return (x.requires_grad and torch.is_grad_enabled()) or is_recording() or is_forward_ad_on()


def forbid_backward(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Inside a model, a missing gradient would go unnoticed: the residual path supplies one."""
    return _depends_on(y, x) if _may_be_differentiated(x) else y


def history_of(x: torch.Tensor) -> torch.Tensor | None:
    """A scalar that links integers made from x to autograd, which integers cannot do themselves."""
    if not _may_be_differentiated(x):
        return None
    return _depends_on(torch.zeros((), dtype=torch.float32, device=x.device), x)
