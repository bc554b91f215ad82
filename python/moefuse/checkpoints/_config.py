"""What a model's config says about its MoE blocks. No tensor is needed."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from moefuse._activation import Activation
from moefuse._arguments import MAX_EXPERTS
from moefuse._router import Router
from moefuse.checkpoints._families import ACTIVATIONS, FAMILIES, WRAPPERS, Formula
from moefuse.checkpoints._matrix import FLOATS, dtype_name
from moefuse.checkpoints._settings import Json, Settings, read_object

MAX_LAYERS = 4096
SIZE_UNIT = 16
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


class AnyConfig:
    """What needs no knowledge of the family.

    `read_beside(name)` gives the object in a file next to the config, if there is one.
    """

    _format_key: str | None = None

    def __init__(self, top: Settings, read_beside: Callable[[str], Json | None]) -> None:
        self.top = top
        self._read_beside = read_beside
        self.text = text = top.section("text_config") or top
        named = [each.get(key, str) for each in (text, top) for key in ("dtype", "torch_dtype")]
        dtypes = {dtype_name(dtype): dtype for dtype in FLOATS}
        self.dtype = dtypes.get(next(filter(None, named), ""), torch.bfloat16)

    def quantization(self) -> Settings:
        """Empty if the model is not quantised."""
        for config in (self.top, self.text):
            if settings := config.section("quantization_config"):
                method = "modelopt" if "quant_algo" in settings.values else "unnamed"
                values = {"quant_method": method}
                if (key := self._format_key) and self.text.get(key, str):
                    values[key] = self.text.values[key]
                return replace(settings, values=values | settings.values)
        for name, method in _SIDE_FILES.items():
            if found := self._read_beside(name):
                whole = Settings(found, self.top.file.with_name(name))
                settings = whole.section("quantization") or whole
                return replace(settings, values={"quant_method": method} | found | settings.values)
        return Settings({}, self.top.file)


class Config(AnyConfig):
    def __init__(self, top: Settings, read_beside: Callable[[str], Json | None]) -> None:
        super().__init__(top, read_beside)
        text = self.text
        wrapped = WRAPPERS.get(top.get("model_type", str))
        self.model_type: str = wrapped or text.choice("model_type", sorted(FAMILIES))
        self.family = family = FAMILIES[self.model_type]
        self._format_key = family.format_key
        self.settings = settings = replace(text, values=family.defaults | text.values)
        for key, value in family.fixed.items():
            settings.choice(key, (None, value))
        missing = ["text_config"] if wrapped and text is top else []
        self.refuse_missing(*missing, *(key for key in family.required if key not in text.values))

        self.hidden = settings.size("hidden_size")
        width_key = settings.first("moe_intermediate_size", "intermediate_size")
        self.intermediate = settings.size("moe_intermediate_size", "intermediate_size")
        self.num_experts = settings.size(
            self._key("num_local_experts"), "num_experts", "n_routed_experts", most=MAX_EXPERTS
        )
        latent_key = self._key("moe_latent_size")
        self.has_latent = bool(family.latent and settings.get(latent_key, int))
        self.routed_hidden = settings.size(latent_key) if self.has_latent else self.hidden
        self.dense_biases = bool(family.bias_key and settings.get(family.bias_key, bool))
        self.norms = {}
        if family.norm_key is None or (self.has_latent and settings.get(family.norm_key, bool)):
            self.norms = family.norms
        self.norm_epsilon = self._number("rms_norm_eps") if self.norms else None
        # Whether the routed and the shared experts see different tokens, or are not just added.
        self.is_composed = self.has_latent or bool(self.norms)
        # The row lengths of the routed experts' matrices, by their keys.
        hidden_key = latent_key if self.has_latent else "hidden_size"
        self.routed_sizes = {hidden_key: self.routed_hidden, width_key: self.intermediate}

    def refuse_missing(self, *keys: str) -> None:
        if keys:
            raise ValueError(
                f"{self.text.file} has no {', '.join(self.text.prefix + key for key in keys)}, "
                f"which a {self.model_type} block depends on; use the model's complete config"
            )

    def _key(self, usual: str) -> str:
        """The spelling of a key that this config uses."""
        own, values = self.family.spellings.get(usual, usual), self.text.values
        if None not in (values.get(own), values.get(usual)) and values[own] != values[usual]:
            raise ValueError(f"{self.text.describe(own)}, but {usual} is {values[usual]!r}")
        return self.text.first(own, usual)

    def _number(self, key: str) -> float:
        value = self.settings.get(key, float)
        if value is None:
            self.refuse_missing(key)
        if not 0 < value < math.inf:
            raise ValueError(f"{self.settings.describe(key)}, not a positive and finite number")
        return float(value)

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
        if len(kinds) > MAX_LAYERS:
            raise ValueError(f"{settings.describe(key)}; at most {MAX_LAYERS} layers are read")
        return len(kinds) or settings.size("num_hidden_layers", most=MAX_LAYERS)

    def _shared_key(self) -> str:
        return self._key(self.family.shared_width_key or "n_shared_experts")

    def shared_width(self) -> int:
        settings, key = self.settings, self._shared_key()
        if self.family.shared is None or settings.get(key, int) == 0:
            return 0
        if self.family.shared_width_key:
            return settings.size(key)
        given = settings.get(key, int) is not None
        return self.intermediate * (settings.size(key, most=MAX_EXPERTS) if given else 1)

    def _of_layer(self, key: str, layer: int) -> Settings:
        """A layer's entry in a list, as the one value of `key`. It is null if the list is."""
        entries = self.settings.get(key, list)
        if entries and layer >= len(entries):
            raise ValueError(f"{self.settings.describe(key)}, which lacks layer {layer}")
        return replace(self.settings, values={key: entries[layer] if entries else None})

    def activation(self, layer: int, shared: bool = False) -> Activation:
        """Of the routed experts, or of the shared one."""
        column = 0 if len(self.family.projections) == 3 else 1
        known = self.family.formulas or {
            name: Formula(ours) for name, pair in ACTIVATIONS.items() if (ours := pair[column])
        }
        formula = known[self.settings.choice(self.family.activation_key, known, "silu")]
        alpha, beta = (
            self._number(each) if isinstance(each, str) else each
            for each in (formula.alpha, formula.beta)
        )
        key, source = formula.limit, self.settings
        if formula.layer_limits:
            source = self._of_layer(key := formula.layer_limits[shared], layer)
            if not source.get(key, float):
                return Activation("swiglu")
        limit = source.get(key, float) if key else None
        if key and limit is not None and not limit > 0:
            raise ValueError(f"{source.describe(key)}, not a positive number")
        return Activation(formula.name, alpha, beta, limit)

    def is_hashed(self, layer: int) -> bool:
        """Whether a table gives the experts of each token id."""
        if self.family.hash_table is None:
            return False
        if self.settings.get(key := "mlp_layer_types", list):
            return bool(self._of_layer(key, layer).choice(key, ("hash_moe", "moe")) == "hash_moe")
        count = self.settings.get("num_hash_layers", int)
        if count is None:
            self.refuse_missing("num_hash_layers")
        return bool(layer < count)

    def routing(self) -> dict[str, Any]:
        """The arguments of the `Router` of a layer that is not hashed, less its tensors."""
        settings, method, scale_key = self.settings, self.family.method, self.family.scale_key
        renormalize = settings.get(self._key("norm_topk_prob"), bool, default=False)
        options = {"scale": settings.get(scale_key, float)} if scale_key else {}
        if scale_key in self.family.required:
            options["scale"] = self._number(scale_key)
        if method == "softmax" and renormalize:
            method = "renormalize"
        elif method == "deepseek_v3":
            options |= {key: settings.get(self._key(key), int) for key in ("n_group", "topk_group")}
            options["renormalize"] = renormalize
        top_k = settings.size(self._key("num_experts_per_tok"))
        return {"method": method, "top_k": top_k, **options}

    def refuse_unsupported(self) -> None:
        """Raises now what building a block would raise only after reading weights."""
        others = {"hidden_size": self.hidden, self._shared_key(): self.shared_width()}
        for key, size in (self.routed_sizes | others).items():
            if size % SIZE_UNIT:
                raise ValueError(f"{self.settings.describe(key)}, not a multiple of {SIZE_UNIT}")
        routing = self.routing()
        try:
            Router(**routing)(torch.zeros(1, self.num_experts, dtype=torch.float32, device="cpu"))
        except (ValueError, NotImplementedError) as error:
            usual = ("num_experts_per_tok", "n_group", "topk_group", self.family.scale_key or "")
            values = self.settings.values
            given = [f"{key} {values[key]}" for key in map(self._key, usual) if key in values]
            raise type(error)(
                f"{self.text.file}: with {self.num_experts} experts and {', '.join(given)}: {error}"
            ) from None
        for layer in range(self.count_layers()):
            self.is_hashed(layer)
            self.activation(layer)
            self.activation(layer, shared=True)
