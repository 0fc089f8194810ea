"""Standard output, which may be a terminal, a file, or a pipe that its reader has closed."""

import os
import shutil
import sys
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from fleetprof_client.overview.layout import Line, plain


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def width() -> int | None:
    """None in a pipe, where a row stays on one line unless COLUMNS asks otherwise."""
    wrapped = sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdigit()
    return shutil.get_terminal_size().columns if wrapped else None


def styled(lines: Iterable[Line]) -> Text:
    """A Text is never read as markup."""
    texts = (Text.assemble(*((_encodable(text), style) for text, style in line)) for line in lines)
    return Text("\n", no_wrap=True, overflow="ellipsis").join(texts)


def show(lines: Iterable[Line]) -> bool:
    """Returns whether anyone is still reading."""
    if not is_terminal():
        return write(map(plain, lines))
    Console().print(styled(lines), soft_wrap=True)
    return True


def write(lines: Iterable[str]) -> bool:
    """Returns whether anyone is still reading. A closed pipe must not change the exit code."""
    try:
        sys.stdout.writelines(f"{_encodable(line)}\n" for line in lines)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return False
    return True


def _encodable(text: str) -> str:
    encoding = sys.stdout.encoding
    return text.encode(encoding, "backslashreplace").decode(encoding)
