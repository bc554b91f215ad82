"""`save_pretrained` on a model from `from_pretrained`."""

import json
import shutil
import warnings

import pytest
import torch

pytest.importorskip("transformers")

import moefuse as mf
from checkpoint_tools import Draft
from moefuse.checkpoints import _output
from samples import every_sample
from test_every_family import MODEL_TYPES, load, logits, saved
from written import FORMATS, assert_same_tensors, quantize, save_qwen, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore:do not load this checkpoint")

IDS = torch.arange(3, 15).view(2, 6)


def outputs(model):
    return model(IDS.to(model.device), use_cache=False).logits


def reloaded(model, folder, **options):
    model.save_pretrained(folder)
    return load(folder, device=model.device, **options)


def assert_same_model(model, again):
    """Layers hold some tensors in the narrowest dtype that fits, so this compares values."""
    before, after = model.state_dict(), again.state_dict()
    assert before.keys() == after.keys()
    assert not [name for name in before if not before[name].double().equal(after[name].double())]


@pytest.mark.parametrize("format", FORMATS)
def test_it_writes_what_the_command_does(tmp_path, device, format):
    source = save_qwen(tmp_path / "source")
    model = load(source, quantize=format, device=device)
    assert torch.equal(outputs(reloaded(model, tmp_path / "saved")), outputs(model))
    quantize(source, tmp_path / "command", format)
    ours, commands = (Draft.read(tmp_path / name) for name in ("saved", "command"))
    assert_same_tensors(ours.tensors, commands.tensors)
    assert (ours.config, ours.side_files) == (commands.config, commands.side_files)


@every_sample
def test_every_dialect_comes_back_bit_for_bit(samples, folder, device, tmp_path):
    model = load(samples.path(folder), device=device)
    again = reloaded(model, tmp_path)
    assert_same_model(model, again)
    assert torch.equal(outputs(again), outputs(model))
    if folder.endswith("bf16"):
        assert_same_tensors(Draft.read(tmp_path).tensors, samples.draft(folder).tensors)


@pytest.mark.parametrize("name", ["qwen3moe-modelopt-nvfp4", "mixtral-modelopt-fp8"])
def test_static_scales_survive_a_model_that_does_not_use_them(samples, tmp_path, name):
    format = "nvfp4" if "nvfp4" in name else "fp8_tensor"
    again = reloaded(load(samples.path(name), act_format="bf16"), tmp_path, act_format=format)
    assert_same_model(load(samples.path(name), act_format=format), again)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_family(tmp_path, model_type):
    """Unquantised, it is its source again. Quantised, the command's result is the same."""
    saved(model_type, source := tmp_path / "source")
    load(source).save_pretrained(tmp_path / "plain")
    expected, found = tensors_in(source), tensors_in(tmp_path / "plain")
    assert found.keys() == expected.keys()
    assert all(found[name].to(each.dtype).equal(each) for name, each in expected.items())

    model = load(source, quantize="nvfp4")
    assert torch.equal(logits(reloaded(model, tmp_path / "saved")), logits(model))
    assert quantize(source, tmp_path / "command", "nvfp4") == 0
    expected, found = tensors_in(tmp_path / "saved"), tensors_in(tmp_path / "command")
    assert found.keys() == expected.keys()
    assert all(found[name].double().equal(each.double()) for name, each in expected.items())


@pytest.mark.parametrize(
    "name",
    [
        "gptoss-mxfp4",
        "qwen2moe-ct-int4-asym",
        "deepseekv3-fp8-block",
        "granitemoe-bf16",
        "nemotronh-latent-modelopt-w4a16",
    ],
)
def test_changes_to_the_model_are_saved(samples, tmp_path, name):
    model = load(samples.path(name))
    before = outputs(model)
    state = model.state_dict()
    flipped = {k: v.view(torch.uint8) if v.itemsize == 1 else v for k, v in state.items()}
    flipped = {k: v.flip([-1] if v.ndim else []).view(state[k].dtype) for k, v in flipped.items()}
    model.load_state_dict(flipped)
    model.float().resize_token_embeddings(40, mean_resizing=False)
    model.generation_config.max_new_tokens = 7
    again = reloaded(model, tmp_path)
    assert again.dtype == torch.float32 and again.generation_config.max_new_tokens == 7
    assert_same_model(model, again)
    assert torch.equal(outputs(again), outputs(model))
    assert not torch.allclose(outputs(again)[..., :32], before.float(), atol=0.01)


