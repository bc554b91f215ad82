"""The tuner and its file. tests/cpp/tuner_test.cpp covers the choice itself, on made-up times."""

import json
import re
import resource
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import moefuse as mf
from layers import SOME_PAIRS, expected_of, fewest_large, random_input, random_layer
from oracle import Expected

ROUTER = mf.Router("softmax", 2)


def small_layer(backend, format="bf16", **options):
    sizes = {"hidden": 128, "intermediate": 128, "router": ROUTER}
    return mf.MoE(**random_layer(backend, format, **sizes | options))


@pytest.mark.parametrize("pair", SOME_PAIRS, ids="-".join)
@pytest.mark.parametrize("skewed", [False, True])
def test_tuned_calls_match(backend, pair, skewed):
    arguments = random_layer(backend, *pair, router=ROUTER, num_experts=6, expert_offset=2)
    layer = mf.MoE(**arguments)
    assert not layer.plan(17).passes[0].tuned
    results = layer.tune([1, 17, 129], skewed=skewed)
    assert [result.tokens for result in results] == [1, 17, 129]
    for result in results:
        assert result.measured
        assert result.tactic in layer.tactics(result.tokens)
        assert 0 < result.microseconds <= result.default_microseconds
        assert layer.plan(result.tokens).passes == (
            mf.PassPlan(0, result.tokens, result.tactic, True),
        )
        x, routes = random_input(layer, result.tokens)
        Expected(arguments, x, routes).check(layer(x, routes))
    assert not layer.plan(130).passes[0].tuned
    assert not layer.plan(17, 3).passes[0].tuned


def test_an_adaptive_layer_is_tuned_on_both_sides_of_its_switch(backend, tmp_path):
    arguments = random_layer(backend, "nvfp4", "adaptive", router=ROUTER)
    large, path = fewest_large(mf.MoE(**arguments)), tmp_path / "tuning.json"
    results = mf.MoE(**arguments).tune([1, large // 2, large + 5], path=path)
    layer = mf.MoE(**arguments)
    assert layer.load_tuning(path) == 3
    for result, format in zip(results, ["bf16", "bf16", "fp8_token"], strict=True):
        planned = mf.PassPlan(0, result.tokens, result.tactic, True, format)
        assert layer.plan(result.tokens).passes == (planned,)
    for tokens in (1, large // 2, large - 1, large, large + 5):
        assert layer.plan(tokens).passes[0].tactic in layer.tactics(tokens)
        x, routes = random_input(layer, tokens)
        expected_of(layer, arguments, x, routes).check(layer(x, routes))
    for format in ("bf16", "fp8_token"):
        assert mf.MoE(**arguments | {"act_format": format}).load_tuning(path) == 0


def test_without_a_router_the_usual_top_ks_are_tuned(backend):
    layer = small_layer(backend, router=None)
    assert [result.top_k for result in layer.tune([2])] == [1, 2, 4]
    assert [result.top_k for result in layer.tune([2], top_k=3)] == [3]


def test_a_long_call_is_tuned_by_its_slice(backend):
    layer = small_layer(backend, slice_tokens=16, chunk_table=[(16, 16), (99, 8)])
    (result,) = layer.tune([50])
    assert (result.tokens, result.chunk_size) == (16, 8)
    assert [each.tuned for each in layer.plan(50).passes] == [True, True, True, False]
    assert not layer.plan(16).passes[0].tuned


def test_bad_token_counts_are_refused_before_any_timing(backend):
    layer = small_layer(backend)
    with pytest.raises(ValueError, match="token_counts holds 0"):
        layer.tune([4, 0])
    with pytest.raises(TypeError, match="token_counts must be a sequence"):
        layer.tune(4)
    assert not layer.plan(4).passes[0].tuned


def test_saved_results_are_not_measured_again(backend, tmp_path, monkeypatch):
    path = tmp_path / "new folder" / "tuning.json"
    first = small_layer(backend).tune([1, 40], path=path)
    *again, added = small_layer(backend).tune([1, 40, 5], path=path)
    assert again == [replace(result, measured=False) for result in first]
    assert added.measured
    monkeypatch.setenv("MOEFUSE_TUNING", str(path))
    assert small_layer(backend).plan(40).passes == (mf.PassPlan(0, 40, first[1].tactic, True),)


def test_the_file_decides_the_tactic(backend, tmp_path):
    path = tmp_path / "tuning.json"
    layer = small_layer(backend)
    layer.tune([40], path=path)
    document = json.loads(path.read_text())
    for tactic in layer.tactics(40):
        document["layers"][0]["results"][0] |= tactic._asdict()
        text = json.dumps(document, indent=1).replace("\n", "\r\n\r\n")
        path.write_bytes(text.encode("utf-8-sig"))  # As an editor might save it.
        assert layer.load_tuning(path) == 1
        assert layer.plan(40).passes[0].tactic == tactic


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"activation": "swiglu"}, {"activation": "relu2", "intermediate": 256}),
        ({"activation": "swiglu"}, {"activation": "relu2"}),
        ({"format": "mxfp4"}, {"format": "mxint4"}),
        ({"format": "mxfp4"}, {"format": "mxfp4", "act_format": "mxfp8"}),
        ({"format": "int4/32"}, {"format": "int4/64"}),
        ({"format": "int4/32"}, {"format": "int4/32z"}),
        ({}, {"w2_format": "mxfp4"}),
        ({}, {"num_experts": 8}),
        ({"num_experts": 8}, {"num_experts": 8, "experts": 2}),
        ({}, {"experts": 5, "shared_experts": 1}),
        ({}, {"batch_invariant": True}),
    ],
    ids=str,
)
def test_results_stay_with_their_kind_of_layer(backend, tmp_path, one, other):
    path = tmp_path / "tuning.json"
    small_layer(backend, **one).tune([2], path=path)
    assert small_layer(backend, **other).load_tuning(path) == 0
    small_layer(backend, **other).tune([3, 4], path=path)
    assert small_layer(backend, **one).load_tuning(path) == 1
    assert small_layer(backend, **other).load_tuning(path) == 2


