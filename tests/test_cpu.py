"""What is particular to the vectorised CPU back ends. The layer's own tests run on each of them."""

import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest
import torch

import moefuse as mf
from layers import FORMATS, PAIRS, random_input, random_layer, same_bits
from moefuse._plain import ACTIVATIONS, GATED


@pytest.fixture(params=[name for name in mf.backends("cpu") if name != "reference"])
def vectorised(request):
    return SimpleNamespace(name=request.param, device=torch.device("cpu"))


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def test_the_back_ends_are_those_that_the_processor_reports():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    avx2 = {"avx2", "fma", "f16c"}
    avx512 = avx2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    bf16 = avx512 | {"avx512_bf16", "avx512vbmi"}
    amx = bf16 | {"amx_tile", "amx_bf16"}
    needs = {"amx": amx, "avx512_bf16": bf16, "avx512": avx512, "avx2": avx2}
    expected = [name for name, needed in needs.items() if needed <= flags]
    assert mf.backends("cpu") == [*expected, "scalar", "reference"]


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_threads_tiles_and_regimes_change_no_bit(vectorised, pair):
    arguments = random_layer(vectorised, *pair, hidden=176, intermediate=144, bias=True)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 40)
    with threads(1):
        expected = layer(x, routes)
    with threads(7):
        assert same_bits(layer(x, routes), expected)
    for tile in 1, 2, 5, 7:
        assert same_bits(mf.MoE(**arguments, chunk_table=[(64, tile)])(x, routes), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_the_longest_tiles_change_no_bit(vectorised, format):
    """Where four-bit weights skip the panels, only these tiles still take them."""
    layer = mf.MoE(**random_layer(vectorised, format, experts=1))
    x, routes = random_input(layer, 131, top_k=1)
    expected = layer(x, routes)
    longest = max(layer.tactics(131, 1), key=lambda tactic: tactic.tile_tokens)
    assert longest.tile_tokens >= 131
    layer.force_tactic(longest)
    assert same_bits(layer(x, routes), expected)


BLOCK_SCALED = ["fp8_block", "mxfp8", "nvfp4", "mxfp4", "mxint4", "int4z"]  # z: zero points.


@pytest.mark.parametrize(
    ("format", "x_size", "weight_size"),
    [(format, 1, 1) for format in ("bf16", "fp8_channel", *BLOCK_SCALED)]
    + [
        (format, *sizes)
        for format in BLOCK_SCALED
        for sizes in [(2.0**-112, 1), (2.0**-40, 2.0**-72), (2.0**118, 2.0**-20)]
    ],
)
def test_sums_that_are_only_rounding_errors_keep_their_bits(
    vectorised, format, x_size, weight_size
):
    """Each product meets its negative, so BF16 hides no difference between two ways of adding."""
    generator = torch.Generator().manual_seed(0)

    def spread(*shape):
        exponents = torch.randint(-12, 6, shape, generator=generator)
        return torch.randn(shape, generator=generator) * 2.0**exponents

    half, x = spread(1, 64, 128) * weight_size, spread(20, 128) * x_size
    w1, x = torch.cat([half, -half.flip(-1)], -1), torch.cat([x, x.flip(-1)], -1).bfloat16()
    w1 = w1.bfloat16() if format == "bf16" else mf.quantize(w1, format.removesuffix("z"))
    if format == "int4z":
        w1 = replace(w1, zero_point=torch.ones_like(w1.scale, dtype=torch.int8))
    w2 = torch.eye(256, 64).bfloat16()[None]
    routes = mf.Routes(torch.zeros(20, 1).int(), torch.ones(20, 1))
    options = {"activation": "identity", "backend": vectorised.name}
    expected = mf.MoE(w1, w2, **options)(x, routes)
    assert x_size != 1 or expected.any()
    for tile in 1, 2, 3, 4, 5:
        assert same_bits(mf.MoE(w1, w2, chunk_table=[(64, tile)], **options)(x, routes), expected)


def test_the_callers_flush_to_zero_changes_nothing():
    half = torch.full((1, 16), 0x11, dtype=torch.uint8)
    weights = mf.QuantizedTensor("mxfp4", half, torch.tensor([[127]], dtype=torch.uint8))
    with threads(1):
        torch.set_flush_denormal(True)
        try:
            values = weights.dequantize()
        finally:
            torch.set_flush_denormal(False)
    assert (values == 0.5).all()


@pytest.mark.parametrize(
    ("format", "part", "nan"),
    [
        ("fp8_block", "data", 0xFF),
        ("mxfp8", "data", 0x7F),
        ("mxfp4", "scale", 0xFF),
        ("nvfp4", "scale", 0x7F),
    ],
)
def test_a_nan_code_reaches_its_own_output_and_no_other(vectorised, format, part, nan):
    arguments = random_layer(vectorised, format, experts=1)
    getattr(arguments["w2"], part).view(torch.uint8)[0, 37, 3] = nan
    layer = mf.MoE(**arguments)
    for tokens in 1, 9:
        is_nan = layer(*random_input(layer, tokens, top_k=1)).isnan()
        assert is_nan[:, 37].all()
        assert is_nan.sum() == tokens


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_vector_activations_are_right_to_the_last_bf16_place(vectorised, activation):
    sizes = torch.logspace(-12, 7, 1024, base=2)
    x = torch.cat([sizes, -sizes]).view(-1, 16).bfloat16()
    identity = torch.eye(16).bfloat16()[None]
    w1 = identity.repeat(1, 2 if activation in GATED else 1, 1)
    routes = mf.Routes(torch.zeros(len(x), 1).int(), torch.ones(len(x), 1))
    got, expected = (
        mf.MoE(w1, identity, activation=activation, backend=name)(x, routes).float()
        for name in (vectorised.name, "reference")
    )
    tail = 2e-6 if activation in ("gelu", "geglu") else 1e-30
    torch.testing.assert_close(got, expected, rtol=2**-7, atol=tail)
    assert (got == expected).float().mean() > 0.85


@pytest.mark.parametrize("format", FORMATS)
def test_weights_stay_at_their_stored_size(vectorised, format):
    arguments = random_layer(vectorised, format, experts=2, hidden=2048, intermediate=768)
    sizes = [tensor.nbytes for tensor in mf.MoE(**arguments).expert_tensors().values()]
    stored = arguments["w1"].nbytes + arguments["w2"].nbytes
    assert 0.99 * stored < sum(sizes) < 1.04 * stored


COUNT_THREADS = """
import os, sys, time, torch, moefuse as mf

def states():
    tasks = sorted(set(os.listdir("/proc/self/task")) - before)
    return "".join(open(f"/proc/self/task/{t}/stat").read().rpartition(") ")[2][0] for t in tasks)

before = set(os.listdir("/proc/self/task"))
weights = torch.zeros(2, 64, 64, dtype=torch.bfloat16)
for count in None, 5:
    if count:
        torch.set_num_threads(count)
        before |= set(os.listdir("/proc/self/task")) - workers
    mf.MoE(weights, weights, activation="relu")
    workers = set(os.listdir("/proc/self/task")) - before
    deadline = time.monotonic() + 20
    while "R" in states() and time.monotonic() < deadline:
        time.sleep(0.05)
    print(states())
"""


def test_thread_settings_are_obeyed_and_idle_workers_sleep():
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", COUNT_THREADS]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout.splitlines()) == (0, ["", "SSSS"]), result.stderr


needs_amx = pytest.mark.skipif("amx" not in mf.backends("cpu"), reason="needs AMX")

# Linux refuses the tiles while a signal stack has no room for them.
REFUSE_TILES = """
import ctypes, runpy, sys

stack = ctypes.create_string_buffer(8192)
description = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
libc = ctypes.CDLL(None)
if libc.sigaltstack(description, None) != 0 or libc.syscall(158, 0x1023, 18) == 0:
    sys.exit(77)

import torch, moefuse as mf

eye = torch.eye(16).bfloat16()[None]
layer = mf.MoE(eye, eye, activation="relu")
routes = mf.Routes(torch.zeros(16, 1).int(), torch.ones(16, 1))
print(layer.backend, torch.equal(layer(eye[0], routes), eye[0]))
sys.argv = ["moefuse", "info"]
runpy.run_module("moefuse", run_name="__main__")
"""


@needs_amx
def test_the_next_back_end_runs_if_the_kernel_refuses_the_tiles():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment.pop("MOEFUSE_BACKEND", None)
    command = [sys.executable, "-c", REFUSE_TILES]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if result.returncode == 77:
        pytest.skip("this kernel cannot be made to refuse the tiles")
    assert result.stdout.startswith("avx512_bf16 True"), result.stderr
    assert "No AMX: the kernel refused" in result.stdout


@needs_amx
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_amx_rounds_each_int4_weight_to_nearest_even(dtype, has_zero_points):
    """Every code meets every BF16 mantissa, and scales that leave it just below a power of two."""
    generator = torch.Generator().manual_seed(0)
    edges = (1 - torch.arange(32)[:, None] * 2.0**-24) / torch.tensor([1, 3, 5, 7])
    others = torch.randn(256, generator=generator)
    others[-3:] = torch.tensor([0, 2.0**-70, -(2.0**-20)])
    scale = torch.cat([torch.arange(128, 256) / 128, edges.flatten(), others]).to(dtype)
    zero_point = torch.randint(-128, 128, (1, 512, 1), generator=generator, dtype=torch.int8)
    zero_point[:, :384] >>= 4
    codes = (torch.arange(16) * 0x11).to(torch.uint8).repeat(1, 512, 1)
    w2 = mf.QuantizedTensor(
        "int4", codes, scale.view(1, -1, 1), zero_point=zero_point if has_zero_points else None
    )
    x, routes = (
        torch.eye(32, 512).bfloat16(),
        mf.Routes(torch.zeros(32, 1).int(), torch.ones(32, 1)),
    )
    for tile in 1, 2, 3, 32:
        layer = mf.MoE(x[None], w2, activation="identity", backend="amx", chunk_table=[(32, tile)])
        assert torch.equal(layer(x, routes), w2.dequantize()[0].T.bfloat16())


@needs_amx
@pytest.mark.parametrize("count", [1, 3])
def test_torch_and_amx_share_the_tiles(count):
    amx = SimpleNamespace(name="amx", device=torch.device("cpu"))
    layer = mf.MoE(**random_layer(amx, hidden=256, intermediate=256))
    x, routes = random_input(layer, 43)
    with threads(count):
        expected, product = layer(x, routes), x @ x.T
        for _ in range(3):
            assert same_bits(layer(x, routes), expected)
            assert same_bits(x @ x.T, product)


def test_a_call_releases_the_gil():
    scalar = SimpleNamespace(name="scalar", device=torch.device("cpu"))
    layer = mf.MoE(**random_layer(scalar, experts=2, hidden=512, intermediate=512))
    x, routes = random_input(layer, 256)
    workspace = torch.zeros(layer.workspace_size(256, 2), dtype=torch.uint8)
    out = torch.full_like(x, torch.nan)
    # Only while the call is under way has the workspace been written and the result not.
    scratch, result = workspace.numpy(), out.view(torch.int16).numpy()
    unwritten = result[-1, -1]
    call = Thread(target=layer, args=(x, routes), kwargs={"out": out, "workspace": workspace})
    call.start()
    seen_under_way = False
    while call.is_alive() and not seen_under_way:
        seen_under_way = scratch[:4096].any() and result[-1, -1] == unwritten
    call.join()
    assert seen_under_way
