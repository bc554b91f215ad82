"""Where in a checkpoint each tensor of a transformers model is. No weights are read.

transformers' own rules say how each family's names and layouts differ between the two.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from moefuse.checkpoints._files import Files
from moefuse.integrations._skeleton import class_name

# Where a multimodal release keeps its text model, and where that model has the same by itself.
_TEXT_ROOTS = (
    ("model.language_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.", ""),
)
# Recomputed, only for a quantised key-value cache, or a draft head.
_UNUSED = r"(^|\.)(rotary_emb\.inv_freq$|(q|k|v|kv|prob)_(scale|zero_point)$|mtp\.)"
NUMBERED = re.compile(r"(?P<parent>.*experts)\.(?P<index>\d+)\.(?P<projection>\w+)\.\w+")


@dataclass
class Origin:
    """`converter` makes `targets` from `parts`, which are stored names with their patterns."""

    converter: Any
    targets: list[str]
    parts: list[tuple[str, str]] = field(default_factory=list)

    def convert(self, read: Any, model: Any, config: Any) -> dict[str, Any]:
        """The targets' values, given `read(name)`."""
        if self.converter is None:
            return {self.targets[0]: read(self.parts[0][0])}
        for name, pattern, value in [(*part, read(part[0])) for part in self.parts]:
            self.converter.add_tensor(self.targets[0], name, pattern, lambda value=value: value)
        made = self.converter.convert(self.targets[0], model=model, config=config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}

    def revert(self, values: dict[str, Any], config: Any) -> dict[str, Any]:
        """The parts that `convert` turns into the targets' `values`, by their stored names."""
        first = self.targets[0]
        if self.converter is None:
            return {self.parts[0][0]: values[first]}
        model = SimpleNamespace(get_parameter=lambda name: values.get(name, values[first]))
        reverse = self.converter.reverse_transform()
        for name, pattern in zip(self.targets, reverse.source_patterns, strict=True):
            reverse.add_tensor(name, name, pattern, values[name])
        made = reverse.convert(first, model=model, config=config).values()
        order = sorted(self.parts, key=lambda part: self.converter.source_patterns.index(part[1]))
        parts = {
            name: each[0] if isinstance(each, list) else each
            for (name, _), each in zip(order, made, strict=True)
        }
        again = self.convert(parts.__getitem__, model, config)
        if not all(again[name].equal(values[name]) for name in self.targets):
            raise NotImplementedError(f"transformers cannot turn {first} back into {order[0][0]}")
        return parts


class Origins(dict[str, Origin]):
    """By the model's names. `wrapper` is the type of the release whose text model this is."""

    def __init__(self, files: Files, model: Any, wrapper: str | None) -> None:
        from transformers import conversion_mapping, core_model_loading

        self._files, self._is_text = files, wrapper is not None
        self.config, self.tied = model.config, model.all_tied_weights_keys
        self._prefix = model.base_model_prefix
        self._unused = "|".join([_UNUSED, *(model._keys_to_ignore_on_load_unexpected or ())])
        self._loading: Any = core_model_loading
        self.wanted = dict(model.state_dict(keep_vars=True))
        self.direct: set[str] = set()  # The stored tensors that are parts of origins.
        find: Any = conversion_mapping.get_checkpoint_conversion_mapping
        outer = (find(class_name(wrapper)) or find(wrapper) or []) if wrapper else []
        inner = conversion_mapping.get_model_conversion_mapping(model, add_legacy=False)
        self._outer = [rule for rule in outer if not hasattr(rule, "operations")]
        self._renamings = [rule for rule in inner if not hasattr(rule, "operations")]
        self._converters = [rule for rule in (*outer, *inner) if hasattr(rule, "operations")]

    def _unwrapped(self, name: str) -> tuple[str, bool]:
        """Also whether it is surely meant for this model."""
        if not self._is_text:
            return name, True
        for rule in self._outer:
            name = rule.rename_source_key(name)[0]
        for root, own in _TEXT_ROOTS:
            if name.startswith(root):
                return own + name.removeprefix(root), True
        return name, name.startswith(("model.layers.", "layers.", "lm_head."))

    def is_for_model(self, stored: str) -> bool:
        """False for the other parts of a release whose text model this is."""
        return self._unwrapped(stored)[1]

    def rename(self, stored: str) -> tuple[str, str | None]:
        """The model's name for it, and the pattern of the converter that takes it."""
        name = self._unwrapped(stored)[0]
        rename = self._loading.rename_source_key
        found = rename(name, self._renamings, self._converters, self._prefix, self.wanted)
        return (name, None) if found[0] not in self.wanted and name in self.wanted else found

    def converter(self, pattern: str | None) -> Any:
        return next((each for each in self._converters if pattern in each.source_patterns), None)

    def forget(self, targets: Iterable[str]) -> None:
        for target in targets:
            del self.wanted[target]
            self.pop(target, None)

    def _add(self, name: str, target: str, pattern: str | None) -> bool:
        if target not in self.wanted or (
            target in self and not (pattern and self[target].converter)
        ):
            return False
        if target not in self:
            rule = self.converter(pattern)
            patterns = rule.target_patterns if rule else [target]
            origin = Origin(rule, [target.replace(patterns[0], each) for each in patterns])
            self.update(dict.fromkeys(origin.targets, origin))
        self[target].parts.append((name, pattern or name))
        return True

    def add(self, names: Iterable[str]) -> list[str]:
        """Returns those that have no place in the model."""
        rest, weights = [], {}
        for name in sorted(names, key=self._loading.dot_natural_key):
            if self._add(name, *self.rename(name)):
                self.direct.add(name)
            else:
                rest.append(name)
        # Scales and packed codes go with the weight of their projection, stored or not.
        for name in rest:
            weight = name.rpartition(".")[0] + ".weight"
            if weight not in weights and weight != name:
                target, pattern = self.rename(weight)
                weights[weight] = (target in self.wanted and self.wanted[target].ndim == 2) and (
                    weight in self.direct or self._add(weight, target, pattern)
                )
        return [name for name in rest if not weights.get(name.rpartition(".")[0] + ".weight")]

    def refuse_leftovers(self, names: Iterable[str]) -> None:
        unused = re.compile(self._unused)
        layers = getattr(self.config.get_text_config(), "num_hidden_layers", None)
        for name in names:
            renamed = self.rename(name)[0]
            layer = re.search(r"(?:^|model\.|backbone\.)layers\.(\d+)\.", renamed)
            is_draft_head = layer and layers and int(layer[1]) >= layers
            if self.is_for_model(name) and not (is_draft_head or unused.search(renamed)):
                raise self._files.error(name, "is left over: the model has no such tensor")

    def tie_of(self, target: str) -> str | None:
        """The stored tensor that this one is the same as. A file may hold any one of a kind."""
        source = self.tied.get(target, target)
        alike = (source, *(name for name, each in self.tied.items() if each == source))
        return next((name for name in alike if name in self), None)

    def require(self, target: str) -> Origin:
        if target not in self:
            raise self._files.error(target, "is missing")
        return self[target]
