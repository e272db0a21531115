"""What recipe 15 does when it is run: checks its schedulers, then counts their steps or times them."""

import gc
import statistics
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bench import Finding, Mismatch, Recipe, Row, Rung, Session, Study, Table
from ..bench.display import format_bytes, format_time
from ..bench.measure import PEER_SLACK
from ..bench.timing import Timing
from ..bench.verify import run_guarded
from ..kernel import planning, precompile
from . import gpt2, gpt2_peers, trials
from .checkpoint import Checkpoint, HubUnreachable
from .loading import PRECISIONS
from .requests import Report, Request
from .rungs import chosen_rungs, reported, write_sources
from .serving_workload import NEW_TOKENS, PROMPT_TOKENS, random_requests, transformers_batches

# Unscaled scores make attention sharp, so that one wrong key changes the greedy tokens.
CHECKED = gpt2.Config(48, heads=2, layers=2, hidden=264, vocabulary=203, context=40, scale_by_head_size=False)
PREFIX = 256  # tokens of the common beginning, in the second workload
ALONE = 4  # requests that the first rung is timed on: it would take long over all
VERIFIED = 6  # requests of a timed run that are held to the reference
FULL_RUNS = 3  # of each rung, with --full: a busy host can stall one
SCALE = 10  # times the requests, with --full
PEER = "transformers.generate"


class Load(NamedTuple):
    """The sizes that --shape sets."""

    requests: int = 256
    limit: int = 64
    pages: int = 1792


CHECKED_LOAD = Load(requests=5, limit=3, pages=9)


