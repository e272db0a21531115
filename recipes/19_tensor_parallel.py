"""19 Tensor parallel: one model over several GPUs, which meet twice in each transformer block.

Problem   Run recipe 14's model on p ranks, a process and a GPU each, so that each holds about 1 / p of the weights
          and of the KV cache, and all work on the same token at once.
Cost      A decode step reads all the weights, so p ranks could be p times as fast. But they must talk: for each
          token, one sum of `width` floats for the embedding, two for each transformer block, and one gather of
          the logits. A sum is a few kilobytes, so it is its latency that counts, and that does not shrink with p.
Idea      Split one matrix by its outputs and the next by its inputs. What lies between them works on each head or
          hidden unit alone, so a rank needs nothing from the others until the second product is done:

              x = sum over ranks of (tokens[token] if the row is mine, else 0)
              for each transformer block:
                  a = attention(norm(x) W_qkv[my heads])                          column: no exchange
                  x += sum over ranks of a W_projection[my heads]                 row: all-reduce
                  h = silu(norm(x) W_gate[my units]) * (norm(x) W_up[my units])   column
                  x += sum over ranks of h W_down[my units]                       row
              logits = every rank's norm(x) W_head[my tokens], side by side       all-gather
              token = sample(logits)                                              the same on every rank

Paper     [1] Shoeybi et al. 2019, Megatron-LM, section 3 and figure 3            https://arxiv.org/abs/1909.08053

              symbol      here                                  who holds it
              X           x, the residual stream, in fp32       every rank, whole
              A_i         rows of qkv, gate_up and the head     rank i
              B_i         columns of projection and down        rank i
              f, g        nothing, and Ranks.all_reduce         (f acts only in the backward pass)

          The paper's matrices are [inputs, outputs] and a checkpoint's are [outputs, inputs], so a "column" layer
          is cut between its stored rows. The paper never gathers the logits, since training needs only the loss.
Borrows   From recipe 14: the engine and all its kernels. So there is no ladder: the run checks, and counts bytes.
Limits    Speed over several GPUs is not measured, and NCCL between GPUs has not been run. The ranks must divide
          the query heads. Ranks that share a GPU, or the simulator, talk over gloo through host memory: right,
          and far slower than one rank. Production engines record the collectives in a CUDA graph, and sum small
          tensors in a kernel of their own that reads the other GPUs' memory.
Try       1. Run with --prompt "The capital of France is", which starts three local ranks. With --ranks 1 the
             text is the same. On three GPUs, start it with torchrun --standalone --nproc-per-node 3.
          2. Run with --check --ranks 4. There are two KV heads, so two ranks hold each, and the caches add up to
             twice the whole model's.
          3. In `ShardedEngine.apply`, remove `out.zero_()` and its `if`. Every rank now brings the residual stream
             to the sum, and --check fails.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from kernel_cookbook.inputs import ceil_div
from kernel_cookbook.kernel import Kernel
from kernel_cookbook.loader import load_recipe
from kernel_cookbook.memory import empty
from kernel_cookbook.models import Model, Sampling, llama, loading
from kernel_cookbook.models.checkpoint import Checkpoint
from kernel_cookbook.models.parallel_main import main
from kernel_cookbook.models.parallel_studies import ParallelRecipe
from kernel_cookbook.models.ranks import Ranks

import torch
from torch import Tensor

single = load_recipe("14")

UNITS_TOGETHER = 16  # of the MLP: recipe 14's kernels need a multiple of this
THREADS = 256


# ---- Who holds what -----------------------------------------------------------------------------------------
# A rank takes a run of query heads, and the KV heads that those read. With fewer KV heads than ranks, several
# ranks each compute and cache the same one, which is cheaper than sending it:
#
#      query heads   | 0  1 | 2  3 | 4  5 | 6  7 |          8 query heads and 2 KV heads on 4 ranks
#      KV heads      |  0   |  0   |  1   |  1   |
#
# A shard is then a Llama of its own, with the whole width but fewer heads, hidden units and tokens.


class Shard(NamedTuple):
    """One rank's part, by the numbers of the whole model."""

    heads: range
    kv_heads: list[int]  # one for each of the shard's groups of query heads
    hidden: range
    vocabulary: range

    def config(self, whole: llama.Config) -> llama.Config:
        heads, kv_heads, hidden, vocabulary = map(len, self)
        return replace(whole, heads=heads, kv_heads=kv_heads, hidden=hidden, vocabulary=vocabulary)


