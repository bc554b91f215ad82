"""The unified API as a program for FlashInfer 0.7.8 uses it, and its AutoTuner."""

import dataclasses
import gc

import pytest
import torch

import moefuse as mf
from layers import Random, poisoned, same_bits
from moefuse.compat.flashinfer import autotuner
from moefuse.compat.flashinfer import fused_moe as moe
from moefuse.compat.flashinfer._quantize import quantize_mxfp4_ties_to_zero
from moefuse.compat.flashinfer.autotuner import AutoTuner, autotune
from moefuse.compat.flashinfer.fused_moe import QuantFormat as Format
from moefuse.compat.flashinfer.fused_moe import RoutingInputMode as Mode
from moefuse.compat.flashinfer.fused_moe.core import MoEInputs, MoeRunnerInputs
from moefuse.compat.flashinfer.fused_moe.runners import MoERunner
from oracle import Expected

NATIVE = {"DeepSeekFp8": "fp8_block", "FP8PerTensor": "fp8_tensor"}
# By the config's name: its key, and the formats of its weights and activations.
BACKENDS = {
    "TrtllmFp4": ("trtllm_fp4_routed", "NVFP4", "NVFP4"),
    "TrtllmFp8Block": ("trtllm_fp8_block", "MXFP8", "MXFP8"),
    "TrtllmFp8PerTensor": ("trtllm_fp8_per_tensor", "FP8PerTensor", "FP8PerTensor"),
    "TrtllmBf16": ("trtllm_bf16_routed", "BF16", "BF16"),
    "TrtllmMxInt4": ("trtllm_mxint4_routed", "MXINT4", "BF16"),
    "CutlassBf16": ("cutlass_bf16", "BF16", "BF16"),
    "CutlassW4A16": ("cutlass_w4a16", "MXFP4", "BF16"),
    "CutlassW4A8": ("cutlass_w4a8", "INT4", "FP8PerTensor"),
    "CutlassFp8Block": ("cutlass_fp8_block", "DeepSeekFp8", "DeepSeekFp8"),
    "CutlassFp8PerTensor": ("cutlass_fp8_per_tensor", "FP8PerTensor", "FP8PerTensor"),
    "CutlassNvfp4": ("cutlass_nvfp4", "NVFP4", "NVFP4"),
    "CutlassMxfp8": ("cutlass_mxfp8", "MXFP8", "MXFP8"),
    "CutlassMxfp8Mxfp4": ("cutlass_mxfp8_mxfp4", "MXFP4", "MXFP8"),
}
ACTIVATIONS = {
    moe.SwiGLU(): mf.Activation("swiglu"),
    moe.SwiGLU(1.7, 1.0, 0.8): mf.Activation("swiglu", 1.7, 1.0, 0.8),
    moe.SwiGLUStep(0.5): mf.Activation("swiglu_step", limit=0.5),
    moe.SiTU(): mf.Activation("situ", 4, 25),
    moe.SiTU(1.0, 0.5, 1.5): mf.Activation("situ", 1, 0.5, 1.5),
    moe.SiTU(linear_scale=None): mf.Activation("situ", 4, 1e6),
    moe.PowLU(): mf.Activation("powlu", 2.5),
    moe.PowLU(1.0, 0.5): mf.Activation("powlu", 1, limit=0.5),
    moe.ClampedReLU2(): mf.Activation("clamped_relu2", limit=0.5),
    moe.GeGLU(): mf.Activation("geglu"),
    moe.GeGLUTanh(): mf.Activation("geglu_tanh"),
    moe.ReLU2(): mf.Activation("relu2"),
    moe.GELU(): mf.Activation("gelu"),
    moe.ReLU(): mf.Activation("relu"),
    moe.SiLU(): mf.Activation("silu"),
    moe.Identity(): mf.Activation("identity"),
}
EXPERTS, USUAL = 3, moe.SwiGLU()


