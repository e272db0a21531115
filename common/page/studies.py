"""Charts of what studies found: attention against its length, and decode speed by model and precision."""

from itertools import cycle

from matplotlib.lines import Line2D

from ..bench.display import format_bytes, format_number
from ..bench.results import MEMORY_BY_LENGTH, SPEED_BY_PRECISION, TIME_BY_LENGTH
from .canvas import (
    GREEN,
    INK,
    MUTED,
    OTHER,
    OURS,
    PEER,
    PURPLE,
    SMALL,
    WIDE,
    Canvas,
    chart,
    fit,
    label_log_axis,
    wrap,
)
from .run import Run, topic

PRECISIONS = {"fp32": GREEN, "fp16": OURS, "bf16": "#6f9fe3", "int8": PURPLE, "int4": "#bfa0df"}


def by_length(run: Run, title: str) -> dict[tuple[bool, str], dict[float, float]]:
    """(Is it ours, its name) -> N -> the figure. A peer that two recipes timed comes from the later one."""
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
    canvas.resize(WIDE, 316)
    canvas.heading(
        "Attention against the length of the sequence", f"{run.cards}, {run.findings(TIME_BY_LENGTH)[0][1]}."
    )
    ours, theirs = cycle(["#6f9fe3", OURS]), cycle([OTHER, GREEN, PEER, INK])
    styles = {
        key: {"color": next(ours), "marker": "o", "linewidth": 2, "markersize": 4}
        if key[0]
        else {"color": next(theirs), "linestyle": (0, (3, 1.5)), "linewidth": 1.3}
        for key in times
    }
    panels = [
        ("Time of a call", times, lambda us: f"{us / 1000:g} ms" if us >= 1000 else f"{us:g} us"),
        ("Peak memory, with inputs and output", memory, lambda mb: format_bytes(1e6 * mb).replace(".0", "")),
    ]
    for left, (title, series, spell) in zip((60, 390), panels):
        canvas.text(left, 62, title, weight="bold")
        axes = canvas.axes(left, 74, left + 252, 252)
        for key, points in series.items():
            axes.plot(list(points), list(points.values()), **styles[key])
        axes.set(xscale="log", yscale="log", xlabel="tokens, N")
        label_log_axis(axes.xaxis, ticks=sorted({N for points in series.values() for N in points}))
        label_log_axis(axes.yaxis, spell)
        axes.grid()
    handles = [Line2D([], [], label=fit(name, 130), **style) for (_, name), style in styles.items()]
    canvas.figure.legend(handles=handles, loc="lower center", ncols=6, fontsize=SMALL, columnspacing=1.2)


@chart
def decode(canvas: Canvas, run: Run) -> None:
    models = run.findings(SPEED_BY_PRECISION)
    canvas.resize(WIDE, 300)
    canvas.heading(
        "Decode speed by model and precision", f"{run.cards}. Tokens a second for one sequence, greedy."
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
        axes.bar_label(bars, list(map(format_number, speeds.values())), padding=2, size=7.5)
        for place, name in zip(places, speeds):
            canvas.text(14 + slot * place, 240, name, slot, 7.5, color=MUTED, ha="center")
        middle, room = 14 + slot * (places[0] + places[-1]) / 2, slot * (len(speeds) + 1) - 6
        canvas.text(middle, 256, topic(recipe), room, weight="bold", ha="center")
        for i, line in enumerate(wrap(model.rpartition("/")[2], room, SMALL)):
            canvas.text(middle, 268 + 10.5 * i, line, size=SMALL, color=MUTED, ha="center")
        x += len(speeds) + 1
    axes.set(xlim=(0, slots + 2 * margin), xticks=[], yticks=[])
    axes.spines["left"].set_visible(False)
