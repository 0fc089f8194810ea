"""One job, in a fork of the worker: it opens its input, gives up its privileges, and then parses.

By then it is `nobody`, with no capabilities and no way to open or start anything else.
"""

import ctypes
import io
import os
import stat
from collections.abc import Callable
from typing import BinaryIO

from fleetprof_agent.process.files import Descriptor, is_on_kernel_filesystem, open_inside
from fleetprof_agent.system import confinement
from fleetprof_agent.worker.disk import decode_entry, entry_name, read_entry
from fleetprof_agent.worker.jobs import UnusableError
from fleetprof_agent.worker.messages import KALLSYMS, Answer, Job, Source, Status
from fleetprof_agent.worker.read_log import LoggedFile, cache_key_of, matches

Function = Callable[..., bytes]


def answer(job: Job, function: Function, fds: list[int]) -> Answer:
    path_index = -1
    try:
        confinement.limit_memory(job.memory_bytes)
        if job.source == Source.KERNEL:
            # The kernel decides whether to show addresses when the file is opened.
            with open(KALLSYMS, "rb") as lines:
                confinement.confine()
                return _build(job, function, lines)
        if job.source == Source.VDSO:
            image = _own_vdso()
            confinement.confine()
            return _build(job, function, io.BytesIO(image))
        held = Descriptor(fds[0])
        if job.source == Source.SEARCH:
            path_index, held = _search(job, held)
        # O_NONBLOCK: don't wait for the holder of a lease.
        fd = os.open(f"/proc/self/fd/{held.fd}", os.O_RDONLY | os.O_NONBLOCK)
        del held
        result = _read_file(job, function, fd, fds[1] if job.cache_prefix else None)
    except UnusableError as error:
        result = Answer(Status.UNUSABLE, str(error))
    except OSError as error:
        result = Answer(Status.TRY_LATER, f"it cannot be read ({error.strerror})")
    except MemoryError:
        had_all = job.memory_bytes >= confinement.MAX_MEMORY_BYTES
        problem = f"reading it takes more than {job.memory_bytes >> 20} MB"
        result = Answer(Status.UNUSABLE if had_all else Status.NO_MEMORY, problem)
    except Exception as error:
        result = Answer(Status.UNUSABLE, f"reading it failed ({error!r})")
    return result._replace(path_index=path_index)


def _build(job: Job, function: Function, stream: BinaryIO) -> Answer:
    content = function(stream, *job.arguments)
    if len(content) > job.max_bytes:
        raise UnusableError(f"its table is larger than {job.max_bytes >> 20} MB")
    return Answer(Status.BUILT, content=content)


def _search(job: Job, folder: Descriptor) -> tuple[int, Descriptor]:
    problem = ""
    for index, path in enumerate(job.paths) if job.paths else [(-1, None)]:
        try:
            held = folder if path is None else open_inside(folder, path, job.follows_links)
        except OSError:
            continue
        facts = os.fstat(held.fd)
        if not stat.S_ISREG(facts.st_mode) or is_on_kernel_filesystem(held):
            problem = "it is not a regular file"
        elif job.owners and facts.st_uid not in job.owners:
            problem = "it belongs to another user"
        else:
            return index, held
    raise UnusableError(problem)


def _read_file(job: Job, function: Function, fd: int, cache_fd: int | None) -> Answer:
    size = os.fstat(fd).st_size
    cache_key, entry = b"", b""
    if cache_fd is not None:
        cache_key = cache_key_of(fd, size, job.arguments)
        name = entry_name(job.cache_prefix, cache_key)
        entry = read_entry(Descriptor(cache_fd), name, job.max_bytes)
    confinement.confine()
    cached = decode_entry(entry)
    del entry
    if cached and matches(fd, size, cached[0]):
        result = Answer(Status.CACHED, content=cached[1], cache_key=cache_key)
    else:
        del cached
        file = LoggedFile(fd, size)
        stream = io.BufferedReader(file)
        result = _build(job, function, stream)._replace(cache_key=cache_key, proof=file.proof())
    # A descriptor keeps a file from being deleted or replaced, but not from being written to.
    now = os.fstat(fd)
    if job.source == Source.FILE and (now.st_size, now.st_mtime_ns) != (job.size, job.modified_ns):
        raise UnusableError("it was overwritten after it was mapped")
    return result._replace(modified_ns=min(max(now.st_mtime_ns, 0), 2**63 - 1))


def _own_vdso() -> bytes:
    with open("/proc/self/maps", "rb") as lines:
        for line in lines:
            if line.endswith(b" [vdso]\n"):
                start, end = (int(bound, 16) for bound in line.split()[0].split(b"-"))
                return ctypes.string_at(start, end - start)
    return b""
