"""03 Paged attention: a KV cache in small pages, handed out on demand and shared between sequences.

Problem   The attention of recipe 02, but K and V lie in pools [pages, page_size, Hkv, d], and block_table
          [B, max_pages] lists each sequence's pages. q is [B, Hq, d], or [B, Hq, Nq, d] for the last Nq tokens
          under a causal mask, in fp32, fp16 or bf16. G = Hq / Hkv query heads share a KV head.
Cost      As in recipe 02, a KV head has 4 N d bytes, and memory bandwidth is the limit. But a contiguous cache
          must reserve the greatest length that a sequence may reach, and most sequences stop far short of it.
          Memory fills with empty rows, which limits the batch. Paging buys capacity, not a faster kernel.
Idea      Virtual memory. Key j of sequence b is in page block_table[b, j / page_size], at j % page_size:

              sequence A, 10 tokens: pages 4 1 5        page         0    1    2    3    4    5
              B, forked from A at 9, now 11: 4 1 2      tokens     .... 4567 89a. .... 0123 89..
              (page_size 4)                             references   0    2    1    0    2    1

              append:  if the last page is partly full and shared, copy it to a free page (copy-on-write)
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

          [1] works through one block at a time. Here a tile of Bc keys need not line up with the pages, so any
          page size will do.
Borrows   From recipe 02: the running softmax, the fragments, the splits and their merge. From recipe 01: the
          formula in float64. From recipe 28: the append kernel of a cache in FP8.
Limits    Head sizes go up to 256. Lengths are clamped to what the table can hold, a sequence with a page outside
          the pool gives NaN, and a query that sees no key gives zeros. A pool is never copied: the tensor-core
          rungs take 16-bit rows aligned to 16 bytes, and rung 1 takes all the rest. Long prompts are faster in
          recipes 01 and 23. Servers also find shared prefixes by hashing, and evict sequences when the pages run
          out.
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

from kernel_cookbook import book
from kernel_cookbook.bench import (
    Case,
    Finding,
    Ladder,
    Mismatch,
    Recipe,
    Rung,
    Session,
    Study,
    Unsupported,
    Work,
    close_to,
    main,
)
from kernel_cookbook.bench.sdpa import sdpa_of_one_query, sdpa_peers
from kernel_cookbook.inputs import (
    MAX_D,
    ceil_div,
    check_counts,
    check_dtype,
    check_floats,
    check_heads,
    check_indices,
    check_shapes,
    check_tensors,
    checked_scale,
    dense_rows,
    padded_head_size,
)
from kernel_cookbook.inputs.attention import Mask, check_offsets, checked_mask
from kernel_cookbook.kernel import Kernel, Snippet, card_of
from kernel_cookbook.memory import empty

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

MAX_KEYS = 2**30  # keys are counted in an int
POOL = "pages page_size Hkv d"

decode = book.kv_cache


class Paged(NamedTuple):
    """The arguments of every rung. q is [B, Hq, Nq, d].

    In a server's step, the sequences have different numbers of queries. Then q is [1, Hq, tokens, d], and the
    queries of sequence b are its rows from q_offsets[b] up to q_offsets[b + 1].
    """

    q: Tensor
    k_pages: Tensor
    v_pages: Tensor
    block_table: Tensor
    lengths: Tensor
    scale: float
    mask: Mask = Mask(causal=True)
    q_offsets: Tensor | None = None
    token_major: bool = False  # the output lies in memory as [B, Nq, Hq, dv]

    @property
    def group(self) -> int:
        return self.q.shape[1] // self.k_pages.shape[2]

    @property
    def capacity(self) -> int:
        return self.block_table.shape[1] * self.k_pages.shape[1]


# ---- Reference: collect a sequence's pages, then the formula in float64 -------------------------------------


def reference(a: Paged) -> Tensor:
    out = a.q.new_zeros((*a.q.shape[:3], a.v_pages.shape[3]), dtype=torch.float64)
    for b, length in enumerate(a.lengths.clamp(0, a.capacity).tolist()):
        pages = a.block_table[b, : ceil_div(length, a.k_pages.shape[1])]
        K, V = (x[pages].flatten(0, 1)[:length].transpose(0, 1) for x in (a.k_pages, a.v_pages))
        rows = (b,) if a.q_offsets is None else (0, slice(None), slice(*a.q_offsets[b : b + 2]))
        out[rows] = book.flash_attention.formula(a.q[rows], K, V, a.mask, a.scale)
    return out


# ---- The allocator: who holds which page --------------------------------------------------------------------
# This is plain Python with no tensors, so one allocator serves the pools of all the layers of a model. A token's
# place in a pool is its slot, page * page_size + offset.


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

    def add(self, shared: Sequence[int] = ()) -> int:
        """A new sequence. It starts with no tokens, or with those of some full pages that it shares."""
        self._newest += 1
        self.tables[self._newest], self.lengths[self._newest] = list(shared), len(shared) * self.page_size
        for page in shared:
            self.references[page] += 1
        return self._newest

    def fork(self, parent: int) -> int:
        self.check_live([parent])
        child = self.add(self.tables[parent])
        self.lengths[child] = self.lengths[parent]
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

POOLS: Snippet = Snippet(r"""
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
// One block per head of each new token, and one thread per column. k and v are contiguous.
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
    cache.append([first, second], k_new, v_new)  # one token each, [2, Hkv, d]
    out = kc.paged_attention(q, *cache.arguments([first, second]))
    cache.free(first)

    The pools hold values only: no gradient leads back to k or v. With dtype=torch.float8_e4m3fn they hold
    k / k_scale and v / v_scale, within 448, and paged_attention also needs `**cache.scales`.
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
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
    ) -> None:
        check_counts(1, pages=pages, page_size=page_size, kv_heads=kv_heads, head_size=head_size)
        if head_size > MAX_D:
            raise ValueError(f"head_size must be at most {MAX_D}, not {head_size}")
        self._is_fp8 = dtype == torch.float8_e4m3fn
        if not self._is_fp8:
            check_dtype("dtype", dtype)
        place = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
        with torch.inference_mode(False):  # pools made in that mode could be written in no other
            self.k_pages, self.v_pages = empty((2, pages, page_size, kv_heads, head_size), dtype, place)
        self.allocator = PageAllocator(pages, page_size)
        self.scales = {"k_scale": k_scale, "v_scale": v_scale}
        if k_scale is not None or v_scale is not None:
            self.scales = book.fp8_cache.checked_scales(self.k_pages, **self.scales)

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
        check_tensors(cache=self.k_pages, k=k, v=v)
        check_floats(**{} if self._is_fp8 else {"cache": self.k_pages}, k=k, v=v)
        shape = "B n Hkv d" if k.dim() > 3 else "B Hkv d"
        check_shapes(cache=(self.k_pages, POOL), k=(k, shape), v=(v, shape))
        if not len(set(sequences)) == len(sequences) == len(k):
            raise ValueError(f"sequences must name {len(k)} different sequences, one for each row of k")
        counts = dict.fromkeys(sequences, k.shape[1] if k.dim() == 4 else 1)
        k, v = (x.flatten(0, -3).contiguous() for x in (k, v))  # first, since a copy may run out of memory
        plan = self.allocator.reserve(counts)
        for shared, own in plan.copies:
            self.k_pages[own], self.v_pages[own] = self.k_pages[shared], self.v_pages[shared]
        rows = k, v, self._tensor(plan.slots), self.k_pages, self.v_pages
        if self._is_fp8:
            book.fp8_cache.write_slots(*rows, self.scales["k_scale"], self.scales["v_scale"])
        else:
            write_slots(*rows)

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


