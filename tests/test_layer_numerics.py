"""Scales, exact decoding, and the precision of sums."""

import math
from dataclasses import replace

import pytest
import torch

import moefuse as mf
from layers import (
    PAIRS,
    QUANTIZED_PAIRS,
    Random,
    check_every_tactic,
    check_layer,
    random_input,
    random_layer,
    run_poisoned,
    same_bits,
)
from moefuse._plain import decode
from oracle import Expected


@pytest.mark.parametrize("pair", QUANTIZED_PAIRS, ids="-".join)
def test_zero_tokens_blocks_and_experts_contribute_exactly_zero(backend, pair):
    plain = random_layer(backend, intermediate=256)
    plain["w1"][3] = plain["w2"][2] = 0
    plain["w1"][0, :128] = plain["w2"][1, :128, :128] = 0
    arguments = random_layer(backend, *pair)
    arguments |= {name: mf.quantize(plain[name], pair[0]) for name in ("w1", "w2")}
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 40)
    x[0] = x[1, :128] = 0
    routes.ids[:4] = torch.tensor([[0, 1], [0, 1], [2, 3], [1, 0]])
    check_every_tactic(layer, arguments, x, routes)
    assert not layer(x, routes)[[0, 2]].any()


@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
def test_values_past_a_static_scale_saturate(backend, format):
    check_layer(random_layer(backend, format, format, x_scale=2**-13, h_scale=2**-17))


@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
@pytest.mark.parametrize("bad", [0.0, -1.0, math.inf, math.nan, None])
def test_a_bad_static_scale_is_refused(backend, format, bad):
    arguments = random_layer(backend, format, format)
    for name in ("x_scale", "h_scale"):
        with pytest.raises(ValueError, match=f"^{name} is"):
            mf.MoE(**arguments | {name: bad})
    for name in ("w1", "w2"):
        scales = None
        if bad is not None:
            scales = arguments[name].tensor_scale.clone()
            scales[2] = bad
        cause = "is missing" if bad is None else "is .* for expert 2"
        with pytest.raises(ValueError, match=f"{name}.tensor_scale {cause}"):
            mf.MoE(**arguments | {name: replace(arguments[name], tensor_scale=scales)})


@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
@pytest.mark.parametrize("quantized", [False, True])
def test_gate_and_up_keep_their_own_tensor_scales(backend, format, quantized):
    arguments = random_layer(backend, format, format if quantized else "bf16", paired=True)
    gate, up = arguments["w1"]
    up.tensor_scale.copy_(gate.tensor_scale)
    gate.tensor_scale[0::2] /= 10
    up.tensor_scale[1::2] /= 10
    layer = mf.MoE(**arguments)
    for tokens in [3, 70]:
        check_every_tactic(layer, arguments, *random_input(layer, tokens))


def test_the_tensor_scale_is_applied_before_any_narrowing(backend):
    """Without it, these sums would be far beyond FP16, which is the output's type."""
    arguments = random_layer(backend, hidden=1024)
    for name in ("w1", "w2"):
        arguments[name] = mf.quantize(arguments[name].clamp(-0.1, 0.1) * 10, "nvfp4")
    assert arguments["w1"].tensor_scale.tolist() == pytest.approx([1 / 2688] * 4, rel=0.01)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 9)
    Expected(arguments, x, routes).check(layer(x.half(), routes))


def every_code(case, device):
    """Weights [1, 256, 256] that hold every byte in every position, under many scales."""
    index = torch.arange(256, device=device)
    bytes_ = ((index[:, None] + index) % 256).to(torch.uint8)[None]
    fp8 = torch.where(bytes_ % 128 == 127, 0, bytes_).view(torch.float8_e4m3fn)  # Without NaN.
    nibbles = bytes_[..., :128]
    one = torch.ones(1, device=device)

    def counting(first, last, columns):
        steps = torch.arange(256 * columns, device=device).view(1, 256, columns)
        return (first + steps % (last - first + 1)).to(torch.uint8)

    powers = torch.exp2(counting(0, 40, 8) - 20.0).bfloat16()
    zero_point = counting(0, 14, 8).to(torch.int8) - 8
    return {
        "mxfp4": lambda: mf.QuantizedTensor("mxfp4", nibbles, counting(100, 135, 8)),
        "mxfp4-tiny": lambda: mf.QuantizedTensor("mxfp4", nibbles, counting(2, 128, 8)),
        "mxfp4-huge": lambda: mf.QuantizedTensor("mxfp4", nibbles, counting(152, 252, 8)),
        "mxfp4-extreme": lambda: mf.QuantizedTensor("mxfp4", nibbles, counting(2, 252, 8)),
        "mxfp8": lambda: mf.QuantizedTensor("mxfp8", fp8, counting(10, 246, 8)),
        "nvfp4": lambda: mf.QuantizedTensor(
            "nvfp4", nibbles, counting(0, 126, 16).view(torch.float8_e4m3fn), tensor_scale=one / 64
        ),
        "mxint4": lambda: mf.QuantizedTensor("mxint4", nibbles, powers),
        "int4": lambda: mf.QuantizedTensor("int4", nibbles, powers, zero_point=zero_point),
        "fp8_tensor": lambda: mf.QuantizedTensor("fp8_tensor", fp8, tensor_scale=one / 64),
    }[case]()


