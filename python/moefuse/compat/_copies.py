"""One native layer for each set of weights that callers of a stateless function keep passing."""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch

from moefuse._activation import Activation, activation_to_native
from moefuse._arguments import check_stack_limits, is_costly, require_own_values, require_type
from moefuse._layer import MoE
from moefuse._ops import refuse_recording
from moefuse._quantized import QuantizedTensor
from moefuse._router import Routes
from moefuse.compat._checks import as_bytes
from moefuse.compat._writes import Stamp, stamp, watch_from_now

Tensors = Mapping[str, torch.Tensor]
Stamps = dict[str, Stamp]
# From options and tensors to MoE's arguments. It sees nothing else, so the key misses nothing.
Convert = Callable[[Any, Tensors], dict[str, Any]]

_RELOADABLE = ("w1", "w2", "w1_bias", "w2_bias", "x_scale", "h_scale")


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _settings(arguments: dict[str, Any]) -> dict[str, Any]:
    """What `load_weights` cannot change, in a form that compares by value."""
    return {
        name: activation_to_native(value) if isinstance(value, Activation) else value
        for name, value in arguments.items()
        if name not in _RELOADABLE
    }


def _same_values(one: torch.Tensor, other: torch.Tensor) -> bool:
    alike = (one.dtype, one.shape) == (other.dtype, other.shape)
    return alike and torch.equal(as_bytes(one.flatten()), as_bytes(other.flatten()))


class Copy:
    """A layer, and the state of the caller's tensors that it reflects."""

    layer: MoE

    def __init__(self, key: Hashable, weights: Tensors, device: torch.device) -> None:
        self.one = torch.ones(1, dtype=torch.float32, device=device)  # For x's tensor_scale.
        self.captured = False
        self.stamps: Stamps = {}
        self._constants: Tensors = {}
        self._identity: object = None
        self._replaced: list[MoE] = []  # Graphs still point into these.
        self._sources = [
            weakref.ref(tensor.untyped_storage(), lambda _: _copies.pop(key, None))
            for tensor in weights.values()
        ]

    def serves_capture(self, stamps: Stamps) -> bool:
        """Values cannot be compared during a capture, and other kernels may read the constants."""
        return all(
            new[:2] == self.stamps[name][:2]
            if name in self._constants
            else new == self.stamps[name]
            for name, new in stamps.items()
        )

    def reflects(self, stamps: Stamps, constants: Tensors) -> bool:
        """Constants are small, and callers often make them afresh, so they count by value."""
        return bool(self.stamps) and all(
            name in constants and _same_values(constants[name], self._constants[name])
            for name, new in stamps.items()
            if new != self.stamps[name]
        )

    def load(
        self, convert: Convert, options: Any, weights: Tensors, constants: Tensors, stamps: Stamps
    ) -> None:
        """Converts the tensors: in place if it can, so that captured graphs follow."""
        given = {name: tensor.detach() for name, tensor in {**weights, **constants}.items()}
        for name, tensor in given.items():
            if is_costly(tensor) and (tensor.ndim > 2 or name in constants):  # Scales may be flat.
                check_stack_limits(name, tensor.shape)
        if any(map(is_costly, constants.values())):
            MoE(**convert(options, given))  # Refuses wrong ones before they are cloned.
        own = {name: given[name].clone() for name in constants}
        arguments = convert(options, given | own)
        identity = (_settings(arguments), [tensor.data_ptr() for tensor in weights.values()])
        if identity == self._identity and all(
            new.place == self.stamps[name].place for name, new in stamps.items()
        ):
            self.layer.load_weights(**{k: v for k, v in arguments.items() if k in _RELOADABLE})
        else:
            layer = MoE(**arguments)
            # A layer that kept its sources alive would never be dropped.
            sources = {id(tensor.untyped_storage()) for tensor in weights.values()}
            layer._pinned = {
                name: each
                for name, each in layer._pinned.items()
                if id(each.untyped_storage()) not in sources
            }
            if self.captured:
                self._replaced.append(self.layer)
            self.layer, self.captured = layer, False
        self._identity, self._constants = identity, own

    def run(
        self,
        x: torch.Tensor | QuantizedTensor,
        routes: Routes,
        dtype: torch.dtype,
        out: torch.Tensor | None = None,
        workspace: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Calls the layer, for a result in `dtype` whatever x's is."""
        require_type("output", out, torch.Tensor, optional=True)
        if x.shape[-1] != (hidden := self.layer.hidden_size):  # Before x is converted.
            raise ValueError(
                f"x has rows of {x.shape[-1]} elements; the layer's hidden size is {hidden}"
            )
        if out is None:
            out = torch.empty(x.shape, dtype=dtype, device=self.layer.device)
        elif out.dtype != dtype:
            raise TypeError(f"output has dtype {out.dtype}; expected {dtype}")
        elif out.shape != x.shape:
            raise ValueError(f"output has shape {list(out.shape)}; expected {list(x.shape)}")
        if isinstance(x, torch.Tensor) and x.dtype != dtype:
            return out.copy_(self.layer(x.float(), routes, workspace=workspace))
        return self.layer(x, routes, out=out, workspace=workspace)


_copies: dict[Hashable, Copy] = {}
_converting = threading.Lock()


def copy_of(
    convert: Convert,
    options: Hashable,
    weights: Tensors,
    constants: Mapping[str, torch.Tensor | None],
) -> Copy:
    """The up-to-date layer for these arguments. It lives until one of `weights` is freed."""
    refuse_recording("a function that takes the weights in every call")
    given = {name: tensor for name, tensor in constants.items() if tensor is not None}
    tensors = {**weights, **given}
    device = None
    for name, tensor in tensors.items():
        require_type(name, tensor, torch.Tensor)
        require_own_values(name, tensor)
        device = device or tensor.device
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but the weights are on {device}")
    assert device is not None

    stamps = {name: stamp(tensor) for name, tensor in tensors.items()}
    key = (convert, options, *given, *(stamps[name].place for name in weights))
    copy = _copies.get(key)
    if is_capturing(device):
        if copy is None or not copy.serves_capture(stamps):
            raise RuntimeError(
                "weights cannot be converted during a graph capture; first make one direct call "
                f"with the very same tensors for {', '.join(tensors)}"
            )
        copy.captured = True
    elif copy is None or copy.stamps != stamps:
        with _converting:
            copy = _copies.get(key) or Copy(key, weights, device)
            try:
                if not copy.reflects(stamps, given):
                    copy.load(convert, options, weights, given, stamps)
            finally:
                for tensor in tensors.values():
                    watch_from_now(tensor)
            copy.stamps = stamps
            _copies[key] = copy
    copy.layer._runner.is_trainable = any(tensor.requires_grad for tensor in tensors.values())
    return copy
