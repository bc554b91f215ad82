"""Builds a transformers model around moefuse's layers.

transformers supplies the model's code but reads no tensor: its loader expands quantised experts and
misreads some dialects, and it only warns about tensors that are missing or left over.
"""

import dataclasses
import os
from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from moefuse._quantized import bytes_per_element
from moefuse.checkpoints._block import Block
from moefuse.checkpoints._budget import require_gpu, require_host_memory, share_budget
from moefuse.checkpoints._builder import Options
from moefuse.checkpoints._config import AnyConfig, Config
from moefuse.checkpoints._dialects import Dialect, declared_format
from moefuse.checkpoints._families import FAMILIES, WRAPPERS
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._matrix import FLOATS
from moefuse.checkpoints._output import parse_size
from moefuse.checkpoints._packed import Packed, usable_device
from moefuse.checkpoints._parallel import Parallel
from moefuse.checkpoints._settings import Json, Settings
from moefuse.integrations._adapters import AdapterMethods, Adapters
from moefuse.integrations._find_experts import Found
from moefuse.integrations._origins import Origins
from moefuse.integrations._placement import DeviceMap, Needs, Placement, parents
from moefuse.integrations._saving import save_pretrained, settings_of
from moefuse.integrations._skeleton import build_skeleton
from moefuse.integrations._stand_ins import Replaced
from moefuse.integrations._tensors import TensorReader, compute_buffers

if TYPE_CHECKING:
    import torch.distributed as dist
    from transformers import PreTrainedModel


class Provenance(NamedTuple):
    """Where a loaded model came from. It is the model's `_provenance`."""

    files: Files
    experts: dict[str, Found]  # By the path of the Packed module that holds them.
    replaced: dict[str, Any]  # transformers' own modules, without weights, likewise.
    origins: Origins  # Of every other tensor.
    config: AnyConfig
    is_text: bool  # Whether the model is only the text model of `config`.
    settings: tuple[Json, Json | None]  # `settings_of` the model as it was loaded.


def _refuse_router_logits(model: Any, arguments: Any, options: dict[str, Any]) -> None:
    if options.get("output_router_logits"):
        raise NotImplementedError(
            "output_router_logits is not supported; call a block's router_logits(x) from a hook"
        )


def _memory_footprint(model: Any, return_buffers: bool = True) -> int:
    """Experts and routers are neither parameters nor buffers, so transformers would omit them."""
    packed: list[Any] = [module for module in model.modules() if isinstance(module, Packed)]
    routers: list[Any] = [module.router for module in packed if isinstance(module, Block)]
    held = sum(each.nbytes for each in packed) + sum(each.weight.nbytes for each in routers)
    return held + model.__class__.__base__.get_memory_footprint(model, return_buffers)


def _refuse_pickling(model: Any, protocol: int) -> None:
    raise TypeError(
        "a model with packed experts cannot be pickled or deep-copied; use save_pretrained or "
        "state_dict"
    )


def _shallow_copy(model: Any) -> Any:
    """`copy.copy` would otherwise go through pickling."""
    twin = object.__new__(type(model))
    vars(twin).update(vars(model))
    return twin


@cache
def _with_packed_experts(kind: type) -> type:
    """A subclass of the same name, by which transformers finds a model's rules.

    Methods that are set on a model would have to keep it alive, or lose it before they ran.
    """
    methods = {
        "save_pretrained": save_pretrained,
        "get_memory_footprint": _memory_footprint,
        "__reduce_ex__": _refuse_pickling,
        "__copy__": _shallow_copy,
    }
    methods |= {name: each for name, each in vars(AdapterMethods).items() if name[0] != "_"}
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **methods})


def read_config(files: Files) -> AnyConfig:
    """With its family's row, if there is one."""
    config = AnyConfig(Settings(files.config, files.path()), files.json)
    top, text = (each.get("model_type", str) for each in (config.top, config.text))
    if top not in WRAPPERS and text not in FAMILIES:
        return config
    row = Config(config.top, files.json)
    row.refuse_unsupported()
    return row


def _weight_bytes(quantization: Settings, options: Options) -> float:
    """Estimates those of a routed expert's weight once it is loaded."""
    format = options.quantize or declared_format(quantization)[0] or "bf16"
    return bytes_per_element(format, 128, group_size=32 if format == "int4" else None)


