"""A call like an earlier one skips its translation, and weights that are handed over are freed."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

import moefuse as mf
from compat_tools import as_bytes, call_trtllm, cutlass_arguments, output_of, trtllm_arguments
from drawn_vectors import DRAWN, DrawnVector
from layers import Captured, same_bits
from moefuse.compat import _copies, _jobs, hand_over
from moefuse.compat.aiter.fused_moe import fused_moe
from moefuse.compat.flashinfer import fused_moe as moe
from test_aiter import PAIRS, Problem
from test_flashinfer_functions import ONE_OF_EACH
from test_flashinfer_newer_classes import BACKENDS, Program

INPUTS = "routing_logits routing_bias topk_ids hidden_states hidden_states_scale topk_weight"
INPUTS += " input token_selected_experts token_final_scales"


@pytest.fixture
def translations(monkeypatch):
    """An entry for each call that took no shortcut."""
    seen, run = [], _jobs.Job.run
    monkeypatch.setattr(_jobs.Job, "run", lambda *arguments: seen.append(1) or run(*arguments))
    return seen


def check_repeats(function, call, translations, inputs=INPUTS):
    """On new tensors with other values, the shortcut gives the translation's bits."""
    before = function(call)
    other = call | {
        name: as_bytes(each).roll(1, 0).view(each.dtype) if each.ndim > 1 else each.flip(0)
        for name in inputs.split()
        if isinstance(each := call.get(name), torch.Tensor) and each.ndim
    }
    translations.clear()
    got = function(other)
    assert not translations and not same_bits(got, before)
    _copies.shortcuts.clear()
    assert same_bits(got, function(other)) and translations


@pytest.mark.parametrize("case", [*ONE_OF_EACH, "nvfp4_relu2", "mxfp4_bf16_swiglu_shared"])
def test_flashinfers_functions(device, case, translations):
    v = DrawnVector(case, device)
    format, call = v.weight_format, trtllm_arguments(v)
    for routed in (False, True):
        check_repeats(lambda c, r=routed: output_of(call_trtllm(format, c, r)), call, translations)
    if format == "fp8_block":
        call["hidden_states_scale"] = v["x_scale"].T
        check_repeats(lambda c: call_trtllm(format, c), call, translations, "hidden_states")
    if format != "mxint4" and "shared" not in case:
        for is_quantized in (False, True):
            call = cutlass_arguments(v, is_quantized)
            check_repeats(lambda c: moe.cutlass_fused_moe(**c)[0], call, translations)


@pytest.mark.parametrize("tokens", [1, pytest.param(33, marks=pytest.mark.sanitize), 261])
@pytest.mark.parametrize("case", ["fp8_block_swiglu", "mxfp8_swiglu", "nvfp4_swiglu"])
def test_scales_that_are_swizzled_or_transposed(device, case, tokens, translations, monkeypatch):
    if case == "mxfp8_swiglu":  # Six scales in a row, which are padded to eight.
        monkeypatch.setitem(DRAWN, case, ("mxfp8", "mxfp8", {"hidden_size": 192}))
    v = DrawnVector(case, device)
    rows = torch.randint(len(v["x"]), (tokens,), generator=torch.Generator().manual_seed(0))
    per_token = {"x", "x_q", "x_scale", "routing_logits", "topk_ids", "topk_weights"}
    v.update({name: v[name][rows] for name in per_token & v.keys()})
    if case == "fp8_block_swiglu":
        call = trtllm_arguments(v)
        results = [call_trtllm("fp8_block", call) for _ in range(2)]
    else:
        call = cutlass_arguments(v)
        results = [moe.cutlass_fused_moe(**call)[0] for _ in range(2)]
    assert same_bits(*results) and len(translations) == 1


@pytest.mark.parametrize("own_streams", [False, True])
def test_calls_side_by_side_share_no_scratch(device, own_streams):
    call = trtllm_arguments(DrawnVector("nvfp4_swiglu", device))
    logits = [call["routing_logits"].roll(shift, 1) for shift in range(3)]
    expected = [call_trtllm("nvfp4", call, routing_logits=each)[0].cpu() for each in logits]

    def is_right(each, y):
        is_own = own_streams and device.type == "cuda"
        with torch.cuda.stream(torch.cuda.Stream()) if is_own else nullcontext():
            results = [call_trtllm("nvfp4", call, routing_logits=each)[0] for _ in range(30)]
            return all(same_bits(result.cpu(), y) for result in results)

    with ThreadPoolExecutor(3) as pool:
        assert all(pool.map(is_right, logits, expected))


