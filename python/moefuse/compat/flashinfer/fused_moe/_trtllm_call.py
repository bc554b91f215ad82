"""The one call behind every trtllm function and runner."""

from collections.abc import Mapping
from typing import Any

import torch

from moefuse._arguments import as_int
from moefuse._quantized import QuantizedTensor
from moefuse.compat._checks import E2M1_DTYPES, E4M3, member, ranked, refuse, shaped, typed
from moefuse.compat._copies import copy_of
from moefuse.compat._inputs import block_scaled_input
from moefuse.compat.flashinfer.autotuner import _before_call
from moefuse.compat.flashinfer.fused_moe._constants import activation_type_of
from moefuse.compat.flashinfer.fused_moe._routing import (
    check_shared_experts,
    replay_rows,
    routes_of,
)
from moefuse.compat.flashinfer.fused_moe._trtllm_weights import (
    ACTIVATION_CONSTANTS,
    SCALARS,
    Options,
    convert,
)
from moefuse.compat.flashinfer.tllm_enums import WeightLayout

Call = Mapping[str, Any]  # By the names of the functions' parameters.
Result = torch.Tensor | list[torch.Tensor]

_INPUT_DTYPES = {"bf16": (torch.bfloat16,), "nvfp4": E2M1_DTYPES, "mxfp4": E2M1_DTYPES}
_SIZES = ("intermediate_size", "num_experts", "local_expert_offset", "local_num_experts")


def _options(format: str, act_format: str, call: Call) -> Options:
    x = typed("hidden_states", call["hidden_states"], *_INPUT_DTYPES.get(act_format, (E4M3,)))
    columns = ranked("hidden_states", x, "tokens", "hidden").shape[1]
    usual = WeightLayout.BlockMajorK if format in ("bf16", "mxint4") else WeightLayout.MajorK
    layout = member("weight_layout", call.get("weight_layout", usual), WeightLayout)
    if layout is WeightLayout.MajorMn:
        raise NotImplementedError("weight_layout is MajorMn; use MajorK or BlockMajorK")
    shuffled = bool(call.get("use_shuffled_weight", format != "fp8_block"))
    if format == "mxfp8" and not shuffled:
        raise ValueError("use_shuffled_weight is False, but MxFp8 weights are always shuffled")

    intermediate, experts, offset, local = (as_int(name, call[name]) for name in _SIZES)
    shared = as_int("num_fused_shared_experts", call.get("num_fused_shared_experts") or 0)
    if shared:
        check_shared_experts(shared, call["routing_method_type"], call["top_k"], experts, local)
        if "routing_logits" not in call:
            raise ValueError(f"num_fused_shared_experts is {shared}, which needs routing logits")
    return Options(
        format=format,
        act_format=act_format,
        activation=activation_type_of(call["activation_type"]),
        shuffled=shuffled,
        blocked=layout is WeightLayout.BlockMajorK,
        hidden=columns * (2 if x.dtype in E2M1_DTYPES else 1),
        intermediate=intermediate,
        num_experts=experts,
        expert_offset=offset,
        local_experts=local,
        shared_experts=shared,
        weight_on_input=bool(call.get("use_routing_scales_on_input")),
    )


def _input(act_format: str, call: Call, one: torch.Tensor) -> torch.Tensor | QuantizedTensor:
    x, name = call["hidden_states"], "hidden_states_scale"
    scales: Any = call.get(name)
    if act_format in ("bf16", "fp8_tensor"):
        if scales is not None:
            raise ValueError(f"{name} is given, but {act_format} activations have none")
        return x if act_format == "bf16" else QuantizedTensor(act_format, x, tensor_scale=one)
    if act_format == "fp8_block":
        shaped(name, typed(name, scales, torch.float32), -(-x.shape[1] // 128), len(x))
        return QuantizedTensor(act_format, x, scales.T)
    return block_scaled_input(act_format, x, name, scales, one)


def run(format: str, act_format: str, call: Call) -> Result:
    """The output, or with `do_finalize=False` the list of three."""
    refuse(
        gemm1_lora_delta=call.get("gemm1_lora_delta") is not None,
        per_token_scale=call.get("per_token_scale") is not None,
    )
    options = _options(format, act_format, call)
    names = ["gemm1_weights", "gemm2_weights"]
    if format not in ("bf16", "fp8_tensor"):
        names += ["gemm1_weights_scale", "gemm2_weights_scale"]
    constants = {
        name: call.get(name) for name in (*ACTIVATION_CONSTANTS, "gemm1_bias", "gemm2_bias")
    }
    for name in SCALARS:  # The FP8 functions spell these differently.
        constants[name] = call.get(name, call.get(name.replace("_scale_", "_scales_")))
    copy = copy_of(convert, options, {name: call[name] for name in names}, constants)

    x = _input(act_format, call, copy.one)
    tokens = x.shape[0]
    routes = routes_of(call, tokens)
    replay = call.get("routing_replay_out")
    ids = None if replay is None else routes.ids
    if replay is not None and ids is not None:
        replay = replay_rows(replay, ids)
    _before_call(copy.layer, tokens, call["top_k"], call["tune_max_num_tokens"])

    result: Result
    if call["do_finalize"]:
        result = copy.run(x, routes, torch.bfloat16, call.get("output"))
    else:  # `output` is for the sum, which is now the caller's.
        outputs, weights, rows = copy.layer(x, routes, finalize=False)
        is_unpacked = isinstance(call.get("topk_ids"), tuple | list)
        is_callers = is_unpacked and not options.weight_on_input
        result = [outputs, routes.weights if is_callers else weights.bfloat16(), rows]
    if replay is not None:
        replay.copy_(ids)
    return result
