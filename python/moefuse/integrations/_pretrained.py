"""Builds a transformers model around moefuse's blocks.

transformers supplies the model's code but reads no tensor: its loader expands quantised experts and
misreads some dialects, and it only warns about tensors that are missing or left over.
"""

import os
import re
import weakref
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from moefuse.checkpoints._block import Block
from moefuse.checkpoints._builder import Options
from moefuse.checkpoints._checkpoint import Checkpoint, StoredBlock
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._matrix import FLOATS, Stored
from moefuse.checkpoints._packed import usable_device
from moefuse.checkpoints._parallel import Parallel
from moefuse.integrations._agreement import check_blocks

if TYPE_CHECKING:
    import torch.distributed as dist
    from transformers import PreTrainedModel

_INSTALL = "from_pretrained needs `pip install 'transformers>=5.17'`"
# Among these, the implementations may name code on the hub.
_DROPPED_SETTINGS = re.compile(r"_.*|.*_implementation|auto_map|model_type|quantization_config")
# Recomputed, or only for a quantised key-value cache.
_UNUSED_TENSORS = re.compile(r".*\.(rotary_emb\.inv_freq|(q|k|v|kv|prob)_(scale|zero_point))")


class _PairBlock(Block):
    """For the decoder layers that also expect router scores, and discard them."""

    def forward(self, x: torch.Tensor, input_ids: torch.Tensor | None = None) -> Any:
        return super().forward(x, input_ids), None


def _refuse_router_logits(model: Any, arguments: Any, options: dict[str, Any]) -> None:
    if options.get("output_router_logits"):
        raise NotImplementedError(
            "output_router_logits is not supported; call a block's router_logits(x) from a hook"
        )


def _refuse_saving(*arguments: Any, **options: Any) -> None:
    """transformers would write a config, perhaps over the checkpoint's, before a block refused."""
    raise NotImplementedError("packed experts cannot be saved; keep the checkpoint they came from")


def _memory_footprint(model: Any, return_buffers: bool = True) -> int:
    """Experts and routers are neither parameters nor buffers, so transformers would omit them."""
    blocks: list[Any] = [module for module in model.modules() if isinstance(module, Block)]
    held = sum(block.nbytes + block.router.weight.nbytes for block in blocks)
    return held + model.__class__.get_memory_footprint(model, return_buffers)


def _require_rotary_dim(model: Any, checkpoint: Checkpoint, size: int) -> None:
    found = {2 * len(each) for name, each in model.named_buffers() if name.endswith(".inv_freq")}
    if found != {size}:
        raise NotImplementedError(
            f"{checkpoint.text.describe('rotary_dim')}, but with the other settings transformers' "
            f"{checkpoint.model_type} rotates {max(found, default=0)} elements of each head"
        )


def _build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype, attention: str | None) -> Any:
    """The model on the meta device."""
    try:
        from huggingface_hub.errors import StrictDataclassError
        from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, __version__
    except ImportError as error:
        raise ImportError(_INSTALL) from error
    if tuple(map(int, __version__.split(".")[:2])) < (5, 17):
        raise ImportError(f"transformers is {__version__}; {_INSTALL}")

    settings = {
        key: value
        for key, value in checkpoint.text.values.items()
        if not _DROPPED_SETTINGS.fullmatch(key)
    }
    settings["output_router_logits"] = False  # They feed a training loss.
    rotary_dim = checkpoint.text.get("rotary_dim", int)
    try:
        model_type = checkpoint.family.model_type or checkpoint.model_type
        config = AutoConfig.for_model(model_type, **settings)
    except (StrictDataclassError, AttributeError, TypeError) as error:
        raise ValueError(f"{checkpoint.files.path()}: {' '.join(str(error).split())}") from error
    if rotary_dim and getattr(config, "rope_parameters", None):  # transformers 5.17 ignores it.
        head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        config.rope_parameters.setdefault("partial_rotary_factor", rotary_dim / head)
    config.name_or_path = checkpoint.files.source
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    if rotary_dim is not None:
        _require_rotary_dim(model, checkpoint, rotary_dim)
    if generation := checkpoint.files.json("generation_config.json"):
        model.generation_config = GenerationConfig.from_dict(generation)
    return model


def _compute_buffers(model: Any, device: torch.device) -> None:
    """Fills the buffers that no checkpoint holds, such as the rotary frequencies."""
    names = [name.rpartition(".") for name, _ in model.named_non_persistent_buffers()]
    for path, _, name in names:
        module = model.get_submodule(path)
        setattr(module, name, torch.empty_like(getattr(module, name), device=device))
    model.initialize_weights()  # Costs nothing for the tensors that are still on the meta device.


