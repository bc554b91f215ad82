"""Finds what else of a model's MoE block can run in the layer's one call.

That is the routing, then the router's GEMM, and the shared expert. Each stays with vLLM unless its
classes are known here, since a subclass may compute anything. Their weights stay the model's own
parameters, in the checkpoint's layout, and are read in place.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from moefuse._quantized import QuantizedTensor
from moefuse._router import Router
from moefuse._shared_expert import SharedExpert
from moefuse.checkpoints import _floats
from moefuse.checkpoints._floats import FP8_BLOCK
from moefuse.checkpoints._matrix import Matrix
from moefuse.integrations._engines._weights import Stacks, read_plain
from moefuse.integrations._vllm._modular import needs_kernel
from moefuse.integrations._vllm._refusals import is_offloading, refusal

_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter", "CPURouter")
# These blocks call their gate themselves, and pass its logits only to their experts.
_OWN_GATES = {
    "gpt_oss.MLPBlock": "router",
    "mixtral.MixtralMoE": "gate",
    "glm4_moe.Glm4MoE": "gate",
    "granitemoe.GraniteMoeMoE": "gate",
}
# Each is down_proj(SwiGLU(gate_up_proj(x))), times the sigmoid of any expert_gate(x).
_SHARED_MLPS = (
    "qwen3_moe.Qwen3MoeMLP",
    "deepseek_v2.DeepseekV2MLP",
    "glm4_moe.Glm4MoeMLP",
    "llama.LlamaMLP",
)
# Other formats would be packed, into a second copy.
_SHARED_METHODS = {
    "UnquantizedLinearMethod": torch.bfloat16,
    "Fp8LinearMethod": torch.float8_e4m3fn,
    "CompressedTensorsLinearMethod": torch.float8_e4m3fn,
}


def _name(module: Any) -> str:
    return f"{type(module).__module__.rpartition('.')[2]}.{type(module).__name__}"


def _translate_router(theirs: Any, scale: float, **gate: Any) -> Router | None:
    """None if no method here routes alike. `scale` comes on top of the router's own."""
    settings = vars(theirs)
    if (
        type(theirs).__name__ not in _ROUTERS
        or settings.get("custom_routing_function")
        or getattr(theirs, "bias_vl", None) is not None
    ):
        return None
    bias, table = (
        getattr(theirs, name, None) for name in ("e_score_correction_bias", "_hash_indices_table")
    )
    scoring, own_scale = theirs.scoring_func, settings.get("routed_scaling_factor", 1.0)
    has_groups = settings.get("use_grouped_topk", "topk_group" in settings)
    options: dict[str, Any] = {"bias": bias, "renormalize": bool(theirs.renormalize)}
    if has_groups and theirs.topk_group != theirs.num_expert_group:
        method = "deepseek_v3" if scoring == "sigmoid" and bias is not None else None
        options |= {"n_group": theirs.num_expert_group, "topk_group": theirs.topk_group}
    elif scoring == "sqrtsoftplus":
        method = "sqrt_softplus" if table is None else "hash"
        options |= {} if table is None else {"table": table, "bias": None}
    elif table is not None or (not has_groups and bias is None and own_scale != 1):
        method = None  # vLLM's routers differ on what these mean.
    elif scoring == "softmax" and bias is None and theirs.renormalize:
        method = "renormalize"
    else:
        method = scoring
    if method is not None:
        options = {key: _detached(value) for key, value in (options | gate).items()}
        with suppress(ValueError):  # It is beyond a router's limits.
            return Router(method, theirs.top_k, scale=scale * own_scale, **options)
    return None


def _detached(value: Any) -> Any:
    return value.detach().as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value


def _is_plain_gate(gate: Any, hidden: int) -> bool:
    """Logits are FP32 here, so a gate that asks for narrower ones is not."""
    return (
        type(gate).__name__ in ("GateLinear", "ReplicatedLinear")
        and type(gate.quant_method).__name__ == "UnquantizedLinearMethod"
        and gate.input_size == hidden
        and not gate.skip_bias_add
        and getattr(gate, "out_dtype", None) in (None, torch.float32)
    )


def _is_plain_shared(mlp: Any, moe: Any) -> bool:
    gate = getattr(mlp, "expert_gate", None)
    return (
        _name(mlp) in _SHARED_MLPS
        and type(mlp.act_fn).__name__ == "SiluAndMul"
        and all(map(_is_read_in_place, (mlp.gate_up_proj, mlp.down_proj)))
        and (gate is None or (_is_plain_gate(gate, moe.hidden_dim) and gate.bias is None))
        and mlp.gate_up_proj.input_size == moe.hidden_dim
        and not mlp.down_proj.reduce_results
        and mlp.gate_up_proj.weight.dtype == mlp.down_proj.weight.dtype
    )


def _is_read_in_place(linear: Any) -> bool:
    dtype = _SHARED_METHODS.get(type(linear.quant_method).__name__, False)
    scale = getattr(linear, "weight_scale", None)
    return (
        getattr(getattr(linear, "weight", None), "dtype", None) == dtype
        and linear.bias is None
        and getattr(linear, "weight_block_size", None) in (None, [FP8_BLOCK, FP8_BLOCK])
        and (scale is None or scale.dtype != torch.uint8)
    )


def _in_place(matrix: Matrix) -> torch.Tensor | QuantizedTensor:
    data, multiplier = matrix.data(), matrix.multiplier()
    if matrix.format == "bf16":
        return data
    multiplier = None if multiplier is None else multiplier.to(data.device)
    return QuantizedTensor(matrix.format, data, matrix.scale, tensor_scale=multiplier)


