"""A model recipe's own flags, and whether they ask for text or for measurements."""

import argparse
from pathlib import Path

from ..bench import Session
from .families import GPT2, Family
from .loading import PRECISIONS, check_precision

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
