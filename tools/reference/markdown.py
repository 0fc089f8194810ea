"""The few forms of Markdown that the reference uses."""

import json
import re
from collections.abc import Iterable, Sequence


def code(value: object) -> str:
    return f"`{value if isinstance(value, str) and value else json.dumps(value)}`"


def text(words: str) -> str:
    """On one line, and with nothing outside backticks that would be taken for markup."""
    parts = re.split(r"(`.*?`)", " ".join(words.split()))
    return "".join(p if p.startswith("`") else re.sub(r"([*<])", r"\\\1", p) for p in parts)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Raises ValueError for a row whose last cell, its meaning, is empty."""
    lines = [f"| {' | '.join(head)} |", "|---" * len(head) + "|"]
    for row in rows:
        if not row[-1]:
            raise ValueError(f"{row[0]} needs a description where it is declared")
        cells = (text(cell).replace("|", r"\|") for cell in row)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)
