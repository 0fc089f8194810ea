"""Products for the preparer's tests. The worker imports them through PYTHONPATH."""

import os
import signal

from fleetprof_agent.preparation.products import Product, UnusableError


def product(function, **settings):
    return Product(function, 1, f"{__name__}:{function}")._replace(**settings)


def tail(stream):
    stream.seek(-8, os.SEEK_END)
    return stream.read()


def user(stream):
    return b"%d" % os.getuid()


def refuse(stream):
    raise UnusableError("it is not to my taste")


def fail(stream):
    raise KeyError(7)


def crash(stream):
    os.kill(os.getpid(), signal.SIGSEGV)


def hoard(stream):
    return bytes(600 << 20)
