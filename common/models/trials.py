"""Verifies an engine against its reference, and times generation by the wall clock."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ..bench.results import Row, Table
from ..bench.timing import Timing
from ..bench.verify import BOUNDS, Mismatch, Verdict, compare
from .generation import Engine, Sampling
from .loading import PRECISIONS

# BOUNDS allows for the roundings of one kernel. A model has some fifty in a row, and independent errors grow as
# the square root of their number.
DEPTH_FACTOR = 8.0
ROUNDS, SLOW_ROUNDS, SLOW_SECONDS = 9, 2, 0.15


class Inspectable(Engine, Protocol):
    """An engine whose steps can be watched and overruled."""

    step_logits: Tensor  # [1, vocabulary], of the last step; they may all be off by one constant
    bytes_a_token: int

    def place(self, token: int, position: int) -> None:
        """Makes `token` the last of the sequence, at `position`."""


def bound_for(precision: str) -> float:
    return DEPTH_FACTOR * BOUNDS[PRECISIONS[precision]]


def decode_logits(engine: Inspectable, ids: Sequence[int], prompt: int = 1) -> Tensor:
    """The step's logits after each of ids[prompt - 1 :]. Whatever a step draws, the next is fed the next id."""
    out = torch.empty((len(ids) - prompt + 1, engine.vocabulary), device=engine.device)
    engine.start(ids[:prompt], Sampling())
    for row, position in enumerate(range(prompt - 1, len(ids))):
        if row:
            engine.place(ids[position], position)
        engine.step()
        out[row] = engine.step_logits[0]
    return out


def compare_logits(logits: Tensor, expected: Tensor, precision: str) -> Verdict:
    """Rows are centred first: what they have in common means nothing, and is large enough to hide the rest."""
    return compare(_centred(logits), _centred(expected), bound_for(precision))


def check_greedy(tokens: Sequence[int], expected: Tensor, bound: float) -> None:
    """Each token must be the best of its row of `expected`, or as close to it as the bound on logits allows."""
    if len(tokens) != len(expected):
        raise Mismatch(f"it made {len(tokens)} tokens, not {len(expected)}")
    rows = _centred(expected)
    chosen = rows[range(len(tokens)), list(tokens)]
    shortfall = (rows.amax(1) - chosen) / rows.std(1)
    if not bool((shortfall <= 2 * bound).all()):
        at = int(shortfall.argmax())
        raise Mismatch(f"new token {at} is {tokens[at]}, and the reference's is {int(rows[at].argmax())}")


def race(calls: Sequence[Callable[[], object]], laps: int | None = None) -> list[Timing]:
    """The wall clock of each call, which must be warmed up. They take turns: `laps`, or fewer for slow ones."""
    samples: list[list[float]] = [[] for _ in calls]
    for lap in range(laps or ROUNDS):
        for call, microseconds in zip(calls, samples):
            if lap < (laps or SLOW_ROUNDS) or min(microseconds) < 1e6 * SLOW_SECONDS:
                torch.cuda.synchronize()
                start = time.perf_counter()
                call()
                torch.cuda.synchronize()
                microseconds.append(1e6 * (time.perf_counter() - start))
    return list(map(Timing.of, samples))


def time_rows(entries: Sequence[tuple[Row, Callable[[], object]]], tokens: int, laps: int | None = None) -> None:
    """Races generations of so many tokens, and writes each one's time a token into its row."""
    for (row, _), timing in zip(entries, race([generate for _, generate in entries], laps)):
        row.microseconds, row.spread = timing.microseconds / tokens, timing.spread
        row.rate = 1e6 / row.microseconds


def count_work(table: Table, engine: Inspectable, precision: str) -> None:
    """For the roofline: with a short context, a step is one multiply-add for each floating-point weight."""
    if not precision.startswith("int"):
        size = PRECISIONS[precision].itemsize
        table.least_bytes, table.operations = engine.bytes_a_token, 2 * engine.bytes_a_token / size
        table.operand_bits = 8 * size


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True)
