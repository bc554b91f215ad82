"""Reads the parameters that vLLM's loader has filled, with the checkpoint readers.

vLLM stacks each tensor of the checkpoint over the experts, as w13_ROLE (gate and up) and w2_ROLE.
One expert's gate, up or down is then what the checkpoint held, cut for this rank.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from moefuse.checkpoints import _floats
from moefuse.checkpoints._dialects import Reader
from moefuse.checkpoints._experts import Source
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._int4 import read_compressed_tensors
from moefuse.checkpoints._matrix import FLOATS, Expert, Matrix, Stored

_FP8_BLOCK = 128
# Activations get dynamic scales or none, and weight_shape describes the uncut matrix.
_UNUSED_ROLES = ("input_scale", "input_global_scale", "weight_shape")


def _require(name: str, value: Any, *allowed: Any) -> None:
    if value not in allowed:
        raise NotImplementedError(f"experts whose {name} is {value}")


def _read_plain(stored: Stored) -> Matrix:
    return Matrix.of("bf16", stored.take("weight", FLOATS, *stored.shape))


def _read_fp8_shard(stored: Stored, step: int, start: int) -> Matrix:
    """A shard that begins at `start` of I, with a scale repeated for every `step` by `step`."""
    offset = start % _FP8_BLOCK
    offsets = (0, offset) if stored.prefix.endswith("down") else (offset, 0)
    scale = stored.take("weight_scale_inv", FLOATS, *(-(-size // step) for size in stored.shape))
    rows, columns = (
        [max(first, 0) // step for first in range(-shift, size, _FP8_BLOCK)]
        for shift, size in zip(offsets, stored.shape, strict=True)
    )
    return Matrix.of(
        "fp8_block",
        stored.take("weight", (torch.float8_e4m3fn,), *stored.shape),
        scale=scale[rows][:, columns],
        block=(_FP8_BLOCK, _FP8_BLOCK),
        block_offset=offsets,
    )


def _fp8(method: Any) -> Reader:
    if not method.block_quant:
        return _floats.read
    _require("FP8 block", list(method.weight_block_size), [_FP8_BLOCK, _FP8_BLOCK])
    start = method.moe.tp_rank * method.moe.intermediate_size_per_partition
    return partial(_read_fp8_shard, step=method.moe_block_shape[0], start=start)


def _compressed_fp8(method: Any) -> Reader:
    _require("FP8 block", method.weight_block_size, None, [_FP8_BLOCK, _FP8_BLOCK])
    return _floats.read


def _quark(method: Any) -> Reader:
    _require("Quark dtype", method.weight_dtype, "mxfp4")
    return _floats.read


def _compressed_int4(method: Any) -> Reader:
    _require("number of bits", method.num_bits, 4)
    _require("actorder", method.weight_quant.actorder, None, False, "weight", "static")
    sizes = [method.group_size]
    symmetric = sizes if method.symmetric else []
    return partial(read_compressed_tensors, group_sizes=sizes, symmetric_sizes=symmetric)


# By the name of vLLM's method. Each checks that method's settings and returns a reader.
_DIALECTS: dict[str, Callable[[Any], Reader]] = {
    "UnquantizedFusedMoEMethod": lambda _: _read_plain,
    "Fp8MoEMethod": _fp8,
    "GptOssMxfp4MoEMethod": lambda _: _floats.read,
    "QuarkOCP_MX_MoEMethod": _quark,
    "ModelOptNvFp4FusedMoE": lambda _: _floats.read,
    "ModelOptFp8MoEMethod": lambda _: _floats.read,
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": lambda _: _floats.read,
    "CompressedTensorsW4A4Mxfp4MoEMethod": lambda _: _floats.read,
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
}


def find_reader(method: Any) -> Reader:
    name = type(method).__name__
    _require("quantisation method", name, *_DIALECTS)
    return _DIALECTS[name](method)


def expert_parameters(layer: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    found = layer.named_parameters(recurse=False)
    return {name: parameter for name, parameter in found if name.startswith(("w13_", "w2_"))}


class _Tensors(Files):
    """Tensors in memory, in place of a checkpoint's files."""

    def __init__(self, tensors: dict[str, torch.Tensor]) -> None:
        self._held = tensors

    def names(self, prefix: str = "") -> list[str]:
        return [name for name in self._held if name.startswith(prefix)]

    def tensor(self, name: str) -> torch.Tensor:
        return self._held[name]

    def path(self, name: str = "") -> Path:
        return Path("vLLM")

    def where(self, name: str) -> str:
        return f"vLLM's {name}"


def _rows_of(tensor: torch.Tensor, half: int, width: int, interleaved: bool) -> torch.Tensor:
    """Gate's or up's part of a tensor that serves both."""
    if not interleaved:
        return tensor.chunk(2)[half]
    if len(tensor) != 2 * width:
        raise NotImplementedError("interleaved gate and up rows that share a scale")
    return tensor[half::2]


def _read_expert(layer: Any, read: Reader, interleaved: bool, index: int) -> Expert:
    hidden, width = layer.moe_config.hidden_dim, layer.moe_config.intermediate_size_per_partition
    names = ("gate", "up", "down") if layer.moe_config.is_act_and_mul else ("up", "down")
    tensors: dict[str, torch.Tensor] = {}
    prefix = f"{layer.layer_name}.{index}"
    for name, parameter in expert_parameters(layer).items():
        matrix, _, role = name.partition("_")
        if role in _UNUSED_ROLES:
            continue
        tensor = parameter.data[index]
        if matrix == "w2":
            tensors[f"{prefix}.down.{role}"] = tensor
        elif len(names) == 2:
            tensors[f"{prefix}.up.{role}"] = tensor
        else:
            for half in (0, 1):
                part = _rows_of(tensor, half, width, interleaved)
                tensors[f"{prefix}.{names[half]}.{role}"] = part

    def projection(name: str) -> Matrix:
        shape = (hidden, width) if name == "down" else (width, hidden)
        stored = Stored(_Tensors(tensors), f"{prefix}.{name}", shape)
        matrix = read(stored)
        if "bias" in stored:
            matrix = replace(matrix, bias=stored.take("bias", FLOATS, shape[0]))
        stored.finish()
        return matrix

    return tuple(map(projection, names))


def stack_share(
    layer: Any, read: Reader, interleaved: bool, held: range, device: torch.device
) -> dict[str, Any]:
    """The weights of the local experts in `held`, as arguments for a layer."""
    source = Source.open(
        len(held),
        lambda index: _read_expert(layer, read, interleaved, held[index]),
        lambda index: f"{layer.layer_name}.{held[index]}",
        device,
    )
    if source is None:
        raise NotImplementedError(f"{layer.layer_name}: this rank holds no expert")
    return source.stacked()
