"""Following the fleet: a live view, a stream of changes, or a wait for a verdict."""

import contextlib
import itertools
import json
import signal
import time
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

from fleetprof.api.status import format_time
from fleetprof.base.escaping import printable
from fleetprof.errors import FleetprofError
from fleetprof_client.outcomes import ExitCode
from fleetprof_client.overview import output
from fleetprof_client.overview.changes import change_json, change_lines, changes_between, event
from fleetprof_client.overview.feed import Feed
from fleetprof_client.overview.layout import Line, paragraph
from fleetprof_client.overview.model import Overview
from fleetprof_client.overview.text import overview_lines
from fleetprof_client.overview.wording import conclusion

_TICK_S = 1.0
"""Without a change too, since a status goes stale and a terminal changes its size."""
_GATHER_S = 0.2
_REST_PER_WORK = 4

Moments = Iterator[tuple[Overview, str | None]]


def watch(feed: Feed, limit: int | None, as_json: bool) -> None:
    """Until Ctrl-C, SIGTERM, or the reader of a pipe goes."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        if as_json:
            _stream_json(_moments(feed))
        elif output.is_terminal():
            _live(_moments(feed), limit)
        else:
            _stream_text(_moments(feed), limit)


def wait_for_verdict(feed: Feed, timeout_s: float) -> Overview:
    """The first overview with a verdict, or else the last one."""
    deadline_s = time.monotonic() + timeout_s
    moments = _moments(feed)
    while True:
        overview, problem = next(moments)
        late = time.monotonic() >= deadline_s
        if problem and late:
            raise FleetprofError(problem)
        if not problem and (late or overview.exit_code is not ExitCode.COULD_NOT_RUN):
            return overview


def _moments(feed: Feed) -> Moments:
    """Each overview, with why it is not current. A large fleet is redrawn less often."""
    feed.follow()
    while True:
        began_s = time.thread_time()
        problem = feed.problem  # Read first: it is cleared only after the objects are renewed.
        yield feed.overview(), problem
        time.sleep(max(_GATHER_S, _REST_PER_WORK * (time.thread_time() - began_s)))
        feed.wait(_TICK_S)


def _live(moments: Moments, limit: int | None) -> None:
    console = Console()
    with Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False) as live:
        for overview, problem in moments:
            lines = _screen(overview, problem, limit, *console.size)
            live.update(output.styled(lines), refresh=True)


def _screen(
    overview: Overview, problem: str | None, limit: int | None, width: int, height: int
) -> list[Line]:
    lines = list(paragraph(f"{format_time(overview.time)}  {conclusion(overview)}", width))
    if problem:
        lines += paragraph(f"Not current, retrying: {problem}", width, style="bold red")
    lines += [[], *itertools.islice(overview_lines(overview, limit, width), height)]
    if any(lines[height:]):
        more = "... more below. Name a policy, or leave out --watch."
        lines[height - 1 :] = paragraph(more, None, style="dim")
    return lines[:height]


def _stream_text(moments: Moments, limit: int | None) -> None:
    last, _ = next(moments)
    output.show(overview_lines(last, limit, output.width()))
    output.show(paragraph(conclusion(last), output.width()))
    was_lost = False
    for overview, problem in moments:
        lines = []
        if bool(problem) != was_lost:
            lines.append(f"Not current, retrying: {problem}" if problem else "Current again.")
        of_nodes = 0
        for change in changes_between(last, overview):
            of_nodes += change.node is not None
            if change.node is None or limit is None or of_nodes <= limit:
                lines += change_lines(change, overview, limit)
        if limit is not None and of_nodes > limit:
            lines.append(f"... and {of_nodes - limit:,} more changes. --limit 0 shows all.")
        if not output.write(f"{format_time(overview.time)} {printable(line)}" for line in lines):
            return
        last, was_lost = overview, bool(problem)


def _stream_json(moments: Moments) -> None:
    last, was_lost = None, True
    for overview, problem in moments:
        events = [change_json(change, overview) for change in changes_between(last, overview)]
        if bool(problem) != was_lost:
            events.append(event("lost" if problem else "current", overview) | {"message": problem})
        if not output.write(map(json.dumps, events)):
            return
        last, was_lost = overview, bool(problem)
