"""Refuses a new PEFT adapter whose config asks for something that a packed module has absorbed."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

from moefuse.checkpoints._block import Block
from moefuse.checkpoints._packed import Packed
from moefuse.integrations._adapter_targets import PARTS


def _absorbed(path: str, module: Packed) -> Iterator[tuple[str, str]]:
    """Each projection as a module and as a parameter, in every spelling that PEFT takes."""
    experts, others = path, set()
    if isinstance(module, Block):
        experts, family = f"{path}.experts", module._stored.checkpoint.family
        others = {family.router, family.resaved.get("router"), family.shared_gate}
        others |= {
            *(family.latent or ()),
            *(f"{family.shared}.{p}" for p in PARTS if family.shared),
        }
    for part in PARTS:
        yield f"{experts}.0.{part}", f"{experts}.{part}"
    for name in sorted(filter(None, others)):
        yield f"{path}.{name}", f"{path}.{name}.weight"


def _is_among(name: str, ends: Collection[str] | None) -> bool:
    return any(f".{name}".endswith(f".{end}") for end in ends or ())


def _requests(tuner: Any, config: Any, module: str, parameter: str) -> dict[str, Any]:
    """By the config's settings, whether each asks for this projection."""
    targets = getattr(config, "target_modules", None)
    if isinstance(targets, str) and targets.lower() == "all-linear":
        config = copy.copy(config)
        config.target_modules = ".*"  # exclude_modules still counts.
    return {
        "target_modules": targets and tuner._check_target_module_exists(config, module),
        "target_parameters": _is_among(parameter, getattr(config, "target_parameters", None)),
        "modules_to_save": _is_among(module, getattr(config, "modules_to_save", None)),
    }


def refuse_packed_targets(tuner: Any, model: Any, name: str, keys: Collection[str]) -> None:
    """PEFT would leave them out, and adapt the rest. `keys` are those of a given state dict."""
    packed = {path: each for path, each in model.named_modules() if isinstance(each, Packed)}
    if not packed:
        return
    config = copy.deepcopy(tuner.peft_config[name])
    config = tuner._prepare_adapter_config(config, tuner.get_model_config(model))
    for path, each in packed.items():
        found = [("state_dict", key) for key in keys if f".{path}." in f".{key}"]
        for module, parameter in _absorbed(path, each):
            requests = _requests(tuner, config, module, parameter)
            found += [(setting, parameter) for setting, is_asked in requests.items() if is_asked]
        for setting, target in found:
            raise NotImplementedError(
                f"{setting} asks for {target}, but moefuse has packed {path}, so PEFT cannot adapt "
                "it. Train on transformers' own model; load a saved adapter with "
                "moefuse.load_adapter or PeftModel.from_pretrained, on the whole model"
            )
