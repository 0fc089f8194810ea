"""The worker: a child of the agent that forks a child of its own for each job on a file.

It reads no file itself, so one file can have no effect on what is made of another, and it imports
each job's function once for all. A request is a pickled `Job` on a socket, with a pipe for the
answer, the input's descriptor if it has one, and the cache folder's if it has one. The reply is the
fork's PID. A fork is left unreaped until the next message, so that its CPU time can be read.
"""

import contextlib
import os
import pickle
import socket
from collections.abc import Iterable

from fleetprof_agent.system import confinement
from fleetprof_agent.worker.child_main import function_named
from fleetprof_agent.worker.messages import MAX_REQUEST_BYTES, PID, REAP
from fleetprof_agent.worker.sandbox import answer


def serve(socket_fd: int) -> Iterable[object]:
    with socket.socket(fileno=socket_fd) as channel, contextlib.suppress(ConnectionError):
        while (received := socket.recv_fds(channel, MAX_REQUEST_BYTES, 3))[0]:
            with contextlib.suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            if received[0] != REAP:
                channel.send(PID.pack(_fork(channel, *received[:2])))
    return ()


def _fork(channel: socket.socket, request: bytes, fds: list[int]) -> int:
    job = pickle.loads(request)
    function = function_named(job.function)
    if not (pid := os.fork()):
        try:
            channel.close()
            os.closerange(0, 2)
            confinement.die_with_parent()
            with open(fds[0], "wb") as pipe:
                pipe.writelines(answer(job, function, fds[1:]).parts())
        finally:
            os._exit(0)
    for fd in fds:
        os.close(fd)
    return pid
