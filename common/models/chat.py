"""Turns a conversation into a prompt, by the checkpoint's Jinja template.

A template is a small program from whoever made the checkpoint. It runs in Jinja's sandbox, where it can reach
nothing but its arguments, and change none of them.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from ..environment import require_packages
from .checkpoint import Checkpoint
from .files import read_json, read_text

Messages = str | Sequence[Mapping[str, str]]


class ChatTemplate:
    """Renders as transformers does, with the same names in scope."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        require_packages("jinja2")
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        path = checkpoint.optional_file("tokenizer_config.json")
        settings = read_json(path) if path else {}
        own_file = checkpoint.optional_file("chat_template.jinja")
        source = read_text(own_file) if own_file else settings.get("chat_template")
        if isinstance(source, list):  # of named templates
            named = (item for item in source if isinstance(item, dict) and item.get("name") == "default")
            source = next((item.get("template") for item in named), None)
        if not isinstance(source, str):
            for name, found in (("tokenizer_config.json", path), ("chat_template.jinja", own_file)):
                if found is None:
                    checkpoint.files.find(name)  # raises, if only the network is missing
            raise ValueError(f"{checkpoint.name!r} has no chat template: give it a plain prompt")
        self._name, self._source = checkpoint.name, source
        self._sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._sandbox.filters["tojson"] = _to_json
        self._sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _today}
        tokens = {key: _spelling(value) for key, value in settings.items() if key.endswith("_token")}
        self._sandbox.globals |= {key: token for key, token in tokens.items() if isinstance(token, str)}

    def render(self, messages: Messages) -> str:
        """The text up to where the assistant's answer begins. A string is one message from the user."""
        turns = _checked(messages)
        try:
            template = self._sandbox.from_string(self._source)
            return template.render(messages=turns, add_generation_prompt=True, tools=None, documents=None)
        except Exception as error:  # a template's expressions can raise anything
            raise ValueError(f"the chat template of {self._name!r} failed: {error}") from None


def _checked(messages: object) -> list[dict[str, str]]:
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple):
        raise TypeError(f"messages must be a string or a list of dicts, not {type(messages).__name__}")
    if not messages:
        raise ValueError("messages is empty: give at least one")
    for turn in messages:
        if not isinstance(turn, Mapping) or not all(isinstance(turn.get(key), str) for key in ("role", "content")):
            raise TypeError(f"each of messages must be a dict with the strings 'role' and 'content', not {turn!r}")
    return [dict(turn) for turn in messages]


def _spelling(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _today(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
