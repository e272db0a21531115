"""Merges runs into docs/results/results.json, recipe by recipe, and rewrites the docs' figures and pictures.

With no file, it only rewrites those, and so marks those whose recipe has changed.
"""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernel_cookbook.bench import record
from kernel_cookbook.bench.results import TIME_BY_LENGTH
from kernel_cookbook.book import find_recipe
from kernel_cookbook.report import ladders, roofline, roofs, studies
from kernel_cookbook.report.run import Run

import figures
import measurements

ROOT = Path(__file__).resolve().parents[1]
RESULTS = Path("docs/results/results.json")
PAGES = {  # what stands between each pair of markers
    Path("README.md"): [figures.headlines, figures.serving_headlines],
    Path("docs/benchmarks.md"): [figures.all_figures],
}
MOST_SPREAD = 0.5  # the card's power state moves a time by a fifth at most; another program on it, by far more
BEGIN, END = "<!-- written by tools/publish.py -->", "<!-- end -->"


def published(root: Path) -> dict[str, Any]:
    """The results file, with the whole file of each other measurement under its name."""
    files = {name: root / RESULTS.with_stem(name) for name in (RESULTS.stem, *measurements.LAYERS)}
    runs = {name: record.read_results(file) if file.exists() else None for name, file in files.items()}
    return (runs.pop(RESULTS.stem) or {"ceilings": None, "recipes": {}}) | runs


def why_not_publish(name: str, entry: record.Entry) -> str | None:
    if entry["simulated"] or not entry["full"]:
        return "it was not run on a GPU with --full alone"
    result = record.result_of(entry)
    if failures := result.failures():
        return f"it failed: {failures[0]}"
    for table in result.tables:
        if any((row.spread or 0) > MOST_SPREAD for row in table.rows):
            return f"its times for {table.case} vary as if another program had used the GPU"
    if entry["source_hash"] != (
        measurements.source_hash(name) if name in measurements.LAYERS else record.source_hash(find_recipe(name))
    ):
        return "its code has changed since the run"
    return None


def pages_for(document: dict[str, Any], root: Path) -> dict[Path, str]:
    """Each page, with new figures between its markers."""
    pages = {}
    for page, renders in PAGES.items():
        first, *rest = re.split(f"{BEGIN}.*?{END}", (root / page).read_text("utf-8"), flags=re.DOTALL)
        if len(rest) != len(renders):
            raise ValueError(f"{page} needs {len(renders)} pairs of the lines {BEGIN} and {END}")
        blocks = (f"{BEGIN}\n{render(document)}\n{END}{after}" for render, after in zip(renders, rest))
        pages[root / page] = first + "".join(blocks)
    return pages


def pictures_for(document: dict[str, Any], root: Path) -> dict[Path, str]:
    """The README's pictures: those that the results have the figures for."""
    run = Run(document)
    charts = [
        ("speedups", ladders.speedups, any(climb.races for climb in run.climbs())),
        ("roofline", roofline.roofline, run.ceilings and any(roofs.columns(run))),
        ("attention", studies.attention, run.findings(TIME_BY_LENGTH)),
    ]
    return {root / RESULTS.with_name(f"{name}.svg"): draw(run) for name, draw, possible in charts if possible}


def publish(runs: Sequence[Path], root: Path) -> None:
    """Writes nothing unless every recipe of every run can be published."""
    document = published(root)
    for path in runs:
        run = record.read_results(path)
        for name, entry in run["recipes"].items():
            if reason := why_not_publish(name, entry):
                raise ValueError(f"{path}: {name} cannot be published, as {reason}")
        if names := run["recipes"].keys() & measurements.LAYERS:
            document[names.pop()] = run
            continue
        document["recipes"] |= run["recipes"]
        document["ceilings"] = run["ceilings"] or document["ceilings"]
    document["recipes"] = dict(sorted(document["recipes"].items()))
    files = pages_for(document, root) | pictures_for(document, root)
    record.write_results(root / RESULTS, document["recipes"], document["ceilings"])
    for name in filter(document.get, measurements.LAYERS):
        record.write_results(root / RESULTS.with_stem(name), document[name]["recipes"])
    for file, text in files.items():
        record.write_whole(file, text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path, help="results files, as from `make run-all ARGS=--full`")
    try:
        publish(parser.parse_args().runs, ROOT)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
