"""The steps by which a FlashInfer program turns a layer vector into arguments."""

import inspect

import torch

import moefuse as mf
from moefuse.compat import flashinfer as fi
from moefuse.compat.flashinfer import fused_moe as moe
from moefuse.compat.flashinfer.fused_moe import core
from vector_file import Vector

__all__ = ["Vector"]  # Passed on.

E4M3 = torch.float8_e4m3fn
FUNCTION_STEMS = {
    "bf16": "bf16",
    "fp8_tensor": "fp8_per_tensor_scale",
    "fp8_block": "fp8_block_scale",
    "mxfp8": "fp8_block_scale",
    "nvfp4": "fp4_block_scale",
    "mxfp4": "fp4_block_scale",
    "mxint4": "mxint4_block_scale",
}


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8)


def per_expert(function, experts, *arguments):
    return torch.stack([function(expert, *arguments) for expert in experts])


def error_of(got, expected):
    """Of the worst row. A row that should be zero must be exactly so."""
    distance = (got.double() - expected.double()).norm(dim=-1)
    errors = torch.where(distance == 0, 0, distance / expected.double().norm(dim=-1))
    return errors.nan_to_num(torch.inf).max().item()


def trtllm_rows(experts, gated):
    rows = core._maybe_get_cached_w3_w1_permute_indices({}, experts[0], 128, None, gated)
    return as_bytes(experts)[:, rows].view(experts.dtype)


def block_major(experts):
    width = min(128, as_bytes(experts).shape[-1])
    return per_expert(moe.convert_to_block_layout, as_bytes(experts), width).view(experts.dtype)


def trtllm_arguments(v):
    """Every argument that the vector has a value for, by the trtllm functions' names."""
    format = v.weight_format
    call = {
        "routing_logits": v["routing_logits"],
        "routing_bias": v.get("routing_bias"),
        "topk_ids": mf.Routes(v["topk_ids"], v["topk_weights"]).packed(),
        "hidden_states": v.get("x_q", v["x"]),
        "hidden_states_scale": v.get("x_scale"),
        "routing_method_type": v.routing_method,
        "use_routing_scales_on_input": v.weight_on_input,
    }
    for name in ["num_experts", "top_k", "n_group", "topk_group", "intermediate_size"]:
        call[name] = v.config[name]
    for name in ["local_expert_offset", "local_num_experts", "routed_scaling_factor"]:
        call[name] = v.config[name]
    call["activation_type"] = v.activation_type
    call["num_fused_shared_experts"] = v.num_fused_shared_experts
    if format == "fp8_block":
        call["hidden_states_scale"] = v["x_scale"].T.contiguous()
    elif format == "mxfp8":
        call |= {"fp8_quantization_type": 2, "use_shuffled_weight": True}
    elif format == "mxfp4" and "x_scale" in v:
        call["hidden_states_scale"] = v["x_scale"].view(E4M3)

    a = d = torch.ones(len(v["w1"]), device=v["x"].device)
    scalars = [None] * 3
    if "x_global" in v:
        a, d = 1 / (v["x_global"] * v["w1_global"]), 1 / (v["h_global"] * v["w2_global"])
        scalars = [a, v["h_global"] * (a if v.is_gated else torch.ones_like(a)), d]
    stem = "scales" if format == "fp8_tensor" else "scale"
    names = [f"output1_{stem}_gate_scalar", f"output1_{stem}_scalar", f"output2_{stem}_scalar"]
    call |= dict(zip(names, scalars, strict=True))
    for name, key, unit in [
        ("alpha", "alpha", 1),
        ("beta", "beta", a),
        ("clamp_limit", "limit", a),
    ]:
        call[f"gemm1_{name}"] = v[f"act_{key}"] / unit if f"act_{key}" in v else None

    for gemm, gated, unit in [(1, v.is_gated, a), (2, False, d)]:
        weights, scales, bias = (v.get(f"w{gemm}{part}") for part in ("", "_scale", "_bias"))
        if format != "fp8_block":
            weights = trtllm_rows(weights, gated)
        if format in ("bf16", "mxint4"):
            weights = block_major(weights)
        if scales is not None and format != "fp8_block":
            swizzled = fi.block_scale_interleave(trtllm_rows(scales, gated))
            scales = swizzled.view(E4M3) if "fp4" in format else swizzled
        if bias is not None:
            bias = trtllm_rows((bias / unit[:, None])[..., None], gated)[..., 0]
        call |= {f"gemm{gemm}_weights": weights, f"gemm{gemm}_weights_scale": scales}
        call[f"gemm{gemm}_bias"] = bias
    return call


