"""Decides who may call the server, and how much they may send."""

import hmac
import json
import re
from ipaddress import ip_address
from typing import Any

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from .errors import Refusal

MOST_BODY_BYTES = 8 << 20


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_caller(request: Request, api_key: str | None) -> None:
    """A web page can make the user's browser call a local server. The browser then sends an Origin, or, if the
    page's own name has been made to resolve to this machine, that name as the Host."""
    headers = request.headers
    if "origin" in headers:
        raise Refusal(403, "a web page may not call this server: the request has an Origin header")
    if api_key is None:
        if not is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
            raise Refusal(403, "without an API key, the Host header must be localhost or a loopback address")
    elif request.scope["path"] != "/health":
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), api_key.encode()):
            raise Refusal(401, "send the server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")


def guarded(app: ASGIApp, api_key: str | None) -> ASGIApp:
    """Checks the caller before a route is even looked up."""

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "http":
                check_caller(Request(scope), api_key)
        except Refusal as refusal:
            await refusal.response()(scope, receive, send)
        else:
            await app(scope, receive, send)

    return checked


async def read_json(request: Request) -> dict[str, Any]:
    too_large = Refusal(413, f"the body may have at most {MOST_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MOST_BODY_BYTES:
            raise too_large
    request.state.body_bytes = len(body)
    try:
        content = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise Refusal(400, "the body must be a JSON object")
    return content
