"""Percentages and durations, as they are written in a policy and in status.

The patterns are shared with the CRD's CEL rules, so they keep to what RE2 and Python read alike.
"""

import math
import re
from decimal import Decimal
from functools import lru_cache

PERCENT_PATTERN = r"[0-9]{1,9}([.][0-9]{1,12})?%"
DURATION_PATTERN = r"([0-9]{1,9}([.][0-9]{1,3})?(us|ms|s|m|h)){1,4}"

_UNIT_S = {
    "us": Decimal("1e-6"),
    "ms": Decimal("0.001"),
    "s": Decimal(1),
    "m": Decimal(60),
    "h": Decimal(3600),
}
_REMEMBERED = 256
"""A spec's budgets and interval are read for every verdict on every node."""


@lru_cache(maxsize=_REMEMBERED)
def parse_percent(text: str) -> float:
    """Return the share that a percentage stands for: 0.01 for "1%"."""
    if not re.fullmatch(PERCENT_PATTERN, text):
        raise ValueError(f"{text!r} is not a percentage with its sign, such as 1% or 0.25%")
    return float(Decimal(text[:-1]) / 100)


def share_in(percent: str | None) -> float | None:
    """For a figure in a stored status, which may be absent, and which anyone may have written."""
    try:
        return None if percent is None else parse_percent(percent)
    except ValueError:
        return None


def format_percent(share: float) -> str:
    """Write a share to three significant digits. Only none is "0%", and only all is "100%"."""
    if not math.isfinite(share) or share < 0:
        raise ValueError(f"{share} is not a share")
    if share == 0:
        return "0%"
    percent = Decimal(f"{max(share * 100, 1e-10):.3g}")
    if share < 1 and percent >= 100:
        percent = Decimal("99.9")
    return f"{percent:f}%"


@lru_cache(maxsize=_REMEMBERED)
def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "10s" or "1h30m"."""
    if not re.fullmatch(DURATION_PATTERN, text):
        raise ValueError(
            f"{text!r} is not a duration with its unit (ms, s, m or h), such as 10s or 1h30m"
        )
    parts = re.findall(r"([0-9.]+)([a-z]+)", text)
    return float(sum(Decimal(number) * _UNIT_S[unit] for number, unit in parts))
