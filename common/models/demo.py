"""A model recipe's own flags, and what --prompt does."""

import argparse
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from ..bench import Session, trace
from ..bench.runner import describe
from ..terminal import printable
from .families import GPT2, Family
from .loading import PRECISIONS, check_precision
from .model import Model

DEFAULT_PROMPT, DEFAULT_QUESTION = "The quick brown fox", "Why is the sky blue?"
DEFAULT_TOKENS, SIMULATED_TOKENS = 64, 8
SETTINGS = ("max_tokens", "temperature", "top_k", "top_p", "seed")
WRITING_FLAGS = ("prompt", "chat", "trace", *SETTINGS)
MEASURING_FLAGS = ("check", "full", "compile", "lines", "rung", "json", "emit_cuda")


def add_flags(parser: argparse.ArgumentParser, family: Family = GPT2) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--model", metavar="NAME", help=f"a hub name or a folder (default: {family.default})")
    add("--precision", metavar="NAME", help=f"{', '.join(PRECISIONS)} (default: fp16)")
    add = parser.add_argument_group("writing text, instead of measuring").add_argument
    add("--prompt", metavar="TEXT", help="continue this text")
    add("--chat", action="store_true", help="answer it instead, through the checkpoint's chat template")
    add("--max-tokens", type=int, metavar="N", help=f"default: {DEFAULT_TOKENS}; simulated, {SIMULATED_TOKENS}")
    add("--temperature", type=float, metavar="T", help="default: 0, greedy; 1 with --top-k, --top-p or --seed")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that hold this much probability")
    add("--seed", type=int, metavar="N", help="draw the same tokens on every run")
    add("--trace", type=Path, metavar="FILE", help="write it again, and save a timeline of that for Perfetto")


def given(flags: argparse.Namespace, names: tuple[str, ...]) -> list[str]:
    """Those of the flags that are on the command line, as they are spelled there."""
    values = {name: getattr(flags, name) for name in names}
    return ["--" + name.replace("_", "-") for name, v in values.items() if v is not None and v is not False]


def is_timed(session: Session) -> bool:
    return not session.simulated and not session.flags.check


def precisions(flags: argparse.Namespace) -> list[str]:
    if flags.precision is None:
        return [flags.dtype] if flags.dtype else list(PRECISIONS)
    check_precision(flags.precision)
    if flags.dtype not in (None, flags.precision):
        raise ValueError(f"--dtype {flags.dtype} and --precision {flags.precision} disagree: leave one out")
    return [flags.precision]


def main_precision(flags: argparse.Namespace) -> str:
    chosen = precisions(flags)
    return chosen[0] if len(chosen) == 1 else "fp16"


def wants_text(session: Session) -> bool:
    """The simulator cannot time a real model, so there --model alone means text too."""
    flags = session.flags
    writing, measuring = given(flags, WRITING_FLAGS), given(flags, MEASURING_FLAGS)
    if writing and measuring:
        raise ValueError(f"{writing[0]} writes text and {measuring[0]} is for measuring: leave one out")
    return bool(writing) or (session.simulated and flags.model is not None and not measuring)


def write_text(session: Session, load: Callable[[str], Model], family: Family = GPT2) -> None:
    """The text goes to standard output, and everything else to standard error."""
    flags = session.flags
    if flags.trace:
        trace.check_traceable(flags.trace, session.device)
    print(describe(session), file=sys.stderr)
    model = load(family.default if flags.model is None else flags.model)
    prompt = (DEFAULT_QUESTION if flags.chat else DEFAULT_PROMPT) if flags.prompt is None else _typed(flags.prompt)
    settings = {name: getattr(flags, name) for name in SETTINGS if getattr(flags, name) is not None}
    settings.setdefault("max_tokens", SIMULATED_TOKENS if session.simulated else DEFAULT_TOKENS)
    settings.setdefault("temperature", 1.0 if settings.keys() & {"top_k", "top_p", "seed"} else 0.0)

    start = time.perf_counter()
    with warnings.catch_warnings(record=True) as notes:
        stream = model.stream_chat if flags.chat else model.stream
        pieces = stream(prompt, **settings)
        show(chain(["" if flags.chat else prompt], pieces))
    for note in notes:
        print(note.message, file=sys.stderr)
    print(f"[{time.perf_counter() - start:.1f} s, loading the kernels included]", file=sys.stderr)
    if flags.trace:
        print(trace.write_trace(lambda: list(stream(prompt, **settings)), flags.trace), file=sys.stderr)


def show(pieces: Iterable[str]) -> None:
    """Prints them as they come, with control characters spelled out, and ? for any that the encoding lacks."""
    encoding, held = sys.stdout.encoding or "utf-8", ""
    for piece in pieces:
        text = held + piece
        held = "\r" if text.endswith("\r") else ""  # it may be the first half of a line end
        print(printable(text.removesuffix(held)).encode(encoding, "replace").decode(encoding), end="", flush=True)
    print(printable(held))


def _typed(argument: str) -> str:
    """Bytes that the locale could not decode are taken as UTF-8."""
    with suppress(UnicodeError):
        if any("\udc80" <= character <= "\udcff" for character in argument):
            return os.fsencode(argument).decode()
    return argument
