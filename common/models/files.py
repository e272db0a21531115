"""Finds a checkpoint's files, in a folder or on the Hugging Face hub, and reads those that are text."""

import codecs
import json
from pathlib import Path
from typing import Any

from ..terminal import printable

HUB_TIMEOUT_SECONDS = 5.0
UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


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
            cause = printable((str(error).strip() or type(error).__name__).splitlines()[0])
            raise HubUnreachable(
                f"{self._repository!r} is not a folder, and its {name} is not cached and cannot be downloaded"
                f" ({cause}): connect to the network, or name a folder that holds the checkpoint"
            ) from None


def read_text(path: Path) -> str:
    """The same text however it was saved: UTF-8 or, after a byte order mark, UTF-16; with any line ends."""
    try:
        return path.read_text("utf-16" if _first_bytes(path).startswith(UTF16_MARKS) else "utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def has_byte_order_mark(path: Path) -> bool:
    return _first_bytes(path).startswith((codecs.BOM_UTF8, *UTF16_MARKS))


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8))
