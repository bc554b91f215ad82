"""Stands in for a transformers experts module. The router and shared expert stay the model's."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from moefuse._activation import Activation
from moefuse._ops import forbid_backward
from moefuse._router import Routes
from moefuse._torch_internals import apply_to_module
from moefuse.checkpoints._builder import Options, Routed, RoutedBuilder
from moefuse.checkpoints._encode import stack_parts
from moefuse.checkpoints._matrix import Expert, Matrix
from moefuse.checkpoints._packed import Layer, Packed
from moefuse.integrations._formula import find_formula

Run = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def uses_interface(module: torch.nn.Module) -> bool:
    """transformers' decorator sets these."""
    return all(flag in vars(module) for flag in ("has_gate", "is_transposed", "is_concatenated"))


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def stack_names(module: Any) -> list[str]:
    """Of the parameters that a layer takes over."""
    names = matrix_names(module)
    return [*names, *(f"{name}_bias" for name in names if module.has_bias)]


def sizes(module: Any) -> tuple[int, int, int]:
    """E, H and I."""
    down = module.down_proj
    count, hidden, width = (down.mT if module.is_transposed else down).shape
    return count, hidden, width


def with_norm(
    module: Any, run: Run, count: int, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """A norm on each expert's output comes before the weight, so each slot runs as a token."""
    if not getattr(module, "has_post_expert_norm", False):
        return run(x, ids, weights)
    slots = ids.reshape(-1, 1)
    rows = x.repeat_interleave(ids.shape[-1], dim=-2).flatten(0, -2)
    y = run(rows, slots, torch.ones_like(slots, dtype=torch.float32))
    local = slots.clamp(0, count - 1)
    y = module._apply_post_expert_norm(y, local.flatten())
    y = y * weights.reshape(-1, 1).float().masked_fill(local != slots, 0)
    return y.view(*ids.shape, x.shape[-1]).sum(-2).to(x.dtype)


class ModuleExperts(NamedTuple):
    """Unquantised experts, laid out as `module` holds them.

    `read(parameter, index)` gives one expert's part of a parameter.
    """

    module: Any
    read: Callable[[str, int], torch.Tensor]
    name: Callable[[int], str]

    def expert(self, index: int) -> Expert:
        module = self.module

        def matrix(name: str) -> Matrix:
            weight = self.read(name, index)
            bias = self.read(f"{name}_bias", index) if module.has_bias else None
            return Matrix.of("bf16", weight.T if module.is_transposed else weight, bias=bias)

        w1, down = map(matrix, matrix_names(module))
        return (*w1.halves(not module.is_concatenated), down) if module.has_gate else (w1, down)

    def stacks(self, experts: Iterable[Expert]) -> list[torch.Tensor]:
        """The reverse: the parameters that `stack_names` lists."""
        module = self.module
        parts = stack_parts(experts, sizes(module)[0], 2, not module.is_concatenated)
        weights = [each["weight"].mT if module.is_transposed else each["weight"] for each in parts]
        return weights + [each["bias"] for each in parts if module.has_bias]


class PackedExperts(Packed):
    """Takes over the norm of `original`. `close` lets go of whatever reading `routed` opened."""

    def __init__(
        self,
        original: Any,
        routed: Routed,
        source: str,
        options: Options,
        device: torch.device,
        close: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        self.num_experts = sizes(original)[0]
        self._builder = partial(RoutedBuilder, routed, self.num_experts, source, options)
        self._close = close
        self._parallel = options.parallel
        self._activation = Activation(*find_formula(original))
        self.has_post_expert_norm = getattr(original, "has_post_expert_norm", False)
        if self.has_post_expert_norm:
            self._norm = type(original)._apply_post_expert_norm
            self._modules.update(original._modules)
        self._load(device)

    def _load(self, device: torch.device) -> None:
        try:
            # The interface gives a slot that no expert serves the next id.
            built = self._builder(device).build(self.num_experts + 1, activation=self._activation)
        finally:
            self._close()
        self.device = device
        self.experts = built.layer if built else None
        self.formats = built.formats if built else None
        self.nbytes = built.nbytes if built else 0
        self._places = {"": built.places()} if built else {}

    def _layers(self) -> dict[str, Layer | None]:
        return {"experts": self.experts}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        super()._apply(fn)
        return apply_to_module(self, fn, recurse)

    def _apply_post_expert_norm(self, y: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return self._norm(self, y, ids)

    def _compute(self, x: torch.Tensor, routes: Routes) -> torch.Tensor:
        if self.experts is None:
            return torch.zeros_like(x)
        adapted = self._live_adapter()
        return self.experts(x, routes, **adapted.options("", x) if adapted else {})

    def _run(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        weights = weights.float() if weights.dtype == torch.float16 else weights
        parallel = self._parallel
        if parallel.scheme is None:
            return self._compute(x, Routes(ids, weights))
        tokens = x.detach().flatten(0, -2)
        routes = Routes(ids.flatten(0, -2), weights.detach().flatten(0, -2))
        if parallel.sums_outputs:
            y = self._compute(tokens, routes)
            dist.all_reduce(y, group=parallel.group)
        else:
            y = parallel.exchange(tokens, routes, self.num_experts, self._compute)
        return forbid_backward(y.view(x.shape), x)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        inputs = hidden_states, top_k_index, top_k_weights
        return with_norm(self, self._run, self.num_experts, *inputs)
