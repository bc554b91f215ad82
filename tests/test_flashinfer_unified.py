"""FlashInfer's unified API, against the FP64 reference."""

import dataclasses
import json

import pytest
import torch

import moefuse as mf
from compat_tools import call_trtllm, output_of
from layers import Captured, Random, same_bits
from moefuse.compat.flashinfer import autotuner
from moefuse.compat.flashinfer import fused_moe as moe
from moefuse.compat.flashinfer._quantize import quantize_mxfp4_ties_to_zero
from moefuse.compat.flashinfer.autotuner import autotune
from moefuse.compat.flashinfer.fused_moe import QuantVariant as Variant
from moefuse.compat.flashinfer.fused_moe import RoutingInputMode as Mode
from moefuse.compat.flashinfer.fused_moe import RoutingMethodType as Method
from oracle import Expected

# The config, its key, its variant, and the native formats of the weights and the activations.
BACKENDS = {
    "nvfp4": (moe.TrtllmFp4Config, "trtllm_fp4_routed", Variant.NVFP4, "nvfp4", "nvfp4"),
    "mxfp4": (moe.TrtllmFp4Config, "trtllm_fp4_routed", Variant.MXFP4, "mxfp4", "mxfp8"),
    "w4a16": (moe.TrtllmFp4Config, "trtllm_fp4_routed", Variant.W4A16, "mxfp4", "bf16"),
    "fp8_block": (
        moe.TrtllmFp8BlockConfig,
        "trtllm_fp8_block",
        Variant.DeepSeekFp8,
        "fp8_block",
        "fp8_block",
    ),
    "mxfp8": (moe.TrtllmFp8BlockConfig, "trtllm_fp8_block", Variant.MxFp8, "mxfp8", "mxfp8"),
    "fp8_tensor": (
        moe.TrtllmFp8PerTensorConfig,
        "trtllm_fp8_per_tensor",
        Variant.FP8PerTensor,
        "fp8_tensor",
        "fp8_tensor",
    ),
    "bf16": (moe.TrtllmBf16Config, "trtllm_bf16_routed", Variant.BF16, "bf16", "bf16"),
    "mxint4": (moe.TrtllmMxInt4Config, "trtllm_mxint4_routed", Variant.MxInt4, "mxint4", "bf16"),
    "cutlass_bf16": (moe.CutlassBf16Config, "cutlass_bf16", Variant.BF16, "bf16", "bf16"),
    "cutlass_w4a16": (moe.CutlassW4A16Config, "cutlass_w4a16", Variant.W4A16, "mxfp4", "bf16"),
}
TRTLLM = [name for name in BACKENDS if "cutlass" not in name]
EVERY_MODE = [
    pytest.param(name, mode, id=f"{name}-{mode.name}")
    for name in BACKENDS
    for mode in Mode
    if name in TRTLLM or mode is not Mode.FromLogits
]
EXPERTS, TOP_K, SIZE = 8, 2, 256
X_GLOBAL, H_GLOBAL = 64.0, 16.0


