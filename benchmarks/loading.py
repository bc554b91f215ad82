"""How the time and memory of `from_pretrained` grow with the number of experts and of layers.

The widths are tiny and all tensors are in one file, so that the cost for each tensor shows.
"""

import argparse
import concurrent.futures
import multiprocessing
import re
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

import moefuse as mf

SIZES = ((112, 10), (896, 10), (112, 90), (448, 90), (896, 90))  # Experts and layers.
WIDTH = 32
SETTINGS = {
    **dict.fromkeys(
        ("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"), WIDTH
    ),
    **dict.fromkeys(
        ("num_attention_heads", "num_key_value_heads", "pad_token_id", "eos_token_id"), 1
    ),
}


def write_model(folder: Path, model_type: str, experts: int, layers: int) -> None:
    sizes = {"num_experts": experts, "num_experts_per_tok": 2, "num_hidden_layers": layers}
    config = AutoConfig.for_model(model_type, **SETTINGS, **sizes)
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = {name: each.shape for name, each in model.state_dict().items() if each.ndim < 3}
    shapes |= {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": (WIDTH, WIDTH)
        for layer in range(layers)
        for expert in range(experts)
        for name in ("gate", "up", "down")
    }
    tensors = {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")


def megabytes(key: str) -> float:
    return (
        int(re.findall(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6
    )


def measure(folder: Path, warm_up: Path) -> tuple[float, float]:
    """CPU seconds, and the growth of the resident set to its peak, mapped file included."""
    mf.from_pretrained(warm_up, progress=False)
    start, before = time.process_time(), megabytes("VmRSS")
    mf.from_pretrained(folder, progress=False)
    return time.process_time() - start, megabytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model_type", choices=["qwen3_moe", "flex_olmo"], default="qwen3_moe")
    model_type = parser.parse_args().model_type

    print("| Experts | Layers | Time, s | µs an expert | Peak, MB | kB an expert |")
    print("|--:" * 6 + "|")
    spawn = multiprocessing.get_context("spawn")
    for experts, layers in SIZES:
        with (
            tempfile.TemporaryDirectory() as name,
            concurrent.futures.ProcessPoolExecutor(1, spawn) as pool,
        ):
            folder, warm_up, count = Path(name, "model"), Path(name, "small"), experts * layers
            write_model(folder, model_type, experts, layers)
            write_model(warm_up, model_type, 2, 1)
            seconds, peak = pool.submit(measure, folder, warm_up).result()
        cells = (
            f"{seconds:.1f}",
            f"{seconds / count * 1e6:.0f}",
            f"{peak:.0f}",
            f"{peak / count * 1e3:.0f}",
        )
        print(f"| {experts} | {layers} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
