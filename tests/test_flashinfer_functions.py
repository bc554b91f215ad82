"""The trtllm functions and cutlass_fused_moe."""

import inspect
import subprocess
import sys

import pytest
import torch

import moefuse as mf
from compat_tools import (
    Vector,
    as_bytes,
    block_major,
    call_trtllm,
    cutlass_arguments,
    error_of,
    output_of,
    per_expert,
    trtllm_arguments,
)
from drawn_vectors import DRAWN, DrawnVector
from layers import Captured, Random, poisoned, same_bits
from moefuse.compat import flashinfer as fi
from moefuse.compat.aiter.fused_moe import fused_moe
from moefuse.compat.flashinfer import fused_moe as moe
from test_layer_vectors import CASES

# The trtllm BF16 functions have no biases and no weight on input.
TRTLLM = [c for c in CASES if c not in ("bf16_swiglu_clamp_bias", "bf16_swiglu_weight_on_input")]
# cutlass_fused_moe has no weight on input, shared experts, MxInt4 or MXFP4 activations.
CUTLASS = [
    case
    for case in CASES
    if not any(word in case for word in ("on_input", "shared", "mxint4", "mxfp4_mxfp4"))
]
ONE_OF_EACH = [
    "bf16_swiglu",
    "fp8_tensor_swiglu",
    "fp8_block_swiglu",
    "mxfp8_swiglu",
    "nvfp4_swiglu",
    "mxfp4_mxfp8_swiglu",
    "mxint4_swiglu",
]


@pytest.fixture
def load(device):
    return lambda case: DrawnVector(case, device)


@pytest.fixture
def v(request, device):
    source, case = request.param
    if source == "drawn":
        return DrawnVector(case, device)
    return Vector(request.getfixturevalue("vectors"), f"layer_{case}", device)


def from_both_sources(cases):
    both = [("outside", case) for case in cases] + [("drawn", c) for c in cases if c in DRAWN]
    return pytest.mark.parametrize("v", both, indirect=True, ids="-".join)


@from_both_sources(TRTLLM)
def test_trtllm_vector(v):
    format, call = v.weight_format, trtllm_arguments(v)
    results = [call_trtllm(format, call)]
    if not v.num_fused_shared_experts:
        results.append(call_trtllm(format, call, routed=True))
        pair = (v["topk_ids"], v["topk_weights"])
        results.append(call_trtllm(format, call, routed=True, topk_ids=pair))
    for result in results:
        assert type(result) is (list if "4" in format else torch.Tensor)
        assert output_of(result).dtype == torch.bfloat16
        v.check(output_of(result), from_logits=result is results[0])


@pytest.mark.parametrize("quantized_input", [True, False])
@from_both_sources(CUTLASS)
def test_cutlass_vector(v, quantized_input):
    call = cutlass_arguments(v, quantized_input)
    size = moe.cutlass_fused_moe_workspace_size(
        *(v.num_tokens, v.hidden_size, v.intermediate_size, v.num_experts, v.top_k),
        x_dtype=call["input"].dtype,
        weight_dtype=call["fc1_expert_weights"].dtype,
        activation_type=v.activation_type,
        ep_size=call["ep_size"],
        device=v["x"].device,
        **{name: value for name, value in call.items() if name.startswith("use_")},
    )
    (result,) = moe.cutlass_fused_moe(**call)
    v.check(result)
    out = poisoned(result.shape, torch.bfloat16, result.device)
    workspace = poisoned(size, torch.uint8, result.device)
    assert moe.cutlass_fused_moe(**call, output=out, workspace_buffer=workspace)[0] is out
    assert same_bits(out, result)


