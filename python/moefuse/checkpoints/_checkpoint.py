"""A checkpoint as a model: its sizes, its MoE layers and their projections."""

import os
import re
from functools import partial
from typing import Any

import torch

from moefuse._activation import Activation
from moefuse._arguments import MAX_EXPERTS
from moefuse._router import Router
from moefuse.checkpoints._dialects import Dialect
from moefuse.checkpoints._families import ACTIVATIONS, FAMILIES
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._matrix import FLOATS, Matrix, Stored, dtype_name

# The prefix of the decoder's tensors. Multimodal models add the first two.
_ROOTS = ("language_model.model.", "model.language_model.", "model.", "backbone.")

_MAX_LAYERS = 4096
_MAX_SIZE = 1 << 24

# Gate, up and down; or up and down.
Expert = tuple[Matrix, ...]


class Checkpoint:
    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.files = files = Files(source, revision)
        self.text_config = files.config.get("text_config") or files.config
        if not isinstance(self.text_config, dict):
            raise ValueError(f"{files.path()}: text_config is not a JSON object")
        self.model_type = str(self.text_config.get("model_type"))
        if self.model_type not in FAMILIES:
            raise NotImplementedError(
                f"{files.path()}: model_type is {self.model_type!r}; supported: "
                + ", ".join(sorted(FAMILIES))
            )
        self.family = FAMILIES[self.model_type]
        self.dialect = Dialect(files)
        self.root = next((root for root in _ROOTS if files.names(root + "layers.")), "model.")

        named = self.setting("dtype") or self.setting("torch_dtype")
        named = named or files.config.get("dtype") or files.config.get("torch_dtype")
        self.dtype = next((each for each in FLOATS if dtype_name(each) == named), torch.bfloat16)
        self.hidden = self.size("hidden_size")
        self.intermediate = self.size("moe_intermediate_size", "intermediate_size")
        self.num_experts = self.size(
            "num_local_experts", "num_experts", "n_routed_experts", most=MAX_EXPERTS
        )
        self.has_latent = bool(self.family.latent and self.setting("moe_latent_size"))
        self.routed_hidden = self.size("moe_latent_size") if self.has_latent else self.hidden
        kinds = self.setting("layers_block_type") or self.setting("hybrid_override_pattern")
        if kinds and not (isinstance(kinds, list | str) and len(kinds) <= _MAX_LAYERS):
            raise ValueError(
                f"{files.path()}: the layers' kinds must be a list of at most {_MAX_LAYERS}"
            )
        self.num_layers = len(kinds) if kinds else self.size("num_hidden_layers", most=_MAX_LAYERS)
        self.moe_layers = [layer for layer in range(self.num_layers) if self._is_moe(layer)]
        if not self.moe_layers:
            raise files.error(f"{self.prefix(0)}{self.family.router}.weight", "is missing")

    def setting(self, key: str, default: Any = None) -> Any:
        value = self.text_config.get(key, self.family.defaults.get(key))
        return default if value is None else value

    def size(self, *keys: str, most: int = _MAX_SIZE) -> int:
        """The value of the first of `keys` that the config has."""
        for key in keys:
            value = self.setting(key)
            if value is None:
                continue
            if type(value) is not int or value < 1:
                raise ValueError(f"{self.files.path()}: {key} is {value!r}, not a positive integer")
            if value > most:
                raise ValueError(f"{self.files.path()}: {key} is {value}; the limit is {most}")
            return value
        raise ValueError(f"{self.files.path()} has no {' or '.join(keys)}")

    def prefix(self, layer: int) -> str:
        return f"{self.root}layers.{layer}.{self.family.block}."

    def _is_moe(self, layer: int) -> bool:
        parts = (self.family.router + ".", "experts.", *self.family.stacked)
        return any(self.files.names(self.prefix(layer) + part) for part in parts)

    def matrix(self, prefix: str, rows: int, columns: int, has_bias: bool = False) -> Matrix:
        return self.dialect.read(Stored(self.files, prefix, (rows, columns)), has_bias)

    def activation(self) -> Activation:
        key = self.family.activation_key
        column = 0 if len(self.family.projections) == 3 else 1
        known = {name: pair[column] for name, pair in ACTIVATIONS.items() if pair[column]}
        name = known.get(str(self.setting(key, "silu")))
        if name is None:
            raise NotImplementedError(
                f"{self.files.path()}: {key} is {self.setting(key)!r}; supported: "
                + ", ".join(known)
            )
        if self.family.swiglu_alpha_beta is None:
            return Activation(name)
        alpha, beta = self.family.swiglu_alpha_beta
        return Activation("swiglu", alpha=alpha, beta=beta, limit=self.setting("swiglu_limit"))


