"""One native layer for each set of weights that callers of a stateless function keep passing."""

import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import torch

from moefuse._activation import Activation, activation_to_native
from moefuse._arguments import check_stack_limits, is_costly, require_own_values, require_type
from moefuse._layer import MoE
from moefuse._native import lib
from moefuse._ops import refuse_recording
from moefuse.compat._checks import as_bytes
from moefuse.compat._writes import Stamp, StandIn, device_of, stamp, stand_in_for, watch_from_now

Tensors = Mapping[str, torch.Tensor]
Stamps = dict[str, Stamp]
# From options and tensors to MoE's arguments. It sees nothing else, so the key misses nothing.
Convert = Callable[[Any, Tensors], dict[str, Any]]

STATELESS = "a function that takes the weights in every call"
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
    alike = (one.dtype, one.shape, one.device) == (other.dtype, other.shape, other.device)
    return alike and torch.equal(as_bytes(one.flatten()), as_bytes(other.flatten()))


class Copy:
    """A layer, and the state of the caller's tensors that it reflects."""

    layer: MoE
    h_scale: torch.Tensor | None  # The static one, on the device.

    def __init__(self, key: Hashable, weights: Tensors, device: torch.device) -> None:
        self.one = torch.ones(1, dtype=torch.float32, device=device)  # For x's tensor_scale.
        self.spare = lib.make_spare()  # Scratch memory for shortcuts.
        self.captured = False
        # Not if its last call tuned it or compared constants, as the next one likely will.
        self.wants_shortcut = True
        self.stamps: Stamps = {}
        self._constants: Tensors = {}
        self._identity: object = None
        self._replaced: list[MoE] = []  # Graphs still point into these.
        self.borrowed: set[int] = set()  # The ids of the storages that it reads in place.
        self._key = key
        self.sources: dict[str, weakref.ref[torch.UntypedStorage]] = {}
        for name, tensor in weights.items():
            self.end_with(name, tensor)

    def end_with(self, name: str, tensor: torch.Tensor) -> None:
        def drop(_: object, key: Hashable = self._key) -> None:
            shortcuts.clear()
            _copies.pop(key, None)

        self.sources[name] = weakref.ref(tensor.untyped_storage(), drop)

    def serves_capture(self, stamps: Stamps, constants: Tensors) -> bool:
        """A GPU's values cannot be compared during a capture, and other kernels may read them."""

        def is_current(name: str, new: Stamp) -> bool:
            if name not in constants:
                return new == self.stamps[name]
            if constants[name].is_cpu:
                return _same_values(constants[name], self._constants[name])
            return new[:2] == self.stamps[name][:2]

        return all(map(is_current, stamps, stamps.values()))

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
            if type(tensor) is StandIn:
                raise ValueError(
                    f"{name} was handed over, so it cannot be converted again; it serves only the "
                    "options and constants of earlier calls"
                )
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
            self.borrowed |= sources & {id(e.untyped_storage()) for e in layer._pinned.values()}
            layer._pinned = {
                name: each
                for name, each in layer._pinned.items()
                if id(each.untyped_storage()) not in sources
            }
            if self.captured:
                self._replaced.append(self.layer)
            self.layer, self.captured = layer, False
        self._identity, self._constants = identity, own
        self.h_scale = self.one * arguments["h_scale"] if "h_scale" in arguments else None


_copies: dict[Hashable, Copy] = {}
_converting = threading.Lock()
# See _shortcuts.py. They rely on the marks of storages, so whatever renews a mark clears them.
shortcuts: dict[Hashable, list[Any]] = {}


def copy_of(
    convert: Convert,
    options: Hashable,
    weights: Tensors,
    constants: Mapping[str, torch.Tensor | None],
    may_be_on_cpu: Collection[str] = (),
) -> Copy:
    """The up-to-date layer for these arguments. It lives until one of `weights` is freed."""
    refuse_recording(STATELESS)
    given = {name: tensor for name, tensor in constants.items() if tensor is not None}
    tensors = {**weights, **given}
    device = None
    for name, tensor in tensors.items():
        require_type(name, tensor, torch.Tensor)
        if type(tensor) is not StandIn:
            require_own_values(name, tensor)
        place = device_of(tensor)
        device = device or place
        if place != device and not (tensor.is_cpu and name in may_be_on_cpu):
            raise ValueError(f"{name} is on {place}, but the weights are on {device}")
    assert device is not None

    stamps = {name: stamp(tensor) for name, tensor in tensors.items()}
    key = (convert, options, *given, *(stamps[name].place for name in weights))
    copy, compared = _copies.get(key), False
    if is_capturing(device):
        if copy is None or not copy.serves_capture(stamps, given):
            raise RuntimeError(
                "weights cannot be converted during a graph capture; first make one direct call "
                f"with the very same tensors for {', '.join(tensors)}"
            )
        copy.captured = True
    elif copy is None or copy.stamps != stamps:
        with _converting:
            copy = _copies.get(key) or Copy(key, weights, device)
            try:
                if not (compared := copy.reflects(stamps, given)):
                    copy.load(convert, options, weights, given, stamps)
            finally:
                for tensor in tensors.values():
                    watch_from_now(tensor)
                shortcuts.clear()
            copy.stamps = stamps
            _copies[key] = copy
    copy.wants_shortcut = not compared
    copy.layer._runner.is_trainable = any(tensor.requires_grad for tensor in tensors.values())
    return copy


def _readers(tensor: torch.Tensor) -> list[tuple[Copy, str]]:
    """The copies that were made from this tensor's memory, with their names for it."""
    storage = tensor.untyped_storage()
    return [
        (copy, name)
        for copy in list(_copies.values())
        for name, source in copy.sources.items()
        if source() is storage
    ]


def hand_over(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """For each tensor, what to pass from now on, so that only one copy of the weights remains.

    A tensor that calls have converted gets a stand-in on the meta device, and its memory is freed
    once the caller drops it. Any other, such as one that is read in place, comes back itself.
    """
    with _converting:
        replaced: dict[int, torch.Tensor] = {}  # By the ids of their storages.
        for index, tensor in enumerate(tensors):
            require_type(name := f"tensor {index}", tensor, torch.Tensor)
            storage, readers = tensor.untyped_storage(), _readers(tensor)
            if not readers or tensor.is_meta or any(id(storage) in c.borrowed for c, _ in readers):
                continue
            if (
                tensor.nbytes != storage.nbytes()
                or replaced.setdefault(id(storage), tensor) is not tensor
            ):
                raise ValueError(
                    f"{name} shares its memory; hand over one tensor that has all of it"
                )
            now = stamp(tensor)
            is_watched = now.place[0].marked
            for copy, role in readers:
                then = copy.stamps[role]
                if then.accesses != now.accesses or not (is_watched or then.version == now.version):
                    raise ValueError(f"{name} may have changed since its last call; call again")
        if not any(map(_readers, tensors)):
            raise ValueError("no call has had these tensors as weights; make one first")

        shortcuts.clear()
        for storage_id, tensor in replaced.items():
            readers = _readers(tensor)
            stand_in = replaced[storage_id] = stand_in_for(tensor)
            for copy, role in readers:
                copy.end_with(role, stand_in)
                copy.stamps[role] = copy.stamps[role]._replace(version=0)
        return [replaced.get(id(tensor.untyped_storage()), tensor) for tensor in tensors]
