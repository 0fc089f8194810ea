"""A failed request to the API server, and the server's own words for it."""

import json

from fleetprof.errors import FleetprofError


class ApiError(FleetprofError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """The HTTP status, or None where there was no answer."""


def message_in(content: bytes) -> str:
    """A Status's message, or else the start of whatever a proxy sent. On one line, unescaped."""
    try:
        message = str(json.loads(content)["message"])
    except (ValueError, KeyError, TypeError, RecursionError):
        message = content[:200].decode(errors="replace")
    return " ".join(message.split())[:500]
