"""The architectures that the cookbook runs, and what the shared code needs to know of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from . import gpt2, gpt2_peers, llama, llama_peers
from .checkpoint import Checkpoint


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    model_types: tuple[str, ...]  # in config.json
    recipe: str
    model: ModuleType  # has Config, read_config, read_weights, random_weights and forward
    peers: ModuleType  # has torch_in_a_graph and load_transformers
    default: str  # the checkpoint whose shape Config() is
    most_kl: Mapping[str, float]  # that each quantised precision may cost the default checkpoint
    checked: Any  # a tiny config, with every size off the tiles
    counted: Any  # a small one, for the simulator's counts
    counted_ids: int  # in the context of the step that is counted
    counts_note: str


GPT2 = Family(
    name="GPT-2",
    model_types=("gpt2",),
    recipe="16",  # which falls back on 08
    model=gpt2,
    peers=gpt2_peers,
    default="gpt2",
    most_kl={"int8": 5e-3, "int4": 0.1},
    checked=gpt2.Config(width=48, heads=2, layers=2, hidden=264, vocabulary=203, context=40),
    counted=gpt2.Config(width=256, heads=4, layers=2, hidden=1024, vocabulary=512, context=32),
    counted_ids=1,
    counts_note="Fusion saves launches. It adds reads, as every block repeats the norm, but a GPU's caches serve"
    " those.",
)
LLAMA = Family(
    name="SmolLM2-135M",
    model_types=llama.MODEL_TYPES,
    recipe="14",
    model=llama,
    peers=llama_peers,
    default="HuggingFaceTB/SmolLM2-135M-Instruct",
    most_kl={"int8": 0.01, "int4": 0.3},
    checked=llama.Config(96, 4, 2, 24, 2, 288, 203, 40, scaling=llama.Scaling(8.0, 1.0, 4.0, 16), qkv_bias=True),
    counted=llama.Config(128, 4, 1, 64, 2, 128, 256, context=1024),
    counted_ids=600,
    counts_note="Splitting the keys adds a kernel a block, and reads the cache once for a group of heads. Starting"
    " kernels early changes no count: it shows only in a GPU's time.",
)


def family_of(checkpoint: Checkpoint) -> Family:
    families = {kind: family for family in (GPT2, LLAMA) for kind in family.model_types}
    return families[checkpoint.settings.choice("model_type", None, tuple(families))]
