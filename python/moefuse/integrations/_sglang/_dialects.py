"""Says how to read the parameters that each of SGLang's quantisation methods makes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from moefuse.checkpoints import _floats
from moefuse.checkpoints._dialects import GROUPS, Reader
from moefuse.checkpoints._experts import WIDTH_UNIT
from moefuse.checkpoints._floats import FP8_BLOCK
from moefuse.checkpoints._int4 import read_awq, read_compressed_tensors, read_gptq
from moefuse.integrations._engines._weights import (
    Stacks,
    expert_parameters,
    is_read,
    read_fp8_shard,
    read_plain,
    require,
)
from moefuse.integrations._sglang._activations import row_order
from moefuse.integrations._sglang._loading import accept_packed_names, transpose_zero_points

Change = Callable[[torch.Tensor], torch.Tensor]
_ONLINE = "experts that SGLang quantises as it loads them"


@dataclass(frozen=True)
class Dialect:
    read: Reader
    # By role, what gives a parameter the form that it has in a checkpoint.
    restore: dict[str, Change] = field(default_factory=dict)
    unused: Collection[str] = ()  # Roles that hold nothing of their own.
    prepare: Callable[[Any], None] = lambda layer: None  # Once the layer has its parameters.
    output_axis: int = 0
    group: int = 1  # Ranks must hold multiples of this many columns of W2.

    def loaded(self, layer: Any) -> dict[str, torch.Tensor]:
        """The layer's parameters that the experts are made from."""
        return {
            name: parameter.data
            for name, parameter in expert_parameters(layer).items()
            if is_read(name) and name.partition("_")[2] not in self.unused
        }

    def stacks(self, layer: Any, name: str, width: int) -> Stacks:
        tensors = {}
        for key, tensor in self.loaded(layer).items():
            restore = self.restore.get(key.partition("_")[2], torch.Tensor.detach)
            tensors[key.replace("weight_bias", "bias")] = restore(tensor)
        order = row_order(layer.moe_runner_config)
        return Stacks(name, tensors, self.read, layer.hidden_size, width, order, self.output_axis)


def fp8_step(layer: Any) -> int:
    """The side of the finest scale block that lets the loader cut FP8 weights between ranks."""
    width = layer.intermediate_size_per_partition
    if layer.use_presharded_weights or (width * layer.moe_tp_size | layer.hidden_size) % FP8_BLOCK:
        return FP8_BLOCK
    return int(min(width & -width, FP8_BLOCK))


def _exponents(scales: torch.Tensor) -> torch.Tensor:
    narrowed = scales.to(torch.float8_e8m0fnu)
    if not torch.equal(narrowed.float(), scales):
        raise ValueError("a scale of the MXFP4 experts is not a power of two")
    return narrowed


def _fp8(method: Any, layer: Any) -> Dialect:
    if not method.quant_config.is_checkpoint_fp8_serialized:
        raise NotImplementedError(_ONLINE)
    if method.is_fp4_expert:
        return Dialect(_floats.read, {"weight_scale_inv": _exponents}, group=GROUPS["mxfp4"])
    if method.use_mxfp8 or not method.block_quant:
        return Dialect(_floats.read, group=GROUPS["mxfp8"] if method.use_mxfp8 else 1)
    require("FP8 block", list(method.weight_block_size), [FP8_BLOCK, FP8_BLOCK])
    start = 0 if layer.use_presharded_weights else layer.moe_tp_rank
    start *= layer.intermediate_size_per_partition
    return Dialect(partial(read_fp8_shard, step=fp8_step(layer), start=start), group=WIDTH_UNIT)


def _mxfp4(method: Any, layer: Any) -> Dialect:
    # Only gpt-oss's loader gives each rank whole groups.
    group = 1 if row_order(layer.moe_runner_config) == "interleaved" else GROUPS["mxfp4"]
    unused = ["weight_packed"] if layer.with_bias else ["weight_packed", "weight_bias"]
    return Dialect(_floats.read, unused=unused, prepare=accept_packed_names, group=group)


def _modelopt(method: Any, layer: Any, format: str) -> Dialect:
    if not getattr(method.quant_config, f"is_checkpoint_{format}_serialized"):
        raise NotImplementedError(_ONLINE)
    return Dialect(_floats.read, group=GROUPS.get(format, 1))


