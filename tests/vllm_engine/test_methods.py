"""Each of vLLM's methods and routers, on its own layer class and weight loader."""

import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import auto_gptq, get_quantization_config, moe_wna16
from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptMxFp8Config
from vllm.model_executor.layers.quantization.online.requantization import (
    skip_checkpoint_backend_selection,
)
from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP

import moefuse as mf
from checkpoint_tools import Draft, relative_error
from moefuse.integrations._vllm._fusion import _translate_router
from vllm_engine import ON_GPU
from vllm_engine.engine import LIMIT, needs_gpu
from written import quantize, save_qwen

pytestmark = pytest.mark.usefixtures("config")


def load_rank(monkeypatch, draft, quant_config, sizes, rank=0, ranks=1):
    for module in (moe_config, moe_wna16):
        monkeypatch.setattr(module, "get_tensor_model_parallel_rank", lambda: rank)
    is_mixtral = draft.config["model_type"] == "mixtral"
    layer = FusedMoEFactory(
        *sizes,
        params_dtype=getattr(torch, draft.config["dtype"]),
        quant_config=quant_config,
        tp_size=ranks,
        prefix=f"model.layers.{rank}.mlp.experts",
        ckpt_names=("w1", "w2", "w3") if is_mixtral else ("gate_proj", "down_proj", "up_proj"),
    ).routed_experts
    names = (name for name in draft.tensors if ".experts." in name and "g_idx" not in name)
    list(layer.load_weights((name.split(".experts.")[1], draft.tensors[name]) for name in names))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def assert_ranks_add_up(monkeypatch, folder, ranks, method, draft=None, quant_config=None):
    """`draft` is the folder's checkpoint in another dialect."""
    whole, draft = mf.load_block(folder, layer=0, device="cpu").experts, draft or Draft.read(folder)
    if quant_config is None and (settings := draft.config.get("quantization_config")):
        quant_config = get_quantization_config(settings["quant_method"]).from_config(settings)
    sizes = (whole.num_experts, 2, whole.hidden_size, whole.intermediate_size)
    x = torch.randn(24, whole.hidden_size).bfloat16()
    weights, ids = torch.rand(24, whole.num_experts).topk(2)
    total = torch.zeros(x.shape)
    for rank in range(ranks):
        layer = load_rank(monkeypatch, draft, quant_config, sizes, rank, ranks)
        assert type(layer.quant_method).__name__ == method
        total += layer.forward_modular(x, weights, ids.int())
    assert relative_error(total, whole._without_shared()(x, mf.Routes(ids, weights))) < LIMIT


@pytest.mark.parametrize(
    ("name", "ranks", "method"),
    [
        ("mixtral-bf16", 4, "UnquantizedFusedMoEMethod"),  # 40 columns each
        ("glm4moe-ct-fp8-channel", 4, "CompressedTensorsW8A8Fp8MoEMethod"),
        ("qwen3moe-ct-fp8-block", 1, "CompressedTensorsW8A8Fp8MoEMethod"),  # A block and a half
        ("qwen3moe-ct-fp8-block", 3, "CompressedTensorsW8A8Fp8MoEMethod"),
        ("deepseekv3-fp8-block", 8, "Fp8MoEMethod"),  # One block: seven ranks hold nothing.
        ("qwen3moe-ct-nvfp4", 4, "CompressedTensorsW4A4Nvfp4MoEMethod"),
        ("kimik2-ct-int4-g32", 8, "CompressedTensorsWNA16MoEMethod"),
        ("qwen2moe-ct-int4-asym", 2, "CompressedTensorsWNA16MoEMethod"),
        ("qwen3moe-awq", 1, "AutoAWQMoEMethod"),
        ("qwen3moe-awq", 2, "MoeWNA16Method"),
        ("qwen3moe-awq", 8, "MoeWNA16Method"),
        ("mixtral-gptq", 3, "AutoGPTQMoEMethod"),
        ("mixtral-gptq", 2, "MoeWNA16Method"),
        ("mixtral-gptq", 4, "MoeWNA16Method"),
    ],
)
def test_ranks_add_up_wherever_they_cut(vectors, monkeypatch, name, ranks, method):
    monkeypatch.setattr(AutoAWQConfig, "get_min_capability", lambda: -1)  # A CPU's.
    assert_ranks_add_up(monkeypatch, vectors / "checkpoints" / name, ranks, method)


