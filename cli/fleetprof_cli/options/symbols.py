"""Where the commands that sample look for debug files, and keep the tables that they build."""

import contextlib
import os
from pathlib import Path

import click

from fleetprof_cli.options.host import size_in_bytes
from fleetprof_cli.options.parsing import group


def _urls(_context: click.Context, _option: click.Parameter, urls: tuple[str, ...]) -> object:
    if not urls:
        return ()
    from fleetprof.symbols.debuginfod import checked_url

    return tuple(map(checked_url, urls))


def _size(_context: click.Context, _option: click.Parameter, text: str) -> int:
    return 0 if text == "0" else size_in_bytes("--max-cache-disk", text, 0)


symbol_options = group(
    click.option(
        "--debug-dir",
        "debug_dirs",
        metavar="DIR",
        multiple=True,
        type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
        help="A folder of debug files, laid out like /usr/lib/debug. Each process's own "
        "/usr/lib/debug is always tried first.",
    ),
    click.option(
        "--debuginfod",
        "debuginfod_urls",
        metavar="URL",
        multiple=True,
        callback=_urls,
        help="A debuginfod server, or a bucket with its paths, to ask for debug files. It learns "
        "the build IDs of what is profiled. Default: none.",
    ),
    click.option(
        "--max-cache-disk",
        "max_cache_bytes",
        metavar="SIZE",
        default="512Mi",
        show_default=True,
        callback=_size,
        help="The most disk that cached symbol and unwind tables may take; 0 for none.",
    ),
)


def user_cache_dir() -> Path | None:
    """`sudo -E` leaves another user's folders in the environment, and root stays out of those."""
    import pwd

    bases = [os.environ.get("XDG_CACHE_HOME", ""), os.environ.get("HOME", "-") + "/.cache"]
    with contextlib.suppress(KeyError):
        bases.append(pwd.getpwuid(os.geteuid()).pw_dir + "/.cache")
    for base in filter(Path.is_absolute, map(Path, bases)):
        nearest = next(each for each in (base, *base.parents) if os.path.exists(each))
        if nearest.stat().st_uid == os.geteuid():
            return base / "fleetprof" / "tables"
    return None
