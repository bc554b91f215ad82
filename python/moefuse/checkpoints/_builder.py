"""Builds the layers of one rank's part of a stored block."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Protocol

import torch

from moefuse._arguments import require_type
from moefuse._layer import is_supported
from moefuse._quantized import bytes_per_element, weight_format
from moefuse._quantizers import quantize
from moefuse._router import Router
from moefuse._shared_expert import SharedExpert
from moefuse.checkpoints._budget import Demand
from moefuse.checkpoints._checkpoint import StoredBlock
from moefuse.checkpoints._config import Config
from moefuse.checkpoints._experts import (
    Experts,
    Source,
    cut_width,
    group_by_layout,
    layout,
    static_scales,
)
from moefuse.checkpoints._matrix import Expert
from moefuse.checkpoints._parallel import Parallel
from moefuse.checkpoints._rounding import quantize_expert
from moefuse.checkpoints._stack import count_bytes


@dataclass(frozen=True)
class Options:
    quantize: str | None = None
    group_size: int | None = None
    act_format: str = "auto"
    allow_requantize: bool = False
    parallel: Parallel = field(default_factory=Parallel)
    # `resident_experts` on a GPU, for each of one block's `demands`. Empty if all are resident.
    resident: tuple[int | None, ...] = ()

    def __post_init__(self) -> None:
        if self.group_size is not None and self.quantize is None:
            raise ValueError(f"group_size is {self.group_size}, but it needs quantize='int4'")
        # Each raises for a name that it does not know, which is better done before any download.
        is_supported("bf16", self.act_format)
        if self.quantize is not None:
            require_type("quantize", self.quantize, str)
            try:
                bytes_per_element(self.quantize, 128, group_size=self.group_size)
            except ValueError as error:
                raise ValueError(f"quantize is {self.quantize!r}: {error}") from None

    def refuse_misfit(self, config: Config) -> None:
        """Raises, with no weights read, if the experts' rows cannot be quantised as asked."""
        for key, size in config.routed_sizes.items():
            self.refuse_rows(size, config.settings.describe(key))

    def refuse_rows(self, size: int, setting: str) -> None:
        if self.quantize is None:
            return
        row = torch.ones(1, 1, size, dtype=torch.bfloat16, device="cpu")
        try:
            quantize(row, self.quantize, group_size=self.group_size)
        except ValueError as error:
            raise ValueError(f"{setting}, so quantize={self.quantize!r} fails: {error}") from None


class Routed(Protocol):
    """Experts that are read only when they are asked for."""

    def expert(self, index: int) -> Expert: ...

    def name(self, index: int) -> str: ...


class RoutedBuilder:
    """Reads this rank's part of `count` routed experts. `source` names their checkpoint."""

    def __init__(
        self, routed: Routed, count: int, source: str, options: Options, device: torch.device
    ) -> None:
        self._routed, self._count, self._source = routed, count, source
        self._options = options
        self._device = device
        self._alike: list[Expert] = []  # Others that have the same static scales.
        self._is_quantized = False  # Whether the checkpoint is known to be, if only elsewhere.
        # Experts in different formats go into different layers.
        self._groups = group_by_layout(options.parallel.experts.of(count), routed.expert)
        samples = [routed.expert(group[0]) for group in self._groups or [[0]]]
        self._sample = samples[0]
        formats = [each.format for sample in samples for each in sample if each.format != "bf16"]
        if options.quantize and formats:
            raise ValueError(
                f"quantize is {options.quantize!r}, but experts of {source} "
                f"are already {formats[-1]}; leave it out to run them as they are"
            )
        self._format = weight_format(options.quantize or self._sample[0].format)

    def _activations(
        self, format: str, act_format: str, experts: Iterable[Expert], sample: Expert
    ) -> dict[str, Any]:
        static = sample[0].format == ("fp8_tensor" if act_format == "auto" else act_format)
        scales = static_scales(experts) if static and sample[0].input_scale else {}
        if not scales and format == act_format and act_format in ("fp8_tensor", "nvfp4"):
            raise ValueError(
                f"act_format is {act_format!r}, but {self._source} has no "
                "static activation scales, or not for every expert; use 'auto' or 'bf16'"
            )
        return {"act_format": act_format, **scales}

    def _can_adapt(self, expert: Expert) -> bool:
        formats = (self._options.quantize or matrix.format for matrix in expert)
        return all(is_supported(weight_format(format), "adaptive") for format in formats)

    def _act_format_like(self, sample: Expert) -> str:
        """Where formats are mixed, `adaptive` is for the four-bit experts alone."""
        asked = self._options.act_format
        # Beside an FP8 w1, the layer's own choice would round a four-bit w2.
        if asked == "auto" and is_supported(sample[-1].format, "adaptive"):
            return "bf16"
        if asked != "adaptive" or self._can_adapt(sample):
            return asked
        is_left_out = self._is_quantized and all(matrix.format == "bf16" for matrix in sample)
        routed = map(self._routed.expert, range(self._count))
        return "auto" if is_left_out or any(map(self._can_adapt, routed)) else asked

    def _activations_like(self, sample: Expert, act_format: str) -> dict[str, Any]:
        """Static scales come from the experts of all ranks, so that every rank rounds alike."""
        routed = map(self._routed.expert, range(self._count))
        alike = (expert for expert in routed if layout(expert) == layout(sample))
        everyone = chain(alike, self._alike)
        format = weight_format(self._options.quantize or sample[0].format)
        return self._activations(format, act_format, everyone, sample)

    def _read_routed(self, index: int) -> Expert | None:
        expert = self._routed.expert(index)
        if format := self._options.quantize:  # Before the cut: scales must not depend on the ranks.
            size = self._options.group_size
            try:
                expert = quantize_expert(expert, format, size, self._device)
            except ValueError as error:
                name = self._routed.name(index)
                raise ValueError(f"quantize={format!r} fails on {name}: {error}") from error
        return cut_width(expert, self._options.parallel.routed_width)

    def build(
        self, num_experts: int, shared: SharedExpert | None = None, **options: Any
    ) -> Experts | None:
        """None if this rank holds no routed expert. `options` are for every layer."""
        parts: list[Experts] = []
        held = []
        resident = iter(self._options.resident if self._device.type == "cuda" else ())
        for group, source, own in self._sources():
            if len(self._groups) > 1:
                rows = {index: row for row, index in enumerate(group)}
                own["expert_map"] = [rows.get(index, -1) for index in range(num_experts)]
            else:
                own["expert_offset"] = group[0]
            if count := next(resident, None):
                own["resident_experts"] = count
            own["shared"] = None if parts else shared
            parts.append(source.build(num_experts=num_experts, **options, **own))
            held.append(group)
        return Experts.join(parts, held) if parts else None

    def demands(self, top_k: int) -> list[Demand]:
        """Of each layer that `build` makes. Only its first expert is packed."""
        activation = "swiglu" if len(self._sample) == 3 else "relu"  # Rows are alike for any.
        return [
            Demand(len(group), source.row_bytes(activation=activation, **own), top_k)
            for group, source, own in self._sources()
        ]

    def _sources(self) -> Iterator[tuple[list[int], Source, dict[str, Any]]]:
        """For each layer, its experts' ids, those experts, and the options that suit them."""
        for group in self._groups:
            sample = self._routed.expert(group[0])
            own = self._activations_like(sample, self._act_format_like(sample))
            if source := self._open(group):
                yield group, source, own | {"allow_requantize": self._options.allow_requantize}

    def _open(self, group: list[int]) -> Source | None:
        return Source.open(
            len(group),
            lambda row: self._read_routed(group[row]),
            lambda row: self._routed.name(group[row]),
            self._device,
        )


