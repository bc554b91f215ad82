"""Routers against FlashInfer's vectors, a torch model of each method, and known traps."""

import json
import math

import pytest
import torch
from safetensors import safe_open

import moefuse as mf
from moefuse.fuzz._oracle import route
from vector_file import METHODS


def by_id(ids, values):
    ids, order = ids.sort(dim=-1)
    return ids, values.gather(-1, order)


def router_of(config, tensors):
    number = config["routing_method"]
    if number is None:
        return mf.Router("hash", config["top_k"], table=tensors["tid2eid"])
    return mf.Router(
        METHODS[number],
        config["top_k"],
        bias=tensors.get("routing_bias"),
        n_group=config["n_group"],
        topk_group=config["topk_group"],
        scale=config["routed_scaling_factor"],
        renormalize=None if config["norm_topk_prob"] else False,
    )


def test_every_routing_vector(vectors, device):
    paths = sorted((vectors / "flashinfer").glob("routing_*.safetensors"))
    assert len(paths) >= 21
    for path in paths:
        with safe_open(path, "pt") as file:
            config = json.loads(file.metadata()["config"])
            tensors = {name: file.get_tensor(name).to(device) for name in file.offset_keys()}
        router = router_of(config, tensors)
        inputs = tensors["routing_logits"], tensors.get("input_ids")
        # The slots of shared experts have the largest ids. A layer adds them, not its router.
        routed = slice(config["top_k"])
        ids, weights = (v[:, routed] for v in by_id(tensors["topk_ids"], tensors["topk_weights"]))
        for packed, tolerance in (False, 1e-5), (True, 2**-8):
            got_ids, got_weights = by_id(*router(*inputs, packed=packed))
            assert torch.equal(got_ids, ids), path.name
            torch.testing.assert_close(got_weights.float(), weights, rtol=tolerance, atol=0)
        if "topk_packed" in tensors:
            given = mf.Routes(tensors["topk_ids"], tensors["topk_weights"])
            assert torch.equal(given.packed(), tensors["topk_packed"]), path.name
            unpacked = mf.Routes.from_packed(tensors["topk_packed"])
            assert torch.equal(unpacked.ids, given.ids)
            assert torch.equal(unpacked.weights, given.weights.bfloat16())


def spaced(tokens, experts, device, seed=0):
    """Distinct logits, far enough apart that FP32 and FP64 rank them alike."""
    noise = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(seed))
    return ((noise.argsort(-1) / experts - 0.5) * 6).to(device)


def assert_follows_model(router, logits):
    (ids, weights), _ = route(router, logits)
    routes = router(logits)
    assert torch.equal(routes.ids, ids)
    torch.testing.assert_close(routes.weights, weights, rtol=1e-5, atol=0)