@cache
def _passing_through(stock: type) -> type:
    def forward(gate: Any, x: torch.Tensor) -> Any:
        return (x, None) if gate.return_bias else x

    return type(stock.__name__, (stock,), {"forward": forward})


@dataclass
class Fusion:
    """The modules whose work the layer has taken."""

    router: Any = None
    scale: float = 1.0  # What the runner would have multiplied the routed sum by.
    gate: Any = None
    shared: Any = None
    # During a reload, modules may have other parameters for a while.
    _parameters: dict[str, torch.Tensor] = field(default_factory=dict)
    _owners: tuple[Any, ...] = ()  # The block and its runner.

    @classmethod
    def take_from(cls, block: Any, runner: Any, has_one_layer: bool) -> "Fusion":
        """Also changes vLLM's modules, so that they no longer do that work."""
        fusion, moe = cls(_owners=(block, runner)), runner.moe_config
        if (
            not has_one_layer
            or needs_kernel(moe)
            or moe.is_sequence_parallel
            or moe.pcp_size > 1
            or type(runner)._apply_quant_method is not MoERunner._apply_quant_method
            or is_offloading()  # Then any parameter may move.
        ):
            return fusion
        if not (
            runner.router.eplb_state is not None
            or moe.require_decomposed_backend
            or hasattr(runner.routed_experts, "expert_substitution")
            or get_current_vllm_config().aux_output_config.enable_return_routed_experts
            or _translate_router(runner.router, 1.0) is None
        ):
            fusion.router = runner.router
        is_latent = runner.routed_input_transform or runner.routed_output_transform
        if type(runner) is MoERunner and not is_latent:
            fusion._take_gate(block, runner)
            fusion._take_shared(runner)
        return fusion

    def _take_gate(self, block: Any, runner: Any) -> None:
        gate: Any = runner.gate or getattr(block, _OWN_GATES.get(_name(block), ""), None)
        if self.router is None or not _is_plain_gate(gate, runner.moe_config.hidden_dim):
            return
        self.gate = gate
        self._keep("gate_", gate)
        if runner.gate is None:
            stock: type = type(gate)
            gate.__class__ = _passing_through(stock)
        runner.gate = None

    def _take_shared(self, runner: Any) -> None:
        moe, scale = runner.moe_config, runner.routed_scaling_factor
        if runner.shared_experts is None or not _is_plain_shared(runner.shared_experts._layer, moe):
            return
        # Only the routed sum is scaled, which the router can do if its weights come after the
        # activation. In FP16 vLLM scales otherwise.
        is_late = self.router is not None and not runner.routed_experts.apply_router_weight_on_input
        if scale != 1 and (not is_late or moe.in_dtype == torch.float16):
            return
        self.shared = mlp = runner.shared_experts._layer
        self._keep("w13_", mlp.gate_up_proj)
        self._keep("w2_", mlp.down_proj)
        if getattr(mlp, "expert_gate", None) is not None:
            self._keep("shared_gate_", mlp.expert_gate)
        self.scale, runner.routed_scaling_factor = scale, 1.0
        runner._shared_experts = None
        runner._forward_entry = runner._select_forward()

    def _keep(self, prefix: str, linear: Any) -> None:
        linear.quant_method.process_weights_after_loading = lambda _: None
        for role, parameter in linear.named_parameters(recurse=False):
            self._parameters[prefix + role] = parameter

    def settle(self) -> None:
        """A model may replace parts of its block after building it, as MiniCPM5 does its gate."""
        if not self._parameters:
            return
        block, runner = self._owners
        own_gate = getattr(block, _OWN_GATES.get(_name(block), ""), self.gate)
        if runner.gate is not None or own_gate is not self.gate:  # So true logits arrive.
            kept = self._parameters.items()
            self._parameters = {name: each for name, each in kept if not name.startswith("gate_")}
            self.gate = None
        modules = (each for each in (self.gate, self.shared) if each is not None)
        loaded = {id(each) for module in modules for each in module.parameters()}
        if not all(id(each) in loaded for each in self._parameters.values()):
            raise refusal(runner.layer_name, "a block that replaces its gate or shared expert")

    def parameters(self) -> dict[str, torch.Tensor]:
        return {name: _detached(each) for name, each in self._parameters.items()}

    def build_router(self) -> Router | None:
        if self.router is None:
            return None
        held = self.parameters()
        weight, bias = held.get("gate_weight"), held.get("gate_bias")
        router = _translate_router(self.router, self.scale, weight=weight, logit_bias=bias)
        if router is None:
            raise NotImplementedError("a router whose settings changed after it was built")
        return router

    def build_shared(self, name: str, act_format: str) -> SharedExpert | None:
        if self.shared is None:
            return None
        held = self.parameters()
        stacked = {key: each[None] for key, each in held.items() if key.startswith("w")}
        read = read_plain if held["w2_weight"].dtype == torch.bfloat16 else _floats.read
        hidden, width = held["w2_weight"].shape
        stacks = Stacks(f"{name} (shared)", stacked, read, hidden, width, "gate_first")
        gate, up, down = map(_in_place, stacks.expert(0))
        return SharedExpert(
            (gate, up),
            down,
            held.get("shared_gate_weight"),
            activation="swiglu",
            gate_up="gate_first",
            act_format="bf16" if act_format == "bf16" else "auto",
        )

    def describe(self) -> str:
        parts = {"routing": self.router, "router GEMM": self.gate, "shared expert": self.shared}
        return " + ".join(name for name, module in parts.items() if module is not None)
