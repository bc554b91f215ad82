"""MoELayer and its runners, which turn a config and two packs into a functional call."""

from typing import Any, ClassVar

import torch

from moefuse._arguments import require_type
from moefuse.compat._checks import member, ranked, refuse, shaped
from moefuse.compat.flashinfer.fused_moe import _backends as backends
from moefuse.compat.flashinfer.fused_moe._backends import FORMATS, QuantVariant, View
from moefuse.compat.flashinfer.fused_moe._configs import (
    MoEActivationPack,
    MoEConfig,
    MoEWeightPack,
    check_pack,
    local_experts,
)
from moefuse.compat.flashinfer.fused_moe._constants import activation_type_of
from moefuse.compat.flashinfer.fused_moe._cutlass import cutlass_fused_moe
from moefuse.compat.flashinfer.fused_moe._trtllm_call import Call, Result, run
from moefuse.compat.flashinfer.fused_moe._trtllm_weights import ACTIVATION_CONSTANTS, SCALARS
from moefuse.compat.flashinfer.tllm_enums import ActivationType, RoutingInputMode, RoutingMethodType

_TRTLLM_EXTRAS = {
    *ACTIVATION_CONSTANTS,
    *SCALARS,
    *(name.replace("_scale_", "_scales_") for name in SCALARS),
    "gemm1_bias",
    "gemm2_bias",
    "hidden_states_scale_global",  # The scalars include these two.
    "intermediate_scale_global",
}


class _Runner:
    """Use as `runner.forward(runner.pack_inputs(activations, weights))`."""

    backend_key: ClassVar[str]
    supported_routing_modes: ClassVar[tuple[RoutingInputMode, ...]] = tuple(RoutingInputMode)
    _backend: ClassVar[type[backends.BackendConfig]]

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None) -> None:
        require_type("config", config, MoEConfig)
        self.config = config
        self.device = None if device is None else torch.empty(0, device=device).device

    def check_support(self) -> None:
        """Raises NotImplementedError if this runner cannot serve its config."""
        quant = self.config.quant
        activation_type_of(self.config.activation.type)
        member("method", self.config.routing.method, RoutingMethodType)
        if quant.variant not in self._backend._variants:
            raise NotImplementedError(f"it does not run {quant.variant!r}")
        refuse(
            swizzled_scale_factors=quant.swizzled_scale_factors,
            per_token_scale=quant.per_token_scale,
        )

    def build(self) -> None:
        """Only checks the config: the kernels are already compiled."""
        self.check_support()

    def pack_inputs(self, act_pack: MoEActivationPack, weight_pack: MoEWeightPack) -> Call:
        """What `forward` takes."""
        self.check_support()
        mode = check_pack(act_pack)
        if mode not in self.supported_routing_modes:
            raise NotImplementedError(f"{self.backend_key} does not take {mode.name} routing")
        refuse(per_token_scale=act_pack.per_token_scale is not None)
        if self.device not in (None, device := act_pack.hidden_states_q.device):
            raise ValueError(f"hidden_states_q is on {device}, but the layer is on {self.device}")
        return self._arguments(act_pack, weight_pack.get_view(self.backend_key))

    def forward(self, inputs: Call, tactic: int = -1) -> Result:
        """The output, or with `do_finalize=False` the list of three."""
        refuse(tactic=tactic != -1)
        return self._run(inputs)

    def _check_view(self, view: View, needed: set[str], optional: set[str]) -> None:
        if missing := needed - view.keys():
            raise ValueError(f"the view for {self.backend_key} lacks {sorted(missing)}")
        unknown = view.keys() - needed - optional
        refuse(**{name: view[name] is not None for name in unknown})

    def _arguments(self, pack: MoEActivationPack, view: View) -> Call:
        config, routing, experts = self.config, self.config.routing, self.config.experts
        variant = config.quant.variant
        needed = {"gemm1_weights", "gemm2_weights"}
        if variant not in (QuantVariant.BF16, QuantVariant.FP8PerTensor):
            needed |= {"gemm1_weights_scale", "gemm2_weights_scale"}
        self._check_view(view, needed, _TRTLLM_EXTRAS)
        call: dict[str, Any] = {
            **view,
            "hidden_states": pack.hidden_states_q,
            "hidden_states_scale": pack.hidden_states_scale,
            "num_experts": routing.num_experts,
            "top_k": routing.top_k,
            "n_group": routing.n_group,
            "topk_group": routing.topk_group,
            "routed_scaling_factor": routing.routed_scaling_factor,
            "routing_method_type": routing.method,
            "intermediate_size": experts.intermediate_size,
            "local_expert_offset": experts.local_expert_offset,
            "local_num_experts": local_experts(config),
            "num_fused_shared_experts": experts.num_fused_shared_experts,
            "activation_type": config.activation.type,
            "do_finalize": config.finalize.do_finalize,
            "tune_max_num_tokens": config.execution.tune_max_num_tokens,
        }
        if variant is QuantVariant.FP8PerTensor:
            call["use_routing_scales_on_input"] = routing.method == RoutingMethodType.Llama4
            if config.activation.type == ActivationType.Situ:  # Its scalar is not the prepared one.
                call["output1_scales_scalar"] = view["intermediate_scale_global"]
        if pack.routing_logits is None:
            return call | {"topk_ids": (pack.topk_ids, pack.topk_weights)}
        return call | {"routing_logits": pack.routing_logits, "routing_bias": pack.routing_bias}

    def _run(self, call: Call) -> Result:
        return run(*FORMATS[self.config.quant.variant], call)


class TrtllmFp4RoutedRunner(_Runner):
    backend_key = "trtllm_fp4_routed"
    _backend = backends.TrtllmFp4Config


