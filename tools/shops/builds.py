"""A runtime's version with a choice of collector or compiler. No flag here helps a profiler."""

import re
from pathlib import Path
from typing import NamedTuple

from fleetprof.profiles.model import FrameKind
from tools import host, languages
from tools.languages import SYSTEM

DEFAULT = "default"
_PHP_JIT = ("-dopcache.enable_cli=1", "-dopcache.jit_buffer_size=32M")
MODES: dict[str, dict[str, tuple[str, ...]]] = {
    "java": {
        DEFAULT: ("-XX:+UseG1GC",),  # As on any machine with two CPUs and 2 GB, from 9.
        "parallel": ("-XX:+UseParallelGC",),
        "zgc": ("-XX:+UnlockExperimentalVMOptions", "-XX:+UseZGC"),
        "interpreter": ("-Xint",),
    },
    "node": {DEFAULT: (), "interpreter": ("--no-opt", "--no-maglev", "--no-sparkplug")},
    "ruby": {DEFAULT: (), "yjit": ("--yjit",)},
    "php": {DEFAULT: ("-dopcache.jit=disable",), "jit": (*_PHP_JIT, "-dopcache.jit=tracing")},
}
_VERSIONS = {
    "java": (languages.find_java, languages.JAVA_VERSIONS),
    "node": (languages.find_node, languages.NODE_VERSIONS),
    "ruby": (languages.find_ruby, languages.RUBY_VERSIONS),
    "php": (languages.find_php, languages.PHP_VERSIONS),
}
_NOT_BUILT = {("java", "8", "zgc"), ("ruby", "3.2", "yjit")}


class Build(NamedTuple):
    language: str
    version: str = SYSTEM
    mode: str = DEFAULT

    def __str__(self) -> str:
        return "-".join(self)

    @property
    def kind(self) -> FrameKind:
        return FrameKind("javascript" if self.language == "node" else self.language)

    @property
    def program(self) -> Path:
        return _VERSIONS[self.language][0](self.version)

    @property
    def flags(self) -> tuple[str, ...]:
        return MODES[self.language][self.mode]

    @property
    def machine(self) -> Path:
        """The file that holds the virtual machine, which may be a library."""
        if self.language == "java":
            return next(self.program.parents[1].rglob("server/libjvm.so")).resolve()
        linked = host.run(["ldd", self.program]).stdout
        library = re.search(rf"=> (\S*/lib{self.language}[-.]\S*)", linked)
        return Path(library[1]).resolve() if library else self.program


USUAL = [Build(language) for language in MODES]
ALL = [
    Build(language, version, mode)
    for language, (_, versions) in _VERSIONS.items()
    for version in versions
    for mode in MODES[language]
    if (language, version, mode) not in _NOT_BUILT
]