class StoredBlock:
    """One MoE block of a checkpoint. No weights are read until they are asked for."""

    def __init__(self, checkpoint: Checkpoint, layer: int) -> None:
        if isinstance(layer, bool) or not isinstance(layer, int):
            raise TypeError(f"layer is {layer!r}, but must be an integer")
        if layer not in checkpoint.moe_layers:
            raise ValueError(
                f"layer is {layer}, but the MoE layers of {checkpoint.files.source} are "
                f"{checkpoint.moe_layers}"
            )
        self.checkpoint = checkpoint
        self.layer = layer
        self.prefix = checkpoint.prefix(layer)
        self._family = checkpoint.family
        self._files = checkpoint.files
        self._stacked = bool(self._files.names(self.prefix + self._family.stacked[1]))
        self._dense_biases = bool(checkpoint.setting(self._family.bias_key or ""))
        self._refuse_leftovers()

    def _refuse_leftovers(self) -> None:
        """Each projection's reader looks at what is left under its own prefix."""
        family, checkpoint = self._family, self.checkpoint
        linears = [family.router, family.shared_gate]
        if checkpoint.has_latent and family.latent:
            linears += family.latent
        if self._shared_width():
            linears += [f"{family.shared}.{name}" for name in family.projections]
        if not self._stacked:
            experts = range(checkpoint.num_experts)
            linears += [f"experts.{e}.{name}" for e in experts for name in family.projections]
        known = set(linears)
        for name in self._files.names(self.prefix):
            rest = name[len(self.prefix) :]
            if not (
                rest.rpartition(".")[0] in known
                or rest == family.selection_bias
                or (self._stacked and rest.startswith(family.stacked))
            ):
                why = f"a {checkpoint.model_type} block has no such tensor"
                number = re.match(r"experts\.(\d+)\.", rest)
                if number and int(number[1]) >= checkpoint.num_experts:
                    why = f"the config has {checkpoint.num_experts} experts"
                raise self._files.error(name, f"is left over: {why}")

    def _shared_width(self) -> int:
        if self._family.shared is None:
            return 0
        key = self._family.shared_width_key
        if self.checkpoint.setting(key or "n_shared_experts") == 0:
            return 0
        if key:
            return self.checkpoint.size(key)
        given = self.checkpoint.setting("n_shared_experts") is not None
        count = self.checkpoint.size("n_shared_experts", most=MAX_EXPERTS) if given else 1
        return self.checkpoint.intermediate * count

    def _separate(self, prefix: str, hidden: int, width: int, has_bias: bool) -> Expert:
        *first, down = (f"{self.prefix}{prefix}.{name}" for name in self._family.projections)
        read = partial(self.checkpoint.matrix, has_bias=has_bias)
        return (*(read(name, width, hidden) for name in first), read(down, hidden, width))

    def expert(self, index: int) -> Expert:
        hidden, width = self.checkpoint.routed_hidden, self.checkpoint.intermediate
        if not self._stacked:
            return self._separate(f"experts.{index}", hidden, width, self._family.biases)
        names = [self.prefix + name for name in self._family.stacked]
        # Stacks are [E, N, K] or [E, K, N]. Only both shapes together tell which when H = I or 2I.
        last_sizes = [self._files.tensor(name).shape[-1:] for name in names if name in self._files]
        w1, down = (
            self.checkpoint.dialect.read(
                Stored(
                    self._files,
                    name,
                    shape,
                    expert=index,
                    experts=self.checkpoint.num_experts,
                    transposed=last_sizes == [(2 * width,), (hidden,)],
                ),
                self._family.biases,
            )
            for name, shape in zip(names, [(2 * width, hidden), (hidden, width)], strict=True)
        )
        rows = range(2 * width)
        halves = (
            (rows[::2], rows[1::2]) if self._family.interleaved else (rows[:width], rows[width:])
        )
        return (w1.cut(rows=halves[0]), w1.cut(rows=halves[1]), down)

    def expert_name(self, index: int) -> str:
        """The file and the first tensor of an expert, for the start of a message."""
        part = self._family.stacked[0] if self._stacked else f"experts.{index}."
        return self._files.where(self._files.names(self.prefix + part)[0])

    def shared_expert(self) -> Expert | None:
        width = self._shared_width()
        if not width:
            return None
        return self._separate(
            str(self._family.shared), self.checkpoint.hidden, width, self._dense_biases
        )

    def shared_gate(self) -> Matrix | None:
        name = self._family.shared_gate
        return (
            self.checkpoint.matrix(self.prefix + name, 1, self.checkpoint.hidden) if name else None
        )

    def latent(self) -> tuple[Matrix, Matrix] | None:
        """The projections into and out of the routed experts' narrower space."""
        if not self.checkpoint.has_latent or not self._family.latent:
            return None
        into, out_of = (self.prefix + name for name in self._family.latent)
        hidden, latent = self.checkpoint.hidden, self.checkpoint.routed_hidden
        read = partial(self.checkpoint.matrix, has_bias=self._dense_biases)
        return read(into, latent, hidden), read(out_of, hidden, latent)

    def router_matrix(self) -> Matrix:
        checkpoint = self.checkpoint
        shape = (checkpoint.num_experts, checkpoint.hidden)
        stored = Stored(self._files, self.prefix + self._family.router, shape)
        stored.skip(str(self._family.selection_bias).rpartition(".")[2])
        return checkpoint.dialect.read(stored, self._family.biases)

    def router(self, device: torch.device) -> Router:
        checkpoint, method = self.checkpoint, self._family.method
        options: dict[str, Any] = {}
        if self._family.selection_bias:
            prefix, _, role = (self.prefix + self._family.selection_bias).rpartition(".")
            stored = Stored(self._files, prefix, (checkpoint.num_experts, 1))
            bias = stored.take(role, FLOATS, checkpoint.num_experts)
            options["bias"] = bias.to(device, torch.float32, copy=True)
        renormalize = bool(checkpoint.setting("norm_topk_prob"))
        if method == "softmax" and renormalize:
            method = "renormalize"
        elif method == "deepseek_v3":
            for key, value in (("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")):
                if checkpoint.setting(key, value) != value:
                    raise NotImplementedError(
                        f"{self._files.path()}: {key} is {checkpoint.setting(key)!r}; supported: "
                        f"{value!r}"
                    )
            options |= {
                "n_group": checkpoint.setting("n_group"),
                "topk_group": checkpoint.setting("topk_group"),
                "scale": checkpoint.setting("routed_scaling_factor"),
                "renormalize": renormalize,
            }
        return Router(method, checkpoint.size("num_experts_per_tok"), **options)
