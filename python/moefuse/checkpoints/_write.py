"""Writes a model's tensors, some of them quantised, and the config that describes them."""

import re
from collections.abc import Collection, Iterator
from itertools import chain

import torch

from moefuse.checkpoints import _encode
from moefuse.checkpoints._caveats import Written, caveats
from moefuse.checkpoints._encode import Scheme
from moefuse.checkpoints._files import FORMAT_VERSION, VERSION_KEY
from moefuse.checkpoints._matrix import Expert, Matrix
from moefuse.checkpoints._output import Output
from moefuse.checkpoints._settings import Json
from moefuse.checkpoints._stored_experts import StoredExperts

_ANY_EXPERT = r"\.experts\.\d+\..*"
_GPT_OSS = ("experts.gate_up_proj", "experts.down_proj")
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


class Writer:
    """`formats` are those of all the projections to come, which decide the dialect."""

    def __init__(self, output: Output, model_type: str, formats: Collection[str]) -> None:
        self._output = output
        self._dialect = "compressed-tensors"
        if set(formats) - {"bf16"} == {"fp8_block"}:
            self._dialect = "fp8"
        elif model_type == "gpt_oss" and set(formats) == {"mxfp4"}:
            self._dialect = "mxfp4"
        self._written = Written(model_type, self._dialect)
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

    def put_projection(self, prefix: str, matrix: Matrix) -> None:
        """One that is not a routed expert's."""
        if (scheme := self._put_matrix(prefix, matrix)) != _PLAIN:
            self._others[prefix] = scheme

    def put_experts(self, place: StoredExperts, experts: Iterator[Expert]) -> None:
        """One block's routed experts, in place of those that `place` reads."""
        first = next(experts)
        experts = chain([first], experts)
        if self._dialect == "mxfp4" or (place.stacks and first[0].format == "bf16"):
            self._written.note(first)
            self._put_stacks(place, experts)
            return
        prefix = place.prefix + place.module
        schemes = self._routed[prefix] = {}
        for index, expert in enumerate(experts):
            self._written.note(expert)
            for name, matrix in zip(place.projections, expert, strict=True):
                projection = f"{prefix}.{index}.{name}"
                schemes[projection] = self._put_matrix(projection, matrix)

    def _put_stacks(self, place: StoredExperts, experts: Iterator[Expert]) -> None:
        """As gpt-oss is released, or as the source holds its BF16."""
        is_packed = self._dialect == "mxfp4"
        names = [place.prefix + name for name in (_GPT_OSS if is_packed else place.stacks)]
        transposed = place.is_transposed()
        stacks: dict[str, torch.Tensor] = {}
        for index, expert in enumerate(experts):
            parts = [_encode.tensors(matrix, self._dialect) for matrix in expert]
            if len(names) < len(parts):
                gate, up, down = parts
                pairs = {k: torch.stack((gate[k], up[k]), int(place.interleaved)) for k in gate}
                parts = [{role: pair.flatten(0, 1) for role, pair in pairs.items()}, down]
            for stem, roles in zip(names, parts, strict=True):
                for role, part in roles.items():
                    name = f"{stem}_{role}"
                    if role == "weight":
                        name = stem if stem in place.files else f"{stem}.weight"
                        part = part.T if transposed else part
                    if name not in stacks:
                        stacks[name] = part.new_empty(place.count, *part.shape, device="cpu")
                    stacks[name][index] = part
        for name in list(stacks):
            (self._output.put if is_packed else self.put)(name, stacks.pop(name))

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
