"""The model that a study measures, and what other libraries make of it."""

import functools
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..bench import Row, Session
from ..bench.measure import PEER_SLACK
from . import accuracy, demo, gpt2, gpt2_peers, trials
from .checkpoint import Checkpoint, HubUnreachable
from .loading import PRECISIONS
from .tokenizer import Tokenizer

PROMPT, NEW_TOKENS = 16, 128  # of a timed generation
ACCURACY_TOKENS = 1024


class Subject(NamedTuple):
    """The model under study, and some text for it. With no checkpoint both are random."""

    label: str
    weights: gpt2.Weights
    ids: list[int]
    checkpoint: Checkpoint | None = None

    @classmethod
    def random(cls, label: str, config: gpt2.Config) -> "Subject":
        ids = torch.randint(config.vocabulary, (config.context,), generator=torch.Generator().manual_seed(0))
        return cls(label, gpt2.random_weights(config), ids.tolist())


@functools.lru_cache(maxsize=1)
def load_subject(name: str | None, check_sizes: Callable[[gpt2.Config], None]) -> Subject:
    try:
        checkpoint = Checkpoint(demo.DEFAULT_MODEL if name is None else name)
        config = gpt2.read_config(checkpoint)
        check_sizes(config)
        if config.context < PROMPT + NEW_TOKENS:
            raise ValueError(
                f"timing needs a context of {PROMPT + NEW_TOKENS} tokens, not {config.context}: use --prompt"
            )
        weights = gpt2.read_weights(checkpoint)
        ids = accuracy.prose_ids(Tokenizer(checkpoint), min(ACCURACY_TOKENS, config.context))
    except HubUnreachable as error:
        if name is not None:
            raise
        print(f"{error}.\nTiming random weights of GPT-2's shape instead.", file=sys.stderr)
        return Subject.random("RANDOM WEIGHTS of GPT-2's shape", gpt2.Config())
    if max(ids) >= config.vocabulary:
        raise ValueError(
            f"the tokenizer of {checkpoint.name!r} gives ids beyond its vocab_size, {config.vocabulary}"
        )
    return Subject(checkpoint.name, weights, ids, checkpoint)


def library_logits(subject: Subject, device: torch.device, dtype: torch.dtype) -> Callable[[list[int]], Tensor]:
    """The forward pass of transformers or, where that is not installed, of plain torch."""
    if not gpt2_peers.has_transformers():
        return partial(gpt2.forward, subject.weights.to(device, dtype))
    model = gpt2_peers.load_transformers(subject.weights, subject.checkpoint, device, dtype)
    return lambda ids: model(torch.tensor([ids], device=device)).logits[0]


def verified_peers(
    subject: Subject, precision: str, session: Session
) -> Iterator[tuple[Row, gpt2_peers.Generate | None]]:
    device, dtype, prompt = session.device, PRECISIONS[precision], subject.ids[:PROMPT]
    weights = subject.weights.to(device, dtype)

    def transformers() -> gpt2_peers.Generate:
        model = gpt2_peers.load_transformers(subject.weights, subject.checkpoint, device, dtype)
        return gpt2_peers.transformers_generate(model, prompt, NEW_TOKENS)

    in_a_graph = partial(gpt2_peers.torch_in_a_graph, weights, prompt, NEW_TOKENS)
    peers: dict[str, Callable[[], gpt2_peers.Generate]] = {
        "transformers.generate": transformers,
        "torch ops in a graph": in_a_graph,
    }
    if session.flags.compile or session.flags.full:
        peers["torch.compile in a graph"] = partial(in_a_graph, compiled=True)
    for name, prepare in peers.items():
        try:
            generate = prepare()
            tokens = generate()
            expected = gpt2.forward(subject.weights.to(device, torch.float32), prompt + tokens[:-1])
            trials.check_greedy(tokens, expected[PROMPT - 1 :], PEER_SLACK * trials.bound_for(precision))
        except Exception as error:  # a library may be missing, or refuse a dtype or a card in any way it likes
            reason = (str(error).strip() or type(error).__name__).splitlines()[0]
            yield Row(name, role="peer", status="skipped", reason=reason), None
        else:
            yield Row(name, role="peer"), generate
