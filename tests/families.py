"""Tiny models of the families whose blocks `samples.py` cannot take apart.

They are multimodal, or their layers differ, or a block needs more than x. transformers builds and
saves each, and its own modules give the expected values. Kimi K3, which it lacks, has formulas.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from checkpoint_tools import Draft

HIDDEN, VOCABULARY, LAYERS = 64, 48, 2
COMMON = {
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "intermediate_size": 112,
    "moe_intermediate_size": 96,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {
    **dict.fromkeys(("depth", "num_hidden_layers"), 1),
    **dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 32),
    **dict.fromkeys(("num_heads", "num_attention_heads", "num_key_value_heads"), 2),
    "deepstack_visual_indexes": [],
}
QWEN = {"num_experts": 8, "num_experts_per_tok": 3}
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 1.75}
SIGMOID = ROUTED | {"n_group": 1, "topk_group": 1, "norm_topk_prob": True}
MLA = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
DEEPSEEK = SIGMOID | MLA | {"n_shared_experts": 1, "first_k_dense_replace": 1, "v_head_dim": 32}
SPARSE_ATTENTION = {"index_n_heads": 2, "index_head_dim": 32}
KIMI = {
    "num_experts": 8,
    "num_experts_per_token": 3,
    "num_shared_experts": 2,
    "num_expert_group": 2,
    "topk_group": 1,
    "moe_renormalize": False,
    "routed_scaling_factor": 1.75,
}


class Release(NamedTuple):
    """A model's settings, spelt as its makers spell them."""

    family: str
    settings: dict
    wrapper: str | None = None
    layers: tuple[int, ...] = (0, 1)  # Those with experts.
    is_one_call: bool = True


