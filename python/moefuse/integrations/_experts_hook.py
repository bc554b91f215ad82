"""`experts_implementation="moefuse"` for transformers' unquantised models."""

import weakref
from functools import partial
from types import ModuleType
from typing import Any

import torch

from moefuse._torch_internals import is_recording
from moefuse.integrations._agreement import require_own_forward
from moefuse.integrations._experts_op import experts_op
from moefuse.integrations._formula import find_formula
from moefuse.integrations._on_import import when_imported
from moefuse.integrations._packed_experts import matrix_names, with_norm

# The settings with which each module has agreed with its own forward.
_agreed: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _moefuse_settings(module: Any) -> tuple[Any, ...]:
    interleaved = module.has_gate and not module.is_concatenated
    return (*find_formula(module), module.is_transposed, interleaved)


def _compute(
    module: Any,
    settings: tuple[Any, ...],
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
) -> torch.Tensor:
    names = matrix_names(module)
    w1, w2 = (getattr(module, name) for name in names)
    if w1.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise NotImplementedError(
            f"{type(module).__name__} holds {w1.dtype} weights; use moefuse.from_pretrained"
        )
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        return experts_op(*inputs, w1, w2, *biases, *settings)

    return with_norm(module, run, len(w1), x, ids, weights)


def _moefuse_check(module: Any) -> None:
    """Compares us with the module's own forward, the first time that it is met."""
    settings = _moefuse_settings(module)
    if _agreed.get(module) == settings:
        return
    w2 = module.down_proj
    if is_recording() or (w2.is_cuda and torch.cuda.is_current_stream_capturing()):
        raise NotImplementedError(
            f"moefuse has yet to compare itself with {type(module).__name__}, which needs a real "
            "call: run the model once before tracing or capturing it"
        )
    if require_own_forward(module, partial(_compute, module, settings)):
        _agreed[module] = settings


def _lend_check(kind: Any) -> None:
    kind._moefuse_check = _moefuse_check
    kind._moefuse_settings = _moefuse_settings


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    inputs = hidden_states, top_k_index, top_k_weights
    if torch.compiler.is_dynamo_compiling():  # It hands the real module only to a method.
        _lend_check(type(module))
        y = _compute(module, module._moefuse_settings(), *inputs)
        module._moefuse_check()
    else:
        y = _compute(module, _moefuse_settings(module), *inputs)
        _moefuse_check(module)
    return y


def _register(registry: ModuleType) -> None:
    if hasattr(registry, "ExpertsInterface"):
        # torch.compile then runs these instead of tracing them. As a decorator, this would make
        # `import moefuse` import the compiler.
        torch.compiler.assume_constant_result(_lend_check)
        torch.compiler.assume_constant_result(_moefuse_check)
        torch.compiler.assume_constant_result(_moefuse_settings)
        registry.ExpertsInterface.register("moefuse", experts_forward)


def install() -> None:
    """transformers has no entry points, and takes seconds to import: wait until the user does."""
    when_imported("transformers.integrations.moe", _register)
