"""Runs the fleetprof command as a user does."""

import os
import subprocess
import sys

_IN_GUEST = os.environ.get("FLEETPROF_GUEST") == "1"
FLEETPROF = (sys.executable, "-m", "tests.support.emulation" if _IN_GUEST else "fleetprof_cli")


def fleetprof(*arguments, under=(), **options):
    """`under` is a command that runs it, such as unshare."""
    argv = [*map(str, (*under, *FLEETPROF, *arguments))]
    result = subprocess.run(argv, capture_output=True, text=True, check=False, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def after(script, *namespaces):
    """A wrapper that runs a shell script in a private mount namespace, and then the command."""
    return ("unshare", "--mount", *namespaces, "sh", "-ec", f'{script}\nexec "$@"', "sh")
