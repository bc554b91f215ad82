"""Lets `PeftModel.from_pretrained` and `load_adapter` reach the packed modules of our models.

PEFT would find no parameters in those, and go on without their part of the adapter. So such an
adapter is ours to apply, and PEFT gets a config without targets. Any other is checked, and left to
PEFT. A new adapter for packed modules is refused. For any other model, nothing changes.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from types import ModuleType
from typing import Any, NamedTuple

from moefuse.checkpoints._adapter_files import AdapterFiles
from moefuse.integrations._adapter_targets import Matching
from moefuse.integrations._adapters import is_packed_model, match, require_one
from moefuse.integrations._on_import import when_imported
from moefuse.integrations._peft_targets import refuse_packed_targets

_HUB = ("revision", "token", "cache_dir", "local_files_only", "subfolder")
# These say only how PEFT would hold or check its own copy.
_IDLE = """autocast_adapter_dtype ephemeral_gpu_offload low_cpu_mem_usage torch_device device_map
    dtype torch_dtype strict_adapter_check"""
_is_checked = ContextVar("_is_checked", default=False)


class _LoadResult(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


def _refusing(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        if names := list(self._adapters.loaded):
            raise NotImplementedError(f"{name} is not supported for {names}, on packed experts")
        return getattr(type(self).__bases__[1], name)(self, *arguments, **options)

    return method


def _unmixed(name: str) -> Callable[..., Any]:
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        if options.get("adapter_names") is not None and self._adapters.loaded:
            raise NotImplementedError("adapter_names is not supported on packed experts")
        return getattr(type(self).__bases__[1], name)(self, *arguments, **options)

    return method


class _Tuner:
    """Comes before PEFT's LoraModel, which passes on the model's attributes."""

    _adapters: Any
    active_adapters: Any

    merge_adapter = _refusing("merge_adapter")
    merge_and_unload = _refusing("merge_and_unload")
    add_weighted_adapter = _refusing("add_weighted_adapter")

    def _follow(self, is_enabled: bool) -> None:
        ours = (name for name in self.active_adapters if name in self._adapters.loaded)
        self._adapters.choose(next(ours, None), is_enabled)

    def set_adapter(self, adapter_name: str | list[str], *arguments: Any, **options: Any) -> None:
        if isinstance(adapter_name, list):
            require_one([name for name in adapter_name if name in self._adapters.loaded])
        super().set_adapter(adapter_name, *arguments, **options)  # type: ignore[misc]
        self._follow(self._adapters.is_enabled)

    def enable_adapter_layers(self) -> None:
        super().enable_adapter_layers()  # type: ignore[misc]
        self._follow(True)

    def disable_adapter_layers(self) -> None:
        super().disable_adapter_layers()  # type: ignore[misc]
        self._follow(False)

    def delete_adapter(self: Any, adapter_name: str) -> None:
        """As in PEFT, another becomes active if none is left."""
        active = [name for name in self.active_adapters if name != adapter_name]
        super().delete_adapter(adapter_name)  # type: ignore[misc]
        if adapter_name in self._adapters.loaded:
            self._adapters.delete(adapter_name)
        self.set_adapter(active or list(self.peft_config)[:1], inference_mode=True)

    def unload(self) -> Any:
        for name in list(self._adapters.loaded):
            self._adapters.delete(name)
        return super().unload()  # type: ignore[misc]


class _Model:
    """Comes before PEFT's PeftModel."""

    save_pretrained = _refusing("save_pretrained")
    forward = _unmixed("forward")
    generate = _unmixed("generate")

    @contextmanager
    def disable_adapter(self: Any) -> Iterator[None]:
        was_enabled = self._adapters.is_enabled
        self.base_model.disable_adapter_layers()
        try:
            yield
        finally:
            if was_enabled:
                self.base_model.enable_adapter_layers()


@cache
def _extended(first: type, kind: type) -> type:
    return kind if issubclass(kind, first) else type(kind.__name__, (first, kind), {})


