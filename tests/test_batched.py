"""The batched call: rows that come grouped by expert, with counts on the device."""

import pytest
import torch

import moefuse as mf
from layers import PAIRS, SOME_PAIRS, Captured, random_layer, same_bits
from moefuse.fuzz._buffers import poisoned
from moefuse.fuzz._layers import Random, random_arguments
from oracle import Expected

COUNTS = [3, 0, 40, 17]
PLACEMENT = ("num_experts", "expert_offset", "expert_map")


def batches(layer, counts, capacity=40):
    """x with NaN in its idle rows, and the counts as a tensor."""
    counts = torch.tensor(counts, dtype=torch.int32, device=layer.device)
    x = Random(layer.device, 1).normal(len(counts), capacity, layer.hidden_size).bfloat16()
    return x.masked_fill(~in_use(x, counts)[..., None], torch.nan), counts


def in_use(x, counts):
    return torch.arange(x.shape[1], device=counts.device) < counts[:, None]


def run_poisoned(layer, x, counts, **options):
    size = layer.workspace_size(x.shape[:-1].numel(), top_k=1)
    out = poisoned(x.shape, torch.bfloat16, layer.device)
    workspace = poisoned(size, torch.uint8, layer.device)
    return layer.batched(x, counts, out=out, workspace=workspace, **options)


def check(arguments, x, counts, out):
    used = in_use(x, counts)
    ids = used.nonzero()[:, :1].int()
    local = {name: value for name, value in arguments.items() if name not in PLACEMENT}
    Expected(local, x[used], mf.Routes(ids, torch.ones_like(ids).float())).check(out[used])
    assert (out[~used].view(torch.uint8) == 255).all(), "an idle row was written"


@pytest.mark.parametrize("formats", PAIRS, ids="-".join)
def test_every_format_with_every_expectation(backend, formats):
    arguments = random_layer(backend, *formats, bias=True)
    layer = mf.MoE(**arguments)
    x, counts = batches(layer, COUNTS)
    for expected_rows in (None, 8, 40) if backend.device.type == "cuda" else (None,):
        check(arguments, x, counts, run_poisoned(layer, x, counts, expected_rows=expected_rows))


@pytest.mark.parametrize("formats", SOME_PAIRS, ids="-".join)
@pytest.mark.parametrize(
    ("counts", "capacity", "expected_rows"),
    [
        ([1], 1, None),
        ([0], 1, None),
        ([1, 0, 2], 2, None),
        ([0, 0], 9, 9),
        ([e % 7 for e in range(300)], 64, None),
        ([700, 1, 333], 700, None),
        ([700, 1, 333], 700, 700),
        ([2, 0, 1], 700, 700),
    ],
    ids=lambda value: str(len(value) if isinstance(value, list) else value),
)
def test_counts_far_from_those_expected(gpu_backend, formats, counts, capacity, expected_rows):
    width = 2560 if expected_rows == 700 else 128  # So wide that x is sorted first.
    arguments = random_layer(gpu_backend, *formats, experts=len(counts), intermediate=width)
    layer = mf.MoE(**arguments)
    x, counts = batches(layer, counts, capacity)
    out = run_poisoned(layer, x, counts, expected_rows=expected_rows)
    if counts.any():
        check(arguments, x, counts, out)
    else:
        assert (out.view(torch.uint8) == 255).all()


