"""Runs peers in processes of their own, so that a crash or a hang costs only that peer's cell.

Peers compile at run time. A first pass runs every setting once, in many processes at a time, which
fills their caches on disk. The second pass times them with nothing else on the device.
"""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata

import torch

from moefuse.bench._peers import PEERS, worker
from moefuse.bench._peers.worker import Cell, Finished, Outcome, Request, Trying
from moefuse.bench._workloads import Case

# The longest that one step, such as compiling and timing a setting, may take.
STEP_SECONDS = 120.0


@dataclass(frozen=True)
class Layer:
    case: Case
    cells: list[Cell]
    weight_bytes: int

    @property
    def memory_bytes(self) -> float:
        """A generous guess at a worker's use of the device: context, weights twice, one call."""
        workload, tokens = self.case.workload, max(cell.tokens for cell in self.cells)
        pairs = tokens * workload.top_k * workload.local_experts / workload.experts
        row = 2 * workload.hidden + workload.w1_rows + workload.intermediate
        return 2e9 + 2 * self.weight_bytes + 2 * (pairs * row + 3 * tokens * workload.hidden)


@dataclass
class Task:
    peer: str
    layer: Layer
    fatal: dict[tuple[int, str], str] = field(default_factory=dict)

    @property
    def version(self) -> str | None:
        name = PEERS[self.peer].distribution
        return next(
            (f"{name} {found.version}" for found in metadata.distributions(name=name)), None
        )

    def excuse(self) -> tuple[str, str] | None:
        """The status and the reason, if there is nothing to run."""
        peer = PEERS[self.peer]
        if reason := peer.refusal(self.layer.case):
            return "unsupported", reason
        if self.version is None:
            return "missing", f"{peer.distribution} is not installed"
        return None


class _Worker:
    """A process that starts when it is needed, and again after it has died."""

    def __init__(self) -> None:
        self._process: multiprocessing.process.BaseProcess | None = None

    def __enter__(self) -> "_Worker":
        return self

    def __exit__(self, *_: object) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self._process = None

    def _start(self) -> None:
        # The server imports torch once, so its forks start at once. It must import nothing else:
        # a library that so much as counts the GPUs would make CUDA unusable in a fork.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch"])
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=worker.serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def _receive(self) -> Trying | Outcome | Finished:
        assert self._process is not None
        if not self._connection.poll(STEP_SECONDS):
            return Finished(f"no answer in {STEP_SECONDS:.0f} seconds")
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            return Finished(f"its process died with status {self._process.exitcode}")

    def run(self, task: Task, compile_only: bool) -> Iterator[Outcome]:
        """One outcome for each cell. A setting that is fatal is noted in the task and left out."""
        cells = list(task.layer.cells)
        while cells:
            if self._process is None:
                self._start()
            request = Request(PEERS[task.peer], task.layer.case, cells, compile_only, task.fatal)
            with suppress(BrokenPipeError):  # Receiving reports a process that has died.
                self._connection.send(request)
            trying = None
            while not isinstance(message := self._receive(), Finished):
                trying = message if isinstance(message, Trying) else None
                if isinstance(message, Outcome):
                    cells.pop(0)
                    yield message
            if message.error is None:
                return
            self.__exit__()
            # One fatal setting may be bad luck. After a few, restarting only wastes time.
            if trying is not None and len(task.fatal) < 2:
                task.fatal[trying.cell, trying.setting] = message.error
            else:
                yield from (Outcome(cell.number, "failed", message.error) for cell in cells)
                return


def compile_all(tasks: list[Task]) -> Iterator[Task]:
    """Yields each task once its kernels are compiled. What fails is left for timing to report."""
    wanted = [t for t in tasks if t.excuse() is None and PEERS[t.peer].device_type == "cuda"]
    yield from (task for task in tasks if task not in wanted)
    if not wanted:
        return
    with suppress(RuntimeError):  # A kernel of ours may have faulted.
        torch.cuda.empty_cache()
    budget = 0.9 * torch.cuda.get_device_properties().total_memory - torch.cuda.memory_reserved()
    room, free = threading.Condition(), budget

    def compile_one(task: Task) -> Task:
        nonlocal free
        needed = min(budget, task.layer.memory_bytes)
        with room:
            room.wait_for(lambda: free >= needed - 1)
            free -= needed
        try:
            with _Worker() as process:
                list(process.run(task, compile_only=True))
        finally:
            with room:
                free += needed
                room.notify_all()
        return task

    threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        for future in as_completed([threads.submit(compile_one, task) for task in wanted]):
            yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)


def time_all(tasks: list[Task]) -> Iterator[tuple[Task, Outcome]]:
    for peer in dict.fromkeys(task.peer for task in tasks):
        with _Worker() as process:
            for task in (task for task in tasks if task.peer == peer):
                if excuse := task.excuse():
                    yield from ((task, Outcome(cell.number, *excuse)) for cell in task.layer.cells)
                else:
                    yield from (
                        (task, outcome) for outcome in process.run(task, compile_only=False)
                    )
