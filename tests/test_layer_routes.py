"""Expert ids, padding rows, expert parallelism, and the options that are easily dropped."""

import math

import pytest
import torch

import moefuse as mf
from layers import (
    PAIRS,
    SOME_PAIRS,
    Captured,
    Random,
    check_every_tactic,
    check_layer,
    random_input,
    random_layer,
    run_poisoned,
    same_bits,
    select_experts,
    weights_of,
)
from oracle import Expected


def test_no_tokens(backend):
    layer = mf.MoE(**random_layer(backend, experts=60, hidden=32, router=mf.Router("softmax", 4)))
    x, routes = random_input(layer, 0, 4)
    for routing in (routes, x.new_empty(0, 60)):
        assert layer(x, routing).shape == (0, 32)
        assert layer(x, routing, finalize=False).outputs.shape == (0, 32)
    assert layer.workspace_size(0) == 0
    assert layer.plan(0).passes == ()
    assert layer(*random_input(layer, 1)).isfinite().all()


def test_no_tokens_launch_nothing(gpu_backend):
    layer = mf.MoE(**random_layer(gpu_backend, experts=60, router=mf.Router("softmax", 4)))
    x, routes = random_input(layer, 0, 4)
    logits = x.new_empty(0, 60)
    with pytest.warns(UserWarning, match="Graph is empty"):
        Captured(lambda: [layer(x, logits), layer(x, routes)][0])
    torch.cuda.synchronize()


def test_experts_without_tokens_are_never_multiplied(backend):
    arguments = random_layer(backend, experts=5, bias=True)
    for weights in weights_of(arguments).values():
        weights[[0, 2, 4]] = math.nan  # Where -1 would lead if it were clamped or wrapped.
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 40)
    routes.ids[:] = torch.tensor([1, 3])
    routes.ids[::3, 0] = routes.ids[::2, 1] = -1
    check_every_tactic(layer, arguments, x, routes)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
@pytest.mark.parametrize("tokens", [8, 200])
def test_garbage_rows_do_not_reach_their_neighbours(backend, pair, tokens):
    layer = mf.MoE(**random_layer(backend, *pair, bias=True))
    x, routes = random_input(layer, tokens)
    for ids_are_valid in (True, False):
        if not ids_are_valid:
            routes.ids[-3:] = -1
        x[-3:] = 0
        clean = layer(x, routes)
        x[-3], x[-2], x[-1] = math.nan, math.inf, 1e30
        got = run_poisoned(layer, x, routes)
        assert same_bits(got[:-3], clean[:-3])
        assert got[-3].isnan().all() if ids_are_valid else not got[-3:].any()


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_empty_slots_are_skipped_and_ids_out_of_range_reach_nothing(
    backend, id_dtype, weight_dtype
):
    arguments = random_layer(backend, bias=True)
    layer = mf.MoE(**arguments)
    x, _ = random_input(layer, 2)
    ids = torch.tensor([[3, -1, 0, -1]] * 2, dtype=id_dtype, device=backend.device)
    weights = torch.where(ids < 0, math.nan, 0.75).to(weight_dtype)
    routes = mf.Routes(ids, weights)
    expected = Expected(arguments, x, routes)
    expected.check(run_poisoned(layer, x, routes))
    for bad in [4, -2, 2**32 if id_dtype == torch.int64 else 2**31 - 1]:
        ids[1, 1] = bad
        if backend.device.type == "cpu":
            with pytest.raises(ValueError, match=f"routes.ids holds {bad} .* from -1 to 3"):
                layer(x, routes)
        else:
            expected.check(run_poisoned(layer, x, routes))


def test_an_expert_named_twice_counts_twice(backend):
    arguments = random_layer(backend, experts=144, hidden=64, intermediate=32)
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, 9, 6)
    routes.ids[4, 1] = routes.ids[4, 5]
    check_every_tactic(layer, arguments, x, routes)
    routes.ids[:] = 143  # The expert has more rows than there are tokens.
    check_every_tactic(layer, arguments, x, routes)


@pytest.mark.parametrize("by", ["offset", "map"])
def test_ranks_sum_to_the_whole(backend, by):
    whole = random_layer(backend, "mxfp4", experts=64, hidden=64, intermediate=32, bias=True)
    ranks = []
    for first in (0, 32):
        owned = list(range(first, first + 32))
        if by == "map":
            owned.reverse()
            place = {"expert_map": [owned.index(id) if id in owned else -1 for id in range(64)]}
        else:
            place = {"num_experts": 64, "expert_offset": first}
        ranks.append(mf.MoE(**select_experts(whole, owned), **place))
    x, routes = random_input(ranks[0], 21, 4)
    routes.ids[:, 0] %= 32
    for foreign_tokens in (5, 21):
        routes.ids[:foreign_tokens] %= 32
        low, high = (run_poisoned(rank, x.float(), routes) for rank in ranks)
        assert not high[:foreign_tokens].any()
        Expected(whole, x, routes).check(low + high)


def constant_layer(backend, gate, up, order="gate_first", **options):
    """One expert, for which x = 1 gives these gate and up values, and whose W2 is the identity."""
    eye = torch.eye(16, dtype=torch.bfloat16, device=backend.device)
    halves = [up * eye, gate * eye] if order == "up_first" else [gate * eye, up * eye]
    w1 = torch.stack(halves, 1 if order == "interleaved" else 0).view(1, 32, 16)
    return mf.MoE(w1, eye[None], gate_up=order, backend=backend.name, **options)


