"""`moefuse tune`."""

import argparse

import torch

import moefuse as mf
from moefuse.bench._layer import Bench, describe_tactic
from moefuse.cli._cases import add_layer_arguments, cases, user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_layer_arguments(parser, usual_tokens="the powers of two up to 512, or on a GPU 16384")
    parser.add_argument(
        "--output_path", type=user_path, required=True, metavar="FILE.json",
        help="the tuning file; what it already holds is kept and not timed again",
    )  # fmt: skip


def _line(result: mf.TuneResult) -> str:
    return (
        f"{result.tokens:>7} tokens  {result.microseconds:>9.1f} µs  "
        f"(untuned {result.default_microseconds:.1f})  {describe_tactic(result.tactic)}"
        + ("" if result.measured else "  [from the file]")
    )


def run(args: argparse.Namespace) -> int:
    if not args.output_path.parent.is_dir():
        raise OSError(f"cannot write {args.output_path}: its folder does not exist")
    for case in cases(args):
        largest = 512 if torch.device(case.device).type == "cpu" else 16384
        tokens = args.tokens or [1 << power for power in range(largest.bit_length())]
        bench = Bench(case)
        print(f"{case.workload.name}: {bench.layer}", flush=True)
        for result in bench.tune(tokens, args.output_path):
            print(_line(result), flush=True)
        del bench
    print(f"Saved. Use it with MOEFUSE_TUNING={args.output_path} or layer.load_tuning().")
    return 0
