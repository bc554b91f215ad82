"""Each cell's best peer, from this run or from recorded times, and our speed-up over it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from moefuse.bench._csv import read_csv
from moefuse.bench._results import OURS, VARIANT_SCHEMA, Row, is_block
from moefuse.bench._routings import ACTIVE_TOLERANCE
from moefuse.bench._workloads import usual_act_format

_COLUMNS: dict[str, type] = {
    "workload": str,
    "format": str,
    "tokens": int,
    "active_experts": float,
    "best_peer": str,
    "best_peer_us": float,
}


class Baseline:
    """Times recorded under uniform routing, on a device that sustained `bf16_tflops`."""

    def __init__(self, path: Path, bf16_tflops: float) -> None:
        self._bf16_tflops = bf16_tflops
        self._cells: dict[tuple[str, str, int], Row] = {}
        for number, row in enumerate(read_csv(path, _COLUMNS), start=1):
            for name, value in row.items():
                if value is None or (_COLUMNS[name] is not str and not 0 < value < math.inf):
                    raise ValueError(
                        f"{path}: row {number} needs a {name}; numbers must be positive"
                    )
            key = (row["workload"], row["format"], row["tokens"])
            if self._cells.setdefault(key, row) is not row:
                raise ValueError(f"{path}: row {number} repeats the cell {key}")

    def active_experts(self, workload: str, format: str, tokens: int) -> float | None:
        cell = self._cells.get((workload, format, tokens))
        return cell["active_experts"] if cell else None

    def annotate(self, row: Row) -> None:
        """Fills the baseline columns if the row did the work that was recorded."""
        cell = self._cells.get((row["workload"], row["format"], row["num_tokens"]))
        if cell is None or row["median_us"] is None or row["distribution"] != "uniform":
            return
        if is_block(row) or row["act_format"] != usual_act_format(row["format"]):
            return
        if abs(row["active_experts"] / cell["active_experts"] - 1) > ACTIVE_TOLERANCE:
            return
        # Cards differ in what their power limit lets them sustain, and hardly in bandwidth.
        scale = self._bf16_tflops / row["bf16_tflops"] if row["compute_bound"] else 1.0
        row.update(baseline_peer=cell["best_peer"], baseline_us=cell["best_peer_us"] * scale)


def compare(rows: list[Row], baseline: Baseline | None) -> None:
    """Fills the best peer and the speed-up into our rows."""
    peers = defaultdict(list)
    for row in rows:
        if row["backend"] != OURS and row["status"] == "ok":
            peers[row["cell"]].append((row["median_us"], row["backend"]))
    for row in rows:
        if row["backend"] != OURS:
            continue
        if baseline is not None:
            baseline.annotate(row)
        recorded = (row["baseline_us"], f"{row['baseline_peer']} (recorded)")
        candidates = peers[row["cell"]] + ([recorded] if row["baseline_us"] else [])
        if candidates:
            row["best_peer_us"], row["best_peer"] = min(candidates)
            if row["status"] == "ok":
                row["speedup"] = row["best_peer_us"] / row["median_us"]


def block_over_floor(row: Row) -> float | None:
    timed = is_block(row) and row["backend"] == OURS and row["status"] == "ok"
    return row["median_us"] / row["floor_us"] if timed else None


def over_bare(row: Row) -> float | None:
    """The time with adapters or a cache, over the bare layer's plus that of the cache's copies."""
    if row["schema"] != VARIANT_SCHEMA or row["status"] != "ok" or not row["layer_us"]:
        return None
    link = row["link_gb_per_sec"]
    copying_us = (row["copied_bytes"] or 0) / link / 1e3 if link else 0
    return float(row["median_us"] / (row["layer_us"] + copying_us))


def geometric_means(
    rows: list[Row], ratio: Callable[[Row], float | None]
) -> dict[int, tuple[float, int]]:
    """For each token count, the geometric mean of the rows' ratios and how many have one."""
    ratios = defaultdict(list)
    for row in rows:
        if (value := ratio(row)) is not None:
            ratios[row["num_tokens"]].append(value)
    return {
        tokens: (statistics.geometric_mean(values), len(values))
        for tokens, values in sorted(ratios.items())
    }
