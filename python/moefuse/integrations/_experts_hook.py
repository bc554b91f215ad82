"""`experts_implementation="moefuse"` for transformers' unquantised models."""

import importlib.abc
import importlib.util
import inspect
import sys
import weakref
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

import torch

from moefuse._torch_internals import is_recording
from moefuse.checkpoints._families import ACTIVATIONS
from moefuse.integrations._agreement import TOKENS, require_agreement
from moefuse.integrations._experts_op import experts_op

_REGISTRY_MODULE = "transformers.integrations.moe"
# The class of a module's act_fn, as a config would name it. A plain function has that name already.
_ACT_FNS = {
    "SiLUActivation": "silu",
    "SiLU": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_pytorch_tanh",
    "NewGELUActivation": "gelu_new",
    "ReLU": "relu",
    "ReLUSquaredActivation": "relu2",
}

# Its name, then alpha, beta and limit.
_Formula = tuple[str, float | None, float | None, float | None]

# The settings with which each module has agreed with its own forward.
_agreed: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _formula(module: Any) -> _Formula:
    """A class with an `_apply_gate` of its own has a formula that `act_fn` does not show."""
    kind = type(module).__name__
    if kind == "GptOssExperts":
        return "swiglu", module.alpha, 1.0, module.limit
    function = getattr(module, "act_fn", None)
    act_fn = type(function).__name__
    if isinstance(function, FunctionType):
        act_fn = function.__name__
    name = ACTIVATIONS.get(_ACT_FNS.get(act_fn, act_fn), (None, None))[0 if module.has_gate else 1]
    if kind == "DeepseekV4Experts" and name == "swiglu":
        return name, None, None, float(module.limit)
    if type(module)._apply_gate.__name__ != "_default_apply_gate":
        raise NotImplementedError(f"{kind} has an activation of its own that moefuse does not know")
    if name is None:
        raise NotImplementedError(f"{kind} uses {act_fn}, which moefuse does not have")
    return name, None, None, None


def _settings(module: Any) -> tuple[Any, ...]:
    interleaved = module.has_gate and not module.is_concatenated
    return (*_formula(module), module.is_transposed, interleaved)


def _compute(
    module: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    w1, w2 = (getattr(module, name) for name in names)
    if w1.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise NotImplementedError(
            f"{type(module).__name__} holds {w1.dtype} weights; use moefuse.from_pretrained"
        )
    biases = [getattr(module, f"{name}_bias") if module.has_bias else None for name in names]
    rest = (w1, w2, *biases, *_settings(module))
    if not getattr(module, "has_post_expert_norm", False):
        return experts_op(x, ids, weights, *rest)
    # The norm comes before the weight, so each slot runs as a token of its own.
    slots = ids.reshape(-1, 1)
    rows = x.repeat_interleave(ids.shape[-1], dim=-2).flatten(0, -2)
    y = experts_op(rows, slots, torch.ones_like(slots, dtype=torch.float32), *rest)
    local = slots.clamp(0, len(w1) - 1)
    y = module._apply_post_expert_norm(y, local.flatten())
    y = y * weights.reshape(-1, 1).float().masked_fill(local != slots, 0)
    return y.view(*ids.shape, x.shape[-1]).sum(-2).to(x.dtype)


def _moefuse_check(module: Any) -> None:
    """Compares us with the module's own forward, the first time that it is met."""
    settings = _settings(module)
    if _agreed.get(module) == settings:
        return
    w2 = module.down_proj
    if is_recording() or (w2.is_cuda and torch.cuda.is_current_stream_capturing()):
        raise NotImplementedError(
            f"moefuse has yet to compare itself with {type(module).__name__}, which needs a real "
            "call: run the model once before tracing or capturing it"
        )
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(TOKENS, len(w2), generator=generator, dtype=torch.float32, device="cpu")
    weights, ids = scores.to(w2.device).topk(min(2, len(w2)))
    weights = (weights * 0.75).bfloat16().to(w2.dtype)
    own_forward = inspect.unwrap(type(module).forward)
    if require_agreement(
        module,
        lambda x: own_forward(module, x, ids, weights),
        lambda x: _compute(module, x, ids, weights),
        w2.shape[2 if module.is_transposed else 1],
        like=w2,
    ):
        _agreed[module] = settings


def _lend_check(kind: Any) -> None:
    kind._moefuse_check = _moefuse_check


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    y = _compute(module, hidden_states, top_k_index, top_k_weights)
    if torch.compiler.is_dynamo_compiling():  # It hands the real module only to a method.
        _lend_check(type(module))
        module._moefuse_check()
    else:
        _moefuse_check(module)
    return y


def _register(registry: ModuleType) -> None:
    if hasattr(registry, "ExpertsInterface"):
        # torch.compile then runs these instead of tracing them. As a decorator, this would make
        # `import moefuse` import the compiler.
        torch.compiler.assume_constant_result(_lend_check)
        torch.compiler.assume_constant_result(_moefuse_check)
        registry.ExpertsInterface.register("moefuse", experts_forward)


class _RegisterOnImport(importlib.abc.MetaPathFinder):
    """transformers has no entry points, and takes seconds to import: wait until the user does."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _REGISTRY_MODULE or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def install() -> None:
    if _REGISTRY_MODULE in sys.modules:
        _register(sys.modules[_REGISTRY_MODULE])
    else:
        sys.meta_path.insert(0, _RegisterOnImport())
