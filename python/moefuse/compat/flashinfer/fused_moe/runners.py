"""The unified API's runners, which turn a config and two packs into a functional call."""

import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor

from moefuse._arguments import require_type
from moefuse._router import Routes
from moefuse.compat._checks import (
    E2M1_DTYPES,
    also_named,
    member,
    ranked,
    refuse,
    refuse_given,
    shaped,
)
from moefuse.compat._jobs import Call, Job
from moefuse.compat._shortcuts import Names, perform
from moefuse.compat.flashinfer.fused_moe import _backends as backends
from moefuse.compat.flashinfer.fused_moe import _cutlass as cutlass
from moefuse.compat.flashinfer.fused_moe import _cutlass_backends as cutlass_backends
from moefuse.compat.flashinfer.fused_moe import _trtllm_call as trtllm
from moefuse.compat.flashinfer.fused_moe._backends import View
from moefuse.compat.flashinfer.fused_moe._configs import (
    PACK_FIELDS,
    MoEActivationPack,
    MoEConfig,
    MoEWeightPack,
    check_pack,
    local_experts,
)
from moefuse.compat.flashinfer.fused_moe._constants import activation_type_of
from moefuse.compat.flashinfer.fused_moe._cutlass_weights import constant_names
from moefuse.compat.flashinfer.fused_moe._quant import (
    QuantConfig,
    QuantFormat,
    check_options,
    formats_of,
    pair_of,
)
from moefuse.compat.flashinfer.fused_moe._trtllm_call import Result
from moefuse.compat.flashinfer.fused_moe._trtllm_weights import (
    ACTIVATION_CONSTANTS,
    SCALARS,
    scale_names,
)
from moefuse.compat.flashinfer.tllm_enums import ActivationType, RoutingInputMode, RoutingMethodType

__all__ = [
    "CutlassBf16Runner",
    "CutlassFp8BlockRunner",
    "CutlassFp8PerTensorRunner",
    "CutlassMxfp8Mxfp4Runner",
    "CutlassMxfp8Runner",
    "CutlassNvfp4Runner",
    "CutlassW4A8Runner",
    "CutlassW4A16Runner",
    "MoEInputs",
    "MoERunner",
    "MoeRunnerInputs",
    "TrtllmBf16RoutedRunner",
    "TrtllmFp4RoutedRunner",
    "TrtllmFp8BlockRunner",
    "TrtllmFp8PerTensorRunner",
    "TrtllmMxInt4RoutedRunner",
]

_TRTLLM_EXTRAS = {
    *ACTIVATION_CONSTANTS,
    *SCALARS,
    *(name.replace("_scale_", "_scales_") for name in SCALARS),
    "gemm1_bias",
    "gemm2_bias",
    "hidden_states_scale_global",  # The scalars include these two.
    "intermediate_scale_global",
}
_CUTLASS_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(cutlass.cutlass_fused_moe).parameters.items()
}
RUNNERS: dict[type, type["MoERunner"]] = {}  # By their configs.


@dataclass(eq=False)
class MoeRunnerInputs:
    """Names the elements of a trtllm runner's list of inputs."""

    output: Tensor
    routing_logits: Tensor | None
    topk_ids: Tensor | None
    expert_weights: Tensor | None
    hidden_states: Tensor
    hidden_states_scale: Tensor | None
    gemm1_lora_delta: Tensor | None
    per_token_scale: Tensor | None

    def to_list(self) -> list[Tensor | None]:
        return [getattr(self, each.name) for each in fields(self)]

    @classmethod
    def from_list(cls, lst: Sequence[Any]) -> "MoeRunnerInputs":
        return cls(*lst[: len(fields(cls))])

    @classmethod
    def idx(cls, name: str) -> int:
        return [each.name for each in fields(cls)].index(name)


MoEInputs = MoeRunnerInputs


class _Inputs(list[Any]):
    """Also holds the arguments that have no place in the list."""

    rest: Call


