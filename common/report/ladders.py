"""Charts of ladders: all of them against their peers, and one case of one, timed or counted."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from ..bench.display import format_bytes, format_number
from ..bench.results import Row, Table
from .canvas import (
    GREEN,
    INK,
    MUTED,
    NARROW,
    OTHER,
    OURS,
    OURS_PALE,
    PEER,
    PEER_PALE,
    SMALL,
    TINY,
    Canvas,
    chart,
    label_log_axis,
    wrap,
)
from .run import Run, is_won, topic

HEAD, NAMES = 16, 140  # points: the strip for the units, and the column of names and ideas
# Where bars begin, where the longest ends, and where their figures end: one panel, or two side by side.
WHOLE, FIRST, SECOND = (NAMES, 290, NARROW - 1), (NAMES, 200, 244), (256, 302, NARROW - 1)


@chart
def speedups(canvas: Canvas, run: Run) -> None:
    climbs = [climb for climb in run.climbs() if climb.races]
    top, step = 62, 16.5
    bottom = top + step * len(climbs)
    canvas.begin(
        bottom + 28,
        "Our best rung's speed divided by that of the peer named beside it",
        f"{run.cards}. A bar is the geometric mean of a ladder's cases, and a dot is one case.",
    )
    axes = canvas.axes(228, top, 452, bottom)
    ratios = [race.ratio for climb in climbs for race in climb.races]
    low, high = min(0.5, *ratios) / 1.15, max(2, *ratios) * 1.15
    axes.set(xscale="log", xlim=(low, high), ylim=(len(climbs) - 0.5, -0.5), yticks=[])
    ticks = [2.0**n for n in range(-12, 13, 1 if high / low < 200 else 2) if low <= 2.0**n <= high]
    label_log_axis(axes.xaxis, "{:.3g}x".format, ticks)
    axes.grid(axis="x")
    axes.spines["left"].set_visible(False)
    axes.axvline(1, color=INK, linewidth=0.8)
    canvas.text(498, top - 8, "ratio", size=SMALL, color=MUTED, ha="right")
    canvas.text(508, top - 8, "fastest peer", size=SMALL, color=MUTED)
    for i, climb in enumerate(climbs):
        y, won = top + step * (i + 0.5), is_won(climb.ratio)
        if i == 0 or climb.recipe != climbs[i - 1].recipe:
            canvas.text(14, y, topic(climb.recipe), 120)
        canvas.text(222, y, climb.name, 90, SMALL, color=MUTED, ha="right")
        canvas.text(498, y, f"{climb.ratio:.2f}x", color=OURS if won else PEER, weight="bold", ha="right")
        canvas.text(508, y, climb.peers, 140, SMALL, color=MUTED)
        axes.barh(i, climb.ratio - 1, 0.62, left=1, color=OURS_PALE if won else PEER_PALE)
    dots = [(race.ratio, i) for i, climb in enumerate(climbs) for race in climb.races]
    colours = [OURS if is_won(ratio) else PEER for ratio, _ in dots]
    axes.scatter([x for x, _ in dots], [y for _, y in dots], s=10, c=colours, linewidths=0, zorder=3)


@chart
def timed(canvas: Canvas, table: Table) -> None:
    rows = [row for row in table.rows if row.rate]
    best, peer = table.fastest("rung"), table.fastest("peer")
    colours = {"rung": OURS_PALE, "peer": PEER_PALE, "yardstick": OTHER}
    _name_rows(canvas, rows, peer)
    axes = _bars(
        canvas,
        WHOLE,
        table.unit,
        [(row.rate or 0, _spell_rate(row.rate or 0)) for row in rows],
        [OURS if row is best else PEER if row is peer else colours[row.role] for row in rows],
    )
    if peer and peer.rate:
        axes.axvline(peer.rate, color=PEER, linewidth=0.9, linestyle=(0, (3, 2)), clip_on=False)


@chart
def counted_traffic(canvas: Canvas, table: Table) -> None:
    counts = _counts(canvas, table)
    traffic = [one["global_read"] + one["global_written"] for one in counts]
    _bars(canvas, FIRST, "read and written", [(n, format_bytes(n)) for n in traffic], OURS)
    if all("used_share" in one for one in counts):
        shares = [(one["used_share"], f"{one['used_share']:.0%}") for one in counts]
        _bars(canvas, SECOND, "bytes used", shares, OURS_PALE).set_xlim(0, 1)
    else:
        sectors = [one["sectors_per_request"] for one in counts]
        _bars(canvas, SECOND, "sectors per request", [(n, f"{n:.1f}" if n else "-") for n in sectors], OURS_PALE)


@chart
def counted_on_chip(canvas: Canvas, table: Table) -> None:
    counts = _counts(canvas, table)
    conflicts, shares = ([one[name] for one in counts] for name in ("bank_conflicts", "tensor_share"))
    _bars(canvas, FIRST, "bank conflicts", [(n, f"{n:,.0f}") for n in conflicts], PEER)
    _bars(canvas, SECOND, "on tensor cores", [(share, f"{share:.0%}") for share in shares], GREEN).set_xlim(0, 1)


def _counts(canvas: Canvas, table: Table) -> list[dict[str, float]]:
    _name_rows(canvas, [row for row in table.rows if row.counts], None)
    return [row.counts for row in table.rows if row.counts]


def _name_rows(canvas: Canvas, rows: Sequence[Row], fastest_peer: Row | None) -> None:
    """Also sizes the canvas: all rows are as high as the longest idea needs."""
    roles = {"peer": "peer", "yardstick": "other work, for scale"}
    ideas = [
        wrap("fastest peer" if row is fastest_peer else roles.get(row.role, row.idea), NAMES + 6, TINY)
        for row in rows
    ]
    height = 16 + 9 * max(1, *map(len, ideas))
    canvas.resize(NARROW, HEAD + height * len(rows))
    for i, (row, lines) in enumerate(zip(rows, ideas)):
        y = HEAD + height * (i + 0.5) - 5 * len(lines)
        canvas.text(0, y, row.name, NAMES, weight="bold" if row.role == "rung" else "normal")
        for j, line in enumerate(lines):
            canvas.text(0, y + 10.5 + 8.5 * j, line, size=TINY, color=MUTED)


def _bars(
    canvas: Canvas,
    span: tuple[float, float, float],
    title: str,
    values: Sequence[tuple[float, str]],
    colours: str | Sequence[str],
) -> Axes:
    """A bar for each row, and the figures in a column to their right."""
    axes = canvas.axes(span[0], HEAD, span[1], canvas.bottom)
    height = (canvas.bottom - HEAD) / len(values)
    axes.barh(range(len(values)), [value for value, _ in values], 14 / height, color=colours)
    axes.set(xlim=(0, max(value for value, _ in values) or 1), ylim=(len(values) - 0.5, -0.5))
    axes.set(xticks=[], yticks=[])
    axes.spines["bottom"].set_visible(False)
    canvas.text(span[2], 7, title, size=SMALL, color=MUTED, ha="right")
    for i, (_, words) in enumerate(values):
        canvas.text(span[2], HEAD + height * (i + 0.5), words, size=SMALL + 0.5, ha="right")
    return axes


def _spell_rate(rate: float) -> str:
    return f"{rate / 1e6:.2f} M" if rate >= 1e6 else format_number(rate)
