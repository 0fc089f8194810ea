"""The operator's flags for the caps on tenants' policies."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from fleetprof.api.caps import MAX_TENANT_POLICIES, Caps
from fleetprof.api.policy import MAX_FREQUENCY_HZ, MAX_STACK_DEPTH, MAX_STACKS, PROFILE_KINDS
from fleetprof.api.values import Duration, OneOf, Percentage, ValueType, WholeNumber, show
from fleetprof.errors import BadInputError

_PERCENT = Percentage(zero_allowed=False)
# For each field of Caps: its flag, a name for its value, what checks one, and the help.
_FLAGS: dict[str, tuple[str, str, ValueType, str]] = {
    "rates_hz": (
        "--tenant-rates",
        "HZ,...",
        WholeNumber(1, MAX_FREQUENCY_HZ, 19),
        "A tenant's rate rounds down to one of these. Each is a timer that taxes the whole node.",
    ),
    "max_depth": (
        "--tenant-max-depth",
        "N",
        WholeNumber(1, MAX_STACK_DEPTH, 128),
        "The cap on a tenant's sampling.stackDepth.",
    ),
    "max_cpu_tax": (
        "--tenant-max-cpu-tax",
        "PERCENT",
        _PERCENT,
        "The cap on a tenant's budget.maxCPUTax.",
    ),
    "max_target_slowdown": (
        "--tenant-max-target-slowdown",
        "PERCENT",
        _PERCENT,
        "The cap on a tenant's budget.maxTargetSlowdown.",
    ),
    "max_policies": (
        "--tenant-max-policies",
        "N",
        WholeNumber(0, MAX_TENANT_POLICIES, 5),
        "How many PodProfilingPolicies of one namespace run, the oldest first.",
    ),
    "profiles": (
        "--tenant-profiles",
        "KIND,...",
        OneOf(PROFILE_KINDS),
        "The kinds of profile that a tenant may take.",
    ),
    "min_interval": (
        "--tenant-min-interval",
        "DURATION",
        Duration("1s", "5m", "5s"),
        "The shortest collection.interval for a tenant.",
    ),
    "max_stacks": (
        "--tenant-max-stacks",
        "N",
        WholeNumber(1, MAX_STACKS, 16384),
        "The cap on a tenant's collection.maxStacks.",
    ),
}


def tenant_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the flags, and gives the command their values as `caps`."""

    @functools.wraps(command)
    def with_caps(**values: Any) -> None:
        caps = Caps(**{field: _read(field, values.pop(f"tenant_{field}")) for field in _FLAGS})
        command(caps=caps, **values)

    decorated: Callable[..., None] = with_caps
    for field, (flag, metavar, _, help) in reversed(_FLAGS.items()):
        default = getattr(Caps, field)
        text = ",".join(map(str, default)) if isinstance(default, tuple) else str(default)
        option = click.option(flag, f"tenant_{field}", metavar=metavar, default=text, help=help)
        decorated = option(decorated)
    return decorated


def _read(field: str, text: str) -> Any:
    flag, _, kind, _ = _FLAGS[field]

    def one(word: str) -> Any:
        try:
            return kind.check(int(word) if re.fullmatch("-?[0-9]{1,18}", word) else word)
        except ValueError as error:
            raise BadInputError(f"{flag}: {show(word)} {error}") from None

    if isinstance(getattr(Caps, field), tuple):
        return tuple(sorted({one(word.strip()) for word in text.split(",")}))
    return one(text)
