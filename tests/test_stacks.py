"""Experts that a file holds in stacks: as transformers re-saves them, and with their scales."""

import re

import pytest
import torch

import moefuse as mf
from checkpoint_tools import Draft, random_model, relative_error
from dialects import DIALECTS
from families import RELEASES, build_model, random_tokens
from formula_block import BLOCK, PROJECTIONS, FormulaBlock
from moefuse.checkpoints._dialects import Dialect
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._settings import Settings
from moefuse.checkpoints._stored_experts import StoredExperts
from samples import COMMON, FAMILIES, IN_TRANSFORMERS


def resaved(model, folder):
    model.save_pretrained(folder, save_original_format=False)
    assert not any(re.search(r"experts\.\d", name) for name in Draft.read(folder).tensors)
    return folder


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in IN_TRANSFORMERS])
def test_a_resaved_model(tmp_path, family):
    pytest.importorskip("transformers")
    (count_key, width_key), settings = FAMILIES[family]
    sizes = {count_key: 4, width_key: 32, "num_experts_per_tok": 1 if "llama4" in family else 2}
    stock = random_model(family, **COMMON | settings | sizes)
    stock.save_pretrained(tmp_path / "original")
    folders = tmp_path / "original", resaved(stock, tmp_path / "resaved")
    x, ids = random_tokens()
    assert torch.equal(*(mf.load_block(folder)(x) for folder in folders))
    ids %= COMMON["vocab_size"]
    logits = mf.from_pretrained(folders[1], progress=False)(ids, use_cache=False).logits
    assert relative_error(logits, stock(ids, use_cache=False).logits) < 0.02


@pytest.mark.parametrize("name", [name for name in RELEASES if name != "kimi-k3"])
def test_a_resaved_release(tmp_path, name):
    model = build_model(name, tmp_path / "original")
    folder, (x, ids) = resaved(model.stock, tmp_path / "resaved"), random_tokens()
    for layer in RELEASES[name].layers:
        y = mf.load_block(folder, layer)(x, ids)
        assert relative_error(y, model.compute(layer, x, ids)) < 0.01


def stack_experts(written, name_of, fuse):
    """Replaces each role's tensors by one stack. With `fuse`, up's rows follow gate's."""
    tensors, count = written.draft.tensors, len(written.values)
    first = f"{BLOCK}.experts.0.down_proj."
    for role in [name.removeprefix(first) for name in tensors if name.startswith(first)]:
        stacks = {}
        for projection in PROJECTIONS:
            parts = [tensors.pop(f"{BLOCK}.experts.{e}.{projection}.{role}") for e in range(count)]
            stacks[projection] = torch.stack(
                [part.view(1, 1) if part.numel() == 1 else part for part in parts]
            )
        if fuse:
            stacks["gate_up_proj"] = torch.cat([stacks.pop(name) for name in PROJECTIONS[:2]], 1)
        tensors |= {name_of(projection, role): stack for projection, stack in stacks.items()}


def as_transformers(projection, role):
    return f"{BLOCK}.experts.{projection}_{role.removeprefix('weight_')}".removesuffix("_weight")


def as_modules(projection, role):
    return f"{BLOCK}.experts.{projection}.{role}"


@pytest.mark.parametrize(
    ("dialect", "name_of", "width"),
    [
        ("fp8-block", as_transformers, 128),
        ("fp8-block", as_transformers, 64),  # Gate and up would share a block, but have one each.
        ("fp8-block", as_transformers, 192),
        ("fp8-ue8m0", as_transformers, 256),
        ("fp8-transformers-static", as_transformers, 256),
        ("m3-mxfp8", as_transformers, 96),
        (
            "v4-fp4",
            lambda name, role: as_transformers(name, role.replace("scale", "scale_inv")),
            96,
        ),
        ("ct-fp8-channel", as_modules, 96),
        ("ct-mxfp4", as_modules, 96),
        ("quark-mxfp8", as_modules, 96),
    ],
)
def test_gate_and_up_in_one_stack(tmp_path, device, dialect, name_of, width):
    written = FormulaBlock(DIALECTS[dialect].settings, [dialect] * 3, width=width)
    stack_experts(written, name_of, fuse=True)
    tensors = written.draft.tensors
    for name in [name for name in tensors if name.endswith("activation_scale")]:
        tensors[name] = tensors[name].amax((1, 2))
    block = mf.load_block(written.draft.save(tmp_path), device=device, act_format="bf16")
    assert block.formats == (DIALECTS[dialect].runs_as,) * 2
    written.assert_held_by(block)
    assert written.worst_error(block) < 0.015


@pytest.mark.parametrize("dialect", ["bf16", "fp8-block", "modelopt-nvfp4", "ct-int4-g32"])
def test_a_stack_for_each_projection(tmp_path, device, dialect):
    """Step's layout."""
    written = FormulaBlock(DIALECTS[dialect].settings, [dialect] * 3, width=192)
    stack_experts(written, lambda name, role: f"model.layers.0.moe.{name}.{role}", fuse=False)
    draft = written.draft
    draft.rename(lambda name: name.replace(".mlp.", ".moe."))
    draft.tensors["model.layers.0.moe.router_bias"] = torch.zeros(3)
    draft.config |= {"model_type": "step3p5", "moe_router_scaling_factor": 1, "share_expert_dim": 0}
    draft.config |= {"swiglu_limits": [0], "swiglu_limits_shared": [0]}
    block = mf.load_block(draft.save(tmp_path), device=device)
    assert block.formats == (DIALECTS[dialect].runs_as,) * 2
    written.assert_held_by(block)


@pytest.mark.parametrize("transposed", [False, True])
def test_square_stacks_without_a_gate(tmp_path, transposed):
    written = FormulaBlock(DIALECTS["fp8-block"].settings, ["fp8-block"] * 3, width=256)
    stack_experts(written, as_transformers, fuse=False)
    draft = written.draft
    draft.tensors = {k: v.mT if transposed else v for k, v in draft.tensors.items()}
    files = Files(draft.save(tmp_path))
    dialect = Dialect(Settings(draft.config["quantization_config"], files.path()))
    shape = {"count": 3, "hidden": 256, "width": 256, "projections": PROJECTIONS[1:]}
    stored = StoredExperts(files, dialect, f"{BLOCK}.", transposed=transposed, **shape)
    for index, (_, *values) in enumerate(written.values):
        found = [each.dequantize(torch.float32, "cpu") for each in stored.expert(index)]
        torch.testing.assert_close(found, values, rtol=0, atol=0)


def test_experts_that_are_stored_twice(tmp_path):
    written = FormulaBlock(None, ["bf16"] * 3)
    name = f"{BLOCK}.experts.2.down_proj.weight"
    stack_experts(written, as_transformers, fuse=True)
    written.draft.tensors[name] = written.values[2][2]
    with pytest.raises(ValueError, match=f"{name} is left over"):
        mf.load_block(written.draft.save(tmp_path))


def test_quantised_experts_under_transformers_names(samples, tmp_path):
    """Quantisers take transformers' stacks apart again, and keep its names."""
    draft = samples.draft("mixtral-modelopt-fp8")
    names = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    draft.rename(lambda name: ".".join(names.get(part, part) for part in name.split(".")))
    x = samples.expected("mixtral-modelopt-fp8")["moe_input"]
    expected = mf.load_block(samples.path("mixtral-modelopt-fp8"))(x)
    assert torch.equal(mf.load_block(draft.save(tmp_path))(x), expected)
