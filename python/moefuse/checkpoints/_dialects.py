"""The quantisation dialects.

Each is a function that checks the config's settings and returns a reader for one projection. The
config names the dialect; within it, a projection's own tensors decide its format.
"""

from collections.abc import Callable
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch

from moefuse.checkpoints import _floats, _int4
from moefuse.checkpoints._matrix import FLOATS, Matrix, Stored, dtype_name
from moefuse.checkpoints._settings import Settings

Reader = Callable[[Stored], Matrix]

_FP8_BLOCKS = [_floats.FP8_BLOCK] * 2
_MX_BLOCKS = [1, 32]
# The columns that share a scale, in the formats that fix their number.
GROUPS = {"nvfp4": 16, "mxfp4": 32, "mxfp8": 32, "fp8_block": _floats.FP8_BLOCK}
# The weight format that each value of a setting stands for.
_MODELOPT_ALGORITHMS = {
    "NVFP4": "nvfp4",
    "W4A16_NVFP4": "nvfp4",
    "FP8": "fp8_tensor",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_channel",
    "FP8_PB_WO": "fp8_block",
    "MXFP8": "mxfp8",
}
_FP4_PACKINGS = {"nvfp4-pack-quantized": "nvfp4", "mxfp4-pack-quantized": "mxfp4"}
_FP8_STRATEGIES = {
    "tensor": "fp8_tensor",
    "channel": "fp8_channel",
    "block": "fp8_block",
    "group": "mxfp8",
}
_COMPRESSED_FORMATS = (
    "pack-quantized",
    *_FP4_PACKINGS,
    "float-quantized",
    "mxfp8-quantized",
    "naive-quantized",
    "mixed-precision",
)
# By data_type and bits.
_AUTO_ROUND_TYPES = {
    "int": {4: "int4"},
    "int_sym": {4: "int4"},
    "int_asym": {4: "int4"},
    "mx_fp": {4: "mxfp4", 8: "mxfp8"},
    "mx_fp_rceil": {4: "mxfp4", 8: "mxfp8"},
    "mx_fp4": {4: "mxfp4"},
    "mx_fp8": {8: "mxfp8"},
    "nv_fp": {4: "nvfp4"},
    "nv_fp4": {4: "nvfp4"},
}
_AUTO_ROUND_PACKINGS = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round:llm_compressor": "compressed-tensors",
}
_QUARK_FP8 = {f"per_{strategy}": format for strategy, format in _FP8_STRATEGIES.items()}
# The key-value cache stays in the model's dtype, so it needs no scales.
_CACHE_SCALES = ("k_scale", "v_scale", "k_bias", "v_bias", "output_scale")


def _refuse_if(found: Any, settings: Settings, key: str, meaning: str) -> None:
    if found:
        raise NotImplementedError(f"{settings.describe(key)}: {meaning} are not supported")


def _refuse_key(settings: Settings, key: str, meaning: str, *kinds: type) -> None:
    _refuse_if(settings.get(key, *kinds), settings, key, meaning)


def _bits(settings: Settings) -> str:
    return settings.first("bits", "w_bit")


def _group_size(settings: Settings, default: int = 128) -> int:
    return int(settings.get(settings.first("group_size", "q_group_size"), int, default=default))


def _int4_group_size(settings: Settings, default: int = 128) -> int:
    size = _group_size(settings, default)
    if size != -1 and (size < 1 or size % _int4.SMALLEST_GROUP):
        key = settings.first("group_size", "q_group_size")
        raise NotImplementedError(f"{settings.describe(key)}; supported: multiples of 32, or -1")
    return size


def _check_fixed_group(settings: Settings, format: str | None) -> None:
    if format in GROUPS:
        settings.choice("group_size", (None, GROUPS[format]))


def _number_kind(weights: Settings) -> str:
    return f"{weights.get('type', str)}{weights.get('num_bits', int)}"


def _holds_words(stored: Stored, role: str) -> bool:
    return role in stored and stored.peek(role).dtype == torch.int32


def _unquantized(settings: Settings) -> Reader:
    def read(stored: Stored) -> Matrix:
        dtype = dtype_name(stored.peek("weight").dtype)
        raise stored.unsupported("weight", f"is {dtype}, but the config names no quantisation")

    return read


def _gpt_oss(settings: Settings) -> Reader:
    return _floats.read_gpt_oss


