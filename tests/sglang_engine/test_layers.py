"""SGLang's own layer class and weight loader, without an engine around them."""

import gc
import weakref
from dataclasses import replace

import deep_ep
import pytest
import torch
from sglang.srt.layers import activation as theirs
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe as triton_runner
from sglang.srt.layers.moe.token_dispatcher import (
    DeepEPLLDispatchOutput,
    DeepEPNormalDispatchOutput,
    StandardDispatchOutput,
)
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.awq.awq import AWQCPUConfig
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.mxfp4 import Mxfp4Config
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_parallel

from checkpoint_tools import relative_error
from dialects import DIALECTS
from engine_tools import LIMIT
from moefuse.integrations._engines._settings import read_settings
from moefuse.integrations._sglang import _method, check_version
from sglang_engine import DEVICE
from sglang_engine.engine import FP8_LIMIT

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 5, 2, 256, 128, 24
F = torch.nn.functional
silu_and_mul = lambda z: F.silu(z.chunk(2, -1)[0]) * z.chunk(2, -1)[1]  # noqa: E731


@pytest.fixture(autouse=True)
def one_rank():
    load_plugins()
    torch.manual_seed(0)
    ranks = {"moe_ep_size": 1, "moe_ep_rank": 0, "moe_tp_size": 1, "moe_tp_rank": 0}
    with get_context().override_server_args(), get_parallel().override(**ranks):
        yield


def build(cls=FusedMoE, width=WIDTH, **options):
    with torch.device(DEVICE):
        options = {"params_dtype": torch.bfloat16, "prefix": "experts"} | options
        return cls(EXPERTS, HIDDEN, width, layer_id=0, top_k=TOP_K, **options)


def write_plain(shape, deviation):
    weight = (deviation * torch.randn(shape)).bfloat16()
    return weight.float(), {"weight": weight}


def load(layer, dialect="bf16", roles=None):
    """Gives the layer random weights through its loader, and returns their values as W1 and W2."""
    shards = ["w1", "w3", "w2"] if layer.moe_runner_config.is_gated else ["w1", "w2"]
    values = {shard: [] for shard in shards}
    for expert in range(EXPERTS):
        for shard in shards:
            name, shape = ("w2", (HIDDEN, WIDTH)) if shard == "w2" else ("w13", (WIDTH, HIDDEN))
            matrix, stored = (DIALECTS[dialect].write or write_plain)(shape, torch.tensor(0.2))
            values[shard].append(matrix.float())
            for role, part in stored.items():
                key = f"{name}_{(roles or {}).get(role, role)}"
                parameter = getattr(layer, key)
                parameter.weight_loader(parameter, part, key, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    *w1, w2 = (torch.stack(each).to(DEVICE) for each in values.values())
    return torch.cat(w1, dim=1), w2


def inputs():
    x = torch.randn(TOKENS, HIDDEN, device=DEVICE).bfloat16()
    weights, ids = torch.rand(TOKENS, EXPERTS, device=DEVICE).topk(TOP_K)
    ids[3] = ids[5, 1] = -1  # As SGLang marks padding, and other ranks' experts.
    return x, weights, ids


def expected_sum(matrices, x, weights, ids, activate=silu_and_mul, on_input=False):
    w1, w2 = matrices
    before, after = (weights, 1) if on_input else (torch.ones_like(weights), weights)
    h = activate(torch.einsum("tknh,th,tk->tkn", w1[ids], x.float(), before))
    return torch.einsum("tkhi,tki,tk->th", w2[ids], h, after * (ids >= 0).float())


def run(layer, x, weights, ids):
    sent = StandardDispatchOutput(x, None, StandardTopKOutput(weights, ids.int(), None))
    return layer.run_moe_core(sent).hidden_states


def assert_right(layer, matrices, scale=1, **maths):
    given = inputs()
    actual = run(layer, *given)
    assert actual.dtype == torch.bfloat16
    assert relative_error(actual, scale * expected_sum(matrices, *given, **maths)) < LIMIT


OAI = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 3.0}