def test_ranks_add_up_where_deepseeks_dialect_has_a_partial_block(vectors, monkeypatch):
    folder = vectors / "checkpoints" / "qwen3moe-ct-fp8-block"
    draft, config = Draft.read(folder), Fp8Config(True, weight_block_size=[128, 128])
    draft.rename(lambda name: name.replace("weight_scale", "weight_scale_inv"))
    assert_ranks_add_up(monkeypatch, folder, 2, "Fp8MoEMethod", draft, config)


def test_biases_are_cut_where_their_weights_are(config, vectors, monkeypatch):
    draft = Draft.read(vectors / "checkpoints" / "mixtral-gptq")
    for name, scales in list(draft.tensors.items()):
        if ".experts." in name and name.endswith(".scales"):
            draft.tensors[name.replace("scales", "bias")] = torch.randn_like(scales[0])
    monkeypatch.setattr(auto_gptq, "check_moe_marlin_supports_layer", lambda *_, **__: True)
    quant_config = auto_gptq.AutoGPTQConfig.from_config(draft.config["quantization_config"])
    call = (torch.randn(5, 128).bfloat16(), *torch.rand(5, 4).topk(2))

    def output(ranks):
        config.compilation_config.static_forward_context.clear()
        load = partial(load_rank, monkeypatch, draft, quant_config, (4, 2, 128, 192), ranks=ranks)
        return sum(load(rank).forward_modular(*call).float() for rank in range(ranks))

    assert relative_error(output(2), output(1)) < LIMIT


def test_a_tensor_of_another_width_is_not_cut_to_fit(vectors, monkeypatch):
    draft = Draft.read(vectors / "checkpoints" / "deepseekv3-fp8-block")
    config = Fp8Config(True, weight_block_size=[128, 128])
    with pytest.raises(ValueError, match="a width of 256 needs"):
        load_rank(monkeypatch, draft, config, (16, 2, 256, 256), ranks=16)


def test_ranks_that_would_cut_gpt_osss_groups_are_refused():
    options = {"quant_config": Fp8Config(True, weight_block_size=[128, 128]), "tp_size": 8}
    with pytest.raises(NotImplementedError, match="layout; add --enable-expert-parallel"):
        FusedMoEFactory(4, 2, 128, 128, activation="swigluoai", has_bias=True, **options)


def test_zero_points_are_cut_where_their_weights_are(vectors, monkeypatch, tmp_path):
    draft = Draft.read(vectors / "checkpoints" / "mixtral-gptq")
    draft.config["quantization_config"]["sym"] = False
    for name, zeros in draft.tensors.items():
        if name.endswith("qzeros"):
            draft.tensors[name] = torch.randint_like(zeros, 1 << 31) & 0x77777777
    config = moe_wna16.MoeWNA16Config.from_config(draft.config["quantization_config"])
    folder = draft.save(tmp_path / "asymmetric")
    assert_ranks_add_up(monkeypatch, folder, 4, "MoeWNA16Method", quant_config=config)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("format", "method", "make_config"),
    [
        ("mxfp4", "Mxfp4MoEMethod", lambda: get_quantization_config("mxfp4")()),
        ("mxfp8", "ModelOptMxFp8FusedMoE", lambda: ModelOptMxFp8Config(True, None, [])),
        ("mxfp8", "CompressedTensorsW8A8Mxfp8MoEMethod", lambda: None),
    ],
)
def test_the_mx_methods(monkeypatch, tmp_path, format, method, make_config, ranks):
    folder = tmp_path / "out"
    assert quantize(save_qwen(tmp_path / "source", width=96), folder, format) == 0
    draft = Draft.read(folder)
    draft.rename(lambda name: name.removesuffix("_packed"))
    assert_ranks_add_up(monkeypatch, folder, ranks, method, draft, make_config())


