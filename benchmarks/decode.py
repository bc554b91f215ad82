"""Tokens per second of `generate`, eager and in CUDA graphs: stock transformers and moefuse.

The weights are random, in a released model's shape. Each row has a process of its own. They all
load and compile at once, and are then timed one at a time.
"""

import argparse
import concurrent.futures
import multiprocessing
import statistics
import tempfile
import time
from typing import Any

import torch
import transformers

import moefuse as mf

KEYS = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "num_local_experts",
    "num_experts_per_tok",
    "intermediate_size",
)
SHAPES = {
    "granite-3.1-1b-a400m": ("granitemoe", 24, 1024, 16, 8, 64, 49155, 32, 8, 512),
    "qwen3-30b-a3b": ("qwen3_moe", 48, 2048, 32, 4, 128, 151936, 128, 8, 768),
    "tiny": ("granitemoe", 2, 64, 2, 2, 32, 96, 4, 2, 32),
}
PROMPT_TOKENS = 16
REPEATS = 3


def write_model(folder: str, args: argparse.Namespace) -> None:
    settings: dict[str, Any] = dict(zip(KEYS, SHAPES[args.shape], strict=True))
    if settings["model_type"] == "qwen3_moe":
        settings["moe_intermediate_size"] = settings["intermediate_size"]
    settings["num_hidden_layers"] = args.layers or settings["num_hidden_layers"]
    config = transformers.AutoConfig.for_model(**settings)
    torch.manual_seed(0)
    with torch.device(args.device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)


def measure(format: str, folder: str, args: argparse.Namespace, ready: Any, turn: Any) -> str:
    def seconds(tokens: int, **options: Any) -> float:
        start = time.perf_counter()
        options |= {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}
        model.generate(ids, attention_mask=torch.ones_like(ids), **options).tolist()
        return time.perf_counter() - start

    def rate(**options: Any) -> float:
        """Of the decode steps alone: the prompt's pass, which gives one token, is taken off."""
        whole, first = (
            statistics.median(seconds(tokens, **options) for _ in range(REPEATS))
            for tokens in (args.tokens + 1, 1)
        )
        return float(args.tokens / (whole - first))

    model: Any
    try:
        transformers.logging.disable_progress_bar()
        if format == "stock":
            model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(args.device)
        else:
            quantize = None if format == "bf16" else format
            model = mf.from_pretrained(
                folder, device=args.device, quantize=quantize, progress=False
            )
        ids = torch.arange(3, 3 + PROMPT_TOKENS, device=args.device)[None]
        seconds(2)
        compiling = seconds(args.tokens + 1, cache_implementation="static")
        seconds(args.tokens + 1, cache_implementation="static")
    finally:
        ready.wait()
    with turn:
        eager, graphs = rate(), rate(cache_implementation="static")
    return f"{eager:.1f} | {graphs:.1f} | {compiling:.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default=next(iter(SHAPES)))
    parser.add_argument("--layers", type=int, help="by default the model's")
    parser.add_argument("--formats", default="stock,bf16,mxfp4")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--device", default="cuda", help="on the CPU nothing is compiled")
    args = parser.parse_args()

    formats, spawn = args.formats.split(","), multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        spawn.Manager() as manager,
        concurrent.futures.ProcessPoolExecutor(len(formats), spawn) as pool,
    ):
        write_model(folder, args)
        torch.cuda.empty_cache()
        shared = manager.Barrier(len(formats)), manager.Lock()
        rows = [pool.submit(measure, format, folder, args, *shared) for format in formats]
        print("| Experts | Eager, tokens/s | Graphs, tokens/s | First call, s |\n|---|--:|--:|--:|")
        for format, row in zip(formats, rows, strict=True):
            print(f"| {format} | {row.exception() or row.result()} |", flush=True)


if __name__ == "__main__":
    main()
