"""The routed experts that a model's config.json describes. Shared experts are left out."""

from pathlib import Path
from typing import Any

from moefuse._json import read_json
from moefuse.bench._workloads import Routing, Workload
from moefuse.checkpoints._families import ACTIVATIONS, FAMILIES, Family

_MODELOPT = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4", "FP8": "fp8_tensor"}
_COMPRESSED = {"nvfp4-pack-quantized": "nvfp4", "mxfp4-pack-quantized": "mxfp4"}
_FP8_STRATEGIES = {"tensor": "fp8_tensor", "channel": "fp8_channel", "block": "fp8_block"}


class ModelConfig:
    def __init__(self, path: Path) -> None:
        self._path = path / "config.json" if path.is_dir() else path
        self._top = self._read(self._path)
        text = self._section(self._top, "text_config") or self._top
        self._name = str(text.get("model_type"))
        if self._name not in FAMILIES:
            raise NotImplementedError(
                f"{self._path}: model_type is {self._name!r}; known: {', '.join(FAMILIES)}. "
                "Give another model's shape with --hidden_size and the flags beside it"
            )
        self._family: Family = FAMILIES[self._name]
        self._settings = self._family.defaults | {k: v for k, v in text.items() if v is not None}

    @staticmethod
    def _read(path: Path) -> dict[str, Any]:
        value = read_json(path)
        if not isinstance(value, dict):
            raise ValueError(f"{path} holds a {type(value).__name__}, not a JSON object")
        return value

    def _section(self, parent: dict[str, Any], key: str) -> dict[str, Any]:
        value = parent.get(key) or {}
        if not isinstance(value, dict):
            raise ValueError(f"{self._path}: {key} is {value!r}, not a JSON object")
        return value

    def _size(self, *keys: str) -> int:
        key = next((key for key in keys if key in self._settings), None)
        if key is None:
            raise ValueError(f"{self._path} has no {' or '.join(keys)}")
        if type(self._settings[key]) is not int:
            raise ValueError(f"{self._path}: {key} is {self._settings[key]!r}, not an integer")
        return int(self._settings[key])

    def _routing(self) -> Routing:
        method, get = self._family.method, self._settings.get
        if method == "deepseek_v3":
            return Routing(
                method, get("n_group"), get("topk_group"), get("routed_scaling_factor"), True
            )
        if method == "softmax" and get("norm_topk_prob"):
            method = "renormalize"
        return Routing(method, bias=self._family.selection_bias is not None)

    def workload(self) -> Workload:
        family = self._family
        named = str(self._settings.get(family.activation_key, "silu"))
        gated, plain = ACTIVATIONS.get(named, (None, None))
        activation = gated if len(family.projections) == 3 else plain
        if activation is None:
            raise NotImplementedError(f"{self._path}: {family.activation_key} {named!r} is unknown")
        alpha, beta = family.swiglu_alpha_beta or (None, None)
        experts = self._size("num_local_experts", "num_experts", "n_routed_experts")
        return Workload(
            self._name,
            hidden=self._size("moe_latent_size", "hidden_size"),
            intermediate=self._size("moe_intermediate_size", "intermediate_size"),
            experts=experts,
            top_k=self._size("num_experts_per_tok"),
            local_experts=experts,
            activation=activation,
            alpha=alpha,
            beta=beta,
            limit=self._settings["swiglu_limit"] if alpha else None,
            bias=self._name == "gpt_oss",
            weight_on_input=family.weight_on_input,
            routing=self._routing(),
        )

    def format(self) -> tuple[str, int | None]:
        """The weight format that the config declares, and the group size if that is int4."""
        settings = self._section(self._settings | self._top, "quantization_config")
        side_file = self._path.with_name("hf_quant_config.json")
        if not settings and side_file.is_file():
            settings = {
                "quant_method": "modelopt",
                **self._section(self._read(side_file), "quantization"),
            }
        if not settings:
            return "bf16", None
        method = settings.get("quant_method")
        named = self._section(settings, "config_groups")
        groups = [self._section(named, name) for name in named]
        weights = self._section(groups[0], "weights") if len(groups) == 1 else {}
        format = None
        if method == "mxfp4" or self._top.get("expert_dtype") == "fp4":
            format = "mxfp4"
        elif method == "quark":
            weight = self._section(self._section(settings, "global_quant_config"), "weight")
            format = "mxfp4" if weight.get("dtype") == "fp4" else None
        elif method == "fp8":
            format = "fp8_block" if settings.get("weight_block_size") else "fp8_tensor"
        elif method == "modelopt":
            format = _MODELOPT.get(str(settings.get("quant_algo")))
        elif method in ("awq", "gptq") and settings.get("bits") == 4:
            return "int4", settings.get("group_size")
        elif method == "compressed-tensors":
            if (weights.get("type"), weights.get("num_bits")) == ("int", 4):
                size = weights.get("group_size")
                return (
                    ("mxint4", None) if size == 32 and weights.get("symmetric") else ("int4", size)
                )
            if (weights.get("type"), weights.get("num_bits")) == ("float", 8):
                format = _FP8_STRATEGIES.get(str(weights.get("strategy")))
            elif weights:
                format = _COMPRESSED.get(str(groups[0].get("format") or settings.get("format")))
        if format is None:
            raise ValueError(
                f"{self._path} names no one weight format for its experts; give --format"
            )
        return format, None
