"""What recipe 19 does when it is run: holds the sharded model to the whole one, and counts what the ranks send."""

import argparse
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..bench import Finding, Mismatch, Recipe, Row, Session, Study, Table
from ..kernel import planning, precompile
from ..workload import admit
from . import accuracy, demo, llama, loading, trials, writing
from .checkpoint import Checkpoint, HubUnreachable
from .families import LLAMA
from .generation import Sampling
from .ranks import Ranks
from .rungs import write_sources
from .tokenizer import Tokenizer

DEFAULT_RANKS = 3  # SmolLM2-135M has 9 query heads
TINY_IDS, REAL_IDS, STEPS = 6, 32, 3  # tokens that are checked, the last few of them through the decode step
COLUMNS = ["rank", "query heads", "KV heads", "MLP units", "vocabulary", "weights, bytes", "cache a token, bytes"]


class Subject(NamedTuple):
    label: str
    config: llama.Config
    read: Callable[[llama.Cut], llama.Weights]
    whole: Callable[[], llama.Weights]  # for the reference
    ids: list[int]


@dataclass(frozen=True)
class ParallelRecipe:
    build: Callable[..., Any]  # build(config, read, precision, ranks) -> this rank's engine
    from_pretrained: Callable[..., Any]

    def recipe(self) -> Recipe:
        return Recipe([], [Study("sharding", self.study)], _add_flags, self.begin)

    def begin(self, session: Session) -> bool:
        """Refuses bad flags before any work. True if they ask for text or source, which is then written."""
        flags = session.flags
        if not dist.is_initialized():
            raise ValueError("this recipe runs on several ranks: start it as a script, plainly or with torchrun")
        if unused := demo.given(flags, ("rung", "shape")):
            raise ValueError(f"{unused[0]}: this recipe has no rungs or shapes; it takes --ranks and --model")
        precision = demo.main_precision(flags)
        if flags.trace and dist.get_rank():
            flags.trace = flags.trace.with_stem(f"{flags.trace.stem}.rank{dist.get_rank()}")
        if demo.wants_text(session):
            load = partial(self.from_pretrained, precision=precision, device=session.device)
            writing.write_text(session, load, LLAMA)
            return True
        if precision in loading.WEIGHT_BITS:
            raise ValueError(f"--precision {precision} is for --prompt: the checks need floating-point weights")
        if flags.emit_cuda:
            self._emit_cuda(flags.emit_cuda, precision, Ranks(session.device))
        if dist.get_rank():
            flags.json = None
        return bool(flags.emit_cuda)

    def study(self, session: Session) -> Iterator[Table | Finding]:
        """The real model on a GPU, a tiny one with --check or on the simulator, or else that of --model."""
        flags, ranks = session.flags, Ranks(session.device)
        is_tiny = flags.model is None and not demo.is_timed(session)
        subject = _tiny(ranks) if is_tiny else _real(flags.model, session.device)
        precision = flags.precision or flags.dtype or ("fp32" if is_tiny else "fp16")
        admit("the check", session.device, multiply_adds=2 * len(subject.ids) * subject.config.parameters)
        engine = self.build(subject.config, subject.read, precision, ranks)
        precompile([partial(_logits, engine, subject.ids)])
        ranks.collect(None)  # NCCL would not wait long for a rank that is still loading
        results = _logits(engine, subject.ids)
        traffic = _traffic(engine, subject.ids[:-STEPS], ranks)
        shares = ranks.collect(_share(engine, ranks))
        if ranks.rank == 0:
            case = f"{subject.label}, {precision}, {_describe(ranks)}: logits against the whole model's"
            yield Table("sharding", case, _verified(results, subject, precision, session.device), kind="checked")
            yield Finding("What each rank holds", COLUMNS, shares, "Only the reference reads the whole model.")
            yield traffic

    def _emit_cuda(self, folder: Path, precision: str, ranks: Ranks) -> None:
        subject = _tiny(ranks)
        with planning() as launches:
            _logits(self.build(subject.config, subject.read, precision, ranks), subject.ids)
        if ranks.rank == 0:
            write_sources(folder, "rank0", launches, subject.config)


def _add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, metavar="N", help=f"local ranks to start (default: {DEFAULT_RANKS})")
    demo.add_flags(parser, LLAMA)


