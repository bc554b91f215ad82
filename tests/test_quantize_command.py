"""`moefuse quantize`: what it writes, what it reports, and what a failure leaves."""

import json
import multiprocessing
import os
import re
import resource
import signal
from pathlib import Path

import huggingface_hub
import pytest
import torch

import moefuse as mf
from checkpoint_tools import Draft, relative_error
from families import RELEASES, build_model, random_tokens
from moefuse.checkpoints import _output
from test_load_memory import resident
from written import FORMATS, assert_same_tensors, quantize, save_qwen, tensors_in

pytest.importorskip("transformers")

RELEASED = Path(__file__).parent / "released" / "checkpoint-1"
EXPERT = "model.layers.0.mlp.experts.2.up_proj.weight"
IDS = torch.arange(3, 15).view(2, 6)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_qwen(tmp_path_factory.mktemp("source"), hidden=256)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


def logits(folder, device="cpu", **options):
    return mf.from_pretrained(folder, device=device, progress=False, **options)(IDS.to(device))[0]


@pytest.mark.parametrize("format", FORMATS)
def test_the_result_is_the_model_quantised_while_loading(source, out, device, format):
    assert quantize(source, out, format, "--device", str(device)) == 0
    assert mf.load_block(out).formats == (format, format)
    assert torch.equal(logits(out, device), logits(source, device, quantize=format))
    written, plain = tensors_in(out), tensors_in(source)
    assert_same_tensors(
        *({k: v for k, v in each.items() if ".experts." not in k} for each in (written, plain))
    )


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8_block"])
@pytest.mark.parametrize("name", ["gptoss-bf16", "granitemoe-bf16", "llama4-bf16", "mixtral-bf16"])
def test_stacked_and_separate_experts(samples, out, name, format):
    assert quantize(samples.path(name), out, format) == 0
    assert torch.equal(logits(out), logits(samples.path(name), quantize=format))


@pytest.mark.parametrize("name", RELEASES)
def test_the_blocks_of_every_release(tmp_path, out, name):
    folder = build_model(name, tmp_path / "stock").draft.save(tmp_path / "makers")
    assert quantize(folder, out, "nvfp4") == 0
    for layer in RELEASES[name].layers:
        blocks = mf.load_block(out, layer), mf.load_block(folder, layer, quantize="nvfp4")
        assert torch.equal(*(block(*random_tokens()) for block in blocks))


def test_gpt_oss_is_written_as_it_is_released(samples, out):
    quantize(samples.path("gptoss-bf16"), out, "mxfp4")
    written, released = Draft.read(out), samples.draft("gptoss-mxfp4")
    assert written.config["quantization_config"]["quant_method"] == "mxfp4"
    assert written.tensors.keys() == released.tensors.keys()


@pytest.mark.parametrize(
    ("format", "role"), [("nvfp4", "weight_global_scale"), ("fp8_tensor", "weight_scale")]
)
def test_gate_and_up_share_their_global_scale(source, out, format, role):
    quantize(source, out, format)
    tensors = tensors_in(out)
    gate, up, down = (
        tensors[f"model.layers.0.mlp.experts.1.{name}_proj.{role}"]
        for name in ("gate", "up", "down")
    )
    assert gate.dtype == torch.float32 and gate == up != down


def test_the_error_is_reported(source, out, capsys):
    quantize(source, out, "int4", "--group_size", "64")
    weights = [v for k, v in tensors_in(source).items() if ".experts." in k]
    rounded = [mf.quantize(each, "int4", group_size=64).dequantize() for each in weights]
    error = relative_error(*(torch.cat([w.flatten() for w in ws]) for ws in (rounded, weights)))
    report = capsys.readouterr()
    assert f"0.mlp.experts: error {error:.2%}\nerror of all experts {error:.2%}" in report.out
    assert "warning" not in report.err


