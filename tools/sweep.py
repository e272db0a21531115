"""Verifies and times the public functions on a grid of real models' shapes, and on seeded random ones.

It writes sweep.json, which `make report` draws as heat maps. Peers from outside torch take part if installed.
"""

import argparse
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from kernel_cookbook.bench import Ladder, display, measure
from kernel_cookbook.bench.results import RecipeResult
from kernel_cookbook.kernel import precompile
from kernel_cookbook.system.cards import default_device
from kernel_cookbook.system.failures import explained
from kernel_cookbook.system.terminal import Parser

import measurements
import sweep_ladders
import torch


def chosen(words: Sequence[str], seed: int) -> list[Ladder]:
    everything = sweep_ladders.ladders(seed)
    for word in words:
        if not any(word in ladder.name for ladder in everything):
            raise ValueError(f"no sweep has {word!r} in its name: {'; '.join(one.name for one in everything)}")
    return [ladder for ladder in everything if not words or any(word in ladder.name for word in words)]


def sweep(ladders: Sequence[Ladder], device: torch.device, file: Path) -> int:
    console, result = display.make_console(), RecipeResult()
    precompile(call for one in ladders for call in measure.calls_of(one, one.rungs, one.full, device))
    for ladder in ladders:
        console.print(ladder.name, style="bold")
        ratios = []
        for case in ladder.full:
            result.tables.append(table := measure.time(ladder, ladder.rungs, ladder.peers, case, device))
            ours, peer = table.rows[0], table.fastest("peer")
            if peer and (ratio := table.ratio(ours)):
                ratios.append(ratio)
                console.print(f"  {case!r:52}{ratio:5.2f}x {peer.name}", style="red" if ratio < 1 else "")
            else:
                console.print(f"  {case!r}: {ours.reason or 'no peer takes it'}", style="red", soft_wrap=True)
        if ratios:
            console.print(f"  mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
        measurements.save("sweep", result, device, file)  # after each function, so that Ctrl-C loses little
    console.print(f"All figures: {file}. `make report` draws them.", soft_wrap=True)
    return 1 if result.failures() else 0


def main(flags: argparse.Namespace) -> int:
    ladders, device = chosen(flags.functions, flags.seed), default_device()
    if device.type != "cuda":
        raise ValueError("the sweep compares speeds, so it needs a GPU")
    with torch.no_grad():
        return sweep(ladders, device, measurements.new_file("sweep", flags.out))


if __name__ == "__main__":
    parser = Parser(description=__doc__)
    parser.add_argument("functions", nargs="*", help="only the sweeps that have one of these words in their name")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for sweep.json")
    sys.exit(explained(lambda: main(parser.parse_args())))
