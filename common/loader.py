"""Imports recipes by name. Their names start with digits, so the import statement cannot."""

import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from .terminal import did_you_mean

_PACKAGE = Path(__file__).resolve().parent
RECIPES = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


def recipe_paths() -> list[Path]:
    return sorted(RECIPES.glob("[0-9][0-9]_*.py"))


def find_recipe(name: str) -> Path:
    """Takes "1", "01", "flash_attention", "01_flash_attention" or the file's path."""
    stem = Path(name).stem
    for path in recipe_paths():
        number, _, topic = path.stem.partition("_")
        if stem in (path.stem, topic) or stem.zfill(2) == number:
            return path
    stems = [path.stem for path in recipe_paths()]
    raise ValueError(f"there is no recipe {name!r}{did_you_mean(stem, stems)}: choose from {', '.join(stems)}")


def title_of(path: Path) -> str:
    """The first line of a recipe's docstring, after its number. Reading it needs no import."""
    return path.read_text("utf-8").partition("\n")[0].strip('"').partition(" ")[2]


def find_recipes(names: str) -> list[Path]:
    """Takes names separated by commas or spaces; no name means all."""
    return list(dict.fromkeys(map(find_recipe, names.replace(",", " ").split()))) or recipe_paths()


@functools.cache
def load_recipe(name: str) -> ModuleType:
    path = find_recipe(name)
    module_name = f"{__package__}.recipes.{path.stem}"
    if module_name in sys.modules:
        return sys.modules[module_name]
    spec = importlib.util.spec_from_file_location(module_name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[module_name]
        raise
    return module
