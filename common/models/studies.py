"""What a model recipe does when it is run: checks its rungs, then counts or times them, then measures accuracy."""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import simulator
from ..bench import Finding, Mismatch, Recipe, Row, Rung, Session, Study, Table, Unsupported
from ..bench.ceilings import measure_ceilings
from ..bench.display import format_bytes, format_time
from ..bench.measure import COUNTS, PEER_SLACK, WORST_LINES
from ..bench.timing import tensors_in
from ..bench.verify import run_guarded
from ..compiler import CompileError
from ..kernel import planning, precompile
from . import accuracy, demo, gpt2, gpt2_peers, trials
from .checkpoint import Checkpoint, HubUnreachable
from .generation import Sampling
from .loading import PRECISIONS, check_precision
from .model import Model
from .tokenizer import Tokenizer

CHECKED = gpt2.Config(width=48, heads=2, layers=2, hidden=264, vocabulary=203, context=40)  # all off the tiles
COUNTED = gpt2.Config(width=256, heads=4, layers=2, hidden=1024, vocabulary=512, context=32)
PROMPT, NEW_TOKENS, LONG_PROMPT, ACCURACY_TOKENS = 16, 128, 512, 1024
INT8_KL = 5e-3  # the most that quantisation may cost the default model


class Subject(NamedTuple):
    """The model under study, and some text for it. With no checkpoint both are random."""

    label: str
    weights: gpt2.Weights
    ids: list[int]
    checkpoint: Checkpoint | None = None

    @classmethod
    def random(cls, label: str, config: gpt2.Config) -> "Subject":
        ids = torch.randint(config.vocabulary, (config.context,), generator=torch.Generator().manual_seed(0))
        return cls(label, gpt2.random_weights(config), ids.tolist())


