"""from_pretrained on every family that transformers runs through its experts interface."""

import gc
import json
import re
import weakref
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")

import moefuse as mf
from checkpoint_tools import Draft, error_limit, relative_error
from families import RELEASES, build_model
from moefuse.checkpoints import _files
from moefuse.checkpoints._packed import Packed
from samples import SAMPLES
from tiny_families import LAYERS, find_families, tiny_model

FAMILIES = find_families()
MODEL_TYPES = [name for names in FAMILIES.values() for name in names]
IDS = torch.randint(3, 48, (24, 3), generator=torch.Generator().manual_seed(0))


def load(path, **options):
    return mf.from_pretrained(path, progress=False, **options)


def logits(model):
    model = getattr(model, "thinker", model)
    torch.manual_seed(0)  # A diffusion model starts from noise.
    return model(IDS.to(model.device), use_cache=False).logits.cpu()


def usual_error(found, expected):
    """Rounding sends the odd token to another expert, so the worst third does not count."""
    return ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.67)


def saved(model_type, folder, **options):
    if model_type not in MODEL_TYPES:
        pytest.skip(f"this transformers has no {model_type}")
    try:
        stock = tiny_model(model_type)
    except ModuleNotFoundError as error:
        pytest.skip(f"transformers needs {error.name} to make a {model_type}")
    stock.save_pretrained(folder, **options)
    return stock


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_every_family_is_found_and_has_a_model():
    assert len(FAMILIES) >= 54 and all(FAMILIES.values())


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_logits_are_the_familys_own(tmp_path, model_type):
    stock = saved(model_type, tmp_path)
    model, expected = load(tmp_path), logits(stock)
    assert 0 < usual_error(logits(model), expected) < 0.02
    assert not any("has_gate" in vars(module) for module in model.modules())
    assert not any(each.is_meta for each in (*model.parameters(), *model.buffers()))
    for module in stock.modules():
        if "has_gate" in vars(module):
            module.config._experts_implementation = "moefuse"
    assert 0 < usual_error(logits(stock), expected) < 0.02

    for module in model.modules():  # The comparison must be able to fail.
        if isinstance(module, Packed):
            state = module.state_dict()
            module.load_state_dict(
                {k: v.roll(1, 0) if ".w2." in k else v for k, v in state.items()}
            )
    assert usual_error(logits(model), expected) > 0.04


@pytest.mark.parametrize("model_type", ["phimoe", "gemma4", "step3p7", "ergo", "ernie4_5_vl_moe"])
def test_experts_alone_are_quantised_moved_and_restored(tmp_path, model_type, device):
    stock = saved(model_type, tmp_path, save_original_format=False)
    model = load(tmp_path, quantize="fp8_channel", act_format="bf16")
    assert {each.formats for each in model.modules() if isinstance(each, Packed)} == {
        ("fp8_channel", "fp8_channel")
    }
    assert model.get_memory_footprint() < stock.get_memory_footprint()
    found = logits(model.to(device))
    assert 0.01 < usual_error(found, logits(stock)) < 0.3
    state = {name: each.clone() for name, each in model.state_dict().items()}
    model.load_state_dict({name: torch.zeros_like(each) for name, each in state.items()})
    model.load_state_dict(state)
    assert torch.equal(logits(model), found)


@pytest.mark.parametrize("name", sorted(RELEASES.keys() - {"kimi-k3", "qwen3-vl", "step-3.7"}))
def test_a_text_model_loads_alone_from_its_makers_config(tmp_path, name):
    draft, _, stock = build_model(name, tmp_path / "stock")
    draft.config.get("text_config", {}).pop("rotary_dim", None)  # transformers would ignore it.
    model = load(draft.save(tmp_path / "release"), dtype=torch.float32)
    assert type(model).__name__.endswith("ForCausalLM")
    assert any(isinstance(each, mf.Block) for each in model.modules()) == (name != "gemma-4")
    assert usual_error(logits(model), logits(stock)) < 0.02


@pytest.mark.parametrize("model_type", ["mixtral", "phimoe"])
@pytest.mark.parametrize("is_small", [True, False])
def test_only_reading_much_of_a_shard_repays_opening_it_again(
    tmp_path, monkeypatch, model_type, is_small
):
    """Otherwise time would grow with layers times tensors, or memory with the whole file."""
    saved(model_type, tmp_path)
    opened, open_shard = [], _files.safe_open
    monkeypatch.setattr(
        _files, "safe_open", lambda path, **k: opened.append(path) or open_shard(path, **k)
    )
    if not is_small:
        monkeypatch.setattr(_files, "_BYTES_PER_NAME", 256)
    load(tmp_path)
    count = opened.count(tmp_path / "model.safetensors")
    assert count == 1 if is_small else count >= LAYERS
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.fixture
def no_rows(monkeypatch):
    monkeypatch.setattr("moefuse.integrations._pretrained.FAMILIES", {})


