"""The shapes and workloads of tools/serving.py. Each contender is a script that measures itself with these."""

import itertools
import json
import random
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Shape(NamedTuple):
    """In the words of config.json."""

    model_type: str
    hidden_size: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    num_hidden_layers: int
    intermediate_size: int
    vocab_size: int
    max_position_embeddings: int
    tie_word_embeddings: bool


SHAPES = {
    "Llama-3.2-1B": Shape("llama", 2048, 32, 8, 64, 16, 8192, 128256, 8192, True),
    "Qwen3-0.6B": Shape("qwen3", 1024, 16, 8, 128, 28, 3072, 151936, 4096, True),
    "Llama-3-8B": Shape("llama", 4096, 32, 8, 128, 32, 14336, 128256, 8192, False),
}
BATCHES, SHORT_PROMPT, SHORT_ANSWER, LONG_PROMPT = (1, 2, 8, 32), 16, 128, 4000
REQUESTS, ANSWER = 256, 256
LOADS, ARRIVAL_SECONDS = (0.5, 0.9), 6.0
RUNS, SLOW_SECONDS = 3, 3.0  # the best run counts; a slow workload has one run fewer
PREFILL, MANY, NANO = f"prefill of {LONG_PROMPT}", f"{REQUESTS} requests", "nano-vllm's benchmark"

Prompt = list[int]
Figure = tuple[str, float | str]


class Contender(Protocol):
    """End tokens are ignored, and no text is decoded."""

    def generate(self, prompts: Sequence[Prompt], counts: Sequence[int], temperature: float) -> list[list[int]]:
        """All at once."""

    def add(self, prompt: Prompt, count: int) -> Hashable:
        """A greedy stream."""

    def step(self) -> Iterable[tuple[Hashable, int]]:
        """The streams that have new tokens, and how many."""


def batch_name(size: int) -> str:
    return "one prompt" if size == 1 else f"{size} prompts"


def mixed_lengths() -> tuple[list[Prompt], list[int]]:
    """nano-vllm's draw of prompts, and of the lengths of their answers."""
    draw = random.Random(0)
    prompts = [[draw.randint(0, 10000) for _ in range(draw.randint(100, 1024))] for _ in range(REQUESTS)]
    return prompts, [draw.randint(100, 1024) for _ in prompts]


def cache_pages(shape: Shape) -> int:
    """Pages of 16 tokens that hold all requests of the largest workload at once. Ours and vLLM get this many."""
    prompts, counts = mixed_lengths()
    answers = sum(counts) if shape.model_type == "qwen3" else REQUESTS * ANSWER
    return (sum(map(len, prompts)) + answers) // 16 + 2 * REQUESTS


_shifts = itertools.count()


def unseen(prompts: Sequence[Prompt]) -> list[Prompt]:
    """The same lengths with other ids, so that no run finds the pages of an earlier one."""
    shift = next(_shifts)
    return [[token + shift for token in prompt] for prompt in prompts]


def seconds_for(who: Contender, prompts: Sequence[Prompt], counts: Sequence[int], temperature: float = 0) -> float:
    laps: list[float] = []
    while len(laps) < RUNS - (min(laps, default=0) > SLOW_SECONDS):
        fresh, start = unseen(prompts), time.perf_counter()
        answers = who.generate(fresh, counts, temperature)
        laps.append(time.perf_counter() - start)
        if list(map(len, answers)) != list(counts):
            raise RuntimeError("an answer has the wrong length")
    return min(laps)


def under_arrivals(who: Contender, per_second: float, seconds: float) -> tuple[list[float], list[float]]:
    """The requests of MANY as a Poisson process. Gives the times to the first token, and those between tokens.

    A request's clock starts when it is due, even if the contender is then busy in a step.
    """
    draw, (prompts, _), count = random.Random(0), mixed_lengths(), max(round(per_second * seconds), 2)
    fresh = itertools.chain.from_iterable(unseen(prompts) for _ in itertools.count())
    due = deque(zip(itertools.accumulate(draw.expovariate(per_second) for _ in range(count)), fresh))
    last: dict[Hashable, float] = {}
    made: dict[Hashable, int] = {}
    first: list[float] = []
    between: list[float] = []
    start = time.perf_counter()
    while due or made:
        if not made:
            time.sleep(max(start + due[0][0] - time.perf_counter(), 0))
        while due and start + due[0][0] <= time.perf_counter():
            at, prompt = due.popleft()
            stream = who.add(prompt, ANSWER)
            last[stream], made[stream] = start + at, 0
        news, now = list(who.step()) if made else [], time.perf_counter()
        for stream, tokens in news:
            (between if made[stream] else first).append(now - last[stream])
            between += [0.0] * (tokens - 1)
            last[stream], made[stream] = now, made[stream] + tokens
            if made[stream] == ANSWER:
                del last[stream], made[stream]
    return first, between


def measure(who: Contender, shape: str, precision: str) -> Iterator[Figure]:
    """Tokens per second by the wall clock, prefill included; and in bf16, latencies in milliseconds."""
    short = list(range(SHORT_PROMPT))
    for size in BATCHES:
        seconds = seconds_for(who, [[i, *short[1:]] for i in range(size)], [SHORT_ANSWER] * size)
        yield batch_name(size), size * SHORT_ANSWER / seconds
    yield PREFILL, LONG_PROMPT / seconds_for(who, [list(range(LONG_PROMPT))], [1])
    prompts, counts = mixed_lengths()
    if SHAPES[shape].model_type == "qwen3":
        yield NANO, sum(counts) / seconds_for(who, prompts, counts, 0.6)
        return
    seconds = seconds_for(who, prompts, [ANSWER] * REQUESTS)
    yield MANY, REQUESTS * ANSWER / seconds
    for load in LOADS if precision == "bf16" else ():
        rate = load * REQUESTS / seconds
        yield f"{load:.0%} load: requests/s", rate
        for name, times in zip(("first token", "between tokens"), under_arrivals(who, rate, ARRIVAL_SECONDS)):
            yield f"{load:.0%} load: {name}, median ms", 1e3 * statistics.median(times)
            yield f"{load:.0%} load: {name}, 99% ms", 1e3 * statistics.quantiles(times, n=100)[-1]


def report(figures_of: Callable[[str, str], Iterable[Figure]]) -> None:
    """A contender's main program. Its arguments are a shape, a precision, and the file for its figures."""
    shape, precision, file = sys.argv[1:]
    figures: dict[str, Any] = {}
    for name, value in figures_of(shape, precision):
        figures[name] = value
        Path(file).write_text(json.dumps(figures), "utf-8")  # so that a crash loses nothing
