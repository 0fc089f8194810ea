"""`fleetprof record`: checks its input, then hands over to the agent's code."""

import contextlib
import functools
import shutil
from pathlib import Path

import click

from fleetprof.api.policy import PolicySpec
from fleetprof.errors import BadInputError
from fleetprof_cli.options.host import (
    cgroup_root_option,
    max_map_memory_option,
    max_node_tax_option,
    require_linux,
)
from fleetprof_cli.options.parsing import checked_name, seconds, spec_from_flags
from fleetprof_cli.options.report import kind_options
from fleetprof_cli.options.symbols import symbol_options, user_cache_dir
from fleetprof_cli.printing.stderr import warn
from fleetprof_client.manifests.standalone import read_standalone
from fleetprof_client.outcomes import FlaggedError
from fleetprof_client.reporters.flaws import flaws_of_one

_DEFAULT_NAME = "profile"
_FLAGS = {
    "pids": "--pid",
    "cgroups": "--cgroup",
    "frequencyHz": "--hz",
    "stackDepth": "--depth",
    "unwind": "--unwind",
    "maxCPUTax": "--budget",
    "profiles": "--profiles",
    "minBlock": "--min-block",
}
_Settings = dict[str, object]
"""Parts of a spec. None stands for the default."""


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.option("-f", "--file", "files", metavar="POLICY", multiple=True, help="A policy file.")
@click.option("--pid", "pids", type=int, multiple=True, help="Profile this process.")
@click.option("--cgroup", "cgroups", metavar="PATH", multiple=True, help="Profile this cgroup.")
@click.option(
    "--profiles",
    metavar="KINDS",
    help="Without a file: OnCPU, OffCPU or OnCPU,OffCPU. Default: OnCPU.",
)
@kind_options
@click.option(
    "--min-block",
    metavar="DURATION",
    help="Without a file: the shortest block that OffCPU records. Default: 1ms.",
)
@click.option("--hz", type=int, help="Without a file: samples per CPU second. Default: 19.")
@click.option("--depth", type=int, help="Without a file: user frames to keep. Default: 512.")
@click.option(
    "--unwind", metavar="MODE", help="Without a file: Auto, FramePointer or Dwarf. Default: Auto."
)
@click.option("--budget", metavar="PERCENT", help="Without a file: maxCPUTax. Default: 1%.")
@click.option("--name", help=f"Without a file: the NAME of the output. Default: {_DEFAULT_NAME}.")
@click.option(
    "--duration",
    metavar="DURATION",
    help="Such as 10s. Default: until Ctrl-C, or until the command or the processes have exited.",
)
@click.option(
    "-o",
    "--out",
    metavar="DIR",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="Where to write NAME.oncpu.pb.gz, NAME.offcpu.pb.gz and NAME.status.json. Earlier ones "
    "get .old1, .old2 and so on after their names. Default: here.",
)
@cgroup_root_option
@max_map_memory_option
@max_node_tax_option
@symbol_options
@click.argument("argv", metavar="[-- COMMAND...]", nargs=-1)
def command(
    *,
    files: tuple[str, ...],
    pids: tuple[int, ...],
    cgroups: tuple[str, ...],
    profiles: str | None,
    kind: str | None,
    min_block: str | None,
    hz: int | None,
    depth: int | None,
    unwind: str | None,
    budget: str | None,
    name: str | None,
    duration: str | None,
    out: Path,
    cgroup_root: str | None,
    max_map_bytes: int,
    max_node_tax: float,
    debug_dirs: tuple[Path, ...],
    debuginfod_urls: tuple[str, ...],
    max_cache_bytes: int,
    argv: tuple[str, ...],
) -> None:
    """Profile this host through the agent's own code, with no cluster. Needs root.

    Give policy files, whose node selection is ignored, or else PIDs, cgroups or a command. Exits
    with 3 if a policy went over its budget or dropped samples; its files are written all the same.
    """
    duration_s = None if duration is None else seconds("--duration", duration)
    if duration_s == 0:
        raise BadInputError("--duration must be more than zero, such as 10s")
    if kind and profiles:
        raise BadInputError("--off-cpu is short for --profiles OffCPU: give only one of them")
    profiles = kind or profiles
    settings: _Settings = {
        "sampling": {"frequencyHz": hz, "stackDepth": depth, "unwind": unwind},
        "budget": {"maxCPUTax": budget},
        "profiles": None if profiles is None else [each.strip() for each in profiles.split(",")],
        "offCPU": {"minBlock": min_block},
    }
    if files:
        if (
            pids
            or cgroups
            or argv
            or {profiles, min_block, hz, depth, unwind, budget, name} != {None}
        ):
            raise BadInputError(
                "a policy file says what to profile and how, so it can't be combined with --pid, "
                "--cgroup, --profiles, --off-cpu, --min-block, --hz, --depth, --unwind, --budget, "
                "--name or a command"
            )
        specs = read_standalone(files, warn)
    elif argv and argv[0].endswith((".yaml", ".yml", ".json")) and not shutil.which(argv[0]):
        raise BadInputError(f"{argv[0]!r} is not a command. For a policy file, write -f before it")
    elif pids or cgroups or argv:
        name = checked_name("--name", _DEFAULT_NAME if name is None else name)
        # PID 1 stands in for the command, so that bad flags are refused before it is started.
        specs = {name: _spec(pids or ((1,) if argv else ()), cgroups, settings)}
    else:
        raise BadInputError("nothing to profile: give -f POLICY, --pid, --cgroup or -- COMMAND")
    if min_block and not all(spec.takes_off_cpu for spec in specs.values()):
        raise BadInputError("--min-block is for off-CPU profiles: add --profiles OffCPU")
    require_linux("record")

    from fleetprof_agent.engine.options import Options
    from fleetprof_agent.standalone.record import check_processes, record
    from fleetprof_agent.standalone.record_files import Wording, prepare_folder
    from fleetprof_agent.symbols.debug_files import DebugSources
    from fleetprof_agent.targets.command import HeldCommand
    from fleetprof_agent.worker.disk import DiskCache

    check_processes(pids)
    prepare_folder(out)
    with contextlib.ExitStack() as cleanup:
        held = None
        if argv:
            held = cleanup.enter_context(contextlib.closing(HeldCommand(argv, cgroup_root)))
            if held.cgroup:
                cgroups += (held.cgroup,)
            else:
                pids += (held.pid,)
            specs = dict.fromkeys(specs, _spec(pids, cgroups, settings))
        cache_dir = user_cache_dir()
        options = Options(
            cgroup_root,
            max_map_bytes,
            max_node_tax,
            speaks_for_node=False,
            command_files=held.files if held else (),
            disk_cache=DiskCache(cache_dir, max_cache_bytes) if cache_dir else None,
            debug_sources=DebugSources(debug_dirs, debuginfod_urls),
        )
        say = functools.partial(click.echo, err=True)
        wording = Wording({} if files else _FLAGS, flaws_of_one)
        if flagged := record(specs, options, duration_s, held, out, say, wording):
            raise FlaggedError("\nfleetprof: ".join(flagged))


def _spec(pids: tuple[int, ...], cgroups: tuple[str, ...], settings: _Settings) -> PolicySpec:
    target = {"pids": list(pids), "cgroups": list(cgroups)}
    return spec_from_flags({"target": target, **settings}, _FLAGS)
