"""What FlashInfer 0.7.8 added to the functions, and inputs that are valid there but unusual."""

import importlib
from dataclasses import replace

import pytest
import torch

import moefuse as mf
from compat_tools import (
    E4M3,
    Vector,
    as_bytes,
    call_trtllm,
    cutlass_arguments,
    error_of,
    output_of,
    trtllm_arguments,
    trtllm_rows,
)
from drawn_vectors import DrawnVector
from layers import Captured, Random, poisoned, same_bits
from moefuse._plain import activate
from moefuse.compat import flashinfer as fi
from moefuse.compat.flashinfer import fused_moe as moe
from moefuse.compat.flashinfer import tllm_enums, utils
from moefuse.compat.flashinfer.fused_moe import core
from moefuse.fuzz._adapters import Lora
from oracle import Expected

QUANT_MODES = {
    "bf16_swiglu": "bf16",
    "fp8_tensor_swiglu": "fp8_per_tensor",
    "fp8_block_swiglu": "fp8_block_scale",
    "mxfp8_swiglu": "mxfp8",
    "nvfp4_swiglu": "nvfp4",
    "mxfp4_mxfp8_swiglu": "mxfp4_mxfp8",
    "mxfp4_bf16_swiglu_shared": "mxfp4_bf16",
    "mxint4_swiglu": "mxint4",
}
FP4 = "fp4_quantize nvfp4_quantize mxfp4_quantize mxfp4_dequantize mxfp4_dequantize_host SfLayout"
FP4 += " e2m1_and_ufp8sf_scale_to_float block_scale_interleave nvfp4_block_scale_interleave"
FP4 += " shuffle_matrix_a shuffle_matrix_sf_a"
FP8 = "mxfp8_quantize mxfp8_dequantize_host"


@pytest.fixture
def load(device):
    return lambda case: DrawnVector(case, device)


