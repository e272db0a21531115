"""Starts `kernel-cookbook serve` on the loopback address, and puts it under load from 256 clients.

throughput   streams 512 requests, five times, and compares the rate with that of the engine called directly
faults       sends 5,000 requests, a tenth of them cancelled or malformed, to a pool so small that it preempts

The figures go to server.json.
"""

import argparse
import asyncio
import gc
import json
import random
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import kernel_cookbook as kc
from kernel_cookbook.bench import Finding, display
from kernel_cookbook.bench.results import RecipeResult
from kernel_cookbook.book import RECIPES
from kernel_cookbook.models import Model
from kernel_cookbook.system.cards import default_device

import measurements
import torch

CLIENTS = 256
ROUNDS = 5  # each lasts only about a second, so the median is reported
COMPARED = 32  # answers, with the same prompts run alone
Json = dict[str, Any]


@contextmanager
def serving(model: str, *flags: str) -> Iterator[tuple[int, int]]:
    """Gives the port and the process's id."""
    command = [sys.executable, str(RECIPES / "kernel_cookbook.py"), "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            yield int(process.stdout.readline().rpartition(":")[2].removesuffix("/v1\n")), process.pid
        finally:
            process.terminate()


async def ask(port: int, path: str, body: Json | None = None, leave: bool = False) -> tuple[int, list[Json]]:
    """The status, and the reply or its chunks. HTTP/1.0 has no framing, which keeps the client's work small."""
    content = b"" if body is None else json.dumps(body).encode()
    head = (
        f"{'POST' if body else 'GET'} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    )
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(head.encode() + content)
    status = int((await reader.readuntil(b"\r\n\r\n")).split()[1])
    reply = await reader.readline() if leave else await reader.read()
    writer.close()
    lines = (line.removeprefix(b"data: ") for line in reply.splitlines())
    return status, [json.loads(line) for line in lines if line.startswith(b"{")]


async def ask_all(port: int, bodies: Sequence[Json]) -> list[tuple[int, list[Json]]]:
    clients = asyncio.Semaphore(CLIENTS)

    async def one(body: Json) -> tuple[int, list[Json]]:
        async with clients:
            return await ask(port, "/v1/completions", body, leave=body.get("user") == "leaves")

    return await asyncio.gather(*map(one, bodies))


def requests(count: int, vocabulary: int, longest_prompt: int, longest_answer: int, seed: int) -> list[Json]:
    draw = random.Random(seed)
    return [
        {
            "prompt": draw.choices(range(vocabulary), k=draw.randint(16, longest_prompt)),
            "max_tokens": draw.randint(16, longest_answer),
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        for _ in range(count)
    ]


def directly(model: Model, bodies: Sequence[Json]) -> float:
    """The seconds that the engine takes for them, with as many in flight as there are clients."""
    start, waiting, running = time.perf_counter(), list(reversed(bodies)), 0
    while waiting or running:
        while waiting and running < CLIENTS:
            body, running = waiting.pop(), running + 1
            settings = {name: body[name] for name in ("max_tokens", "temperature", "ignore_eos")}
            model.engine.add(model.prepare(body["prompt"], stream=False, **settings))
        running -= len(model.engine.step())
    return time.perf_counter() - start


class Round(NamedTuple):
    direct: float  # tokens per second
    served: float
    is_whole: bool  # whether every answer had all of its tokens

    @property
    def share(self) -> float:
        return self.served / self.direct


def one_round(port: int, model: Model, seed: int) -> Round:
    """Each seed has new prompts, which keeps the cache of prefixes out of it."""
    bodies = requests(2 * CLIENTS, model.vocabulary, 512, 256, seed)
    start = time.perf_counter()
    replies = asyncio.run(ask_all(port, bodies))
    served, direct = time.perf_counter() - start, directly(model, bodies)
    tokens = sum(chunks[-1]["usage"]["completion_tokens"] for _, chunks in replies)
    return Round(tokens / direct, tokens / served, tokens == sum(body["max_tokens"] for body in bodies))


def throughput(name: str) -> tuple[Finding, bool]:
    pages = 2 * CLIENTS * (512 + 256) // 16
    with serving(name, "--pages", str(pages)) as (port, _):
        model = kc.from_pretrained(name)
        model.engine.warm_up(pages)
        gc.freeze()  # or a collection would walk through all of transformers, while no client reads or asks
        _, *rounds = (one_round(port, model, seed) for seed in range(1 + ROUNDS))  # the first warms both up
    rounds.sort(key=lambda each: each.share)
    median, spread = rounds[ROUNDS // 2], f"{rounds[0].share:.0%} to {rounds[-1].share:.0%}"
    columns = ["engine, tokens/s", "server, tokens/s", "share", f"in {ROUNDS} rounds"]
    row: list[str | float] = [median.direct, median.served, f"{median.share:.0%}", spread]
    found = Finding(f"{name}: {2 * CLIENTS} streams from {CLIENTS} clients", columns, [row])
    return found, all(each.is_whole for each in rounds)


def memory(pid: int) -> tuple[int, int]:
    """The MB in use on the host, by the server and its engine together, and on the GPU."""
    pids = pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text("ascii").split()
    reports = (Path(f"/proc/{each}/status").read_text("ascii") for each in pids)
    resident = sum(int(report.partition("VmRSS:")[2].split()[0]) for report in reports)
    free, total = torch.cuda.mem_get_info()
    return resident // 1000, (total - free) // 10**6


def faults(name: str) -> tuple[Finding, bool]:
    used = []
    with serving(name, "--precision", "fp32", "--pages", "512") as (port, pid):
        model = kc.from_pretrained(name, "fp32")
        bodies, replies = requests(5000, model.vocabulary, 48, 256, seed=0), []
        for body in bodies[::20]:
            body |= {"user": "leaves", "max_tokens": 500}
        malformed: list[dict[str, object]] = [{"prompt": [-1]}, {"tools": [{}]}, {"n": 0}, {"max_tokens": "many"}]
        for i, body in enumerate(bodies[10::20]):
            body |= malformed[i % 4]
        for first in range(0, len(bodies), 1000):
            replies += asyncio.run(ask_all(port, bodies[first : first + 1000]))
            used.append(memory(pid))
            print(f"{len(replies)} of {len(bodies)} requests", flush=True)
        time.sleep(0.5)  # for the last cancellations to reach the engine
        (health,) = asyncio.run(ask(port, "/health"))[1]

    sound = [(body, chunks) for i, (body, (_, chunks)) in enumerate(zip(bodies, replies)) if i % 10]
    answered = sum(chunks[-1]["usage"]["completion_tokens"] == body["max_tokens"] for body, chunks in sound)
    refused = sum(status == 400 for status, _ in replies[10::20])
    equal = sum(
        "".join(chunk["choices"][0]["text"] for chunk in chunks[:-1])
        == model.complete(body["prompt"], max_tokens=body["max_tokens"], temperature=0, ignore_eos=True).text
        for body, chunks in random.Random(0).sample(sound, COMPARED)
    )
    lost = health["pages"] - health["free_pages"]
    on_host, on_gpu = (", ".join(str(now - first) for now in later) for first, *later in zip(*used))
    rows = [
        ["sound requests answered in full", f"{answered} of {len(sound)}"],
        ["malformed requests refused", f"{refused} of 250"],
        ["answers equal to the same prompt run alone", f"{equal} of {COMPARED}"],
        ["preemptions", health["preemptions"]],
        ["pages lost", lost],
        ["MB of host memory gained since request 1,000, at each further 1,000", on_host],
        ["the same for GPU memory", on_gpu],
    ]
    found = Finding(f"{name}, fp32: {len(bodies)} requests, 250 of them cancelled", ["what", "result"], rows)
    return found, (answered, refused, equal, lost) == (len(sound), 250, COMPARED, 0) and health["preemptions"] > 0


TRIALS = {"throughput": throughput, "faults": faults}


def main(flags: argparse.Namespace) -> int:
    result, file = RecipeResult(), measurements.new_file("server", flags.out)
    for trial in flags.trials:
        found, passed = TRIALS[trial](flags.model)
        display.show_finding(display.make_console(), found)
        result.findings.append(found)
        if not passed:
            result.errors.append(f"the trial {trial} failed")
            print(result.errors[-1])
        measurements.save("server", result, default_device(), file)
    return 1 if result.errors else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub name or a folder")
    parser.add_argument("--trials", nargs="+", choices=list(TRIALS), default=list(TRIALS))
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for server.json")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this much work needs a GPU")
    sys.exit(main(flags))
