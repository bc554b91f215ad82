"""`device_map` says where each part of a model is held and run."""

import pytest
import torch

import moefuse as mf
from checkpoint_tools import random_model, relative_error
from moefuse.integrations import _placement

pytest.importorskip("transformers")

IDS = torch.randint(3, 48, (2, 7), generator=torch.Generator().manual_seed(0))
TOKENS = {"max_new_tokens": 3, "min_new_tokens": 3}


@pytest.fixture(params=["mixtral", "phimoe"])
def folder(request, tmp_path):
    """One whose blocks are replaced, and one whose experts are."""
    random_model(request.param, num_local_experts=2, tie_word_embeddings=True).save_pretrained(
        tmp_path
    )
    return tmp_path


def load(path, device_map, **options):
    return mf.from_pretrained(path, progress=False, device_map=device_map, **options)


def test_one_device_in_any_spelling(folder, device):
    expected = load(folder, None, device=device)(IDS.to(device)).logits
    named = device.index if device.type == "cuda" else "cpu"
    spellings = [str(device), device, named, {"": named}, {"model": device, "lm_head": named}]
    if torch.cuda.device_count() == (device.type == "cuda"):
        spellings += ["auto", "sequential"]
    for each in spellings:
        model = load(folder, each)
        assert set(model.hf_device_map.values()) == {named}
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert torch.equal(model(IDS.to(device)).logits, expected)


@pytest.mark.parametrize(
    "apart", ["model.layers.1", "model.layers", "model.layers.0.mlp", "lm_head"]
)
def test_a_part_runs_on_its_own_device(folder, device, apart, monkeypatch):
    whole = load(folder, None)
    if device.type == "cpu":  # To torch, cpu:0 is another device than cpu, though nothing moves.
        monkeypatch.setattr(_placement, "usable_device", torch.device)
    model = load(folder, {"": str(device), apart: "cpu" if device.type == "cuda" else "cpu:0"})
    part = model.get_submodule(apart)
    assert all(each.device.type == "cpu" for each in part.parameters())
    assert any("_place" in each._buffers for each in part.modules())
    logits = model(IDS.to(device)).logits
    assert logits.device == model.device == device
    assert relative_error(logits.cpu(), whole(IDS).logits) < 0.01
    assert model.generate(IDS.to(device), **TOKENS).shape == (2, 10)
    assert torch.equal(model.cpu().generate(IDS, **TOKENS), whole.generate(IDS, **TOKENS))


def test_inputs_travel_and_shared_state_stays():
    class Part(torch.nn.Module):
        def forward(self, x, angles, state):
            state["seen"] = x.device.type, angles[0].device.type

    part, state = Part(), {}
    _placement.run_where_it_is(part, torch.device("meta"), ["state"])
    part(torch.ones(1), angles=(torch.ones(1),), state=state)
    assert state == {"seen": ("meta", "meta")}


@pytest.mark.parametrize(
    ("strategy", "free", "expected"),
    [
        ("auto", [1000], "000000"),
        ("auto", [1000, 1000], "000111"),
        ("balanced", [1000, 1000, 1000], "001122"),
        ("balanced_low_0", [1000, 1000, 1000], "111222"),
        ("balanced_low_0", [1000], "000000"),
        ("sequential", [500, 1000], "000011"),
        ("auto", [300, 300], "0011cc"),
    ],
)
def test_a_strategy_shares_out_the_layers(strategy, free, expected):
    layers = {f"layers.{index}": 100 for index in range(6)}
    places = _placement.spread(strategy, layers, 50, free)
    assert places.pop("") == 0
    assert "".join(str(each)[0] for each in places.values()) == expected


def test_a_strategy_counts_the_experts_as_packed(folder, monkeypatch):
    seen = []
    monkeypatch.setattr(_placement, "spread", lambda *each: seen.append(each) or {"": "cpu"})
    model = load(folder, "auto", quantize="mxfp4")
    ((_, layers, rest, _),) = seen
    assert list(layers) == ["model.layers.0", "model.layers.1"]
    assert sum(layers.values()) + rest == pytest.approx(model.get_memory_footprint(), rel=0.01)


@pytest.mark.parametrize(
    ("device_map", "options", "message"),
    [
        ("fastest", {}, "device_map is 'fastest'"),
        ({"": 99}, {}, r"device_map\[''\] is 99"),
        ({"": "cpu", "layers.0": "cpu"}, {}, "'layers.0', which is no module"),
        ({"model.layers": "cpu"}, {}, "gives model.embed_tokens.weight no device"),
        ({"": "cpu", "model.layers.0.mlp.experts.act_fn": "cpu"}, {}, "cannot be divided"),
        ("cpu", {"device": "cuda"}, "give only one"),
    ],
)
def test_a_wrong_map_is_refused_before_any_weights(folder, device_map, options, message):
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        load(folder, device_map, **options)
