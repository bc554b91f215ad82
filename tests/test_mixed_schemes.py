"""Checkpoints whose parts are quantised in different ways. Each part keeps its own format."""

import re

import pytest
import torch

import moefuse as mf
from checkpoint_tools import Draft, random_model, relative_error
from dialects import DIALECTS, GPTQ, auto_round, modelopt, quark, quark_ints
from formula_block import BLOCK, FormulaBlock, write_projection
from moefuse.cli import main


def compressed(*names):
    """A group for each dialect. The tensors say which projection is in which."""
    groups = {}
    for name in {*names} - {"bf16"}:
        settings = DIALECTS[name].settings
        groups[name] = settings["config_groups"]["group_0"] | {"format": settings["format"]}
    return {
        "quant_method": "compressed-tensors",
        "format": "mixed-precision",
        "config_groups": groups,
    }


def mixed_precision(algorithms):
    layers = {name: {"quant_algo": algorithm} for name, algorithm in algorithms.items()}
    return modelopt("MIXED_PRECISION") | {"quantized_layers": layers}


COMPRESSED = ["bf16", *(name for name in DIALECTS if name.startswith("ct-"))]
QUARK_OVERRIDES = {
    f"{BLOCK}.experts.1.*": {"weight": quark_ints("uint4", 64, False)},
    "*.experts.2.*": DIALECTS["quark-mxfp4"].settings["global_quant_config"],
    "*.experts.[12].*": {"weight": quark_ints("int4", 64, False)},  # Never the first match.
}
MIXTURES = {
    "compressed-tensors": (compressed(*COMPRESSED), [*COMPRESSED, "ct-nvfp4", "bf16"]),
    "modelopt": (
        mixed_precision(
            {
                f"{BLOCK}.experts.{e}": name
                for e, name in enumerate(["NVFP4", "FP8", "MXFP8", "NVFP4"])
            }
        ),
        ["modelopt-nvfp4", "modelopt-fp8", "modelopt-mxfp8", "modelopt-nvfp4", "bf16"],
    ),
    "quark": (
        quark(quark_ints("int4", 64, True)) | {"layer_quant_config": QUARK_OVERRIDES},
        ["quark-int4", "quark-uint4", "quark-mxfp4", "quark-int4"],
    ),
    "auto-round": (
        auto_round(
            None,
            extra_config={
                r".*experts\.1\..*": {"sym": False},
                r".*experts\.2\..*": {"bits": 16, "data_type": "float"},
            },
        ),
        ["auto-round", "auto-round-gptq", "bf16", "auto-round"],
    ),
    # The symmetric experts hold the first version's 7, although the config names the second.
    "gptq": (
        GPTQ | {"checkpoint_format": "gptq_v2", "dynamic": {r"+:.*experts\.1\..*": {"sym": False}}},
        ["gptq", "gptq-v2", "gptq"],
    ),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_of_one_layer(tmp_path, device, name):
    settings, experts = MIXTURES[name]
    written = FormulaBlock(settings, experts)
    block = mf.load_block(written.draft.save(tmp_path), device=device, act_format="bf16")
    assert block.formats == ("+".join(dict.fromkeys(DIALECTS[e].runs_as for e in experts)),) * 2
    written.assert_held_by(block)
    assert written.worst_error(block) < 0.015
    assert written.worst_error(mf.load_block(tmp_path, device=device)) < 0.12
    assert main(["check", str(tmp_path), "--device", str(device)]) == 0


def test_every_pair_of_formats_for_w1_and_w2(tmp_path, device):
    for w1 in COMPRESSED:
        experts = [(w1, w1, w2) for w2 in COMPRESSED]
        written = FormulaBlock(compressed(*COMPRESSED), experts, hidden=128)
        block = mf.load_block(written.draft.save(tmp_path / w1), device=device)
        written.assert_held_by(block)
        assert written.worst_error(block) < 0.12


@pytest.fixture
def mixed(tmp_path):
    written = FormulaBlock(*MIXTURES["modelopt"])
    written.draft.save(tmp_path)
    return written


def test_a_mixed_block_is_called_like_any_other(mixed, tmp_path, device):
    block, x = mf.load_block(tmp_path, device=device, act_format="bf16"), mixed.x.to(device)
    y, logits = block(x), block.router_logits(x)
    assert torch.equal(block(x.bfloat16().view(4, 6, -1)), y.bfloat16().view(4, 6, -1))
    assert block(x[:0]).shape == (0, block.hidden_size)
    for routing in (None, logits, block.router(logits)):
        assert torch.equal(block.experts(x, routing), y)
    assert [layer.local_experts for layer in block.experts.layers] == [2, 1, 1, 1]
    experts = (
        name for name in mixed.draft.tensors if re.search(r"experts.*(weight|t_scale|_2)$", name)
    )
    assert block.nbytes == sum(mixed.draft.tensors[n].nbytes for n in experts if "input" not in n)
    with pytest.raises(NotImplementedError, match="backward"):
        block(x.clone().requires_grad_()).sum().backward()


def test_a_mixed_block_compiles_whole(mixed, tmp_path, device):
    block, x = mf.load_block(tmp_path, device=device), mixed.x.to(device)
    assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), block(x))


