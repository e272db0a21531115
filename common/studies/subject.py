"""The model that a study measures: a checkpoint, or random weights of some shape."""

import functools
import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..models import Config, Key, Tensors, Weights, pack, read_tensors
from ..models.checkpoint import Checkpoint, HubUnreachable
from ..models.formats import Scheme, Stored
from ..models.loader import is_transposed, layout
from ..models.placement import FLOATS
from ..models.settings import ACTIVATIONS
from ..models.tokenizer import Tokenizer
from .accuracy import prose_ids

CPU = torch.device("cpu")
PROSE_TOKENS = 1024


def gpt2_config(width: int, heads: int, layers: int, hidden: int, vocabulary: int, context: int) -> Config:
    sizes = width, heads, heads, width // heads, layers, hidden, vocabulary, context
    return Config("gpt2", *sizes, activation="gelu_tanh")


@dataclass(frozen=True, eq=False)
class Example:
    """A recipe's default checkpoint. Without a network, random weights of its shape stand in for it."""

    name: str
    checkpoint: str
    config: Config


GPT2 = Example("GPT-2", "gpt2", gpt2_config(768, 12, 12, 3072, 50257, 1024))
SMOLLM2 = Example(
    "SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    Config("llama", 576, 9, 3, 64, 30, 1536, 49152, 8192, rope={"rope_type": "default", "rope_theta": 1e5}),
)


class Subject(NamedTuple):
    """The model under study, and some text for it. With no checkpoint both are random."""

    label: str
    tensors: Tensors
    ids: list[int]
    checkpoint: Checkpoint | None = None

    @property
    def config(self) -> Config:
        return self.tensors.config

    @staticmethod
    def random(
        label: str, config: Config, device: torch.device = CPU, dtype: torch.dtype = torch.float32
    ) -> "Subject":
        ids = torch.randint(config.vocabulary, (config.context,), generator=torch.Generator().manual_seed(0))
        return Subject(label, random_tensors(config, device, dtype), ids.tolist())

    @staticmethod
    @functools.lru_cache(maxsize=1)
    def load(name: str | None, default: Example, with_prose: bool = True) -> "Subject":
        """Without prose it has no ids, and needs no tokenizer."""
        try:
            checkpoint = Checkpoint(default.checkpoint if name is None else name)
            tensors = read_tensors(checkpoint)
        except HubUnreachable as error:
            if name is not None:
                raise
            print(f"{error}.\nUsing random weights of {default.name}'s shape instead.", file=sys.stderr)
            return Subject.random(f"RANDOM WEIGHTS of {default.name}'s shape", default.config)
        config = tensors.config
        ids = prose_ids(Tokenizer(checkpoint), min(PROSE_TOKENS, config.context)) if with_prose else []
        if max(ids, default=0) >= config.vocabulary:
            raise ValueError(
                f"the tokenizer of {checkpoint.name!r} gives ids beyond its vocab_size, {config.vocabulary}"
            )
        return Subject(checkpoint.name, tensors, ids, checkpoint)

    def pack(self, precision: str, device: torch.device) -> Weights:
        return pack(self.tensors, precision, device)

    def in_floats(self, weights: Weights) -> Weights:
        """For the peers, which take no integers: the model in the type of these weights' activations."""
        name = next(name for name, dtype in FLOATS.items() if dtype == weights.precision.activations)
        return self.pack(name, weights.device) if weights.precision.bits else weights


def random_tensors(
    config: Config, device: torch.device = CPU, dtype: torch.dtype = torch.float32, alike: bool = False
) -> Tensors:
    """Sized so that every tensor, each bias and gain included, has a visible effect on the logits.

    With `alike`, all layers share their tensors, so that only the packed model takes much memory.
    """
    generator = torch.Generator(device).manual_seed(0)

    def draw(key: Key, shape: tuple[int, ...]) -> Tensor:
        if len(shape) == 1:
            mean, deviation = (key.part == "weight") * (1 - config.family.gain_offset), 0.2  # gains lie around 1
        else:
            mean, deviation = 0.0, (2 if key.layer is None else 1) / math.sqrt(shape[-1])
        return torch.empty(shape, dtype=dtype, device=device).normal_(mean, deviation, generator=generator)

    shapes = {key: shape for _, parts in layout(config) for key, shape in parts.items()}
    if config.tied:
        del shapes[Key("head")]
    source = {key: key._replace(layer=0) if alike and key.layer else key for key in shapes}
    drawn = {key: draw(key, shape) for key, shape in {source[key]: shapes[key] for key in shapes}.items()}
    return Tensors(config, {key: drawn[source[key]] for key in shapes})


def as_stored(tensors: Tensors, scheme: Scheme, act_order: bool = False) -> Tensors:
    """As a file in this format would give them: the blocks' matrices are quantised, and the head is not."""

    @functools.cache
    def order_of(K: int) -> Tensor:  # matrices with one input, such as q, k and v, share their order
        return torch.randperm(K, generator=torch.Generator().manual_seed(0), device=CPU)

    def stored(W: Tensor) -> Stored:
        (N, K), middle = W.shape, 2 ** (scheme.bits - 1)
        scale = (W.abs().max() / (middle - 1)).half()

        def levels(rows: slice, device: torch.device) -> Tensor:
            q = (W[rows].float() / scale).to(device)
            if scheme.kind == "fp8":
                return q.to(torch.float8_e4m3fn).view(torch.uint8)
            return (q.round() + middle).to(torch.uint8)

        def scales(rows: slice, device: torch.device) -> Tensor:
            return scale.to(device).repeat(len(W[rows]), scheme.groups(K))

        return Stored("", scheme, range(N), K, levels, scales, order=order_of(K) if act_order else None)

    quantised = {key: stored(x) for key, x in tensors.of.items() if key.layer is not None and x.ndim == 2}
    return Tensors(tensors.config, {key: x for key, x in tensors.of.items() if key not in quantised}, quantised)


def config_json(config: Config) -> dict[str, Any]:
    """The inverse of read_config."""
    activation = next((theirs for theirs, ours in ACTIVATIONS.items() if ours == config.activation), None)
    values = vars(config) | {"activation": activation, "rope": config.rope and dict(config.rope)}
    settings = {key: values[name] for name, key in config.family.settings.items()}
    if config.layer_types is None:
        settings.pop("layer_types", None)
    return {"model_type": config.model_type} | settings


def state_dict(tensors: Tensors) -> dict[str, Tensor]:
    """The inverse of read_tensors, with the head under its own name even if it is tied."""
    config, of = tensors.config, {Key("head"): tensors.of[Key("tokens")]} | tensors.of
    stacked = ((name, parts, torch.cat([of[key] for key in parts])) for name, parts in layout(config))
    return {name: x.T if is_transposed(config, parts) else x for name, parts, x in stacked}
