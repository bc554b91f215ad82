"""What is timed: layers, the named ones among them, and the choices made around a layer."""

from dataclasses import dataclass, replace
from typing import Any

from moefuse._plain import GATED


@dataclass(frozen=True)
class Routing:
    """The arguments of a Router. They matter only when a call starts from logits."""

    method: str = "renormalize"
    n_group: int | None = None
    topk_group: int | None = None
    scale: float | None = None
    bias: bool = False


@dataclass(frozen=True)
class Shared:
    """A shared expert, in BF16 or in the routed experts' format. Only a whole block has it."""

    intermediate: int
    bf16: bool = False
    gate: bool = False


@dataclass(frozen=True)
class Workload:
    """One rank's share of a layer: `local_experts` of the `experts`, from `expert_offset` on."""

    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    local_experts: int
    expert_offset: int = 0
    activation: str = "swiglu"
    alpha: float | None = None
    beta: float | None = None
    limit: float | None = None
    bias: bool = False
    weight_on_input: bool = False
    routing: Routing = Routing()
    shared: Shared | None = None
    latent: bool = False  # Whether the model's block has projections or norms around these experts.

    def __post_init__(self) -> None:
        for size in ("hidden", "intermediate", "experts", "top_k", "local_experts"):
            if getattr(self, size) < 1:
                raise ValueError(f"{size} is {getattr(self, size)}; it must be at least 1")
        if self.top_k > self.experts:
            raise ValueError(f"top_k is {self.top_k}, but there are only {self.experts} experts")
        if not 0 <= self.expert_offset <= self.experts - self.local_experts:
            raise ValueError(
                f"{self.local_experts} local experts from offset {self.expert_offset} "
                f"do not lie within the {self.experts} experts"
            )

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    @property
    def w1_rows(self) -> int:
        return self.intermediate * (2 if self.gated else 1)


@dataclass(frozen=True)
class Case:
    """Everything that decides the weights, the inputs and the layer, the token count aside."""

    workload: Workload
    format: str = "bf16"
    device: str = "cuda"
    act_format: str = "auto"
    group_size: int | None = None
    backend: str | None = None
    distribution: str = "uniform"
    from_logits: bool = False
    input_dtype: str = "bfloat16"
    quantized_input: bool = False
    seed: int = 42
    block: bool = False  # Whether a call starts from x alone, and adds any shared expert.
    adapters: int = 0  # LoRA adapters on W1 and W2, one of which each token names.
    adapter_rank: int = 0
    resident_experts: int | None = None
    cache_hits: bool = False  # Whether the routes keep to that many experts.

    @property
    def is_variant(self) -> bool:
        """Whether it has adapters or a cache, and so is timed beside the layer without them."""
        return bool(self.adapters or self.resident_experts)

    @property
    def shared(self) -> "Case | None":
        """A block's shared expert, as a layer of one expert."""
        shared = self.workload.shared
        if shared is None or not self.block:
            return None
        sizes = {"experts": 1, "top_k": 1, "local_experts": 1, "expert_offset": 0}
        alone: Any = {"intermediate": shared.intermediate, "weight_on_input": False, **sizes}
        case = replace(self, workload=replace(self.workload, **alone), block=False)
        if shared.bf16:
            return replace(case, format="bf16", act_format="bf16", group_size=None)
        return replace(case, act_format="bf16") if self.act_format == "adaptive" else case


def usual_act_format(format: str) -> str:
    """What the suite pairs a weight format with. Any other pairing is a result of its own."""
    return format if format in ("fp8_tensor", "fp8_block") else "bf16"


_DEEPSEEK = Routing("deepseek_v3", n_group=8, topk_group=4, scale=2.5, bias=True)
_KIMI = Routing("deepseek_v3", scale=2.827, bias=True)
_NEMOTRON = Routing("deepseek_v3", scale=5.0, bias=True)
_GLM = Routing("deepseek_v3", scale=1.0, bias=True)
_GLM_5 = Routing("deepseek_v3", scale=2.5, bias=True)
_SITU: Any = {"activation": "situ", "alpha": 4.0, "beta": 25.0}
_QWEN = Routing("renormalize_naive")