@pytest.mark.parametrize(
    "case",
    [
        "mxfp4",
        "mxfp4-tiny",
        "mxfp4-huge",
        "mxfp4-extreme",
        "mxfp8",
        "nvfp4",
        "mxint4",
        "int4",
        "fp8_tensor",
    ],
)
@pytest.mark.parametrize("position", ["w1", "w2"])
def test_every_code_decodes_exactly(backend, case, position):
    weights = every_code(case, backend.device)
    eye = torch.eye(256, dtype=torch.bfloat16, device=backend.device)
    matrices = {"w1": eye[None], "w2": eye[None], position: weights}
    options = {"activation": "identity", "act_format": "bf16", "backend": backend.name}
    if case == "mxfp4-extreme" and backend.device.type == "cuda":
        # Beyond the GPU's documented limit: refused, and a layer that is offered it stays whole.
        refusal = rf"{position}.scale of expert 0 spans more than 2\^100"
        with pytest.raises(NotImplementedError, match=refusal):
            mf.MoE(**matrices, **options)
        usual = every_code("mxfp4", backend.device)
        layer = mf.MoE(**matrices | {position: usual}, **options)
        with pytest.raises(NotImplementedError, match=refusal):
            layer.load_weights(**matrices)
        weights = usual
    else:
        layer = mf.MoE(**matrices, **options)
    ones = torch.ones(256, 1, device=backend.device)
    routes = mf.Routes(0 * ones.int(), ones)
    expected = decode(weights, 0).T
    for tactic in layer.tactics(256, 1):
        layer.force_tactic(tactic)
        assert torch.equal(layer(eye, routes).double(), expected), tactic


def test_typed_and_plain_bytes_are_the_same_weights(backend):
    arguments = random_layer(backend, "mxfp4")
    typed = {
        name: mf.QuantizedTensor(
            "mxfp4",
            arguments[name].data.view(torch.float4_e2m1fn_x2),
            arguments[name].scale.view(torch.float8_e8m0fnu),
        )
        for name in ("w1", "w2")
    }
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 9)
    assert same_bits(mf.MoE(**arguments | typed)(x, routes), layer(x, routes))
    misread = replace(arguments["w2"], scale=arguments["w2"].scale.view(torch.float8_e4m3fn))
    with pytest.raises(TypeError, match=r"w2\.scale has dtype float8_e4m3fn"):
        mf.MoE(**arguments | {"w2": misread})


def test_slots_are_summed_in_fp32_and_rounded_once(backend):
    eye = torch.eye(16, dtype=torch.bfloat16, device=backend.device).repeat(8, 1, 1)
    layer = mf.MoE(eye, eye, activation="identity", backend=backend.name)
    weights = torch.tensor([[256.0, 1, 1, 1, 1, 1, 1, 0]], device=backend.device)
    routes = mf.Routes(torch.arange(8, device=backend.device)[None], weights)
    assert (layer(torch.ones_like(eye[0, :1]), routes) == 262).all()


@pytest.mark.parametrize(
    "pair", [pair for pair in PAIRS if all("fp8_" in each for each in pair)], ids="-".join
)
def test_long_fp8_sums_are_promoted_to_fp32(backend, pair):
    """Terms of one sign show an accumulator that truncates, and signed terms would hide it."""
    random = Random(backend.device, 0)
    arguments = random_layer(backend, *pair, activation="identity") | {
        "w1": mf.quantize(random.uniform(1, 128, 7168) * random.around(1e-3, 128, 1), pair[0]),
        "w2": mf.quantize(random.uniform(1, 7168, 128), pair[0]),
    }
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 40, 1)
    x = x.abs()
    expected = Expected(arguments, x, routes)
    for tactic in layer.tactics(40, 1):
        layer.force_tactic(tactic)
        assert expected.errors(run_poisoned(layer, x, routes)).relative.median() < 0.005, tactic
