"""Decodes a random model of gpt-oss-120b's size with its experts in host memory.

The model goes through `from_pretrained`, but each tensor is drawn on the GPU as it is read, so
nothing is stored. Each row gives the routers' biases a spread, in units of the logits' own, which
makes some experts busier, and shows the hit rate that results.
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers

import moefuse as mf
from moefuse.checkpoints._budget import available_host_bytes
from moefuse.checkpoints._files import Files

CONFIG = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "vocab_size": 201088,
    "quantization_config": {"quant_method": "mxfp4"},
}
PROMPT_TOKENS = 16
WARM_TOKENS = 32
SCALE_CODE = 120  # Gives random E2M1 codes a deviation of about 1 / √H.


class DrawnFiles(Files):
    """A checkpoint of which only the config exists."""

    device = "cuda"

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        config = transformers.AutoConfig.for_model(**self.config)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        shapes = {}
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 3:
                count, columns, rows = tensor.shape
                shapes[f"{name}_blocks"] = (count, rows, columns // 32, 16)
                shapes[f"{name}_scales"] = (count, rows, columns // 32)
            else:
                shapes[name] = tuple(tensor.shape)
        return shapes

    @cached_property
    def _shards(self) -> dict[str, str]:
        return dict.fromkeys(self._shapes, "memory")

    def _draw(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name.endswith(("_blocks", "_scales")):
            bounds = (0, 256) if name.endswith("_blocks") else (SCALE_CODE - 1, SCALE_CODE + 1)
            return torch.randint(*bounds, shape, dtype=torch.uint8, device=self.device)
        values = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        if "norm" in name:
            return values.fill_(1)
        deviation = 1 if "embed" in name else shape[-1] ** -0.5
        return values.normal_(std=deviation)

    def tensor(self, name: str) -> torch.Tensor:
        if name not in self._open:
            self._open[name] = self._draw(name, self._shapes[name])
        return self._open[name]

    def close(self) -> None:
        self._open = {}


def load(args: argparse.Namespace, **options: Any) -> Any:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("moefuse.integrations._pretrained.Files", DrawnFiles),
    ):
        config = CONFIG | {"num_hidden_layers": args.layers}
        Path(folder, "config.json").write_text(json.dumps(config))
        return mf.from_pretrained(folder, device=DrawnFiles.device, progress=False, **options)


def resident_bytes() -> int:
    return 1024 * int(re.findall(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[0])


class Steps(transformers.generation.BaseStreamer):
    """Notes when each token reaches the host, and the caches' counts once they are warm."""

    def __init__(self, layers: list[mf.MoE]) -> None:
        self._layers = layers
        self.times: list[float] = []

    def _counts(self) -> torch.Tensor:
        stats = [layer.cache_stats() for layer in self._layers]
        return torch.tensor([[each.hits, each.misses, each.bytes_copied] for each in stats]).sum(0)

    def put(self, value: torch.Tensor) -> None:
        if len(self.times) == WARM_TOKENS:
            self._before = self._counts()
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self.hits, self.misses, self.copied = (self._counts() - self._before).tolist()
        del self.times[:WARM_TOKENS]


def decode(model: Any, blocks: list[Any], args: argparse.Namespace, **options: Any) -> str:
    ids = torch.arange(3, 3 + PROMPT_TOKENS, device=model.device)[None]
    steps, count = Steps([block.experts for block in blocks]), WARM_TOKENS + args.tokens
    options |= {"max_new_tokens": count, "min_new_tokens": count, "do_sample": True, "top_k": 0}
    model.generate(ids, attention_mask=torch.ones_like(ids), streamer=steps, **options)
    rate = args.tokens / (steps.times[-1] - steps.times[0])
    hit_rate = steps.hits / (steps.hits + steps.misses)
    return f"{hit_rate:.1%} | {steps.copied / args.tokens / 1e6:.0f} | {rate:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=36)
    parser.add_argument("--expert-memory", default="15GB")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--spreads", type=float, nargs="+", default=[0, 0.5, 1, 2])
    parser.add_argument("--modes", nargs="+", choices=["eager", "graphs"], default=["eager"])
    args = parser.parse_args()

    torch.manual_seed(0)
    transformers.GptOssForCausalLM  # noqa: B018  So that importing it is not counted as memory.
    torch.cuda.mem_get_info()
    start, available, resident = time.perf_counter(), available_host_bytes(), resident_bytes()
    model = load(args, expert_memory=args.expert_memory)
    blocks: list[Any] = [each for each in model.modules() if isinstance(each, mf.Block)]
    packed = sum(each.num_experts * each.experts.cache_stats().row_bytes for each in blocks)
    rows = statistics.mean(each.experts._info["resident_experts"] for each in blocks)
    print(
        f"Loaded in {time.perf_counter() - start:.0f} s: {packed / 1e9:.2f} GB of packed experts, "
        f"{rows:.1f} resident in each layer. The resident set grew by "
        f"{(resident_bytes() - resident) / packed:.3f} times that, and the host's available "
        f"memory fell by {(available - available_host_bytes()) / packed:.3f} times that.\n\n"
        "| Mode | Spread | Hit rate | MB copied a token | Tokens/s | Peak GPU memory, GB |\n"
        "|---|--:|--:|--:|--:|--:|",
        flush=True,
    )
    for mode in args.modes:
        options = {"cache_implementation": "static"} if mode == "graphs" else {}
        for spread in args.spreads:
            for block in blocks:
                block.router.logit_bias.normal_(std=spread)
            row = decode(model, blocks, args, **options)
            free, total = torch.cuda.mem_get_info()
            beside_torch = total - free - torch.cuda.memory_reserved()  # The context and kernels.
            peak = (beside_torch + torch.cuda.max_memory_reserved()) / 1e9
            print(f"| {mode} | {spread:g} | {row} | {peak:.1f} |", flush=True)


if __name__ == "__main__":
    main()
