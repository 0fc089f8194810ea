"""The store's child process: one query or one round of merges, from stdin to stdout.

It only reads the store. Its memory goes back when it ends, and it can be killed at any moment.
"""

import gc
import os
import pickle
import resource
import sys
from collections.abc import Iterator

from fleetprof_agent.store.jobs import FetchError, MergeJob, QueryJob
from fleetprof_agent.store.merge_job import merged
from fleetprof_agent.store.query_job import TOO_LARGE, answer
from fleetprof_agent.system import confinement

MAX_MEMORY_BYTES = 320 << 20


def _results(work: QueryJob | list[MergeJob]) -> Iterator[object]:
    if isinstance(work, list):
        for job in work:
            yield from merged(job)
        return
    try:
        yield answer(work)
    except MemoryError:
        yield TOO_LARGE
    except FetchError as error:
        yield error


def main() -> None:
    confinement.die_with_parent()
    confinement.step_back()
    work = pickle.load(sys.stdin.buffer)  # By then the agent has set the limit that it can afford.
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    limit = MAX_MEMORY_BYTES if hard == resource.RLIM_INFINITY else min(MAX_MEMORY_BYTES, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    gc.disable()  # Stacks make no cycles.
    for result in _results(work):
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    os._exit(0)  # Taking the stacks apart would cost a good part of what joining them did.


if __name__ == "__main__":
    main()
