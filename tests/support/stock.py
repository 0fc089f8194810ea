"""Fills the shelf: on the host, with what most tests need; in the guest, with its kernel table."""

import contextlib
import os
import re
import shutil
import sys

from fleetprof_agent.preparation.products import UnusableError
from fleetprof_agent.symbols.kallsyms import KALLSYMS
from tests.support.emulation import file_key, kernel_key, shelve_table
from tools.kernels import shelf

_WORKLOADS = [("shapes",), ("frameless", "-O2", "-fomit-frame-pointer")]
_PROGRAMS = ("sh", "setpriv", "/usr/bin/python3")


def stock_on_the_host():
    from fleetprof_agent.interpreters.builds import INSPECTION
    from fleetprof_agent.symbols.loader import SYMBOLS
    from fleetprof_agent.unwind.product import UNWIND_TABLE
    from tests.support.workloads import built
    from tools import host

    programs = [*(built(*each) for each in _WORKLOADS), *filter(None, map(shutil.which, _PROGRAMS))]
    libraries = re.findall(r"(/\S+) \(0x", host.run(["ldd", *programs]).stdout)
    for path in set(map(os.path.realpath, programs + libraries)):
        for product in (SYMBOLS, UNWIND_TABLE, INSPECTION):
            key = file_key(product.function, path)
            if shelf.take(key) is None:
                with contextlib.suppress(UnusableError):
                    shelve_table(product.function, path, key)


if __name__ == "__main__":
    if sys.argv[1:] == ["kernel"]:
        shelve_table("fleetprof_agent.symbols.kallsyms:kernel_table", KALLSYMS, kernel_key())
    else:
        stock_on_the_host()