# ---- What all rungs share: a block's task -------------------------------------------------------------------
# A KV head serves Nq * G queries. Number them token by token. A block takes Br of them through one split of the
# keys, as in recipe 02. With Nq = 2, G = 2 and a length of 5:
#
#                          key   0 1 2 3 4
#      query 0: token 0, head 0   x x x x .       The queries are the newest tokens, and their own keys are
#      query 1: token 0, head 1   x x x x .       already in the pool. common/cuda/mask.cuh describes the mask,
#      query 2: token 1, head 0   x x x x x       and how a block finds its sequence if the queries are PACKED.
#      query 3: token 1, head 1   x x x x x

LOST_PAGES: Snippet = Snippet(r"""
// Whether a sequence's table names a page outside the pool for any of the keys from `begin` up to `end`. That is
// the caller's mistake, and the sequence's output becomes NaN to show it. Each split checks a share of the table.
__device__ bool lacks_a_page(const Page* table, i64 stride, int begin, int end, int split, int splits, u64 pages) {
    bool lost = false;
    int entries = begin < end ? ceil_div(end, PAGE_SIZE) : 0;
#pragma unroll 4
    for (int at = begin / PAGE_SIZE + split * WARP_SIZE + lane_id(); at < entries; at += splits * WARP_SIZE) {
        lost |= u64(table[at * stride]) >= pages;
    }
    return __any_sync(ALL_LANES, lost);
}
""")

