"""15 Continuous batching: a serving engine, in which requests join and leave the batch at every step.

Problem   Answer requests that arrive and leave at any time, each a prompt with settings of its own, with any model
          in any precision. Their keys and values share one pool of pages. Each must get the text that it would
          get alone.
Cost      A step reads every weight once, whether it serves one request or hundreds, and then each request's own
          keys and values. One at a time, there is a step for each new token. A static batch takes as many steps
          as its longest answer: if lengths are spread evenly, nearly half of its rows are padding.
Idea      Choose the batch afresh for every step [1], and hand out memory a page at a time [2]:

              step:
                  give a page to each running request that has filled its last
                      if none is free, preempt the newest: free its pages, and put it back in the queue
                  while the budget of tokens lasts, and there are pages for the next prompt: admit it
                  rows = a token of each running request, then the new prompts' tokens      one pass for both [3]
                  queue the pass: only attention knows which row belongs to whom
                  free the pages of each request that will then be complete
                  read the tokens of the step BEFORE, while this one runs

Paper     [1] Yu et al. 2022, Orca, section 3        https://www.usenix.org/conference/osdi22/presentation/yu
          [2] Kwon et al. 2023, PagedAttention, sections 4.4 and 4.5                https://arxiv.org/abs/2309.06180
          [3] Agrawal et al. 2023, Sarathi: chunked prefills                        https://arxiv.org/abs/2308.16369

              in the papers                    here                   held in
              iteration-level scheduling [1]   Scheduler.next_step    the host
              selective batching [1]           PagedCache.attend      global memory: the plan of a step
              recomputation [2]                Scheduler.make_room    the host keeps the ids, and nothing else

          [1] reserves a request's longest length when it is admitted. Like [2], we take only what it needs now.
Borrows   From recipe 09: penalize and sample. The forward pass is the decoder of common/models, with the attention
          of recipe 03. A request that is alone gets the fused step of recipe 08, 14 or 16, and a few share 14's.
Limits    Requests are served in order, and a prefix is shared in whole pages. The choice of GEMM kernel follows
          the number of rows, so sums are rounded differently in company, and a near tie between two tokens may go
          the other way: rarely in fp32, now and then in 16 bits. Larger servers add priorities, swap pages out to
          the host, and run prefill and decoding on different GPUs.
Try       1. Run with --shape pages=512. The pool, not the batch limit, now decides how many requests run, and
             some are preempted. On a GPU, every answer is still complete, and passes its check.
          2. Run with --shape budget=64. Prompts trickle in, seats stay empty, and the steps multiply.
          3. In `SharedPrefixes.key`, leave out `before`. Now --check fails: equal tokens do not have equal keys
             and values, unless all that came before them is equal too.
"""

import gc
import random
import statistics
import threading
import time
from array import array
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, islice, product, repeat
from typing import Any, NamedTuple

from kernel_cookbook import bench, book, models
from kernel_cookbook.bench import Finding, Mismatch, Recipe, Row, Rung, Session, Study, Table, display, main
from kernel_cookbook.inputs import ceil_div, check_counts, power_of_two_from
from kernel_cookbook.kernel import Kernel, graphs, planning, precompile
from kernel_cookbook.kernel.launch import is_planning
from kernel_cookbook.memory import empty
from kernel_cookbook.models import Config, Decoder, PagedCache, SequenceEngine, States, Weights, free_bytes
from kernel_cookbook.models.answer import MOST_LOGPROBS, NOT_FINITE, Answer, Logprobs, Request
from kernel_cookbook.models.cache import PAGE_SIZE, Pages
from kernel_cookbook.models.progress import working
from kernel_cookbook.models.sequence import Pool, upload
from kernel_cookbook.studies import GPT2, Subject, gpt2_config, peers, reference, trials
from kernel_cookbook.system.failures import first_line

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

BUDGET = 4096  # tokens in a step: enough for efficient products, and few enough that the decodes do not wait long
MIXED_CHUNKS = (8, 64, 256)  # the numbers of chunks, below the limit, for which a step with a prompt has graphs
LIMIT = 1024  # requests in a step: each needs a row of logits

# ---- Jobs and steps -----------------------------------------------------------------------------------------
# A job is a list of ids, of which the first `cached` have their keys and values in the pool. A step takes a chunk
# of the others from each job. If the chunk ends with the job's last id, the step draws the next one.
#
#      ids      [ . . . . . . . . | . . . . . . . . | . . . . . ]
#                 cached            this chunk        the next, which draws
#
# So a decode step, a new prompt, a long prompt that is spread over several steps, one whose first pages are
# shared, and a preempted request that starts again are all the same thing.
#
# The host plans a step while the one before is still drawing its tokens. In place of such a token it writes ~row,
# that is -1 - row. No token is negative, so the device knows to fetch it from that row's draw.


class Job:
    """A request, and how far it has got."""

    def __init__(self, answer: Answer, may_share: bool = True) -> None:
        self.answer, self.request = answer, answer.request
        self.ids = [*self.request.prompt, *answer.ids]  # those that the host has seen
        self.length = len(self.ids)  # with those that the queued steps will draw
        self.end = len(self.request.prompt) + self.request.max_tokens  # its length when it is complete
        self.most_pages = pages_for(self.request)
        self.cached = 0
        self.row = 0  # of its latest draw
        self.seat = -1  # a number that is its own while it runs: a model with recurrent layers keeps a state there
        self.pages = array("i")
        self.shift = 0  # is added to its positions: see Engine.lengthen
        self.is_over = False  # any draws that are still on their way are thrown away
        self.may_share, self.has_shared = may_share, False  # this line and the next are for rung 5
        self.listed, self.prefix = 0, -1


class Chunk(NamedTuple):
    job: Job
    start: int  # the position of its first id
    ids: list[int]


Step = list[Chunk]
Drawn = tuple[list[int], list[Logprobs | None] | None]  # for each row: its token, and its log probabilities
Wait = Callable[[], Drawn]  # waits until a queued step has run


def pages_for(request: Request) -> int:
    """The most that it can come to hold. Its last token is never fed back, and needs no slot."""
    return ceil_div(len(request.prompt) + request.max_tokens - 1, PAGE_SIZE) if request.max_tokens else 0


# ---- What all rungs share: pages, chunks and preemption -----------------------------------------------------
# This is plain Python. It knows no model, and of the GPU only that steps run in the order in which they are
# queued. So a page is free as soon as the last step that uses it is queued, long before that step has run.