def int4_by_sevenths(weights):
    groups = weights.float().unflatten(-1, (-1, 128))
    steps = groups.abs().amax(-1, keepdim=True) / 7
    codes = (groups / steps).round().flatten(-2).int() % 16
    packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8)
    return mf.QuantizedTensor("int4", packed, steps[..., 0].bfloat16())


class Program:
    def __init__(self, name, device, activation=USUAL, size=128, **quant):
        self.key, *pair = BACKENDS[name]
        self.backend, self.device = getattr(moe, f"{name}Config"), device
        self.size = size = 256 if "MxInt4" in name else size
        self.config = moe.MoEConfig(
            moe.RoutingConfig(EXPERTS, 2),
            moe.QuantConfig(*(Format[each] for each in pair), **quant),
            moe.ExpertConfig(size),
            activation,
            moe.BackendOptions((self.backend(),)),
        )
        format, act_format = (NATIVE.get(each, each.lower()) for each in pair)
        rows = (size * (1 + activation.is_gated), size)
        w1, w2 = (
            Random(device, each).normal(EXPERTS, rows[each], size).bfloat16() / 12
            for each in (0, 1)
        )
        options = {"num_local_experts": EXPERTS, "hidden_size": size, "intermediate_size": size}
        self.input_options, scales = {"quant": self.config.quant}, (1.0, 1.0)
        if format == "fp8_tensor":
            self.input_options, scales = {"hidden_states_scale_global": 64.0}, (1 / 64, 1 / 16)
            options |= self.input_options | {"intermediate_scale_global": 16.0}
        elif name in ("TrtllmFp4", "TrtllmFp8Block"):
            options |= self.input_options
        elif act_format in ("bf16", "fp8_block", "fp8_tensor"):
            self.input_options = None
        self.view = self.backend.prepare_weights(w1, w2, activation=activation, **options)
        self.weights = moe.MoEWeightPack({self.key: self.view})

        quantize = {
            "CutlassW4A16": lambda w: mf.QuantizedTensor(format, *quantize_mxfp4_ties_to_zero(w)),
            "CutlassW4A8": int4_by_sevenths,
        }.get(
            name, lambda w: mf.quantize(w, format, tensor_scale=1.0 if format == "nvfp4" else None)
        )
        self.native = {
            "w1": w1 if format == "bf16" else quantize(w1),
            "w2": w2 if format == "bf16" else quantize(w2),
            "activation": ACTIVATIONS[activation],
            "gate_up": "up_first",
            "act_format": "bf16" if format == "int4" else act_format,
            **dict(zip(("x_scale", "h_scale"), scales, strict=True)),
        }

    def inputs(self, seed=1, mode=Mode.PackedPrecomputed, tokens=5, **fields):
        random = Random(self.device, seed)
        x, logits = random.normal(tokens, self.size).bfloat16(), random.normal(tokens, EXPERTS)
        routes = mf.Router("softmax", 2)(logits)
        fields |= (
            {"routing_logits": logits}
            if mode is Mode.FromLogits
            else dict(zip(["topk_ids", "topk_weights"], routes, strict=True))
        )
        given = (
            (x, None)
            if self.input_options is None
            else self.backend.prepare_activations(x, **self.input_options)
        )
        return moe.MoEActivationPack(*given, routing_input_mode=mode, **fields), Expected(
            self.native, x, routes
        )

    def check(self, config=None, **options):
        layer = moe.MoELayer(config or self.config, self.device)
        for seed in (1, 2):
            pack, expected = self.inputs(seed, **options)
            expected.check(layer(pack, self.weights))
        assert layer.winner_backend == self.key


