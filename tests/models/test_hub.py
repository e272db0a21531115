"""Hub names, against a stand-in for the hub that the test serves itself."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

from kernel_cookbook.loader import RECIPES

import pytest
from models.tiny import write_checkpoint

pytestmark = pytest.mark.recipe("08")

# The hub's client reads its address and its cache folder when it is imported, so it gets a process of its own.
CLIENT = """
import json, sys
import huggingface_hub.constants, kernel_cookbook
from kernel_cookbook.models import gpt2
from kernel_cookbook.models.checkpoint import Checkpoint

def attempt(name):
    try:
        return f"{len(gpt2.read_weights(Checkpoint(name)).blocks)} blocks"
    except (OSError, ValueError) as error:
        return f"{type(error).__name__}: {error}"

online = [attempt(name) for name in sys.argv[1:]]
huggingface_hub.constants.HF_HUB_OFFLINE = True
print(json.dumps([online, [attempt(name) for name in sys.argv[1:]]]))
"""


@pytest.fixture
def hub(tmp_path):
    """Serves test/tiny. It drops the connection for test/dropped, and knows no other model."""
    folder, requests = write_checkpoint(tmp_path / "served"), []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            if self.path.startswith("/test/dropped/"):
                return b""
            known, path = self.path.startswith("/test/tiny/"), folder / self.path.rpartition("/")[2]
            content = path.read_bytes() if known and path.is_file() else b""
            self.send_response(200 if content else 404)
            if not content:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", len(content))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def load(*names):
            environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
            environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
            environment |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
            command = [sys.executable, "-c", CLIENT, *names]
            return json.loads(subprocess.check_output(command, cwd=RECIPES, env=environment, timeout=120))

        yield load, requests
        server.shutdown()


def test_download_cache_and_failures(hub):
    load, requests = hub
    (found, unknown, dropped), (cached, *uncached) = load("test/tiny", "test/unknown", "test/dropped")
    assert found == "2 blocks"
    assert unknown.startswith("ValueError: 'test/unknown' is neither a folder nor a model")
    assert dropped.startswith("HubUnreachable") and "connect to the network" in dropped
    assert sum("dropped" in path for path in requests) == 1, "a failure must not be retried"
    assert cached == "2 blocks"
    assert all(message.startswith("HubUnreachable") and "\n" not in message for message in uncached)
