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
from moefuse.checkpoints._block import usable_device
from moefuse.checkpoints._checkpoint import Checkpoint, StoredBlock
from moefuse.checkpoints._encode import FORMATS
from moefuse.checkpoints._files import Files
from moefuse.checkpoints._matrix import Expert
from moefuse.checkpoints._output import SHARD_BYTES, Output, parse_size
from moefuse.checkpoints._rounding import quantize_expert
from moefuse.checkpoints._write import Writer
from moefuse.cli._check import describe_size

_WINDOWS_PER_SHARD = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="an unquantised checkpoint's folder, or its name on the hub")
    parser.add_argument("out", type=Path, help="a new or empty folder")
    parser.add_argument("--format", required=True, type=weight_format, choices=list(FORMATS))
    parser.add_argument("--group_size", type=int, choices=(32, 64, 128), help="of int4 (128)")
    parser.add_argument("--max_shard_size", help="default: as the source's shards, up to 2GB")
    parser.add_argument("--device", default="cpu", help="a GPU is faster, and gives the same bits")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


class _Window:
    """Unmaps the source every so often: the pages that were read count as memory until then."""

    def __init__(self, files: Files) -> None:
        self._files, self._mapped = files, 0
        self._size = files.largest_shard() // _WINDOWS_PER_SHARD

    def note(self, nbytes: int) -> None:
        self._mapped += nbytes
        if self._mapped > self._size:
            self._files.close()
            self._mapped = 0

    def read(self, name: str) -> torch.Tensor:
        self.note(self._files.tensor(name).nbytes)  # First, or a large one would keep the others.
        return self._files.tensor(name)


class _Rounder:
    """Quantises experts, and keeps account of the error."""

    def __init__(self, args: argparse.Namespace, window: _Window) -> None:
        self._device = device = usable_device(args.device)
        self._round = partial(
            quantize_expert, format=args.format, group_size=args.group_size, device=device
        )
        self._window = window
        self.squares: dict[int, torch.Tensor] = {}  # By layer: of the errors, and of the weights.
        self.worst = (0.0, "")

    def expert(self, block: StoredBlock, index: int) -> Expert:
        expert, name = block.expert(index), f"expert {index} of layer {block.layer}"
        try:
            rounded = self._round(expert)
        except ValueError as error:
            raise ValueError(f"--format does not fit {block.expert_name(index)}: {error}") from None
        squares = torch.zeros(2, dtype=torch.float64)
        for matrix, result in zip(expert, rounded, strict=True):
            weights = matrix.data().to(self._device)
            errors = result.dequantize(torch.float32, self._device).sub_(weights)
            for place, values in enumerate((errors, weights)):
                rows = torch.linalg.vector_norm(values, dim=1, dtype=torch.float32)
                squares[place] += rows.double().square().sum().cpu()
            self._window.note(weights.nbytes)
        if not squares.isfinite().all():
            raise ValueError(f"{block.expert_name(index)}: a weight of {name} is not finite")
        self.squares[block.layer] = self.squares.get(block.layer, 0) + squares
        self.worst = max(self.worst, (_relative(squares), name))
        return rounded

    def experts(self, block: StoredBlock, advance: Callable[[], None]) -> Iterator[Expert]:
        for index in range(block.checkpoint.num_experts):
            yield self.expert(block, index)
            advance()


def _relative(squares: torch.Tensor) -> float:
    error, size = squares.tolist()
    return math.sqrt(error / size) if size else 0.0


def _check_arguments(args: argparse.Namespace, out: Path) -> None:
    if args.group_size and args.format != "int4":
        raise ValueError(f"--group_size is for int4, but --format is {args.format}")
    if out.exists() and (found := sorted(path.name for path in out.iterdir())):
        raise FileExistsError(f"{out} is not empty: it holds {found[0]}; name a new folder")


def _write(args: argparse.Namespace, checkpoint: Checkpoint, output: Output) -> list[str]:
    files = checkpoint.files
    output.copy(files.companions())
    writer = Writer(output, checkpoint.model_type, [args.format])
    window = _Window(files)
    rounder = _Rounder(args, window)
    blocks = [StoredBlock(checkpoint, layer) for layer in checkpoint.moe_layers]
    rest = set(files.names())
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Quantising", total=len(blocks) * checkpoint.num_experts)
        for done, block in enumerate(blocks, start=1):
            experts = rounder.experts(block, partial(progress.advance, task))
            writer.put_experts(block.routed, experts)
            rest.difference_update(block.routed.names())
            error = _relative(rounder.squares[block.layer])
            print(f"layer {block.layer} ({done} of {len(blocks)}): error {error:.2%}", flush=True)
        for name in progress.track(sorted(rest), description="Copying the rest"):
            writer.put(name, window.read(name))
        notes = writer.finish(files.config)
    total = _relative(torch.stack(list(rounder.squares.values())).sum(0))
    print(
        f"error of all experts {total:.2%}; at most {rounder.worst[0]:.2%}, in {rounder.worst[1]}"
    )
    print(f"wrote {output.folder}: {describe_size(output.nbytes)}, with {args.format} experts")
    return notes


def run(args: argparse.Namespace) -> int:
    out = args.out.expanduser()
    _check_arguments(args, out)
    usable_device(args.device)
    limit = args.max_shard_size and parse_size("--max_shard_size", args.max_shard_size)
    checkpoint = Checkpoint(Files(args.source, args.revision))
    if checkpoint.dialect.name:
        raise ValueError(
            f"{args.source} is already quantised ({checkpoint.dialect.name}); rounding it again "
            "would add a second error, so start from its unquantised release"
        )
    StoredBlock(checkpoint, checkpoint.moe_layers[0]).expert(0)  # Shows the size of the shards.
    limit = limit or min(checkpoint.files.largest_shard(), SHARD_BYTES)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # To clean up then too.
    try:
        with Output(out, limit) as output:
            notes = _write(args, checkpoint, output)
    finally:
        signal.signal(signal.SIGTERM, previous)
    for note in notes:
        print(f"moefuse quantize: warning: {note}", file=sys.stderr)
    return 0