@dataclass(frozen=True)
class ModelRecipe:
    """What the studies need from the recipe. A rung's run(packed) builds an engine."""

    rungs: Sequence[Rung]
    pack: Callable[[gpt2.Weights, str, torch.device], Any]
    reference: Callable[[Any, Sequence[int]], Tensor]
    check_sizes: Callable[[gpt2.Config], None]
    from_pretrained: Callable[..., Model]

    def recipe(self) -> Recipe:
        studies = [
            Study("checks", self.checks),
            Study("counts", self.counts),
            Study("speed", self.speed),
            Study("precisions", self.precisions),
            Study("accuracy", self.accuracy),
        ]
        return Recipe([], studies, demo.add_flags, self.begin)

    # ---- The flags

    def begin(self, session: Session) -> bool:
        """Refuses bad flags before any work. True if they ask for text or source, which is then written."""
        flags = session.flags
        if flags.shape:
            raise ValueError("--shape does not apply: a model's sizes come from its checkpoint, so use --model")
        self._rungs(flags)
        precision = _main_precision(flags)
        if demo.wants_text(session):
            try:
                demo.write_text(session, partial(self.from_pretrained, precision=precision, device=session.device))
                return True
            except HubUnreachable as error:
                if flags.model is not None or session.simulated:
                    raise
                print(f"No text can be written: {error}", file=sys.stderr)
        elif flags.model is not None:
            if not _is_timed(session) or flags.emit_cuda:
                raise ValueError("--model does not apply: checks, counts and source use a tiny random model")
            _subject(flags.model, self.check_sizes)
        if flags.emit_cuda:
            self._emit_cuda(session)
        return bool(flags.emit_cuda)

    def _rungs(self, flags: argparse.Namespace) -> list[Rung]:
        names = [rung.name for rung in self.rungs]
        if unknown := [name for name in flags.rung or () if name not in names]:
            raise ValueError(f"--rung: there is no {unknown[0]!r}; choose from {', '.join(names)}")
        return [rung for rung in self.rungs if not flags.rung or rung.name in flags.rung]

    def _emit_cuda(self, session: Session) -> None:
        """Each variant of each kernel that a prefill and a step launch, borrowed ones included."""
        folder = session.flags.emit_cuda
        folder.mkdir(parents=True, exist_ok=True)
        with planning():
            packed = self.pack(gpt2.random_weights(COUNTED), _main_precision(session.flags), session.device)
        for rung in self._rungs(session.flags):
            with planning() as launches:
                try:
                    _launch_everything(rung, packed, PROMPT)
                except Unsupported as reason:
                    print(f"{rung.name} skipped: {reason}")
            for number, launch in enumerate({launch.variant: launch for launch in launches}.values(), 1):
                file = folder / f"{rung.name}.{number:02}.{launch.variant.name}.cu"
                how = f"// Launched as <<<{launch.grid}, {launch.block}, {launch.shared}>>> for {COUNTED}.\n"
                file.write_text(how + launch.variant.source, "utf-8")
                print(file)

    # ---- A tiny model: on a GPU or the simulator

    def checks(self, session: Session) -> Iterator[Table]:
        """Prefill, teacher-forced steps and free generation, for every rung in every precision."""
        subject, rows = Subject.random("a tiny random model", CHECKED), []
        rungs = self._rungs(session.flags)
        models = {name: self.pack(subject.weights, name, session.device) for name in _precisions(session.flags)}
        self._precompile(rungs, list(models.values()), 5)
        for precision, packed in models.items():
            for rung in rungs:
                with _reported(Row(f"{rung.name} {precision}", rung.idea), rows) as row:
                    run_guarded(self._verify, row, rung, packed, precision, subject.ids[:7], 5, 2)
        yield Table("decode", subject.label, rows, kind="checked")

    def counts(self, session: Session) -> Iterator[Table | Finding]:
        if not session.simulated or session.flags.check:
            return
        subject, precision = (
            Subject.random("one step of a small random model", COUNTED),
            _main_precision(session.flags),
        )
        packed, ids = self.pack(subject.weights, precision, session.device), subject.ids[:1]
        rows: list[Row] = []
        launched: list[list[str | int]] = []
        for rung in self._rungs(session.flags):
            with _reported(Row(rung.name, rung.idea), rows) as row:
                engine = rung.run(packed)
                engine.start(ids, Sampling())
                with simulator.counting() as counts:
                    engine.step()
                verdict = trials.compare_logits(engine.step_logits, self.reference(packed, ids), precision)
                row.error, row.bound = verdict.error, verdict.bound
                row.counts = {name: getattr(counts, name) for name in COUNTS}
                row.worst_lines = [asdict(line) for line in counts.worst_lines(WORST_LINES)]
                with planning() as launches:
                    engine.step()
                launched.append([rung.name, len(launches)])
        yield Table("decode", f"{precision}, {subject.label}", rows, kind="counted")
        note = 'Every rung reads the same weights: it is launches that fusion saves. For real text, add --prompt "...".'
        yield Finding(f"Kernels in a step of {COUNTED.layers} blocks", ["rung", "launches"], launched, note)

    def _precompile(self, rungs: Sequence[Rung], models: Sequence[Any], prompt: int) -> None:
        precompile(partial(_launch_everything, rung, packed, prompt) for packed in models for rung in rungs)

    def _verify(
        self, row: Row, rung: Rung, packed: Any, precision: str, ids: list[int], prompt: int, count: int
    ) -> tuple[trials.Inspectable, Callable[[], list[int]]]:
        """Raises Mismatch unless the rung is right. Gives its engine, and the generation that was verified."""
        engine = rung.run(packed)
        generate = partial(Model(engine).generate_ids, ids[:prompt], max_tokens=count, temperature=0)
        generate()  # the first run records any graphs, and the later ones replay them
        tokens = generate()
        expected = self.reference(packed, ids[:prompt] + tokens[:-1])[prompt - 1 :]
        trials.check_greedy(tokens, expected, trials.bound_for(precision))
        expected = self.reference(packed, ids)[prompt - 1 :]
        verdict = trials.compare_logits(trials.decode_logits(engine, ids, prompt), expected, precision)
        row.error, row.bound = verdict.error, verdict.bound
        return engine, generate

    # ---- The real model: on a GPU

    def speed(self, session: Session) -> Iterator[Table]:
        if not _is_timed(session):
            return
        flags, subject = session.flags, _subject(session.flags.model, self.check_sizes)
        precision, rungs = _main_precision(flags), self._rungs(flags)
        packed = self.pack(subject.weights, precision, session.device)
        self._precompile(rungs, [packed], PROMPT)
        rows: list[Row] = []
        entries = []
        for rung in rungs:
            with _reported(Row(rung.name, rung.idea), rows) as row:
                _, generate = self._verify(row, rung, packed, precision, subject.ids[:48], PROMPT, NEW_TOKENS)
                entries.append((row, generate))
        for row, generate in _verified_peers(subject, precision, session):
            rows.append(row)
            entries += [(row, generate)] if generate else []
        for (row, _), timing in zip(entries, trials.race([generate for _, generate in entries])):
            row.microseconds, row.spread = timing.microseconds / NEW_TOKENS, timing.spread
            row.rate = 1e6 / row.microseconds
        case = f"{subject.label}, {precision}, {PROMPT} tokens in and {NEW_TOKENS} out, greedy; wall clock a token"
        yield Table("decode", case + (" (peers in fp16)" if precision == "int8" else ""), rows, "tokens/s")

    def precisions(self, session: Session) -> Iterator[Finding]:
        if not _is_timed(session) or session.flags.rung:
            return
        subject = _subject(session.flags.model, self.check_sizes)
        bandwidth = measure_ceilings(session.device).read_gb_s
        long_prompt = min(LONG_PROMPT, len(subject.ids) - 1)
        rows = [
            self._speeds(subject, name, session.device, long_prompt, bandwidth)
            for name in _precisions(session.flags)
        ]
        columns = ["precision", "tokens/s", "with top-p 0.95", "weights", "KV cache", "bandwidth used"]
        columns += [f"first token of {PROMPT}", f"of {long_prompt}"]
        note = f"Bandwidth is the matrices' bytes a token, as a share of the {bandwidth:.0f} GB/s measured for a plain read."
        yield Finding(f"The {self.rungs[-1].name} rung in each precision: {subject.label}", columns, rows, note)

    def _speeds(
        self, subject: Subject, precision: str, device: torch.device, long_prompt: int, bandwidth: float
    ) -> list[str | float]:
        rung, ids = self.rungs[-1], subject.ids
        packed = self.pack(subject.weights, precision, device)
        self._precompile([rung], [packed], PROMPT)
        engine, greedy = self._verify(Row(rung.name), rung, packed, precision, ids[:48], PROMPT, NEW_TOKENS)
        generate = Model(engine).generate_ids
        sampled = partial(generate, ids[:PROMPT], max_tokens=NEW_TOKENS, top_p=0.95, seed=0)
        short, long = (partial(generate, ids[:n], max_tokens=1, temperature=0) for n in (PROMPT, long_prompt))
        sampled()
        long()
        expected = self.reference(packed, ids[:long_prompt])[-1:]
        trials.compare_logits(trials.decode_logits(engine, ids[:long_prompt], long_prompt), expected, precision)

        times = [timing.microseconds for timing in trials.race([greedy, sampled, short, long])]
        rates = [1e6 * NEW_TOKENS / microseconds for microseconds in times[:2]]
        weights = sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(packed)}.values())
        cache = subject.weights.config.cache_elements * PRECISIONS[precision].itemsize
        share = f"{engine.bytes_a_token * rates[0] / (1e9 * bandwidth):.0%}"
        return [precision, *rates, format_bytes(weights), format_bytes(cache), share, *map(format_time, times[2:])]

    def accuracy(self, session: Session) -> Iterator[Finding]:
        if not _is_timed(session) or session.flags.rung:
            return
        subject, device = _subject(session.flags.model, self.check_sizes), session.device
        if subject.checkpoint is None:
            raise Unsupported("it needs real weights")
        ids, installed = subject.ids, gpt2_peers.has_transformers()
        expected = _library_logits(subject, device, torch.float32)(ids)
        results, faults = {}, []
        for precision in _precisions(session.flags):
            engine = self.rungs[-1].run(self.pack(subject.weights, precision, device))
            tokens = Model(engine).generate_ids(ids[:PROMPT], max_tokens=NEW_TOKENS, temperature=0)
            prefill = accuracy.mean_kl(expected, engine.logits(ids))
            logits = trials.decode_logits(engine, ids)
            results[precision] = (
                prefill,
                accuracy.mean_kl(expected, logits),
                accuracy.perplexity(logits, ids),
                tokens,
            )
            del engine, logits

        rows: list[list[str | float]] = []
        in_fp32 = _library_logits(subject, device, torch.float32)
        for precision, (prefill, decode, perplexity, tokens) in results.items():
            best = in_fp32(ids[:PROMPT] + tokens[:-1])[PROMPT - 1 :].argmax(1).tolist()
            same = next((i for i in range(NEW_TOKENS) if tokens[i] != best[i]), NEW_TOKENS)
            theirs = None
            if precision in ("fp16", "bf16"):
                theirs = accuracy.mean_kl(expected, _library_logits(subject, device, PRECISIONS[precision])(ids))
            limit = INT8_KL if precision == "int8" and session.flags.model is None else theirs
            if limit is not None and not (prefill <= limit and decode <= limit):
                faults.append(f"in {precision}, KL is {prefill:.1e} and {decode:.1e}, above {limit:.1e}")
            if precision == "fp32" and same < NEW_TOKENS:
                faults.append(f"in fp32, greedy token {same} differs")
            rows.append([precision, prefill, decode, theirs or "", f"{perplexity:.2f}", f"{same} of {NEW_TOKENS}"])
        library = "transformers" if installed else "plain torch"
        columns = [
            "precision",
            "KL, prefill",
            "KL, decode",
            f"KL of {library}",
            "perplexity",
            "same greedy tokens",
        ]
        note = f"Its own perplexity is {accuracy.perplexity(expected, ids):.2f}. Greedy tokens count up to the first that differs."
        yield Finding(f"Against {library} in fp32, over {len(ids)} tokens of prose", columns, rows, note)
        if faults:
            raise Mismatch("; ".join(faults))