def test_rows_are_followed_when_their_parameters_move(vectors, monkeypatch):
    """As offloading moves them, which the CPU platform lacks."""
    draft = Draft.read(vectors / "checkpoints" / "mixtral-bf16")
    layer = load_rank(monkeypatch, draft, None, (4, 2, 128, 160))
    call = (torch.randn(5, 128).bfloat16(), *torch.rand(5, 4).topk(2))
    before = layer.forward_modular(*call)
    for parameter in layer.parameters():
        old, parameter.data = parameter.data, parameter.data.clone()
        storage = weakref.ref(old.zero_().untyped_storage())
        del old
        assert storage() is None
    assert torch.equal(layer.forward_modular(*call), before)


GROUPS = {"use_grouped_topk": True, "num_expert_group": 4, "topk_group": 2}
ONE_GROUP = GROUPS | {"num_expert_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5}
BIASED = {"scoring_func": "sigmoid", "e_score_correction_bias": torch.linspace(-0.2, 0.2, 16)}

SOFTPLUS = {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5}
GPU_ROUTERS = [
    BIASED | {"scoring_func": "softmax", "routed_scaling_factor": 2.0},
    BIASED | SOFTPLUS,
    SOFTPLUS | {"hash_indices_table": torch.arange(200).int().view(50, 4) % 16},
]


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scoring_func": "sigmoid"},
        BIASED | {"routed_scaling_factor": 2.0},
        BIASED | GROUPS | {"routed_scaling_factor": 2.5},
        BIASED | ONE_GROUP,
        ONE_GROUP,
        *(pytest.param(each, marks=needs_gpu) for each in GPU_ROUTERS),
    ],
)
def test_a_router_routes_as_vllms_does(options, renormalize):
    device = torch.device("cuda" if ON_GPU else "cpu")
    options = {key: x.to(device) if torch.is_tensor(x) else x for key, x in options.items()}
    with device:
        theirs = FusedMoEFactory(16, 4, 64, 32, renormalize=renormalize, **options).router
        x, logits = torch.zeros(50, 64), torch.randn(50, 16)
        tokens = torch.randperm(50).int() if "hash_indices_table" in options else None
    weights, ids = theirs.select_experts(x, logits, input_ids=tokens)
    routes = _translate_router(theirs, 1.0)(logits, tokens)
    expected, actual = (
        torch.zeros_like(logits).scatter(1, ids.long(), weights)
        for ids, weights in ((ids, weights), routes)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("options", [GROUPS, {"custom_routing_function": print}])
def test_other_routing_stays_with_vllm(options):
    block = torch.nn.Module()
    block.experts = FusedMoEFactory(16, 3, 64, 32, **options)
    assert not block.experts.is_monolithic


@pytest.mark.parametrize("needs_ids", ["nothing", "balancing", "capture"])
def test_routing_stays_with_vllm_where_it_needs_the_ids(config, needs_ids):
    config.aux_output_config.enable_return_routed_experts = needs_ids == "capture"
    block = torch.nn.Module()
    block.experts = FusedMoEFactory(16, 3, 64, 32, enable_eplb=needs_ids == "balancing")
    assert block.experts.is_monolithic == (needs_ids == "nothing")


@pytest.mark.parametrize("block_size", [None, [128, 128]])
def test_a_gated_fp8_shared_expert_joins_the_call_and_follows_a_reload(config, block_size):
    block, x = torch.nn.Module(), torch.randn(9, 128).bfloat16()
    fp8 = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=block_size)
    gate = ReplicatedLinear(128, 1, bias=False, params_dtype=torch.bfloat16)
    config.model_config = SimpleNamespace(dtype=torch.bfloat16)
    with skip_checkpoint_backend_selection():  # vLLM has no such kernels for a CPU.
        block.mlp = mlp = Qwen3MoeMLP(128, 256, "silu", fp8, reduce_results=False, expert_gate=gate)
    config.model_config = None
    block.experts = runner = FusedMoEFactory(4, 2, 128, 32, shared_experts=mlp)
    assert runner.shared_experts is None

    def randomise(linear):
        codes, scale = linear.parameters()
        codes.data.copy_(torch.randn(codes.shape))
        scale.data.uniform_(0.05, 0.15)
        grid = scale.data if block_size else scale.data[:, None]
        spread = torch.ones(*(a // b for a, b in zip(codes.shape, grid.shape, strict=True)))
        return codes.data.float() * torch.kron(grid, spread)

    for _ in range(2):  # The routed experts are zeros.
        w1, w2 = randomise(mlp.gate_up_proj), randomise(mlp.down_proj)
        gate.weight.data.normal_(std=0.1)
        layer = runner.routed_experts
        layer.quant_method.process_weights_after_loading(layer)
        runner.process_weights_after_loading()
        g, u = (x.float() @ w1.T).chunk(2, dim=1)
        expected = (x.float() @ gate.weight.float().T).sigmoid() * (g * g.sigmoid() * u @ w2.T)
        assert relative_error(layer.forward_monolithic(x, torch.randn(9, 4)), expected) < LIMIT


@pytest.fixture
def on_device():
    with torch.device("cuda" if ON_GPU else "cpu"):
        yield


def block_with_gate():
    block = torch.nn.Module()
    block.gate = ReplicatedLinear(64, 4, bias=False)
    block.experts = FusedMoEFactory(4, 2, 64, 32, gate=block.gate)
    assert block.experts.gate is None
    return block, block.experts.routed_experts


def test_a_gate_that_the_model_replaces_afterwards_gives_the_logits(on_device):
    block, layer = block_with_gate()
    block.gate = block.experts.gate = ReplicatedLinear(64, 4, bias=False)
    for parameter in layer.parameters():
        parameter.data.normal_()
    layer.quant_method.process_weights_after_loading(layer)
    x, logits = torch.randn(9, 64), torch.randn(9, 4)
    weights, ids = block.experts.router.select_experts(x, logits)
    expected = layer.quant_method.apply(layer, x, weights, ids)
    assert relative_error(layer.forward_monolithic(x, logits), expected) < LIMIT


def test_a_parameter_that_the_model_replaces_afterwards_is_refused(on_device):
    block, layer = block_with_gate()
    block.gate.weight = torch.nn.Parameter(torch.ones(4, 64))
    with pytest.raises(NotImplementedError, match="a block that replaces its gate"):
        layer.quant_method.process_weights_after_loading(layer)


@pytest.mark.parametrize("on_input", [False, True])
def test_the_outputs_scale_never_moves_ahead_of_the_activation(config, on_device, on_input):
    block, mlp = torch.nn.Module(), Qwen3MoeMLP(64, 32, "silu", reduce_results=False).bfloat16()
    scale = {"routed_scaling_factor": 2.0, "routed_scale_mode": RoutedScaleMode.OUTPUT}
    options = {"shared_experts": mlp, "apply_router_weight_on_input": on_input}
    block.experts = FusedMoEFactory(4, 1, 64, 32, params_dtype=torch.bfloat16, **scale, **options)
    assert block.experts.routed_scaling_factor == (2.0 if on_input else 1.0)
    layer = block.experts.routed_experts
    stacks = (layer.w13_weight, layer.w2_weight, mlp.gate_up_proj.weight, mlp.down_proj.weight)
    w1, w2, *shared = (each.data.normal_(std=0.2).float() for each in stacks)
    layer.quant_method.process_weights_after_loading(layer)
    mlp.gate_up_proj.cpu_linear = mlp.down_proj.cpu_linear = torch.nn.functional.linear
    x, logits = torch.randn(9, 64).bfloat16(), torch.randn(9, 4)

    def swiglu(w1, w2):
        gate, up = (w1 @ x.float()[..., None]).chunk(2, dim=1)
        return (w2 @ (gate * gate.sigmoid() * up))[..., 0]

    ids = logits.argmax(-1)  # Its renormalised weight is 1.
    with set_forward_context(None, config):
        y = block.experts(x, logits)
    assert relative_error(y, 2 * swiglu(w1[ids], w2[ids]) + swiglu(*shared)) < LIMIT
