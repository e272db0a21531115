"""Finds a checkpoint, in a folder or on the Hugging Face hub, and reads its JSON and safetensors files.

Nothing in a checkpoint is ever run: pickled weights are refused, and its Python files are not looked at.
"""

import json
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from ..environment import require_packages

WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
HUB_TIMEOUT_SECONDS = 5.0


class HubUnreachable(OSError):
    """A file is not in the local cache, and the hub cannot be asked for it."""


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def find(self, *names: str) -> Path | None:
        """The first of these files that exists."""
        return next((self._path / name for name in names if (self._path / name).is_file()), None)


class Hub:
    """A repository on the hub. A file that is in the local cache costs no request."""

    def __init__(self, repository: str) -> None:
        from huggingface_hub.utils import validate_repo_id

        try:
            validate_repo_id(repository)
        except ValueError:
            raise ValueError(f"{repository!r} is neither a folder nor a hub name such as 'gpt2'") from None
        self._repository = repository

    def find(self, *names: str) -> Path | None:
        """The first of these files that is cached, or else the first that can be downloaded."""
        from huggingface_hub import try_to_load_from_cache

        cached = {name: try_to_load_from_cache(self._repository, name) for name in names}
        for path in cached.values():
            if isinstance(path, str):
                return Path(path)
        unknown = [name for name, answer in cached.items() if answer is None]  # the rest are known not to exist
        return next(filter(None, map(self._download, unknown)), None)

    def _download(self, name: str) -> Path | None:
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        try:
            # Asked first because a download retries for a long time when there is no network.
            get_hf_file_metadata(hf_hub_url(self._repository, name), timeout=HUB_TIMEOUT_SECONDS)
            return Path(hf_hub_download(self._repository, name))
        except errors.RepositoryNotFoundError:
            raise ValueError(
                f"{self._repository!r} is neither a folder nor a model that you can read on the hub:"
                " check the name, or log in with `hf auth login`"
            ) from None
        except Exception as error:  # each version of the hub's client has its own HTTP library and errors
            if isinstance(error, errors.EntryNotFoundError) and not isinstance(error, FileNotFoundError):
                return None
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise HubUnreachable(
                f"{self._repository!r} is not a folder, and its {name} is not cached and cannot be downloaded"
                f" ({cause}): connect to the network, or name a folder that holds the checkpoint"
            ) from None


@dataclass(frozen=True)
class Settings:
    """An object of config.json. Its values are checked as they are read, and null stands for the default."""

    values: dict[str, Any]
    checkpoint: str
    path: str = ""

    def get(self, key: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
        value = self.values.get(key)
        value = default if value is None else value
        if not valid(value):
            raise ValueError(
                f"{self.checkpoint!r}: {self.path}{key} in config.json is {value!r}, and must be {wanted}"
            )
        return value

    def size(self, key: str, default: int) -> int:
        return self.get(key, default, lambda n: type(n) is int and 0 < n < 2**31, "a positive integer")

    def positive(self, key: str, default: float | None, below: float = math.inf) -> float:
        wanted = "a positive number" + (f" below {below}" if below < math.inf else "")
        return float(self.get(key, default, lambda x: type(x) in (int, float) and 0 < x < below, wanted))

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, default, lambda value: isinstance(value, bool), "true or false")

    def choice(self, key: str, default: str | None, choices: tuple[str, ...]) -> str:
        return self.get(key, default, choices.__contains__, f"one of {', '.join(map(repr, choices))}")

    def section(self, key: str) -> "Settings":
        values = self.get(key, {}, lambda value: isinstance(value, dict), "an object")
        return Settings(values, self.checkpoint, f"{self.path}{key}.")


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

    def __contains__(self, key: str) -> bool:
        return key in self._shards

    def tensor(self, key: str, shape: Sequence[int]) -> torch.Tensor:
        """The tensor on the CPU, in the dtype that it is stored in."""
        self.unread(key, shape)
        return self._shards[key].get_tensor(key)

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


def read_text(path: Path) -> str:
    """UTF-8, with or without the byte order mark that some editors add."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content
