"""Times the engine under load, beside vLLM and llama.cpp where they are installed, on random weights.

Each contender runs in a process of its own, alone on the GPU. The figures go to serving.json.
"""

import argparse
import importlib.util
import itertools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from kernel_cookbook.bench import Finding, display
from kernel_cookbook.bench.results import RecipeResult
from kernel_cookbook.system.cards import default_device
from kernel_cookbook.system.failures import explained
from kernel_cookbook.system.terminal import Parser

import measurements
from serving_workloads import SHAPES

SCRIPTS = {"ours": "serving_ours.py", "vLLM": "serving_vllm.py", "llama.cpp": "serving_llama_cpp.py"}
PRECISIONS = ["bf16", "int4"]


def why_not(contender: str) -> str | None:
    modules = {"ours": [], "vLLM": ["vllm"], "llama.cpp": ["gguf"]}[contender]
    programs = ["llama-bench", "llama-batched-bench", "llama-quantize"] * (contender == "llama.cpp")
    missing = [f"the package {name}" for name in modules if not importlib.util.find_spec(name)]
    missing += [f"{name} on the PATH" for name in programs if not shutil.which(name)]
    return f"it needs {', '.join(missing)}" if missing else None


def measure(contender: str, shape: str, precision: str, log: Path) -> dict[str, Any]:
    """A contender that fails keeps the figures that it had."""
    with tempfile.TemporaryDirectory() as folder, log.open("a", encoding="utf-8") as output:
        file = Path(folder) / "figures.json"
        command = [sys.executable, str(Path(__file__).with_name(SCRIPTS[contender])), shape, precision, str(file)]
        status = subprocess.run(command, stdout=output, stderr=subprocess.STDOUT, check=False).returncode
        figures = json.loads(file.read_text("utf-8")) if file.exists() else {}
    return figures | ({"error": f"it ended with status {status}: see {log}"} if status else {})


def table(title: str, results: dict[str, dict[str, Any]]) -> Finding:
    """The last column compares ours with the fastest peer, in the rows that are rates of tokens."""
    rows: list[list[str | float]] = []
    for name in dict.fromkeys(name for figures in results.values() for name in figures if name != "error"):
        peers = [figures[name] for who, figures in results.items() if who != "ours" and name in figures]
        ours = results.get("ours", {}).get(name)
        is_rate = name != "version" and "load" not in name
        lead = f"{ours / max(peers):.2f}x" if is_rate and ours and peers else ""
        rows.append([name, *(figures.get(name, "") for figures in results.values()), lead])
    return Finding(title, ["work", *results, "ratio"], rows)


def main(flags: argparse.Namespace) -> int:
    if (device := default_device()).type != "cuda":
        raise ValueError("this compares speeds, so it needs a GPU")
    console, result = display.make_console(), RecipeResult()
    for contender in filter(why_not, flags.contenders):
        console.print(f"{contender} is left out: {why_not(contender)}.", soft_wrap=True)
    flags.out.mkdir(parents=True, exist_ok=True)
    file = measurements.new_file("serving", flags.out)
    for shape, precision in itertools.product(flags.shapes, flags.precisions):
        title, done = f"{shape}, {precision}", result.findings
        results: dict[str, dict[str, Any]] = {}
        for contender in (name for name in flags.contenders if not why_not(name)):
            console.print(f"{title}: {contender}", style="dim")
            results[contender] = measure(contender, shape, precision, flags.out / "serving.log")
            if error := results[contender].get("error"):
                console.print(f"{contender} failed: {error}", style="red", soft_wrap=True)
                result.errors.append(f"{title}, {contender}: {error}")
            result.findings = [*done, table(title, results)]
            measurements.save("serving", result, device, file)
        display.show_finding(console, table(title, results))
    console.print(f"Tokens per second, unless a row names a unit. All figures: {file}.", soft_wrap=True)
    return 1 if result.errors else 0


if __name__ == "__main__":
    parser = Parser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--contenders", nargs="+", choices=list(SCRIPTS), default=list(SCRIPTS))
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for serving.json and serving.log")
    sys.exit(explained(lambda: main(parser.parse_args())))
