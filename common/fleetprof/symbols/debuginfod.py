"""Fetches debug files by build ID, from debuginfod servers or from buckets with the same paths."""

import http.client
import re
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import IO, Any
from urllib.parse import urlsplit

from fleetprof import __version__
from fleetprof.daemon.backoff import Backoff
from fleetprof.errors import BadInputError, FleetprofError

MISS_RETRY_S = 600.0
FIRST_RETRY_S, LAST_RETRY_S = 30.0, 600.0
_MAX_MISSES = 4096
_CHUNK_BYTES = 1 << 18
_BUILD_ID = re.compile(r"([0-9a-f]{2}){2,64}")
# A bucket that may not be listed answers 403 for a key that it lacks.
_NOT_THERE = (403, 404, 410)


class DebuginfodError(FleetprofError):
    pass


class _BadFileError(Exception):
    """The server works, but its copy of this one file is of no use."""


@dataclass(frozen=True)
class Limits:
    silence_s: float = 10.0
    total_s: float = 120.0
    max_bytes: int = 512 << 20


def checked_url(text: str) -> str:
    try:
        parts = urlsplit(text)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound or not re.fullmatch(r"[!-~]+", text) or re.search("[?#]", text):
        raise BadInputError(
            f"--debuginfod must be an http or https URL with no query, such as "
            f"https://debuginfod.example.com, not {text!r}"
        )
    if "@" in parts.netloc:
        raise BadInputError("--debuginfod takes no user or password, which logs would show")
    return text.rstrip("/")


class _Redirects(urllib.request.HTTPRedirectHandler):
    max_redirections = 4

    def redirect_request(self, *args: Any) -> urllib.request.Request | None:
        request, reply, *_, url = args
        # The base class would read the reply's body, however long it is.
        reply.close()
        if urlsplit(url).scheme not in ("https", request.type):
            raise OSError("it redirects to another protocol")
        return super().redirect_request(*args)


class Debuginfod:
    """For one thread. It remembers what each server lacks, and rests those that fail."""

    def __init__(self, urls: Sequence[str], limits: Limits | None = None) -> None:
        urls = list(map(checked_url, urls))
        self._limits = limits or Limits()
        self._opener = urllib.request.build_opener(_Redirects)
        self._opener.addheaders = [("User-Agent", f"fleetprof/{__version__}")]
        self._misses: dict[tuple[str, str], float] = {}
        self._backoffs = {url: Backoff(FIRST_RETRY_S, LAST_RETRY_S, jitter=False) for url in urls}
        self._last_failures: dict[str, str] = {}

    def fetch(self, build_id: str, file: IO[bytes], is_right: Callable[[], bool]) -> bool:
        """Fills `file` with the debug file. False if no server has it.

        A reply is only what a server claims: `is_right` must check that `file` has this build ID.
        Raises DebuginfodError if it was not found and some server failed.
        """
        if not _BUILD_ID.fullmatch(build_id):
            return False
        failures = []
        for url, backoff in self._backoffs.items():
            if time.monotonic() < self._misses.get((url, build_id), 0):
                continue
            if backoff.is_waiting(time.monotonic()):
                failures.append(self._last_failures[url])
                continue
            try:
                if self._download(f"{url}/buildid/{build_id}/debuginfo", file):
                    if not is_right():
                        raise _BadFileError("is not a debug file with that build ID")
                    backoff.reset()
                    return True
            except _BadFileError as error:
                failures.append(f"{url}: its file for {build_id} {error}")
            except (OSError, ValueError, http.client.HTTPException) as error:
                failures.append(f"{url}: {_describe(error)}")
                self._last_failures[url] = failures[-1]
                backoff.fail(time.monotonic())
                continue
            backoff.reset()
            self._note_miss(url, build_id)
        if failures:
            raise DebuginfodError("; ".join(failures))
        return False

    def _note_miss(self, url: str, build_id: str) -> None:
        self._misses.pop((url, build_id), None)
        self._misses[url, build_id] = time.monotonic() + MISS_RETRY_S
        if len(self._misses) > _MAX_MISSES:
            del self._misses[next(iter(self._misses))]

    def _download(self, url: str, file: IO[bytes]) -> bool:
        limits = self._limits
        deadline_s = time.monotonic() + limits.total_s
        too_large = _BadFileError(f"is larger than {limits.max_bytes >> 20} MB")
        try:
            reply = self._opener.open(url, timeout=limits.silence_s)
        except urllib.error.HTTPError as error:
            error.close()
            if error.code in _NOT_THERE:
                return False
            raise
        with reply:
            if (reply.length or 0) > limits.max_bytes:
                raise too_large
            file.seek(0)
            file.truncate()
            while chunk := reply.read1(_CHUNK_BYTES):
                if file.tell() + len(chunk) > limits.max_bytes:
                    raise too_large
                if time.monotonic() > deadline_s:
                    raise _BadFileError(f"takes more than {limits.total_s:g} s to download")
                file.write(chunk)
            if reply.length:
                raise OSError("its reply was cut off")
        file.flush()
        file.seek(0)
        return True


def _describe(error: Exception) -> str:
    if isinstance(error, urllib.error.HTTPError):
        return f"it answered {error.code}"
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, http.client.HTTPException):
        return f"its reply is not sound HTTP ({type(cause).__name__})"
    return (getattr(cause, "strerror", None) or str(cause))[:200]
