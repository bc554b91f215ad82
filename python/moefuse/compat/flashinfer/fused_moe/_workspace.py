"""The sizes of the buffers that callers may pass as `workspace_buffer`."""

from typing import Any

import torch
from torch import Tensor

from moefuse._layer import MoE
from moefuse._quantizers import quantize
from moefuse.compat._checks import refuse
from moefuse.compat._writes import device_of
from moefuse.compat.flashinfer.fused_moe._constants import activation_type_of
from moefuse.compat.flashinfer.fused_moe._cutlass import check_rank, mode_of
from moefuse.compat.flashinfer.tllm_enums import ActivationType

# The format of the weights, and of the activations.
_QUANT_MODES = {
    "bf16": ("bf16", "bf16"),
    "fp8_per_tensor": ("fp8_tensor", "fp8_tensor"),
    "fp8_per_channel": ("fp8_channel", "fp8_token"),
    "fp8_block_scale": ("fp8_block", "fp8_block"),
    "mxfp8": ("mxfp8", "mxfp8"),
    "nvfp4": ("nvfp4", "nvfp4"),
    "mxfp4_mxfp8": ("mxfp4", "mxfp8"),
    "mxfp4_bf16": ("mxfp4", "bf16"),
    "mxint4": ("mxint4", "bf16"),
}


def _size(
    formats: tuple[str, str],
    activation_type: int,
    sizes: tuple[int, int, int],
    tokens: int,
    slots: int,
    device: torch.device | str | None,
) -> int:
    """`sizes` are the local experts, H and I."""
    format, act_format = formats
    halves = 2 if activation_type_of(activation_type).is_gated else 1
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")

    def size(experts: int, hidden: int, intermediate: int) -> int:
        shapes = (experts, halves * intermediate, hidden), (experts, hidden, intermediate)
        w1, w2 = (torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
        pair: list[Any] = [w if format == "bf16" else quantize(w, format) for w in (w1, w2)]
        activation = "swiglu" if halves == 2 else "relu"
        layer = MoE(*pair, activation=activation, act_format=act_format, x_scale=1, h_scale=1)
        return layer.workspace_size(tokens, slots)

    # A workspace holds rows and per-expert counts. Two small layers bound one kind each, where a
    # layer of the real size would need as much memory as the weights.
    return size(1, *(each + -each % 16 for each in sizes[1:])) + size(sizes[0], 128, 128)


def cutlass_fused_moe_workspace_size(
    max_num_tokens: int,
    hidden_size: int,
    intermediate_size: int,
    num_experts_total: int,
    top_k: int,
    *,
    x_dtype: torch.dtype,
    weight_dtype: torch.dtype,
    output_dtype: torch.dtype = torch.bfloat16,
    activation_type: int = ActivationType.Swiglu,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    min_latency_mode: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    use_fused_finalize: bool | None = True,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    device: torch.device | str | None = None,
    backend: str = "cutlass",
) -> int:
    """The bytes of a `workspace_buffer` for such calls on `device`, by default the GPU if any."""
    formats = mode_of(weight_dtype, locals())[1:]
    refuse(
        min_latency_mode=min_latency_mode,
        use_wfp4afp8_humming=use_wfp4afp8_humming,
        backend=backend != "cutlass",
    )
    check_rank("ep", ep_size, ep_rank)
    sizes = (num_experts_total // ep_size, hidden_size, intermediate_size)
    return _size(formats, activation_type, sizes, max_num_tokens, top_k, device)


def trtllm_fused_moe_workspace_size(
    max_num_tokens: int,
    hidden_size: int,
    intermediate_size: int,
    num_experts: int,
    top_k: int,
    *,
    quant_mode: str,
    local_num_experts: int | None = None,
    num_fused_shared_experts: int = 0,
    activation_type: int = 3,
    use_shuffled_weight: bool = True,
    weight_layout: int | None = None,
    use_routing_scales_on_input: bool = False,
    use_per_token_scale: bool = False,
    valid_hidden_size: int | None = None,
    valid_intermediate_size: int | None = None,
    gemm1_weights: Tensor | None = None,
    gemm1_weights_scale: Tensor | None = None,
    gemm2_weights: Tensor | None = None,
    gemm2_weights_scale: Tensor | None = None,
    device: torch.device | str | None = None,
    tactic: tuple[int, int] | None = None,
) -> int:
    """The same for the trtllm functions. It covers every layout, padding and tactic."""
    refuse(use_per_token_scale=use_per_token_scale)
    if quant_mode not in _QUANT_MODES:
        raise ValueError(f"quant_mode is {quant_mode!r}; expected one of {', '.join(_QUANT_MODES)}")
    if device is None and gemm1_weights is not None:
        device = device_of(gemm1_weights)
    shared = num_fused_shared_experts
    sizes = ((local_num_experts or num_experts) + shared, hidden_size, intermediate_size)
    return _size(
        _QUANT_MODES[quant_mode], activation_type, sizes, max_num_tokens, top_k + shared, device
    )
