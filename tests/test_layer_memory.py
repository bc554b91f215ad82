"""Repeatability, workspaces, CUDA graphs, streams and threads."""

import ctypes
import gc
import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import moefuse as mf
from layers import (
    PAIRS,
    SOME_PAIRS,
    Captured,
    Random,
    guarded,
    map_weights,
    random_input,
    random_layer,
    run_poisoned,
    same_bits,
    weights_of,
)
from oracle import Expected


def in_new_process(code, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def repeated_call(backend, pair=("mxfp4", "bf16")):
    layer = mf.MoE(**random_layer(backend, *pair, experts=12, hidden=128, intermediate=64))
    x, routes = random_input(layer, 64, 8)
    return lambda: layer(x.float(), routes)


def digest(tensor):
    return hashlib.sha256(tensor.cpu().numpy().tobytes()).hexdigest()


@pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
def test_results_repeat_bit_for_bit(backend, pair):
    call = repeated_call(backend, pair)
    first = call()
    assert all(same_bits(call(), first) for _ in range(100))
    if backend.device.type == "cuda":
        graph = Captured(call)
        assert all(same_bits(graph.replay(), first) for _ in range(100))


def test_another_process_without_tools_or_a_home_gets_the_same_bits(backend):
    code = f"""
import os, torch, moefuse
if {backend.device.type == "cuda"}:
    child = os.fork()  # Loading must leave the driver alone, or a child could not use it.
    if child:
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
from conftest import find_backend
from test_layer_memory import digest, repeated_call
print(digest(repeated_call(find_backend({backend.name!r}))()))
"""
    bare = {"PATH": "", "HOME": os.devnull, "XDG_CACHE_HOME": os.devnull}
    assert in_new_process(code, **bare) == digest(repeated_call(backend)())


def test_a_child_forked_after_a_call_can_call():
    code = """
import os, signal, torch, moefuse as mf
w = torch.eye(64, dtype=torch.bfloat16)[None]
routes = mf.Routes(torch.zeros(64, 1, dtype=torch.int32), torch.ones(64, 1))
layer = mf.MoE(w, w, activation="identity")
layer(w[0], routes)
if os.fork() == 0:
    signal.alarm(20)
    print(layer(w[0], routes).tolist() == w[0].tolist(), flush=True)
    os._exit(0)
os.wait()
"""
    assert in_new_process(code) == "True"


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_in_batch_invariant_mode_a_row_ignores_its_neighbours(backend, pair):
    size = 1280 if backend.device.type == "cuda" else 128
    layer = mf.MoE(**random_layer(backend, *pair, hidden=size, batch_invariant=True))
    row, row_routes = random_input(layer, 1, seed=5)
    alone = layer(row.float(), row_routes)
    for tokens, position in [(4, 3), (64, 0), (257, 256), (257, 100)]:
        x, routes = random_input(layer, tokens)
        x = 1000 * x.float()
        x[position] = row[0]
        routes.ids[position], routes.weights[position] = row_routes.ids[0], row_routes.weights[0]
        for tactic in layer.tactics(tokens, 2):
            layer.force_tactic(tactic)
            assert same_bits(layer(x, routes)[position], alone[0]), (tokens, tactic)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_dirty_buffers_change_nothing_and_their_neighbours_survive(backend, pair):
    router = mf.Router("softmax", 2)
    layer = mf.MoE(**random_layer(backend, *pair, hidden=176, intermediate=80, router=router))
    zeros = torch.zeros(layer.workspace_size(150), dtype=torch.uint8, device=backend.device)
    workspace, around_workspace = guarded(zeros + 255, offset=3)
    for tokens in [150, 3]:
        x, _ = random_input(layer, tokens)
        logits = Random(backend.device, 2).normal(tokens, 4)
        inputs = x.clone(), logits.clone()
        clean = layer(x, logits, out=torch.zeros_like(x), workspace=zeros.zero_())
        out, around_out = guarded(x * torch.nan, offset=16)
        assert layer(x, logits, out=out, workspace=workspace) is out
        assert same_bits(out, clean)
        assert same_bits(x, inputs[0])
        assert same_bits(logits, inputs[1])
        for buffer, offset in [(around_workspace, 3), (around_out, 16)]:
            assert (buffer[:offset] == 255).all()
            assert (buffer[-4096:] == 255).all()


def test_the_stated_workspace_is_enough_and_needed(backend):
    arguments = random_layer(backend, "mxfp4", router=mf.Router("softmax", 2))
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 33)
    out = torch.empty_like(x)
    workspace = torch.empty(layer.workspace_size(33), dtype=torch.uint8, device=backend.device)
    with pytest.raises(ValueError, match=f"workspace has {len(workspace) - 1} .* {len(workspace)}"):
        layer(x, routes, out=out, workspace=workspace[1:])
    if backend.device.type == "cuda":
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        layer(x, routes, out=out, workspace=workspace)
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    else:
        layer(x, routes, out=out, workspace=workspace)
    Expected(arguments, x, routes).check(out)


