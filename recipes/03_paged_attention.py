"""03 Paged attention: a KV cache in small pages, handed out on demand and shared between sequences.

Problem   The attention of recipe 02, but K and V lie in pools [pages, page_size, Hkv, d], and block_table
          [B, max_pages] lists each sequence's pages. q is [B, Hq, d], or [B, Hq, Nq, d] for the last Nq tokens
          under a causal mask; fp32, fp16 or bf16. A group of G = Hq / Hkv query heads shares a KV head.
Cost      As in recipe 02, 4 N d bytes a KV head, and memory bandwidth is the limit. But a contiguous cache must
          reserve the longest length that a sequence may reach, and most sequences stop far short: memory fills
          with empty rows, which caps the batch. Paging buys capacity, not a faster kernel.
Idea      Virtual memory. Key j of sequence b is in page block_table[b, j / page_size], at j % page_size:

              sequence A, 10 tokens: pages 4 1 5        page         0    1    2    3    4    5
              B, forked from A at 9, now 11: 4 1 2      tokens     .... 4567 89a. .... 0123 89..
              (page_size 4)                             references   0    2    1    0    2    1

              append:  if the last page is part full and shared, copy it to a free page (copy-on-write)
                       if it is full, take a free page;  write k and v to the next slot
              fork:    copy the table, and add a reference to each page
              free:    drop a reference from each page; those with none left are free
              attend:  recipe 02, looking up the page of each key

Paper     [1] Kwon et al. 2023, PagedAttention, sections 4.1 to 4.4          https://arxiv.org/abs/2309.06180
          [2] Ye et al. 2025, FlashInfer: scattered rows into dense tiles    https://arxiv.org/abs/2501.01005

              in [1]                here          held in
              KV block, its size B  page          global memory; on its way to an mma, shared memory
              block table           block_table   lists on the host, copied to global memory
              reference count       references    the host

          [1] works through a block at a time. Here a tile of Bc keys need not line up with the pages, so any page
          size will do, and the softmax runs as in recipe 02: m, l and O in registers, in base 2.
Limits    d <= 256. Lengths are clamped to what the table can hold, a page number outside the pool reads as a page
          of zeros, and a query that sees no key gives zeros. A pool is never copied: the tensor-core rungs take
          16-bit rows aligned to 16 bytes, and rung 1 takes all the rest. Long prompts are faster in recipe 01.
          Servers also find shared prefixes by hashing, and evict sequences when the pages run out.
Try       1. Run with --simulate --shape page_size=1, then 256. The keys are scattered very differently, and the
             bytes read hardly change: one head's row is already several whole sectors.
          2. In `PageAllocator.fork`, leave out the loop that adds references, and run with --check. The study
             fails: the first sequence to be freed gives away pages that the others still use.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook.bench import Finding, Mismatch, close_to, main
from kernel_cookbook.bench.ladder import Case, Ladder, Recipe, Rung, Session, Study, Unsupported, Work
from kernel_cookbook.bench.sdpa import sdpa_of_one_query, sdpa_peers
from kernel_cookbook.cards import card_of
from kernel_cookbook.heads import MAX_D, check_heads, checked_scale, padded_head_size
from kernel_cookbook.inputs import (
    ceil_div,
    check_counts,
    check_dtype,
    check_floats,
    check_indices,
    check_shapes,
    check_tensors,
    dense_rows,
    rows_aligned,
)
from kernel_cookbook.kernel import Kernel, Snippet
from kernel_cookbook.memory import empty

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

MAX_KEYS = 2**30  # keys are counted in an int
POOL = "pages page_size Hkv d"


class Paged(NamedTuple):
    """The arguments of every rung. q is [B, Hq, Nq, d]."""

    q: Tensor
    k_pages: Tensor
    v_pages: Tensor
    block_table: Tensor
    lengths: Tensor
    scale: float

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k_pages.shape[2]

    @property
    def capacity(self) -> int:
        return self.block_table.shape[1] * self.k_pages.shape[1]


# ---- Reference: collect a sequence's pages, then the formula in float64 -------------------------------------


def reference(a: Paged) -> Tensor:
    out = torch.zeros_like(a.q, dtype=torch.float64)
    (_, Hq, Nq, _), page_size = a.q.shape, a.k_pages.shape[1]
    for b, length in enumerate(a.lengths.clamp(0, a.capacity).tolist()):
        pages = a.block_table[b, : ceil_div(length, page_size)]
        hidden = ~torch.ones(Nq, length, dtype=torch.bool, device=out.device).tril(length - Nq)
        K, V = (x[pages].flatten(0, 1)[:length].double().transpose(0, 1) for x in (a.k_pages, a.v_pages))
        for h in range(Hq):
            S = (a.scale * a.q[b, h].double() @ K[h // a.group].T).masked_fill(hidden, -math.inf)
            out[b, h] = S.softmax(-1).masked_fill(hidden, 0) @ V[h // a.group]
    return out


# ---- The allocator: who holds which page --------------------------------------------------------------------
# Plain Python, and no tensors: one allocator serves the pools of all the layers of a model. A token's place in a
# pool is its slot, page * page_size + offset.


class OutOfPages(RuntimeError):
    """A request needs more pages than are free. Nothing was changed."""


class Reservation(NamedTuple):
    """What to do to every pool: first copy pages (from, to), then write the new tokens to these slots."""

    copies: list[tuple[int, int]]
    slots: list[int]


class PageAllocator:
    """Sequences are known by number, and no number is used twice."""

    def __init__(self, pages: int, page_size: int) -> None:
        check_counts(1, pages=pages, page_size=page_size)
        self.page_size = page_size
        self.free_list = list(reversed(range(pages)))
        self.references = [0] * pages
        self.tables: dict[int, list[int]] = {}
        self.lengths: dict[int, int] = {}
        self._newest = -1

    def add(self) -> int:
        """A new sequence, with no tokens and no pages."""
        self._newest += 1
        self.tables[self._newest], self.lengths[self._newest] = [], 0
        return self._newest

    def fork(self, parent: int) -> int:
        self.check_live([parent])
        child = self.add()
        self.tables[child], self.lengths[child] = list(self.tables[parent]), self.lengths[parent]
        for page in self.tables[child]:
            self.references[page] += 1
        return child

    def free(self, sequence: int) -> None:
        self.check_live([sequence])
        del self.lengths[sequence]
        for page in self.tables.pop(sequence):
            self.references[page] -= 1
            if self.references[page] == 0:
                self.free_list.append(page)

    def pages_needed(self, counts: Mapping[int, int]) -> int:
        """How many free pages it takes to lengthen each sequence by its count of tokens."""
        self.check_live(list(counts))
        fresh, writers = 0, Counter[int]()
        for sequence, count in counts.items():
            check_counts(0, count=count)
            table, length = self.tables[sequence], self.lengths[sequence]
            fresh += ceil_div(length + count, self.page_size) - len(table)
            if count and length % self.page_size:
                writers[table[-1]] += 1
        # Every writer to a shared page copies it, except one who is by then its only holder.
        return fresh + sum(min(count, self.references[page] - 1) for page, count in writers.items())

    def reserve(self, counts: Mapping[int, int]) -> Reservation:
        """Lengthens each sequence by its count of tokens: all of them, or none."""
        if (needed := self.pages_needed(counts)) > len(self.free_list):
            raise OutOfPages(
                f"{sum(counts.values())} new tokens need {needed} pages, and {len(self.free_list)} of"
                f" {len(self.references)} are free: free a sequence, or make the pool larger"
            )
        plan, size = Reservation([], []), self.page_size
        for sequence, count in counts.items():
            table, length = self.tables[sequence], self.lengths[sequence]
            if count and length % size and self.references[shared := table[-1]] > 1:
                self.references[shared] -= 1
                table[-1] = self._take_page()
                plan.copies.append((shared, table[-1]))
            while len(table) * size < length + count:
                table.append(self._take_page())
            plan.slots.extend(table[j // size] * size + j % size for j in range(length, length + count))
            self.lengths[sequence] += count
        return plan

    def block_table(self, sequences: Sequence[int]) -> list[list[int]]:
        """The sequences' tables, filled out to one width with -1."""
        self.check_live(sequences)
        width = max((len(self.tables[sequence]) for sequence in sequences), default=0)
        return [(self.tables[sequence] + [-1] * width)[:width] for sequence in sequences]

    def check_live(self, sequences: Sequence[int]) -> None:
        if not isinstance(sequences, Sequence):
            raise TypeError(f"sequences must be a list of ints, not {type(sequences).__name__}")
        for sequence in sequences:
            check_counts(0, sequence=sequence)
            if sequence not in self.tables:
                raise ValueError(f"there is no sequence {sequence}: it was freed, or never added")

    def _take_page(self) -> int:
        page = self.free_list.pop()
        self.references[page] = 1
        return page


