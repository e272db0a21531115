"""GPT-2's sizes and weights, from a checkpoint or at random, and its forward pass in plain torch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .checkpoint import Checkpoint

HEAD = "lm_head.weight"
TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast")


@dataclass(frozen=True)
class Config:
    """The defaults are GPT-2 124M's."""

    width: int = 768
    heads: int = 12
    layers: int = 12
    hidden: int = 3072  # the width inside the MLP
    vocabulary: int = 50257
    context: int = 1024
    eps: float = 1e-5
    scale_by_head_size: bool = True
    scale_by_layer: bool = False

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def parameters(self) -> int:
        """In the matrices that a token passes through: the blocks' and the head."""
        return self.width * (self.layers * (4 * self.width + 2 * self.hidden) + self.vocabulary)

    @property
    def cache_elements(self) -> int:
        return 2 * self.layers * self.context * self.width

    def attention_scale(self, layer: int) -> float:
        scale = self.head_size**-0.5 if self.scale_by_head_size else 1.0
        return scale / (layer + 1) if self.scale_by_layer else scale


class Norm(NamedTuple):
    gamma: Tensor
    beta: Tensor


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs] as in torch.nn.Linear; checkpoints store the transpose
    bias: Tensor


class Block(NamedTuple):
    attention_norm: Norm
    qkv: Linear
    projection: Linear
    mlp_norm: Norm
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Weights:
    config: Config
    tokens: Tensor  # [vocabulary, width]
    positions: Tensor  # [context, width]
    blocks: Sequence[Block]
    final_norm: Norm
    head: Tensor  # [vocabulary, width]; the same object as `tokens` if the two are tied

    def to(self, device: torch.device | str, dtype: torch.dtype) -> "Weights":
        def move(x: Tensor) -> Tensor:
            return x.to(device).to(dtype).contiguous()

        def move_pair(pair: Any) -> Any:
            return pair._make(map(move, pair))

        tokens = move(self.tokens)
        blocks = [Block._make(map(move_pair, block)) for block in self.blocks]
        head = tokens if self.head is self.tokens else move(self.head)
        return Weights(self.config, tokens, move(self.positions), blocks, move_pair(self.final_norm), head)


def read_config(checkpoint: Checkpoint) -> Config:
    settings = checkpoint.settings
    settings.get("model_type", None, lambda kind: kind == "gpt2", "'gpt2': no other architecture is supported")
    settings.choice("activation_function", "gelu_new", TANH_GELUS)
    settings.get("add_cross_attention", False, lambda value: value is False, "false")
    width, heads = settings.size("n_embd", Config.width), settings.size("n_head", Config.heads)
    settings.get("n_head", heads, lambda n: width % n == 0, f"a divisor of n_embd, {width}")
    return Config(
        width=width,
        heads=heads,
        layers=settings.size("n_layer", Config.layers),
        hidden=settings.size("n_inner", 4 * width),
        vocabulary=settings.size("vocab_size", Config.vocabulary),
        context=settings.size("n_positions", Config.context),
        eps=settings.positive("layer_norm_epsilon", Config.eps, below=1),
        scale_by_head_size=settings.flag("scale_attn_weights", True),
        scale_by_layer=settings.flag("scale_attn_by_inverse_layer_idx", False),
    )


def read_weights(checkpoint: Checkpoint) -> Weights:
    """On the CPU, in the dtype of the file. Tensors that GPT-2 does not need, such as masks, are ignored."""
    config = read_config(checkpoint)
    prefix = "transformer." if "transformer.wpe.weight" in checkpoint else ""
    tied = checkpoint.settings.flag("tie_word_embeddings", True)
    has_head = not tied or HEAD in checkpoint

    def stored(key: str) -> str:
        """Of two tied tensors, a file may keep either."""
        only_the_head = tied and key == "wte.weight" and prefix + key not in checkpoint and has_head
        return HEAD if only_the_head else prefix + key

    _assemble(config, lambda key, *shape: checkpoint.checked(stored(key), shape))  # all, before any is read
    weights = _assemble(config, lambda key, *shape: checkpoint.tensor(stored(key), shape))
    head = checkpoint.tensor(HEAD, weights.tokens.shape) if has_head else weights.tokens
    return weights if not has_head or torch.equal(head, weights.tokens) else replace(weights, head=head)


