"""The one call behind every trtllm function and runner."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from moefuse._arguments import as_int
from moefuse._layer import MoE
from moefuse._quantized import QuantizedTensor
from moefuse._quantizers import quantize_activations
from moefuse._router import routes_to_native
from moefuse.compat._checks import E2M1_DTYPES, E4M3, member, ranked, refuse_given, shaped, typed
from moefuse.compat._copies import Copy, copy_of
from moefuse.compat._inputs import block_scaled_input
from moefuse.compat._jobs import Call, Job
from moefuse.compat._shortcuts import Names, perform
from moefuse.compat.flashinfer.autotuner import _before_call
from moefuse.compat.flashinfer.fused_moe._constants import activation_type_of
from moefuse.compat.flashinfer.fused_moe._routing import (
    check_shared_experts,
    replay_rows,
    routing_of,
)
from moefuse.compat.flashinfer.fused_moe._trtllm_weights import (
    ACTIVATION_CONSTANTS,
    SCALARS,
    Options,
    convert,
    crop_halves,
    scale_names,
)
from moefuse.compat.flashinfer.tllm_enums import WeightLayout

Result = torch.Tensor | list[torch.Tensor]

NAMES = Names("hidden_states", "gemm1_weights", "topk_ids")
_INPUT_DTYPES = {"bf16": (torch.bfloat16,), "nvfp4": E2M1_DTYPES, "mxfp4": E2M1_DTYPES}
_SIZES = ("intermediate_size", "num_experts", "local_expert_offset", "local_num_experts")


def _used(name: str, call: Call, padded: int) -> int:
    """FlashInfer reads the padding up to a multiple of 128."""
    if call.get(name) is None:
        return padded
    if not 0 < (valid := as_int(name, call[name])) <= padded:
        raise ValueError(f"{name} is {valid}; it must be from 1 to the padded size, {padded}")
    return min(valid + -valid % 128, padded)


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
        if "routing_logits" not in call:  # The routes name them, like any other expert.
            experts, local, shared = experts + shared, local + shared, 0
    hidden = columns * (2 if x.dtype in E2M1_DTYPES else 1)
    return Options(
        format=format,
        act_format=act_format,
        activation=activation_type_of(call["activation_type"]),
        shuffled=shuffled,
        blocked=layout is WeightLayout.BlockMajorK,
        hidden=hidden,
        intermediate=intermediate,
        num_experts=experts,
        expert_offset=offset,
        local_experts=local,
        shared_experts=shared,
        weight_on_input=bool(call.get("use_routing_scales_on_input")),
        used_hidden=_used("valid_hidden_size", call, hidden),
        used_intermediate=_used("valid_intermediate_size", call, intermediate),
    )


def _input(act_format: str, call: Call, one: torch.Tensor) -> torch.Tensor | QuantizedTensor:
    x, name = call["hidden_states"], "hidden_states_scale"
    scales: Any = call.get(name)
    if act_format in ("bf16", "fp8_tensor"):
        if scales is not None:
            raise ValueError(f"{name} is given, but {act_format} activations have none")
        return x if act_format == "bf16" else QuantizedTensor(act_format, x, tensor_scale=one)
    if act_format == "fp8_token":
        shaped(name, typed(name, scales, torch.float32), len(x), 1)
        return QuantizedTensor("fp8_channel", x, scales)
    if act_format == "fp8_block":
        shaped(name, typed(name, scales, torch.float32), -(-x.shape[1] // 128), len(x))
        return QuantizedTensor(act_format, x, scales.T)
    return block_scaled_input(act_format, x, name, scales, one)


def _first_columns(x: torch.Tensor | QuantizedTensor, kept: int) -> torch.Tensor | QuantizedTensor:
    def share(part: Any) -> Any:
        return None if part is None else part[:, : -(-part.shape[1] * kept // x.shape[1])]

    return (
        share(x)
        if isinstance(x, torch.Tensor)
        else replace(x, data=share(x.data), scale=share(x.scale))
    )


def _converted(options: Options, call: Call) -> Copy:
    names = ["gemm1_weights", "gemm2_weights", *scale_names(options.format)]
    constants = {
        name: call.get(name) for name in (*ACTIVATION_CONSTANTS, "gemm1_bias", "gemm2_bias")
    }
    for name in SCALARS:  # The FP8 functions spell these differently.
        constants[name] = call.get(name, call.get(name.replace("_scale_", "_scales_")))
    ones = SCALARS if options.format.startswith("mx") else ()
    return copy_of(convert, options, {name: call[name] for name in names}, constants, ones)


def _workspace(call: Call, layer: MoE, tokens: int, slots: int) -> torch.Tensor | None:
    """As in FlashInfer, a call that its buffer is too small for allocates."""
    buffer = call.get("workspace_buffer")
    if buffer is None:
        return None
    ranked("workspace_buffer", typed("workspace_buffer", buffer, torch.uint8), "bytes")
    return buffer if len(buffer) >= layer.workspace_size(tokens, slots) else None


def _staged(options: Options, delta: torch.Tensor, job: Job, slots: int) -> dict[str, Any]:
    """The layer's arguments for a LoRA delta."""
    name, halves = "gemm1_lora_delta", 2 if options.activation.is_gated else 1
    tokens, width = job.x.shape[0], options.used_intermediate
    shaped(name, typed(name, delta, torch.bfloat16), tokens, slots, halves * options.intermediate)
    job.copy.layer.reserve_adapters(0, 0)
    h = delta.new_zeros(tokens * slots, width)
    return {"w1_delta": crop_halves(delta, 2, halves, width), "h_out": h}


