"""`moefuse bench --block`: whole blocks, their floor, their check and their stored rows."""

import json
import statistics
from dataclasses import replace

import pytest
import torch

import moefuse as mf
from moefuse.bench import _results as results
from moefuse.bench._layer import Bench
from moefuse.bench._limits import Ceilings, count_work
from moefuse.bench._problem import Batch, Problem
from moefuse.bench._timing import Effort
from moefuse.bench._workloads import WORKLOADS, Case, Shared, Workload
from moefuse.cli import _bench, main

ONCE = Effort(0, 0, warm_rounds=0, timed_rounds=1)
SMALL = Workload("small", 256, 128, 8, 2, 8, shared=Shared(128, gate=True))
SHAPE = "--hidden_size 128 --intermediate_size 64 --num_experts 8 --top_k 2"


def block_case(workload, format="bf16", device="cpu", **options):
    return Case(workload, format, str(device), from_logits=True, block=True, **options)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "moefuse.bench._run.measure_ceilings", lambda _: Ceilings(0.05, 1.0, 1.0, 0.0)
    )
    return lambda flags: main(["bench", *f"--device cpu -n 1 {flags}".split()])


@pytest.mark.parametrize("flags", ["--block", "--block --suite"])
def test_the_suite_has_five_blocks(bench, monkeypatch, flags):
    jobs = []
    monkeypatch.setattr("moefuse.cli._cases.choose_device", lambda _: "cuda:0")
    monkeypatch.setattr(_bench, "_measure", lambda args, given, *rest: jobs.extend(given))
    bench(flags)
    assert [
        (job.case.workload.name, job.case.format, job.case.workload.shared) for job in jobs
    ] == [
        ("qwen3-30b", "bf16", None),
        ("qwen3-30b", "nvfp4", None),
        ("qwen3-next", "fp8_block", Shared(512, gate=True)),
        ("deepseek-v3-tp8", "fp8_block", Shared(256)),
        ("kimi-k2-tp8", "mxint4", Shared(256, bf16=True)),
    ]
    assert all(job.tokens == [1, 8, 64, 4096] for job in jobs)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_floor_counts_the_router_and_the_shared_expert(bf16):
    workload = replace(SMALL, shared=Shared(384, bf16, gate=True))
    work = count_work(Batch(Problem(block_case(workload, "fp8_block", act_format="fp8_block")), 1))
    routed, shared, dense, fp8 = 2 * 3 * 256 * 128, 3 * 256 * 384, (8 + 1) * 256, 1 + 4 / 128**2
    assert work.bytes == routed * fp8 + shared * (2 if bf16 else fp8) + 2 * dense + 2 * 2 * 256
    assert work.flops == 2 * (routed + shared + dense)
    microseconds = 2 * (routed / 4 + shared / (1 if bf16 else 4) + dense) / 1e6
    assert work.compute_us(Ceilings(1, 1, 4, 0)) == pytest.approx(microseconds)


@pytest.mark.parametrize("name", ["qwen3-30b", "deepseek-v3-tp8"])
def test_x_alone_leads_four_copies_to_typical_routes(name):
    workload = replace(WORKLOADS[name], hidden=512, intermediate=16, shared=None)
    bench = Bench(block_case(workload))
    assert len({layer.router.weight.data_ptr() for layer in bench.layers}) == 4
    batch = bench.batch(1)
    assert [call.copy for call in batch.calls] == [0, 1, 2, 3] * 2
    if name == "qwen3-30b":  # Groups keep the other router from some of the experts in turn.
        assert torch.cat([call.ids for call in batch.calls]).unique().numel() == 64
    batch = bench.batch(8)
    typical = workload.experts * (1 - (1 - 8 / workload.experts) ** 8)
    assert batch.active_experts == pytest.approx(typical, rel=0.01)
    for call in batch.calls:
        router = bench.layers[call.copy].router
        assert torch.equal(router(router.logits(call.x)).ids.sort()[0], call.ids.sort()[0])
        assert call.x.float().std().item() == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("format", "change"),
    [
        ("bf16", {"shared": None, "experts": 272, "local_experts": 272, "intermediate": 16}),
        ("bf16", {"activation": "relu2", "bias": True, "weight_on_input": True}),
        ("bf16", {"local_experts": 2, "expert_offset": 3}),
        ("fp8_block", {}),
        ("fp8_block", {"shared": Shared(64, bf16=True)}),
        ("fp8_tensor", {}),
        ("nvfp4", {}),
        ("mxint4", {"shared": Shared(64, bf16=True)}),
    ],
    ids=str,
)
def test_the_reference_follows_the_block_and_its_bare_layer(format, change, device, monkeypatch):
    monkeypatch.setattr("moefuse.bench._problem.COLD_BYTES", 1e6)
    bench = Bench(block_case(replace(SMALL, **change), format, device))
    batch = bench.batch(5)
    assert bench.time(batch, ONCE).ok and bench.time(batch, ONCE, bare=True).ok


