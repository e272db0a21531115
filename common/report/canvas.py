"""What all charts share: colours, type, a layout in points, and the way from a drawing to an SVG file."""

import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from ..system.terminal import printable

INK, MUTED, RULE = "#1f2328", "#59636e", "#dfe3e8"
OURS, OURS_PALE, PEER, PEER_PALE, OTHER = "#1f63c6", "#a3c1ec", "#d9730d", "#f3cda4", "#c3c9d1"
GREEN, PURPLE, RED = "#12866f", "#8250b8", "#c62f4b"
TINY, SMALL, NORMAL, LARGE = 7.5, 8.0, 9.0, 12.0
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


class Canvas:
    """A figure measured in points from its top left corner. It is white, so it reads on a dark page too."""

    def __init__(self, titled: bool) -> None:
        self.figure = Figure(dpi=72, facecolor="white")
        self.titled = titled
        self.width = self.bottom = self.height = 1.0

    def resize(self, width: float, bottom: float, top: float = 0) -> None:
        self.width, self.bottom, self.height = width, bottom, bottom - top
        self.figure.set_size_inches(width / 72, self.height / 72)

    def begin(self, bottom: float, title: str, subtitle: str) -> None:
        """Starts a wide chart. Under a heading of the page, the strip with its own title is cut off."""
        self.resize(WIDE, bottom, top=0 if self.titled else 27)
        if self.titled:
            self.text(14, 18, title, size=LARGE, weight="bold")
        self.text(14, 35, subtitle, color=MUTED)

    def axes(self, left: float, top: float, right: float, bottom: float) -> Axes:
        x, y = self._shares(left, bottom)
        return self.figure.add_axes((x, y, (right - left) / self.width, (bottom - top) / self.height))

    def text(self, x: float, y: float, words: str, room: float = WIDE, size: float = NORMAL, **style: Any) -> None:
        """One line, centred on y, and cut short if it needs more than `room`."""
        self.figure.text(*self._shares(x, y), fit(words, room, size), size=size, va="center", **style)

    def _shares(self, x: float, y: float) -> tuple[float, float]:
        return x / self.width, (self.bottom - y) / self.height


def chart(draw: Callable[[Canvas, Any], None]) -> Callable[..., str]:
    """Makes draw(canvas, subject) a function that gives an SVG file, whatever the user's matplotlibrc says."""

    def svg(subject: Any, titled: bool = True) -> str:
        file = io.StringIO()
        with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph|Matplotlib currently")  # the viewer's fonts draw the text
            canvas = Canvas(titled)
            draw(canvas, subject)
            no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
            canvas.figure.savefig(file, format="svg", metadata=no_metadata)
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