def test_signatures_are_flashinfers(vectors):
    """They are read from the specification that comes with the vectors."""
    path = vectors.parent / "spec" / "compat.md"
    if not path.exists():
        pytest.skip(f"no {path}")
    text = path.read_text(encoding="utf-8")
    routing = text.split("⟨R⟩ = `")[1].split("`")[0]
    constants = text.split("⟨A⟩ = `")[1].split("`")[0]
    names = {**vars(moe), **vars(fi), "fused_moe": fused_moe}
    functions = [name for name in names if f"\n    {name}(" in text and name.islower()]
    assert len(functions) == 21
    for name in functions:
        written = text.split(f"\n    {name}(")[1].split(")")[0].replace("⟨R⟩", routing)
        written = written.replace("⟨A⟩=None", constants.replace(",", "=None,") + "=None")
        expected = eval(
            f"lambda {written.replace('⟨A⟩', constants)}: 0".replace("\n", " "),
            {"Silu": 0, "No": 0},
        )
        ours, theirs = (inspect.signature(f).parameters.values() for f in (names[name], expected))
        for kind in (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY):
            new, old = (
                [(p.name, p.default) for p in ps if p.kind == kind] for ps in (ours, theirs)
            )
            assert new[: len(old)] == old  # 0.7.8 appended the rest.
            assert all(default is not inspect.Parameter.empty for _, default in new[len(old) :])


def test_importing_moefuse_imports_no_translation():
    code = "import sys, moefuse; assert not [m for m in sys.modules if 'moefuse.compat' in m]"
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}; {code}"], check=True)


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_every_function_honours_and_validates_the_activation(load, case):
    v = load(case)
    format, call = v.weight_format, trtllm_arguments(v)
    expected = v.expected(activation="geglu")
    for routed in (False, True):
        expected.check(output_of(call_trtllm(format, call, routed, activation_type=4)))
        for wrong in (99, 11, -1):
            with pytest.raises(ValueError, match=f"activation_type is .*{wrong}"):
                call_trtllm(format, call, routed, activation_type=wrong)
        with pytest.raises(ValueError, match="gemm1_weights has shape"):
            call_trtllm(format, call, routed, activation_type=fi.ActivationType.Relu2)


@pytest.mark.parametrize("routed", [False, True])
def test_the_older_gated_act_type(load, routed):
    v = load("nvfp4_geglu_bias")
    call = trtllm_arguments(v) | {"activation_type": 3}
    v.check(call_trtllm("nvfp4", call, routed, gated_act_type=fi.GatedActType.GeGlu)[0])
    swiglu = call_trtllm("nvfp4", call, routed, gated_act_type=0)[0]
    assert torch.equal(swiglu, call_trtllm("nvfp4", call, routed)[0])
    with pytest.raises(ValueError, match="gated_act_type is GeGlu, but activation_type is 6"):
        call_trtllm("nvfp4", call, routed, gated_act_type=1, activation_type=6)


@pytest.mark.parametrize("activation", ["swiglu", "situ"])
def test_nvfp4_constants_are_in_the_units_of_the_sums(load, activation):
    v = load("nvfp4_swiglu")
    alpha, beta, limit = (v["w1_global"].new_full([4], value) for value in (1.7, 0.8, 0.5))
    call = trtllm_arguments(v)
    a = call["output1_scale_gate_scalar"]
    call |= {"gemm1_alpha": alpha, "gemm1_beta": beta / a, "gemm1_clamp_limit": limit / a}
    if activation == "situ":
        call |= {"activation_type": 10, "gemm1_beta": beta}
        call["output1_scale_scalar"] = v["h_global"].repeat(4)
    expected = v.expected(activation=mf.Activation(activation, alpha, beta, limit))
    expected.check(call_trtllm("nvfp4", call, routed=True)[0])


@pytest.mark.parametrize("layout", [moe.WeightLayout.MajorK, moe.WeightLayout.BlockMajorK])
def test_shuffled_deepseek_weights(load, layout):
    v = load("fp8_block_swiglu")
    call = trtllm_arguments(v)
    plain = call_trtllm("fp8_block", call)
    for name in ("gemm1_weights", "gemm2_weights"):
        shuffled = per_expert(fi.shuffle_matrix_a, as_bytes(call[name]), 64)
        call[name] = (block_major(shuffled) if layout else shuffled).view(call[name].dtype)
    got = call_trtllm("fp8_block", call, use_shuffled_weight=True, weight_layout=layout)
    assert torch.equal(got, plain)


