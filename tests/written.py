"""Helpers for the checkpoints that moefuse writes."""

import torch
from safetensors.torch import load_file

from checkpoint_tools import random_model
from moefuse.cli import main

FORMATS = ["fp8_tensor", "fp8_channel", "fp8_block", "mxfp8", "nvfp4", "mxfp4", "mxint4", "int4"]


def quantize(source, out, format, *flags):
    return main(["quantize", str(source), str(out), "--format", format, *flags])


def tensors_in(folder):
    shards = map(load_file, folder.glob("*.safetensors"))
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def same_bits(a, b):
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(*(each.reshape(-1).view(torch.uint8) for each in (a, b)))


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    assert not [name for name in expected if not same_bits(actual[name], expected[name])]


def save_qwen(folder, hidden=128, width=128, **options):
    """Two layers, of which only the first has experts, with a stand-in for a tokenizer."""
    sizes = {"hidden_size": hidden, "moe_intermediate_size": width, "num_experts": 4}
    model = random_model("qwen3_moe", **sizes, mlp_only_layers=[1], head_dim=32)
    model.bfloat16().save_pretrained(folder, **options)
    (folder / "tokenizer.json").write_text('{"version": "1.0"}')
    return folder