class MoERunner:
    """Use as `runner.forward(runner.pack_inputs(activations, weights))`."""

    backend_key: ClassVar[str]
    supported_routing_modes: ClassVar[tuple[RoutingInputMode, ...]] = tuple(RoutingInputMode)
    supported_quant_variants: ClassVar[tuple[tuple[QuantFormat, QuantFormat], ...]] = ()
    _backend: ClassVar[Any]
    _names: ClassVar[Names]  # In the packs, and in the function.
    _call_names: ClassVar[Names]

    def __init_subclass__(cls) -> None:
        if "_backend" in vars(cls):
            cls.supported_quant_variants = tuple(map(pair_of, cls._backend._formats))
            RUNNERS[cls._backend] = cls

    def __init__(self, config: MoEConfig, device: torch.device | str | None = None) -> None:
        require_type("config", config, MoEConfig)
        self.config = config
        self.device = None if device is None else torch.empty(0, device=device).device
        self._last_packed: Call | None = None

    @classmethod
    def supports_quant(cls, quant: QuantConfig) -> bool:
        return quant.pair in cls.supported_quant_variants and quant.output is QuantFormat.BF16

    def check_support(self) -> None:
        """Raises NotImplementedError if this runner cannot serve its config."""
        quant = self.config.quant
        activation_type_of(self.config.activation.type)
        member("method", self.config.routing.method, RoutingMethodType)
        if quant.pair not in self.supported_quant_variants:
            raise NotImplementedError(f"it does not run {quant.variant or quant.pair!r}")
        check_options(quant, self._backend._may_swizzle)

    def build(self) -> None:
        """Only checks the config: the kernels are already compiled."""
        self.check_support()

    @also_named(act="act_pack", weights="weight_pack")
    def pack_inputs(self, act_pack: MoEActivationPack, weight_pack: MoEWeightPack) -> list[Any]:
        """What `forward` takes. Element 0 is the output, which `forward` fills."""
        call = self._checked_arguments(act_pack, weight_pack.get_view(self.backend_key))
        x, out = act_pack.hidden_states_q, act_pack.output
        if out is None:
            hidden = x.shape[-1] * (2 if x.dtype in E2M1_DTYPES else 1)
            columns = hidden if self.config.finalize.do_finalize else 0
            out = x.new_empty((len(x), columns), dtype=torch.bfloat16)
        inputs = _Inputs(self._listed({**call, "output": out}, act_pack.routing_input_mode))
        inputs.rest = self._last_packed = call | {"mode": act_pack.routing_input_mode}
        return inputs

    def forward(
        self, inputs: Sequence[Any], tactic: int = -1, do_preparation: bool = False
    ) -> Result:
        """The output, or with `do_finalize=False` the list of three.

        A list that is not the very result of `pack_inputs` goes with that method's last weights.
        """
        refuse(tactic=tactic != -1)
        rest = getattr(inputs, "rest", self._last_packed)
        if rest is None:
            raise RuntimeError("forward needs the weights of an earlier pack_inputs")
        call = {**rest, **self._unlisted(inputs, rest)}
        result: Result = perform(self._translate, call, self._call_names, tuple(call))
        return result

    def __call__(self, inputs: Sequence[Any], **options: Any) -> Result:
        return self.forward(inputs, **options)

    def _translate_packs(self, call: Call) -> Job | Result:
        """For MoELayer, which gives a pack's fields and a view's entries as one mapping."""
        pack = MoEActivationPack(**{name: call[name] for name in PACK_FIELDS})
        if pack.num_tokens > (most := self.config.execution.tune_max_num_tokens):
            raise ValueError(f"num_tokens is {pack.num_tokens}; tune_max_num_tokens is {most}")
        view = {name: value for name, value in call.items() if name not in PACK_FIELDS}
        return self._translate(self._checked_arguments(pack, view))

    def _checked_arguments(self, pack: MoEActivationPack, view: View) -> dict[str, Any]:
        self.check_support()
        mode = check_pack(pack)
        if mode not in self.supported_routing_modes:
            raise NotImplementedError(f"{self.backend_key} does not take {mode.name} routing")
        refuse(per_token_scale=pack.per_token_scale is not None)
        if self.device not in (None, device := pack.hidden_states_q.device):
            raise ValueError(f"hidden_states_q is on {device}, but the layer is on {self.device}")
        return self._arguments(pack, view) | {
            "output": pack.output,
            "activation_type": self.config.activation.type,
            "tune_max_num_tokens": self.config.execution.tune_max_num_tokens,
        }

    def _check_view(self, view: View, needed: Collection[str], optional: Collection[str]) -> None:
        if missing := set(needed) - view.keys():
            raise ValueError(f"the view for {self.backend_key} lacks {sorted(missing)}")
        refuse_given(view, *(view.keys() - {*needed, *optional}))

    def _arguments(self, pack: MoEActivationPack, view: View) -> dict[str, Any]:
        """Those of the function."""
        raise NotImplementedError

    def _translate(self, call: Call) -> Job | Result:
        raise NotImplementedError

    def _listed(self, call: Call, mode: RoutingInputMode) -> list[Any]:
        raise NotImplementedError

    def _unlisted(self, inputs: Sequence[Any], rest: Call) -> Call:
        """Undoes `_listed`."""
        raise NotImplementedError


