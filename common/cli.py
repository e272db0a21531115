"""The commands behind the Makefile: run some recipes, run all of them for a report, or sanitize them."""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from .bench import flags, report, sanitize
from .loader import find_recipes


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="kernel-cookbook", description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run recipes in turn; other flags go to each", allow_abbrev=False)
    run_all = commands.add_parser("run-all", help="verify and time every rung, and end with one table")
    sanitizer = commands.add_parser("sanitize", help="run the checks under compute-sanitizer")
    for command in (run, run_all, sanitizer):
        command.add_argument("--recipes", default="", metavar="01,05", help="only these (default: all)")
    for command in (run_all, sanitizer):
        command.add_argument("--out", type=Path, default=Path("out"), help="folder for the results and logs")
    flags.add_run_flags(run_all)
    options, others = parser.parse_known_args(arguments)
    if others and options.command != "run":
        parser.error(f"unrecognized arguments: {' '.join(others)}")

    try:
        recipes = find_recipes(options.recipes)
        if options.command == "run":
            return max(abs(subprocess.run([sys.executable, path, *others]).returncode) for path in recipes)
        if options.command == "run-all":
            return report.run_all(recipes, options)
        return sanitize.sanitize(recipes, options.out)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except (ValueError, OSError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
