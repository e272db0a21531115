"""What the studies of models do with their rungs, as the runner does with a ladder's."""

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .. import simulator
from ..bench import Mismatch, Row, Rung, Unsupported
from ..compiler import CompileError
from ..kernel import Launch


def chosen_rungs(rungs: Sequence[Rung], flags: argparse.Namespace) -> list[Rung]:
    """Those that --rung names, or all."""
    names = [rung.name for rung in rungs]
    if unknown := [name for name in flags.rung or () if name not in names]:
        raise ValueError(f"--rung: there is no {unknown[0]!r}; choose from {', '.join(names)}")
    return [rung for rung in rungs if not flags.rung or rung.name in flags.rung]


def write_sources(folder: Path, prefix: str, launches: Sequence[Launch], config: object) -> None:
    """For --emit-cuda: a file for each variant of each kernel, in the order of their first launches."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, launch in enumerate({launch.variant: launch for launch in launches}.values(), 1):
        file = folder / f"{prefix}.{number:02}.{launch.variant.name}.cu"
        how = f"// Launched as <<<{launch.grid}, {launch.block}, {launch.shared}>>> for {config}.\n"
        file.write_text(how + launch.variant.source, "utf-8")
        print(file)


@contextmanager
def reported(row: Row, rows: list[Row]) -> Iterator[Row]:
    """Adds the row, and writes in it why the work inside stopped, if it did."""
    rows.append(row)
    try:
        yield row
    except Unsupported as reason:
        row.status, row.reason = "skipped", str(reason)
    except (Mismatch, CompileError, simulator.KernelFault) as fault:
        row.status, row.reason = "failed", str(fault)
