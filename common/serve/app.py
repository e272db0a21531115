"""The routes, and the life of a request: it is read, checked, queued, and answered until its client leaves."""

import asyncio
import json
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..models import answer
from .errors import Refusal, json_response
from .fields import Chat, Completion, Generation, parse
from .guard import guarded, read_json
from .link import Choice, Link
from .messages import Order
from .replies import ChatReply, Json, Reply

MOST_OPEN_CHOICES = 8192  # that are waiting, running, or still being sent
SMALL_BODY, FEW_CHOICES = 8192, 8  # bytes, and choices: such a request takes a few milliseconds at most to prepare
STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def make_app(link: Link, name: str, api_key: str | None = None) -> FastAPI:
    server = Server(link, name)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "kernel-cookbook"}

    app = FastAPI(lifespan=lambda _: link.connected(), openapi_url=None)
    app.add_middleware(guarded, api_key=api_key)

    @app.exception_handler(Refusal)
    async def refuse(request: Request, refusal: Refusal) -> Response:
        return refusal.response()

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        return Refusal(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}").response()

    @app.exception_handler(ClientDisconnect)
    async def nobody_listens(request: Request, error: ClientDisconnect) -> Response:
        return Refusal(400, "the body was cut short").response()

    @app.get("/health")
    async def health() -> Response:
        return json_response(link.status())

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{wanted:path}")
    async def one_model(wanted: str) -> Response:
        server.check_name(wanted)
        return json_response(card)

    async def completions(request: Request) -> Response:
        fields = parse(Completion, await read_json(request))
        return Exchange(server, fields, len(fields.prompts) * fields.n, lambda: server.completion(fields))

    async def chat_completions(request: Request) -> Response:
        fields = parse(Chat, await read_json(request))
        return Exchange(server, fields, fields.n, lambda: server.chat(fields))

    # These two read their own bodies, so plain routes spare each request FastAPI's search for arguments.
    app.add_route("/v1/completions", completions, ["POST"])
    app.add_route("/v1/chat/completions", chat_completions, ["POST"])
    return app


class Server:
    def __init__(self, link: Link, name: str) -> None:
        self.link, self.name, self.model, self.tokenizer = link, name, link.model, link.model.tokenizer
        self.open_choices = 0

    @contextmanager
    def holding(self, choices: int) -> Iterator[None]:
        if self.open_choices + choices > MOST_OPEN_CHOICES:
            raise Refusal(429, f"the queue holds at most {MOST_OPEN_CHOICES} choices: try again later")
        self.open_choices += choices
        try:
            yield
        finally:
            self.open_choices -= choices

    def check_name(self, wanted: str | None) -> None:
        if wanted not in (None, self.name):
            raise Refusal(404, f"this server has only the model {self.name!r}", "model", "model_not_found")

    def completion(self, fields: Completion) -> Reply:
        settings, choices, texts = fields.settings(), [], []
        needs_text = fields.echo or fields.logprobs is not None
        for prompt in fields.prompts:
            choices += self._choices(self.model.prepare(prompt, **settings).request, fields, continues=True)
            text = prompt if isinstance(prompt, str) else self.tokenizer.decode(prompt if needs_text else [])
            texts += [text] * fields.n
        return Reply(self.name, self.tokenizer, choices, fields.n, texts, fields.echo)

    def chat(self, fields: Chat) -> Reply:
        request = self.model.prepare_chat(fields.turns, **fields.settings()).request
        continues = bool(fields.chat_template_kwargs.get("continue_final_message"))
        return ChatReply(self.name, self.tokenizer, self._choices(request, fields, continues), fields.n)

    def _choices(self, request: answer.Request, fields: Generation, continues: bool) -> list[Choice]:
        """The same request with n seeds, from its own upwards. They will share the pages of its prompt."""
        choices = []
        for i in range(fields.n):
            seeded = request.sampling._replace(seed=(request.sampling.seed + i + 2**63) % 2**64 - 2**63)
            choices.append(Choice(Order(request._replace(sampling=seeded), continues, fields.stream)))
        return choices


class Exchange(Response):
    """One request's answer."""

    def __init__(self, server: Server, fields: Generation, choices: int, prepare: Callable[[], Reply]) -> None:
        super().__init__()
        server.check_name(fields.model)
        fields.settings()  # refuses too many choices as a mistake, before a full queue would
        self._server, self._fields, self._choices, self._prepare = server, fields, choices, prepare
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        server = self._server
        with server.holding(self._choices), ExitStack() as at_the_end:
            reply = await self._order(scope)
            at_the_end.callback(server.link.remove, reply.answers)
            answering = asyncio.ensure_future(self._answer(reply, scope, receive, send))
            leaving = asyncio.ensure_future(
                receive()
            )  # the body was read, so all that can come is a disconnection
            leaving.add_done_callback(lambda _: answering.cancel())
            at_the_end.callback(leaving.cancel)
            await asyncio.wait([answering])
            if not answering.cancelled():
                answering.result()

    async def _order(self, scope: Scope) -> Reply:
        """A large request is tokenised in a thread, so that the streams go on meanwhile."""
        try:
            is_small = scope["state"]["body_bytes"] <= SMALL_BODY and self._choices <= FEW_CHOICES
            reply = self._prepare() if is_small else await asyncio.to_thread(self._prepare)
            self._server.link.add(reply.answers, self._news)
        except (ValueError, TypeError) as error:
            raise Refusal(400, str(error)) from None
        return reply

    async def _answer(self, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        if self._fields.stream:
            return await self._stream(reply, send)
        while None in [_checked(choice).finish_reason for choice in reply.answers]:
            await self._wait()
        await json_response(reply.whole())(scope, receive, send)

    async def _stream(self, reply: Reply, send: Send) -> None:
        usage: Json = {"usage": None} if self._fields.stream_options.include_usage else {}

        async def write(chunks: Iterable[Json], end: str = "") -> None:
            text = "".join(f"data: {json.dumps({**usage, **chunk})}\n\n" for chunk in chunks) + end
            await send({"type": "http.response.body", "body": text.encode(), "more_body": not end})

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        running, chunks = dict(enumerate(reply.answers)), reply.first_chunks()
        try:
            while True:
                for index, choice in list(running.items()):
                    (text, listed), reason = _checked(choice).read(), choice.finish_reason
                    if text or listed or reason:
                        chunks.append(reply.chunk(index, text, listed or None, reason))
                    if reason:
                        del running[index]
                if not running:
                    break
                if chunks:
                    await write(chunks)
                    chunks = []
                await self._wait()
        except Refusal as failure:
            chunks.append(failure.body)
        else:
            chunks += [reply.usage_chunk()] if usage else []
        await write(chunks, "data: [DONE]\n\n")

    async def _wait(self) -> None:
        await self._news.wait()
        self._news.clear()


def _checked(choice: Choice) -> Choice:
    if choice.error:
        raise Refusal(500, choice.error)
    return choice
