"""Result rows as a table for the terminal and as Markdown."""

from collections import defaultdict
from operator import itemgetter
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from moefuse.bench._compare import block_over_floor, geometric_means, over_bare
from moefuse.bench._results import ADAPTIVE, OURS, Row, is_block
from moefuse.bench._workloads import usual_act_format


def layer_label(row: Row) -> str:
    """The workload and format, and whatever else sets the row apart from the usual run."""
    act_format = "adaptive" if (row["setting"] or "").endswith(ADAPTIVE) else row["act_format"]
    words: list[Any] = [
        row["workload"],
        row["format"] + (f"/{row['group_size']}" if row["group_size"] else ""),
        act_format not in (usual_act_format(row["format"]), "auto") and f"x {act_format}",
        row["distribution"] != "uniform" and row["distribution"],
        "block" if is_block(row) else row["routing_method"] != "precomputed" and "from logits",
        row["autotune"] and "tuned",
        row["case_tag"],
    ]
    return " ".join(" ".join(filter(None, words)).splitlines())


def _microseconds(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}" if value < 1000 else f"{value:.0f}"


def _rate(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def _time(row: Row | None) -> str:
    if row is None or row["status"] == "unsupported":
        return ""
    return _microseconds(row["median_us"]) if row["status"] == "ok" else row["status"]


def _variant_texts(row: Row) -> list[str]:
    copied = row.get("copied_bytes")
    values = [row.get("hit_rate"), copied and copied / 1e6, row.get("link_gb_per_sec")]
    forms = zip([*values, over_bare(row)], [".1%", ".1f", ".1f", ".2f"], strict=True)
    return ["" if value is None else format(value, form) for value, form in forms]


def _grid(rows: list[Row]) -> list[list[str]]:
    """A header, then one line for each of our rows. Empty columns are left out."""
    theirs: dict[str, dict[int, Row]] = defaultdict(dict)
    for row in rows:
        if row["backend"] != OURS and row["status"] in ("ok", "failed"):
            theirs[row["backend"]][row["cell"]] = row
    lines = [["Layer", "Tokens", "moefuse µs", "Bare layer µs", "Hits", "Copied MB", "Link GB/s"]]
    lines[0] += ["÷ bare", "Floor µs", "Of floor", "÷ floor", "Bound µs", "Host µs", "TFLOP/s"]
    lines[0] += ["TB/s", *theirs, "Recorded", "Speed-up"]
    for row in rows:
        if row["backend"] != OURS:
            continue
        ok, over_floor = row["status"] == "ok", block_over_floor(row)
        lines.append(
            [
                layer_label(row),
                str(row["num_tokens"]),
                _time(row),
                _microseconds(row.get("layer_us")),
                *_variant_texts(row),
                _microseconds(row["floor_us"]),
                f"{row['floor_us'] / row['median_us']:.0%}" if ok else "",
                f"{over_floor:.2f}" if over_floor else "",
                _microseconds(row["bound_us"]),
                _microseconds(row.get("host_us")),
                *(_rate(row[rate]) if ok else "" for rate in ("tflops", "tb_per_sec")),
                *(_time(cells.get(row["cell"])) for cells in theirs.values()),
                _microseconds(row["baseline_us"]),
                f"{row['speedup']:.2f}" if row["speedup"] else "",
            ]
        )
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    return [list(line) for line in zip(*columns, strict=True)]


def _means_grid(means: dict[int, tuple[float, int]], title: str, things: str) -> list[list[str]]:
    if all(count == 1 for _, count in means.values()):
        return []
    return [
        ["Tokens", *map(str, means)],
        [f"{title}, geometric mean", *(f"{mean:.3f}" for mean, _ in means.values())],
        [things, *(str(count) for _, count in means.values())],
    ]


def _grids(rows: list[Row]) -> list[list[list[str]]]:
    grids = [
        _grid(rows),
        _means_grid(geometric_means(rows, block_over_floor), "Block ÷ floor", "Blocks"),
        _means_grid(geometric_means(rows, itemgetter("speedup")), "Speed-up", "Layers"),
    ]
    return [grid for grid in grids if grid]


def _device_lines(rows: list[Row]) -> list[str]:
    lines = [
        f"{row['device']}, back end {row['resolved_backend']}: "
        f"reads {row['read_tb_per_sec']:.3g} TB/s, "
        f"sustains {_rate(row['bf16_tflops'])} TFLOP/s in BF16"
        + (
            f" and {_rate(row['fp8_tflops'])} in FP8."
            if row["fp8_tflops"] != row["bf16_tflops"]
            else "."
        )
        for row in rows
        if row["backend"] == OURS and row["read_tb_per_sec"]
    ]
    return list(dict.fromkeys(lines))


def _remarks(rows: list[Row]) -> list[str]:
    """What a reader must know beside the figures, each thing once."""
    remarks, peers = [], defaultdict(list)
    for row in rows:
        if row["backend"] != OURS:
            peers[row["backend"]].append(row)
    if warm := sum(row["backend"] == OURS and row["cold_l2_cache"] is False for row in rows):
        remarks.append(f"In {warm} of the cells, the weights were few enough to stay in a cache.")
    for name, own in peers.items():
        if versions := {row["version"] for row in own if row["status"] == "ok"}:
            remarks.append(f"{name} is {', '.join(sorted(versions))}.")
        ran = [row for row in own if row["status"] != "unsupported"]
        for row in ran or own:
            if row["status"] != "ok":
                where = f" on {layer_label(row)}" if row["status"] == "failed" else ""
                remarks.append(f"{name} {row['status']}{where}: {row['note']}")
    return list(dict.fromkeys(remarks))


def print_report(rows: list[Row], console: Console) -> None:
    for line in _device_lines(rows):
        console.print(line, markup=False, soft_wrap=True)
    for header, *lines in _grids(rows):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for index, title in enumerate(header):
            table.add_column(title, justify="right" if index else "left", no_wrap=True)
        for texts in lines:
            table.add_row(*texts)
        # Wide enough for every digit, even in a narrow terminal or a log.
        Console(file=console.file, width=1000, markup=False).print(table)
    for line in _remarks(rows):
        console.print(line, markup=False, soft_wrap=True)


def markdown(rows: list[Row]) -> str:
    blocks = _device_lines(rows)
    for header, *lines in _grids(rows):
        table = [header, ["---"] + ["--:"] * (len(header) - 1), *lines]
        escaped = ([text.replace("|", "\\|") for text in line] for line in table)
        blocks.append("\n".join(f"| {' | '.join(line)} |" for line in escaped))
    blocks.append("\n".join(f"- {remark}" for remark in _remarks(rows)))
    return "\n\n".join(filter(None, blocks)) + "\n"
