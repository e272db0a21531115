"""Turns the published results into the Markdown tables of the README and docs/benchmarks.md."""

import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from kernel_cookbook.bench import record
from kernel_cookbook.bench.ceilings import describe_ceilings
from kernel_cookbook.bench.display import format_bytes, format_number, format_time
from kernel_cookbook.bench.results import Finding, Row, Table
from kernel_cookbook.book import recipe_paths
from kernel_cookbook.report import sweep
from kernel_cookbook.report.run import Climb, Run

import measurements

STALE = "†"
STALE_NOTE = f"{STALE} The code has changed since this was measured."
UNMEASURED = "No published figures yet."
HEADINGS = {
    "sweep": "The public functions on many shapes",
    "serving": "The engine beside vLLM and llama.cpp",
    "server": "The server",
    "host_cost": "The cost of a call to the host",
}


def headlines(document: dict[str, Any]) -> str:
    """A row for each ladder, over all its shapes: none is picked."""
    run, rows, unmeasured = Run(document), [], []
    for path in recipe_paths():
        link = f"[{path.stem}](recipes/{path.name})"
        if not (entry := document["recipes"].get(path.stem)):
            unmeasured.append(link)
            continue
        link += "" if entry["source_hash"] == record.source_hash(path) else f" {STALE}"
        for climb in run.climbs(path.stem):
            if climb.races:
                rows.append([link, climb.name, *_summary(climb)])
                link = ""
    parts = [_markdown(["Recipe", "Work", "Best rate", "Fastest peer", "Ratio", "Range"], rows)]
    parts += [STALE_NOTE] if STALE in parts[0] else []
    parts += [f"No published figures yet: {', '.join(unmeasured)}."] if unmeasured else []
    return "\n\n".join(parts)


def all_figures(document: dict[str, Any]) -> str:
    run, parts = Run(document), []
    if ceilings := document["ceilings"]:
        parts.append(f"Measured ceilings: {describe_ceilings(ceilings)}.")
    for name, heading in HEADINGS.items():
        parts.append(f"### {heading}")
        if not (entry := _entry_of(document, name)):
            parts.append(UNMEASURED)
        else:
            parts += [_provenance(entry), *_stale_note(entry, name)]
            parts += [_markdown(sweep.COLUMNS, sweep.summary(Run(document[name])))] if entry["tables"] else []
            parts += map(_finding, record.result_of(entry).findings)
    for path in recipe_paths():
        if entry := document["recipes"].get(path.stem):
            parts += [f"### {path.stem}", _provenance(entry)]
            parts += [] if entry["source_hash"] == record.source_hash(path) else [STALE_NOTE]
            parts += [_ladder(climb.name, climb.tables) for climb in run.climbs(path.stem)]
            parts += map(_finding, run.results[path.stem].findings)
    return "\n\n".join(parts)


def serving_headlines(document: dict[str, Any]) -> str:
    """Every rate of tools/serving.py that has a peer."""
    if not (entry := _entry_of(document, "serving")):
        return UNMEASURED
    cells = {
        finding.title: {row[0]: f"{format_number(row[1])} (**{row[-1]}**)" for row in finding.rows if row[-1]}
        for finding in record.result_of(entry).findings
    }
    works = list(dict.fromkeys(str(work) for row in cells.values() for work in row))
    rows = [[title, *(row.get(work, "") for work in works)] for title, row in cells.items() if row]
    return "\n\n".join([_markdown(["Shape", *works], rows), *_stale_note(entry, "serving")])


def _entry_of(document: dict[str, Any], name: str) -> record.Entry | None:
    return document[name]["recipes"][name] if document[name] else None


def _stale_note(entry: record.Entry, name: str) -> list[str]:
    return [] if entry["source_hash"] == measurements.source_hash(name) else [STALE_NOTE]


def _summary(climb: Climb) -> list[str]:
    ratios = [race.ratio for race in climb.races]
    unit = statistics.mode(race.table.unit for race in climb.races)
    rate = max(race.ours.rate or 0 for race in climb.races if race.table.unit == unit)
    return [
        f"{format_number(rate)} {unit}",
        climb.peers,
        f"**{climb.ratio:.2f}x**",
        f"{min(ratios):.2f} to {max(ratios):.2f} in {len(ratios)} cases" if len(ratios) > 1 else "one case",
    ]


def _provenance(entry: record.Entry) -> str:
    versions = ", ".join(f"{name} {entry['versions'][name]}" for name in ("torch", "cupy", "nvrtc"))
    commit = f", commit {entry['commit']}" if entry["commit"] else ""
    return f"{entry['gpu']}, {entry['date']}{commit}; {versions}."


def _ladder(name: str, tables: Sequence[Table]) -> str:
    """A row for each case, and a column for each rung and peer that was timed in any."""
    timed = [row for table in tables for row in table.rows if row.microseconds]
    columns = list(dict.fromkeys(_heading(row) for row in sorted(timed, key=lambda row: row.role != "rung")))
    rows = []
    for table in tables:
        ours, peer = table.fastest("rung"), table.fastest("peer")
        assert ours
        cells = {_heading(row): _time(row, best=row is ours) for row in table.rows if row.microseconds}
        rate = f"{format_number(ours.rate)} {table.unit}" if ours.rate else ""
        ratio = f"**{table.ratio(ours):.2f}x**" if peer else ""
        rows.append([table.case, *(cells.get(column, "") for column in columns), rate, ratio])
    return _markdown([name, *columns, "best rate", "ratio"], rows)


def _heading(row: Row) -> str:
    return {"rung": row.name, "peer": f"*{row.name}*", "yardstick": f"(*{row.name}*)"}[row.role]


def _time(row: Row, best: bool) -> str:
    time = format_time(row.microseconds or 0)
    memory = f" (+{format_bytes(row.extra_bytes)})" if row.extra_bytes and row.extra_bytes >= 100e6 else ""
    return (f"**{time}**" if best else time) + memory


def _finding(finding: Finding) -> str:
    table = _markdown(finding.columns, ([*map(format_number, row)] for row in finding.rows))
    return "\n\n".join(filter(None, [f"{finding.title}:", table, finding.note]))


def _markdown(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)
