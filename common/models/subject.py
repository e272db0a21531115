"""The model that a study measures, and what other libraries make of it."""

import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..bench import Row, Session
from ..bench.measure import PEER_SLACK
from . import accuracy, gpt2_peers, trials
from .checkpoint import Checkpoint, HubUnreachable
from .families import GPT2, Family
from .loading import PRECISIONS, choose_context
from .tokenizer import Tokenizer

PROMPT, NEW_TOKENS = 16, 128  # of a timed generation
ACCURACY_TOKENS = 1024


class Subject(NamedTuple):
    """The model under study, and some text for it. With no checkpoint both are random."""

    label: str
    weights: Any  # the family's
    ids: list[int]
    checkpoint: Checkpoint | None = None
    family: Family = GPT2

    @classmethod
    def random(cls, label: str, config: Any, family: Family = GPT2, **options: Any) -> "Subject":
        ids = torch.randint(config.vocabulary, (config.context,), generator=torch.Generator().manual_seed(0))
        return cls(label, family.model.random_weights(config, **options), ids.tolist(), family=family)


@functools.lru_cache(maxsize=1)
def load_subject(name: str | None, check_sizes: Callable[[Any], None], family: Family = GPT2) -> Subject:
    try:
        checkpoint = Checkpoint(family.default if name is None else name)
        config = family.model.read_config(checkpoint)
        check_sizes(config)
        if config.context < PROMPT + NEW_TOKENS:
            raise ValueError(
                f"timing needs a context of {PROMPT + NEW_TOKENS} tokens, not {config.context}: use --prompt"
            )
        weights = family.model.read_weights(checkpoint)
        weights = replace(weights, config=replace(config, context=choose_context(None, config.context)))
        ids = accuracy.prose_ids(Tokenizer(checkpoint), min(ACCURACY_TOKENS, config.context))
    except HubUnreachable as error:
        if name is not None:
            raise
        print(f"{error}.\nTiming random weights of {family.name}'s shape instead.", file=sys.stderr)
        return Subject.random(f"RANDOM WEIGHTS of {family.name}'s shape", family.model.Config(), family)
    if max(ids) >= config.vocabulary:
        raise ValueError(
            f"the tokenizer of {checkpoint.name!r} gives ids beyond its vocab_size, {config.vocabulary}"
        )
    return Subject(checkpoint.name, weights, ids, checkpoint, family)


def library_logits(subject: Subject, device: torch.device, dtype: torch.dtype) -> Callable[[list[int]], Tensor]:
    """The forward pass of transformers or, where that is not installed, of plain torch."""
    if not gpt2_peers.has_transformers():
        return partial(subject.family.model.forward, subject.weights.to(device, dtype))
    model = subject.family.peers.load_transformers(subject.weights, subject.checkpoint, device, dtype)
    return lambda ids: model(torch.tensor([ids], device=device)).logits[0]


def verified_peers(
    subject: Subject, precision: str, session: Session
) -> Iterator[tuple[Row, gpt2_peers.Generate | None]]:
    device, dtype, prompt = session.device, PRECISIONS[precision], subject.ids[:PROMPT]
    weights = subject.weights.to(device, dtype)

    def transformers() -> gpt2_peers.Generate:
        model = subject.family.peers.load_transformers(subject.weights, subject.checkpoint, device, dtype)
        return gpt2_peers.transformers_generate(model, prompt, NEW_TOKENS)

    in_a_graph = partial(subject.family.peers.torch_in_a_graph, weights, prompt, NEW_TOKENS)
    peers: dict[str, Callable[[], gpt2_peers.Generate]] = {
        "transformers.generate": transformers,
        "torch ops in a graph": in_a_graph,
    }
    if session.flags.compile or session.flags.full:
        peers["torch.compile in a graph"] = partial(in_a_graph, compiled=True)
    in_fp32 = partial(subject.family.model.forward, subject.weights.to(device, torch.float32))
    for name, prepare in peers.items():
        yield verified_peer(name, prepare, lambda new: in_fp32(prompt + new)[PROMPT - 1 :], precision)


def verified_peer(
    name: str, prepare: Callable[[], gpt2_peers.Generate], expect: Callable[[list[int]], Tensor], precision: str
) -> tuple[Row, gpt2_peers.Generate | None]:
    """expect(new tokens) gives the logits after the prompt, and after each of those tokens."""
    try:
        generate = prepare()
        tokens = generate()
        trials.check_greedy(tokens, expect(tokens[:-1]), PEER_SLACK * trials.bound_for(precision))
    except Exception as error:  # a library may be missing, or refuse a dtype or a card in any way it likes
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        return Row(name, role="peer", status="skipped", reason=reason), None
    return Row(name, role="peer"), generate
