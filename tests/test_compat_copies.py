"""Converted weights: made once, never stale, and gone with their source."""

import gc
import os
import subprocess
import sys
import weakref

import numpy
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import moefuse as mf
from compat_tools import (
    Vector,
    as_bytes,
    call_trtllm,
    cutlass_arguments,
    error_of,
    output_of,
    trtllm_arguments,
)
from drawn_vectors import DrawnVector
from layers import Captured, same_bits
from moefuse.compat import _copies
from moefuse.compat.aiter.fused_moe import fused_moe
from moefuse.compat.flashinfer import fused_moe as moe


@pytest.fixture
def load(device):
    return lambda case: DrawnVector(case, device)


@pytest.fixture
def conversions(monkeypatch):
    """A weak reference to the layer of each conversion."""
    layers, load = [], _copies.Copy.load

    def spy(self, *arguments):
        load(self, *arguments)
        layers.append(weakref.ref(self.layer))

    monkeypatch.setattr(_copies.Copy, "load", spy)
    return layers


def on_tensors(call, change):
    return {k: change(v) if isinstance(v, torch.Tensor) else v for k, v in call.items()}


def run_nvfp4(call, **changes):
    return call_trtllm("nvfp4", call, **changes)[0]


def afresh(call):
    return run_nvfp4(on_tensors(call, torch.clone))


def test_weights_are_converted_once(load, conversions):
    v = load("nvfp4_relu2")
    call = trtllm_arguments(v)
    v.check(run_nvfp4(call))
    v.check(run_nvfp4(on_tensors(call, lambda tensor: tensor.view(tensor.shape))))
    v.check(run_nvfp4(call, routed=True))
    for name in ("routing_bias", "output2_scale_scalar"):  # Callers often compute these each time.
        v.check(run_nvfp4(call, **{name: call[name].clone()}))
    run_nvfp4(call, routing_bias=-call["routing_bias"], top_k=1)
    call["output2_scale_scalar"].data_ptr()  # As another library's kernel would.
    v.check(run_nvfp4(call))
    assert len(conversions) == 1


