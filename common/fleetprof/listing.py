"""Lists of names in a sentence of bounded length."""

from collections.abc import Iterable


def some(names: Iterable[str], limit: int = 3, separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    names = list(names)
    shown = separator.join(names[:limit])
    return f"{shown} and {len(names) - limit:,} more" if len(names) > limit else shown
