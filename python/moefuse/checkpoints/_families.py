"""The model families: where each keeps a block's tensors, and how it routes."""

from dataclasses import dataclass, field, replace

from moefuse.checkpoints._settings import Json


@dataclass(frozen=True)
class Family:
    """Names are relative to the block, except `block` and `module`, which are within a layer."""

    block: str = "mlp"
    module: str | None = None  # What transformers calls the block, if not `block`.
    router: str = "gate"
    # Gate, up and down of one expert. Without gating there is no gate.
    projections: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    # Where W1 and W2 are when a file stacks the experts.
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
    interleaved: bool = False
    biases: bool = False  # Whether the router and the routed experts have them.

    method: str = "softmax"  # The config's norm_topk_prob is read for softmax and deepseek_v3.
    selection_bias: str | None = None
    weight_on_input: bool = False

    activation_key: str = "hidden_act"
    swiglu_alpha_beta: tuple[float, float] | None = None  # Not in any config.

    shared: str | None = None
    shared_width_key: str | None = None  # Without it, n_shared_experts times an expert's width.
    shared_gate: str | None = None
    latent: tuple[str, str] | None = None
    bias_key: str | None = None  # Says whether the shared and latent projections have biases.

    returns_pair: bool = False  # transformers' decoder layer unpacks two results from the block.
    model_type: str | None = None  # What transformers calls the model, if not the config's name.
    defaults: Json = field(default_factory=dict)  # transformers' values for keys that are absent.


_MIXTRAL = Family(
    block="block_sparse_moe", module="mlp", projections=("w1", "w3", "w2"), method="renormalize"
)
_QWEN2 = Family(
    shared="shared_expert",
    shared_width_key="shared_expert_intermediate_size",
    shared_gate="shared_expert_gate",
)
_GLM = Family(
    method="deepseek_v3",
    selection_bias="gate.e_score_correction_bias",
    shared="shared_experts",
    defaults={"norm_topk_prob": True},
)
_DEEPSEEK = replace(
    _GLM,
    model_type="deepseek_v3",
    defaults={"norm_topk_prob": True, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
)
_GRANITE = Family(
    block="block_sparse_moe",
    router="router.layer",
    stacked=("input_linear", "output_linear"),
    method="renormalize",
)

FAMILIES = {
    "mixtral": _MIXTRAL,
    "minimax_m2": replace(_MIXTRAL, method="minimax2", selection_bias="e_score_correction_bias"),
    "qwen2_moe": _QWEN2,
    "qwen3_moe": Family(),
    "qwen3_next": replace(_QWEN2, defaults={"norm_topk_prob": True}),
    "olmoe": Family(),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "glm4_moe": _GLM,
    "gpt_oss": Family(
        router="router",
        interleaved=True,
        biases=True,
        method="renormalize",
        swiglu_alpha_beta=(1.702, 1.0),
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
