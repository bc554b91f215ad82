"""`moefuse demo`."""

import argparse

from rich.console import Console

from moefuse._devices import built_with_cuda
from moefuse.bench._reference import tolerance
from moefuse.bench._report import print_report
from moefuse.bench._run import Job, Run
from moefuse.bench._workloads import WORKLOADS, Case
from moefuse.cli._cases import choose_device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the best one here")


def run(args: argparse.Namespace) -> int:
    device = choose_device(args.device)
    name, tokens = (
        ("granite-3b", [1, 8, 64]) if device == "cpu" else ("qwen3-30b", [1, 8, 64, 512, 4096])
    )
    workload = WORKLOADS[name]
    if not built_with_cuda():
        print("This moefuse was built without CUDA, so it runs on the CPU only.")
    print(
        f"One MoE layer of {name} on {device}: {workload.experts} experts, "
        f"{workload.top_k} for each token, H = {workload.hidden}, I = {workload.intermediate}.\n"
        "Random weights in MXFP4. Each call routes from logits, runs the experts and sums them.\n",
        flush=True,
    )
    rows = []
    try:
        for row in Run().ours(Job(Case(workload, "mxfp4", device, from_logits=True), tokens)):
            rows.append(row)
    finally:  # After an interrupt too.
        print_report(rows, Console(highlight=False))
    if failures := [row for row in rows if row["status"] != "ok"]:
        for row in failures:
            print(f"[ERROR] {row['num_tokens']} tokens: {row['note']}")
        return 1
    print(
        f"Checked against plain FP32 torch: the worst sampled row is off by "
        f"{max(row['error'] for row in rows):.2%}, and "
        f"{tolerance(rows[0]['act_format']):.0%} is allowed.\n"
        "The floor is the time to read the weights or do the arithmetic at this device's rates."
    )
    return 0
