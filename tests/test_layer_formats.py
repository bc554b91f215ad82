"""Every format, activation format, activation and tactic against the FP64 oracle."""

import pytest
import torch

import moefuse as mf
from layers import (
    FORMATS,
    INT4_FORMATS,
    PAIRS,
    QUANTIZED_PAIRS,
    SOME_PAIRS,
    Captured,
    check_every_tactic,
    check_layer,
    random_input,
    random_layer,
    run_poisoned,
    same_bits,
)
from moefuse._plain import ACT_FORMATS, ACTIVATIONS
from oracle import Expected


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_every_tactic(backend, pair):
    # The GPU splits only long dot products, and has its widest tiles only at many tokens.
    on_gpu = backend.device.type == "cuda"
    hidden, intermediate = (1280, 640) if on_gpu else (256, 256)
    arguments = random_layer(backend, *pair, experts=6, hidden=hidden, intermediate=intermediate)
    layer = mf.MoE(**arguments)
    for tokens in [1, 17, 129, 4097] if on_gpu else [1, 17, 129]:
        check_every_tactic(layer, arguments, *random_input(layer, tokens))


def test_every_tactic_on_a_long_batch(backend):
    arguments = random_layer(backend, "mxfp4", experts=3, hidden=64, intermediate=32)
    layer = mf.MoE(**arguments)
    check_every_tactic(layer, arguments, *random_input(layer, 4097))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_every_tactic_on_ragged_sizes_with_biases(backend, pair):
    arguments = random_layer(backend, *pair, experts=3, hidden=336, intermediate=144, bias=True)
    layer = mf.MoE(**arguments)
    for tokens in [5, 150]:
        check_every_tactic(layer, arguments, *random_input(layer, tokens))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_every_tactic_without_gating(backend, pair):
    arguments = random_layer(
        backend, *pair, experts=3, hidden=208, intermediate=272, activation="relu2", bias=True
    )
    layer = mf.MoE(**arguments)
    for tokens in [5, 150]:
        check_every_tactic(layer, arguments, *random_input(layer, tokens))


@pytest.mark.parametrize("format", INT4_FORMATS)
@pytest.mark.parametrize("scale_dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_int4_at_every_group_size(backend, format, scale_dtype):
    arguments = random_layer(backend, format, hidden=384, intermediate=256)
    for name in ("w1", "w2"):
        weights = arguments[name]
        scale = (weights.scale.float() * 1.003).to(scale_dtype)
        arguments[name] = mf.QuantizedTensor(
            "int4", weights.data, scale, zero_point=weights.zero_point
        )
    layer = mf.MoE(**arguments)
    for tokens in [1, 140]:
        check_every_tactic(layer, arguments, *random_input(layer, tokens))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_every_activation(backend, pair):
    for activation in ACTIVATIONS:
        arguments = random_layer(backend, *pair, experts=2, activation=activation)
        layer = mf.MoE(**arguments)
        for tokens in [3, 70]:
            x, routes = random_input(layer, tokens)
            mismatch = Expected(arguments, x, routes).mismatch(layer(x, routes))
            assert mismatch is None, f"{activation}: {mismatch}"


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
@pytest.mark.parametrize("order", ["up_first", "interleaved", "pair"])
def test_scales_and_biases_follow_their_rows(backend, pair, order):
    options = {"paired": True} if order == "pair" else {"gate_up": order}
    arguments = random_layer(backend, *pair, experts=2, intermediate=192, bias=True, **options)
    layer = mf.MoE(**arguments)
    for tokens in [3, 70]:
        check_every_tactic(layer, arguments, *random_input(layer, tokens))


@pytest.mark.parametrize(
    ("w1_format", "w2_format", "act_format"),
    [
        ("mxfp4", "bf16", "bf16"),
        ("bf16", "int4/32", "bf16"),
        ("nvfp4", "fp8_block", "bf16"),
        ("fp8_tensor", "fp8_channel", "fp8_token"),
        ("mxfp4", "mxfp8", "mxfp8"),
    ],
)
def test_w1_and_w2_may_differ_in_format(backend, w1_format, w2_format, act_format):
    arguments = random_layer(backend, w1_format, act_format, w2_format=w2_format)
    layer = mf.MoE(**arguments)
    for tokens in [3, 70]:
        check_every_tactic(layer, arguments, *random_input(layer, tokens))


@pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_the_result_has_the_dtype_and_shape_of_x(backend, pair, dtype):
    arguments = random_layer(backend, *pair)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 24)
    x = (x.float() * 1.001).to(dtype).view(2, 1, 3, 4, -1)
    got = layer(x, mf.Routes(*(part.view(2, 1, 3, 4, -1) for part in routes)))
    assert (got.dtype, got.shape) == (dtype, x.shape)
    Expected(arguments, x, routes).check(got)


