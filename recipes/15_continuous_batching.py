"""15 Continuous batching: many requests of different lengths through one model, with no seat left empty.

Problem   Answer a queue of requests, each a prompt and a number of new tokens, with GPT-2 or Llama in any
          precision. At most `limit` run at once, and their keys and values share one pool of pages. Each must get
          the text that it would get alone.
Cost      A step reads every weight once, whether it serves one request or sixty-four, and then each request's own
          keys and values. One at a time, there is a step for each new token. A static batch takes as many steps
          as its longest answer: if lengths are spread evenly, nearly half of its rows are padding.
Idea      Choose the batch afresh for every step [1], and hand out memory a page at a time [2]:

              while requests remain:
                  give a page to each running request that has filled its last
                      if none is free, preempt the newest: free its pages, and put it back in the queue
                  while a seat is free, and so are the pages for the next prompt: admit it
                  rows = a token of each running request, then the new prompts' tokens      one pass for both [3]
                  queue the step: only attention knows which row belongs to whom
                  free the seat and the pages of each request that will then be complete
                  read the tokens of the step BEFORE, while this one runs

Paper     [1] Yu et al. 2022, Orca, section 3        https://www.usenix.org/conference/osdi22/presentation/yu
          [2] Kwon et al. 2023, PagedAttention, sections 4.4 and 4.5                https://arxiv.org/abs/2309.06180
          [3] Agrawal et al. 2023, Sarathi: chunked prefills                        https://arxiv.org/abs/2308.16369

              in the papers                    here                   held in
              iteration-level scheduling [1]   Scheduler.next_step    the host
              selective batching [1]           Worker._attention      global memory: the plan of a step
              recomputation [2]                Scheduler._make_room   the host keeps the ids, and nothing else

          [1] reserves a request's longest length when it is admitted. Like [2], we take only what it needs now.
Borrows   From recipe 03: PageAllocator, write_slots and paged_attention. From recipes 08 and 14: the layers of
          GPT-2 and Llama. From recipe 09: sample.
Limits    All requests are there at the start, and are served in order. A prefix is shared in whole pages, and only
          while a running request holds it. The choice of GEMM kernel follows the number of rows, so sums are
          rounded differently in company, and a near tie between two tokens may go the other way: rarely in fp32,
          now and then in 16 bits. A step has the kernels of a prefill, and is slower than a decoder's own: two or
          three prompts gain little or nothing. Servers add priorities, keep freed prefixes, and swap pages out.
Try       1. Run with --shape pages=512. The pool, not the batch limit, now decides how many requests run, and
             some are preempted. On a GPU, every answer is still complete, and passes its check.
          2. Set MAX_TILES to 1, and run. Prompts trickle in, seats stay empty, and the steps multiply.
          3. In `SharedPrefixes._key`, leave out `before`. Now --check fails: equal tokens do not have equal
             keys and values, unless all that came before them is equal too.
"""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook.bench import Rung, main
from kernel_cookbook.inputs import ceil_div, check_counts
from kernel_cookbook.kernel import Kernel
from kernel_cookbook.loader import load_recipe
from kernel_cookbook.memory import empty
from kernel_cookbook.models import gpt2
from kernel_cookbook.models.graphs import Graphs
from kernel_cookbook.models.requests import Report, Request
from kernel_cookbook.models.serving_studies import ServingRecipe

import numpy as np
import torch
from torch import Tensor

PAGE_SIZE = 16  # tokens
BATCH_LIMIT = 64  # of model.generate
MAX_TILES = 128  # pages of prompt in a step: every running request waits for them


# ---- Jobs and steps -----------------------------------------------------------------------------------------
# A job is a list of ids, of which the first `cached` have their keys and values in the pool. Its last id takes a
# decode row, which draws the next. Any others are prefilled first, a page at a time: call that a tile.
#
#      ids      [ . . . . . . . . | . . . . . . . . | . . . . x ]       (pages of 8)
#                 cached            a tile            a tile  decode row
#
# So a new prompt, a long one that is spread over several steps, one whose first pages are shared, and a preempted
# request that starts again are all the same thing.
#
# The host plans a step while the one before is still drawing its tokens. Until one arrives, its place in `ids`
# holds ~row, that is -1 - row: no token is negative, so the device knows to fetch it from that row's draw.


