"""A layer of vLLM's with random experts, and what it should compute, for transports and LoRA."""

from typing import NamedTuple

import torch
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.platforms import current_platform
from vllm.v1.worker.workspace import init_workspace_manager

import moefuse as mf

DEVICE = torch.device(current_platform.device_type)
EXPERTS, HIDDEN, WIDTH = 6, 256, 128
SHAPES = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}


class Built(NamedTuple):
    runner: torch.nn.Module
    values: dict[str, torch.Tensor]  # Of all ranks' experts, by vLLM's names.


def normal(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def build(format="bf16", top_k=2, **options):
    if format == "fp8_block":
        options["quant_config"] = Fp8Config(True, weight_block_size=[128, 128])
    init_workspace_manager(DEVICE)
    with DEVICE:
        runner = FusedMoEFactory(
            EXPERTS, top_k, HIDDEN, WIDTH, params_dtype=torch.bfloat16, prefix="experts", **options
        )
    layer, values = runner.routed_experts, {}
    for seed, (shard, shape) in enumerate(SHAPES.items()):
        weights = (normal(EXPERTS, *shape, seed=seed) / shape[1] ** 0.5).bfloat16()
        parts = {"weight": weights}
        if format != "bf16":
            codes = mf.quantize(weights, format)
            parts = {"weight": codes.data, "weight_scale_inv": codes.scale}
            weights = codes.dequantize()
        values[shard] = weights.float()
        for role, stack in parts.items():
            name = f"{'w2' if shard == 'w2' else 'w13'}_{role}"
            for expert, part in enumerate(stack):
                layer.weight_loader(getattr(layer, name), part, name, shard, expert)
    layer.quant_method.process_weights_after_loading(layer)
    return Built(runner, values)


def tokens(count, seed=10):
    """x and the router's logits."""
    return normal(count, HIDDEN, seed=seed).bfloat16(), normal(count, EXPERTS, seed=seed + 100)


def expected(values, x, logits, top_k=2, held=range(EXPERTS), weight_on_input=False):
    """With the weights of a softmax over all experts."""
    weights, ids = logits.softmax(-1).topk(top_k)
    ones = torch.ones_like(weights)
    before, after = (weights, ones) if weight_on_input else (ones, weights)
    inputs = x.float()[:, None] * before[..., None]
    gate, up = (torch.einsum("tkih,tkh->tki", values[w][ids], inputs) for w in ("w1", "w3"))
    after = after * ((ids >= held.start) & (ids < held.stop))
    h = torch.nn.functional.silu(gate) * up
    return torch.einsum("tkhi,tki,tk->th", values["w2"][ids], h, after)