def value_at_one(layer, weight=1.0):
    ones = torch.ones(1, 16, device=layer.device)
    ids = torch.zeros(1, 1, dtype=torch.int32, device=layer.device)
    return layer(ones, mf.Routes(ids, weight * ones[:, :1])).unique().item()


def silu(value):
    return value / (1 + math.exp(-value))


@pytest.mark.parametrize(
    ("constants", "gate", "up", "expected"),
    [
        ({"limit": 10}, 20, -20, -99.995),
        ({"alpha": 1.702, "beta": 1, "limit": 7}, 20, 20, 56.0),
        ({"limit": 2}, -4, 1, silu(-4)),
        ({}, 20, 20, 400.0),
    ],
)
def test_clamps(backend, constants, gate, up, expected):
    layer = constant_layer(backend, gate, up, activation=mf.Activation("swiglu", **constants))
    assert value_at_one(layer) == pytest.approx(expected, rel=2**-8)


@pytest.mark.parametrize("order", ["gate_first", "up_first", "interleaved"])
def test_gate_and_up_are_not_swapped(backend, order):
    assert value_at_one(constant_layer(backend, 2, -1, order)) == pytest.approx(-1.762, rel=2**-8)


def test_weight_on_input_is_applied_once(backend):
    layer = constant_layer(backend, 2, -1, weight_on_input=True)
    assert value_at_one(layer, 0.25) == pytest.approx(silu(0.5) * -0.25, rel=2**-8)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_every_option_at_once(backend, pair):
    activation = mf.Activation("swiglu", [1, 1.7, 0.5], torch.tensor([0, 1, -1]), (0.5, 7, 1))
    arguments = random_layer(
        backend,
        *pair,
        experts=3,
        bias=True,
        activation=activation,
        weight_on_input=True,
        shared_experts=1,
        expert_map=torch.tensor([-1, 1, -1, 0]),
    )
    layer = mf.MoE(**arguments)
    for tokens in [3, 70]:
        check_every_tactic(layer, arguments, *random_input(layer, tokens))


@pytest.mark.parametrize(
    "activation",
    [
        mf.Activation("situ", 4, 25),
        mf.Activation("situ", limit=1),
        mf.Activation("swiglu_step", limit=0.5),
        mf.Activation("powlu"),
        mf.Activation("powlu", alpha=1.5, limit=0.5),
        mf.Activation("clamped_relu2"),
        mf.Activation("clamped_relu2", limit=2),
    ],
    ids=["situ", "situ-clamped", "swiglu_step", "powlu", "powlu-clamped", "relu2-0.5", "relu2-2"],
)
def test_constants_of_the_other_activations(backend, activation):
    check_layer(random_layer(backend, activation=activation))


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_routed_scale_leaves_shared_experts_alone(backend, renormalize):
    router = mf.Router("deepseek_v3", 2, scale=2.5, renormalize=renormalize)
    arguments = random_layer(backend, experts=7, shared_experts=2, router=router)
    layer = mf.MoE(**arguments)
    x, _ = random_input(layer, 8)
    logits = Random(backend.device, 2).normal(8, 5)
    weights, ids = logits.sigmoid().topk(2)
    weights = 2.5 * weights / (weights.sum(1, keepdim=True) if renormalize else 1)
    assert torch.equal(router(logits).ids, ids.int())
    Expected(arguments, x, mf.Routes(ids, weights)).check(run_poisoned(layer, x, logits))


def test_hash_routing_advances_with_the_slice(backend):
    table = Random(backend.device, 2).integers(0, 4, 50, 2, dtype=torch.int32)
    router = mf.Router("hash", 2, table=table)
    arguments = random_layer(backend, router=router, slice_tokens=4)
    layer = mf.MoE(**arguments)
    x, _ = random_input(layer, 11)
    logits = Random(backend.device, 3).normal(11, 4)
    input_ids = torch.arange(11, device=backend.device) * 4
    expected = Expected(arguments, x, router(logits, input_ids))
    expected.check(layer(x, logits, input_ids=input_ids))
    with pytest.raises(ValueError, match="input_ids is missing"):
        layer(x, logits)
    if backend.device.type == "cpu":
        with pytest.raises(ValueError, match=r"input_ids holds 50 .* from 0 to 49"):
            layer(x, logits, input_ids=input_ids + 10)


@pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("tokens", [5, 150])
def test_the_last_sum_can_be_left_to_the_caller(backend, pair, weight_on_input, tokens):
    router = mf.Router("softmax", 3)
    arguments = random_layer(
        backend,
        *pair,
        bias=True,
        router=router,
        num_experts=8,
        expert_offset=2,
        shared_experts=1,
        weight_on_input=weight_on_input,
        slice_tokens=100,
    )
    layer = mf.MoE(**arguments)
    x, _ = random_input(layer, tokens)
    logits = Random(backend.device, 2).normal(tokens, 8)
    routes = router(logits)
    expected = Expected(arguments, x, routes)
    for routing in (logits, routes):
        out = x.new_full((4 * tokens, layer.hidden_size), math.nan)
        outputs, weights, rows = layer(x, routing, out=out, finalize=False)
        rows = rows.view(tokens, 4).long()
        assert torch.equal(rows[:, :3] >= 0, (routes.ids >= 2) & (routes.ids < 5))
        terms = weights[..., None] * outputs[rows]
        expected.check(torch.where(rows[..., None] >= 0, terms, 0).sum(1))
