"""A model's config and tensors, from a folder or the Hugging Face hub.

Nothing in a checkpoint is ever run: pickled weights are refused, and its Python files are not looked at.
"""

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..environment import require_packages
from .files import Folder, Hub, HubUnreachable, has_byte_order_mark, read_json
from .settings import Settings

WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"


class Checkpoint:
    """A model's files. Tensors are read one at a time, each only once its shape is known to be right."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"name must be a hub name or a folder, not {type(name).__name__}")
        require_packages("huggingface_hub", "safetensors", "tokenizers")
        self.name = os.fspath(name)
        path = Path(os.path.expanduser(self.name))
        if path.is_file():
            raise ValueError(f"{self.name!r} is a file: name the folder that holds config.json and the weights")
        if not path.is_dir() and isinstance(name, os.PathLike):
            raise ValueError(f"there is no folder {self.name!r}")
        self.files = Folder(path) if self.name and path.is_dir() else Hub(self.name)
        config = self.files.find("config.json")
        if config is None:
            raise ValueError(f"{self.name!r} has no config.json, so it is not a checkpoint")
        self.folder, self.config = config.parent, read_json(config)
        self.settings = Settings(self.config, self.name)

    def special_tokens(self, key: str, vocabulary: int) -> tuple[int, ...]:
        """The ids under "bos_token_id" or "eos_token_id". generation_config.json overrides config.json."""
        found = self._generation_config.get(key)
        found = self.config.get(key) if found is None else found
        ids = found if isinstance(found, list) else [] if found is None else [found]
        if not all(type(token) is int for token in ids):
            raise ValueError(f"{self.name!r}: {key} must be an integer or a list of them, not {found!r}")
        return tuple(token for token in ids if 0 <= token < vocabulary)

    def optional_file(self, name: str) -> Path | None:
        """None also if it is not cached and there is no network: a checkpoint without it still loads offline."""
        try:
            return self.files.find(name)
        except HubUnreachable:
            return None

    @property
    def suits_transformers(self) -> bool:
        """That library cannot read JSON after a byte order mark."""
        return not any(map(has_byte_order_mark, filter(Path.is_file, self.folder.glob("*.json"))))

    def __contains__(self, key: str) -> bool:
        return key in self._shards

    def tensor(self, key: str, shape: Sequence[int]) -> torch.Tensor:
        """The tensor on the CPU, in the dtype that it is stored in."""
        self.unread(key, shape)
        return self._shards[key].get_tensor(key)

    def checked(self, key: str, shape: Sequence[int]) -> torch.Tensor:
        """Checks the tensor's header, and gives an empty matrix in its place."""
        self.unread(key, shape)
        return torch.empty(0, 0, device="cpu")

    def unread(self, key: str, shape: Sequence[int]) -> Any:
        """The tensor, checked but still in its file. Indexing it with slices reads only those."""
        if key not in self:
            raise ValueError(f"{self.name!r} lacks the tensor {key}")
        header = self._shards[key].get_slice(key)
        if list(header.get_shape()) != list(shape):
            raise ValueError(
                f"{self.name!r}: {key} has shape {header.get_shape()}, but config.json implies {list(shape)}"
            )
        if header.get_dtype() not in ("F32", "F16", "BF16"):
            raise ValueError(f"{self.name!r}: {key} is stored as {header.get_dtype()}, not F32, F16 or BF16")
        return header

    @cached_property
    def _generation_config(self) -> dict[str, Any]:
        path = self.optional_file("generation_config.json")
        return read_json(path) if path else {}

    @cached_property
    def _shards(self) -> dict[str, Any]:
        """The open file of each tensor."""
        from safetensors import SafetensorError, safe_open

        shards: dict[str, Any] = {}
        for path in self._weight_files():
            try:
                shard = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"{path} is truncated or corrupt ({error}): fetch it again") from None
            shards |= dict.fromkeys(shard.keys(), shard)
        return shards

    def _weight_files(self) -> list[Path]:
        found = self.files.find(WEIGHTS, SHARD_INDEX)
        if found is None:
            raise ValueError(
                f"{self.name!r} has no {WEIGHTS}. Pickled weights such as pytorch_model.bin can run code and"
                " are never loaded: convert them to safetensors"
            )
        if found.name == WEIGHTS:
            return [found]
        index = read_json(found).get("weight_map")
        if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
            raise ValueError(f"{found} needs a weight_map from tensor names to file names")
        paths = []
        for name in sorted(set(index.values())):
            if Path(name).name != name:
                raise ValueError(f"{found} names the shard {name!r}, which is outside its folder")
            if (path := self.files.find(name)) is None:
                raise ValueError(f"{self.name!r} lacks the shard {name}")
            paths.append(path)
        return paths