class Scheduler:
    """Decides what each step does. The rungs differ in when a job may start, and when it leaves."""

    def __init__(self, limit: int, pages: int, budget: int = BUDGET) -> None:
        check_counts(1, limit=limit, pages=pages, budget=budget)
        self.limit, self.pages, self.budget = limit, pages, budget
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # oldest first
        self.free_seats = list(reversed(range(limit)))
        self.free_pages = OrderedDict.fromkeys(range(pages))  # taken from the front, and returned to the back
        self.holders = [0] * pages
        self.preemptions = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def next_step(self) -> Step:
        """Only the newest running job can have more than one id left, so a prompt never holds up a decode."""
        for job in [job for job in self.running if job.cached == len(job.pages) * PAGE_SIZE]:
            while job.pages and not self.free_pages:
                self.make_room()
            if job.pages:  # or it was preempted itself
                self.reserve(job, job.cached + 1)
        step: Step = []
        left = self.tokens_allowed()
        while left and (len(step) < len(self.running) or (self.waiting and self.admit())):
            job = self.running[len(step)]
            ids = job.ids[job.cached : job.cached + left]
            if job.length > len(job.ids) and len(ids) < left:
                ids.append(~job.row)
            step.append(Chunk(job, job.cached, ids))
            job.cached += len(ids)
            left -= len(ids)
            if len(ids) > 1:
                self.list_pages(job)
        return step

    def advance(self, step: Step) -> list[Job | None]:
        """Goes on as if the step had run. Gives the job that each row draws for, if any."""
        draws = [job if job.cached == job.length else None for job, _, _ in step]
        for row, job in enumerate(draws):
            if job:
                job.row = row
                job.length += 1
                if job.length == job.end:
                    self.finish(job)
        return draws

    def tokens_allowed(self) -> int:
        return self.budget

    def admit(self) -> bool:
        """Starts the first job in the queue, or says that it must wait."""
        raise NotImplementedError

    def start_next(self, shared: Sequence[int] = ()) -> bool:
        """Admission by free pages. `shared` are pages that already hold the job's first tokens."""
        job = self.waiting[0]
        needed = ceil_div(job.length, PAGE_SIZE) - sum(self.holders[page] > 0 for page in shared)
        # Each running job will soon want another page. Taking those too would only get this one preempted.
        if not self.free_seats or needed + len(self.running) > len(self.free_pages):
            return False
        for page in shared:
            self.holders[page] += 1
            self.free_pages.pop(page, None)
        job.seat, job.pages, job.cached = self.free_seats.pop(), array("i", shared), len(shared) * PAGE_SIZE
        self.reserve(job, job.length)
        self.running.append(self.waiting.popleft())
        return True

    def reserve(self, job: Job, slots: int) -> None:
        while len(job.pages) * PAGE_SIZE < slots:
            job.pages.append(self.take_page())

    def take_page(self) -> int:
        page, _ = self.free_pages.popitem(last=False)
        self.holders[page] = 1
        return page

    def make_room(self) -> None:
        """Preempts the newest job. Its ids so far become a prompt, which is far quicker to prefill than to make.

        The oldest job is never preempted, and fits the pool by itself. So every request comes to an end.
        """
        self.preempt(self.running[-1])

    def preempt(self, job: Job) -> None:
        self.running.remove(job)
        self.free(job)
        self.waiting.appendleft(job)
        self.preemptions += 1

    def finish(self, job: Job) -> None:
        self.running.remove(job)
        self.free(job)

    def remove(self, job: Job) -> None:
        """For a job that ends before its full length. It may be anywhere."""
        if job in self.running:
            self.finish(job)
        elif job.length < job.end and job in self.waiting:
            self.waiting.remove(job)

    def free(self, job: Job) -> None:
        for page in reversed(job.pages):
            self.holders[page] -= 1
            if not self.holders[page]:
                self.free_pages[page] = None
        self.free_seats.append(job.seat)
        job.pages = array("i")

    def list_pages(self, job: Job) -> None:
        """For rung 5: lets other jobs find the pages that this one has filled."""

    def forget_pages(self) -> None:
        """For rung 5: no page that was filled so far will be found again."""


# ---- Rung 1: one at a time ----------------------------------------------------------------------------------
# Each step reads the whole model to make one token.


class OneAtATime(Scheduler):
    def admit(self) -> bool:
        return not self.running and self.start_next()


# ---- Rung 2: static batches ---------------------------------------------------------------------------------
# Fill the seats, and run them all until the last answer is complete, as transformers.generate does. A request
# that ends early stays as padding (x): its row is worked on, and the result thrown away. We spare it two other
# costs of padding: prompts are not made one length, and a finished request's cache does not go on growing.
#
#      seat 0   A A A A A A A A D D x x x
#      seat 1   B B x x x x x x E E E E E          13 steps, 39 rows
#      seat 2   C C C x x x x x F F F x x


class StaticBatches(Scheduler):
    def __init__(self, limit: int, pages: int, budget: int = BUDGET) -> None:
        super().__init__(limit, pages, budget)
        self.seats_left = 0  # in the batch that is now being filled
        self.padding: list[Job] = []

    def admit(self) -> bool:
        if not self.running:
            self.seats_left = self.limit
        admitted = self.seats_left > 0 and self.start_next()
        self.seats_left = self.seats_left - 1 if admitted else 0
        return admitted

    def next_step(self) -> Step:
        return super().next_step() + [Chunk(job, job.cached - 1, [0]) for job in self.padding]

    def finish(self, job: Job) -> None:
        self.running.remove(job)
        self.padding.append(job)
        while self.padding and not self.running:
            self.free(self.padding.pop())

    def make_room(self) -> None:
        if self.padding:
            self.free(self.padding.pop())
        else:
            super().make_room()


# ---- Rung 3: shrinking batches ------------------------------------------------------------------------------
# With pages, a sequence is only a row of a table, and leaving it out of the next step moves no data. That saves
# the reads of its keys and values, which in a large batch outweigh the weights. But nobody takes its seat.
#
#      seat 0   A A A A A A A A D D . . .
#      seat 1   B B . . . . . . E E E E E          13 steps, 23 rows
#      seat 2   C C C . . . . . F F F . .


class ShrinkingBatches(StaticBatches):
    finish = Scheduler.finish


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
        return self.start_next()


# ---- Rung 5: shared prefixes --------------------------------------------------------------------------------
# Requests often begin alike: with a system prompt, or with the earlier turns of a chat. A page's keys and values
# depend only on its tokens and on all tokens before them. So give every prefix of whole pages a number, which
# stands for those earlier tokens, and a dictionary finds a prefix one page at a time:
#
#      (none, "You are a") -> prefix 0 in page 7          (0, "helpful bot.") -> prefix 1 in page 2
#
# A shared page is full, so nobody writes to it again, and it needs no copy-on-write. It is listed as soon as its
# chunk is in a step: each layer writes all rows' keys before any row attends, so even that step can share it.
# A page stays listed when it is freed, until it is taken for something else. The free pages are a queue, so the
# least recently used goes first, and the end of a prefix goes before its beginning.


