"""The compilers that are known by their files: how each writes its map, and how to have one."""

from typing import NamedTuple

from fleetprof.profiles import map_names
from fleetprof.profiles.model import Frame
from fleetprof_agent.process.mappings import ProcessImage


class Compiler(NamedTuple):
    dialects: tuple[map_names.Dialect, ...]
    advice: str
    writes_snapshots: bool = False
    """Each time a whole map of the code that it has then, rather than a line as it adds code."""
    entries: frozenset[Frame] = frozenset()


UNKNOWN = Compiler(
    (map_names.v8, map_names.dotnet), "Have its runtime add a line for each piece of code."
)
_HOTSPOT = Compiler(
    (map_names.hotspot,),
    "Only a JVM that fleetprof can't read needs one: start that with -XX:+PreserveFramePointer, "
    "and run `jcmd PID Compiler.perfmap` in its container every ten seconds.",
    writes_snapshots=True,
)
_NODE = Compiler(
    (map_names.v8,),
    "Only a Node.js that fleetprof can't read needs one: start that with --perf-basic-prof "
    "--interpreted-frames-native-stack.",
)
_DOTNET = Compiler((map_names.dotnet,), "Start .NET with DOTNET_PerfMapEnabled=3.")
# Each Erlang process has a stack of its own, and between two of them a scheduler starts afresh.
_ERLANG_ENTRIES = ("$erts_beamasm:normal_exit/0", "$global::process_main")
_ERLANG = Compiler(
    (map_names.erlang,),
    "Start Erlang with `+JPperf map`, as in ERL_FLAGS, which also gives it frame pointers.",
    entries=frozenset(filter(None, map(map_names.erlang, _ERLANG_ENTRIES))),
)
_BY_FILE = {
    "libjvm": _HOTSPOT,
    **dict.fromkeys(("node", "nodejs", "libnode"), _NODE),
    "libcoreclr": _DOTNET,
    "beam.smp": _ERLANG,
}


def compiler_of(image: ProcessImage) -> Compiler:
    names = {each.binary.path.rpartition("/")[2].partition(".so")[0] for each in image.mappings}
    return next((compiler for name, compiler in _BY_FILE.items() if name in names), UNKNOWN)
