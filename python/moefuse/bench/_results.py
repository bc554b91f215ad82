"""Result rows, and the CSV and JSON files that hold them."""

import csv
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from moefuse._json import read_json

SCHEMA = 1
OURS = "moefuse"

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

# A spreadsheet takes text that starts with one of these for a formula. An apostrophe stops that.
_ESCAPED = ("=", "+", "-", "@", "\t", "\r", "'")


def new_row(**values: Any) -> Row:
    return dict.fromkeys(COLUMNS) | {"schema": SCHEMA} | values


def _to_text(value: Any) -> Any:
    return "'" + value if isinstance(value, str) and value.startswith(_ESCAPED) else value


def _from_text(text: str | None, kind: type) -> Any:
    if not text:
        return None
    if kind is bool:
        return ["false", "true"].index(text.lower()) == 1
    return text.removeprefix("'") if kind is str else kind(text)


def read_csv(path: Path, columns: dict[str, type]) -> list[Row]:
    """The given columns of every row that is not blank."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        records = [record for record in csv.reader(file) if any(map(str.strip, record))]
    header = [name.strip() for name in records[0]] if records else []
    if missing := [name for name in columns if name not in header]:
        raise ValueError(f"{path}: the comma-separated header lacks {', '.join(missing[:6])}")
    rows = []
    for number, record in enumerate(records[1:], start=1):
        if len(record) != len(header):
            raise ValueError(f"{path}: row {number} has {len(record)} fields, not {len(header)}")
        fields, row = dict(zip(header, record, strict=True)), {}
        for name, kind in columns.items():
            try:
                row[name] = _from_text(fields[name], kind)
            except ValueError:
                raise ValueError(
                    f"{path}: row {number} has {name} {fields[name]!r}; expected {kind.__name__}"
                ) from None
        rows.append(row)
    return rows


def _is_json(path: Path) -> bool:
    return path.suffix.lower() == ".json"


def save(rows: Iterable[Row], path: Path) -> None:
    """Replaces the file in one step, so that a run which is killed leaves its rows so far."""
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with partial.open("w", encoding="utf-8", newline="") as file:
        if _is_json(path):
            finite = [
                {name: None if v == math.inf else v for name, v in row.items()} for row in rows
            ]
            json.dump(finite, file, indent=1)
        else:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(COLUMNS)
            writer.writerows([_to_text(row[name]) for name in COLUMNS] for row in rows)
    partial.replace(path)


def load(path: Path) -> list[Row]:
    rows = read_json(path) if _is_json(path) else read_csv(path, COLUMNS)
    if not isinstance(rows, list) or not all(
        isinstance(row, dict) and row.keys() >= COLUMNS.keys() and row["schema"] == SCHEMA
        for row in rows
    ):
        raise ValueError(f"{path} does not hold results of `moefuse bench` in schema {SCHEMA}")
    return rows
