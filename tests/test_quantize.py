"""Quantisers against FlashInfer's vectors and a torch model; decoders on every code."""

import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open

import moefuse as mf

FP8 = torch.float8_e4m3fn
WEIGHTS = ["fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "nvfp4", "mxfp4", "mxint4", "int4"]
ACTIVATIONS = ["fp8_tensor", "fp8_token", "fp8_block", "mxfp8", "nvfp4", "mxfp4"]
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).cpu()


def nibbles(data):
    return torch.stack([data & 15, data >> 4], dim=-1).flatten(-2).long()


def codes_of(format, data):
    """The numbers that codes stand for, in which -0 equals +0."""
    data = data.cpu()
    if data.dtype == FP8:
        return data.float()
    return (nibbles(data) ^ 8) - 8.0 if "int4" in format else torch.tensor(E2M1)[nibbles(data)]


def assert_same_bits(got, expected):
    for name in "data", "scale", "tensor_scale":
        ours, theirs = getattr(got, name), getattr(expected, name)
        assert (ours is None) == (theirs is None)
        assert ours is None or torch.equal(as_bytes(ours), as_bytes(theirs)), name


def uneven(*shape, dtype=torch.bfloat16):
    """Values whose size changes from one run of 16 to the next."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(*shape, generator=generator).unflatten(-1, (-1, 16))
    sizes = torch.randn(*values.shape[:-1], 1, generator=generator).mul(2).exp2()
    return (values * sizes).flatten(-2).to(dtype)


@pytest.mark.parametrize(
    "case",
    [
        "fp8_block_act",
        "fp8_block_weight",
        "fp8_tensor_act",
        "fp8_tensor_weight",
        "mxfp4",
        "mxfp8",
        "mxint4",
        "nvfp4",
        "nvfp4_global1",
    ],
)
def test_quant_vector_is_exact(case, vectors, device):
    with safe_open(vectors / "flashinfer" / f"quant_{case}.safetensors", "pt") as file:
        format = json.loads(file.metadata()["config"])["format"]
        tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    given = 1 / tensors["x_global"] if case in ("fp8_tensor_act", "nvfp4_global1") else None
    quantizers = [mf.quantize] * (not case.endswith("_act"))
    quantizers += [mf.quantize_activations] * (not case.endswith(("_weight", "int4")))
    for quantize in quantizers:
        got = quantize(tensors["x"].to(device), format, tensor_scale=given)
        assert torch.equal(codes_of(format, got.data), codes_of(format, tensors["x_q"]))
        if "x_scale" in tensors:
            assert torch.equal(as_bytes(got.scale), as_bytes(tensors["x_scale"]))
        if "x_global" in tensors:
            assert torch.equal(got.tensor_scale.cpu(), 1 / tensors["x_global"])


def block_amax(values, rows, columns):
    padding = (0, -values.shape[-1] % columns, 0, -values.shape[-2] % rows)
    blocks = torch.nn.functional.pad(values.abs(), padding)
    return blocks.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).amax((-3, -1))


def spread(scale, rows, columns, shape):
    whole = scale.repeat_interleave(rows, -2).repeat_interleave(columns, -1)
    return whole[..., : shape[-2], : shape[-1]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("quantize", "format", "block"),
    [
        (mf.quantize, "fp8_block", (128, 128)),
        (mf.quantize, "fp8_channel", (1, 336)),
        (mf.quantize_activations, "fp8_block", (1, 128)),
        (mf.quantize_activations, "fp8_token", (1, 336)),
    ],
)
def test_fp8_with_partial_blocks_matches_torch(quantize, format, block, dtype, device):
    source = uneven(2, 150, 336, dtype=dtype)
    values = (source if quantize is mf.quantize else source.bfloat16()).float()
    scale = block_amax(values, *block) / torch.tensor(448.0)
    scales = spread(scale, *block, values.shape)
    codes = (values / scales).clamp(-448, 448).to(FP8)
    got = quantize(source.to(device), format)
    assert_same_bits(got, mf.QuantizedTensor(format, codes, scale))
    assert torch.equal(got.dequantize().cpu(), codes.float() * scales)


@pytest.mark.parametrize("group", [32, 64, 128])
def test_int4_is_the_mxint4_rule_at_any_group(group, device):
    values = uneven(3, 5, 384, dtype=torch.float32)
    blocks = values.unflatten(-1, (-1, group))
    step = torch.maximum(blocks.amax(-1) * (8 / 7), -blocks.amin(-1)) / 8
    codes = (blocks * (1 / step)[..., None]).round().clamp(-8, 7).flatten(-2)
    got = mf.quantize(values.to(device), "int4", group_size=group)
    assert torch.equal(got.scale.cpu(), step.bfloat16())
    assert torch.equal(codes_of("int4", got.data), codes)


def test_e4m3_encoder_on_every_bf16_value(device):
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(256, 256)
    got = mf.quantize(values.to(device), "fp8_tensor", tensor_scale=1).data
    expected = values.float().clamp(-448, 448).to(FP8).view(torch.uint8)
    assert torch.equal(as_bytes(got), expected.masked_fill(values.isnan(), 0x7F))


def test_e2m1_ties_go_to_even(device):
    row = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6]])
    got = mf.quantize(torch.cat([row, -row] * 2, 1).to(device), "mxfp4").dequantize()
    assert got[0, :16].tolist() == [0, 1, 1, 2, 2, 4, 4, 6, 0, -1, -1, -2, -2, -4, -4, -6]


def test_decoders_on_every_code(device):
    every = torch.arange(256).to(torch.uint8).view(1, 256)
    ones = torch.ones(1, 16)

    def assert_decodes(expected, *args, **options):
        got = mf.QuantizedTensor(*args, **options).to(device).dequantize().cpu()
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)

    fp8 = every.view(FP8)
    assert_decodes(fp8.float() * 3, "fp8_tensor", fp8, tensor_scale=torch.tensor([3.0]))
    unit = torch.full((1, 16), 127, dtype=torch.uint8)
    assert_decodes(codes_of("mxfp4", every), "mxfp4", every, unit)
    typed = every.view(torch.float4_e2m1fn_x2), unit.view(torch.float8_e8m0fnu)
    assert_decodes(codes_of("mxfp4", every), "mxfp4", *typed)
    assert_decodes(codes_of("int4", every), "mxint4", every, ones.bfloat16())
    zeros = torch.arange(-8, 8).to(torch.int8).view(1, 16)
    shifted = codes_of("int4", every) - zeros.repeat_interleave(32, 1)
    assert_decodes(shifted / 4, "int4", every, ones.half() / 4, zero_point=zeros)

    powers = every.view(torch.float8_e8m0fnu).float().repeat_interleave(32, 1)
    assert_decodes(powers, "mxfp8", torch.ones(1, 8192).to(FP8), every)
    fp4_ones = torch.full((1, 2048), 0x22, dtype=torch.uint8)
    expected = fp8.float().repeat_interleave(16, 1) / 2
    assert_decodes(expected, "nvfp4", fp4_ones, fp8, tensor_scale=torch.tensor(0.5))


def test_a_shard_can_start_inside_a_block(device):
    whole = mf.quantize(uneven(2, 384, 384).to(device), "fp8_block")
    shard = mf.QuantizedTensor(
        "fp8_block", whole.data[:, 192:, 112:272], whole.scale[:, 1:], block_offset=(64, 112)
    )
    assert torch.equal(shard.dequantize(), whole.dequantize()[:, 192:, 112:272])


@pytest.mark.parametrize("format", WEIGHTS)
def test_round_trip_size_and_strides(format, device):
    values = uneven(3, 128, 256).to(device)
    got = mf.quantize(values, format)
    error = (got.dequantize() - values).norm() / values.float().norm()
    assert 0 < error < (0.04 if "8" in format else 0.16)
    assert got.shape == values.shape
    assert got.nbytes == pytest.approx(mf.bytes_per_element(format, 256) * values.numel(), abs=12)
    assert torch.equal(got.dequantize(torch.bfloat16), got.dequantize().bfloat16())
    assert_same_bits(mf.quantize(values.mT.contiguous().mT, format), got)
    assert torch.equal(mf.quantize(values[1], format).dequantize(), got.dequantize()[1])


@pytest.mark.parametrize(
    ("quantize", "format"),
    [(mf.quantize, name) for name in WEIGHTS]
    + [(mf.quantize_activations, name) for name in ACTIVATIONS],
)
def test_zeros_extremes_and_nan(quantize, format, device):
    values = uneven(3, 4, 256).to(device)
    values[0], values[1, 1], values[1, 2, :128] = 0, 0, 0
    for source in values, values * 0, values * 1e-37, values * 1e33:
        restored = quantize(source, format).dequantize()
        assert restored.isfinite().all()
        assert (restored[source == 0] == 0).all()
    values[2, 3, 5] = math.nan
    assert quantize(values, format).dequantize()[2, 3, 5].isnan()
    assert quantize(values[:0], format).dequantize().shape == (0, 4, 256)


def test_an_nvfp4_scale_saturates(device):
    got = mf.quantize_activations(torch.full((1, 16), 1e30, device=device), "nvfp4", tensor_scale=1)
    assert got.scale.float().item() == 448
    assert (got.dequantize() == 2688).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_gpu_gives_the_cpus_bits(dtype):
    for shape in (1, 1, 7168), (3, 130, 384), (1, 2, 20480), (2, 1100, 1024), (1, 70, 2880):
        values = uneven(*shape, dtype=dtype)
        for format in WEIGHTS[: -1 if shape[-1] % 128 else None]:
            assert_same_bits(mf.quantize(values.cuda(), format), mf.quantize(values, format))
        for format in ACTIVATIONS:
            static = 0.0137 if format in ("fp8_tensor", "nvfp4") else None
            expected = mf.quantize_activations(values, format, tensor_scale=static)
            got = mf.quantize_activations(values.cuda(), format, tensor_scale=static)
            assert_same_bits(got, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["mxint4", "fp8_block", "nvfp4"])
def test_offsets_past_32_bits_and_no_extra_memory(format):
    last = uneven(2048, 4096).cuda()
    weights = torch.zeros(513, *last.shape, dtype=last.dtype, device="cuda")
    weights[-1] = last
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = mf.quantize(weights, format)
    assert torch.cuda.max_memory_allocated() - before < got.nbytes + 2**24
    expected = mf.quantize(last, format)
    assert torch.equal(as_bytes(got.data[-1]), as_bytes(expected.data))
    assert torch.equal(as_bytes(got.scale[-1]), as_bytes(expected.scale))


@pytest.mark.parametrize("bad", [0, -1, math.inf, math.nan])
def test_a_bad_static_scale_is_refused_by_expert(bad, device):
    weights = uneven(3, 16, 32).to(device)
    with pytest.raises(ValueError, match=r"tensor_scale is .* for expert 1"):
        mf.quantize(weights, "nvfp4", tensor_scale=torch.tensor([1, bad, 1]))


@pytest.mark.parametrize(
    ("shape", "format", "options", "words"),
    [
        ((4, 64), "fp7", {}, "format is 'fp7'.*mxfp4"),
        ((64,), "mxfp4", {}, r"shape \[64\]"),
        ((4, 48), "mxfp4", {}, "multiple of 32"),
        ((4, 24), "fp8_block", {}, "multiple of 16"),
        ((4, 320), "int4", {"group_size": 128}, "multiple of 128"),
        ((4, 96), "int4", {"group_size": 48}, "group_size is 48"),
        ((4, 64), "mxint4", {"group_size": 64}, "group_size is 64"),
        ((4, 64), "mxfp4", {"tensor_scale": 1.0}, "tensor_scale was given"),
        ((3, 4, 64), "nvfp4", {"tensor_scale": torch.ones(2)}, "tensor_scale has 2 values"),
    ],
)
def test_bad_requests_are_refused(shape, format, options, words):
    with pytest.raises(ValueError, match=words):
        mf.quantize(torch.ones(shape), format, **options)


def test_bad_types_are_refused():
    with pytest.raises(TypeError, match="dtype int32"):
        mf.quantize(torch.ones(4, 64).int(), "mxfp4")
    with pytest.raises(ValueError, match="act_format is 'mxint4'"):
        mf.quantize_activations(torch.ones(4, 64), "mxint4")
    with pytest.raises(ValueError, match="auto"):
        mf.quantize_activations(torch.ones(4, 64), "auto")
    with pytest.raises(TypeError, match="scale"):
        mf.QuantizedTensor("fp8_channel", torch.ones(4, 64).to(FP8), 1.0)


@pytest.mark.parametrize(
    ("format", "change", "error", "words"),
    [
        ("mxfp4", {"scale": None}, ValueError, "scale is missing"),
        ("mxfp4", {"scale": torch.ones(2, 4, 4).to(FP8)}, TypeError, "scale has dtype float8_e4m3"),
        ("mxfp4", {"scale": torch.ones(2, 4, 8).byte()}, ValueError, r"expected \[2, 4, 4\]"),
        ("mxfp4", {"tensor_scale": torch.ones(2)}, ValueError, "tensor_scale was given"),
        ("mxfp4", {"block_offset": (0, 16)}, ValueError, "block_offset"),
        ("nvfp4", {"tensor_scale": None}, ValueError, "tensor_scale is missing"),
        ("nvfp4", {"tensor_scale": torch.ones(3)}, ValueError, r"tensor_scale has shape \[3\]"),
        ("mxint4", {"zero_point": torch.ones(2, 4, 4).char()}, ValueError, "zero_point was given"),
        ("int4", {"zero_point": torch.ones(2, 4, 1).byte()}, TypeError, "zero_point has dtype"),
        ("int4", {"scale": torch.ones(2, 4, 8)}, ValueError, "32, 64 or 128"),
        ("fp8_block", {"data": torch.ones(2, 4, 128)}, TypeError, "data has dtype float32"),
        ("fp8_block", {"block_offset": (0, 64)}, ValueError, r"expected \[2, 1, 2\]"),
        ("fp8_block", {"block_offset": (128, 0)}, ValueError, "block_offset"),
    ],
)
def test_parts_that_do_not_fit_are_refused(format, change, error, words):
    with pytest.raises(error, match=words):
        replace(mf.quantize(torch.ones(2, 4, 128), format), **change).dequantize()
