"""Which of the layer's activations a transformers experts module computes."""

import weakref
from types import FunctionType
from typing import Any

import torch

from moefuse._activation import Activation
from moefuse._layer import MoE
from moefuse._router import Routes
from moefuse._torch_internals import is_recording
from moefuse.checkpoints._families import ACTIVATIONS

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
_PROBES = 32
_LIMIT = 0.02  # For any one result. Rounding to BF16 gives 0.4%.

# Its name, then alpha, beta and limit.
Formula = tuple[str, float | None, float | None, float | None]

# For each module with a gate of its own, what the formula depends on, and the formula.
_found: weakref.WeakKeyDictionary[Any, tuple[Any, Formula]] = weakref.WeakKeyDictionary()


def _candidates(module: Any, name: str | None) -> list[Formula]:
    """Modules name their constants freely, so the names only suggest where each might go."""

    def constants(word: str) -> list[float]:
        settings = (item for part in module.modules() for item in vars(part).items())
        return [float(v) for k, v in settings if word in k and type(v) in (int, float) and v > 0]

    limits, caps = constants("limit"), constants("softcap")
    found: list[Formula] = [(name, None, None, None)] if name else []
    for limit in (*limits, None):
        for alpha in (None, *constants("alpha")):
            found += [("swiglu", alpha, beta, limit) for beta in (None, 1.0)]
        found += [("situ", alpha, beta, limit) for alpha in caps for beta in caps]
    return found + [("swiglu_step", None, None, limit) for limit in limits]


def _closest(module: Any, candidates: list[Formula]) -> Formula | None:
    """Each runs in a layer whose matrices pass values through, on gates and ups of all sizes."""
    sizes = torch.logspace(-2, 7, _PROBES // 2, base=2, device="cpu")
    values = torch.cat([sizes, -sizes]).bfloat16()
    pairs = torch.meshgrid(values, values, indexing="ij")
    x = torch.cat(pairs, dim=1) if module.is_concatenated else torch.stack(pairs, 2).flatten(1)
    expected = module._apply_gate(x.float())
    if expected.shape != pairs[0].shape:
        return None
    eye = torch.eye(2 * _PROBES, dtype=torch.bfloat16, device="cpu")[None]
    routes = Routes(x.new_zeros(_PROBES, 1, dtype=torch.int32), x.new_ones(_PROBES, 1))
    options: Any = {"gate_up": "gate_first" if module.is_concatenated else "interleaved"}

    def errors(formula: Formula) -> torch.Tensor:
        layer = MoE(
            eye, eye[..., :_PROBES], activation=Activation(*formula), backend="reference", **options
        )
        return (layer(x, routes)[:, :_PROBES] - expected).abs() / (expected.abs() + 0.1)

    best = min(candidates, key=lambda formula: errors(formula).mean().item())
    return best if errors(best).max() <= _LIMIT else None


def find_formula(module: Any) -> Formula:
    """A class with an `_apply_gate` of its own has a formula that `act_fn` does not show."""
    kind, function = type(module), getattr(module, "act_fn", None)
    act_fn = function.__name__ if isinstance(function, FunctionType) else type(function).__name__
    name = ACTIVATIONS.get(_ACT_FNS.get(act_fn, act_fn), (None, None))[0 if module.has_gate else 1]
    if not module.has_gate or kind._apply_gate.__name__ == "_default_apply_gate":
        if name is None:
            raise NotImplementedError(f"{kind.__name__} uses {act_fn}, which moefuse does not have")
        return name, None, None, None
    candidates = _candidates(module, name)
    key = (kind._apply_gate, module.is_concatenated, candidates)
    if module not in _found or _found[module][0] != key:
        if is_recording():
            raise NotImplementedError(
                f"moefuse has yet to find the activation of {kind.__name__}, which needs a real "
                "call: run the model once before tracing it"
            )
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            formula = _closest(module, candidates)
        if formula is None:
            raise NotImplementedError(
                f"{kind.__name__} has an activation of its own that moefuse does not know"
            )
        _found[module] = key, formula
    return _found[module][1]