def _quark(scheme: Any, layer: Any) -> Dialect:
    if not scheme.is_checkpoint_mxfp4_serialized or scheme.dequantization_config:
        raise NotImplementedError(_ONLINE)
    return Dialect(_floats.read, group=GROUPS["mxfp4"])


def _compressed_fp8(scheme: Any, layer: Any) -> Dialect:
    require("FP8 block", scheme.weight_block_size, None, [FP8_BLOCK, FP8_BLOCK])
    return Dialect(_floats.read)


def _compressed_int4(scheme: Any, layer: Any) -> Dialect:
    require("number of bits", scheme.num_bits, 4)
    require("actorder", scheme.actorder, None, False, "weight", "static")
    sizes = [-1 if scheme.strategy == "channel" else scheme.group_size]
    return Dialect(
        partial(read_compressed_tensors, group_sizes=sizes, symmetric_sizes=sizes * scheme.sym),
        dict.fromkeys(("weight_packed", "weight_scale", "weight_zero_point"), lambda t: t.mT),
        unused=("weight_g_idx", "g_idx_sort_indices"),
        prepare=transpose_zero_points,
    )


def _awq(scheme: Any, layer: Any) -> Dialect:
    config = scheme.quant_config
    require("number of bits", config.weight_bits, 4)
    require("zero_point", config.zero_point, True)
    read = partial(read_awq, group_sizes=[config.group_size])
    return Dialect(read, output_axis=-1, group=max(config.group_size, 1))


def _gptq(method: Any, layer: Any) -> Dialect:
    """SGLang keeps no usable zero points: on a GPU it converts their words to floats."""
    config = method.quant_config
    require("number of bits", config.weight_bits, 4)
    require("desc_act", config.desc_act, False)
    require("sym", config.is_sym, True)
    return Dialect(
        partial(read_gptq, group_sizes=[config.group_size], symmetric=[True], first_version=False),
        {"qzeros": lambda zeros: torch.zeros_like(zeros, dtype=torch.int32)},
        unused=("g_idx", "g_idx_sort_indices"),
        output_axis=-1,
        group=max(config.group_size, 1),
    )


def _as_stored(method: Any, layer: Any, group: int) -> Dialect:
    return Dialect(_floats.read, group=group)


# By the name of the layer's scheme, or else of its method. Each checks that one's settings.
_DIALECTS: dict[str, Callable[[Any, Any], Dialect]] = {
    "UnquantizedFusedMoEMethod": lambda *_: Dialect(read_plain),
    "Fp8MoEMethod": _fp8,
    "Mxfp4MoEMethod": _mxfp4,
    "ModelOptFp8MoEMethod": partial(_modelopt, format="fp8"),
    "ModelOptNvFp4FusedMoEMethod": partial(_modelopt, format="nvfp4"),
    "QuarkW4A4MXFp4MoE": _quark,
    "CompressedTensorsW8A8Fp8MoE": _compressed_fp8,
    "CompressedTensorsW4A4Nvfp4MoE": partial(_as_stored, group=GROUPS["nvfp4"]),
    "CompressedTensorsW4A16Nvfp4MoE": partial(_as_stored, group=GROUPS["nvfp4"]),
    "CompressedTensorsW4A16Mxfp4MoE": partial(_as_stored, group=GROUPS["mxfp4"]),
    "CompressedTensorsWNA16MoE": _compressed_int4,
    "CompressedTensorsWNA16TritonMoE": _compressed_int4,
    "AWQMoEScheme": _awq,
    "AWQIntelAMXMoEScheme": _awq,
    "GPTQMarlinMoEMethod": _gptq,
    "GPTQIntelAMXMoEScheme": _gptq,
}


def find_dialect(method: Any, layer: Any) -> Dialect:
    chosen = method if layer.scheme is None else layer.scheme
    require("quantisation method", type(chosen).__name__, *_DIALECTS)
    dialect = _DIALECTS[type(chosen).__name__](chosen, layer)
    width = layer.intermediate_size_per_partition
    if layer.moe_tp_size > 1 and width % dialect.group:
        raise NotImplementedError(
            f"experts that are cut inside a group of {dialect.group}, to width {width}, which a "
            "larger --ep-size avoids"
        )
    return dialect
