"""Times qwen3-30b on `amx` against `avx512_bf16` up to 64 tokens, and against transformers beyond.

python benchmarks/amx.py [--threads 2 16] [--formats bf16 mxfp4]
"""

import argparse
import time
from dataclasses import replace
from functools import partial
from statistics import median

import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

import moefuse as mf
from moefuse.fuzz._layers import Random, random_weights

EXPERTS, HIDDEN, INTERMEDIATE, TOP_K = 128, 2048, 768, 8
BACKENDS = "amx", "avx512_bf16"
FEW = {1: 49, 8: 9, 64: 3}  # Tokens, and how many calls are timed.
MANY = {512: 3, 4096: 3}
FORMATS = ["bf16", "fp8_block", "mxfp4", "nvfp4", "mxint4", "int4/128z", "mxfp8"]


def repeat(weights):
    """One expert's weights, copied for every expert."""
    if isinstance(weights, mf.QuantizedTensor):
        parts = "data", "scale", "tensor_scale", "zero_point"
        return replace(weights, **{part: repeat(getattr(weights, part)) for part in parts})
    return None if weights is None else torch.cat([weights] * EXPERTS)


def make_weights(format):
    random = Random(torch.device("cpu"), 0)
    shapes = (1, 2 * INTERMEDIATE, HIDDEN), (1, HIDDEN, INTERMEDIATE)
    return [repeat(random_weights(format, shape, random)) for shape in shapes]


def draw(tokens):
    logits, ids = torch.randn(tokens, EXPERTS).topk(TOP_K)
    return torch.randn(tokens, HIDDEN).bfloat16(), mf.Routes(ids.int(), logits.softmax(-1))


def milliseconds(calls, batches):
    """The median time of each call. They take turns on each batch, and their results must agree."""
    times = [[] for _ in calls]
    for batch in batches:
        results = []
        for call, taken in zip(calls, times, strict=True):
            start = time.perf_counter()
            results.append(call(*batch))
            taken.append(1e3 * (time.perf_counter() - start))
    first, last = results[0].float(), results[-1].float()
    if not (first - last).norm() < 0.02 * last.norm():
        raise SystemExit("two calls on one batch differ")
    return [median(taken) for taken in times]


def transformers_calls():
    config = Qwen3MoeConfig(
        hidden_size=HIDDEN, moe_intermediate_size=INTERMEDIATE, num_experts=EXPERTS
    )
    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    experts.gate_up_proj, experts.down_proj = map(torch.nn.Parameter, make_weights("bf16"))

    def call(implementation, x, routes):
        config._experts_implementation = implementation
        return experts(x, routes.ids.long(), routes.weights.bfloat16())

    return [partial(call, implementation) for implementation in ("eager", "grouped_mm")]


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[2, torch.get_num_threads()])
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    options = parser.parse_args()
    torch.manual_seed(0)
    batches = {tokens: [draw(tokens) for _ in range(n)] for tokens, n in (FEW | MANY).items()}

    def show(*cells):
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    print("ms (÷ avx512_bf16's time, or the speed-up over transformers)")
    show("Format", "Threads", *FEW, *MANY)
    peers, best = transformers_calls(), {}
    for threads in options.threads:
        torch.set_num_threads(threads)
        best[threads] = {tokens: min(milliseconds(peers, batches[tokens])) for tokens in MANY}
        show("transformers", threads, *[""] * len(FEW), *map(round, best[threads].values()))
    for format in options.formats:
        weights = make_weights(format)
        layers = [mf.MoE(*weights, backend=backend) for backend in BACKENDS]
        for threads in options.threads:
            torch.set_num_threads(threads)
            cells = []
            for tokens in FEW:
                ours, other = milliseconds(layers, batches[tokens])
                cells.append(f"{ours:.3g} ({ours / other:.2f})")
            for tokens, other in best[threads].items():
                (ours,) = milliseconds(layers[:1], batches[tokens])
                cells.append(f"{ours:.3g} ({other / ours:.1f}x)")
            show(f"`{format}`", threads, *cells)


if __name__ == "__main__":
    main()
