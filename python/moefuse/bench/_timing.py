"""Times a round of calls: by replaying a CUDA graph on a GPU, by the clock on the CPU."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch

_HOST_ROUNDS = 15


@dataclass(frozen=True)
class Effort:
    """How long to run. Each stage lasts for its seconds, and for at least its rounds."""

    warm_seconds: float
    timed_seconds: float
    warm_rounds: int = 1
    timed_rounds: int = 5
    rest_seconds: float = 0.0  # Afterwards.

    @staticmethod
    def usual(tokens: int, device: torch.device) -> "Effort":
        if device.type == "cpu":
            return Effort(0.0, 0.5, warm_rounds=0, timed_rounds=3)
        # Long calls draw enough power to lower the clock, and about once a second it dips by a
        # further tenth or more, for up to 0.3 s. The median must not depend on when that happens,
        # and the next case must not start in a dip that this one caused.
        return Effort(0.15, 0.7, rest_seconds=0.3) if tokens >= 512 else Effort(0.01, 0.02)


@dataclass(frozen=True)
class Timing:
    """Of one call, in microseconds."""

    median_us: float
    std_us: float


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Round:
    """The calls that `run` makes, ready to be repeated. `run` returns their outputs."""

    def __init__(
        self,
        run: Callable[[], Sequence[torch.Tensor]],
        device: torch.device,
        cuda_graph: bool = True,
    ) -> None:
        self._run = run
        self._device = device
        self._graph: torch.cuda.CUDAGraph | None = None
        self.outputs: Sequence[torch.Tensor] = ()
        self.repeats = 0
        if device.type == "cuda" and cuda_graph:
            self._capture()

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def _capture(self) -> None:
        # The memory of earlier graphs cannot be reclaimed during a capture. Emptying the cache
        # every time, as torch.cuda.graph does, would take longer than the measurement.
        if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory / 2:
            torch.cuda.empty_cache()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(_capture_stream(self._device)):
            self._run()  # Whatever is set up on first use must not be captured.
            torch.cuda.synchronize()
            graph.capture_begin()
            try:
                self.outputs = self._run()
            finally:
                graph.capture_end()
        self._graph = graph

    def _repeat(self) -> None:
        self.repeats += 1
        if self._graph is not None:
            self._graph.replay()
        else:
            self.outputs = self._run()

    def _durations(self, untimed: int, timed: int) -> list[float]:
        """Seconds for each timed round. The device does not rest between the two stages."""
        for _ in range(untimed):
            self._repeat()
        if self._device.type == "cpu":
            marks = [time.perf_counter()]
            for _ in range(timed):
                self._repeat()
                marks.append(time.perf_counter())
            return [end - start for start, end in pairwise(marks)]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(timed + 1)]
        events[0].record()
        for event in events[1:]:
            self._repeat()
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in pairwise(events)]

    def time(self, effort: Effort) -> Timing:
        """Afterwards `outputs` holds what the timed rounds wrote over NaN."""
        (estimate,) = self._durations(untimed=0 if self._device.type == "cpu" else 1, timed=1)
        for output in self.outputs:
            output.fill_(math.nan)

        def rounds(seconds: float, least: int) -> int:
            return max(least, min(2000, math.ceil(seconds / estimate)))

        durations = self._durations(
            rounds(effort.warm_seconds, effort.warm_rounds),
            rounds(effort.timed_seconds, effort.timed_rounds),
        )
        time.sleep(effort.rest_seconds)
        per_call = [1e6 * seconds / len(self.outputs) for seconds in durations]
        return Timing(statistics.median(per_call), statistics.pstdev(per_call))


def host_us(run: Callable[[], Sequence[torch.Tensor]], device: torch.device) -> float:
    """How long each of the calls that `run` makes keeps the host, which does not wait for a GPU."""
    per_call = []
    for _ in range(_HOST_ROUNDS):
        start = time.perf_counter()
        count = len(run())
        per_call.append(1e6 * (time.perf_counter() - start) / count)
        if device.type == "cuda":  # A full queue would make the host wait.
            torch.cuda.synchronize()
    return statistics.median(per_call)