@pytest.mark.parametrize("pair", QUANTIZED_PAIRS, ids="-".join)
def test_quantising_x_beforehand_changes_nothing(backend, pair):
    arguments = random_layer(backend, *pair, hidden=336, slice_tokens=16)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 37)
    codes = mf.quantize_activations(x, pair[1], tensor_scale=arguments.get("x_scale"))
    assert same_bits(run_poisoned(layer, codes, routes), layer(x, routes))


@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
def test_quantised_x_brings_its_own_multiplier(backend, format):
    arguments = random_layer(backend, format, format)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 9)
    own = 3 * arguments["x_scale"]
    out = torch.empty_like(x, dtype=torch.float32)
    layer(mf.quantize_activations(x, format, tensor_scale=own), routes, out=out)
    Expected(arguments | {"x_scale": own}, x, routes).check(out)


def test_the_support_query_and_the_layer_agree(backend):
    for format in FORMATS:
        for act_format in ACT_FORMATS:
            supported = (format, act_format) in PAIRS
            assert mf.is_supported(format.split("/")[0], act_format) == supported
            if not supported:
                with pytest.raises(NotImplementedError, match=f"act_format is {act_format}.*bf16"):
                    mf.MoE(**random_layer(backend, format, act_format, experts=1))


@pytest.mark.parametrize(
    ("format", "static", "with_fp8_cores"),
    [
        ("fp8_tensor", True, "fp8_tensor"),
        ("fp8_tensor", False, "fp8_token"),
        ("fp8_channel", False, "fp8_token"),
        ("fp8_block", False, "fp8_block"),
        ("nvfp4", True, "bf16"),
        *((format, False, "bf16") for format in ["bf16", "mxfp8", "mxfp4", "mxint4"]),
    ],
)
def test_auto_picks_fp8_only_where_it_is_fast(backend, format, static, with_fp8_cores):
    scales = {"x_scale": 0.0123, "h_scale": 0.077} if static else {}
    arguments = random_layer(backend, format, "auto", **scales)
    has_fp8_cores = backend.device.type == "cuda" and mf.devices()[1].compute_capability >= 89
    act_format = with_fp8_cores if has_fp8_cores else "bf16"
    layer = mf.MoE(**arguments)
    assert layer.act_format == layer.plan(1).act_format == act_format
    x, routes = random_input(layer, 9)
    Expected(arguments | {"act_format": act_format}, x, routes).check(layer(x, routes))


@pytest.mark.parametrize("format", FORMATS[1:-1])
def test_weights_from_the_quantiser(backend, format):
    arguments = random_layer(backend)
    check_layer(arguments | {name: mf.quantize(arguments[name], format) for name in ("w1", "w2")})


GPT_OSS = {
    "activation": mf.Activation("swiglu", alpha=1.702, beta=1.0, limit=7.0),
    "gate_up": "interleaved",
    "bias": True,
}
# Format pair, experts, hidden, intermediate, top_k, options.
FULL_SIZE = {
    "gpt-oss": (("mxfp4", "bf16"), 32, 2880, 2880, 4, GPT_OSS),
    "gpt-oss-mxfp8": (("mxfp4", "mxfp8"), 8, 2880, 2880, 4, GPT_OSS),
    "nemotron": (("nvfp4", "bf16"), 32, 2688, 1856, 6, {"activation": "relu2"}),
    "nemotron-bf16": (("bf16", "bf16"), 16, 2688, 1856, 6, {"activation": "relu2"}),
    "qwen3-coder-shard": (("bf16", "bf16"), 160, 6144, 160, 8, {}),
    "deepseek-shard": (("fp8_block", "fp8_block"), 64, 7168, 256, 8, {"shared_experts": 1}),
    "kimi-shard": (("mxint4", "bf16"), 48, 7168, 256, 8, {}),
    "mixtral-shard": (("fp8_tensor", "fp8_tensor"), 8, 4096, 3584, 2, {}),
}


@pytest.mark.parametrize("model", FULL_SIZE)
def test_full_size_layers(backend, model):
    pair, experts, hidden, intermediate, top_k, options = FULL_SIZE[model]
    on_gpu = backend.device.type == "cuda"
    if not on_gpu:
        experts, top_k = 2 + options.get("shared_experts", 0), 2
    arguments = random_layer(
        backend, *pair, experts=experts, hidden=hidden, intermediate=intermediate, **options
    )
    layer = mf.MoE(**arguments)
    for tokens in [1, 37, 700] if on_gpu else [3]:
        x, routes = random_input(layer, tokens, top_k)
        expected = Expected(arguments, x, routes)
        expected.check(run_poisoned(layer, x, routes))
        if on_gpu:
            expected.check(Captured(lambda: layer(x, routes)).replay())  # noqa: B023