def clamped(z):
    gate, up = z.chunk(2, -1)
    return F.silu(gate.clamp(max=2)) * up.clamp(-2, 2)


@pytest.mark.parametrize(
    ("options", "activate"),
    [
        ({"swiglu_limit": 2.0}, clamped),
        ({"gemm1_clamp_limit": 2.0}, lambda z: triton_runner._swiglu_silu_clamp_mul(z, 2.0)),
        (OAI, lambda z: triton_runner.swiglu_gpt_oss_sigmoid_alpha(z, 1.702, 3.0)),
        (
            OAI | {"gemm1_beta": 1.0, "gate_up_interleaved": False},
            lambda z: triton_runner.swiglu_no_interleaved_with_alpha_and_limit(z, 1.702, 3.0),
        ),
        ({"activation": "gelu"}, lambda z: theirs.GeluAndMul("none").forward_native(z)),
        ({"activation": "gelu_tanh"}, lambda z: theirs.GeluAndMul("tanh").forward_native(z)),
        (
            {"activation": "situ", "gemm1_alpha": 2.0, "gemm1_clamp_limit": 5.0},
            lambda z: theirs.SituAndMul(2.0, 5.0).forward_native(z),
        ),
        (
            {"activation": "situ", "gemm1_clamp_limit": 5.0},
            lambda z: theirs.SituAndMul(4.0, 5.0).forward_native(z),
        ),
        ({"is_gated": False}, F.silu),
        ({"is_gated": False, "activation": "gelu"}, F.gelu),
        ({"is_gated": False, "activation": "relu2"}, lambda z: z.relu().square()),
        (
            {"is_gated": False, "activation": "relu2", "gemm1_clamp_limit": 2.0},
            lambda z: (2 * torch.tanh(z / 2)).relu().square(),
        ),
    ],
)
def test_an_activation_means_what_it_does_in_sglang(options, activate):
    layer = build(**options)
    assert_right(layer, load(layer), activate=activate)


def test_the_experts_apply_the_scaling_factor():
    layer = build(routed_scaling_factor=2.5)
    assert not layer.should_fuse_routed_scaling_factor_in_topk
    assert_right(layer, load(layer), scale=2.5)


def test_routing_weights_may_apply_to_the_input():
    layer = build(apply_router_weight_on_input=True)
    assert_right(layer, load(layer), on_input=True)


def fp8_config(**settings):
    return Fp8Config(is_checkpoint_fp8_serialized=True, **settings)


@pytest.mark.parametrize(
    ("dialect", "make", "dtype"),
    [
        ("v4-fp4", lambda: fp8_config(weight_block_size=[128, 128], is_fp4_experts=True), None),
        ("m3-mxfp8", lambda: fp8_config(weight_block_size=[1, 32], use_mxfp8=True), None),
        ("awq", lambda: AWQCPUConfig(4, 128, True), torch.float16),
    ],
)
def test_a_format_that_no_small_model_reaches_is_right(dialect, make, dtype):
    layer = build(quant_config=make(), params_dtype=dtype or torch.bfloat16)
    assert_right(layer, load(layer, dialect, {"scale": "weight_scale_inv"}))
    assert layer.quant_method.experts.plan(1, TOP_K).w1_format == DIALECTS[dialect].runs_as


@pytest.fixture
def fp8_layer(monkeypatch):
    """With the activations that it has on a GPU."""
    settings = replace(read_settings(), act_format="fp8_block")
    monkeypatch.setattr(_method, "read_settings", lambda: settings)
    layer = build(quant_config=fp8_config(weight_block_size=[128, 128]))
    return layer, load(layer, "fp8-block")


@pytest.mark.parametrize("tokens", [0, TOKENS])
def test_deepep_may_send_fp8(fp8_layer, tokens):
    layer, matrices = fp8_layer
    x, weights, ids = (each[:tokens] for each in inputs())
    sent = DeepEPNormalDispatchOutput(*deep_ep.to_fp8(x), ids, weights, [])
    actual = layer.run_moe_core(sent).hidden_states
    assert (actual.shape, actual.dtype) == (x.shape, torch.bfloat16)
    assert not tokens or relative_error(actual, expected_sum(matrices, x, weights, ids)) < FP8_LIMIT


