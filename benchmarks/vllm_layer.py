"""GPU time of a decoder layer in vLLM, with its own kernels and with the plugin.

The weights are random, in a released model's shape, and only the routed experts are quantised.
Each engine has a process of its own, and draws the same checkpoint on the GPU as it loads. They all
start at once, and are timed one at a time. Both sides' log-probabilities are compared with those of
the same weights in FP32, and the exit status says whether the plugin's are as near as stock's.
"""

import argparse
import collections
import concurrent.futures
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

BATCHES = (1, 8, 64)
PROMPTS = (1, 8)  # That share a prefill's tokens.
CONTEXT, SHORT, LONG, PREFILL, REPEATS = 32, 4, 36, 8192, 3
VOCABULARY = 2048
_COMMON = {"vocab_size": VOCABULARY, "dtype": "bfloat16", "max_position_embeddings": 131072}
# The plugin's median error over stock's. Both round at about the same places, so it should be 1.
# The rest allows for chance: an error depends on which routes flip, and decoding has 64 tokens.
LARGEST_RATIO = 1.25

_QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_LINEARS = [f"self_attn.{name}_proj" for name in "qkvo"] + ["mlp.gate"]
_LINEARS += [f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "gate_up", "down")]
_FP8 = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
    "ignored_layers": [f"model.layers.{i}.{name}" for i in range(8) for name in _LINEARS],
}


def _int4(symmetric: bool) -> dict[str, Any]:
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {
            "experts": {"targets": ["Linear"], "weights": weights | {"symmetric": symmetric}}
        },
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
    }


MODELS: dict[str, dict[str, Any]] = {
    "qwen3-30b-fp8": _QWEN | {"quantization_config": _FP8},
    "qwen3-30b-int4": _QWEN | {"quantization_config": _int4(symmetric=True)},
    "gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "num_hidden_layers": 8,
        "hidden_size": 2880,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "intermediate_size": 2880,
        "sliding_window": 128,
        "attention_bias": True,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    # With a gated shared expert. vLLM's class for Qwen3 has that too.
    "qwen1.5-moe-fp8": _QWEN
    | {
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
        "norm_topk_prob": False,
        "quantization_config": _FP8,
    },
    "qwen3-30b-int4-zero-points": _QWEN | {"quantization_config": _int4(symmetric=False)},
}
MEAN_OF = tuple(MODELS)[:3]

Tensors = Iterator[tuple[str, torch.Tensor]]


def normal(*shape: int, deviation: float | None = None) -> torch.Tensor:
    values = torch.randn(shape, dtype=torch.float32)  # vLLM changes the default as it loads.
    return (values * (deviation or shape[-1] ** -0.5)).bfloat16()


def random_bytes(*shape: int) -> torch.Tensor:
    return torch.randint(256, shape, dtype=torch.uint8)