def test_layers_share_a_workspace_that_ignores_foreign_experts(backend):
    layers = [random_layer(backend, *pair, seed=seed) for seed, pair in enumerate(SOME_PAIRS)]
    built = [mf.MoE(**arguments) for arguments in layers]
    size = max(layer.workspace_size(40) for layer in built)
    workspace = torch.empty(size, dtype=torch.uint8, device=backend.device)
    x, routes = random_input(built[0], 40, 3)
    results = [layer(x, routes, workspace=workspace) for layer in built]
    for arguments, got in zip(layers, results, strict=True):
        Expected(arguments, x, routes).check(got)
    assert mf.MoE(**layers[0], num_experts=2048).workspace_size(40) == built[0].workspace_size(40)


@pytest.mark.parametrize("order", [1, -1])
def test_layers_with_equal_byte_shapes_keep_apart(backend, order):
    gated = random_layer(backend, "mxfp4")
    kinds = [
        gated,
        gated | {"gate_up": "interleaved"},
        gated | {"num_experts": 8, "expert_offset": 2},
        random_layer(backend, "mxfp4", activation="relu2", intermediate=256),
        *(random_layer(backend, format) for format in ("nvfp4", "mxint4", "int4/64z")),
    ][::order]
    for arguments, layer in [(arguments, mf.MoE(**arguments)) for arguments in kinds]:
        for tokens in [3, 70]:
            x, routes = random_input(layer, tokens)
            Expected(arguments, x, routes).check(layer(x, routes))


@pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
def test_a_graph_survives_a_larger_direct_call(gpu_backend, pair):
    router = mf.Router("softmax", 2)
    arguments = random_layer(gpu_backend, *pair, router=router)
    layer = mf.MoE(**arguments)
    random = Random(layer.device, 2)
    x, logits = random_input(layer, 4)[0], random.normal(4, 4)
    graph = Captured(lambda: layer(x, logits))  # The layer's very first call.
    layer(*random_input(layer, 4096))
    x.copy_(random.normal(*x.shape))
    logits.copy_(random.normal(4, 4))
    Expected(arguments, x, router(logits)).check(graph.replay())


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_new_weights_reach_calls_and_captured_graphs(backend, pair):
    old, new = (random_layer(backend, *pair, bias=True, seed=seed) for seed in (0, 7))
    scales = {name: 2 * new[name] for name in ("x_scale", "h_scale") if name in new}
    layer = mf.MoE(**old)
    x, routes = random_input(layer, 9)
    expected = Expected(new | scales, x, routes)
    graph = Captured(lambda: layer(x, routes)) if backend.device.type == "cuda" else None
    layer.load_weights(**weights_of(new), **scales)
    map_weights(new, lambda part: part.view(torch.uint8).fill_(255))  # They are the caller's again.
    expected.check(layer(x, routes))
    if graph:
        assert same_bits(graph.replay(), layer(x, routes))


def test_refused_weights_leave_the_old_ones_whole(backend):
    old, new = (random_layer(backend, "fp8_tensor", bias=True, seed=seed) for seed in (0, 7))
    layer = mf.MoE(**old)
    x, routes = random_input(layer, 9)
    before = layer(x, routes)
    good = weights_of(new)
    unusable = mf.QuantizedTensor(
        "fp8_tensor", new["w2"].data, tensor_scale=0 * new["w2"].tensor_scale
    )
    for change, error, text in [
        ({"w2": unusable}, ValueError, "w2.tensor_scale is 0"),
        ({"w2": random_layer(backend, "mxfp8")["w2"]}, ValueError, "w2 is mxfp8.*fp8_tensor"),
        ({"w2_bias": None}, ValueError, "w2_bias is missing"),
        ({"w2_bias": new["w2_bias"].half()}, TypeError, "w2_bias has dtype float16"),
        (weights_of(random_layer(backend, "fp8_tensor", experts=2)), ValueError, "w2_bias|w1"),
    ]:
        with pytest.raises(error, match=text):
            layer.load_weights(**good | change)
    assert same_bits(layer(x, routes), before)


