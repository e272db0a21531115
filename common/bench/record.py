"""The results file: what was measured, on what, and from which source. docs/benchmarks.md gives the format."""

import datetime
import hashlib
import itertools
import json
import math
import os
import platform
import re
import reprlib
import subprocess
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..book import chapter_named, find_recipe, title_of
from ..kernel.assembly import HEADERS
from ..system.cards import card_of
from ..system.compiler import nvrtc_version
from ..system.environment import load_cupy
from ..system.failures import first_line
from .results import COUNTS, Finding, RecipeResult, Row, Table

FORMAT_VERSION = 1
LONGEST_CAUSE = 120  # characters: a damaged file's own text may be in it
PROVENANCE = ("date", "gpu", "arch", "simulated", "full", "versions", "commit", "source_hash")
PACKAGE = Path(__file__).resolve().parents[1]

Entry = dict[str, Any]


def source_hash(recipe: Path) -> str:
    """Covers the code of the recipe, of the recipes that it borrows from, and of the CUDA headers they use."""
    files = [recipe, *(PACKAGE / "cuda" / name for name in HEADERS)]
    for file in files:
        files += [path for path in _borrowed_by(_code_of(file)) if path not in files]
    return hashlib.sha256("".join(map(_code_of, files)).encode()).hexdigest()[:16]


def set_aside(path: Path) -> Path | None:
    """Gives a file that may hold timings the first free name of results.1.json, results.2.json and so on."""
    names = (path.with_stem(f"{path.stem}.{number}") for number in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists())) if may_hold_timings(path) else None


def _code_of(file: Path) -> str:
    """Without the opening docstring, blank lines and lines of comment: rewording those outdates no figure."""
    text = re.sub(r'\A""".*?"""', "", file.read_text("utf-8"), flags=re.DOTALL)
    comment = r"//.*|#( .*)?" if file.suffix == ".py" else r"//.*"
    return "\n".join(line for line in text.splitlines() if not re.fullmatch(f"{comment}|", line.strip()))


def _borrowed_by(code: str) -> list[Path]:
    files = [find_recipe(name) for name in map(chapter_named, re.findall(r"\bbook\.(\w+)", code)) if name]
    if re.search(r"^from kernel_cookbook.*\bdispatch\b", code, re.MULTILINE):
        files.append(PACKAGE / "ops" / "dispatch.py")
    if re.search(r"\bHOPPER\b", code):
        files.append(PACKAGE / "cuda" / "hopper.cuh")
    return list(dict.fromkeys(files))


def make_entry(recipe: Path, result: RecipeResult, device: torch.device, full: bool) -> Entry:
    card = card_of(device)
    versions = {
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "nvrtc": nvrtc_version(),
    }
    if device.type == "cuda":
        cupy = load_cupy()
        driver = cupy.cuda.runtime.driverGetVersion()
        versions["driver_cuda"] = f"{driver // 1000}.{driver % 1000 // 10}"
        versions["cupy"], versions["cudnn"] = cupy.__version__, str(torch.backends.cudnn.version())
    return {
        "title": title_of(recipe),
        "date": datetime.date.today().isoformat(),
        "gpu": card.name,
        "arch": f"sm_{card.arch}",
        "simulated": device.type == "cpu",
        "full": full,
        "versions": versions,
        "commit": _commit(recipe.parent),
        "source_hash": source_hash(recipe),
        **asdict(result),
    }


def result_of(entry: Entry) -> RecipeResult:
    tables = [Table(**{**table, "rows": [Row(**row) for row in table["rows"]]}) for table in entry["tables"]]
    findings = [Finding(**finding) for finding in entry["findings"]]
    return RecipeResult(tables, findings, entry["errors"], entry.get("skips", []))


def write_results(path: Path, recipes: dict[str, Entry], ceilings: Entry | None = None) -> None:
    document = {"version": FORMAT_VERSION, "ceilings": ceilings, "recipes": dict(sorted(recipes.items()))}
    write_whole(path, json.dumps(document, indent=1) + "\n")


def may_hold_timings(path: Path) -> bool:
    """True also for a file that is damaged or of a newer version, since we cannot tell."""
    try:
        entries = read_results(path)["recipes"].values()
    except ValueError:
        return True
    except FileNotFoundError:
        return False
    rows = [row for entry in entries for table in result_of(entry).tables for row in table.rows]
    has_studies = any(entry["findings"] and entry["full"] and not entry["simulated"] for entry in entries)
    return has_studies or any(row.microseconds for row in rows)


def write_whole(path: Path, text: str) -> None:
    """Writes under another name and renames, so that a run that is stopped leaves the old file as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        unfinished.write_text(text, "utf-8", errors="replace", newline="\n")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def read_results(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(path.read_bytes())  # which takes UTF-8 and UTF-16, with or without a mark
        if (version := document["version"]) == FORMAT_VERSION:
            _check_form(document)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        cause = f"it lacks the field {error}" if isinstance(error, KeyError) else first_line(error)
        raise ValueError(f"{path} is not a results file: {textwrap.shorten(cause, LONGEST_CAUSE)}") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {reprlib.repr(version)}, and this code reads {FORMAT_VERSION}"
        )
    return document


def _check_form(document: dict[str, Any]) -> None:
    """Raises if a field is missing, a text field is not a string, or a figure is negative or not finite."""
    figures, texts = list((document["ceilings"] or {}).values()), []
    for entry in document["recipes"].values():
        if missing := [name for name in PROVENANCE if name not in entry]:
            raise KeyError(missing[0])
        result = result_of(entry)
        texts += [entry["date"], entry["gpu"], entry.get("title", ""), *entry["versions"].values()]
        texts += [*result.errors, *result.skips]
        for finding in result.findings:
            texts += [finding.title, finding.note, *finding.columns]
            texts += [cell for row in finding.rows for cell in row if not isinstance(cell, int | float)]
        for table in result.tables:
            figures += [table.operations, table.least_bytes]
            texts += [table.ladder, table.case, table.unit]
            for row in table.rows:
                figures += [row.error, row.microseconds, row.spread, row.rate, row.extra_bytes]
                figures += [*(row.counts[name] for name in COUNTS), *row.counts.values()] if row.counts else []
                texts += [row.name, row.idea, row.reason]
    for figure in figures:
        if figure is not None and not (isinstance(figure, int | float) and 0 <= float(figure) < math.inf):
            raise ValueError(f"{reprlib.repr(figure)} is not a measurement")
    for text in texts:
        if not isinstance(text, str):
            raise ValueError(f"{reprlib.repr(text)} is not text")


def _commit(folder: Path) -> str | None:
    """None outside a git checkout of the cookbook: a copy of it may lie inside someone else's repository."""
    if folder.parent != PACKAGE.parent or PACKAGE.name != "common" or not (PACKAGE.parent / ".git").exists():
        return None
    try:
        command = [
            "git",
            "--git-dir=.git",
            "--work-tree=.",
            "describe",
            "--always",
            "--dirty",
            "--abbrev=12",
            "--exclude=*",
        ]
        described = subprocess.run(command, cwd=folder.parent, capture_output=True, encoding="utf-8", check=True)
        return described.stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
