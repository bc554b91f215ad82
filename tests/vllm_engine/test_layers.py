"""vLLM's own layer class and weight loader, without an engine around them."""

import pytest
import torch
import vllm
from vllm.model_executor.layers import activation as theirs
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, RoutedExperts
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.quantization.fp8 import Fp8Config

import moefuse as mf
from checkpoint_tools import random_fp8_draft, relative_error
from moefuse.integrations._vllm import register
from vllm_engine.engine import LIMIT

EXPERTS, TOP_K, HIDDEN, WIDTH, TOKENS = 7, 2, 64, 96, 24
pytestmark = pytest.mark.usefixtures("config")


def build(**options):
    runner = FusedMoEFactory(
        EXPERTS, TOP_K, HIDDEN, WIDTH, params_dtype=torch.bfloat16, prefix="experts", **options
    )
    return runner.routed_experts


def load(layer):
    """Gives the layer random weights through its loader, and returns their values as W1 and W2."""
    shards = ["w1", "w3", "w2"] if layer.moe_config.is_act_and_mul else ["w1", "w2"]
    values = {shard: [] for shard in shards}
    for expert in range(EXPERTS):
        for shard in shards:
            name, shape = ("w2", (HIDDEN, WIDTH)) if shard == "w2" else ("w13", (WIDTH, HIDDEN))
            weight = (torch.randn(shape) / 2).to(layer.w2_weight.dtype)
            parts = {f"{name}_weight": weight}
            scale = 1.0
            if weight.dtype == torch.float8_e4m3fn:
                parts[f"{name}_weight_scale"] = scale = 0.5 + torch.rand(())
            for key, part in parts.items():
                layer.weight_loader(getattr(layer, key), part, key, shard, expert)
            values[shard].append(weight.float() * scale)
    layer.quant_method.process_weights_after_loading(layer)
    *w1, w2 = map(torch.stack, values.values())
    return torch.cat(w1, dim=1), w2


def assert_right(layer, activate=theirs.SiluAndMul.forward_native):
    w1, w2 = load(layer)
    x = torch.randn(TOKENS, HIDDEN).bfloat16()
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(TOP_K)
    ids[3] = ids[5, 1] = -1  # As vLLM marks padding.
    h = activate(torch.einsum("tknh,th->tkn", w1[ids], x.float()))
    expected = torch.einsum("tkhi,tki,tk->th", w2[ids], h, weights * (ids >= 0))
    actual = layer.forward_modular(x, weights, ids.int())
    assert actual.dtype == x.dtype
    assert relative_error(actual, expected) < LIMIT


@pytest.mark.parametrize(
    ("name", "constants", "make"),
    [
        ("silu", {"swiglu_limit": 2.0}, lambda: theirs.SiluAndMulWithClamp(2.0)),
        ("gelu", {}, theirs.GeluAndMul),
        ("gelu_tanh", {}, lambda: theirs.GeluAndMul("tanh")),
        ("swigluoai", {}, theirs.SwigluOAIAndMul),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 3.0, "swiglu_alpha": 1.5, "swiglu_beta": 0.5},
            lambda: theirs.SiluAndMulWithClamp(3.0, 1.5, 0.5),
        ),
        ("swiglustep", {}, theirs.SwigluStepAndMul),
        ("swiglustep", {"swiglu_limit": 2.0}, lambda: theirs.SwigluStepAndMul(2.0)),
        (
            "situ",
            {"activation_situ_beta": 2.0, "activation_situ_linear_beta": 5.0},
            lambda: theirs.SituAndMul(2.0, 5.0),
        ),
    ],
)
def test_a_gated_activation_means_what_it_does_in_vllm(name, constants, make):
    assert_right(build(activation=name, **constants), make().forward_native)


@pytest.mark.parametrize(
    ("name", "activate"),
    [
        ("silu_no_mul", torch.nn.functional.silu),
        ("gelu_no_mul", torch.nn.functional.gelu),
        ("relu2_no_mul", lambda x: x.relu().square()),
    ],
)
def test_a_non_gated_activation_is_right(non_gated_experts, name, activate):
    assert_right(build(activation=name, ckpt_names=("up_proj", "down_proj", None)), activate)


def test_fp8_per_tensor_keeps_the_scales_of_gate_and_up_apart():
    assert_right(build(quant_config=Fp8Config(is_checkpoint_fp8_serialized=True)))


