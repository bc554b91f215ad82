"""cutlass_fused_moe and the size of its workspace."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moefuse._arguments import as_int, require_type
from moefuse._layer import MoE
from moefuse._quantized import QuantizedTensor
from moefuse._quantizers import quantize
from moefuse.compat._checks import (
    E2M1_DTYPES,
    E4M3,
    HALVES,
    SCALE_BYTES,
    as_bytes,
    ranked,
    refuse,
    reshaped,
    typed,
)
from moefuse.compat._copies import copy_of
from moefuse.compat._inputs import block_scaled_input
from moefuse.compat.flashinfer._layouts import unswizzle
from moefuse.compat.flashinfer.autotuner import _before_call
from moefuse.compat.flashinfer.fused_moe._constants import activation_type_of
from moefuse.compat.flashinfer.fused_moe._cutlass_weights import ROLES, Options, convert
from moefuse.compat.flashinfer.fused_moe._routing import given_routes
from moefuse.compat.flashinfer.tllm_enums import ActivationType


def _mode(
    weight_dtype: torch.dtype, block_scale: bool, w4_groups: bool, mx: bool, packed: bool
) -> tuple[str, str, str]:
    """The key of ROLES, the weights' format and the activations'."""
    if block_scale + w4_groups + mx > 1 or (packed and not w4_groups):
        raise ValueError(
            "use_deepseek_fp8_block_scale, use_w4_group_scaling and use_mxfp8_act_scaling exclude "
            "one another, and use_packed_weights needs use_w4_group_scaling"
        )
    if block_scale:
        return "fp8_block", "fp8_block", "fp8_block"
    if w4_groups:
        return ("int4", "int4", "bf16") if packed else ("mxfp4", "mxfp4", "bf16")
    if mx:
        return "mx", "mxfp8" if weight_dtype == E4M3 else "mxfp4", "mxfp8"
    format = "bf16" if weight_dtype in HALVES else "fp8_tensor" if weight_dtype == E4M3 else "nvfp4"
    return format, format, format


def _check_rank(kind: str, size: int, rank: int) -> None:
    if not 0 <= as_int(f"{kind}_rank", rank) < as_int(f"{kind}_size", size):
        raise ValueError(
            f"{kind}_rank is {rank}; it must be from 0 to {kind}_size - 1 = {size - 1}"
        )


def _input(
    x: Tensor, scales: Tensor | None, swizzled: bool, act_format: str, one: Tensor
) -> Tensor | QuantizedTensor:
    if x.dtype in HALVES or act_format == "fp8_tensor":
        if scales is not None:
            raise ValueError(f"input_sf is given, but this {x.dtype} input has no block scales")
        return x if x.dtype in HALVES else QuantizedTensor(act_format, x, tensor_scale=one)
    if swizzled:
        blocks = x.shape[1] // (8 if act_format == "nvfp4" else 32)
        scales = as_bytes(typed("input_sf", scales, *SCALE_BYTES))
        scales = unswizzle("input_sf", scales, len(x), blocks)
    return block_scaled_input(act_format, x, "input_sf", scales, one)


def cutlass_fused_moe(
    input: Tensor,
    token_selected_experts: Tensor,
    token_final_scales: Tensor,
    fc1_expert_weights: Tensor,
    fc2_expert_weights: Tensor,
    output_dtype: torch.dtype,
    quant_scales: Sequence[Tensor] | None,
    fc1_expert_biases: Tensor | None = None,
    fc2_expert_biases: Tensor | None = None,
    input_sf: Tensor | None = None,
    swiglu_alpha: Tensor | None = None,
    swiglu_beta: Tensor | None = None,
    swiglu_limit: Tensor | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
    ep_size: int = 1,
    ep_rank: int = 0,
    cluster_size: int = 1,
    cluster_rank: int = 0,
    output: Tensor | None = None,
    enable_alltoall: bool = False,
    use_deepseek_fp8_block_scale: bool = False,
    use_w4_group_scaling: bool = False,
    use_mxfp8_act_scaling: bool = False,
    min_latency_mode: bool = False,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    tune_max_num_tokens: int = 8192,
    enable_pdl: bool | None = None,
    activation_type: int = ActivationType.Swiglu,
    swizzled_input_sf: bool = True,
    use_fused_finalize: bool = True,
    profile_ids: Sequence[int] | None = None,
    workspace_buffer: Tensor | None = None,
    *,
    situ_beta: Tensor | float | None = None,
    situ_linear_beta: Tensor | float | None = None,
) -> list[Tensor]:
    """Experts in plain rows, up before gate, on global ids. The caller sums across ranks."""
    refuse(
        enable_alltoall=enable_alltoall,
        min_latency_mode=min_latency_mode,
        use_wfp4afp8_humming=use_wfp4afp8_humming,
        cluster_size=cluster_size != 1,
        cluster_rank=cluster_rank,
        profile_ids=profile_ids is not None,
    )
    _check_rank("tp", tp_size, tp_rank)
    _check_rank("ep", ep_size, ep_rank)
    if output_dtype not in HALVES:
        raise TypeError(f"output_dtype is {output_dtype}; expected bfloat16 or float16")
    require_type("fc1_expert_weights", fc1_expert_weights, Tensor)
    flags = (use_deepseek_fp8_block_scale, use_w4_group_scaling, use_mxfp8_act_scaling)
    mode, format, act_format = _mode(fc1_expert_weights.dtype, *flags, use_packed_weights)
    codes = {"nvfp4": E2M1_DTYPES, "fp8_tensor": (E4M3,), "mxfp8": (E4M3,)}.get(act_format, ())
    ranked("input", typed("input", input, *HALVES, *codes), "tokens", "hidden")
    top_k = ranked("token_selected_experts", token_selected_experts, "tokens", "top_k").shape[1]
    names = ("token_selected_experts", "token_final_scales")
    routes = given_routes(names, token_selected_experts, token_final_scales, len(input), top_k)

    weights = {"fc1_expert_weights": fc1_expert_weights, "fc2_expert_weights": fc2_expert_weights}
    constants = {
        "fc1_expert_biases": fc1_expert_biases,
        "fc2_expert_biases": fc2_expert_biases if tp_rank == 0 else None,  # The ranks' sum has one.
        "swiglu_alpha": swiglu_alpha,
        "swiglu_beta": swiglu_beta,
        "swiglu_limit": swiglu_limit,
    }
    scales = list(quant_scales or ())
    if len(scales) != len(ROLES[mode]):
        raise ValueError(
            f"quant_scales has {len(scales)} entries; {format} weights with {act_format} "
            f"activations take {len(ROLES[mode])}"
        )
    for index, (role, scale) in enumerate(zip(ROLES[mode], scales, strict=True)):
        require_type(name := f"quant_scales[{index}]", scale, Tensor)
        if role.startswith("blocks"):
            weights[name] = scale
        else:
            constants[name] = scale

    kind = activation_type_of(activation_type)
    situ = {"situ_beta": situ_beta, "situ_linear_beta": situ_linear_beta}
    others = {"swiglu_alpha": swiglu_alpha, "swiglu_beta": swiglu_beta}
    for name, value in (others if kind is ActivationType.Situ else situ).items():
        if value is not None:
            raise ValueError(f"{name} is given, but activation_type is {kind.name}")
    constants |= {name: value for name, value in situ.items() if isinstance(value, Tensor)}
    alpha, beta = (
        default if value is None or isinstance(value, Tensor) else float(value)
        for value, default in zip(situ.values(), (4.0, 25.0), strict=True)
    )

    is_quantized = input.dtype not in HALVES
    options = Options(mode, format, act_format, kind, is_quantized, ep_size, ep_rank, (alpha, beta))
    copy = copy_of(convert, options, weights, constants)
    if mode == "int4":
        input = (input * reshaped("quant_scales[2]", scales[2], input.shape[1])).to(input.dtype)
    x = _input(input, input_sf, swizzled_input_sf, act_format, copy.one)
    _before_call(copy.layer, len(input), top_k, tune_max_num_tokens)
    return [copy.run(x, routes, output_dtype, output, workspace_buffer)]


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
    use_fused_finalize: bool = True,
    use_packed_weights: bool = False,
    use_wfp4afp8_humming: bool = False,
    device: torch.device | str | None = None,
) -> int:
    """The bytes of a `workspace_buffer` for such calls on `device`, by default the GPU if any."""
    refuse(min_latency_mode=min_latency_mode, use_wfp4afp8_humming=use_wfp4afp8_humming)
    _check_rank("ep", ep_size, ep_rank)
    flags = (use_deepseek_fp8_block_scale, use_w4_group_scaling, use_mxfp8_act_scaling)
    _, format, act_format = _mode(weight_dtype, *flags, use_packed_weights)
    halves = 2 if activation_type_of(activation_type).is_gated else 1
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")

    def size(experts: int, hidden: int, intermediate: int) -> int:
        shapes = (experts, halves * intermediate, hidden), (experts, hidden, intermediate)
        w1, w2 = (torch.zeros(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
        pair: list[Any] = [w if format == "bf16" else quantize(w, format) for w in (w1, w2)]
        activation = "swiglu" if halves == 2 else "relu"
        layer = MoE(*pair, activation=activation, act_format=act_format, x_scale=1, h_scale=1)
        return layer.workspace_size(max_num_tokens, top_k)

    # A workspace holds rows and per-expert counts. Two small layers bound one kind each, where a
    # layer of the real size would need as much memory as the weights.
    return size(1, hidden_size, intermediate_size) + size(num_experts_total // ep_size, 128, 128)