class Program:
    """What a FlashInfer program builds, beside the native arguments that mean the same."""

    def __init__(self, name, device, *, method=Method.Default, activation="swiglu", **experts):
        self.backend, self.key, variant, format, act_format = BACKENDS[name]
        self.device = device
        top_k = 1 if method is Method.Llama4 else TOP_K
        groups, self.bias, random = (), None, Random(device, 0)
        self.router = mf.Router("llama4" if method is Method.Llama4 else "softmax", top_k)
        if method is Method.DeepSeekV3:
            groups, self.bias = (4, 2, 2.5), random.normal(EXPERTS).bfloat16()
            options = dict(zip(["n_group", "topk_group", "scale"], groups, strict=True))
            self.router = mf.Router("deepseek_v3", top_k, bias=self.bias, **options)
        self.config = moe.MoEConfig(
            moe.RoutingConfig(EXPERTS, top_k, method, *groups),
            moe.QuantConfig(variant),
            moe.ExpertConfig(SIZE, **experts),
            moe.ActivationConfig(moe.ActivationType[activation.title()]),
        )

        shared = experts.get("num_fused_shared_experts", 0)
        stored = experts.get("local_num_experts", EXPERTS) + shared
        rows = 2 * SIZE if self.config.activation.is_gated else SIZE
        pair = [(random.normal(stored, each, SIZE) / 16).bfloat16() for each in (rows, SIZE)]
        self.options, for_weights = {}, {}
        if self.backend in (moe.TrtllmFp4Config, moe.TrtllmFp8BlockConfig):
            self.options = {"variant": variant}
        elif format == "fp8_tensor":
            self.options = {"hidden_states_scale_global": X_GLOBAL}
            for_weights = {"intermediate_scale_global": H_GLOBAL}
        sizes = {"num_local_experts": stored, "hidden_size": SIZE, "intermediate_size": SIZE}
        self.view = self.backend.prepare_weights(*pair, **sizes, **self.options, **for_weights)
        self.weights = moe.MoEWeightPack()
        self.weights.prepare_for(self.key, self.view)

        if name == "cutlass_w4a16":
            pair = [mf.QuantizedTensor(format, *quantize_mxfp4_ties_to_zero(w)) for w in pair]
        elif format != "bf16":
            multiplier = 1.0 if format == "nvfp4" else None
            pair = [mf.quantize(w, format, tensor_scale=multiplier) for w in pair]
        self.native = {
            "w1": pair[0],
            "w2": pair[1],
            "activation": activation,
            "gate_up": "up_first",
            "act_format": act_format,
            "expert_offset": experts.get("local_expert_offset", 0),
            "shared_experts": shared,
            "weight_on_input": method is Method.Llama4 and format == "fp8_tensor",
            "x_scale": 1 / X_GLOBAL if format == "fp8_tensor" else 1.0,
            "h_scale": 1 / H_GLOBAL if format == "fp8_tensor" else 1.0,
        }

    def inputs(self, mode=Mode.PackedPrecomputed, tokens=11, seed=1, dtype=torch.bfloat16):
        """A pack, and what it should give."""
        random = Random(self.device, seed)
        x, logits = random.normal(tokens, SIZE).bfloat16(), random.normal(tokens, EXPERTS).to(dtype)
        routes = self.router(logits)
        routing = {"topk_ids": routes.ids, "topk_weights": routes.weights}
        if mode is Mode.FromLogits:
            routing = {"routing_logits": logits, "routing_bias": self.bias}
        quantized = self.backend.prepare_activations(x, **self.options)
        pack = moe.MoEActivationPack(*quantized, routing_input_mode=mode, **routing)
        return pack, Expected(self.native, x, routes)

    def check(self, mode=Mode.PackedPrecomputed, **options):
        layer = moe.MoELayer(self.config)
        pack, expected = self.inputs(mode, **options)
        result = layer(pack, self.weights)
        assert result.dtype == torch.bfloat16 and layer.winner_backend == self.key
        expected.check(result)

    def with_backends(self, *backends):
        return dataclasses.replace(self.config, backend=moe.BackendOptions(backends))


@pytest.mark.parametrize(("name", "mode"), EVERY_MODE)
def test_every_variant_and_routing_mode(device, name, mode):
    Program(name, device).check(mode)


@pytest.mark.parametrize("name", TRTLLM)
def test_expert_offsets_with_biased_routing(device, name):
    shard = {"local_expert_offset": 4, "local_num_experts": 3}
    program = Program(name, device, method=Method.DeepSeekV3, **shard)
    for mode in Mode:
        program.check(mode, dtype=torch.float32)


@pytest.mark.parametrize("activation", ["relu2", "situ"])
@pytest.mark.parametrize("name", ["bf16", "fp8_tensor", "nvfp4", "mxint4"])
def test_other_activations(device, name, activation):
    Program(name, device, activation=activation).check()


@pytest.mark.parametrize("name", ["nvfp4", "fp8_block"])
def test_fused_shared_experts(device, name):
    program = Program(name, device, method=Method.DeepSeekV3, num_fused_shared_experts=1)
    program.check(Mode.FromLogits)
    with pytest.raises(ValueError, match="needs routing logits"):
        program.check(Mode.PackedPrecomputed)
    for experts, text in [({"local_num_experts": 4}, "every expert"), ({}, "32 slots")]:
        with pytest.raises(ValueError, match=text):
            wrong = moe.ExpertConfig(SIZE, num_fused_shared_experts=31, **experts)
            dataclasses.replace(program.config, experts=wrong)


@pytest.mark.parametrize("name", ["fp8_tensor", "bf16"])
def test_llama4_puts_the_weight_on_the_input_for_fp8_per_tensor_alone(device, name):
    Program(name, device, method=Method.Llama4).check(Mode.FromLogits)


