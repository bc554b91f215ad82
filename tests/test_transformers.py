"""Whole transformers models, through from_pretrained and through experts_implementation."""

import copy
import os
import subprocess
import sys

import pytest
import torch

import moefuse as mf
from checkpoint_tools import (
    error_limit,
    random_model,
    relative_error,
)
from samples import every_sample

pytest.importorskip("transformers")

IDS = torch.randint(3, 48, (2, 7), generator=torch.Generator().manual_seed(0))
MLA = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 8}
# What the samples lack: dense layers, tied heads, and latent experts.
MODELS = {
    "olmoe": {"num_experts": 5},
    "mixtral": {"num_local_experts": 4, "hidden_act": "gelu"},
    "minimax_m2": {"num_local_experts": 4, "head_dim": 32},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32, "intermediate_size": 64},
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True},
    "granitemoeshared": {"num_local_experts": 4, "shared_intermediate_size": 32},
    "granitemoehybrid": {
        "num_local_experts": 4,
        "shared_intermediate_size": 32,
        "layer_types": ["mamba", "attention"],
        "mamba_n_heads": 4,
        "mamba_d_state": 8,
        "mamba_chunk_size": 8,
    },
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32, "mlp_only_layers": [1]},
    "qwen3_next": {
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 48,
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "deepseek_v3": {
        **MLA,
        "n_routed_experts": 8,
        "n_group": 2,
        "topk_group": 1,
        "n_shared_experts": 2,
        "norm_topk_prob": False,
        "moe_intermediate_size": 32,
        "first_k_dense_replace": 1,
    },
    "llama4_text": {
        "num_local_experts": 4,
        "num_experts_per_tok": 1,
        "interleave_moe_layer_step": 2,
        "intermediate_size_mlp": 32,
        "head_dim": 32,
    },
    "nemotron_h": {
        **MAMBA,
        "layers_block_type": ["mamba", "moe", "attention"],
        "num_hidden_layers": 3,
        "chunk_size": 8,
        "n_routed_experts": 6,
        "moe_intermediate_size": 48,
        "moe_latent_size": 32,
        "moe_shared_expert_intermediate_size": 96,
        "routed_scaling_factor": 5.0,
    },
}


def load(path, **options):
    return mf.from_pretrained(path, progress=False, **options)


def generation_error(model, stock):
    """Of the logits of three cached steps. Comparing the tokens would trip over near-ties."""
    result = model.generate(
        IDS,
        attention_mask=torch.ones_like(IDS),
        max_new_tokens=3,
        min_new_tokens=3,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return relative_error(torch.stack(result.logits, 1), stock(result.sequences).logits[:, -4:-1])


def run_python(code):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


@every_sample
def test_logits_match_transformers(samples, folder, device):
    expected = samples.expected(folder, device)
    model = load(samples.path(folder), device=device)
    logits = model(expected["input_ids"]).logits
    assert relative_error(logits, expected["logits"]) < error_limit(folder, device)
    assert sum(isinstance(module, mf.Block) for module in model.modules()) == 1
    generated = model.generate(expected["input_ids"], max_new_tokens=2, min_new_tokens=2)
    assert generated.shape == (4, 8)


@pytest.mark.parametrize("model_type", MODELS)
def test_models_that_transformers_saved(tmp_path, model_type):
    stock = random_model(model_type, **MODELS[model_type])
    stock.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert model.dtype == torch.float32
    assert relative_error(model(IDS).logits, stock(IDS).logits) < 0.01
    assert generation_error(model, stock) < 0.01
    tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert tied == stock.config.tie_word_embeddings


@pytest.mark.parametrize("folder", ["kimik2-ct-int4-g32", "llama4-bf16"])
def test_text_model_of_a_multimodal_release(samples, tmp_path, folder):
    """With a draft head, cache scales, and a config that points at code which is not there."""
    source = samples.draft(folder)
    for name in ("model.layers.1.eh_proj.weight", "model.layers.0.self_attn.k_scale"):
        source.tensors[name] = torch.ones(1)
    source.rename(lambda name: f"language_model.{name}")
    source.tensors["vision_model.weight"] = torch.ones(1)
    source.config["model_type"] = source.config["model_type"].replace("deepseek_v3", "kimi_k2")
    source.config["auto_map"] = {"AutoModelForCausalLM": "modeling_absent.Model"}
    source.config["_attn_implementation"] = "absent"
    source.config = {"model_type": "wrapper", "text_config": source.config}
    expected = samples.expected(folder)
    logits = load(source.save(tmp_path))(expected["input_ids"]).logits
    assert relative_error(logits, expected["logits"]) < 0.015


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("model.norm.weight", None, "is missing"),
        ("lm_head.weight", None, "is missing"),
        ("model.norm.weight", torch.ones(64), r"has shape \[64\]"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "is left over"),
        ("model.layers.0.self_attn.q_norm.weight", torch.ones(32), "is left over"),
    ],
)
def test_tensors_outside_the_blocks_are_checked(samples, tmp_path, name, value, cause):
    source = samples.draft("mixtral-bf16")
    source.tensors = {k: v for k, v in (source.tensors | {name: value}).items() if v is not None}
    with pytest.raises(ValueError, match=f"model.safetensors: {name} {cause}"):
        load(source.save(tmp_path))


