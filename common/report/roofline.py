"""The roofline: each rung's rate of arithmetic against its operations per byte, under the measured ceilings."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from ..bench.display import format_number
from .canvas import GREEN, INK, OTHER, OURS, PURPLE, SMALL, Canvas, chart, fit, label_log_axis, spread
from .roofs import ROOFS, Column, bandwidth, columns
from .run import Run

LOOKS = {8: ("8-bit", "TOP/s", PURPLE), 16: ("16-bit", "TFLOP/s", OURS), 32: ("fp32", "TFLOP/s", GREEN)}
LEFT, TOP, RIGHT, BOTTOM = 56, 54, 530, 514
LINE = 11  # points between labels
MOST_HEADROOM = 12  # doublings of the highest rate shown


@chart
def roofline(canvas: Canvas, run: Run) -> None:
    shown, slope = list(columns(run)), bandwidth(run)
    peaks = {bits: peak for bits, key in ROOFS.items() if (peak := run.ceilings.get(key))}
    rates = [rate for column in shown for rate in column.rates.values()]
    intensities = [column.intensity for column in shown]
    left, right = min(0.25, *intensities) / 24, 1.6 * max(max(peaks.values()) / slope, *intensities)
    canvas.begin(
        BOTTOM + 42,
        "Every rung under the roofline",
        f"{run.cards}. Roofs measured with torch's kernels. A dot is a rung; a full dot, a ladder's best.",
    )
    axes = canvas.axes(LEFT, TOP, RIGHT, BOTTOM)
    axes.set(xscale="log", yscale="log", xlim=(left, right))
    axes.set_ylim(min(*rates, 0.1) / 1.6, 1.8 * max(*rates, *peaks.values()))
    axes.set(xlabel="operations per byte, at the least traffic possible", ylabel="TFLOP/s, or TOP/s")
    label_log_axis(axes.xaxis)
    label_log_axis(axes.yaxis)
    axes.grid(color="#eef0f3")

    for bits, peak in peaks.items():
        name, unit, colour = LOOKS[bits]
        label = f"{name}: {format_number(peak)} {unit}"
        axes.plot([peak / slope, right], [peak, peak], color=colour, linewidth=1.4, label=label)
    ridge = max(peaks.values()) / slope
    label = f"memory: {1000 * slope:.0f} GB/s"
    axes.plot([left, ridge], [left * slope, ridge * slope], color=INK, linewidth=1.4, label=label)
    axes.legend(loc="lower right", fontsize=SMALL, frameon=True, edgecolor="none", framealpha=1)
    for column in shown:
        colour, heights = LOOKS[column.bits][2], sorted(column.rates.values())
        places = [column.intensity] * len(heights)
        axes.plot(places, heights, "o-", color=colour, linewidth=0.5, alpha=0.75, ms=3.4, mfc="white", mew=0.8)
        if column.is_main:
            axes.plot(column.intensity, heights[-1], "o", color=colour, markersize=6, mec="white", zorder=4)

    divide = peaks[16] / slope / 1.5
    _label_above_slope(axes, [column for column in shown if column.intensity < divide], slope)
    _label_in_margin(axes, [column for column in shown if column.intensity >= divide])


def _label_above_slope(axes: Axes, shown: Sequence[Column], slope: float) -> None:
    """A staircase: each label is above the last and ends at its own column, so no leader crosses a label."""
    shown = sorted(shown, key=lambda column: (round(column.intensity, 1), max(column.rates.values())))
    for _ in range(MOST_HEADROOM):  # the axis grows until the staircase fits above the slope
        roofs = [axes.transData.transform((column.intensity, column.intensity * slope)) for column in shown]
        if all(y + LINE * (len(roofs) - i) <= axes.bbox.y1 for i, (_, y) in enumerate(roofs)):
            break
        axes.set_ylim(top=2 * axes.get_ylim()[1])
    for column, (x, _), y in zip(shown, roofs, spread([y + LINE for _, y in roofs], LINE, axes.bbox.y1)):
        _label(axes, column, [(x, y), (x - 3, y)], "right")


def _label_in_margin(axes: Axes, shown: Sequence[Column]) -> None:
    shown = sorted(shown, key=lambda column: max(column.rates.values()))
    heights = [axes.transData.transform((1, max(column.rates.values())))[1] for column in shown]
    for column, height, y in zip(shown, heights, spread(heights, LINE, axes.bbox.y1)):
        _label(axes, column, [(RIGHT, height), (RIGHT + 16, y), (RIGHT + 19, y)], "left")


def _label(axes: Axes, column: Column, leader: Sequence[tuple[float, float]], side: str) -> None:
    """The leader runs from the best rung through these points of the canvas, and the label stands at its end."""
    points = axes.transData.inverted().transform(leader)
    xs, ys = [column.intensity, *points[:, 0]], [max(column.rates.values()), *points[:, 1]]
    axes.plot(xs, ys, color=OTHER, linewidth=0.5, clip_on=False, zorder=1)
    end = axes.transData.inverted().transform((leader[-1][0] + (2 if side == "left" else -2), leader[-1][1]))
    words = fit(column.label, 104 if side == "left" else 130, SMALL)
    axes.text(end[0], end[1], words, size=SMALL, color=LOOKS[column.bits][2], ha=side, va="center")
