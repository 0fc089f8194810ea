"""The Python that the guest runs.

Debian's is the one in the image. It is optimised, and linked at a fixed address, so the emulator
translates its code once for all processes. It gets this environment's packages as plain paths,
since the import hook of an editable install costs each new interpreter a second.
"""

import sys
import sysconfig
import zlib
from pathlib import Path

from tools import host

SOURCE_ROOTS = ("common", "operator", "node_agent", "client", "cli")


def guest_python() -> Path:
    debians = Path(f"/usr/bin/python{sysconfig.get_python_version()}")
    base = debians if debians.exists() else Path(sys.executable).resolve()
    roots = [host.CHECKOUT / root for root in (*SOURCE_ROOTS, "")]
    paths = "".join(f"{path}\n" for path in (*roots, sysconfig.get_path("purelib")))

    def fill(folder: Path) -> None:
        host.run([base, "-m", "venv", "--without-pip", folder])
        (next(folder.glob("lib/*/site-packages")) / "checkout.pth").write_text(paths)

    digest = zlib.crc32(f"{base}\n{paths}".encode())
    return host.cached(f"guest-python-{digest:08x}", fill) / "bin" / "python"


def compile_sources() -> None:
    """The guest would take thirty times as long, and can't save the result."""
    folders = [*SOURCE_ROOTS, "tools", "benchmarks", "tests/support"]
    folders.append(sysconfig.get_path("purelib"))
    compile_all = [sys.executable, "-m", "compileall", "-qq", *folders]
    host.run(compile_all, cwd=host.CHECKOUT, check=False, timeout_s=600)
