"""A LoRA adapter as PEFT saves it: its settings, and a pair of matrices for each module."""

import math
import re
from functools import cached_property
from typing import Any, NamedTuple

import torch

from moefuse.checkpoints._files import Files
from moefuse.checkpoints._matrix import FLOATS, dtype_name
from moefuse.checkpoints._settings import Settings

_ROOT = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.*)\.lora_[AB]\.weight")
# Any other setting must be absent, empty or false.
_READ = """peft_type peft_version r lora_alpha use_rslora rank_pattern alpha_pattern bias task_type
    init_lora_weights target_modules target_parameters exclude_modules layers_to_transform"""
_FOR_TRAINING = """auto_mapping base_model_name_or_path revision inference_mode lora_dropout
    fan_in_fan_out layers_pattern megatron_core qalora_group_size eva_config runtime_config"""
_SHOWN_BY_TENSORS = "modules_to_save trainable_token_indices ensure_weight_tying"
_KNOWN = frozenset(f"{_READ} {_FOR_TRAINING} {_SHOWN_BY_TENSORS}".split())
_LEAVE_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def _ends_with_any(key: str, targets: str | list[Any]) -> bool:
    """A string is a pattern for the whole key."""
    if isinstance(targets, str):
        return bool(re.fullmatch(targets, key))
    return any(f".{key}".endswith(f".{each}") for each in targets)


class Pair(NamedTuple):
    module: str  # As the file spells it.
    a: torch.Tensor
    b: torch.Tensor


class AdapterFiles(Files):
    """Takes the arguments of `Files`, and refuses any setting that changes what a pair means."""

    _CONFIG = "adapter_config.json"
    _SINGLE_FILE = "adapter_model.safetensors"
    _INDEX = f"{_SINGLE_FILE}.index.json"
    _PICKLES = "adapter_model*.bin"

    @cached_property
    def settings(self) -> Settings:
        return Settings(self.config, self.path())

    def check_settings(self) -> None:
        settings = self.settings
        settings.choice("peft_type", ["LORA"])
        settings.choice("bias", ["none", None])
        if settings.get("init_lora_weights", bool, str, default=True) not in _LEAVE_THE_BASE:
            raise NotImplementedError(
                f"{settings.describe('init_lora_weights')}, which may have changed the base "
                "weights; have PEFT convert it to a plain LoRA adapter"
            )
        for key, value in self.config.items():
            if value and key not in _KNOWN:
                raise NotImplementedError(f"{settings.describe(key)}; only plain LoRA is supported")
        patterns = [*settings.section("rank_pattern").values]
        patterns += settings.section("alpha_pattern").values
        patterns += [settings.get(key, str, list) for key in ("target_modules", "exclude_modules")]
        for pattern in patterns:
            try:
                re.compile(pattern if isinstance(pattern, str) else "")
            except re.error as error:
                raise ValueError(f"{self.path()}: {pattern!r} is no pattern: {error}") from None

    def _module_of(self, name: str) -> str | None:
        """None unless it is a linear projection's A or B."""
        found = _FACTOR.fullmatch(name)
        return found["module"] if found and self.tensor(name).ndim == 2 else None

    def others(self) -> dict[str, str]:
        """The tensors that are in no pair: their names in the model, and here."""
        return {n.removeprefix(_ROOT): n for n in self.names() if not self._module_of(n)}

    def pairs(self) -> list[Pair]:
        modules = dict.fromkeys(filter(None, map(self._module_of, self.names())))
        return [
            Pair(each.removeprefix(_ROOT), *(self._factor(f"{each}.lora_{x}.weight") for x in "AB"))
            for each in modules
        ]

    def _factor(self, name: str) -> torch.Tensor:
        tensor = self.tensor(name)
        if tensor.dtype not in FLOATS or tensor.ndim != 2:
            found = f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
            raise self.error(name, f"is {found}, but must be a matrix of floats")
        if not tensor.isfinite().all():
            raise self.error(name, "is not finite")
        return tensor

    def about(self, module: str) -> str:
        """For the start of a message."""
        return f"{self.path(self._SINGLE_FILE)}: {module}"

    def _for(self, key: str, pattern_key: str, default_key: str) -> tuple[Settings, str]:
        patterns = self.settings.section(pattern_key)
        found = (each for each in patterns.values if re.match(rf"(.*\.)?({each})$", key))
        return next(((patterns, each) for each in found), (self.settings, default_key))

    def rank_and_scale(self, key: str) -> tuple[int, float]:
        """`key` names a module, or else a parameter that `targets_parameter`."""
        rank = Settings.size(*self._for(key, "rank_pattern", "r"))
        settings, name = self._for(key, "alpha_pattern", "lora_alpha")
        if not math.isfinite(alpha := settings.get(name, float, default=math.nan)):
            raise ValueError(f"{settings.describe(name)}, not a finite number")
        return rank, alpha / (math.sqrt(rank) if self.settings.get("use_rslora", bool) else rank)

    def targets_parameter(self, key: str) -> bool:
        return _ends_with_any(key, self.settings.get("target_parameters", list, default=[]))

    def targets_module(self, key: str, layer: int) -> bool:
        settings = self.settings
        layers = settings.get("layers_to_transform", int, list, default=[])
        return (
            _ends_with_any(key, settings.get("target_modules", str, list, default=[]))
            and not _ends_with_any(key, settings.get("exclude_modules", str, list, default=[]))
            and (layer == layers if isinstance(layers, int) else not layers or layer in layers)
        )

    def swaps_axes(self) -> bool:
        """Since 0.19, PEFT takes a stack for [E, N, K] unless it is marked as transposed."""
        version = self.settings.get("peft_version", str, default="")
        return [int(each) for each in re.findall(r"\d+", version)[:2]] >= [0, 19]
