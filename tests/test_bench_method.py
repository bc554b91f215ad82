"""What makes a time worth reporting: typical routings, honest accounting, a check that can fail."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

import moefuse as mf
from layers import fewest_large
from moefuse.bench import _routings as routings
from moefuse.bench._flashinfer import ACTIVATION_TYPES
from moefuse.bench._layer import Bench
from moefuse.bench._limits import Ceilings, Work, count_work
from moefuse.bench._problem import Batch, Problem
from moefuse.bench._timing import Effort
from moefuse.bench._workloads import (
    SUITE_TOKENS,
    SUITE_WORKLOADS,
    USUAL_FORMATS,
    WORKLOADS,
    Case,
    Workload,
)

ONCE = Effort(0, 0, warm_rounds=0, timed_rounds=1)
SMALL = Workload("small", hidden=256, intermediate=128, experts=8, top_k=2, local_experts=8)
PAIRS = [
    ("bf16", "bf16"), ("fp8_tensor", "fp8_tensor"), ("fp8_channel", "fp8_token"),
    ("fp8_block", "fp8_block"), ("mxfp8", "mxfp8"), ("nvfp4", "nvfp4"), ("nvfp4", "bf16"),
    ("mxfp4", "mxfp8"), ("mxfp4", "mxfp4"), ("mxint4", "bf16"), ("int4", "bf16"),
]  # fmt: skip


def batch_of(workload, tokens, format="bf16", active_experts=None, **options):
    case = Case(workload, format, "cpu", **{"act_format": "bf16"} | options)
    return Batch(Problem(case), tokens, active_experts)


def narrow(name):
    """A suite workload's routing, with next to no weights."""
    return replace(WORKLOADS[name], hidden=32, intermediate=32)


def test_the_suite_has_66_cells():
    assert sum(len(USUAL_FORMATS[name]) for name in SUITE_WORKLOADS) * len(SUITE_TOKENS) == 66


@pytest.mark.parametrize(
    ("format", "activation", "matrices", "bytes_per_weight"),
    [
        ("mxfp4", "swiglu", 3, 0.5 + 1 / 32),
        ("mxint4", "swiglu", 3, 0.5 + 2 / 32),
        ("mxfp4", "relu2", 2, 0.5 + 1 / 32),
        ("fp8_block", "relu2", 2, 1 + 4 / 128**2),
    ],
)
def test_one_token_counts_only_its_experts(format, activation, matrices, bytes_per_weight):
    workload = Workload("w", 128, 128, 256, 8, 256, activation=activation)
    work = count_work(batch_of(workload, 1, format))
    x_and_y, routes = 2 * 128 * 2, 8 * (4 + 4)
    assert work.bytes == 8 * matrices * 128 * 128 * bytes_per_weight + x_and_y + routes
    assert work.flops == 2 * 8 * matrices * 128 * 128


def test_a_rank_counts_only_local_work():
    workload = Workload("w", 64, 32, 256, 8, local_experts=32, expert_offset=64)
    batch = batch_of(workload, 16)
    local = [[e for e in call.ids.flatten().tolist() if 64 <= e < 96] for call in batch.calls]
    pairs = sum(map(len, local)) / len(local)
    active = sum(len(set(ids)) for ids in local) / len(local)
    work = count_work(batch)
    assert 0 < pairs < 16 * 8 / 4
    assert work.flops == 2 * pairs * 3 * 64 * 32
    assert work.bytes == active * 3 * 64 * 32 * 2 + 16 * (2 * 64 * 2 + 8 * 8)
    assert work.intermediate_bytes == 2 * pairs * (32 + 64) * 2


def test_floor_and_bound_take_the_slower_resource():
    ceilings = Ceilings(read_tb_per_sec=2, bf16_tflops=100, fp8_tflops=200, launch_us=4)
    work = Work(flops=3e9, bytes=40e6, intermediate_bytes=10e6, fp8=False)
    assert (work.floor_us(ceilings), work.bound_us(ceilings)) == (30, 34)
    work = replace(work, fp8=True)
    assert (work.floor_us(ceilings), work.bound_us(ceilings)) == (20, 29)


