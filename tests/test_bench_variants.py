"""`moefuse bench` with adapters or a cache of experts."""

from pathlib import Path

import pytest
import torch

import moefuse as mf
from moefuse.bench import _results as results
from moefuse.bench._compare import over_bare
from moefuse.bench._limits import Ceilings, count_work
from moefuse.bench._problem import Batch, Problem
from moefuse.bench._workloads import Case, Workload
from moefuse.cli import main

SHAPE = "--hidden_size 128 --intermediate_size 128 --num_experts 16 --top_k 2"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the exit status. The rows are in rows.csv."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("moefuse.bench._run.measure_ceilings", lambda _: Ceilings(1.0, 1.0, 1.0, 0))
    monkeypatch.setattr("moefuse.bench._problem.COLD_BYTES", 1e5)
    return lambda flags: main(f"bench {SHAPE} -n 2 --output_path rows.csv {flags}".split())


def test_adapters_are_timed_beside_the_bare_layer(run, device, capsys):
    flags = "--format fp8_block --act_format fp8_block --adapters 3 --adapter_rank 8 --tokens 1,9"
    assert run(f"--device {device} {flags}") == 0
    rows, report = results.load(Path("rows.csv")), capsys.readouterr().out
    assert [(row["schema"], row["adapters"], row["adapter_rank"]) for row in rows] == [
        (3, 3, 8)
    ] * 2
    assert over_bare(rows[0]) == rows[0]["median_us"] / rows[0]["layer_us"]
    assert "-lora3x8" in report and "÷ bare" in report and "Hits" not in report
    assert main(["bench", "--results", "rows.csv"]) == 0
    assert capsys.readouterr().out == report


def test_a_layer_that_drops_its_adapters_gets_no_time(run, monkeypatch):
    monkeypatch.setattr(mf.MoE, "load_adapter", lambda *arguments: None)
    assert run("--device cpu --adapters 2 --tokens 4") == 1
    assert "off the reference" in results.load(Path("rows.csv"))[0]["note"]


def test_the_floor_counts_the_adapters_that_a_call_touches():
    workload = Workload("small", 64, 32, 8, 2, 8)
    plain, adapted = (
        count_work(Batch(Problem(Case(workload, device="cpu", act_format="bf16", **options)), 1))
        for options in ({}, {"adapters": 4, "adapter_rank": 16})
    )
    values = 2 * 16 * (64 + 64 + 32 + 64)
    assert (adapted.flops - plain.flops, adapted.bytes - plain.bytes) == (
        2 * values,
        2 * values + 4,
    )


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("from_logits", [False, True])
def test_routes_that_always_hit_keep_to_the_resident_experts(tokens, from_logits):
    workload = Workload("small", 64, 32, 32, 2, 16, expert_offset=8)
    options = {"resident_experts": 5, "cache_hits": True, "from_logits": from_logits}
    batch = Batch(Problem(Case(workload, device="cpu", **options)), tokens)
    assert torch.cat([call.ids for call in batch.calls]).unique().tolist() == [8, 9, 10, 11, 12]


@pytest.mark.gpu
def test_a_cache_is_timed_with_its_copies(run):
    assert run("--resident-experts 4 --tokens 1,200") == 0
    one, many = results.load(Path("rows.csv"))
    row_bytes = 2 * 3 * 128 * 128
    assert one["copied_bytes"] == pytest.approx(2 * (1 - one["hit_rate"]) * row_bytes, rel=0.01)
    assert (many["hit_rate"], many["copied_bytes"]) == pytest.approx(
        (0.25, 12 * row_bytes), rel=0.01
    )
    least_us = many["layer_us"] + many["copied_bytes"] / many["link_gb_per_sec"] / 1e3
    assert over_bare(many) == pytest.approx(many["median_us"] / least_us)
    assert run("--resident_experts 4 --cache_hits --tokens 1,200") == 0
    rows = results.load(Path("rows.csv"))
    assert [(row["hit_rate"], row["copied_bytes"]) for row in rows] == [(1, 0)] * 2


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--adapter_rank 8", "needs --adapters"),
        ("--adapters 1 --adapter_rank 129", "the limit is 128"),
        ("--adapters 1 --block", "only one of"),
        ("--adapters 1 --peers", "--peers cannot"),
        ("--adapters 1 --format mxfp8 --act_format mxfp8 --quantized_input", "needs plain x"),
        ("--cache_hits", "needs --resident_experts"),
        ("--resident_experts 17", "from 2 to 16"),
        ("--resident_experts 4", "needs a GPU"),
    ],
)
def test_bad_flags_are_refused(run, capsys, flags, text):
    assert run(f"--device cpu {flags}") == 2
    assert text in capsys.readouterr().err
