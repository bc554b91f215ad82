"""`moefuse fuzz`: shares seeds among worker processes, and reports on them."""

import argparse
import faulthandler
import math
import multiprocessing
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait

import torch
from rich.console import Console
from rich.progress import track
from rich.table import Table

import moefuse as mf
from moefuse.cli._cases import choose_device
from moefuse.fuzz._case import draw_case
from moefuse.fuzz._trial import Outcome, run_case

_HANG_SECONDS = 120
_MOST_FAILURES = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="the first case (default: 0)")
    parser.add_argument("--cases", type=int, default=200, help="successive seeds (default: 200)")
    parser.add_argument("--device", help="cpu, cuda or cuda:N; default: the best one here")
    parser.add_argument("--backend", help="default: the device's back ends take turns")
    parser.add_argument("--jobs", type=int, default=1, help="worker processes (default: 1)")
    parser.add_argument("--threads", type=int, default=1, help="in each worker (default: 1)")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="start no case after this long"
    )


def _work(seed: int, device: str, backend: str) -> Outcome:
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    try:
        if device != "cpu":
            torch.cuda.set_device(device)
        return run_case(draw_case(seed), torch.device(device), backend)
    finally:
        faulthandler.cancel_dump_traceback_later()


def _outcomes(
    args: argparse.Namespace, device: str, backends: list[str]
) -> Iterator[tuple[int, str, Outcome]]:
    """Each worker is a pool of its own with one case at a time, so a crash names its seed."""
    seeds = iter(range(args.seed, args.seed + args.cases))
    deadline = time.monotonic() + args.seconds
    running: dict[Future[Outcome], tuple[ProcessPoolExecutor, int, str]] = {}

    def new_worker() -> ProcessPoolExecutor:
        context = multiprocessing.get_context("spawn")
        return ProcessPoolExecutor(1, context, torch.set_num_threads, (args.threads,))

    def feed(worker: ProcessPoolExecutor) -> None:
        if time.monotonic() < deadline and (seed := next(seeds, None)) is not None:
            backend = backends[seed % len(backends)]
            running[worker.submit(_work, seed, device, backend)] = worker, seed, backend
        else:
            worker.shutdown(wait=False)

    for _ in range(min(args.jobs, args.cases)):
        feed(new_worker())
    while running:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            worker, seed, backend = running.pop(future)
            error = future.exception()
            if isinstance(error, RuntimeError):  # It died, or its CUDA context may be spoilt.
                worker.shutdown(wait=False)
                worker = new_worker()
            feed(worker)
            yield seed, backend, Outcome("", [repr(error)]) if error else future.result()


def _table(passed: dict[str, list[Outcome]]) -> Table:
    def median(values: Iterator[float]) -> str:
        finite = [value for value in values if math.isfinite(value)]
        return f"{statistics.median(finite):.2%}" if finite else ""

    headings = ["cases", "calls", "error", "allowed", "worst plain", "worst share"]
    table = Table("activations", *headings, box=None)
    for act_format, outcomes in sorted(passed.items()):
        table.add_row(
            act_format,
            str(len(outcomes)),
            str(sum(each.calls for each in outcomes)),
            median(each.median_error for each in outcomes),
            median(each.median_allowed for each in outcomes),
            f"{max(each.worst_plain_error for each in outcomes):.2%}",
            f"{max(each.worst_share for each in outcomes):.2f}",
        )
    return table


def run(args: argparse.Namespace) -> int:
    for name, least, most in [
        ("seed", 0, 2**48),
        ("cases", 1, 2**48),
        ("jobs", 1, 256),
        ("threads", 1, 256),
        ("seconds", 1, math.inf),
    ]:
        if not least <= (value := getattr(args, name)) <= most:
            raise ValueError(f"--{name} is {value}, but must be from {least} to {most}")
    device = choose_device(args.device)
    backends = mf.backends(device)
    if args.backend is not None:
        if args.backend not in backends:
            raise ValueError(f"--backend is {args.backend}, but {device} has {', '.join(backends)}")
        backends = [args.backend]

    passed: dict[str, list[Outcome]] = defaultdict(list)
    failures = 0
    progress = Console(stderr=True)
    outcomes = _outcomes(args, device, backends)
    try:
        for seed, backend, outcome in track(
            outcomes, "Fuzzing", args.cases, console=progress, disable=not progress.is_terminal
        ):
            if not outcome.faults:
                passed[outcome.act_format].append(outcome)
                continue
            flags = f"--device {device} --backend {backend} --seed {seed} --cases 1"
            print(f"FAILED: moefuse fuzz {flags}")
            traits = (f"{name}={value}" for name, value in draw_case(seed).traits.items() if value)
            print("  " + "\n  ".join([" ".join(traits), *outcome.faults]), flush=True)
            failures += 1
            if failures == _MOST_FAILURES:
                print(f"Stopped after {failures} failures.")
                break
    finally:  # After an interrupt too.
        Console().print(_table(passed))
        count = sum(map(len, passed.values()))
        print(f"{count} of {count + failures} cases passed on {device} ({', '.join(backends)})")
    return 1 if failures else 0
