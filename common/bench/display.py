"""Prints results in the terminal."""

import linecache
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import rich.box
import rich.console
import rich.table
from rich.text import Text

from ..terminal import printable
from .results import Finding, Row, Table

PIPE_WIDTH = 150
STYLES = {"failed": "red", "skipped": "dim", "peer": "cyan", "yardstick": "cyan"}


class _Console(rich.console.Console):
    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which here means a wrong result


class _Table(rich.table.Table):
    def add_row(self, *cells: Any, **options: Any) -> None:
        super().add_row(*(_text(cell) if isinstance(cell, str) else cell for cell in cells), **options)


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def make_console() -> rich.console.Console:
    """Text stays text: no markup or escape codes, and no wrapping to 80 columns when the output is a file."""
    width = None if rich.console.Console().is_terminal else PIPE_WIDTH
    return _Console(markup=False, highlight=False, emoji=False, width=width)


def format_time(microseconds: float) -> str:
    return f"{microseconds / 1000:.2f} ms" if microseconds >= 1000 else f"{microseconds:.1f} us"


def format_bytes(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def format_number(value: str | float) -> str:
    if isinstance(value, str | int):
        return str(value)
    return f"{value:.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def grid(title: str, left: Sequence[str], right: Sequence[str]) -> rich.table.Table:
    """An empty table with columns of text, then columns of figures."""
    table = _Table(title=_text(title, "bold"), title_justify="left", box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for name in left:
        table.add_column(_text(name), overflow="fold")
    for name in right:
        table.add_column(_text(name), justify="right", overflow="fold")
    return table


def show_checks(console: rich.console.Console, tables: Sequence[Table]) -> None:
    """One line for all the small cases of a ladder, and one more for each failure or rung that never ran."""
    rows = [row for table in tables for row in table.rows]
    passed = [row for row in rows if row.status == "ok"]
    failed = [(table, row) for table in tables for row in table.rows if row.status == "failed"]
    summary = (
        f"{tables[0].ladder}: {len(passed)} checks passed and {len(failed)} failed on {len(tables)} small cases"
    )
    console.print(summary, style="red" if failed else "green")
    for table, row in failed:
        console.print(f"  {row.name} FAILED on {table.case}: {row.reason}", style="red", soft_wrap=True)
    ran = {row.name for row in rows if row.status != "skipped"}
    for name, reason in {row.name: row.reason for row in rows if row.name not in ran}.items():
        console.print(f"  {name} skipped: {reason}", style="dim")


def show_table(console: rich.console.Console, table: Table, with_lines: bool = False) -> None:
    if table.kind == "counted":
        title = f"{table.ladder}, {table.case}: counts from a model of the memory system, not speeds"
        figures = ["global read", "global written", "sectors a request", "bank conflicts", "on tensor cores"]
    else:
        title = f"{table.ladder}, {table.case}"
        figures = ["time", "spread", table.unit, "vs best peer", "extra memory"] if table.kind == "timed" else []
    shown = grid(title, ["rung", "what changed"], ["error", *figures])
    for row in table.rows:
        style = STYLES.get(row.status) or STYLES.get(row.role)
        idea = row.idea or {"peer": "(peer)", "yardstick": "(other work, for scale)"}.get(row.role, "")
        if row.status == "ok":
            error = "" if row.error is None else f"{row.error:.1e}"
            shown.add_row(row.name, idea, error, *figures_of(table, row), style=style)
        else:
            shown.add_row(row.name, f"skipped: {row.reason}" if row.status == "skipped" else "FAILED", style=style)
    console.print()
    console.print(shown)
    for row in table.rows:
        if row.status == "failed":
            console.print(f"{row.name} FAILED: {row.reason}", style="red", soft_wrap=True)
        if with_lines and row.worst_lines:
            _show_lines(console, row)
    ours, peer = table.fastest("rung"), table.fastest("peer")
    if ours and peer:
        console.print(f"{ours.name} runs at {table.ratio(ours):.2f}x the speed of {peer.name}", style="bold")


def show_finding(console: rich.console.Console, finding: Finding) -> None:
    shown = grid(finding.title, finding.columns[:1], finding.columns[1:])
    shown.min_width = min(len(finding.title), console.width)
    for row in finding.rows:
        shown.add_row(*map(format_number, row))
    console.print()
    console.print(shown)
    if finding.note:
        console.print(finding.note)


def figures_of(table: Table, row: Row) -> list[str]:
    if counts := row.counts:
        traffic = [format_bytes(counts["global_read"]), format_bytes(counts["global_written"])]
        sectors, conflicts = counts["sectors_per_request"], counts["bank_conflicts"]
        return [*traffic, f"{sectors:.1f}" if sectors else "-", f"{conflicts:,}", f"{counts['tensor_share']:.0%}"]
    if row.microseconds is None:
        return []
    ratio = table.ratio(row)
    return [
        format_time(row.microseconds),
        "" if row.spread is None else f"{row.spread:.1%}",
        "" if row.rate is None else format_number(row.rate),
        "" if ratio is None else f"{ratio:.2f}x" if ratio >= 0.1 else f"{ratio:.2g}x",
        "" if row.extra_bytes is None else format_bytes(row.extra_bytes),
    ]


def _show_lines(console: rich.console.Console, row: Row) -> None:
    shown = grid(f"Worst lines of {row.name}", ["line", "source"], ["sectors", "requests", "bank conflicts"])
    for line in row.worst_lines:
        file, number = str(line["file"]), int(line["line"])
        figures = [f"{line[name]:,}" for name in ("sectors", "requests", "bank_conflicts")]
        shown.add_row(f"{Path(file).name}:{number}", linecache.getline(file, number).strip(), *figures)
    console.print(shown)
