"""The Llama decoders that ours is timed against. Each turns a prompt into greedy tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import llama
from .checkpoint import Checkpoint
from .graphs import Graphs

CACHE_SLOTS = 256  # a fixed cache is attended to in full, so a short one is the kindest to the peers


def _embed(ids: Tensor, positions: Tensor, tokens: Tensor, rotations: Tensor, slots: Tensor) -> tuple[Tensor, ...]:
    mask = torch.where(slots <= positions[-1:, None], 0.0, -torch.inf).to(tokens.dtype)
    return tokens[ids[positions]], rotations[positions], mask


def _queries(
    x: Tensor, block: llama.Block, keys: Tensor, values: Tensor, positions: Tensor, rotation: Tensor, eps: float
) -> Tensor:
    """x is [n, width] and the caches are [1, Hkv, slots, d]. Appends to them, and gives q [1, Hq, n, d]."""
    _, kv_heads, _, d = keys.shape
    qkv = F.rms_norm(x, x.shape[1:], block.attention_norm, eps) @ block.qkv.T
    if block.qkv_bias is not None:
        qkv = qkv + block.qkv_bias
    heads = qkv.view(1, len(x), -1, d).transpose(1, 2)
    rotated = llama.rotate(heads[:, :-kv_heads], rotation).to(x.dtype)
    keys[:, :, positions] = rotated[:, -kv_heads:]
    values[:, :, positions] = heads[:, -kv_heads:]
    return rotated[:, :-kv_heads].contiguous()


def _rest(x: Tensor, attended: Tensor, block: llama.Block, eps: float) -> Tensor:
    x = x + attended.reshape(len(x), -1) @ block.projection.T
    gate, up = (F.rms_norm(x, x.shape[1:], block.mlp_norm, eps) @ block.gate_up.T).chunk(2, -1)
    return x + (F.silu(gate) * up) @ block.down.T


def _choose(x: Tensor, gamma: Tensor, head: Tensor, eps: float, ids: Tensor, position: Tensor) -> None:
    logits = F.rms_norm(x[-1:], x.shape[1:], gamma, eps) @ head.T
    position += 1
    ids[position] = logits.argmax(-1)


def torch_in_a_graph(
    weights: llama.Weights, prompt: Sequence[int], count: int, compiled: bool = False, prefilled: bool = False
) -> Callable[[], list[int]]:
    """torch's operators on a static cache. The prefill is one CUDA graph and each step another; no host syncs.

    If `prefilled`, the prompt's keys and values are made once, here, and the call only decodes.
    """
    config, like, n = weights.config, weights.tokens, len(prompt)
    slots = torch.arange(max(CACHE_SLOTS, n + count), device=like.device)
    shape = 1, config.kv_heads, len(slots), config.head_size
    caches = [(like.new_zeros(shape), like.new_zeros(shape)) for _ in weights.blocks]
    rotations = llama.rotations(config, len(slots)).to(like.device, torch.float32)
    ids, position, graphs = torch.zeros_like(slots), slots.new_zeros(1), Graphs(like.device)
    parts: list[Callable[..., Any]] = [_embed, _queries, _rest, _choose]
    if compiled:  # a part at a time: all blocks share one compilation, and a longer cache repeats only a little
        options: dict[str, Any] = {"coordinate_descent_tuning": True}
        parts = [torch.compile(part, fullgraph=True, dynamic=False, options=options) for part in parts]

    def attend(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        """Compiling this would change nothing: it is one call of a library's kernel."""
        if q.shape[2] == 1:
            return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True)
        k, v = keys[:, :, :n], values[:, :, :n]
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)

    def run(positions: Tensor, *parts: Callable[..., Any]) -> None:
        embed, queries, rest, choose = parts
        x, rotation, mask = embed(ids, positions, weights.tokens, rotations, slots)
        for block, (keys, values) in zip(weights.blocks, caches):
            q = queries(x, block, keys, values, positions, rotation, config.eps)
            x = rest(x, attend(q, keys, values, mask), block, config.eps)
        choose(x, weights.final_norm, weights.head, config.eps, ids, position)

    def prefill() -> None:
        run(slots[:n], _embed, _queries, _rest, _choose)

    def generate() -> list[int]:
        position.fill_(n - 1)
        if not prefilled:
            ids[:n] = torch.tensor(prompt)
            graphs.run("prefill", prefill)
        for _ in range(count if prefilled else count - 1):
            graphs.run("step", lambda: run(position, *parts))
        return ids[n : n + count].tolist()

    if prefilled:
        ids[:n] = torch.tensor(prompt)
        position.fill_(n - 1)
        prefill()
    generate()  # records the graphs
    return generate


def load_transformers(
    weights: llama.Weights, checkpoint: Checkpoint | None, device: torch.device, dtype: torch.dtype
) -> Any:
    """It reads a checkpoint for itself, so it also checks our loader.

    The model is built in its dtype: converting it afterwards would round RoPE's frequencies too.
    """
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if checkpoint and checkpoint.suits_transformers:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            checkpoint.folder, use_safetensors=True, local_files_only=True, trust_remote_code=False, dtype=dtype
        )
    else:
        config = transformers.AutoConfig.for_model(**llama.config_json(weights.config))
        with device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
        model.load_state_dict(llama.state_dict(weights))
    return model.to(device).eval()
