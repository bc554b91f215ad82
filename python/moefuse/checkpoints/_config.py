"""What a model's config says about its MoE blocks. No tensor is needed."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from moefuse._activation import Activation
from moefuse._arguments import MAX_EXPERTS
from moefuse.checkpoints._families import ACTIVATIONS, FAMILIES
from moefuse.checkpoints._matrix import FLOATS, dtype_name
from moefuse.checkpoints._settings import Json, Settings, read_object

_MAX_LAYERS = 4096
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


class Config:
    """`read_beside(name)` gives the object in a file next to the config, if there is one."""

    def __init__(self, top: Settings, read_beside: Callable[[str], Json | None]) -> None:
        self.top = top
        self._read_beside = read_beside
        self.text = text = top.section("text_config") or top
        self.model_type: str = text.choice("model_type", sorted(FAMILIES))
        self.family = FAMILIES[self.model_type]
        self.settings = settings = replace(text, values=self.family.defaults | text.values)

        named = [each.get(key, str) for each in (text, top) for key in ("dtype", "torch_dtype")]
        dtypes = {dtype_name(dtype): dtype for dtype in FLOATS}
        self.dtype = dtypes.get(next(filter(None, named), ""), torch.bfloat16)
        self.hidden = settings.size("hidden_size")
        self.intermediate = settings.size("moe_intermediate_size", "intermediate_size")
        self.num_experts = settings.size(
            "num_local_experts", "num_experts", "n_routed_experts", most=MAX_EXPERTS
        )
        self.has_latent = bool(self.family.latent and settings.get("moe_latent_size", int))
        self.routed_hidden = settings.size("moe_latent_size") if self.has_latent else self.hidden
        self.dense_biases = bool(self.family.bias_key and settings.get(self.family.bias_key, bool))

    @staticmethod
    def read(path: Path) -> "Config":
        """From a config file, or from its folder."""
        file = path / "config.json" if path.is_dir() else path

        def read_beside(name: str) -> Json | None:
            return read_object(other) if (other := file.with_name(name)).is_file() else None

        return Config(Settings(read_object(file), file), read_beside)

    def count_layers(self) -> int:
        settings = self.settings
        key = settings.first("layers_block_type", "hybrid_override_pattern")
        kinds = settings.get(key, list if key == "layers_block_type" else str, default=())
        if len(kinds) > _MAX_LAYERS:
            raise ValueError(f"{settings.describe(key)}; at most {_MAX_LAYERS} layers are read")
        return len(kinds) or settings.size("num_hidden_layers", most=_MAX_LAYERS)

    def shared_width(self) -> int:
        settings, key = self.settings, self.family.shared_width_key
        if self.family.shared is None or settings.get(key or "n_shared_experts", int) == 0:
            return 0
        if key:
            return settings.size(key)
        given = settings.get("n_shared_experts", int) is not None
        count = settings.size("n_shared_experts", most=MAX_EXPERTS) if given else 1
        return self.intermediate * count

    def activation(self) -> Activation:
        column = 0 if len(self.family.projections) == 3 else 1
        known = {name: ours for name, pair in ACTIVATIONS.items() if (ours := pair[column])}
        name = known[self.settings.choice(self.family.activation_key, known, "silu")]
        if self.family.swiglu_alpha_beta is None:
            return Activation(name)
        alpha, beta = self.family.swiglu_alpha_beta
        limit = self.settings.get("swiglu_limit", float)
        return Activation("swiglu", alpha=alpha, beta=beta, limit=limit)

    def routing(self) -> dict[str, Any]:
        """The arguments of the `Router`, less its bias."""
        settings, method = self.settings, self.family.method
        renormalize = settings.get("norm_topk_prob", bool, default=False)
        options = {}
        if method == "softmax" and renormalize:
            method = "renormalize"
        elif method == "deepseek_v3":
            settings.choice("scoring_func", (None, "sigmoid"))
            settings.choice("topk_method", (None, "noaux_tc"))
            options = {
                "n_group": settings.get("n_group", int),
                "topk_group": settings.get("topk_group", int),
                "scale": settings.get("routed_scaling_factor", float),
                "renormalize": renormalize,
            }
        return {"method": method, "top_k": settings.size("num_experts_per_tok"), **options}

    def quantization(self) -> Settings:
        """Empty if the model is not quantised."""
        for config in (self.top, self.text):
            if settings := config.section("quantization_config"):
                method = "modelopt" if "quant_algo" in settings.values else "unnamed"
                return replace(settings, values={"quant_method": method} | settings.values)
        for name, method in _SIDE_FILES.items():
            if values := self._read_beside(name):
                whole = Settings(values, self.top.file.with_name(name))
                settings = whole.section("quantization") or whole
                return replace(settings, values={"quant_method": method} | settings.values)
        return Settings({}, self.top.file)
