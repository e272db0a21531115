"""The format of recording.json: for each probe, its digest and what the GPU computed."""

import base64
import hashlib
import json
from pathlib import Path

import torch
from simulator import hopper_probes, probes

PATH = Path(__file__).with_name("recording.json")
VERSION = 1
PROBES = [*probes.PROBES, *hopper_probes.PROBES]
LARGEST_STORED = 1024  # bytes; of a larger result only the hash is kept


def encode(result):
    data = result.tobytes()
    return base64.b64encode(data if len(data) <= LARGEST_STORED else hashlib.sha256(data).digest()).decode()


def can_record():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def record(path):
    device = torch.device("cuda")
    results = {probe.name: f"{probe.digest()} {encode(probe.run(device))}" for probe in PROBES}
    recording = {"version": VERSION, "gpu": torch.cuda.get_device_name(device), "probes": results}
    path.write_text(json.dumps(recording, indent=0) + "\n")
