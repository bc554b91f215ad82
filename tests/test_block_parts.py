"""A loaded block is one call of its layer, and its members give the parts of that call."""

import pytest
import torch

import moefuse as mf
from checkpoint_tools import Operators, relative_error
from samples import SAMPLES

LATENT = "nemotronh-latent-modelopt-w4a16"


@pytest.mark.parametrize("folder", [name for name in SAMPLES if name != LATENT])
def test_an_ordinary_block_is_one_operator(samples, folder, device):
    block = mf.load_block(samples.path(folder), device=device)
    x = samples.expected(folder, device)["moe_input"].view(2, -1, block.hidden_size)
    with Operators() as operators:
        y = block(x)
    assert operators.seen == ["moefuse"]
    assert torch.equal(y, block(x))


@pytest.mark.parametrize(
    ("folder", "options", "includes_shared"),
    [
        ("deepseekv3-fp8-block", {}, True),
        ("deepseekv3-quark-mxfp4", {}, True),
        ("glm4moe-ct-fp8-channel", {}, True),
        ("llama4-bf16", {}, True),
        ("llama4-bf16", {"quantize": "fp8_channel"}, False),
        ("kimik2-ct-int4-g32", {}, False),  # Another format.
        ("nemotronh-modelopt-nvfp4", {}, False),  # Another width.
        ("qwen2moe-ct-int4-asym", {}, False),
        ("qwen3next-gptq-v2", {}, False),  # A gate.
    ],
)
def test_experts_include_only_a_shared_expert_like_themselves(
    samples, device, folder, options, includes_shared
):
    block = mf.load_block(samples.path(folder), device=device, **options)
    x = samples.expected(folder, device)["moe_input"].float()
    logits = block.router_logits(x)
    ids, weights = block.router(logits)
    nowhere = mf.Routes(torch.full_like(ids, -1), weights)
    shared = block.experts(x, nowhere)
    assert shared.any() == includes_shared
    missing = block._compose(x, nowhere) - shared
    assert missing.any() != includes_shared
    for routing in (logits, mf.Routes(ids, weights)):
        assert relative_error(block.experts(x, routing) + missing, block(x)) < 1e-3


@pytest.mark.parametrize(
    ("stored", "held", "nudge"),
    [
        (torch.bfloat16, torch.bfloat16, 0),
        (torch.float32, torch.bfloat16, 0),
        (torch.float16, torch.float16, 2**-9),
        (torch.float32, torch.float32, 2**-14),
    ],
)
def test_a_routers_weight_is_neither_narrowed_nor_widened(
    samples, tmp_path, device, stored, held, nudge
):
    source = samples.draft("gptoss-bf16")
    name = "model.layers.0.mlp.router"
    weight = (source.tensors[f"{name}.weight"].float() * (1 + nudge)).to(stored)
    source.tensors[f"{name}.weight"] = weight
    block = mf.load_block(source.save(tmp_path), device=device)
    assert block.router.weight.dtype == held
    assert torch.equal(block.router.weight.cpu().float(), weight.float())
    x = torch.randn(2, 3, block.hidden_size, generator=torch.Generator().manual_seed(0))
    expected = x.double() @ weight.double().T + source.tensors[f"{name}.bias"]
    logits = block.router_logits(x.to(device))
    assert logits.dtype == torch.float32
    assert relative_error(logits.cpu(), expected) < 2e-6
