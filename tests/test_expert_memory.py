"""`expert_memory` keeps a model's experts in host memory, and some of them on the GPU."""

import pytest
import torch

import moefuse as mf
from checkpoint_tools import random_model
from moefuse.checkpoints import _budget
from moefuse.checkpoints._budget import Demand, require_host_memory, row_bytes, share_budget
from moefuse.checkpoints._builder import Builder
from moefuse.checkpoints._packed import Packed
from moefuse.integrations import _placement

pytest.importorskip("transformers")

IDS = torch.randint(3, 48, (2, 7), generator=torch.Generator().manual_seed(0))
TOKENS = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
# A block with biases, one with a shared expert, and experts alone.
MODELS = {
    "gpt_oss": {"num_local_experts": 8, "head_dim": 32},
    "qwen2_moe": {
        "num_experts": 8,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 64,
    },
    "flex_olmo": {"num_experts": 8},
}


@pytest.fixture(params=MODELS)
def folder(request, tmp_path):
    random_model(request.param, **MODELS[request.param]).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def load(path, **options):
    return mf.from_pretrained(path, progress=False, quantize="mxfp4", **options)


def layers(model):
    return [each.experts for each in model.modules() if isinstance(each, Packed)]


def resident(model):
    return [layer._info["resident_experts"] for layer in layers(model)]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (70, [2, 4]),
        (79, [2, 4]),
        (90, [3, 5]),
        (130, [4, 8]),
        (240, [None, 15]),
        (999, [None, None]),
    ],
)
def test_layers_get_equal_shares_of_their_experts(budget, expected):
    demands = [Demand(8, 10, 1), Demand(16, 10, 4), Demand(1, 10, 4)]
    assert share_budget("it", budget, demands) == [*expected, None]


def test_what_a_large_row_leaves_goes_to_small_ones():
    assert share_budget("it", 299, [Demand(8, 100, 2), Demand(64, 10, 2)]) == [2, 9]


def test_too_little_memory_is_refused_with_the_sizes(monkeypatch):
    demands = [Demand(128, 13_000_000, 4)] * 36
    with pytest.raises(ValueError, match=r"it is 1.00 GB .* 36 layers need at least 1.87 GB"):
        share_budget("it", 10**9, demands)
    monkeypatch.setattr(_budget, "available_host_bytes", lambda: 32 * 10**9)
    require_host_memory(demands, [32] * 19 + [None] * 17)
    with pytest.raises(ValueError, match=r"36 layers need 59.90 GB .* but 32.00 GB"):
        require_host_memory(demands, [32] * 36)


def test_a_block_knows_its_rows_before_it_is_built(samples, device):
    for name in ("gptoss-mxfp4", "deepseekv3-fp8-block"):
        block = mf.load_block(samples.path(name), device=device)
        (demand,) = Builder(block._stored, block._options, device).demands(2)
        assert demand[:2] == (block.num_experts, row_bytes(block.experts))


def test_a_budget_needs_a_size_and_a_gpu(tmp_path):
    random_model("mixtral").config.save_pretrained(tmp_path)
    for function in (mf.from_pretrained, mf.load_block):
        with pytest.raises(ValueError, match="expert_memory is '1GB', but no expert is on a GPU"):
            function(tmp_path, expert_memory="1GB")
        for wrong in ("lots", 0, -1, True, 0.5):
            with pytest.raises(ValueError, match=r"expert_memory is .* a positive size"):
                function(tmp_path, expert_memory=wrong)


def test_auto_caches_experts_before_it_leaves_layers_to_the_cpu(monkeypatch):
    model = random_model("mixtral", num_local_experts=16)
    experts = sum(each.nbytes for name, each in model.named_parameters() if ".experts." in name)
    others = model.get_memory_footprint(return_buffers=False) - experts

    def follow(rooms, strategy="auto", host=experts, budget=None):
        monkeypatch.setattr(_placement, "available_host_bytes", lambda: host)
        free = [int((others + share * experts) / 0.9) for share in rooms]
        places, found = _placement.follow(strategy, model, _placement.Needs(4, 1 / 8, budget), free)
        return list(places.values())[1:], [round(each / experts, 1) for each in found.values()]

    assert follow([1.1]) == ([0, 0], [])
    assert follow([0.6]) == ([0, 0], [0.6])
    assert follow([0.3, 0.3]) == ([0, 1], [0.3, 0.3])
    assert follow([0.1]) == ([0, "cpu"], [0.1])
    assert follow([0.6], "sequential") == follow([0.6], host=experts - 1) == ([0, "cpu"], [])
    assert follow([0.6], budget=experts // 2) == ([0, 0], [])


@pytest.mark.gpu
def test_a_cached_model_is_the_resident_one(folder, tmp_path):
    whole, ids = load(folder, device="cuda"), IDS.cuda()
    row = row_bytes(layers(whole)[0])
    model = load(folder, device="cuda", expert_memory=7 * row + row // 2)
    assert resident(model) == [4, 3]
    assert torch.equal(model(ids).logits, whole(ids).logits)
    assert torch.equal(model.generate(ids[:1], **TOKENS), whole.generate(ids[:1], **TOKENS))
    assert all(each.cache_stats().hits and each.cache_stats().misses for each in layers(model))
    assert whole.get_memory_footprint() == model.get_memory_footprint()

    model.save_pretrained(tmp_path / "saved")
    saved = mf.from_pretrained(tmp_path / "saved", device="cuda", progress=False)
    assert torch.equal(saved(ids).logits, whole(ids).logits)
    state = model.state_dict()
    state = {name: each.flip(0) if ".w2." in name else each for name, each in state.items()}
    for each in (whole, model):
        each.load_state_dict(state)
    assert torch.equal(model(ids).logits, whole(ids).logits)
    assert torch.equal(model.cpu()(IDS).logits, whole.cpu()(IDS).logits)
    assert resident(model.cuda()) == [4, 3]

    assert not any(resident(load(folder, device="cuda", expert_memory=16 * row)))
    with pytest.raises(ValueError, match=rf"need at least .*\({4 * row} bytes\)"):
        load(folder, device="cuda", expert_memory=4 * row - 1)


@pytest.mark.gpu
def test_a_cached_model_decodes_in_graphs(tmp_path):
    random_model("granitemoe", num_local_experts=8).save_pretrained(tmp_path)
    whole, ids = load(tmp_path, device="cuda"), IDS[:1].cuda()
    row = row_bytes(layers(whole)[0])
    model = load(tmp_path, device="cuda", expert_memory=6 * row)
    found = model.generate(ids, cache_implementation="static", **TOKENS)
    assert torch.equal(found, whole.generate(ids, **TOKENS))
    block = mf.load_block(tmp_path, device="cuda", quantize="mxfp4", expert_memory=3 * row)
    assert resident(block) == [3]


@pytest.mark.gpu
def test_auto_takes_what_the_gpu_has_left(tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 256}  # Which packing does not pad.
    random_model("mixtral", num_local_experts=8, **sizes).save_pretrained(folder := tmp_path)
    whole = load(folder, device="cuda")
    room = whole.get_memory_footprint() - 7.5 * row_bytes(layers(whole)[0])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(room / 0.9), 0))
    model = load(folder, device_map="auto")
    assert set(model.hf_device_map.values()) == {0} and resident(model) == [4, 4]
    assert torch.equal(model(IDS.cuda()).logits, whole(IDS.cuda()).logits)
    monkeypatch.setattr(_budget, "available_host_bytes", lambda: 1000)
    with pytest.raises(ValueError, match=r"pinned host memory, but 0.00 GB \(1000 bytes\)"):
        load(folder, device_map="auto")
