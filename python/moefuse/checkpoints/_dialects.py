"""The quantisation dialects.

Each is a function that checks the config's settings and returns a reader for one projection. The
config names the dialect; within it, a projection's own tensors decide its format.
"""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from moefuse.checkpoints import _int4
from moefuse.checkpoints._files import Files, Json
from moefuse.checkpoints._matrix import FLOATS, Matrix, Stored, dtype_name

Reader = Callable[[Stored], Matrix]

_BYTES = (torch.uint8,)
_E4M3 = (torch.float8_e4m3fn,)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_FP8_BLOCK = 128
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
# The key-value cache stays in the model's dtype, so it needs no scales.
_CACHE_SCALES = ("k_scale", "v_scale", "k_bias", "v_bias", "output_scale")


def _require(name: str, value: Any, allowed: Collection[Any]) -> None:
    if value not in allowed:
        known = ", ".join(repr(item) for item in allowed if item is not None)
        raise NotImplementedError(f"{name} is {value!r}; supported: {known}")


def _refuse_if(setting: Any, name: str, meaning: str) -> None:
    if setting:
        raise NotImplementedError(f"{name} is set: {meaning} are not supported")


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


def _unquantized(settings: Json) -> Reader:
    def read(stored: Stored) -> Matrix:
        dtype = dtype_name(stored.peek("weight").dtype)
        raise stored.unsupported("weight", f"is {dtype}, but the config names no quantisation")

    return read


def _gpt_oss(settings: Json) -> Reader:
    def read(stored: Stored) -> Matrix:
        rows, groups = stored.shape[0], stored.groups(32)
        data = stored.take("blocks", _BYTES, rows, groups, 16).flatten(1)
        scale = stored.take("scales", _E8M0, rows, groups).view(torch.uint8)
        return Matrix.of("mxfp4", data, scale=scale, block=(1, 32))

    return read


def _fp8(settings: Json) -> Reader:
    _require("weight_block_size", settings.get("weight_block_size"), (None, [128, 128]))
    _require("fmt", settings.get("fmt"), (None, "e4m3"))

    def read(stored: Stored) -> Matrix:
        # Whatever its name suggests, scale_inv multiplies.
        roles = [role for role in ("weight_scale", "scale_inv") if role in stored]
        return read_fp8(stored, roles[0] if roles else "weight_scale_inv")

    return read


def _compressed_tensors(settings: Json) -> Reader:
    _refuse_if(settings.get("transform_config"), "transform_config", "rotated weights")
    sparsity = settings.get("sparsity_config") or {}
    _require("sparsity_config.format", sparsity.get("format"), (None, "dense"))
    formats = ("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized", "float-quantized")
    group_sizes = set()
    asymmetric = True  # Whether every INT4 projection needs zero points.
    for name, group in (settings.get("config_groups") or {}).items():
        weights = group.get("weights")
        if not weights:
            continue
        format = group.get("format") or settings.get("format")
        _require(f"{name}.format", format, (*formats, "naive-quantized", "mixed-precision"))
        _refuse_if(
            weights.get("actorder") in ("group", "dynamic", True),
            f"{name}.weights.actorder",
            "act-order weights",
        )
        kind = f"{weights.get('type')}{weights.get('num_bits')}"
        _require(f"{name}.weights", kind, ("int4", "float4", "float8"))
        _require(f"{name}.block_structure", weights.get("block_structure"), (None, [128, 128]))
        if kind == "float8":
            _require(f"{name}.strategy", weights.get("strategy"), ("tensor", "channel", "block"))
        elif kind == "int4":
            group_sizes.add(weights.get("group_size") or -1)
            asymmetric &= not weights.get("symmetric", True)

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


def _modelopt(settings: Json) -> Reader:
    algorithms = ("NVFP4", "W4A16_NVFP4", "FP8")
    _require("quant_algo", settings.get("quant_algo"), (*algorithms, "MIXED_PRECISION"))
    for name, layer in (settings.get("quantized_layers") or {}).items():
        _require(f"quant_algo of {name}", layer.get("quant_algo"), algorithms)

    def read(stored: Stored) -> Matrix:
        if stored.peek("weight").dtype in _E4M3:
            return read_fp8(stored)
        multiplier = stored.take_scale("weight_scale_2")
        return read_nvfp4(stored, "weight", multiplier, _input_scale(stored))

    return read


