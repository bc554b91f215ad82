"""AITER's fused_moe."""

import torch
from torch import Tensor

from moefuse._arguments import as_int, require_type
from moefuse._quantized import QuantizedTensor
from moefuse._router import Routes
from moefuse.compat._checks import (
    E2M1_DTYPES,
    E4M3,
    HALVES,
    member,
    ranked,
    refuse,
    refuse_given,
    reshaped,
    shaped,
    typed,
)
from moefuse.compat._copies import copy_of
from moefuse.compat._inputs import block_scaled_input
from moefuse.compat._jobs import Call, Job
from moefuse.compat._shortcuts import Names, perform
from moefuse.compat.aiter._enums import ActivationType, GateMode, QuantType
from moefuse.compat.aiter._weights import Options, convert

__all__ = ["ActivationType", "GateMode", "QuantType", "fused_moe"]

_NAMES = Names("hidden_states", "w1", "")

# The format of E4M3 weights, and of their activations.
_FP8_FORMATS = {
    QuantType.per_Tensor: ("fp8_tensor", "fp8_token"),
    QuantType.per_Token: ("fp8_channel", "fp8_token"),
    QuantType.per_1x32: ("mxfp8", "mxfp8"),
    QuantType.per_1x128: ("fp8_block", "fp8_block"),
    QuantType.per_128x128: ("fp8_block", "fp8_block"),
}


def _formats(
    quant_type: QuantType, weights: torch.dtype, x: torch.dtype, keeps_bf16: bool
) -> tuple[str, str]:
    if quant_type is QuantType.No and weights in HALVES:
        return "bf16", "bf16"
    if quant_type is QuantType.per_1x32 and weights in E2M1_DTYPES:
        if x in HALVES and keeps_bf16:
            return "mxfp4", "bf16"
        return "mxfp4", "mxfp8" if x == E4M3 else "mxfp4"
    if quant_type in _FP8_FORMATS and weights == E4M3:
        return _FP8_FORMATS[quant_type]
    raise NotImplementedError(
        f"quant_type is {quant_type.name} and w1 is {weights}; moefuse runs No with 16-bit "
        "weights, per_1x32 with MXFP4, and per_Tensor to per_128x128 with float8_e4m3fn"
    )


def _quantized_input(
    act_format: str, codes: Tensor, scales: Tensor | None, one: Tensor
) -> QuantizedTensor:
    if act_format.startswith("mx"):
        return block_scaled_input(act_format, codes, "a1_scale", scales, one)
    scales = typed("a1_scale", scales, torch.float32)
    tokens, hidden = codes.shape
    if act_format == "fp8_tensor":
        return QuantizedTensor(act_format, codes, tensor_scale=reshaped("a1_scale", scales, 1))
    if act_format == "fp8_block":
        blocks = -(-hidden // 128)
        return QuantizedTensor(act_format, codes, reshaped("a1_scale", scales, tokens, blocks))
    scales = scales.reshape(1, 1).expand(tokens, 1) if scales.numel() == 1 else scales
    return QuantizedTensor("fp8_channel", codes, reshaped("a1_scale", scales, tokens, 1))


def fused_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    expert_mask: Tensor | None = None,
    activation: int = ActivationType.Silu,
    quant_type: int = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    hidden_pad: int = 0,
    intermediate_pad: int = 0,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    splitk: int = 0,
    swiglu_limit: float | None = None,
    beta: float | None = None,
    linear_beta: float | None = None,
    gate_mode: str = "separated",
    shared_w1: Tensor | None = None,
    shared_w2: Tensor | None = None,
    shared_w1_scale: Tensor | None = None,
    shared_w2_scale: Tensor | None = None,
    shared_expert_id: int = -1,
    stage2_scatter: object = None,
) -> Tensor:
    """Experts in plain rows, gate before up, on global ids. Every scale multiplies.

    `block_size_M`, `moe_sorting_dispatch_policy` and `splitk` choose among AITER's kernels, and
    change no result.
    """
    result: Tensor = perform(_translate, locals(), _NAMES)
    return result