def test_the_memory_footprint_counts_the_experts(samples):
    from transformers import AutoModelForCausalLM

    folder = samples.path("mixtral-bf16")
    stock = AutoModelForCausalLM.from_pretrained(folder).get_memory_footprint()
    model = mf.from_pretrained(folder, progress=False)
    assert model.get_memory_footprint() == pytest.approx(stock, rel=0.01)


def test_quantize_and_progress(samples, capsys):
    model = mf.from_pretrained(samples.path("mixtral-bf16"), quantize="mxint4")
    assert "Loading" in capsys.readouterr().err
    assert model.model.layers[0].mlp.formats == ("mxint4", "mxint4")
    expected = samples.expected("mixtral-bf16")
    logits = model.float()(expected["input_ids"]).logits
    assert 0.015 < relative_error(logits, expected["logits"]) < 0.3
    with pytest.raises(NotImplementedError, match="output_router_logits"):
        model(expected["input_ids"], output_router_logits=True)


@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss", "deepseek_v3", "nemotron_h"])
def test_experts_implementation(device, model_type):
    model = random_model(model_type, **MODELS[model_type]).to(device)
    expected = model(IDS.to(device)).logits
    model.set_experts_implementation("moefuse")
    assert 0 < relative_error(model(IDS.to(device)).logits, expected) < 0.01


def test_experts_implementation_follows_the_weights(tmp_path):
    from transformers import AutoModelForCausalLM

    stock = random_model("olmoe", **MODELS["olmoe"])
    stock.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moefuse")
    assert generation_error(model, stock) < 0.01
    with pytest.raises(NotImplementedError, match="inference"):
        model(IDS).logits.sum().backward()

    stock.model.layers[0].mlp.experts.down_proj.neg_()
    model.load_state_dict(stock.state_dict())
    for each in (model, copy.deepcopy(model)):
        assert relative_error(each(IDS).logits, stock(IDS).logits) < 0.01


@pytest.mark.parametrize("model_type", ["gpt_oss", "mixtral"])
def test_experts_implementation_skips_other_ranks_slots_and_compiles(model_type):
    model = random_model(model_type, **MODELS[model_type])
    experts = model.model.layers[0].mlp.experts
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    ids, weights = torch.tensor([[0, 4], [4, 4], [3, 1]]), torch.tensor([[0.5, 0], [0, 0], [1, 2]])
    expected = experts(x, ids.clamp(max=3), weights)
    model.set_experts_implementation("moefuse")
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert relative_error(compiled(x, ids, weights), expected) < 0.01


def test_experts_implementation_refuses_unknown_activations(monkeypatch):
    model = random_model("olmoe", **MODELS["olmoe"], hidden_act="mish")
    model.set_experts_implementation("moefuse")
    with pytest.raises(NotImplementedError, match="MishActivation"):
        model(IDS)
    monkeypatch.setattr(type(model.model.layers[0].mlp.experts), "_apply_gate", lambda self, z: z)
    with pytest.raises(NotImplementedError, match="OlmoeExperts has an activation of its own"):
        model(IDS)


@pytest.mark.parametrize(
    "imports",
    [
        "import moefuse, sys; assert 'transformers' not in sys.modules",
        "import transformers.integrations.moe, moefuse",
    ],
)
def test_registration_in_either_import_order(imports):
    check = "from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as known"
    run_python(f"{imports}; {check}; assert 'moefuse' in known")