TASK: Snippet = Snippet(
    r"""
struct Problem {
    Pools pools;
    Strides q, out;  // those of the output count whole rows
    i64 table_row, table_column, lengths_stride;
    int B, group, Nq, capacity, dv;
    Mask mask;
};

struct Query {
    int token, h;
    i64 offset, row;  // in q, and of the output
};

struct Task {
    const Problem& p;
    const Page* table;  // its sequence's row
    Band band;
    int b, kv_h;
    int first_token;  // of the sequence, in q
    int first_query;  // its query r is the KV head's query first_query + r. Negative if it has nothing to do.
    int queries;      // how many it has
    int begin, end;   // its keys

    // Heads vary fastest, since they are neighbours in a page. The last queries go first: they have the most keys.
    __device__ Task(const Problem& p, const Page* block_table, const Length* lengths, const Offset* q_offsets)
        : p(p) {
        kv_h = blockIdx.x % p.pools.Hkv;
        int slot = blockIdx.x / p.pools.Hkv;
#if PACKED
        PackedTile at = PackedTile::of<Br>(slot, q_offsets, p.B, p.Nq, p.group);
#else
        int tiles = ceil_div(p.Nq * p.group, Br);
        PackedTile at = {slot / tiles, 0, p.Nq, slot % tiles};
#endif
        b = at.b;
        first_token = at.first;
        first_query = (ceil_div(at.tokens * p.group, Br) - 1 - at.tile) * Br;
        queries = min(Br, at.tokens * p.group - first_query);
        table = block_table + b * p.table_row;
        int length = 0 <= b && b < p.B ? clamp(lengths[b * p.lengths_stride], 0, p.capacity) : 0;
        band = Band::of(p.mask, at.tokens, length);
        int first_key = band.first_key(query(0).token);
        int end_key = band.end_key(query(queries - 1).token);
        int span = ceil_div(ceil_div(end_key - first_key, gridDim.y), Bc) * Bc;  // whole tiles
        begin = first_key + blockIdx.y * span;
        end = min(begin + span, end_key);
    }

    __device__ Query query(int r) const {
        int token = (first_query + r) / p.group;
        int h = kv_h * p.group + (first_query + r) % p.group;
        auto place = [&](const Strides& s) { return b * s.batch + h * s.head + (first_token + token) * s.row; };
        return {token, h, place(p.q), place(p.out)};
    }

    // The page that holds key j. Past the end the table may hold anything, and is not read.
    __device__ i64 page_of(u32 j) const {
        return j < end ? table[j / PAGE_SIZE * p.table_column] : -1;
    }

    // What l starts from: 0, or NaN if the sequence has a page outside the pool.
    __device__ float initial_sum() const {
        int first = band.first_key(0);
        bool lost = lacks_a_page(table, p.table_column, first, band.keys, blockIdx.y, gridDim.y, p.pools.pages);
        return lost ? __int_as_float(0x7fffffff) : 0.0f;
    }
};
""",
    uses=[POOLS, LOST_PAGES, decode.ROWS],
)


