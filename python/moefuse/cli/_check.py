"""`moefuse check`: loads each MoE block of a checkpoint and compares it with a reference."""

import argparse
import math

from rich.console import Console
from rich.progress import track
from rich.table import Table

from moefuse._devices import devices
from moefuse.checkpoints._block import Block
from moefuse.checkpoints._builder import Options
from moefuse.checkpoints._check import (
    blank_tensors,
    planned_format,
    router_is_finite,
    worst_row_error,
)
from moefuse.checkpoints._checkpoint import Checkpoint, StoredBlock
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._packed import usable_device

# For the worst row: BF16 activations, FP8 ones and FP4 ones.
_LIMITS = {"bf16": 0.015, "nvfp4": 0.4, "mxfp4": 0.4}
_FP8_LIMIT = 0.12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a checkpoint's folder, or its name on the Hugging Face hub")
    parser.add_argument("--layer", type=int, nargs="+", help="default: every MoE layer")
    parser.add_argument("--device", help="default: a GPU if there is one")
    parser.add_argument(
        "--tokens",
        type=int,
        default=16,
        help="random tokens for the router, besides one for each expert (default: 16)",
    )
    parser.add_argument("--act_format", default="auto", help="as in load_block (default: auto)")
    parser.add_argument(
        "--allow_requantize", action="store_true", help="let the fast mode round weights"
    )
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def describe_size(nbytes: int) -> str:
    return f"{nbytes / 1e9:.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.2f} MB"


def run(args: argparse.Namespace) -> int:
    if args.tokens < 1:
        raise ValueError(f"--tokens is {args.tokens}, but must be at least 1")
    device = usable_device(args.device or devices()[:2][-1].device)
    checkpoint = Checkpoint(Files(args.path, args.revision))
    blocks = [StoredBlock(checkpoint, layer) for layer in args.layer or checkpoint.moe_layers]

    table = Table("layer", "weights", "activations", "size", "error", "limit", "result", box=None)
    options = Options(act_format=args.act_format, allow_requantize=args.allow_requantize)
    failures = total = 0
    notes = []
    progress = Console(stderr=True)
    for stored in track(blocks, "Checking", console=progress, disable=not progress.is_terminal):
        block = Block(stored, options, device)
        assert block.experts is not None and block.formats is not None  # One rank holds them all.
        act_format, backend = planned_format(block, args.tokens), block.experts.backend
        if blank := blank_tensors(stored):
            others = f", as do {len(blank) - 1} more" if blank[1:] else ""
            notes.append(
                f"layer {stored.layer}: {blank[0]} has a long run of zero bytes{others}; "
                "download the file again"
            )
        if router_is_finite(block):
            error = worst_row_error(stored, block, args.tokens)
        else:
            error = math.nan
            notes.append(f"layer {stored.layer}: a weight or bias of the router is not finite")
        limit = _LIMITS.get(act_format, _FP8_LIMIT)
        passed = error <= limit and not blank
        failures += not passed
        total += block.nbytes
        table.add_row(
            str(stored.layer),
            "/".join(dict.fromkeys(block.formats)),
            act_format,
            describe_size(block.nbytes),
            f"{error:.2%}",
            f"{limit:.1%}",
            "ok" if passed else "[red]FAILED",
        )
        del block  # Before the next is loaded.

    print(
        f"{checkpoint.model_type}, {checkpoint.dialect.name or 'unquantised'}: "
        f"{checkpoint.num_experts} experts, H={checkpoint.hidden}, I={checkpoint.intermediate}; "
        f"{backend} on {device}"
    )
    Console().print(table)
    for note in notes:
        print(note)
    size = describe_size(total)
    print(f"{len(blocks) - failures} of {len(blocks)} blocks passed; experts take {size}")
    return 1 if failures else 0