class TrtllmFp8BlockRunner(_Runner):
    backend_key = "trtllm_fp8_block"
    _backend = backends.TrtllmFp8BlockConfig


class TrtllmFp8PerTensorRunner(_Runner):
    backend_key = "trtllm_fp8_per_tensor"
    _backend = backends.TrtllmFp8PerTensorConfig


class TrtllmBf16RoutedRunner(_Runner):
    backend_key = "trtllm_bf16_routed"
    _backend = backends.TrtllmBf16Config


class TrtllmMxInt4RoutedRunner(_Runner):
    backend_key = "trtllm_mxint4_routed"
    _backend = backends.TrtllmMxInt4Config


class _CutlassRunner(_Runner):
    supported_routing_modes = (
        RoutingInputMode.PackedPrecomputed,
        RoutingInputMode.UnpackedPrecomputed,
    )

    def check_support(self) -> None:
        super().check_support()
        config, experts = self.config, self.config.experts
        refuse(
            do_finalize=not config.finalize.do_finalize,
            local_expert_offset=experts.local_expert_offset,
            local_num_experts=local_experts(config) != config.routing.num_experts,
            num_fused_shared_experts=experts.num_fused_shared_experts,
        )

    def _arguments(self, pack: MoEActivationPack, view: View) -> Call:
        config = self.config
        is_packed = config.quant.variant is QuantVariant.W4A16
        scales = ["fc1_expert_scales", "fc2_expert_scales"] if is_packed else []
        weights = ["fc1_expert_weights", "fc2_expert_weights"]
        self._check_view(view, {*weights, *scales}, set(ACTIVATION_CONSTANTS))
        tokens, hidden = ranked("hidden_states_q", pack.hidden_states_q, "tokens", "hidden").shape
        columns = config.experts.intermediate_size // (2 if is_packed else 1)
        shaped(weights[1], view[weights[1]], config.routing.num_experts, hidden, columns)
        assert pack.topk_ids is not None
        constants = ["swiglu_alpha", "swiglu_beta", "swiglu_limit"]
        if config.activation.type == ActivationType.Situ:
            constants[:2] = "situ_beta", "situ_linear_beta"
        return {
            **{name: view[name] for name in weights},
            **dict(zip(constants, map(view.get, ACTIVATION_CONSTANTS), strict=True)),
            "input": pack.hidden_states_q,
            "input_sf": pack.hidden_states_scale,
            "token_selected_experts": shaped(
                "topk_ids", pack.topk_ids, tokens, config.routing.top_k
            ),
            "token_final_scales": pack.topk_weights,
            "output_dtype": torch.bfloat16,
            "quant_scales": [view[name] for name in scales],
            "use_w4_group_scaling": is_packed,
            "activation_type": config.activation.type,
            "tune_max_num_tokens": config.execution.tune_max_num_tokens,
        }

    def _run(self, call: Call) -> Result:
        return cutlass_fused_moe(**call)[0]


class CutlassBf16Runner(_CutlassRunner):
    backend_key = "cutlass_bf16"
    _backend = backends.CutlassBf16Config


class CutlassW4A16Runner(_CutlassRunner):
    backend_key = "cutlass_w4a16"
    _backend = backends.CutlassW4A16Config


_BACKEND_RUNNERS: dict[type, type[_Runner]] = {
    runner._backend: runner
    for runner in (
        TrtllmFp4RoutedRunner,
        TrtllmFp8BlockRunner,
        TrtllmFp8PerTensorRunner,
        TrtllmBf16RoutedRunner,
        TrtllmMxInt4RoutedRunner,
        CutlassBf16Runner,
        CutlassW4A16Runner,
    )
}


class MoELayer:
    """Runs a config on `device`, or without one wherever the packs are.

    Every back end ends in the same kernels, so there is no race: a call takes the first candidate
    that accepts its routing mode and has a view in the weight pack.
    """

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None) -> None:
        require_type("config", config, MoEConfig)
        self.config = config
        self.runners: list[_Runner] = []
        self._winner: str | None = None
        reasons = []
        for candidate in config.backend:
            try:
                if type(candidate) not in _BACKEND_RUNNERS:
                    raise NotImplementedError("moefuse has no runner for it")
                runner = _BACKEND_RUNNERS[type(candidate)](config, device)
                runner.check_support()
                self.runners.append(runner)
            except NotImplementedError as reason:
                reasons.append(f"\n  {candidate!r}: {reason}")
        if not self.runners:
            raise NotImplementedError(f"no back end of the config is usable{''.join(reasons)}")

    @property
    def winner_backend(self) -> str | None:
        """The key of the view that the last call used."""
        return self._winner

    def reset_winner(self) -> None:
        self._winner = None

    def __call__(self, act_pack: MoEActivationPack, weight_pack: MoEWeightPack) -> Result:
        """BF16 [T, H], or with `do_finalize=False` the list of three."""
        require_type("act_pack", act_pack, MoEActivationPack)
        require_type("weight_pack", weight_pack, MoEWeightPack)
        if act_pack.num_tokens > (most := self.config.execution.tune_max_num_tokens):
            raise ValueError(f"num_tokens is {act_pack.num_tokens}; tune_max_num_tokens is {most}")
        mode = member("routing_input_mode", act_pack.routing_input_mode, RoutingInputMode)
        able = [each for each in self.runners if mode in each.supported_routing_modes]
        if not able:
            keys = [each.backend_key for each in self.runners]
            raise NotImplementedError(f"routing_input_mode is {mode.name}; none of {keys} takes it")
        views = weight_pack.native_views
        runner = next((each for each in able if each.backend_key in views), able[0])
        result = runner.forward(runner.pack_inputs(act_pack, weight_pack))
        self._winner = runner.backend_key
        return result