@pytest.mark.parametrize(
    "case",
    ["bf16_swiglu_ep", "mxfp4_bf16_swiglu_shared", "fp8_tensor_swiglu_weight_on_input"],
)
def test_unfinalized_results_and_the_replay_of_ids(load, case):
    v = load(case)
    replay = torch.full((v.num_tokens + 2, v.top_k), -7, dtype=torch.int16, device=v["x"].device)
    outputs, weights, rows = call_trtllm(
        v.weight_format, trtllm_arguments(v), do_finalize=False, routing_replay_out=replay
    )
    assert (outputs.dtype, weights.dtype, rows.dtype) == (torch.bfloat16,) * 2 + (torch.int32,)
    rows = rows.view(v["topk_ids"].shape).long()
    terms = torch.where(rows[..., None] < 0, 0, weights[..., None] * outputs[rows].float())
    v.check(terms.sum(1), from_logits=True)
    routed = v["topk_ids"].sort().values[:, : v.top_k]
    assert torch.equal(replay[:-2].sort().values.int(), routed) and (replay[-2:] == -7).all()


def test_unpacked_weights_come_back_as_they_were_given(load):
    v = load("bf16_swiglu")
    pair = (v["topk_ids"], v["topk_weights"])
    result = call_trtllm("bf16", trtllm_arguments(v), True, topk_ids=pair, do_finalize=False)
    assert result[1] is pair[1]


@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_output_is_written_in_place_and_no_tokens_are_no_work(load, case):
    v = load(case)
    call = trtllm_arguments(v)
    out = poisoned(v["x"].shape, torch.bfloat16, v["x"].device)
    assert output_of(call_trtllm(v.weight_format, call, output=out)) is out
    v.check(out)
    for name in ("routing_logits", "hidden_states", "hidden_states_scale"):
        if call[name] is not None:
            is_transposed = (name, v.weight_format) == ("hidden_states_scale", "fp8_block")
            call[name] = call[name][:, :0] if is_transposed else call[name][:0]
    assert output_of(call_trtllm(v.weight_format, call)).shape == (0, v.hidden_size)


def test_the_routing_vectors_choose_the_same_ids(vectors, device):
    paths = [path for path in vectors.glob("flashinfer/routing_*") if "hash" not in path.stem]
    assert len(paths) == 19
    for path in paths:
        v = Vector(vectors, path.stem, device)
        w = torch.zeros(1, 128, 128, dtype=torch.bfloat16, device=device)
        x = w.new_zeros(v.num_tokens, 128)
        ids = torch.empty(v.num_tokens, v.top_k, dtype=torch.int16, device=device)
        _, weights, _ = moe.trtllm_bf16_moe(
            *(v["routing_logits"], v.get("routing_bias"), x, w, w, v.num_experts, v.top_k),
            *(v.n_group, v.topk_group, 128, 0, 1, v.routed_scaling_factor, v.routing_method),
            *(False, moe.WeightLayout.MajorK, False),
            activation_type=fi.ActivationType.Identity,
            norm_topk_prob=v.norm_topk_prob,
            routing_replay_out=ids,
        )
        expected_ids, order = v["topk_ids"].sort()
        assert torch.equal(ids.sort().values.int(), expected_ids[:, : v.top_k]), path.stem
        expected = v["topk_weights"].gather(1, order)[:, : v.top_k]
        got = weights.gather(1, ids.argsort()).float()
        torch.testing.assert_close(got, expected, rtol=2**-7, atol=0)


