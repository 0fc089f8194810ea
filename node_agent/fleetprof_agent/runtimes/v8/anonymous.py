"""Names a function that V8 has no name for, by the source just before it.

V8 infers `Module._load` from an assignment, but not where it has compiled the function eagerly, as
it has Node's own. A callback is called after the function that it is passed to.
"""

import re

CONTEXT_CHARACTERS = 160

# A function's own source starts at its parameters, or at an arrow function's `async`.
_KEYWORDS = re.compile(r"(?:\basync\s*)?(?:\bfunction\s*\*?\s*)?$")
_ASSIGNED = re.compile(r"(?:^|[\s;{}(,])([\w$]+(?:\.[\w$]+|\[(['\"])[^'\"\n]*\2\])+)\s*=\s*$")
_KEY = re.compile(r"\[['\"](.*?)['\"]\]")
_PASSED = re.compile(r"(?<![\w$])([\w$]+)\((?:[^(){};]*,)?\s*$")
_NOT_CALLS = frozenset({"await", "function", "if", "return", "typeof", "void", "while", "yield"})


def name_by_context(before: str, module: str) -> str:
    """`before` is the source that leads up to the function."""
    before = _KEYWORDS.sub("", before, count=1)
    if assigned := _ASSIGNED.search(before):
        return _KEY.sub(r".\1", assigned[1]).replace(".prototype.", ".").removeprefix("this.")
    if (passed := _PASSED.search(before)) and passed[1] not in _NOT_CALLS:
        return f"<callback of {passed[1]} in {module}>"
    return f"<anonymous {module}>"
