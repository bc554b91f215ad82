"""A layer's weights as named, plain tensors, in the layouts that its constructor takes.

The names of a matrix's parts include its format, since two formats can have the same shapes.
"""

from collections.abc import Mapping
from typing import Any

import torch

from moefuse._expert_rows import stack_of_one
from moefuse._layer import MoE
from moefuse._layer_arguments import weights_to_native
from moefuse._native import follow_torch_threads, lib
from moefuse._ops import refuse_recording
from moefuse._quantized import from_operands
from moefuse._shared_expert import SharedExpert

_PARTS = ("data", "scale", "tensor_scale", "zero_point")
_STATIC_SCALES = ("x_scale", "h_scale")


def reload_shared(layer: MoE, shared: SharedExpert) -> None:
    """Gives the layer's SharedExpert these weights, which may be those that it reads in place."""
    w1, w2, w1_bias, w2_bias = map(stack_of_one, ("w1", "w2", "bias", "bias"), shared._weights)
    weights = weights_to_native(w1, w2, w1_bias, w2_bias, shared.x_scale, shared.h_scale)
    follow_torch_threads()
    lib.layer_load_shared(layer._anchor, layer._handle, weights)


class Stack:
    """The routed experts of a layer, or its SharedExpert as a stack of one."""

    def __init__(self, layer: MoE, shared: bool = False) -> None:
        self._layer, self._shared = layer, shared
        self._count = 1 if shared else layer.local_experts + layer.shared_experts
        describe = lib.layer_shared_layout if shared else lib.layer_expert_layout
        self._layout = dict(describe(layer._handle))

    def empty(self, device: torch.device | str) -> dict[str, torch.Tensor]:
        """Only the static scales are filled in."""
        tensors, parts = {}, {}
        for name, entry in self._layout.items():
            if entry is None:
                continue
            if name in _STATIC_SCALES:
                tensors[name] = torch.tensor(entry, dtype=torch.float32, device=device)
            elif name.endswith("bias"):
                parts[name] = entry
            else:
                parts |= {f"{name}.{entry[0]}.{p}": entry[i] for i, p in enumerate(_PARTS, start=1)}
        return tensors | {
            name: torch.empty(self._count, *part[2:], dtype=getattr(torch, part[0]), device=device)
            for name, part in parts.items()
            if part is not None
        }

    def static_scale(self, name: str) -> float | None:
        """x_scale or h_scale, if the layer uses one."""
        return self._layout.get(name)

    def expert(self, tensors: Mapping[str, torch.Tensor], row: int) -> dict[str, Any]:
        """One of those that `read` gives, as `MoE.unpack_expert` would give it."""
        found: dict[str, Any] = {}
        for name, entry in self._to_native(tensors).items():
            if isinstance(entry, list):
                parts = (None if part is None else part[row] for part in entry[1:-2])
                format = None if entry[0] == "bf16" else entry[0]
                found[name] = from_operands(format, *entry[-2:], *parts, None)
            elif isinstance(entry, torch.Tensor):
                found[name] = entry[row]
        return found | {"w1": (found["w1"], found["w1_up"])} if "w1_up" in found else found

    def _to_native(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        native: dict[str, Any] = {}
        for name, entry in self._layout.items():
            if entry is None or name.endswith("bias"):
                native[name] = tensors.get(name)
            elif name in _STATIC_SCALES:
                native[name] = tensors[name].item()
            else:
                parts = (tensors.get(f"{name}.{entry[0]}.{part}") for part in _PARTS)
                native[name] = [entry[0], *parts, *entry[-2:]]
        return native

    def read(self) -> dict[str, torch.Tensor]:
        """Copies in host memory: a GPU need not have room for all its experts twice."""
        refuse_recording("state_dict")
        layer = self._layer
        tensors = self.empty(layer.device)
        follow_torch_threads()
        if self._shared:
            lib.layer_unpack_shared(layer._anchor, layer._handle, self._to_native(tensors))
        else:
            lib.layer_unpack_experts(layer._anchor, layer._handle, 0, self._to_native(tensors))
        return {name: tensor.cpu() for name, tensor in tensors.items()}

    def write(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Takes all that `read` gives. Captured graphs follow."""
        refuse_recording("load_state_dict")
        layer = self._layer
        copies = self.empty(layer.device)  # Dense and aligned, whatever was given.
        for name, copy in copies.items():
            copy.copy_(tensors[name].detach())
        follow_torch_threads()
        load = lib.layer_load_shared if self._shared else lib.layer_load_weights
        load(layer._anchor, layer._handle, self._to_native(copies))
