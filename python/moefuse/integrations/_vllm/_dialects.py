"""Chooses the reader for each of vLLM's quantisation methods."""

from collections.abc import Callable
from functools import partial
from typing import Any

from moefuse.checkpoints import _floats
from moefuse.checkpoints._dialects import Reader
from moefuse.checkpoints._floats import FP8_BLOCK
from moefuse.checkpoints._int4 import read_compressed_tensors
from moefuse.integrations._engines._weights import read_fp8_shard, read_plain, require


def _fp8(method: Any) -> Reader:
    if not method.block_quant:
        return _floats.read
    require("FP8 block", list(method.weight_block_size), [FP8_BLOCK, FP8_BLOCK])
    start = method.moe.tp_rank * method.moe.intermediate_size_per_partition
    return partial(read_fp8_shard, step=method.moe_block_shape[0], start=start)


def _compressed_fp8(method: Any) -> Reader:
    require("FP8 block", method.weight_block_size, None, [FP8_BLOCK, FP8_BLOCK])
    return _floats.read


def _quark(method: Any) -> Reader:
    require("Quark dtype", method.weight_dtype, "mxfp4")
    return _floats.read


def _compressed_int4(method: Any) -> Reader:
    require("number of bits", method.num_bits, 4)
    require("actorder", method.weight_quant.actorder, None, False, "weight", "static")
    sizes = [method.group_size]
    symmetric = sizes if method.symmetric else []
    return partial(read_compressed_tensors, group_sizes=sizes, symmetric_sizes=symmetric)


# By the name of vLLM's method. Each checks that method's settings and returns a reader.
_DIALECTS: dict[str, Callable[[Any], Reader]] = {
    "UnquantizedFusedMoEMethod": lambda _: read_plain,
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
    require("quantisation method", name, *_DIALECTS)
    return _DIALECTS[name](method)
