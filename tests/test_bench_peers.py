"""A peer's time counts only if it is right, and nothing that a peer does ends the run."""

from types import SimpleNamespace

import pytest

from moefuse.bench import _results as results
from moefuse.bench._peers import PEERS, PeerInfo, pool
from moefuse.bench._problem import Batch, Problem
from moefuse.bench._timing import Effort
from moefuse.bench._workloads import Case, Workload
from moefuse.cli import main

BF16 = (("bf16", "bf16"),)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives our rows and the peer's, for layers with these values of top_k."""
    monkeypatch.setitem(PEERS, "fake", PeerInfo("bench_peer", "torch", "cpu", BF16))
    monkeypatch.setitem(PEERS, "absent", PeerInfo("bench_peer", "no-such-peer", "cpu", BF16))

    def run(peer, top_ks, flags=""):
        shape = "--hidden_size 32 --intermediate_size 32 --num_experts 8 --tokens 2"
        (tmp_path / "cases").write_text("\n".join(f"--top_k {top_k}" for top_k in top_ks))
        files = ["--testlist", str(tmp_path / "cases"), "--output_path", str(tmp_path / "out.json")]
        assert (
            main(["bench", *files, *f"{shape} --device cpu -n 1 --peers {peer} {flags}".split()])
            == 0
        )
        rows = results.load(tmp_path / "out.json")
        return rows[: len(rows) // 2], rows[len(rows) // 2 :]

    return run


def test_only_a_correct_setting_counts_and_failures_are_named(run, capsys):
    ours, (best, wrong, crashed, broken) = run("fake", [1, 2, 3, 4])
    assert (best["status"], best["setting"]) == ("ok", "honest")
    assert "wrong: off the reference" in best["note"] and "ZeroDivisionError" in best["note"]
    assert ours[0]["speedup"] == best["median_us"] / ours[0]["median_us"]
    assert (crashed["setting"], ours[2]["best_peer"]) == ("honest", "fake")
    assert "crashes: its process died with status 3" in crashed["note"]
    for row, our_row in ((wrong, ours[1]), (broken, ours[3])):
        assert (row["status"], row["median_us"], our_row["speedup"]) == ("failed", None, None)
    assert "built for another torch" in capsys.readouterr().out


def test_a_peer_that_hangs_is_given_up(run, monkeypatch):
    receive = pool._Worker._receive

    def impatient_once_running(worker):
        message = receive(worker)
        monkeypatch.setattr(pool, "STEP_SECONDS", 0.2 if isinstance(message, pool.Trying) else 120)
        return message

    monkeypatch.setattr(pool._Worker, "_receive", impatient_once_running)
    _, (row,) = run("fake", [5])
    assert row["status"] == "failed" and "hangs: no answer" in row["note"]


def test_a_missing_peer_is_named_and_never_estimated(run, capsys):
    ours, theirs = run("absent", [1], "--format bf16,mxfp4")
    assert [(row["status"], row["median_us"]) for row in theirs] == [
        ("missing", None),
        ("unsupported", None),
    ]
    assert ours[0]["speedup"] is None
    assert "absent missing: no-such-peer is not installed" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 600])
def test_the_steps_around_a_peers_gemms_make_the_layer(tokens):
    from moefuse.bench._peers.torch_grouped import Peer

    workload = Workload("w", 256, 128, experts=12, top_k=4, local_experts=5, expert_offset=2)
    batch = Batch(Problem(Case(workload, "bf16", "cuda", "bf16")), tokens)
    forward = Peer(batch.problem).settings(batch)["default"]
    assert batch.error([forward(call) for call in batch.calls]) < 0.01


def test_compiling_finds_the_fatal_settings_beforehand(monkeypatch):
    monkeypatch.setitem(PEERS, "fake", PeerInfo("bench_peer", "torch", "cuda", BF16))
    monkeypatch.setattr(PeerInfo, "refusal", lambda *_: None)
    # Room for one worker at a time.
    monkeypatch.setattr(
        "torch.cuda.get_device_properties", lambda: SimpleNamespace(total_memory=3e9)
    )
    cells = [pool.Cell(7, 2, None, Effort(0, 0), cuda_graph=False)]
    cases = [Case(Workload("w", 32, 32, 8, top_k, 8), device="cpu") for top_k in (1, 3)]
    tasks = [pool.Task("fake", pool.Layer(case, cells, weight_bytes=0)) for case in cases]
    assert len(list(pool.compile_all(tasks))) == 2
    assert [list(task.fatal) for task in tasks] == [[], [(7, "crashes")]]


@pytest.mark.parametrize("peer", ["ggml", "transformers"])
def test_the_cpu_peers_compute_the_layer_in_every_format(peer, tmp_path):
    pytest.importorskip(peer)
    formats = [format for format, _ in PEERS[peer].formats]
    shape = "--hidden_size 256 --intermediate_size 128 --num_experts 4 --top_k 2 --tokens 3"
    flags = f"{shape} --format {','.join(formats)} --device cpu -n 1 --peers {peer}"
    assert main(["bench", *flags.split(), "--output_path", str(tmp_path / "out.json")]) == 0
    rows = [row for row in results.load(tmp_path / "out.json") if row["backend"] == peer]
    assert [(row["format"], row["status"]) for row in rows] == [(name, "ok") for name in formats]