def test_deepep_may_send_batches_of_fp8(fp8_layer):
    layer, (w1, w2) = fp8_layer
    counts = torch.tensor([0, 8, 3, 1, 5], dtype=torch.int32, device=DEVICE)
    busy = torch.arange(8, device=DEVICE) < counts[:, None]
    x = torch.where(busy[..., None], torch.randn(EXPERTS, 8, HIDDEN, device=DEVICE), torch.nan)
    sent = DeepEPLLDispatchOutput(*deep_ep.to_fp8(x), None, None, counts, 3)
    actual = layer.run_moe_core(sent).hidden_states
    assert relative_error(actual[busy], (silu_and_mul(x @ w1.mT) @ w2.mT)[busy]) < FP8_LIMIT


@pytest.mark.parametrize("dialect", ["bf16", "v4-fp4"])
def test_the_rows_are_the_only_copy_and_the_experts_move_with_them(dialect):
    config = fp8_config(weight_block_size=[128, 128], is_fp4_experts=True)
    layer = build(quant_config=None if dialect == "bf16" else config)
    size = sum(each.nbytes for each in layer.parameters())
    memory = [weakref.ref(each.untyped_storage()) for each in layer.parameters()]
    w1, w2 = load(layer, dialect, {"scale": "weight_scale_inv"})
    gc.collect()
    assert not any(each() is not None for each in memory)
    assert sum(each.untyped_storage().nbytes() for each in layer.parameters()) < 1.05 * size

    for rows in layer.parameters():  # As a model's get_moe_weights finds them.
        if len(rows) == EXPERTS:
            rows.data.copy_(rows.roll(1, 0))
    assert_right(layer, (w1.roll(1, 0), w2.roll(1, 0)))


class OwnExperts(FusedMoE):
    pass


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: build(OwnExperts), "OwnExperts"),
        (lambda: build(no_combine=True), "experts whose outputs are not summed"),
        (lambda: build(activation="relu2"), "the gated activation relu2"),
        (lambda: build(activation="situ"), "the gated activation situ"),
        (lambda: build(activation="gelu", swiglu_limit=1.0), "the gated .*swiglu_limit"),
        (lambda: build(quant_config=Fp8Config()), "experts that SGLang quantises as it loads"),
        (lambda: build(quant_config=fp8_config(weight_block_size=[64, 64])), "experts whose FP8"),
    ],
)
def test_a_layer_that_is_not_supported_is_refused(make, cause):
    with pytest.raises(NotImplementedError, match=f"^experts: .* does not support {cause}"):
        make()


@pytest.mark.parametrize(
    ("make", "width", "group"),
    [
        (lambda: Mxfp4Config(is_checkpoint_mxfp4_serialized=True), 160, 32),
        (lambda: AWQCPUConfig(4, 128, True), 384, 128),
        (lambda: fp8_config(weight_block_size=[1, 32], use_mxfp8=True), 160, 32),
    ],
)
def test_ranks_that_would_cut_a_group_are_refused(make, width, group):
    with (
        get_parallel().override(moe_tp_size=2, tp_size=2, attn_tp_size=2),
        pytest.raises(NotImplementedError, match=f"inside a group of {group}, .*--ep-size"),
    ):
        build(width=width, quant_config=make())


def test_adaptive_activations_need_four_bit_experts(monkeypatch):
    monkeypatch.setenv("MOEFUSE_ACT_FORMAT", "adaptive")
    with pytest.raises(NotImplementedError, match=r"^experts: .*bf16.*MOEFUSE_ACT_FORMAT"):
        load(build())
    left_out = build(quant_config=fp8_config(ignored_layers=["experts"]))
    assert_right(left_out, load(left_out))


def test_another_series_is_refused_and_another_patch_release_warns():
    with pytest.raises(NotImplementedError, match=r"does not support SGLang 1\.1\.0"):
        check_version("1.1.0")
    with pytest.warns(UserWarning, match=r"not with 1\.0\.2"):
        check_version("1.0.2")