@dataclass(eq=False)
class Job:
    """A request, and how far it has got."""

    request: Request
    ids: list[int]  # the last may be ~row
    end: int  # the length of `ids` when it is complete
    cached: int = 0
    sequence: int = -1  # its number with the allocator, while it runs
    pages: list[int] = field(default_factory=list)  # the allocator's own list
    first_token_seconds: float = 0.0


class Tile(NamedTuple):
    job: Job
    start: int
    end: int


class Step(NamedTuple):
    decodes: list[Job]
    tiles: list[Tile]
    finished: list[Job]  # whose rows run on as padding, in rung 2
    limit: int  # the most decode rows of any step in this run
    width: int  # the most pages of any job


def pages_for(request: Request) -> int:
    """The most that it can come to hold. Its last token is never fed back, and needs no slot."""
    return ceil_div(len(request.prompt) + request.max_tokens - 1, PAGE_SIZE) if request.max_tokens else 0


# ---- What all rungs share: pages, preemption, and the loop --------------------------------------------------
# Plain Python. It knows no model, and of the GPU only that steps run in the order in which they are queued. So a
# page is free as soon as the last step that uses it is queued, long before that step has run.

Launch = Callable[[Step], Callable[[], list[int]]]  # queues a step; the result waits for its decode rows' tokens


