"""A model's config as a workload."""

from pathlib import Path
from typing import Any

from moefuse.bench._workloads import Routing, Shared, Workload
from moefuse.checkpoints._config import Config
from moefuse.checkpoints._dialects import declared_format


class ModelConfig:
    def __init__(self, path: Path) -> None:
        try:
            self._config = Config.read(path)
        except NotImplementedError as error:
            raise NotImplementedError(
                f"{error}. Give another model's shape with --hidden_size and the flags beside it"
            ) from None

    def workload(self, block: bool = False) -> Workload:
        config, family = self._config, self._config.family
        activation: Any = config.activation(layer=0)
        routing = config.routing()
        routing.pop("renormalize", None)  # It costs no time.
        width = config.shared_width() if block else 0
        return Workload(
            config.model_type,
            hidden=config.routed_hidden,
            intermediate=config.intermediate,
            experts=config.num_experts,
            top_k=routing.pop("top_k"),
            local_experts=config.num_experts,
            activation=activation.name,
            alpha=activation.alpha,
            beta=activation.beta,
            limit=activation.limit,
            bias=family.biases,
            weight_on_input=family.weight_on_input,
            routing=Routing(**routing, bias=family.selection_bias is not None),
            shared=Shared(width, gate=family.shared_gate is not None) if width else None,
            latent=config.is_composed and block,
        )

    def format(self) -> tuple[str, int | None]:
        """The weight format that the config declares, and the group size if that is int4."""
        top, settings = self._config.top, self._config.quantization()
        format, group_size = declared_format(settings)
        key = self._config.family.format_key
        if key and format == "fp8_block" and not settings.get(key, str):
            raise ValueError(f"{top.file} has no {key} to name its experts' format; give --format")
        if format is None:
            raise ValueError(
                f"{top.file} names no one weight format for its experts; give --format"
            )
        return format, group_size
