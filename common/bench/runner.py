"""Runs one recipe from the command line."""

import argparse
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import torch
from rich.console import Console

from .. import simulator
from ..cards import simulating
from ..compiler import CompileError
from ..diagnosis import UnusableGpuWarning, unusable_gpu
from ..failures import explained
from ..kernel import planning, precompile
from ..workload import IDLE_GPU
from . import display, measure, record
from .flags import adjust, device_for, make_parser, select
from .ladder import Case, Ladder, Recipe, Rung, Session, Study, Unsupported
from .results import RecipeResult, Table
from .verify import Mismatch


def main(recipe: Recipe) -> NoReturn:
    """Exits with 0 if every rung that ran is right, 1 if one is not, and 2 if the run could not be made."""
    script = sys.modules["__main__"]
    sys.exit(run(recipe, Path(script.__file__ or "").resolve(), script.__doc__ or "", sys.argv[1:]))


def run(recipe: Recipe, path: Path, doc: str, arguments: Sequence[str]) -> int:
    title = doc.partition("\n")[0]
    flags = make_parser(recipe, title).parse_args(arguments)

    def command() -> int:
        with session_for(flags) as session, _refusing_empty_sizes(flags):
            return _run(recipe, path, title, session, display.make_console())

    return explained(command)


@contextmanager
def session_for(flags: argparse.Namespace) -> Iterator[Session]:
    with simulating(flags.arch), torch.no_grad():
        warnings.filterwarnings("ignore", category=UnusableGpuWarning)  # `describe` says it
        warnings.filterwarnings("ignore", re.escape(IDLE_GPU))  # --simulate asked for it
        yield Session(device_for(flags), flags)


@contextmanager
def _refusing_empty_sizes(flags: argparse.Namespace) -> Iterator[None]:
    """The kernels take a size of 0, but a reference may have no maximum then, and a timing no bytes."""
    try:
        yield
    except (IndexError, ZeroDivisionError):
        if empty := [name for name, size in (flags.shape or {}).items() if size == 0 and size is not False]:
            raise ValueError(f"--shape: with {empty[0]}=0 there is nothing to measure") from None
        raise


def describe(session: Session) -> str:
    card = session.card
    if not session.simulated:
        return f"Running on {card.name} (sm_{card.arch})."
    how = f"Simulating the {card.name} (sm_{card.arch}) on the CPU: real kernels, small shapes, no timing."
    if reason := unusable_gpu():
        return f"{reason}\n{how}"
    return how if torch.cuda.is_available() else f"No GPU was found. {how}"


def _run(recipe: Recipe, path: Path, title: str, session: Session, console: Console) -> int:
    flags = session.flags
    selected = select(recipe, flags)
    if flags.emit_cuda and selected:
        return _emit_cuda(selected, session, console)
    if recipe.demo and recipe.demo(session):
        return 0
    console.print(title, style="bold")
    console.print(describe(session), soft_wrap=True)
    result = RecipeResult()
    precompile(
        call
        for ladder, rungs in selected
        for cases in _cases(ladder, session)
        for call in measure.calls_of(ladder, rungs, cases, session.device)
    )
    for ladder, rungs in selected:
        _climb(ladder, rungs, session, console, result)
    if not (selected and (flags.rung or flags.shape)):
        for study in recipe.studies:
            _study(study, session, console, result)
    if flags.json:
        whole = flags.full and not (flags.check or flags.rung or flags.shape or flags.dtype)
        record.write_results(flags.json, {path.stem: record.make_entry(path, result, session.device, whole)})
    return 1 if result.failures() else 0


def _cases(ladder: Ladder, session: Session) -> tuple[list[Case], list[Case]]:
    """Those that are only verified, and those that are also timed or counted."""
    flags = session.flags
    measured = ladder.counted if session.simulated else ladder.full if flags.full else ladder.timed
    return (
        adjust(ladder.checks, flags) if flags.check or not flags.shape else [],
        [] if flags.check else adjust(measured, flags),
    )


def _climb(ladder: Ladder, rungs: list[Rung], session: Session, console: Console, result: RecipeResult) -> None:
    flags, (checked, measured) = session.flags, _cases(ladder, session)
    if checks := [measure.check(ladder, rungs, case, session.device) for case in checked]:
        display.show_checks(console, checks)
        result.tables += checks
    peers = [peer for peer in ladder.peers if flags.compile or flags.full or not peer.compiled]
    for case in measured:
        if session.simulated:
            table = measure.count(ladder, rungs, case)
        else:
            table = measure.time(ladder, rungs, peers, case, session.device)
        display.show_table(console, table, flags.lines)
        result.tables.append(table)


def _study(study: Study, session: Session, console: Console, result: RecipeResult) -> None:
    try:
        for found in study.run(session):
            if isinstance(found, Table):
                display.show_table(console, found, session.flags.lines)
                result.tables.append(found)
            else:
                display.show_finding(console, found)
                result.findings.append(found)
    except Unsupported as reason:
        result.skips.append(f"{study.name}: {reason}")
        console.print(f"{study.name} skipped: {reason}", style="dim")
    except (Mismatch, CompileError, simulator.KernelFault) as fault:
        result.errors.append(f"{study.name}: {fault}")
        console.print(f"{study.name} FAILED: {fault}", style="red", soft_wrap=True)


def _emit_cuda(selected: list[tuple[Ladder, list[Rung]]], session: Session, console: Console) -> int:
    """Each kernel as it is launched for the first case that its rung takes, with headers and defines in place."""
    folder = session.flags.emit_cuda
    folder.mkdir(parents=True, exist_ok=True)
    for ladder, rungs in selected:
        cases = adjust([*ladder.counted, *ladder.checks], session.flags)
        for rung in rungs:
            with planning() as launches:
                for case in cases:
                    with suppress(Unsupported):
                        rung.run(*ladder.draw(case, session.device))
                        break
            for launch in {launch.variant.name: launch for launch in launches}.values():
                file = folder / f"{rung.name}.{launch.variant.name}.cu"
                how = f"// Launched as <<<{launch.grid}, {launch.block}, {launch.shared}>>> for {case}.\n"
                file.write_text(how + launch.variant.source, "utf-8")
                console.print(str(file), soft_wrap=True)
    return 0
