"""The report's page: a summary, the pictures that span recipes, and then each recipe's own results."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..bench import record
from ..bench.display import figures_of, format_number
from ..bench.results import MEMORY_BY_LENGTH, SPEED_BY_PRECISION, TIME_BY_LENGTH, Finding, RecipeResult, Row, Table
from .markup import Html, folded, grid, join, picture, tag
from .roofs import columns, roof_over
from .run import Climb, Run, is_won, topic

LEVEL = 0.03  # a ratio this close to 1 can fall either way from run to run
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"  # fetch nothing, and run nothing


def write_page(results: Path, file: Path) -> list[str]:
    """Gives the reasons why any charts are missing. Their figures are still in the page's tables."""
    page = Page(Run(record.read_results(results)))
    record.write_whole(file, page.html())
    return list(dict.fromkeys(page.undrawn))


class Page:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.undrawn: list[str] = []

    def html(self) -> str:
        run = self.run
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            Html(f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("title", f"Kernel Cookbook on {run.cards}"),
            tag("style", Html(Path(__file__).with_name("style.css").read_text("utf-8"))),
        )
        parts = [*self._failures(), *self._overview(), *map(self._recipe, run.entries)]
        body = tag("body", self._header(), tag("main", *parts))
        return f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"

    def _chart(self, name: str, subject: Any, description: str, wide: bool = False) -> Html:
        """`name` is module.function. It is imported only here: without matplotlib, the tables remain."""
        module, function = name.split(".")
        try:
            svg = getattr(importlib.import_module(f".{module}", __package__), function)(subject, titled=False)
        except Exception as error:  # one chart must not cost the reader all the others
            self.undrawn.append(f"{type(error).__name__}: {error}")
            return tag("p", f"This chart could not be drawn. {self.undrawn[-1]}", class_="failed")
        return tag("div", picture(svg, description), class_="scroll wide" if wide else "chart")

    # ---- The whole run

    def _header(self) -> Html:
        run = self.run
        entries = run.entries.values()
        facts = [entry["date"] for entry in entries]
        facts += [f"{name} {version}" for entry in entries for name, version in entry["versions"].items()]
        links = [tag("a", topic(name), href=f"#{name}") for name in run.entries]
        return tag(
            "header",
            tag("p", "Kernel Cookbook", class_="kicker"),
            tag("h1", f"Results on {run.cards}" if entries else "No results"),
            tag("p", " · ".join(dict.fromkeys(facts)), class_="note"),
            tag(
                "div",
                *(tag("div", tag("b", str(n)), words, class_=kind) for n, words, kind in self._totals()),
                class_="totals",
            ),
            tag("nav", *links),
        )

    def _totals(self) -> Iterator[tuple[int, str, str]]:
        results = self.run.results.values()
        failed = sum(len(result.failures()) for result in results)
        yield sum(map(_verified, results)), "runs of a rung verified", ""
        yield failed, "failed", "lost failed" if failed else ""
        if ratios := [climb.ratio for climb in self.run.climbs() if climb.races]:
            yield sum(ratio > 1 + LEVEL for ratio in ratios), "ladders ahead", "won"
            yield sum(abs(ratio - 1) <= LEVEL for ratio in ratios), f"level, within {LEVEL:.0%}", ""
            yield sum(ratio < 1 - LEVEL for ratio in ratios), "behind the fastest peer", "lost"

    def _failures(self) -> Iterator[Html]:
        failures = [(name, text) for name, result in self.run.results.items() for text in result.failures()]
        if failures:
            items = (tag("li", tag("a", name, href=f"#{name}"), tag("pre", text)) for name, text in failures)
            yield tag("section", tag("h2", "Failures"), tag("ul", *items), class_="failures")

    def _overview(self) -> Iterator[Html]:
        run = self.run
        if any(entry["simulated"] for entry in run.entries.values()):
            yield _section(
                "Counts, not speeds",
                "The simulator ran the real kernels on the CPU, on small shapes, and verified each rung against"
                " float64. It has no clock. It counts the bytes that a rung asks of global memory before any"
                " cache, the 32-byte sectors that a warp's request touches, the passes that shared memory loses"
                " to bank conflicts, and the share of the arithmetic that tensor cores do. Speeds, the peers and"
                " the roofline need a GPU.",
            )
        if not any(table.fastest("rung") for climb in run.climbs() for table in climb.tables):
            return
        if raced := [climb for climb in run.climbs() if climb.races]:
            fewer = "Peers that need torch.compile run only with --full or --compile, and some are the fastest."
            yield _section(
                "Against the libraries",
                "Each ladder's best rung against the fastest peer in the same run, over every case that was"
                " timed. Above 1x, ours is faster. A rung is timed only after it has been verified on that case.",
                "" if all(entry["full"] for entry in run.entries.values()) else tag("p", fewer, class_="note"),
                self._chart("ladders.speedups", run, "Our speed over the fastest peer's, by ladder", wide=True),
                folded("As a table", _summary(raced)),
            )
        yield self._roofline()
        if run.findings(TIME_BY_LENGTH):
            yield _section(
                "Attention against length",
                "All of these do the same arithmetic, so time grows as N squared for each. Memory does so only"
                " where the scores are stored; the others hold little but q, k, v and the output.",
                self._chart("studies.attention", run, "Attention's time and memory against N", wide=True),
            )
        if run.findings(SPEED_BY_PRECISION):
            yield _section(
                "Decode speed",
                "A step reads every weight once, so narrower weights are faster, until a model is so small that"
                " the gaps between its kernels set the pace. This is the wall clock of generation.",
                self._chart("studies.decode", run, "Tokens a second by model and precision", wide=True),
            )

    def _roofline(self) -> Html:
        run, shown = self.run, list(columns(self.run))
        if not (run.ceilings and shown):
            lacking = "the operations and bytes of any case" if run.ceilings else "the card's ceilings"
            return _section("Roofline", f"This results file lacks {lacking}, which `make run-all` records.")
        rows = [
            [
                one.label,
                rung,
                one.case,
                *map(format_number, (one.intensity, rate)),
                f"{rate / roof_over(one, run):.0%}",
            ]
            for one in shown
            for rung, rate in one.rates.items()
        ]
        return _section(
            "Roofline",
            "Under the slope, memory is the limit; under a flat roof, arithmetic is. The rungs of a ladder do the"
            " same least work, so they climb straight up. The roofs are torch's own kernels: a rung above one"
            " has beaten that kernel. Serving and training mix many shapes, and so have no one place.",
            self._chart("roofline.roofline", run, "Each rung's rate against its operations a byte", wide=True),
            folded("Every dot", grid(["ladder", "rung", "case", "ops a byte", "TOP/s", "of its roof"], rows, 3)),
        )

    # ---- One recipe

    def _recipe(self, name: str) -> Html:
        entry, result = self.run.entries[name], self.run.results[name]
        title, _, subtitle = entry.get("title", topic(name[3:])).partition(": ")
        facts = [
            f"{subtitle[:1].upper()}{subtitle[1:]}",
            f"Runs of a rung verified: {_verified(result)}.",
            f"Commit {entry['commit']}." if entry["commit"] else "",
        ]
        climbs = self.run.climbs(name)
        cards = self._counted_cards if entry["simulated"] else self._timed_cards
        return tag(
            "section",
            tag("h2", f"{name[:2]} {title[:1].upper()}{title[1:]}"),
            tag("p", " ".join(filter(None, facts)), class_="note"),
            *(tag("pre", f"FAILED {failure}", class_="failed") for failure in result.failures()),
            tag("div", *(card for climb in climbs for card in cards(climb)), class_="cards"),
            *map(_finding, result.findings),
            *(folded(f"Every case of {climb.name}", *map(_case, climb.tables)) for climb in climbs),
            _skips(result),
            id=name,
        )

    def _timed_cards(self, climb: Climb) -> Iterator[Html]:
        """Cases that show every rung, and the one that we do worst on."""
        tables = [table for table, _ in climb.pictured()]
        worst = min(climb.races, key=lambda race: race.ratio, default=None)
        if worst and worst.table not in tables:
            tables.append(worst.table)
        for table in tables:
            ratio = [_ratio(race.ratio) for race in climb.races if race.table is table]
            case = table.case + ("; our worst case" if worst and worst.table is table and len(tables) > 1 else "")
            caption = tag("figcaption", tag("h3", climb.name, *ratio), tag("p", case, class_="note"))
            yield tag("figure", caption, self._chart("ladders.timed", table, f"{climb.name}, {table.case}"))

    def _counted_cards(self, climb: Climb) -> Iterator[Html]:
        for table in climb.tables:
            sides = {"counted_traffic": "global memory"}
            if any(row.counts["bank_conflicts"] or row.counts["tensor_share"] for row in table.rows if row.counts):
                sides["counted_on_chip"] = "on chip"
            for chart, side in sides.items():
                title = f"{climb.name}: {side}"
                caption = tag("figcaption", tag("h3", title), tag("p", table.case, class_="note"))
                yield tag("figure", caption, self._chart(f"ladders.{chart}", table, f"{title}, {table.case}"))