@pytest.mark.parametrize("method", METHODS)
def test_any_number_of_experts(method, device):
    sizes = [(1, 1), (7, 7), (32, 32), (60, 6), (160, 10), (384, 22), (1025, 1), (2048, 32)]
    for experts, top_k in sizes:
        router = mf.Router(method, 1 if method == "llama4" else top_k)
        assert_follows_model(router, spaced(37, experts, device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", METHODS)
def test_narrow_logits_are_read_as_such(method, dtype, device):
    router = mf.Router(method, 1 if method == "llama4" else 4)
    assert_follows_model(router, spaced(5, 61, device).to(dtype))


def test_the_best_experts_may_all_share_a_lane(device):
    logits = spaced(3, 1024, device)
    logits[:, 5::32] += 8
    assert_follows_model(mf.Router("renormalize", 32), logits)


@pytest.mark.parametrize(
    ("experts", "groups", "kept", "top_k"),
    [
        (6, 3, 2, 3),
        (60, 5, 2, 24),
        (256, 8, 4, 8),
        (160, 32, 7, 9),
        (2048, 2, 1, 32),
        (64, 4, 4, 6),
    ],
)
def test_groups_of_any_size(experts, groups, kept, top_k, device):
    bias = spaced(1, experts, device, seed=1)[0] / 7
    router = mf.Router("deepseek_v3", top_k, bias=bias, n_group=groups, topk_group=kept, scale=2.5)
    assert_follows_model(router, spaced(19, experts, device))


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("method", ["softmax", "deepseek_v3", "sigmoid", "sqrt_softplus"])
def test_bias_scale_and_renormalize_are_obeyed(method, renormalize, device):
    bias = (spaced(1, 48, device, seed=1)[0] / 20).bfloat16()
    router = mf.Router(method, 5, bias=bias, scale=2.5, renormalize=renormalize)
    assert_follows_model(router, spaced(9, 48, device))


def test_negative_logits_route_like_shifted_ones(device):
    logits = spaced(4, 256, device) * 4 / 3 - 5
    low, high = (mf.Router("softmax", 8)(logits + shift) for shift in (0, 10))
    assert torch.equal(low.ids, high.ids)
    torch.testing.assert_close(low.weights, high.weights, rtol=1e-5, atol=0)


@pytest.mark.parametrize("groups", [1, 4])
def test_ties_go_to_the_lower_id_and_discarded_groups_never_win(groups, device):
    bias = torch.full((32,), -2.0, device=device)
    bias[:8] = -1
    router = mf.Router("deepseek_v3", 2, bias=bias, n_group=groups, topk_group=1)
    assert router(torch.zeros(1, 32, device=device)).ids.tolist() == [[0, 1]]


def test_ties_across_lanes_groups_and_signed_zeros(device):
    logits = torch.zeros(1, 256, device=device)
    logits[0, ::2] = -0.0
    assert mf.Router("topk", 32)(logits).ids.tolist() == [list(range(32))]
    logits[0, [200, 33, 64, 1]] = 1
    assert mf.Router("topk", 5)(logits).ids.tolist() == [[1, 33, 64, 200, 0]]
    grouped = mf.Router("deepseek_v3", 4, n_group=8, topk_group=2)
    assert grouped(logits).ids.tolist() == [[1, 33, 0, 2]]


@pytest.mark.parametrize(
    ("method", "experts", "top_k", "options"),
    [
        ("deepseek_v3", 256, 8, {"n_group": 8, "topk_group": 4}),
        ("deepseek_v3", 96, 32, {"n_group": 3, "topk_group": 1}),
        ("deepseek_v3", 512, 22, {}),
        ("sqrt_softplus", 1000, 6, {}),
        ("topk_sigmoid", 65, 32, {}),
        ("logit_bias_sigmoid", 65, 32, {}),
        ("logit_bias_sigmoid_renorm", 256, 8, {}),
        ("logit_bias_sigmoid_renorm", 256, 8, {"bias": None}),
        ("topk", 130, 4, {}),
        ("renormalize", 512, 10, {}),
        ("softmax", 160, 6, {}),
        ("softmax", 128, 8, {"bias": None}),
        ("softmax", 1000, 8, {"bias": None, "renormalize": True}),
    ],
)
def test_a_token_routes_alike_in_short_and_long_batches(method, experts, top_k, options, device):
    torch.manual_seed(0)
    bias = torch.randn(experts, device=device).round() / 8
    takes_bias = method not in ("topk_sigmoid", "topk", "renormalize")
    router = mf.Router(method, top_k, **{"bias": bias if takes_bias else None, **options})
    logits = torch.randn(300, experts, device=device)
    logits[::2] = logits[::2].round()  # Ties.
    logits[0], logits[1, ::3], logits[2, 5:], logits[3] = 0, math.inf, -math.inf, math.nan
    for short, long in zip(router(logits[:50]), router(logits), strict=True):
        torch.testing.assert_close(short, long[:50], rtol=0, atol=0, equal_nan=True)


def test_bias_affects_only_the_choice(device):
    bias = torch.zeros(32, device=device)
    bias[5], bias[9] = 3, 1
    ids, weights = mf.Router("deepseek_v3", 2, bias=bias)(torch.zeros(1, 32, device=device))
    assert (ids.tolist(), weights.tolist()) == ([[5, 9]], [[0.5, 0.5]])


@pytest.mark.parametrize("experts", [32, 128])
def test_a_bias_may_join_the_logits_for_the_choice(device, experts):
    logits, bias = torch.zeros(1, experts, device=device), torch.zeros(experts, device=device)
    logits[0, 3], logits[0, 7], bias[5] = math.log(9), math.log(3), 2  # 2.2 > 2 > 1.1
    for method, expected in ("sigmoid", [1.8, 1.0]), ("sigmoid_renorm", [1.8 / 1.4, 1 / 1.4]):
        ids, weights = mf.Router(f"logit_bias_{method}", 2, bias=bias, scale=2)(logits)
        assert (ids.tolist(), weights[0].tolist()) == ([[3, 5]], pytest.approx(expected))


def test_a_group_ranks_by_its_best_two(device):
    scores = torch.full((1, 32), 0.05, device=device)
    scores[0, [0, 1, 8, 9]] = torch.tensor([0.9, 0.1, 0.6, 0.6], device=device)
    router = mf.Router("deepseek_v3", 2, n_group=4, topk_group=1)
    assert router(scores.logit()).ids.tolist() == [[8, 9]]


@pytest.mark.parametrize("method", METHODS)
def test_logits_are_never_narrowed(method, device):
    for tokens in 1, 300:
        logits = torch.zeros(tokens, 16, device=device)
        logits[:, 3], logits[:, 7] = 1.0, 1.001
        assert (mf.Router(method, 1)(logits).ids == 7).all()
        assert (mf.Router(method, 1)(logits.bfloat16()).ids == 3).all()


def test_bias_is_never_narrowed(device):
    bias = torch.zeros(16, device=device)
    bias[3], bias[7] = 1.0, 1.001
    router = mf.Router("deepseek_v3", 1, bias=bias, n_group=2, topk_group=1)
    assert router(torch.zeros(1, 16, device=device).bfloat16()).ids.item() == 7


@pytest.mark.parametrize("method", METHODS)
def test_rows_that_are_not_finite_give_distinct_ids(method, device):
    groups = {"n_group": 5, "topk_group": 2} if method == "deepseek_v3" else {}
    router = mf.Router(method, 1 if method == "llama4" else 8, **groups)
    clean = spaced(6, 60, device)
    logits = clean.clone()
    logits[1], logits[2], logits[3, 17], logits[4, ::2] = math.nan, -math.inf, math.inf, math.nan
    routes = router(logits)
    for row in routes.ids.tolist():
        assert len(set(row) & set(range(60))) == router.top_k
    for got, expected in zip(routes, router(clean), strict=True):
        assert torch.equal(got[[0, 5]], expected[[0, 5]])


def test_shapes_strides_and_no_tokens(device):
    router = mf.Router("renormalize", 4)
    logits = spaced(6, 64, device)[:, :60]
    assert_follows_model(router, logits)
    assert_follows_model(router, logits.unflatten(0, (2, 3)))
    assert router(logits[:0]).ids.shape == (0, 4)


def test_hash_routing_repeats_experts_and_scales(device):
    table = torch.tensor([[3, 3], [0, -1]], device=device)
    router = mf.Router("hash", 2, table=table, scale=3)
    ids, weights = router(spaced(2, 4, device), torch.tensor([0, 1], device=device).int())
    assert ids.tolist() == [[3, 3], [0, -1]]
    assert weights.tolist() == [[1.5, 1.5], [3, 0]]


@pytest.mark.parametrize(("word", "expert"), [(2, 0), (-1, 0), (1, 4)])
def test_hash_lookups_out_of_range_reach_no_memory(word, expert, device):
    router = mf.Router("hash", 1, table=torch.tensor([[0], [expert]], device=device))
    inputs = spaced(1, 4, device), torch.tensor([word], device=device)
    if device.type == "cpu":
        with pytest.raises(ValueError, match="an entry of"):
            router(*inputs)
    else:
        assert [part.item() for part in router(*inputs)] == [-1, 0]


@pytest.mark.parametrize(
    ("method", "top_k", "options", "error", "words"),
    [
        ("best", 2, {}, ValueError, "method is 'best'.*sqrt_softplus"),
        (2, 2, {}, TypeError, "method"),
        ("softmax", 0, {}, ValueError, "top_k is 0"),
        ("softmax", 33, {}, ValueError, "top_k is 33"),
        ("softmax", 2**32 + 1, {}, ValueError, "top_k"),
        ("softmax", 2.0, {}, TypeError, "top_k"),
        ("softmax", 17, {}, ValueError, "only 16 experts"),
        ("llama4", 2, {}, ValueError, "llama4"),
        ("softmax", 2, {"n_group": 4, "topk_group": 2}, ValueError, "n_group"),
        ("deepseek_v3", 2, {"n_group": 4}, ValueError, "topk_group is missing"),
        ("deepseek_v3", 2, {"topk_group": 2}, ValueError, "topk_group"),
        ("deepseek_v3", 2, {"n_group": 4, "topk_group": 5}, ValueError, "topk_group is 5"),
        ("deepseek_v3", 2, {"n_group": 3, "topk_group": 1}, ValueError, "n_group is 3"),
        ("deepseek_v3", 5, {"n_group": 4, "topk_group": 1}, ValueError, "top_k is 5"),
        ("deepseek_v3", 2, {"bias": torch.zeros(15)}, ValueError, r"bias has shape \[15\]"),
        ("deepseek_v3", 2, {"bias": torch.zeros(16).int()}, TypeError, "bias has dtype int32"),
        ("deepseek_v3", 2, {"scale": math.nan}, ValueError, "scale"),
        ("topk", 2, {"bias": torch.zeros(16)}, ValueError, "bias was given"),
        ("renormalize", 2, {"renormalize": False}, ValueError, "always renormalises"),
        ("hash", 2, {}, ValueError, "table is missing"),
        ("hash", 2, {"table": torch.zeros(9, 3).int()}, ValueError, "table has shape"),
        ("hash", 2, {"table": torch.zeros(9, 2).int()}, ValueError, "input_ids is missing"),
        ("topk", 2, {"table": torch.zeros(9, 2).int()}, ValueError, "table was given"),
    ],
)
def test_bad_routers_are_refused(method, top_k, options, error, words):
    with pytest.raises(error, match=words):
        mf.Router(method, top_k, **options)(torch.zeros(1, 16))


def test_bad_logits_are_refused(device):
    router = mf.Router("minimax2", 2, bias=torch.zeros(16))
    with pytest.raises(ValueError, match="2049"):
        router.to(device)(torch.zeros(1, 2049, device=device))
    with pytest.raises(TypeError, match="logits"):
        router.to(device)(torch.zeros(1, 16, device=device).int())
    if device.type == "cuda":
        with pytest.raises(ValueError, match="bias is on cpu"):
            router(torch.zeros(1, 16, device=device))


def test_packing_keeps_ids_out_of_range(device):
    kept = [0, 32767, -1, -2, -32768]
    for dtype, beyond in [(torch.int32, []), (torch.int64, [2**32 + 1, -(2**32) - 1])]:
        beyond = [32768, 65535, 65537, -32769, -65535, *beyond]
        ids = torch.tensor([kept + beyond], dtype=dtype, device=device)
        routes = mf.Routes.from_packed(mf.Routes(ids, torch.full_like(ids, -3).float()).packed())
        assert routes.ids.tolist() == [kept + [-32768] * len(beyond)]
        assert (routes.weights == -3).all()


@pytest.mark.parametrize(
    ("ids", "weights", "error", "text"),
    [
        (torch.ones(3, 2), torch.ones(3, 2), TypeError, "ids has dtype torch.float32"),
        (torch.ones(3, 2).int(), torch.ones(3, 2).int(), TypeError, "weights has dtype torch.int"),
        (torch.ones(3, 2).int(), torch.ones(3, 1), ValueError, r"weights has shape \[3, 1\]"),
        (torch.ones(3, 2).int(), torch.ones(3, 2, device="meta"), ValueError, "is on meta"),
    ],
)
def test_packing_refuses_what_a_layer_would(ids, weights, error, text):
    with pytest.raises(error, match=text):
        mf.Routes(ids, weights).packed()


@pytest.mark.parametrize("packed", [False, True])
def test_logits_may_have_any_number_of_dimensions(device, packed):
    table = torch.tensor([[0, 1], [3, 2], [1, 3]], dtype=torch.int32, device=device)
    logits, words = torch.randn(6, 4, device=device), torch.arange(6, device=device) % 3
    leading = (1, 2, 1, 3)
    hashed = mf.Router("hash", 2, table=table)
    for router, given in [(mf.Router("softmax", 2), []), (hashed, [words])]:
        flat = router(logits, *given, packed=packed)
        nested = router(logits.view(*leading, 4), *(w.view(leading) for w in given), packed=packed)
        for got, expected in zip(nested, flat, strict=True):
            assert torch.equal(got, expected.view(*leading, 2))
    with pytest.raises(ValueError, match=r"input_ids has shape \[1, 3, 1, 2\]"):
        hashed(logits.view(*leading, 4), words.view(1, 3, 1, 2))


def test_logits_on_meta_are_refused():
    with pytest.raises(ValueError, match="logits is on meta"):
        mf.Router("softmax", 2)(torch.ones(3, 4, device="meta"))