@pytest.mark.parametrize(
    ("module", "home", "names"),
    [
        ("fp4_quantization", fi, FP4),
        ("fp8_quantization", fi, FP8),
        ("quantization", fi, f"{FP4} {FP8}"),
        ("quantization.fp4_quantization", fi, FP4),
        ("quantization.fp8_quantization", fi, FP8),
        ("fused_moe.api", moe, "MoEConfig QuantFormat SwiGLU CutlassW4A8Config RoutingInputMode"),
        ("fused_moe.core", moe, "cutlass_fused_moe_workspace_size trtllm_fused_moe_workspace_size"),
        ("fused_moe.layer", moe, "MoELayer"),
        ("fused_moe.runners", moe, "TrtllmFp4RoutedRunner CutlassMxfp8Mxfp4Runner"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_names_are_at_each_of_their_paths(module, home, names):
    module = importlib.import_module(f"{fi.__name__}.{module}")
    assert all(getattr(module, name) is getattr(home, name) for name in names.split())


def test_enums_and_defaults():
    assert [kind for kind in range(14) if fi.is_gated_activation(kind)] == [3, 4, 5, 7, 8, 10, 13]
    assert [each.name for each in moe.Fp8QuantizationType][3:] == ["PerTensorFp8", "PerChannelFp8"]
    methods = [fi.RoutingMethodType.LogitBiasSigmoidRenorm, fi.RoutingMethodType.LogitBiasSigmoid]
    assert methods == [11, 12]
    names = ["SWIGLU_ALPHA", "SWIGLU_BETA", "SWIGLU_LIMIT", "SITU_BETA", "SITU_LINEAR_BETA"]
    defaults = [getattr(tllm_enums, f"DEFAULT_{name}") for name in names]
    assert defaults == [1, 0, (2 - 2**-23) * 2**127, 4, 25]


def test_questions_about_the_device(device):
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    questions = [utils.device_support_pdl, utils.is_sm90a_supported, utils.is_sm100a_supported]
    assert [ask(device) for ask in questions] == [major >= 9, major == 9, major == 10]
    if major:
        assert utils.get_compute_capability(device)[0] == major
    else:
        with pytest.raises(ValueError, match="cuda"):
            utils.get_compute_capability(device)


def test_buckets():
    buckets = moe.utils
    assert buckets.get_hybrid_num_tokens_buckets(600, 48) == (48, 96, 192, 512, 600)
    assert buckets.get_hybrid_num_tokens_buckets(4) == (1, 2, 4)
    sizes = [0, 3, 256, 257, 2049, 4097]
    assert list(map(buckets.map_to_hybrid_bucket_uncapped, sizes)) == [1, 4, 256, 512, 2560, 8192]
    assert [buckets.map_to_hybrid_bucket(size, 300) for size in sizes[:4]] == [1, 4, 256, 300]


def test_row_orders(device):
    x = Random(device, 0).integers(0, 256, 128, 4, dtype=torch.uint8)
    for tile in (64, 128):
        assert torch.equal(
            x[utils.get_shuffle_matrix_a_row_indices(x, tile)], fi.shuffle_matrix_a(x, tile)
        )
        shuffled = x[utils.get_shuffle_matrix_sf_a_row_indices(x, tile)]
        out = x.new_empty(512)
        assert fi.nvfp4_block_scale_interleave(shuffled, out=out) is out
        assert torch.equal(out, fi.shuffle_matrix_sf_a(x, tile))
    rows = core.get_w2_permute_indices_with_cache({}, x, 128, is_gated_act_gemm=True)
    assert torch.equal(x[rows], shuffled)
    interleaved = x[core.get_reorder_rows_for_gated_act_gemm_row_indices(x)]
    assert torch.equal(interleaved, fi.reorder_rows_for_gated_act_gemm(x))
    assert torch.equal(moe.deinterleave_gated_rows(interleaved, 1), x)
    assert moe.deinterleave_gated_rows(torch.arange(8), 2).tolist() == [0, 1, 4, 5, 2, 3, 6, 7]
    with pytest.raises(ValueError, match="multiple of 6"):
        moe.deinterleave_gated_rows(x, 3)


@pytest.mark.parametrize("options", [{}, {"do_shuffle": True}, {"per_token_activation": True}])
def test_nvfp4_quantize_takes_a_batch_as_one_matrix(device, options):
    x, one = Random(device, 0).normal(2, 48, 64).bfloat16(), torch.ones(1, device=device)
    newer = {"backend": "auto", "nvfp4_4over6": None, "batch_invariant": True}
    codes, *rest = fi.nvfp4_quantize(x, one, **options, **newer)
    flat, *expected = fi.nvfp4_quantize(x.view(96, 64), one, **options)
    assert torch.equal(codes, flat.view(2, 48, 32)) and rest[0].shape == (128, 4)
    assert all(map(torch.equal, rest, expected))


def test_the_quantisers_newer_arguments(device):
    x, one = Random(device, 0).normal(5, 64).bfloat16(), torch.ones(1, device=device)
    plain = fi.nvfp4_quantize(x, one / 2688, per_token_activation=True)
    scaled = fi.nvfp4_quantize(x, one / 2688, per_token_activation=True, out_scale=4 * one)
    assert torch.equal(scaled[0], plain[0]) and torch.equal(scaled[2], 4 * plain[2])
    for function in (fi.fp4_quantize, fi.mxfp4_quantize, fi.mxfp8_quantize):
        assert all(map(same_bits, function(x, backend="auto", batch_invariant=True), function(x)))
    pair = fi.mxfp4_quantize(x, sfLayout=fi.SfLayout.layout_linear)
    assert torch.equal(fi.mxfp4_dequantize_host(*pair), mf.quantize(x, "mxfp4").dequantize().cpu())
    with pytest.raises(ValueError, match="out_scale"):
        fi.nvfp4_quantize(x, one, out_scale=one)
    for function in (fi.fp4_quantize, fi.nvfp4_quantize):
        with pytest.raises(NotImplementedError, match="nvfp4_4over6"):
            function(x, one, nvfp4_4over6="recipe")


@pytest.mark.parametrize("case", QUANT_MODES)
def test_a_workspace_serves_if_it_is_large_enough(load, case):
    v = load(case)
    size = moe.trtllm_fused_moe_workspace_size(
        *(v.num_tokens, v.hidden_size, v.intermediate_size, v.num_experts, v.top_k),
        quant_mode=QUANT_MODES[case],
        num_fused_shared_experts=v.num_fused_shared_experts,
        device=v["x"].device,
    )
    call = trtllm_arguments(v)
    for length, is_used in [(size, True), (size, True), (16, False), (16, False)]:
        buffer = torch.full([length], 0xA5, dtype=torch.uint8, device=v["x"].device)
        v.check(
            output_of(call_trtllm(v.weight_format, call, workspace_buffer=buffer)), from_logits=True
        )
        assert bool((buffer != 0xA5).any()) == is_used


@pytest.mark.parametrize("method", [11, 12])
def test_a_bias_on_the_logits(load, method):
    v = load("bf16_swiglu_ep")
    logits, bias = v["routing_logits"], Random(v["x"].device, 3).normal(v.num_experts)
    ids = (logits + bias).topk(v.top_k).indices
    weights = logits.float().sigmoid().gather(1, ids)
    weights = 2.5 * weights / (weights.sum(1, keepdim=True) if method == 11 else 1)
    changes = {"routing_method_type": method, "routing_bias": bias, "routed_scaling_factor": 2.5}
    got = call_trtllm("bf16", trtllm_arguments(v), **changes)
    Expected(v.arguments(), v["x"], mf.Routes(ids.int(), weights)).check(got)


def test_the_newer_activations(load):
    v = load("bf16_relu2")
    limit, kind = v["x"].new_full([1], 0.75, dtype=torch.float32), fi.ActivationType.ClampedRelu2
    expected = v.expected(activation=mf.Activation("clamped_relu2", limit=0.75))
    call = cutlass_arguments(v) | {"activation_type": kind, "use_fused_finalize": None}
    expected.check(moe.cutlass_fused_moe(**call, clamped_relu2_limit=limit, backend="cutlass")[0])
    changes = {"activation_type": kind, "gemm1_clamp_limit": limit.repeat(4)}
    expected.check(call_trtllm("bf16", trtllm_arguments(v), True, **changes))

    v = load("bf16_swiglu")
    call = cutlass_arguments(v) | {"activation_type": fi.ActivationType.PowLU}
    for m in (None, 1.0):
        alpha = m and limit.new_full([3], m)
        got = moe.cutlass_fused_moe(**call | {"swiglu_alpha": alpha})[0]
        v.expected(activation=mf.Activation("powlu", m or 2.5)).check(got)
    with pytest.raises(ValueError, match="clamped_relu2_limit is given"):
        moe.cutlass_fused_moe(**call, clamped_relu2_limit=limit)


def test_a_limit_for_fp8_per_tensor(load):
    v = load("fp8_tensor_swiglu")
    call = trtllm_arguments(v) | {"activation_type": fi.ActivationType.SwigluStep}
    got = call_trtllm(
        "fp8_tensor", call, True, gemm1_clamp_limit=0.5 / call["output1_scales_gate_scalar"]
    )
    v.expected(activation=mf.Activation("swiglu_step", limit=0.5)).check(got)


@pytest.mark.parametrize("case", ["fp8_block_swiglu", "mxfp8_swiglu"])
def test_biases_for_fp8_blocks(load, case):
    v = load(case)
    biases = {f"w{n}_bias": Random(v["x"].device, n).normal(*v[f"w{n}"].shape[:2]) for n in (1, 2)}
    v.update(biases)
    call = trtllm_arguments(v)
    if case == "fp8_block_swiglu":  # Its rows are plain.
        call |= {"gemm1_bias": v["w1_bias"], "gemm2_bias": v["w2_bias"]}
    v.expected(from_logits=True, **biases).check(call_trtllm(v.weight_format, call))


@pytest.mark.parametrize("routed", [False, True])
def test_fp8_per_channel(load, device, routed):
    v = load("bf16_swiglu_ep")
    w1, w2 = (mf.quantize(v[name], "fp8_channel") for name in ("w1", "w2"))
    x, ones = mf.quantize_activations(v["x"], "fp8_token"), torch.ones(4, device=device)
    routing = (v["topk_ids"], v["topk_weights"]) if routed else v["routing_logits"]
    function = (
        fi.trtllm_fp8_per_channel_scale_routed_moe
        if routed
        else fi.trtllm_fp8_per_channel_scale_moe
    )
    codes = [trtllm_rows(w.data, w is w1) for w in (w1, w2)]
    scales = [trtllm_rows(w.scale, w is w1)[..., 0] for w in (w1, w2)]
    arguments = [routing, None, x.data, x.scale, codes[0], scales[0] / 2, 8 * ones, 2 * ones]
    arguments += [codes[1], scales[1], ones / 4, 8, 3, None, None, 128, 4, 4, None, False, 1]
    for _ in range(2):
        v.expected(not routed, w1=w1, w2=w2, act_format="fp8_token").check(function(*arguments))


def test_routes_that_name_the_shared_experts(load):
    v = load("mxfp4_bf16_swiglu_shared")
    assert v["topk_ids"].shape[1] == v.top_k + 1
    layout = {"hidden_states_scale_layout": fi.SfLayout.layout_linear, "nvfp4_4over6": None}
    v.check(call_trtllm("mxfp4", trtllm_arguments(v), True, **layout)[0])


@pytest.mark.parametrize(
    "name",
    [
        "hidden_states_scale_layout",
        "nvfp4_4over6",
        "routing_metadata",
        "localized_weights",
        "localized_streams",
        "localized_sm_count",
        "fc2_input_out",
    ],
)
def test_arguments_for_blackwell_are_refused(name):
    with pytest.raises(NotImplementedError, match=name):
        call_trtllm(
            "nvfp4", trtllm_arguments(DrawnVector("nvfp4_swiglu", "cpu")), True, **{name: 1}
        )


@pytest.mark.parametrize(
    "pair", [("mxfp4", "bf16"), ("mxfp8", "mxfp8"), ("nvfp4", "nvfp4")], ids="-".join
)
def test_padded_weights_with_their_valid_sizes(load, device, pair):
    format, act_format = pair
    v, random = load("bf16_swiglu"), Random(device, 0)
    hidden, intermediate, unit = 160, 96, {"tensor_scale": 1.0} if format == "nvfp4" else {}
    w1 = mf.quantize(random.normal(3, 2 * intermediate, hidden) / 12, format, **unit)
    w2 = mf.quantize(random.normal(3, hidden, intermediate) / 10, format, **unit)
    plain = (w1.data, w1.scale, w2.data, w2.scale, hidden, intermediate)
    padded = moe.pad_trtllm_moe_weights(*plain, intermediate_alignment=256)
    assert isinstance(padded, moe.TrtllmMoePaddedWeights) and padded[4:] == (512, 256, 160, 96)
    assert padded.gemm2_weights.shape[1] == 256
    as_bytes(padded.gemm2_weights_scale)[..., -1] = 0xFF  # NaN, where nothing is to be read.

    x = v["x"][:, :hidden].contiguous()
    v.update(zip(["w1", "w1_scale", "w2", "w2_scale"], padded, strict=False))
    v["x"] = torch.nn.functional.pad(torch.nn.functional.pad(x, (0, 96)), (0, 256), value=torch.nan)
    if act_format != "bf16":
        quantized = mf.quantize_activations(v["x"], act_format, **unit)
        v.update(x_q=quantized.data, x_scale=quantized.scale)
    if unit:
        v.update(
            {f"{name}_global": torch.ones(3, device=device) for name in ("x", "h", "w1", "w2")}
        )
    v.weight_format, v.intermediate_size = format, 256
    call = trtllm_arguments(v) | dict(zip(padded._fields[4:], padded[4:], strict=True))
    native = {"w1": w1, "w2": w2, "gate_up": "up_first", "act_format": act_format}
    expected = Expected(native | {"x_scale": 1.0, "h_scale": 1.0}, x, v.routes)
    for out in (None, None, poisoned(x.shape, torch.bfloat16, device)):
        got = output_of(call_trtllm(format, call, True, output=out))
        assert got.shape == x.shape and (out is None or got is out)
        expected.check(got)
    with pytest.raises(ValueError, match="valid_hidden_size is 513"):
        call_trtllm(format, call, True, valid_hidden_size=513)
    with pytest.raises(ValueError, match="gemm1_weights has"):
        moe.pad_trtllm_moe_weights(*plain[:4], 192, intermediate)


def test_mxfp4s_scalars_may_be_on_the_cpu(load, device):
    v = load("mxfp4_mxfp8_swiglu")
    call = trtllm_arguments(v)
    names = ["output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar"]

    def run(value=1.0):
        return call_trtllm("mxfp4", call, True, **dict.fromkeys(names, torch.full([4], value)))[0]

    v.check(run())
    v.check(Captured(run).replay() if device.type == "cuda" else run())
    with pytest.raises(NotImplementedError, match="not all ones"):
        run(2.0)


def test_mxint4_weights_of_three_dimensions(load):
    v = load("mxint4_swiglu")
    v["w1"], v["w1_scale"] = (v[name].repeat(1, 1, 2) for name in ("w1", "w1_scale"))
    v["w2"], v["w2_scale"] = (v[name].repeat(1, 2, 1) for name in ("w2", "w2_scale"))
    v["x"] = torch.cat([v["x"], v["x"].flip(0)], 1)  # Two blocks in a row of W1.
    call = trtllm_arguments(v)
    flat = {f"gemm{n}_weights": call[f"gemm{n}_weights"].view(v[f"w{n}"].shape) for n in (1, 2)}
    assert same_bits(call_trtllm("mxint4", call, **flat)[0], call_trtllm("mxint4", call)[0])


def test_w4a8_in_fp16_has_scales_of_bf16_bits(load, device):
    v = load("bf16_swiglu")
    pair = [mf.quantize(v[name], "int4", group_size=128) for name in ("w1", "w2")]
    scales = [
        moe.interleave_moe_scales_for_sm90_mixed_gemm(w.scale.view(torch.float16), 128)
        for w in pair
    ]
    assert scales[0].dtype == torch.float16
    multipliers = [
        torch.full([size], value, device=device).half() for size, value in [(256, 2), (128, 4)]
    ]
    empty, ones = multipliers[0][:0], torch.ones(3, device=device)
    call = cutlass_arguments(v) | {"use_w4_group_scaling": True, "use_packed_weights": True}
    call |= {"input": v["x"].half(), "output_dtype": torch.float16}
    call |= {"fc1_expert_weights": pair[0].data, "fc2_expert_weights": pair[1].data}
    call["quant_scales"] = [*scales, *multipliers, empty, empty, ones / 2, ones / 4]
    for _ in range(2):
        v.expected(w1=pair[0], w2=pair[1]).check(moe.cutlass_fused_moe(**call)[0])


def test_cutlass_in_bf16_takes_multiples_of_eight(load, device):
    v, random = load("bf16_swiglu"), Random(device, 0)
    w1, w2 = (random.normal(3, *shape).bfloat16() / 8 for shape in [(80, 72), (72, 40)])
    b1, b2 = (random.normal(3, size).bfloat16() for size in (80, 72))
    x, ids, weights = v["x"][:, :72], v["topk_ids"].long(), v["topk_weights"]
    up, gate = ((w1[ids].float() @ x.float()[:, None, :, None])[..., 0] + b1[ids]).chunk(2, -1)
    y = (w2[ids].float() @ (gate * gate.sigmoid() * up)[..., None])[..., 0] + b2[ids]
    got = moe.cutlass_fused_moe(x, ids.int(), weights, w1, w2, torch.bfloat16, None, b1, b2)[0]
    assert error_of(got, (weights[..., None] * y).sum(1)) < 2**-6


def test_flashinfers_lora_vector(vectors, device):
    v = Vector(vectors, "layer_mxfp4_bf16_swiglu_lora", device)
    got = call_trtllm("mxfp4", trtllm_arguments(v), True, gemm1_lora_delta=v["lora_delta"])[0]
    assert error_of(got, v["out"]) < 2**-6


def as_converted(v):
    """The arguments and x, with x's global scale in W1's, as FlashInfer's scalars have it.

    The layer is the same, but a GPU rounds W1 x to BF16 before W1's scale, and NVFP4 h shows where.
    """
    arguments = v.arguments()
    if v.act_format != "nvfp4":
        return arguments, v["x"]
    w1, one = arguments["w1"], torch.ones_like(v["x_global"])
    x = mf.QuantizedTensor("nvfp4", v["x_q"], v["x_scale"], tensor_scale=one)
    w1 = replace(w1, tensor_scale=w1.tensor_scale * arguments["x_scale"])
    return arguments | {"w1": w1, "x_scale": 1.0}, x.dequantize(torch.bfloat16)


@pytest.mark.parametrize("finalize", [True, False])
@pytest.mark.parametrize(
    "case",
    ["bf16_swiglu_ep", "fp8_block_swiglu", "mxfp8_swiglu", "nvfp4_swiglu_ep", "mxint4_swiglu"],
)
def test_a_lora_delta(load, device, case, finalize):
    v = load(case)
    call, width = trtllm_arguments(v), v.intermediate_size
    delta = Random(device, 0).normal(v.num_tokens, v.top_k, 2 * width).bfloat16()

    def run():
        return call_trtllm(
            v.weight_format, call, True, gemm1_lora_delta=delta, do_finalize=finalize
        )

    results = run()
    if device.type == "cuda":
        Captured(lambda: results.__setitem__(slice(None), run()) or results[0]).replay()
    y, *weights, rows, h = results
    rows = rows.view_as(v["topk_ids"]).long()
    if not finalize:
        y = torch.where(rows[..., None] < 0, 0, weights[0][..., None] * y[rows].float()).sum(1)
    Expected(*as_converted(v), v.routes, lora=Lora([], w1_delta=delta)).check(y)
    v.check(output_of(call_trtllm(v.weight_format, call, True)))

    local = v["topk_ids"].long() - v.local_expert_offset
    assert torch.equal(rows >= 0, (local >= 0) & (local < v.local_num_experts))
    assert h.dtype == {"bf16": torch.bfloat16, "nvfp4": torch.uint8}.get(v.act_format, E4M3)
    if v.act_format == "bf16":
        w1 = v.arguments()["w1"]
        w1 = (w1.float() if v.weight_format == "bf16" else w1.dequantize())[local.clamp(min=0)]
        up, gate = ((w1 @ v["x"].float()[:, None, :, None])[..., 0] + delta).chunk(2, -1)
        expected = activate(mf.Activation("swiglu"), 0, gate, up)
        assert error_of(h[rows][rows >= 0], expected[rows >= 0]) < 2**-6
