"""`experts_implementation="moefuse"` for transformers' unquantised models."""

import importlib.abc
import importlib.util
import sys
import weakref
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from moefuse._activation import Activation
from moefuse._layer import MoE
from moefuse._ops import define_op, forbid_backward, is_tracing
from moefuse._router import Routes
from moefuse.checkpoints._families import ACTIVATIONS

_REGISTRY_MODULE = "transformers.integrations.moe"
# The class of a module's act_fn, as a config would name it.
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


@dataclass
class _Prepared:
    layer: MoE
    sources: list[torch.Tensor]  # Held, so that no other tensor can take an address in the key.


_prepared: weakref.WeakValueDictionary[Any, _Prepared] = weakref.WeakValueDictionary()
_owners = WeakIdKeyDictionary()


def _layer_for(owner: object, tensors: list[Any], settings: tuple[Any, ...]) -> MoE:
    """A layer that lives as long as `owner`, and is built again when the weights move or change."""
    present = [tensor for tensor in tensors if tensor is not None]
    versions = [0 if tensor.is_inference() else tensor._version for tensor in present]
    key = (settings, *versions, *((tensor.data_ptr(), tensor.shape) for tensor in present))
    prepared = _prepared.get(key)
    if prepared is None:
        _owners.pop(owner, None)
        name, alpha, beta, limit, transposed, interleaved = settings
        w1, w2, w1_bias, w2_bias = (None if each is None else each.detach() for each in tensors)
        w1, w2 = ((w.mT if transposed else w).bfloat16().contiguous() for w in (w1, w2))  # type: ignore[union-attr]
        layer = MoE(
            w1,
            w2,
            activation=Activation(name, alpha=alpha, beta=beta, limit=limit),
            gate_up="interleaved" if interleaved else "gate_first",
            w1_bias=w1_bias,
            w2_bias=w2_bias,
            num_experts=len(w1) + 1,  # transformers gives another rank's slots the next id.
        )
        prepared = _prepared[key] = _Prepared(layer, [tensor.detach() for tensor in present])
    _owners[owner] = prepared
    return prepared.layer


def _run(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *rest: Any) -> torch.Tensor:
    layer = _layer_for(rest[0], list(rest[:4]), rest[4:])
    return layer(x, Routes(ids, weights.float() if weights.dtype == torch.float16 else weights))


_experts_op = define_op(
    "transformers_experts(Tensor x, Tensor ids, Tensor weights, Tensor w1, Tensor w2, "
    "Tensor? w1_bias, Tensor? w2_bias, str activation, float? alpha, float? beta, float? limit, "
    "bool transposed, bool interleaved) -> Tensor",
    _run,
    lambda x, *rest: x.new_empty(x.shape),
)


def _formula(module: Any) -> _Formula:
    """A class with an `_apply_gate` of its own has a formula that `act_fn` does not show."""
    kind = type(module).__name__
    if kind == "GptOssExperts":
        return "swiglu", module.alpha, 1.0, module.limit
    act_fn = type(getattr(module, "act_fn", None)).__name__
    name = ACTIVATIONS.get(_ACT_FNS.get(act_fn, ""), (None, None))[0 if module.has_gate else 1]
    if kind == "DeepseekV4Experts" and name == "swiglu":
        return name, None, None, float(module.limit)
    if type(module)._apply_gate.__name__ != "_default_apply_gate":
        raise NotImplementedError(f"{kind} has an activation of its own that moefuse does not know")
    if name is None:
        raise NotImplementedError(f"{kind} uses {act_fn}, which moefuse does not have")
    return name, None, None, None


def experts_forward(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    first = "gate_up_proj" if module.has_gate else "up_proj"
    w1, w2 = getattr(module, first), module.down_proj
    if w1.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise NotImplementedError(
            f"{type(module).__name__} holds {w1.dtype} weights; use moefuse.from_pretrained"
        )
    biases = [
        getattr(module, f"{name}_bias") if module.has_bias else None
        for name in (first, "down_proj")
    ]
    interleaved = module.has_gate and not module.is_concatenated
    arguments = (hidden_states, top_k_index, top_k_weights, w1, w2, *biases)
    settings = (*_formula(module), module.is_transposed, interleaved)
    if not is_tracing():
        # The module is the owner: under expert parallelism, w1 is a new view at every call.
        _layer_for(module, [w1, w2, *biases], settings)
    return forbid_backward(_experts_op(*arguments, *settings), hidden_states)


def _register(registry: ModuleType) -> None:
    if hasattr(registry, "ExpertsInterface"):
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