@pytest.mark.parametrize("name", BACKENDS)
def test_every_config_by_its_layer_and_its_runner(device, name):
    program = Program(name, device)
    program.check()
    (runner,) = moe.MoELayer(program.config, device).runners
    assert isinstance(runner, MoERunner) and getattr(moe, type(runner).__name__) is type(runner)
    assert runner.supports_quant(program.config.quant)
    for mode in runner.supported_routing_modes:
        pack, expected = program.inputs(1, mode)
        inputs = runner.pack_inputs(pack, program.weights)
        assert isinstance(inputs, list) and runner.forward(inputs, tactic=-1) is inputs[0]
        expected.check(inputs[0])

        # Another call's inputs, in a list that the program makes.
        other, expected = program.inputs(2, mode)
        inputs = [
            each if each is None else each.clone()
            for each in runner.pack_inputs(other, program.weights)
        ]
        runner.pack_inputs(pack, program.weights)
        runner(inputs)
        expected.check(inputs[0])


@pytest.mark.parametrize("name", ["TrtllmFp4", "CutlassMxfp8", "CutlassBf16"])
def test_flashinfers_own_keywords(device, name):
    program = Program(name, device)
    pack, expected = program.inputs()
    layer = moe.MoELayer(program.config, device)
    (runner,) = layer.runners
    expected.check(runner.forward(runner.pack_inputs(act=pack, weights=program.weights)))
    x, prepare = (
        torch.randn(3, 128, device=layer.device).bfloat16(),
        program.backend.prepare_activations,
    )
    assert layer.device == x.device
    assert torch.equal(
        prepare(hidden_states_bf16=x)[0].view(torch.uint8), prepare(x)[0].view(torch.uint8)
    )
    with pytest.raises(TypeError, match="multiple values"):
        prepare(x_bf16=x, hidden_states_bf16=x)


def test_the_order_of_a_runners_inputs(device):
    program = Program("CutlassMxfp8", device)
    pack = program.inputs()[0]
    inputs = moe.CutlassMxfp8Runner(program.config, device).pack_inputs(pack, program.weights)
    keys = [
        f"fc{n}_{key}" for key in ("expert_weights", "expert_scales", "input_scale") for n in (1, 2)
    ]
    expected = [
        pack.hidden_states_q,
        pack.topk_ids,
        pack.topk_weights,
        *map(program.view.get, keys),
    ]
    assert list(map(id, inputs[1:])) == list(map(id, [*expected, pack.hidden_states_scale]))

    program = Program("TrtllmBf16", device)
    runner, pack = moe.TrtllmBf16RoutedRunner(program.config, device), program.inputs()[0]
    named = MoeRunnerInputs.from_list(runner.pack_inputs(pack, program.weights))
    assert MoEInputs is MoeRunnerInputs and MoEInputs.idx("hidden_states") == 4
    assert named.hidden_states is pack.hidden_states_q and named.routing_logits is None
    assert torch.equal(named.topk_ids >> 16, pack.topk_ids)
    assert runner.forward(named.to_list()).any()
    named.topk_ids &= -0x10000  # The packed weights count.
    assert not runner.forward(named.to_list()).any()


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_every_activation(device, activation):
    for name in ("TrtllmFp4", "TrtllmFp8PerTensor", "TrtllmBf16", "CutlassBf16"):
        Program(name, device, activation).check()
    assert eval(repr(activation), vars(moe).copy()) == activation
    assert type(activation).type is activation.type
    with pytest.raises(dataclasses.FrozenInstanceError):
        activation.limit = 1


def test_a_view_must_have_its_activations_constants(device):
    program = Program("TrtllmFp4", device)
    with pytest.raises(ValueError, match=r"lacks gemm1_clamp_limit; .*activation=PowLU"):
        program.check(dataclasses.replace(program.config, activation=moe.PowLU()))
    for wrong in (
        lambda: moe.SwiGLU(limit=0),
        lambda: moe.SiTU(None),
        lambda: moe.SwiGLU(torch.nan),
    ):
        with pytest.raises(ValueError, match="must be"):
            wrong()