def test_shards_and_the_other_files(tmp_path, out):
    source = save_qwen(tmp_path / "source", max_shard_size="200KB")
    kept = ["LICENSE", "chat_template.jinja", "additional_chat_templates/tools.jinja", "code.py"]
    (source / "additional_chat_templates").mkdir()
    for name in [*kept, "pytorch_model.bin", "pytorch_model.bin.index.json"]:
        (source / name).write_text(name)
    out.mkdir(parents=True)
    assert quantize(source, out, "fp8_channel") == 0
    index = json.loads((out / "model.safetensors.index.json").read_text())
    shards = set(index["weight_map"].values())
    kept += ["generation_config.json", "tokenizer.json"]
    found = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert found == {*kept, *shards, "config.json", "model.safetensors.index.json"}
    assert all((out / name).read_bytes() == (source / name).read_bytes() for name in kept)
    assert len(shards) > 2 and len({(out / name).stat().st_mode for name in found}) == 1
    assert index["metadata"]["total_size"] == sum(each.nbytes for each in tensors_in(out).values())
    assert torch.equal(logits(out), logits(source, quantize="fp8_channel"))
    quantize(source, tmp_path / "whole", "fp8_channel", "--max_shard_size", "1GiB")
    assert [path.name for path in tmp_path.glob("whole/model*")] == ["model.safetensors"]


@pytest.mark.parametrize("reachable", [True, False])
def test_a_hub_name_brings_its_tokenizer(source, tmp_path, out, monkeypatch, reachable, recwarn):
    """The hub's client is replaced: nothing is sent."""
    (cache := tmp_path / "commit").mkdir()

    def download(model, name, revision):
        if not (source / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        (cache / name).write_bytes((source / name).read_bytes())
        return cache / name

    def download_all(model, revision, allow_patterns):
        if not reachable:
            raise ConnectionError("refused")
        assert revision == "commit"
        for path in (path for pattern in allow_patterns for path in source.glob(pattern)):
            download(model, path.name, revision)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_all)
    assert quantize("maker/model", out, "mxfp4") == 0
    assert (out / "tokenizer.json").exists() == reachable
    assert any("only its cached files" in str(each.message) for each in recwarn) != reachable


@pytest.mark.parametrize("format", ["mxfp4", "fp8_block"])
def test_a_draft_head_stays_as_it_is_and_the_config_says_so(source, tmp_path, out, format):
    draft, name = Draft.read(source), "model.layers.2.mlp.experts.0.up_proj"
    draft.tensors[f"{name}.weight"] = draft.tensors[EXPERT].clone()
    quantize(draft.save(tmp_path / "source"), out, format)
    written = Draft.read(out)
    assert torch.equal(written.tensors[f"{name}.weight"], draft.tensors[EXPERT])
    settings = written.config["quantization_config"]
    if format == "fp8_block":
        left = set(settings["modules_to_not_convert"])
        assert left > {name, "lm_head", "model.layers.0.mlp.gate", "model.layers.1.mlp.up_proj"}
        assert EXPERT.removesuffix(".weight") not in left
    else:
        (pattern,) = (each.removeprefix("re:") for each in settings["ignore"])
        assert re.match(pattern, name) and not re.match(pattern, EXPERT)


def assert_refused(capsys, out, cause, *arguments):
    assert quantize(arguments[0], out, *arguments[1:]) == 2
    assert re.search(cause, capsys.readouterr().err)
    assert not out.parent.exists()


def test_bad_input_is_named_and_leaves_nothing(samples, source, tmp_path, out, capsys):
    assert_refused(capsys, out, "already quantised", samples.path("qwen3moe-awq"), "mxfp4")
    assert_refused(capsys, out, "neither a folder", tmp_path / "absent", "mxfp4")
    assert_refused(capsys, out, "--group_size is for int4", source, "mxfp4", "--group_size", "32")
    assert_refused(capsys, out, "--max_shard_size is", source, "mxfp4", "--max_shard_size", "0MB")
    assert_refused(capsys, out, "intermediate_size is 160", samples.path("mixtral-bf16"), "int4")
    draft = Draft.read(source)
    for format, value in [("mxfp4", torch.nan), ("int4", torch.inf), ("nvfp4", -torch.inf)]:
        draft.tensors[EXPERT][3, 5] = value
        folder = draft.save(tmp_path / format)
        assert_refused(capsys, out, r"0\.mlp\.experts\.2 is not finite", folder, format)
    del draft.tensors[EXPERT]
    assert_refused(capsys, out, f"{EXPERT} is missing", draft.save(tmp_path / "short"), "mxfp4")


