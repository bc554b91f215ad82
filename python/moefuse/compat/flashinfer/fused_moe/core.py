"""The names that programs import from flashinfer.fused_moe.core."""

from typing import Any

import torch

from moefuse.compat.flashinfer._layouts import (
    cached_source_rows,
    convert_to_block_layout,
    deinterleave_gated_rows,
    get_reorder_rows_for_gated_act_gemm_row_indices,
    reorder_rows_for_gated_act_gemm,
)
from moefuse.compat.flashinfer.fused_moe._cutlass import cutlass_fused_moe
from moefuse.compat.flashinfer.fused_moe._padding import (
    TrtllmMoePaddedWeights,
    pad_trtllm_moe_weights,
)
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
from moefuse.compat.flashinfer.fused_moe.runners import MoEInputs, MoeRunnerInputs
from moefuse.compat.flashinfer.tllm_enums import (
    ActivationType,
    Fp8QuantizationType,
    GatedActType,
    RoutingInputMode,
    RoutingMethodType,
    WeightLayout,
)

__all__ = [
    "ActivationType",
    "Fp8QuantizationType",
    "GatedActType",
    "MoEInputs",
    "MoeRunnerInputs",
    "RoutingInputMode",
    "RoutingMethodType",
    "TrtllmMoePaddedWeights",
    "WeightLayout",
    "_maybe_get_cached_w3_w1_permute_indices",
    "convert_to_block_layout",
    "cutlass_fused_moe",
    "cutlass_fused_moe_workspace_size",
    "deinterleave_gated_rows",
    "get_reorder_rows_for_gated_act_gemm_row_indices",
    "get_w2_permute_indices_with_cache",
    "pad_trtllm_moe_weights",
    "reorder_rows_for_gated_act_gemm",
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
]


def _maybe_get_cached_w3_w1_permute_indices(
    _cache_permute_indices: dict[Any, torch.Tensor],
    dst_w3_w1_weight: torch.Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
    is_gated_act_gemm: bool = True,
) -> torch.Tensor:
    """The source rows of one expert's W1, or of its scales: interleaved if gated, then shuffled."""
    return cached_source_rows(
        _cache_permute_indices, dst_w3_w1_weight, epilogue_tile_m, is_gated_act_gemm
    )


def get_w2_permute_indices_with_cache(
    _cache_permute_indices: dict[Any, torch.Tensor],
    dst_w2_weight: torch.Tensor,
    epilogue_tile_m: int,
    num_elts_per_sf: int | None = None,
    is_gated_act_gemm: bool | None = None,
) -> torch.Tensor:
    """The source rows of one expert's W2, or of its scales, which gating does not affect."""
    return cached_source_rows(_cache_permute_indices, dst_w2_weight, epilogue_tile_m, False)
