"""A tiny random model of every family that transformers runs through its experts interface.

The families are found in transformers' source, and each default config is shrunk by rule.
"""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

# The first that has a model type builds it.
HEADS = ["IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "MULTIMODAL_LM", "PRETRAINING", "TOKEN_CLASSIFICATION"]
LAYERS, VOCABULARY = 4, 96
# The largest value of each integer setting, by the first pattern that fits its name.
LIMITS = {
    r".*vocab_size.*": VOCABULARY,
    r".*(token_id|token_index)": 0,
    r"(num_)?(hidden_|encoder_|decoder_)?layers|depth": LAYERS,
    r"first_k_dense_replace|num_dense_layers|num_hash_layers|.*shared_experts?": 1,
    r".*per_tok(en)?|top_k_experts|moe_top_?k|moe_k|top_k": 2,
    r".*n_group|topk_group|num_expert_group|n_groups": 1,
    r".*experts|.*expert_num": 6,
    r".*heads?(_num)?|o_groups": 2,
    r"qk_(no|ro)pe_head_dim": 16,
    r".*head_(dim|size)|.*_rank|.*state(_size)?|.*chunk_size": 32,
    r".*(intermediate|ffn|expert|mlp).*(size|dim|width)": 32,
    r".*(hidden|embed|model|out|proj).*(size|dim)|d_model|.*latent_size": 64,
}
# What the rules cannot know, by model type.
SPARSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
TOP_2 = {"num_experts_per_tok": 2}
GEMMA = {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32, "global_head_dim": 32}
LIMITED = {"swiglu_limits": [0, 0, 1.0, 2.0], "swiglu_limits_shared": [0, 0, 0, 1.0]}


def rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "mrope_section": list(sections)}}


SPECIAL = {
    "deepseek_ocr2_text": SPARSE | TOP_2,
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [32, 64], "output_channels": 32},
    "deepseek_v2": TOP_2,
    "diffusion_gemma": {
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 16,
        }
    },
    "diffusion_gemma_text": GEMMA,
    "dots1": TOP_2 | {"n_routed_experts": 6, "n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}},
    "dots3_note_vision_encoder": SPARSE | {"adapter_in_dim": 64},
    "dots3_note_audio_encoder": {"adapter_input_size": 64},
    "ernie4_5_vl_moe_text": rope(6, 6, 4) | {"moe_intermediate_size": [48, 32]},
    "gemma4_text": GEMMA | {"enable_moe_block": True},
    "glm4v_moe_text": rope(2, 3, 3),
    "granitemoehybrid": {"mamba_d_head": 64, "layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_moe": {"head_dim": 32, "num_experts": 6, "moe_topk": 2},
    "hy_v4_vl_text": rope(2, 3, 3),
    "inkling_vision": {"patch_size": 4, "num_hidden_layers": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark_audio": {"hidden_sizes": (16, 16, 32, 32)},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "step3p5": SPARSE | LIMITED | {"sliding_window": 8},
}


def model_classes():
    """The name of a class for each model type."""
    tables = (getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in HEADS[::-1])
    return {name: kind for table in tables for name, kind in table.items()}


def find_families():
    """For each folder of transformers that uses the interface, its model types that have a head."""
    root = Path(transformers.__file__).parent / "models"
    sources = sorted(root.glob("*/modeling_*.py"))
    uses = (each for each in sources if b"\n@use_experts_implementation" in each.read_bytes())
    families = {source.parent.name: [] for source in uses}
    for name in model_classes():
        families.get(configuration_auto.model_type_to_module_name(name), []).append(name)
    return families


def shrunk(config):
    """The arguments that make a small config of the same class."""
    settings = {}
    for field in dataclasses.fields(config):
        name, value = field.name, vars(config).get(field.name)
        limit = next((size for key, size in LIMITS.items() if re.fullmatch(key, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type, **shrunk(value)}
        elif type(value) is int and limit is not None:
            settings[name] = min(value, limit)
    return settings | SPECIAL.get(config.model_type, {})


def tiny_model(model_type):
    """In FP32, with weights that are exact in BF16 and experts that dominate the logits."""
    kind = configuration_auto.CONFIG_MAPPING[model_type]
    config = kind(**shrunk(kind()))
    build = getattr(transformers, model_classes()[model_type])._from_config
    with torch.device("meta"):
        size = build(config).num_parameters()
    assert size < 1e7, f"{model_type} has {size} parameters; add to LIMITS or SPECIAL"
    torch.manual_seed(0)
    model = build(config, experts_implementation="eager", dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if re.search(r"expert|gate\.|router", name):
            tensor.normal_(std=0.15)
        tensor.copy_(tensor.bfloat16())
    return model.eval().requires_grad_(False)
