"""Makes `import kernel_cookbook` load ../common when a recipe runs as a script from a plain clone."""

import importlib.util
import sys
from pathlib import Path

spec = importlib.util.spec_from_file_location(__name__, Path(__file__).resolve().parents[1] / "common/__init__.py")
sys.modules[__name__] = importlib.util.module_from_spec(spec)
try:
    spec.loader.exec_module(sys.modules[__name__])
except ModuleNotFoundError as missing:
    sys.exit(str(missing))