def count_tasks(a: Paged, Br: int) -> int:
    """The blocks for each split. Packed queries get spare ones, since only the device knows their sequences."""
    B, queries = len(a.lengths), a.q.shape[2] * a.group
    return a.k_pages.shape[2] * (B * ceil_div(queries, Br) if a.q_offsets is None else queries // Br + B + 2)


def attend(
    kernel: Kernel,
    a: Paged,
    Br: int,
    threads: int,
    blocks_per_sm: int,
    *more: Any,
    splits: int | None = None,
    **defines: Any,
) -> Tensor:
    """Launches a rung's kernel, with enough splits to give each SM that many blocks, and then the merge.

    The kernels of recipe 28 take `more` arguments, and may choose the number of splits themselves.
    """
    (batch, Hq, Nq, d), (pages, page_size, Hkv, dv) = a.q.shape, a.v_pages.shape
    B, table, offsets = len(a.lengths), a.block_table, a.q_offsets
    tasks, keys = count_tasks(a, Br), a.mask.most_keys(a.capacity, min(Nq, Br))
    splits = splits or decode.count_splits(tasks, keys, blocks_per_sm * card_of(a.q.device).sm_count)
    rows = empty((batch, Nq, Hq, dv) if a.token_major else (batch, Hq, Nq, dv), a.q.dtype, a.q.device)
    out, partial = rows.transpose(1, 2) if a.token_major else rows, decode.empty_partial(rows, splits)

    pools = a.k_pages.stride(), a.v_pages.stride(), pages, Hkv, d
    q_strides = (a.q.stride(0) if offsets is None else 0, *a.q.stride()[1:3])
    out_strides = (Hq * Nq if offsets is None else 0, *((1, Hq) if a.token_major else (Nq, 1)))
    layout = pools, q_strides, out_strides, table.stride(), a.lengths.stride()
    problem = layout, B, a.group, Nq, a.capacity, dv, a.mask.struct(a.scale)
    arguments = (a.q, a.k_pages, a.v_pages, table, a.lengths, offsets, a.mask.sinks, rows, partial, problem, *more)
    defines |= {"T": out.dtype, "Page": table.dtype, "Length": a.lengths.dtype, **a.mask.defines()}
    defines |= {"PACKED": offsets is not None, "Offset": torch.int32 if offsets is None else offsets.dtype}
    D = padded_head_size(max(d, dv))
    early = decode.starts_early(tasks * splits, out)
    kernel((tasks, splits), threads, arguments, early=early, PAGE_SIZE=max(page_size, 1), D=D, Br=Br, **defines)
    decode.merge(partial, rows, a.mask, Hq, rows_per_head=1 if a.token_major else Nq)
    return out


# ---- Rung 1: a lookup for each key --------------------------------------------------------------------------
# A block is one warp, which takes up to four queries through its split, one key at a time. Lane i owns columns i,
# i + 32, ... of q, k, v and O, so a row is read in whole sectors. This rung takes every input.

PAGED_PLAIN = Kernel(
    r"""
extern "C" __global__ void __launch_bounds__(WARP_SIZE)
paged_plain(const T* q, const T* k, const T* v, const Page* table, const Length* lengths, const Offset* q_offsets,
            const Sink* sinks, T* out, float* partial, Problem p) {
    wait_for_earlier_kernels();
    let_later_kernels_start();
    Task task(p, table, lengths, q_offsets);
    if (task.first_query < 0) {
        return;
    }
    Row Q[Br];
    Row O[Br] = {};
    float m[Br], l[Br];
    float initial_sum = task.initial_sum();
#pragma unroll
    for (int r = 0; r < Br; r++) {
        load_row(Q[r], q + task.query(r).offset, 1, r < task.queries ? p.pools.d : 0);
        m[r] = -INFINITY;
        l[r] = initial_sum;
    }

    for (int j = task.begin; j < task.end; j++) {
        i64 page = task.page_of(j);
        bool in_pool = page < p.pools.pages;
        Row key[1], value[1];
        load_row(key[0], k + row_at(p.pools.k, page, j, task.kv_h), p.pools.k.column, in_pool ? p.pools.d : 0);
        load_row(value[0], v + row_at(p.pools.v, page, j, task.kv_h), p.pools.v.column, in_pool ? p.dv : 0);
#pragma unroll
        for (int r = 0; r < Br; r++) {
            attend_to_tile(Q[r], key, value, task.band.sees(task.query(r).token, j), p.mask, O[r], m[r], l[r]);
        }
    }

#pragma unroll
    for (int r = 0; r < Br; r++) {
        if (r < task.queries) {
            Results{out, partial, p.dv, sinks}.store(task.query(r).row, O[r], m[r], l[r], task.query(r).h);
        }
    }
}
""",
    uses=[decode.LANE_COLUMNS, TASK],
)


def paged_plain(a: Paged) -> Tensor:
    Br = min(a.q.shape[2] * a.group, 4)  # more would not fit the registers
    return attend(PAGED_PLAIN, a, Br, threads=32, blocks_per_sm=decode.WARPS_PER_SM, Bc=1)


# ---- Rungs 2 and 3: tensor cores, pipelined -----------------------------------------------------------------
# Rung 2. The rows are scattered only in global memory. Copy each to its place in a dense tile [2], and from there
# on the kernel is that of recipe 02: a warp's 16 queries are the rows of an mma. When a KV head has more queries
# than that, four warps share each tile, as in recipe 01.
#
#      table   [ 4 | 1 | 2 ]      page 1  [ k4 k5 k6 k7 ]  ---.     K_j, in shared memory
#                                 page 4  [ k0 k1 k2 k3 ]  ---+-->  [ k0 k1 k2 k3 k4 k5 k6 k7 ]
#
# Rung 3 (PIPELINED). A second stage keeps a copy in flight while the warp computes, or waits for the next page
# numbers. As in recipe 02, that helps a lone sequence a little. A large batch is at the memory's limit already.

PAGED_MMA = Kernel(
    r"""
constexpr int THREADS = Br / 16 * WARP_SIZE;

// Starts to copy keys j to j + Bc - 1, and their values. Zeros stand in for those that have no page. Eight threads
// take a row, 128 bytes at a time. All the lookups come first, so that their trips to memory overlap.
__device__ void start_copy(T* K_j, const T* k, const T* v, int j, const Task& task, const Problem& p) {
    constexpr int ROWS_AT_ONCE = THREADS / 8;
    i64 pages[Bc / ROWS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < Bc / ROWS_AT_ONCE; i++) {
        pages[i] = task.page_of(j + i * ROWS_AT_ONCE + threadIdx.x / 8);
    }
#pragma unroll
    for (int i = 0; i < Bc / ROWS_AT_ONCE; i++) {
        int row = i * ROWS_AT_ONCE + threadIdx.x / 8;
        const T* key = k + row_at(p.pools.k, pages[i], j + row, task.kv_h);
        const T* value = v + row_at(p.pools.v, pages[i], j + row, task.kv_h);
        bool in_pool = pages[i] < p.pools.pages;
#pragma unroll
        for (int c = 0; c < D / CHUNK; c += 8) {
            int chunk = c + threadIdx.x % 8;
            cp_async(chunk_at(K_j, row, chunk), key + chunk * CHUNK, in_pool && chunk * CHUNK < p.pools.d);
            cp_async(chunk_at(K_j + TILE, row, chunk), value + chunk * CHUNK, in_pool && chunk * CHUNK < p.dv);
        }
    }
    cp_async_commit();
}

extern "C" __global__ void __launch_bounds__(THREADS)
paged_mma(const T* q, const T* k, const T* v, const Page* table, const Length* lengths, const Offset* q_offsets,
          const Sink* sinks, T* out, float* partial, Problem p) {
    extern __shared__ __align__(128) T stages[];  // each holds a K_j and a V_j
    wait_for_earlier_kernels();
    let_later_kernels_start();
    Task task(p, table, lengths, q_offsets);
    if (task.first_query < 0) {
        return;
    }
#if PIPELINED
    start_copy(stages, k, v, task.begin, task, p);
#endif
    int rows[2] = {16 * warp_id() + row_of(0), 16 * warp_id() + row_of(1)};
    Query mine[2] = {task.query(rows[0]), task.query(rows[1])};
    u32 Q[D / 16][4];
#pragma unroll
    for (int r = 0; r < 2; r++) {
        load_query(Q, r, q + mine[r].offset, rows[r] < task.queries ? p.pools.d : 0);
    }
    float O[2][D / 4] = {};
    float m[2] = {-INFINITY, -INFINITY};
    float l[2];
    l[0] = l[1] = task.initial_sum();

    for (int j = task.begin; j < task.end; j += Bc) {
#if PIPELINED
        int stage = (j - task.begin) / Bc % 2;
        T* K_j = stages + stage * 2 * TILE;
        start_copy(stages + (1 - stage) * 2 * TILE, k, v, j + Bc, task, p);
        cp_async_wait<1>();
#else
        T* K_j = stages;
        start_copy(K_j, k, v, j, task, p);
        cp_async_wait<0>();
#endif
        __syncthreads();  // every thread's part of K_j and V_j has arrived

        float S[2][4] = {};
        multiply_keys(S, Q, K_j);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            for (int x = 0; x < 4; x++) {
                S[r][x] = score(S[r][x], task.band.sees(mine[r].token, j + column_of(x)), p.mask);
            }
            softmax_step<4>(S[r], O[r], m[r], l[r]);
        }
        multiply_values(O, S, K_j + TILE);
        __syncthreads();  // every thread is done with this stage, which the next copy overwrites
    }
    cp_async_wait<0>();  // for the tile of zeros that was started past the end

#pragma unroll
    for (int r = 0; r < 2; r++) {
        l[r] = warp_sum<4>(l[r]);
        if (rows[r] < task.queries) {
            Results{out, partial, p.dv, sinks}.store(mine[r].row, O[r], m[r], l[r], mine[r].h);
        }
    }
}
""",
    uses=[decode.FRAGMENTS, TASK],
)
LARGE_BATCH = 8


def paged_mma(a: Paged, pipelined: bool = True) -> Tensor:
    options, blocks = decode.stages_for(a.q, a.k_pages, a.v_pages, pipelined)
    sequences, warps = max(len(a.lengths), 1), 1
    if ceil_div(len(a.q) * a.q.shape[2], sequences) * a.group > decode.MMA_ROWS:
        warps, blocks = 4, 2
    elif a.q.shape[3] <= 64 and sequences >= LARGE_BATCH:
        blocks = 12  # lengths differ, and the blocks of the short sequences soon leave
    return attend(PAGED_MMA, a, decode.MMA_ROWS * warps, 32 * warps, blocks, **options)


# ---- The recipe's functions ---------------------------------------------------------------------------------


def arrange(q: Tensor, k_pages: Tensor, v_pages: Tensor, *tables: Tensor, **options: Any) -> Paged:
    """Checks the arguments of kc.paged_attention."""
    check_floats(q=q, k_pages=k_pages, v_pages=v_pages)
    return arrange_any_pools(q, k_pages, v_pages, *tables, **options)


def arrange_any_pools(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    cu_seqlens_q: Tensor | None = None,
    *,
    scale: float | None = None,
    token_major: bool = False,
    **mask: Any,
) -> Paged:
    """Checks all but the dtypes of q and the pools. With cu_seqlens_q [B + 1], q is packed: [tokens, Hq, d]."""
    check_tensors(q=q, block_table=block_table, lengths=lengths)
    check_indices(block_table=block_table, lengths=lengths)
    q_shape = "tokens Hq d" if cu_seqlens_q is not None else "B Hq Nq d" if q.dim() > 3 else "B Hq d"
    size = check_shapes(q=(q, q_shape), k_pages=(k_pages, POOL), v_pages=(v_pages, "pages page_size Hkv dv"))
    check_shapes(q=(q, q_shape), block_table=(block_table, "B max_pages"), lengths=(lengths, "B"))
    check_heads(size["Hq"], size["Hkv"], size["d"], "k_pages", size["dv"])
    if block_table.shape[1] * size["page_size"] > MAX_KEYS:
        raise ValueError(f"block_table spans more than {MAX_KEYS} keys per sequence: pass fewer columns")
    scale = checked_scale(scale, size["d"])
    rest = k_pages, v_pages, block_table, lengths, scale, checked_mask(q, scale, causal=True, **mask)
    if cu_seqlens_q is None:
        return Paged(dense_rows(q if q.dim() == 4 else q[:, :, None]), *rest, token_major=token_major)
    check_offsets(q, cu_seqlens_q=cu_seqlens_q)
    if len(cu_seqlens_q) != len(lengths) + 1:
        raise ValueError(f"cu_seqlens_q must hold B + 1 = {len(lengths) + 1} offsets, not {len(cu_seqlens_q)}")
    return Paged(dense_rows(q).transpose(0, 1)[None], *rest, cu_seqlens_q.contiguous(), token_major=True)


def best_rung(a: Paged) -> Tensor:
    if a.q.numel() == 0:
        return empty((*a.q.shape[:3], a.v_pages.shape[3]), a.q.dtype, a.q.device)
    return paged_plain(a) if decode.why_not_tensor_cores(a.q, a.k_pages, a.v_pages) else paged_mma(a)


def shaped_like(q: Tensor, a: Paged, out: Tensor) -> Tensor:
    """A rung's output, with the dimensions of the q that was given to `arrange`."""
    return out[0].transpose(0, 1) if a.q_offsets is not None else out if q.dim() == 4 else out[:, :, 0]


def paged_attention(q: Tensor, *paging: Tensor, **options: Any) -> Tensor:
    """kc.paged_attention on this recipe's rungs alone. For many queries on an H100, it prefers recipe 23."""
    a = arrange(q, *paging, **options)
    return shaped_like(q, a, best_rung(a))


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
    ways["pages of 16, four answers per prompt"] = fill_pool(16, 4)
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
    """Each valid key and value is read once, q is read, and the output is written."""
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
        Rung("pipelined", "the next tile is in flight", paged_mma),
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
