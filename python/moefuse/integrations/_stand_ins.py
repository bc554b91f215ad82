"""Which modules of a transformers model moefuse replaces, and what it replaces them with.

A family with a row has its whole blocks replaced. Any other has only its experts replaced.
"""

from typing import Any

import torch

from moefuse.checkpoints._block import Block
from moefuse.checkpoints._budget import Demand
from moefuse.checkpoints._builder import Builder, Options, RoutedBuilder
from moefuse.checkpoints._checkpoint import Checkpoint, StoredBlock
from moefuse.checkpoints._config import SIZE_UNIT, AnyConfig, Config
from moefuse.checkpoints._dialects import Dialect
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._packed import Packed
from moefuse.integrations._agreement import check_blocks, check_experts
from moefuse.integrations._find_experts import Found, find_numbered, find_stacked
from moefuse.integrations._origins import Origins
from moefuse.integrations._packed_experts import PackedExperts, sizes, stack_names, uses_interface
from moefuse.integrations._skeleton import describe_value


class _PairBlock(Block):
    """For the decoder layers that also expect router scores, and discard them."""

    def forward(self, x: torch.Tensor, input_ids: torch.Tensor | None = None) -> Any:
        return super().forward(x, input_ids), None


def _decoder_layers(model: Any) -> Any:
    return getattr(model.model, "language_model", model.model).layers


def _top_k(model: Any) -> int:
    """Most of transformers' routers have it, and the config tells for the others."""
    found = [getattr(module, "top_k", None) for module in model.modules()]
    config = model.config.get_text_config()
    found += [getattr(config, key, None) for key in ("num_experts_per_tok", "top_k_experts")]
    return max((each for each in found if isinstance(each, int)), default=1)


class Replaced:
    """`modules` are transformers' own, by path. All that needs no tensor's name is checked here."""

    def __init__(self, model: Any, config: AnyConfig, options: Options) -> None:
        self._row = row = config if isinstance(config, Config) else None
        self.are_blocks = bool(row and row.family.block)
        paths = {module: path for path, module in model.named_modules()}
        self.modules = {path: each for each, path in paths.items() if uses_interface(each)}
        self._layers: dict[str, int] = {}  # Of those that the row describes.
        attribute = (row.family.module or row.family.block) if row else ""
        for index, layer in enumerate(_decoder_layers(model) if row else ()):
            block = getattr(layer, attribute, layer)
            if hasattr(block, "experts"):
                self._layers[paths[block if self.are_blocks else block.experts]] = index
        if row and self.are_blocks:
            self.modules = {path: model.get_submodule(path) for path in self._layers}
            options.refuse_misfit(row)
            blocks = {self._layers[path]: block for path, block in self.modules.items()}
            check_blocks(blocks, model.config.get_text_config(), row)
        else:
            for size in {size for each in self.modules.values() for size in sizes(each)[1:]}:
                setting = describe_value(config, size)
                if size % SIZE_UNIT:
                    raise ValueError(f"{setting}, not a multiple of {SIZE_UNIT}")
                options.refuse_rows(size, setting)
            check_experts(self.modules.values(), config)
        if not self.modules:
            raise NotImplementedError(
                f"{config.top.describe('model_type')}, and with these settings no layer of "
                f"{type(model).__name__} uses transformers' experts interface"
            )
        self.top_k = _top_k(model)
        stacks = (each.experts if self.are_blocks else each for each in self.modules.values())
        self.least_share = max(self.top_k, 2) / min(len(each.down_proj) for each in stacks)

    def _from_row(self, checkpoint: Checkpoint, path: str) -> Found:
        layer, family = self._layers[path], checkpoint.family
        if layer not in checkpoint.moe_layers:
            name = f"{checkpoint.prefix(layer)}{family.router}.weight"
            raise checkpoint.files.error(name, "is missing")
        stored = StoredBlock(checkpoint, layer)
        found = Found(
            stored.routed, stored.names(), stored.prefix + family.experts, family.projections
        )
        if self.are_blocks:
            return found._replace(block=stored)
        own = [name for name in found.names if stored.routed.owns(name[len(stored.prefix) :])]
        return found._replace(names=own)

    def _taken_over(self, path: str) -> list[str]:
        """The model's names of the tensors that a stand-in holds."""
        module = self.modules[path]
        names = module.state_dict() if self.are_blocks else stack_names(module)
        return [f"{path}.{name}" for name in names]

    def locate(self, files: Files, dialect: Dialect, origins: Origins) -> dict[str, Found]:
        """Shares out the checkpoint's names between the stand-ins and `origins`.

        Experts that are tied to others, and not stored themselves, are left out.
        """
        found: dict[str, Found] = {}
        if self._row:
            checkpoint = Checkpoint(files)
            found = {path: self._from_row(checkpoint, path) for path in self._layers}
        if others := {path: each for path, each in self.modules.items() if path not in found}:
            found |= find_numbered(others, origins, files, dialect)
        origins.forget(name for path in found for name in self._taken_over(path))
        taken = {name for each in found.values() for name in each.names}
        rest = set(origins.add(name for name in files.names() if name not in taken))
        stacked = [path for path in self.modules if path not in found]
        for path in stacked:
            if f"{path}.down_proj" in origins or f"{path}.down_proj" not in origins.tied:
                found[path] = find_stacked(self.modules[path], path, origins, files, dialect)
                rest.difference_update(found[path].names)
        origins.forget(name for path in stacked for name in self._taken_over(path))
        origins.refuse_leftovers(sorted(rest))
        return found

    def demands(
        self, path: str, found: Found, files: Files, options: Options, device: torch.device
    ) -> list[Demand]:
        """Of the layers that `build` would make."""
        try:
            if found.block:
                return Builder(found.block, options, device).demands(self.top_k)
            count = sizes(self.modules[path])[0]
            builder = RoutedBuilder(found.routed, count, files.source, options, device)
            return builder.demands(self.top_k)
        finally:
            found.release()
            files.close()

    def build(
        self, path: str, found: Found, files: Files, options: Options, device: torch.device
    ) -> Packed:
        if found.block:
            kind = _PairBlock if found.block.checkpoint.family.returns_pair else Block
            return kind(found.block, options, device)

        def close() -> None:
            found.release()
            files.close()

        return PackedExperts(self.modules[path], found.routed, files.source, options, device, close)
