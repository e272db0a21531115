"""What a server of many prompts is asked, and what it answers. The server itself is recipe 15."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .generation import Sampling


class Request(NamedTuple):
    """A prompt of one id or more, all in range. With its new tokens it must fit in the model's context."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()


# serve(requests, end_tokens) gives each request's new tokens, up to but not including an end token.
Serve = Callable[[Sequence[Request], Collection[int]], list[list[int]]]


@dataclass
class Report:
    """One run of a scheduler. All requests arrive at time 0."""

    tokens: list[list[int]] = field(default_factory=list)  # the new ones, for each request
    first_token_seconds: list[float] = field(default_factory=list)
    seconds: float = 0.0
    steps: int = 0
    prefilled: int = 0  # tokens; those of a preempted request count again
    preemptions: int = 0
    slots_taken: int = 0  # in pages that are not free, summed over the steps
    slots_filled: int = 0  # those of them that hold a token
    pages_lost: int = 0  # not free at the end

    @property
    def new_tokens(self) -> int:
        return sum(map(len, self.tokens))
