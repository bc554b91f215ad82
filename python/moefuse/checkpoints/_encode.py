"""The dialects that are written: a projection's tensors, and the settings that describe them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from moefuse.checkpoints._matrix import Expert, Matrix
from moefuse.checkpoints._settings import Json

_TO_UNSIGNED = 0x88
_E8M0 = {"scale_dtype": "torch.uint8"}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group"}
_FP4 = {"type": "float", "num_bits": 4}
_FP8 = {"type": "float", "num_bits": 8}
_MXFP8 = _FP8 | {"strategy": "group", "group_size": 32} | _E8M0
_NVFP4 = _FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
# For each format, compressed-tensors' name, its weights and its dynamic activations.
FORMATS: dict[str, tuple[str, Json, Json | None]] = {
    "fp8_tensor": ("float", _FP8 | {"strategy": "tensor"}, _FP8 | {"strategy": "tensor"}),
    "fp8_channel": ("float", _FP8 | {"strategy": "channel"}, _FP8 | {"strategy": "token"}),
    "fp8_block": (
        "float",
        _FP8 | {"strategy": "block", "block_structure": [128, 128]},
        _FP8 | {"strategy": "group", "group_size": 128},
    ),
    "mxfp8": ("mxfp8", _MXFP8, _MXFP8),
    "nvfp4": ("nvfp4-pack", _NVFP4, None),
    "mxfp4": ("mxfp4-pack", _FP4 | {"strategy": "group", "group_size": 32} | _E8M0, None),
    "mxint4": ("pack", _INT4, None),
    "int4": ("pack", _INT4, None),
}


class Scheme(NamedTuple):
    """What the config says of a projection."""

    format: str
    group_size: int | None = None  # Of INT4.
    zero_points: bool = False
    static: bool = False  # Whether its input has a calibrated scale.

    @classmethod
    def of(cls, matrix: Matrix) -> "Scheme":
        return cls(
            matrix.format,
            matrix.block[1] if matrix.format.endswith("int4") else None,
            matrix.zero_point is not None,
            matrix.input_scale is not None and matrix.format in ("fp8_tensor", "nvfp4"),
        )

    def config_group(self, targets: list[str]) -> Json:
        name, weights, activations = FORMATS[self.format]
        if self.group_size:
            weights = weights | {"group_size": self.group_size}
        dynamic: bool | str = True
        if self.static:
            activations, dynamic = weights, self.format == "nvfp4" and "local"
        return {
            "targets": targets,
            "format": f"{name}-quantized",
            "weights": weights | {"symmetric": not self.zero_points, "dynamic": False},
            "input_activations": activations
            and activations | {"symmetric": True, "dynamic": dynamic},
        }


def _words(pairs: torch.Tensor) -> torch.Tensor:
    """Bytes of two signed nibbles, as 32-bit words of eight unsigned ones."""
    return (pairs ^ _TO_UNSIGNED).flatten().view(torch.int32).view(len(pairs), -1)


def _divisor(multiplier: float) -> torch.Tensor:
    """In FP32, unless that would not give the multiplier back. A quantiser's always does."""
    wide = 1 / torch.tensor([multiplier], dtype=torch.float32).double()
    return wide.float() if torch.equal(1 / wide.float(), (1 / wide).float()) else wide


def tensors(matrix: Matrix, dialect: str) -> dict[str, torch.Tensor]:
    """By the ends of their names."""
    if any(matrix.block_offset):
        raise NotImplementedError(
            "gate and up share a block of fp8_block scales, so they cannot be saved one by one"
        )
    data, scheme = matrix.data(), Scheme.of(matrix)
    scale = matrix.scale
    if scale is not None and matrix.format in ("mxfp4", "mxfp8"):
        scale = scale.view(torch.uint8)
    parts: dict[str, torch.Tensor | None]
    if matrix.format == "bf16":
        parts = {"weight": data}
    elif dialect == "mxfp4":
        parts = {"blocks": data.unflatten(1, (-1, 16)), "scales": scale}
    elif dialect == "fp8":
        parts = {"weight": data, "weight_scale_inv": scale}
    elif matrix.format == "fp8_tensor":
        parts = {"weight": data}
        scalars = {"weight_scale": matrix.tensor_scale, "input_scale": matrix.input_scale}
        parts |= {role: torch.tensor([x], dtype=torch.float32) for role, x in scalars.items() if x}
    elif matrix.format.endswith("int4"):
        parts = {"weight_packed": _words(data), "weight_scale": scale}
        parts["weight_shape"] = torch.tensor(matrix.shape)
        if scheme.zero_points and matrix.zero_point is not None:  # Packed along N.
            nibbles = matrix.zero_point.T.view(torch.uint8) & 0xF
            parts["weight_zero_point"] = _words(nibbles[:, ::2] | nibbles[:, 1::2] << 4).T
    else:
        parts = {"weight_packed" if "fp4" in matrix.format else "weight": data}
        parts["weight_scale"] = scale
    if matrix.format == "nvfp4":
        scalars = {"weight": matrix.tensor_scale or 1.0, "input": matrix.input_scale}
        parts |= {f"{role}_global_scale": _divisor(x) for role, x in scalars.items() if x}
    parts["bias"] = matrix.bias
    return {role: part for role, part in parts.items() if part is not None}


def stack_parts(
    experts: Iterable[Expert], count: int, stacks: int, interleaved: bool, dialect: str = ""
) -> list[dict[str, torch.Tensor]]:
    """The `tensors` of `count` experts. With fewer `stacks` than projections, gate and up join."""
    result: list[dict[str, torch.Tensor]] = [{} for _ in range(stacks)]
    for index, expert in enumerate(experts):
        parts = [tensors(matrix, dialect) for matrix in expert]
        if stacks < len(parts):
            gate, up, down = parts
            pairs = {role: torch.stack((gate[role], up[role]), int(interleaved)) for role in gate}
            parts = [{role: pair.flatten(0, 1) for role, pair in pairs.items()}, down]
        for stack, roles in zip(result, parts, strict=True):
            for role, part in roles.items():
                if role not in stack:
                    stack[role] = part.new_empty(count, *part.shape, device="cpu")
                stack[role] = stack[role].to(_widest(stack[role], part))
                stack[role][index] = part
    return result


def _widest(a: torch.Tensor, b: torch.Tensor) -> torch.dtype:
    """One expert's bias may need FP32 where the others' do not."""
    return max(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)


def compressed_tensors(targets: Mapping[Scheme, list[str]], ignore: Sequence[str]) -> Json:
    groups = [scheme.config_group(names) for scheme, names in targets.items()]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": list(ignore),
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
    }


def by_exclusion(dialect: str, unquantized: Sequence[str]) -> Json:
    """The dialects `fp8` and `mxfp4`, which cover every projection that they do not list."""
    blocks = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    settings = {"quant_method": dialect, "modules_to_not_convert": list(unquantized)}
    return settings | (blocks if dialect == "fp8" else {})