class Scheduler:
    """One run over a list of requests. The rungs differ in when a job may start, and when it leaves."""

    def __init__(self, requests: Sequence[Request], limit: int, pages: int) -> None:
        check_counts(1, limit=limit, pages=pages)
        self.limit, self.width = limit, max(map(pages_for, requests), default=0)
        if self.width > pages:
            raise ValueError(
                f"a request needs {self.width} pages of {PAGE_SIZE} tokens, and the pool has {pages}:"
                " shorten it, or make the pool larger"
            )
        self.allocator = load_recipe("03").PageAllocator(pages, PAGE_SIZE)
        self.jobs = [Job(r, list(r.prompt), len(r.prompt) + r.max_tokens) for r in requests]
        self.waiting = deque(job for job in self.jobs if job.request.max_tokens)
        self.running: list[Job] = []  # oldest first
        self.finished: list[Job] = []  # but still in their seats: only in rung 2
        self.report = Report()

    def serve(self, launch: Launch, end_tokens: Collection[int] = ()) -> Report:
        """The host stays one step ahead: it plans the next step while the GPU runs this one."""
        report, start = self.report, time.perf_counter()
        in_flight: deque[tuple[list[tuple[Job, int]], Callable[[], list[int]]]] = deque()
        while self.waiting or self.running or in_flight:
            left_running = 1 if self.waiting or self.running else 0  # steps that the host does not wait for
            if left_running:
                step = self.next_step()
                wait = launch(step)
                in_flight.append((self._advance(step), wait))
            if len(in_flight) > left_running:
                places, wait = in_flight.popleft()
                self._receive(places, wait(), end_tokens, time.perf_counter() - start)
        report.seconds = time.perf_counter() - start
        report.tokens = [job.ids[len(job.request.prompt) :] for job in self.jobs]
        report.first_token_seconds = [job.first_token_seconds for job in self.jobs]
        report.pages_lost = self._pages_taken()
        return report

    def next_step(self) -> Step:
        self._grow()
        step = Step([], [], list(self.finished), self.limit, self.width)
        for job in self.running:
            self._give_rows(job, step)
        while self.waiting and len(step.tiles) < MAX_TILES and self.admit():
            self._give_rows(self.running[-1], step)
        return step

    def admit(self) -> bool:
        """Starts the first job in the queue, or says that it must wait."""
        raise NotImplementedError

    def _start_next(self, shared: Sequence[int] = ()) -> bool:
        """Admission by free pages. `shared` are pages in use that already hold the job's first tokens."""
        job, allocator = self.waiting[0], self.allocator
        needed = ceil_div(len(job.ids), PAGE_SIZE) - len(shared)
        # Each running job will soon want another page. Taking those too would only get this one preempted.
        if needed + len(self.running) > len(allocator.free_list):
            return False
        job.sequence, job.cached = allocator.add(), len(shared) * PAGE_SIZE
        job.pages = allocator.tables[job.sequence]
        # The allocator forks only whole sequences. This is the same for the first pages of one.
        job.pages += shared
        allocator.lengths[job.sequence] = job.cached
        for page in shared:
            allocator.references[page] += 1
        allocator.reserve({job.sequence: needed * PAGE_SIZE})  # whole pages: most steps then need no allocator
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self) -> None:
        """The oldest job is never preempted, and fits the pool by itself. So every run comes to an end."""
        for job in [job for job in self.running if len(job.ids) > len(job.pages) * PAGE_SIZE]:
            while job.pages and not self.allocator.free_list:
                self._make_room()
            if job.pages:  # or it was preempted itself
                self.allocator.reserve({job.sequence: PAGE_SIZE})

    def _make_room(self) -> None:
        """Preempts the newest job. Its ids so far become a prompt: far quicker to prefill than to make."""
        job = self.running.pop()
        self._free(job)
        self.waiting.appendleft(job)
        self.report.preemptions += 1

    def _finish(self, job: Job) -> None:
        self.running.remove(job)
        self._free(job)

    def _free(self, job: Job) -> None:
        self.allocator.free(job.sequence)
        job.pages = []

    def _give_rows(self, job: Job, step: Step) -> None:
        last = len(job.ids) - 1
        while job.cached < last and len(step.tiles) < MAX_TILES:
            self._prefill(Tile(job, job.cached, min(job.cached + PAGE_SIZE, last)), step)
        if job.cached == last:
            step.decodes.append(job)

    def _prefill(self, tile: Tile, step: Step) -> None:
        step.tiles.append(tile)
        tile.job.cached = tile.end
        self.report.prefilled += tile.end - tile.start

    def _advance(self, step: Step) -> list[tuple[Job, int]]:
        """Goes on as if the step had run. Gives the place in a job's ids of each token that it will draw."""
        places = [(job, len(job.ids)) for job in step.decodes]
        for row, job in enumerate(step.decodes):
            job.cached += 1
            job.ids.append(~row)
        taken, seated = self._pages_taken() * PAGE_SIZE, self.running + self.finished
        self.report.steps += 1
        self.report.slots_taken += taken
        unfilled = sum(len(job.pages) * PAGE_SIZE - job.cached for job in seated)  # a shared page is always full
        self.report.slots_filled += taken - unfilled
        for job in step.decodes:
            if len(job.ids) == job.end:
                self._finish(job)
        return places

    def _receive(
        self, places: list[tuple[Job, int]], tokens: list[int], end_tokens: Collection[int], seconds: float
    ) -> None:
        """An end token is seen a step late. The token that its job drew in the meantime is thrown away."""
        for (job, at), token in zip(places, tokens):
            if at >= job.end:
                continue
            job.ids[at] = token
            if at == len(job.request.prompt):
                job.first_token_seconds = seconds
            if token in end_tokens:
                if job in self.running:
                    self._finish(job)
                elif len(job.ids) < job.end:  # it was preempted
                    self.waiting.remove(job)
                job.end = at
                del job.ids[at:]

    def _pages_taken(self) -> int:
        return len(self.allocator.references) - len(self.allocator.free_list)


# ---- Rung 1: one at a time ----------------------------------------------------------------------------------
# Each step reads the whole model to make one token.


class OneAtATime(Scheduler):
    def __init__(self, requests: Sequence[Request], limit: int, pages: int) -> None:
        super().__init__(requests, min(limit, 1), pages)

    def admit(self) -> bool:
        return not self.running and self._start_next()


# ---- Rung 2: static batches ---------------------------------------------------------------------------------
# Fill the seats, and run them all until the last answer is complete, as transformers.generate does. A request
# that ends early stays as padding (x): its row is worked on, and the result thrown away. We spare it two other
# costs of padding: prompts are not made one length, and a finished request's cache does not go on growing.
#
#      seat 0   A A A A A A A A D D x x x
#      seat 1   B B x x x x x x E E E E E          13 steps, 39 rows
#      seat 2   C C C x x x x x F F F x x


