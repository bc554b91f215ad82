"""Finds what each pair of an adapter updates in a model, and checks it. Nothing is changed."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import permutations, product
from typing import Any, NamedTuple

import torch

from moefuse._adapters import MAX_RANK
from moefuse.checkpoints._adapted import Update
from moefuse.checkpoints._adapter_files import AdapterFiles, Pair
from moefuse.checkpoints._block import Block
from moefuse.checkpoints._packed import Packed
from moefuse.integrations._adapter_stacks import Stacks, side_by_side, stacked
from moefuse.integrations._placement import parents

# A module's path, and its updates by role. That of a dense module has the role "weight".
Updates = dict[str, dict[str, Update]]

_ANOTHER_MODEL = "the adapter was made for another model"
_NUMBERED = re.compile(r"(.*experts)\.(\d+)\.(\w+)")
_LAYER = re.compile(r"(.*?\blayers\.)(\d+)(\..*)")
_WRAPPED = ".base_layer"  # PEFT adds it for each further parameter of a module.
PARTS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "gate_up_proj": "both"}
PARTS |= {"w1": "gate", "w3": "up", "w2": "down"}


class Target(NamedTuple):
    path: str
    role: str  # One of Adapted's, or "weight", "experts", "shared" or a whole "stack".
    shape: Sequence[int] = ()
    part: str = ""  # The projection of "experts" or "shared", or the parameter of a "stack".
    expert: int = 0


def unwrapped(module: Any) -> Any:
    """From within PEFT's own adapters."""
    return unwrapped(module.base_layer) if hasattr(module, "base_layer") else module


def _plain(module: str) -> str:
    return module.replace(_WRAPPED, "")


def _in_layers(names: Iterable[str]) -> list[re.Match[str]]:
    return [found for found in map(_LAYER.fullmatch, names) if found]


