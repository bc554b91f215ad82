"""Hit rates of the experts' cache on a trained model's routes, beside LRU and the optimum.

Each layer has a cache of its own, which starts empty. The decay is chosen on the first text, and
the rates are those on the others. A pass takes a token from each of `batch` equal parts of a text.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoTokenizer

import moefuse as mf

ROOT = Path(__file__).parents[1]
TEXTS = [ROOT / "docs" / "benchmark.md", ROOT / "python" / "moefuse" / "_layer.py"]
DECAYS = (0.5, 0.7, 0.8, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999, 1.0)
# From the shares [passes, layers, experts], the worth of keeping each expert after each pass.
Policy = Callable[[np.ndarray], np.ndarray]


@torch.inference_mode()
def record(args: argparse.Namespace) -> list[torch.Tensor]:
    """For each text, every expert by falling logit: [tokens, layers, experts]."""
    model: Any = mf.from_pretrained(args.model, device=args.device, progress=False)
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    ranks: list[torch.Tensor] = []

    def note(block: Any, inputs: Any) -> None:
        ranks.append(block.router_logits(inputs[0])[0].argsort(descending=True).short().cpu())

    for block in model.modules():
        if isinstance(block, mf.Block):
            block.register_forward_pre_hook(note)
    found = []
    for path in args.texts:
        ids = tokenizer(path.read_text(encoding="utf-8"), return_tensors="pt")["input_ids"]
        model(ids[:, : args.tokens].to(args.device), logits_to_keep=1, use_cache=False)
        found.append(torch.stack(ranks, dim=1))
        ranks.clear()
    return found


def shares_of(ranks: torch.Tensor, top_k: int, batch: int) -> np.ndarray:
    """The share of each pass's tokens that chose each expert: [passes, layers, experts]."""
    chosen = torch.zeros(ranks.shape).scatter_(-1, ranks[..., :top_k].long(), 1.0)
    return chosen[: len(chosen) // batch * batch].unflatten(0, (batch, -1)).mean(0).numpy()


def decayed(shares: np.ndarray, decay: float) -> np.ndarray:
    scores = shares.copy()
    for step in range(1, len(scores)):
        scores[step] += np.float32(decay) * scores[step - 1]
    return scores


def last_use(shares: np.ndarray) -> np.ndarray:
    steps = np.arange(1, len(shares) + 1, dtype=np.float32)[:, None, None]
    return np.maximum.accumulate(np.where(shares > 0, steps, 0))


def next_use(shares: np.ndarray) -> np.ndarray:
    """Belady's rule, which knows the future."""
    return np.roll(last_use(shares[::-1])[::-1], -1, axis=0)


def hit_rate(shares: np.ndarray, policy: Policy, rows: int) -> float:
    """Every expert that a pass needs is admitted, in place of the least worthy of the others."""
    held = np.zeros(shares.shape[1:], dtype=bool)
    hits = 0
    for needed, worth in zip(shares > 0, policy(shares), strict=True):
        hits += (held & needed).sum()
        worth = np.where(needed, np.inf, np.where(held, worth, -np.inf))
        held = (held | needed) & (np.argsort(np.argsort(-worth)) < rows)
    return float(hits / (shares > 0).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--texts", type=Path, nargs="+", default=TEXTS)
    parser.add_argument("--tokens", type=int, default=2048, help="of each text")
    parser.add_argument("--top-k", type=int, nargs="+", default=[8, 4, 2])
    parser.add_argument("--rows", type=int, nargs="+", default=[4, 8, 12, 16, 24])
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--decay", type=float, help="by default the best on the first text")
    parser.add_argument("--routes", type=Path, help="a file to read them from, or to keep them in")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    is_kept = args.routes and args.routes.exists()
    first, *others = texts = torch.load(args.routes) if is_kept else record(args)
    if args.routes and not is_kept:
        torch.save(texts, args.routes)
    sizes = [(k, rows) for k in args.top_k for rows in args.rows if rows >= k * args.batch]

    def mean_rate(decay: float) -> float:
        policy = partial(decayed, decay=decay)
        rate = np.mean([hit_rate(shares_of(first, k, args.batch), policy, n) for k, n in sizes])
        print(f"decay {decay}: {rate:.2%} on the first text", flush=True)
        return float(rate)

    decay = max(DECAYS, key=mean_rate) if args.decay is None else args.decay
    policies = (last_use, partial(decayed, decay=decay), next_use)
    print(f"\n| Top k | Resident | LRU | Decay {decay} | Optimum |\n|--:|--:|--:|--:|--:|")
    for top_k, rows in sizes:
        shares = [shares_of(text, top_k, args.batch) for text in others]
        rates = (np.mean([hit_rate(each, policy, rows) for each in shares]) for policy in policies)
        print(f"| {top_k} | {rows} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
