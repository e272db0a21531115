"""The engine of one sequence: its ids, position, seed and KV cache on the device, and its CUDA graphs."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import book
from ..inputs import ceil_div, power_of_two_from
from ..kernel import is_planning
from ..kernel.graphs import Graphs
from ..memory import empty
from .cache import PAGE_SIZE, FlatCache, Pages
from .decoder import Decoder
from .generation import Sampling
from .recurrent import States

SHORTEST_PREFILL_GRAPH = 16  # tokens
LONGEST_PASS = 8192  # tokens: a longer prompt is prefilled in parts, which bounds the temporaries


def upload(target: Tensor, values: array[Any]) -> None:
    """Queues a copy to the start of `target`, which is contiguous. It launches no kernel, and does not wait."""
    source = torch.frombuffer(values, dtype=target.dtype)
    target.view(-1)[: len(source)].copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


class Pool(NamedTuple):
    """Where a fused step keeps its sequence."""

    storage: Tensor  # [layers, 2, slots, Hkv, d]
    table: Tensor  # int32 [1, width]: the sequence's pages. An entry of -1 has none yet.
    history: Tensor  # int64: the id in each slot
    graphs: Graphs | None  # they hold these addresses, and so must go when the pool goes


class SequenceEngine:
    """An `Engine` of generation.py that runs any model, by the decoder alone.

    Recipes 08, 14 and 16 replace `launch_step` with a faster one, for the models that their kernels take. Such
    a fused step finds its keys and values through the table of `pool`. That is this engine's own cache, with its
    pages in order, unless recipe 15 has lent it the pool that all requests share.
    """

    longest_prefill_graph = 512  # tokens: for more, a large model's launches no longer matter
    most_rows = most_keys = 0  # in all sequences of a pass, for `forward` to be quicker than the decoder

    def __init__(self, decoder: Decoder, graphs: bool) -> None:
        weights, config, device = decoder.weights, decoder.config, decoder.weights.device
        self.decoder, self.weights, self.device = decoder, weights, device
        self.vocabulary, self.context = vocabulary, context = config.vocabulary, config.context
        self.multiply_adds_a_token = config.parameters
        self.cache = FlatCache.allocate(weights)
        self._states = States.allocate(weights, 1)
        if self._states:  # a prefill graph runs extra tokens, which would stay in a state
            self.longest_prefill_graph = 0
        self._positions = torch.arange(2 * context + 1, device=device)
        self.ids = empty((context,), torch.int64, device).zero_()
        self.step_logits = empty((1, vocabulary), torch.float32, device)
        # The last token and its position are a step's input, and the step moves them on.
        self._integers, self._reals = empty((4,), torch.int64, device).zero_(), empty((7,), torch.float32, device)
        self.token, self.position, self._seed, self._top_k = self._integers.split(1)
        self.slot = empty((1,), torch.int64, device).zero_()  # of that token
        self._length_on_device = empty((1,), torch.int32, device).zero_()
        self.sampling = Sampling()
        self._longest = config.long_after or context
        self.length = 0  # of the sequence, once the steps that are queued have run
        only_listed = device.type == "cpu" and is_planning()  # --show needs no GPU for the kernels of a graph
        self._graphs = Graphs(device) if graphs and not only_listed else None
        in_order = torch.arange(ceil_div(context, PAGE_SIZE), dtype=torch.int32, device=device)
        self.pool = self.own_pool = Pool(self.cache.transpose(2, 3), in_order[None], self.ids, self._graphs)

    @property
    def pages(self) -> Pages:
        return Pages(self.pool.storage, self.pool.table, self.slot, self._length_on_device)

    def prefill(self, end: int, start: int = 0, shift: int = 0) -> Tensor:
        """Runs ids[start:end], given a cache that holds all before `start`. Gives the decoder's states."""
        slots, positions = self._positions[start:end], self._positions[shift + start : shift + end]
        length = self._positions[end : end + 1] if FlatCache.needs_pages(self.cache) else end
        cache = FlatCache(self.cache, slots, length, self._states, self._positions[:1])
        return self.decoder.forward(self.ids[start:end], positions, cache)

    def logits(self, ids: Sequence[int]) -> Tensor:
        shift = self.context if len(ids) > self._longest else 0  # to LongRoPE's second table
        return self.decoder.logits(self.prefill(self.load(ids), shift=shift))

    def step(self) -> None:
        self.queue_step(self.launch_step, *self.variant(self.length))

    def variant(self, length: int) -> tuple[Hashable, ...]:
        """The last arguments of `launch_step` and `forward`, if their kernels depend on the longest sequence."""
        return ()

    def forward(self, ids: Tensor, positions: Tensor, pages: Pages, logits: Tensor) -> None:
        """A fused pass from the last tokens of a few sequences to their logits."""
        raise NotImplementedError

    def launch_step(self) -> None:
        """A graph replays this, so it reads all that changes between steps from the device."""
        cache = FlatCache(self.cache, self.position, self._length_on_device, self._states, self._positions[:1])
        self.step_logits.copy_(self.decoder.logits(self.decoder.forward(self.token, self.position, cache)))
        self.draw()
        self.advance()

    def advance(self) -> None:
        """On the device: moves `position` on by one, finds its slot, and puts `token` there."""
        book.rope_and_gates.advance(self.token, self.position, self.ids, self.pages, self.pool.history)

    def start(self, ids: Sequence[int], sampling: Sampling) -> None:
        """Prefill takes all but the last id. The first step takes that, so prefill needs no head."""
        n, self.pool = self.load(ids) - 1, self.own_pool
        if self._graphs and 0 < n <= self.longest_prefill_graph:
            # A graph has one size, so round up. The causal mask hides the extra tokens from the prompt, and the
            # steps overwrite their cache slots before reading them.
            n = min(max(power_of_two_from(n), SHORTEST_PREFILL_GRAPH), self.context)
            self.load([*ids, *[ids[-1]] * (n - len(ids))])
            self._graphs.run(("prefill", n), partial(self.prefill, n))
        else:
            for first in range(0, n, LONGEST_PASS):
                self.prefill(min(first + LONGEST_PASS, n), first)
        self.resume(ids[-1], len(ids) - 1, sampling)

    def resume(self, token: int | Tensor, position: int, sampling: Sampling) -> None:
        """Goes on from `token`. The ids before its position are loaded, and are in the pool."""
        self.sampling = s = sampling
        upload(self._integers, array("q", [0, 0, s.seed, s.top_k]))
        if s.temperature or s.is_penalized:
            upload(self._reals, array("f", [*s.penalties, s.temperature, s.top_p, s.min_p]))
        self.place(token, position)

    def load(self, ids: Sequence[int]) -> int:
        """Copies the ids to the device, and gives their number."""
        upload(self.ids, array("q", ids))
        return len(ids)

    def place(self, token: int | Tensor, position: int) -> None:
        """Makes `token` the last of the sequence, at `position`. It may be on the device, as int64 [1]."""
        upload(self._integers, array("q", [0 if isinstance(token, Tensor) else token, position - 1]))
        if isinstance(token, Tensor):
            self.token.copy_(token)
        self.advance()
        self.length = position + 1

    def draw(self) -> None:
        """Draws `token` from `step_logits`. The position numbers the draws of one seed."""
        penalties, temperature, top_p, min_p = self._reals.split([4, 1, 1, 1])
        if self.sampling.is_penalized:
            book.sampling.penalize(self.step_logits, penalties[None], self.ids[None], self.position)
        filters: dict[str, Any] = {"temperature": 0.0}
        if self.sampling.temperature:
            filters = {"temperature": temperature, "top_k": self._top_k, "top_p": top_p, "min_p": min_p}
        draws = {"seed": self._seed, "offset": self.position}
        book.sampling.sample(self.step_logits, **filters, **draws, out=self.token, strict=True)

    def queue_step(self, launch: Callable[..., None], *variant: Hashable) -> None:
        """Runs launch(*variant), on a GPU as a graph: one for each variant and each kind of sampling."""
        if self.length > self._longest:
            raise ValueError(f"with LongRoPE, only kc.from_pretrained generates past {self._longest} tokens")
        self.length += 1
        if self.pool.graphs:
            key = "step", variant, self.sampling.temperature == 0, self.sampling.is_penalized
            self.pool.graphs.run(key, partial(launch, *variant))
        else:
            launch(*variant)
