"""The model families: where each keeps a block's tensors, and what it computes from them."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from moefuse.checkpoints._settings import Json

_GATED = ("gate_proj", "up_proj", "down_proj")
_NUMBERED = ("w1", "w3", "w2")


class Formula(NamedTuple):
    """One of the layer's activations. A constant is a number, or the config's key for one."""

    name: str
    alpha: float | str | None = None
    beta: float | str | None = None
    limit: str | None = None
    # Keys of lists with a limit for each layer, for the routed and the shared experts.
    # Where that is 0 or null, the activation is plain swiglu.
    layer_limits: tuple[str, str] | None = None


@dataclass(frozen=True)
class Family:
    """Names are relative to the block, except `block` and `module`, which are within a layer."""

    block: str = "mlp"  # Empty if the parts lie in the layer itself.
    module: str | None = None  # What transformers calls the block, if not `block`.
    # The other fields that differ where transformers re-saved the model with its own names.
    resaved: Json = field(default_factory=dict)
    router: str = "gate"
    experts: str = "experts"  # Followed by an expert's number.
    # Gate, up and down of one expert. Without gating there is no gate.
    projections: tuple[str, ...] = _GATED
    # Where W1 and W2, or else all the projections, are when a file stacks the experts.
    stacked: tuple[str, ...] = ("experts.gate_up_proj", "experts.down_proj")
    interleaved: bool = False
    biases: bool = False  # Whether the router and the routed experts have them.

    method: str = "softmax"  # The config's norm_topk_prob is read for softmax and deepseek_v3.
    selection_bias: str | None = None
    scale_key: str | None = None  # Of the factor on the routed experts' weights.
    hash_table: str | None = None  # In the layers that route by token id, in place of the bias.
    expert_scale: str | None = None  # [E], on the final weights.
    weight_on_input: bool = False

    activation_key: str = "hidden_act"
    formulas: dict[str, Formula] | None = None  # By that key's value, in place of ACTIVATIONS.

    shared: str | None = None
    shared_projections: tuple[str, ...] | None = None  # If not `projections`.
    shared_width_key: str | None = None  # Without it, n_shared_experts times an expert's width.
    shared_gate: str | None = None
    latent: tuple[str, str] | None = None
    bias_key: str | None = None  # Says whether the shared and latent projections have biases.
    # The gains of RMS norms, by their place: "router_input", whose norm also divides by √H,
    # "routed_input", "routed_output", "shared_input", "shared_output" and "output".
    norms: dict[str, str] = field(default_factory=dict)
    norm_key: str | None = None  # Says whether the norms are there.

    format_key: str | None = None  # Beside quantization_config, for the routed experts alone.

    returns_pair: bool = False  # transformers' decoder layer unpacks two results from the block.
    model_type: str | None = None  # What transformers calls the model, if not the config's name.
    defaults: Json = field(default_factory=dict)  # transformers' values for keys that are absent.
    required: tuple[str, ...] = ()  # Keys that have no safe default.
    fixed: Json = field(default_factory=dict)  # Keys that are absent or have this value.
    spellings: dict[str, str] = field(default_factory=dict)  # The family's own for a usual key.


_MIXTRAL = Family(
    block="block_sparse_moe", module="mlp", projections=_NUMBERED, method="renormalize"
)
_MINIMAX = replace(
    _MIXTRAL,
    method="minimax2",
    selection_bias="e_score_correction_bias",
    fixed={"scoring_func": "sigmoid", "use_routing_bias": True},
)
_QWEN2 = Family(
    shared="shared_expert",
    shared_width_key="shared_expert_intermediate_size",
    shared_gate="shared_expert_gate",
)
_ALWAYS_NORMALIZED = {"norm_topk_prob": True}
_GLM = Family(
    method="deepseek_v3",
    scale_key="routed_scaling_factor",
    selection_bias="gate.e_score_correction_bias",
    shared="shared_experts",
    defaults={"norm_topk_prob": True},
    fixed={"scoring_func": "sigmoid", "topk_method": "noaux_tc"},
)
_DEEPSEEK = replace(
    _GLM,
    model_type="deepseek_v3",
    defaults={"norm_topk_prob": True, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
)
_DEEPSEEK_V4 = Family(
    block="ffn",
    module="mlp",
    resaved={"selection_bias": _GLM.selection_bias, "shared_projections": _GATED},
    projections=_NUMBERED,
    method="sqrt_softplus",
    selection_bias="gate.bias",
    scale_key="routed_scaling_factor",
    hash_table="gate.tid2eid",
    formulas={"silu": Formula("swiglu", limit="swiglu_limit")},
    shared="shared_experts",
    bias_key="mlp_bias",
    format_key="expert_dtype",
    model_type="deepseek_v4",
    required=("routed_scaling_factor", "swiglu_limit"),
    fixed={"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", **_ALWAYS_NORMALIZED},
)
_GRANITE = Family(
    block="block_sparse_moe",
    router="router.layer",
    resaved={"router": "router"},
    stacked=("input_linear", "output_linear"),
    method="renormalize",
)

FAMILIES = {
    "mixtral": _MIXTRAL,
    "minimax_m2": _MINIMAX,
    "minimax_m3_vl_text": replace(
        _MINIMAX,
        scale_key="routed_scaling_factor",
        # transformers writes "silu" for it.
        formulas=dict.fromkeys(
            ("swigluoai", "silu"), Formula("swiglu", "swiglu_alpha", 1.0, "swiglu_limit")
        ),
        shared="shared_experts",
        shared_projections=_GATED,
        shared_width_key="shared_intermediate_size",
        resaved={
            "selection_bias": _GLM.selection_bias,
            "shared_projections": ("gate_up_proj", "down_proj"),
        },
        required=("routed_scaling_factor", "swiglu_alpha", "swiglu_limit"),
        fixed=_MINIMAX.fixed | _ALWAYS_NORMALIZED | {"swiglu_beta": 1.0},
    ),
    "qwen2_moe": _QWEN2,
    "qwen3_moe": Family(),
    "qwen3_next": replace(_QWEN2, defaults={"norm_topk_prob": True}),
    "qwen3_vl_moe_text": Family(method="renormalize", fixed=_ALWAYS_NORMALIZED),
    "qwen3_5_moe_text": replace(_QWEN2, method="renormalize", fixed=_ALWAYS_NORMALIZED),
    "olmoe": Family(),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": replace(_DEEPSEEK, model_type=None),
    "deepseek_v4": _DEEPSEEK_V4,
    "deepseek_ref": _DEEPSEEK_V4,
    "kimi_k2": _DEEPSEEK,
    "kimi_linear": replace(
        _GLM,
        block="block_sparse_moe",
        module="mlp",
        projections=_NUMBERED,
        formulas={
            "silu": Formula("swiglu"),
            "situ": Formula("situ", "activation_situ_beta", "activation_situ_linear_beta"),
        },
        shared_projections=_GATED,
        latent=("routed_expert_down_proj", "routed_expert_up_proj"),
        norms={"routed_output": "routed_expert_norm.weight"},
        norm_key="latent_moe_use_norm",
        required=("routed_scaling_factor",),
        fixed=_GLM.fixed | {"moe_router_activation_func": "sigmoid", "use_grouped_topk": True},
        spellings={
            "num_experts_per_tok": "num_experts_per_token",
            "n_shared_experts": "num_shared_experts",
            "n_group": "num_expert_group",
            "norm_topk_prob": "moe_renormalize",
            "moe_latent_size": "routed_expert_hidden_size",
        },
    ),
    "glm4_moe": _GLM,
    "glm_moe_dsa": replace(_GLM, defaults=_GLM.defaults | {"routed_scaling_factor": 2.5}),
    "mimo_v2_flash": replace(_GLM, shared=None, fixed=_GLM.fixed | {"n_shared_experts": 0}),
    "step3p5": Family(
        block="",
        module="mlp",
        resaved={
            "router": "gate",
            "experts": "experts",
            "selection_bias": _GLM.selection_bias,
            "shared": "shared_experts",
        },
        router="moe.gate",
        experts="moe.experts",
        stacked=("moe.gate_proj", "moe.up_proj", "moe.down_proj"),
        method="minimax2",
        selection_bias="moe.router_bias",
        scale_key="moe_router_scaling_factor",
        formulas={
            "silu": Formula("swiglu_step", layer_limits=("swiglu_limits", "swiglu_limits_shared"))
        },
        shared="share_expert",
        shared_width_key="share_expert_dim",
        bias_key="mlp_bias",
        required=("moe_router_scaling_factor", "swiglu_limits", "swiglu_limits_shared"),
        fixed={
            "moe_router_activation": "sigmoid",
            "use_moe_router_bias": True,
            "norm_expert_weight": True,
        },
        spellings={
            "num_local_experts": "moe_num_experts",
            "num_experts_per_tok": "moe_top_k",
            "share_expert_dim": "share_expert_dims",
        },
    ),
    "gemma4_text": Family(
        block="",
        router="router.proj",
        method="renormalize",
        expert_scale="router.per_expert_scale",
        activation_key="hidden_activation",
        shared="mlp",
        shared_width_key="intermediate_size",
        norms={
            "router_input": "router.scale",
            "routed_input": "pre_feedforward_layernorm_2.weight",
            "routed_output": "post_feedforward_layernorm_2.weight",
            "shared_input": "pre_feedforward_layernorm.weight",
            "shared_output": "post_feedforward_layernorm_1.weight",
            "output": "post_feedforward_layernorm.weight",
        },
        defaults={"hidden_activation": "gelu_pytorch_tanh"},
        required=("enable_moe_block", "moe_intermediate_size"),
        fixed={"enable_moe_block": True, "use_double_wide_mlp": False},
        spellings={"num_experts_per_tok": "top_k_experts"},
    ),
    "gpt_oss": Family(
        router="router",
        interleaved=True,
        biases=True,
        method="renormalize",
        formulas=dict.fromkeys(("silu", "swish"), Formula("swiglu", 1.702, 1.0, "swiglu_limit")),
        returns_pair=True,
        defaults={"swiglu_limit": 7.0},
    ),
    "llama4_text": Family(
        block="feed_forward",
        router="router",
        method="llama4",
        weight_on_input=True,
        shared="shared_expert",
        returns_pair=True,
    ),
    # The shared MLP of the later Granites is beside the block, not in it.
    "granitemoe": _GRANITE,
    "granitemoeshared": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "nemotron_h": replace(
        _GLM,
        block="mixer",
        projections=("up_proj", "down_proj"),
        activation_key="mlp_hidden_act",
        shared_width_key="moe_shared_expert_intermediate_size",
        bias_key="mlp_bias",
        latent=("fc1_latent_proj", "fc2_latent_proj"),
        defaults={"norm_topk_prob": True, "mlp_hidden_act": "relu2"},
    ),
}

# The multimodal models whose text_config need not name its family.
WRAPPERS = {
    "minimax_m3": "minimax_m3_vl_text",
    "minimax_m3_vl": "minimax_m3_vl_text",
    "step3p7": "step3p5",
}

# A config's activation, as the layer's gated one and its plain one.
ACTIVATIONS = {
    "silu": ("swiglu", "silu"),
    "swish": ("swiglu", "silu"),
    "gelu": ("geglu", "gelu"),
    "gelu_new": ("geglu_tanh", None),
    "gelu_pytorch_tanh": ("geglu_tanh", None),
    "relu": (None, "relu"),
    "relu2": (None, "relu2"),
}