def _read(model: Any, given: dict[str, Any]) -> Matching | None:
    """None if the adapter is PEFT's to load. `given` are the arguments of PEFT's function."""
    files = AdapterFiles(given["model_id"], **{key: given[key] for key in _HUB if key in given})
    if "prompt_embeddings" in files:  # It changes no module.
        return None
    matching = match(model, files)
    if matching.suits_peft:
        return None
    for key in given.keys() - {"model_id", "adapter_name", *_HUB, *_IDLE.split()}:
        if given[key]:
            raise NotImplementedError(f"{key} is not supported for an adapter on packed experts")
    return matching


def _without_targets(matching: Matching) -> Any:
    from peft import LoraConfig
    from peft.utils.constants import DUMMY_TARGET_MODULES

    kept: Any = {key: matching.files.config.get(key) for key in ("r", "lora_alpha", "task_type")}
    return LoraConfig(target_modules=DUMMY_TARGET_MODULES, inference_mode=True, **kept)


def _connect(wrapper: Any) -> Any:
    wrapper.__class__ = _extended(_Model, wrapper.__class__)
    tuner = wrapper.base_model
    tuner.__class__ = _extended(_Tuner, tuner.__class__)
    return wrapper.eval()


def _by_name(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    given = inspect.signature(function).bind(*arguments, **options).arguments
    return given.pop("kwargs", {}) | given


def _checked(load: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """For a saved adapter whose tensors suit PEFT, whatever else its config names."""
    token = _is_checked.set(True)
    try:
        return load(*arguments, **options)
    finally:
        _is_checked.reset(token)


def _patch_tuner(module: ModuleType) -> None:
    their_inject = module.BaseTuner.inject_adapter

    @wraps(their_inject)
    def inject_adapter(self: Any, *arguments: Any, **options: Any) -> Any:
        if not _is_checked.get():
            given = _by_name(their_inject, (None, *arguments), options)
            keys = given.get("state_dict") or ()
            refuse_packed_targets(self, given["model"], given["adapter_name"], keys)
        return their_inject(self, *arguments, **options)

    module.BaseTuner.inject_adapter = inject_adapter


def _patch(module: ModuleType) -> None:
    kind = module.PeftModel
    their_from_pretrained, their_load = kind.from_pretrained.__func__, kind.load_adapter

    @wraps(their_from_pretrained)
    def from_pretrained(cls: Any, model: Any, *arguments: Any, **options: Any) -> Any:
        if not is_packed_model(model):
            return their_from_pretrained(cls, model, *arguments, **options)
        from peft import get_peft_model

        given = _by_name(their_from_pretrained, (None, None, *arguments), options)
        name = given.get("adapter_name", "default")
        if (matching := _read(model, given)) is None:
            wrapper = _checked(their_from_pretrained, cls, model, *arguments, **options)
            model._adapters.choose(None)
            return wrapper
        config = _without_targets(matching)
        model._adapters.add(model, name, matching)
        model._adapters.choose(name)
        return _connect(get_peft_model(model, config, name))

    @wraps(their_load)
    def load_adapter(self: Any, *arguments: Any, **options: Any) -> Any:
        if not is_packed_model(model := self.get_base_model()):
            return their_load(self, *arguments, **options)
        given = _by_name(their_load, (None, *arguments), options)
        name, adapters = given["adapter_name"], model._adapters
        matching = _read(model, given)
        if name in self.peft_config and (name in adapters.loaded) != bool(matching):
            raise ValueError(f"an adapter is already named {name!r}; delete it first")
        if matching is None:
            return _checked(their_load, self, *arguments, **options)
        adapters.add(model, name, matching)
        if name not in self.peft_config:
            self.add_adapter(name, _without_targets(matching))
        _connect(self).base_model._follow(adapters.is_enabled)
        return _LoadResult([], [])

    kind.from_pretrained, kind.load_adapter = classmethod(from_pretrained), load_adapter


def install() -> None:
    when_imported("peft.peft_model", _patch)
    when_imported("peft.tuners.tuners_utils", _patch_tuner)