class StaticBatches(Scheduler):
    seats = 0  # that the batch now being filled has left

    def admit(self) -> bool:
        if not self.running:
            self.seats = self.limit
        admitted = self.seats > 0 and self._start_next()
        self.seats = self.seats - 1 if admitted else 0
        return admitted

    def _finish(self, job: Job) -> None:
        self.running.remove(job)
        self.finished.append(job)
        while self.finished and not self.running:
            self._free(self.finished.pop())

    def _make_room(self) -> None:
        if self.finished:
            self._free(self.finished.pop())
        else:
            super()._make_room()


# ---- Rung 3: shrinking batches ------------------------------------------------------------------------------
# With pages, a sequence is only a row of a table, and leaving it out of the next step moves no data. That saves
# the reads of its keys and values, which in a large batch outweigh the weights. But nobody takes its seat.
#
#      seat 0   A A A A A A A A D D . . .
#      seat 1   B B . . . . . . E E E E E          13 steps, 23 rows
#      seat 2   C C C . . . . . F F F . .


class ShrinkingBatches(StaticBatches):
    _finish = Scheduler._finish


# ---- Rung 4: continuous batching ----------------------------------------------------------------------------
# A seat is taken again in the very next step. The rule is shorter than rung 2's: all the work went into making a
# step indifferent to who is in it. The newcomer's prompt rides along with the others' decode rows, and so shares
# their read of the weights; in a step of its own it would use up much of the gain.
#
#      seat 0   A A A A A A A A
#      seat 1   B B D D F F F .                    8 steps, 23 rows
#      seat 2   C C C E E E E E


class Continuous(Scheduler):
    def admit(self) -> bool:
        return len(self.running) < self.limit and self._start_next()


# ---- Rung 5: shared prefixes --------------------------------------------------------------------------------
# Requests often begin alike: a system prompt, or a document with several questions. A page's keys and values
# depend only on its tokens and on all tokens before them, and the page before stands for those. So a dictionary
# finds a prefix a page at a time:
#
#      (none, "You are a") -> page 7       (7, "helpful bot.") -> page 2       (2, "What is") -> page 9
#
# A shared page is full, so nobody writes to it again, and it needs no copy-on-write. It is listed as soon as its
# tile is in a step: each layer writes all rows' keys before any row attends, so even that step can share it.