class Work(TorchDispatchMode):
    """Lists the torch operators that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if not operator.is_view and "empty" not in operator.__name__:
            self.operators.append(operator.__name__)
        return operator(*arguments, **keywords or {})


@pytest.mark.parametrize(
    "case", ["bf16_relu2", "fp8_tensor_swiglu", "fp8_block_swiglu", "nvfp4_swiglu", "mxint4_swiglu"]
)
def test_a_call_adds_no_kernel_but_the_transposition_of_deepseek_scales(load, case, monkeypatch):
    monkeypatch.setattr("moefuse._ops.is_tracing", lambda: False)  # The path of unwatched calls.
    v = load(case)
    call = trtllm_arguments(v)
    call_trtllm(v.weight_format, call)
    for routed in (False, True):
        with Work() as work:
            call_trtllm(v.weight_format, call, routed)
        assert work.operators == (["clone.default"] if "block" in case else [])
    if "block" in case:
        with Work() as work:
            call_trtllm(v.weight_format, call, hidden_states_scale=v["x_scale"].T)
        assert work.operators == []


WRITES = {
    "in place": lambda tensor, values: tensor.copy_(values),
    "through data": lambda tensor, values: tensor.data.copy_(values),
    "through a view": lambda tensor, values: as_bytes(tensor).copy_(as_bytes(values)),
    "by replacing data": lambda tensor, values: setattr(tensor, "data", values),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_every_write_is_seen(load, write, inference):
    with torch.inference_mode(inference):
        call = on_tensors(trtllm_arguments(load("nvfp4_geglu_bias")), torch.clone)
        call |= {"activation_type": 3, "gemm1_alpha": call["routing_logits"][0].abs() + 1}
        before = run_nvfp4(call)
        for name in [key for key in call if key.startswith(("gemm", "output"))]:
            if call[name] is not None:
                values = as_bytes(call[name]).roll(call[name].nbytes // 4).view(call[name].dtype)
                WRITES[write](call[name], values)
                after = run_nvfp4(call)
                assert not same_bits(after, before) and same_bits(after, afresh(call)), name
                before = after


def test_memory_that_torch_does_not_own():
    v = DrawnVector("nvfp4_swiglu", "cpu")
    call = trtllm_arguments(v)
    call["gemm2_weights"] = torch.from_numpy(numpy.array(call["gemm2_weights"].numpy()))
    v.check(run_nvfp4(call))
    call["gemm2_weights"].bitwise_xor_(0x88)  # Flips every sign.
    v.check(-run_nvfp4(call))


def test_a_refused_update_is_not_mistaken_for_the_old_weights(load):
    v = load("nvfp4_swiglu")
    call = trtllm_arguments(v)
    run_nvfp4(call)
    call["output2_scale_scalar"].data.neg_()
    for _ in range(2):
        with pytest.raises(ValueError, match="must be positive"):
            run_nvfp4(call)
    call["output2_scale_scalar"].data.mul_(-2)
    v.check(run_nvfp4(call) / 2)


@pytest.mark.parametrize("interface", ["trtllm", "cutlass", "aiter"])
@pytest.mark.parametrize("case", ["bf16_swiglu", "fp8_block_swiglu"])
def test_a_copy_follows_its_source_and_dies_with_it(
    backend, interface, case, conversions, monkeypatch
):
    """Some back ends read these weights in place, and must neither overwrite nor keep them."""
    monkeypatch.setenv("MOEFUSE_BACKEND", backend.name)
    v = DrawnVector(case, backend.device)

    def run(w2):
        if interface == "trtllm":
            return call_trtllm(v.weight_format, call, gemm2_weights=w2)
        if interface == "cutlass":
            return moe.cutlass_fused_moe(**call | {"fc2_expert_weights": w2})[0]
        scales = {name: v.get(name) for name in ("w1_scale", "w2_scale")}
        routes = (v["topk_weights"], v["topk_ids"])
        return fused_moe(v["x"], v["w1"], w2, *routes, quant_type=5 * ("fp8" in case), **scales)

    call = trtllm_arguments(v) if interface == "trtllm" else cutlass_arguments(v)
    w2 = call.get("gemm2_weights", v["w2"]).clone()
    first, address = run(w2), w2.data_ptr()
    negated = (-w2.float()).to(w2.dtype)
    w2.data.copy_(negated)
    assert error_of(run(w2), -first) < 0.01
    assert same_bits(w2, negated) and w2.data_ptr() == address
    assert conversions[0]() is conversions[1]() and conversions[0]().backend == backend.name

    gc.disable()
    try:
        source = weakref.ref(w2.untyped_storage())
        del w2
        assert source() is None and conversions[0]() is None
    finally:
        gc.enable()
    for sign in (1, -1, 1):  # Each of these is likely to get the last one's address.
        assert error_of(run((sign * negated.float()).to(negated.dtype)), -sign * first) < 0.01


def test_a_storage_that_moves_is_read_where_it_is_now(monkeypatch):
    monkeypatch.setenv("MOEFUSE_BACKEND", "reference")
    v = DrawnVector("bf16_swiglu", "cpu")
    call, values = cutlass_arguments(v), v["w2"].clone()
    v.check(moe.cutlass_fused_moe(**call)[0])
    v["w2"].untyped_storage().resize_(2 * values.nbytes)
    v["w2"].copy_(-values)
    v.check(-moe.cutlass_fused_moe(**call)[0])


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_gated_and_ungated_layers_of_equal_shape(load, order):
    """Both read the very same W1 of 256 rows, which only gating tells how to unshuffle."""
    v = load("bf16_swiglu")
    call, routes = trtllm_arguments(v), mf.Routes(v["topk_ids"], v["topk_weights"])
    wide = Vector.__new__(Vector)
    vars(wide).update(vars(v) | {"intermediate_size": 256})
    wide.update(v | {"w1": v["w1"].unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)})
    wide["w2"] = torch.cat([v["w2"], v["w2"].flip(0)], 2)
    ungated = trtllm_arguments(wide) | {"intermediate_size": 256, "activation_type": 6}
    assert torch.equal(ungated["gemm1_weights"], call["gemm1_weights"])
    ungated["gemm1_weights"] = call["gemm1_weights"]
    expected = mf.MoE(wide["w1"], wide["w2"], activation="relu2")(v["x"], routes)
    for which in order * 2:
        if which:
            assert torch.equal(call_trtllm("bf16", ungated, routed=True), expected)
        else:
            v.check(call_trtllm("bf16", call, routed=True))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize(
    "cases", [("nvfp4_swiglu_ep", "mxfp4_mxfp8_swiglu"), ("fp8_tensor_swiglu", "mxfp8_swiglu")]
)
def test_two_formats_of_equal_shape(load, cases, order):
    pair = [load(case) for case in cases]
    calls = [trtllm_arguments(v) for v in pair]
    assert calls[0]["gemm1_weights"].shape == calls[1]["gemm1_weights"].shape
    for which in order * 2:
        pair[which].check(output_of(call_trtllm(pair[which].weight_format, calls[which])))


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_same_tensors_under_other_options(load, order):
    v = load("mxfp4_mxfp8_swiglu")
    call = trtllm_arguments(v)
    for which in order * 2:
        if which:
            got = call_trtllm("mxfp4", call, hidden_states=v["x"], hidden_states_scale=None)
            v.check(got[0], "out_a16")
        else:
            v.check(call_trtllm("mxfp4", call)[0])


@pytest.mark.gpu
def test_graphs_and_changing_weights():
    v = DrawnVector("nvfp4_swiglu", "cuda")
    call = trtllm_arguments(v)

    def refused():
        with pytest.raises(RuntimeError, match="first make one direct call"):
            run_nvfp4(call)
        return v["x"].clone()

    Captured(refused)
    run_nvfp4(call)
    graph = Captured(lambda: run_nvfp4(call))
    v.check(graph.replay())

    call["gemm2_weights"].data.bitwise_xor_(0x88)
    Captured(refused)
    v.check(-run_nvfp4(call))
    v.check(-graph.replay())

    # Other scalars make another layer, and the graph keeps the one that it captured.
    v.check(run_nvfp4(call, output2_scale_scalar=2 * call["output2_scale_scalar"]) / -2)
    torch.cuda.empty_cache()
    v.check(-graph.replay())


ON_A_STREAM_THAT_GOES = """
import ctypes, gc, torch
from moefuse.compat.aiter.fused_moe import fused_moe

driver = ctypes.CDLL("libcuda.so.1")
x = torch.ones(4, 64, device="cuda").bfloat16()
pair = [torch.ones(2, 64, size, device="cuda").bfloat16() for size in (64, 32)]
scales, ids = torch.ones(4, 1, device="cuda"), torch.zeros(4, 1, device="cuda").int()
torch.cuda.synchronize()
stream = ctypes.c_void_p()
assert driver.cuStreamCreate(ctypes.byref(stream), 0) == 0
with torch.cuda.stream(torch.cuda.ExternalStream(stream.value)):
    y = fused_moe(x, *pair, scales, ids)
torch.cuda.synchronize()
assert driver.cuStreamDestroy_v2(stream) == 0
del pair
gc.collect()
torch.cuda.empty_cache()
print(y.unique().item())
"""


@pytest.mark.gpu
def test_weights_may_outlive_a_stream():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", ON_A_STREAM_THAT_GOES]
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (printed.returncode, printed.stdout) == (0, f"{32 * 64.0 * 64}\n"), printed.stderr