class Subject(NamedTuple):
    label: str
    weights: gpt2.Weights
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class ServingRecipe:
    """A rung's run(requests, limit, pages) builds a scheduler, and worker(packed, limit, pages) runs its steps."""

    rungs: Sequence[Rung]
    worker: Callable[[Any, int, int], Any]
    pack: Callable[[gpt2.Weights, str, torch.device], Any]

    def recipe(self) -> Recipe:
        studies = [Study("checks", self.checks), Study("counts", self.counts), Study("speed", self.speed)]
        return Recipe([], studies, demo=self.begin)

    # ---- The flags

    def begin(self, session: Session) -> bool:
        """Refuses bad flags before any work. True if they ask for source, which is then written."""
        rungs, load = self._rungs(session), _load(session)
        longest = Request([0] * (PREFIX + PROMPT_TOKENS[1]), NEW_TOKENS[1])
        rungs[0].run([longest], load.limit, load.pages)  # refuses too small a pool
        if folder := session.flags.emit_cuda:
            with planning() as launches:
                self._launch_everything(CHECKED, _precision(session), session.device, _awkward(), CHECKED_LOAD)
            write_sources(folder, "step", launches, CHECKED)
        return bool(folder)

    def _rungs(self, session: Session) -> list[Rung]:
        return chosen_rungs(self.rungs, session.flags)

    def _launch_everything(
        self, config: gpt2.Config, precision: str, device: torch.device, requests: list[Request], load: Load
    ) -> None:
        """For planning. One block has the kernels of any number."""
        packed = self.pack(gpt2.random_weights(replace(config, layers=1), device), precision, device)
        worker = self.worker(packed, load.limit, load.pages)
        _rehearse(self.rungs[-1].run(requests, load.limit, load.pages), worker, set())

    # ---- A tiny model, and no model: on a GPU or the simulator

    def checks(self, session: Session) -> Iterator[Table]:
        precision, requests, load = session.flags.dtype or "fp32", _awkward(), CHECKED_LOAD
        weights = gpt2.random_weights(CHECKED)
        packed = self.pack(weights, precision, session.device)
        rows: list[Row] = []
        precompile([partial(self._launch_everything, CHECKED, precision, session.device, requests, load)])

        def serve(rung: Rung) -> None:
            """On a GPU a second run replays every graph. Only that writes the guard bytes of its temporaries."""
            worker = self.worker(packed, load.limit, load.pages)
            for _ in range(1 if session.simulated else 2):
                report = rung.run(requests, load.limit, load.pages).serve(worker.launch)
                verify(report, requests, weights, trials.bound_for(precision))

        for rung in self._rungs(session):
            with reported(Row(rung.name, rung.idea), rows):
                run_guarded(serve, rung)
        case = f"a tiny random model, {precision}: each greedy token is the reference's, and no page is lost"
        yield Table("serving", case, rows, kind="checked")

    def counts(self, session: Session) -> Iterator[Finding]:
        """A scheduler does not need a model to show what it would do."""
        if not session.simulated or session.flags.check:
            return
        load = _load(session)
        for prefix in (0, PREFIX):
            requests = random_requests(load.requests, gpt2.Config.vocabulary, prefix)
            rungs = self._rungs(session)
            reports = [rung.run(requests, load.limit, load.pages).serve(_no_model) for rung in rungs]
            rows = [[rung.name, *_counts(report)] for rung, report in zip(rungs, reports)]
            yield Finding(f"{_describe(load, prefix)}: counts, not speeds", ["rung", *COUNTS], rows, COUNTS_NOTE)

    # ---- GPT-2: on a GPU

    def speed(self, session: Session) -> Iterator[Table | Finding]:
        if session.simulated or session.flags.check:
            return
        subject, precision, load, device = load_gpt2(), _precision(session), _load(session), session.device
        config, bound, rungs = subject.weights.config, trials.bound_for(precision), self._rungs(session)
        requests = random_requests(load.requests, config.vocabulary)
        precompile([partial(self._launch_everything, config, precision, device, requests, load)])
        worker = self.worker(self.pack(subject.weights, precision, device), load.limit, load.pages)
        weights = subject.weights.to(device, torch.float32)
        rehearsed: set[Hashable] = set()
        peaks: list[int] = []  # of GPU memory, with the reference's weights

        def measure(rung: Rung, requests: list[Request], runs: int = 1) -> tuple[Row, Report]:
            requests = requests[:ALONE] if rung is self.rungs[0] else requests
            _rehearse(rung.run(requests, load.limit, load.pages), worker, rehearsed)
            gc.collect()  # or a collection of all that was loaded may fall inside the run
            torch.cuda.synchronize(device)
            torch.cuda.reset_peak_memory_stats(device)
            reports = [rung.run(requests, load.limit, load.pages).serve(worker.launch) for _ in range(runs)]
            report = sorted(reports, key=lambda run: run.seconds)[runs // 2]
            peaks.append(torch.cuda.max_memory_allocated(device))
            verify(report, requests, weights, bound)
            spread = Timing.of([run.seconds for run in reports]).spread if runs > 1 else None
            return _timed(Row(rung.name, rung.idea, spread=spread), report, load), report

        results = [measure(rung, requests, FULL_RUNS if session.flags.full else 1) for rung in rungs]
        peer = Row(PEER, role="peer", status="skipped", reason="it takes long, and several GB: add --full")
        if session.flags.full:
            peer = _peer(subject, weights, precision, requests, load)
        case = f"{subject.label}, {precision}, {_describe(load, 0)}; wall clock a useful token"
        yield Table("serving", case, [*(row for row, _ in results), peer], "tokens/s")
        yield _details("The same runs", results)

        if sharing := [rung for rung in rungs if rung in self.rungs[-2:]]:
            alike = random_requests(load.requests, config.vocabulary, PREFIX)
            yield _details(_describe(load, PREFIX), [measure(rung, alike) for rung in sharing])
        if session.flags.full:
            rows: list[list[str | float]] = []
            for count in (load.requests, SCALE * load.requests):
                _, report = measure(rungs[-1], random_requests(count, config.vocabulary))
                memory = format_bytes(peaks[-1])
                rows.append([count, f"{report.seconds:.2f} s", report.new_tokens / report.seconds, memory])
            yield Finding(f"More requests: {rungs[-1].name}", ["requests", "time", "tokens/s", "GPU memory"], rows)


def verify(report: Report, requests: Sequence[Request], weights: gpt2.Weights, bound: float) -> None:
    """Every answer has its length and every page is back. A spread of the answers is checked token by token."""
    if [len(tokens) for tokens in report.tokens] != [request.max_tokens for request in requests]:
        raise Mismatch("an answer is missing, or has the wrong length")
    if report.pages_lost:
        raise Mismatch(f"{report.pages_lost} pages are not free at the end")
    for i in range(0, len(requests), max(1, len(requests) // VERIFIED)):
        prompt, tokens = list(requests[i].prompt), report.tokens[i]
        expected = gpt2.forward(weights, prompt + tokens[:-1], partial(_head_on_last, len(tokens)))
        try:
            trials.check_greedy(tokens, expected, bound)
        except Mismatch as fault:
            raise Mismatch(f"request {i}: {fault}") from None


def load_gpt2() -> Subject:
    try:
        checkpoint = Checkpoint("gpt2")
        return Subject(checkpoint.name, gpt2.read_weights(checkpoint), checkpoint)
    except HubUnreachable as error:
        print(f"{error}.\nTiming random weights of GPT-2's shape instead.", file=sys.stderr)
        return Subject("RANDOM WEIGHTS of GPT-2's shape", gpt2.random_weights(gpt2.Config()))


def _head_on_last(rows: int, name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return gpt2.plain_linear(name, x[-rows:] if name == "head" else x, weight, bias)


def _awkward() -> list[Request]:
    """Prompts that end around a page's edge, and that have a page in common in the same or another place."""
    ids = torch.randint(CHECKED.vocabulary, (48,), generator=torch.Generator().manual_seed(0)).tolist()
    a, b, c = ids[:16], ids[16:32], ids[32:]
    return [Request(*each) for each in ((a + b + [1], 1), (b + c + [2], 2), (a + c[:1], 2), (c[:15], 1), (c, 2))]


def _peer(subject: Subject, weights: gpt2.Weights, precision: str, requests: list[Request], load: Load) -> Row:
    row = Row(PEER, role="peer")
    try:
        device, dtype = weights.tokens.device, PRECISIONS[precision]
        model = gpt2_peers.load_transformers(subject.weights, subject.checkpoint, device, dtype)
        transformers_batches(model, [r._replace(max_tokens=2) for r in requests[: load.limit]], load.limit)
        report = transformers_batches(model, requests, load.limit)
        verify(report, requests, weights, PEER_SLACK * trials.bound_for(precision))
    except Exception as error:  # the library may be missing, or run out of memory
        return replace(row, status="skipped", reason=(str(error).strip() or type(error).__name__).splitlines()[0])
    return _timed(replace(row, idea="(peer) padded batches"), report, load)


def _rehearse(scheduler: Any, worker: Any, seen: set[Hashable]) -> None:
    """Launches only one step of each size, which compiles its kernels and records its graph."""

    def launch(step: Any) -> Callable[[], list[int]]:
        rows = step.limit if step.tiles else len(step.decodes) + len(step.finished)
        if (size := (rows, len(step.tiles), step.width)) not in seen:
            seen.add(size)
            worker.launch(step)
        return _no_model(step)

    scheduler.serve(launch)


def _no_model(step: Any) -> Callable[[], list[int]]:
    return partial(list, [0] * len(step.decodes))


def _precision(session: Session) -> str:
    return session.flags.dtype or "fp16"


def _load(session: Session) -> Load:
    sizes = session.flags.shape or {}
    if not set(sizes) <= set(Load._fields) or not all(type(n) is int and n > 0 for n in sizes.values()):
        raise ValueError(f"--shape: choose sizes from {', '.join(Load._fields)}, each a positive integer")
    return Load(**sizes)


# ---- The tables

COUNTS = ["steps", "new tokens a step", "tokens prefilled", "preemptions", "page utilisation"]
COUNTS_NOTE = "Page utilisation: of the slots in pages that are taken, those that hold a token, over all steps."


def _describe(load: Load, prefix: int) -> str:
    prompts = f"{prefix} tokens in common and " * bool(prefix) + "{} to {}".format(*PROMPT_TOKENS)
    answers = "{} to {}".format(*NEW_TOKENS)
    return f"{load.requests} requests ({prompts} in, {answers} out), {load.limit} seats, {load.pages} pages"


def _timed(row: Row, report: Report, load: Load) -> Row:
    rate, count = report.new_tokens / report.seconds, len(report.tokens)
    idea = row.idea + f"; the first {count} requests" * (count < load.requests)
    return replace(row, idea=idea, microseconds=1e6 / rate, rate=rate)


def _counts(report: Report) -> list[str | float]:
    filled = f"{report.slots_filled / report.slots_taken:.1%}"
    return [report.steps, report.new_tokens / report.steps, report.prefilled, report.preemptions, filled]


def _details(title: str, results: Sequence[tuple[Row, Report]]) -> Finding:
    rows: list[list[str | float]] = []
    best = results[-1][0].rate or 0
    for row, report in results:
        rate = report.new_tokens / report.seconds
        waits = (format_time(1e6 * of(report.first_token_seconds)) for of in (statistics.median, max))
        rows.append([row.name, len(report.tokens), rate, f"{best / rate:.2f}x", *waits, *_counts(report)])
    columns = ["rung", "requests", "tokens/s", "last rung's lead", "first token, median", "worst", *COUNTS]
    return Finding(
        title,
        columns,
        rows,
        f"All requests arrive at once, so a first token's time includes the queue.\n{COUNTS_NOTE}",
    )