@pytest.mark.gpu
def test_a_graph_does_not_use_the_scratch_of_direct_calls():
    call = trtllm_arguments(DrawnVector("nvfp4_swiglu", torch.device("cuda")))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        y = [call_trtllm("nvfp4", call)[0] for _ in range(2)][1]
        with torch.cuda.graph(graph, stream=stream):
            (captured,) = call_trtllm("nvfp4", call)
    call_trtllm("nvfp4", call)  # On another stream, so the scratch is freed.
    with torch.cuda.stream(stream):
        others = [torch.zeros(2**n, dtype=torch.uint8, device="cuda") for n in [*range(9, 21)] * 8]
        graph.replay()
        assert same_bits(captured, y) and not any(each.any() for each in others)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_aiter(device, pair, translations):
    call = Problem(device, *pair).call
    check_repeats(lambda c: fused_moe(**c), call, translations)
    if pair[1] != "bf16":
        x = mf.quantize_activations(
            call["hidden_states"], pair[1], tensor_scale=call.get("a1_scale")
        )
        call |= {"hidden_states": x.data, "dtype": torch.bfloat16}
        call["a1_scale"] = x.tensor_scale.clone() if x.scale is None else x.scale
        check_repeats(lambda c: fused_moe(**c), call, translations, f"{INPUTS} a1_scale")


@pytest.mark.parametrize("name", BACKENDS)
def test_the_unified_api(device, name, translations):
    Program(name, device).check()
    assert len(translations) == 1


def test_whatever_else_differs_is_translated(device, translations):
    v = DrawnVector("bf16_relu2", device)
    call, x = trtllm_arguments(v), v["x"]
    call["routing_bias"] = torch.nn.Parameter(call["routing_bias"])
    square = call["gemm2_weights"]
    pair = torch.stack([square, -square])
    call["gemm2_weights"] = pair[0]
    misaligned = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    with torch.no_grad():
        y = call_trtllm("bf16", call)
        assert same_bits(call_trtllm("bf16", call), y) and len(translations) == 1
        for change, expected in [
            ({"hidden_states": misaligned}, y),
            ({"hidden_states": x.T.contiguous().T}, y),
            ({"routed_scaling_factor": 5.0}, 2 * y),
            ({"gemm2_weights": pair[1]}, -y),
        ]:
            for _ in range(2):
                call_trtllm("bf16", call)
                assert torch.equal(call_trtllm("bf16", call, **change), expected)
        for change, error in [
            ({"hidden_states": x.half()}, TypeError),
            ({"routing_logits": v["routing_logits"][:3]}, ValueError),
            ({"routing_logits": v["routing_logits"].to("meta")}, ValueError),
            ({"output": x}, ValueError),
        ]:
            with pytest.raises(error):
                call_trtllm("bf16", call, **change)
    assert call_trtllm("bf16", call, hidden_states=x.clone().requires_grad_()).requires_grad


def test_torch_compile_leaves_the_call_out_of_its_graphs(device, translations):
    program = Program("TrtllmFp4", device)
    layer = moe.MoELayer(program.config)
    compiled = torch.compile(lambda pack: -layer(pack, program.weights), backend="eager")
    for seed in (1, 2):
        pack, expected = program.inputs(seed)
        expected.check(-compiled(pack))
    assert len(translations) == 1


def test_one_tensor_in_several_roles(device, translations):
    v = DrawnVector("nvfp4_swiglu", device)
    ones = torch.ones(4, device=device)
    call = trtllm_arguments(v) | {"output1_scale_scalar": ones, "output1_scale_gate_scalar": ones}
    call["output2_scale_scalar"] = ones
    check_repeats(lambda c: call_trtllm("nvfp4", c)[0], call, translations)
    y = call_trtllm("nvfp4", call)[0]
    assert torch.equal(call_trtllm("nvfp4", call, output2_scale_scalar=2 * ones)[0], 2 * y)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", ["TrtllmFp4", "CutlassW4A16", "CutlassBf16"])
