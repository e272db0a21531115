"""`kernel-cookbook serve`."""

import gc
import multiprocessing
import os
import signal
import socket
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ..system.environment import require_packages
from ..system.terminal import Parser, printable
from .loading import add_model_flags, load_model

KEY_VARIABLE = "KERNEL_COOKBOOK_API_KEY"
SECONDS_TO_FINISH = 600  # after SIGTERM: a client that has stopped reading must not keep the process for ever
SECONDS_TO_SAY_WHY = 1  # after the engine has ended: for the errors to reach the clients
SECONDS_TO_EXIT = 20  # for the engine's process, once its socket is closed
BACKLOG = 2048


def main(parser: Parser, arguments: Sequence[str]) -> int:
    add_model_flags(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="any but a loopback address needs an API key (default: 127.0.0.1)")
    add("--port", type=int, default=8000, help="0 takes any free port (default: 8000)")
    add("--api-key", metavar="KEY", help=f"that clients must send; ${KEY_VARIABLE} keeps it out of `ps`")
    add(
        "--pages", type=int, metavar="N", help="of the KV cache, 16 tokens each (default: most of the free memory)"
    )
    flags = parser.parse_args(arguments)
    require_packages("fastapi", "uvicorn")
    from ..serve import driver
    from ..serve.guard import is_loopback

    api_key = (flags.api_key or os.environ.get(KEY_VARIABLE, "")).strip() or None
    if api_key is None and not is_loopback(flags.host):
        parser.error(f"other machines could reach --host {flags.host!r}, so set --api-key or ${KEY_VARIABLE}")
    if not 0 <= flags.port < 2**16:
        parser.error(f"--port must be from 0 to 65535, not {flags.port}")

    family = socket.AF_INET6 if ":" in flags.host else socket.AF_INET
    with socket.create_server((flags.host, flags.port), family=family) as listener:  # fails before a long load
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours, theirs = socket.socketpair()
        work = partial(load_model, flags), flags.pages, theirs
        engine = multiprocessing.get_context("spawn").Process(target=driver.main, args=work)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # until the model has loaded
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # which the engine inherits, for its imports
        with theirs:
            engine.start()
        signal.signal(signal.SIGINT, on_interrupt)
        try:
            with ours, suppress(EOFError):  # which means that the engine could not load, and has said why
                _serve(ours, listener, flags, api_key)
            engine.join(SECONDS_TO_EXIT)
        finally:
            status = engine.exitcode
            engine.kill()
    if status is not None and status >= 0:
        return status
    print("error: the engine's process", f"got signal {-status}" if status else "did not end", file=sys.stderr)
    return 1


def _serve(engine: socket.socket, listener: socket.socket, flags: Namespace, api_key: str | None) -> None:
    """Until a signal comes, or the engine's process ends."""
    import uvicorn

    from ..serve.app import make_app
    from ..serve.link import Link

    app = make_app(link := Link(engine), flags.model, api_key)
    gc.freeze()  # or each full collection would walk through all of torch
    config = uvicorn.Config(
        app,
        log_level="warning",
        http="h11",  # httptools, which uvicorn takes if it is installed, keeps headers of any length in memory
        ws="none",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_graceful_shutdown=SECONDS_TO_FINISH,
    )
    server = uvicorn.Server(config)

    def leave() -> None:
        server.should_exit, config.timeout_graceful_shutdown = True, SECONDS_TO_SAY_WHY

    link.on_break = leave
    signal.signal(signal.SIGTERM, server.handle_exit)  # uvicorn raises it again once the answers have finished
    host = f"[{flags.host}]" if listener.family == socket.AF_INET6 else flags.host
    print(printable(f"Serving {flags.model} at http://{host}:{listener.getsockname()[1]}/v1"), flush=True)
    server.run([listener])
