"""The cookbook's engine as a contender of tools/serving.py."""

from collections.abc import Iterator, Sequence
from typing import Any

from kernel_cookbook import book
from kernel_cookbook.models import Config, Model
from kernel_cookbook.models.answer import Answer, Request
from kernel_cookbook.studies import Subject
from kernel_cookbook.system.cards import default_device

import serving_workloads as workloads
import torch
from serving_workloads import Figure, Prompt, Shape


class Ours:
    def __init__(self, shape: Shape, precision: str, device: torch.device) -> None:
        rope = {"rope_type": "default", "rope_theta": 5e5}
        config = Config(*shape[:-1], rope=rope, tied=shape.tie_word_embeddings)
        self.weights = Subject.random("", config, device, torch.bfloat16).pack(precision, device)
        sequence = book.llama_decode.best_engine(self.weights)
        self.model = Model(sequence, engine=book.continuous_batching.Engine(sequence))

    def generate(self, prompts: Sequence[Prompt], counts: Sequence[int], temperature: float) -> list[list[int]]:
        return self.model.generate_ids(prompts, max_tokens=counts, temperature=temperature)

    def add(self, prompt: Prompt, count: int) -> Answer:
        self.model.engine.add(answer := self.model.prepare(prompt, max_tokens=count, temperature=0))
        return answer

    def step(self) -> Iterator[tuple[Answer, int]]:
        for answer in self.model.engine.step():
            yield answer, len(answer.events)
            answer.events.clear()

    def verify(self, prompts: Sequence[Prompt], count: int) -> None:
        """Holds a spread of greedy answers to the reference."""
        recipe = book.continuous_batching
        report = recipe.Report(self.generate(prompts, [count] * len(prompts), 0))
        recipe.verify(report, [Request(prompt, count) for prompt in prompts], self.weights)


def figures_of(shape: str, precision: str) -> Iterator[Figure]:
    ours: Any = Ours(workloads.SHAPES[shape], precision, default_device())
    prompts = workloads.unseen(workloads.mixed_lengths()[0])
    ours.verify(prompts[:1], 8)
    ours.verify(prompts[1:], 8)
    ours.model.engine.warm_up(workloads.cache_pages(workloads.SHAPES[shape]))
    yield "version", f"torch {torch.__version__}"
    yield from workloads.measure(ours, shape, precision)


if __name__ == "__main__":
    workloads.report(figures_of)
