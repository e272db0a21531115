"""Where the microseconds of recipe 08's decode step go: it is timed whole, and with each part left out."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType
from typing import Any

from ..bench import Finding, Session
from ..bench.ceilings import measure_ceilings
from ..kernel import precompile
from . import demo, trials
from .families import Family
from .subject import load_subject

PARTS = ("qkv", "attention", "projection", "up", "down", "head", "sampling")
STEPS, POSITION = 32, 64  # the middle of a timed generation
NOTE = (
    "A part's time is what a step saves without it, so parts that overlap need not add up. The head is one large"
    " read, and runs at the speed of memory. The other matrices are a small kernel a layer, and cost far more than"
    " their bytes; attention reads no weights at all. That rest is the price of a link in the chain."
)


def where_the_time_goes(decode: ModuleType, family: Family, session: Session) -> Iterator[Finding]:
    """`decode` is recipe 08."""
    if not demo.is_timed(session) or session.flags.rung:
        return
    subject = load_subject(session.flags.model, decode.check_sizes, family)
    model = decode.pack(subject.weights, demo.main_precision(session.flags), session.device)
    bytes_a_microsecond = 1e3 * measure_ceilings(session.device).read_gb_s
    reading = [
        sum(layer.weight.nbytes for layer in _matrices(model, part)) / bytes_a_microsecond for part in PARTS
    ]
    columns = {"reading its weights": [*reading, sum(reading)]}

    for rung in ("graph", "overlap") if session.card.arch >= decode.EARLY_LAUNCH_ARCH else ("graph",):
        runs = [partial(_steps, _without(decode, model, part, rung == "overlap")) for part in ("", *PARTS)]
        precompile(runs[:1])
        for run in runs:
            run()
        whole, *rest = (timing.microseconds / STEPS for timing in trials.race(runs))
        columns[f"{rung} rung"] = [*(whole - time for time in rest), whole]

    names = (*PARTS, "the whole step")
    rows = [[name, *(f"{time:.1f}" for time in times)] for name, *times in zip(names, *columns.values())]
    yield Finding(f"Microseconds in a step of recipe 08: {subject.label}", ["part", *columns], rows, NOTE)


def _matrices(model: Any, part: str) -> list[Any]:
    if part == "head":
        return [model.head]
    return [getattr(block, part) for block in model.blocks if part in block._fields]


def _without(decode: ModuleType, model: Any, part: str, early: bool) -> Any:
    """An engine that skips a part. Its results mean nothing."""
    left_out = set(map(id, _matrices(model, part)))

    def apply(layer: Any, *arguments: Any, **options: Any) -> None:
        if id(layer) not in left_out:
            decode.fused(layer, *arguments, **options)

    engine = decode.Engine(model, apply, graphs=True, early=early)
    engine.cache.zero_()
    engine.step_logits.zero_()
    if part == "attention":
        engine.attend = lambda q, *rest: q
    if part == "sampling":
        engine.draw = lambda: None
    return engine


def _steps(engine: Any) -> None:
    engine.place(0, POSITION)
    for _ in range(STEPS):
        engine.step()
