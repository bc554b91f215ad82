"""The trtllm functions, with FlashInfer's signatures. Each hands its arguments on by name."""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from moefuse.compat._checks import E2M1_DTYPES, E4M3, SCALE_BYTES, member, ranked, typed
from moefuse.compat.flashinfer._layouts import swizzled_shape
from moefuse.compat.flashinfer.fused_moe._trtllm_call import Call, Result, run
from moefuse.compat.flashinfer.tllm_enums import (
    ActivationType,
    Fp8QuantizationType,
    GatedActType,
    SfLayout,
)

PackedOrPair = Tensor | tuple[Tensor, Tensor]
_Function = TypeVar("_Function", bound=Callable[..., Any])


def _with_unlisted_keywords(function: _Function) -> _Function:
    """Callers tell FlashInfer's versions apart by signature, so it shows only today's."""
    signature = inspect.signature(function)
    listed = [each for each in signature.parameters.values() if each.kind != each.KEYWORD_ONLY]
    vars(function)["__signature__"] = signature.replace(parameters=listed)
    return function


def _as_list(result: Result) -> list[Tensor]:
    return result if isinstance(result, list) else [result]


def _run_fp8_block(call: Call) -> Result:
    kind = member("fp8_quantization_type", call["fp8_quantization_type"], Fp8QuantizationType)
    if kind is Fp8QuantizationType.NoneFp8:
        raise ValueError("fp8_quantization_type is NoneFp8; expected DeepSeekFp8 or MxFp8")
    format = "mxfp8" if kind is Fp8QuantizationType.MxFp8 else "fp8_block"
    return run(format, format, call)


def _run_fp4(call: Call) -> Result:
    """The number of scales tells the weights' format, and the input's dtype the activations'."""
    if call["gated_act_type"] is not None:
        legacy = member("gated_act_type", call["gated_act_type"], GatedActType)
        kind = ActivationType.Geglu if legacy is GatedActType.GeGlu else ActivationType.Swiglu
        if call["activation_type"] not in (kind, ActivationType.Swiglu):
            raise ValueError(
                f"gated_act_type is {legacy.name}, but activation_type is "
                f"{call['activation_type']!r}; give one of them"
            )
        call = {**call, "activation_type": kind}

    x = typed("hidden_states", call["hidden_states"], torch.bfloat16, E4M3, *E2M1_DTYPES)
    shape = ranked("gemm1_weights", call["gemm1_weights"], "experts", "rows", "columns").shape
    if shape[2] <= 32:  # Padding gives both formats four scales in a row.
        raise ValueError(f"gemm1_weights has rows of {2 * shape[2]} values; expected more than 64")
    formats = {
        shape[0] * math.prod(swizzled_shape(shape[1], blocks, SfLayout.layout_128x4)): format
        for format, blocks in (("nvfp4", shape[2] // 8), ("mxfp4", shape[2] // 16))
    }
    scales = typed("gemm1_weights_scale", call["gemm1_weights_scale"], *SCALE_BYTES)
    if (format := formats.get(scales.numel())) is None:
        raise ValueError(f"gemm1_weights_scale has {scales.numel()} scales; expected {formats}")
    return run(format, {torch.bfloat16: "bf16", E4M3: "mxfp8"}.get(x.dtype, format), call)


def trtllm_bf16_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    gemm2_weights: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None = None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = True,
    weight_layout: int = 2,
    do_finalize: bool = True,
    enable_pdl: bool | None = True,
    tune_max_num_tokens: int = 8192,
    activation_type: int = 3,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
) -> Result:
    """BF16 experts, routed from logits."""
    return run("bf16", "bf16", locals())


def trtllm_bf16_routed_moe(
    topk_ids: PackedOrPair,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    gemm2_weights: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None = None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = True,
    weight_layout: int = 2,
    do_finalize: bool = True,
    enable_pdl: bool | None = True,
    gemm1_lora_delta: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = 3,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
) -> Result:
    """BF16 experts, on packed routes or a pair (ids, weights)."""
    return run("bf16", "bf16", locals())


def trtllm_fp8_per_tensor_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    output1_scales_scalar: Tensor,
    output1_scales_gate_scalar: Tensor,
    gemm2_weights: Tensor,
    output2_scales_scalar: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = 3,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    output: Tensor | None = None,
) -> Result:
    """FP8 experts with static scales, routed from logits."""
    return run("fp8_tensor", "fp8_tensor", locals())


