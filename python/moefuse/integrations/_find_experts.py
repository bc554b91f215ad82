"""Finds the stored experts of a transformers experts module whose family has no row."""

import re
from collections.abc import Callable, Mapping
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from moefuse.checkpoints._builder import Routed
from moefuse.checkpoints._checkpoint import StoredBlock
from moefuse.checkpoints._config import AnyConfig, Config
from moefuse.checkpoints._dialects import Dialect
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._stored_experts import PROJECTIONS, StoredExperts
from moefuse.integrations._origins import NUMBERED, Origin, Origins
from moefuse.integrations._packed_experts import ModuleExperts, matrix_names, sizes, stack_names
from moefuse.integrations._tensors import check_tensor, plain_tensor

_STACKING = {"MergeModulelist", "Concatenate"}


class Found(NamedTuple):
    routed: Routed
    names: list[str]  # Of all their stored tensors.
    # An expert's projections may be stored as `prefix`.INDEX.PROJECTION.
    prefix: str
    projections: tuple[str, ...]
    block: StoredBlock | None = None  # If it is replaced whole.
    release: Callable[[], None] = lambda: None  # Frees what reading them has left in memory.
    origins: Mapping[str, Origin] = MappingProxyType({})  # Of stacks that transformers converts.


def _reader(
    module: Any, files: Files, dialect: Dialect, prefix: str, /, **layout: Any
) -> StoredExperts:
    count, hidden, width = sizes(module)
    shape = {"count": count, "hidden": hidden, "width": width, "biases": module.has_bias}
    layout |= {"interleaved": not module.is_concatenated, "transposed": module.is_transposed}
    return StoredExperts(files, dialect, prefix, **shape, **layout)


def _default_projections(module: Any) -> tuple[str, ...]:
    return PROJECTIONS if module.has_gate else PROJECTIONS[1:]


def _only_stacks(rule: Any) -> bool:
    return bool(rule) and {type(each).__name__ for each in rule.operations} <= _STACKING


def find_numbered(
    modules: dict[str, Any], origins: Origins, files: Files, dialect: Dialect
) -> dict[str, Found]:
    """Those that are stored one by one. Only one expert of each needs renaming."""
    parents: dict[str, set[str]] = {}
    for name in files.names():
        if match := NUMBERED.fullmatch(name):
            parents.setdefault(match["parent"], set()).add(match["projection"])
    found = {}
    for parent, seen in parents.items():
        path, places = origins.rename(f"{parent}.down_proj")[0].rpartition(".")[0], {}
        for projection in seen:
            target, pattern = origins.rename(f"{parent}.0.{projection}.weight")
            if _only_stacks(rule := origins.converter(pattern)):
                path, _, role = target.rpartition(".")
                places[projection] = (role == "down_proj", rule.source_patterns.index(pattern))
        if path in modules:
            projections = _default_projections(modules[path])
            if len(places) == len(projections):
                projections = tuple(sorted(places, key=places.__getitem__))
            stem, _, module = parent.rpartition(".")
            layout = {"module": module, "projections": projections}
            routed = _reader(modules[path], files, dialect, f"{stem}.", **layout)
            owned = [
                name for name in files.names(f"{parent}.") if routed.owns(name[len(stem) + 1 :])
            ]
            found[path] = Found(routed, owned, parent, projections)
    return found


def _converted(
    module: Any, path: str, origins: Origins, files: Files, held: dict[str, torch.Tensor]
) -> Routed:
    """Unquantised, through transformers' conversions: of one expert at a time, if they are stacked.

    Otherwise a whole parameter is converted, and kept in `held`.
    """
    roles = {role: origins.require(f"{path}.{role}") for role in stack_names(module)}
    count, config = sizes(module)[0], origins.config

    def convert(role: str, part: slice | None) -> torch.Tensor:
        origin, like = roles[role], getattr(module, role)[part or slice(None)]

        def read(name: str) -> torch.Tensor:
            tensor = plain_tensor(files, name, like)
            if part and tensor.shape[:1] != (count,):
                raise files.error(name, f"does not hold the config's {count} experts")
            return tensor[part] if part else tensor

        value = origin.convert(read, SimpleNamespace(get_parameter=lambda _: like), config)
        return check_tensor(files, origin.parts[0][0], value[f"{path}.{role}"], like)

    def read(role: str, index: int) -> torch.Tensor:
        if not NUMBERED.fullmatch(roles[role].parts[0][0]):
            return convert(role, slice(index, index + 1))[0]
        if role not in held:
            held[role] = convert(role, None)
        return held[role][index]

    return ModuleExperts(module, read, lambda _: files.where(roles["down_proj"].parts[0][0]))


def _quantized_stacks(module: Any, path: str, origins: Origins, files: Files) -> list[str]:
    """Empty unless they have scales, which cannot go through a conversion meant for values."""
    stacks = []
    for name in (f"{path}.{role}" for role in matrix_names(module)):
        if name in origins and origins[name].converter:
            return []
        stacks.append(
            origins[name].parts[0][0].removesuffix(".weight") if name in origins else name
        )
    has_scales = any(name not in origins.direct for each in stacks for name in files.names(each))
    return stacks if has_scales else []


def find_stacked(module: Any, path: str, origins: Origins, files: Files, dialect: Dialect) -> Found:
    """Any others, once `origins` has been given all the names."""
    projections = _default_projections(module)
    held: dict[str, torch.Tensor] = {}
    own: dict[str, Origin] = {}
    routed: Routed
    if dialect.name and (stacks := _quantized_stacks(module, path, origins, files)):
        routed = _reader(module, files, dialect, "", projections=projections, stacks=stacks)
        names = [name for each in stacks for name in files.names(each)]
    else:
        routed = _converted(module, path, origins, files, held)
        own = {f"{path}.{role}": origins[f"{path}.{role}"] for role in stack_names(module)}
        names = [name for origin in own.values() for name, _ in origin.parts]
    prefix = re.sub(r"(?<=experts)\..*", "", names[0])
    if origins.rename(f"{prefix}.down_proj")[0] != f"{path}.down_proj":
        prefix = path
    return Found(routed, names, prefix, projections, release=held.clear, origins=own)


def is_unread_by_transformers(
    config: AnyConfig, experts: Mapping[str, Found], origins: Origins
) -> bool:
    """Whether a family without a row lacks a rule that simply stacks experts stored one by one."""
    names = (f"{each.prefix}.0.{each.projections[-1]}.weight" for each in experts.values())
    rules = (origins.converter(origins.rename(name)[1]) for name in names)
    return not isinstance(config, Config) and not all(map(_only_stacks, rules))
