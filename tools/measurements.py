"""The measurements that belong to no recipe. Each is a results file with one entry, under its own name."""

import hashlib
from pathlib import Path

from kernel_cookbook.bench import record
from kernel_cookbook.bench.results import RecipeResult
from kernel_cookbook.book import find_recipe

import torch

# The layers that each one measures. A change to them, or to a recipe that they call, outdates its figures.
LAYERS = {
    "sweep": ["ops"],
    "serving": ["ops", "models"],
    "server": ["ops", "models", "serve"],
    "host_cost": ["ops", "kernel"],
}


def source_hash(name: str) -> str:
    files = [file for layer in LAYERS[name] for file in sorted(record.PACKAGE.glob(f"{layer}/*.py"))]
    if "models" in LAYERS[name]:  # the table of families names these, so no import shows them
        files += [find_recipe(step) for step in ("llama_decode", "megakernel")]
    return hashlib.sha256("".join(map(record.source_hash, files)).encode()).hexdigest()[:16]


def new_file(name: str, folder: Path) -> Path:
    file = folder / f"{name}.json"
    if earlier := record.set_aside(file):
        print(f"The earlier figures are now in {earlier}.")
    return file


def save(name: str, result: RecipeResult, device: torch.device, file: Path) -> None:
    entry = record.make_entry(Path(__file__), result, device, full=True)
    record.write_results(file, {name: entry | {"title": name, "source_hash": source_hash(name)}})
