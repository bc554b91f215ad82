"""The loaders give adaptive activations to four-bit routed experts, and to nothing else."""

import pytest
import torch

import moefuse as mf
from checkpoint_tools import random_model, relative_error
from dialects import modelopt
from formula_block import FormulaBlock
from layers import fewest_large
from test_mixed_schemes import MIXTURES

ADAPTIVE = {"act_format": "adaptive", "allow_requantize": True}
FOUR_BITS = [
    "gptoss-mxfp4",
    "qwen3moe-modelopt-nvfp4",
    "deepseekv3-quark-mxfp4",
    "kimik2-ct-int4-g32",
    "nemotronh-modelopt-nvfp4",
    "nemotronh-latent-modelopt-w4a16",
]


def assert_adapts(block, plain, layer):
    """`plain` has BF16 activations."""
    large = fewest_large(layer, block.router.top_k)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(large, block.hidden_size, generator=generator).to(block.device)
    assert relative_error(block(x[:-1]), plain(x[:-1])) < 0.005
    assert 0.005 < relative_error(block(x), plain(x)) < 0.1


@pytest.mark.parametrize("folder", FOUR_BITS)
def test_a_block(samples, folder, device):
    block = mf.load_block(samples.path(folder), device=device, **ADAPTIVE)
    plain = mf.load_block(samples.path(folder), device=device, act_format="bf16")
    assert block.nbytes == plain.nbytes
    assert_adapts(block, plain, block.experts)


def test_four_bit_experts_among_others(tmp_path, device):
    FormulaBlock(*MIXTURES["modelopt"]).draft.save(tmp_path)
    block = mf.load_block(tmp_path, device=device, **ADAPTIVE)
    plain = mf.load_block(tmp_path, device=device)
    formats, usual = ([layer.act_format for layer in b.experts.layers] for b in (block, plain))
    assert formats == ["adaptive", *usual[1:]] and usual[0] == "bf16"
    assert_adapts(block, plain, block.experts.layers[0])


def test_a_layer_that_was_left_unquantised(tmp_path):
    FormulaBlock(modelopt("NVFP4"), ["bf16"] * 3).draft.save(tmp_path)
    assert mf.load_block(tmp_path, **ADAPTIVE).experts.act_format == "bf16"
    assert mf.load_block(tmp_path, quantize="mxfp4", **ADAPTIVE).experts.act_format == "adaptive"


@pytest.mark.parametrize(
    ("folder", "quantize", "format"),
    [
        ("mixtral-bf16", None, "bf16"),
        ("mixtral-bf16", "fp8_block", "fp8_block"),
        ("deepseekv3-fp8-block", None, "fp8_block"),
        ("qwen2moe-ct-int4-asym", None, "int4"),
    ],
)
def test_a_block_without_such_experts_is_refused(samples, folder, quantize, format):
    with pytest.raises(NotImplementedError, match=f"act_format is adaptive, but w1 is {format},"):
        mf.load_block(samples.path(folder), quantize=quantize, **ADAPTIVE)


@pytest.mark.gpu
def test_rounding_needs_permission(samples):
    with pytest.raises(NotImplementedError, match="allow_requantize=True"):
        mf.load_block(samples.path("qwen3moe-modelopt-nvfp4"), device="cuda", act_format="adaptive")


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "mxint4"])
def test_a_model_with_a_shared_expert(tmp_path, device, format):
    pytest.importorskip("transformers")
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "num_experts": 4}
    random_model("qwen2_moe", **sizes, num_experts_per_tok=2).save_pretrained(tmp_path)
    options = {"device": device, "quantize": format, "progress": False}
    model, plain = (mf.from_pretrained(tmp_path, **options, **more) for more in (ADAPTIVE, {}))
    ids = torch.arange(3, 15, device=device)[None]
    assert relative_error(model(ids).logits, plain(ids).logits) < 0.015
    for own, other in zip(model.model.layers, plain.model.layers, strict=True):
        assert_adapts(own.mlp, other.mlp, own.mlp.experts)
