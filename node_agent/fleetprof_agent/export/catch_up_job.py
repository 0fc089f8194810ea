"""Makes requests of stored files. Runs in a child process.

A merged file can take far more memory than the agent has to spare, and here that goes back.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

from fleetprof.errors import BadInputError
from fleetprof.profiles.labels import EXPORT
from fleetprof_agent.export.encoding import Format, Request, Settled, requests
from fleetprof_agent.store.folders import Source
from fleetprof_agent.store.reading import in_parts

_ENOUGH_CPU_S = 2.0
"""No other file is begun after this, so that sending need not wait for all of them."""


class File(NamedTuple):
    source: Source
    policy: str
    settled: Settled
    losses_ns: list[int]


class Job(NamedTuple):
    format: Format
    files: list[File]
    skew_ns: int
    enough_bytes: int


class Result(NamedTuple):
    """Of one file."""

    requests: list[Request]
    is_whole: bool
    unreadable: str = ""
    """Why it can never be sent."""


def run(job: Job) -> Iterator[Result]:
    left_bytes, began_s = job.enough_bytes, time.process_time()
    for source, policy, settled, losses_ns in job.files:
        made: list[Request] = []
        try:
            intervals = in_parts(source, job.skew_ns, lambda labels: bool(labels.get(EXPORT)))
            for request in requests(job.format, policy, intervals, settled, losses_ns):
                if left_bytes <= 0:
                    yield Result(made, is_whole=False)
                    return
                made.append(request)
                left_bytes -= request.size
            yield Result(made, is_whole=True)
        except BadInputError as error:
            yield Result(made, True, str(error).replace(source.path, source.stored.name))
        except FileNotFoundError:
            yield Result(made, True, f"{source.stored.name} has left the store unsent")
        except (OSError, MemoryError):
            yield Result(made, is_whole=False)
        if left_bytes <= 0 or time.process_time() - began_s > _ENOUGH_CPU_S:
            return
