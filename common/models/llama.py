"""The Llama family's sizes and weights, from a checkpoint or at random, and its forward pass in plain torch.

Qwen2 is of the family: it differs only by a bias on the queries, keys and values.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .checkpoint import Checkpoint
from .settings import Settings

MODEL_TYPES = ("llama", "qwen2")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Cut = Callable[[str, Any], Tensor]  # cut(a tensor's name, the tensor or something sliced like it) -> a part of it


class Scaling(NamedTuple):
    """Llama 3's stretch of RoPE to a longer context. The fields are named as in config.json."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: int


@dataclass(frozen=True)
class Config:
    """The defaults are SmolLM2-135M's."""

    width: int = 576
    heads: int = 9
    kv_heads: int = 3
    head_size: int = 64
    layers: int = 30
    hidden: int = 1536  # the width inside the MLP
    vocabulary: int = 49152
    context: int = 8192
    eps: float = 1e-5
    theta: float = 100000.0
    scaling: Scaling | None = None
    qkv_bias: bool = False
    tied: bool = True

    @property
    def qkv_rows(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def parameters(self) -> int:
        """In the matrices that a token passes through: the blocks' and the head."""
        rows = self.qkv_rows + self.heads * self.head_size + 3 * self.hidden
        return self.width * (self.layers * rows + self.vocabulary)

    @property
    def cache_elements(self) -> int:
        return 2 * self.layers * self.context * self.kv_heads * self.head_size


LLAMA_3_2_1B = Config(2048, 32, 8, 64, 16, 8192, 128256, 131072, theta=5e5, scaling=Scaling(32.0, 1.0, 4.0, 8192))
LLAMA_3_8B = Config(4096, 32, 8, 128, 32, 14336, 128256, 8192, theta=5e5, tied=False)


class Block(NamedTuple):
    """Matrices are [outputs, inputs]. Those that read the same input are stacked."""

    attention_norm: Tensor
    qkv: Tensor  # all heads' queries, then their keys, then their values
    qkv_bias: Tensor | None
    projection: Tensor
    mlp_norm: Tensor
    gate_up: Tensor  # the gate's rows, then the up projection's
    down: Tensor


@dataclass(frozen=True)
class Weights:
    config: Config
    tokens: Tensor  # [vocabulary, width]
    blocks: Sequence[Block]
    final_norm: Tensor
    head: Tensor  # [vocabulary, width]; the same object as `tokens` if the two are tied

    def to(self, device: torch.device | str, dtype: torch.dtype) -> "Weights":
        def move(x: Any) -> Any:
            return None if x is None else x.to(device).to(dtype).contiguous()

        tokens = move(self.tokens)
        blocks = [Block._make(map(move, block)) for block in self.blocks]
        head = tokens if self.head is self.tokens else move(self.head)
        return Weights(self.config, tokens, blocks, move(self.final_norm), head)


def read_config(checkpoint: Checkpoint) -> Config:
    """A setting that is absent has the default of transformers."""
    settings = checkpoint.settings
    is_qwen = settings.choice("model_type", None, MODEL_TYPES) == "qwen2"
    settings.choice("hidden_act", "silu", ("silu", "swish"))
    for key in ("use_sliding_window",) if is_qwen else ("attention_bias", "mlp_bias"):
        settings.get(key, False, lambda value: value is False, "false")
    settings.get("quantization_config", None, lambda value: value is None, "absent: use the unquantised model")

    width, heads = settings.size("hidden_size", 4096), settings.size("num_attention_heads", 32)
    kv_heads = settings.size("num_key_value_heads", heads)
    settings.get("num_key_value_heads", heads, lambda n: heads % n == 0, f"a divisor of the {heads} heads")
    head_size = settings.size("head_dim", width // heads)
    settings.get("head_dim", head_size, lambda n: n % 2 == 0, "even")
    context = settings.size("max_position_embeddings", 32768 if is_qwen else 2048)
    theta, scaling = _read_rope(settings, context)
    return Config(
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=settings.size("num_hidden_layers", 32),
        hidden=settings.size("intermediate_size", 22016 if is_qwen else 11008),
        vocabulary=settings.size("vocab_size", 151936 if is_qwen else 32000),
        context=context,
        eps=settings.positive("rms_norm_eps", 1e-6, below=1),
        theta=theta,
        scaling=scaling,
        qkv_bias=is_qwen,
        tied=settings.flag("tie_word_embeddings", False),
    )


def _read_rope(settings: Settings, context: int) -> tuple[float, Scaling | None]:
    """Older files have rope_theta at the top and the rest in rope_scaling; newer ones, all in rope_parameters."""
    rope = settings.section("rope_scaling" if settings.values.get("rope_scaling") else "rope_parameters")
    for place in (settings, rope):
        place.get("partial_rotary_factor", 1, lambda share: share == 1, "1")
    theta = rope.positive("rope_theta", settings.positive("rope_theta", 10000.0))
    if (
        rope.choice("rope_type" if "rope_type" in rope.values else "type", "default", ("default", "llama3"))
        == "default"
    ):
        return theta, None
    low = rope.positive("low_freq_factor", None)
    high = rope.positive("high_freq_factor", None)
    rope.get("high_freq_factor", None, lambda value: value > low, f"above low_freq_factor, {low}")
    original = rope.size("original_max_position_embeddings", context)
    return theta, Scaling(rope.positive("factor", None), low, high, original)


def read_weights(checkpoint: Checkpoint, config: Config | None = None, cut: Cut | None = None) -> Weights:
    """On the CPU, in the dtype of the file. `config` is read_config's, perhaps with a shorter context.

    With `cut`, only the part of each tensor that it takes is read.
    """
    config = config or read_config(checkpoint)
    is_bare = "model.norm.weight" not in checkpoint and "norm.weight" in checkpoint
    has_head = not config.tied or HEAD in checkpoint

    def stored(key: str) -> str:
        """Of two tied tensors, a file may keep either."""
        name = key.removeprefix("model.") if is_bare else key
        return HEAD if config.tied and key == EMBEDDING and name not in checkpoint and has_head else name

    def read(key: str, *shape: int) -> Tensor:
        return cut(key, checkpoint.unread(stored(key), shape)) if cut else checkpoint.tensor(stored(key), shape)

    _assemble(config, lambda key, *shape: checkpoint.checked(stored(key), shape), has_head)  # before any is read
    return _assemble(config, read, has_head)


def cut_weights(weights: Weights, cut: Cut) -> Weights:
    """As read_weights with `cut`, from weights that are in memory."""
    tensors = state_dict(weights)
    return _assemble(weights.config, lambda key, *_: cut(key, tensors[key]), weights.head is not weights.tokens)


def random_weights(
    config: Config, device: torch.device | str = "cpu", seed: int = 0, dtype: torch.dtype = torch.float32
) -> Weights:
    """Sized so that every tensor, each bias and gain included, has a visible effect on the logits."""
    generator = torch.Generator(device).manual_seed(seed)

    def draw(key: str, *shape: int) -> Tensor:
        if len(shape) == 1:
            mean, deviation = float(key.endswith("weight")), 0.2  # a norm's gain lies around 1
        else:
            mean, deviation = 0.0, (1 if "layers" in key else 2) / math.sqrt(shape[1])
        return torch.empty(shape, dtype=dtype, device=device).normal_(mean, deviation, generator=generator)

    return _assemble(config, draw, has_head=not config.tied)


def config_json(config: Config) -> dict[str, Any]:
    """The inverse of read_config."""
    return {
        "model_type": "qwen2" if config.qkv_bias else "llama",
        "hidden_size": config.width,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "num_hidden_layers": config.layers,
        "intermediate_size": config.hidden,
        "vocab_size": config.vocabulary,
        "max_position_embeddings": config.context,
        "rms_norm_eps": config.eps,
        "rope_theta": config.theta,
        "rope_scaling": config.scaling and {"rope_type": "llama3", **config.scaling._asdict()},
        "tie_word_embeddings": config.tied,
    }


def state_dict(weights: Weights) -> dict[str, Tensor]:
    """The inverse of read_weights, under the names of transformers. The tensors are views of the weights."""
    tensors = {EMBEDDING: weights.tokens, "model.norm.weight": weights.final_norm, HEAD: weights.head}
    for i, block in enumerate(weights.blocks):
        for stack, parts in zip(block, _parts(weights.config, i)):
            if stack is not None:
                tensors |= zip(parts, stack.split([shape[0] for shape in parts.values()]))
    return tensors


def _parts(config: Config, layer: int) -> list[dict[str, tuple[int, ...]]]:
    """For each field of a Block, the names and shapes of the checkpoint's tensors that are stacked in it."""
    width, hidden, q, kv = config.width, config.hidden, config.heads, config.kv_heads
    rows = {f"self_attn.{name}_proj": heads * config.head_size for name, heads in zip("qkv", (q, kv, kv))}
    fields: list[dict[str, tuple[int, ...]]] = [
        {"input_layernorm.weight": (width,)},
        {f"{name}.weight": (n, width) for name, n in rows.items()},
        {f"{name}.bias": (n,) for name, n in rows.items() if config.qkv_bias},
        {"self_attn.o_proj.weight": (width, q * config.head_size)},
        {"post_attention_layernorm.weight": (width,)},
        {"mlp.gate_proj.weight": (hidden, width), "mlp.up_proj.weight": (hidden, width)},
        {"mlp.down_proj.weight": (width, hidden)},
    ]
    return [{f"model.layers.{layer}.{name}": shape for name, shape in parts.items()} for parts in fields]


def _assemble(config: Config, get: Callable[..., Tensor], has_head: bool) -> Weights:
    """get(key, *shape) gives a tensor by its name and shape in a checkpoint."""

    def stack(parts: dict[str, tuple[int, ...]]) -> Any:
        tensors = [get(key, *shape) for key, shape in parts.items()]
        return torch.cat(tensors) if len(tensors) > 1 else next(iter(tensors), None)

    blocks = [Block._make(map(stack, _parts(config, i))) for i in range(config.layers)]
    tokens = get(EMBEDDING, config.vocabulary, config.width)
    head = get(HEAD, config.vocabulary, config.width) if has_head else tokens
    if config.tied and has_head and torch.equal(head, tokens):
        head = tokens
    return Weights(config, tokens, blocks, get("model.norm.weight", config.width), head)


def frequencies(config: Config) -> Tensor:
    """float64 [d / 2]: the angle by which each pair of a head turns from one position to the next."""
    d = config.head_size
    plain = config.theta ** (torch.arange(0, d, 2, dtype=torch.float64, device="cpu") / -d)
    if config.scaling is None:
        return plain
    # A pair that made few turns over the original context is slowed by `factor`; one that made many is not.
    factor, few, many, original_context = config.scaling
    turns = plain * original_context / (2 * math.pi)
    return torch.lerp(plain / factor, plain, ((turns - few) / (many - few)).clamp(0, 1))


def rotations(config: Config, positions: int | None = None) -> Tensor:
    """float64 [positions, d / 2, 2] on the CPU: the cosine and sine of each pair's angle at each position."""
    at = torch.arange(config.context if positions is None else positions, dtype=torch.float64, device="cpu")
    angles = torch.outer(at, frequencies(config))
    return torch.stack([angles.cos(), angles.sin()], -1)


def rotate(x: Tensor, rotation: Tensor) -> Tensor:
    """RoPE on x [..., n, d] by rotation [n, d / 2, 2]. Element i of a head is paired with element i + d / 2."""
    (a, b), (cos, sin) = x.chunk(2, -1), rotation.unbind(-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def forward(weights: Weights, ids: Sequence[int], dtype: torch.dtype | None = None, last: int = 0) -> Tensor:
    """The logits [n, vocabulary] after each of n ids, or after the `last` of them, on the weights' device.

    With a dtype, each weight is converted as it is used, so float64 costs little memory.
    """
    config, n, dtype = weights.config, len(ids), dtype or weights.tokens.dtype
    group = config.heads // config.kv_heads

    def norm(x: Tensor, gamma: Tensor) -> Tensor:
        return F.rms_norm(x, (config.width,), gamma.to(dtype), config.eps)

    def linear(x: Tensor, weight: Tensor) -> Tensor:
        return torch.cat([x @ rows.to(dtype).T for rows in weight.split(8192)], -1)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """A group at a time, which keeps the scores of a long context small."""
        q = q[None]
        return F.scaled_dot_product_attention(q, k.expand_as(q), v.expand_as(q), is_causal=True)[0]

    x = weights.tokens[list(ids)].to(dtype)
    rotation = rotations(config, n).to(x)
    for block in weights.blocks:
        qkv = linear(norm(x, block.attention_norm), block.qkv)
        if block.qkv_bias is not None:
            qkv += block.qkv_bias
        q, k, v = qkv.view(n, -1, config.head_size).transpose(0, 1).split([config.heads, *[config.kv_heads] * 2])
        heads = list(map(attend, rotate(q, rotation).split(group), rotate(k, rotation), v))
        x = x + linear(torch.cat(heads).transpose(0, 1).flatten(1), block.projection)
        gate, up = linear(norm(x, block.mlp_norm), block.gate_up).chunk(2, -1)
        x = x + linear(F.silu(gate) * up, block.down)
    return linear(norm(x[-last:], weights.final_norm), weights.head)