def _encoded(h: torch.Tensor, options: Options, copy: Copy) -> torch.Tensor:
    """The codes that GEMM2 reads."""
    h = (
        torch.nn.functional.pad(h, (0, options.intermediate - h.shape[1]))
        if options.intermediate > h.shape[1]
        else h
    )
    if options.act_format == "bf16":
        return h
    return quantize_activations(h, options.act_format, tensor_scale=copy.h_scale).data


def translate(format: str, act_format: str, call: Call) -> Job | Result:
    """A call that needs more than one Job is run at once."""
    refuse_given(call, "per_token_scale")
    options = _options(format, act_format, call)
    copy = _converted(options, call)
    x = _input(act_format, call, copy.one)
    if options.used_hidden < options.hidden:
        x = _first_columns(x, options.used_hidden)
    tokens = x.shape[0]
    routing = routing_of(call, tokens)
    slots = call["top_k"] if isinstance(routing, tuple) else routes_to_native(routing)[0].shape[1]
    _before_call(copy, tokens, slots, call["tune_max_num_tokens"])
    job = Job(copy, x, routing, torch.bfloat16, call.get("output"))
    delta, replay = call.get("gemm1_lora_delta"), call.get("routing_replay_out")
    columns = call.get("valid_hidden_size") or options.hidden
    if delta is None:
        job = job._replace(workspace=_workspace(call, copy.layer, tokens, slots))
    if call["do_finalize"] and delta is None and replay is None and columns == options.hidden:
        return job

    routes = job.routes()
    if replay is not None:
        replay = replay_rows(replay, ids := routes.ids)
    staged = {} if delta is None else _staged(options, delta, job, slots)
    if call["do_finalize"]:
        results = [job._replace(routing=routes).run(columns, **staged)]
        if staged:
            local = routes.ids.flatten() - options.expert_offset
            rows = torch.arange(len(local), dtype=torch.int32, device=local.device)
            results.append(rows.masked_fill_((local < 0) | (local >= options.local_experts), -1))
    else:  # `output` is for the sum, which is now the caller's.
        outputs, weights, rows = copy.layer(x, routes, finalize=False, **staged)
        is_unpacked = isinstance(call.get("topk_ids"), tuple | list)
        is_callers = is_unpacked and not options.weight_on_input
        results = [outputs, routes.weights if is_callers else weights.bfloat16(), rows]
    if staged:
        results.append(_encoded(staged["h_out"], options, copy))
    if replay is not None:
        replay.copy_(ids)
    return results[0] if len(results) == 1 else results


def run(mode: Callable[[Call], Job | Result], call: Call) -> Result:
    """The output, or with `do_finalize=False` or a LoRA delta a list."""
    result: Result = perform(mode, call, NAMES, "topk_ids" in call)
    return result
