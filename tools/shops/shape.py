"""What the carts do, in every language.

`serve` calls `layers`, which recurses and calls `checkout`. That reaches `price`, where the time
goes, in three ways. On the way through `ship`, native code calls back. Most of the functions are so
small that a JIT inlines them. A comment `at CALLER` or `at CALLER CALLEE` marks each call's line.
"""

import itertools
import re
from collections import Counter

from fleetprof.profiles.model import Frame, Stack
from tools.shops.builds import Build
from tools.shops.commands import CARTS, cart_source
from tools.shops.quality import Counts

SHARES = {"tax": 0.6, "discount": 0.3, "ship": 0.1}
_WAYS = (("tax", "price"), ("discount", "price"), ("ship", "weigh", "price"))
_FUNCTIONS = {"serve", "layers", "checkout", "rest", *itertools.chain(*_WAYS)}
_CLASS = {"java": r"shop\.Cart\.", "node": r"(?:Cart\.)?", "ruby": "Shop::Cart#"}
_CLASS["php"] = r"Shop\\Cart::"


class Shape:
    def __init__(self, build: Build, is_edited: bool = False, depth: int = 20) -> None:
        self._build, self._name = build, re.compile(rf"{_CLASS[build.language]}(\w+)")
        checkout = ("serve", *["layers"] * depth, "checkout")
        self._paths = [("serve", "rest"), *((*checkout, *way) for way in _WAYS)]
        self._lines = {
            tuple(marked[1].split()): number
            for number, line in enumerate(cart_source(build, is_edited).splitlines(), 1)
            if (marked := re.search(r" (?://|#) at ([a-z ]+)$", line))
        }

    def function_of(self, frame: Frame) -> str | None:
        named = self._name.fullmatch(frame.name) if frame.kind == self._build.kind else None
        return named[1] if named and named[1] in _FUNCTIONS else None

    def path(self, stack: Stack) -> tuple[str, ...]:
        """The cart's functions, outermost first."""
        return tuple(filter(None, map(self.function_of, reversed(stack.frames))))

    def is_served(self, stack: Stack) -> bool:
        """It is in the cart's functions, and its warm-up is over."""
        is_warming = any(re.search("warm_?up$", f.name, re.IGNORECASE) for f in stack.frames)
        return bool(self.path(stack)) and not is_warming

    def is_priced(self, stack: Stack) -> bool:
        return self.is_served(stack) and self.path(stack)[-1] == "price"

    def has_wrong_callers(self, stack: Stack) -> bool:
        path = self.path(stack)
        return not any(whole[: len(path)] == path for whole in self._paths)

    def has_wrong_places(self, stack: Stack) -> bool:
        """By the file of each function, and the line of each call and of the loop in `price`."""
        frames = [frame for frame in reversed(stack.frames) if self.function_of(frame)]
        path = self.path(stack)
        for frame, caller, callee in zip(frames, path, (*path[1:], None), strict=True):
            line = self._lines.get((caller, callee or "")) or self._lines.get((caller,))
            is_known = callee or caller in ("price", "rest")
            is_in_file = frame.file.rpartition("/")[2] == CARTS[self._build.language]
            if not is_in_file or (is_known and frame.line != line):
                return True
        return False

    def between(self, stack: Stack, caller: str, callee: str) -> tuple[Frame, ...]:
        functions = [self.function_of(frame) for frame in stack.frames]
        return stack.frames[functions.index(callee) + 1 : functions.index(caller)]

    def shares(self, counts: Counts) -> dict[str, float]:
        """Of the samples in `price`, however they got there."""
        ways = Counter[str]()
        for stack, count in counts.items():
            if self.is_priced(stack):
                ways[next((way for way in SHARES if way in self.path(stack)), "")] += count
        return {way: ways[way] / max(ways.total(), 1) for way in SHARES}
