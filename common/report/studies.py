"""Charts of what studies found: attention against its length, and decode speed by model and precision."""

import math
from itertools import cycle
from typing import Any

from matplotlib.lines import Line2D

from ..bench.display import format_number
from ..bench.results import MEMORY_BY_LENGTH, SPEED_BY_PRECISION, TIME_BY_LENGTH
from .canvas import (
    GREEN,
    INK,
    MUTED,
    OTHER,
    OURS,
    PEER,
    PURPLE,
    RED,
    SMALL,
    TINY,
    WIDE,
    Canvas,
    chart,
    fit,
    label_log_axis,
    wrap,
)
from .run import Run, topic

PRECISIONS = {"fp32": GREEN, "fp16": OURS, "bf16": "#6f9fe3", "int8": PURPLE, "int4": "#bfa0df"}

Series = dict[tuple[bool, str], dict[float, float]]  # (is it ours, its name) -> N -> the figure


def by_length(run: Run, title: str) -> Series:
    """Ours come first. A peer that two recipes timed comes from the later one."""
    series = {}
    found = run.findings(title)
    for recipe, subject, finding in found:
        for i, name in enumerate(finding.columns[1:], 1):
            if subject == found[0][1]:
                points = {float(row[0]): float(row[i]) for row in finding.rows if row[i] != ""}
                series[i == 1, f"{recipe[:2]} {name}" if i == 1 else name] = points
    return dict(sorted(series.items(), key=lambda item: not item[0][0]))


@chart
def attention(canvas: Canvas, run: Run) -> None:
    times, memory = by_length(run, TIME_BY_LENGTH), by_length(run, MEMORY_BY_LENGTH)
    canvas.begin(
        316, "Attention against the length of the sequence", f"{run.cards}, {run.findings(TIME_BY_LENGTH)[0][1]}."
    )
    ours, theirs = cycle(["#6f9fe3", OURS]), cycle(["#9aa3ad", GREEN, PEER, INK, PURPLE, RED])
    styles: dict[tuple[bool, str], dict[str, Any]] = {
        key: {"color": next(ours), "marker": "o", "linewidth": 2, "markersize": 4}
        if key[0]
        else {"color": next(theirs), "linestyle": (0, (3, 1.5)), "linewidth": 1.3}
        for key in times
    }
    panels = [
        ("Time per call", times, _spell_time),
        ("Speed relative to the fastest peer", _relative_to_fastest_peer(times), None),
        ("Peak memory, q, k and v included", memory, _spell_megabytes),
    ]
    for left, (title, series, spell) in zip((50, 262, 482), panels):
        canvas.text(left, 62, title, weight="bold")
        axes = canvas.axes(left, 74, left + 166, 252)
        for key, points in series.items():
            axes.plot(list(points), list(points.values()), **styles[key])
        axes.set(xscale="log", yscale="log" if spell else "linear", xlabel="tokens, N")
        label_log_axis(axes.xaxis, ticks=sorted({N for points in series.values() for N in points})[::2])
        if spell:
            label_log_axis(axes.yaxis, spell)
        else:
            axes.set_ylim(bottom=0)
            axes.yaxis.set_major_formatter("{x:g}x")
        axes.grid()
    handles = [Line2D([], [], label=fit(name, 130), **style) for (_, name), style in styles.items()]
    canvas.figure.legend(handles=handles, loc="lower center", ncols=6, fontsize=SMALL, columnspacing=1.2)


def _relative_to_fastest_peer(times: Series) -> Series:
    def fastest(N: float) -> float:
        peers = [points[N] for (ours, _), points in times.items() if not ours and N in points]
        return min(peers, default=math.nan)

    return {key: {N: fastest(N) / time for N, time in points.items()} for key, points in times.items()}


def _spell_time(microseconds: float) -> str:
    return f"{microseconds / 1000:g} ms" if microseconds >= 1000 else f"{microseconds:g} us"


def _spell_megabytes(count: float) -> str:
    return f"{count / 1000:g} GB" if count >= 1000 else f"{count:g} MB"


@chart
def decode(canvas: Canvas, run: Run) -> None:
    models = run.findings(SPEED_BY_PRECISION)
    canvas.begin(
        300, "Decode speed by model and precision", f"{run.cards}. Tokens per second for one sequence, greedy."
    )
    axes = canvas.axes(14, 56, WIDE - 14, 232)
    slots = sum(len(finding.rows) + 1 for _, _, finding in models)
    margin = max(0, 16 - slots) / 2  # a few bars stay narrow
    slot, x = (WIDE - 28) / (slots + 2 * margin), margin + 1
    for recipe, model, finding in models:
        speeds = {str(row[0]): float(row[list(finding.columns).index("tokens/s")]) for row in finding.rows}
        places = [x + i for i in range(len(speeds))]
        bars = axes.bar(
            places, list(speeds.values()), 0.84, color=[PRECISIONS.get(name, OTHER) for name in speeds]
        )
        axes.bar_label(bars, list(map(format_number, speeds.values())), padding=2, size=TINY)
        for place, name in zip(places, speeds):
            canvas.text(14 + slot * place, 240, name, slot, TINY, color=MUTED, ha="center")
        middle, room = 14 + slot * (places[0] + places[-1]) / 2, slot * (len(speeds) + 1) - 6
        canvas.text(middle, 256, topic(recipe), room, weight="bold", ha="center")
        for i, line in enumerate(wrap(model.rpartition("/")[2], room, SMALL)):
            canvas.text(middle, 268 + 10.5 * i, line, size=SMALL, color=MUTED, ha="center")
        x += len(speeds) + 1
    axes.set(xlim=(0, slots + 2 * margin), xticks=[], yticks=[])
    axes.spines["left"].set_visible(False)
