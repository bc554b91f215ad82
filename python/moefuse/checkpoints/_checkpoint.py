"""A checkpoint as a model: its config, its MoE layers and their projections."""

import os
import re
from functools import partial

import torch

from moefuse._router import Router
from moefuse.checkpoints._config import Config
from moefuse.checkpoints._dialects import Dialect
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._matrix import FLOATS, Matrix, Stored
from moefuse.checkpoints._settings import Settings

# The prefix of the decoder's tensors. Multimodal models add the first two.
_ROOTS = ("language_model.model.", "model.language_model.", "model.", "backbone.")

# Gate, up and down; or up and down.
Expert = tuple[Matrix, ...]


class Checkpoint(Config):
    def __init__(self, source: str | os.PathLike[str] | Files) -> None:
        self.files = files = source if isinstance(source, Files) else Files(source)
        super().__init__(Settings(files.config, files.path()), files.json)
        self.dialect = Dialect(self.quantization())
        self.root = next((root for root in _ROOTS if files.names(root + "layers.")), "model.")
        self.num_layers = self.count_layers()
        self.moe_layers = [layer for layer in range(self.num_layers) if self._is_moe(layer)]
        if not self.moe_layers:
            raise files.error(f"{self.prefix(0)}{self.family.router}.weight", "is missing")

    def prefix(self, layer: int) -> str:
        return f"{self.root}layers.{layer}.{self.family.block}."

    def _is_moe(self, layer: int) -> bool:
        parts = (self.family.router + ".", "experts.", *self.family.stacked)
        return any(self.files.names(self.prefix(layer) + part) for part in parts)

    def matrix(self, prefix: str, rows: int, columns: int, has_bias: bool = False) -> Matrix:
        return self.dialect.read(Stored(self.files, prefix, (rows, columns)), has_bias)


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
        self._refuse_leftovers()

    def _refuse_leftovers(self) -> None:
        """Each projection's reader looks at what is left under its own prefix."""
        family, checkpoint = self._family, self.checkpoint
        linears = [family.router, family.shared_gate]
        if checkpoint.has_latent and family.latent:
            linears += family.latent
        if checkpoint.shared_width():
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
        width = self.checkpoint.shared_width()
        if not width:
            return None
        return self._separate(
            str(self._family.shared), self.checkpoint.hidden, width, self.checkpoint.dense_biases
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
        read = partial(self.checkpoint.matrix, has_bias=self.checkpoint.dense_biases)
        return read(into, latent, hidden), read(out_of, hidden, latent)

    def _router_matrix(self) -> Matrix:
        checkpoint = self.checkpoint
        shape = (checkpoint.num_experts, checkpoint.hidden)
        stored = Stored(self._files, self.prefix + self._family.router, shape)
        stored.skip(str(self._family.selection_bias).rpartition(".")[2])
        return checkpoint.dialect.read(stored, self._family.biases)

    def router(self, device: torch.device) -> Router:
        checkpoint, bias = self.checkpoint, None
        if self._family.selection_bias:
            prefix, _, role = (self.prefix + self._family.selection_bias).rpartition(".")
            stored = Stored(self._files, prefix, (checkpoint.num_experts, 1))
            bias = stored.take(role, FLOATS, checkpoint.num_experts)
            bias = bias.to(device, torch.float32, copy=True)
        matrix, logit_bias = self._router_matrix(), None
        if matrix.bias is not None:
            logit_bias = matrix.bias.to(device, torch.float32, copy=True)
        weight = matrix.exact(device)
        return Router(**checkpoint.routing(), bias=bias, weight=weight, logit_bias=logit_bias)
