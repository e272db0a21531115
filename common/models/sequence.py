"""The bookkeeping of an engine: one sequence's ids, position and seed on the device, and its CUDA graphs."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..inputs import power_of_two_from
from ..loader import load_recipe
from ..memory import empty
from .generation import Sampling
from .graphs import Graphs

SHORTEST_PREFILL_GRAPH = 16  # tokens


class SequenceEngine:
    """Most of an `Engine` of generation.py. A recipe adds the kernels. The ids must be in range."""

    longest_prefill_graph = 512  # tokens: for more, a large model's launches no longer matter

    def __init__(self, device: torch.device, vocabulary: int, context: int, graphs: bool) -> None:
        self.device, self.vocabulary, self.context = device, vocabulary, context
        self.ids = empty((context,), torch.int64, device).zero_()
        self.step_logits = empty((1, vocabulary), torch.float32, device)
        # The last token and its position are a step's input, and the step moves them on.
        self.token, self.position, self.seed = (empty((1,), torch.int64, device).zero_() for _ in range(3))
        self.sampling = Sampling()
        self.length = 0  # of the sequence, once the steps that are queued have run
        self._graphs = Graphs(device) if graphs else None

    def prefill(self, n: int) -> Tensor:
        """Fills the cache from ids[:n], and gives their residual stream."""
        raise NotImplementedError

    def advance(self) -> None:
        """On the device: moves `position` on by one, and puts `token` there in `ids`."""
        raise NotImplementedError

    def start(self, ids: Sequence[int], sampling: Sampling) -> None:
        """Prefill takes all but the last id. The first step takes that, so prefill needs no head."""
        self.sampling = sampling
        self.seed.fill_(sampling.seed)
        n = self.load(ids) - 1
        if self._graphs and 0 < n <= self.longest_prefill_graph:
            # A graph has one size, so round up. The extra tokens are stale ids, which the causal mask hides from
            # the prompt, and whose cache slots the steps overwrite before reading them.
            n = min(max(power_of_two_from(n), SHORTEST_PREFILL_GRAPH), self.context)
            self._graphs.run(("prefill", n), partial(self.prefill, n))
        elif n:
            self.prefill(n)
        self.place(ids[-1], len(ids) - 1)

    def load(self, ids: Sequence[int]) -> int:
        """Copies the ids to the device, and gives their number."""
        self.ids[: len(ids)] = torch.tensor(ids, device="cpu")
        return len(ids)

    def place(self, token: int, position: int) -> None:
        """Makes `token` the last of the sequence, at `position`."""
        self.token.fill_(token)
        self.position.fill_(position - 1)
        self.advance()
        self.length = position + 1

    def draw(self) -> None:
        """Draws `token` from `step_logits`. The position numbers the draws of one seed."""
        settings = {**self.sampling._asdict(), "seed": self.seed}
        load_recipe("09").sample(self.step_logits, **settings, offset=self.position, out=self.token)

    def queue_step(self, launch: Callable[..., None], *variant: Hashable) -> None:
        """Runs launch(*variant), on a GPU as a graph: one for each variant and each setting of the sampler."""
        self.length += 1
        if self._graphs:
            temperature, top_k, top_p, _ = self.sampling
            self._graphs.run(("step", variant, temperature, top_k, top_p), partial(launch, *variant))
        else:
            launch(*variant)
