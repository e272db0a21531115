"""What a model recipe does when it is run: checks its rungs, then counts or times them, then measures accuracy."""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import simulator
from ..bench import Finding, Recipe, Row, Rung, Session, Study, Table, Unsupported
from ..bench.ceilings import measure_ceilings
from ..bench.display import format_bytes, format_time
from ..bench.measure import COUNTS, WORST_LINES
from ..bench.timing import tensors_in
from ..bench.verify import run_guarded
from ..kernel import planning, precompile
from . import demo, trials, writing
from .accuracy_study import accuracy_study
from .checkpoint import HubUnreachable
from .families import GPT2, Family
from .generation import Sampling
from .loading import PRECISIONS
from .model import Model
from .rungs import chosen_rungs, reported, write_sources
from .subject import ACCURACY_TOKENS, NEW_TOKENS, PROMPT, Subject, load_subject, verified_peers

LONG_PROMPT = 512


@dataclass(frozen=True)
class ModelRecipe:
    """What the studies need from the recipe. A rung's run(packed) builds an engine."""

    rungs: Sequence[Rung]
    pack: Callable[[Any, str, torch.device], Any]
    reference: Callable[[Any, Sequence[int]], Tensor]
    check_sizes: Callable[[Any], None]
    from_pretrained: Callable[..., Model]
    family: Family = GPT2
    slow_to_simulate: bool = False  # then, on the simulator, only --check takes all the precisions

    def recipe(self) -> Recipe:
        studies = [
            Study("checks", self.checks),
            Study("counts", self.counts),
            Study("speed", self.speed),
            Study("precisions", self.precisions),
            Study("accuracy", self.accuracy),
        ]
        return Recipe([], studies, partial(demo.add_flags, family=self.family), self.begin)

    # ---- The flags

    def begin(self, session: Session) -> bool:
        """Refuses bad flags before any work. True if they ask for text or source, which is then written."""
        flags = session.flags
        if flags.shape:
            raise ValueError("--shape does not apply: a model's sizes come from its checkpoint, so use --model")
        self._rungs(flags)
        precision = demo.main_precision(flags)
        if demo.wants_text(session):
            try:
                load = partial(self.from_pretrained, precision=precision, device=session.device)
                writing.write_text(session, load, self.family)
                return True
            except HubUnreachable as error:
                if flags.model is not None or session.simulated:
                    raise
                print(f"No text can be written: {error}", file=sys.stderr)
        elif flags.model is not None:
            if not demo.is_timed(session) or flags.emit_cuda:
                raise ValueError("--model does not apply: checks, counts and source use a tiny random model")
            self._subject(session)
        if flags.emit_cuda:
            self._emit_cuda(session)
        return bool(flags.emit_cuda)

    def _subject(self, session: Session) -> Subject:
        return load_subject(session.flags.model, self.check_sizes, self.family)

    def _rungs(self, flags: argparse.Namespace) -> list[Rung]:
        return chosen_rungs(self.rungs, flags)

    def _emit_cuda(self, session: Session) -> None:
        """Each variant of each kernel that a prefill and a step launch, borrowed ones included."""
        folder, config = session.flags.emit_cuda, self.family.counted
        with planning():
            packed = self.pack(
                self.family.model.random_weights(config), demo.main_precision(session.flags), session.device
            )
        for rung in self._rungs(session.flags):
            with planning() as launches:
                try:
                    _launch_everything(rung, packed, PROMPT)
                except Unsupported as reason:
                    print(f"{rung.name} skipped: {reason}")
            write_sources(folder, rung.name, launches, config)

    # ---- A tiny model: on a GPU or the simulator

    def checks(self, session: Session) -> Iterator[Table]:
        """Prefill, teacher-forced steps and free generation, for every rung in every precision."""
        flags = session.flags
        is_brief = self.slow_to_simulate and session.simulated and not flags.check
        precisions = [demo.main_precision(flags)] if is_brief else demo.precisions(flags)
        yield self._check(session, self.family.checked, 5, self._rungs(flags), precisions)

    def _check(
        self, session: Session, config: Any, prompt: int, rungs: Sequence[Rung], precisions: Sequence[str]
    ) -> Table:
        subject = Subject.random(f"a tiny random model, after a prompt of {prompt}", config, self.family)
        rows: list[Row] = []
        self._precompile(session, config, [prompt], precisions)
        for precision in precisions:
            packed = self.pack(subject.weights, precision, session.device)
            for rung in rungs:
                with reported(Row(f"{rung.name} {precision}", rung.idea), rows) as row:
                    run_guarded(self._verify, row, rung, packed, precision, subject.ids[: prompt + 2], prompt, 2)
        return Table("decode", subject.label, rows, kind="checked")

    def counts(self, session: Session) -> Iterator[Table | Finding]:
        if not session.simulated or session.flags.check:
            return
        config, precision = self.family.counted, demo.main_precision(session.flags)
        subject = Subject.random("one step of a small random model", config, self.family)
        packed, ids = self.pack(subject.weights, precision, session.device), subject.ids[: self.family.counted_ids]
        rows: list[Row] = []
        launched: list[list[str | int]] = []
        for rung in self._rungs(session.flags):
            with reported(Row(rung.name, rung.idea), rows) as row:
                engine = rung.run(packed)
                engine.start(ids, Sampling())
                with simulator.counting() as counts:
                    engine.step()
                verdict = trials.compare_logits(engine.step_logits, self._expect(packed, ids, 1), precision)
                row.error, row.bound = verdict.error, verdict.bound
                row.counts = {name: getattr(counts, name) for name in COUNTS}
                row.worst_lines = [asdict(line) for line in counts.worst_lines(WORST_LINES)]
                with planning() as launches:
                    engine.step()
                launched.append([rung.name, len(launches)])
        yield Table("decode", f"{precision}, {subject.label}", rows, kind="counted")
        note = f'{self.family.counts_note} For real text, add --prompt "{demo.DEFAULT_PROMPT}".'
        if launched:
            yield Finding(f"Kernels in a step of {config.layers} blocks", ["rung", "launches"], launched, note)

    def _precompile(
        self, session: Session, config: Any, prompts: Sequence[int], precisions: Sequence[str] = ()
    ) -> None:
        """Compiles on all cores what the studies will launch. One block has all the kernels of any number."""
        weights, flags = self.family.model.random_weights(replace(config, layers=1), session.device), session.flags

        def launch(precision: str) -> None:
            packed = self.pack(weights, precision, session.device)
            for rung, prompt in itertools.product(self._rungs(flags), prompts):
                with suppress(Unsupported):
                    _launch_everything(rung, packed, min(prompt, config.context))

        precompile(partial(launch, precision) for precision in precisions or demo.precisions(flags))

    def _best(self, packed: Any) -> Rung:
        """The last rung that takes this model on this card."""
        for rung in self.rungs[:0:-1]:
            with suppress(Unsupported), planning():
                rung.run(packed)
                return rung
        return self.rungs[0]

    def _expect(self, packed: Any, ids: Sequence[int], last: int) -> Tensor:
        """The reference's logits after each of the last ids."""
        return self.reference(packed, ids)[-last:]

    def _verify(
        self, row: Row, rung: Rung, packed: Any, precision: str, ids: list[int], prompt: int, count: int
    ) -> tuple[trials.Inspectable, Callable[[], list[int]]]:
        """Raises Mismatch unless the rung is right. Gives its engine, and the generation that was verified."""
        engine = rung.run(packed)
        generate = partial(Model(engine).generate_ids, ids[:prompt], max_tokens=count, temperature=0)
        generate()  # the first run records any graphs, and the later ones replay them
        tokens = generate()
        expected = self._expect(packed, ids[:prompt] + tokens[:-1], count)
        trials.check_greedy(tokens, expected, trials.bound_for(precision))
        expected = self._expect(packed, ids, len(ids) - prompt + 1)
        verdict = trials.compare_logits(trials.decode_logits(engine, ids, prompt), expected, precision)
        row.error, row.bound = verdict.error, verdict.bound
        return engine, generate

    # ---- The real model: on a GPU

    def speed(self, session: Session) -> Iterator[Table]:
        if not demo.is_timed(session):
            return
        flags, subject = session.flags, self._subject(session)
        precision, rungs = demo.main_precision(flags), self._rungs(flags)
        self._precompile(session, subject.weights.config, [PROMPT, LONG_PROMPT, ACCURACY_TOKENS])
        packed = self.pack(subject.weights, precision, session.device)
        rows: list[Row] = []
        entries = []
        for rung in rungs:
            with reported(Row(rung.name, rung.idea), rows) as row:
                engine, generate = self._verify(row, rung, packed, precision, subject.ids[:48], PROMPT, NEW_TOKENS)
                entries.append((row, generate))
        for row, peer in verified_peers(subject, precision, session):
            rows.append(row)
            if peer:
                entries.append((row, peer))
        trials.time_rows(entries, NEW_TOKENS)
        case = f"{subject.label}, {precision}, {PROMPT} tokens in and {NEW_TOKENS} out, greedy; wall clock a token"
        case += " (peers in fp16)" if precision.startswith("int") else ""
        table = Table("decode", case, rows, "tokens/s")
        if table.fastest("rung"):
            trials.count_work(table, engine, precision)
        yield table

    def precisions(self, session: Session) -> Iterator[Finding]:
        if not demo.is_timed(session) or session.flags.rung:
            return
        subject = self._subject(session)
        bandwidth = measure_ceilings(session.device).read_gb_s
        long_prompt = min(LONG_PROMPT, len(subject.ids) - 1)
        rows = [
            self._speeds(subject, name, session.device, long_prompt, bandwidth)
            for name in demo.precisions(session.flags)
        ]
        columns = ["precision", "tokens/s", "with top-p 0.95", "weights", "KV cache", "bandwidth used"]
        columns += [f"first token of {PROMPT}", f"of {long_prompt}"]
        note = f"Bandwidth used: the matrices' bytes a second, over a plain read's {bandwidth:.0f} GB/s."
        yield Finding(f"The best rung in each precision: {subject.label}", columns, rows, note)

    def _speeds(
        self, subject: Subject, precision: str, device: torch.device, long_prompt: int, bandwidth: float
    ) -> list[str | float]:
        packed = self.pack(subject.weights, precision, device)
        rung, ids = self._best(packed), subject.ids
        engine, greedy = self._verify(Row(rung.name), rung, packed, precision, ids[:48], PROMPT, NEW_TOKENS)
        generate = Model(engine).generate_ids
        sampled = partial(generate, ids[:PROMPT], max_tokens=NEW_TOKENS, top_p=0.95, seed=0)
        short, long = (partial(generate, ids[:n], max_tokens=1, temperature=0) for n in (PROMPT, long_prompt))
        sampled()
        long()
        expected = self._expect(packed, ids[:long_prompt], 1)
        trials.compare_logits(trials.decode_logits(engine, ids[:long_prompt], long_prompt), expected, precision)

        times = [timing.microseconds for timing in trials.race([greedy, sampled, short, long])]
        rates = [1e6 * NEW_TOKENS / microseconds for microseconds in times[:2]]
        weights = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(packed)}.values())
        cache = subject.weights.config.cache_elements * PRECISIONS[precision].itemsize
        share = f"{engine.bytes_a_token * rates[0] / (1e9 * bandwidth):.0%}"
        return [precision, *rates, format_bytes(weights), format_bytes(cache), share, *map(format_time, times[2:])]

    def accuracy(self, session: Session) -> Iterator[Finding]:
        if not demo.is_timed(session) or session.flags.rung:
            return
        subject, device = self._subject(session), session.device
        if subject.checkpoint is None:
            raise Unsupported("it needs real weights")

        def build(precision: str) -> trials.Inspectable:
            packed = self.pack(subject.weights, precision, device)
            return self._best(packed).run(packed)

        most_kl = self.family.most_kl if session.flags.model is None else {}
        yield from accuracy_study(subject, build, demo.precisions(session.flags), most_kl, device)


def _launch_everything(rung: Rung, packed: Any, prompt: int) -> None:
    engine = rung.run(packed)
    engine.start([0] * prompt, Sampling())
    engine.step()
