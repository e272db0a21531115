"""Takes one case of one ladder through verification, and then through the clock or the simulator's counters."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from .. import simulator
from ..compiler import CompileError
from .ladder import Case, Ladder, Peer, Rung, Unsupported, Work
from .results import COUNTS, Row, Table
from .timing import Call, Race, bytes_in, extra_memory, input_sets_needed, tensors_in
from .verify import Judge, Mismatch, run_guarded

# A peer is verified to show that it does the same work, not to grade its rounding, which is often coarser.
PEER_SLACK = 8.0
MAX_INPUT_SETS = 2048
WORST_LINES = 4


def calls_of(ladder: Ladder, rungs: Sequence[Rung], cases: Sequence[Case], device: torch.device) -> Iterator[Call]:
    """Each rung on each case, with one case's inputs in memory at a time."""
    for case in cases:
        inputs = ladder.draw(case, device)
        yield from (partial(rung.run, *inputs) for rung in rungs)


def check(ladder: Ladder, rungs: Sequence[Rung], case: Case, device: torch.device) -> Table:
    inputs = ladder.draw(case, device)
    judge = ladder.verifier(*inputs)
    return Table(ladder.name, repr(case), [_verified(rung, inputs, judge) for rung in rungs], kind="checked")


def count(ladder: Ladder, rungs: Sequence[Rung], case: Case) -> Table:
    inputs = ladder.draw(case, torch.device("cpu"))
    judge = ladder.verifier(*inputs)
    rows = []
    for rung in rungs:
        with simulator.counting() as counts:
            row = _verified(rung, inputs, judge)
        if row.status == "ok":
            row.counts = {name: getattr(counts, name) for name in COUNTS}
            row.worst_lines = [asdict(line) for line in counts.worst_lines(WORST_LINES)]
        rows.append(row)
    return Table(ladder.name, repr(case), rows, kind="counted")


def time(ladder: Ladder, rungs: Sequence[Rung], peers: Sequence[Peer], case: Case, device: torch.device) -> Table:
    inputs = ladder.draw(case, device)
    needed = input_sets_needed(bytes_in(inputs), device)
    sets = [inputs, *(ladder.draw(case, device, seed) for seed in range(1, min(needed, MAX_INPUT_SETS)))]
    judge = ladder.verifier(*inputs)
    entries: list[tuple[Row, list[Call]]] = [
        (_verified(rung, inputs, judge), [partial(rung.run, *one) for one in sets]) for rung in rungs
    ]
    entries += [_verified_peer(peer, sets, judge) for peer in peers]
    del judge  # the reference is large
    torch.cuda.empty_cache()

    race, racing = Race(), []
    for row, calls in entries:
        if row.status == "ok":
            row.extra_bytes = extra_memory(calls[0])
            race.enter(calls)
            racing.append(row)
    work = ladder.work(*inputs)
    for row, timing in zip(racing, race.run()):
        row.microseconds, row.spread, row.rate = (
            timing.microseconds,
            timing.spread,
            work.rate(timing.microseconds),
        )
    label = repr(case) + (" (so small that the inputs stay in L2)" if needed > MAX_INPUT_SETS else "")
    table = Table(ladder.name, label, [row for row, _ in entries], work.unit)
    if best := table.fastest("rung"):
        out = next(rung for rung in rungs if rung.name == best.name).run(*inputs)
        table.operations, table.least_bytes = least_work(work, inputs, out)
        table.operand_bits = 8 * min(tensor.element_size() for tensor in tensors_in(inputs))
    return table


def least_work(work: Work, inputs: tuple[Any, ...], out: Any) -> tuple[float | None, float]:
    """Operations and bytes. Where the work is not given in bytes, each input and output is moved once."""
    if work.unit == "GB/s":
        return work.operations, work.amount
    return work.amount, sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors_in((inputs, out))}.values())


def _verified(rung: Rung, inputs: tuple[Any, ...], judge: Judge) -> Row:
    try:
        verdict = judge(run_guarded(rung.run, *inputs), 1.0)
    except Unsupported as reason:
        return Row(rung.name, rung.idea, status="skipped", reason=str(reason))
    except torch.OutOfMemoryError:
        return Row(rung.name, rung.idea, status="skipped", reason="out of GPU memory")
    except (Mismatch, CompileError, simulator.KernelFault) as fault:
        return Row(rung.name, rung.idea, status="failed", reason=str(fault))
    return Row(rung.name, rung.idea, error=verdict.error, bound=verdict.bound)


def _verified_peer(peer: Peer, sets: list[tuple[Any, ...]], judge: Judge) -> tuple[Row, list[Call]]:
    row = Row(peer.name, role="peer" if peer.same_result else "yardstick")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            calls = [peer.prepare(*inputs) for inputs in sets]
            out = calls[0]()
        if peer.same_result:
            row.error = judge(out, PEER_SLACK).error
    except Exception as error:  # a library may refuse a shape, a dtype or a card in any way it likes
        row.status, row.reason = "skipped", (str(error).strip() or type(error).__name__).splitlines()[0]
        return row, []
    return row, calls