def _translate(call: Call) -> Job:
    refuse_given(
        call, "shared_w1", "shared_w2", "shared_w1_scale", "shared_w2_scale", "stage2_scatter"
    )
    refuse(shared_expert_id=call["shared_expert_id"] != -1)
    kind = member("activation", call["activation"], ActivationType)
    x = ranked("hidden_states", call["hidden_states"], "tokens", "hidden")
    w1, w2, a1_scale, a2_scale = call["w1"], call["w2"], call["a1_scale"], call["a2_scale"]
    require_type("w1", w1, Tensor)
    typed("w2", w2, *(E2M1_DTYPES if w1.dtype in E2M1_DTYPES else (w1.dtype,)))
    scheme = member("quant_type", call["quant_type"], QuantType)
    # AITER's shuffles do the interleaving, and ours keep the plain order, so no row moves.
    interleaves = member("gate_mode", call["gate_mode"], GateMode) is GateMode.INTERLEAVE
    keeps_bf16 = interleaves or kind in (ActivationType.Swiglu, ActivationType.Situv2)
    format, act_format = _formats(scheme, w1.dtype, x.dtype, keeps_bf16)
    codes = {"bf16": (), "mxfp4": E2M1_DTYPES}.get(act_format, (E4M3,))
    is_quantized = typed("hidden_states", x, *HALVES, *codes).dtype in codes
    dtype = call["dtype"] or x.dtype
    if dtype not in HALVES:
        raise TypeError(f"dtype is {dtype}; the output must be bfloat16 or float16")

    static = {"a1_scale": None if is_quantized else a1_scale, "a2_scale": a2_scale}
    if format == "fp8_tensor" and a2_scale is not None and a1_scale is not None:
        act_format = "fp8_tensor"
    elif given := [name for name, scale in static.items() if scale is not None]:
        raise NotImplementedError(
            f"{given[0]} is given; static scales need per_Tensor, and both a1_scale and a2_scale"
        )
    weights = {"w1": w1, "w2": w2}
    constants = {name: call[name] for name in ("bias1", "bias2", "expert_mask")} | static
    for name in ("w1_scale", "w2_scale"):
        if ((scale := call[name]) is None) != (format == "bf16"):
            state = "missing" if scale is None else "given"
            raise ValueError(f"{name} is {state}, but quant_type is {scheme.name}")
        if format == "fp8_tensor":
            constants[name] = scale
        elif scale is not None:
            weights[name] = scale
    limit, beta, linear_beta = call["swiglu_limit"], call["beta"], call["linear_beta"]
    options = Options(
        format=format,
        act_format=act_format,
        activation=kind,
        limit=float(limit) if limit else None,
        beta=None if beta is None else float(beta),
        linear_beta=None if linear_beta is None else float(linear_beta),
        weight_on_input=bool(call["doweight_stage1"]),
        hidden_pad=as_int("hidden_pad", call["hidden_pad"]),
        intermediate_pad=as_int("intermediate_pad", call["intermediate_pad"]),
    )
    copy = copy_of(convert, options, weights, constants)

    topk_ids, num_local_tokens = call["topk_ids"], call["num_local_tokens"]
    shaped("topk_ids", topk_ids, len(x), ranked("topk_ids", topk_ids, "tokens", "top_k").shape[1])
    if num_local_tokens is not None:
        rows = torch.arange(len(x), device=x.device)[:, None]
        is_real = rows < reshaped("num_local_tokens", num_local_tokens, 1)
        topk_ids = torch.where(is_real, topk_ids, -1)
    routes = Routes(topk_ids, shaped("topk_weight", call["topk_weight"], *topk_ids.shape))
    given_x = _quantized_input(act_format, x, a1_scale, copy.one) if is_quantized else x
    return Job(copy, given_x, routes, dtype)