def _quark(settings: Json) -> Reader:
    export = settings.get("export") or {}
    _require("export.weight_format", export.get("weight_format"), ("real_quantized",))
    algorithms = str(settings.get("algo_config")).lower()
    _refuse_if("rotation" in algorithms or "quarot" in algorithms, "algo_config", "rotated weights")
    schemes = {
        "global_quant_config": settings.get("global_quant_config"),
        **(settings.get("layer_quant_config") or {}),
        **(settings.get("layer_type_quant_config") or {}),
    }
    for name, scheme in schemes.items():
        weight = (scheme or {}).get("weight")
        if not isinstance(weight, dict):
            raise NotImplementedError(f"{name}.weight is {weight!r}; supported: MXFP4")
        for key, value in (("dtype", "fp4"), ("group_size", 32), ("scale_format", "e8m0")):
            _require(f"{name}.weight.{key}", weight.get(key), (value,))
    return partial(read_mxfp4, role="weight")


def _awq(settings: Json) -> Reader:
    _require("bits", settings.get("bits", settings.get("w_bit")), (4,))
    _require("version", str(settings.get("version", "gemm")).lower(), ("gemm",))
    size = settings.get("group_size") or settings.get("q_group_size") or 128
    return partial(_int4.read_awq, group_sizes={size})


def _gptq(settings: Json) -> Reader:
    _require("bits", settings.get("bits"), (4,))
    _refuse_if(settings.get("rotation"), "rotation", "rotated weights")
    format = settings.get("checkpoint_format", settings.get("format", "gptq"))
    _require("checkpoint_format", format, ("gptq", "gptq_v2"))
    sizes = {settings.get("group_size", 128)}
    # With static groups or one group a row, desc_act leaves the columns in order.
    in_order = settings.get("static_groups") or sizes == {-1}
    _refuse_if(settings.get("desc_act") and not in_order, "desc_act", "act-order weights")
    for pattern, override in (settings.get("dynamic") or {}).items():
        if isinstance(override, dict):
            _require(f"bits of {pattern}", override.get("bits", 4), (4,))
            sizes.add(override.get("group_size", settings.get("group_size", 128)))
    return partial(_int4.read_gptq, group_sizes=sizes, zero_bias=1 if format == "gptq" else 0)


_DIALECTS: dict[str | None, Callable[[Json], Reader]] = {
    None: _unquantized,
    "mxfp4": _gpt_oss,
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "quark": _quark,
    "awq": _awq,
    "gptq": _gptq,
}


class Dialect:
    """The dialect of one checkpoint."""

    def __init__(self, files: Files) -> None:
        source, settings = self._find_settings(files)
        self.name: str | None = settings.get("quant_method", "unnamed") if settings else None
        try:
            _require("quant_method", self.name, list(_DIALECTS))
            self._read_quantized = _DIALECTS[self.name](settings)
        except NotImplementedError as error:
            raise NotImplementedError(f"{files.path(source)}: {error}") from None
        except (AttributeError, TypeError) as error:
            raise ValueError(
                f"{files.path(source)}: the {self.name} settings are malformed ({error})"
            ) from error

    @staticmethod
    def _find_settings(files: Files) -> tuple[str, Json]:
        for config in (files.config, files.config.get("text_config") or {}):
            if settings := config.get("quantization_config"):
                if not isinstance(settings, dict):
                    raise ValueError(f"{files.path()}: quantization_config is not a JSON object")
                implied = {"quant_method": "modelopt"} if "quant_algo" in settings else {}
                return "config.json", implied | settings
        for name, method in _SIDE_FILES.items():
            if settings := files.json(name):
                return name, {"quant_method": method} | settings.get("quantization", settings)
        return "config.json", {}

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