def _is_timed(session: Session) -> bool:
    return not session.simulated and not session.flags.check


def _precisions(flags: argparse.Namespace) -> list[str]:
    if flags.precision is None:
        return [flags.dtype] if flags.dtype else list(PRECISIONS)
    check_precision(flags.precision)
    if flags.dtype not in (None, flags.precision):
        raise ValueError(f"--dtype {flags.dtype} and --precision {flags.precision} disagree: leave one out")
    return [flags.precision]


def _main_precision(flags: argparse.Namespace) -> str:
    chosen = _precisions(flags)
    return chosen[0] if len(chosen) == 1 else "fp16"


@functools.lru_cache(maxsize=1)
def _subject(name: str | None, check_sizes: Callable[[gpt2.Config], None]) -> Subject:
    try:
        checkpoint = Checkpoint(demo.DEFAULT_MODEL if name is None else name)
        config = gpt2.read_config(checkpoint)
        check_sizes(config)
        if config.context < PROMPT + NEW_TOKENS:
            raise ValueError(
                f"timing needs a context of {PROMPT + NEW_TOKENS} tokens, not {config.context}: use --prompt"
            )
        weights = gpt2.read_weights(checkpoint)
        ids = accuracy.prose_ids(Tokenizer(checkpoint), min(ACCURACY_TOKENS, config.context))
    except HubUnreachable as error:
        if name is not None:
            raise
        print(f"{error}.\nTiming random weights of GPT-2's shape instead.", file=sys.stderr)
        return Subject.random("RANDOM WEIGHTS of GPT-2's shape", gpt2.Config())
    if max(ids) >= config.vocabulary:
        raise ValueError(
            f"the tokenizer of {checkpoint.name!r} gives ids beyond its vocab_size, {config.vocabulary}"
        )
    return Subject(checkpoint.name, weights, ids, checkpoint)


