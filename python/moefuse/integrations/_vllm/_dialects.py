"""Chooses the reader for each of vLLM's quantisation methods."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from moefuse.checkpoints import _floats, _int4
from moefuse.checkpoints._dialects import Reader
from moefuse.checkpoints._floats import FP8_BLOCK
from moefuse.checkpoints._matrix import Matrix, Stored
from moefuse.integrations._engines._weights import read_fp8_shard, read_plain, require


@dataclass(frozen=True)
class Dialect:
    read: Reader
    group: int = 1  # Ranks must hold whole groups of this many columns of W2.
    output_axis: int = 0


_PER_TENSOR = Dialect(_floats.read)
_MX = Dialect(_floats.read, 32)
_NVFP4 = Dialect(_floats.read, 16)


def _fp8(method: Any) -> Dialect:
    if not method.block_quant:
        return _PER_TENSOR
    require("FP8 block", list(method.weight_block_size), [FP8_BLOCK, FP8_BLOCK])
    moe, step = method.moe, method.moe_block_shape[0]
    if moe.tp_size > 1 and moe.intermediate_size % FP8_BLOCK:  # vLLM would misplace finer scales.
        method.moe_block_shape, method.weight_scale_refine = method.weight_block_size, None
        step = FP8_BLOCK
    if step == FP8_BLOCK:
        return Dialect(partial(read_fp8_shard, step=step, start=0), FP8_BLOCK)
    # vLLM has repeated the scales, so that a rank may begin inside a block.
    start = moe.tp_rank * moe.intermediate_size_per_partition
    return Dialect(partial(read_fp8_shard, step=step, start=start))


def _compressed_fp8(method: Any) -> Dialect:
    require("FP8 block", method.weight_block_size, None, [FP8_BLOCK, FP8_BLOCK])
    return Dialect(_floats.read, FP8_BLOCK if method.weight_block_size else 1)


def _quark(method: Any) -> Dialect:
    require("Quark dtype", method.weight_dtype, "mxfp4")
    return _MX


def _compressed_int4(method: Any) -> Dialect:
    require("number of bits", method.num_bits, 4)
    require("actorder", method.weight_quant.actorder, None, False, "weight", "static")
    sizes = [method.group_size]
    symmetric = sizes if method.symmetric else []
    read = partial(_int4.read_compressed_tensors, group_sizes=sizes, symmetric_sizes=symmetric)
    return Dialect(read, max(method.group_size, 1))


def _awq(method: Any) -> Dialect:
    size = method.quant_config.group_size
    require("zero_point", method.quant_config.zero_point, True)
    return Dialect(partial(_int4.read_awq, group_sizes=[size]), max(size, 1), output_axis=-1)


def _gptq(method: Any) -> Dialect:
    config = method.quant_config
    require("number of bits", config.weight_bits, 4)
    require("sym", config.is_sym, True)

    def read(stored: Stored) -> Matrix:
        matrix = _int4.read_gptq(stored, [config.group_size], [True], first_version=True)
        return replace(matrix, zero_point=None)

    return Dialect(read, max(config.group_size, 1), output_axis=-1)


def _converted_int4(method: Any) -> Dialect:
    """AWQ or GPTQ, in a shape that Marlin lacks. vLLM halves the groups until they fit a rank."""
    config = method.quant_config
    require("number of bits", config.weight_bits, 4)
    if config.has_zp:  # Their loader takes only GPTQ's first version.
        require("checkpoint_format", config.full_config.get("checkpoint_format", "gptq"), "gptq")
    fits = method.moe.intermediate_size_per_partition % _int4.SMALLEST_GROUP == 0
    return Dialect(_int4.read_bytes, 1 if fits else config.group_size)


# By the name of vLLM's method. A function checks that method's settings first.
_DIALECTS: dict[str, Dialect | Callable[[Any], Dialect]] = {
    "UnquantizedFusedMoEMethod": Dialect(read_plain),
    "Fp8MoEMethod": _fp8,
    "GptOssMxfp4MoEMethod": _MX,
    "Mxfp4MoEMethod": _MX,
    "MarlinMxfp4MoEMethod": _MX,
    "PackedMxfp4MoEMethod": _MX,
    "INCMxfp4MoEMethod": _MX,
    "QuarkOCP_MX_MoEMethod": _quark,
    "ModelOptNvFp4FusedMoE": _NVFP4,
    "ModelOptFp8MoEMethod": _PER_TENSOR,
    "ModelOptMxFp8FusedMoE": _MX,
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _NVFP4,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _MX,
    "CompressedTensorsW4A8Mxfp4MoEMethod": _MX,
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": _MX,
    "AutoAWQMoEMethod": _awq,
    "AutoGPTQMoEMethod": _gptq,
    "MoeWNA16Method": _converted_int4,
}


def find_dialect(method: Any) -> Dialect:
    name = type(method).__name__
    require("quantisation method", name, *_DIALECTS)
    found = _DIALECTS[name]
    return found if isinstance(found, Dialect) else found(method)