# ---- The append kernel, and one layer's cache ---------------------------------------------------------------

POOLS = Snippet(r"""
struct PoolStrides {
    i64 page, offset, head, column;
};

// The shape of a pool of keys and of its pool of values.
struct Pools {
    PoolStrides k, v;
    u64 pages;  // unsigned, so that `page < pages` also turns away a negative page
    int Hkv, d;
};

// Where a head's row for token j lies, if that token is in this page. PAGE_SIZE is a compile-time constant, since
// dividing by a variable takes some twenty instructions.
__device__ i64 row_at(const PoolStrides& s, i64 page, u32 j, int head) {
    return page * s.page + j % PAGE_SIZE * s.offset + head * s.head;
}
""")

APPEND = Kernel(
    r"""
// A block for each head of each new token, a thread for each column. k and v are contiguous.
extern "C" __global__ void append(const T* k, const T* v, const Slot* slots, T* k_pages, T* v_pages, Pools p) {
    i64 slot = slots[blockIdx.x / p.Hkv];
    int head = blockIdx.x % p.Hkv;
    if (slot < p.pages * PAGE_SIZE) {
        i64 page = slot / PAGE_SIZE;
        k_pages[row_at(p.k, page, slot % PAGE_SIZE, head) + threadIdx.x * p.k.column] = k[global_thread_id()];
        v_pages[row_at(p.v, page, slot % PAGE_SIZE, head) + threadIdx.x * p.v.column] = v[global_thread_id()];
    }
}
""",
    uses=[POOLS],
)


