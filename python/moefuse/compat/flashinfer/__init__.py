"""FlashInfer's MoE names, on NVIDIA GPUs and CPUs. docs/migration.md lists the differences."""

from moefuse.compat.flashinfer import autotuner, fused_moe, quantization, tllm_enums, utils
from moefuse.compat.flashinfer._layouts import (
    deinterleave_gated_rows,
    reorder_rows_for_gated_act_gemm,
)
from moefuse.compat.flashinfer.autotuner import autotune
from moefuse.compat.flashinfer.fused_moe import (
    cutlass_fused_moe,
    trtllm_bf16_moe,
    trtllm_bf16_routed_moe,
    trtllm_fp4_block_scale_moe,
    trtllm_fp4_block_scale_routed_moe,
    trtllm_fp8_block_scale_moe,
    trtllm_fp8_block_scale_routed_moe,
    trtllm_fp8_per_channel_scale_moe,
    trtllm_fp8_per_channel_scale_routed_moe,
    trtllm_fp8_per_tensor_scale_moe,
    trtllm_fp8_per_tensor_scale_routed_moe,
)
from moefuse.compat.flashinfer.quantization import *  # noqa: F403
from moefuse.compat.flashinfer.tllm_enums import (
    ActivationType,
    GatedActType,
    RoutingMethodType,
    is_gated_activation,
)

__version__ = "0.7.8"  # The newest whose interfaces these are.

__all__ = [
    "ActivationType",
    "GatedActType",
    "RoutingMethodType",
    "autotune",
    "autotuner",
    "cutlass_fused_moe",
    "deinterleave_gated_rows",
    "fused_moe",
    "is_gated_activation",
    "quantization",
    "reorder_rows_for_gated_act_gemm",
    "tllm_enums",
    "trtllm_bf16_moe",
    "trtllm_bf16_routed_moe",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp4_block_scale_routed_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_block_scale_routed_moe",
    "trtllm_fp8_per_channel_scale_moe",
    "trtllm_fp8_per_channel_scale_routed_moe",
    "trtllm_fp8_per_tensor_scale_moe",
    "trtllm_fp8_per_tensor_scale_routed_moe",
    "utils",
]
__all__ += quantization.__all__