def test_a_folder_that_is_not_empty_is_left_alone(source, tmp_path, capsys):
    (tmp_path / ".notes").write_text("mine")
    for out, cause in [(tmp_path, "holds .notes"), (tmp_path / ".notes", "Not a directory")]:
        assert quantize(source, out, "mxfp4") == 2
        assert cause in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_full_disk_leaves_nothing(source, out, capsys):
    """A limit on the size of files makes the write fail as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))
    try:
        assert_refused(capsys, out, "cannot write to .*out: .*too large", source, "mxfp4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert quantize(source, out, "mxfp4") == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("owner", "name"), [(_output, "save_file"), (Path, "rename")])
def test_an_interruption_leaves_nothing(source, tmp_path, monkeypatch, number, owner, name):
    """Nor would a kill at that moment: there is no config until all else is in place."""
    step, calls = getattr(owner, name), []

    def interrupt_the_third(*arguments):
        step(*arguments)
        calls.append(list(tmp_path.rglob("config.json")))
        if len(calls) == 3:
            os.kill(os.getpid(), number)

    monkeypatch.setattr(owner, name, interrupt_the_third)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell may ignore it.
    try:
        assert quantize(source, tmp_path, "mxfp4", "--max_shard_size", "100KB") == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert calls == [[], [], []] and not list(tmp_path.iterdir())


def peak_growth(small, large, out):
    quantize(small, out / "small", "fp8_channel")  # Pages the code in.
    before = resident("VmRSS")
    assert quantize(large, out / "large", "fp8_channel") == 0
    return resident("VmHWM") - before


def test_less_than_two_shards_are_in_memory(source, tmp_path):
    """Of eight, mapped pages included. A new process has a clean peak."""
    config = Draft.read(source).config | {"num_hidden_layers": 6, "mlp_only_layers": []}
    config |= {"moe_intermediate_size": 256, "num_local_experts": 64, "num_experts": 64}
    weight, tensors = torch.randn(256, 256).bfloat16(), {}
    for layer in range(8):  # The last two are only copied.
        prefix = f"model.layers.{layer}.mlp"
        tensors[f"{prefix}.gate.weight"] = weight[:64].clone()
        for part in (f"{e}.{name}_proj" for e in range(64) for name in ("gate", "up", "down")):
            tensors[f"{prefix}.experts.{part}.weight"] = weight.clone()
    large = Draft(config, tensors).save(tmp_path / "source", lambda name: name.split(".")[2])
    shard = (large / "model-0.safetensors").stat().st_size
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        growth = pool.apply(peak_growth, [source, large, tmp_path])
    print(f"the peak grew by {growth / shard:.2f} shards of {shard / 1e6:.0f} MB")
    assert growth < 2 * shard


@pytest.mark.parametrize("format", ["mxint4", "nvfp4", "fp8_block"])
def test_version_1_is_still_read_and_written(out, format):
    """The sample is one block of two experts, with the BF16 from which it was made."""
    source, sample = RELEASED / "source", RELEASED / format
    x = torch.linspace(-2, 2, 4 * 32).view(4, 32)
    assert torch.equal(mf.load_block(sample)(x), mf.load_block(source, quantize=format)(x))
    quantize(source, out, format)
    assert Draft.read(out).config == Draft.read(sample).config
    assert_same_tensors(tensors_in(out), tensors_in(sample))


@pytest.mark.parametrize(
    ("version", "kind", "cause"),
    [(2, NotImplementedError, "is 2, but .* up to 1"), ("1", ValueError, "is '1', not an integer")],
)
@pytest.mark.parametrize("load", [mf.load_block, mf.from_pretrained])
def test_another_version_is_refused_before_any_weights(tmp_path, load, version, kind, cause):
    config = Draft.read(RELEASED / "mxint4").config | {"moefuse_format_version": version}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(kind, match=f"moefuse_format_version {cause}"):
        load(tmp_path)