def test_trtllm_refusals(load):
    v = load("nvfp4_swiglu")
    call = trtllm_arguments(v)
    ids, weights, scales = v["topk_ids"], v["topk_weights"], call["gemm2_weights_scale"]
    for routed, change, error, text in [
        (True, {"gemm1_lora_delta": v["x"]}, ValueError, "gemm1_lora_delta has shape"),
        (True, {"per_token_scale": weights[:, 0]}, NotImplementedError, "per_token_scale"),
        (True, {"topk_ids": (ids.long(), weights)}, TypeError, "topk_ids has dtype"),
        (True, {"topk_ids": (ids, weights.half())}, TypeError, "topk_weights has dtype"),
        (True, {"top_k": 3}, ValueError, r"topk_ids has shape \[9, 2\]"),
        (False, {"routing_method_type": 10}, ValueError, "Unspecified"),
        (False, {"num_experts": 8}, ValueError, "routing_logits has shape"),
        (False, {"local_num_experts": 3}, ValueError, "has shape"),
        (False, {"local_expert_offset": 1}, ValueError, "expert_offset is 1"),
        (False, {"intermediate_size": 256}, ValueError, "gemm1_weights has shape"),
        (False, {"gemm2_weights_scale": scales[:-4]}, ValueError, "gemm2_weights_scale has shape"),
        (False, {"gemm1_weights_scale": scales[4:]}, ValueError, "gemm1_weights_scale has"),
        (False, {"hidden_states_scale": None}, TypeError, "hidden_states_scale must be"),
        (False, {"output2_scale_scalar": 0 * v["w2_global"]}, ValueError, "0.0 for expert 0"),
        (False, {"output1_scale_scalar": None}, TypeError, "output1_scale_scalar must be"),
        (False, {"num_fused_shared_experts": 1}, ValueError, "needs DeepSeekV3 routing"),
        (False, {"output": v["x"].float()}, TypeError, "output has dtype"),
        (False, {"routing_replay_out": ids.short()[:3]}, ValueError, "routing_replay_out has"),
        (False, {"gemm2_weights": v["w2"].to("meta")}, ValueError, "gemm2_weights is on meta"),
    ]:
        with pytest.raises(error, match=text):
            call_trtllm("nvfp4", call, routed, **change)
        v.check(call_trtllm("nvfp4", call, routed)[0])

    call = trtllm_arguments(load("mxfp4_mxfp8_swiglu"))
    with pytest.raises(NotImplementedError, match="output2_scale_scalar is not all ones"):
        call_trtllm("mxfp4", call, output2_scale_scalar=v["w2_global"])
    call = trtllm_arguments(load("fp8_block_swiglu"))
    with pytest.raises(ValueError, match=r"hidden_states_scale has shape \[9, 2\]"):
        call_trtllm("fp8_block", call, hidden_states_scale=call["hidden_states_scale"].T)
    with pytest.raises(NotImplementedError, match="MajorMn"):
        call_trtllm("fp8_block", call, weight_layout=1)


def test_cutlass_refusals(load):
    v = load("fp8_tensor_swiglu")
    call = cutlass_arguments(v)
    for change, error, text in [
        ({"enable_alltoall": True}, NotImplementedError, "enable_alltoall"),
        ({"min_latency_mode": True}, NotImplementedError, "min_latency_mode"),
        ({"use_wfp4afp8_humming": True}, NotImplementedError, "use_wfp4afp8_humming"),
        ({"cluster_size": 2}, NotImplementedError, "cluster_size"),
        ({"profile_ids": [0, 1]}, NotImplementedError, "profile_ids"),
        ({"activation_type": 99}, ValueError, "activation_type is 99"),
        ({"activation_type": 6}, ValueError, "fc1_expert_weights has shape"),
        ({"situ_beta": 2.0}, ValueError, "situ_beta is given"),
        ({"quant_scales": []}, ValueError, "quant_scales has 0 entries"),
        ({"ep_rank": 1}, ValueError, "ep_rank is 1"),
        ({"input_sf": v["topk_weights"]}, ValueError, "input_sf is given"),
        ({"use_packed_weights": True}, ValueError, "use_packed_weights needs"),
        ({"output_dtype": torch.float32}, TypeError, "output_dtype"),
        ({"workspace_buffer": as_bytes(v["topk_ids"]).clone()}, ValueError, "workspace has"),
    ]:
        with pytest.raises(error, match=text):
            moe.cutlass_fused_moe(**call | change)
        v.check(moe.cutlass_fused_moe(**call)[0])


@pytest.mark.parametrize("input_dtype", [torch.float16, torch.bfloat16])
def test_cutlass_in_fp16(load, input_dtype):
    v = load("bf16_swiglu")
    call = cutlass_arguments(v) | {"input": v["x"].to(input_dtype), "output_dtype": torch.float16}
    call |= {"fc1_expert_weights": v["w1"].half(), "fc2_expert_weights": v["w2"].half()}
    (result,) = moe.cutlass_fused_moe(**call)
    assert result.dtype == torch.float16
    v.check(result)


def test_cutlass_takes_unswizzled_input_scales_and_situs_defaults(load):
    v = load("nvfp4_swiglu")
    call = cutlass_arguments(v) | {"input_sf": v["x_scale"], "swizzled_input_sf": False}
    v.check(moe.cutlass_fused_moe(**call)[0])

    v = load("bf16_swiglu")
    routes = mf.Routes(v["topk_ids"], v["topk_weights"])
    for given, alpha in [({}, 4), ({"situ_beta": 0.5}, 0.5)]:
        situ = mf.Activation("situ", alpha, 25)
        expected = mf.MoE(v["w1"], v["w2"], activation=situ, gate_up="up_first")(v["x"], routes)
        call = cutlass_arguments(v) | {"activation_type": fi.ActivationType.Situ} | given
        assert torch.equal(moe.cutlass_fused_moe(**call)[0], expected)


