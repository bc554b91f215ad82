"""cutlass_fused_moe."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moefuse._arguments import as_int, dense, require_type
from moefuse._quantized import QuantizedTensor
from moefuse.compat._checks import (
    E2M1_DTYPES,
    E4M3,
    HALVES,
    SCALE_BYTES,
    as_bytes,
    ranked,
    refuse,
    refuse_given,
    reshaped,
    typed,
)
from moefuse.compat._copies import copy_of
from moefuse.compat._inputs import block_scaled_input
from moefuse.compat._jobs import Call, Job, Strides
from moefuse.compat._shortcuts import Names, perform
from moefuse.compat.flashinfer._layouts import unswizzle
from moefuse.compat.flashinfer.autotuner import _before_call
from moefuse.compat.flashinfer.fused_moe._constants import activation_type_of
from moefuse.compat.flashinfer.fused_moe._cutlass_weights import (
    CONSTANTS,
    ROLES,
    Options,
    constant_names,
    convert,
)
from moefuse.compat.flashinfer.fused_moe._routing import given_routes
from moefuse.compat.flashinfer.tllm_enums import (
    DEFAULT_SITU_BETA,
    DEFAULT_SITU_LINEAR_BETA,
    ActivationType,
)

NAMES = Names("input", "fc1_expert_weights", "quant_scales")
_MODE_FLAGS = (
    "use_deepseek_fp8_block_scale",
    "use_w4_group_scaling",
    "use_mxfp8_act_scaling",
    "use_packed_weights",
)
_REFUSED_FLAGS = ("enable_alltoall", "min_latency_mode", "use_wfp4afp8_humming", "cluster_rank")
_SITU_DEFAULTS = (DEFAULT_SITU_BETA, DEFAULT_SITU_LINEAR_BETA, None)


def mode_of(weight_dtype: torch.dtype, call: Call) -> tuple[str, str, str]:
    """The key of ROLES, the weights' format and the activations'."""
    block_scale, w4_groups, mx, packed = (call[name] for name in _MODE_FLAGS)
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


def check_rank(kind: str, size: int, rank: int) -> None:
    if not 0 <= as_int(f"{kind}_rank", rank) < as_int(f"{kind}_size", size):
        raise ValueError(
            f"{kind}_rank is {rank}; it must be from 0 to {kind}_size - 1 = {size - 1}"
        )


def _input(
    x: Tensor, scales: Tensor | None, act_format: str, one: Tensor
) -> Tensor | QuantizedTensor:
    if x.dtype in HALVES or act_format == "fp8_tensor":
        if scales is not None:
            raise ValueError(f"input_sf is given, but this {x.dtype} input has no block scales")
        return x if x.dtype in HALVES else QuantizedTensor(act_format, x, tensor_scale=one)
    return block_scaled_input(act_format, x, "input_sf", scales, one)


def _multiplied(x: Tensor, multipliers: Tensor) -> Tensor:
    product = x * (multipliers if multipliers.ndim == 1 else multipliers.flatten())
    return dense(product if product.dtype == x.dtype else product.to(x.dtype))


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
    use_fused_finalize: bool | None = True,
    profile_ids: Sequence[int] | None = None,
    workspace_buffer: Tensor | None = None,
    *,
    situ_beta: Tensor | float | None = None,
    situ_linear_beta: Tensor | float | None = None,
    clamped_relu2_limit: Tensor | float | None = None,
    backend: str = "cutlass",
    nvfp4_4over6: object = None,
) -> list[Tensor]:
    """Experts in plain rows, up before gate, on global ids. The caller sums across ranks."""
    return [perform(translate, locals(), NAMES)]


def _activation(call: Call) -> tuple[ActivationType, dict[str, Tensor], tuple[float | None, ...]]:
    """Its type, the constants that are tensors, and those that are numbers."""
    kind = activation_type_of(call["activation_type"])
    names = constant_names(kind)
    for name in CONSTANTS:
        if call[name] is not None and name not in names:
            raise ValueError(f"{name} is given, but activation_type is {kind.name}")
    tensors = {name: call[name] for name in names if isinstance(call[name], Tensor)}
    defaults = _SITU_DEFAULTS if kind is ActivationType.Situ else (None, None, None)
    numbers = (
        default if call[name] is None or name in tensors else float(call[name])
        for name, default in zip(names, defaults, strict=True)
    )
    return kind, tensors, tuple(numbers)


def translate(call: Call) -> Job | Tensor:
    """Takes every parameter of cutlass_fused_moe."""
    refuse(**{name: call[name] for name in _REFUSED_FLAGS})
    refuse(cluster_size=call["cluster_size"] != 1, backend=call["backend"] != "cutlass")
    refuse_given(call, "profile_ids", "nvfp4_4over6")
    for each in ("tp", "ep"):
        check_rank(each, call[f"{each}_size"], call[f"{each}_rank"])
    if (dtype := call["output_dtype"]) not in HALVES:
        raise TypeError(f"output_dtype is {dtype}; expected bfloat16 or float16")
    weights = {name: call[name] for name in ("fc1_expert_weights", "fc2_expert_weights")}
    require_type("fc1_expert_weights", w1 := call["fc1_expert_weights"], Tensor)
    mode, format, act_format = mode_of(w1.dtype, call)
    codes = {"nvfp4": E2M1_DTYPES, "fp8_tensor": (E4M3,), "mxfp8": (E4M3,)}.get(act_format, ())
    given = ranked("input", typed("input", call["input"], *HALVES, *codes), "tokens", "hidden")
    names = ("token_selected_experts", "token_final_scales")
    top_k = ranked(names[0], call[names[0]], "tokens", "top_k").shape[1]
    routes = given_routes(names, call[names[0]], call[names[1]], len(given), top_k)

    kind, constants, numbers = _activation(call)
    constants["fc1_expert_biases"] = call["fc1_expert_biases"]
    if call["tp_rank"] == 0:  # The ranks' sum has one.
        constants["fc2_expert_biases"] = call["fc2_expert_biases"]
    scales = list(call["quant_scales"] or ())
    if len(scales) != len(ROLES[mode]):
        raise ValueError(
            f"quant_scales has {len(scales)} entries; {format} weights with {act_format} "
            f"activations take {len(ROLES[mode])}"
        )
    for index, (role, scale) in enumerate(zip(ROLES[mode], scales, strict=True)):
        require_type(name := f"quant_scales[{index}]", scale, Tensor)
        (weights if role.startswith("blocks") else constants)[name] = scale

    is_quantized = given.dtype not in HALVES
    ranks = (call["ep_size"], call["ep_rank"])
    copy = copy_of(
        convert,
        Options(mode, format, act_format, kind, is_quantized, *ranks, numbers),
        weights,
        constants,
    )
    remake = scattered = None
    x_scales = call["input_sf"]
    if mode == "int4":
        reshaped("quant_scales[2]", scales[2], given.shape[1])
        remake = (_multiplied, (given, scales[2]))
        given = _multiplied(given, scales[2])
    elif is_quantized and act_format != "fp8_tensor" and call["swizzled_input_sf"]:
        blocks = given.shape[1] // (8 if act_format == "nvfp4" else 32)
        x_scales = as_bytes(typed("input_sf", x_scales, *SCALE_BYTES))
        if x_scales.is_contiguous():
            scattered = call["input_sf"], Strides(512, 16, 4, tile=128 * (blocks + -blocks % 4))
        x_scales = unswizzle("input_sf", x_scales, len(given), blocks)
    x = _input(given, x_scales, act_format, copy.one)
    _before_call(copy, len(given), top_k, call["tune_max_num_tokens"])
    job = Job(copy, x, routes, dtype, call["output"], call["workspace_buffer"], scattered, remake)
    if format == "bf16" and given.shape[1] == w1.shape[2] < copy.layer.hidden_size:
        padded = torch.nn.functional.pad(given, (0, copy.layer.hidden_size - given.shape[1]))
        return job._replace(x=padded).run(given.shape[1])
    return job