class _TrtllmRunner(MoERunner):
    _names = Names("hidden_states_q", "gemm1_weights", "")
    _call_names = trtllm.NAMES

    def _arguments(self, pack: MoEActivationPack, view: View) -> dict[str, Any]:
        config, routing, experts = self.config, self.config.routing, self.config.experts
        format = formats_of(config.quant)[0]
        self._check_view(
            view, ["gemm1_weights", "gemm2_weights", *scale_names(format)], _TRTLLM_EXTRAS
        )
        for name, value in zip(ACTIVATION_CONSTANTS, config.activation._constants, strict=True):
            if value is not None and view.get(name) is None:
                raise ValueError(
                    f"the view for {self.backend_key} lacks {name}; "
                    f"give prepare_weights activation={config.activation!r}"
                )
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
            "do_finalize": config.finalize.do_finalize,
        }
        if format == "fp8_tensor":
            call["use_routing_scales_on_input"] = routing.method == RoutingMethodType.Llama4
            if config.activation.type == ActivationType.Situ:  # Its scalar is not the prepared one.
                call["output1_scales_scalar"] = view["intermediate_scale_global"]
        if pack.routing_logits is not None:
            return call | {"routing_logits": pack.routing_logits, "routing_bias": pack.routing_bias}
        if shared := experts.num_fused_shared_experts:
            raise ValueError(f"num_fused_shared_experts is {shared}, which needs routing logits")
        return call | {"topk_ids": (pack.topk_ids, pack.topk_weights)}

    def _translate(self, call: Call) -> Job | Result:
        return trtllm.translate(*formats_of(self.config.quant), call)

    def _listed(self, call: Call, mode: RoutingInputMode) -> list[Any]:
        ids, weights = call.get("topk_ids", (None, None))
        if mode == RoutingInputMode.PackedPrecomputed:
            ids = Routes(ids, weights).packed()
        call = {**call, "topk_ids": ids, "expert_weights": weights}
        return [call.get(each.name) for each in fields(MoeRunnerInputs)]

    def _unlisted(self, inputs: Sequence[Any], rest: Call) -> Call:
        call = vars(MoeRunnerInputs.from_list(inputs))
        ids, weights = call.pop("topk_ids"), call.pop("expert_weights")
        if rest["mode"] == RoutingInputMode.FromLogits:
            return call
        del call["routing_logits"]
        if rest["mode"] == RoutingInputMode.PackedPrecomputed:
            # The packed weights count. Where they are those of the pack, its other bits do too.
            ids, rounded = Routes.from_packed(ids)
            weights = torch.where(weights.bfloat16() == rounded, weights, rounded)
        return call | {"topk_ids": (ids, weights)}


class TrtllmFp4RoutedRunner(_TrtllmRunner):
    backend_key = "trtllm_fp4_routed"
    _backend = backends.TrtllmFp4Config


class TrtllmFp8BlockRunner(_TrtllmRunner):
    backend_key = "trtllm_fp8_block"
    _backend = backends.TrtllmFp8BlockConfig


class TrtllmFp8PerTensorRunner(_TrtllmRunner):
    backend_key = "trtllm_fp8_per_tensor"
    _backend = backends.TrtllmFp8PerTensorConfig


class TrtllmBf16RoutedRunner(_TrtllmRunner):
    backend_key = "trtllm_bf16_routed"
    _backend = backends.TrtllmBf16Config


class TrtllmMxInt4RoutedRunner(_TrtllmRunner):
    backend_key = "trtllm_mxint4_routed"
    _backend = backends.TrtllmMxInt4Config