@pytest.mark.parametrize(
    "folder",
    [name for name, each in SAMPLES.items() if each.family not in ("llama4_text", "kimi_k2")],
)
def test_every_dialect_stays_packed_without_a_row(samples, folder, device, no_rows):
    expected, path = samples.expected(folder, device), samples.path(folder)
    model = load(path, device=device, dtype=torch.float32)
    found = model(expected["input_ids"], use_cache=False).logits
    assert relative_error(found, expected["logits"]) < error_limit(folder, device)
    (experts,) = (module for module in model.modules() if isinstance(module, Packed))
    assert not isinstance(experts, mf.Block) and experts.formats == mf.load_block(path).formats


@pytest.mark.parametrize(
    ("model_type", "name", "value", "cause"),
    [
        ("phimoe", r"3\..*experts\.5\.w3\.weight", None, "is missing"),
        ("phimoe", r"3\..*experts\.5\.w3\.weight", torch.ones(16, 64), r"has shape \[16, 64\]"),
        ("phimoe", r"3\..*moe\.gate\.weight", None, "is missing"),
        (
            "granitemoe_swa",
            r"3\..*down_proj",
            torch.ones(5, 64, 32),
            "config's 6 experts",
        ),
        ("granitemoe_swa", r"3\..*down_proj", torch.ones(6, 32, 64), "has shape"),
        ("granitemoe_swa", r"3\..*down_proj", torch.ones(6, 64, 32).byte(), "is uint8"),
        ("granitemoe_swa", r"3\..*down_proj", None, "is missing"),
    ],
)
def test_a_wrong_tensor_is_named(tmp_path, model_type, name, value, cause):
    saved(model_type, tmp_path)
    draft = Draft.read(tmp_path)
    (stored,) = (each for each in draft.tensors if re.search(name, each))
    draft.tensors = {k: v for k, v in (draft.tensors | {stored: value}).items() if v is not None}
    with pytest.raises(ValueError, match=rf"model\.safetensors: model\.layers\.3\..*{cause}"):
        load(draft.save(tmp_path))


@pytest.mark.parametrize("name", ["experts.6.w1.weight", "experts.0.w1.weight_scale", "gain"])
def test_a_leftover_tensor_is_named(tmp_path, name):
    saved("phimoe", tmp_path)
    draft = Draft.read(tmp_path)
    draft.tensors[f"model.layers.1.block_sparse_moe.{name}"] = torch.ones(32, 64)
    with pytest.raises(ValueError, match=f"{name} is left over"):
        load(draft.save(tmp_path))


@pytest.mark.parametrize(
    ("model_type", "changes", "options", "message"),
    [
        ("phimoe", {"model_type": "novel"}, {}, "model_type is 'novel'.*remote code"),
        ("phimoe", {"model_type": "llama"}, {}, "model_type is 'llama'.*no layer"),
        ("phimoe", {"hidden_act": "mish"}, {}, "hidden_act is 'mish'"),
        ("phimoe", {"hidden_act": "novel"}, {}, "hidden_act is 'novel'"),
        ("phimoe", {"intermediate_size": 40}, {}, "intermediate_size is 40"),
        ("phimoe", {"num_hidden_layers": 10**9}, {}, "num_hidden_layers is"),
        ("phimoe", {"quantization_config": {"quant_method": "hqq"}}, {}, "quant_method is 'hqq'"),
        ("phimoe", {"intermediate_size": 48}, {"quantize": "mxfp4"}, "intermediate_size is 48"),
        ("mixtral", {"intermediate_size": 48}, {"quantize": "mxfp4"}, "intermediate_size is 48"),
        ("mixtral", {}, {"device_map": {"": "disk"}}, "'disk'"),
        ("kimi_linear", {"routed_expert_hidden_size": 32}, {}, "routed_expert_hidden_size is 32"),
    ],
)
def test_a_refusal_needs_only_the_config(tmp_path, model_type, changes, options, message):
    saved(model_type, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    edit_config(tmp_path, **changes)
    with pytest.raises((NotImplementedError, ValueError), match=message):
        load(tmp_path, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [("forward", "differ by.*amplifies"), ("parameter", "it has gain"), ("gate", "of its own")],
)
def test_experts_of_a_later_transformers_are_refused(tmp_path, monkeypatch, change, message):
    from transformers.models.phimoe.modeling_phimoe import PhimoeExperts as kind

    saved("phimoe", tmp_path)
    build, forward = kind.__init__, kind.forward.__wrapped__

    def later_build(self, config):
        build(self, config)
        self.amplifies = True
        self.gain = torch.nn.Parameter(torch.ones(1)) if change == "parameter" else None

    monkeypatch.setattr(kind, "__init__", later_build)
    if change == "gate":  # Only large values show it.
        gate = kind._apply_gate
        monkeypatch.setattr(kind, "_apply_gate", lambda self, z: gate(self, z.clamp(max=100)))
    elif change == "forward":
        monkeypatch.setattr(kind, "forward", lambda *arguments: 1.03 * forward(*arguments))
    with pytest.raises(NotImplementedError, match=f"PhimoeExperts .*{message}"):
        load(tmp_path)


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe_swa"])
def test_a_deleted_model_is_freed_at_once(tmp_path, model_type):
    saved(model_type, tmp_path)
    gc.disable()
    try:
        model = load(tmp_path)
        layers = [weakref.ref(each.experts) for each in model.modules() if isinstance(each, Packed)]
        del model
        assert layers and not any(layer() for layer in layers)
    finally:
        gc.enable()