# The limits are low enough for x to reach them.
RELEASES = {
    "deepseek-v3.2": Release(
        "deepseek_v32", DEEPSEEK | SPARSE_ATTENTION | {"n_group": 4, "topk_group": 2}, layers=(1,)
    ),
    "deepseek-v4": Release(
        "deepseek_v4",
        ROUTED
        | SPARSE_ATTENTION
        | {"num_hash_layers": 1, "swiglu_limit": 1.0, "intermediate_size": None}
        | {"q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "num_key_value_heads": 1},
    ),
    "kimi-k2.6": Release("deepseek_v3", DEEPSEEK | {"head_dim": 16}, "kimi_k25", layers=(1,)),
    "kimi-linear": Release("kimi_linear", KIMI | MLA | {"linear_num_heads": 2}, layers=(1,)),
    "qwen3.5": Release(
        "qwen3_5_moe_text",
        QWEN | {"shared_expert_intermediate_size": 80, "layer_types": ["full_attention"] * LAYERS},
        "qwen3_5_moe",
    ),
    "qwen3-vl": Release("qwen3_vl_moe_text", QWEN, "qwen3_vl_moe"),
    "glm-5": Release("glm_moe_dsa", DEEPSEEK | SPARSE_ATTENTION, layers=(1,)),
    "gemma-4": Release(
        "gemma4_text",
        {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "rms_norm_eps": 0.25}
        | {"hidden_size_per_layer_input": 0, "global_head_dim": 32},
        "gemma4",
        is_one_call=False,
    ),
    "minimax-m3": Release(
        "minimax_m3_vl_text",
        {"num_local_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 1.75}
        | {"hidden_act": "swigluoai", "swiglu_alpha": 1.5, "swiglu_limit": 1.0}
        | {"intermediate_size": 96, "shared_intermediate_size": 32, "dense_intermediate_size": 48}
        | {"moe_intermediate_size": None, "moe_layer_freq": [0, 1], "rotary_dim": 16},
        "minimax_m3_vl",
        layers=(1,),
    ),
    "step-3.7": Release(
        "step3p5",
        {"moe_num_experts": 8, "moe_top_k": 3, "moe_router_scaling_factor": 1.75}
        | {"swiglu_limits": [0, 0.75], "swiglu_limits_shared": [1.0, 0.0]}
        | {"share_expert_dim": 80, "moe_layers_enum": "0,1"},
        "step3p7",
    ),
    "mimo-v2": Release(
        "mimo_v2_flash",
        SIGMOID | {"routed_scaling_factor": None, "v_head_dim": 32, "num_key_value_heads": 1},
        layers=(1,),
    ),
    "kimi-k3": Release(
        "kimi_linear",
        KIMI
        | {"num_expert_group": 1, "moe_renormalize": True, "hidden_act": "situ"}
        | {"activation_situ_beta": 1.5, "activation_situ_linear_beta": 0.75}
        | {"routed_expert_hidden_size": 32, "latent_moe_use_norm": True, "rms_norm_eps": 0.01},
        "kimi_k3",
        layers=(1,),
        is_one_call=False,
    ),
}


class Model(NamedTuple):
    draft: Draft  # With the makers' config.
    compute: Callable  # From a layer, FP32 x [B, T, H] and token ids [B, T].
    stock: torch.nn.Module | None = None


def makers_config(name):
    release = RELEASES[name]
    text = COMMON | release.settings
    text = {key: value for key, value in text.items() if value is not None or key not in COMMON}
    if release.wrapper not in ("minimax_m3_vl", "step3p7"):
        text["model_type"] = release.family
    return {"model_type": release.wrapper, "text_config": text} if release.wrapper else text


def random_values(name, shape):
    """Exact in BF16. Gains and scales differ enough for a mix-up of two to show."""
    is_gain = len(shape) == 1 and "bias" not in name
    return (0.5 + torch.rand(shape) if is_gain else 0.15 * torch.randn(shape)).bfloat16().float()


def gemma_block(layer, x):
    """Gemma 4 has no block module: this is what its layer adds when its attention adds nothing."""

    class Silent(torch.nn.Module):
        def forward(self, hidden_states, **_):
            return torch.zeros_like(hidden_states), None

    attention, layer.self_attn = layer.self_attn, Silent()
    y = layer(x) / layer.layer_scalar - x
    layer.self_attn = attention
    return y


def stock_model(name, folder):
    transformers = pytest.importorskip("transformers")
    release, settings = RELEASES[name], makers_config(name)
    kind = transformers.AutoModelForCausalLM
    if release.wrapper:
        kind = transformers.AutoModelForImageTextToText
        settings["projector_hidden_size"] = settings["merged_hidden_size"] = 32
        settings["vision_config"] = None if name == "gemma-4" else dict(VISION)
    config = transformers.AutoConfig.for_model(**settings)
    model = kind.from_config(config, dtype=torch.float32, experts_implementation="eager")
    model.eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.random_(config.n_routed_experts)
        elif ".layers." in key:
            tensor.copy_(random_values(key, tensor.shape))
    model.save_pretrained(folder)
    layers = model.get_decoder().layers

    def compute(layer, x, input_ids):
        if name == "gemma-4":
            return gemma_block(layers[layer], x)
        return layers[layer].mlp(x, *[input_ids] * (name == "deepseek-v4"))

    return Model(Draft(makers_config(name), Draft.read(folder).tensors), compute, model)


def kimi_k3(**changes):
    config = makers_config("kimi-k3")
    text = config["text_config"]
    text |= changes
    experts, latent = text["num_experts"], text["routed_expert_hidden_size"]
    width = text["moe_intermediate_size"]
    shapes = {
        "gate.weight": (experts, HIDDEN),
        "gate.e_score_correction_bias": (experts,),
        "routed_expert_down_proj.weight": (latent, HIDDEN),
        "routed_expert_norm.weight": (latent,),
        "routed_expert_up_proj.weight": (HIDDEN, latent),
    }
    routed = [[f"experts.{e}.w{n}.weight" for n in (1, 3, 2)] for e in range(experts)]
    shared = [f"shared_experts.{part}_proj.weight" for part in ("gate", "up", "down")]
    for names, size in [
        *((each, (width, latent)) for each in routed),
        (shared, (2 * width, HIDDEN)),
    ]:
        shapes |= zip(names, (size, size, size[::-1]), strict=True)
    w = {name: random_values(name, shape) for name, shape in shapes.items()}

    def mlp(names, x):
        a, b = text["activation_situ_beta"], text["activation_situ_linear_beta"]
        gate, up = (F.linear(x, w[name]) for name in names[:2])
        return F.linear(a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh(), w[names[2]])

    def compute(layer, x, input_ids):
        scores = F.linear(x, w["gate.weight"]).sigmoid()
        ids = (scores + w["gate.e_score_correction_bias"]).topk(text["num_experts_per_token"])[1]
        weights = torch.zeros_like(scores).scatter(-1, ids, scores.gather(-1, ids))
        weights *= text["routed_scaling_factor"] / weights.sum(-1, keepdim=True)
        v = F.linear(x, w["routed_expert_down_proj.weight"])
        y = sum(weights[..., e, None] * mlp(names, v) for e, names in enumerate(routed))
        y *= (y.square().mean(-1, keepdim=True) + text["rms_norm_eps"]).rsqrt()
        y = F.linear(y * w["routed_expert_norm.weight"], w["routed_expert_up_proj.weight"])
        return y + mlp(shared, x)

    prefix = "language_model.model.layers.1.block_sparse_moe."
    return Model(Draft(config, {prefix + name: each for name, each in w.items()}), compute)


def build_model(name, folder):
    """transformers' own save of it, config included, is left in `folder`."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return kimi_k3() if name == "kimi-k3" else stock_model(name, folder)


def random_tokens():
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 12, HIDDEN, generator=generator).bfloat16().float()
    return x, torch.randint(VOCABULARY, x.shape[:-1], generator=generator)
