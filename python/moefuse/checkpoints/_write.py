"""Writes a model's tensors, some of them quantised, and the config that describes them."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import Protocol

import torch

from moefuse.checkpoints import _encode
from moefuse.checkpoints._caveats import Written, caveats
from moefuse.checkpoints._config import AnyConfig, Config
from moefuse.checkpoints._encode import Scheme
from moefuse.checkpoints._files import FORMAT_VERSION, VERSION_KEY
from moefuse.checkpoints._matrix import Expert, Matrix
from moefuse.checkpoints._output import Output
from moefuse.checkpoints._settings import Json
from moefuse.checkpoints._stored_experts import StoredExperts

_ANY_EXPERT = r"\.experts\.\d+\..*"
_PLAIN = Scheme("bf16")


def _pattern(name: str) -> str:
    """Loaders rename what comes before the layer."""
    return "re:.*" + re.escape(name[max(name.find("layers."), 0) :])


def _without_quantization(config: Json) -> Json:
    return {
        key: _without_quantization(value) if key == "text_config" and value else value
        for key, value in config.items()
        if key not in ("quantization_config", "expert_dtype")
    }


class Place(Protocol):
    """Where a source holds one block's routed experts: a projection is `prefix`.INDEX.NAME."""

    @property
    def routed(self) -> object: ...
    @property
    def prefix(self) -> str: ...
    @property
    def projections(self) -> Sequence[str]: ...


class Writer:
    """`formats` are those of all the projections to come, which decide the dialect.

    `is_unread` says that transformers has no rule for this model's experts stored one by one.
    """

    def __init__(
        self, output: Output, config: AnyConfig, formats: Collection[str], is_unread: bool
    ) -> None:
        text_type = config.text.get("model_type", str, default="")
        model_type = config.model_type if isinstance(config, Config) else text_type
        self._output = output
        self._dialect = "compressed-tensors"
        if set(formats) - {"bf16"} == {"fp8_block"}:
            self._dialect = "fp8"
        elif model_type == "gpt_oss" and set(formats) == {"mxfp4"}:
            self._dialect = "mxfp4"
        # transformers has MiniMax-M3's rule only for its multimodal model.
        is_unread |= config.top.get("model_type", str) == "minimax_m3_vl_text"
        self._written = Written(model_type, self._dialect, is_unread)
        self._routed: dict[str, dict[str, Scheme]] = {}  # By block, then by projection.
        self._others: dict[str, Scheme] = {}
        self._unquantized = {"lm_head"}  # A tied head has no tensor.

    def put(self, name: str, tensor: torch.Tensor) -> None:
        """A tensor that is not quantised."""
        if tensor.ndim > 1:
            self._unquantized.add(name.rpartition(".")[0])
        self._output.put(name, tensor)

    def _put_matrix(self, prefix: str, matrix: Matrix) -> Scheme:
        put = self.put if matrix.format == "bf16" else self._output.put
        for role, part in _encode.tensors(matrix, self._dialect).items():
            put(f"{prefix}.{role}", part)
        return Scheme.of(matrix)

    def put_shared(self, names: Sequence[str], expert: Expert) -> None:
        if len(names) < len(expert):  # Gate and up in one.
            if any(matrix.format != "bf16" for matrix in expert):
                raise NotImplementedError(f"{names[0]} is quantised, and cannot be joined again")
            for name, roles in zip(names, _encode.stack_parts([expert], 1, 2, False), strict=True):
                for role, part in roles.items():
                    self.put(f"{name}.{role}", part[0])
            return
        for name, matrix in zip(names, expert, strict=True):
            if (scheme := self._put_matrix(name, matrix)) != _PLAIN:
                self._others[name] = scheme

    def put_experts(self, place: Place, count: int, experts: Iterator[Expert]) -> None:
        """One block's routed experts. Those in BF16 are stacked if the source's are."""
        first, stored = next(experts), place.routed
        experts = chain([first], experts)
        self._written.note(first)
        if self._dialect == "mxfp4":
            stacks = _encode.stack_parts(experts, count, 2, True, "mxfp4")
            for name, roles in zip(("gate_up_proj", "down_proj"), stacks, strict=True):
                for role, part in roles.items():
                    self._output.put(f"{place.prefix}.{name}_{role}", part)
        elif isinstance(stored, StoredExperts) and stored.stacks and first[0].format == "bf16":
            self._put_stacks(stored, experts)
        else:
            schemes = self._routed[place.prefix] = {}
            for index, expert in enumerate(experts):
                self._written.note(expert)
                for name, matrix in zip(place.projections, expert, strict=True):
                    projection = f"{place.prefix}.{index}.{name}"
                    schemes[projection] = self._put_matrix(projection, matrix)

    def _put_stacks(self, stored: StoredExperts, experts: Iterator[Expert]) -> None:
        stacks = _encode.stack_parts(experts, stored.count, len(stored.stacks), stored.interleaved)
        for name, roles in zip(stored.stacks, stacks, strict=True):
            name, weight = stored.prefix + name, roles.pop("weight")
            if roles.keys() - {"bias"}:
                raise NotImplementedError(f"{name} is quantised beside a stack that is not")
            weight = weight.mT if stored.is_transposed() else weight
            self.put(name if name in stored.files else f"{name}.weight", weight)
            if roles:
                self.put(f"{name}_bias", roles["bias"])

    def _targets(self) -> dict[Scheme, list[str]]:
        """The routed experts come first, because transformers looks no further."""
        targets: dict[Scheme, list[str]] = {}
        if len(self._written.schemes) == 1:
            targets = {scheme: [f"re:.*{_ANY_EXPERT}"] for scheme in self._written.schemes}
        singles = self._others
        for prefix, schemes in {} if targets else self._routed.items():
            if len(found := set(schemes.values())) == 1:
                targets.setdefault(found.pop(), []).append(_pattern(prefix) + r"\.\d+\..*")
            else:
                singles = schemes | singles
        for name, scheme in singles.items():
            targets.setdefault(scheme, []).append(_pattern(name) + "$")
        targets.pop(_PLAIN, None)
        return targets

    def _settings(self) -> Json | None:
        if self._dialect != "compressed-tensors":
            return _encode.by_exclusion(self._dialect, sorted(self._unquantized))
        if not (targets := self._targets()):
            return None
        # Whole blocks of plain experts, such as a draft head's.
        plain = {re.sub(_ANY_EXPERT, ".experts", name) for name in self._unquantized}
        blocks = sorted(name for name in plain - set(self._routed) if name.endswith(".experts"))
        ignore = [rf"re:{re.escape(name)}\..*" for name in blocks]
        return _encode.compressed_tensors(targets, ignore)

    def finish(self, config: Json) -> list[str]:
        """Completes the checkpoint, and says what other libraries would make of it."""
        config = _without_quantization(config)
        if self._dialect == "fp8" and self._written.model_type == "deepseek_v4":
            config["expert_dtype"] = "fp8"  # vLLM assumes FP4.
        if settings := self._settings():
            config["quantization_config"] = settings
        self._output.finish(config | {VERSION_KEY: FORMAT_VERSION})
        return caveats(self._written)