def _fp8(settings: Settings) -> Reader:
    """DeepSeek's, and MiniMax's MXFP8. In both, the routed experts may be FP4."""
    exponents = settings.choice("scale_fmt", (None, "float", "ue8m0")) == "ue8m0"
    if settings.get("quant_method", str) == "mxfp8":
        settings.choice("weight_block_size", (None, _MX_BLOCKS))
    else:
        settings.choice("weight_block_size", (None, _FP8_BLOCKS, *[_MX_BLOCKS] * exponents))
    settings.choice("fmt", (None, "e4m3", "float8_e4m3fn"))
    settings.choice("activation_scheme", (None, "dynamic", "static"))
    settings.choice("expert_dtype", (None, "fp8", "fp4"))
    if settings.choice("moe_quant_algo", (None, "NVFP4")):
        settings.choice("moe_quant_format", (None, "nvfp4-pack-quantized"))
        _check_fixed_group(settings, "nvfp4")
    if settings.get("quant_algo", str):  # ModelOpt quantised a part of it again.
        _modelopt(settings)
    return partial(_floats.read, usual_scale="weight_scale_inv")


def _read_compressed(stored: Stored, sizes: set[int], symmetric_sizes: set[int]) -> Matrix:
    if _holds_words(stored, "weight_packed"):
        return _int4.read_compressed_tensors(stored, sizes, symmetric_sizes)
    return _floats.read(stored)


def _compressed_tensors(settings: Settings) -> Reader:
    _refuse_key(settings, "transform_config", "rotated weights", dict)
    settings.section("sparsity_config").choice("format", (None, "dense"))
    sizes, symmetric_sizes = set(), set()
    for group in settings.sections("config_groups"):
        weights = group.section("weights")
        if not weights:
            continue
        owner = group if group.get("format", str) else settings
        packing = owner.choice("format", _COMPRESSED_FORMATS)
        shuffled = weights.get("actorder", str, bool) in ("group", "dynamic", True)
        _refuse_if(shuffled, weights, "actorder", "act-order weights")
        weights.choice("block_structure", (None, _FP8_BLOCKS))
        kind, symmetric = _number_kind(weights), weights.get("symmetric", bool, default=True)
        if kind == "int4":
            _refuse_if(packing == "naive-quantized", owner, "format", "unpacked integers")
            weights.choice("strategy", (None, "group", "channel"))
            sizes.add(size := _int4_group_size(weights, -1))
            symmetric_sizes |= {size} if symmetric else set()
            continue
        if kind not in ("float4", "float8"):
            raise NotImplementedError(
                f"{group.file}: {group.prefix}weights is {kind!r} by its type and num_bits; "
                "supported: int4, float4, float8"
            )
        _refuse_if(not symmetric, weights, "symmetric", "floats with zero points")
        if kind == "float4":
            weights.choice("group_size", (None, 16, 32))
        elif weights.choice("strategy", _FP8_STRATEGIES) == "group":
            _check_fixed_group(weights, "mxfp8")
    return partial(_read_compressed, sizes=sizes, symmetric_sizes=symmetric_sizes)


def _modelopt(settings: Settings) -> Reader:
    named = settings.choice("quant_algo", (*_MODELOPT_ALGORITHMS, "MIXED_PRECISION"))
    layers = settings.sections("quantized_layers")
    for scheme in (settings, *layers):
        _refuse_key(scheme, "weight_scale_encoding", "compressed scales", str)
    for scheme in layers if named == "MIXED_PRECISION" else (settings, *layers):
        algorithm = scheme.choice("quant_algo", _MODELOPT_ALGORITHMS)
        _check_fixed_group(scheme, _MODELOPT_ALGORITHMS[algorithm])
    return _floats.read


def _quark_format(scheme: Settings) -> str | None:
    """Of the weights that one of Quark's schemes describes. None if it leaves them alone."""
    _refuse_key(scheme, "bias", "quantised biases", dict, list)
    stages = scheme.stages("weight")
    if not stages:
        return None
    weight, *rest = stages
    dtype = weight.choice("dtype", ("fp4", "fp8_e4m3", "int4", "uint4"))
    if rest:  # NVFP4's second stage quantises the scales of its first.
        _refuse_if(dtype != "fp4" or rest[1:], scheme, "weight", "stages other than NVFP4's")
        rest[0].choice("dtype", ("fp8_e4m3",))
        rest[0].choice("qscheme", (None, "per_tensor"))
        format = "nvfp4"
    elif dtype == "fp8_e4m3":
        format = _QUARK_FP8[weight.choice("qscheme", _QUARK_FP8)]
    else:
        format = "mxfp4" if dtype == "fp4" else "int4"

    if format == "fp8_channel":
        weight.choice("ch_axis", (None, 0))
    elif format == "fp8_block":
        weight.choice("block_size", (None, _FP8_BLOCKS))
    elif format != "fp8_tensor":
        weight.choice("qscheme", (None, "per_group"))
        weight.choice("ch_axis", (None, 1, -1))
    if format == "int4":
        _int4_group_size(weight)
        weight.choice("zero_point_type", (None, "int32"))
    elif format in ("mxfp4", "mxfp8", "nvfp4"):
        weight.choice("group_size", (GROUPS[format],))
    if format in ("mxfp4", "mxfp8"):
        weight.choice("scale_format", ("e8m0",))
    else:
        weight.choice("scale_format", (None, "float32", "e4m3", "e8m0"))
    return format


