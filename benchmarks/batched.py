"""Times the batched call against an ordinary call on the same rows, with cold weights.

python benchmarks/batched.py [--capacity 128] [--rows 4]
"""

import argparse
import math
from functools import partial

import torch

import moefuse as mf
from moefuse.bench._timing import Effort, Round
from moefuse.fuzz._layers import random_arguments

# One rank's experts of eight ranks', the hidden size and the intermediate size.
SHAPES = {
    "qwen3-30b": (16, 2048, 768),
    "gpt-oss-120b": (16, 2880, 2880),
    "deepseek-v3": (32, 7168, 2048),
}
FORMATS = [("bf16", "bf16"), ("fp8_block", "fp8_block"), ("mxfp4", "bf16")]
COLD_BYTES = 300e6  # Several times any L2.


def microseconds(calls, device):
    rounds = Round(lambda: [call() for call in calls], device)
    return rounds.time(Effort(0.02, 0.05)).median_us, rounds.outputs[0]


def compare(shape, formats, capacity, rows, device):
    experts, hidden, intermediate = shape
    sizes = {"experts": experts, "hidden": hidden, "intermediate": intermediate}
    weight_bytes = 3 * math.prod(shape) * mf.bytes_per_element(formats[0], hidden)
    layers = [
        mf.MoE(**random_arguments(device, *formats, **sizes, seed=seed))
        for seed in range(math.ceil(COLD_BYTES / weight_bytes))
    ]
    layers *= math.ceil(8 / len(layers))  # So that a graph's own launch counts for little.
    x = torch.randn(experts, capacity, hidden, device=device).bfloat16()
    x[:, rows:] = math.nan
    counts = torch.full((experts,), rows, dtype=torch.int32, device=device)
    tokens = x[:, :rows].flatten(0, 1)
    ids = torch.arange(experts, device=device).repeat_interleave(rows)[:, None].int()
    routes = mf.Routes(ids, torch.ones_like(ids).float())

    ordinary, y = microseconds([partial(layer, tokens, routes) for layer in layers], device)
    batched, out = microseconds([partial(layer.batched, x, counts) for layer in layers], device)
    error = (out[:, :rows].flatten(0, 1) - y).float().norm() / y.float().norm()
    if not error < 0.02:
        raise SystemExit(f"the two calls differ by {error:.3f}")
    return ordinary, batched


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--capacity", type=int, default=128)
    parser.add_argument("--rows", type=int, default=4, help="of each expert")
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    options = parser.parse_args()
    device = mf.devices()[-1].device
    print("| Model | Format | Ordinary, µs | Batched, µs | Ratio |\n|---|---|--:|--:|--:|")
    for model in options.models:
        for formats in FORMATS:
            plain, batched = compare(SHAPES[model], formats, options.capacity, options.rows, device)
            times = f"{plain:.1f} | {batched:.1f} | {batched / plain:.2f}"
            print(f"| {model} | `{formats[0]}` | {times} |", flush=True)


if __name__ == "__main__":
    main()
