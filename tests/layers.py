"""What the layer's tests share. The fuzzer supplies the random layers and the guarded buffers."""

import itertools

import torch

import moefuse as mf
from moefuse.fuzz._buffers import Captured, guarded, poisoned, same_bits
from moefuse.fuzz._layers import (
    FORMATS,
    INT4_FORMATS,
    Random,
    map_weights,
    random_arguments,
    weights_of,
)
from oracle import Expected

__all__ = ["INT4_FORMATS", "Captured", "guarded", "same_bits", "weights_of"]  # Passed on.

FAST_PAIRS = [("mxfp4", "fp8_token"), ("nvfp4", "fp8_token"), ("mxint4", "fp8_token")]
QUANTIZED_PAIRS = [
    ("fp8_tensor", "fp8_tensor"),
    ("fp8_tensor", "fp8_token"),
    ("fp8_channel", "fp8_token"),
    ("fp8_block", "fp8_block"),
    ("mxfp8", "mxfp8"),
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp8"),
    ("mxfp4", "mxfp4"),
    *FAST_PAIRS,
]
PAIRS = [(format, "bf16") for format in FORMATS] + QUANTIZED_PAIRS
# One of each kind of kernel.
SOME_PAIRS = [("bf16", "bf16"), ("mxfp4", "bf16"), ("fp8_block", "fp8_block"), ("nvfp4", "nvfp4")]


def random_layer(backend, *formats, **options):
    return {"backend": backend.name} | random_arguments(backend.device, *formats, **options)


def random_input(layer, tokens, top_k=2, seed=1):
    """x, and routes that favour the last experts."""
    random = Random(layer.device, seed)
    x = random.normal(tokens, layer.hidden_size).bfloat16()
    favour = torch.linspace(0, 0.5, layer.num_experts, device=layer.device)
    ids = (random.uniform(tokens, layer.num_experts) + favour).topk(top_k).indices.int()
    return x, mf.Routes(ids, random.uniform(tokens, top_k) + 0.25)


def run_poisoned(layer, x, routing):
    top_k = routing.ids.shape[-1] if isinstance(routing, mf.Routes) else None
    size = layer.workspace_size(x.shape[:-1].numel(), top_k)
    dtype = x.dtype if isinstance(x, torch.Tensor) else torch.bfloat16
    out = poisoned(x.shape, dtype, layer.device)
    return layer(x, routing, out=out, workspace=poisoned(size, torch.uint8, layer.device))


def expected_of(layer, arguments, x, routes, on_gpu=None):
    if layer.act_format != "adaptive":
        return Expected(arguments, x, routes, on_gpu)
    return Expected.as_planned(layer.plan(*routes.ids.shape), arguments, x, routes, on_gpu)


def fewest_large(layer, top_k=2):
    """The fewest tokens that an adaptive layer runs in FP8."""
    return next(n for n in itertools.count(1) if layer.plan(n, top_k).act_format == "fp8_token")


def check_layer(arguments, tokens=19, top_k=2):
    layer = mf.MoE(**arguments)
    x, routes = random_input(layer, tokens, top_k)
    Expected(arguments, x, routes).check(run_poisoned(layer, x, routes))


def check_every_tactic(layer, arguments, x, routes):
    """Reports all the tactics that fail, not only the first."""
    expected = expected_of(layer, arguments, x, routes)
    tactics = layer.tactics(*routes.ids.shape)
    assert tactics
    failures = []
    for tactic in tactics:
        layer.force_tactic(tactic)
        if mismatch := expected.mismatch(run_poisoned(layer, x, routes)):
            failures.append(f"{len(x)} tokens, {tuple(tactic)}: {mismatch}")
    layer.force_tactic(None)
    assert not failures, "\n".join([f"{len(failures)} of {len(tactics)} tactics fail", *failures])


def select_experts(arguments, experts):
    return map_weights(arguments, lambda part: part[experts])
