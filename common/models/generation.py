"""The generation loop. It knows a model only as an `Engine`, and keeps the GPU ahead of the host."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .progress import working

BATCH = 8  # tokens that the host reads at once: few enough to stream, and to waste little after an end token


class Sampling(NamedTuple):
    """As the arguments of kc.sample. The default is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


class Engine(Protocol):
    """A model's kernels and the state of one sequence. `step` only queues work, and never waits for the GPU."""

    device: torch.device
    vocabulary: int
    context: int
    multiply_adds_a_token: int
    ids: Tensor  # int64 [context], on the device: the prompt, then each token that was drawn

    def start(self, ids: Sequence[int], sampling: Sampling) -> None:
        """Begins a sequence with a prompt of one id or more."""

    def step(self) -> None:
        """Draws a token and appends it to `ids`. The draw depends only on the logits, seed and position."""

    def logits(self, ids: Sequence[int]) -> Tensor:
        """fp32 [n, vocabulary]. It ends the current sequence."""


def batches(engine: Engine, prompt: Sequence[int], count: int, sampling: Sampling) -> Iterator[list[int]]:
    """The next `count` tokens, a few at a time."""
    if engine.device.type == "cuda":
        return _ahead_of_the_host(engine, prompt, count, sampling)
    return _one_by_one(engine, prompt, count, sampling)


def _ahead_of_the_host(
    engine: Engine, prompt: Sequence[int], count: int, sampling: Sampling
) -> Iterator[list[int]]:
    """The host waits for a batch only once the next is queued, so the GPU is never idle."""
    first, end = len(prompt), len(prompt) + count
    on_host = torch.empty(end, dtype=torch.int64, device="cpu", pin_memory=True)
    in_flight: deque[tuple[torch.cuda.Event, Tensor]] = deque()
    engine.start(prompt, sampling)
    edges = [first, *range(first + 1, end, BATCH), end]  # the first token travels alone, to arrive early
    for low, high in itertools.pairwise(edges):
        for _ in range(low, high):
            engine.step()
        copy = on_host[low:high].copy_(engine.ids[low:high], non_blocking=True)
        in_flight.append((torch.cuda.current_stream().record_event(), copy))
        while len(in_flight) > (high < end):
            arrived, batch = in_flight.popleft()
            arrived.synchronize()
            yield batch.tolist()


def _one_by_one(engine: Engine, prompt: Sequence[int], count: int, sampling: Sampling) -> Iterator[list[int]]:
    """The simulator finishes a launch before it returns, so there is nothing to run ahead of."""
    with working(f"the prompt's {len(prompt)} tokens", engine.device, len(prompt) * engine.multiply_adds_a_token):
        engine.start(prompt, sampling)
    for i in range(count):
        with working(f"token {i + 1} of {count}", engine.device, engine.multiply_adds_a_token):
            engine.step()
        yield [int(engine.ids[len(prompt) + i])]