@pytest.mark.parametrize("name", ["mxint4", "cutlass_bf16"])
def test_constants_added_to_a_view_are_honoured(device, name):
    program = Program(name, device)
    program.check()
    constants = [Random(device, seed).around(0.8, EXPERTS) for seed in range(3)]
    names = ["gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"]
    program.view.update(zip(names, constants, strict=True))
    program.native["activation"] = mf.Activation("swiglu", *constants)
    program.check()
    program.view["gemm1_lora_delta"] = constants[0]
    with pytest.raises(NotImplementedError, match="gemm1_lora_delta"):
        program.check()


@pytest.mark.parametrize("mode", Mode)
def test_the_mxint4_runner_is_registered_and_runs_alone(device, mode):
    program = Program("mxint4", device)
    layer = moe.MoELayer(program.with_backends(moe.TrtllmMxInt4Config()), device)
    assert [type(runner) for runner in layer.runners] == [moe.TrtllmMxInt4RoutedRunner]
    runner = moe.TrtllmMxInt4RoutedRunner(program.config, device)
    runner.check_support()
    runner.build()
    pack, expected = program.inputs(mode)
    expected.check(runner.forward(runner.pack_inputs(pack, program.weights)))


@pytest.mark.parametrize("name", ["nvfp4", "fp8_tensor", "fp8_block", "mxint4"])
def test_a_view_holds_the_arguments_of_its_function(device, name):
    program = Program(name, device)
    pack, expected = program.inputs(Mode.FromLogits)
    call = dict.fromkeys(["routing_bias", "gemm1_bias", "gemm2_bias", "n_group", "topk_group"])
    call |= dict.fromkeys(["gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit"]) | program.view
    call |= {"hidden_states": pack.hidden_states_q, "hidden_states_scale": pack.hidden_states_scale}
    call |= {"routing_logits": pack.routing_logits, "num_experts": EXPERTS, "top_k": TOP_K}
    call |= {"intermediate_size": SIZE, "local_expert_offset": 0, "local_num_experts": EXPERTS}
    call |= {"routed_scaling_factor": None, "use_routing_scales_on_input": False}
    expected.check(output_of(call_trtllm(name, call)))


def test_an_unfinalized_layer(device):
    program = Program("bf16", device)
    config = dataclasses.replace(program.config, finalize=moe.MoEFinalizeConfig(do_finalize=False))
    pack, expected = program.inputs()
    outputs, weights, rows = moe.MoELayer(config)(pack, program.weights)
    expected.check((weights[..., None] * outputs[rows.view_as(weights).long()]).sum(1))


def test_configs_are_frozen_hashable_and_their_own_repr():
    config = Program("mxint4", "cpu", method=Method.DeepSeekV3, activation="relu2").config
    again = eval(repr(config), vars(moe).copy())
    assert again == config == moe.MoEConfig(**config) and hash(again) == hash(config)
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.routing.top_k = 3
    assert config.activation == moe.ActivationConfig.relu2
    gated = [
        kind.value for kind in list(moe.ActivationType)[:11] if moe.ActivationConfig(kind).is_gated
    ]
    assert gated == [3, 4, 5, 7, 8, 10]
    assert moe.TrtllmBf16Config() != moe.TrtllmMxInt4Config()
    assert len(list(config.backend)) == 8
    assert config.backend.valid_for(90) == list(config.backend)[:7]
    assert config.backend.valid_for(75) == []
    assert not isinstance(Variant.BF16, int)