def _section(title: str, text: str, *children: str) -> Html:
    return tag("section", tag("h2", title), tag("p", text), *children)


def _verified(result: RecipeResult) -> int:
    return sum(row.role == "rung" and row.status == "ok" for table in result.tables for row in table.rows)


def _skips(result: RecipeResult) -> str:
    rows = [(table, row) for table in result.tables for row in table.rows if row.status == "skipped"]
    skips = [f"{row.name} on {table.case}: {row.reason}" for table, row in rows] + result.skips
    items = tag("ul", *(tag("li", skip) for skip in skips))
    return folded(f"Skipped, and why ({len(skips)})", items) if skips else ""


def _ratio(ratio: float) -> Html:
    return tag("span", f"{ratio:.2f}x", class_="won" if is_won(ratio) else "lost")


def _summary(climbs: list[Climb]) -> Html:
    rows = []
    for climb in climbs:
        ratios = [race.ratio for race in climb.races]
        figures = [str(len(ratios)), *map(_ratio, (min(ratios), max(ratios), climb.ratio))]
        rows.append([tag("a", topic(climb.recipe), href=f"#{climb.recipe}"), climb.name, climb.peers, *figures])
    return grid(["recipe", "ladder", "fastest peer", "cases", "worst", "best", "mean"], rows, 3)


def _case(table: Table) -> Html:
    shown = [row for row in table.rows if row.status == "ok"]
    if table.kind == "counted":
        names = ["global read", "global written", "sectors a request", "bank conflicts", "on tensor cores"]
    else:
        names = ["time", "spread", table.unit, "vs best peer", "extra memory"]
    rows = [
        [_name(row), "" if row.error is None else f"{row.error:.1e}", *figures_of(table, row)] for row in shown
    ]
    return join([tag("h4", table.case), grid(["", "error", *names], rows)])


def _name(row: Row) -> str:
    return row.name if row.role == "rung" else tag("i", row.name, " (other work)" * (row.role == "yardstick"))


def _finding(finding: Finding) -> Html:
    table = grid(finding.columns, ([*map(format_number, row)] for row in finding.rows))
    note = tag("p", finding.note, class_="note")
    if finding.title.startswith((TIME_BY_LENGTH, MEMORY_BY_LENGTH)):  # these have a chart above
        return folded(finding.title, table, note)
    return join([tag("h4", finding.title), table, note])
