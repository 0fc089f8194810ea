"""Kubernetes names can be longer than file names and label values can."""

import hashlib


def short_name(name: str, limit: int) -> str:
    """The name itself if it fits; otherwise its start and a hash, so that it stays distinct."""
    if len(name) <= limit:
        return name
    return f"{name[: limit - 9]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
