"""The packed experts as vLLM's modular experts, which its all-to-all transports call."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe import modular_kernel as modular
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from moefuse._layer import MoE
from moefuse._quantized import QuantizedTensor
from moefuse._router import Routes
from moefuse.checkpoints._floats import FP8_BLOCK
from moefuse.integrations._vllm import _lora


def needs_kernel(moe: Any) -> bool:
    """Whether vLLM must call the layer through a modular kernel, and so route for itself."""
    parallel = moe.moe_parallel_config
    return bool(moe.is_lora_enabled or parallel.use_all2all_kernels or parallel.dp_size > 1)


def _always(*unused: object) -> bool:
    return True


def _rows(x: torch.Tensor, scale: torch.Tensor | None, part: slice = slice(None)) -> Any:
    return x[part] if scale is None else QuantizedTensor("fp8_block", x[part], scale[part])


class _Experts(modular.FusedMoEExpertsModular):
    # These serve vLLM's own choice of kernel. The plugin has made its refusals by now.
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_always)
    _supports_quant_scheme = _supports_activation = staticmethod(_always)
    _supports_parallel_config = staticmethod(_always)

    def __init__(self, layers: Callable[[], list[MoE]], **options: Any) -> None:
        super().__init__(**options)
        self.layers = layers
        # vLLM wants W1 and W2, but reads only their number.
        self.no_weights = torch.empty(self.moe_config.num_local_experts, 0, 0, device="meta")

    def apply(self, **call: Any) -> None:
        if self.post_gemm2_hook is not None:
            raise NotImplementedError("moefuse does not run a model's hook on its experts' results")
        self.fill(**call)


class PaddedExperts(LoRAExpertsMixin, _Experts):
    """Takes tokens [M, H] with global ids, which are -1 for idle rows, and sums the local slots."""

    @staticmethod
    def activation_format() -> Any:
        return modular.FusedMoEActivationFormat.PaddedStandard

    def router_weight_application(self) -> Any:
        return modular.RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, tokens: int, width: int, hidden: int, *unused: object) -> Any:
        return (0,), (0,), (tokens, hidden)

    def fill(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        a1q_scale: torch.Tensor | None,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        **unused: object,
    ) -> None:
        x, routes = _rows(hidden_states, a1q_scale), Routes(topk_ids, topk_weights)
        first, *others = layers = self.layers()
        if not others:
            adapter_ids = _lora.adapter_ids(self._lora_context, len(output))
            first(x, routes, out=output, adapter_ids=adapter_ids)
            return
        wide = x.float() if a1q_scale is None else x  # So that the slices add up in FP32.
        parts = torch.empty(len(layers), *output.shape, dtype=torch.float32, device=output.device)
        for layer, part in zip(layers, parts, strict=True):
            layer(wide, routes, out=part)
        output.copy_(parts.sum(0))


class BatchedExperts(_Experts):
    """Takes [local experts, capacity, H] and counts. The transport weights and sums the results."""

    @staticmethod
    def activation_format() -> Any:
        return modular.FusedMoEActivationFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, capacity: int, width: int, hidden: int, *unused: object) -> Any:
        size = max(each.workspace_size(each.local_experts * capacity, 1) for each in self.layers())
        output = (len(self.no_weights), capacity, hidden)
        return (0,), (math.ceil(size / torch.bfloat16.itemsize),), output

    def expected_rows(self, own_tokens: int) -> int:
        """An expert's rows, if routing is even."""
        ranks = get_forward_context().dp_metadata if is_forward_context_available() else None
        if ranks is None:
            tokens = own_tokens * self.num_dispatchers
        else:
            tokens = int(ranks.num_tokens_across_dp_cpu.sum())
        moe = self.moe_config
        return max(1, math.ceil(tokens * moe.experts_per_token / moe.num_experts))

    def fill(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        a1q_scale: torch.Tensor | None,
        topk_ids: torch.Tensor,
        workspace2: torch.Tensor,
        expert_tokens_meta: Any,
        **unused: object,
    ) -> None:
        held = slice(0, 0)
        for layer in self.layers():
            held = slice(held.stop, held.stop + layer.local_experts)
            layer.batched(
                _rows(hidden_states, a1q_scale, held),
                expert_tokens_meta.expert_num_tokens[held],
                out=output[held],
                workspace=workspace2.view(torch.uint8),
                expected_rows=self.expected_rows(len(topk_ids)),
            )


def make_kernel(method: Any, layer: Any) -> Any:
    """Joins the layer's packed experts to the transport that vLLM is set to use."""
    moe, first = method.moe, method.layers[0]
    if moe.is_lora_enabled:
        _lora.install()
    # x travels in FP8 where the experts would round it so anyway. Adapters need it unrounded.
    sends_fp8 = (
        first.act_format == "fp8_block"
        and first.hidden_size % FP8_BLOCK == 0
        and not moe.is_lora_enabled
    )
    fp8 = {"quant_dtype": torch.float8_e4m3fn, "block_shape": [FP8_BLOCK, FP8_BLOCK]}
    return make_moe_kernel(
        FusedMoEQuantConfig.make(**fp8 if sends_fp8 else {}),
        moe,
        BatchedExperts if moe.use_batched_activation_format else PaddedExperts,
        layer._expert_routing_tables(),
        experts_kwargs={"layers": partial(method.bound_layers, layer)},
    )


def call_kernel(
    kernel: Any, layer: Any, x: torch.Tensor, routes: Routes, shared: object, shared_input: object
) -> Any:
    """Asynchronous transports run the shared experts while they wait."""
    no_weights = kernel.fused_experts.no_weights
    return kernel.apply(
        hidden_states=x,
        w1=no_weights,
        w2=no_weights,
        topk_ids=routes.ids,
        topk_weights=routes.weights,
        activation=layer.activation,
        global_num_experts=layer.global_num_experts,
        expert_map=layer.expert_map,
        apply_router_weight_on_input=layer.apply_router_weight_on_input,
        shared_experts=shared,
        shared_experts_input=shared_input,
    )