class Builder(RoutedBuilder):
    """Also reads this rank's part of a block's shared expert."""

    def __init__(self, stored: StoredBlock, options: Options, device: torch.device) -> None:
        checkpoint = stored.checkpoint
        source = checkpoint.files.source
        super().__init__(stored.routed, checkpoint.num_experts, source, options, device)
        self._stored = stored
        self._is_quantized = checkpoint.dialect.name is not None and not options.quantize
        self._shared_activation = checkpoint.activation(stored.layer, shared=True)
        self._shared = stored.shared_expert()
        # A shared expert like the routed ones counts as one of them: it has their static scales,
        # and `block.experts` includes it.
        self.shared_is_alike = (
            self._shared is not None
            and options.parallel.scheme is None
            and len(self._groups) == 1
            and not (options.quantize or checkpoint.family.shared_gate or checkpoint.is_composed)
            and layout(self._shared) == layout(self._sample)
        )
        self._alike = [self._shared] if self._shared and self.shared_is_alike else []

    def _open_shared(self) -> tuple[Source, torch.Tensor | None, dict[str, Any]] | None:
        """This rank's part, its gate's weight, and the format and scales of its activations."""
        shared, stored, act_format = self._shared, self._stored, self._options.act_format
        if shared is None:
            return None
        if act_format == "adaptive" or (shared[0].format != self._format and act_format != "bf16"):
            act_format = "auto"
        activations = (
            self._activations_like(self._sample, act_format)
            if self.shared_is_alike
            else self._activations(shared[0].format, act_format, [shared], shared)
        )
        gate = stored.shared_gate()
        source = Source.open(
            1,
            lambda _: cut_width(shared, self._options.parallel.shared_width),
            lambda _: (
                f"{stored.checkpoint.files.path()}: "
                f"{stored.prefix}{stored.checkpoint.family.shared}"
            ),
            self._device,
        )
        if source is None:
            return None
        return source, None if gate is None else gate.exact(self._device), activations

    def routed(self, router: Router, with_shared: bool) -> Experts | None:
        """None if this rank holds no routed expert."""
        checkpoint, shared, shared_bytes = self._stored.checkpoint, None, 0
        if with_shared and (opened := self._open_shared()):
            part, gate, own_activations = opened
            weights = part.single()
            shared = SharedExpert(
                **weights, gate_weight=gate, activation=self._shared_activation, **own_activations
            )
            shared_bytes = count_bytes(weights)
        built = self.build(
            checkpoint.num_experts,
            shared,
            router=router,
            weight_on_input=checkpoint.family.weight_on_input,
            activation=checkpoint.activation(self._stored.layer),
        )
        return built and replace(built, nbytes=built.nbytes + shared_bytes)

    def shared_alone(self) -> Experts | None:
        """A layer of one expert, whose weight is the sigmoid of its gate, or the softmax of 0."""
        opened = self._open_shared()
        if opened is None:
            return None
        source, gate, activations = opened
        zeros = torch.zeros(
            1, self._stored.checkpoint.hidden, dtype=torch.bfloat16, device=self._device
        )
        method, weight = ("softmax", zeros) if gate is None else ("sigmoid", gate)
        return source.build(
            router=Router(method, 1, weight=weight),
            activation=self._shared_activation,
            allow_requantize=self._options.allow_requantize,
            **activations,
        )