@pytest.mark.parametrize("ranks", [2, 4])
def test_fp8_shards_may_begin_inside_a_scale_block(monkeypatch, tmp_path, ranks):
    draft = random_fp8_draft(hidden=256, intermediate=384, experts=2)
    x = torch.randn(TOKENS, 256).bfloat16()
    weights, ids = torch.rand(TOKENS, 2).topk(2)
    shards = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    total = torch.zeros(x.shape)
    for rank in range(ranks):
        monkeypatch.setattr(moe_config, "get_tensor_model_parallel_rank", lambda rank=rank: rank)
        blocks = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
        options = {"quant_config": blocks, "tp_size": ranks, "prefix": f"rank{rank}"}
        layer = FusedMoEFactory(2, 2, 256, 384, **options).routed_experts
        for name, tensor in draft.tensors.items():
            if ".experts." in name:
                expert, projection, role = name.split(".")[-3:]
                key = f"w2_{role}" if projection == "down_proj" else f"w13_{role}"
                parameter = getattr(layer, key)
                layer.weight_loader(parameter, tensor, key, shards[projection], int(expert))
        layer.quant_method.process_weights_after_loading(layer)
        total += layer.forward_modular(x, weights, ids.int())
    whole = mf.load_block(draft.save(tmp_path), layer=0, device="cpu").experts
    assert relative_error(total, whole(x, mf.Routes(ids, weights))) < LIMIT


@pytest.mark.parametrize("flag", ["true", "false"])
@pytest.mark.parametrize(("length", "passes"), [(10, [10, 10, 4]), (TOKENS, [TOKENS])])
def test_slicing_and_chunking_are_independent(monkeypatch, flag, length, passes):
    monkeypatch.setenv("VLLM_SUPPORT_MOE_CHUNK", flag)
    monkeypatch.setenv("PT_HPU_MOE_CHUNK", "64,128")
    monkeypatch.setenv("PT_HPU_MOE_TOKEN_BOUNDARY", "16,32")
    monkeypatch.setenv("VLLM_MOE_SLICE_LENGTH", str(length))
    layer = build()
    assert_right(layer)
    (served,) = layer.quant_method.layers
    plan = served.plan(TOKENS, TOP_K)
    assert [each.tokens for each in plan.passes] == passes
    assert plan.chunk_size == (128 if flag == "true" else None)  # By the batch, not the slice.
    assert served.num_experts == EXPERTS


@pytest.mark.parametrize(
    ("name", "value", "sizes"),
    [("MAX_EXPERTS_PER_SLICE", "3", [4, 3]), ("VLLM_MOE_N_SLICE", "3", [3, 2, 2])],
)
def test_expert_slices_drop_no_expert(monkeypatch, name, value, sizes):
    monkeypatch.setenv(name, value)
    layer = build()
    assert_right(layer)
    assert [each.local_experts for each in layer.quant_method.layers] == sizes


@pytest.mark.parametrize("name", ["relu2", "situ"])
def test_an_activation_that_moefuse_lacks_is_refused(name):
    with pytest.raises(NotImplementedError, match=f"does not support the activation {name}"):
        build(activation=name)


@pytest.mark.parametrize("format", ["bf16", "fp8_tensor"])
def test_adaptive_activations_need_four_bit_experts(monkeypatch, format):
    monkeypatch.setenv("MOEFUSE_ACT_FORMAT", "adaptive")
    fp8 = Fp8Config(is_checkpoint_fp8_serialized=True)
    with pytest.raises(NotImplementedError, match=f"^experts: .*{format}.*MOEFUSE_ACT_FORMAT"):
        build(quant_config=None if format == "bf16" else fp8)


def test_a_layer_that_was_left_unquantised_keeps_bf16_activations(monkeypatch):
    monkeypatch.setenv("MOEFUSE_ACT_FORMAT", "adaptive")
    config = Fp8Config(is_checkpoint_fp8_serialized=True, ignored_layers=["experts"])
    assert_right(layer := build(quant_config=config))
    assert layer.quant_method.layers[0].act_format == "bf16"


def test_offloading_by_copies_is_refused(config, monkeypatch):
    config.offload_config.uva.cpu_offload_gb = 1
    monkeypatch.setenv("VLLM_WEIGHT_OFFLOADING_DISABLE_UVA", "1")
    with pytest.raises(NotImplementedError, match="DISABLE_UVA; leave it out, or unset"):
        build()


def test_experts_in_host_memory_need_a_gpu(monkeypatch):
    monkeypatch.setenv("MOEFUSE_EXPERT_MEMORY", "16GB")
    with pytest.raises(NotImplementedError, match="MOEFUSE_EXPERT_MEMORY with no GPU"):
        build()


def test_the_check_of_a_newer_release_passes_this_one_and_names_a_change(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    with pytest.warns(RuntimeWarning, match="this is 0.99.0; the interfaces .* look unchanged"):
        register()
    monkeypatch.setattr(RoutedExperts, "get_expert_weights", lambda self, kind: [])
    monkeypatch.delattr(moe_config.FusedMoEConfig, "swiglu_limit")
    message = r"get_expert_weights now takes \(self, kind\); FusedMoEConfig.swiglu_limit is gone"
    with pytest.raises(RuntimeError, match=message):
        register()


def test_a_model_that_chooses_its_own_method_is_refused():
    class OwnExperts(RoutedExperts):
        def _get_quant_method(self, *arguments):
            return super()._get_quant_method(*arguments)

    with pytest.raises(NotImplementedError, match="does not support OwnExperts"):
        build(routed_experts_cls=OwnExperts)