class _Loader:
    """Fills a skeleton with everything but the MoE blocks."""

    def __init__(self, checkpoint: Checkpoint, model: Any, device: torch.device) -> None:
        self._checkpoint = checkpoint
        self._files = checkpoint.files
        self._model = model
        self._device = device
        self.unread = set(self._files.names(checkpoint.root))
        self._fp32_names = list(model._get_dtype_plan(model.dtype))

    def _stored_name(self, path: str) -> str:
        """From the path of a module."""
        root = self._checkpoint.root
        if not path.startswith("model."):  # The head is beside the decoder.
            return ("language_model." if root.startswith("language_model.") else "") + path
        return root + path.removeprefix("model.")

    def _assign(
        self, module: torch.nn.Module, path: str, role: str, value: torch.Tensor, copy: bool = True
    ) -> None:
        """A view of the mapped file needs `copy`: it is unaligned, and changes with the file."""
        old = getattr(module, role)
        wide = any(name in f"{path}.{role}" for name in self._fp32_names)
        dtype = torch.float32 if wide else old.dtype
        value = value.to(self._device, dtype, copy=copy)
        if isinstance(old, torch.nn.Parameter):
            value = torch.nn.Parameter(value, requires_grad=False)
        setattr(module, role, value)

    def _load_linear(self, module: torch.nn.Linear, path: str) -> None:
        prefix = self._stored_name(path)
        shape = (module.out_features, module.in_features)
        matrix = self._checkpoint.matrix(prefix, *shape, has_bias=module.bias is not None)
        weight = matrix.dequantize(module.weight.dtype, self._device)
        self._assign(module, path, "weight", weight, copy=False)
        if matrix.bias is not None:
            self._assign(module, path, "bias", matrix.bias)
        self.unread.difference_update(self._files.names(prefix + "."))

    def load(self, root: torch.nn.Module, root_path: str) -> None:
        """Loads whatever under `root` is still on the meta device."""
        for path, module in root.named_modules(prefix=root_path):
            own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
            empty = {role: tensor for role, tensor in own if tensor.is_meta}
            if not empty:
                continue
            prefix = self._stored_name(path)
            is_tied = f"{path}.weight" in self._model.all_tied_weights_keys
            if is_tied and not self._files.names(prefix + "."):
                continue
            if isinstance(module, torch.nn.Linear):
                self._load_linear(module, path)
                continue
            stored = Stored(self._files, prefix, (0, 0))
            for role, tensor in empty.items():
                self._assign(module, path, role, stored.take(role, FLOATS, *tensor.shape))
                self.unread.discard(stored.name(role))
        self._files.close()

    def finish(self) -> None:
        for target, source in self._model.all_tied_weights_keys.items():
            if self._model.get_parameter(target).is_meta:
                path, _, role = target.rpartition(".")
                setattr(self._model.get_submodule(path), role, self._model.get_parameter(source))
        for name in sorted(self.unread):
            layer = re.match(r"layers\.(\d+)\.", name.removeprefix(self._checkpoint.root))
            is_draft_head = layer and int(layer[1]) >= self._checkpoint.num_layers
            if not (is_draft_head or ".mtp." in name or _UNUSED_TENSORS.fullmatch(name)):
                raise self._files.error(name, "is left over: the model has no such tensor")


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    quantize: str | None = None,
    group_size: int | None = None,
    act_format: str = "auto",
    allow_requantize: bool = False,
    parallel: str | None = None,
    group: "dist.ProcessGroup | None" = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    subfolder: str | None = None,
    attn_implementation: str | None = None,
    progress: bool = True,
) -> "PreTrainedModel":
    """Loads a transformers causal language model whose MoE blocks run through moefuse.

    The experts stay packed. Everything else is held in `dtype`, by default the checkpoint's. The
    other arguments are those of `load_block`.
    """
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype!r}, but must be torch.bfloat16, float16 or float32")
    options = Options(
        quantize, group_size, act_format, allow_requantize, Parallel.join(parallel, group)
    )
    device = usable_device(device)
    files = Files(
        path,
        revision,
        token=token,
        cache_dir=cache_dir,
        local_files_only=local_files_only,
        subfolder=subfolder,
    )
    checkpoint = Checkpoint(files)
    family = checkpoint.family
    model = _build_skeleton(checkpoint, dtype or checkpoint.dtype, attn_implementation)
    attribute = family.module or family.block
    modules = (getattr(layer, attribute, None) for layer in model.model.layers)
    blocks = {index: module for index, module in enumerate(modules) if hasattr(module, "experts")}
    check_blocks(blocks, model.config, checkpoint)
    _compute_buffers(model, device)
    loader = _Loader(checkpoint, model, device)

    layers: Iterable[tuple[int, Any]] = list(enumerate(model.model.layers))
    if progress and options.parallel.rank.index == 0:
        from rich.console import Console
        from rich.progress import track

        layers = track(layers, f"Loading {checkpoint.files.source}", console=Console(stderr=True))
    for index, layer in layers:
        if index in blocks:
            if index not in checkpoint.moe_layers:
                name = f"{checkpoint.prefix(index)}{family.router}.weight"
                raise checkpoint.files.error(name, "is missing")
            kind = _PairBlock if family.returns_pair else Block
            setattr(layer, attribute, kind(StoredBlock(checkpoint, index), options, device))
            loader.unread.difference_update(checkpoint.files.names(checkpoint.prefix(index)))
        loader.load(layer, f"model.layers.{index}")
    loader.load(model, "")
    loader.finish()
    model.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
    model.save_pretrained = _refuse_saving
    # Without the proxy, a deleted model would keep its memory until the next garbage collection.
    model.get_memory_footprint = partial(_memory_footprint, weakref.proxy(model))
    return model.eval()