def _launch_everything(rung: Rung, packed: Any, prompt: int) -> None:
    engine = rung.run(packed)
    engine.start([0] * prompt, Sampling())
    engine.step()


@contextmanager
def _reported(row: Row, rows: list[Row]) -> Iterator[Row]:
    """Adds the row, and writes in it why the work inside stopped, if it did."""
    rows.append(row)
    try:
        yield row
    except Unsupported as reason:
        row.status, row.reason = "skipped", str(reason)
    except (Mismatch, CompileError, simulator.KernelFault) as fault:
        row.status, row.reason = "failed", str(fault)


def _library_logits(subject: Subject, device: torch.device, dtype: torch.dtype) -> Callable[[list[int]], Tensor]:
    """The forward pass of transformers or, where that is not installed, of plain torch."""
    if not gpt2_peers.has_transformers():
        return partial(gpt2.forward, subject.weights.to(device, dtype))
    model = gpt2_peers.load_transformers(subject.weights, subject.checkpoint, device, dtype)
    return lambda ids: model(torch.tensor([ids], device=device)).logits[0]


def _verified_peers(
    subject: Subject, precision: str, session: Session
) -> Iterator[tuple[Row, gpt2_peers.Generate | None]]:
    device, dtype, prompt = session.device, PRECISIONS[precision], subject.ids[:PROMPT]
    weights = subject.weights.to(device, dtype)

    def transformers() -> gpt2_peers.Generate:
        model = gpt2_peers.load_transformers(subject.weights, subject.checkpoint, device, dtype)
        return gpt2_peers.transformers_generate(model, prompt, NEW_TOKENS)

    in_a_graph = partial(gpt2_peers.torch_in_a_graph, weights, prompt, NEW_TOKENS)
    peers = {"transformers.generate": transformers, "torch ops in a graph": in_a_graph}
    if session.flags.compile or session.flags.full:
        peers["torch.compile in a graph"] = partial(in_a_graph, compiled=True)
    for name, prepare in peers.items():
        try:
            generate = prepare()
            tokens = generate()
            expected = gpt2.forward(subject.weights.to(device, torch.float32), prompt + tokens[:-1])
            trials.check_greedy(tokens, expected[PROMPT - 1 :], PEER_SLACK * trials.bound_for(precision))
        except Exception as error:  # a library may be missing, or refuse a dtype or a card in any way it likes
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            yield Row(name, role="peer", status="skipped", reason=reason), None
        else:
            yield Row(name, role="peer"), generate