@pytest.mark.parametrize("fault", ["no gate", "no shared expert", "a shared expert when bare"])
def test_a_wrong_block_gets_no_time(bench, tmp_path, monkeypatch, fault):
    honest = mf.SharedExpert
    if fault == "no gate":
        monkeypatch.setattr(mf, "SharedExpert", lambda gate_weight, **rest: honest(**rest))
    elif fault == "no shared expert":
        monkeypatch.setattr(mf, "SharedExpert", lambda **_: None)
    else:
        monkeypatch.setattr(mf.MoE, "_without_shared", lambda layer: layer)
    flags = "--shared_intermediate_size 32 --shared_gate --tokens 2 --output_path out.json"
    assert bench(f"--block {SHAPE} {flags}") == 1
    (row,) = results.load(tmp_path / "out.json")
    assert (row["status"], row["median_us"], row["layer_us"]) == ("failed", None, None)
    assert ("bare layer" in row["note"]) == ("bare" in fault)


@pytest.mark.parametrize("name", ["out.csv", "out.json"])
def test_blocks_and_layers_share_a_file_and_a_report(bench, tmp_path, capsys, name):
    lines = ["", "--block", "--block --shared_intermediate_size 64 --tp_size 2 --format mxfp4"]
    (tmp_path / "cases").write_text("\n".join(f"{SHAPE} {line}" for line in lines))
    assert bench(f"--testlist cases --tokens 1,3 --output_path {name} --markdown out.md") == 0
    report, rows = capsys.readouterr().out, results.load(tmp_path / name)
    assert [row["schema"] for row in rows] == [1, 1, 2, 2, 2, 2]
    blocks = rows[2:]
    assert all(row["layer_us"] > 0 for row in blocks)
    assert [row["host_us"] is not None for row in blocks] == [True, False] * 2
    assert (blocks[2]["shared_intermediate_size"], blocks[2]["shared_format"]) == (32, "mxfp4")
    one, three = (
        statistics.geometric_mean(row["median_us"] / row["floor_us"] for row in blocks[first::2])
        for first in (0, 1)
    )
    means = f"| Block ÷ floor, geometric mean | {one:.3f} | {three:.3f} |"
    assert means in (tmp_path / "out.md").read_text()
    assert all(title in report for title in ("Bare layer µs", "Host µs", "mxfp4 block"))

    assert bench(f"--results {name} --output_path copy-{name}") == 0
    assert capsys.readouterr().out == report
    assert (tmp_path / f"copy-{name}").read_bytes() == (tmp_path / name).read_bytes()


def test_a_damaged_blocks_row_is_refused(bench, tmp_path):
    bench(f"--block {SHAPE} --tokens 1 --output_path out.json")
    path = tmp_path / "out.json"
    (row,) = json.loads(path.read_text())
    for name, value in (("layer_us", "fast"), ("host_us", -1.0), ("floor_us", 0.0)):
        path.write_text(json.dumps([row | {name: value}]))
        with pytest.raises(ValueError, match=f"row 1 has {name}"):
            results.load(path)
    del row["layer_us"]
    path.write_text(json.dumps([row]))
    with pytest.raises(ValueError, match="does not hold results"):
        results.load(path)


def test_a_config_gives_its_shared_expert(bench, samples, tmp_path):
    path = samples.path("qwen2moe-ct-int4-asym")
    assert bench(f"--block --config {path} --tokens 2 --output_path out.json") == 0
    (row,) = results.load(tmp_path / "out.json")
    assert (row["shared_intermediate_size"], row["shared_gate"]) == (64, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{SHAPE} --shared_intermediate_size 32", "needs --block"),
        (f"--block {SHAPE} --shared_gate", "need --shared_intermediate_size"),
        (f"--block {SHAPE} --quantized_input", "plain x"),
        ("--block --workload nemotron-3-super", "latent"),
    ],
)
def test_flags_that_do_not_fit(bench, capsys, flags, words):
    assert bench(flags) == 2
    assert words in capsys.readouterr().err


def test_transformers_blocks_compute_the_same(bench, tmp_path, device):
    pytest.importorskip("transformers")
    deepseek = "--routing_method deepseek_v3 --n_group 2 --topk_group 1 --use_routing_bias"
    lines = [
        "--format nvfp4",
        "--shared_intermediate_size 128 --shared_gate --format fp8_block",
        f"--shared_intermediate_size 32 --shared_bf16 --format mxint4 {deepseek}",
        "--routing_method llama4 --top_k 1",
    ]
    (tmp_path / "cases").write_text("\n".join(lines))
    flags = f"{SHAPE} --intermediate_size 128 --tokens 3 --device {device} --output_path out.json"
    assert bench(f"--block --testlist cases {flags} --peers transformers-block") == 0
    rows = results.load(tmp_path / "out.json")
    assert [row["status"] for row in rows[4:]] == ["ok", "ok", "ok", "unsupported"], rows[4:]
    assert rows[1]["speedup"] == rows[5]["median_us"] / rows[1]["median_us"]