def write_slots(k: Tensor, v: Tensor, slots: Tensor, k_pages: Tensor, v_pages: Tensor) -> None:
    """Writes tokens [n, Hkv, d] to n slots, read on the device. A slot outside the pool, like -1, is skipped."""
    pages, page_size, Hkv, d = k_pages.shape
    pools = k_pages.stride(), v_pages.stride(), pages, Hkv, d
    arguments = k.contiguous(), v.contiguous(), slots.contiguous(), k_pages, v_pages, pools
    APPEND(len(slots) * Hkv, d, arguments, T=k.dtype, Slot=slots.dtype, PAGE_SIZE=page_size)


class PagedKVCache:
    """One layer's pools of keys and values, with their allocator. A call that raises changes nothing.

    cache = kc.PagedKVCache(pages=256, page_size=16, kv_heads=8, head_size=128)
    first = cache.add(k, v)                      # a prompt, [n, Hkv, d]
    second = cache.fork(first)                   # shares the prompt's pages
    cache.append([first, second], k_new, v_new)  # a token each, [2, Hkv, d]
    out = kc.paged_attention(q, *cache.arguments([first, second]))
    cache.free(first)

    The pools hold values only: no gradient leads back to k or v.
    """

    OutOfPages = OutOfPages

    def __init__(
        self,
        pages: int,
        page_size: int,
        kv_heads: int,
        head_size: int,
        *,
        dtype: torch.dtype = torch.float16,
        device: str | torch.device | None = None,
    ) -> None:
        check_counts(1, pages=pages, page_size=page_size, kv_heads=kv_heads, head_size=head_size)
        if head_size > MAX_D:
            raise ValueError(f"head_size must be at most {MAX_D}, not {head_size}")
        check_dtype("dtype", dtype)
        place = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
        with torch.inference_mode(False):  # pools made in that mode could be written in no other
            self.k_pages, self.v_pages = empty((2, pages, page_size, kv_heads, head_size), dtype, place)
        self.allocator = PageAllocator(pages, page_size)

    @property
    def free_pages(self) -> int:
        return len(self.allocator.free_list)

    def add(self, k: Tensor, v: Tensor) -> int:
        """Starts a sequence with the tokens k and v, [n, Hkv, d], and returns its number."""
        check_tensors(k=k, v=v)
        check_shapes(k=(k, "n Hkv d"), v=(v, "n Hkv d"))
        sequence = self.allocator.add()
        try:
            self.append([sequence], k[None], v[None])
        except BaseException:
            self.allocator.free(sequence)
            raise
        return sequence

    def append(self, sequences: Sequence[int], k: Tensor, v: Tensor) -> None:
        """Adds to each of B sequences one token, [B, Hkv, d], or n tokens, [B, n, Hkv, d]."""
        self.allocator.check_live(sequences)
        check_floats(cache=self.k_pages, k=k, v=v)
        shape = "B n Hkv d" if k.dim() > 3 else "B Hkv d"
        check_shapes(cache=(self.k_pages, POOL), k=(k, shape), v=(v, shape))
        if not len(set(sequences)) == len(sequences) == len(k):
            raise ValueError(f"sequences must name {len(k)} different sequences, one for each row of k")
        counts = dict.fromkeys(sequences, k.shape[1] if k.dim() == 4 else 1)
        k, v = (x.flatten(0, -3).contiguous() for x in (k, v))  # first, since a copy may run out of memory
        plan = self.allocator.reserve(counts)
        for shared, own in plan.copies:
            self.k_pages[own], self.v_pages[own] = self.k_pages[shared], self.v_pages[shared]
        write_slots(k, v, self._tensor(plan.slots), self.k_pages, self.v_pages)

    def fork(self, sequence: int) -> int:
        """A new sequence with the same tokens. It takes no page until one of the two is appended to."""
        return self.allocator.fork(sequence)

    def free(self, sequence: int) -> None:
        self.allocator.free(sequence)

    def arguments(self, sequences: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """k_pages, v_pages, block_table and lengths for paged_attention; good until the next append or free."""
        table = self._tensor(self.allocator.block_table(sequences))
        lengths = self._tensor([self.allocator.lengths[sequence] for sequence in sequences])
        return self.k_pages, self.v_pages, table if sequences else table.view(0, 0), lengths

    def _tensor(self, numbers: list[int] | list[list[int]]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self.k_pages.device)


# ---- What all rungs share: a block's task, and the merge ----------------------------------------------------
# A KV head serves Nq * G queries. Number them token by token; a block takes Br of them through one split of the
# keys. Only the structs differ from recipe 02. With Nq = 2, G = 2 and a length of 5:
#
#                          key   0 1 2 3 4
#      query 0: token 0, head 0   x x x x .       The queries are the newest tokens, and their own keys are
#      query 1: token 0, head 1   x x x x .       already in the pool. Each sees a prefix of the keys.
#      query 2: token 1, head 0   x x x x x
#      query 3: token 1, head 1   x x x x x

SOFTMAX = Snippet(r"""
// What to subtract before exp. Until a row meets its first key m is -inf, and -inf - -inf would be NaN.
__device__ float shift_for(float m) {
    return m == -INFINITY ? 0.0f : m;
}

__device__ float reciprocal_or_zero(float l) {
    return l == 0.0f ? 0.0f : 1.0f / l;
}

// Turns a query's scores into P, in place, and moves its l and O to the new maximum. SHARERS lanes share the
// scores; each keeps only its own part of l.
template <int SHARERS, int KEYS, int COLUMNS>
__device__ void softmax_step(float (&S)[KEYS], float (&O)[COLUMNS], float& m, float& l) {
    float m_new = m;
    for (float score : S) {
        m_new = max(m_new, score);
    }
    m_new = warp_max<SHARERS>(m_new);
    float alpha = fast_exp2(m - shift_for(m_new));
    m = m_new;
    l *= alpha;
    for (float& P : S) {
        P = fast_exp2(P - shift_for(m));
        l += P;
    }
#pragma unroll
    for (float& o : O) {
        o *= alpha;
    }
}
""")

TASK = Snippet(
    r"""
struct Problem {
    Pools pools;
    Strides q;
    i64 table_row, table_column, lengths_stride;
    int group, Nq, capacity, splits;
    float scale_log2;
};

// The product is rounded here, never fused into S - m: the largest S must give exactly 0.
__device__ float score(float dot, bool visible, const Problem& p) {
    return visible ? __fmul_rn(dot, p.scale_log2) : -INFINITY;
}

// A row is spread over several lanes, and this lane's x-th value lies in this column. Each kernel below has a
// layout of its own, and defines this function to match.
__device__ int column_of(int x);

template <class Element, int COLUMNS>
__device__ void store_row(Element* to, const float (&row)[COLUMNS], float factor, int d) {
#pragma unroll
    for (int x = 0; x < COLUMNS; x++) {
        if (column_of(x) < d) {
            to[column_of(x)] = Element(row[x] * factor);
        }
    }
}

struct Query {
    i64 offset, row;  // in q, and of the output [B * Hq * Nq, d]
    int keys;         // how many it sees
};

struct Task {
    const Problem& p;
    int b, kv_h, split;
    int first_query;  // its query r is the KV head's query first_query + r
    int queries;      // how many it has
    int length;       // of the sequence
    int begin, end;   // its keys

    // Heads vary fastest: they are neighbours in a page. The last queries go first: they have the most keys.
    __device__ Task(const Problem& p, const Length* lengths) : p(p) {
        int tiles = ceil_div(p.Nq * p.group, Br);
        kv_h = blockIdx.x % p.pools.Hkv;
        first_query = (tiles - 1 - blockIdx.x / p.pools.Hkv % tiles) * Br;
        b = blockIdx.x / p.pools.Hkv / tiles;
        split = blockIdx.y;
        queries = min(Br, p.Nq * p.group - first_query);
        length = clamp(lengths[b * p.lengths_stride], 0, p.capacity);
        int keys = max(0, query(queries - 1).keys);
        int span = ceil_div(ceil_div(keys, p.splits), Bc) * Bc;  // whole tiles
        begin = split * span;
        end = min(begin + span, keys);
    }

    __device__ Query query(int r) const {
        int token = (first_query + r) / p.group;
        int h = kv_h * p.group + (first_query + r) % p.group;
        i64 row = (i64(b) * p.pools.Hkv * p.group + h) * p.Nq + token;
        return {b * p.q.batch + h * p.q.head + token * p.q.row, row, length - (p.Nq - 1 - token)};
    }

    // The page that holds key j. Past the end the table may hold anything, and is not read.
    __device__ i64 page_of(const Page* table, u32 j) const {
        return j < end ? table[b * p.table_row + j / PAGE_SIZE * p.table_column] : -1;
    }

    // Stores query r. A lone split holds the answer; one of several leaves O, m and l to the merge.
    template <int COLUMNS>
    __device__ void store(T* out, float* partial, int r, const float (&O)[COLUMNS], float m, float l) const {
        i64 row = query(r).row;
        int d = p.pools.d;
        if (r < queries && p.splits == 1) {
            store_row(out + row * d, O, reciprocal_or_zero(l), d);
        } else if (r < queries) {
            partial += (row * p.splits + split) * (d + 2);
            store_row(partial, O, 1.0f, d);
            if (column_of(0) == 0) {
                partial[d] = m;
                partial[d + 1] = l;
            }
        }
    }
};
""",
    uses=[POOLS, SOFTMAX],
)

MERGE = Kernel(
    r"""
// The merge is attention again: split s has the score m_s and the value (O_s, l_s). LANES neighbouring threads
// take an element of the output. Each folds in every LANES-th split, and then they fold in one another.
extern "C" __global__ void merge(const float* partial, T* out, i64 elements, int splits, int d) {
    i64 element = min(global_thread_id() / LANES, elements - 1);  // spare threads stay for the shuffles
    int c = element % d;
    partial += element / d * splits * (d + 2);
    float sums[2] = {};  // O and l
    float m = -INFINITY;
    float unused = 0.0f;  // the sum of the weights alone
#pragma unroll 4
    for (int s = threadIdx.x % LANES; s < splits; s += LANES) {
        float w[1] = {partial[s * (d + 2) + d]};
        softmax_step<1>(w, sums, m, unused);
        sums[0] += w[0] * partial[s * (d + 2) + c];
        sums[1] += w[0] * partial[s * (d + 2) + d + 1];
    }
    float weight = fast_exp2(m - shift_for(warp_max<LANES>(m)));
    float O = warp_sum<LANES>(weight * sums[0]);
    float l = warp_sum<LANES>(weight * sums[1]);
    if (global_thread_id() == element * LANES) {
        out[element] = T(O * reciprocal_or_zero(l));
    }
}
""",
    uses=[SOFTMAX],
)


def attend(kernel: Kernel, a: Paged, Br: int, threads: int, blocks_an_sm: int, **defines: Any) -> Tensor:
    """Launches a rung's kernel, with as many splits as give each SM that many blocks, and then the merge."""
    (B, Hq, Nq, d), (pages, page_size, Hkv, _) = a.q.shape, a.k_pages.shape
    T, device, table = a.q.dtype, a.q.device, a.block_table
    tasks = B * Hkv * ceil_div(Nq * a.group, Br)
    to_fill = blocks_an_sm * card_of(device).sm_count / max(tasks, 1)
    not_too_short = min(to_fill, a.capacity // 32)  # these two rules are recipe 02's
    for_long_sequences = min(8 * to_fill, a.capacity // 1024)
    splits = int(max(1, not_too_short, for_long_sequences))
    out = empty(a.q.shape, T, device)
    partial = empty((B, Hq, Nq, splits, d + 2), torch.float32, device) if splits > 1 else None
    pools = a.k_pages.stride(), a.v_pages.stride(), pages, Hkv, d
    layout = pools, a.q.stride()[:3], table.stride(), a.lengths.stride()
    problem = layout, a.group, Nq, a.capacity, splits, a.scale * math.log2(math.e)
    arguments = (a.q, a.k_pages, a.v_pages, table, a.lengths, out, partial, problem)
    defines |= {"PAGE_SIZE": max(page_size, 1), "D": padded_head_size(d), "Br": Br}
    kernel((tasks, splits), threads, arguments, T=T, Page=table.dtype, Length=a.lengths.dtype, **defines)
    if splits > 1:
        lanes = 1 if splits <= 8 else 8
        MERGE(ceil_div(out.numel() * lanes, 256), 256, (partial, out, out.numel(), splits, d), T=T, LANES=lanes)
    return out


# ---- Rung 1: a lookup for each key --------------------------------------------------------------------------
# A block is one warp, which takes up to four queries through its split a key at a time. Lane i owns columns i,
# i + 32, ... of q, k, v and O, so a row is read in whole sectors. This rung takes every input.

PAGED_PLAIN = Kernel(
    r"""
constexpr int COLUMNS = D / WARP_SIZE;  // of a row, for each lane

__device__ int column_of(int x) {
    return x * WARP_SIZE + lane_id();
}

// This lane's columns of a row of d values; zeros fill the rest.
__device__ void load_row(float (&row)[COLUMNS], const T* from, i64 stride, int d) {
#pragma unroll
    for (int x = 0; x < COLUMNS; x++) {
        row[x] = column_of(x) < d ? from[column_of(x) * stride] : T(0.0f);
    }
}

extern "C" __global__ void __launch_bounds__(WARP_SIZE)
paged_plain(const T* q, const T* k, const T* v, const Page* table, const Length* lengths, T* out, float* partial,
            Problem p) {
    Task task(p, lengths);
    float Q[Br][COLUMNS], m[Br];
    float O[Br][COLUMNS] = {};
    float l[Br] = {};
#pragma unroll
    for (int r = 0; r < Br; r++) {
        load_row(Q[r], q + task.query(r).offset, 1, r < task.queries ? p.pools.d : 0);
        m[r] = -INFINITY;
    }

    for (int j = task.begin; j < task.end; j++) {
        i64 page = task.page_of(table, j);
        float key[COLUMNS], value[COLUMNS];
        int d = page < p.pools.pages ? p.pools.d : 0;
        load_row(key, k + row_at(p.pools.k, page, j, task.kv_h), p.pools.k.column, d);
        load_row(value, v + row_at(p.pools.v, page, j, task.kv_h), p.pools.v.column, d);
#pragma unroll
        for (int r = 0; r < Br; r++) {
            float dot = 0.0f;
            for (int x = 0; x < COLUMNS; x++) {
                dot += Q[r][x] * key[x];
            }
            float S[1] = {score(warp_sum(dot), j < task.query(r).keys, p)};
            softmax_step<1>(S, O[r], m[r], l[r]);
            for (int x = 0; x < COLUMNS; x++) {
                O[r][x] += S[0] * value[x];
            }
        }
    }

#pragma unroll
    for (int r = 0; r < Br; r++) {
        task.store(out, partial, r, O[r], m[r], l[r]);
    }
}
""",
    uses=[TASK],
)


def paged_plain(a: Paged) -> Tensor:
    Br = min(a.q.shape[2] * a.group, 4)  # more would not fit the registers
    return attend(PAGED_PLAIN, a, Br, threads=32, blocks_an_sm=16, Bc=1)


# ---- Rungs 2 and 3: tensor cores, pipelined -----------------------------------------------------------------
# Rung 2. Rows are scattered only in global memory. Copy each to its place in a dense tile [2], and from there on
# the kernel is that of recipe 02: a warp's 16 queries are the rows of an mma. When a KV head has more queries
# than that, four warps share each tile, as in recipe 01.
#
#      table   [ 4 | 1 | 2 ]      page 1  [ k4 k5 k6 k7 ]  ---.     K_j, in shared memory
#                                 page 4  [ k0 k1 k2 k3 ]  ---+-->  [ k0 k1 k2 k3 k4 k5 k6 k7 ]
#
# Rung 3 (STAGES). A ring of tiles keeps copies in flight while the warp computes, or waits for the next page
# numbers. As in recipe 02, that helps a lone sequence a little; a large batch is at the memory's limit already.

PAGED_MMA = Kernel(
    r"""
constexpr int THREADS = Br / 16 * WARP_SIZE;
constexpr int CHUNK = 8;      // elements in 16 bytes
constexpr int TILE = Bc * D;  // elements in K_j, and in V_j. Bc is 16, the depth of one mma

// Chunk c of row r is stored at place c ^ (r & 7), so that ldmatrix meets no bank conflict.
__device__ T* chunk_at(T* tile, int row, int chunk) {
    return tile + row * D + (chunk ^ (row & 7)) * CHUNK;
}

// The address that this lane gives ldmatrix for the 16 x 16 square that starts at a column of a tile.
__device__ T* square_at(T* tile, int column) {
    return chunk_at(tile, lane_id() % 16, column / CHUNK + lane_id() / 16);
}

// Starts copying keys j to j + Bc - 1, and their values; zeros stand for those that have no page. Eight threads
// take a row, 128 bytes at a time. All the lookups come first, so that their trips to memory overlap.
__device__ void start_copy(T* K_j, const T* k, const T* v, const Page* table, const Task& task, int j) {
    constexpr int ROWS_AT_ONCE = THREADS / 8;
    i64 pages[Bc / ROWS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < Bc / ROWS_AT_ONCE; i++) {
        pages[i] = task.page_of(table, j + i * ROWS_AT_ONCE + threadIdx.x / 8);
    }
#pragma unroll
    for (int i = 0; i < Bc / ROWS_AT_ONCE; i++) {
        int row = i * ROWS_AT_ONCE + threadIdx.x / 8;
        const T* key = k + row_at(task.p.pools.k, pages[i], j + row, task.kv_h);
        const T* value = v + row_at(task.p.pools.v, pages[i], j + row, task.kv_h);
#pragma unroll
        for (int c = 0; c < D / CHUNK; c += 8) {
            int chunk = c + threadIdx.x % 8;
            bool valid = pages[i] < task.p.pools.pages && chunk * CHUNK < task.p.pools.d;
            cp_async(chunk_at(K_j, row, chunk), key + chunk * CHUNK, valid);
            cp_async(chunk_at(K_j + TILE, row, chunk), value + chunk * CHUNK, valid);
        }
    }
    cp_async_commit();
}

// A lane works on two of its warp's queries, r = 0 and 1, and shares each with three neighbours.
__device__ int row_of(int r) {
    return 16 * warp_id() + lane_id() / 4 + 8 * r;
}

__device__ int column_of(int x) {
    return 2 * (lane_id() % 4) + x / 2 * 8 + x % 2;
}

// C += A B for the n-th 8 columns of C, which is kept a query a row.
template <int COLUMNS>
__device__ void multiply_add(float (&C)[2][COLUMNS], int n, const u32 (&a)[4], u32 b0, u32 b1) {
    float c[4] = {C[0][2 * n], C[0][2 * n + 1], C[1][2 * n], C[1][2 * n + 1]};
    mma<T>(c, a, b0, b1);
    for (int i = 0; i < 4; i++) {
        C[i / 2][2 * n + i % 2] = c[i];
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
paged_mma(const T* q, const T* k, const T* v, const Page* table, const Length* lengths, T* out, float* partial,
          Problem p) {
    extern __shared__ __align__(128) T ring[];  // STAGES times K_j and V_j
    Task task(p, lengths);
    auto stage_of = [&](int j) { return ring + j / Bc % STAGES * 2 * TILE; };
    for (int j = task.begin; j < task.begin + (STAGES - 1) * Bc; j += Bc) {
        start_copy(stage_of(j), k, v, table, task, j);
    }

    Query mine[2] = {task.query(row_of(0)), task.query(row_of(1))};
    // Q is read once, so each lane fetches its own pairs straight from global memory. Q[c] is an mma's A for 16
    // columns: its four pairs are rows r = 0, 1 of the first 8 columns, then rows 0, 1 of the second 8.
    u32 Q[D / 16][4];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        const u32* pairs = reinterpret_cast<const u32*>(q + mine[r].offset);
#pragma unroll
        for (int x = 0; x < D / 4; x += 2) {
            bool valid = row_of(r) < task.queries && column_of(x) < p.pools.d;
            Q[x / 4][x % 4 + r] = valid ? pairs[column_of(x) / 2] : 0;
        }
    }
    float O[2][D / 4] = {};
    float l[2] = {};
    float m[2] = {-INFINITY, -INFINITY};

    for (int j = task.begin; j < task.end; j += Bc) {
        start_copy(stage_of(j + (STAGES - 1) * Bc), k, v, table, task, j + (STAGES - 1) * Bc);
        cp_async_wait<STAGES - 1>();
        __syncthreads();  // every thread's part of K_j and V_j has arrived

        float S[2][4] = {};
#pragma unroll
        for (int c = 0; c < D / 16; c++) {  // S = Q K_j^T
            u32 b[4];
            ldmatrix(b, square_at(stage_of(j), 16 * c));
            multiply_add(S, 0, Q[c], b[0], b[2]);
            multiply_add(S, 1, Q[c], b[1], b[3]);
        }
#pragma unroll
        for (int r = 0; r < 2; r++) {
            for (int x = 0; x < 4; x++) {
                S[r][x] = score(S[r][x], j + column_of(x) < mine[r].keys, p);
            }
            softmax_step<4>(S[r], O[r], m[r], l[r]);
        }
        u32 P[4] = {pack2<T>(S[0][0], S[0][1]), pack2<T>(S[1][0], S[1][1]),
                    pack2<T>(S[0][2], S[0][3]), pack2<T>(S[1][2], S[1][3])};
#pragma unroll
        for (int n = 0; n < D / 8; n += 2) {  // O += P V_j
            u32 b[4];
            ldmatrix_transposed(b, square_at(stage_of(j) + TILE, 8 * n));
            multiply_add(O, n, P, b[0], b[1]);
            multiply_add(O, n + 1, P, b[2], b[3]);
        }
        __syncthreads();  // every thread is done with this stage, which the next copy overwrites
    }
    cp_async_wait<0>();  // for the tiles of zeros that were started past the end
    task.store(out, partial, row_of(0), O[0], m[0], warp_sum<4>(l[0]));
    task.store(out, partial, row_of(1), O[1], m[1], warp_sum<4>(l[1]));
}
""",
    uses=[TASK],
)


MMA_ROWS = MMA_KEYS = 16
BYTES_IN_FLIGHT = 65536  # for each SM, as in recipe 02
LARGE_BATCH = 8


def why_not_tensor_cores(a: Paged) -> str | None:
    if not card_of(a.q.device).has_tensor_cores(a.q.dtype):
        return f"no tensor cores for {a.q.dtype} here"
    return None if all(map(rows_aligned, (a.q, a.k_pages, a.v_pages))) else "needs rows aligned to 16 bytes"


def paged_mma(a: Paged, pipelined: bool = True) -> Tensor:
    if reason := why_not_tensor_cores(a):
        raise Unsupported(reason)
    stages = 2 if pipelined and card_of(a.q.device).arch >= 80 else 1  # sm_75 has no cp.async
    D = padded_head_size(a.q.shape[-1])
    shared = stages * 2 * MMA_KEYS * D * a.q.element_size()
    if a.q.shape[2] * a.group > MMA_ROWS:
        warps, blocks = 4, 2
    elif D == 64 and len(a.q) >= LARGE_BATCH:
        warps, blocks = 1, 12  # lengths differ, and the blocks of the short sequences soon leave
    else:
        warps, blocks = 1, min(max(BYTES_IN_FLIGHT // shared, 4), 8)
    return attend(PAGED_MMA, a, MMA_ROWS * warps, 32 * warps, blocks, shared=shared, Bc=MMA_KEYS, STAGES=stages)


# ---- The recipe's function ----------------------------------------------------------------------------------


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    """kc.paged_attention: checks the arguments and calls the best rung that takes them."""
    check_floats(q=q, k_pages=k_pages, v_pages=v_pages)
    check_tensors(q=q, block_table=block_table, lengths=lengths)
    check_indices(block_table=block_table, lengths=lengths)
    q_shape = "B Hq Nq d" if q.dim() > 3 else "B Hq d"
    size = check_shapes(q=(q, q_shape), k_pages=(k_pages, POOL), v_pages=(v_pages, POOL))
    check_shapes(q=(q, q_shape), block_table=(block_table, "B max_pages"), lengths=(lengths, "B"))
    check_heads(size["Hq"], size["Hkv"], size["d"], "k_pages")
    if block_table.shape[1] * size["page_size"] > MAX_KEYS:
        raise ValueError(f"block_table spans more than {MAX_KEYS} keys a sequence: pass fewer columns")
    scale = checked_scale(scale, size["d"])
    if q.numel() == 0:
        return empty(q.shape, q.dtype, q.device)

    a = Paged(dense_rows(q if q.dim() == 4 else q[:, :, None]), k_pages, v_pages, block_table, lengths, scale)
    return (paged_plain(a) if why_not_tensor_cores(a) else paged_mma(a)).view(q.shape)


# ---- Study: paging fits more sequences in the same memory ---------------------------------------------------

SLOTS, CONTEXT = 131072, 4096


def fill_pool(page_size: int, samples: int) -> tuple[int, float]:
    """Admits prompts, each forked into `samples` answers, until one fails. Gives answers and utilisation."""
    allocator, draw, answers = PageAllocator(SLOTS // page_size, page_size), random.Random(0), 0
    with suppress(OutOfPages):
        while True:
            prompt, answer = (min(1 + int(draw.lognormvariate(5.5, 1)), CONTEXT // 2) for _ in range(2))
            first = allocator.add()
            allocator.reserve({first: prompt})
            family = [first, *(allocator.fork(first) for _ in range(samples - 1))]
            allocator.reserve(dict.fromkeys(family, answer))
            answers += samples
    tokens_in = {}  # each page, shared or not, counts once
    for sequence, table in list(allocator.tables.items()):
        for i, page in enumerate(table):
            tokens_in[page] = min(page_size, allocator.lengths[sequence] - i * page_size)
        allocator.free(sequence)
    if any(allocator.references) or sorted(allocator.free_list) != list(range(SLOTS // page_size)):
        raise Mismatch("freeing every sequence did not free every page exactly once")
    return answers, sum(tokens_in.values()) / (len(tokens_in) * page_size)


def utilisation(session: Session) -> Iterator[Finding]:
    # Contiguous reservation is the same allocator, with pages as long as the context.
    ways = {"contiguous": fill_pool(CONTEXT, 1)} | {f"pages of {n}": fill_pool(n, 1) for n in (256, 64, 16)}
    ways["pages of 16, four answers a prompt"] = fill_pool(16, 4)
    yield Finding(
        f"A pool of {SLOTS} slots, filled with sequences of up to {CONTEXT} tokens",
        ["reservation", "sequences that fit", "slots taken that hold a token"],
        [[name, answers, f"{used:.1%}"] for name, (answers, used) in ways.items()],
        "The lengths are synthetic: prompts and answers are log-normal, each with a median near 250 tokens.",
    )


# ---- Peers, cases, and the run ------------------------------------------------------------------------------


def inputs(
    dtype: torch.dtype,
    device: torch.device,
    B: int,
    Hq: int,
    Hkv: int,
    N: int,
    d: int,
    page_size: int = 16,
    Nq: int = 1,
    ragged: bool = False,
) -> tuple[Paged]:
    """The pages are shuffled over the whole pool. Unused slots hold NaN, and unused entries of the table -1."""
    check_counts(1, Hq=Hq, Hkv=Hkv, page_size=page_size, Nq=Nq)
    check_heads(Hq, Hkv, d)
    width = ceil_div(N, page_size)
    q = torch.randn(B, Hq, Nq, d, dtype=dtype, device=device)
    k_pages, v_pages = (torch.randn(B * width, page_size, Hkv, d, dtype=dtype, device=device) for _ in range(2))
    table = torch.randperm(B * width, dtype=torch.int32, device=device).view(B, width)
    lengths = torch.tensor([N // (1 + b * b) if ragged else N for b in range(B)], device=device).int()
    unused = torch.arange(width * page_size, device=device).view(width, page_size) >= lengths[:, None, None]
    b, entry, offset = unused.nonzero().T
    k_pages[table[b, entry], offset] = v_pages[table[b, entry], offset] = math.nan
    return (Paged(q, k_pages, v_pages, table.masked_fill(unused[:, :, 0], -1), lengths, d**-0.5),)


def work(a: Paged) -> Work:
    """Each valid key and value read once, q read, and the output written."""
    keys = int(a.lengths.sum())
    return Work(2 * keys * a.k_pages[:1, :1].nbytes + 2 * a.q.nbytes, "GB/s", 4 * keys * a.q[:1].numel())


def peer(backend: SDPBackend, a: Paged) -> Callable[[], Tensor]:
    """On a contiguous copy, made before the clock starts."""
    if a.q.shape[2] > 1 or bool((a.lengths != a.capacity).any()):
        raise Unsupported("takes one query, and no lengths")
    k, v = (x[a.block_table].flatten(1, 2).transpose(1, 2).contiguous() for x in (a.k_pages, a.v_pages))
    return sdpa_of_one_query(backend, a.q, k, v)


LADDER = Ladder(
    name="paged attention",
    inputs=inputs,
    verifier=close_to(reference),
    work=work,
    rungs=[
        Rung("plain", "look up each key's page", paged_plain),
        Rung("mma", "scattered rows into dense tiles", partial(paged_mma, pipelined=False)),
        Rung("pipelined", "a ring of tiles in flight", paged_mma),
    ],
    peers=sdpa_peers(peer),
    checks=[
        Case(torch.float16, B=3, Hq=8, Hkv=2, N=200, d=64, ragged=True),
        Case(torch.bfloat16, B=3, Hq=3, Hkv=1, N=77, d=104, page_size=5, Nq=23, ragged=True),
        Case(torch.float32, B=2, Hq=6, Hkv=2, N=131, d=201, page_size=1, Nq=2, ragged=True),
    ],
    counted=[Case(torch.float16, B=1, Hq=16, Hkv=2, N=512, d=64)],
    timed=[Case(torch.float16, B=B, Hq=32, Hkv=8, N=N, d=128) for B, N in ((1, 8192), (16, 2048))],
    full=[Case(torch.bfloat16, B=B, Hq=32, Hkv=8, N=N, d=128) for B, N in ((32, 4096), (1, 32768))],
)
RECIPE = Recipe([LADDER], [Study("utilisation", utilisation)])

if __name__ == "__main__":
    main(RECIPE)
