"""The child process that makes requests of stored files, from stdin to stdout.

A merged file can take far more memory than the agent has to spare, and here that goes back.
"""

import gc
import os
import pickle
import resource
import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from fleetprof.errors import BadInputError
from fleetprof.profiles.labels import EXPORT
from fleetprof_agent.export.batches import Format, Request, Settled, requests
from fleetprof_agent.store.folders import Source
from fleetprof_agent.store.reading import in_parts
from fleetprof_agent.system import confinement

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


def _results(job: Job) -> Iterator[Result]:
    room_bytes, began_s = job.enough_bytes, time.process_time()
    for source, policy, settled, losses_ns in job.files:
        made: list[Request] = []
        try:
            intervals = in_parts(source, job.skew_ns, lambda labels: bool(labels.get(EXPORT)))
            for request in requests(job.format, policy, intervals, settled, losses_ns):
                if room_bytes <= 0:
                    yield Result(made, is_whole=False)
                    return
                made.append(request)
                room_bytes -= request.size
            yield Result(made, is_whole=True)
        except BadInputError as error:
            yield Result(made, True, str(error).replace(source.path, source.stored.name))
        except FileNotFoundError:
            yield Result(made, True, f"{source.stored.name} has left the store unsent")
        except (OSError, MemoryError):
            yield Result(made, is_whole=False)
        if room_bytes <= 0 or time.process_time() - began_s > _ENOUGH_CPU_S:
            return


def main(max_memory_bytes: int) -> None:
    confinement.die_with_parent()
    confinement.step_back()
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = max_memory_bytes if hard == resource.RLIM_INFINITY else min(max_memory_bytes, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    gc.disable()
    for result in _results(pickle.load(sys.stdin.buffer)):
        pickle.dump(tuple(result), sys.stdout.buffer)
        sys.stdout.buffer.flush()
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