def _quark(settings: Settings) -> Reader:
    export = settings.section("export")
    export.choice("weight_format", ("real_quantized",))
    reordered = export.choice("pack_method", ("reorder", "order"), "reorder") == "reorder"
    algorithms = str(settings.get("algo_config", list, dict)).lower()
    rotated = "rotation" in algorithms or "quarot" in algorithms
    _refuse_if(rotated, settings, "algo_config", "rotated weights")
    by_name, by_type = map(settings.section, ("layer_quant_config", "layer_type_quant_config"))
    others = settings.section("global_quant_config")
    for scheme in (others, *by_name.members(), *by_type.members()):
        _quark_format(scheme)

    def read(stored: Stored) -> Matrix:
        if not _holds_words(stored, "weight"):
            return _floats.read(stored)
        # Only the config says whether the nibbles are signed. The first match holds.
        matches = (key for key in by_name.values if fnmatchcase(stored.prefix, key))
        key = stored.prefix if stored.prefix in by_name.values else next(matches, None)
        scheme = by_name.section(key) if key else by_type.section("Linear") or others
        if _quark_format(scheme) != "int4":
            raise stored.error("weight", f"holds integers, but {scheme.prefix}weight names none")
        (weight,) = scheme.stages("weight")
        signed = weight.get("dtype", str) == "int4"
        symmetric = weight.get("symmetric", bool, default=signed)
        return _int4.read_quark(stored, _group_size(weight), signed, symmetric, reordered)

    return read


def _awq(settings: Settings) -> Reader:
    settings.choice(_bits(settings), (4,))
    if settings.get("version", str, default="gemm").lower() != "gemm":
        raise NotImplementedError(f"{settings.describe('version')}; supported: 'gemm'")
    return partial(_int4.read_awq, group_sizes={_int4_group_size(settings)})


def _gptq(settings: Settings) -> Reader:
    settings.choice("bits", (4,))
    settings.choice("pack_dtype", (None, "int32"))
    _refuse_key(settings, "rotation", "rotated weights", str, bool)
    _refuse_key(settings, "is_marlin_format", "weights in Marlin's layout", bool)
    _refuse_key(settings, "adapter", "corrections in another file", dict)
    key = settings.first("checkpoint_format", "format")
    first_version = settings.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    sizes, symmetric, dynamic = set(), set(), settings.section("dynamic")
    patterns = [key for key in dynamic.values if isinstance(dynamic.get(key, dict, bool), dict)]
    for pattern in patterns:
        if (bits := dynamic.section(pattern).get("bits", int, default=4)) != 4:
            raise NotImplementedError(f"{settings.file}: bits of {pattern} is {bits}; supported: 4")
    for scheme in (settings, *(dynamic.section(key).over(settings) for key in patterns)):
        sizes.add(size := _int4_group_size(scheme))
        symmetric.add(scheme.get("sym", bool, default=False))
        # With static groups or one group a row, desc_act leaves the columns in order.
        in_order = scheme.get("static_groups", bool) or size == -1
        shuffled = scheme.get("desc_act", bool) and not in_order
        _refuse_if(shuffled, scheme, "desc_act", "act-order weights")
    return partial(
        _int4.read_gptq, group_sizes=sizes, symmetric=symmetric, first_version=first_version
    )


def _auto_round_format(scheme: Settings) -> str | None:
    """None for 16 bits or more, which are not quantised."""
    if scheme.get("bits", int, default=0) >= 16:
        return None
    formats = _AUTO_ROUND_TYPES[scheme.choice("data_type", _AUTO_ROUND_TYPES, "int")]
    return formats[scheme.choice("bits", formats)]


