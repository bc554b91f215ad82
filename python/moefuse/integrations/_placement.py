"""`device_map`: which device holds and runs each part of a model."""

import warnings
from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from moefuse.checkpoints._budget import available_host_bytes
from moefuse.checkpoints._packed import usable_device

Device = torch.device | str | int
DeviceMap = Device | Mapping[str, Device]

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
_USABLE = 0.9  # Of a GPU's free memory. The rest is for activations and the key-value cache.
_PADDING = 1.1  # More than packing adds to an expert.


def _device(given: Any, name: str) -> torch.device:
    if given == "disk":
        raise NotImplementedError(f"{name} is 'disk'; packed experts must stay in memory")
    try:
        return usable_device(f"cuda:{given}" if type(given) is int else given)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} is {given!r}: {error}") from None


def spread(strategy: str, layers: dict[str, int], rest: int, free: list[int]) -> dict[str, Device]:
    """Layers of so many bytes fill the GPUs in order, then the CPU. GPU 0 has the rest."""
    if not free:
        return {"": "cpu"}
    room = [_USABLE * each for each in free]
    room[0] -= rest
    total, shares = sum(layers.values()), [max(each, 1) for each in room]
    if strategy == "balanced_low_0" and len(free) > 1:
        shares[0] = max(total - sum(shares[1:]), 0)
    # Where, in the bytes of all layers, each GPU's share ends. The last takes what it can.
    ends = [total * each / sum(shares) for each in accumulate(shares[:-1])]
    ends = [total] * len(free) if strategy == "sequential" else [*ends, total]
    places: dict[str, Device] = {"": 0}
    gpu = done = 0
    for path, size in layers.items():
        while gpu < len(free) and (size > room[gpu] or done + size / 2 > ends[gpu]):
            gpu += 1
        places[path] = gpu if gpu < len(free) else "cpu"
        if gpu < len(free):
            room[gpu] -= size
        done += size
    return places


class Needs(NamedTuple):
    """What the routed experts will take of a GPU's memory, as far as the config tells."""

    weight_bytes: float  # For each weight.
    least_share: float  # Of them that a layer with a cache must keep there.
    budget: int | None  # For all of them.


def _layer_sizes(model: Any, weight_bytes: float) -> tuple[dict[str, int], int]:
    """The bytes of each module that must not be split, and of all the rest.

    A routed expert's weight counts as `weight_bytes`.
    """
    layers: dict[str, int] = {}
    rest = 0
    whole = {
        path
        for path, each in model.named_modules()
        if type(each).__name__ in (model._no_split_modules or ())
    }
    for name, tensor in model.named_parameters():
        path = next((each for each in parents(name)[::-1] if each in whole), None)
        is_routed = ".experts." in name and tensor.ndim == 3
        size = int(tensor.numel() * weight_bytes) if is_routed else tensor.nbytes
        if path is None:
            rest += size
        else:
            layers[path] = layers.get(path, 0) + size
    return layers, rest


def follow(
    strategy: str, model: Any, needs: Needs, free: list[int]
) -> tuple[dict[str, Device], dict[Device, int]]:
    """A device map, and each GPU's room for experts if "auto" keeps them in host memory."""

    def spread_with(share: float) -> dict[str, Device]:
        return spread(strategy, *_layer_sizes(model, share * needs.weight_bytes), free)

    bare, rest = _layer_sizes(model, 0)
    experts = sum(_layer_sizes(model, needs.weight_bytes)[0].values()) - sum(bare.values())
    places = spread_with(min(needs.budget / max(experts, 1), 1) if needs.budget else 1)
    is_short = bool(free) and "cpu" in places.values()
    if needs.budget or strategy != "auto" or not is_short or experts > available_host_bytes():
        return places, {}
    places = spread_with(min(needs.least_share * _PADDING, 1))
    rooms: dict[Device, int] = {gpu: int(_USABLE * each) for gpu, each in enumerate(free)}
    for path, size in (bare | {"": rest}).items():
        if places[path] != "cpu":
            rooms[places[path]] -= size
    return places, rooms


def parents(name: str) -> list[str]:
    """From `name` itself to the root."""
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts), -1, -1)]


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    if type(value) in (tuple, list):
        return type(value)(_moved(each, device) for each in value)
    if isinstance(value, dict):
        return type(value)({key: _moved(each, device) for key, each in value.items()})
    return value


def run_where_it_is(module: Any, device: torch.device, staying: Collection[str]) -> None:
    """Its inputs go to it, and its results back to where the first input was.

    The arguments named in `staying` are state that layers share, so they are passed as they are.
    """
    forward = module.forward
    # It follows a later move of the module, which packed modules note for themselves.
    module.register_buffer("_place", torch.empty(0, device=device), persistent=False)

    def moving_forward(*arguments: Any, **options: Any) -> Any:
        first = next(filter(torch.is_tensor, (*arguments, *options.values())), None)
        here = getattr(module, "device", module._place.device)
        options |= {name: _moved(options[name], here) for name in options if name not in staying}
        result = forward(*_moved(arguments, here), **options)
        return result if first is None else _moved(result, first.device)

    module.forward = moving_forward


class Placement:
    """`whole` are the modules that a map cannot divide. `rooms` is what `follow` gives."""

    def __init__(
        self, device_map: DeviceMap, model: Any, whole: Collection[str], needs: Needs
    ) -> None:
        self.rooms: dict[Device, int] = {}
        if isinstance(device_map, str) and device_map in _STRATEGIES:
            free = [torch.cuda.mem_get_info(gpu)[0] for gpu in range(torch.cuda.device_count())]
            device_map, self.rooms = follow(device_map, model, needs, free)
            if free and (spilled := list(device_map.values()).count("cpu")):
                message = (
                    f"device_map: the GPUs have no room for {spilled} layers, which run on the CPU"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=3)
        if not isinstance(device_map, Mapping):
            device_map = {"": _device(device_map, "device_map")}
        self._places = {
            path: _device(each, f"device_map[{path!r}]") for path, each in device_map.items()
        }
        modules = dict(model.named_modules(remove_duplicate=False))
        for path in self._places:
            if path not in modules:
                raise ValueError(f"device_map names {path!r}, which is no module of the model")
            if parent := next((each for each in parents(path)[1:] if each in whole), None):
                raise ValueError(f"device_map names {path!r}, but {parent!r} cannot be divided")
        for name, _ in model.named_parameters():
            if not any(each in self._places for each in parents(name)):
                raise ValueError(f"device_map gives {name} no device")
        # Where `model.device` says that inputs should be.
        self._home = self.device(next(name for name, _ in model.named_parameters()))
        self.is_split = len(set(self._places.values())) > 1

    def device(self, name: str) -> torch.device:
        """Of a module or a tensor."""
        path = next((each for each in parents(name) if each in self._places), None)
        return self._home if path is None else self._places[path]

    def connect(self, model: Any) -> None:
        """Lets tensors cross between the devices, once the model is loaded."""
        staying = model._skip_keys_device_placement or ()

        def visit(path: str, module: torch.nn.Module, outer: torch.device) -> None:
            is_called = type(module).forward is not torch.nn.Module.forward
            if is_called and self.device(path) != outer:
                run_where_it_is(module, outer := self.device(path), staying)
            for name, child in module.named_children():
                visit(f"{path}.{name}".lstrip("."), child, outer)

        if self.is_split:
            visit("", model, self._home)
        model.hf_device_map = {
            path: device.index if device.type == "cuda" else "cpu"
            for path, device in self._places.items()
        }