@pytest.mark.parametrize(
    ("name", "tokens", "given", "wanted"),
    [
        ("qwen3-30b", 8, None, 128 * (1 - (15 / 16) ** 8)),
        ("deepseek-v3-ep8", 1, None, 1),
        ("deepseek-v3-tp8", 64, None, 256 * (1 - (31 / 32) ** 64)),
        ("mixtral-8x7b", 8, 7.62, 7.62),
    ],
)
def test_routings_touch_the_wanted_number_of_experts(name, tokens, given, wanted):
    batch = batch_of(narrow(name), tokens, active_experts=given)
    local = WORKLOADS[name].local_experts
    touched = [len({e for e in call.ids.flatten().tolist() if e < local}) for call in batch.calls]
    assert batch.active_experts == sum(touched) / len(touched) == pytest.approx(wanted, rel=0.01)


def test_calls_of_one_token_share_no_expert():
    ids = torch.cat([call.ids for call in batch_of(narrow("qwen3-30b"), 1).calls])
    assert ids.unique().numel() == ids.numel() == 64


@pytest.mark.parametrize("name", ["qwen3-30b", "nemotron-3-super"])
def test_skewed_routing_gives_half_the_rows_to_a_tenth_of_the_experts(name):
    workload = narrow(name)
    for call in batch_of(workload, 1024, distribution="skewed").calls:
        load = call.ids.flatten().bincount().sort(descending=True).values
        share = load[: round(workload.experts / 10)].sum() / load.sum()
        assert share == pytest.approx(0.5, abs=0.03)
    expected = routings.expected_active_experts(workload, 8, "skewed")
    assert expected < 0.9 * routings.expected_active_experts(workload, 8, "uniform")
    assert batch_of(workload, 8, distribution="skewed").active_experts == pytest.approx(
        expected, rel=0.01
    )


@pytest.mark.parametrize(("format", "act_format"), PAIRS)
def test_the_reference_follows_every_format(format, act_format, device, monkeypatch):
    monkeypatch.setattr("moefuse.bench._problem.COLD_BYTES", 1e6)
    bench = Bench(Case(SMALL, format, str(device), act_format))
    result = bench.time(bench.batch(5), ONCE)
    assert result.ok and result.median_us > 0
    assert result.cuda_graph == (device.type == "cuda")
    if device.type == "cpu":
        # Far closer than activations in another format would be.
        assert result.error < (0.01 if act_format == "bf16" else 0.02)


def test_an_adaptive_layers_short_last_pass_is_checked_and_counted_in_bf16(monkeypatch):
    case = Case(SMALL, "nvfp4", "cpu", "adaptive")
    large = fewest_large(Bench(case).layer)
    monkeypatch.setattr(mf, "MoE", partial(mf.MoE, slice_tokens=large))
    bench = Bench(case)
    batch = bench.batch(large + large // 2)
    assert bench.time(batch, ONCE).error < 0.02
    work = count_work(batch)
    assert work.fp8 and work.bf16_flops == pytest.approx(work.flops / 3, rel=0.02)


@pytest.mark.parametrize(
    "change",
    [{"activation": name} for name in ACTIVATION_TYPES]
    + [
        {"alpha": 1.702, "beta": 1.0, "limit": 0.5, "bias": True},
        {"weight_on_input": True, "bias": True},
        {"local_experts": 2, "expert_offset": 3},
    ],
    ids=str,
)
def test_the_reference_follows_every_option(change):
    bench = Bench(Case(replace(SMALL, **change), device="cpu"))
    assert bench.time(bench.batch(5), ONCE).ok


@pytest.mark.parametrize("fault", ["scaled", "unwritten", "stray"])
def test_the_check_notices_a_wrong_row(fault, monkeypatch):
    bench = Bench(Case(replace(SMALL, local_experts=2), device="cpu"))
    batch = bench.batch(64)
    honest, calls = mf.MoE.__call__, []

    def faulty(layer, x, routes, *, out, workspace, adapter_ids):
        result = honest(layer, x, routes)
        has_work = (routes.ids < 2).any(1)
        calls.append(x)
        if fault == "scaled":
            result *= 1.02
        elif fault == "stray":
            result[~has_work] = 1e-6
        elif len(calls) > len(batch.calls):
            # Right in the first round, so only a poisoned output can show it.
            result[1] = out[1]
        return out.copy_(result)

    monkeypatch.setattr(mf.MoE, "__call__", faulty)
    result = bench.time(batch, ONCE)
    assert not result.ok
    assert result.error == (pytest.approx(0.02, abs=0.002) if fault == "scaled" else math.inf)


def test_quantized_input_needs_narrow_activations():
    with pytest.raises(ValueError, match="x cannot be quantised"):
        Bench(Case(SMALL, "fp8_block", "cpu", quantized_input=True))
