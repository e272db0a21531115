"""The real server, in a process of its own, driven by the official client."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import kernel_cookbook as kc
from kernel_cookbook.book import RECIPES

import pytest
from models.tiny import write_checkpoint

openai = pytest.importorskip("openai")
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}{% endfor %}:"
GREEDY = {"max_tokens": 3, "temperature": 0}


def test_the_server_answers_as_the_model_does_and_finishes_after_sigterm(tmp_path, device):
    folder = write_checkpoint(tmp_path)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    command = [
        sys.executable,
        RECIPES / "kernel_cookbook.py",
        "serve",
        folder,
        "--port",
        "0",
        "--precision",
        "fp32",
    ]
    command += ["--api-key", "secret", "--pages", "8", *["--simulate"] * (device.type == "cpu")]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True
    )
    try:
        model = kc.from_pretrained(folder, "fp32", device=device)
        url = next(line for line in process.stdout if line.startswith("Serving")).split()[-1]
        client = openai.OpenAI(base_url=url, api_key="secret", max_retries=0)
        name = client.models.list().data[0].id
        prompts = ["private words", "b", "cde"]
        with socket.create_connection((client.base_url.host, client.base_url.port), timeout=20) as endless:
            endless.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\nCookie: " + b"x" * 17_000)
            assert endless.recv(12) == b"HTTP/1.1 400"

        def complete(prompt):
            return client.completions.create(model=name, prompt=prompt, logprobs=2, **GREEDY).choices[0]

        for choice, expected in zip(
            ThreadPoolExecutor().map(complete, prompts), model.complete(prompts, logprobs=2, **GREEDY)
        ):
            assert (choice.text, choice.finish_reason) == (expected.text, expected.finish_reason)
            assert choice.logprobs.token_logprobs == pytest.approx(
                [x.logprob for x in expected.logprobs], abs=1e-4
            )

        messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
        drawn = {"max_tokens": 3, "ignore_eos": True}
        options = {"max_tokens": 3, "seed": 5, "n": 2, "extra_body": {"ignore_eos": True}}
        stream = client.chat.completions.create(
            model=name, messages=messages, stream=True, logprobs=True, top_logprobs=2, **options
        )
        os.killpg(process.pid, signal.SIGTERM)  # to both of its processes, as a service manager sends it
        texts, raw = ["", ""], [b"", b""]
        for (choice,) in (chunk.choices for chunk in stream):
            texts[choice.index] += choice.delta.content
            for entry in choice.logprobs.content if choice.logprobs else []:
                raw[choice.index] += bytes(entry.bytes)
                assert len(entry.top_logprobs) == 2
        assert texts == model.chat([messages] * 2, seed=[5, 6], **drawn)
        assert texts == [each.decode(errors="replace") for each in raw]
        assert process.wait(60) == 0
        assert "private" not in process.stdout.read()
    finally:
        process.kill()
