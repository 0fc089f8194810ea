"""What is different for an agent in the guest, where Python runs some thirty times slower.

Its limits on how long preparation may take are lifted, and no table is built twice. What it samples
and counts is untouched. As a program, this is `fleetprof` with those changes.
"""

import contextlib
import functools
import importlib
import subprocess
from pathlib import Path

from fleetprof_agent.symbols.kallsyms import KALLSYMS
from fleetprof_agent.worker import client
from fleetprof_agent.worker.messages import Answer, Source, Status
from tools.idle_timer import idle_timer
from tools.kernels import prebuilt

PATIENCE_S = 600.0
_MAX_PREBUILT_BYTES = 64 << 20


def file_key(function, path):
    return prebuilt.key_of(function, Path(path).read_bytes())


def kernel_key():
    """The first lines tell whether this process is shown the real list, and its addresses."""
    with open(KALLSYMS, "rb") as lines:
        return prebuilt.key_of(lines.read(4096))


def prebuild_table(function, path, key):
    module, _, name = function.partition(":")
    with open(path, "rb") as stream:
        prebuilt.write(key, getattr(importlib.import_module(module), name)(stream))


def _key(job, inputs):
    with contextlib.suppress(OSError):
        if job.source == Source.KERNEL:
            return kernel_key()
        if job.source == Source.VDSO:
            return prebuilt.key_of(job.function, job.source)
        if job.source == Source.FILE and job.size <= _MAX_PREBUILT_BYTES:
            return file_key(job.function, f"/proc/self/fd/{inputs[0].fd}")
    return None


def keep_the_scheduler_unpatched():
    """Returns a process that holds an idle perf event of a thread.

    Linux rewrites its scheduler at the first such event and after the last, so at each of the
    agent's calibrations. Now and then QEMU runs on in the half-rewritten code: "Oops: int3".
    """
    with idle_timer(1, cpu=None) as timer:
        return subprocess.Popen(["sleep", "infinity"], pass_fds=[timer._fd])


def accommodate():
    from fleetprof_agent.budgets.preparation import PreparationPace
    from fleetprof_agent.control import recording
    from fleetprof_agent.pipeline import writer
    from fleetprof_agent.system.pacing import Pace
    from fleetprof_agent.unwind.late import finisher

    recording._SYMBOL_PATIENCE_S = writer._SYMBOL_WAIT_S = PATIENCE_S
    finisher.MAX_WAIT_S = writer._STACK_WAIT_S = writer._WAIT_WHEN_WANTED_S = PATIENCE_S
    client.MAX_BLOCKED_S = client.MAX_STALL_S = PATIENCE_S
    Pace.next_start = PreparationPace.next_start = lambda *_, **__: 0.0
    start = client.WorkerClient.start

    def build_once(self, job, inputs, grant):
        key = _key(job, inputs)
        if key and (content := prebuilt.read(key)) is not None:
            return Answer(Status.BUILT, content=content)
        build = start(self, job, inputs, grant)
        if key and isinstance(build, client.RunningJob):
            build.run_a_slice = functools.partial(_saving, key, build.run_a_slice)
        return build

    client.WorkerClient.start = build_once


def _saving(key, run_a_slice):
    answer = run_a_slice()
    if answer and answer.status == Status.BUILT:
        prebuilt.write(key, answer.content)
    return answer


if __name__ == "__main__":
    from fleetprof_cli.main import main

    accommodate()
    main()
