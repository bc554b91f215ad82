"""Awkward sizes, tensor-parallel shards, long batches, slices and chunks."""

import math
import os

import pytest
import torch

import moefuse as mf
from conftest import find_backend
from layers import (
    PAIRS,
    SOME_PAIRS,
    Random,
    check_every_tactic,
    check_layer,
    guarded,
    map_weights,
    random_input,
    random_layer,
    run_poisoned,
)
from oracle import Expected


def block_shard(weights, axis, start, size):
    """Rows (axis 1) or columns (axis 2) of fp8_block weights."""
    first, last = start // 128, (start + size - 1) // 128
    return mf.QuantizedTensor(
        "fp8_block",
        weights.data.narrow(axis, start, size),
        weights.scale.narrow(axis, first, last - first + 1),
        block_offset=(start % 128, 0) if axis == 1 else (0, start % 128),
    )


@pytest.mark.parametrize("act_format", ["bf16", "fp8_block"])
@pytest.mark.parametrize("size", [192, 64, 160])
def test_shards_that_start_inside_a_scale_block(backend, act_format, size):
    whole = random_layer(
        backend, "fp8_block", act_format, experts=2, hidden=128, intermediate=8 * size, paired=True
    )
    total = 0
    for start in range(0, 8 * size, size):
        shard = whole | {
            "w1": tuple(block_shard(half, 1, start, size) for half in whole["w1"]),
            "w2": block_shard(whole["w2"], 2, start, size),
        }
        layer = mf.MoE(**shard)
        x, routes = random_input(layer, 40)
        check_every_tactic(layer, shard, x, routes)
        total = total + layer(x.float(), routes)
    if act_format == "bf16":  # Otherwise each shard quantises h in blocks of its own.
        Expected(whole, x, routes).check(total)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_nothing_is_read_past_the_last_expert(backend, pair):
    for size in [320, 2880] if pair == ("mxfp4", "bf16") else [320]:
        arguments = random_layer(
            backend, *pair, experts=2, hidden=size, intermediate=size, bias=True
        )
        layer = mf.MoE(**map_weights(arguments, lambda part: guarded(part)[0]))
        x, routes = random_input(layer, 5, 1)
        routes.ids[:] = 1
        check_every_tactic(layer, arguments, guarded(x)[0], routes)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_sizes_need_only_be_whole_groups(backend, pair):
    for hidden, intermediate in [(16, 16), (128, 96), (96, 320), (48, 704)]:
        arguments = random_layer(
            backend, *pair, experts=2, hidden=hidden, intermediate=intermediate
        )
        layer = mf.MoE(**arguments)
        for tokens in [3, 70]:
            check_every_tactic(layer, arguments, *random_input(layer, tokens))


def test_a_split_inside_an_int4_group_is_refused(backend):
    whole = random_layer(backend, "int4/128", intermediate=640, activation="relu")
    w1, w2 = whole["w1"], whole["w2"]
    half = {
        "w1": mf.QuantizedTensor("int4", w1.data[:, :320], w1.scale[:, :320]),
        "w2": mf.QuantizedTensor("int4", w2.data[..., :160], w2.scale[..., :3]),
    }
    with pytest.raises(ValueError, match=r"w2.*320.*such as 256 or 384 for groups of 128"):
        mf.MoE(**whole | half)


@pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
def test_loads_around_every_tile_width(backend, pair):
    loads = [1, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257]
    arguments = random_layer(backend, *pair, experts=2 * len(loads) + 1, hidden=128)
    layer = mf.MoE(**arguments)
    ids = (2 * torch.arange(len(loads)) + 1).repeat_interleave(torch.tensor(loads))
    ids = ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]
    x, routes = random_input(layer, len(ids), 1)
    routes.ids[:, 0] = ids
    check_every_tactic(layer, arguments, x, routes)
    for load in loads:  # Alone, so that the planner sees a small batch.
        alone = mf.Routes(torch.full_like(routes.ids[:load], 3), routes.weights[:load])
        Expected(arguments, x[:load], alone).check(run_poisoned(layer, x[:load], alone))


@pytest.mark.parametrize(
    ("experts", "top_k"),
    [(60, 1), (160, 6), (384, 10), (512, 22), (1024, 6), (1025, 10), (2048, 32)],
)
def test_any_expert_count(backend, experts, top_k):
    router = mf.Router("renormalize", top_k)
    arguments = random_layer(backend, experts=experts, hidden=32, intermediate=16, router=router)
    layer = mf.MoE(**arguments)
    x, _ = random_input(layer, 13)
    logits = Random(backend.device, 2).normal(13, experts)
    logits[0, -1] = logits[1, 0] = 5
    Expected(arguments, x, router(logits)).check(run_poisoned(layer, x, logits))


def test_more_than_32_slots_are_refused(backend):
    layer = mf.MoE(**random_layer(backend, experts=40, hidden=16, intermediate=16))
    with pytest.raises(ValueError, match=r"33 slots .* top_k must be from 1 to 32"):
        layer(*random_input(layer, 2, 33))


