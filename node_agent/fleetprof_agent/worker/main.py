"""The process that makes products: `python -m fleetprof_agent.worker.main SOCKET_FD`.

It reads no file itself. It forks a child for each job, so that one file can have no effect on the
product of another.
"""

import contextlib
import gc
import importlib
import json
import os
import socket
import sys

from fleetprof_agent.system import confinement
from fleetprof_agent.worker.child import answer
from fleetprof_agent.worker.jobs import MAX_REQUEST_BYTES, NUMBER, REAP, Job


def serve(channel: socket.socket) -> None:
    while True:
        request, fds, _, _ = socket.recv_fds(channel, MAX_REQUEST_BYTES, 3)
        if not request:
            return
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if request == REAP:
            continue
        job = Job(*json.loads(request))
        module, _, name = job.function.partition(":")
        function = getattr(importlib.import_module(module), name)
        child = os.fork()
        if child == 0:
            try:
                channel.close()
                confinement.die_with_parent()
                with open(fds[0], "wb") as result:
                    result.writelines(answer(job, function, fds[1:]).parts())
            finally:
                os._exit(0)
        for fd in fds:
            os.close(fd)
        channel.send(NUMBER.pack(child))


if __name__ == "__main__":
    confinement.die_with_parent()
    confinement.step_back()
    # A collection in a child would copy every page that it shares with this process.
    gc.disable()
    with contextlib.suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv[1])))
