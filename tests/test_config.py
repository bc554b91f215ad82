"""What a checkpoint's settings mean, and that none is misread in silence."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file

import moefuse as mf
from checkpoint_tools import Draft, random_fp8_draft, random_model, relative_error
from moefuse.cli import main

BLOCK = "model.layers.0.mlp"
X = torch.randn(6, 128, generator=torch.Generator().manual_seed(0))
IDS = torch.randint(3, 48, (2, 9), generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 128, "num_experts_per_tok": 2, "num_hidden_layers": 1}
ROUTING = {
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": False,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "intermediate_size": 32, "torch_dtype": "float32"},
    "deepseek_v3": {
        **ROUTING,
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "n_shared_experts": 0,
        "hidden_act": "silu",
        "dtype": "float32",
    },
    "nemotron_h": {
        "n_routed_experts": 4,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 0,
        "moe_latent_size": 0,
        "mlp_bias": False,
        "mlp_hidden_act": "relu2",
        "layers_block_type": ["moe"],
    },
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 32, "swiglu_limit": 7.0},
}
INT4 = {"type": "int", "num_bits": 4, "group_size": 32, "symmetric": True}
FP8 = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
MXFP4 = {"weight": {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}}
DIALECTS = {
    "fp8": {"weight_block_size": [128, 128], "fmt": "e4m3"},
    "compressed-tensors": {
        "format": "pack-quantized",
        "transform_config": {},
        "sparsity_config": {"format": "dense"},
        "config_groups": {
            "a": {"weights": INT4},
            "b": {"weights": FP8, "format": "float-quantized"},
        },
    },
    "modelopt": {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "FP8"}}},
    "quark": {
        "export": {"weight_format": "real_quantized"},
        "global_quant_config": MXFP4,
        "layer_quant_config": {"a": MXFP4},
    },
    "mxfp8": {"weight_block_size": [1, 32], "moe_quant_algo": "NVFP4", "group_size": 16},
    "auto-round": {
        "bits": 4,
        "group_size": 64,
        "sym": True,
        "data_type": "int",
        "packing_format": "auto_round",
        "extra_config": {"a": {"bits": 4, "sym": False}},
    },
    "awq": {"bits": 4, "version": "GEMM", "group_size": 64},
    "gptq": {
        "bits": 4,
        "group_size": 64,
        "sym": False,
        "desc_act": False,
        "static_groups": False,
        "checkpoint_format": "gptq",
        "dynamic": {"a": {"bits": 4, "group_size": 32, "sym": False}},
    },
}


def plain_draft(model_type):
    """One block of four unquantised experts."""
    block = "model.layers.0.mixer" if model_type == "nemotron_h" else BLOCK
    router = "router" if model_type == "gpt_oss" else "gate"
    shapes = {f"{router}.weight": (4, 128)}
    if model_type in ("deepseek_v3", "nemotron_h"):
        shapes["gate.e_score_correction_bias"] = (4,)
    for expert in range(4):
        for name in ("gate", "up", "down")[model_type == "nemotron_h" :]:
            shapes[f"experts.{expert}.{name}_proj.weight"] = (32, 128)[
                :: -1 if name == "down" else 1
            ]
    if model_type == "gpt_oss":
        shapes |= {name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items()}
    generator = torch.Generator().manual_seed(0)
    tensors = {f"{block}.{k}": torch.randn(v, generator=generator) / 8 for k, v in shapes.items()}
    return Draft({"model_type": model_type, **SIZES, **MODELS[model_type]}, tensors)


def mistyped(settings):
    """Each key at any depth, with copies of the settings in which its value has another type."""
    for key, value in settings.items():
        others = [[value], 1.5] if isinstance(value, str) else [json.dumps(value), ""]
        if not isinstance(value, list | dict):
            others += [{}, 2 if isinstance(value, bool) else True]
        yield from ((key, settings | {key: other}) for other in others)
        if isinstance(value, dict):
            yield from ((inner, settings | {key: each}) for inner, each in mistyped(value))


@pytest.mark.parametrize("name", [*MODELS, *DIALECTS])
def test_a_value_of_the_wrong_type_is_refused_by_its_key(tmp_path, name):
    draft = plain_draft(name if name in MODELS else "qwen3_moe")
    if name in MODELS:
        changes = list(mistyped(draft.config))
    else:
        settings = {"quantization_config": {"quant_method": name, **DIALECTS[name]}}
        changes = list(mistyped(settings))
        draft.config |= settings
    expected = mf.load_block(draft.save(tmp_path))(X)
    for key, change in changes:
        (tmp_path / "config.json").write_text(json.dumps(draft.config | change))
        if (name, key) == ("nemotron_h", "num_hidden_layers"):  # Its list of layers comes first.
            assert torch.equal(mf.load_block(tmp_path)(X), expected)
            continue
        with pytest.raises(ValueError, match=rf"config\.json: (\S+\.)?{key} is .*, not "):
            mf.load_block(tmp_path)


def test_a_flag_may_be_a_number_but_not_a_word(tmp_path, capsys):
    draft = plain_draft("qwen3_moe")

    def run(value):
        draft.config["norm_topk_prob"] = value
        return mf.load_block(draft.save(tmp_path))(X)

    assert torch.equal(run(0), run(False)) and torch.equal(run(1), run(True))
    assert not torch.equal(run(False), run(True))
    with pytest.raises(ValueError, match="norm_topk_prob is 'false', not true or false"):
        run("false")
    assert main(["bench", "--config", str(tmp_path), "--device", "cpu", "--tokens", "1"]) == 2
    assert "norm_topk_prob is 'false'" in capsys.readouterr().err


def pack_nibbles(values):
    """[A, 8 B] as [A, B] words, held as int64."""
    return (values.unflatten(1, (-1, 8)) << 4 * torch.arange(8)).sum(-1)


@pytest.mark.parametrize(
    ("format", "symmetric", "taken"),
    [
        ("gptq", False, 0x11111111),
        ("gptq_v2", False, 0),
        ("gptq", True, 0x11111111),
        ("gptq", True, 0),  # Says the first version, and holds the second's zero points.
        ("gptq_v2", True, 0x11111111),
    ],
)
def test_gptq_zero_points(tmp_path, format, symmetric, taken):
    plain, generator = plain_draft("qwen3_moe"), torch.Generator().manual_seed(0)
    packed = copy.deepcopy(plain)
    settings = {"bits": 4, "group_size": 32, "sym": symmetric, "checkpoint_format": format}
    packed.config["quantization_config"] = {"quant_method": "gptq", **settings}
    for name in [name for name in plain.tensors if "experts" in name]:
        rows, columns = packed.tensors.pop(name).shape
        codes = torch.randint(16, (rows, columns), generator=generator)
        zeros = torch.randint(16, (rows, columns // 32), generator=generator)
        zeros = torch.full_like(zeros, 8) if symmetric else zeros
        plain.tensors[name] = (codes - zeros.repeat_interleave(32, 1)) / 64
        prefix = name.removesuffix("weight")
        packed.tensors[f"{prefix}qweight"] = pack_nibbles(codes).T.int()
        packed.tensors[f"{prefix}qzeros"] = (pack_nibbles(zeros.T) - taken).int()
        packed.tensors[f"{prefix}scales"] = torch.full(zeros.T.shape, 1 / 64).half()
    expected = mf.load_block(plain.save(tmp_path / "plain"))(X)
    assert relative_error(mf.load_block(packed.save(tmp_path / "packed"))(X), expected) < 1e-3


REPORTED = [
    "gptq-zero-point-of-0",
    "minimax-fp8-fmt",
    "minimax-rotary-dim",
    "modelopt-mxfp8",
    "mixtral-stacked-resave",
    "qwen35-stacked",
]


@pytest.mark.parametrize("folder", REPORTED)
def test_reported_checkpoints(vectors, folder):
    assert {path.parent.name for path in vectors.glob("reported/*/config.json")} == {*REPORTED}
    pytest.importorskip("transformers")
    path = vectors / "reported" / folder
    expected = load_file(path / "expected.safetensors")
    logits = mf.from_pretrained(path, dtype=torch.float32, progress=False)(expected["input_ids"])[0]
    errors = (logits - expected["logits"]).norm(dim=-1) / expected["logits"].norm(dim=-1)
    assert errors.max() < 0.02


def saved_model(folder, model_type, change=None, **settings):
    pytest.importorskip("transformers")
    stock = random_model(model_type, num_local_experts=4, head_dim=32, **settings)
    for name, parameter in stock.named_parameters():
        if "self_attn" in name and parameter.dim() == 2:  # So that positions matter.
            parameter *= 8
    stock.save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | (change or {})))
    return stock


def test_rotary_dim_alone_says_how_much_is_rotated(tmp_path):
    released = {"rope_parameters": None, "partial_rotary_factor": None, "rotary_dim": 16}
    stock = saved_model(tmp_path, "minimax_m2", released, partial_rotary_factor=0.5)
    logits = mf.from_pretrained(tmp_path, progress=False)(IDS).logits
    assert relative_error(logits, stock(IDS).logits) < 0.01


@pytest.mark.parametrize(
    ("model_type", "settings"), [("mixtral", {}), ("minimax_m2", {"partial_rotary_factor": 0.25})]
)
def test_a_rotary_dim_that_would_be_ignored_is_refused(tmp_path, model_type, settings):
    saved_model(tmp_path, model_type, {"rotary_dim": 16}, **settings)
    with pytest.raises(NotImplementedError, match="rotary_dim is 16"):
        mf.from_pretrained(tmp_path, progress=False)


@pytest.mark.parametrize(
    "key", ["tie_word_embeddings", "rms_norm_eps", "rotary_dim", "norm_topk_prob"]
)
def test_a_whole_models_settings_have_types_too(tmp_path, key):
    saved_model(tmp_path, "minimax_m2", {key: "0"})
    with pytest.raises(ValueError, match=rf"{tmp_path.name}/config\.json: .*{key}"):
        mf.from_pretrained(tmp_path, progress=False)


@pytest.mark.parametrize("part", ["MixtralSparseMoeBlock", "MixtralExperts"])
@pytest.mark.parametrize("quantize", [None, "mxfp4"])
def test_a_flag_of_a_later_transformers_stops_the_load(tmp_path, monkeypatch, part, quantize):
    saved_model(tmp_path, "mixtral")
    from transformers.models.mixtral import modeling_mixtral

    kind = getattr(modeling_mixtral, part)
    build, forward = kind.__init__, kind.forward

    def later_build(self, config):
        build(self, config)
        self.amplifies = getattr(config, "amplifies", False)

    monkeypatch.setattr(kind, "__init__", later_build)
    monkeypatch.setattr(kind, "forward", lambda s, *a: forward(s, *a) * (1 + 0.03 * s.amplifies))
    mf.from_pretrained(tmp_path, progress=False, quantize=quantize)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"amplifies": True}))
    with pytest.raises(NotImplementedError, match=r"MixtralSparseMoeBlock computes .* amplifies"):
        mf.from_pretrained(tmp_path, progress=False, quantize=quantize)


def test_a_parameter_of_a_later_transformers_stops_the_load(tmp_path, monkeypatch):
    saved_model(tmp_path, "mixtral")
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock as kind

    build = kind.__init__

    def later_build(self, config):
        build(self, config)
        self.gain = torch.nn.Parameter(torch.ones(1))

    monkeypatch.setattr(kind, "__init__", later_build)
    with pytest.raises(NotImplementedError, match=r"MixtralSparseMoeBlock computes .*\.gain is"):
        mf.from_pretrained(tmp_path, progress=False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["qwen2_moe", "nemotron_h"])
def test_autocast_changes_nothing_in_a_block(tmp_path, device, model_type, dtype):
    """Together they have all that torch computes: both gates and the latent projections."""
    pytest.importorskip("transformers")
    sizes = {"moe_intermediate_size": 32, "hidden_size": 128, "num_hidden_layers": 1}
    if model_type == "qwen2_moe":
        sizes |= {"num_experts": 8, "shared_expert_intermediate_size": 32}
    else:
        sizes |= {"layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 32}
        sizes |= {"n_routed_experts": 8, "moe_latent_size": 32}
    random_model(model_type, **sizes).save_pretrained(tmp_path)
    block, x = mf.load_block(tmp_path, device=device), X.to(device)
    with torch.autocast(device.type, dtype):
        found = block.router_logits(x), block(x), mf.load_block(tmp_path, device=device)(x)
    torch.testing.assert_close(found, (block.router_logits(x), block(x), block(x)), rtol=0, atol=0)


def test_the_benchmark_reads_settings_beside_the_config(tmp_path):
    from moefuse.bench._model_config import ModelConfig

    draft = random_fp8_draft(128, 128, 2)
    del draft.config["quantization_config"]
    draft.side_files["quant_config.json"] = {"w_bit": 4, "q_group_size": 64}
    assert ModelConfig(draft.save(tmp_path)).format() == ("int4", 64)