def test_mixed_schemes_keep_their_formats(tmp_path):
    """The experts of one layer, and gate and up against down."""
    source = save_qwen(tmp_path / "source")
    draft, groups = Draft.read(source), {}
    for format, part in [("mxfp4", "0."), ("fp8_channel", "1.down"), ("int4", "2.")]:
        quantize(source, tmp_path / format, format)
        written, part = Draft.read(tmp_path / format), f".experts.{part}"
        draft.tensors = {k: v for k, v in draft.tensors.items() if part not in k}
        draft.tensors |= {k: v for k, v in written.tensors.items() if part in k}
        settings = written.config["quantization_config"]
        groups[format] = settings["config_groups"]["group_0"]
    draft.config["quantization_config"] = settings | {"config_groups": groups}
    model = load(draft.save(tmp_path / "mixed"))
    with pytest.warns(UserWarning) as notes:
        assert torch.equal(outputs(reloaded(model, tmp_path / "saved")), outputs(model))
    assert "takes one format for all experts" in str(notes[0].message)
    assert "vLLM: it needs one format for gate, up and down" in str(notes[1].message)
    result = Draft.read(tmp_path / "saved")
    assert_same_tensors(result.tensors, draft.tensors)
    groups = result.config["quantization_config"]["config_groups"].values()
    (targets,) = (each["targets"] for each in groups if each["format"] == "float-quantized")
    assert targets == [r"re:.*layers\.0\.mlp\.experts\.1\.down_proj$"]


def test_what_was_not_loaded_is_copied_unless_it_is_quantised(samples, tmp_path):
    source = samples.draft("kimik2-ct-int4-g32")
    source.tensors["model.layers.1.enorm.weight"] = torch.ones(4)
    source.tensors["model.layers.1.eh_proj.weight_packed"] = torch.ones(4, 4, dtype=torch.int32)
    source.rename(lambda name: f"language_model.{name}")
    source.tensors["vision_model.weight"] = torch.arange(4.0)
    source.config = {"model_type": "wrapper", "text_config": source.config}
    model = load(source.save(tmp_path / "source"))
    with pytest.warns(UserWarning, match=r"left out language_model\.model\.layers\.1: not loaded"):
        assert torch.equal(outputs(reloaded(model, tmp_path / "out")), outputs(model))
    result = Draft.read(tmp_path / "out")
    assert result.tensors["vision_model.weight"].tolist() == [0, 1, 2, 3]
    assert result.tensors.keys() == {name for name in source.tensors if "layers.1." not in name}
    assert "quantization_config" not in result.config["text_config"]


@pytest.mark.parametrize(
    ("name", "format", "warning"),
    [
        ("granitemoe-bf16", None, None),
        ("gptoss-mxfp4", None, None),
        ("mixtral-bf16", "mxint4", None),
        ("granitemoe-bf16", "mxint4", "transformers: it drops the quantised experts"),
        ("qwen3moe-awq", None, "transformers: it fails on zero points"),
        ("qwen3moe-ct-nvfp4", None, "vLLM: it takes one global scale"),
    ],
)
def test_a_misreading_is_foretold(samples, tmp_path, name, format, warning):
    model = load(samples.path(name), quantize=format)
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        model.save_pretrained(tmp_path)
    assert warning in str(notes[-1].message) if warning else not notes


def test_other_files_are_kept_and_a_checkpoint_is_never_replaced(tmp_path, monkeypatch):
    source, out = save_qwen(tmp_path / "source"), tmp_path / "out"
    model = load(source, quantize="mxfp4")
    with pytest.raises(FileExistsError, match=r"already holds config\.json"):
        model.save_pretrained(source)
    out.mkdir()
    (out / "tokenizer.json").write_text("mine")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_output.os, "fsync", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        model.save_pretrained(out)
    model.save_pretrained(out, is_main_process=False)
    assert [path.name for path in out.iterdir()] == ["tokenizer.json"]
    shutil.rmtree(source)
    with pytest.warns(UserWarning, match="no tokenizer was copied"):
        model.save_pretrained(out, max_shard_size="100KB")
    assert (out / "tokenizer.json").read_text() == "mine"
    assert json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert torch.equal(outputs(mf.from_pretrained(out, progress=False)), outputs(model))


def test_what_would_be_lost_is_refused(tmp_path):
    source, out = Draft.read(save_qwen(tmp_path / "source")), tmp_path / "out"
    source.config["tie_word_embeddings"] = True
    model = load(source.save(tmp_path / "both"))
    model.lm_head.weight = model.model.embed_tokens.weight  # Both are stored.
    model.save_pretrained(tmp_path / "twice", max_shard_size="40KB")
    del source.tensors["lm_head.weight"]
    model = load(source.save(tmp_path / "tied"))
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight)
    with pytest.raises(ValueError, match=r"lm_head\.weight now differs"):
        model.save_pretrained(out)
    model.extra = torch.nn.Linear(1, 1, bias=False)
    with pytest.raises(ValueError, match=r"extra\.weight was added"):
        model.save_pretrained(out)
    with pytest.raises(NotImplementedError, match="safe_serialization"):
        model.save_pretrained(out, safe_serialization=False)
    with pytest.raises(TypeError, match="variant"):
        model.save_pretrained(out, variant="fp16")
    assert not out.exists()
