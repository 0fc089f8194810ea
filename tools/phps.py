"""A real build of each version and sort of PHP that the agent reads, and the offsets in each.

`python -m tools.phps $(php-config --include-dir)` prints the offsets of a new version.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tools import debian, host, languages

THREAD_SAFE = "8.4-zts-call"
"""Built here, in some minutes. It also has the call VM, as a build by clang does."""
BUILDS = (languages.SYSTEM, "7.4", "8.0", "8.1", "8.3", "8.4", THREAD_SAFE, "8.5")

# Neither Debian nor conda-forge has 8.3. This holds Remi's RPM, without its headers.
_PHP_8_3 = "@libphp/amazon-linux-2-v83@0.0.14"
_PHP_8_4 = (
    *(
        "php8.4-cli",
        "php8.4-opcache",
        "php8.4-dev",
        "libc6",
        "libargon2-1",
        "libedit2",
        "libgcc-s1",
    ),
    *("liblzma5", "libpcre2-8-0", "libsodium23", "libssl3t64", "libxml2", "libzstd1", "zlib1g"),
)
_THREAD_SAFE_OPTIONS = (
    *("--disable-all", "--disable-cgi", "--disable-phpdbg", "--enable-opcache", "--enable-zts"),
    *("--disable-gcc-global-regs", "CFLAGS=-O1 -g0"),
)


class Php(NamedTuple):
    program: Path
    opcache: str = "opcache"
    """The extension. From 8.5 it is part of the program."""
    starter: tuple[str, ...] = ()

    def command(self, *settings: str) -> list[str]:
        """With no php.ini, and with opcache if a setting is for it."""
        if any(each.startswith("opcache.") for each in settings):
            extension = [f"zend_extension={self.opcache}"] * bool(self.opcache)
            settings = (*extension, "opcache.enable_cli=1", *settings)
        return [*self.starter, str(self.program), "-n", *(f"-d{each}" for each in settings)]


def find(build: str) -> Php:
    if build == "8.3":
        root = host.cached("php-8.3-npm", _install_8_3) / "package" / "native"
        libraries = ("env", f"LD_LIBRARY_PATH={root}/lib")
        return Php(root / "php/php", f"{root}/php/modules/opcache.so", libraries)
    if build == "8.4":
        root = _trixies()
        folder = root / "usr/lib/x86_64-linux-gnu"
        loader = (f"{folder}/ld-linux-x86-64.so.2", "--library-path", str(folder))
        return Php(
            root / "usr/bin/php8.4", str(next(root.glob("usr/lib/php/*/opcache.so"))), loader
        )
    if build == THREAD_SAFE:
        root = host.cached(f"php-{build}", _build_thread_safe)
        return Php(root / "bin/php", str(next(root.glob("lib/php/extensions/*/opcache.so"))))
    program = languages.find_php(build)
    extensions = host.run([program, "-n", "-m"]).stdout
    return Php(program, "" if "OPcache" in extensions else "opcache")


def find_headers(build: str) -> Path:
    if build == languages.SYSTEM:
        series = host.run([find(build).program, "-n", "-r", "echo PHP_VERSION;"]).stdout[:3]
        return next(debian.unpacked_package(f"php{series}-dev").glob("usr/include/php/*"))
    if build == "8.4":
        return next(_trixies().glob("usr/include/php/*"))
    return find(build).program.parents[1] / "include" / "php"


def offsets_in(headers: Path) -> dict[str, int]:
    folders = [f"-I{headers / each}" for each in ("", "main", "Zend", "TSRM")]
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(__file__).with_name("php_offsets.c")
        host.run(["gcc", "-w", "-D_GNU_SOURCE", *folders, "-o", f"{scratch}/offsets", source])
        lines = host.run([f"{scratch}/offsets"]).stdout.splitlines()
    return {name: int(value) for name, value in map(str.split, lines)}


def _trixies() -> Path:
    return host.cached("php-8.4-trixie", partial(debian.unpack_from, "trixie", _PHP_8_4))


def _install_8_3(folder: Path) -> None:
    folder.mkdir()
    name = host.run(["npm", "pack", "--silent", _PHP_8_3], cwd=folder, timeout_s=600).stdout.strip()
    host.run(["tar", "-xf", name], cwd=folder)
    (folder / name).unlink()


def _build_thread_safe(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "php")
        debian.unpack_source("trixie", "php8.4", source)
        configure = ["./configure", f"--prefix={folder}", *_THREAD_SAFE_OPTIONS]
        for step in (configure, ["make"], ["make", "install"]):
            host.run(["nice", *step], cwd=source, timeout_s=3600)


if __name__ == "__main__":
    for member, offset in offsets_in(Path(sys.argv[1])).items():
        print(member, offset)
