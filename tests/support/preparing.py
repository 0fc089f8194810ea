"""Files that this process maps as code, for a real worker to do the tests' jobs on."""

import contextlib
import mmap
import os
import queue
from dataclasses import replace

from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import Owner, read_process
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.support.job_kinds import job_kind

LARGE = 8 << 20
NAMESPACES = ("", "hog", "victim", "third")


class Asker(contextlib.AbstractContextManager):
    def __init__(self, folder, pace=None):
        self.scheduler = JobScheduler(BinaryCache(), pace)
        self.scheduler.namespace_of = NAMESPACES.__getitem__
        self._folder, self._maps, self._kept = folder, [], []
        self._done = queue.SimpleQueue()

    def __exit__(self, *_):
        self.scheduler.close()
        for each in self._maps:
            each.close()

    def ask(self, name, function, amount, namespace="", size=4096):
        """For a job on a new file. The namespace's policy has the namespace as its UID."""
        path = self._folder / name
        path.write_text(f"{amount}\n")
        os.truncate(path, size)
        with path.open("rb") as file:
            self._maps.append(mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_EXEC))
        image = self.image_in(namespace)
        binary = next(each.binary for each in image.mappings if each.binary.path == str(path))
        assert self.scheduler.request(
            binary, job_kind(function), lambda outcome: self._done.put((name, outcome)), image
        )
        return binary

    def image_in(self, namespace):
        owner = Owner(NAMESPACES.index(namespace), frozenset({namespace}))
        self._kept.append(replace(read_process(os.getpid(), self.scheduler.binaries), owner=owner))
        return self._kept[-1]

    def next_done(self):
        """A file's name, and its outcome."""
        return self._done.get(timeout=240)
