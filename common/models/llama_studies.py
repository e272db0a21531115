"""Recipe 14's further study: the shapes of models whose weights are too large to fetch, filled at random."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..bench import Finding, Mismatch, Row, Session, Table
from ..bench.ceilings import measure_ceilings
from ..bench.display import format_bytes
from . import demo, llama, llama_peers, trials
from .families import LLAMA, Family
from .generation import Sampling
from .loading import PRECISIONS, making_room
from .rungs import reported
from .studies import ModelRecipe
from .subject import NEW_TOKENS, PROMPT, Subject, verified_peer

LONG_CONTEXT = 8192
FORCED_STEPS = 8  # whose logits are verified
SMALL = "Llama-3.2-1B", llama.LLAMA_3_2_1B, NEW_TOKENS
LARGE = "Llama-3-8B", llama.LLAMA_3_8B, NEW_TOKENS // 4
LAPS = 3  # of the race: a generation is long enough to be its own average


@dataclass(frozen=True)
class LlamaRecipe(ModelRecipe):
    """Its reference takes two more arguments: how many of the last rows to give, and its dtype."""

    reference: Callable[..., Tensor]
    family: Family = LLAMA
    short_context: int = 1  # up to this many keys, all rungs launch the same kernels

    def _expect(self, packed: Any, ids: Sequence[int], last: int) -> Tensor:
        """In float64, torch would store every score of a long context, and take most of the run to do it."""
        return self.reference(packed, ids, last, torch.float32 if len(ids) >= LONG_CONTEXT else torch.float64)

    def checks(self, session: Session) -> Iterator[Table]:
        """Also across the end of a short context. Without --check, the simulator leaves that to the counts."""
        flags, config, prompt = session.flags, self.family.checked, self.short_context
        rungs, precisions = self._rungs(flags), demo.precisions(flags)
        yield self._check(session, config, 5, rungs[:1] if session.simulated else rungs, precisions)
        if flags.check or not session.simulated:
            precisions = [demo.main_precision(flags)] if session.simulated else precisions
            yield self._check(session, replace(config, context=prompt + 2), prompt, rungs, precisions)

    def speed(self, session: Session) -> Iterator[Any]:
        """The checkpoint; or, with --compile or --full and no --model, the larger shapes."""
        flags = session.flags
        if flags.model is not None or not (flags.compile or flags.full):
            yield from super().speed(session)
        elif demo.is_timed(session):
            yield from self.shape(session, *SMALL, [PROMPT, LONG_CONTEXT] if flags.full else [PROMPT])
            if flags.full:
                yield from self.shape(session, *LARGE, [PROMPT])

    def shape(
        self, session: Session, name: str, config: llama.Config, count: int, prompts: Sequence[int]
    ) -> Iterator[Table | Finding]:
        device, chosen = session.device, demo.precisions(session.flags)
        precision, *others = chosen if len(chosen) == 1 else ("bf16", "int8", "int4")
        config = replace(config, context=max(prompts) + count)
        label, dtype = f"RANDOM WEIGHTS of {name}'s shape", PRECISIONS[precision]
        self._precompile(session, config, prompts, [precision, *others])
        with making_room(2 * config.parameters, config.cache_elements, precision, device):
            subject = Subject.random(label, config, self.family, device=device, dtype=dtype)
            packed = self.pack(subject.weights, precision, device)
        for prompt in prompts:
            yield self._against_peers(session, subject, packed, precision, prompt, count)
        if not session.flags.rung:
            bandwidth = measure_ceilings(device).read_gb_s
            rows = [self._rate(subject, packed, precision, count, bandwidth)]
            for other in others:
                del packed
                packed = self.pack(subject.weights, other, device)
                rows.append(self._rate(subject, packed, other, count, bandwidth))
            columns = ["precision", "tokens/s", "us a token", "matrices", "bandwidth used"]
            note = f"Bandwidth used: the matrices' bytes a second, over a plain read's {bandwidth:.0f} GB/s."
            yield Finding(f"The best rung in each precision: {label}", columns, rows, note)

    def _against_peers(
        self, session: Session, subject: Subject, packed: Any, precision: str, prompt: int, count: int
    ) -> Table:
        ids, is_long = subject.ids[:prompt], prompt > PROMPT
        rows: list[Row] = []
        entries: list[tuple[Row, Callable[[], list[int]]]] = []
        for rung in self._rungs(session.flags):
            with reported(Row(rung.name, rung.idea), rows) as row:
                forced = subject.ids[: prompt + FORCED_STEPS]
                engine, generate = self._verify(row, rung, packed, precision, forced, prompt, count)
                entries.append((row, _decoding(engine, ids, generate()) if is_long else generate))

        def expect(new: list[int]) -> Tensor:
            return llama.forward(subject.weights, ids + new, torch.float32, count)

        for name, compiled in (("torch ops in a graph", False), ("torch.compile in a graph", True)):
            prepare = partial(llama_peers.torch_in_a_graph, subject.weights, ids, count, compiled, is_long)
            row, peer = verified_peer(name, prepare, expect, precision)
            rows.append(row)
            if peer:
                entries.append((row, peer))
        trials.time_rows(entries, count, LAPS)
        work = f"after {prompt} in the cache" if is_long else f"after a prompt of {prompt}"
        case = f"{subject.label}, {precision}, {count} tokens {work}, greedy; wall clock a token"
        case += " (peers in fp16)" if precision.startswith("int") else ""
        table = Table("decode", case, rows, "tokens/s")
        if table.fastest("rung") and not is_long:
            trials.count_work(table, engine, precision)
        return table

    def _rate(
        self, subject: Subject, packed: Any, precision: str, count: int, bandwidth: float
    ) -> list[str | float]:
        row, forced = Row(precision), subject.ids[: PROMPT + FORCED_STEPS]
        engine, generate = self._verify(row, self._best(packed), packed, precision, forced, PROMPT, count)
        microseconds = trials.race([generate], LAPS)[0].microseconds / count
        share = f"{engine.bytes_a_token / microseconds / (1e3 * bandwidth):.0%}"
        return [precision, 1e6 / microseconds, microseconds, format_bytes(engine.bytes_a_token), share]


def _decoding(engine: trials.Inspectable, prompt: list[int], verified: list[int]) -> Callable[[], list[int]]:
    """A generation without its prefill, which would otherwise be much of the time."""
    engine.start(prompt, Sampling())

    def generate() -> list[int]:
        engine.place(prompt[-1], len(prompt) - 1)
        for _ in verified:
            engine.step()
        return engine.ids[len(prompt) : len(prompt) + len(verified)].tolist()

    if generate() != verified:
        raise Mismatch("the same prompt gave other tokens the second time")
    return generate