@pytest.mark.parametrize("case", ["fp8_tensor_swiglu", "nvfp4_swiglu"])
def test_static_scales_that_differ_between_experts(load, case):
    """Raising all experts' global scales but one changes neither the layer nor its widest range."""
    v = load(case)
    raised = torch.tensor([8.0, 1, 64, 2], device=v["x"].device)
    v["h_global"] = v["h_global"] * raised
    v.check(output_of(call_trtllm(v.weight_format, trtllm_arguments(v))))
    v["x_global"] = v["x_global"] * raised
    v.check(moe.cutlass_fused_moe(**cutlass_arguments(v, quantized_input=False))[0])


def test_tensor_parallel_ranks_sum_to_the_layer(load):
    v = load("bf16_swiglu_clamp_bias")
    call, total = cutlass_arguments(v), 0
    for rank in range(2):
        shard = {"fc2_expert_weights": v["w2"].chunk(2, 2)[rank], "tp_size": 2, "tp_rank": rank}
        for name in ("fc1_expert_weights", "fc1_expert_biases"):
            shard[name] = call[name].unflatten(1, (2, 2, -1))[:, :, rank].flatten(1, 2)
        total = total + moe.cutlass_fused_moe(**call | shard)[0].float()
    v.check(total)


@pytest.mark.parametrize("uniform", [True, False])
def test_cutlass_int4_with_multipliers(load, device, uniform):
    v, random = load("bf16_swiglu"), Random(device, 0)
    pair = [mf.quantize(v[name], "int4", group_size=128) for name in ("w1", "w2")]
    columns = [torch.exp2(random.integers(0, 3, size).float()) for size in (256, 128)]
    if uniform:
        columns[1].fill_(2)
    factors = [random.around(0.4, 3), random.around(0.4, 3)]
    real = [
        (w.dequantize() * column * factor[:, None, None]).bfloat16()
        for w, column, factor in zip(pair, columns, factors, strict=True)
    ]
    empty = v["x"].new_empty(0)
    scales = [moe.interleave_moe_scales_for_sm90_mixed_gemm(w.scale, 128) for w in pair]
    call = cutlass_arguments(v) | {"use_w4_group_scaling": True, "use_packed_weights": True}
    call["quant_scales"] = [*scales, *(c.bfloat16() for c in columns), empty, empty, *factors]
    for gemm, w in enumerate(pair, 1):
        call[f"fc{gemm}_expert_weights"] = moe.interleave_moe_weights_for_sm90_mixed_gemm(
            w.data, "int4"
        )
    expected = mf.MoE(*real, gate_up="up_first")(
        v["x"], mf.Routes(v["topk_ids"], v["topk_weights"])
    )
    assert error_of(moe.cutlass_fused_moe(**call)[0], expected) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("case", ONE_OF_EACH)
def test_graphs_replay_on_new_inputs(case):
    """Each is captured on zeros, and must give the vector's result on the vector's inputs."""
    v = DrawnVector(case, "cuda")
    format, call = v.weight_format, trtllm_arguments(v)
    names = ["routing_logits", "routing_bias", "topk_ids", "hidden_states", "hidden_states_scale"]
    inputs = [call[name] for name in names]
    runs = [lambda: call_trtllm(format, call), lambda: call_trtllm(format, call, routed=True)]
    if case in CUTLASS:
        other = cutlass_arguments(DrawnVector(case, "cuda"))
        names = ["input", "input_sf", "token_selected_experts", "token_final_scales"]
        inputs += map(other.get, names)
        runs.append(lambda: moe.cutlass_fused_moe(**other))
    inputs = [tensor.view(torch.uint8) for tensor in inputs if tensor is not None]
    real = [tensor.clone() for tensor in inputs]
    for tensor in inputs:
        tensor.zero_()
    graphs = []
    for run in runs:
        run()
        graphs.append(Captured(lambda run=run: output_of(run())))
    for tensor, values in zip(inputs, real, strict=True):
        tensor.copy_(values)
    for graph in graphs:
        v.check(graph.replay())
