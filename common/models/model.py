"""What kc.from_pretrained returns: checks the arguments, and turns an engine's tokens into text."""

import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from ..inputs import check_number
from ..workload import admit
from .chat import ChatTemplate, Messages
from .checkpoint import Checkpoint
from .generation import Engine, Sampling, batches
from .progress import working
from .requests import Request, Serve
from .tokenizer import Tokenizer

Ids = Sequence[int] | Tensor | np.ndarray


class Model:
    """A language model on one device. Calls from several threads, and streams that overlap, take turns."""

    def __init__(self, engine: Engine, checkpoint: Checkpoint | None = None) -> None:
        """The checkpoint gives the tokenizer and the start and end tokens; without one there are only ids."""
        self.device, self.vocabulary, self.context = engine.device, engine.vocabulary, engine.context
        self._engine, self._checkpoint = engine, checkpoint
        self._start_tokens, self._end_tokens = (
            checkpoint.special_tokens(key, self.vocabulary) if checkpoint else ()
            for key in ("bos_token_id", "eos_token_id")
        )
        self._serve: Serve | None = None
        self._lock = threading.Lock()
        self._owner: object = None  # the generation whose sequence the engine holds
        self._last_use = torch.cuda.Event() if self.device.type == "cuda" else None
        if self._last_use:
            self._last_use.record(torch.cuda.current_stream(self.device))

    def batch_with(self, make_server: Callable[[Any], Serve]) -> None:
        """From now on make_server(engine) answers lists of prompts. Without it they take turns on the engine."""
        self._serve = make_server(self._engine)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        if self._checkpoint is None:
            raise ValueError("this model has no tokenizer: use generate_ids")
        return Tokenizer(self._checkpoint)

    @functools.cached_property
    def chat_template(self) -> ChatTemplate:
        if self._checkpoint is None:
            raise ValueError("this model has no chat template: use generate_ids")
        return ChatTemplate(self._checkpoint)

    @overload
    def generate(
        self,
        prompt: str,
        *,
        max_tokens: int = ...,
        temperature: float = ...,
        top_k: int = ...,
        top_p: float = ...,
        seed: int | None = ...,
    ) -> str: ...
    @overload
    def generate(
        self,
        prompt: list[str] | tuple[str, ...],
        *,
        max_tokens: int = ...,
        temperature: float = ...,
        top_k: int = ...,
        top_p: float = ...,
        seed: int | None = ...,
    ) -> list[str]: ...
    def generate(
        self,
        prompt: str | list[str] | tuple[str, ...],
        *,
        max_tokens: int = 64,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> str | list[str]:
        """The text that follows the prompt, or each of a list of prompts. Temperature 0 is greedy.

        It ends after max_tokens, before an end token, or with a warning where the context is full. The prompts
        of a list run together, and each draws as it would alone.
        """
        prompts = prompt if isinstance(prompt, list | tuple) else [prompt]
        encoded = list(map(self._encode, prompts))
        runs = self._runs(encoded, max_tokens, temperature, top_k, top_p, seed)
        texts = list(map("".join, map(self.tokenizer.pieces, map(list, runs), encoded)))
        return texts if prompts is prompt else texts[0]

    def generate_ids(
        self,
        token_ids: Ids | Sequence[Ids],
        *,
        max_tokens: int = 64,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> list[Any]:
        """As `generate`, from ids to the new ids; a list of lists gives a list of lists."""
        items = _as_list(token_ids)
        several = bool(items) and (isinstance(items[0], list | tuple) or getattr(items[0], "ndim", 0) > 0)
        prompts = [self._check_ids("token_ids", ids) for ids in (items if several else [items])]
        new = list(map(list, self._runs(prompts, max_tokens, temperature, top_k, top_p, seed)))
        return new if several else new[0]

    def stream(
        self,
        prompt: str,
        *,
        max_tokens: int = 64,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[str]:
        """As `generate`, in pieces as they are made. A piece never ends inside a character."""
        ids = self._encode(prompt)
        (run,) = self._runs([ids], max_tokens, temperature, top_k, top_p, seed)
        return self.tokenizer.pieces(run, after=ids)

    def chat(self, messages: Messages, **settings: Any) -> str:
        """The assistant's answer to a string, or to a list of {"role", "content"}. Settings as for `generate`."""
        return "".join(self.stream_chat(messages, **settings))

    def stream_chat(
        self,
        messages: Messages,
        *,
        max_tokens: int = 64,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
    ) -> Iterator[str]:
        """As `chat`, in pieces as they are made."""
        ids = self.tokenizer.encode(self.chat_template.render(messages), add_special_tokens=False)
        (run,) = self._runs([self._check_ids("messages", ids)], max_tokens, temperature, top_k, top_p, seed)
        return self.tokenizer.pieces(run)

    def logits(self, token_ids: Ids) -> Tensor:
        """fp32 [n, vocabulary] on the model's device. Row i scores the token that follows token_ids[: i + 1]."""
        ids = self._check_ids("token_ids", token_ids)
        if not ids:
            return torch.empty((0, self.vocabulary), dtype=torch.float32, device=self.device)
        multiply_adds = len(ids) * self._engine.multiply_adds_a_token
        admit("logits", self.device, multiply_adds=multiply_adds)
        with self._turn(None), working(f"{len(ids)} tokens", self.device, multiply_adds):
            return self._engine.logits(ids)

    def _encode(self, prompt: object) -> list[int]:
        if not isinstance(prompt, str):
            raise TypeError(f"prompt must be a string, not {type(prompt).__name__}: generate_ids takes ids")
        return self._check_ids("prompt", self.tokenizer.encode(prompt))

    def _check_ids(self, name: str, ids: object) -> list[int]:
        items = _as_list(ids)
        if len(items) > self.context:
            raise ValueError(f"{name} has {len(items)} tokens and the context holds {self.context}: shorten it")
        return [_check_integer(f"each id of {name}", item, 0, self.vocabulary - 1) for item in items]

    def _runs(
        self,
        prompts: list[list[int]],
        max_tokens: int,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int | None,
    ) -> list[Iterator[int]]:
        """Checks everything, and gives each prompt's new tokens. For one, no work starts until they are read."""
        max_tokens = _check_integer("max_tokens", max_tokens, 0)
        temperature, top_p = check_number("temperature", temperature), check_number("top_p", top_p)
        if not 0 <= temperature <= torch.finfo(torch.float32).max:
            raise ValueError(f"temperature must be 0 (greedy) or more, and fit in fp32, not {temperature}")
        if not 0 <= top_p <= 1:
            raise ValueError(f"top_p must be from 0 to 1, not {top_p}")
        top_k = min(_check_integer("top_k", top_k, 0), self.vocabulary)
        if seed is not None:
            seed = _check_integer("seed", seed, -(2**63), 2**64 - 1)
            seed = (seed + 2**63) % 2**64 - 2**63  # the same 64 bits, signed
        if not all(prompts) and not self._start_tokens:
            raise ValueError("the prompt is empty, and the model has no bos_token_id to start from")
        prompts = [ids or [self._start_tokens[0]] for ids in prompts]
        tokens = sum(min(len(ids) + max_tokens, self.context) - 1 for ids in prompts) if max_tokens else 0
        multiply_adds = tokens * self._engine.multiply_adds_a_token
        admit("generation", self.device, multiply_adds=multiply_adds)
        requests = [
            Request(
                ids,
                min(max_tokens, self.context - len(ids)),
                Sampling(temperature, top_k, top_p, _fresh_seed() if seed is None else seed),
            )
            for ids in prompts
        ]
        if self._serve is None or len(requests) < 2:
            return [self._tokens(request, max_tokens) for request in requests]
        with self._turn(None), working(f"{len(requests)} prompts", self.device, multiply_adds):
            answers = self._serve(requests, self._end_tokens)
        for request, answer in zip(requests, answers):
            if len(answer) == request.max_tokens:
                self._warn_if_cut_short(request, max_tokens)
        return list(map(iter, answers))

    def _tokens(self, request: Request, max_tokens: int) -> Iterator[int]:
        ids, end = list(request.prompt), len(request.prompt) + request.max_tokens
        me = object()
        while len(ids) < end:
            with self._turn(me) as is_new_owner:
                if is_new_owner:  # at the start, or after another call has used the engine: prefill what we have
                    source = batches(self._engine, list(ids), end - len(ids), request.sampling)
                batch = next(source)
            for token in batch:
                if token in self._end_tokens:
                    return
                ids.append(token)
                yield token
        self._warn_if_cut_short(request, max_tokens)

    def _warn_if_cut_short(self, request: Request, max_tokens: int) -> None:
        if (made := request.max_tokens) < max_tokens:
            message = f"stopped after {made} of {max_tokens} new tokens: the context holds {self.context}"
            warnings.warn(message, stacklevel=4)

    @contextmanager
    def _turn(self, owner: object) -> Iterator[bool]:
        """Sole use of the engine. Gives whether someone else had it last."""
        with self._lock, torch.inference_mode(False):
            changed, self._owner = self._owner is not owner, owner
            if self._last_use is None:
                yield changed
                return
            with torch.cuda.device(self.device):
                self._last_use.wait()  # steps may still be queued on another stream
                try:
                    yield changed
                finally:
                    self._last_use.record()


def _fresh_seed() -> int:
    """From torch's generator, so that torch.manual_seed makes a program repeatable."""
    return int(torch.randint(2**63 - 1, (), device="cpu"))


def _as_list(ids: object) -> list[Any]:
    items = ids.tolist() if isinstance(ids, Tensor | np.ndarray) else ids
    if not isinstance(items, list | tuple | range):
        raise TypeError(f"token_ids must be a list of integers, not {type(items).__name__}")
    return list(items)


def _check_integer(name: str, value: object, low: int, high: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = int(value)
    if number < low or (high is not None and number > high):
        wanted = f"{low} or more" if high is None else f"from {low} to {high}"
        raise ValueError(f"{name} must be {wanted}, not {number}")
    return number