class SharedPrefixes(Scheduler):
    def __init__(self, requests: Sequence[Request], limit: int, pages: int) -> None:
        super().__init__(requests, limit, pages)
        self.page_of: dict[tuple[int, ...], int] = {}
        self.key_of: dict[int, tuple[int, ...]] = {}

    def admit(self) -> bool:
        return len(self.running) < self.limit and self._start_next(self._shared_pages(self.waiting[0]))

    def _shared_pages(self, job: Job) -> list[int]:
        """Never that of the last id, whose decode row has to run, and writes there."""
        pages: list[int] = []
        for index in range((len(job.ids) - 1) // PAGE_SIZE):
            if (page := self.page_of.get(self._key(job, pages, index))) is None:
                break
            pages.append(page)
        return pages

    @staticmethod
    def _key(job: Job, pages: list[int], index: int) -> tuple[int, ...]:
        before = pages[index - 1] if index else -1
        return before, *job.ids[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]

    def _prefill(self, tile: Tile, step: Step) -> None:
        super()._prefill(tile, step)
        job, index = tile.job, tile.start // PAGE_SIZE
        if tile.end - tile.start == PAGE_SIZE and (key := self._key(job, job.pages, index)) not in self.page_of:
            self.page_of[key], self.key_of[job.pages[index]] = job.pages[index], key

    def _free(self, job: Job) -> None:
        """Whoever holds a page holds the one before it, so no key outlives the page that it names."""
        for page in job.pages:
            if self.allocator.references[page] == 1 and page in self.key_of:
                del self.page_of[self.key_of.pop(page)]
        super()._free(job)


# ---- A step as numbers: the plan ----------------------------------------------------------------------------
# Python would take several times longer to launch a step's kernels than the GPU to run them, so steps are replayed
# as CUDA graphs. A graph has fixed sizes and addresses. So sizes are rounded up to a few shapes, and all else is
# in one buffer on the device, the plan, which one copy rewrites. Here with pages of 4:
#
#                    decode rows       tile of D       tile of D
#      job           A   B   D   -     D  D  D  D      -  -  D  D       Rows marked - are padding: they are
#      position      9   5   6   0     0  1  2  3      0  0  4  5       worked on, and written nowhere.
#      slot          29  13  10  -1    0  1  2  3      -1 -1 8  9
#      length        10  6   7   0     4               6                To attention, a decode row or a tile is a
#      table         A's B's D's -     D's             D's              sequence, and its rows the LAST tokens.


class Plan(NamedTuple):
    """NumPy arrays on the host, and tensors on the device. The wider types come first, so that all are aligned."""

    ids: Any
    positions: Any
    slots: Any
    seed: Any
    top_k: Any
    temperature: Any
    top_p: Any
    lengths: Any
    table: Any

    @classmethod
    def blank(cls, seats: int, tiles: int, width: int) -> "Plan":
        rows = seats + tiles * PAGE_SIZE
        return cls(
            ids=np.zeros(rows, np.int64),
            positions=np.zeros(rows, np.int64),
            slots=np.full(rows, -1, np.int64),
            seed=np.zeros(seats, np.int64),
            top_k=np.zeros(seats, np.int64),
            temperature=np.zeros(seats, np.float32),
            top_p=np.zeros(seats, np.float32),
            lengths=np.zeros(seats + tiles, np.int32),
            table=np.zeros((seats + tiles, width), np.int32),
        )


def round_up(n: int) -> int:
    """To the next of 0, 1, 2, 3, 4, 6, 8, 12, 16, 24, ...: few shapes, and under a third of any is padding."""
    unit = 1 << max(n.bit_length() - 2, 0)
    return ceil_div(n, unit) * unit


def lay_out(step: Step) -> Plan:
    """A step with tiles has all the seats, or there would be a graph for each pair of sizes."""
    jobs, n = step.decodes, len(step.decodes)
    seats = round_up(step.limit if step.tiles else n + len(step.finished))
    plan = Plan.blank(seats, round_up(len(step.tiles)), round_up(step.width))
    if jobs:
        plan.ids[:n] = [job.ids[-1] for job in jobs]
        plan.positions[:n] = [job.cached for job in jobs]
        plan.slots[:n] = [job.pages[-1] * PAGE_SIZE + job.cached % PAGE_SIZE for job in jobs]
        plan.lengths[:n] = plan.positions[:n] + 1
        settings = zip(*(job.request.sampling for job in jobs))
        plan.temperature[:n], plan.top_k[:n], plan.top_p[:n], plan.seed[:n] = settings
    for row, job in enumerate(step.finished, n):
        plan.lengths[row] = job.cached
    for row, job in enumerate(jobs + step.finished):
        plan.table[row, : len(job.pages)] = job.pages
    for i, (job, start, end) in enumerate(step.tiles):
        stop, index = seats + (i + 1) * PAGE_SIZE, start // PAGE_SIZE
        rows, offsets = slice(stop - (end - start), stop), np.arange(end - start)
        plan.ids[rows] = job.ids[start:end]
        plan.positions[rows] = start + offsets
        plan.slots[rows] = job.pages[index] * PAGE_SIZE + offsets
        plan.lengths[seats + i] = end
        plan.table[seats + i, : index + 1] = job.pages[: index + 1]
    return plan


# ---- A model on packed rows ---------------------------------------------------------------------------------
# Every layer but attention treats its rows one by one, and does not care whose they are. So this is the prefill
# of recipes 08 and 14, with a position for each row, and with attention left to the caller.

# attention(layer, q, k, v, scale) takes and gives [rows, heads, d].
Attention = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


class Family(NamedTuple):
    """forward(ids, positions, attention, n) runs all rows, and gives fp32 logits for the first n."""

    forward: Callable[[Tensor, Tensor, Attention, int], Tensor]
    kv_heads: int


EMBED_ROWS = Kernel(r"""
// A block for each row.
extern "C" __global__ void embed_rows(const i64* ids, const i64* positions, const T* tokens, const float* places,
                                      float* x, int width) {
    const T* token = tokens + ids[blockIdx.x] * width;
    const float* place = places + positions[blockIdx.x] * width;
    for (int c = threadIdx.x; c < width; c += blockDim.x) {
        x[i64(blockIdx.x) * width + c] = token[c] + place[c];
    }
}
""")


def gpt2_forward(model: Any, ids: Tensor, positions: Tensor, attention: Attention, n: int) -> Tensor:
    recipe, config, T, device = load_recipe("08"), model.config, model.tokens.dtype, ids.device
    rows, width = len(ids), config.width
    x = empty((rows, width), torch.float32, device)
    EMBED_ROWS(rows, 256, (ids, positions, model.tokens, model.positions, x, width), T=T)
    qkv, hidden = empty((3, rows, width), T, device), empty((rows, config.hidden), T, device)
    q, k, v = qkv.unflatten(2, (config.heads, config.head_size))
    for i, block in enumerate(model.blocks):
        recipe.batched(block.qkv, x, qkv[0], recipe.Slot(qkv[1:, None]))  # k and v, as a cache of one wide head
        recipe.batched(block.projection, attention(i, q, k, v, config.attention_scale(i)).flatten(1), x)
        recipe.batched(block.up, x, hidden)
        recipe.batched(block.down, hidden, x)
    logits = empty((n, config.vocabulary), torch.float32, device)
    recipe.batched(model.head, x[:n], logits)
    return logits


def llama_forward(model: Any, ids: Tensor, positions: Tensor, attention: Attention, n: int) -> Tensor:
    recipe, scale = load_recipe("14"), model.config.head_size**-0.5
    x = recipe.embed(model, ids)
    recipe.run_blocks(model, x, positions, lambda i, q, k, v: attention(i, q, k, v, scale))
    return recipe.head_logits(model, x[:n])


def family_of(model: Any) -> Family:
    """`model` is what `pack` makes in recipe 08 or 14."""
    if isinstance(model.config, gpt2.Config):
        return Family(partial(gpt2_forward, model), model.config.heads)
    return Family(partial(llama_forward, model), model.config.kv_heads)


# ---- The worker: the pool, and a step on the device ---------------------------------------------------------

FEED_BACK = Kernel(r"""
// A thread for each decode row. When the host wrote the plan, the last step had not yet drawn its tokens. In their
// place stands ~row, which is negative: so a token gets from one step to the next without leaving the device.
extern "C" __global__ void feed_back(i64* ids, const i64* drawn, int seats) {
    i64 row = global_thread_id();
    if (row < seats && ids[row] < 0) {
        ids[row] = drawn[~ids[row]];
    }
}
""")


class StepGraphs(Graphs):
    KEPT = 128  # a run has about 25 shapes


class Worker:
    """Runs the steps of any scheduler that has no more than this batch limit and these pages."""

    def __init__(self, model: Any, limit: int, pages: int) -> None:
        config, self.family, self.device = model.config, family_of(model), model.tokens.device
        shape = (config.layers, 2, pages, PAGE_SIZE, self.family.kv_heads, config.head_size)
        self.pages, self.pool = pages, empty(shape, model.tokens.dtype, self.device)
        largest = Plan.blank(*map(round_up, (limit, MAX_TILES, ceil_div(config.context, PAGE_SIZE))))
        self._plan = empty((sum(array.nbytes for array in largest),), torch.uint8, self.device)
        self._drawn = empty(largest.seed.shape, torch.int64, self.device).zero_()
        self._graphs = StepGraphs(self.device) if self.device.type == "cuda" else None

    def launch(self, step: Step) -> Callable[[], list[int]]:
        """Three calls, none of which waits: copy the plan in, replay a graph, copy the tokens out."""
        plan = lay_out(step)
        data = torch.from_numpy(np.concatenate([array.reshape(-1).view(np.uint8) for array in plan]))
        if self._graphs is None:
            self._plan[: len(data)] = data
            self._run(plan)
            return self._drawn.clone().tolist
        self._plan[: len(data)].copy_(data.pin_memory(), non_blocking=True)
        self._graphs.run((len(plan.seed), plan.table.shape), partial(self._run, plan))
        tokens = self._drawn.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(self.device).record_event()

        def wait() -> list[int]:
            arrived.synchronize()
            return tokens.tolist()

        return wait

    def _run(self, on_host: Plan) -> None:
        """Only the shapes of `on_host` may be used: a graph replays these launches for other plans."""
        sizes = [array.nbytes for array in on_host]
        parts = zip(self._plan[: sum(sizes)].split(sizes), map(torch.from_numpy, on_host))
        plan = Plan._make(part.view(like.dtype).view(like.shape) for part, like in parts)
        seats = len(plan.seed)
        FEED_BACK(ceil_div(seats, 32), 32, (plan.ids, self._drawn, seats))
        logits = self.family.forward(plan.ids, plan.positions, partial(self._attention, plan), seats)
        # A draw depends on the request's seed and position, and not on its row: as it does when it runs alone.
        settings = {"temperature": plan.temperature, "top_k": plan.top_k, "top_p": plan.top_p, "seed": plan.seed}
        load_recipe("09").sample(logits, **settings, offset=plan.positions[:seats], out=self._drawn[:seats])

    def _attention(self, plan: Plan, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """A tile's rows go through the keys together. As decode rows, each would read them all for itself."""
        paged, pools, seats = load_recipe("03"), self.pool[layer], len(plan.seed)
        paged.write_slots(k, v, plan.slots, *pools)
        decoded = paged.paged_attention(q[:seats], *pools, plan.table[:seats], plan.lengths[:seats], scale=scale)
        if len(q) == seats:
            return decoded

        def as_tiles(x: Tensor) -> Tensor:
            return x[seats:].unflatten(0, (-1, PAGE_SIZE)).transpose(1, 2)

        prefilled = paged.paged_attention(
            as_tiles(q), *pools, plan.table[seats:], plan.lengths[seats:], scale=scale
        )
        out = empty(q.shape, q.dtype, q.device)
        out[:seats] = decoded
        as_tiles(out).copy_(prefilled)
        return out


# ---- The recipe's function, and the run ---------------------------------------------------------------------


class Server:
    """model.generate on a list: the last rung. The pool and the graphs are made on first use, and then kept."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.worker: Worker | None = None

    def __call__(self, requests: Sequence[Request], end_tokens: Collection[int] = ()) -> list[list[int]]:
        needs = sorted(filter(None, map(pages_for, requests)))[-BATCH_LIMIT:]
        if not needs:
            return [[] for _ in requests]
        pages = max(needs[-1], min(round_up(sum(needs) + len(needs)), self._affordable_pages()))
        if self.worker is None or self.worker.pages < pages:
            self.worker = None  # the old pool goes before the new one comes
            self.worker = Worker(self.model, BATCH_LIMIT, pages)
        return SharedPrefixes(requests, len(needs), self.worker.pages).serve(self.worker.launch, end_tokens).tokens

    def _affordable_pages(self) -> int:
        """Half of the GPU's free memory. With fewer pages than the requests could use, fewer run at once."""
        config, tokens = self.model.config, self.model.tokens
        if not tokens.is_cuda:
            return BATCH_LIMIT * ceil_div(config.context, PAGE_SIZE)
        page_bytes = config.cache_elements // config.context * PAGE_SIZE * tokens.element_size()
        return torch.cuda.mem_get_info(tokens.device)[0] // 2 // page_bytes


def pack_gpt2(weights: gpt2.Weights, precision: str, device: torch.device) -> Any:
    """The model that the run serves. Recipe 08 is loaded only now: a Llama has no need of it."""
    return load_recipe("08").pack(weights, precision, device)


# The reference is the plain forward pass on one request at a time: see common/models/serving_studies.py.
RUNGS = [
    Rung("alone", "one request at a time", OneAtATime),
    Rung("static", "a whole batch runs until its last answer ends", StaticBatches),
    Rung("shrinking", "a finished request leaves its batch", ShrinkingBatches),
    Rung("continuous", "a free seat is taken in the next step", Continuous),
    Rung("prefixes", "equal beginnings share their pages", SharedPrefixes),
]
RECIPE = ServingRecipe(RUNGS, Worker, pack_gpt2).recipe()

if __name__ == "__main__":
    main(RECIPE)