def test_eight_writers_lose_nothing_and_readers_see_whole_files(backend, tmp_path):
    path = tmp_path / "tuning.json"
    layers = [small_layer(backend, intermediate=16 * (1 + rank // 2)) for rank in range(8)]
    for rank, layer in enumerate(layers):
        layer.tune([1 + rank])

    def save_and_load(layer):
        for _ in range(5):
            layer.save_tuning(path)
            assert layer.load_tuning(path) >= 1

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(save_and_load, layers))
    assert [layer.load_tuning(path) for layer in layers] == [2] * 8


def with_value(field, value):
    return lambda text: re.sub(f'"{field}": .*?(,?)\n', f'"{field}": {value}\\1\n', text)


@pytest.mark.parametrize(
    ("spoil", "text"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[1, 2]", "is damaged"),
        (lambda text: '{"model_type": "mixtral"}', "is damaged"),
        (lambda text: text.replace("moefuse", "\udcff"), "is damaged"),
        (with_value("tokens", -1), "is damaged .*tokens is -1"),
        (with_value("top_k", 2**32 + 2), "is damaged .*top_k"),
        (with_value("kernel", 3), "is damaged .*must be string"),
        (with_value("device", '"Other GPU"'), 'has device "Other GPU"'),
        (lambda text: '{"file_version": 2}', "has file_version 2"),
    ],
)
def test_a_damaged_or_foreign_file_is_reported_and_not_used(
    backend, tmp_path, monkeypatch, spoil, text
):
    path = tmp_path / "tuning.json"
    small_layer(backend).tune([2], path=path)
    spoiled = spoil(path.read_text()).encode(errors="surrogateescape")
    path.write_bytes(spoiled)
    layer = small_layer(backend)
    with pytest.raises(ValueError, match=f"tuning.json.* {text}"):
        layer.tune([2], path=path)
    monkeypatch.setenv("MOEFUSE_TUNING", str(path))
    with pytest.warns(RuntimeWarning, match=text):
        warned = small_layer(backend)
    assert not any(each.plan(2).passes[0].tuned for each in (layer, warned))
    assert path.read_bytes() == spoiled


@pytest.fixture
def released(tmp_path):
    """Builds the layer of the released file, and copies that file as if from an older version."""
    if "avx2" not in mf.backends("cpu"):
        pytest.skip("the released file is for the avx2 back end")

    def build():
        w1, w2 = (mf.quantize(torch.ones(8, 256, k).bfloat16(), "mxfp4") for k in (256, 128))
        return mf.MoE(w1, w2, router=ROUTER, backend="avx2")

    document = json.loads((Path(__file__).parent / "released/dfcf7bc/tuning.json").read_text())
    document |= {"device": mf.devices()[0].name, "moefuse": "0.0.1"}
    path = tmp_path / "tuning.json"
    path.write_text(json.dumps(document))
    return build, document, path


@pytest.mark.filterwarnings("error")
def test_a_released_file_opens_whole(released):
    build, _, path = released
    assert build().load_tuning(path) == 2
    found = [(r.tactic, r.microseconds, r.measured) for r in build().tune([1, 16], path=path)]
    assert found == [(mf.Tactic("host", 96, 1, 1), time, False) for time in (33.760625, 215.568)]


@pytest.mark.parametrize("removed", [{"kernel": "abacus"}, {"tile_tokens": 12345}], ids=str)
def test_a_removed_tactic_gives_way_to_the_default_and_stays_in_the_file(
    released, monkeypatch, removed
):
    build, document, path = released
    entries = document["layers"][0]["results"]
    entries[0] |= removed
    document["layers"].append({"layer": {"backend": "abacus"}, "results": [entries[0] | {"a": 1}]})
    path.write_text(json.dumps(document))
    warning = rf"tuning\.json. names the tactic .*{next(iter(removed.values()))}.* for 1 tokens"
    layer = build()
    default = layer.plan(1)
    with pytest.warns(RuntimeWarning, match=warning):
        assert layer.load_tuning(path) == 1
    assert layer.plan(1) == default and layer.plan(16).passes[0].tuned

    layer.save_tuning(path)
    assert json.loads(path.read_text()) == document | {"moefuse": mf.__version__}

    monkeypatch.setenv("MOEFUSE_TUNING", str(path))
    with pytest.warns(RuntimeWarning, match=warning):
        assert [result.measured for result in build().tune([1, 16], path=path)] == [True, False]
    assert build().load_tuning(path) == 2
    assert json.loads(path.read_text())["layers"][1] == document["layers"][1]


@pytest.mark.parametrize("exception", [KeyboardInterrupt, SystemExit, ZeroDivisionError])
def test_what_a_signal_handler_raises_stops_tuning_and_keeps_the_results(
    backend, tmp_path, exception
):
    layer, path, raised = small_layer(backend), tmp_path / "tuning.json", exception("stop")
    counts = range(1, 200)

    def handler(*_):
        if layer.plan(1).passes[0].tuned:
            signal.setitimer(signal.ITIMER_PROF, 0)
            raise raised

    previous = signal.signal(signal.SIGPROF, handler)
    try:
        signal.setitimer(signal.ITIMER_PROF, 0.005, 0.005)
        with pytest.raises(exception) as caught:
            layer.tune(counts, path=path)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert caught.value is raised
    assert 0 < small_layer(backend).load_tuning(path) < len(counts)
    assert [result.measured for result in layer.tune([1, counts[-1]])] == [False, True]


def test_a_tilde_is_the_home_folder(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    small_layer(backend).tune([2], path="~/t.json")
    assert (tmp_path / "home/t.json").exists() and not (tmp_path / "~").exists()
    assert not small_layer(backend).tune([2], path=Path("~/t.json"))[0].measured
    monkeypatch.setenv("MOEFUSE_TUNING", "~/t.json")
    assert small_layer(backend).plan(2).passes[0].tuned


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_keeps_links_and_the_mode(backend, tmp_path, mode):
    link, target = tmp_path / "link.json", tmp_path / "tuning.json"
    link.symlink_to(target.name)
    small_layer(backend).tune([1], path=link)
    target.chmod(mode)
    small_layer(backend).tune([2], path=link)
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == mode
    assert small_layer(backend).load_tuning(target) == 2


def test_saving_never_replaces_a_file_of_another_kind(backend, tmp_path):
    path = tmp_path / "config.json"
    path.write_text('{"model_type": "mixtral"}')
    with pytest.raises(ValueError, match="is damaged"):
        small_layer(backend).save_tuning(path)
    assert path.read_text() == '{"model_type": "mixtral"}'


def test_a_layer_with_no_results_saves_a_usable_file(backend, tmp_path):
    small_layer(backend).save_tuning(tmp_path / "tuning.json")
    assert small_layer(backend).load_tuning(tmp_path / "tuning.json") == 0


def test_an_unreadable_file_is_an_os_error(backend, tmp_path):
    with pytest.raises(OSError, match=r"absent\.json.*No such file"):
        small_layer(backend).load_tuning(tmp_path / "absent.json")
    with pytest.raises(OSError, match="Is a directory"):
        small_layer(backend).load_tuning(tmp_path)


def test_host_memory_stays_flat_over_many_batch_sizes(backend):
    layer = small_layer(backend, hidden=16, intermediate=16)
    layer.tune([1, 8, 64])
    x, routes = random_input(layer, 100)
    routes.ids[2:] = -1  # Enough work to reach every step, and little enough to be quick.
    workspace = torch.empty(layer.workspace_size(100), dtype=torch.uint8, device=backend.device)
    calls = [(x[:n], mf.Routes(routes.ids[:n], routes.weights[:n])) for n in range(1, 101)]

    def resident_after(rounds):
        for _ in range(rounds):
            for call in calls:
                layer(*call, workspace=workspace)
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, waking a team 100,000 times takes minutes.
    try:
        warm = resident_after(50)
        assert resident_after(1000) - warm < 1e6
    finally:
        torch.set_num_threads(threads)
