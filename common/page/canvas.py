"""What all charts share: colours, type, a layout in points, and the way from a drawing to an SVG file."""

import functools
import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from ..terminal import printable

INK, MUTED, RULE = "#1f2328", "#59636e", "#dfe3e8"
OURS, OURS_PALE, PEER, PEER_PALE, OTHER = "#1f63c6", "#a3c1ec", "#d9730d", "#f3cda4", "#c3c9d1"
GREEN, PURPLE = "#12866f", "#8250b8"
SMALL, NORMAL, LARGE = 8.0, 9.0, 12.0
WIDE, NARROW = 660, 330  # points
LETTER = 0.52  # the mean width of a character, as a share of the font's size

STYLE = {
    "font.size": NORMAL,
    "text.color": INK,
    "text.parse_math": False,  # $x$ in a result stays $x$
    "axes.edgecolor": OTHER,
    "axes.labelcolor": MUTED,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.color": RULE,
    "grid.linewidth": 0.6,
    "xtick.color": OTHER,
    "ytick.color": OTHER,
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "xtick.labelsize": SMALL,
    "ytick.labelsize": SMALL,
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays text, which keeps the files small
    "svg.hashsalt": "kernel_cookbook",  # the same results give the same file
}
# None of these is wider than matplotlib's own DejaVu Sans.
FONTS = "text{font-family:Helvetica,Arial,'Liberation Sans','DejaVu Sans',sans-serif!important}"

Arguments = ParamSpec("Arguments")


class Canvas:
    """A figure measured in points from its top left corner. It is white, so it reads on a dark page too."""

    def __init__(self) -> None:
        self.figure = Figure(dpi=72, facecolor="white")
        self.width = self.height = 1.0

    def resize(self, width: float, height: float) -> None:
        self.width, self.height = width, height
        self.figure.set_size_inches(width / 72, height / 72)

    def axes(self, left: float, top: float, right: float, bottom: float) -> Axes:
        box = (left / self.width, 1 - bottom / self.height, (right - left) / self.width)
        return self.figure.add_axes((*box, (bottom - top) / self.height))

    def text(self, x: float, y: float, words: str, room: float = WIDE, size: float = NORMAL, **style: Any) -> None:
        """One line, centred on y, and cut short if it needs more than `room`."""
        words = fit(words, room, size)
        self.figure.text(x / self.width, 1 - y / self.height, words, size=size, va="center", **style)

    def heading(self, title: str, subtitle: str) -> None:
        self.text(14, 18, title, size=LARGE, weight="bold")
        self.text(14, 35, subtitle, color=MUTED)


def chart(draw: Callable[Concatenate[Canvas, Arguments], None]) -> Callable[Arguments, str]:
    """Makes draw(canvas, ...) a function that returns an SVG file, whatever the user's matplotlibrc says."""

    @functools.wraps(draw)
    def svg(*arguments: Arguments.args, **options: Arguments.kwargs) -> str:
        file = io.StringIO()
        with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the viewer's fonts draw the text
            canvas = Canvas()
            draw(canvas, *arguments, **options)
            canvas.figure.savefig(
                file, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
            )
        text = file.getvalue()
        return text[text.index("<svg") :].replace("</style>", f"{FONTS}</style>", 1)

    return svg


def fit(words: str, room: float = WIDE, size: float = NORMAL) -> str:
    """As one line of characters that XML can hold."""
    line = "".join(c if c.isprintable() else "?" for c in " ".join(printable(words).split()))
    most = int(room / (LETTER * size))
    return line if len(line) <= most else line[: most - 1] + "…"


def wrap(words: str, room: float, size: float) -> list[str]:
    return textwrap.wrap(fit(words, 4 * WIDE), int(room / (LETTER * size)), max_lines=3, placeholder="…")


def label_log_axis(axis: Axis, spell: Callable[[float], str] = "{:g}".format, ticks: Sequence[float] = ()) -> None:
    """Plain numbers, where matplotlib would write powers of ten as formulas."""
    if ticks:
        axis.set_ticks(ticks)
    axis.set_major_formatter(FuncFormatter(lambda value, _: spell(value)))
    axis.set_minor_locator(NullLocator())


def spread(wanted: Sequence[float], gap: float, highest: float) -> list[float]:
    """Moves ascending positions apart until they are `gap` from each other, and none is above `highest`."""
    places = list(wanted)
    for i in range(1, len(places)):
        places[i] = max(places[i], places[i - 1] + gap)
    for i in reversed(range(len(places))):
        places[i] = min(places[i], places[i + 1] - gap if i + 1 < len(places) else highest)
    return places
