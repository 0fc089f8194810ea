"""What a fetch asks for, from the words of the command line."""

import contextlib
import time
from dataclasses import dataclass
from datetime import datetime, timedelta
from datetime import time as time_of_day

from fleetprof.api.name_checks import FILTERS
from fleetprof.api.names import CONTAINER_NAME, OBJECT_NAME
from fleetprof.api.profile_request import MAX_AGE_MS, MAX_NODES, RequestSpec, parse_request_spec
from fleetprof.api.units import parse_duration
from fleetprof.api.values import Text, show
from fleetprof.errors import BadInputError
from fleetprof.profiles.coverage import some_names
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_client.reporters.wording import timestamp

DEFAULT_SINCE = "5m"
KINDS = {
    word: kind
    for kind, short in (
        ("Deployment", "deploy"),
        ("StatefulSet", "sts"),
        ("DaemonSet", "ds"),
        ("ReplicaSet", "rs"),
        ("Job", "job"),
        ("CronJob", "cj"),
        ("Pod", "po"),
    )
    for word in (short, kind.lower(), f"{kind.lower()}s")
}
"""By each word that kubectl takes for one."""
_WORD = Text("[!-~]+", 317, "must be from 1 to 317 characters of ASCII, without spaces")


@dataclass(frozen=True)
class Span:
    """In seconds since the Unix epoch, by this machine's clock."""

    start_s: float
    end_s: float | None = None
    """None for the moment of asking."""

    def __str__(self) -> str:
        start, end = (timestamp(int((s or 0) * 1e9)) for s in (self.start_s, self.end_s))
        return f"since {start}" if self.end_s is None else f"from {start} to {end}"


@dataclass(frozen=True)
class Query:
    policy: str
    """NAME, or NAMESPACE/NAME for a PodProfilingPolicy."""
    kind: ProfileKind
    span: Span
    namespace: str | None = None
    workload: str | None = None
    revision: str | None = None
    pod: str | None = None
    container: str | None = None
    nodes: tuple[str, ...] = ()
    timestamps: bool = False
    tells_pauses: bool = True
    """Off for a capture, whose span starts a moment before its policy does."""

    def __post_init__(self) -> None:
        if len(self.nodes) > MAX_NODES:
            raise BadInputError(f"--node may be given at most {MAX_NODES:,} times")
        for flag, rule, value in (
            ("--workload", _WORD, self.workload),
            ("--revision", _WORD, self.revision),
            ("--pod", OBJECT_NAME, self.pod),
            ("--container", CONTAINER_NAME, self.container),
            *(("--node", OBJECT_NAME, node) for node in self.nodes),
        ):
            if value is not None:
                checked(flag, rule, value)

    @property
    def filters(self) -> dict[str, str]:
        return {name: value for name in FILTERS if (value := getattr(self, name))}

    @property
    def narrowed(self) -> tuple[str, ...]:
        nodes = {"node": some_names(self.nodes)} if self.nodes else {}
        return tuple(f"{name} {value}" for name, value in (self.filters | nodes).items())

    def spec(self, requester: str, secret_hash: str) -> RequestSpec:
        """Its ages count back from now, so it is to be sent at once."""
        now_s = time.time()
        to_age_ms = max(int((now_s - (self.span.end_s or now_s)) * 1000), 0)
        from_age_ms = max(int((now_s - self.span.start_s) * 1000), to_age_ms + 1)
        return parse_request_spec(
            {
                "requester": requester,
                "secretHash": secret_hash,
                "policy": self.policy,
                "profile": self.kind.value,
                "fromAgeMs": min(from_age_ms, MAX_AGE_MS),
                "toAgeMs": min(to_age_ms, MAX_AGE_MS - 1),
                "nodes": list(self.nodes),
                "timestamps": self.timestamps,
                **self.filters,
            }
        )


def checked(what: str, rule: Text, value: str) -> str:
    try:
        return rule.check(value)
    except ValueError as error:
        raise BadInputError(f"{what} {show(value)} {error}") from None


def kind_of(word: str) -> str | None:
    """Takes `deploy`, `Deployment` and `deployment.apps` alike."""
    return KINDS.get(word.lower().partition(".")[0])


def workload_filter(argument: str) -> str:
    """NAME or KIND/NAME, with the kind as samples carry it. Any controller's kind will do."""
    word, slash, name = argument.rpartition("/")
    if kind_of(word) == "Pod":
        raise BadInputError(f"--workload {show(argument)} names a pod: write --pod {name}")
    if not name or "/" in word or (slash and not word):
        raise BadInputError(f"--workload {show(argument)} must be NAME, or as in deploy/NAME")
    return f"{kind_of(word) or word}{slash}{name}"


def span_of(since: str | None, start: str | None, end: str | None, now_s: float) -> Span:
    if since is not None and (start, end) != (None, None):
        raise BadInputError("--since ends now: give either it, or --from and --to")
    if start is None and end is not None:
        raise BadInputError("--to needs --from")
    if start is None:
        try:
            length_s = parse_duration(DEFAULT_SINCE if since is None else since)
        except ValueError as error:
            raise BadInputError(f"--since: {error}") from None
        if not length_s:
            raise BadInputError("--since must be longer than zero")
        span = Span(now_s - length_s)
    else:
        start_s = _moment_s("--from", start, now_s)
        if start_s >= now_s:
            raise BadInputError(f"--from {show(start)} is in the future. {_ZONES}")
        end_s = None if end is None else _moment_s("--to", end, now_s, start_s)
        if end_s is not None and end_s <= start_s:
            raise BadInputError("--to must be later than --from")
        span = Span(start_s, None if end_s is None or end_s >= now_s else end_s)
    if (now_s - span.start_s) * 1000 > MAX_AGE_MS + 1:
        days = MAX_AGE_MS // 86_400_000
        raise BadInputError(f"a fetch reaches back at most {days} days, and a node keeps 24 hours")
    return span


_ZONES = "A time without a zone is local; for UTC, end it in Z"


def _moment_s(flag: str, text: str, now_s: float, after_s: float | None = None) -> float:
    """A time of day is the first such after `after_s`, or else the last before now."""
    if text == "now":
        return now_s
    with contextlib.suppress(ValueError):
        return now_s - parse_duration(text.removeprefix("-"))
    with contextlib.suppress(ValueError, OverflowError, OSError):
        if ":" not in text[:3]:
            return datetime.fromisoformat(text).timestamp()
        clock = time_of_day.fromisoformat(text if text[2:3] == ":" else f"0{text}")
        day = datetime.fromtimestamp(now_s if after_s is None else after_s, clock.tzinfo).date()
        moment = datetime.combine(day, clock)
        if after_s is None and moment.timestamp() > now_s:
            moment -= timedelta(days=1)
        elif after_s is not None and moment.timestamp() <= after_s:
            later = moment + timedelta(days=1)
            moment = (
                later
                if later.date() <= datetime.fromtimestamp(now_s, clock.tzinfo).date()
                else moment
            )
        return moment.timestamp()
    raise BadInputError(
        f"{flag} {show(text)} is not a time. Write 2026-01-05T10:00:00Z, 10:00, or 15m for so "
        f"long ago. {_ZONES}"
    )