@pytest.mark.gpu
def test_a_mixed_block_in_a_cuda_graph(mixed, tmp_path):
    block, x = mf.load_block(tmp_path, device="cuda"), mixed.x.cuda()
    expected = block(x.flip(0))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = block(x)
    x.copy_(x.flip(0))
    graph.replay()
    assert torch.equal(y, expected)


def test_options_that_suit_only_some_experts(tmp_path):
    experts = ["bf16", "modelopt-fp8", "bf16"]
    FormulaBlock(modelopt("FP8"), experts).draft.save(tmp_path)
    with pytest.raises(ValueError, match="already fp8_tensor"):
        mf.load_block(tmp_path, quantize="mxfp4")
    with pytest.raises(NotImplementedError, match="fp8_tensor"):
        mf.load_block(tmp_path, act_format="fp8_tensor")


def test_zero_points_that_only_one_scheme_may_lack(tmp_path):
    experts = ["ct-int4-g32", "ct-int4-asym"]
    draft, name = FormulaBlock(compressed(*experts), experts).draft, f"{BLOCK}.experts.1.down_proj"
    del draft.tensors[f"{name}.weight_zero_point"]
    with pytest.raises(ValueError, match=f"{name}.weight_zero_point is missing"):
        mf.load_block(draft.save(tmp_path))


# The dialects of: attention, the shared experts, layer 0's experts, layer 1's even and odd experts.
MODELS = {
    "compressed-tensors": ("ct-fp8-block", "ct-mxfp8", "ct-nvfp4", "ct-int4-asym", "ct-mxfp4"),
    "modelopt": ("modelopt-fp8", "modelopt-mxfp8", "bf16", "modelopt-nvfp4", "modelopt-fp8"),
    "v4-nvfp4": ("v4-fp8-ue8m0", "v4-fp8", "v4-nvfp4", "v4-fp4", "v4-nvfp4"),
    "m3-nvfp4": ("m3-mxfp8", "m3-mxfp8", "m3-nvfp4", "m3-nvfp4", "bf16"),
    "auto-round": ("auto-round", "bf16", "auto-round", "bf16", "auto-round"),
    "quark-uint4": ("quark-uint4", "quark-uint4", "quark-uint4", "bf16", "quark-uint4"),
}
MODELS |= {f"only-{name}": (name,) * 5 for name in DIALECTS if name != "mxfp4"}
MIXED_SETTINGS = {
    "compressed-tensors": compressed(*COMPRESSED),
    "modelopt": MIXTURES["modelopt"][0],
}
PLACES = (r"self_attn\.", r"shared_expert\.", r"0\.mlp\.experts", r"experts\.[02]", r"experts\.")


@pytest.mark.filterwarnings("ignore:do not load this checkpoint")
@pytest.mark.parametrize("name", MODELS)
def test_attention_layers_and_experts_of_a_whole_model(tmp_path, device, name):
    transformers = pytest.importorskip("transformers")
    sizes = dict.fromkeys(
        ("hidden_size", "moe_intermediate_size", "shared_expert_intermediate_size"), 128
    )
    # With every expert chosen, no rounding can change a route.
    random_model("qwen2_moe", **sizes, num_experts=4, num_experts_per_tok=4).save_pretrained(
        tmp_path / "plain"
    )
    plain, draft = (Draft.read(tmp_path / "plain") for _ in range(2))
    for key, tensor in plain.tensors.items():
        places = zip(PLACES, MODELS[name], strict=True)
        dialect = next((each for place, each in places if re.search(place, key)), None)
        if dialect and key.endswith("proj.weight"):
            values, stored = write_projection(dialect, tensor.shape)
            tensor.copy_(values)
            del draft.tensors[key]
            draft.tensors |= {
                key.removesuffix("weight") + role: each for role, each in stored.items()
            }
    settings = MIXED_SETTINGS.get(name) or DIALECTS[name.removeprefix("only-")].settings
    draft.config["quantization_config"] = settings
    stock = transformers.AutoModelForCausalLM.from_pretrained(plain.save(tmp_path / "plain"))
    model = mf.from_pretrained(
        draft.save(tmp_path / "mixed"), device=device, act_format="bf16", progress=False
    )
    ids = torch.arange(3, 27).view(2, 12)
    assert relative_error(model(ids.to(device)).logits.cpu(), stock(ids).logits) < 0.015
    for layer, dialects in enumerate((MODELS[name][2:3], MODELS[name][3:])):
        formats = "+".join(dict.fromkeys(DIALECTS[each].runs_as for each in dialects))
        assert model.model.layers[layer].mlp.formats == (formats, formats)
    model.save_pretrained(tmp_path / "saved")
    again = mf.from_pretrained(tmp_path / "saved", device=device, act_format="bf16", progress=False)
    assert torch.equal(*(each(ids.to(device)).logits for each in (model, again)))
