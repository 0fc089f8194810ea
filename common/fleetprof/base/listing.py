"""Lists of names in a sentence of bounded length."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def some(
    items: Iterable[T], limit: int = 3, separator: str = ", ", show: Callable[[T], str] = str
) -> str:
    """The first few, and how many more there are. Only those few go through `show`."""
    items = list(items)
    shown = separator.join(map(show, items[:limit]))
    return f"{shown} and {len(items) - limit:,} more" if len(items) > limit else shown
