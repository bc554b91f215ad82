"""A checkpoint as a model: its config, its MoE layers and their projections."""

import os
import re
from dataclasses import replace
from functools import partial

import torch

from moefuse._router import Router
from moefuse.checkpoints._config import Config
from moefuse.checkpoints._dialects import Dialect
from moefuse.checkpoints._families import Family
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._matrix import FLOATS, Expert, Matrix, Stored
from moefuse.checkpoints._settings import Settings
from moefuse.checkpoints._stored_experts import StoredExperts

# The prefix of the decoder's tensors. Multimodal models add the first two.
_ROOTS = ("language_model.model.", "model.language_model.", "model.", "backbone.", "")


class Checkpoint(Config):
    def __init__(self, source: str | os.PathLike[str] | Files) -> None:
        self.files = files = source if isinstance(source, Files) else Files(source)
        super().__init__(Settings(files.config, files.path()), files.json)
        self.dialect = Dialect(self.quantization())
        self.refuse_unsupported()
        # transformers renames Kimi K2.5's layers when it saves them.
        places = ((root, root + name) for name in ("layers.", "blocks.") for root in _ROOTS)
        found = (place for place in places if files.names(place[1]))
        self.root, self._layers = next(found, ("model.", "model.layers."))
        self.num_layers = self.count_layers()
        self.family = self._family_as_stored()
        self.moe_layers = [layer for layer in range(self.num_layers) if self._is_moe(layer)]
        if not self.moe_layers:
            raise files.error(f"{self.prefix(0)}{self.family.router}.weight", "is missing")

    def _family_as_stored(self) -> Family:
        """With transformers' own names, if it re-saved the model with those."""
        family = self.family
        resaved = replace(family, block=family.module or family.block, **family.resaved)
        for each in (family, resaved):
            router = f"{each.block}.{each.router}.weight".lstrip(".")
            if any(f"{self._layers}{i}.{router}" in self.files for i in range(self.num_layers)):
                return each
        return family

    def prefix(self, layer: int) -> str:
        return f"{self._layers}{layer}.{self.family.block}".removesuffix(".") + "."

    def _is_moe(self, layer: int) -> bool:
        parts = (self.family.router + ".", self.family.experts + ".", *self.family.stacked)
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
        self.routed = StoredExperts(
            self._files,
            checkpoint.dialect,
            self.prefix,
            count=checkpoint.num_experts,
            hidden=checkpoint.routed_hidden,
            width=checkpoint.intermediate,
            module=self._family.experts,
            projections=self._family.projections,
            stacks=self._family.stacked,
            interleaved=self._family.interleaved,
            biases=self._family.biases,
        )
        self.expert, self.expert_name = self.routed.expert, self.routed.name
        self._is_hashed = checkpoint.is_hashed(layer)
        self._shared_projections = self._family.shared_projections or self._family.projections
        self._refuse_leftovers()

    def _vectors(self) -> list[str]:
        """The names of the tensors that belong to no projection."""
        family = self._family
        choice = family.hash_table if self._is_hashed else family.selection_bias
        return [*filter(None, (choice, family.expert_scale)), *self.checkpoint.norms.values()]

    def names(self) -> list[str]:
        """Of all its tensors."""
        family = self._family
        if family.block:
            return self._files.names(self.prefix)
        parts = (family.router, family.experts, family.shared, *self._vectors())
        modules = sorted({part.partition(".")[0] for part in parts if part})
        return [name for module in modules for name in self._files.names(f"{self.prefix}{module}.")]

    def _refuse_leftovers(self) -> None:
        """Each projection's reader looks at what is left under its own prefix."""
        family, checkpoint = self._family, self.checkpoint
        linears = [family.router, family.shared_gate]
        if checkpoint.has_latent and family.latent:
            linears += family.latent
        if checkpoint.shared_width():
            linears += [f"{family.shared}.{name}" for name in self._shared_projections]
        known, vectors = set(linears), self._vectors()
        for name in self.names():
            rest = name[len(self.prefix) :]
            if not (rest.rpartition(".")[0] in known or rest in vectors or self.routed.owns(rest)):
                why = f"a {checkpoint.model_type} block has no such tensor"
                number = re.match(rf"{family.experts}\.(\d+)\.", rest)
                if number and int(number[1]) >= checkpoint.num_experts:
                    why = f"the config has {checkpoint.num_experts} experts"
                raise self._files.error(name, f"is left over: {why}")

    def shared_names(self) -> list[str]:
        return [f"{self.prefix}{self._family.shared}.{name}" for name in self._shared_projections]

    def shared_expert(self) -> Expert | None:
        hidden, width = self.checkpoint.hidden, self.checkpoint.shared_width()
        if not width:
            return None
        *first, down = self.shared_names()
        read = partial(self.checkpoint.matrix, has_bias=self.checkpoint.dense_biases)
        if len(self._shared_projections) < len(self._family.projections):  # Gate and up in one.
            return (*read(first[0], 2 * width, hidden).halves(), read(down, hidden, width))
        return (*(read(name, width, hidden) for name in first), read(down, hidden, width))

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

    def _take(self, name: str, dtypes: tuple[torch.dtype, ...], *shape: int) -> torch.Tensor:
        prefix, _, role = (self.prefix + name).rpartition(".")
        return Stored(self._files, prefix, (0, 0)).take(role, dtypes, *shape)

    def _vector(self, name: str | None, size: int, device: torch.device) -> torch.Tensor | None:
        if name is None:
            return None
        return self._take(name, FLOATS, size).to(device, torch.float32, copy=True)

    def gain(self, place: str, device: torch.device) -> torch.Tensor | None:
        """Of the norm in one of the places that `Family.norms` lists."""
        checkpoint = self.checkpoint
        size = checkpoint.routed_hidden if place == "routed_output" else checkpoint.hidden
        gain = self._vector(checkpoint.norms.get(place), size, device)
        return gain * size**-0.5 if gain is not None and place == "router_input" else gain

    def expert_scale(self, device: torch.device) -> torch.Tensor | None:
        return self._vector(self._family.expert_scale, self.checkpoint.num_experts, device)

    def _hash_table(self, top_k: int, device: torch.device) -> torch.Tensor:
        name, experts = str(self._family.hash_table), self.checkpoint.num_experts
        vocabulary = self.checkpoint.settings.size("vocab_size")
        table = self._take(name, (torch.int64, torch.int32), vocabulary, top_k)
        if len(outside := table[(table < 0) | (table >= experts)]):  # A GPU would skip them.
            problem = f"names expert {outside[0]}, but the config has {experts} experts"
            raise self._files.error(self.prefix + name, problem)
        return table.to(device, torch.int32, copy=True)

    def _router_matrix(self) -> Matrix:
        checkpoint, router = self.checkpoint, self._family.router
        shape = (checkpoint.num_experts, checkpoint.hidden)
        stored = Stored(self._files, self.prefix + router, shape)
        parts = (name.rpartition(".") for name in self._vectors())
        stored.skip(*(role for module, _, role in parts if module == router))
        return checkpoint.dialect.read(stored, self._family.biases)

    def router(self, device: torch.device) -> Router:
        options, experts = self.checkpoint.routing(), self.checkpoint.num_experts
        if self._is_hashed:
            options |= {"method": "hash", "table": self._hash_table(options["top_k"], device)}
        else:
            options["bias"] = self._vector(self._family.selection_bias, experts, device)
        matrix = self._router_matrix()
        if matrix.bias is not None:
            options["logit_bias"] = matrix.bias.to(device, torch.float32, copy=True)
        return Router(**options, weight=matrix.exact(device))
