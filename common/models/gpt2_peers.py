"""The decoders that ours is timed against. Each turns a prompt into greedy tokens."""

import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import gpt2
from .checkpoint import Checkpoint

Generate = Callable[[], list[int]]
CACHE_SLOTS = 256  # a fixed cache is attended to in full, so a short one is the kindest to the peers


def _linear(x: Tensor, layer: gpt2.Linear) -> Tensor:
    if torch.compiler.is_compiling():  # Inductor writes its own kernel for a one-row mm, but not for an addmm
        return x @ layer.weight.T + layer.bias
    return F.linear(x, *layer)


def _block(
    x: Tensor,
    block: gpt2.Block,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    mask: Tensor,
    scale: float,
    eps: float,
) -> Tensor:
    """x is [n, width], the caches are [1, heads, slots, d], and mask [n, slots] is added to the scores."""
    (n, width), heads = x.shape, keys.shape[1]
    qkv = _linear(F.layer_norm(x, (width,), *block.attention_norm, eps), block.qkv)
    q, k, v = qkv.view(1, n, 3, heads, -1).permute(2, 0, 3, 1, 4)
    keys[:, :, positions] = k
    values[:, :, positions] = v
    attended = F.scaled_dot_product_attention(q, keys, values, mask, scale=scale)
    x = x + _linear(attended.transpose(1, 2).reshape(n, width), block.projection)
    hidden = F.gelu(_linear(F.layer_norm(x, (width,), *block.mlp_norm, eps), block.up), approximate="tanh")
    return x + _linear(hidden, block.down)


def _embed(ids: Tensor, positions: Tensor, tokens: Tensor, places: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    return tokens[ids[positions]] + places[positions], masks[positions]


def _choose(x: Tensor, norm: gpt2.Norm, head: Tensor, eps: float, ids: Tensor, position: Tensor) -> None:
    logits = F.layer_norm(x[-1:], x.shape[1:], *norm, eps) @ head.T
    position += 1
    ids[position] = logits.argmax(-1)


def torch_in_a_graph(weights: gpt2.Weights, prompt: Sequence[int], count: int, compiled: bool = False) -> Generate:
    """torch's operators on a static cache. The prefill is one CUDA graph and each step another; no host syncs."""
    config, like = weights.config, weights.tokens
    slots = max(CACHE_SLOTS, len(prompt) + count)
    caches = [[like.new_zeros(1, config.heads, slots, config.head_size) for _ in "kv"] for _ in weights.blocks]
    masks = like.new_full((slots, slots), -torch.inf).triu(1)
    ids = torch.zeros(slots, dtype=torch.int64, device=like.device)
    position, prompt_positions = ids.new_zeros(1), torch.arange(len(prompt), device=like.device)
    parts: list[Callable[..., Any]] = [_embed, _block, _choose]
    step_parts = parts
    if compiled:  # a part at a time, so that all the blocks share one compilation
        options: dict[str, Any] = {"coordinate_descent_tuning": True}
        step_parts = [torch.compile(part, fullgraph=True, dynamic=False, options=options) for part in parts]

    def run(
        positions: Tensor, embed: Callable[..., Any], block: Callable[..., Any], choose: Callable[..., Any]
    ) -> None:
        x, mask = embed(ids, positions, weights.tokens, weights.positions, masks)
        for i, (keys, values) in enumerate(caches):
            x = block(x, weights.blocks[i], keys, values, positions, mask, config.attention_scale(i), config.eps)
        choose(x, weights.final_norm, weights.head, config.eps, ids, position)

    prefill = _captured(lambda: run(prompt_positions, *parts))
    step = _captured(lambda: run(position, *step_parts))

    def generate() -> list[int]:
        ids[: len(prompt)] = torch.tensor(prompt)
        position.fill_(len(prompt) - 1)
        prefill()
        for _ in range(count - 1):
            step()
        return ids[len(prompt) : len(prompt) + count].tolist()

    return generate


def _captured(work: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    work()
    with torch.cuda.graph(graph):
        work()

    def replay(keep_alive: object = work) -> None:  # the graph holds addresses, and `work` holds their tensors
        graph.replay()

    return replay


def has_transformers() -> bool:
    return importlib.util.find_spec("transformers") is not None


def load_transformers(
    weights: gpt2.Weights, checkpoint: Checkpoint | None, device: torch.device, dtype: torch.dtype
) -> Any:
    """transformers' GPT2LMHeadModel. It reads a checkpoint for itself, so it also checks our loader."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if checkpoint and checkpoint.suits_transformers:
        model = transformers.GPT2LMHeadModel.from_pretrained(
            checkpoint.folder, use_safetensors=True, local_files_only=True, dtype=torch.float32
        )
    else:
        with device:
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**gpt2.config_json(weights.config)))
        model.load_state_dict(gpt2.state_dict(weights))
    return model.to(device).to(dtype).eval()


def transformers_generate(model: Any, prompt: Sequence[int], count: int) -> Generate:
    model.generation_config.eos_token_id = None  # like the others, it makes all `count` tokens

    def generate() -> list[int]:
        ids = torch.tensor([prompt], device=model.device)
        out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count)
        return out[0, len(prompt) :].tolist()

    return generate