def test_refusals(device):
    program = Program("cutlass_bf16", device)
    config, weights = program.config, program.weights
    pack, expected = program.inputs()
    logits = program.inputs(Mode.FromLogits)[0]
    layer = moe.MoELayer(program.with_backends(moe.CutlassBf16Config()), device)
    assert layer.winner_backend is None

    def build(**fields):
        return moe.MoELayer(dataclasses.replace(config, **fields))

    def changed(**fields):
        return dataclasses.replace(pack, **fields)

    small = build(execution=moe.ExecutionConfig(tune_max_num_tokens=8))
    others = moe.BackendOptions([moe.TrtllmMxInt4Config(), moe.CutlassConfig()])
    ids, w = pack.topk_ids, program.native["w1"]
    sizes = {"num_local_experts": EXPERTS, "hidden_size": SIZE, "intermediate_size": SIZE}
    prepare = moe.TrtllmMxInt4Config.prepare_weights
    for call, error, text in [
        (lambda: small(pack, weights), ValueError, "tune_max_num_tokens is 8"),
        (lambda: build(backend=others), RuntimeError, "does not run QuantVariant.BF16"),
        (lambda: build(quant=moe.QuantConfig(per_token_scale=True)), RuntimeError, "per_token"),
        (lambda: build(activation=moe.ActivationConfig(99)), ValueError, "activation_type is 99"),
        (lambda: layer(logits, weights), NotImplementedError, "FromLogits"),
        (lambda: layer(pack, moe.MoEWeightPack()), KeyError, "cutlass_bf16"),
        (lambda: layer(changed(per_token_scale=ids), weights), NotImplementedError, "per_token"),
        (lambda: moe.MoELayer(config, "meta")(pack, weights), ValueError, "layer is on meta"),
        (lambda: changed(topk_ids=ids.long()), TypeError, "topk_ids has dtype"),
        (lambda: changed(topk_weights=ids.half()), TypeError, "topk_weights has dtype"),
        (lambda: changed(topk_ids=ids.to("meta")), ValueError, "topk_ids is on meta"),
        (lambda: changed(topk_weights=None), ValueError, "topk_weights is missing"),
        (lambda: changed(routing_bias=ids), ValueError, "routing_bias is given"),
        (lambda: prepare(w, w, **sizes), ValueError, "w2_bf16 has shape"),
        (lambda: prepare(w.half(), w, **sizes), ValueError, "expected BF16"),
        (lambda: prepare(w, w, **sizes | {"hidden_size": 384}), ValueError, "divisible by 256"),
        (lambda: moe.CuteDslConfig.prepare_weights(w, w), NotImplementedError, "CuteDslConfig"),
    ]:
        with pytest.raises(error, match=text):
            call()
    expected.check(layer(pack, weights))
    assert layer.winner_backend == "cutlass_bf16"
    layer.reset_winner()
    assert layer.winner_backend is None


@pytest.fixture
def layers_called(monkeypatch):
    """The native layer of each call. The tuning context is put back afterwards."""
    monkeypatch.setattr(autotuner, "_context", autotuner._Context())
    layers, call = [], mf.MoE.__call__

    def spy(self, *arguments, **options):
        layers.append(self)
        return call(self, *arguments, **options)

    monkeypatch.setattr(mf.MoE, "__call__", spy)
    return layers


def test_autotune_tunes_inside_the_context_and_its_cache_serves_later_layers(
    device, tmp_path, layers_called
):
    def tuned(tokens):
        return layers_called[-1].plan(tokens, TOP_K).passes[0].tuned

    path = tmp_path / "tuning.json"
    program = Program("mxint4", device)
    program.check(tokens=3)
    for options in [{"tune_mode": False}, {"skip_ops": ["flashinfer::trtllm_mxint4_moe"]}]:
        with autotune(**options):
            program.check(tokens=3)
    assert not tuned(1)
    with autotune(True, cache=path):
        program.check(tokens=3)
    assert tuned(1) and tuned(2) and tuned(4) and not tuned(8)
    saved = json.loads(path.read_text())

    Program("mxint4", device).check(tokens=8)
    assert layers_called[-1] is not layers_called[0] and tuned(4) and not tuned(8)
    assert json.loads(path.read_text()) == saved

    with autotune(tuning_buckets=[16]):
        Program("cutlass_bf16", device).check(tokens=3)
    assert tuned(16) and not tuned(4)


def test_a_foreign_cache_is_reported_and_left_alone(tmp_path, layers_called):
    path = tmp_path / "flashinfer.json"
    path.write_text("{}")
    program = Program("bf16", "cpu")
    with pytest.raises(ValueError, match=r"flashinfer\.json"), autotune(cache=path):
        program.check()
    with pytest.warns(RuntimeWarning, match=r"flashinfer\.json"):
        program.check()
    assert path.read_text() == "{}"


def test_the_buckets_are_flashinfers():
    steps = [*range(512, 2049, 256), *range(2560, 4097, 512), 8192, 10000]
    assert autotuner._buckets(20000, 10000) == [2**power for power in range(9)] + steps
    assert autotuner._buckets(513, 8192)[-1] == 768


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "mode"), EVERY_MODE)
def test_graphs_replay_on_new_inputs(name, mode):
    program = Program(name, torch.device("cuda", 0))
    layer = moe.MoELayer(program.config)
    pack = program.inputs(mode)[0]
    layer(pack, program.weights)
    graph = Captured(lambda: layer(pack, program.weights))
    new, expected = program.inputs(mode, seed=2)
    for field, tensor in vars(new).items():
        if isinstance(tensor, torch.Tensor):
            getattr(pack, field).copy_(tensor)
    expected.check(graph.replay())
    assert same_bits(graph.replay(), layer(new, program.weights))
