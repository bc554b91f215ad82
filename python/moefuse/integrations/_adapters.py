"""A model's LoRA adapters. All wait in host memory, and the active one is copied to its place."""

import os
from typing import Any

import torch

from moefuse._arguments import require_type
from moefuse._ops import refuse_recording
from moefuse.checkpoints._adapted import Attached
from moefuse.checkpoints._adapter_files import AdapterFiles
from moefuse.checkpoints._packed import Packed
from moefuse.integrations._adapter_targets import Matching, Updates, unwrapped


class Adapters:
    """It is a model's `_adapters`, and does not keep that alive."""

    def __init__(self) -> None:
        self.loaded: dict[str, Updates] = {}
        self.chosen: str | None = None
        self.is_enabled = True
        self._dense: dict[str, Attached] = {}
        self._packed: dict[str, Packed] = {}

    def add(self, model: Any, name: str, matching: Matching) -> None:
        """Makes room for it. One of the same name is replaced."""
        refuse_recording("load_adapter")
        for error in matching.beyond:
            raise error
        try:
            with torch.inference_mode(False):
                grew = [self._reserve(model, *each) for each in matching.updates.items()]
        except BaseException:
            self._free_if_unused()
            torch.compiler.reset()
            raise
        if any(grew):  # Compiled code notices neither a new hook nor a layer's new addresses.
            torch.compiler.reset()
        self.loaded[name] = matching.updates

    def _reserve(self, model: Any, path: str, updates: dict[str, Any]) -> bool:
        module = unwrapped(model.get_submodule(path))
        if isinstance(module, Packed):
            self._packed[path] = module
            return module._reserve_adapter({role: each.rank for role, each in updates.items()})
        if path not in self._dense:
            self._dense[path] = Attached(module, type(module).forward is torch.nn.Linear.forward)
        return self._dense[path].term.reserve(updates["weight"].rank)

    def choose(self, name: str | None, is_enabled: bool = True) -> None:
        refuse_recording("switching adapters")
        updates = {} if name is None else self.loaded[self._known(name)]
        updates = updates if is_enabled else {}
        with torch.inference_mode():  # Which a move may have made the tensors in.
            for path, attached in self._dense.items():
                attached.term.write(updates.get(path, {}).get("weight"))
            for path, packed in self._packed.items():
                packed._write_adapter(updates.get(path, {}))
        self.chosen, self.is_enabled = name, is_enabled

    def delete(self, name: str) -> None:
        if self._known(name) == self.chosen:
            self.choose(None, self.is_enabled)
        del self.loaded[name]
        self._free_if_unused()

    def _known(self, name: str) -> str:
        if name not in self.loaded:
            raise ValueError(f"no adapter is named {name!r}; the model has {list(self.loaded)}")
        return name

    def _free_if_unused(self) -> None:
        if self.loaded:
            return
        while self._dense:
            self._dense.popitem()[1].remove()
        while self._packed:
            self._packed.popitem()[1]._release_adapter()
        torch.compiler.reset()


def is_packed_model(model: Any) -> bool:
    """A PeftModel around one is not, though it passes on its attributes."""
    return "_provenance" in getattr(model, "__dict__", ())


def match(model: Any, files: AdapterFiles) -> Matching:
    files.check_settings()
    with files.reading():
        return Matching(model, files)


def load_adapter(
    model: torch.nn.Module,
    path: str | os.PathLike[str],
    name: str = "default",
    *,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    subfolder: str | None = None,
) -> None:
    """Loads a PEFT LoRA adapter into a model of `from_pretrained`, and makes it the active one.

    `path` is a folder or a name on the hub. The model's `set_adapter`, `disable_adapters`,
    `enable_adapters` and `delete_adapter` then switch. After an error the model is as it was.
    """
    if not is_packed_model(model):
        raise TypeError(
            f"model is a {type(model).__name__} that moefuse.from_pretrained did not return; call "
            "its own load_adapter"
        )
    require_type("name", name, str)
    files = AdapterFiles(path, revision, token, cache_dir, local_files_only, subfolder)
    adapters: Any = model._adapters
    adapters.add(model, name, match(model, files))
    adapters.choose(name)


class AdapterMethods:
    """In place of transformers' own, which would find nothing to adapt in a packed module."""

    _adapters: Adapters

    def load_adapter(
        self: Any,
        peft_model_id: str | os.PathLike[str],
        adapter_name: str | None = None,
        **hub: Any,
    ) -> None:
        load_adapter(self, peft_model_id, adapter_name or "default", **hub)

    def add_adapter(self, *arguments: Any, **options: Any) -> None:
        raise NotImplementedError(
            "add_adapter makes one to train, but moefuse has no backward pass"
        )

    def set_adapter(self, adapter_name: str | list[str]) -> None:
        names = adapter_name if isinstance(adapter_name, list) else [adapter_name]
        require_one(names)
        self._adapters.choose(names[0] if names else None)

    def disable_adapters(self) -> None:
        self._adapters.choose(self._adapters.chosen, is_enabled=False)

    def enable_adapters(self) -> None:
        self._adapters.choose(self._adapters.chosen)

    def active_adapters(self) -> list[str]:
        return [] if self._adapters.chosen is None else [self._adapters.chosen]

    def delete_adapter(self, adapter_names: str | list[str]) -> None:
        names = adapter_names if isinstance(adapter_names, list) else [adapter_names]
        for name in [self._adapters._known(each) for each in names]:
            self._adapters.delete(name)


def require_one(names: list[str]) -> None:
    if len(names) > 1:
        raise NotImplementedError(f"the adapters are {names}, but only one can be active")
