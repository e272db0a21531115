"""Records what a real GPU computes for each instruction form, so that tests can hold the simulator to it.

    python tools/record_instructions.py        needs compute capability 9.0, such as an H100

A kernel and the simulator can share one misreading of the PTX manual; only the hardware settles it. The probes
are in tests/simulator/. After adding or changing one, run this again and commit recording.json.
"""

import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    if sys.argv[1:]:
        sys.exit(__doc__)
    sys.path[:0] = [str(ROOT / "recipes"), str(ROOT / "tests")]
    recording = importlib.import_module("simulator.recording")
    if not recording.can_record():
        sys.exit("Recording needs a GPU of compute capability 9.0, such as an H100.")
    recording.record(recording.PATH)
    print(f"Recorded {len(recording.PROBES)} probes in {recording.PATH}")


if __name__ == "__main__":
    main()
