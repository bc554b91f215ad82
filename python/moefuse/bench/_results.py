"""Result rows, and the CSV and JSON files that hold them."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

from moefuse._json import read_json
from moefuse.bench._csv import read_csv, to_csv
from moefuse.bench._peers import PEERS
from moefuse.bench._text_files import replace_text

SCHEMA = 1
# A whole block's row, which has BLOCK_COLUMNS too. A reader of layers' rows cannot take it for one.
BLOCK_SCHEMA = 2
# The row of a layer with adapters or a cache, which has VARIANT_COLUMNS too.
VARIANT_SCHEMA = 3
OURS = "moefuse"
# Ends the `setting` of an adaptive layer's row, whose `act_format` is that of its first pass.
ADAPTIVE = " act_format=adaptive"

# A column that does not apply to a row holds None.
Row = dict[str, Any]

# FlashInfer's MoE columns in its order, then ours.
COLUMNS: dict[str, type] = {
    "routine": str, "median_time": float, "std_time": float, "tflops": float, "tb_per_sec": float,
    "backend": str, "resolved_backend": str, "num_tokens": int, "intermediate_size": int,
    "num_experts": int, "top_k": int, "n_group": int, "topk_group": int,
    "routed_scaling_factor": float, "local_expert_offset": int, "local_num_experts": int,
    "routing_method": str, "use_shuffled_weight": bool, "weight_layout": int,
    "use_routing_bias": bool, "use_routing_scales_on_input": bool, "weight_dtype": str,
    "activation_type": str, "fp4_mode": str, "cold_l2_cache": bool, "cutlass_variant": str,
    "quantized_input": bool, "tp_size": int, "tp_rank": int, "ep_size": int, "ep_rank": int,
    "hidden_size": int, "input_dtype": str, "enable_pdl": bool, "refcheck": bool,
    "no_cuda_graph": bool, "use_cupti": bool, "allow_output_mismatch": bool, "random_seed": int,
    "case_tag": str, "generate_repro_command": bool, "repro_command": str,

    "schema": int, "device": str, "version": str, "workload": str, "format": str,
    "act_format": str, "group_size": int, "distribution": str, "autotune": bool, "setting": str,
    "status": str,
    "note": str, "median_us": float, "error": float, "calls": int, "active_experts": float,
    "flops": float, "bytes": float, "floor_us": float, "bound_us": float, "compute_bound": bool,
    "read_tb_per_sec": float, "bf16_tflops": float, "fp8_tflops": float, "cell": int,
    "baseline_peer": str, "baseline_us": float, "best_peer": str, "best_peer_us": float,
    "speedup": float,
}  # fmt: skip
BLOCK_COLUMNS: dict[str, type] = {
    "shared_intermediate_size": int, "shared_format": str, "shared_gate": bool, "layer_us": float,
    "host_us": float,
}  # fmt: skip
VARIANT_COLUMNS: dict[str, type] = {
    "adapters": int, "adapter_rank": int, "resident_experts": int, "layer_us": float,
    "hit_rate": float, "copied_bytes": float, "link_gb_per_sec": float,
}  # fmt: skip
_EXTRA_COLUMNS = {SCHEMA: {}, BLOCK_SCHEMA: BLOCK_COLUMNS, VARIANT_SCHEMA: VARIANT_COLUMNS}

_FREE_TEXT = ("case_tag", "repro_command", "note")
_STATUSES = ("ok", "failed", "mismatch", "missing", "unsupported")
# What a report needs of every row, and of one that has a result.
_ALWAYS = ("backend", "workload", "format", "act_format", "distribution", "num_tokens", "cell")
_MEASURED = (
    "median_us", "tflops", "tb_per_sec", "active_experts", "floor_us", "bound_us",
    "read_tb_per_sec", "bf16_tflops", "fp8_tflops",
)  # fmt: skip
_DIVISORS = ("layer_us", "host_us", "floor_us", "link_gb_per_sec")


def new_row(**values: Any) -> Row:
    return dict.fromkeys(COLUMNS) | {"schema": SCHEMA} | values


def is_block(row: Row) -> bool:
    return bool(row["schema"] == BLOCK_SCHEMA)


def _columns(rows: Sequence[Row]) -> dict[str, type]:
    schemas = sorted({row["schema"] for row in rows})
    return COLUMNS | dict(item for each in schemas for item in _EXTRA_COLUMNS[each].items())


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def save(rows: Sequence[Row], path: Path) -> None:
    """Replaces the file in one step, so that a run which is killed leaves its rows so far."""
    if _is_json(path):
        finite = [{name: None if v == math.inf else v for name, v in row.items()} for row in rows]
        replace_text(path, json.dumps(finite, indent=1))
    else:
        columns = _columns(rows)
        replace_text(path, to_csv([columns, *(map(row.get, columns) for row in rows)]))


def _faults(row: Row, our_cells: list[int]) -> Iterator[tuple[str, str]]:
    """Each column that a report cannot use, with what it should hold."""
    for name, kind in _columns([row]).items():
        if type(row[name]) not in (kind, NoneType, int if kind is float else kind):
            yield name, kind.__name__
    if row["cell"] not in our_cells and row["backend"] not in list(PEERS):
        yield "backend", f"{OURS} or a peer"
    if row["status"] not in _STATUSES:
        yield "status", f"one of {', '.join(_STATUSES)}"
    yield from ((name, "a value") for name in _ALWAYS if row[name] is None)
    for name in _MEASURED if row["status"] in ("ok", "mismatch") else ():
        if row[name] is None or not 0 <= row[name] < math.inf:
            yield name, "a number that is finite and not negative"
    if row["median_us"] == 0:
        yield "median_us", "a positive number"
    for name in _DIVISORS if row["schema"] != SCHEMA else ():
        if name in _columns([row]) and row[name] is not None and not 0 < row[name] < math.inf:
            yield name, "a positive number"
    if row["schema"] == VARIANT_SCHEMA and not 0 <= (row["copied_bytes"] or 0) < math.inf:
        yield "copied_bytes", "a number that is finite and not negative"


def load(path: Path) -> list[Row]:
    extras = BLOCK_COLUMNS | VARIANT_COLUMNS
    rows = read_json(path) if _is_json(path) else read_csv(path, COLUMNS, _FREE_TEXT, extras)
    if not isinstance(rows, list) or not all(
        isinstance(row, dict)
        and row.get("schema") in list(_EXTRA_COLUMNS)
        and row.keys() >= _columns([row]).keys()
        for row in rows
    ):
        raise ValueError(
            f"{path} does not hold results of `moefuse bench` in schema 1 to {VARIANT_SCHEMA}"
        )
    our_cells = [row["cell"] for row in rows if row["backend"] == OURS]
    for number, row in enumerate(rows, start=1):
        for name, expected in _faults(row, our_cells):
            raise ValueError(f"{path}: row {number} has {name} {row[name]!r}; expected {expected}")
    return rows