def _size_caches(
    source: Provenance,
    replaced: Replaced,
    placement: Placement,
    options: Options,
    budget: int | None,
) -> dict[str, list[int | None]]:
    """`Options.resident` by path, within `budget` or else the room that `placement` found."""
    gpus = {path: each for path in source.experts if (each := placement.device(path)).type != "cpu"}
    pools = [("expert_memory", budget, list(gpus))] if budget else []
    for index, room in placement.rooms.items():
        paths = [path for path, gpu in gpus.items() if gpu.index == index]
        pools += [(f"the room for experts on GPU {index}", room, paths)] if paths else []
    resident: dict[str, list[int | None]] = {}
    all_demands, all_rows = [], []
    for name, size, paths in pools:
        with source.files.reading():
            layers = [
                (path, each)
                for path in paths
                for each in replaced.demands(
                    path, source.experts[path], source.files, options, gpus[path]
                )
            ]
        demands = [demand for _, demand in layers]
        rows = share_budget(name, size, demands)
        for (path, _), count in zip(layers, rows, strict=True):
            resident.setdefault(path, []).append(count)
        all_demands += demands
        all_rows += rows
    require_host_memory(all_demands, all_rows)
    return resident


def _steps(
    model: Any, source: Provenance, replace: Callable[[str], None], reader: TensorReader
) -> list[tuple[int, Callable[[], None]]]:
    """All the reading, in the model's order, each step with its number of elements."""
    origins = source.origins
    steps: dict[str, tuple[int, Callable[[], None]]] = {}
    for name, tensor in model.state_dict().items():
        path = next((each for each in parents(name) if each in source.experts), None)
        if name not in origins.wanted:
            if path is not None:
                done = steps.get(path, (0,))[0]
                steps[path] = (done + tensor.numel(), partial(replace, path))
        elif name in origins or origins.tie_of(name) is None:
            origin = origins.require(name)
            steps[origin.targets[0]] = (tensor.numel(), partial(reader.load, origin))
    return list(steps.values())


def _run(steps: list[tuple[int, Callable[[], None]]], files: Files, shows_progress: bool) -> None:
    from rich.console import Console
    from rich.progress import Progress

    with files.reading(), Progress(console=Console(stderr=True), disable=not shows_progress) as bar:
        task = bar.add_task(f"Loading {files.source}", total=sum(size for size, _ in steps))
        for size, step in steps:
            step()
            files.close()
            bar.advance(task, size)


def from_pretrained(
    path: str | os.PathLike[str],
    *,
    device: torch.device | str = "cpu",
    device_map: DeviceMap | None = None,
    expert_memory: int | str | None = None,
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

    The experts stay packed. Everything else is held in `dtype`, by default the checkpoint's.
    `device_map` is a device, a strategy such as "auto", or a device for each module.
    `expert_memory` is shared among all layers, and "auto" chooses it if they do not fit. The other
    arguments are those of `load_block`.
    """
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"dtype is {dtype!r}, but must be torch.bfloat16, float16 or float32")
    options = Options(
        quantize, group_size, act_format, allow_requantize, Parallel.join(parallel, group)
    )
    if device_map is not None and str(device) != "cpu":
        raise ValueError(f"device is {device!r} and device_map is {device_map!r}; give only one")
    device = usable_device(device)
    budget = None if expert_memory is None else parse_size("expert_memory", expert_memory)
    files = Files(path, revision, token, cache_dir, local_files_only, subfolder)
    config = read_config(files)
    dialect = Dialect(quantization := config.quantization())
    model, wrapper = build_skeleton(config, files, dtype or config.dtype, attn_implementation)
    replaced = Replaced(model, config, options)
    places = device if device_map is None else device_map
    needs = Needs(_weight_bytes(quantization, options), replaced.least_share, budget)
    placement = Placement(places, model, replaced.modules, needs)
    require_gpu(expert_memory, map(placement.device, replaced.modules))
    if placement.is_split and parallel:
        raise ValueError(f"parallel is {parallel!r}, so device_map must name one device")

    # Up to here only configs have been read, and up to _run only names and one expert a layer.
    origins = Origins(files, model, wrapper)
    experts = replaced.locate(files, dialect, origins)
    stock = {path: replaced.modules[path] for path in experts}
    is_text = wrapper is not None
    source = Provenance(files, experts, stock, origins, config, is_text, settings_of(model))
    resident = _size_caches(source, replaced, placement, options, budget)

    def replace(path: str) -> None:
        found, device = source.experts[path], placement.device(path)
        own = dataclasses.replace(options, resident=tuple(resident.get(path, ())))
        model.set_submodule(path, replaced.build(path, found, files, own, device))

    reader = TensorReader(model, origins, files, dialect, placement)
    steps = _steps(model, source, replace, reader)
    compute_buffers(model, placement)
    _run(steps, files, progress and options.parallel.rank.index == 0)
    reader.tie(replaced.modules.keys() - source.experts.keys())
    if device_map is not None:
        placement.connect(model)
    if replaced.are_blocks:
        model.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
    model._provenance, model._adapters = source, Adapters()
    model.__class__ = _with_packed_experts(model.__class__)
    return model.eval()
