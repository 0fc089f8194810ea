"""How a command can end. Scripts depend on these as exit codes."""

from enum import IntEnum

from fleetprof.errors import FleetprofError


class ExitCode(IntEnum):
    FINE = 0
    COULD_NOT_RUN = 1
    BAD_INPUT = 2
    FLAGGED = 3


class FlaggedError(FleetprofError):
    """The command ran, and found a policy over its budget or a profile with drops."""
