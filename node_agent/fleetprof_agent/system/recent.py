"""A dictionary's bound: it forgets what was set longest ago."""

from typing import TypeVar

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def remember(recent: dict[_Key, _Value], key: _Key, value: _Value, limit: int = 4096) -> None:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > limit:
        del recent[next(iter(recent))]
