"""A chart of time, and of the share of the floor, over tokens."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from moefuse.bench._report import layer_label
from moefuse.bench._results import OURS, Row

_COLUMNS = 4
_OURS: dict[str, Any] = {
    "color": "#0b62c4",
    "marker": "o",
    "markersize": 4.5,
    "zorder": 3,
    "label": OURS,
}
_PEER: dict[str, Any] = {"color": "#e07b1a", "marker": "s", "markersize": 4, "label": "best peer"}
_FLOOR: dict[str, Any] = {"color": "#555555", "linestyle": "--", "linewidth": 1, "label": "floor"}


def _draw_layer(time_axes: Any, share_axes: Any, rows: list[Row]) -> None:
    rows = sorted(rows, key=lambda row: row["num_tokens"])
    tokens = [row["num_tokens"] for row in rows]
    time_axes.plot(tokens, [row["floor_us"] for row in rows], marker="_", **_FLOOR)
    share_axes.axhline(1, **_FLOOR)
    top = 1.0
    for column, style in (("median_us", _OURS), ("best_peer_us", _PEER)):
        if points := [row for row in rows if row[column]]:
            at = [row["num_tokens"] for row in points]
            shares = [row["floor_us"] / row[column] for row in points]
            time_axes.plot(at, [row[column] for row in points], **style)
            share_axes.plot(at, shares, **style)
            top = max(top, *shares)

    time_axes.set(xscale="log", yscale="log", ylabel="µs a call")
    low, high = time_axes.get_ylim()
    time_axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 2000 * low else (1, 2, 5)))
    time_axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    time_axes.yaxis.set_minor_locator(NullLocator())
    time_axes.tick_params(labelbottom=False)
    share_axes.set(ylim=(0, 1.08 * top), xlabel="tokens", ylabel="floor ÷ time")
    share_axes.yaxis.set_major_formatter(PercentFormatter(1))
    ticks = tokens[:: -(-len(tokens) // 7)]
    share_axes.set_xticks(
        ticks, [str(tick) if tick % 1024 else f"{tick // 1024}k" for tick in ticks]
    )
    share_axes.xaxis.set_minor_locator(NullLocator())
    for axes in (time_axes, share_axes):
        axes.grid(color="#e6e6e6")
        axes.spines[["top", "right"]].set_visible(False)


def plot(rows: list[Row], path: Path) -> None:
    """One panel for each layer. The suffix of `path` chooses the kind of image."""
    layers = defaultdict(list)
    for row in rows:
        if row["backend"] == OURS and row["status"] == "ok":
            layers[layer_label(row)].append(row)
    if not layers:
        raise ValueError(f"no case succeeded, so there is nothing to draw in {path}")
    columns, lines = min(_COLUMNS, len(layers)), -(-len(layers) // _COLUMNS)
    figure = Figure(figsize=(max(6.4, 3.9 * columns), 4.1 * lines + 0.7), layout="constrained")
    panels = figure.add_gridspec(lines, columns, hspace=0.05)
    handles: dict[str, Any] = {}
    for index, (label, own) in enumerate(layers.items()):
        halves = panels[index].subgridspec(2, 1, height_ratios=(3, 2), hspace=0)
        time_axes = figure.add_subplot(halves[0])
        share_axes = figure.add_subplot(halves[1], sharex=time_axes)
        time_axes.set_title(label, fontsize=11, parse_math=False)
        _draw_layer(time_axes, share_axes, own)
        handles |= {str(line.get_label()): line for line in time_axes.get_lines()}
    devices = dict.fromkeys(row["device"] for own in layers.values() for row in own)
    figure.suptitle(f"One MoE layer on {', '.join(devices)}")
    figure.legend(
        handles=list(handles.values()), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=110)
