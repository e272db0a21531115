"""The `kernel-cookbook` command, which the Makefile runs too.

Each command imports what it needs, so that `list`, `doctor` and `--help` start at once, and without torch.
"""

import argparse
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from . import __version__
from .environment import require_packages
from .failures import INTERRUPTED, PIPE_CLOSED, REFUSED, explained, take_over_process
from .loader import find_recipes, recipe_paths, title_of
from .terminal import Parser, did_you_mean

PROGRAM = "kernel-cookbook"
SECONDS_TO_STOP = 2


def list_recipes(parser: Parser, arguments: Sequence[str]) -> int:
    """list the recipes"""
    parser.parse_args(arguments)
    for path in recipe_paths():
        print(f"{path.stem:25}{title_of(path)}")
    return 0


def run(parser: Parser, arguments: Sequence[str]) -> int:
    """run recipes in turn, with their full tables; any other flags go to each"""
    parser.usage = "%(prog)s [RECIPE ...] [flags]"
    parser.epilog = f"A recipe is a number or a name, like 05 or softmax. For its flags: {PROGRAM} run 05 --help"
    _add_recipes_flag(parser)
    words = list(takewhile(lambda word: not word.startswith("-"), arguments))
    chooser = Parser(prog=parser.prog, add_help=False, allow_abbrev=False)  # it leaves --help to the recipe
    _add_recipes_flag(chooser)
    flags, others = chooser.parse_known_args(arguments[len(words) :])
    names = " ".join([*(Path(word).name for word in words), flags.recipes]).strip()
    if not names and {"-h", "--help"} & set(others):
        parser.print_help()
        return 0
    worst = 0
    for path in find_recipes(names):
        status = _run_script(path, others)
        if status in (INTERRUPTED, PIPE_CLOSED) or (status == REFUSED and others and not names):
            return status  # every other recipe would say the same
        worst = max(worst, status)
    return worst


def run_all(parser: Parser, arguments: Sequence[str]) -> int:
    """verify and time every rung, and end with one table"""
    _require_torch()
    from .bench import flags, report

    flags.add_run_flags(parser)
    recipes, options = _recipes_and_flags(parser, arguments)
    return report.run_all(recipes, options)


def report(parser: Parser, arguments: Sequence[str]) -> int:
    """make the HTML page of a results file, as run-all does"""
    parser.add_argument("results", nargs="?", type=Path, help="default: results.json in the folder of --out")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for report.html")
    options = parser.parse_args(arguments)
    _require_torch()
    from .bench import display
    from .bench.report import make_page

    return make_page(options.results or options.out / "results.json", options.out, display.make_console())


def profile(parser: Parser, arguments: Sequence[str]) -> int:
    """run one rung under Nsight Compute, and show its hottest lines (needs a GPU)"""
    _require_torch()
    from .bench.profile import add_flags, profile

    add_flags(parser)
    return profile(parser.parse_args(arguments))


def generate(parser: Parser, arguments: Sequence[str]) -> int:
    """continue a text with a real model, on the cookbook's kernels alone"""
    _require_torch()
    from .api import from_pretrained
    from .bench import flags, runner
    from .models import demo, families, writing

    parser.add_argument("text", nargs="?", help="the prompt")
    demo.add_flags(parser)
    flags.add_device_flags(parser)
    parser.set_defaults(dtype=None, lines=False)
    options = parser.parse_args(arguments)
    if (options.text is None) == (options.prompt is None):
        parser.error('give one prompt, as in: generate "The quick brown fox"')
    options.prompt = options.prompt if options.text is None else options.text
    with runner.session_for(options) as session:
        load = partial(from_pretrained, precision=demo.main_precision(options), device=session.device)
        writing.write_text(session, load, families.LLAMA if options.chat else families.GPT2)
    return 0


def doctor(parser: Parser, arguments: Sequence[str]) -> int:
    """check the GPU, its driver and the packages, and say what mends a mismatch"""
    from .doctor import doctor

    parser.parse_args(arguments)
    return doctor()


def sanitize(parser: Parser, arguments: Sequence[str]) -> int:
    """run the checks under compute-sanitizer (needs a GPU)"""
    _require_torch()
    from .bench.sanitize import sanitize

    recipes, options = _recipes_and_flags(parser, arguments)
    return sanitize(recipes, options.out)


# A command adds its flags to the parser, parses its arguments, and returns the exit status.
COMMANDS: dict[str, Callable[[Parser, Sequence[str]], int]] = {
    "list": list_recipes,
    "run": run,
    "run-all": run_all,
    "report": report,
    "profile": profile,
    "generate": generate,
    "doctor": doctor,
    "sanitize": sanitize,
}


def _require_torch() -> None:
    require_packages("torch", "numpy", "rich")


def _add_recipes_flag(parser: Parser) -> None:
    parser.add_argument("--recipes", default="", metavar="01,05", help="only these (default: all)")


def _recipes_and_flags(parser: Parser, arguments: Sequence[str]) -> tuple[list[Path], argparse.Namespace]:
    parser.add_argument("names", nargs="*", metavar="RECIPE", help="the same as --recipes")
    _add_recipes_flag(parser)
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the results and logs")
    options = parser.parse_args(arguments)
    return find_recipes(" ".join([*options.names, options.recipes])), options


def _run_script(path: Path, arguments: Sequence[str]) -> int:
    with subprocess.Popen([sys.executable, path, *arguments]) as process:
        try:
            return abs(process.wait())
        except KeyboardInterrupt:  # a terminal tells the recipe too, which then says so itself
            with suppress(subprocess.TimeoutExpired):
                process.wait(SECONDS_TO_STOP)
            if sys.platform != "win32":  # it was not told, or is slow to stop
                process.send_signal(signal.SIGINT)
            process.wait()
            return INTERRUPTED


def _dispatch(arguments: Sequence[str]) -> int:
    parser = Parser(
        prog=PROGRAM,
        usage="%(prog)s COMMAND ...",
        description="commands:\n" + "\n".join(f"  {name:10}{run.__doc__}" for name, run in COMMANDS.items()),
        epilog=f"`{PROGRAM} COMMAND --help` lists a command's flags.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"{PROGRAM} {__version__}")
    name, *rest = arguments or ["--help"]
    if name.startswith("-"):
        parser.parse_args([name])
    if name not in COMMANDS:
        parser.error(f"there is no command {name!r}{did_you_mean(name, COMMANDS)}")
    return COMMANDS[name](Parser(prog=f"{PROGRAM} {name}", description=COMMANDS[name].__doc__), rest)


def main(arguments: Sequence[str]) -> int:
    return explained(partial(_dispatch, arguments))


def start() -> NoReturn:
    take_over_process()
    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    start()