def trtllm_function(format, routed=False):
    return getattr(moe, f"trtllm_{FUNCTION_STEMS[format]}{'_routed' if routed else ''}_moe")


def call_trtllm(format, call, routed=False, **changes):
    """Passes what the signature lists by position, and `changes` that it does not by keyword."""
    function = trtllm_function(format, routed)
    parameters = inspect.signature(function).parameters
    call = call | changes
    listed = [call.get(name, parameter.default) for name, parameter in parameters.items()]
    return function(*listed, **{k: v for k, v in changes.items() if k not in parameters})


def output_of(result):
    return result[0] if isinstance(result, list) else result


def cutlass_arguments(v, quantized_input=True):
    format, act_format = v.weight_format, v.act_format
    local = v.local_num_experts
    call = {
        "input": v["x"],
        "token_selected_experts": v["topk_ids"],
        "token_final_scales": v["topk_weights"],
        "fc1_expert_weights": v["w1"],
        "fc2_expert_weights": v["w2"],
        "output_dtype": torch.bfloat16,
        "quant_scales": None,
        "activation_type": v.activation_type,
        "ep_size": v.num_experts // local,
        "ep_rank": v.local_expert_offset // local,
        "swiglu_limit": v.get("act_limit"),
    }
    names = ["swiglu_alpha", "swiglu_beta"]
    if v.activation_type == fi.ActivationType.Situ:
        names = ["situ_beta", "situ_linear_beta"]
    call |= dict(zip(names, [v.get("act_alpha"), v.get("act_beta")], strict=True))
    if "w1_bias" in v:
        call |= {f"fc{gemm}_expert_biases": v[f"w{gemm}_bias"].bfloat16() for gemm in (1, 2)}
    if quantized_input and act_format not in ("bf16", "fp8_block"):
        call["input"] = v["x_q"]
        if "x_scale" in v:
            call["input_sf"] = fi.block_scale_interleave(v["x_scale"])
    if "x_global" in v:
        a, d = 1 / (v["x_global"] * v["w1_global"]), 1 / (v["h_global"] * v["w2_global"])
    scales = [v.get("w1_scale"), v.get("w2_scale")]

    if format == "fp8_tensor":
        call["quant_scales"] = [a, v["h_global"].squeeze(), d, 1 / v["x_global"].squeeze()]
    elif format == "fp8_block":
        call |= {"quant_scales": scales, "use_deepseek_fp8_block_scale": True}
    elif (format, act_format) == ("mxfp4", "bf16"):
        folded = [moe.interleave_moe_scales_for_sm90_mixed_gemm(s) for s in scales]
        call |= {
            "quant_scales": [s.view(torch.int32) for s in folded],
            "use_w4_group_scaling": True,
        }
        for name in ["fc1_expert_weights", "fc2_expert_weights"]:
            call[name] = moe.interleave_moe_weights_for_sm90_mixed_gemm(call[name], "fp4")
    elif format != "bf16":
        s1, s2 = (
            fi.block_scale_interleave(s).view(torch.int32).view(len(s), -1, -(-s.shape[2] // 4))
            for s in scales
        )
        if format == "nvfp4":
            call["quant_scales"] = [v["x_global"], s1, a, v["h_global"], s2, d]
        else:
            ones = torch.ones(len(s1), device=s1.device)
            call |= {"quant_scales": [s1, ones, s2, ones], "use_mxfp8_act_scaling": True}
        if format != "mxfp8":
            for name in ["fc1_expert_weights", "fc2_expert_weights"]:
                call[name] = call[name].view(torch.int64)
    return call
