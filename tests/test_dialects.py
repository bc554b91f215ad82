"""Every dialect decodes to the values that were written, and the docs list them all."""

import copy
import re
from collections import defaultdict
from pathlib import Path

import pytest

import moefuse as mf
from checkpoint_tools import Draft, relative_error
from dialects import DIALECTS
from families import build_model, random_tokens
from formula_block import BLOCK, FormulaBlock, write_projection
from moefuse.checkpoints import _dialects
from moefuse.checkpoints._settings import Settings, read_object

QUANTIZED = [name for name in DIALECTS if DIALECTS[name].write]


def one_dialect(name, **sizes):
    return FormulaBlock(DIALECTS[name].settings, [name] * 3, **sizes)


@pytest.mark.parametrize("name", DIALECTS)
def test_a_block_holds_and_computes_what_was_written(tmp_path, device, name):
    written = one_dialect(name, width=128 if name == "awq" else 192)  # 192 ends inside a block.
    block = mf.load_block(written.draft.save(tmp_path), device=device, act_format="bf16")
    assert block.formats == (DIALECTS[name].runs_as,) * 2
    written.assert_held_by(block)
    assert written.worst_error(block) < 0.015


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_missing_tensor_is_refused_or_changes_nothing(tmp_path, name):
    written = one_dialect(name, hidden=128)
    tensors, prefix = written.draft.tensors, f"{BLOCK}.experts.2.down_proj"
    for missing in [each for each in tensors if each.startswith(prefix)]:
        written.draft.tensors = {key: part for key, part in tensors.items() if key != missing}
        try:
            block = mf.load_block(written.draft.save(tmp_path / missing), act_format="bf16")
        except ValueError as error:
            assert f"model.safetensors: {prefix}" in str(error)
        else:
            written.assert_held_by(block)


@pytest.mark.parametrize(
    ("name", "limit"), [("fp8-transformers-static", 0.1), ("quark-nvfp4", 0.4), ("m3-nvfp4", 0.4)]
)
def test_static_activation_scales_under_other_names(tmp_path, name, limit):
    written = one_dialect(name)
    block = mf.load_block(written.draft.save(tmp_path), act_format=DIALECTS[name].runs_as)
    assert 0.015 < written.worst_error(block) < limit


@pytest.mark.parametrize(
    ("name", "other", "cause"),
    [("quark-int4", "quark-uint4", "is not zero"), ("quark-uint4", "quark-int4", "is zero")],
)
def test_quarks_codes_with_another_sign_than_the_configs(tmp_path, name, other, cause):
    draft = FormulaBlock(DIALECTS[name].settings, [name, other]).draft
    with pytest.raises(ValueError, match=f"experts.1.gate_proj.weight_zero_point {cause}"):
        mf.load_block(draft.save(tmp_path))


# The dialects of a release's routed experts, and of its shared ones.
AS_RELEASED = [
    ("deepseek-v4", "v4-fp4", "v4-fp8-ue8m0"),
    ("deepseek-v4", "v4-fp8", "v4-fp8"),
    ("deepseek-v4", "v4-nvfp4", "v4-fp8-ue8m0"),
    ("kimi-k3", "ct-mxfp4", "bf16"),
    ("minimax-m3", "m3-mxfp8", "m3-mxfp8"),
    ("minimax-m3", "m3-nvfp4", "m3-mxfp8"),
    ("glm-5", "modelopt-nvfp4", "modelopt-nvfp4"),
]


def in_whole_groups(size):
    return -(-size // 32) * 32


@pytest.mark.parametrize(("name", "routed", "shared"), AS_RELEASED)
def test_a_release_in_its_dialect(tmp_path, device, name, routed, shared):
    """Against the same block with the values that the codes stand for."""
    plain = build_model(name, tmp_path / "stock").draft
    text = plain.config.get("text_config", plain.config)
    for key in [key for key in text if key.endswith("intermediate_size")]:
        text[key] = in_whole_groups(text[key])
    draft, (x, ids) = Draft(copy.deepcopy(plain.config), dict(plain.tensors)), random_tokens()
    text = draft.config.get("text_config", draft.config)
    text["quantization_config"] = dict(DIALECTS[routed].settings)
    if "expert_dtype" in text["quantization_config"]:
        text["expert_dtype"] = text["quantization_config"].pop("expert_dtype")
    for key in [key for key in plain.tensors if "experts." in key]:
        shape = list(map(in_whole_groups, draft.tensors.pop(key).shape))
        plain.tensors[key], stored = write_projection(shared if "shared" in key else routed, shape)
        draft.tensors |= {key.removesuffix("weight") + role: each for role, each in stored.items()}
    expected = mf.load_block(plain.save(tmp_path / "plain"))(x, ids)
    block = mf.load_block(draft.save(tmp_path / "packed"), device=device, act_format="bf16")
    assert block.formats == (DIALECTS[routed].runs_as,) * 2
    assert relative_error(block(x.to(device), ids.to(device)).cpu(), expected) < 0.01


@pytest.mark.parametrize("name", DIALECTS)
def test_the_settings_alone_name_the_format(name):
    settings = Settings(DIALECTS[name].settings or {}, Path("config.json"))
    format, group_size = _dialects.declared_format(settings)
    assert DIALECTS[name].runs_as in ({format, "mxint4"} if group_size == 32 else {format})


def test_the_docs_list_every_dialect_and_its_formats():
    page = (Path(__file__).parents[1] / "docs/checkpoints.md").read_text(encoding="utf-8")
    table = page.split("| `quant_method` | Stored as | Runs as |\n")[1].split("\n\n")[0]
    listed, tested, method = defaultdict(set), defaultdict(set), None
    for row in table.splitlines()[1:]:
        _, first, _, formats, _ = row.split("|")
        method = first.split("`")[1] if "`" in first else method
        listed[method].update(re.findall(r"`(\w+)`", formats))
    for dialect in DIALECTS.values():
        tested[(dialect.settings or {}).get("quant_method")].add(dialect.runs_as)
    assert listed == tested
    assert {*listed} == {*_dialects._DIALECTS}
    assert all(f"`{algorithm}`" in table for algorithm in _dialects._MODELOPT_ALGORITHMS)


def test_the_released_models_settings_are_understood(vectors):
    found = {}
    for file in vectors.glob("configs/*/*.json"):
        top = Settings(read_object(file), file)
        sections = (top, top.section("text_config"))
        for settings in (
            *(s.section("quantization_config") for s in sections),
            top.section("quantization"),
        ):
            if settings:
                named = Settings({"quant_method": "modelopt"} | settings.values, file)
                _dialects.Dialect(named)
                found[file.parent.name] = _dialects.declared_format(named)[0]
    assert len(found) >= 22
    for name, format in found.items():
        assert (format == "nvfp4") == name.endswith("NVFP4") and format is not None, name
