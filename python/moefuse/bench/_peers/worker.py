"""What runs in a peer's process. It sends the pool a `Trying` before each step that may crash."""

import importlib
import os
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection

import torch

from moefuse.bench._layer import Measurement, measure
from moefuse.bench._peers import Adapter, Forward, PeerInfo
from moefuse.bench._problem import Batch, Problem
from moefuse.bench._timing import Effort, Round
from moefuse.bench._workloads import Case

# Peers round at other places than the reference does, some of them after every partial sum.
_TOLERANCE_SLACK = 2.0
_SCREENING = Effort(warm_seconds=0.004, timed_seconds=0.008, warm_rounds=0, timed_rounds=2)


@dataclass(frozen=True)
class Cell:
    number: int
    tokens: int
    active_experts: float | None
    effort: Effort
    cuda_graph: bool


@dataclass(frozen=True)
class Request:
    peer: PeerInfo
    case: Case
    cells: list[Cell]
    compile_only: bool
    # The cell number and name of each setting that took a worker down, and how.
    fatal: dict[tuple[int, str], str] = field(default_factory=dict)


@dataclass(frozen=True)
class Trying:
    cell: int
    setting: str


@dataclass(frozen=True)
class Outcome:
    cell: int
    status: str
    note: str | None = None
    setting: str | None = None
    result: Measurement | None = None


@dataclass(frozen=True)
class Finished:
    """Ends a request. After an `error` the process is gone."""

    error: str | None = None


def _describe(error: BaseException) -> str:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())
    if len(text) > 500:
        text = f"{text[:200]} ... {text[-300:]}"
    return f"{type(error).__name__}: {text} [{os.path.basename(frame.filename)}:{frame.lineno}]"


def _settle(device: torch.device) -> None:
    """Raises if a kernel has faulted, after which this process cannot use the device."""
    if device.type == "cuda":
        torch.cuda.synchronize()


def _run_all(forward: Forward, batch: Batch) -> list[torch.Tensor]:
    return [forward(call) for call in batch.calls]


def _time_cell(
    adapter: Adapter, request: Request, cell: Cell, send: Callable[[object], None]
) -> Outcome:
    """Times each setting briefly, then the fastest correct one in full."""
    device = adapter.problem.device
    batch = Batch(adapter.problem, cell.tokens, cell.active_experts)
    best: tuple[float, str, Round] | None = None
    notes = []
    for name, forward in adapter.settings(batch).items():
        if fault := request.fatal.get((cell.number, name)):
            notes.append(f"{name}: {fault}")
            continue
        send(Trying(cell.number, name))
        try:
            if request.compile_only:
                forward(batch.calls[0])
            else:
                calls = Round(partial(_run_all, forward, batch), device, cell.cuda_graph)
                result = measure(batch, calls, _SCREENING, _TOLERANCE_SLACK)
                verdict = (
                    f"{result.median_us:.1f} µs"
                    if result.ok
                    else f"off the reference by {result.error:.3g}"
                )
                notes.append(f"{name}: {verdict}")
                if result.ok and (best is None or result.median_us < best[0]):
                    best = (result.median_us, name, calls)
        except Exception as error:  # Compilers and launchers raise types of their own.
            notes.append(f"{name}: {_describe(error)}")
        _settle(device)
    if best is None:
        return Outcome(cell.number, "failed", "; ".join(notes))
    _, name, calls = best
    return Outcome(
        cell.number,
        "ok",
        "; ".join(notes),
        name,
        measure(batch, calls, cell.effort, _TOLERANCE_SLACK),
    )


def _outcomes(request: Request, send: Callable[[object], None]) -> Iterator[Outcome]:
    problem = Problem(request.case)
    adapter = importlib.import_module(request.peer.module).Peer(problem)
    for cell in request.cells:
        yield _time_cell(adapter, request, cell, send)


def serve(connection: Connection) -> None:
    # Whatever a library prints must not mix with the results.
    os.dup2(2, 1)
    while True:
        try:
            request = connection.recv()
        except EOFError:
            return
        try:
            for outcome in _outcomes(request, connection.send):
                connection.send(outcome)
        except Exception as error:
            connection.send(Finished(_describe(error)))
            return
        torch.cuda.empty_cache()
        connection.send(Finished())
