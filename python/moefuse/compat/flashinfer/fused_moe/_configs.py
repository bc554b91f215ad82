"""The configs and packs of the unified API."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from moefuse.compat._checks import member, typed
from moefuse.compat.flashinfer.fused_moe._activations import ActivationConfig, SwiGLU
from moefuse.compat.flashinfer.fused_moe._backends import (
    BackendConfig,
    CuteDslConfig,
    TrtllmBf16Config,
    TrtllmFp4Config,
    TrtllmFp8BlockConfig,
    TrtllmFp8PerTensorConfig,
    TrtllmMxInt4Config,
    View,
)
from moefuse.compat.flashinfer.fused_moe._cutlass_backends import (
    CutlassBf16Config,
    CutlassW4A16Config,
)
from moefuse.compat.flashinfer.fused_moe._quant import QuantConfig
from moefuse.compat.flashinfer.fused_moe._routing import check_shared_experts
from moefuse.compat.flashinfer.tllm_enums import RoutingInputMode, RoutingMethodType


@dataclass(frozen=True)
class RoutingConfig:
    num_experts: int
    top_k: int
    method: RoutingMethodType = RoutingMethodType.Default
    n_group: int | None = None
    topk_group: int | None = None
    routed_scaling_factor: float | None = None


@dataclass(frozen=True)
class ExpertConfig:
    """`local_num_experts` leaves out the shared experts, and None means all the routed ones."""

    intermediate_size: int
    local_expert_offset: int = 0
    local_num_experts: int | None = None
    num_fused_shared_experts: int = 0


@dataclass(frozen=True)
class ExecutionConfig:
    enable_pdl: bool | None = None
    tune_max_num_tokens: int = 8192


@dataclass(frozen=True)
class MoEFinalizeConfig:
    do_finalize: bool = True
    use_fused_finalize: bool = True


@dataclass(frozen=True)
class BackendOptions:
    candidates: tuple[BackendConfig, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "candidates", tuple(self.candidates))

    def __iter__(self) -> Iterator[BackendConfig]:
        return iter(self.candidates)

    def __len__(self) -> int:
        return len(self.candidates)

    def valid_for(self, arch: int) -> list[BackendConfig]:
        """The candidates that run on a GPU of this compute capability, such as 90."""
        return [each for each in self if each.supported(arch)]


DEFAULT_BACKENDS = BackendOptions(
    (
        TrtllmFp4Config(),
        TrtllmFp8BlockConfig(),
        TrtllmFp8PerTensorConfig(),
        TrtllmBf16Config(),
        TrtllmMxInt4Config(),
        CutlassBf16Config(),
        CutlassW4A16Config(),
        CuteDslConfig(),
    )
)


def local_experts(config: "MoEConfig") -> int:
    local = config.experts.local_num_experts
    return config.routing.num_experts if local is None else local


@dataclass(frozen=True)
class MoEConfig:
    """`**config` unpacks its fields."""

    routing: RoutingConfig
    quant: QuantConfig
    experts: ExpertConfig
    activation: ActivationConfig = field(default_factory=SwiGLU)
    backend: BackendOptions = DEFAULT_BACKENDS
    execution: ExecutionConfig = field(default_factory=ExecutionConfig)
    finalize: MoEFinalizeConfig = field(default_factory=MoEFinalizeConfig)

    def __post_init__(self) -> None:
        routing, shared = self.routing, self.experts.num_fused_shared_experts
        sizes = (routing.top_k, routing.num_experts, local_experts(self))
        check_shared_experts(shared, routing.method, *sizes)

    def keys(self) -> list[str]:
        return [each.name for each in fields(self)]

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@dataclass(eq=False)
class MoEActivationPack:
    """One call's input: logits and perhaps a bias, or else ids and weights."""

    hidden_states_q: Tensor
    hidden_states_scale: Tensor | None
    topk_ids: Tensor | None = None
    topk_weights: Tensor | None = None
    _: KW_ONLY
    per_token_scale: Tensor | None = None
    routing_input_mode: RoutingInputMode = RoutingInputMode.PackedPrecomputed
    routing_logits: Tensor | None = None
    routing_bias: Tensor | None = None
    output: Tensor | None = None
    zero_rows_without_local_expert: bool = True  # They are zero either way.

    def __post_init__(self) -> None:
        check_pack(self)

    @property
    def num_tokens(self) -> int:
        return len(self.hidden_states_q)


PACK_FIELDS = frozenset(each.name for each in fields(MoEActivationPack))


def check_pack(pack: MoEActivationPack) -> RoutingInputMode:
    """A pack is mutable, so each call checks it again."""
    mode = member("routing_input_mode", pack.routing_input_mode, RoutingInputMode)
    from_logits = mode is RoutingInputMode.FromLogits
    routes, logits = ("topk_ids", "topk_weights"), ("routing_logits", "routing_bias")
    for name in logits[:1] if from_logits else routes:
        if getattr(pack, name) is None:
            raise ValueError(f"{name} is missing, but routing_input_mode is {mode.name}")
    for name in routes if from_logits else logits:
        if getattr(pack, name) is not None:
            raise ValueError(f"{name} is given, but routing_input_mode is {mode.name}")
    if not from_logits:
        typed("topk_ids", pack.topk_ids, torch.int32)
        typed("topk_weights", pack.topk_weights, torch.bfloat16, torch.float32)
    for name, value in vars(pack).items():
        if isinstance(value, Tensor) and value.device != (device := pack.hidden_states_q.device):
            raise ValueError(f"{name} is on {value.device}, but hidden_states_q is on {device}")
    return mode


@dataclass(eq=False)
class MoEWeightPack:
    """The results of `prepare_weights`, by back-end key."""

    native_views: dict[str, View] = field(default_factory=dict)

    def prepare_for(self, backend_key: str, view: View) -> None:
        self.native_views[backend_key] = view

    def get_view(self, backend_key: str) -> View:
        if backend_key not in self.native_views:
            raise KeyError(f"no view for {backend_key!r}; the pack has {list(self.native_views)}")
        return self.native_views[backend_key]
