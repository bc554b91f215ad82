"""The quantisation dialects.

Each is a function that checks the config's settings and returns a reader for one projection. The
config names the dialect; within it, a projection's own tensors decide its format.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from moefuse.checkpoints import _int4
from moefuse.checkpoints._matrix import FLOATS, Matrix, Stored, dtype_name
from moefuse.checkpoints._settings import Settings

Reader = Callable[[Stored], Matrix]

_BYTES = (torch.uint8,)
_E4M3 = (torch.float8_e4m3fn,)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_FP8_BLOCK = 128
# The weight format that each value of a setting stands for.
_MODELOPT_ALGORITHMS = {"NVFP4": "nvfp4", "W4A16_NVFP4": "nvfp4", "FP8": "fp8_tensor"}
_FP4_PACKINGS = {"nvfp4-pack-quantized": "nvfp4", "mxfp4-pack-quantized": "mxfp4"}
_FP8_STRATEGIES = {"tensor": "fp8_tensor", "channel": "fp8_channel", "block": "fp8_block"}
# The key-value cache stays in the model's dtype, so it needs no scales.
_CACHE_SCALES = ("k_scale", "v_scale", "k_bias", "v_bias", "output_scale")


def _refuse_if(found: Any, settings: Settings, key: str, meaning: str) -> None:
    if found:
        raise NotImplementedError(f"{settings.describe(key)}: {meaning} are not supported")


def _bits(settings: Settings) -> str:
    return settings.first("bits", "w_bit")


def _group_size(settings: Settings, default: int = 128) -> int:
    return int(settings.get(settings.first("group_size", "q_group_size"), int) or default)


def _number_kind(weights: Settings) -> str:
    return f"{weights.get('type', str)}{weights.get('num_bits', int)}"


def _input_scale(stored: Stored) -> float | None:
    return stored.take_scale("input_scale") if "input_scale" in stored else None


def read_fp8(stored: Stored, role: str = "weight_scale") -> Matrix:
    """E4M3 with one scale, one for each row, or one for each block."""
    rows, columns = stored.shape
    data = stored.take("weight", _E4M3, rows, columns)
    build = partial(Matrix.of, data=data, input_scale=_input_scale(stored))
    found = stored.peek(role).shape
    if found in ((), (1,)):
        return build("fp8_tensor", tensor_scale=stored.take_scale(role))
    if found in ((rows,), (rows, 1)):
        scale = stored.take(role, FLOATS, *found).float().reshape(rows, 1)
        return build("fp8_channel", scale=scale, block=(1, columns))
    grid = (-(-rows // _FP8_BLOCK), -(-columns // _FP8_BLOCK))
    scale = stored.take(role, FLOATS + _E8M0, *grid)
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    return build("fp8_block", scale=scale.float(), block=(_FP8_BLOCK, _FP8_BLOCK))


def read_mxfp4(stored: Stored, role: str) -> Matrix:
    rows, groups = stored.shape[0], stored.groups(32)
    data = stored.take(role, _BYTES, rows, groups * 16)
    scale = stored.take("weight_scale", _E8M0, rows, groups).view(torch.uint8)
    return Matrix.of("mxfp4", data, scale=scale, block=(1, 32))


def read_nvfp4(stored: Stored, role: str, multiplier: float, input_scale: float | None) -> Matrix:
    rows, groups = stored.shape[0], stored.groups(16)
    return Matrix.of(
        "nvfp4",
        stored.take(role, _BYTES, rows, groups * 8),
        scale=stored.take("weight_scale", _E4M3, rows, groups),
        block=(1, 16),
        tensor_scale=multiplier,
        input_scale=input_scale,
    )


def _unquantized(settings: Settings) -> Reader:
    def read(stored: Stored) -> Matrix:
        dtype = dtype_name(stored.peek("weight").dtype)
        raise stored.unsupported("weight", f"is {dtype}, but the config names no quantisation")

    return read


def _gpt_oss(settings: Settings) -> Reader:
    def read(stored: Stored) -> Matrix:
        rows, groups = stored.shape[0], stored.groups(32)
        data = stored.take("blocks", _BYTES, rows, groups, 16).flatten(1)
        scale = stored.take("scales", _E8M0, rows, groups).view(torch.uint8)
        return Matrix.of("mxfp4", data, scale=scale, block=(1, 32))

    return read


def _fp8(settings: Settings) -> Reader:
    settings.choice("weight_block_size", (None, [128, 128]))
    settings.choice("fmt", (None, "e4m3"))

    def read(stored: Stored) -> Matrix:
        # Whatever its name suggests, scale_inv multiplies.
        roles = [role for role in ("weight_scale", "scale_inv") if role in stored]
        return read_fp8(stored, roles[0] if roles else "weight_scale_inv")

    return read


def _compressed_tensors(settings: Settings) -> Reader:
    _refuse_if(
        settings.section("transform_config"), settings, "transform_config", "rotated weights"
    )
    settings.section("sparsity_config").choice("format", (None, "dense"))
    formats = ("pack-quantized", *_FP4_PACKINGS, "float-quantized", "naive-quantized")
    group_sizes = set()
    asymmetric = True  # Whether every INT4 projection needs zero points.
    for group in settings.sections("config_groups"):
        weights = group.section("weights")
        if not weights:
            continue
        owner = group if group.get("format", str) else settings
        owner.choice("format", (*formats, "mixed-precision"))
        shuffled = weights.get("actorder", str, bool) in ("group", "dynamic", True)
        _refuse_if(shuffled, weights, "actorder", "act-order weights")
        weights.choice("block_structure", (None, [128, 128]))
        kind = _number_kind(weights)
        if kind == "float8":
            weights.choice("strategy", _FP8_STRATEGIES)
        elif kind == "int4":
            group_sizes.add(_group_size(weights, -1))
            asymmetric &= not weights.get("symmetric", bool, default=True)
        elif kind != "float4":
            raise NotImplementedError(
                f"{group.file}: {group.prefix}weights is {kind!r}; supported: int4, float4, float8"
            )

    def read(stored: Stored) -> Matrix:
        if "weight" in stored:
            return read_fp8(stored)
        if stored.peek("weight_packed").dtype == torch.int32:
            return _int4.read_compressed_tensors(stored, group_sizes, asymmetric)
        if stored.peek("weight_scale").dtype in _E8M0:
            return read_mxfp4(stored, "weight_packed")
        # Its global scales divide.
        role = "input_global_scale"
        input_scale = 1 / stored.take_scale(role) if role in stored else None
        multiplier = 1 / stored.take_scale("weight_global_scale")
        return read_nvfp4(stored, "weight_packed", multiplier, input_scale)

    return read


def _modelopt(settings: Settings) -> Reader:
    settings.choice("quant_algo", (*_MODELOPT_ALGORITHMS, "MIXED_PRECISION"))
    for layer in settings.sections("quantized_layers"):
        layer.choice("quant_algo", _MODELOPT_ALGORITHMS)

    def read(stored: Stored) -> Matrix:
        if stored.peek("weight").dtype in _E4M3:
            return read_fp8(stored)
        multiplier = stored.take_scale("weight_scale_2")
        return read_nvfp4(stored, "weight", multiplier, _input_scale(stored))

    return read


def _quark(settings: Settings) -> Reader:
    settings.section("export").choice("weight_format", ("real_quantized",))
    algorithms = str(settings.get("algo_config", list, dict)).lower()
    rotated = "rotation" in algorithms or "quarot" in algorithms
    _refuse_if(rotated, settings, "algo_config", "rotated weights")
    for scheme in (
        settings.section("global_quant_config"),
        *settings.sections("layer_quant_config"),
        *settings.sections("layer_type_quant_config"),
    ):
        if not isinstance(scheme.get("weight", dict, list), dict):
            raise NotImplementedError(f"{scheme.describe('weight')}; supported: MXFP4")
        for key, value in (("dtype", "fp4"), ("group_size", 32), ("scale_format", "e8m0")):
            scheme.section("weight").choice(key, (value,))
    return partial(read_mxfp4, role="weight")


def _awq(settings: Settings) -> Reader:
    settings.choice(_bits(settings), (4,))
    if settings.get("version", str, default="gemm").lower() != "gemm":
        raise NotImplementedError(f"{settings.describe('version')}; supported: 'gemm'")
    return partial(_int4.read_awq, group_sizes={_group_size(settings)})


def _gptq(settings: Settings) -> Reader:
    settings.choice("bits", (4,))
    _refuse_if(settings.get("rotation", str, bool), settings, "rotation", "rotated weights")
    key = settings.first("checkpoint_format", "format")
    first_version = settings.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    size, symmetric = _group_size(settings), settings.get("sym", bool, default=False)
    # With static groups or one group a row, desc_act leaves the columns in order.
    in_order = settings.get("static_groups", bool) or size == -1
    shuffled = settings.get("desc_act", bool) and not in_order
    _refuse_if(shuffled, settings, "desc_act", "act-order weights")
    sizes, dynamic = {size}, settings.section("dynamic")
    for pattern in dynamic.values:
        if isinstance(dynamic.get(pattern, dict, bool), dict):
            override = dynamic.section(pattern)
            if (bits := override.get("bits", int, default=4)) != 4:
                raise NotImplementedError(
                    f"{settings.file}: bits of {pattern} is {bits}; supported: 4"
                )
            sizes.add(_group_size(override, size))
            symmetric &= override.get("sym", bool, default=True)
    return partial(
        _int4.read_gptq, group_sizes=sizes, symmetric=symmetric, first_version=first_version
    )


_DIALECTS: dict[str | None, Callable[[Settings], Reader]] = {
    None: _unquantized,
    "mxfp4": _gpt_oss,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
    "awq": _awq,
    "gptq": _gptq,
}


def declared_format(settings: Settings) -> tuple[str | None, int | None]:
    """The one weight format that the settings name, if they do, and the group size of int4.

    It is for callers that have no tensors, so nothing is refused for being unreadable.
    """
    method = settings.get("quant_method", str)
    if not settings or method == "mxfp4":
        return method or "bf16", None
    if method == "quark":
        weight = settings.section("global_quant_config").section("weight")
        return "mxfp4" if weight.get("dtype", str) == "fp4" else None, None
    if method == "fp8":
        return "fp8_block" if settings.get("weight_block_size", list) else "fp8_tensor", None
    if method == "modelopt":
        return _MODELOPT_ALGORITHMS.get(settings.get("quant_algo", str)), None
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
