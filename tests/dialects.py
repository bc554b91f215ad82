"""Writes one projection in each quantisation dialect, from the formats' definitions alone.

Codes and scales are drawn at random, so no quantiser and nothing of the library is involved. A
writer takes a shape [..., N, K] and gives the values, of about `size`, and the tensors
that store them, by the ends of their names.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)


def around(middle, *shape):
    return middle * torch.exp2(1.5 * torch.rand(shape) - 0.75)


def spread(scale, shape, block):
    """Each element's scale. Blocks at the edges may be partial."""
    rows, columns = (torch.arange(shape[axis]) // block[axis] for axis in (-2, -1))
    return scale.float()[..., rows, :][..., columns]


def pack(nibbles, order):
    """Along the last axis into bytes or 32-bit words, whose nibble i holds element order[i]."""
    groups = nibbles.unflatten(-1, (-1, len(order)))
    words = sum(groups[..., element] << 4 * place for place, element in enumerate(order))
    return words.to(torch.uint8 if len(order) == 2 else torch.int32)


def input_amax(shape):
    """Covers x and h, and differs from projection to projection."""
    return around(128.0, *shape)


def fp8(shape, size, block=None, role="weight_scale", dtype=torch.float32, scalar=()):
    """`block` is (rows, columns), with None for a whole row. Without it, scales are static."""
    codes = (64 * torch.randn(shape)).clamp(-448, 448).to(E4M3)
    if block is None:
        scale = around(size / 64, *scalar).to(dtype)
        stored = {role: scale, "input_scale": (input_amax(scalar) / 448).to(dtype)}
        return codes.float() * scale.float(), {"weight": codes} | stored
    block = (block[0], block[1] or shape[1])
    scale = around(size / 64, *(-(-side // step) for side, step in zip(shape, block, strict=True)))
    if dtype == torch.float8_e8m0fnu:
        scale = scale.log2().round().exp2()
    scale = scale.to(dtype)
    return codes.float() * spread(scale, shape, block), {"weight": codes, role: scale}


def mxfp4(shape, size, role="weight"):
    codes = torch.randint(16, shape)
    powers = around(size / 3, *shape[:-1], shape[-1] // 32).log2().round()
    values = E2M1[codes] * spread(powers.exp2(), shape, (1, 32))
    return values, {role: pack(codes, (0, 1)), "weight_scale": (powers + 127).to(torch.uint8)}


def gpt_oss(shape, size):
    values, stored = mxfp4(shape, 1.5 * size)  # Large enough to reach the clamps.
    blocks = stored["weight"].unflatten(-1, (-1, 16))
    return values, {"blocks": blocks, "scales": stored["weight_scale"]}


def modelopt_nvfp4(shape, size, static=True):
    codes = torch.randint(16, shape)
    scale, multiplier = around(128.0, shape[0], shape[1] // 16).to(E4M3), around(size / 384)
    stored = {"weight": pack(codes, (0, 1)), "weight_scale": scale, "weight_scale_2": multiplier}
    stored |= {"input_scale": input_amax(()) / 2688} if static else {}
    return E2M1[codes] * spread(scale, shape, (1, 16)) * multiplier, stored


def ct_nvfp4(shape, size):
    values, stored = modelopt_nvfp4(shape, size)
    return values, {
        "weight_packed": stored["weight"],
        "weight_scale": stored["weight_scale"],
        "weight_global_scale": 1 / stored["weight_scale_2"][None],
        "input_global_scale": 1 / stored["input_scale"][None],
    }


def int4(shape, size, group, symmetric, dtype):
    """The values, and unsigned codes [N, K], zero points and scales [N, K / group]."""
    grid = (shape[0], shape[1] // group)
    codes, scale = torch.randint(16, shape), around(size / 5, *grid).to(dtype)
    zeros = torch.full(grid, 8) if symmetric else torch.randint(5, 11, grid)
    values = (codes - spread(zeros, shape, (1, group))) * spread(scale, shape, (1, group))
    return values, codes, zeros, scale


def ct_int4(shape, size, group, symmetric):
    values, codes, zeros, scale = int4(shape, size, group, symmetric, torch.bfloat16)
    stored = {"weight_packed": pack(codes, range(8)), "weight_scale": scale}
    stored |= {} if symmetric else {"weight_zero_point": pack(zeros.T, range(8)).T}
    return values, stored | {"weight_shape": torch.tensor(shape)}


def awq(shape, size, group):
    values, codes, zeros, scale = int4(shape, size, group, False, torch.float16)
    stored = {"qweight": pack(codes.T, AWQ_ORDER), "qzeros": pack(zeros.T, AWQ_ORDER)}
    return values, stored | {"scales": scale.T}


def gptq(shape, size, group, symmetric, less):
    values, codes, zeros, scale = int4(shape, size, group, symmetric, torch.float16)
    stored = {"qweight": pack(codes, range(8)).T, "qzeros": pack(zeros.T - less, range(8))}
    return values, stored | {"scales": scale.T, "g_idx": torch.arange(shape[1]).int() // group}


class Dialect(NamedTuple):
    settings: dict | None  # The config's quantization_config.
    write: Callable | None
    runs_as: str
    dtype: torch.dtype = torch.bfloat16  # Of the tensors that are not quantised.


def ct(format, kind, bits, strategy, **weights):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True} | weights
    group = {"targets": ["Linear"], "weights": weights}
    settings = {"quant_method": "compressed-tensors", "format": f"{format}-quantized"}
    return settings | {"config_groups": {"group_0": group}}


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
FP8_BLOCKS = FP8 | {"weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
QUARK = {
    "quant_method": "quark",
    "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}},
    "export": {"weight_format": "real_quantized", "pack_method": "reorder"},
}
deepseek_fp8 = partial(fp8, block=(128, 128), role="weight_scale_inv")
ct_fp8 = partial(fp8, dtype=torch.bfloat16, scalar=(1,))

DIALECTS = {
    "bf16": Dialect(None, None, "bf16"),
    "mxfp4": Dialect({"quant_method": "mxfp4"}, gpt_oss, "mxfp4"),
    "fp8-block": Dialect(FP8_BLOCKS, deepseek_fp8, "fp8_block"),
    "fp8-ue8m0": Dialect(
        FP8_BLOCKS | {"scale_fmt": "ue8m0"},
        partial(deepseek_fp8, dtype=torch.float8_e8m0fnu),
        "fp8_block",
    ),
    "fp8-tensor": Dialect(FP8 | {"activation_scheme": "static"}, fp8, "fp8_tensor"),
    "ct-int4-g32": Dialect(
        ct("pack", "int", 4, "group", group_size=32),
        partial(ct_int4, group=32, symmetric=True),
        "mxint4",
    ),
    "ct-int4-asym": Dialect(
        ct("pack", "int", 4, "group", group_size=64, symmetric=False),
        partial(ct_int4, group=64, symmetric=False),
        "int4",
    ),
    "ct-nvfp4": Dialect(
        ct("nvfp4-pack", "float", 4, "tensor_group", group_size=16), ct_nvfp4, "nvfp4"
    ),
    "ct-mxfp4": Dialect(
        ct("mxfp4-pack", "float", 4, "group", group_size=32),
        partial(mxfp4, role="weight_packed"),
        "mxfp4",
    ),
    "ct-fp8-tensor": Dialect(ct("float", "float", 8, "tensor"), ct_fp8, "fp8_tensor"),
    "ct-fp8-channel": Dialect(
        ct("float", "float", 8, "channel"), partial(ct_fp8, block=(1, None)), "fp8_channel"
    ),
    "ct-fp8-block": Dialect(
        ct("float", "float", 8, "block", block_structure=[128, 128]),
        partial(ct_fp8, block=(128, 128)),
        "fp8_block",
    ),
    "modelopt-nvfp4": Dialect(modelopt("NVFP4"), modelopt_nvfp4, "nvfp4"),
    "modelopt-w4a16": Dialect(
        modelopt("W4A16_NVFP4"), partial(modelopt_nvfp4, static=False), "nvfp4"
    ),
    "modelopt-fp8": Dialect(modelopt("FP8"), fp8, "fp8_tensor"),
    "quark-mxfp4": Dialect(QUARK, mxfp4, "mxfp4"),
    "awq": Dialect(
        {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"},
        partial(awq, group=128),
        "int4",
        torch.float16,
    ),
    "gptq": Dialect(GPTQ, partial(gptq, group=64, symmetric=True, less=1), "int4", torch.float16),
    "gptq-v2": Dialect(
        GPTQ | {"checkpoint_format": "gptq_v2", "sym": False},
        partial(gptq, group=64, symmetric=False, less=0),
        "int4",
        torch.float16,
    ),
}
