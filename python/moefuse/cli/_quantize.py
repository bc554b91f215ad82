"""`moefuse quantize`: writes a checkpoint again with its routed experts quantised."""

import argparse
import math
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import Progress

from moefuse._quantized import weight_format
from moefuse.checkpoints._builder import Options
from moefuse.checkpoints._checkpoint import Checkpoint, StoredBlock
from moefuse.checkpoints._config import AnyConfig, Config
from moefuse.checkpoints._dialects import Dialect
from moefuse.checkpoints._encode import FORMATS
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._matrix import Expert
from moefuse.checkpoints._output import SHARD_BYTES, Output, parse_size
from moefuse.checkpoints._packed import usable_device
from moefuse.checkpoints._rounding import quantize_expert
from moefuse.checkpoints._write import Writer
from moefuse.cli._check import describe_size
from moefuse.integrations._find_experts import Found, is_unread_by_transformers
from moefuse.integrations._origins import Origins
from moefuse.integrations._packed_experts import sizes
from moefuse.integrations._pretrained import read_config
from moefuse.integrations._skeleton import build_skeleton
from moefuse.integrations._stand_ins import Replaced

_WINDOWS_PER_SHARD = 16

Blocks = list[tuple[Found, int]]  # Each with its number of experts.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="an unquantised checkpoint's folder, or its name on the hub")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--format", required=True, type=weight_format, choices=list(FORMATS))
    parser.add_argument("--group_size", type=int, choices=(32, 64, 128), help="of int4 (128)")
    parser.add_argument("--max_shard_size", help="default: as the source's shards, up to 2GB")
    parser.add_argument("--device", default="cpu", help="a GPU gives the same bits (default: cpu)")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def _find_blocks(files: Files, config: AnyConfig, options: Options) -> tuple[Blocks, bool]:
    """Also `is_unread_by_transformers`. Only a family without a row needs transformers."""
    if isinstance(config, Config):
        options.refuse_misfit(config)
        checkpoint = Checkpoint(files)
        stored = [StoredBlock(checkpoint, layer).routed for layer in checkpoint.moe_layers]
        return [
            (Found(each, each.names(), each.prefix + each.module, each.projections), each.count)
            for each in stored
        ], False
    model, wrapper = build_skeleton(config, files, config.dtype, None)
    replaced, origins = Replaced(model, config, options), Origins(files, model, wrapper)
    found = replaced.locate(files, Dialect(config.quantization()), origins)
    blocks = [(each, sizes(replaced.modules[path])[0]) for path, each in found.items()]
    return blocks, is_unread_by_transformers(config, found, origins)


class _Window:
    """Unmaps the source every so often: the pages that were read count as memory until then."""

    def __init__(self, files: Files) -> None:
        self.files, self._mapped = files, 0

    def note(self, nbytes: int) -> None:
        self._mapped += nbytes
        if self._mapped * _WINDOWS_PER_SHARD > self.files.largest_shard():
            self.files.close()
            self._mapped = 0

    def read(self, name: str) -> torch.Tensor:
        self.note(self.files.tensor(name).nbytes)  # First, or a large one would keep the others.
        return self.files.tensor(name)


class _Rounder:
    """Quantises experts, and keeps account of the error."""

    def __init__(self, args: argparse.Namespace, window: _Window) -> None:
        self._device = device = usable_device(args.device)
        self._round = partial(
            quantize_expert, format=args.format, group_size=args.group_size, device=device
        )
        self._window = window
        self.squares: list[torch.Tensor] = []  # For each block: of the errors, and of the weights.
        self.worst = (0.0, "")

    def _expert(self, block: Found, index: int) -> Expert:
        expert, name = block.routed.expert(index), f"{block.prefix}.{index}"
        rounded = self._round(expert)
        squares = torch.zeros(2, dtype=torch.float64)
        for matrix, result in zip(expert, rounded, strict=True):
            weights = matrix.data().to(self._device)
            errors = result.dequantize(torch.float32, self._device).sub_(weights)
            for place, values in enumerate((errors, weights)):
                rows = torch.linalg.vector_norm(values, dim=1, dtype=torch.float32)
                squares[place] += rows.double().square().sum().cpu()
            self._window.note(weights.nbytes)
        if not squares.isfinite().all():
            raise ValueError(f"{self._window.files.source}: a weight of {name} is not finite")
        self.squares[-1] += squares
        self.worst = max(self.worst, (_relative(squares), name))
        return rounded

    def experts(self, block: Found, count: int, advance: Callable[[], None]) -> Iterator[Expert]:
        self.squares.append(torch.zeros(2, dtype=torch.float64))
        for index in range(count):
            yield self._expert(block, index)
            advance()
        block.release()


def _relative(squares: torch.Tensor) -> float:
    error, size = squares.tolist()
    return math.sqrt(error / size) if size else 0.0


def _write(args: argparse.Namespace, files: Files, blocks: Blocks, writer: Writer) -> None:
    window, rest = _Window(files), set(files.names())
    rounder = _Rounder(args, window)
    console = Console(stderr=True)
    hidden = not (console.is_terminal and sys.stdout.isatty())  # The bar takes over both.
    with Progress(console=console, transient=True, disable=hidden) as progress:
        task = progress.add_task("Quantising", total=sum(count for _, count in blocks))
        advance = partial(progress.advance, task)
        for done, (block, count) in enumerate(blocks, start=1):
            writer.put_experts(block, count, rounder.experts(block, count, advance))
            rest.difference_update(block.names)
            error = _relative(rounder.squares[-1])
            print(f"{done} of {len(blocks)}, {block.prefix}: error {error:.2%}", flush=True)
        for name in progress.track(sorted(rest), description="Copying the rest"):
            writer.put(name, window.read(name))
    total, (worst, name) = _relative(torch.stack(rounder.squares).sum(0)), rounder.worst
    print(f"error of all experts {total:.2%}; at most {worst:.2%}, in {name}")


def run(args: argparse.Namespace) -> int:
    out = args.out.expanduser()
    if args.group_size and args.format != "int4":
        raise ValueError(f"--group_size is for int4, but --format is {args.format}")
    if out.exists() and (found := sorted(path.name for path in out.iterdir())):
        raise FileExistsError(f"{out} is not empty: it holds {found[0]}; name a new folder")
    usable_device(args.device)
    limit = args.max_shard_size and parse_size("--max_shard_size", args.max_shard_size)
    files = Files(args.source, args.revision)
    config = read_config(files)
    if method := config.quantization().get("quant_method", str):
        raise ValueError(
            f"{args.source} is already quantised ({method}); rounding it again would add a second "
            "error, so start from its unquantised release"
        )
    blocks, is_unread = _find_blocks(files, config, Options(args.format, args.group_size))
    blocks[0][0].routed.expert(0)  # Opens a shard, which shows their size.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # To clean up then too.
    try:
        with Output(out, limit or min(files.largest_shard(), SHARD_BYTES)) as output:
            output.copy(files.companions())
            writer = Writer(output, config, [args.format], is_unread)
            _write(args, files, blocks, writer)
            notes = writer.finish(files.config)
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"wrote {out}: {describe_size(output.nbytes)}, with {args.format} experts")
    for note in notes:
        print(f"moefuse quantize: warning: {note}", file=sys.stderr)
    return 0
