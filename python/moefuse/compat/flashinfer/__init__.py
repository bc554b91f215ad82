"""FlashInfer's MoE names, on NVIDIA GPUs and CPUs. docs/migration.md lists the differences."""

from moefuse.compat.flashinfer import (
    autotuner,
    fp4_quantization,
    fp8_quantization,
    fused_moe,
    quantization,
    tllm_enums,
    utils,
)
from moefuse.compat.flashinfer._layouts import (
    block_scale_interleave,
    deinterleave_gated_rows,
    nvfp4_block_scale_interleave,
    reorder_rows_for_gated_act_gemm,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
)
from moefuse.compat.flashinfer._quantize import (
    e2m1_and_ufp8sf_scale_to_float,
    fp4_quantize,
    mxfp4_dequantize,
    mxfp4_dequantize_host,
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
    trtllm_fp8_per_channel_scale_moe,
    trtllm_fp8_per_channel_scale_routed_moe,
    trtllm_fp8_per_tensor_scale_moe,
    trtllm_fp8_per_tensor_scale_routed_moe,
)
from moefuse.compat.flashinfer.tllm_enums import (
    ActivationType,
    GatedActType,
    RoutingMethodType,
    SfLayout,
    is_gated_activation,
)

__version__ = "0.7.8"  # The newest whose interfaces these are.

__all__ = [
    "ActivationType",
    "GatedActType",
    "RoutingMethodType",
    "SfLayout",
    "autotune",
    "autotuner",
    "block_scale_interleave",
    "cutlass_fused_moe",
    "deinterleave_gated_rows",
    "e2m1_and_ufp8sf_scale_to_float",
    "fp4_quantization",
    "fp4_quantize",
    "fp8_quantization",
    "fused_moe",
    "is_gated_activation",
    "mxfp4_dequantize",
    "mxfp4_dequantize_host",
    "mxfp4_quantize",
    "mxfp8_dequantize_host",
    "mxfp8_quantize",
    "nvfp4_block_scale_interleave",
    "nvfp4_quantize",
    "quantization",
    "reorder_rows_for_gated_act_gemm",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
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