def random_weights(config: Config, device: torch.device | str = "cpu", seed: int = 0) -> Weights:
    """In fp32, and sized so that every tensor, each bias and gain included, has a visible effect on the logits."""
    generator = torch.Generator(device).manual_seed(seed)

    def draw(key: str, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=generator, device=device)
        if len(shape) == 1:
            return 0.2 * noise + key.endswith("weight")  # a norm's gain lies around 1
        return noise / math.sqrt(shape[0] if key.startswith("h.") else config.width / 4)

    return _assemble(config, draw)


def config_json(config: Config) -> dict[str, Any]:
    """The inverse of read_config."""
    return {
        "model_type": "gpt2",
        "n_embd": config.width,
        "n_head": config.heads,
        "n_layer": config.layers,
        "n_inner": config.hidden,
        "vocab_size": config.vocabulary,
        "n_positions": config.context,
        "layer_norm_epsilon": config.eps,
        "scale_attn_weights": config.scale_by_head_size,
        "scale_attn_by_inverse_layer_idx": config.scale_by_layer,
    }


def state_dict(weights: Weights) -> dict[str, Tensor]:
    """The inverse of read_weights, under the names of transformers' GPT2LMHeadModel."""
    names = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    parts = {f"h.{i}.{name}": part for i, block in enumerate(weights.blocks) for name, part in zip(names, block)}
    tensors = {"wte.weight": weights.tokens, "wpe.weight": weights.positions}
    for name, (weight, bias) in {**parts, "ln_f": weights.final_norm}.items():
        tensors |= {f"{name}.weight": weight.t(), f"{name}.bias": bias}
    return {f"transformer.{key}": tensor for key, tensor in tensors.items()} | {HEAD: weights.head}


def _assemble(config: Config, get: Callable[..., Tensor]) -> Weights:
    """get(key, *shape) gives a tensor by its name and shape in a checkpoint."""
    width = config.width

    def norm(name: str) -> Norm:
        return Norm(get(f"{name}.weight", width), get(f"{name}.bias", width))

    def linear(name: str, inputs: int, outputs: int) -> Linear:
        return Linear(get(f"{name}.weight", inputs, outputs).T, get(f"{name}.bias", outputs))

    blocks = [
        Block(
            norm(f"h.{i}.ln_1"),
            linear(f"h.{i}.attn.c_attn", width, 3 * width),
            linear(f"h.{i}.attn.c_proj", width, width),
            norm(f"h.{i}.ln_2"),
            linear(f"h.{i}.mlp.c_fc", width, config.hidden),
            linear(f"h.{i}.mlp.c_proj", config.hidden, width),
        )
        for i in range(config.layers)
    ]
    tokens = get("wte.weight", config.vocabulary, width)
    return Weights(config, tokens, get("wpe.weight", config.context, width), blocks, norm("ln_f"), tokens)


# linear(name, x, weight, bias). The names are "0.qkv", "0.projection", "0.up", "0.down", "1.qkv", ... and "head".
LinearHook = Callable[[str, Tensor, Tensor, Tensor | None], Tensor]


def plain_linear(name: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def forward(weights: Weights, ids: Sequence[int], linear: LinearHook = plain_linear) -> Tensor:
    """The logits [n, vocabulary] after each of n ids, on the weights' device and in their dtype."""
    config, n = weights.config, len(ids)

    def norm(x: Tensor, parameters: Norm) -> Tensor:
        return F.layer_norm(x, (config.width,), *parameters, config.eps)

    x = weights.tokens[list(ids)] + weights.positions[:n]
    for i, block in enumerate(weights.blocks):
        qkv = linear(f"{i}.qkv", norm(x, block.attention_norm), *block.qkv)
        q, k, v = qkv.view(n, 3, config.heads, config.head_size).permute(1, 2, 0, 3)
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=config.attention_scale(i))
        x = x + linear(f"{i}.projection", heads.transpose(0, 1).reshape(n, config.width), *block.projection)
        hidden = F.gelu(linear(f"{i}.up", norm(x, block.mlp_norm), *block.up), approximate="tanh")
        x = x + linear(f"{i}.down", hidden, *block.down)
    return linear("head", norm(x, weights.final_norm), weights.head, None)
