"""Experts in host memory: a cached layer gives a resident one's bits, whatever its cache holds."""

import threading

import pytest
import torch

import moefuse as mf
from layers import (
    PAIRS,
    SOME_PAIRS,
    Captured,
    random_input,
    random_layer,
    run_poisoned,
    same_bits,
    select_experts,
    weights_of,
)
from moefuse.fuzz._layers import map_weights, random_arguments

some_pairs = pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
CPU = torch.device("cpu")


def twins(backend, *pair, resident=4, experts=12, **options):
    """The layer with all its experts on the GPU, and the same from host memory."""
    arguments = random_layer(backend, *pair, experts=experts, **options)
    on_host = map_weights(arguments, torch.Tensor.cpu)
    return mf.MoE(**arguments), mf.MoE(**on_host, device="cuda", resident_experts=resident)


def assert_alike(whole, cached, token_counts=(1, 2, 1, 3, 8, 40, 1, 300, 2), top_k=2):
    for seed, tokens in enumerate(token_counts):
        x, routes = random_input(whole, tokens, top_k, seed)
        assert same_bits(run_poisoned(cached, x, routes), whole(x, routes)), (seed, tokens)


def visit(layer, *ids):
    """Runs a token for each list of experts, and returns the hits and misses."""
    before = layer.cache_stats()
    chosen = torch.tensor(ids, dtype=torch.int32, device=layer.device)
    x = torch.ones(len(ids), layer.hidden_size, dtype=torch.bfloat16, device=layer.device)
    layer(x, mf.Routes(chosen, torch.ones_like(chosen, dtype=torch.float32)))
    after = layer.cache_stats()
    assert after.bytes_copied == after.misses * after.row_bytes
    return after.hits - before.hits, after.misses - before.misses


@pytest.mark.parametrize("pair", [*PAIRS, ("mxfp4", "adaptive")], ids="-".join)
def test_every_format(gpu_backend, pair):
    limits = mf.Activation("swiglu", limit=[0.5 + row / 4 for row in range(12)])
    assert_alike(*twins(gpu_backend, *pair, bias=True, activation=limits))


@pytest.mark.sanitize
@pytest.mark.parametrize("pair", SOME_PAIRS[1:3], ids="-".join)
def test_hits_misses_and_streaming(gpu_backend, pair):
    assert_alike(*twins(gpu_backend, *pair, experts=6, bias=True), (1, 1, 2, 5, 40, 1))


@some_pairs
@pytest.mark.parametrize(
    "options",
    [
        {"shared_experts": 2},
        {"num_experts": 30, "expert_offset": 17},
        {"expert_map": [-1, *range(11, -1, -1), -1]},
        {"weight_on_input": True, "paired": True},
        {"batch_invariant": True, "slice_tokens": 32},
        {"resident": 2},
        {"resident": 12},
        {"experts": 300, "resident": 70},
    ],
    ids=lambda options: "-".join(options),
)
def test_every_kind_of_layer(gpu_backend, pair, options):
    whole, cached = twins(gpu_backend, *pair, **options)
    assert_alike(whole, cached)
    assert_alike(whole, cached, (1, 5), top_k=6)


@some_pairs
def test_every_tactic_and_form_of_routes(gpu_backend, pair):
    whole, cached = twins(gpu_backend, *pair)
    for tokens in (1, 2, 150):
        x, routes = random_input(whole, tokens)
        routes.ids[0, 0] = -1
        for tactic in whole.tactics(tokens, 2):
            whole.force_tactic(tactic)
            cached.force_tactic(tactic)
            wide = mf.Routes(routes.ids.long(), routes.weights)
            for form in (wide, mf.Routes.from_packed(routes.packed())):
                assert same_bits(run_poisoned(cached, x, form), whole(x, form)), tactic
            parts, expected = (layer(x, routes, finalize=False) for layer in (cached, whole))
            assert same_bits(parts[0][1:], expected[0][1:])


@pytest.mark.gpu
def test_a_tall_w1_whose_input_is_sorted_in_a_resident_layer(hopper):
    whole, cached = twins(hopper, "mxfp4", "bf16", experts=6, resident=2, intermediate=2560)
    assert_alike(whole, cached, (400,))


@some_pairs
@pytest.mark.parametrize("tokens", [1, 2, 6, 9, 200])
def test_a_whole_block_in_a_graph_follows_any_routing(gpu_backend, pair, tokens):
    alone = select_experts(random_arguments(CPU, "bf16", "bf16", experts=1, hidden=256), 0)
    router = mf.Router("renormalize", 2, weight=torch.randn(12, 256).bfloat16())
    shared = mf.SharedExpert(**alone, gate_weight=torch.randn(1, 256).bfloat16())
    parts = {"router": router, "shared": shared, "backend": gpu_backend.name, "device": "cuda"}
    arguments = random_arguments(CPU, *pair, experts=12, hidden=256) | parts
    whole, cached = mf.MoE(**arguments), mf.MoE(**arguments, resident_experts=4)
    x, _ = random_input(whole, tokens)
    graph = Captured(lambda: cached(x))
    for seed in range(8):
        x.copy_(random_input(whole, tokens, seed=seed)[0])
        assert same_bits(graph.replay(), whole(x)), seed
        assert same_bits(cached(x), whole(x)), seed


