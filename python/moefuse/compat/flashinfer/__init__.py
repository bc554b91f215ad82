"""FlashInfer's MoE names, on NVIDIA GPUs and CPUs. docs/migration.md lists the differences."""

from moefuse.compat.flashinfer import autotuner, fused_moe
from moefuse.compat.flashinfer._layouts import (
    block_scale_interleave,
    reorder_rows_for_gated_act_gemm,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
)
from moefuse.compat.flashinfer._quantize import (
    e2m1_and_ufp8sf_scale_to_float,
    fp4_quantize,
    mxfp4_dequantize,
    mxfp4_quantize,
    mxfp8_dequantize_host,
    mxfp8_quantize,
    nvfp4_quantize,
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
    trtllm_fp8_per_tensor_scale_moe,
    trtllm_fp8_per_tensor_scale_routed_moe,
)
from moefuse.compat.flashinfer.tllm_enums import (
    ActivationType,
    GatedActType,
    RoutingMethodType,
    SfLayout,
)

__all__ = [
    "ActivationType",
    "GatedActType",
    "RoutingMethodType",
    "SfLayout",
    "autotune",
    "autotuner",
    "block_scale_interleave",
    "cutlass_fused_moe",
    "e2m1_and_ufp8sf_scale_to_float",
    "fp4_quantize",
    "fused_moe",
    "mxfp4_dequantize",
    "mxfp4_quantize",
    "mxfp8_dequantize_host",
    "mxfp8_quantize",
    "nvfp4_quantize",
    "reorder_rows_for_gated_act_gemm",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
    "trtllm_bf16_moe",
    "trtllm_bf16_routed_moe",
    "trtllm_fp4_block_scale_moe",
    "trtllm_fp4_block_scale_routed_moe",
    "trtllm_fp8_block_scale_moe",
    "trtllm_fp8_block_scale_routed_moe",
    "trtllm_fp8_per_tensor_scale_moe",
    "trtllm_fp8_per_tensor_scale_routed_moe",
]