def _auto_round(settings: Settings) -> Reader:
    for key in ("rotation_config", "spinquant_config"):
        _refuse_key(settings, key, "rotated weights", dict, list, str)
    key = settings.first("packing_format", "backend")  # The second is the older name.
    packing = _AUTO_ROUND_PACKINGS[settings.choice(key, _AUTO_ROUND_PACKINGS, "auto")]
    sizes, symmetric_sizes, symmetric = set(), set(), set()
    for scheme in (settings, *(each.over(settings) for each in settings.sections("extra_config"))):
        format = _auto_round_format(scheme)
        _check_fixed_group(scheme, format)
        if format == "int4":
            sizes.add(size := _int4_group_size(scheme))
            symmetric.add(is_symmetric := scheme.get("sym", bool, default=True))
            symmetric_sizes |= {size} if is_symmetric else set()

    def read(stored: Stored) -> Matrix:
        if "weight" in stored or "weight_packed" in stored or packing == "compressed-tensors":
            return _read_compressed(stored, sizes, symmetric_sizes)
        if packing == "awq":
            return _int4.read_awq(stored, sizes)
        return _int4.read_gptq(stored, sizes, symmetric, first_version=packing == "gptq")

    return read


_DIALECTS: dict[str | None, Callable[[Settings], Reader]] = {
    None: _unquantized,
    "mxfp4": _gpt_oss,
    "fp8": _fp8,
    "mxfp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
    "awq": _awq,
    "gptq": _gptq,
    "auto-round": _auto_round,
}


def declared_format(settings: Settings) -> tuple[str | None, int | None]:
    """The routed experts' one weight format, if the settings name it, and the group size of int4.

    It is for callers that have no tensors, so nothing is refused for being unreadable.
    """
    method = settings.get("quant_method", str)
    if not settings or method == "mxfp4":
        return method or "bf16", None
    if method in ("fp8", "mxfp8"):
        if algorithm := settings.get("moe_quant_algo", str):
            return _MODELOPT_ALGORITHMS.get(algorithm), None
        if settings.get("expert_dtype", str) == "fp4":
            return "mxfp4", None
        blocks = settings.get("weight_block_size", list)
        if method == "mxfp8" or blocks == _MX_BLOCKS:
            return "mxfp8", None
        return "fp8_block" if blocks else "fp8_tensor", None
    if method == "modelopt":
        layers = settings.section("quantized_layers")
        routed = [layers.section(key) for key in layers.values if "experts" in key.split(".")]
        named = {scheme.get("quant_algo", str) for scheme in routed or [settings]}
        return _MODELOPT_ALGORITHMS.get(named.pop()) if len(named) == 1 else None, None
    if method in ("quark", "auto-round"):
        scheme = settings.section("global_quant_config") if method == "quark" else settings
        try:
            format = (_quark_format if method == "quark" else _auto_round_format)(scheme)
        except NotImplementedError:
            return None, None
        weights = (*scheme.stages("weight"), scheme)[0]
        return format, _group_size(weights) if format == "int4" else None
    if method in ("awq", "gptq") and settings.get(_bits(settings), int) == 4:
        return "int4", _group_size(settings)
    if method != "compressed-tensors" or len(groups := settings.sections("config_groups")) != 1:
        return None, None
    weights = groups[0].section("weights")
    if _number_kind(weights) == "int4":
        size = weights.get("group_size", int)
        is_mx = size == 32 and weights.get("symmetric", bool)
        return ("mxint4", None) if is_mx else ("int4", size)
    if _number_kind(weights) == "float8":
        return _FP8_STRATEGIES.get(weights.get("strategy", str)), None
    return _FP4_PACKINGS.get(groups[0].get("format", str) or settings.get("format", str)), None


class Dialect:
    """The dialect of one checkpoint."""

    def __init__(self, settings: Settings) -> None:
        self.name: str | None = settings.choice("quant_method", _DIALECTS)
        self._read_quantized = _DIALECTS[self.name](settings)

    def read(self, stored: Stored, has_bias: bool) -> Matrix:
        if "weight" in stored and stored.peek("weight").dtype in FLOATS:
            matrix = Matrix.of("bf16", stored.take("weight", FLOATS, *stored.shape))
        else:
            matrix = self._read_quantized(stored)
        if has_bias:
            matrix = replace(matrix, bias=stored.take("bias", FLOATS, stored.shape[0]))
        elif "bias" in stored and not stored.peek("bias").any():
            stored.skip("bias")  # AutoGPTQ gave every projection one, of zeros.
        if stored.prefix.endswith(("q_proj", "k_proj", "v_proj")):
            stored.skip(*_CACHE_SCALES)
        stored.finish()
        return matrix
