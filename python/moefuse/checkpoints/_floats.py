"""FP8 and FP4 projections.

The dialects give their tensors different names, but no name two meanings. So one reader serves all.
"""

from functools import partial

import torch

from moefuse.checkpoints._matrix import FLOATS, Matrix, Stored

FP8_BLOCK = 128
_E4M3 = (torch.float8_e4m3fn,)
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_FP4_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
# All multiply, whatever "inv" suggests.
_SCALES = ("weight_scale", "weight_scale_inv", "scale_inv", "scale")
_INPUT_SCALES = ("input_scale", "input_scale_2", "activation_scale")


def _input_scale(stored: Stored) -> float | None:
    role = stored.first(*_INPUT_SCALES)
    return stored.take_scale(role) if role in stored else None


def _mx(stored: Stored, format: str, data: torch.Tensor, role: str) -> Matrix:
    scale = stored.take(role, _E8M0, stored.shape[0], stored.groups(32))
    stored.skip("input_scale")  # Of FP8 activations, which these formats run without.
    return Matrix.of(format, data, scale=scale.view(torch.uint8), block=(1, 32))


def _read_fp8(stored: Stored, role: str) -> Matrix:
    """E4M3 with one scale, or one for each row, each block or every 32 columns."""
    rows, columns = stored.shape
    data, found = stored.take("weight", _E4M3, rows, columns), stored.peek(role)
    grid = (-(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK))
    if found.dtype in _E8M0 and found.shape == (rows, columns // 32):
        return _mx(stored, "mxfp8", data, role)
    build = partial(Matrix.of, data=data, input_scale=_input_scale(stored))
    if found.shape in ((), (1,), (1, 1)) and found.shape != grid:
        return build("fp8_tensor", tensor_scale=stored.take_scale(role))
    if found.shape in ((rows,), (rows, 1)):
        scale = stored.take(role, FLOATS, *found.shape).float().reshape(rows, 1)
        return build("fp8_channel", scale=scale, block=(1, columns))
    shape = (grid[0], 1, grid[1], 1) if found.dim() == 4 else grid  # The first is ModelOpt's.
    scale = stored.take(role, FLOATS + _E8M0, *shape).reshape(grid)
    if scale.dtype == torch.uint8:
        scale = scale.view(torch.float8_e8m0fnu)
    return build("fp8_block", scale=scale.float(), block=(FP8_BLOCK, FP8_BLOCK))


def _read_fp4(stored: Stored, codes: str, role: str) -> Matrix:
    rows = stored.shape[0]
    data = stored.take(codes, _FP4_PAIRS, rows, stored.groups(2)).view(torch.uint8)
    if stored.peek(role).dtype not in _E4M3:
        return _mx(stored, "mxfp4", data, role)
    if codes == "weight_packed":  # The global scales of compressed-tensors divide.
        multiplier, name = 1 / stored.take_scale("weight_global_scale"), "input_global_scale"
        input_scale = 1 / stored.take_scale(name) if name in stored else None
    else:
        multiplier, input_scale = stored.take_scale("weight_scale_2"), _input_scale(stored)
    return Matrix.of(
        "nvfp4",
        data,
        scale=stored.take(role, _E4M3, rows, stored.groups(16)),
        block=(1, 16),
        tensor_scale=multiplier,
        input_scale=input_scale,
    )


def read(stored: Stored, usual_scale: str = "weight_scale") -> Matrix:
    """`usual_scale` is the one that is reported as missing if there is none."""
    codes, role = stored.first("weight", "weight_packed"), stored.first(usual_scale, *_SCALES)
    if stored.peek(codes).dtype in _E4M3:
        return _read_fp8(stored, role)
    return _read_fp4(stored, codes, role)


def read_gpt_oss(stored: Stored) -> Matrix:
    data = stored.take("blocks", (torch.uint8,), stored.shape[0], stored.groups(32), 16)
    return _mx(stored, "mxfp4", data.flatten(1), "scales")