def test_an_expert_is_copied_once_and_a_prompt_leaves_the_busy_ones(gpu_backend):
    _, layer = twins(gpu_backend, "bf16", "bf16", experts=64, resident=16)
    assert visit(layer, [0, 1], [1, 2]) == (0, 3)
    assert visit(layer, [2, 3]) == (1, 1)
    assert visit(layer, *[[expert % 64] for expert in range(640)]) == (4, 60)
    assert visit(layer, [0, 1], [2, 3]) == (4, 0)


def test_a_few_tokens_read_what_does_not_fit_in_place_and_displace_no_busy_expert(gpu_backend):
    _, layer = twins(gpu_backend, "bf16", "bf16", experts=64, resident=4)
    for _ in range(2):
        visit(layer, [0, 1, 2, 3])
    assert visit(layer, [0, 9, 10], [11, 12, 13]) == (1, 5)
    assert visit(layer, [0, 1, 2, 3]) == (4, 0)


@pytest.mark.parametrize("captured", [False, True])
def test_streams_that_share_a_layer_take_turns(gpu_backend, captured):
    whole, cached = twins(gpu_backend, "bf16", "bf16", hidden=1024, intermediate=512)
    inputs = [random_input(whole, tokens, seed=seed) for seed, tokens in enumerate((1, 2, 7, 30))]
    calls = [lambda each=each: cached(*each) for each in inputs]
    if captured:
        calls = [Captured(call).replay for call in calls]
    results = [[] for _ in calls]

    def work(call, outputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            outputs.extend(call().clone() for _ in range(40))

    torch.cuda.synchronize()
    threads = [threading.Thread(target=work, args=job) for job in zip(calls, results, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    for each, outputs in zip(inputs, results, strict=True):
        expected = whole(*each)
        assert len(outputs) == 40 and all(same_bits(output, expected) for output in outputs)


@some_pairs
def test_new_weights_replace_the_cached_ones_and_come_back_out(gpu_backend, pair):
    whole, cached = twins(gpu_backend, *pair, bias=True)
    x, routes = random_input(whole, 2)
    graph = Captured(lambda: cached(x, routes))
    before = graph.replay().clone()
    fresh = random_layer(gpu_backend, *pair, experts=12, bias=True, seed=9)
    whole.load_weights(**weights_of(fresh))
    cached.load_weights(**weights_of(map_weights(fresh, torch.Tensor.cpu)))
    assert same_bits(graph.replay(), whole(x, routes)) and not same_bits(graph.out, before)
    row = int(routes.ids[0, 0])
    expert = cached.unpack_expert((row + 1) % 12)
    cached.pack_expert(row, **expert)
    whole.pack_expert(row, **whole.unpack_expert((row + 1) % 12))
    assert same_bits(graph.replay(), whole(x, routes))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "mxfp4"])
def test_the_gpu_never_holds_many_more_than_the_resident_rows(format):
    arguments = random_arguments(CPU, format, "bf16", experts=32, hidden=512, intermediate=512)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    layer = mf.MoE(**arguments, device="cuda", resident_experts=4)
    row = layer.cache_stats().row_bytes
    assert layer.resident_experts == 4
    assert row < 1.01 * (arguments["w1"].nbytes + arguments["w2"].nbytes) / 32
    assert 4 * row <= torch.cuda.memory_allocated() - before < 4.2 * row
    assert torch.cuda.max_memory_allocated() - before < 8 * row


@pytest.mark.gpu
def test_what_a_cache_cannot_do_is_refused_and_the_layer_still_works(hopper):
    arguments = random_arguments(CPU, "bf16", "bf16", experts=12) | {"device": "cuda"}
    with pytest.raises(ValueError, match=r"resident_experts is 3; it must be from 4 .* to 12"):
        mf.MoE(**arguments, router=mf.Router("renormalize", 4), resident_experts=3)
    for count in (-1, 0, 1, 13):
        with pytest.raises(ValueError, match=f"resident_experts is {count}"):
            mf.MoE(**arguments, resident_experts=count)
    huge = random_arguments(
        hopper.device, "bf16", "bf16", experts=1, hidden=8192, intermediate=16384
    )
    with pytest.raises(ValueError, match=r"need 3298\.\d+ GB of pinned host memory, but .* GB"):
        mf.MoE(**huge, capacity=4096, resident_experts=2)
    with pytest.raises(ValueError, match=r"w1 has shape \[12, "):
        mf.MoE(**arguments | {"w2": arguments["w2"][:11]}, resident_experts=4)

    whole, cached = twins(hopper, "bf16", "bf16")
    x = torch.zeros(12, 1, cached.hidden_size, dtype=torch.bfloat16, device="cuda")
    counts = torch.ones(12, dtype=torch.int32, device="cuda")
    for action in (
        cached.expert_tensors,
        lambda: cached.bind(whole.expert_tensors()),
        lambda: cached.tune([1]),
        lambda: cached.batched(x, counts),
    ):
        with pytest.raises(NotImplementedError, match="resident_experts"):
            action()
    assert_alike(whole, cached)


def test_a_layer_on_the_cpu_has_no_cache():
    arguments = random_arguments(CPU, "bf16", "bf16")
    with pytest.raises(ValueError, match="resident_experts is given, but the layer is on the CPU"):
        mf.MoE(**arguments, resident_experts=2)
    layer = mf.MoE(**arguments, device="cpu")
    assert layer.resident_experts is None
    with pytest.raises(ValueError, match="no cache"):
        layer.cache_stats()