class Matching:
    """`updates` are those of the adapter in `files`, for `model`.

    `beyond` holds the refusals of what only PEFT's own modules could apply. It
    `suits_peft` if it names only modules that the model has, as transformers wrote them.
    """

    def __init__(self, model: Any, files: AdapterFiles) -> None:
        self._model, self.files, self._source = model, files, model._provenance
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._rename = cache(self._source.origins.rename)
        self._stacks = {
            path: Stacks.of(getattr(module, "experts", module))
            for path, module in self._source.replaced.items()
        }
        uses = Counter(each for each in self._modules.values() if isinstance(each, Packed))
        self._tied = {path for path, each in self._modules.items() if uses[each] > 1}
        self.updates: Updates = defaultdict(dict)
        self.beyond: list[NotImplementedError] = []
        is_loaded = self._source.origins.is_for_model  # A vision tower may not be.
        pairs = [pair for pair in files.pairs() if is_loaded(pair.module)]
        for name, stored in files.others().items():
            if is_loaded(name):
                self._check_other(name, stored)
        if not pairs and not self.beyond:
            raise ValueError(f"{files.source} has no LoRA pair for this model; {_ANOTHER_MODEL}")
        self._gather(pairs)
        self._require_all(pairs)
        is_dense = self._stacks.keys().isdisjoint(self.updates)
        self.suits_peft = is_dense and all(pair.module in self._modules for pair in pairs)

    def _packed_around(self, name: str) -> str | None:
        return next((each for each in parents(name) if each in self._stacks), None)

    def _check_other(self, name: str, stored: str) -> None:
        """PEFT saves a head's own weight beside its adapter."""
        module, _, role = name.partition(f"{_WRAPPED}.")
        held = getattr(unwrapped(self._modules.get(module)), role, None)
        if held is not None and self.files.tensor(stored).to(held).equal(held):
            return
        where = self.files.where(stored)
        error = NotImplementedError(f"{where} is not lora_A or lora_B of a linear projection")
        if self._packed_around(name) or self._packed_around(self._rename(name)[0]):
            raise error
        self.beyond.append(error)

    def _in_block(self, path: str, inner: str) -> Target | None:
        family = self._modules[path]._stored.checkpoint.family
        roles = {family.resaved.get("router", family.router): "router"}
        roles |= {family.shared_gate: "shared_gate"}
        roles |= zip(family.latent or (), ("latent_in", "latent_out"), strict=False)
        roles |= {f"{family.shared}.{name}": "shared" for name in PARTS}
        weight = dict(self._source.replaced[path].named_parameters()).get(f"{inner}.weight")
        if weight is None or inner not in roles:
            return None
        return Target(path, roles[inner], weight.shape, PARTS.get(inner.rpartition(".")[2], ""))

    def _named(self, name: str) -> Target | None:
        """As the model spells it."""
        path = self._packed_around(name)
        if path is None:
            weight = getattr(unwrapped(self._modules.get(name)), "weight", None)
            shape = weight.shape if isinstance(weight, torch.Tensor) else ()
            return Target(name, "weight", shape) if len(shape) == 2 else None
        is_block = isinstance(self._modules[path], Block)
        if name == (f"{path}.experts" if is_block else path):
            return Target(path, "stack")
        return self._in_block(path, name[len(path) + 1 :]) if is_block else None

    def _find(self, module: str) -> Target | None:
        """As the model or else its checkpoint spells it."""
        if found := _NUMBERED.fullmatch(module):
            parent, index, projection = found[1], int(found[2]), found[3]
            first = self._rename(f"{parent}.0.{projection}.weight")[0].partition("experts.")[0]
            stack = self._find(parent) or self._named(f"{first}experts")
            if stack is None or stack.role != "stack":
                return None
            own = self._source.experts[stack.path].projections[::-1]
            spellings = PARTS | dict(zip(own, ("down", "up", "gate"), strict=False))
            part, stacks = spellings.get(projection, ""), self._stacks[stack.path]
            if part not in stacks.parts() or index >= stacks.experts:
                return None
            return Target(stack.path, "experts", stacks.parts()[part], part, index)
        if target := self._named(module):
            return target
        renamed, converter = self._rename(f"{module}.weight")
        parent, _, parameter = renamed.rpartition(".")
        target = self._named(parent)
        if target and target.role == "stack":
            return target._replace(part="" if parameter == "weight" else parameter)
        return None if converter else target

    def _scaled(
        self, pair: Pair, key: str, shape: Sequence[int], dtype: torch.dtype, count: int = 1
    ) -> Update:
        """Copies, with the scale in B."""
        rank, scale = self.files.rank_and_scale(key)
        found = [list(pair.a.shape), list(pair.b.shape)]
        if found != (wanted := [[count * rank, shape[1]], [shape[0], count * rank]]):
            raise ValueError(
                f"{self.files.about(pair.module)} has A {found[0]} and B {found[1]}, but with rank "
                f"{rank} this model needs {wanted[0]} and {wanted[1]}; {_ANOTHER_MODEL}"
            )
        return Update(pair.a.to(dtype, copy=True), (pair.b.float() * scale).to(dtype))

    def _put(self, held: dict[Any, Any], key: Any, value: Any, module: str) -> None:
        if held.setdefault(key, value) is not value:
            raise ValueError(f"{self.files.about(module)} adapts what another pair adapts too")

    def _gather(self, pairs: list[Pair]) -> None:
        stacks: dict[str, list[tuple[Pair, Target]]] = defaultdict(list)
        parts: dict[tuple[str, str], dict[str, dict[int, Update]]] = defaultdict(dict)
        for pair in pairs:
            module = _plain(pair.module)
            target = self._find(module)
            if self._tied.intersection(parents(target.path if target else module)):
                raise NotImplementedError(f"{self.files.about(module)} is tied to other experts")
            if target is None:
                raise ValueError(
                    f"{self.files.about(module)} is no projection of this "
                    f"{type(self._model).__name__}; {_ANOTHER_MODEL}"
                )
            if target.role == "stack":
                stacks[target.path].append((pair, target))
                continue
            key = weight if self.files.targets_parameter(weight := f"{module}.weight") else module
            if target.role in ("experts", "shared"):
                experts = parts[target.path, target.role].setdefault(target.part, {})
                update = self._scaled(pair, key, target.shape, torch.bfloat16)
                self._put(experts, target.expert, update, module)
            else:
                update = self._scaled(pair, key, target.shape, torch.float32)
                self._put(self.updates[target.path], target.role, update, module)
        for path, found in stacks.items():
            self._put_stacks(path, found)
        while parts:
            (path, role), held = parts.popitem()
            prefix, count = ("shared_", 1) if role == "shared" else ("", self._stacks[path].experts)
            made = {part: stacked(each, count) for part, each in held.items()}
            gate, up, w1 = (made.get(part) for part in ("gate", "up", "both"))
            if gate or up:
                w1 = side_by_side(gate, up) if self._stacks[path].is_gated else up
            self._put_experts(path, {f"{prefix}w1": w1, f"{prefix}w2": made.get("down")})

    def _put_experts(self, path: str, updates: dict[str, Update | None]) -> None:
        for role, update in updates.items():
            if update and update.rank > MAX_RANK:
                raise NotImplementedError(
                    f"{self.files.about(path)} has rank {update.rank} on {role}, where gate's and "
                    f"up's add up; the limit is {MAX_RANK}"
                )
            if update:
                self._put(self.updates[path], role, update, path)

    def _put_stacks(self, path: str, found: list[tuple[Pair, Target]]) -> None:
        """A file says neither which parameter a lone pair adapts, nor which axis A reads.

        Of the readings that fit the shapes, the config's targets and version pick one.
        """
        files, stacks = self.files, self._stacks[path]
        found = sorted(found, key=lambda each: -len(each[0].module))  # W1's is the inner one.
        readings = [
            [
                (name, pair, f"{_plain(pair.module)}.{'weight' if target.part else name}")
                for name, (pair, target) in zip(names, found, strict=True)
            ]
            for names in permutations(stacks.shapes, len(found))
            if all(each.part in ("", name) for name, (_, each) in zip(names, found, strict=True))
        ]
        named = [each for each in readings if all(files.targets_parameter(k) for *_, k in each)]
        is_turned = not stacks.is_marked and stacks.is_transposed == files.swaps_axes()
        errors = []
        for turned, reading in product((is_turned, not is_turned), named or readings):
            updates: dict[str, Update | None] = {}
            try:
                for name, pair, key in reading:
                    shape = stacks.shapes[name][:: -1 if turned else 1]
                    packed = self._scaled(pair, key, shape, torch.bfloat16, stacks.experts)
                    role = "w2" if name == "down_proj" else "w1"
                    updates[role] = stacks.unpack(name, packed, turned)
            except ValueError as error:
                errors.append(error)
            else:
                return self._put_experts(path, updates)
        about = files.about(found[0][0].module)
        raise errors[0] if errors else ValueError(f"{about} adapts more than the experts' matrices")

    def _is_targeted(self, module: str, layer: int) -> bool:
        target = self._find(module)
        if target is None:
            return False
        names = ["weight", *(self._stacks[target.path].shapes if target.role == "stack" else ())]
        by_parameter = (self.files.targets_parameter(f"{module}.{name}") for name in names)
        return self.files.targets_module(module, layer) or any(by_parameter)

    def _require_all(self, pairs: list[Pair]) -> None:
        """An adapter of a model with fewer layers or experts lacks some that its config targets."""
        present = {_plain(pair.module) for pair in pairs}
        last = f"experts.{min(each.experts for each in self._stacks.values()) - 1}."
        kinds = {(m[1], re.sub(r"experts\.\d+\.", last, m[3])) for m in _in_layers(present)}
        layers = {int(found[2]) for found in _in_layers(self._modules)}
        for layer, (start, end) in product(sorted(layers), sorted(kinds)):
            module = f"{start}{layer}{end}"
            if module not in present and self._is_targeted(module, layer):
                raise ValueError(
                    f"{self.files.about(module)} is missing, though the config targets it; "
                    f"{_ANOTHER_MODEL}"
                )
