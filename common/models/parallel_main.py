"""The command line of recipe 19: starts the ranks, and runs the recipe on each."""

import argparse
import sys
from functools import partial
from pathlib import Path
from typing import NoReturn

from ..bench import runner
from ..bench.flags import device_for, make_parser
from ..loader import load_recipe
from .parallel_studies import DEFAULT_RANKS
from .ranks import claim_gpu, run_on_ranks, under_torchrun

MOST_RANKS = 64  # each is a process with its own copy of torch


def main(path: str) -> NoReturn:
    """As the shared runner's main, on every rank."""
    recipe = load_recipe(path)
    parser = make_parser(recipe.RECIPE, (recipe.__doc__ or "").partition("\n")[0])
    flags = parser.parse_args()
    if flags.ranks is not None and under_torchrun():
        parser.error("--ranks starts ranks of its own: under torchrun, use its --nproc-per-node")
    if flags.ranks is not None and not 1 <= flags.ranks <= MOST_RANKS:
        parser.error(f"--ranks must be from 1 to {MOST_RANKS}, not {flags.ranks}")
    try:
        sys.exit(run_on_ranks(partial(_run, path, flags, sys.argv[1:]), flags.ranks or DEFAULT_RANKS))
    except ConnectionError as error:
        parser.exit(2, f"error: {error}\n")


def _run(path: str, flags: argparse.Namespace, arguments: list[str]) -> int:
    recipe = load_recipe(path)
    if device_for(flags).type == "cuda":
        claim_gpu()
    return runner.run(recipe.RECIPE, Path(path).resolve(), recipe.__doc__ or "", arguments)