def trtllm_fp8_per_tensor_scale_routed_moe(
    topk_ids: PackedOrPair,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    output1_scales_scalar: Tensor,
    output1_scales_gate_scalar: Tensor,
    gemm2_weights: Tensor,
    output2_scales_scalar: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    use_routing_scales_on_input: bool,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    activation_type: int = 3,
    routing_replay_out: Tensor | None = None,
    output: Tensor | None = None,
) -> Result:
    """FP8 experts with static scales, on packed routes or a pair (ids, weights)."""
    return run("fp8_tensor", "fp8_tensor", locals())


def trtllm_fp8_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = 1,
    num_fused_shared_experts: int | None = None,
    activation_type: int = 3,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
    output: Tensor | None = None,
) -> Result:
    """DeepSeek FP8 or MXFP8 experts, routed from logits."""
    return _run_fp8_block(locals())


def trtllm_fp8_block_scale_routed_moe(
    topk_ids: PackedOrPair,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    use_shuffled_weight: bool = False,
    weight_layout: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    gemm1_lora_delta: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    fp8_quantization_type: int = 1,
    activation_type: int = 3,
    gemm1_alpha: Tensor | None = None,
    gemm1_beta: Tensor | None = None,
    gemm1_clamp_limit: Tensor | None = None,
) -> Result:
    """DeepSeek FP8 or MXFP8 experts, on packed routes or a pair (ids, weights)."""
    return _run_fp8_block(locals())


@_with_unlisted_keywords
def trtllm_fp4_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    activation_type: int = 3,
    per_token_scale: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    num_fused_shared_experts: int | None = None,
    *,
    gated_act_type: int | None = None,
) -> list[Tensor]:
    """NVFP4 or MXFP4 experts, routed from logits."""
    return _as_list(_run_fp4(locals()))


@_with_unlisted_keywords
def trtllm_fp4_block_scale_routed_moe(
    topk_ids: PackedOrPair,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    hidden_states_scale: Tensor | None,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_bias: Tensor | None,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    gemm2_bias: Tensor | None,
    output1_scale_scalar: Tensor | None,
    output1_scale_gate_scalar: Tensor | None,
    output2_scale_scalar: Tensor | None,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    activation_type: int = 3,
    per_token_scale: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    gemm1_lora_delta: Tensor | None = None,
    *,
    gated_act_type: int | None = None,
) -> list[Tensor]:
    """NVFP4 or MXFP4 experts, on packed routes or a pair (ids, weights)."""
    return _as_list(_run_fp4(locals()))


@_with_unlisted_keywords
def trtllm_mxint4_block_scale_moe(
    routing_logits: Tensor,
    routing_bias: Tensor | None,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    norm_topk_prob: bool = True,
    routing_replay_out: Tensor | None = None,
    *,
    activation_type: int = 3,
) -> list[Tensor]:
    """MxInt4 experts, routed from logits."""
    return _as_list(run("mxint4", "bf16", locals()))


@_with_unlisted_keywords
def trtllm_mxint4_block_scale_routed_moe(
    topk_ids: PackedOrPair,
    hidden_states: Tensor,
    gemm1_weights: Tensor,
    gemm1_weights_scale: Tensor,
    gemm1_alpha: Tensor | None,
    gemm1_beta: Tensor | None,
    gemm1_clamp_limit: Tensor | None,
    gemm2_weights: Tensor,
    gemm2_weights_scale: Tensor,
    num_experts: int,
    top_k: int,
    n_group: int | None,
    topk_group: int | None,
    intermediate_size: int,
    local_expert_offset: int,
    local_num_experts: int,
    routed_scaling_factor: float | None,
    routing_method_type: int = 0,
    do_finalize: bool = True,
    enable_pdl: bool | None = None,
    gemm1_lora_delta: Tensor | None = None,
    output: Tensor | None = None,
    tune_max_num_tokens: int = 8192,
    *,
    activation_type: int = 3,
) -> list[Tensor]:
    """MxInt4 experts, on packed routes or a pair (ids, weights)."""
    return _as_list(run("mxint4", "bf16", locals()))