class SharedPrefixes(Scheduler):
    def __init__(self, limit: int, pages: int, budget: int = BUDGET) -> None:
        super().__init__(limit, pages, budget)
        self.found: dict[tuple[int, ...], tuple[int, int]] = {}  # key -> the prefix's number, and its last page
        self.key_of: dict[int, tuple[int, ...]] = {}
        self.prefixes = 0  # no number is used twice, so a key cannot come to mean another prefix

    @staticmethod
    def key(before: int, job: Job, index: int) -> tuple[int, ...]:
        return before, *job.ids[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]

    def admit(self) -> bool:
        """The page of the last id is never shared: that id has to run, in order to draw, and it writes there."""
        job, prefix, shared = self.waiting[0], -1, []
        for index in range((job.length - 1) // PAGE_SIZE if job.may_share and self.free_seats else 0):
            if not (found := self.found.get(self.key(prefix, job, index))):
                break
            prefix, page = found
            shared.append(page)
        if not self.start_next(shared):
            return False
        job.listed, job.prefix = len(shared), prefix
        job.has_shared |= bool(shared)
        if job.length == len(job.request.prompt):
            job.answer.cached_tokens = job.cached
        return True

    def tokens_allowed(self) -> int:
        """A lone prompt's last page gets a step of its own, as it will if the prompt comes again.

        The sums are then rounded alike both times, so the same call writes the same text.
        """
        if len(self.running) + len(self.waiting) == 1 and (self.running or self.admit()):
            job = self.running[0]
            last_page = (len(job.request.prompt) - 1) // PAGE_SIZE * PAGE_SIZE
            if job.cached < last_page and job.request.max_tokens > 1:
                return min(last_page - job.cached, self.budget)
        return self.budget

    def list_pages(self, job: Job) -> None:
        while (job.listed + 1) * PAGE_SIZE <= min(job.cached, len(job.ids)):
            key, page = self.key(job.prefix, job, job.listed), job.pages[job.listed]
            if key not in self.found:
                self.found[key], self.key_of[page] = (self.prefixes, page), key
                self.prefixes += 1
            job.listed, job.prefix = job.listed + 1, self.found[key][0]

    def forget_pages(self) -> None:
        self.found.clear()
        self.key_of.clear()

    def take_page(self) -> int:
        if (page := super().take_page()) in self.key_of:
            del self.found[self.key_of.pop(page)]
        return page

    def free(self, job: Job) -> None:
        self.list_pages(job)  # those of its answer too, for the next turn of a chat
        unlisted = job.pages[job.listed :]
        super().free(job)
        for page in unlisted:  # nobody will ask for these, so they are the first to be used again
            self.free_pages.move_to_end(page, last=False)


# ---- A step as numbers: the plan ----------------------------------------------------------------------------
# Python would take several times longer to launch a step's kernels than the GPU to run them, so steps are replayed
# as CUDA graphs. A graph has fixed sizes and addresses. So the numbers of chunks and tokens are rounded up to a
# few shapes, and all else is in one buffer on the device, the plan, which one copy rewrites. The host writes as
# little as it can, and the step's first kernel works out the rest. Here with pages of 4, and - for padding:
#
#                                         A     B     D           -
#      the plan      offsets              0     1     2           5   5      Chunk b has the rows from offsets[b]
#                    lengths              10    6     3           0          up to offsets[b + 1]. They are the
#                    ids                  ~0    ~1    11 42 7     -          last of its job's lengths[b] tokens.
#                    pages                4 1 7 | 5 3 | 2
#      worked out    positions            9     5     0  1  2     0
#                    slots                29    13    8  9  10    -1


class Shape(NamedTuple):
    chunks: int
    tokens: int
    is_mixed: bool  # if not, every chunk is one token

    @classmethod
    def of(cls, chunks: int, tokens: int, limit: int) -> "Shape":
        """A mixed step rounds its chunks far up, or there would be a graph for each pair of sizes."""
        if chunks == tokens:
            return cls(round_up(chunks), round_up(chunks), False)
        coarse = next(n for n in (*MIXED_CHUNKS, limit) if n >= chunks)
        return cls(round_up(min(coarse, limit)), round_up(tokens), True)


def round_up(n: int) -> int:
    """To the next of 1, 2, 3, 4, 6, 8, 12, ... 256, and then in finer steps, since there padding costs time."""
    unit = 1 << max(n.bit_length() - (2 if n <= 256 else 3), 0)
    return ceil_div(n, unit) * unit


def lay_out(step: Step, shape: Shape) -> "array[int]":
    """offsets, page_offsets, lengths, seats, shifts, ids and pages, one after another."""
    jobs, starts, ids = zip(*step)
    pages, sizes, padding = [job.pages for job in jobs], list(map(len, ids)), [0] * (shape.chunks - len(step))
    plan = array("i", accumulate(sizes + padding, initial=0))
    plan.extend(accumulate([*map(len, pages), *padding], initial=0))
    plan.extend([start + size for start, size in zip(starts, sizes)] + padding)
    plan.extend([job.seat for job in jobs] + [-1] * len(padding))
    plan.extend([job.shift for job in jobs] + padding)
    plan.extend([*chain.from_iterable(ids), *repeat(0, shape.tokens - sum(sizes))])
    plan.frombytes(b"".join(pages))
    return plan


UNPACK = Kernel(r"""
// A block for each chunk, and one more for the rows that are padding.
extern "C" __global__ void unpack(const int* offsets, const int* page_offsets, const int* lengths,
                                  const int* shifts, const int* planned_ids, const int* pages, const i64* drawn,
                                  i64* ids, i64* positions, i64* slots, i64* history, int* table,
                                  i64* draw_positions, int width, int tokens) {
    int b = blockIdx.x;
    if (b == gridDim.x - 1) {
        for (int row = offsets[b] + threadIdx.x; row < tokens; row += blockDim.x) {
            ids[row] = 0;
            positions[row] = 0;
            slots[row] = -1;
        }
        return;
    }
    if (threadIdx.x == 0) {
        draw_positions[b] = max(lengths[b] - 1, 0);
    }
    pages += page_offsets[b];
    for (int i = threadIdx.x; i < page_offsets[b + 1] - page_offsets[b]; i += blockDim.x) {
        table[i64(b) * width + i] = pages[i];
    }
    for (int row = offsets[b] + threadIdx.x; row < offsets[b + 1]; row += blockDim.x) {
        // A token gets from one step to the next without leaving the device. A failed draw gave -1.
        int planned = planned_ids[row];
        i64 id = planned >= 0 ? planned : max(drawn[~planned], i64(0));
        int position = lengths[b] - (offsets[b + 1] - row);
        i64 slot = i64(pages[position / PAGE_SIZE]) * PAGE_SIZE + position % PAGE_SIZE;
        ids[row] = id;
        positions[row] = position + shifts[b];
        slots[row] = slot;
        history[slot] = id;  // for the penalties
    }
}
""")

LAST_ROWS = Kernel(r"""
// Only the last token of a chunk needs logits. A thread for each element of each chunk's last state.
extern "C" __global__ void last_rows(const T* states, const int* offsets, T* last, int width) {
    int b = blockIdx.x;
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    if (c < width) {
        last[i64(b) * width + c] = states[i64(max(offsets[b + 1] - 1, 0)) * width + c];
    }
}
""")

LOG_PROBABILITIES = Kernel(r"""
// A block for each row. Entry 0 of its results is for the token that was drawn, and the likeliest ones follow.
extern "C" __global__ void log_probabilities(const float* logits, const i64* drawn, const i64* wanted,
                                             float* values, int* ids, int V, int entries) {
    i64 b = blockIdx.x;
    if (wanted[b] < 0 || drawn[b] < 0) {
        return;
    }
    const float* x = logits + b * V;
    float m = -INFINITY;
    for (int i = threadIdx.x; i < V; i += blockDim.x) {
        m = max(m, x[i]);
    }
    m = block_max(m);
    float l = 0.0f;
    for (int i = threadIdx.x; i < V; i += blockDim.x) {
        l += expf(x[i] - m);
    }
    float log_l = logf(block_sum(l));

    float logit = x[drawn[b]];
    int id = int(drawn[b]);
    for (int entry = 0; entry <= wanted[b]; entry++) {
        if (entry > 0) {  // find the best token behind the one before. Of equal logits, the lower id is ahead.
            float best = -INFINITY;
            int best_id = V;
            for (int i = threadIdx.x; i < V; i += blockDim.x) {
                bool is_behind = entry == 1 || x[i] < logit || (x[i] == logit && i > id);
                if (is_behind && x[i] > best) {
                    best = x[i];
                    best_id = i;
                }
            }
            logit = block_max(best);
            id = -block_max(best == logit ? -best_id : -V);  // V, if no token is left
        }
        if (threadIdx.x == 0) {
            values[b * entries + entry] = logit - m - log_l;
            ids[b * entries + entry] = id;
        }
    }
}
""")


# ---- The worker: the pool, and a step on the device ---------------------------------------------------------
# Every layer but attention treats its rows one by one, and does not care whose they are. So a step is the same
# forward pass as a prefill, with a position for each row, and with a cache that knows the plan. The worker does
# not know what a page holds.
#
# With only a few rows, the number of kernels counts for more than their arithmetic. Then recipe 14's fused pass,
# which has half as many, takes the decoder's place, on the same plan and the same pages.


class StepGraphs(graphs.Graphs):
    KEPT = 512  # more than there are shapes


class Worker:
    """Runs the steps of any scheduler that has no more than this limit, these pages and this budget."""

    def __init__(
        self, decoder: Decoder, limit: int, pages: int, budget: int = BUDGET, fused: SequenceEngine | None = None
    ) -> None:
        self.fused = fused
        self.decoder, self.device, self.limit, self.budget = decoder, decoder.weights.device, limit, budget
        self.pool = PagedCache.allocate(decoder.weights, pages, PAGE_SIZE)
        self.recurrent = States.allocate(decoder.weights, limit)
        self.graphs = StepGraphs(self.device) if self.device.type == "cuda" else None
        self.compiled: set[tuple[Any, ...]] = set()
        B, tokens, width = round_up(limit), round_up(budget + limit), ceil_div(decoder.config.context, PAGE_SIZE)

        def buffer(dtype: torch.dtype, *shape: int) -> Tensor:
            return empty(shape, dtype, self.device)

        self.plan, self.table = buffer(torch.int32, (5 + width) * B + 2 + tokens), buffer(torch.int32, B, width)
        self.table.fill_(-1)
        self.ids, self.positions, self.slots = (buffer(torch.int64, tokens) for _ in range(3))
        self.history = buffer(torch.int64, pages, PAGE_SIZE)  # the id in each slot
        self.states = buffer(decoder.weights.precision.activations, B, decoder.config.width)
        self.draw_positions, self.drawn = buffer(torch.int64, B), buffer(torch.int64, B).zero_()
        self.reals, self.integers = buffer(torch.float32, 7 * B), buffer(torch.int64, 3 * B)  # the rows' settings
        self.logprobs, self.likeliest = (buffer(t, B, 1 + MOST_LOGPROBS) for t in (torch.float32, torch.int32))
        self.requests: list[Request] | None = None  # whose settings those are
        self.is_penalized = self.has_logprobs = False

    def launch(self, step: Step) -> Wait:
        self.queue(step)
        return self.fetch()

    def queue(self, step: Step) -> None:
        """Nothing here waits: it copies the plan in, and replays one graph or two."""
        tokens = sum([len(ids) for _, _, ids in step])
        shape, rows = Shape.of(len(step), tokens, self.limit), round_up(len(step))
        upload(self.plan, lay_out(step, shape))
        self.load_settings([job.request for job, _, _ in step], rows)
        with working(f"a step of {tokens} tokens", self.device, shape.tokens * self.decoder.config.parameters):
            if self.fused and self.is_few(step, shape, self.fused):
                variant = self.fused.variant(max(start for _, start, _ in step) + 1)
                self.run(self.fused_step, shape, variant, self.is_penalized, self.has_logprobs)
            else:
                self.run(self.forward, shape)
                self.run(self.draw, rows, self.is_penalized, self.has_logprobs)

    @staticmethod
    def is_few(step: Step, shape: Shape, fused: SequenceEngine) -> bool:
        is_small = not shape.is_mixed and shape.tokens <= fused.most_rows
        return is_small and sum(start + 1 for _, start, _ in step) <= fused.most_keys

    def fetch(self) -> Wait:
        """Queues the copy of the last step's results to the host."""
        requests, vocabulary = self.requests or [], self.decoder.config.vocabulary
        results = [self.drawn, self.logprobs, self.likeliest] if self.has_logprobs else [self.drawn]
        arrive = download([result[: len(requests)] for result in results])

        def logprobs(request: Request, token: int, values: list[float], ids: list[int]) -> Logprobs | None:
            if request.logprobs is None:
                return None
            top = islice(zip(ids, values), 1, 1 + request.logprobs)
            return Logprobs(token, values[0], {i: value for i, value in top if i < vocabulary})

        def wait() -> Drawn:
            tokens, *more = arrive()
            return tokens, list(map(logprobs, requests, tokens, *more)) if more else None

        return wait

    def load_settings(self, requests: list[Request], rows: int) -> None:
        """Most steps have the same requests as the step before. Padding has all zeros, which is greedy."""
        if list(map(id, requests)) == list(map(id, self.requests or ())):
            return
        self.requests, padding = requests, [0] * (rows - len(requests))
        temperature, top_k, top_p, seed, min_p, *penalties = zip(*[r.sampling for r in requests], strict=True)
        wanted = [-1 if r.logprobs is None else r.logprobs for r in requests] + [-1] * len(padding)
        self.is_penalized = set(zip(*penalties[:3])) != {(1, 0, 0)}
        self.has_logprobs = max(wanted) >= 0
        reals = [*temperature, *padding, *top_p, *padding, *min_p, *padding]
        if self.is_penalized:
            reals += [*chain.from_iterable(zip(*penalties)), *padding * 4]
        upload(self.reals, array("f", reals))
        upload(self.integers, array("q", [*top_k, *padding, *seed, *padding, *wanted]))

    def run(self, work: Callable[..., None], *sizes: Any) -> None:
        """`work` may use only its arguments: a graph replays its launches for other plans."""
        if self.graphs:
            if sizes not in self.compiled and not is_planning():  # a new shape may need several new kernels
                precompile([partial(work, *sizes)])
                self.compiled.add(sizes)
            self.graphs.run(sizes, partial(work, *sizes))
        else:
            work(*sizes)

    def unpack(self, shape: Shape) -> tuple[Tensor, Tensor, Tensor]:
        """Works out the rest of the plan. Gives its offsets, lengths and seats."""
        B, n, is_mixed = shape
        sizes = [B + 1, B + 1, B, B, B, n]
        offsets, page_offsets, lengths, seats, shifts, planned_ids = self.plan[: sum(sizes)].split(sizes)
        plan = offsets, page_offsets, lengths, shifts, planned_ids, self.plan[sum(sizes) :], self.drawn
        outputs = self.ids, self.positions, self.slots, self.history, self.table, self.draw_positions
        UNPACK(B + 1, 256 if is_mixed else 32, (*plan, *outputs, self.table.shape[1], n), PAGE_SIZE=PAGE_SIZE)
        return offsets, lengths, seats

    def forward(self, shape: Shape) -> None:
        (B, n, is_mixed), width = shape, self.states.shape[1]
        offsets, lengths, seats = self.unpack(shape)
        paging = self.slots[:n], self.table[:B], lengths, offsets if is_mixed else None
        cache = PagedCache(self.pool, *paging, seats, self.recurrent)
        states = self.decoder.forward(self.ids[:n], self.positions[:n], cache)
        LAST_ROWS((B, ceil_div(width, 256)), 256, (states, offsets, self.states, width), T=states.dtype)

    def fused_step(self, shape: Shape, variant: tuple[Any, ...], is_penalized: bool, has_logprobs: bool) -> None:
        assert self.fused
        B, (_, lengths, _) = shape.chunks, self.unpack(shape)
        pages = Pages(self.pool.flatten(2, 3), self.table[:B], self.slots[:B], lengths)
        logits = empty((B, self.decoder.config.vocabulary), torch.float32, self.device)
        self.fused.forward(self.ids[:B], self.positions[:B], pages, logits, *variant)
        self.draw_from(logits, is_penalized, has_logprobs)

    def draw(self, B: int, is_penalized: bool, has_logprobs: bool) -> None:
        self.draw_from(self.decoder.logits(self.states[:B]), is_penalized, has_logprobs)

    def draw_from(self, raw: Tensor, is_penalized: bool, has_logprobs: bool) -> None:
        """A draw depends on the request's seed and position, and not on its row: as it does when it runs alone."""
        B, logits = len(raw), raw
        temperature, top_p, min_p, penalties = self.reals[: 7 * B].split([B, B, B, 4 * B])
        top_k, seed, wanted = self.integers[: 3 * B].split(B)
        positions, drawn = self.draw_positions[:B], self.drawn[:B]
        if is_penalized:
            logits = empty(raw.shape, raw.dtype, raw.device).copy_(raw) if has_logprobs else raw
            book.sampling.penalize(logits, penalties.view(B, 4), self.history, positions, self.table)
        filters = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        book.sampling.sample(logits, **filters, seed=seed, offset=positions, out=drawn, strict=True)
        if has_logprobs:
            V = raw.shape[1]
            arguments = raw, drawn, wanted, self.logprobs, self.likeliest, V, 1 + MOST_LOGPROBS
            LOG_PROBABILITIES(B, min(32 * ceil_div(V, 128), 1024), arguments)

    def record_graphs(self) -> None:
        """Runs every shape on an empty plan, so that no request has to wait for a compiler or a recording."""
        chunks, tokens = ({round_up(n) for n in range(1, most + 1)} for most in (self.limit, self.budget))
        mixed = [(b + 1, n) for b in (0, *MIXED_CHUNKS) for n in tokens if b < self.limit and n > b + 1]
        shapes = {Shape.of(b, n, self.limit) for b, n in [*zip(chunks, chunks), *mixed]}
        work = [partial(self.run, self.forward, shape) for shape in sorted(shapes, reverse=True)]
        if fused := self.fused:
            few = [Shape.of(b, b, self.limit) for b in chunks if b <= fused.most_rows]
            for variant in {fused.variant(1), fused.variant(fused.context)}:
                work += [partial(self.run, self.fused_step, shape, variant, False, False) for shape in few]
        work += [partial(self.run, self.draw, B, False, False) for B in sorted(chunks, reverse=True)]
        self.requests = None
        for numbers in (self.plan, self.reals, self.integers):
            numbers.zero_()
        precompile(work)
        self.compiled.update(run.args[1:] for run in work)
        for run in work:
            run()


def download(tensors: list[Tensor]) -> Callable[[], list[Any]]:
    """Queues copies to the host. The result waits for them, and gives lists."""
    copies = [x.to("cpu", non_blocking=True, copy=True) for x in tensors]
    arrived = torch.cuda.current_stream(tensors[0].get_device()).record_event() if tensors[0].is_cuda else None

    def wait() -> list[Any]:
        if arrived:
            arrived.synchronize()
        return [copy.tolist() for copy in copies]

    return wait


# ---- The recipe's functions: add, abort and step ------------------------------------------------------------
# Any thread may add or abort a request. That only leaves a note, which the next step reads. There is no thread in
# the background: of all the threads that wait for an answer, one takes the steps for everybody, and when its own
# answer is complete it wakes another. A server instead calls `step` in a loop of its own.


class Status(NamedTuple):
    running: int
    waiting: int
    pages: int
    free_pages: int
    preemptions: int


def check_fits(request: Request, pages: int) -> None:
    if pages_for(request) > pages:
        raise ValueError(
            f"a request needs {pages_for(request)} pages of {PAGE_SIZE} tokens, and the pool has {pages}:"
            " shorten it, or make the pool larger"
        )


class Loop:
    """A scheduler and a worker, behind calls that any thread may make."""

    def __init__(self, scheduler: Scheduler, worker: Worker | None, device: torch.device) -> None:
        self.scheduler, self.worker, self.device = scheduler, worker, device
        self.jobs: dict[Answer, Job] = {}  # oldest first
        self.in_flight: deque[tuple[Sequence[Job | None], Wait]] = deque()
        self.ahead = int(device.type == "cuda")  # steps that the host does not wait for; the simulator has none
        self._added: deque[Answer] = deque()
        self._aborted: deque[Answer] = deque()
        self._news: dict[Answer, None] = {}
        self._lock, self._driver = threading.Lock(), threading.Lock()
        self._sleepers: dict[threading.Event, Callable[[], object]] = {}
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None  # of the last step

    @property
    def has_work(self) -> bool:
        return bool(self._added or self._aborted or self.jobs or self.in_flight)

    def status(self) -> Status:
        s = self.scheduler
        return Status(len(s.running), len(s.waiting) + len(self._added), s.pages, len(s.free_pages), s.preemptions)

    def add(self, *answers: Answer) -> None:
        """Adds all of them or, if one can never run, none."""
        for answer in answers:
            self.check(answer.request)
        self._added.extend(answers)

    def check(self, request: Request) -> None:
        check_fits(request, self.scheduler.pages)

    def abort(self, answer: Answer) -> None:
        if not answer.finish_reason:
            self._aborted.append(answer)

    def step(self) -> list[Answer]:
        """Queues a step, and reads the one before. Gives the answers that have ended, or that have new events."""
        with self._lock, self._guard():
            self._read_notes()
            if self.scheduler.has_work:
                self.queue_step()
            self.receive(leave=self.ahead if self.scheduler.has_work else 0)
            news, self._news = self._news, {}
        return list(news)

    def run(self, answers: Sequence[Answer]) -> None:
        """Adds the answers, and returns when all have ended. If one fails, that error ends the others."""
        try:
            self.add(*answers)
            for answer in answers:
                self.run_until(partial(getattr, answer, "finish_reason"))
                if answer.error:
                    raise answer.error
        finally:
            for answer in answers:
                self.abort(answer)

    def run_until(self, is_ready: Callable[[], object]) -> None:
        """Takes steps, or sleeps while another thread takes them."""
        alarm = threading.Event()
        try:
            self._sleepers[alarm] = is_ready
            while not is_ready():
                if not self._driver.acquire(blocking=False):
                    alarm.wait()
                    alarm.clear()
                    continue
                try:
                    while not is_ready():
                        self.step()
                finally:
                    self._driver.release()
        finally:
            self._sleepers.pop(alarm, None)
            for successor in list(self._sleepers)[:1]:
                successor.set()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Lends the model to other work between two steps."""
        with self._lock:
            with self._guard():
                self.settle()
            with self._on_device():
                yield

    def release_memory(self) -> None:
        """A loop that was given its pool has nothing to release."""

    # ---- Inside a step

    def queue_step(self) -> None:
        assert self.worker
        step = self.scheduler.next_step()
        wait = self.worker.launch(step)
        self.in_flight.append((self.scheduler.advance(step), wait))

    def receive(self, leave: int = 0) -> None:
        """Waits for all queued steps but the last `leave`. An end token is therefore seen one step late."""
        while len(self.in_flight) > leave:
            jobs, wait = self.in_flight.popleft()
            tokens, logprobs = wait()
            for job, token, row_logprobs in zip(jobs, tokens, logprobs or repeat(None)):
                if job and not job.is_over:
                    self.deliver(job, token, row_logprobs)

    def deliver(self, job: Job, token: int, logprobs: Logprobs | None) -> None:
        if token < 0:
            return self.fail(job)
        answer = job.answer
        job.ids.append(token)
        answer.add(token, logprobs)
        if answer.finish_reason:
            self.close(job)
        elif answer.is_stream:
            self._news[answer] = None

    def fail(self, job: Job) -> None:
        """Its logits are not finite, so its pages may hold NaN, and nobody may find them.

        If it shared pages, the NaN may be another request's. Then it starts again, with pages of its own.
        """
        self.close(job)
        self.scheduler.forget_pages()
        if job.has_shared:
            self.jobs[job.answer] = again = Job(job.answer, may_share=False)
            self.scheduler.waiting.appendleft(again)
        else:
            job.answer.finish("error", ValueError(NOT_FINITE))

    def close(self, job: Job) -> None:
        job.is_over = True
        self.scheduler.remove(job)
        del self.jobs[job.answer]
        self._news[job.answer] = None

    def settle(self) -> None:
        """Leaves no step in flight, so that the host knows every token."""
        self.receive()

    def restart(self, limit: int | None = None, pages: int | None = None) -> None:
        """Forgets all pages and steps. Every answer goes on from the tokens that it has, as if preempted."""
        old = self.scheduler
        self.scheduler = type(old)(limit or old.limit, pages or old.pages, old.budget)
        self.jobs = {answer: Job(answer) for answer in self.jobs if not answer.finish_reason}
        self.scheduler.waiting.extend(self.jobs.values())
        self.in_flight.clear()

    def _read_notes(self) -> None:
        while self._added:
            if not (answer := self._added[0]).finish_reason and answer not in self.jobs:
                self.jobs[answer] = Job(answer)
                self.scheduler.waiting.append(self.jobs[answer])
            self._added.popleft()
        while self._aborted:
            if not (answer := self._aborted.popleft()).finish_reason:
                answer.finish("abort")
                self._news[answer] = None
                if answer in self.jobs:
                    self.close(self.jobs[answer])

    def recover(self, error: BaseException) -> None:
        """After a step that broke off. Ctrl-C is meant for one caller, but an error ends every request."""
        if isinstance(error, Exception):
            for answer in self.jobs:
                if not answer.finish_reason:
                    answer.finish("error", error)
        self.restart()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            with self._on_device():
                yield
        except BaseException as error:
            self.recover(error)
            raise
        finally:
            for alarm, is_ready in self._sleepers.copy().items():
                if is_ready():
                    alarm.set()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Tensors that are made in inference mode could not be updated outside it."""
        with torch.inference_mode(False), torch.cuda.device(self.device.index if self._stream else -1):
            if self._stream and (stream := torch.cuda.current_stream(self.device.index)) != self._stream:
                stream.wait_stream(self._stream)  # the last thread's steps may still be running there
                self._stream = stream
            yield


# ---- The engine: a pool that grows, and the fused step ------------------------------------------------------
# The loop on the last rung, with two additions. The pool grows with the demand. And a request that is alone is
# handed to its model's fused step, on the same pages. That step finds its own next token, position and slot, so it
# needs no plan: the host queues several at once, and only keeps the table ahead of them.

SIMULATED_MEMORY = 2**30  # bytes: what the simulator counts as free


def queue_burst(sequence: models.Engine, job: Job, steps: int) -> tuple[list[Job], Wait]:
    """Several steps of one sequence, whose tokens the host reads at once."""
    first, prompt = job.length, len(job.request.prompt)
    what = f"token {first - prompt + 1} of {job.end - prompt}"
    with working(what, sequence.device, sequence.multiply_adds_a_token):
        for _ in range(steps):
            sequence.step()
    job.length += steps
    job.cached = job.length - 1
    arrive = download([sequence.ids[first : job.length]])
    return [job] * steps, lambda: (arrive()[0], None)


def burst_for(sequence: models.Engine) -> int:
    """A few milliseconds of steps: a newcomer waits for two bursts, and each one ends with a short gap."""
    return min(max(5 * 10**9 // sequence.multiply_adds_a_token, 1), 8) if sequence.device.type == "cuda" else 1


class Engine(Loop):
    """model.engine. Its pool is made for the first request, and kept."""

    def __init__(self, sequence: SequenceEngine, limit: int = LIMIT, budget: int = BUDGET) -> None:
        self.sequence, self.limit, self.burst = sequence, limit, burst_for(sequence)
        self.token_bytes, self.seat_bytes = PagedCache.sizes(sequence.weights)
        self.long_after = sequence.weights.config.long_after or sequence.context
        # A recurrent state is not in the pages. With LongRoPE, a key also depends on the length of its sequence.
        rung = Continuous if self.seat_bytes or self.long_after < sequence.context else SharedPrefixes
        super().__init__(rung(limit, 1, budget), None, sequence.device)
        self.is_fixed = self.is_largest = False  # the pool: by warm_up, or by the memory that there is
        self.solo: Job | None = None  # whose last token and position `sequence` holds

    def warm_up(self, pages: int | None = None) -> None:
        """For a server. Fixes the pool, by default with most of the free memory, and records the usual graphs."""
        if pages is not None:
            check_counts(1, pages=pages)
        if self.has_work:
            raise RuntimeError("warm_up needs an idle engine: call it before the first request")
        with self._lock, self._guard():
            self.drop_pool()
            seats, affordable = self.affordable(0.8)
            worker = self.make_pool(seats, pages or affordable)
            if worker.graphs:
                worker.record_graphs()
            self.is_fixed = True
        if worker.graphs:
            self.record_lone_steps()

    def record_lone_steps(self) -> None:
        """The fused step may choose other kernels for a long context. Each such *variant* has two graphs, for
        greedy and for random draws, which we record by answering a short prompt that reaches it."""
        sequence = self.sequence
        new_tokens = min(3, sequence.context - 1)
        longest = max(min(self.long_after, self.scheduler.pages * PAGE_SIZE) - new_tokens, 1)
        powers_of_two = [2**i for i in range(longest.bit_length())]
        length_for: dict[Hashable, int] = {}
        for length in (*powers_of_two, longest):
            length_for.setdefault(sequence.variant(length + 1), length)  # prefill draws the first new token
        for length, temperature in product(length_for.values(), (0.0, 1.0)):
            prompt = [i % sequence.vocabulary for i in range(length)]
            self.run([Answer(Request(prompt, new_tokens, models.Sampling(temperature)))])

    def release_memory(self) -> None:
        with self._lock, self._guard():
            self.settle()
            self.drop_pool()
        gc.collect()
        torch.cuda.empty_cache()

    def check(self, request: Request) -> None:
        if self.is_fixed:
            super().check(request)

    def queue_step(self) -> None:
        self.fit_pool()
        if self.solo and self.solo is not self.lone_job():
            self.settle()
        if job := self.lone_job():
            self.queue_alone(job)
        elif self.scheduler.has_work:
            if self.long_after < self.sequence.context:
                self.lengthen()
            super().queue_step()

    def lengthen(self) -> None:
        """Past a certain length, LongRoPE turns all of a sequence's keys by the second half of its table."""
        for job in self.jobs.values():
            if job.length > self.long_after and not job.shift:
                job.shift = self.sequence.context
                if job in self.scheduler.running:
                    self.scheduler.preempt(job)

    def recover(self, error: BaseException) -> None:
        super().recover(error)
        self.take_back()
        if self.worker:
            self.worker.requests = None
        if isinstance(error, Exception) and not self.is_fixed:  # perhaps for want of memory
            self.drop_pool()

    # ---- A request that is alone

    def lone_job(self) -> Job | None:
        running = self.scheduler.running
        if len(running) != 1 or self.scheduler.waiting or type(self.sequence) is SequenceEngine:
            return None
        job = running[0]
        is_decoding = job.cached == job.length - 1
        return job if is_decoding and job.length <= self.long_after and job.request.logprobs is None else None

    def queue_alone(self, job: Job) -> None:
        """A step ends by finding the slot of the token that it drew, so that token's page is reserved too."""
        assert self.worker
        steps, held = min(self.burst, job.end - job.length, self.long_after + 1 - job.length), len(job.pages)
        self.scheduler.reserve(job, min(job.length + steps, job.end - 1))
        if not self.solo or len(job.pages) > held:
            upload(self.worker.table, (job.pages + array("i", [-1]))[: self.worker.table.shape[1]])
        if not self.solo:
            self.hand_over(job, self.worker)
        self.in_flight.append(queue_burst(self.sequence, job, steps))
        if job.length == job.end:
            self.scheduler.finish(job)

    def hand_over(self, job: Job, worker: Worker) -> None:
        """The job's last token may still be on the device, where the step in flight will draw it."""
        self.solo = job
        self.sequence.pool = Pool(worker.pool.flatten(2, 3), worker.table[:1], worker.history, worker.graphs)
        if job.request.sampling.is_penalized:
            self.sequence.load(job.ids)
        last = job.ids[-1] if job.length == len(job.ids) else worker.drawn[job.row : job.row + 1]
        self.sequence.resume(last, job.cached, job.request.sampling)

    def take_back(self) -> None:
        self.solo, self.sequence.pool = None, self.sequence.own_pool

    def settle(self) -> None:
        super().settle()
        self.take_back()

    # ---- The size of the pool

    def fit_pool(self) -> None:
        """A new pool starts empty, and needs new graphs. So it grows in large strides, and never shrinks."""
        if self.is_fixed:
            return
        needs, old = [job.most_pages for job in islice(self.jobs.values(), self.limit)], self.scheduler
        is_enough = self.is_largest or (sum(needs) + len(needs) - 1 <= old.pages and len(needs) <= old.limit)
        if self.worker and is_enough and max(needs) <= old.pages:
            return
        self.settle()
        seats = min(max(2 * len(needs), old.limit if self.worker else 1), self.limit)
        pages = max(power_of_two_from(2 * sum(needs)), ceil_div(self.sequence.context, PAGE_SIZE), old.pages)
        self.drop_pool()
        most_seats, most_pages = self.affordable(0.5)
        if is_largest := pages > most_pages or seats > most_seats:
            seats, pages = most_seats, most_pages
        self.make_pool(seats if self.seat_bytes else most_seats, max(pages, *needs))
        self.is_largest = is_largest

    def affordable(self, share: float) -> tuple[int, int]:
        """The seats and pages that fit in this share of the free memory, beside a step's temporaries."""
        config = self.sequence.weights.config
        free = free_bytes(self.device) if self.device.type == "cuda" else SIMULATED_MEMORY
        temporaries = self.scheduler.budget * (12 * config.hidden + 32 * config.width)  # in bytes, generously
        room = max(min(share * free, free - temporaries), free / 4)
        seat_bytes = self.seat_bytes + 4 * 4 * config.vocabulary  # its row of logits may exist several times
        seats = min(max(int(room / 2 / seat_bytes), 1), self.limit)
        pages = int((room - seats * seat_bytes) / (PAGE_SIZE * max(self.token_bytes, 1)))
        return seats, min(max(pages, 1), seats * ceil_div(config.context, PAGE_SIZE))

    def make_pool(self, seats: int, pages: int) -> Worker:
        worker = Worker(self.sequence.decoder, seats, pages, self.scheduler.budget, self.sequence)
        self.take_back()
        self.restart(seats, pages)
        self.worker = worker
        return worker

    def drop_pool(self) -> None:
        self.take_back()
        self.worker = None
        self.is_fixed = self.is_largest = False
        self.restart(pages=1)


class InTurns(Loop):
    """The same calls for a model that can only run one sequence, such as a rank of recipe 19. It has no pool."""

    def __init__(self, sequence: models.Engine) -> None:
        super().__init__(OneAtATime(1, ceil_div(sequence.context, PAGE_SIZE)), None, sequence.device)
        self.sequence, self.burst = sequence, burst_for(sequence)
        self.current: Job | None = None  # whose sequence it holds

    def check(self, request: Request) -> None:
        if request.logprobs is not None:
            raise ValueError("logprobs needs a model from kc.from_pretrained")

    def queue_step(self) -> None:
        scheduler, sequence = self.scheduler, self.sequence
        scheduler.admit()
        job = scheduler.running[0]
        steps = min(self.burst, job.end - job.length)
        if job is not self.current:
            work = job.length * sequence.multiply_adds_a_token
            with working(f"the prompt's {job.length} tokens", self.device, work):
                sequence.start(job.ids, job.request.sampling)
            self.current, steps = job, 1  # the first token travels alone, to arrive early
        self.in_flight.append(queue_burst(sequence, job, steps))
        if job.length == job.end:
            scheduler.finish(job)

    def settle(self) -> None:
        super().settle()
        self.current = None


# ---- Studies: checks on a tiny model, counts with no model, and GPT-2 on a GPU ------------------------------

PROMPT_TOKENS, NEW_TOKENS = (16, 512), (16, 256)  # the ranges of the synthetic requests
PREFIX = 256  # tokens of the common beginning, in the second workload
ALONE = 4  # requests that the first rung is timed on: it would take long over all
VERIFIED = 6  # requests of a timed run that are held to the reference
FULL_RUNS = 3  # of each rung, with --full: a busy host can stall one
SCALE = 10  # times the requests, with --full
# Unscaled scores make attention sharp, so that one wrong key changes the greedy tokens.
CHECKED = replace(gpt2_config(48, 2, 2, 264, 203, 40), scale_by_head_size=False)
COUNTS = ["steps", "new tokens per step", "tokens prefilled", "preemptions", "page utilisation"]
COUNTS_NOTE = "Page utilisation: of the slots in pages that are taken, those that hold a token, over all steps."


class Load(NamedTuple):
    """The sizes that --shape sets."""

    requests: int = 256
    limit: int = 64
    pages: int = 1792
    budget: int = 2048

    def describe(self, prefix: int) -> str:
        prompts = f"{prefix} tokens in common and " * bool(prefix) + "{} to {}".format(*PROMPT_TOKENS)
        answers = "{} to {}".format(*NEW_TOKENS)
        return f"{self.requests} requests ({prompts} in, {answers} out), {self.limit} seats, {self.pages} pages"


CHECKED_LOAD = Load(requests=5, limit=3, pages=9, budget=48)


@dataclass
class Report:
    """One run of a scheduler. All requests arrive at time 0."""

    tokens: list[list[int]] = field(default_factory=list)  # the new ones, for each request
    first_token_seconds: list[float] = field(default_factory=list)
    seconds: float = 0.0
    steps: int = 0
    prefilled: int = 0  # tokens that draw nothing; those of a preempted request count again
    preemptions: int = 0
    slots_taken: int = 0  # in pages that are not free, summed over the steps
    slots_filled: int = 0  # those of them that hold a token
    pages_lost: int = 0  # not free at the end

    @property
    def new_tokens(self) -> int:
        return sum(map(len, self.tokens))


class Counter:
    """Stands between a loop and its worker, and fills in a report. Without a worker, every token is 0."""

    def __init__(self, scheduler: Scheduler, worker: Any) -> None:
        self.scheduler, self.worker, self.report = scheduler, worker, Report()

    def launch(self, step: Step) -> Wait:
        report, taken = self.report, (self.scheduler.pages - len(self.scheduler.free_pages)) * PAGE_SIZE
        report.steps += 1
        unfinished = [chunk for chunk in step if chunk.job.length < chunk.job.end]
        report.prefilled += sum(len(ids) - (job.cached == job.length) for job, _, ids in unfinished)
        report.slots_taken += taken
        report.slots_filled += taken - sum(len(job.pages) * PAGE_SIZE - job.cached for job, _, _ in step)
        return self.worker.launch(step) if self.worker else lambda: ([0] * len(step), None)


def serve(rung: Callable[..., Scheduler], requests: Sequence[Request], load: Load, worker: Any = None) -> Report:
    scheduler, answers = rung(*load[1:]), [Answer(request) for request in requests]
    counter: Any = Counter(scheduler, worker)
    loop, report = Loop(scheduler, counter, worker.device if worker else torch.device("cpu")), counter.report
    loop.ahead = 1
    silent, start = deque(answer for answer in answers if answer.request.max_tokens), time.perf_counter()
    loop.add(*answers)
    while loop.has_work:
        loop.step()
        while silent and (silent[0].ids or silent[0].finish_reason):
            silent.popleft()
            report.first_token_seconds.append(time.perf_counter() - start)
    report.seconds, report.tokens = time.perf_counter() - start, [answer.ids for answer in answers]
    report.preemptions, report.pages_lost = scheduler.preemptions, scheduler.pages - len(scheduler.free_pages)
    return report


def load_of(session: Session) -> Load:
    sizes = session.flags.shape or {}
    if not set(sizes) <= set(Load._fields) or not all(type(n) is int and n > 0 for n in sizes.values()):
        raise ValueError(f"--shape: choose sizes from {', '.join(Load._fields)}, each a positive integer")
    return Load(**sizes)


def random_requests(count: int, vocabulary: int, prefix: int = 0) -> list[Request]:
    """Greedy, with random ids and evenly spread lengths. All prompts begin with the same `prefix` more ids."""
    draw, ids = random.Random(0), random.Random(1)
    common = ids.choices(range(vocabulary), k=prefix)
    lengths = [(draw.randint(*PROMPT_TOKENS), draw.randint(*NEW_TOKENS)) for _ in range(count)]
    return [Request(common + ids.choices(range(vocabulary), k=prompt), new) for prompt, new in lengths]


def awkward_requests() -> list[Request]:
    """Prompts that end around a page's edge, and that have a page in common in the same or another place."""
    ids = torch.randint(CHECKED.vocabulary, (48,), generator=torch.Generator().manual_seed(0)).tolist()
    a, b, c = ids[:16], ids[16:32], ids[32:]
    return [Request(*each) for each in ((a + b + [1], 1), (b + c + [2], 2), (a + c[:1], 2), (c[:15], 1), (c, 2))]


def verify(report: Report, requests: Sequence[Request], weights: Weights, slack: float = 1.0) -> None:
    """Every answer has its length and every page is back. A spread of the answers is checked token by token."""
    if [len(tokens) for tokens in report.tokens] != [request.max_tokens for request in requests]:
        raise Mismatch("an answer is missing, or has the wrong length")
    if report.pages_lost:
        raise Mismatch(f"{report.pages_lost} pages are not free at the end")
    for i in range(0, len(requests), max(1, len(requests) // VERIFIED)):
        prompt, tokens = list(requests[i].prompt), report.tokens[i]
        expected = reference.forward(weights, prompt + tokens[:-1], torch.float32, len(tokens))
        try:
            trials.check_greedy(tokens, expected, slack * trials.bound_for(weights))
        except Mismatch as fault:
            raise Mismatch(f"request {i}: {fault}") from None


class Rehearsal:
    """Launches only one step of each shape, which compiles its kernels and records its graphs."""

    def __init__(self, worker: Worker) -> None:
        self.worker, self.device = worker, worker.device
        self.seen: set[tuple[Shape, int]] = set()

    def launch(self, step: Step) -> Wait:
        sizes = Shape.of(len(step), sum(len(chunk.ids) for chunk in step), self.worker.limit), round_up(len(step))
        if sizes not in self.seen:
            self.seen.add(sizes)
            self.worker.queue(step)
        return lambda: ([0] * len(step), None)


def launch_everything(
    config: Config, precision: str, device: torch.device, requests: list[Request], load: Load
) -> None:
    """For planning. One block has the kernels of any number."""
    weights = Subject.random("", replace(config, layers=1), device).pack(precision, device)
    serve(SharedPrefixes, requests, load, Rehearsal(Worker(Decoder(weights), *load[1:])))


def checks(session: Session) -> Iterator[Table]:
    precision, requests, load = session.flags.dtype or "fp32", awkward_requests(), CHECKED_LOAD
    subject = Subject.random("a tiny random model", CHECKED)
    weights = subject.pack(precision, session.device)
    rows: list[Row] = []
    precompile([partial(launch_everything, CHECKED, precision, session.device, requests, load)])

    def check(rung: Rung) -> None:
        """On a GPU a second run replays every graph."""
        worker = Worker(Decoder(weights), *load[1:])
        for _ in range(1 if session.simulated else 2):
            verify(serve(rung.run, requests, load, worker), requests, weights)

    for rung in trials.chosen_rungs(RUNGS, session.flags):
        with trials.reported(Row(rung.name, rung.idea), rows):
            bench.verify.run_guarded(check, rung)
    case = f"{subject.label}, {precision}: each greedy token is the reference's, and no page is lost"
    yield Table("serving", case, rows, kind="checked")


def counts(session: Session) -> Iterator[Finding]:
    """A scheduler does not need a model to show what it would do."""
    if not session.simulated or session.flags.check:
        return
    load, rungs = load_of(session), trials.chosen_rungs(RUNGS, session.flags)
    for prefix in (0, PREFIX):
        requests = random_requests(load.requests, GPT2.config.vocabulary, prefix)
        reports = [serve(rung.run, requests, load) for rung in rungs]
        rows = [[rung.name, *counts_of(report)] for rung, report in zip(rungs, reports)]
        yield Finding(f"{load.describe(prefix)}: counts, not speeds", ["rung", *COUNTS], rows, COUNTS_NOTE)


def speed(session: Session) -> Iterator[Table | Finding]:
    flags, device = session.flags, session.device
    if session.simulated or flags.check:
        return
    subject, precision, load = Subject.load(None, GPT2, with_prose=False), flags.dtype or "fp16", load_of(session)
    config, rungs = subject.config, trials.chosen_rungs(RUNGS, flags)
    requests = random_requests(load.requests, config.vocabulary)
    precompile([partial(launch_everything, config, precision, device, requests, load)])
    weights = subject.pack(precision, device)
    worker = Worker(Decoder(weights), *load[1:])
    rehearsal = Rehearsal(worker)
    peaks: list[int] = []  # of GPU memory

    def measure(rung: Rung, requests: list[Request], runs: int = 1) -> tuple[Row, Report]:
        requests = requests[:ALONE] if rung is RUNGS[0] else requests
        serve(rung.run, requests, load, rehearsal)
        gc.collect()  # or a collection of all that was loaded may fall inside the run
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
        reports = [serve(rung.run, requests, load, worker) for _ in range(runs)]
        report = sorted(reports, key=lambda run: run.seconds)[runs // 2]
        peaks.append(torch.cuda.max_memory_allocated(device))
        verify(report, requests, weights)
        spread = bench.timing.Timing.of([run.seconds for run in reports]).spread if runs > 1 else None
        return timed(Row(rung.name, rung.idea, spread=spread), report, load), report

    results = [measure(rung, requests, FULL_RUNS if flags.full else 1) for rung in rungs]
    rows = [*(row for row, _ in results), yardstick(subject, weights, requests, load, flags.full)]
    case = f"{subject.label}, {precision}, {load.describe(0)}; wall clock per useful token"
    yield Table("serving", case, rows, "tokens/s")
    yield details("The same runs", results)

    if sharing := [rung for rung in rungs if rung in RUNGS[-2:]]:
        alike = random_requests(load.requests, config.vocabulary, PREFIX)
        yield details(load.describe(PREFIX), [measure(rung, alike) for rung in sharing])
    if flags.full:
        scaled: list[list[str | float]] = []
        for count in (load.requests, SCALE * load.requests):
            _, report = measure(rungs[-1], random_requests(count, config.vocabulary))
            memory = display.format_bytes(peaks[-1])
            scaled.append([count, f"{report.seconds:.2f} s", report.new_tokens / report.seconds, memory])
        yield Finding(f"More requests: {rungs[-1].name}", ["requests", "time", "tokens/s", "GPU memory"], scaled)


def yardstick(subject: Subject, weights: Weights, requests: list[Request], load: Load, is_wanted: bool) -> Row:
    """transformers.generate is no serving engine, so it is shown for scale, and no ratio is drawn to it."""
    row = Row("transformers.generate", "padded batches, for scale", role="yardstick")
    if not is_wanted:
        return replace(row, status="skipped", reason="it takes long, and several GB: add --full")
    try:
        model = peers.load_transformers(subject, weights.device, weights.precision.activations)
        transformers_batches(model, [r._replace(max_tokens=2) for r in requests[: load.limit]], load.limit)
        report = transformers_batches(model, requests, load.limit)
        verify(report, requests, weights, bench.measure.PEER_SLACK)
    except Exception as error:  # the library may run out of memory
        return replace(row, status="skipped", reason=first_line(error))
    return timed(row, report, load)


def transformers_batches(model: Any, requests: Sequence[Request], limit: int) -> Report:
    """Prompts are padded on the left, and a batch makes as many tokens as its longest answer needs."""
    # All but cuDNN, which builds a plan for each length of the keys. Here nearly every step has a new one.
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    report, start = Report(), time.perf_counter()
    for first in range(0, len(requests), limit):
        batch = requests[first : first + limit]
        width, count = max(len(r.prompt) for r in batch), max(r.max_tokens for r in batch)
        ids = torch.tensor([[-1] * (width - len(r.prompt)) + list(r.prompt) for r in batch], device=model.device)
        mask = (ids >= 0).long()
        with sdpa_kernel(backends):
            out = model.generate(
                ids * mask, attention_mask=mask, do_sample=False, max_new_tokens=count, pad_token_id=0
            )
        report.tokens += [row[: r.max_tokens] for row, r in zip(out[:, width:].tolist(), batch)]
        report.steps += count
    report.seconds = time.perf_counter() - start
    return report


def timed(row: Row, report: Report, load: Load) -> Row:
    rate, count = report.new_tokens / report.seconds, len(report.tokens)
    idea = row.idea + f"; the first {count} requests" * (count < load.requests)
    return replace(row, idea=idea, microseconds=1e6 / rate, rate=rate)


def counts_of(report: Report) -> list[str | float]:
    filled = f"{report.slots_filled / report.slots_taken:.1%}"
    return [report.steps, report.new_tokens / report.steps, report.prefilled, report.preemptions, filled]


def details(title: str, results: Sequence[tuple[Row, Report]]) -> Finding:
    rows: list[list[str | float]] = []
    best = results[-1][0].rate or 0
    for row, report in results:
        rate = report.new_tokens / report.seconds
        waits = (display.format_time(1e6 * of(report.first_token_seconds)) for of in (statistics.median, max))
        rows.append([row.name, len(report.tokens), rate, f"{best / rate:.2f}x", *waits, *counts_of(report)])
    columns = ["rung", "requests", "tokens/s", "last rung's lead", "first token, median", "worst", *COUNTS]
    return Finding(
        title,
        columns,
        rows,
        f"All requests arrive at once, so a first token's time includes the queue.\n{COUNTS_NOTE}",
    )


# ---- The run ------------------------------------------------------------------------------------------------


def check_flags(session: Session) -> bool:
    """Refuses bad flags, and too small a pool, before any work."""
    trials.chosen_rungs(RUNGS, session.flags)
    load = load_of(session)
    longest = Request([0] * (PREFIX + PROMPT_TOKENS[1]), NEW_TOKENS[1])
    Loop(Scheduler(*load[1:]), None, torch.device("cpu")).check(longest)
    return False


def plans(session: Session) -> Iterator[bench.Plan]:
    """The rungs differ in how they schedule requests, and all launch the same kernels."""
    with planning() as launches:
        launch_everything(CHECKED, session.flags.dtype or "fp16", session.device, awkward_requests(), CHECKED_LOAD)
    for rung in trials.chosen_rungs(RUNGS, session.flags):
        yield bench.Plan(rung.name, launches, str(CHECKED))


RUNGS = [
    Rung("alone", "one request at a time", OneAtATime),
    Rung("static", "a whole batch runs until its last answer ends", StaticBatches),
    Rung("shrinking", "a finished request leaves its batch", ShrinkingBatches),
    Rung("continuous", "a free seat is taken in the next step", Continuous),
    Rung("prefixes", "equal beginnings share their pages", SharedPrefixes),
]
STUDIES = [Study("checks", checks), Study("counts", counts), Study("speed", speed)]
RECIPE = Recipe([], STUDIES, demo=check_flags, plans=plans)

if __name__ == "__main__":
    main(RECIPE)
