"""Synthetic requests for the schedulers of recipe 15, and transformers answering them in padded batches."""

import random
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from .requests import Report, Request

PROMPT_TOKENS, NEW_TOKENS = (16, 512), (16, 256)
# All but cuDNN, which builds a plan for each length of the keys. Here nearly every step has a new one.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def random_requests(count: int, vocabulary: int, prefix: int = 0) -> list[Request]:
    """Greedy, with random ids and evenly spread lengths. All prompts begin with the same `prefix` more ids."""
    draw, ids = random.Random(0), random.Random(1)
    common = ids.choices(range(vocabulary), k=prefix)
    lengths = [(draw.randint(*PROMPT_TOKENS), draw.randint(*NEW_TOKENS)) for _ in range(count)]
    return [Request(common + ids.choices(range(vocabulary), k=prompt), new) for prompt, new in lengths]


def transformers_batches(model: Any, requests: Sequence[Request], limit: int) -> Report:
    """Prompts are padded on the left, and a batch makes as many tokens as its longest answer needs."""
    model.generation_config.eos_token_id = None  # like ours, it makes every token that is asked for
    report, start = Report(), time.perf_counter()
    for first in range(0, len(requests), limit):
        batch = requests[first : first + limit]
        width, count = max(len(r.prompt) for r in batch), max(r.max_tokens for r in batch)
        ids = torch.tensor([[-1] * (width - len(r.prompt)) + list(r.prompt) for r in batch], device=model.device)
        mask = (ids >= 0).long()
        with sdpa_kernel(BACKENDS):
            out = model.generate(
                ids * mask, attention_mask=mask, do_sample=False, max_new_tokens=count, pad_token_id=0
            )
        report.tokens += [row[: r.max_tokens] for row, r in zip(out[:, width:].tolist(), batch)]
        report.steps += count
    report.seconds = time.perf_counter() - start
    return report
