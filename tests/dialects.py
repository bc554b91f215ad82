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
E8M0 = torch.float8_e8m0fnu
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
    if dtype == E8M0:
        scale = scale.log2().round().exp2()
    scale = scale.to(dtype)
    return codes.float() * spread(scale, shape, block), {"weight": codes, role: scale}


def mxfp4(shape, size, role="weight"):
    codes = torch.randint(16, shape)
    powers = around(size / 3, *shape[:-1], shape[-1] // 32).log2().round()
    values = E2M1[codes] * spread(powers.exp2(), shape, (1, 32))
    return values, {role: pack(codes, (0, 1)), "weight_scale": (powers + 127).to(torch.uint8)}


def mxfp8(shape, size, role="weight_scale"):
    values, stored = fp8(shape, size, (1, 32), role, E8M0)
    powers = stored[role].float().log2()
    return values, stored | {role: (powers + 127).to(torch.uint8)}


def mxfp4_for_fp8(shape, size):
    values, stored = mxfp4(shape, size)
    return values, stored | {"input_scale": input_amax(()) / 448}


def v4_fp4(shape, size):
    values, stored = mxfp4(shape, size)
    codes, scale = stored["weight"].view(torch.int8), stored["weight_scale"].view(E8M0)
    return values, {"weight": codes, "scale": scale}


def reshaped_fp8(shape, size, block, reshape):
    values, stored = fp8(shape, size, block)
    return values, stored | {"weight_scale": reshape(stored["weight_scale"])}


def renamed(write, **roles):
    def write_renamed(shape, size):
        values, stored = write(shape, size)
        return values, {roles.get(role, role): part for role, part in stored.items()}

    return write_renamed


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


def int4(shape, size, group, symmetric, dtype, negative_scales=False):
    """The values, and unsigned codes [N, K], zero points and scales [N, K / group]."""
    grid = (shape[0], shape[1] // group)
    codes, scale = torch.randint(16, shape), around(size / 5, *grid).to(dtype)
    if negative_scales:
        scale = scale * (2 * torch.randint(2, grid) - 1)
    zeros = torch.full(grid, 8) if symmetric else torch.randint(5, 11, grid)
    values = (codes - spread(zeros, shape, (1, group))) * spread(scale, shape, (1, group))
    return values, codes, zeros, scale


def ct_int4(shape, size, group, symmetric):
    values, codes, zeros, scale = int4(shape, size, group, symmetric, torch.bfloat16)
    stored = {"weight_packed": pack(codes, range(8)), "weight_scale": scale}
    stored |= {} if symmetric else {"weight_zero_point": pack(zeros.T, range(8)).T}
    return values, stored | {"weight_shape": torch.tensor(shape)}


def awq(shape, size, group, **options):
    values, codes, zeros, scale = int4(shape, size, group, False, torch.float16, **options)
    stored = {"qweight": pack(codes.T, AWQ_ORDER), "qzeros": pack(zeros.T, AWQ_ORDER)}
    return values, stored | {"scales": scale.T}


def gptq(shape, size, group, symmetric, less, **options):
    values, codes, zeros, scale = int4(shape, size, group, symmetric, torch.float16, **options)
    stored = {"qweight": pack(codes, range(8)).T, "qzeros": pack(zeros.T - less, range(8))}
    return values, stored | {"scales": scale.T, "g_idx": torch.arange(shape[1]).int() // group}


def quark_int4(shape, size, group, symmetric, signed, order=AWQ_ORDER):
    values, codes, zeros, scale = int4(shape, size, group, symmetric, torch.bfloat16)
    if signed:  # In two's complement.
        codes, zeros = (codes - 8) % 16, (zeros - 8) % 16
    stored = {"weight": pack(codes.T, order), "weight_zero_point": pack(zeros.T, order)}
    return values, stored | {"weight_scale": scale.T}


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


def quark(weight, pack_method="reorder"):
    export = {"weight_format": "real_quantized", "pack_method": pack_method}
    return {"quant_method": "quark", "global_quant_config": {"weight": weight}, "export": export}


def quark_fp8(qscheme, **weight):
    return quark({"dtype": "fp8_e4m3", "qscheme": qscheme} | weight)


def quark_ints(dtype, group, symmetric):
    return {"dtype": dtype, "qscheme": "per_group", "group_size": group, "symmetric": symmetric}


def auto_round(packing, **scheme):
    settings = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "sym": True}
    return settings | ({"packing_format": packing} if packing else {}) | scheme


FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
FP8_BLOCKS = FP8 | {"weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "desc_act": False, "sym": True}
V4 = FP8_BLOCKS | {"scale_fmt": "ue8m0"}
M3 = {"quant_method": "mxfp8", "weight_block_size": [1, 32], "ignored_layers": ["lm_head"]}
QUARK_MX = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK_NVFP4 = [
    {"dtype": "fp4", "qscheme": "per_group", "group_size": 16, "ch_axis": -1},
    {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True},
]
deepseek_fp8 = partial(fp8, block=(128, 128), role="weight_scale_inv")
ct_fp8 = partial(fp8, dtype=torch.bfloat16, scalar=(1,))

DIALECTS = {
    "bf16": Dialect(None, None, "bf16"),
    "mxfp4": Dialect({"quant_method": "mxfp4"}, gpt_oss, "mxfp4"),
    "fp8-block": Dialect(FP8_BLOCKS, deepseek_fp8, "fp8_block"),
    "fp8-ue8m0": Dialect(
        FP8_BLOCKS | {"scale_fmt": "ue8m0"},
        partial(deepseek_fp8, dtype=E8M0),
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
    "quark-mxfp4": Dialect(quark(QUARK_MX | {"dtype": "fp4"}), mxfp4, "mxfp4"),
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
    "fp8-transformers-static": Dialect(
        FP8 | {"activation_scheme": "static", "fmt": "float8_e4m3fn"},
        renamed(fp8, weight_scale="weight_scale_inv", input_scale="activation_scale"),
        "fp8_tensor",
    ),
    "fp8-mx": Dialect(
        V4 | {"weight_block_size": [1, 32]}, partial(mxfp8, role="weight_scale_inv"), "mxfp8"
    ),
    "v4-fp4": Dialect(V4 | {"expert_dtype": "fp4"}, v4_fp4, "mxfp4"),
    "v4-fp8": Dialect(V4, partial(deepseek_fp8, role="scale"), "fp8_block"),
    "v4-fp8-ue8m0": Dialect(V4, partial(deepseek_fp8, role="scale", dtype=E8M0), "fp8_block"),
    "v4-nvfp4": Dialect(
        V4
        | {"moe_quant_algo": "NVFP4", "quant_algo": "MIXED_PRECISION", "group_size": 16}
        | {"quantized_layers": {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}}},
        modelopt_nvfp4,
        "nvfp4",
    ),
    "m3-mxfp8": Dialect(M3, partial(mxfp8, role="weight_scale_inv"), "mxfp8"),
    "m3-nvfp4": Dialect(M3 | {"moe_quant_algo": "NVFP4"}, ct_nvfp4, "nvfp4"),
    "ct-mxfp8": Dialect(ct("mxfp8", "float", 8, "group", group_size=32), mxfp8, "mxfp8"),
    "modelopt-mxfp8": Dialect(modelopt("MXFP8"), mxfp8, "mxfp8"),
    "modelopt-fp8-channel": Dialect(
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
        partial(reshaped_fp8, block=(1, None), reshape=torch.flatten),
        "fp8_channel",
    ),
    "modelopt-fp8-block": Dialect(
        modelopt("FP8_PB_WO"),
        partial(reshaped_fp8, block=(128, 128), reshape=lambda scale: scale[:, None, :, None]),
        "fp8_block",
    ),
    "quark-fp8-tensor": Dialect(quark_fp8("per_tensor"), fp8, "fp8_tensor"),
    "quark-fp8-channel": Dialect(
        quark_fp8("per_channel", ch_axis=0),
        partial(reshaped_fp8, block=(1, None), reshape=torch.flatten),
        "fp8_channel",
    ),
    "quark-fp8-block": Dialect(
        quark_fp8("per_block", block_size=[128, 128]), partial(fp8, block=(128, 128)), "fp8_block"
    ),
    "quark-mxfp4-fp8": Dialect(quark(QUARK_MX | {"dtype": "fp4"}), mxfp4_for_fp8, "mxfp4"),
    "quark-mxfp8": Dialect(quark_fp8(**QUARK_MX), mxfp8, "mxfp8"),
    "quark-nvfp4": Dialect(
        quark(QUARK_NVFP4), renamed(modelopt_nvfp4, input_scale="input_scale_2"), "nvfp4"
    ),
    "quark-int4": Dialect(
        quark(quark_ints("int4", 64, True)),
        partial(quark_int4, group=64, symmetric=True, signed=True),
        "int4",
    ),
    "quark-int4-g32": Dialect(
        quark(quark_ints("int4", 32, True), "order"),
        partial(quark_int4, group=32, symmetric=True, signed=True, order=range(8)),
        "mxint4",
    ),
    "quark-int4-asym": Dialect(
        quark(quark_ints("int4", 64, False)),
        partial(quark_int4, group=64, symmetric=False, signed=True),
        "int4",
    ),
    "quark-uint4": Dialect(
        quark(quark_ints("uint4", 64, False)),
        partial(quark_int4, group=64, symmetric=False, signed=False),
        "int4",
    ),
    "auto-round": Dialect(
        auto_round(None),
        partial(gptq, group=64, symmetric=True, less=1, negative_scales=True),
        "int4",
    ),
    "auto-round-gptq": Dialect(
        auto_round("auto_round:auto_gptq", sym=False),
        partial(gptq, group=64, symmetric=False, less=1),
        "int4",
    ),
    "auto-round-own": Dialect(
        auto_round("auto_round", sym=False, data_type="int"),
        partial(gptq, group=64, symmetric=False, less=0),
        "int4",
    ),
    "auto-round-gptqmodel": Dialect(
        auto_round("auto_round:gptqmodel", sym=False),
        partial(gptq, group=64, symmetric=False, less=0),
        "int4",
    ),
    "auto-round-awq": Dialect(
        auto_round("auto_round:auto_awq", sym=False),
        partial(awq, group=64, negative_scales=True),
        "int4",
    ),
    "auto-round-int4-packed": Dialect(
        auto_round("auto_round:llm_compressor"), partial(ct_int4, group=64, symmetric=True), "int4"
    ),
    "auto-round-mxfp4": Dialect(
        auto_round("auto_round:llm_compressor", data_type="mx_fp", group_size=32),
        partial(mxfp4, role="weight_packed"),
        "mxfp4",
    ),
    "auto-round-mxfp8": Dialect(
        auto_round("auto_round:llm_compressor", data_type="mx_fp", bits=8, group_size=32),
        mxfp8,
        "mxfp8",
    ),
    "auto-round-nvfp4": Dialect(
        auto_round("auto_round:llm_compressor", data_type="nv_fp", group_size=16), ct_nvfp4, "nvfp4"
    ),
}