class _CutlassRunner(MoERunner):
    supported_routing_modes = (
        RoutingInputMode.PackedPrecomputed,
        RoutingInputMode.UnpackedPrecomputed,
    )
    _names = Names("hidden_states_q", "fc1_expert_weights", "")
    _call_names = cutlass.NAMES
    _FIRST = (
        "output",
        "input",
        "token_selected_experts",
        "token_final_scales",
        *cutlass_backends.WEIGHTS,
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

    def _arguments(self, pack: MoEActivationPack, view: View) -> dict[str, Any]:
        config, backend, weights = self.config, self._backend, cutlass_backends.WEIGHTS
        names = constant_names(activation_type_of(config.activation.type))
        own = [name for name in names if name.startswith("situ")]
        self._check_view(
            view, [*weights, *backend._scales], [*ACTIVATION_CONSTANTS, *own, *backend._extras]
        )
        x = ranked("hidden_states_q", pack.hidden_states_q, "tokens", "hidden")
        hidden = x.shape[1] * (2 if x.dtype in E2M1_DTYPES else 1)
        columns = config.experts.intermediate_size // (2 if "4" in backend._formats[0][0] else 1)
        shaped(weights[1], view[weights[1]], config.routing.num_experts, hidden, columns)
        assert pack.topk_ids is not None
        call = _CUTLASS_DEFAULTS | dict.fromkeys(backend._flags, True)
        for name, key, number in zip(
            names, ACTIVATION_CONSTANTS, config.activation._constants, strict=True
        ):
            given = (view.get(name), view.get(key), number)
            call[name] = next((each for each in given if each is not None), None)
        return call | {
            **{name: view[name] for name in weights},
            "input": x,
            "input_sf": pack.hidden_states_scale,
            "swizzled_input_sf": bool(config.quant.swizzled_scale_factors),
            "token_selected_experts": shaped(
                "topk_ids", pack.topk_ids, len(x), config.routing.top_k
            ),
            "token_final_scales": pack.topk_weights,
            "output_dtype": torch.bfloat16,
            "quant_scales": [view[name] for name in backend._scales],
        }

    def _translate(self, call: Call) -> Job | Result:
        return cutlass.translate(call)

    def _scale_order(self) -> Sequence[int]:
        """Where the list has each of `quant_scales`. It is its own inverse."""
        is_mx = "use_mxfp8_act_scaling" in self._backend._flags
        return (0, 2, 1, 3) if is_mx else range(len(self._backend._scales))

    def _listed(self, call: Call, mode: RoutingInputMode) -> list[Any]:
        scales = [call["quant_scales"][index] for index in self._scale_order()]
        last = [] if call["input_sf"] is None else [call["input_sf"]]
        return [*(call[name] for name in self._FIRST), *scales, *last]

    def _unlisted(self, inputs: Sequence[Any], rest: Call) -> Call:
        order, has_scales = self._scale_order(), rest["input_sf"] is not None
        if len(inputs) != (count := len(self._FIRST) + len(order) + has_scales):
            raise ValueError(f"inputs has {len(inputs)} elements; {self.backend_key} takes {count}")
        return dict(zip(self._FIRST, inputs, strict=False)) | {
            "quant_scales": [inputs[len(self._FIRST) + index] for index in order],
            "input_sf": inputs[-1] if has_scales else None,
        }


class CutlassBf16Runner(_CutlassRunner):
    backend_key = "cutlass_bf16"
    _backend = cutlass_backends.CutlassBf16Config


class CutlassW4A16Runner(_CutlassRunner):
    backend_key = "cutlass_w4a16"
    _backend = cutlass_backends.CutlassW4A16Config


class CutlassW4A8Runner(_CutlassRunner):
    backend_key = "cutlass_w4a8"
    _backend = cutlass_backends.CutlassW4A8Config


class CutlassFp8BlockRunner(_CutlassRunner):
    backend_key = "cutlass_fp8_block"
    _backend = cutlass_backends.CutlassFp8BlockConfig


class CutlassFp8PerTensorRunner(_CutlassRunner):
    backend_key = "cutlass_fp8_per_tensor"
    _backend = cutlass_backends.CutlassFp8PerTensorConfig


class CutlassNvfp4Runner(_CutlassRunner):
    backend_key = "cutlass_nvfp4"
    _backend = cutlass_backends.CutlassNvfp4Config


class CutlassMxfp8Runner(_CutlassRunner):
    backend_key = "cutlass_mxfp8"
    _backend = cutlass_backends.CutlassMxfp8Config


class CutlassMxfp8Mxfp4Runner(_CutlassRunner):
    backend_key = "cutlass_mxfp8_mxfp4"
    _backend = cutlass_backends.CutlassMxfp8Mxfp4Config
