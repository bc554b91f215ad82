"""What torch asks of a module whose weights are in layers: moves, and a state dict."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, Self

import torch

from moefuse._layer import MoE
from moefuse._layer_state import Stack
from moefuse._native import from_device, parse_device, to_device
from moefuse.checkpoints._adapted import Adapted, Place, Update
from moefuse.checkpoints._mixed import MixedMoE

Layer = MoE | MixedMoE


def usable_device(device: torch.device | str) -> torch.device:
    """The device with its index filled in."""
    named = parse_device(device)
    if named.type == "cuda" and (named.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device is {named}, but torch sees {torch.cuda.device_count()} GPUs")
    return to_device(from_device(named))


class _InPlace:
    """A Stack's interface, for small tensors that a layer reads where they are."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def empty(self, device: str) -> dict[str, torch.Tensor]:
        return {name: torch.empty_like(each, device=device) for name, each in self._tensors.items()}

    def read(self) -> dict[str, torch.Tensor]:
        return {name: each.to("cpu", copy=True) for name, each in self._tensors.items()}

    def write(self, tensors: dict[str, torch.Tensor]) -> None:
        with torch.inference_mode():  # Which they may have been made in.
            for name, each in self._tensors.items():
                each.copy_(tensors[name])


def _mismatch(given: Any, wanted: torch.Tensor) -> str | None:
    """Another dtype is accepted only if no value changes."""
    if not isinstance(given, torch.Tensor) or given.is_meta:
        return "is not a tensor with values"
    if given.shape != wanted.shape:
        return f"has shape {list(given.shape)}, but must have {list(wanted.shape)}"
    if given.dtype != wanted.dtype and not (
        min(given.itemsize, wanted.itemsize) > 1 and given.to(wanted.dtype).to(given).equal(given)
    ):
        return f"is {given.dtype}, but must be {wanted.dtype}"
    return None


class Packed(torch.nn.Module):
    """`formats` names the formats of the routed W1 and W2 (None on a rank that holds none), and
    `nbytes` counts this rank's codes, scales and biases of all experts.
    """

    device: torch.device
    formats: tuple[str, str] | None
    nbytes: int
    num_experts: int
    _is_edited = False  # Whether it holds other weights than its checkpoint.
    _places: dict[str, list[Place]]  # Of its layers, by the prefix of their roles in an adapter.
    _adapted: Adapted | None = None

    def _load(self, device: torch.device) -> None:
        """Builds its layers from the checkpoint, or else changes nothing."""
        raise NotImplementedError

    def _layers(self) -> dict[str, Layer | None]:
        """By their names in a state dict."""
        raise NotImplementedError

    def _prepare_adapter(self, adapted: Adapted, roles: Collection[str]) -> None:
        """Gives `adapted` the places and terms for these roles."""
        for prefix, places in self._places.items():
            if f"{prefix}w1" in roles or f"{prefix}w2" in roles:
                adapted.places[prefix] = places

    def _reserve_adapter(self, ranks: Mapping[str, int]) -> bool:
        """Whether anything grew."""
        with torch.inference_mode(False):
            self._adapted = self._adapted or Adapted(self.device)
            self._prepare_adapter(self._adapted, ranks)
            return self._adapted.reserve(ranks)

    def _write_adapter(self, updates: Mapping[str, Update]) -> None:
        if self._adapted is not None:
            self._adapted.write(updates)

    def _release_adapter(self) -> None:
        if self._adapted is not None:
            self._adapted.release()
        self._adapted = None

    def _live_adapter(self) -> Adapted | None:
        adapted = self._adapted
        return adapted if adapted is not None and adapted.is_live() else None

    def _each_layer(self) -> dict[str, MoE]:
        layers: dict[str, MoE] = {}
        for name, held in self._layers().items():
            if isinstance(held, MixedMoE):  # Each is named for the first of its experts.
                layers |= {
                    f"{name}.{ids[0]}": each
                    for ids, each in zip(held._held, held.layers, strict=True)
                }
            elif held is not None:
                layers[name] = held
        return layers

    def _holders(self) -> Iterator[tuple[str, Stack | _InPlace]]:
        for name, layer in self._each_layer().items():
            yield f"{name}.", Stack(layer)
            if layer._info["has_shared_expert"]:
                yield f"{name}.shared.", Stack(layer, shared=True)
            if layer._shared_gate is not None:
                yield f"{name}.shared.", _InPlace({"gate_weight": layer._shared_gate})
            if layer.router is not None:
                yield f"{name}.router.", _InPlace(layer.router._tensors())

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        for path, holder in self._holders():
            destination.update({prefix + path + name: each for name, each in holder.read().items()})

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        unread = {key for key in state if key.startswith(prefix)}
        self._is_edited |= bool(unread)
        for path, holder in self._holders():
            wanted = holder.empty("meta")
            keys = {name: prefix + path + name for name in wanted}
            unread.difference_update(keys.values())
            missing += [key for key in keys.values() if key not in state]
            given = {name: state[key] for name, key in keys.items() if key in state}
            problems = {keys[name]: _mismatch(each, wanted[name]) for name, each in given.items()}
            errors += [f"{key} {problem}" for key, problem in problems.items() if problem]
            if given and not any(problems.values()):
                holder.write(given if len(given) == len(wanted) else holder.read() | given)
        children = tuple(f"{prefix}{name}." for name in self._modules)
        unexpected += sorted(key for key in unread if not key.startswith(children))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Packed weights suit one device, so a move reads them again. A cast changes nothing."""
        device = usable_device(fn(torch.empty(0, device=self.device)).device)
        if device != self.device:
            edited = self.state_dict() if self._is_edited else None
            adapters = {name: layer.adapters for name, layer in self._each_layer().items()}
            with torch.inference_mode(False):  # Or only that mode could load them.
                moved = {name: [t.to(device) for t in own] for name, own in adapters.items() if own}
            self._load(device)
            adapted, self._adapted = self._adapted, None
            for name, tensors in moved.items():
                self._each_layer()[name]._adapters.adopt(tensors)
            if edited is not None:
                self.load_state_dict(edited)
            if adapted is not None:
                self._reserve_adapter(adapted.ranks)
                self._write_adapter(adapted.updates)
        return self

    def extra_repr(self) -> str:
        formats = "/".join(dict.fromkeys(self.formats or ["none here"]))
        return f"{self.num_experts} experts, {formats}, {self.nbytes / 1e6:.1f} MB, {self.device}"