@pytest.mark.parametrize(
    "options",
    [
        {"slice_tokens": 53},
        {"slice_tokens": 7},
        {"num_experts": 16, "expert_offset": 8},
        {"expert_map": [-1, 3, 2, -1, 1, 0]},
        {"weight_on_input": True},
        {"chunk_table": [(1, 5)]},
        {"router": mf.Router("softmax", top_k=2)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options(device, options):
    arguments = random_arguments(device, "fp8_block", "fp8_block", **options)
    layer = mf.MoE(**arguments)
    x, counts = batches(layer, COUNTS)
    check(arguments, x, counts, run_poisoned(layer, x, counts))


@pytest.mark.parametrize("formats", [("fp8_block",) * 2, ("fp8_channel", "fp8_token")])
def test_quantised_input_with_strided_scales(device, formats):
    arguments = random_arguments(device, *formats)
    layer = mf.MoE(**arguments)
    x, counts = batches(layer, COUNTS)
    codes = mf.quantize_activations(x, layer.act_format)
    codes = mf.QuantizedTensor(codes.format, codes.data, codes.scale.mT.contiguous().mT)
    check(arguments, x, counts, run_poisoned(layer, codes, counts))


def test_an_adaptive_layer_follows_the_expected_rows(device):
    arguments = random_arguments(device, "mxfp4", "adaptive")
    layer = mf.MoE(**arguments)
    x, counts = batches(layer, COUNTS)
    for expected_rows, act_format in [(None, "bf16"), (40, "fp8_token")]:
        out = run_poisoned(layer, x, counts, expected_rows=expected_rows)
        check(arguments | {"act_format": act_format}, x, counts, out)


def test_a_batch_invariant_layer_gives_an_ordinary_calls_bits(device):
    layer = mf.MoE(**random_arguments(device, "mxfp4", batch_invariant=True))
    x, counts = batches(layer, COUNTS)
    ids = torch.full((40, 1), 2, device=device)
    alone = layer(x[2], mf.Routes(ids, torch.ones(40, 1, device=device)))
    for expected_rows in (1, 40):
        assert same_bits(layer.batched(x, counts, expected_rows=expected_rows)[2], alone)


@pytest.mark.parametrize("formats", SOME_PAIRS, ids="-".join)
def test_a_graph_follows_the_counts_and_clamps_them(gpu_backend, formats):
    arguments = random_layer(gpu_backend, *formats)
    layer = mf.MoE(**arguments)
    x, counts = batches(layer, [1, 1, 1, 1])
    graph = Captured(lambda: layer.batched(x, counts))
    for later in (COUNTS, [2**31 - 1, -5, 41, 1]):
        for tensor, values in zip((x, counts), batches(layer, later), strict=True):
            tensor.copy_(values)
        check(arguments, x, counts, graph.replay())


def test_it_is_traced_and_has_no_gradient(device):
    layer = mf.MoE(**random_arguments(device))
    x, counts = batches(layer, [40] * 4)
    compiled = torch.compile(
        lambda x: layer.batched(x, counts), backend="aot_eager", fullgraph=True
    )
    assert same_bits(compiled(x), layer.batched(x, counts))
    with pytest.raises(NotImplementedError, match="inference"):
        layer.batched(x.requires_grad_(), counts).sum().backward()


def test_bad_calls_are_refused():
    cpu = torch.device("cpu")
    arguments = random_arguments(cpu)
    layer = mf.MoE(**arguments)
    x, counts = batches(layer, COUNTS)
    for error, text, change in [
        (ValueError, r"must be \[4, capacity, 256\]", {"x": x[:3]}),
        (ValueError, r"must be \[4, capacity, 256\]", {"x": x[:, 0]}),
        (ValueError, "hidden size", {"x": x[..., :128]}),
        (ValueError, "counts has shape", {"counts": counts[:3]}),
        (TypeError, "counts", {"counts": counts.long()}),
        (TypeError, "counts", {"counts": COUNTS}),
        (ValueError, "counts must be from 0 to 40", {"counts": counts + 1}),
        (ValueError, "counts must be from 0 to 40", {"counts": counts - 1}),
        (TypeError, "out", {"out": x.float()}),
        (ValueError, "out has shape", {"out": x[:3].clone()}),
        (ValueError, "out overlaps x", {"out": x}),
        (ValueError, "workspace has 16 bytes", {"workspace": torch.empty(16, dtype=torch.uint8)}),
        (ValueError, "expected_rows is 0", {"expected_rows": 0}),
    ]:
        with pytest.raises(error, match=text):
            layer.batched(**{"x": x, "counts": counts} | change)
    shared = mf.SharedExpert(arguments["w1"][0], arguments["w2"][0])
    for options in ({"shared": shared}, {"shared_experts": 1}):
        with pytest.raises(ValueError, match="shared expert"):
            mf.MoE(**arguments, **options).batched(x, counts)
    assert layer.batched(x[:, :0], counts * 0).shape == (4, 0, 256)
    check(arguments, x, counts, run_poisoned(layer, x, counts))