def test_weights_that_overlap_their_destination_are_correct_or_refused(backend):
    arguments = random_layer(backend, paired=True)
    gate, up = arguments["w1"]
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 9)
    expected = Expected(arguments | {"w1": (up, gate)}, x, routes)
    try:
        layer.load_weights((up, gate), arguments["w2"])
    except ValueError as error:
        assert "overlaps" in str(error)
        layer.load_weights((up.clone(), gate.clone()), arguments["w2"])
    expected.check(layer(x, routes))


@pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
def test_the_layer_outlives_the_tensors_it_was_built_from(backend, pair):
    arguments = random_layer(backend, *pair, bias=True)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 9)
    expected = Expected(arguments, x, routes)
    shapes = []

    def drop(part):
        shapes.append(part.nbytes)
        part.data = part.new_empty(0)  # As Module.to() does to a parameter.
        return part

    map_weights(arguments, drop)
    del arguments
    gc.collect()
    litter = [torch.full((size,), 255, dtype=torch.uint8, device=x.device) for size in shapes * 3]
    expected.check(layer(x, routes))
    del litter


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "mxfp4", "nvfp4", "int4/64z"])
def test_the_gpu_holds_one_copy_of_the_weights(gpu_backend, format):
    gc.collect()
    empty = torch.cuda.memory_allocated()
    arguments = random_layer(gpu_backend, format, experts=128, hidden=2048, intermediate=768)
    source = arguments["w1"].nbytes + arguments["w2"].nbytes
    torch.cuda.reset_peak_memory_stats()
    layer = mf.MoE(**arguments)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 256e6
    del arguments
    assert 0.95 * source < torch.cuda.memory_allocated() - empty < 1.1 * source
    del layer
    assert torch.cuda.memory_allocated() == empty


def test_buffers_that_overlap_are_refused(backend):
    layer = mf.MoE(**random_layer(backend))
    x, routes = random_input(layer, 9)
    with pytest.raises(ValueError, match="out overlaps x"):
        layer(x, routes, out=x)
    workspace = torch.empty(layer.workspace_size(9), dtype=torch.uint8, device=backend.device)
    inside = workspace[: x.nbytes].view(x.dtype).view(x.shape)
    with pytest.raises(ValueError, match="out overlaps workspace"):
        layer(x, routes, out=inside, workspace=workspace)
    with pytest.raises(ValueError, match="workspace overlaps x"):
        layer(inside, routes, workspace=workspace)


def test_strided_and_misaligned_inputs_are_honoured_and_such_outputs_refused(backend):
    router = mf.Router("softmax", 2)
    arguments = random_layer(backend, experts=60, hidden=32, intermediate=32, router=router)
    awkward = {
        "w1": guarded(arguments["w1"], offset=2)[0],
        "w2": arguments["w2"].mT.contiguous().mT,
    }
    layer = mf.MoE(**arguments | {name: torch.nn.Parameter(w) for name, w in awkward.items()})
    x, _ = random_input(layer, 32)
    logits = Random(backend.device, 2).normal(32, 64)[:, :60]
    routes = router(logits.contiguous())
    expected = Expected(arguments, x, routes)
    expected.check(layer(x.T.contiguous().T, logits))
    expected.check(layer(guarded(x, offset=2)[0], guarded(logits, offset=4)[0]))
    expected.check(layer(x, mf.Routes(*(part.T.contiguous().T for part in routes))))
    with pytest.raises(ValueError, match="out is strided"):
        layer(x, logits, out=torch.empty_like(x).T)
    with pytest.raises(ValueError, match="out starts 2 bytes past"):
        layer(x, logits, out=guarded(x, offset=2)[0])


def test_threads_may_share_a_layer(backend):
    arguments = random_layer(backend, "mxfp4")
    layer = mf.MoE(**arguments)
    inputs = [random_input(layer, tokens, seed=tokens) for tokens in (3, 40)]
    expected = [layer(*each) for each in inputs]
    if backend.device.type == "cuda":
        torch.cuda.synchronize()

    def work(index):
        stream = torch.cuda.Stream() if backend.device.type == "cuda" else None
        with torch.cuda.stream(stream):
            return all(same_bits(layer(*inputs[index]), expected[index]) for _ in range(50))

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, range(2)))


@pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
@pytest.mark.parametrize("tokens", [4, 300])
def test_work_is_ordered_on_the_current_stream(gpu_backend, pair, tokens):
    layer = mf.MoE(**random_layer(gpu_backend, *pair, router=mf.Router("softmax", 2)))
    x, _ = random_input(layer, tokens)
    logits = Random(layer.device, 2).normal(tokens, 4)
    expected = layer(layer(x, logits), logits)
    late_x, late_logits = torch.zeros_like(x), torch.zeros_like(logits)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        torch.mul(logits, 1, out=late_logits)
        torch.mul(x, 1, out=late_x)
        assert same_bits(layer(layer(late_x, late_logits), late_logits), expected)