@pytest.mark.parametrize(
    "pair", [("bf16", "bf16"), ("mxfp4", "mxfp8"), ("fp8_block", "fp8_block")], ids="-".join
)
@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate"),
    [(40000, 7168, 128), (70000, 128, 2048), (70000, 128, 4096)],
)
def test_no_index_wraps_at_32_bits(gpu_backend, pair, tokens, hidden, intermediate):
    if torch.cuda.get_device_properties().total_memory < 20e9:
        pytest.skip("needs 20 GB of GPU memory")
    arguments = random_layer(
        gpu_backend, *pair, experts=12, hidden=hidden, intermediate=intermediate, slice_tokens=0
    )
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, tokens, 8)
    assert len(layer.plan(tokens, 8).passes) == 1
    got = run_poisoned(layer, x, routes)
    assert got.isfinite().all()
    rows = [*range(64), *range(64, tokens - 64, 997), *range(tokens - 64, tokens)]
    Expected(arguments, x[rows], mf.Routes(routes.ids[rows], routes.weights[rows])).check(got[rows])


@pytest.mark.parametrize(
    ("tokens", "hidden", "intermediate"), [(40000, 7168, 16), (70000, 16, 4096)]
)
def test_no_index_wraps_at_32_bits_on_the_cpu(tokens, hidden, intermediate):
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 12e9:
        pytest.skip("needs 12 GB of memory")
    sizes = {"experts": 12, "hidden": hidden, "intermediate": intermediate}
    cpu = find_backend(mf.backends("cpu")[0])
    arguments = random_layer(cpu, **sizes, activation="relu", slice_tokens=0)
    layer = mf.MoE(**arguments)
    assert layer.plan(tokens, 8).workspace_bytes > 2**32
    x, routes = random_input(layer, 100, 8)
    expected = Expected(arguments, x, routes)
    copies = tokens // 100
    got = layer(x.repeat(copies, 1), mf.Routes(*(part.repeat(copies, 1) for part in routes)))
    expected.check(got[:100])
    assert all(torch.equal(rows, got[:100]) for rows in got.split(100))


@pytest.mark.parametrize(("tokens", "top_k"), [(8191, 8), (8192, 8), (65546, 1)])
def test_nothing_stops_at_65535(backend, tokens, top_k):
    size = 128 if backend.device.type == "cuda" else 32
    arguments = random_layer(backend, experts=256, hidden=size, intermediate=size)
    check_layer(arguments, tokens, top_k)


CHUNK_TABLE = [(128, 8), (200, 16), (math.inf, 32)]


@pytest.mark.parametrize("pair", [("mxfp4", "bf16"), ("fp8_channel", "fp8_token")], ids="-".join)
@pytest.mark.parametrize("slice_tokens", [128, 0])
@pytest.mark.parametrize("chunk_table", [CHUNK_TABLE, None], ids=["chunked", "unchunked"])
def test_slices_and_chunks_are_independent(backend, pair, slice_tokens, chunk_table):
    router = mf.Router("softmax", 2)
    arguments = random_layer(
        backend, *pair, experts=3, router=router, slice_tokens=slice_tokens, chunk_table=chunk_table
    )
    layer = mf.MoE(**arguments)
    for tokens, chunk_size, slices in [
        (127, 8, [127]),
        (128, 8, [128]),
        (129, 16, [128, 1]),
        (130, 16, [128, 2]),
        (266, 32, [128, 128, 10]),
    ]:
        plan = layer.plan(tokens)
        assert [each.tokens for each in plan.passes] == (slices if slice_tokens else [tokens])
        assert [each.first_token for each in plan.passes] == [0, 128, 256][: len(plan.passes)]
        assert plan.chunk_size == (chunk_size if chunk_table else None)
        widest = max(each.tactic.tile_tokens for each in plan.passes)
        assert widest <= chunk_size if chunk_table else widest > 8

        x, _ = random_input(layer, tokens)
        x *= torch.linspace(0.25, 2, tokens, device=backend.device)[:, None]
        logits = Random(backend.device, 2).normal(tokens, 3)
        expected = Expected(arguments, x, router(logits))
        for routing in (logits, router(logits), router(logits, packed=True)):
            expected.check(run_poisoned(layer, x, routing))
    assert (layer.workspace_size(10**6) == layer.workspace_size(128)) == bool(slice_tokens)


def test_past_the_last_boundary_the_last_chunk_size_holds(backend):
    layer = mf.MoE(**random_layer(backend, chunk_table=[(4, 32), (8, 16)]))
    assert [layer.plan(tokens).chunk_size for tokens in (4, 5, 9)] == [32, 16, 16]


def test_the_default_workspace_stays_under_4_gb_and_serves_every_smaller_call(backend):
    layer = mf.MoE(**random_layer(backend, "mxfp4", experts=1, hidden=7168, intermediate=2048))
    limit = layer.workspace_size(2**31 - 1)
    assert 3e9 < limit < 4e9
    for top_k in range(1, 33):
        for tokens in (1, 4097, 50_000, 10**6):
            plan = layer.plan(tokens, top_k)
            assert plan.workspace_bytes <= layer.workspace_size(tokens) <= limit
            assert sum(each.tokens for each in plan.passes) == tokens
    assert len(layer.plan(4097, 8).passes) == 1


def test_one_pass_of_too_many_pairs_is_refused(backend):
    layer = mf.MoE(**random_layer(backend, slice_tokens=0))
    with pytest.raises(ValueError, match="slice_tokens must be from 1 to 268435455"):
        layer.workspace_size(2**28, 8)