def share(total: int, rank: int, count: int, together: int = 1) -> range:
    """A rank's part of range(total), as even as it can be."""
    first, end = (total // together * r // count * together for r in (rank, rank + 1))
    return range(first, end)


def shard_of(config: llama.Config, rank: int, count: int) -> Shard:
    if config.heads % count:
        choices = ", ".join(str(n) for n in range(1, config.heads + 1) if config.heads % n == 0)
        raise ValueError(f"{count} ranks cannot share {config.heads} query heads evenly: use one of {choices}")
    if config.hidden % UNITS_TOGETHER or config.hidden < count * UNITS_TOGETHER:
        raise ValueError(
            f"intermediate_size is {config.hidden}, and each rank needs a multiple of {UNITS_TOGETHER}"
        )
    if config.vocabulary < count:
        raise ValueError(f"vocab_size is {config.vocabulary}, and each of the {count} ranks needs a token")
    heads, group = share(config.heads, rank, count), config.heads // config.kv_heads
    # The kernels need groups of one size. Where a rank's edge cuts a group, smaller groups repeat a KV head.
    kv_heads = [head // group for head in heads[:: math.gcd(group, len(heads))]]
    hidden = share(config.hidden, rank, count, UNITS_TOGETHER)
    return Shard(heads, kv_heads, hidden, share(config.vocabulary, rank, count))


def cut(shard: Shard, d: int, name: str, whole: Any) -> Tensor:
    """A shard's part of a tensor. `whole` may still be in its file: then only what is sliced out is read."""

    def of(indices: range, size: int = 1) -> slice:
        return slice(indices.start * size, indices.stop * size)

    match name.split(".")[-2]:
        case "q_proj":
            return whole[of(shard.heads, d)]
        case "k_proj" | "v_proj":
            return torch.cat([whole[head * d : (head + 1) * d] for head in shard.kv_heads])
        case "o_proj":
            return whole[:, of(shard.heads, d)]
        case "gate_proj" | "up_proj":
            return whole[of(shard.hidden)]
        case "down_proj":
            return whole[:, of(shard.hidden)]
        case "embed_tokens" | "lm_head":
            return whole[of(shard.vocabulary)]
        case _:  # a norm's gains
            return whole[:]


# ---- The engine: recipe 14's, with the exchanges ------------------------------------------------------------

EMBED_MINE = Kernel(r"""
// A thread for each element of each token. This rank has `rows` rows of the table, from `first` on. For any other
// token it writes zeros, so the sum over the ranks is the token's row.
extern "C" __global__ void embed_mine(const i64* ids, const T* tokens, float* x, int width, int first, int rows) {
    int c = blockIdx.y * blockDim.x + threadIdx.x;
    i64 row = ids[blockIdx.x] - first;
    if (c < width) {
        x[i64(blockIdx.x) * width + c] = 0 <= row && row < rows ? float(tokens[row * width + c]) : 0.0f;
    }
}
""")


class ShardedEngine(single.Engine):  # type: ignore[name-defined]
    """One rank's engine. All ranks get the same logits and have the same seed, so they draw the same token."""

    def __init__(self, model: Any, shard: Shard, whole: llama.Config, ranks: Ranks) -> None:
        super().__init__(model, split=True, graphs=False)  # a graph cannot hold gloo, which runs on the host
        self.shard, self.ranks = shard, ranks
        self.vocabulary, self.multiply_adds_a_token = whole.vocabulary, whole.parameters

    def embed(self, ids: Tensor) -> Tensor:
        """The table is cut by tokens, like the head, which is often the same matrix."""
        table, (rows, width) = self.model.tokens, self.model.tokens.shape
        x = empty((len(ids), width), torch.float32, self.device)
        arguments = (ids, table, x, width, self.shard.vocabulary.start, rows)
        EMBED_MINE((len(ids), ceil_div(width, THREADS)), THREADS, arguments, T=table.dtype)
        self.ranks.all_reduce(x)
        return x

    def apply(self, product: Callable[..., None], layer: Any, x: Tensor, out: Tensor, slot: Any = None) -> None:
        """A row layer's kernel adds to the residual stream. That must enter the sum once, so only rank 0 keeps it.

            rank 0   x + a_0 B_0  |
            rank 1   0 + a_1 B_1  |  all-reduce  ->  x + a B, on every rank
            rank 2   0 + a_2 B_2  |

        `product` is recipe 14's `matvec` in a decode step, and its `batched` in prefill.
        """
        is_row_layer = layer.then == single.Then.ADD
        if is_row_layer and self.ranks.rank > 0:
            out.zero_()
        product(layer, x, out, slot)
        if is_row_layer:
            self.ranks.all_reduce(out)

    def gather(self, mine: Tensor) -> Tensor:
        """All the logits, from each rank's [n, its tokens]. A gather needs equal parts, so some are padded."""
        count = self.ranks.count
        padded = torch.nn.functional.pad(mine, (0, ceil_div(self.vocabulary, count) - mine.shape[1]))
        parts = enumerate(self.ranks.all_gather(padded))
        return torch.cat([part[:, : len(share(self.vocabulary, rank, count))] for rank, part in parts], 1)

    def blocks(self, ids: Tensor, positions: Tensor, attend: Callable[..., Tensor], product: Any) -> Tensor:
        """As recipe 14's, with our `embed` and `apply`. Attention needs no change: its heads are all here."""
        x = self.embed(ids)
        slots = [single.Slot(self.model, positions, cache) for cache in self.cache]
        single.transform(self.model, x, slots, lambda i, qkv: attend(qkv, slots[i]), partial(self.apply, product))
        return x

    def logits(self, ids: Sequence[int]) -> Tensor:
        return self.gather(single.head_logits(self.model, self.prefill(self.load(ids))))

    def start(self, ids: Sequence[int], sampling: Sampling) -> None:
        """Where no seed was given, each rank has drawn its own. All take rank 0's."""
        super().start(ids, sampling._replace(seed=self.ranks.collect(sampling.seed)[0]))

    def head(self, x: Tensor) -> None:
        mine = empty((1, len(self.shard.vocabulary)), torch.float32, self.device)
        single.matvec(self.model.head, x, mine)
        self.step_logits = self.gather(mine)


# ---- The recipe's function, and the run ---------------------------------------------------------------------


def build(
    whole: llama.Config, read: Callable[[llama.Cut], llama.Weights], precision: str, ranks: Ranks
) -> ShardedEngine:
    """read(cut) gives the weights, with cut(name, tensor) in the place of each tensor."""
    shard = shard_of(whole, ranks.rank, ranks.count)
    config = shard.config(whole)
    try:
        single.check_sizes(config)
    except ValueError as error:
        raise ValueError(f"in a shard for one of {ranks.count} ranks, {error}") from None
    with loading.making_room(config.parameters, config.cache_elements, precision, ranks.device):
        weights = replace(read(partial(cut, shard, whole.head_size)), config=config)
        return ShardedEngine(single.pack(weights, precision, ranks.device), shard, whole, ranks)


def from_pretrained(
    name: str | os.PathLike[str], precision: str = "fp16", device: str | torch.device | None = None
) -> Model:
    """Every rank of a gloo process group calls this, and then makes the same calls on its model."""
    loading.check_precision(precision)
    checkpoint, ranks = Checkpoint(name), Ranks(loading.choose_device(device))
    config = llama.read_config(checkpoint)
    config = replace(config, context=loading.choose_context(None, config.context))
    engine = build(config, partial(llama.read_weights, checkpoint, config), precision, ranks)
    ranks.collect(None)  # NCCL would not wait long for a rank that is still loading
    return Model(engine, checkpoint)


# The reference is the plain forward pass on the whole weights: see common/models/parallel_studies.py.
RECIPE = ParallelRecipe(build, from_pretrained).recipe()

if __name__ == "__main__":
    main(__file__)