def _tiny(ranks: Ranks) -> Subject:
    """Beyond two ranks its KV heads are replicated, and its vocabulary seldom divides."""
    config = replace(LLAMA.checked, heads=2 * ranks.count, hidden=96 * ranks.count)
    return _random("a tiny random model", config, TINY_IDS, ranks.device)


def _random(label: str, config: llama.Config, tokens: int, device: torch.device) -> Subject:
    """Every rank draws the same weights."""
    weights = partial(llama.random_weights, config, device)
    return Subject(label, config, lambda cut: llama.cut_weights(weights(), cut), weights, _ids(config, tokens))


def _real(name: str | None, device: torch.device) -> Subject:
    tokens = REAL_IDS if device.type == "cuda" else TINY_IDS
    try:
        checkpoint = Checkpoint(LLAMA.default if name is None else name)
        config = llama.read_config(checkpoint)
        config = replace(config, context=loading.choose_context(None, config.context))
        if config.context <= tokens:
            raise ValueError(
                f"the check needs a context above {tokens} tokens, not {config.context}: use --prompt"
            )
        _ = llama.HEAD in checkpoint  # fetches the weights, while a failure can still be met
        ids = accuracy.prose_ids(Tokenizer(checkpoint), tokens) if name is None else _ids(config, tokens)
    except HubUnreachable as error:
        if name is not None:
            raise
        print(f"{error}.\nUsing random weights of {LLAMA.name}'s shape instead.", file=sys.stderr)
        return _random(f"RANDOM WEIGHTS of {LLAMA.name}'s shape", llama.Config(), tokens, device)
    read = partial(llama.read_weights, checkpoint, config)
    return Subject(checkpoint.name, config, read, read, ids)


def _ids(config: llama.Config, count: int) -> list[int]:
    """From the first id of the vocabulary to the last, so that they fall to different ranks."""
    return [i * (config.vocabulary - 1) // (count - 1) for i in range(count)]


def _logits(engine: Any, ids: list[int]) -> tuple[Tensor, Tensor]:
    return engine.logits(ids), trials.decode_logits(engine, ids, len(ids) - STEPS + 1)


def _verified(results: tuple[Tensor, Tensor], subject: Subject, precision: str, device: torch.device) -> list[Row]:
    weights = subject.whole().to(device, loading.PRECISIONS[precision])
    expected = llama.forward(weights, subject.ids, torch.float64)
    rows = [Row("prefill", "all tokens at once"), Row("decode", "a token a step, from each rank's cache")]
    for row, logits in zip(rows, results):
        try:
            verdict = trials.compare_logits(logits, expected[-len(logits) :], precision)
            row.error, row.bound = verdict.error, verdict.bound
        except Mismatch as fault:
            row.status, row.reason = "failed", str(fault)
    return rows


def _share(engine: Any, ranks: Ranks) -> list[str | int]:
    def span(indices: range) -> str:
        return f"{indices[0]} to {indices[-1]}"

    shard, cache = engine.shard, engine.cache.nbytes // engine.context
    spans = span(shard.heads), ", ".join(map(str, shard.kv_heads)), span(shard.hidden), span(shard.vocabulary)
    return [ranks.rank, *spans, engine.bytes_a_token, cache]


def _traffic(engine: Any, prompt: list[int], ranks: Ranks) -> Finding:
    rows: list[list[str | int]] = []
    for name, tokens, work in (
        ("prefill", len(prompt), partial(engine.start, [*prompt, 0], Sampling())),
        ("decode", 1, engine.step),
    ):
        ranks.exchanges = ranks.bytes_exchanged = 0
        work()
        rows.append([name, ranks.exchanges, ranks.bytes_exchanged // tokens])
    return Finding(
        "What the ranks exchange: counts, not speeds",
        ["pass", "collectives", "bytes a token"],
        rows,
        "Bytes are the sizes of the tensors that are summed or gathered. On a ring of p ranks, each sends\n"
        "2 (p - 1) / p of a sum and (p - 1) / p of a gather. Speed over several GPUs is not measured.",
    )


def _describe(ranks: Ranks) -> str:
    where = {0: "the simulator", 1: "one GPU"}.get(ranks.gpus, f"{ranks.gpus} GPUs")
    return f"{ranks.count} rank{'s' * (ranks.count > 1)} on {where} over {ranks.backend}"
