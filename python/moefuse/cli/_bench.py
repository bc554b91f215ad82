"""`moefuse bench`."""

import argparse
import sys
from dataclasses import replace
from typing import NoReturn

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from moefuse._adapters import MAX_RANK
from moefuse.bench import _flashinfer as flashinfer
from moefuse.bench import _results as results
from moefuse.bench._compare import Baseline, compare
from moefuse.bench._peers import PEERS, pool
from moefuse.bench._report import layer_label, markdown, print_report
from moefuse.bench._run import Job, Run
from moefuse.bench._workloads import BLOCK_TOKENS, SUITE_TOKENS, Case
from moefuse.cli._cases import add_layer_arguments, cases, names, positive, user_path

# What an H100 at 700 W sustains, which is where recorded times usually come from.
_H100_BF16_TFLOPS = 706.0
_USUAL_RANK = 16
_IMAGES = (".png", ".svg", ".pdf")


def _add_case_arguments(parser: argparse.ArgumentParser) -> None:
    add_layer_arguments(
        parser, usual_tokens="1,8,64,512, and on a GPU 4096,16384; for blocks 1,8,64,4096"
    )
    add = parser.add_argument_group("adapters or a cache, beside the bare layer").add_argument
    add("--adapters", type=positive, metavar="N", help="LoRA adapters, one for each token")
    add("--adapter_rank", type=positive, metavar="N", help=f"default: {_USUAL_RANK}")
    add(
        "--resident_experts",
        "--resident-experts",
        type=positive,
        metavar="N",
        help="cache that many on the GPU, and keep all in host memory",
    )
    add("--cache_hits", action="store_true", help="route to only that many, so every call hits")

    add = parser.add_argument_group("timing").add_argument
    add("--num_iters", "-n", type=positive, metavar="N", help="timed rounds; default: by duration")
    add("--dry_run_iters", "-d", type=int, metavar="N", help="least rounds of warming up")
    add("--no_cuda_graph", action="store_true", help="launch each call from Python")
    add("--autotune", action="store_true", help="tune the layer first")
    add(
        "--autotune_cache",
        type=user_path,
        metavar="FILE",
        help="a tuning file to use, and with --autotune to extend",
    )
    add(
        "--allow_output_mismatch",
        action="store_true",
        help="keep the time of a wrong result, marked as such",
    )
    add("--case_tag", metavar="TEXT", help="a label for the rows")
    add("--generate_repro_command", action="store_true")
    add("--verbose", "-v", action="count", default=0, help="print each row as it is measured")

    add = parser.add_argument_group("FlashInfer's flags that change nothing here").add_argument
    add("--weight_dtype", metavar="DTYPE")
    add("--weight_layout", type=int, choices=[0, 1, 2])
    for switch in (
        "use_shuffled_weight",
        "use_functional_api",
        "enable_pdl",
        "use_cuda_events",
        "use_cupti",
        "refcheck",
    ):
        add(f"--{switch}", action="store_true")


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("comparison and output").add_argument
    add("--testlist", type=user_path, metavar="FILE", help="one case a line, written as its flags")
    add(
        "--peers",
        type=names,
        nargs="?",
        const=["all"],
        metavar="NAME,...",
        help=f"also time these, or all: {', '.join(PEERS)}",
    )
    add("--baseline", type=user_path, metavar="FILE.csv", help="recorded times of peers")
    add(
        "--baseline_tflops",
        type=float,
        default=_H100_BF16_TFLOPS,
        metavar="X",
        help="sustained BF16 rate where they were recorded; default: %(default)s",
    )
    add("--output_path", type=user_path, metavar="FILE", help="CSV, or JSON if it ends in .json")
    add("--markdown", type=user_path, metavar="FILE.md")
    add("--plot", type=user_path, metavar="FILE.png", help="or .svg or .pdf")
    add(
        "--results",
        type=user_path,
        metavar="FILE",
        help="report a saved result file instead of timing",
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _add_case_arguments(parser)
    _add_run_arguments(parser)


class _LineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _with_variant(case: Case, args: argparse.Namespace) -> Case:
    """The workload's name says how it differs, so no recorded time is misapplied."""
    workload, resident = case.workload, args.resident_experts
    if args.adapter_rank and not args.adapters:
        raise ValueError("--adapter_rank needs --adapters")
    if args.cache_hits and not resident:
        raise ValueError("--cache_hits needs --resident_experts")
    if sum(map(bool, (args.adapters, resident, case.block))) > 1:
        raise ValueError("give only one of --adapters, --resident_experts and --block")
    if args.adapters:
        rank = args.adapter_rank or _USUAL_RANK
        if rank > MAX_RANK:
            raise ValueError(f"--adapter_rank is {rank}; the limit is {MAX_RANK}")
        if case.quantized_input:
            raise ValueError("--adapters needs plain x; drop the quantised input")
        case = replace(case, adapters=args.adapters, adapter_rank=rank)
        mark = f"lora{args.adapters}x{rank}"
    elif resident:
        if not (least := max(workload.top_k, 2)) <= resident <= workload.local_experts:
            raise ValueError(
                f"--resident_experts is {resident}; for {workload.name} it must be from {least} "
                f"to {workload.local_experts}"
            )
        if case.device == "cpu":
            raise ValueError("--resident_experts needs a GPU")
        case = replace(case, resident_experts=resident, cache_hits=args.cache_hits)
        mark = f"resident{resident}" + "-hits" * args.cache_hits
    else:
        return case
    return replace(case, workload=replace(workload, name=f"{workload.name}-{mark}"))


def _job(args: argparse.Namespace, case: Case, words: list[str]) -> Job:
    cutlass = args.routine == "cutlass_fused_moe"
    repeated = (
        "routine",
        "tp_size",
        "tp_rank",
        "ep_size",
        "ep_rank",
        "case_tag",
        "generate_repro_command",
    )
    usual = BLOCK_TOKENS if case.block else SUITE_TOKENS
    return Job(
        _with_variant(case, args),
        args.tokens or [count for count in usual if case.device != "cpu" or count <= 512],
        cuda_graph=not args.no_cuda_graph,
        warm_rounds=args.dry_run_iters,
        timed_rounds=args.num_iters,
        autotune=args.autotune,
        tuning_file=args.autotune_cache,
        allow_mismatch=args.allow_output_mismatch,
        columns={name: getattr(args, name) for name in repeated}
        | {
            "cutlass_variant": (args.cutlass_variant or "base") if cutlass else None,
            "repro_command": flashinfer.repro_command(words)
            if args.generate_repro_command
            else None,
        },
    )


def _jobs(args: argparse.Namespace) -> tuple[list[Job], bool]:
    """The jobs, and whether every line of the test list could be read."""
    if args.testlist is None:
        return [_job(args, case, args.words) for case in cases(args)], True
    parser = _LineParser(add_help=False, allow_abbrev=False)
    _add_case_arguments(parser)
    # Flags on the command line hold for every line that does not repeat them.
    run_parser = _LineParser(add_help=False, allow_abbrev=False)
    _add_run_arguments(run_parser)
    _, inherited = run_parser.parse_known_args(args.words)
    jobs, readable = [], True
    for number, line in flashinfer.read_testlist(args.testlist):
        try:
            words = inherited + flashinfer.split_line(line)
            line_args = parser.parse_args(words)
            jobs += [_job(line_args, case, words) for case in cases(line_args)]
        except (ValueError, OSError, NotImplementedError) as error:
            print(f"[ERROR] {args.testlist}, line {number}: {error}")
            readable = False
    return jobs, readable


def _check_outputs(args: argparse.Namespace) -> None:
    """A mistake here would otherwise show only after the measuring."""
    inputs = [
        path.resolve()
        for path in (args.testlist, args.baseline, args.config, args.autotune_cache)
        if path
    ]
    for path in filter(None, (args.output_path, args.markdown, args.plot)):
        if not path.parent.is_dir() or (path.exists() and not path.is_file()):
            raise OSError(f"cannot write {path}: it must be a file in a folder that exists")
        if path.resolve() in inputs:
            raise ValueError(f"{path} is named twice, and writing it would destroy the other")
        inputs.append(path.resolve())
    if args.plot and args.plot.suffix.lower() not in _IMAGES:
        raise ValueError(f"--plot is {args.plot}; it must end in {', '.join(_IMAGES)}")
    if not 0 < args.baseline_tflops < float("inf"):
        raise ValueError(f"--baseline_tflops is {args.baseline_tflops}; it must be positive")


def _peer_names(args: argparse.Namespace, jobs: list[Job]) -> list[str]:
    if args.peers and any(job.case.is_variant for job in jobs):
        raise ValueError("--peers cannot run with --adapters or --resident_experts")
    if args.peers == ["all"]:
        return [name for name, peer in PEERS.items() if any(peer.suits(job.case) for job in jobs)]
    if unknown := [name for name in args.peers or [] if name not in PEERS]:
        raise ValueError(f"unknown peer {unknown[0]!r}; known: {', '.join(PEERS)}")
    return list(args.peers or [])


def _announce(row: results.Row, verbose: bool) -> None:
    cell = f"{layer_label(row)}, {row['num_tokens']} tokens"
    if row["backend"] == results.OURS and row["status"] != "ok":
        print(f"[ERROR] {cell}: {row['note']}")
    if row["routine"] and row["median_us"] is not None:
        print(flashinfer.perf_line(row))
    elif verbose and row["status"] != "unsupported":
        time = f" {row['median_us']:.1f} µs" if row["median_us"] is not None else ""
        details = "; ".join(filter(None, (row["setting"], row["note"])))
        print(f"[INFO] {cell}: {row['backend']} {row['status']}{time} ({details})")
    sys.stdout.flush()


def _measure(
    args: argparse.Namespace, jobs: list[Job], baseline: Baseline | None, rows: list[results.Row]
) -> None:
    """Appends to `rows`, so that the caller has them after an interrupt too."""
    peers, run = _peer_names(args, jobs), Run(baseline)

    def record(row: results.Row) -> None:
        rows.append(row)
        if args.output_path:
            compare(rows, baseline)
            results.save(rows, args.output_path)
        _announce(row, args.verbose)

    columns = (
        TextColumn("{task.description}"),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    # No refreshing thread: it would take the interpreter away from the calls being timed.
    with Progress(
        *columns, auto_refresh=False, transient=True, disable=not sys.stdout.isatty()
    ) as progress:
        bar = progress.add_task("moefuse", total=sum(len(job.tokens) for job in jobs))
        for job in jobs:
            for row in run.ours(job):
                record(row)
                progress.update(bar, advance=1, refresh=True)
        if tasks := run.peer_tasks(peers):
            bar = progress.add_task("compiling peers", total=len(tasks))
            for _ in pool.compile_all(tasks):
                progress.update(bar, advance=1, refresh=True)
            bar = progress.add_task("peers", total=sum(len(task.layer.cells) for task in tasks))
            for task, outcome in pool.time_all(tasks):
                record(run.peer_row(task, outcome))
                progress.update(bar, advance=1, refresh=True)


def _report(args: argparse.Namespace, rows: list[results.Row], baseline: Baseline | None) -> None:
    compare(rows, baseline)
    if args.output_path:
        results.save(rows, args.output_path)
    print_report(rows, Console(highlight=False))
    ours = [row for row in rows if row["backend"] == results.OURS]
    if baseline and (count := sum(row["baseline_us"] is None for row in ours)):
        print(f"{args.baseline} has no time for the work done in {count} of the {len(ours)} cells.")
    if args.markdown:
        args.markdown.write_text(markdown(rows), encoding="utf-8")
    if args.plot:
        from moefuse.bench._plot import plot

        plot(rows, args.plot)


def run(args: argparse.Namespace) -> int:
    _check_outputs(args)
    baseline = Baseline(args.baseline, args.baseline_tflops) if args.baseline else None
    if args.results:
        if any(
            (
                args.suite,
                args.block,
                args.workload,
                args.config,
                args.routine,
                args.hidden_size,
                args.testlist,
                args.peers,
            )
        ):
            raise ValueError("--results times nothing, so it takes no layer, test list or peers")
        rows, readable = results.load(args.results), True
    else:
        jobs, readable = _jobs(args)
        rows = []
        try:
            _measure(args, jobs, baseline, rows)
        except KeyboardInterrupt:
            if any(row["status"] == "ok" for row in rows):
                _report(args, rows, baseline)
            raise
    _report(args, rows, baseline)
    failed = any(row["backend"] == results.OURS and row["status"] == "failed" for row in rows)
    return 0 if readable and not failed else 1