def test_a_failed_launch_is_reported_by_its_call_and_the_next_works(gpu_backend):
    """Waiting for a stream spoils its capture, after which every launch on it fails."""
    layer = mf.MoE(**random_layer(gpu_backend))
    x, routes = random_input(layer, 5)
    expected = layer(x, routes)
    buffers = {"out": torch.zeros_like(x), "workspace": x.new_empty(layer.workspace_size(5)).byte()}
    driver, stream = ctypes.CDLL("libcuda.so.1"), torch.cuda.Stream()
    handle = ctypes.c_void_p(stream.cuda_stream)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        assert driver.cuStreamBeginCapture_v2(handle, 2) == 0
        try:
            assert driver.cuStreamSynchronize(handle) != 0
            with pytest.raises(RuntimeError, match=r"failed: .*capture"):
                layer(x, routes, **buffers)
        finally:
            driver.cuStreamEndCapture(handle, ctypes.byref(ctypes.c_void_p()))
        assert same_bits(layer(x, routes, **buffers), expected)


@pytest.mark.parametrize("tokens", [7, 600])
def test_every_repeat_matches_while_other_work_holds_multiprocessors(gpu_backend, tokens):
    arguments = random_layer(gpu_backend, "mxfp4", experts=96, hidden=1024, intermediate=384)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, tokens, 8)
    first = layer(x, routes)
    Expected(arguments, x, routes).check(first)
    load, busy = Random(layer.device, 2).normal(2048, 2048).bfloat16(), torch.cuda.Stream()
    differences = torch.zeros((), dtype=torch.int64, device=layer.device)
    torch.cuda.synchronize()
    for _ in range(1000):
        with torch.cuda.stream(busy):
            load @ load
        differences += (layer(x, routes) != first).sum()
    torch.cuda.synchronize()
    assert differences == 0


@pytest.mark.parametrize("multiprocessors", [8, 72])
def test_no_kernel_needs_the_whole_gpu(gpu_backend, multiprocessors):
    """A green context's stream has fewer multiprocessors than the device reports."""
    try:
        context = torch.cuda.green_contexts.GreenContext.create(multiprocessors, 0)
    except RuntimeError as error:
        pytest.skip(f"no green context: {error}")
    stream = context.Stream()
    for pair in SOME_PAIRS:
        layer = mf.MoE(**random_layer(gpu_backend, *pair, experts=24, hidden=1024))
        for tokens in [1, 2000]:
            x, routes = random_input(layer, tokens, 8)
            workspace = x.new_empty(layer.workspace_size(tokens, 8), dtype=torch.uint8)
            for tactic in layer.tactics(tokens, 8):
                layer.force_tactic(tactic)
                expected, out = layer(x, routes), torch.zeros_like(x)
                torch.cuda.synchronize()
                with stream:
                    layer(x, routes, out=out, workspace=workspace)
                stream.synchronize()
                assert same_bits(out, expected), (pair, tokens, tactic)


def test_building_loading_and_tuning_are_refused_during_capture(gpu_backend):
    arguments = random_layer(gpu_backend)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 4)

    def call():
        for action in (
            lambda: mf.MoE(**arguments),
            lambda: layer.load_weights(**weights_of(arguments)),
            lambda: layer.tune([4]),
        ):
            with pytest.raises(RuntimeError, match="cannot be captured"):
                action()
        return layer(x, routes)

    Expected(arguments, x, routes).check(Captured(call).replay())


def test_mixed_devices_are_refused(gpu_backend):
    arguments = random_layer(gpu_backend)
    with pytest.raises(ValueError, match="w2 is on cpu; expected cuda:0"):
        mf.MoE(**arguments | {"w2": arguments["w2"].cpu()})
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 4)
    with pytest.raises(ValueError, match="x is on cpu"):
        layer(x.cpu(), routes)
    with pytest.raises(ValueError, match=r"routes\.ids is on cpu"):
        layer(x, mf.Routes(routes.ids.cpu(), routes.weights))


def test_a_layer_runs_on_its_own_gpu_whichever_is_current(gpu_backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for index in (0, 1):
        arguments = random_layer(gpu_backend._replace(device=torch.device("cuda", index)), "mxfp4")
        layer = mf.MoE(**arguments)
        x, routes = random_input(layer, 200)
        Expected(arguments, x, routes).check(run_poisoned(layer, x, routes))
        assert torch.cuda.current_device() == 0
