"""The entry point: finds the command, and turns errors into one message and an exit code."""

import importlib
import os
import signal
import sys
from types import FrameType

import click

from fleetprof import __version__
from fleetprof.errors import BadInputError, FleetprofError
from fleetprof_client.outcomes import ExitCode, FlaggedError

# Each is a module with a click command named `command`. Only the one that runs is imported, so
# the agent never loads the operator's libraries.
COMMANDS = {
    "status": "Show the fleet's tax and drops against their budgets.",
    "profile": "Profile a workload in the cluster for a while, and show the result.",
    "fetch": "Get a policy's profile from the cluster, merged across nodes.",
    "record": "Profile this host with policies, PIDs, cgroups or a command; no cluster needed.",
    "report": "Print profiles as a table of top functions or a flame graph, or compare two.",
    "plan": "Work out what policies would cost a fleet, before applying them.",
    "validate": "Check policy files.",
    "doctor": "Check that this host can run the agent.",
    "operator": "Run the operator.",
    "agent": "Run the node agent.",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(
            f"fleetprof_cli.commands.{cmd_name}"
        ).command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="fleetprof")
def cli() -> None:
    """Fleet profiling that measures what it costs and counts what it loses.

    Exit codes: 0 fine, 1 could not run, 2 bad input, 3 flagged (over budget, or drops).
    """


def _exit_code(error: Exception) -> ExitCode:
    if isinstance(error, BadInputError):
        return ExitCode.BAD_INPUT
    if isinstance(error, FlaggedError):
        return ExitCode.FLAGGED
    return ExitCode.COULD_NOT_RUN


def _interrupt_once(_number: int, _frame: FrameType | None) -> None:
    """A second Ctrl-C must not cut short the clean-up, which removes copies of credentials."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _interrupt_once)
    try:
        cli()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Keep the interpreter from failing to flush at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (FleetprofError, OSError) as error:
        click.echo(f"fleetprof: {error}", err=True)
        sys.exit(_exit_code(error))