def test_handing_over_leaves_one_copy(device, name, inference, translations):
    with torch.inference_mode(inference):
        program = Program(name, device)
        view, program.native = (
            program.view,
            {k: v.clone() if isinstance(v, torch.Tensor) else v for k, v in program.native.items()},
        )
        layer, (pack, expected) = moe.MoELayer(program.config), program.inputs()
        with pytest.raises(ValueError, match="make one first"):
            hand_over(*view.values())
        known = set(_copies._copies)
        layer(pack, program.weights)
        (copy,) = (weakref.ref(_copies._copies[key]) for key in set(_copies._copies) - known)
        matrices = {k: weakref.ref(v.untyped_storage()) for k, v in view.items() if v.ndim > 1}
        view |= zip(view, hand_over(*view.values()), strict=True)
        is_in_place = name == "CutlassBf16" and device.type == "cuda"
        assert all((each() is not None) == is_in_place for each in matrices.values())
        assert all(view[key].is_meta != is_in_place for key in matrices)

        view |= {key: each.view(each.shape).contiguous() for key, each in view.items()}
        translations.clear()
        for _ in range(2):
            expected.check(layer(pack, program.weights))
        assert len(translations) == 1
        if device.type == "cuda":
            expected.check(Captured(lambda: layer(pack, program.weights)).replay())
        view.clear()
        assert copy() is None


def test_what_is_handed_over_is_never_converted_again():
    v = DrawnVector("mxfp4_mxfp8_swiglu", "cpu")
    call = trtllm_arguments(v)
    call["gemm1_weights"] = torch.stack([call["gemm1_weights"]] * 2)[0]
    call_trtllm("mxfp4", call)
    with pytest.raises(ValueError, match="tensor 0 shares its memory"):
        hand_over(call["gemm1_weights"])
    call["gemm2_weights"].data.bitwise_xor_(0x88)
    with pytest.raises(ValueError, match="may have changed"):
        hand_over(call["gemm2_weights"])
    call_trtllm("mxfp4", call)
    (call["gemm2_weights"],) = hand_over(original := call["gemm2_weights"])

    with pytest.raises(ValueError, match="gemm2_weights was handed over"):
        call_trtllm("mxfp4", call, activation_type=4)
    with pytest.raises(ValueError, match="gemm2_weights is on meta"):
        call_trtllm("mxfp4", call, gemm2_weights=call["gemm2_weights"].clone())
    v.check(call_trtllm("mxfp4", call, gemm2_weights=original.bitwise_xor_(0x88))[0])
    v.check(-call_trtllm("mxfp4", call)[0])


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")
@pytest.mark.parametrize("inference", [False, True])
def test_no_write_to_a_stand_in_is_lost(device, inference):
    v = DrawnVector("mxfp4_mxfp8_swiglu", device)
    call = trtllm_arguments(v)
    new = call["gemm2_weights"].clone()
    call_trtllm("mxfp4", call)
    (stand_in,) = hand_over(call["gemm2_weights"])
    module = torch.nn.Module()
    module.w2 = torch.nn.Parameter(stand_in, requires_grad=False)
    with torch.inference_mode(inference):
        for write in [
            lambda w: w.copy_(new),
            lambda w: w.data.copy_(new),
            lambda w: w.data[1].view(torch.int8).zero_(),
            lambda w: w.detach().chunk(2)[1].add_(1),
            lambda w: w.data.__setitem__(0, new[0]),
            lambda w: torch.bitwise_not(w, out=w.data),
            lambda w: torch._foreach_zero_([w.data]),
        ]:
            for each in (stand_in, module.w2):
                with pytest.raises(ValueError, match="handed over, so they cannot be written"):
                    write(each)
        with pytest.raises(RuntimeError, match="handed over"):
            module.load_state_dict({"w2": new})
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            module.w2.data = new
        for each in (stand_in, module.w2, module.w2.data):
            v.check(call_trtllm("mxfp4", call, gemm2_weights=each)[0])
