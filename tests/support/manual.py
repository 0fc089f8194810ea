"""Reads examples and tables out of docs/, for tests that hold the product to them."""

import re

from tools import host

DOCS = host.CHECKOUT / "docs"


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (DOCS / page).read_text())


def block(page, language, word):
    """The one block of the page that has the word."""
    [found] = [text for text in blocks(page, language) if word in text]
    return found


def documented_metrics():
    """Each metric's labels, by its name."""
    text = (DOCS / "reference/metrics.md").read_text()
    rows = re.findall(r"(?m)^\| `(fleetprof_\w+)` \| \w+ \|(.*?)\|", text)
    return {name: set(re.findall(r"\w+", labels)) for name, labels in rows}