# Each workload, with the formats in which the suite runs it.
_SUITE = [
    (Workload("qwen3-30b", 2048, 768, 128, 8, 128, routing=_QWEN), ["bf16", "fp8_block", "nvfp4"]),
    (Workload("mixtral-8x7b", 4096, 14336, 8, 2, 8), ["bf16", "fp8_tensor"]),
    (
        Workload("deepseek-v3-tp8", 7168, 256, 256, 8, 256, routing=_DEEPSEEK, shared=Shared(256)),
        ["fp8_block", "mxfp4"],
    ),
    (
        Workload("deepseek-v3-ep8", 7168, 2048, 256, 8, 32, routing=_DEEPSEEK, shared=Shared(256)),
        ["fp8_block"],
    ),
    (Workload("gpt-oss-120b", 2880, 2880, 128, 4, 128), ["mxfp4"]),
    (
        Workload(
            "kimi-k2-tp8", 7168, 256, 384, 8, 384, routing=_KIMI, shared=Shared(256, bf16=True)
        ),
        ["mxint4"],
    ),
    (
        Workload(
            "nemotron-3-super",
            1024,
            2688,
            512,
            22,
            512,
            activation="relu2",
            routing=_NEMOTRON,
            latent=True,
        ),
        ["bf16"],
    ),
]
_OTHERS = [
    (
        Workload(
            "gpt-oss-120b-clamp-bias",
            2880,
            2880,
            128,
            4,
            128,
            alpha=1.702,
            beta=1.0,
            limit=7.0,
            bias=True,
        ),
        ["mxfp4"],
    ),
    (
        Workload(
            "qwen3-next", 2048, 512, 512, 10, 512, routing=_QWEN, shared=Shared(512, gate=True)
        ),
        ["fp8_block"],
    ),
    (Workload("glm-4.5-air", 4096, 1408, 128, 8, 128, routing=_GLM, shared=Shared(1408)), ["bf16"]),
    (
        Workload(
            "nemotron-3-nano",
            2688,
            1856,
            128,
            6,
            128,
            activation="relu2",
            routing=Routing("deepseek_v3", scale=2.5, bias=True),
            shared=Shared(3712),
        ),
        ["nvfp4"],
    ),
    (Workload("granite-3b", 1536, 512, 40, 8, 40), ["mxint4"]),
    (Workload("deepseek-v4-flash-ep4", 4096, 2048, 256, 6, 64, limit=10.0), ["mxfp4"]),
    (Workload("glm-5-tp8", 6144, 256, 256, 8, 256, routing=_GLM_5), ["fp8_block"]),
    (Workload("qwen3.5-397b-tp4", 4096, 256, 512, 10, 512, routing=_QWEN), ["nvfp4"]),
    (
        Workload("kimi-k3-ep16", 3584, 3072, 896, 16, 56, **_SITU, routing=_GLM, latent=True),
        ["mxfp4"],
    ),
    (Workload("gemma-4-26b", 2816, 704, 128, 8, 128, activation="geglu_tanh"), ["bf16"]),
]

WORKLOADS = {workload.name: workload for workload, _ in _SUITE + _OTHERS}
USUAL_FORMATS = {workload.name: formats for workload, formats in _SUITE + _OTHERS}
SUITE_WORKLOADS = [workload.name for workload, _ in _SUITE]
SUITE_TOKENS = [1, 8, 64, 512, 4096, 16384]
BLOCK_SUITE = {
    "qwen3-30b": ["bf16", "nvfp4"],
    "qwen3-next": ["fp8_block"],
    "deepseek-v3-tp8": ["fp8_block"],
    "kimi-k2-tp8": ["mxint4"],
}
BLOCK_TOKENS = [1, 8, 64, 4096]
