"""What a recipe needs to describe its rungs, have them verified and timed, and print the table."""

from .ladder import Case, Ladder, Peer, Recipe, Rung, Session, Study, Unsupported, Work
from .results import Finding, Row, Table
from .runner import main
from .verify import Mismatch, Verdict, close_to, compare, equal_to

__all__ = [
    "Case",
    "Finding",
    "Ladder",
    "Mismatch",
    "Peer",
    "Recipe",
    "Row",
    "Rung",
    "Session",
    "Study",
    "Table",
    "Unsupported",
    "Verdict",
    "Work",
    "close_to",
    "compare",
    "equal_to",
    "main",
]