def projection(
    settings: dict[str, Any], experts: int, rows: int, columns: int
) -> dict[str, torch.Tensor]:
    """Its tensors by role, for all the experts, with values of about 1 / sqrt(columns)."""

    def scales(deviation: float, *shape: int) -> torch.Tensor:
        spread = torch.rand(experts, *shape, dtype=torch.float32)
        return (0.75 + spread / 2) / deviation / columns**0.5

    method = settings["quant_method"]
    if method == "fp8":
        codes = torch.empty(experts, rows, columns, dtype=torch.float8_e4m3fn)
        for each in codes:
            each.copy_(normal(rows, columns, deviation=64).clamp(-448, 448))
        return {"weight": codes, "weight_scale_inv": scales(64, rows // 128, columns // 128)}
    codes = random_bytes(experts, rows, columns // 2)
    if method == "mxfp4":
        exponents = scales(3, rows, columns // 32).log2().round() + 127
        return {"blocks": codes.unflatten(2, (-1, 16)), "scales": exponents.to(torch.uint8)}
    for nibble, zero in ((0x0F, 0x08), (0xF0, 0x80)):  # Without -8, the mean is 0.
        codes |= (codes & nibble == 0).to(torch.uint8) * zero
    scale = scales(4, rows, columns // 128).bfloat16()
    shape = torch.tensor([[rows, columns]] * experts)
    parts = {"weight_packed": codes.view(torch.int32), "weight_scale": scale, "weight_shape": shape}
    if not settings["config_groups"]["experts"]["weights"]["symmetric"]:  # From 6 to 9.
        zero_points = 0x66 + (random_bytes(experts, rows // 8, columns // 32) & 0x33)
        parts["weight_zero_point"] = zero_points.view(torch.int32)
    return parts


def moe_block(config: dict[str, Any]) -> Tensors:
    hidden, settings = config["hidden_size"], config["quantization_config"]
    if config["model_type"] == "gpt_oss":
        experts, width = config["num_local_experts"], config["intermediate_size"]
        yield "router.weight", normal(experts, hidden)
        yield "router.bias", normal(experts, deviation=0.05)
        for name, shape in {"gate_up": (2 * width, hidden), "down": (hidden, width)}.items():
            yield f"experts.{name}_proj_bias", normal(experts, shape[0], deviation=0.05)
            for role, stack in projection(settings, experts, *shape).items():
                yield f"experts.{name}_proj_{role}", stack
        return
    experts, width = config["num_experts"], config["moe_intermediate_size"]
    shared = config.get("shared_expert_intermediate_size")
    yield "gate.weight", normal(experts, hidden)
    if shared:
        yield "shared_expert_gate.weight", normal(1, hidden)
    for name in ("gate", "up", "down"):
        shape = (hidden, width) if name == "down" else (width, hidden)
        if shared:
            own = (hidden, shared) if name == "down" else (shared, hidden)
            yield f"shared_expert.{name}_proj.weight", normal(*own)
        for role, stack in projection(settings, experts, *shape).items():
            yield from ((f"experts.{e}.{name}_proj.{role}", each) for e, each in enumerate(stack))


def decoder_layer(config: dict[str, Any]) -> Tensors:
    hidden, heads, size = (
        config[key] for key in ("hidden_size", "num_attention_heads", "head_dim")
    )
    keys = (config["num_key_value_heads"] * size, hidden)
    shapes = {"q": (heads * size, hidden), "k": keys, "v": keys, "o": (hidden, heads * size)}
    for name, shape in shapes.items():
        # A small output keeps the tokens apart, as in a trained model, and so their routes.
        yield f"self_attn.{name}_proj.weight", normal(*shape) / (4 if name == "o" else 1)
        if config.get("attention_bias"):
            yield f"self_attn.{name}_proj.bias", normal(shape[0], deviation=0.05)
    if config["model_type"] == "gpt_oss":
        yield "self_attn.sinks", normal(heads)
    if config["model_type"] == "qwen3_moe":
        yield from ((f"self_attn.{name}_norm.weight", torch.ones(size)) for name in "qk")
    for name in ("input", "post_attention"):
        yield f"{name}_layernorm.weight", torch.ones(hidden)
    yield from ((f"mlp.{name}", tensor) for name, tensor in moe_block(config))


def checkpoint(config: dict[str, Any], device: torch.device) -> Tensors:
    torch.manual_seed(0)
    hidden = config["hidden_size"]
    for index in range(config["num_hidden_layers"]):
        with device:
            tensors = list(decoder_layer(config))
        yield from ((f"model.layers.{index}.{name}", tensor) for name, tensor in tensors)
    with device:
        ends = {
            "model.embed_tokens.weight": normal(VOCABULARY, hidden, deviation=1),
            "model.norm.weight": torch.ones(hidden),
            "lm_head.weight": normal(VOCABULARY, hidden),
        }
    yield from ends.items()


def start_engine(config: dict[str, Any], folder: str, options: dict[str, Any]) -> Any:
    from vllm import LLM
    from vllm.model_executor.model_loader import DefaultModelLoader, register_model_loader
    from vllm.platforms import current_platform

    class RandomLoader(DefaultModelLoader):
        def get_all_weights(self, *unused: Any) -> Tensors:
            return checkpoint(config, torch.device(current_platform.device_type))

    register_model_loader("random")(RandomLoader)
    Path(folder, "config.json").write_text(json.dumps(config | _COMMON))
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": list(BATCHES)}
    defaults = {
        "load_format": "random",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": PREFILL + 16,
        "max_num_batched_tokens": PREFILL,
        "max_num_seqs": max(BATCHES),
        "max_logprobs": VOCABULARY,
        "kv_cache_memory_bytes": 640 << 20,
        "gpu_memory_utilization": 0.05,
        "compilation_config": {"mode": 0, **graphs},
    }
    return LLM(folder, **defaults | options)


def prompt(seed: int, context: int) -> list[int]:
    return random.Random(seed).choices(range(VOCABULARY), k=context)


def generate(llm: Any, seeds: range, context: int, tokens: int, **scores: int) -> list[Any]:
    """A prompt for each seed. With `scores`, every new token is the prompt's first."""
    from vllm import SamplingParams

    prompts = [prompt(seed, context) for seed in seeds]
    common = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "detokenize": False}
    settings = [
        SamplingParams(**common, **scores, allowed_token_ids=each[:1] if scores else None)
        for each in prompts
    ]
    requests = [{"prompt_token_ids": each} for each in prompts]
    return list(llm.generate(requests, settings, use_tqdm=False))


def log_probabilities(llm: Any) -> list[list[float]]:
    """For each column: of every token in the same 64 decode steps, or of the prompts' own tokens.

    This warms every shape.
    """
    columns = [
        [
            result.outputs[0].logprobs[1][token].logprob
            for first in range(0, max(BATCHES), batch)
            for result in generate(
                llm, range(first, first + batch), CONTEXT, 2, logprobs=VOCABULARY
            )
            for token in range(VOCABULARY)
        ]
        for batch in BATCHES
    ]
    for batch in PROMPTS:
        results = generate(llm, range(batch), PREFILL // batch, 1, prompt_logprobs=0)
        steps = (step for result in results for step in result.prompt_logprobs[1:])
        columns.append([next(iter(step.values())).logprob for step in steps])
    return columns


def exact_log_probabilities(config: dict[str, Any], device: torch.device) -> list[list[float]]:
    """What `log_probabilities` should give."""
    import vllm_reference  # It imports transformers, which an engine's process must set up first.

    weights = dict(checkpoint(config, device))
    score = partial(vllm_reference.log_probabilities, config | _COMMON, weights)

    def prompts(count: int, context: int) -> torch.Tensor:
        return torch.tensor([prompt(seed, context) for seed in range(count)], device=device)

    ids = prompts(max(BATCHES), CONTEXT)
    columns = [score(torch.cat((ids, ids[:, :1]), dim=1))[:, -1]] * len(BATCHES)
    for batch in PROMPTS:
        ids = prompts(batch, PREFILL // batch)
        columns.append(score(ids)[:, :-1].gather(2, ids[:, 1:, None]))
    return [column.flatten().tolist() for column in columns]


def median_gaps(first: list[list[float]], second: list[list[float]]) -> list[float]:
    return [
        statistics.median(abs(a - b) for a, b in zip(*columns, strict=True))
        for columns in zip(first, second, strict=True)
    ]


def gpu_time(work: Callable[[], object]) -> collections.Counter[str]:
    """Microseconds by kernel. Where kernels overlap, the time is the first's."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    spans = sorted(
        (each.start_ns(), each.end_ns(), each.name())
        for each in events
        if each.device_type() == torch.autograd.DeviceType.CUDA
    )
    times: Any = collections.Counter()
    busy_until = 0
    for start, end, name in spans:
        times[name] += max(end - max(start, busy_until), 0) / 1000
        busy_until = max(busy_until, end)
    return times


def time_layer(llm: Any, layers: int) -> dict[str, dict[str, float]]:
    """The median run's times by kernel, for each column. A step's other work is shared out too."""

    def decode(batch: int) -> dict[str, float]:
        short, long = (
            gpu_time(lambda n=n: generate(llm, range(batch), CONTEXT, n)) for n in (SHORT, LONG)
        )
        return {name: (long[name] - short[name]) / (LONG - SHORT) for name in long | short}

    runs = {f"Decode {batch}": [decode(batch) for _ in range(REPEATS)] for batch in BATCHES}
    for batch in PROMPTS:
        prefill = partial(generate, llm, range(batch), PREFILL // batch, 1)
        runs[f"Prefill {batch} x {PREFILL // batch}"] = [gpu_time(prefill) for _ in range(REPEATS)]
    medians = {
        column: sorted(each, key=lambda run: sum(run.values()))[REPEATS // 2]
        for column, each in runs.items()
    }
    return {
        column: {name: time / layers for name, time in run.items()}
        for column, run in medians.items()
    }


def experts_kernel(model: Any) -> str:
    runner = next(each for each in model.modules() if hasattr(each, "routed_experts"))
    return str(runner.routed_experts.quant_method.experts_cls.__name__)


def measure(
    config: dict[str, Any], plugin: bool, options: dict[str, Any], ready: Any, turn: Any
) -> dict[str, Any]:
    os.environ.update(
        MOEFUSE_VLLM=str(int(plugin)),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",
        VLLM_USE_FLASHINFER_SAMPLER="0",
        VLLM_HOST_IP="127.0.0.1",
        VLLM_NO_USAGE_STATS="1",
        HF_HUB_OFFLINE="1",
    )
    os.dup2(2, 1)  # vLLM's log stays out of the tables.
    with tempfile.TemporaryDirectory() as folder:
        try:
            llm = start_engine(config, folder, options)
            (kernel,) = llm.apply_model(experts_kernel)
            if (kernel == "ServedByMoefuse") != plugin:
                raise RuntimeError(f"the experts run on {kernel}; is moefuse installed?")
            logprobs = log_probabilities(llm)
            gpu_time(lambda: [generate(llm, range(batch), CONTEXT, SHORT) for batch in BATCHES])
            torch.cuda.empty_cache()
        finally:
            ready.wait()
        with turn:
            times = time_layer(llm, config["num_hidden_layers"])
    return {"kernel": kernel, "times": times, "logprobs": logprobs}


def measure_exactly(models: list[str], ready: Any) -> dict[str, list[list[float]]]:
    try:
        return {
            each: exact_log_probabilities(MODELS[each], torch.device("cuda")) for each in models
        }
    finally:
        torch.cuda.empty_cache()
        ready.wait()


def table(title: str, columns: list[str], rows: dict[str, list[str]]) -> None:
    print(f"\n| {title} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, cells in rows.items():
        print(f"| {name} | {' | '.join(cells)} |")


def report(results: dict[str, list[dict[str, Any]]], kernels: int) -> list[str]:
    """Prints the times, and returns the names of the columns."""
    times, ratios = {}, {}
    for model, (stock, ours) in results.items():
        columns = list(stock["times"])
        totals = [[sum(side["times"][each].values()) for each in columns] for side in (stock, ours)]
        pairs = list(zip(*totals, strict=True))
        ratios[model] = [a / b for a, b in pairs]
        times[f"{model}, {stock['kernel']}"] = [
            f"{a:.1f} / {b:.1f} = {a / b:.3f}" for a, b in pairs
        ]
        for name, side in (("stock", stock), ("plugin", ours)) if kernels else ():
            for column, run in side["times"].items():
                print(f"\n{model}, {name}, {column}")
                for kernel, time in collections.Counter(run).most_common(kernels):
                    print(f"{time:9.1f}  {kernel[:140]}")
    if all(model in ratios for model in MEAN_OF):
        means = map(statistics.geometric_mean, zip(*map(ratios.get, MEAN_OF), strict=True))
        times["Geometric mean of the first three"] = [f"{mean:.3f}" for mean in means]
    table("µs of a layer, stock / plugin", columns, times)
    return columns


def check(
    results: dict[str, list[dict[str, Any]]], exact: dict[str, Any], columns: list[str]
) -> bool:
    gaps, cells, is_right = {}, {}, True
    for model, (stock, ours) in results.items():
        gaps[model] = [f"{gap:.4f}" for gap in median_gaps(stock["logprobs"], ours["logprobs"])]
        sides = (median_gaps(side["logprobs"], exact[model]) for side in (ours, stock))
        errors = list(zip(*sides, strict=True))
        cells[model] = [f"{a:.4f} / {b:.4f} = {a / b:.2f}" for a, b in errors]
        is_right &= all(a <= LARGEST_RATIO * b for a, b in errors)
    table("Median gap between the sides' log-probabilities", columns, gaps)
    table("Their median error, plugin / stock", columns, cells)
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the slowest")
    parser.add_argument("--engine", type=json.loads, default={}, help="arguments of LLM, in JSON")
    args = parser.parse_args()

    spawn, count, results = multiprocessing.get_context("spawn"), 2 * len(args.models) + 1, {}
    with spawn.Manager() as manager, concurrent.futures.ProcessPoolExecutor(count, spawn) as pool:
        ready = manager.Barrier(count)
        shared = args.engine, ready, manager.Lock()
        jobs = {
            model: [pool.submit(measure, MODELS[model], on, *shared) for on in (False, True)]
            for model in args.models
        }
        exact = pool.submit(measure_exactly, args.models, ready)
        for model, sides in jobs.items():
            errors = [error for side in sides if (error := side.exception())]
            for error in errors:
                traceback.print_exception(error)
            if not errors:
                results[model] = [side.result() for side in sides]
        agree = False
        if results:
            columns = report(results, args.kernels)
            agree = check(results, exact.result(), columns)
        sys.stdout.flush()
    sys.exit(not agree or len(results) < len(jobs))


if __name__ == "__main__":
    main()
