"""`fleetprof status --watch`: a live view on a terminal, or a stream of changes in a pipe."""

import contextlib
import itertools
import json
import signal

from rich.console import Console
from rich.live import Live

from fleetprof.api.status import format_time
from fleetprof.base.escaping import printable
from fleetprof_cli.printing import stdout
from fleetprof_client.overview.changes import change_json, change_lines, changes_between, event
from fleetprof_client.overview.feed import Feed
from fleetprof_client.overview.layout import Line, paragraph
from fleetprof_client.overview.model import Overview
from fleetprof_client.overview.text import overview_lines
from fleetprof_client.overview.watch import Moments, follow
from fleetprof_client.overview.wording import conclusion


def watch(feed: Feed, limit: int | None, as_json: bool) -> None:
    """Until Ctrl-C, SIGTERM, or the reader of a pipe goes."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        if as_json:
            _stream_json(follow(feed))
        elif stdout.is_terminal():
            _live(follow(feed), limit)
        else:
            _stream_text(follow(feed), limit)


def _live(moments: Moments, limit: int | None) -> None:
    console = Console()
    with Live(console=console, screen=True, auto_refresh=False, redirect_stdout=False) as live:
        for overview, problem in moments:
            lines = _screen(overview, problem, limit, *console.size)
            live.update(stdout.styled(lines), refresh=True)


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
    stdout.show(overview_lines(last, limit, stdout.width()))
    stdout.show(paragraph(conclusion(last), stdout.width()))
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
        if not stdout.write(f"{format_time(overview.time)} {printable(line)}" for line in lines):
            return
        last, was_lost = overview, bool(problem)


def _stream_json(moments: Moments) -> None:
    last, was_lost = None, True
    for overview, problem in moments:
        events = [change_json(change, overview) for change in changes_between(last, overview)]
        if bool(problem) != was_lost:
            events.append(event("lost" if problem else "current", overview) | {"message": problem})
        if not stdout.write(map(json.dumps, events)):
            return
        last, was_lost = overview, bool(problem)
