"""The values of a config.json, each checked as it is read."""

import reprlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

LARGEST_SIZE = 2**31 - 1  # the kernels count in int
LARGEST_FLOAT = sys.float_info.max  # JSON's integers have no limit


@dataclass(frozen=True)
class Settings:
    """An object of config.json. null stands for the default."""

    values: dict[str, Any]
    checkpoint: str
    path: str = ""

    def get(self, key: str, default: Any, valid: Callable[[Any], bool], wanted: str) -> Any:
        value = self.values.get(key)
        value = default if value is None else value
        if not valid(value):
            where = f"{self.checkpoint!r}: {self.path}{key} in config.json"
            raise ValueError(f"{where} is {reprlib.repr(value)}, and must be {wanted}")
        return value

    def size(self, key: str, default: int) -> int:
        wanted = f"a positive integer up to {LARGEST_SIZE}"
        return self.get(key, default, lambda n: type(n) is int and 0 < n <= LARGEST_SIZE, wanted)

    def positive(self, key: str, default: float | None, below: float = LARGEST_FLOAT) -> float:
        wanted = f"a positive number below {below:.2g}"
        return float(self.get(key, default, lambda x: type(x) in (int, float) and 0 < x < below, wanted))

    def flag(self, key: str, default: bool) -> bool:
        return self.get(key, default, lambda value: isinstance(value, bool), "true or false")

    def choice(self, key: str, default: str | None, choices: tuple[str, ...]) -> str:
        return self.get(key, default, choices.__contains__, f"one of {', '.join(map(repr, choices))}")

    def section(self, key: str) -> "Settings":
        values = self.get(key, {}, lambda value: isinstance(value, dict), "an object")
        return Settings(values, self.checkpoint, f"{self.path}{key}.")
