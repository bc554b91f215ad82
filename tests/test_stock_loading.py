"""Stock transformers reads what moefuse writes, except where moefuse says that it does not."""

import re

import pytest
import torch

import moefuse as mf
from checkpoint_tools import random_model, relative_error
from samples import FAMILIES, IN_TRANSFORMERS, SAMPLES
from test_every_family import MODEL_TYPES, load, logits, saved
from written import FORMATS, quantize, save_qwen

transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

WARNING = "do not load this checkpoint with stock transformers"


def load_stock(folder, kind=transformers.AutoModelForCausalLM):
    """With the experts expanded to BF16, on a machine with a GPU too."""
    config = transformers.AutoConfig.from_pretrained(folder)
    if settings := getattr(config, "quantization_config", None):
        settings["dequantize"] = True
    model, report = kind.from_pretrained(
        folder, config=config, dtype=torch.bfloat16, output_loading_info=True
    )
    return model, report["missing_keys"]


def reads_right(source, out, error, kind=transformers.AutoModelForCausalLM):
    """Whether its experts differ from the source's by the reported error, and nothing else does."""
    expected = load_stock(source, kind)[0].state_dict()
    try:
        model, missing = load_stock(out, kind)
    except (RuntimeError, ValueError):
        return False
    found = model.state_dict()
    for name, module in model.named_modules():
        if type(module).__name__ == "SequentialLlama4TextExperts":  # Holds them one by one.
            w1 = [torch.cat((each.gate_proj.weight, each.up_proj.weight)) for each in module]
            found[f"{name}.gate_up_proj"] = torch.stack(w1).mT
            found[f"{name}.down_proj"] = torch.stack([each.down_proj.weight for each in module]).mT
    experts = [name for name in expected if re.search(r"experts\.(gate_up|up|down)_proj$", name)]
    if missing or any(found[name].shape != expected[name].shape for name in experts):
        return False
    others = expected.keys() - experts
    assert all(torch.equal(found[k].bfloat16(), expected[k].bfloat16()) for k in others)
    # The experts of a vision tower may have been left as they were.
    experts = [name for name in experts if not found[name].equal(expected[name])]
    stacks = (torch.cat([each[name].flatten() for name in experts]) for each in (found, expected))
    return relative_error(*stacks) == pytest.approx(error, abs=0.001)


def write(source, out, format, capsys):
    """The reported error, and whether the command warned of transformers."""
    assert quantize(source, out, format) == 0
    report = capsys.readouterr()
    return float(re.search(r"all experts ([\d.]+)%", report.out)[1]) / 100, WARNING in report.err


@pytest.mark.parametrize(
    ("format", "width"), [*((format, 128) for format in FORMATS), ("fp8_block", 192)]
)
def test_every_format(tmp_path, capsys, format, width):
    source, out = save_qwen(tmp_path / "source", 256, width), tmp_path / "out"
    error, warned = write(source, out, format, capsys)
    assert warned == (format in ("nvfp4", "mxfp8") or width == 192)
    assert reads_right(source, out, error) != warned
    if not warned:
        ids = torch.arange(3, 15).view(2, 6)
        ours = mf.from_pretrained(out, dtype=torch.float32, progress=False)
        assert relative_error(load_stock(out)[0].float()(ids).logits, ours(ids).logits) < 0.01


@pytest.mark.parametrize("format", ["mxint4", "fp8_block"])
@pytest.mark.parametrize(
    "family", ["mixtral", "deepseek_v3", "nemotron_h", "llama4_text", "granitemoe"]
)
def test_packed_codes_and_blocks_under_each_familys_names(tmp_path, capsys, family, format):
    (count, width), settings = FAMILIES[family]
    sizes = {"num_hidden_layers": 1, "hidden_size": 128, width: 128, count: 4}
    sizes["num_experts_per_tok"] = 1
    model = random_model(family, **sizes | settings)
    model.bfloat16().save_pretrained(source := tmp_path / "source")
    error, warned = write(source, tmp_path / "out", format, capsys)
    assert reads_right(source, tmp_path / "out", error) != warned


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_every_family(tmp_path, capsys, model_type):
    kind = type(saved(model_type, source := tmp_path / "source"))
    error, warned = write(source, tmp_path / "out", "fp8_channel", capsys)
    assert reads_right(source, tmp_path / "out", error, kind) != warned


@pytest.mark.parametrize(
    "model_type", ["mixtral", "deepseek_v4", "nemotron_h", "granitemoe", "phimoe", "minimax_m3_vl"]
)
def test_a_source_with_transformers_own_names(tmp_path, capsys, model_type):
    kind = type(saved(model_type, source := tmp_path / "source", save_original_format=False))
    error, warned = write(source, tmp_path / "out", "fp8_channel", capsys)
    assert reads_right(source, tmp_path / "out", error, kind) != warned
    model = load(source, quantize="fp8_channel")
    assert torch.equal(logits(load(tmp_path / "out")), logits(model))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(load(tmp_path / "saved")), logits(model))


def test_gpt_oss_in_its_own_dialect(samples, tmp_path, capsys):
    error, warned = write(samples.path("gptoss-bf16"), tmp_path, "mxfp4", capsys)
    assert reads_right(samples.path("gptoss-bf16"), tmp_path, error) and not warned


@pytest.mark.parametrize("name", [k for k, v in SAMPLES.items() if v.family not in IN_TRANSFORMERS])
def test_what_save_pretrained_writes_of_each_dialect(samples, tmp_path, recwarn, name):
    mf.from_pretrained(samples.path(name), progress=False).save_pretrained(tmp_path)
    expected = samples.expected(name)
    try:
        found = load_stock(tmp_path)[0].float()(expected["input_ids"], use_cache=False).logits
    except (RuntimeError, ValueError):
        found = torch.zeros_like(expected["logits"])
    warned = any(WARNING in str(each.message) for each in recwarn)
    assert (relative_error(found, expected["logits"]) < 0.05) != warned
