"""FlashInfer's MoE interfaces: the unified API and the functions."""

from moefuse.compat.flashinfer._layouts import (
    convert_to_block_layout,
    deinterleave_gated_rows,
    interleave_moe_scales_for_sm90_mixed_gemm,
    interleave_moe_weights_for_sm90_mixed_gemm,
    reorder_rows_for_gated_act_gemm,
)
from moefuse.compat.flashinfer.fused_moe import api, core, layer, runners, utils
from moefuse.compat.flashinfer.fused_moe._cutlass import cutlass_fused_moe
from moefuse.compat.flashinfer.fused_moe._padding import (
    TrtllmMoePaddedWeights,
    pad_trtllm_moe_weights,
)
from moefuse.compat.flashinfer.fused_moe._routing import fused_topk_deepseek, hash_topk
from moefuse.compat.flashinfer.fused_moe._trtllm import (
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
    trtllm_mxint4_block_scale_moe,
    trtllm_mxint4_block_scale_routed_moe,
)
from moefuse.compat.flashinfer.fused_moe._workspace import (
    cutlass_fused_moe_workspace_size,
    trtllm_fused_moe_workspace_size,
)
from moefuse.compat.flashinfer.fused_moe.api import *  # noqa: F403
from moefuse.compat.flashinfer.fused_moe.layer import MoELayer
from moefuse.compat.flashinfer.fused_moe.runners import (
    CutlassBf16Runner,
    CutlassFp8BlockRunner,
    CutlassFp8PerTensorRunner,
    CutlassMxfp8Mxfp4Runner,
    CutlassMxfp8Runner,
    CutlassNvfp4Runner,
    CutlassW4A8Runner,
    CutlassW4A16Runner,
    TrtllmBf16RoutedRunner,
    TrtllmFp4RoutedRunner,
    TrtllmFp8BlockRunner,
    TrtllmFp8PerTensorRunner,
    TrtllmMxInt4RoutedRunner,
)
from moefuse.compat.flashinfer.tllm_enums import Fp8QuantizationType, GatedActType, WeightLayout

__all__ = [
    "CutlassBf16Runner",
    "CutlassFp8BlockRunner",
    "CutlassFp8PerTensorRunner",
    "CutlassMxfp8Mxfp4Runner",
    "CutlassMxfp8Runner",
    "CutlassNvfp4Runner",
    "CutlassW4A8Runner",
    "CutlassW4A16Runner",
    "Fp8QuantizationType",
    "GatedActType",
    "MoELayer",
    "TrtllmBf16RoutedRunner",
    "TrtllmFp4RoutedRunner",
    "TrtllmFp8BlockRunner",
    "TrtllmFp8PerTensorRunner",
    "TrtllmMoePaddedWeights",
    "TrtllmMxInt4RoutedRunner",
    "WeightLayout",
    "api",
    "convert_to_block_layout",
    "core",
    "cutlass_fused_moe",
    "cutlass_fused_moe_workspace_size",
    "deinterleave_gated_rows",
    "fused_topk_deepseek",
    "hash_topk",
    "interleave_moe_scales_for_sm90_mixed_gemm",
    "interleave_moe_weights_for_sm90_mixed_gemm",
    "layer",
    "pad_trtllm_moe_weights",
    "reorder_rows_for_gated_act_gemm",
    "runners",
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
    "trtllm_fused_moe_workspace_size",
    "trtllm_mxint4_block_scale_moe",
    "trtllm_mxint4_block_scale_routed_moe",
    "utils",
]
__all__ += api.__all__