def test_both_versions_configs_mean_the_same():
    quant, variant = moe.QuantConfig, moe.QuantVariant
    new = quant(Format.MXFP4, Format.MXFP8)
    assert new == quant(variant.MXFP4) == quant(weight=Format.MXFP4, activation=Format.MXFP8)
    assert new.pair == (Format.MXFP4, Format.MXFP8) and new.variant is variant.MXFP4
    assert dataclasses.replace(new, activation=Format.BF16) == quant(variant=variant.W4A16)
    assert dataclasses.replace(new, variant=variant.BF16) == quant()
    assert quant(variant.BF16, True).swizzled_scale_factors and not isinstance(Format.BF16, int)
    assert eval(repr(new), vars(moe).copy()) == new and hash(new) == hash(quant(variant.MXFP4))
    config = moe.MoEConfig(moe.RoutingConfig(4, 2), new, moe.ExpertConfig(128))
    assert isinstance(config.activation, moe.SwiGLU) and config.activation == moe.ActivationConfig()
    with pytest.raises(TypeError, match="activation must be of type QuantFormat"):
        quant(Format.BF16, "bf16")
    for refused in ({"output": Format.FP16}, {"nvfp4_4over6": "recipe"}):
        with pytest.raises(NotImplementedError, match=next(iter(refused))):
            moe.MoELayer(dataclasses.replace(config, quant=quant(**refused)))


def test_cutlass_fp8_block_is_a_default_candidate(device):
    program = Program("CutlassFp8Block", device)
    config = program.config
    program.check(moe.MoEConfig(config.routing, config.quant, config.experts))


@pytest.mark.parametrize("tokens", [5, 40])
def test_swizzled_input_scales(device, tokens):
    Program("CutlassMxfp8Mxfp4", device, size=256, swizzled_scale_factors=True).check(tokens=tokens)


@pytest.mark.parametrize(
    ("name", "size"), [("CutlassBf16", 40), ("TrtllmBf16", 64), ("CutlassNvfp4", 80)]
)
def test_sizes_off_multiples_of_128(device, name, size):
    Program(name, device, size=size).check()


@pytest.mark.parametrize("name", ["TrtllmBf16", "CutlassNvfp4"])
def test_a_packs_output(device, name):
    program = Program(name, device)
    layer = moe.MoELayer(program.config)
    for _ in range(2):
        out = poisoned((5, 128), torch.bfloat16, device)
        pack = program.inputs(output=out, zero_rows_without_local_expert=False)[0]
        assert layer(pack, program.weights) is out
        assert same_bits(out, layer(program.inputs()[0], program.weights))


def test_the_autotuner_keeps_saves_and_loads_results(device, tmp_path, monkeypatch):
    monkeypatch.setattr(autotuner, "_context", autotuner._Context())
    layers, call = [], mf.MoE.__call__
    monkeypatch.setattr(
        mf.MoE, "__call__", lambda s, *a, **k: layers.append(s.plan(1, 2)) or call(s, *a, **k)
    )

    def is_tuned(name):
        Program(name, device).check(tokens=1)
        gc.collect()
        return layers[-1].passes[0].tuned

    tuner, path = AutoTuner.get(), tmp_path / "tuning.json"
    assert tuner is AutoTuner.get() and not tuner.is_tuning_mode
    for name in ("CutlassBf16", "CutlassMxfp8"):
        assert not is_tuned(name)
        with autotune(True):
            assert tuner.is_tuning_mode and is_tuned(name)
        assert is_tuned(name)  # The weights that were tuned are gone.
        tuner.save_configs(path)
        tuner.clear_cache()
    assert tuner.load_configs(str(path)) is True
    path.write_text("{}")
    assert is_tuned("CutlassBf16") and is_tuned("CutlassMxfp8")
    for action in (tuner.load_configs, tuner.save_configs):
        with pytest.raises(ValueError, match=r"tuning\.json"):
            action(path)
    assert path.read_text() == "{}"
