"""Finds the cluster and logs in as kubectl does, for the command and for the operator.

The `kubernetes` package reads the kubeconfig or the pod's service account, and runs credential
plugins. What is here mends where it differs from kubectl: which file and context win, which proxy
applies, and that a failed plugin is an error. The package takes a quarter of a second to import, so
commands import this module only once their flags have passed.
"""

import contextlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment

import urllib3
import yaml
from kubernetes import config

from fleetprof import __version__
from fleetprof.base.escaping import printable
from fleetprof.daemon.address import Address
from fleetprof.errors import BadInputError, FleetprofError

_MAX_CAUSE = 400
_POD_NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"


class Login(NamedTuple):
    server: str
    headers: dict[str, str]
    """For every request."""
    settings: Any
    """The Configuration that was filled in, for a REST client's TLS and proxy."""


@dataclass(frozen=True)
class Credentials:
    kubeconfig: str | None = None
    context: str | None = None

    def log_in(self, settings: Any, program: str, *, proxy_from_environment: bool = True) -> Login:
        """Fill in a Configuration, the package's blocking or asyncio one.

        It reads the files afresh, since tokens rotate, and blocks while a credential plugin runs.
        """
        _load(settings, self.kubeconfig, self.context, proxy_from_environment)
        headers = {"Accept": "application/json", "User-Agent": f"{program}/{__version__}"}
        if token := settings.api_key.get("BearerToken"):
            headers["Authorization"] = token.strip()
        return Login(settings.host.rstrip("/"), headers, settings)

    def default_namespace(self) -> str:
        """What kubectl takes without -n. For credentials that have logged in."""
        path, in_cluster = _locate(self.kubeconfig, self.context)
        if in_cluster:
            with contextlib.suppress(OSError):
                return Path(_POD_NAMESPACE_FILE).read_text(encoding="utf-8").strip()
            return "default"
        files, context = _choose(path.split(os.pathsep), self.context)
        contents = (yaml.safe_load(Path(file).read_bytes()) for file in files)
        contexts = (entry for content in contents for entry in content.get("contexts") or ())
        chosen = next(entry for entry in contexts if entry["name"] == context)
        return str(chosen["context"].get("namespace") or "default")


def _load(
    found: Any, kubeconfig: str | None, context: str | None, proxy_from_environment: bool
) -> None:
    path, in_cluster = _locate(kubeconfig, context)
    source = "the pod's service account" if in_cluster else f"the kubeconfig {printable(path)}"
    files = [file for file in path.split(os.pathsep) if os.path.exists(file)]
    if not in_cluster and not files:
        raise BadInputError(f"{source} does not exist. Name one with --kubeconfig or KUBECONFIG")

    found.proxy = None
    loader: Any = config  # Its functions have no type hints.
    try:
        with _logged_errors() as plugin_errors:
            if in_cluster:
                loader.load_incluster_config(found)
            else:
                files, context = _choose(files, context)
                loader.load_kube_config(
                    os.pathsep.join(files), context, found, persist_config=False
                )
        if not str(found.host).startswith(("https://", "http://")):
            raise ValueError(f"its server, {found.host!r}, is not an https:// address")
        _choose_proxy(found, proxy_from_environment)
    # The loader takes the file's shape on trust, so any kind of error can come out of it.
    except Exception as error:
        # It quotes a faulty entry whole, and that may hold a token.
        cause = re.sub(r"(?s)/\{.*", "", str(error)) or type(error).__name__
        raise BadInputError(f"cannot use {source}: {one_line(cause)}") from error
    if plugin_errors:
        cause = one_line(plugin_errors[0].getMessage())
        raise FleetprofError(f"the credential plugin of {source} failed: {cause}")


def _choose_proxy(found: Any, from_environment: bool) -> None:
    """As Go does. The client lets NO_PROXY overrule a proxy-url, and drops a proxy's password."""
    server = urlsplit(found.host)
    if found.proxy:
        found.no_proxy = None
    elif from_environment and not Address(server.hostname or "", 0).is_loopback:
        proxy = getproxies_environment().get(server.scheme)
        found.proxy = f"http://{proxy}" if proxy and "://" not in proxy else proxy
    url = urlsplit(found.proxy or "")
    if url.scheme == "socks5":  # Go leaves the server's name for the proxy to look up.
        found.proxy = url._replace(scheme="socks5h").geturl()
    elif url.username:
        login = unquote(f"{url.username}:{url.password or ''}")
        found.proxy_headers = urllib3.make_headers(proxy_basic_auth=login)


def _locate(kubeconfig: str | None, context: str | None) -> tuple[str, bool]:
    """The kubeconfig's path, and whether the pod's service account is to be used instead."""
    path = kubeconfig or os.environ.get("KUBECONFIG")
    in_cluster = not path and not context and "KUBERNETES_SERVICE_HOST" in os.environ
    return path or os.path.expanduser("~/.kube/config"), in_cluster


def one_line(text: str) -> str:
    return printable(" ".join(text.split())[:_MAX_CAUSE])


def _choose(files: list[str], context: str | None) -> tuple[list[str], str]:
    """kubectl skips an empty file and takes the first current-context. The loader does neither."""
    contents = {}
    for file in files:
        if os.path.isfile(file):
            with open(file, "rb") as stream:
                contents[file] = yaml.safe_load(stream)
    contents = {file: content for file, content in contents.items() if content is not None}
    if not contents:
        raise ValueError("it is empty, or not a regular file")
    if not all(isinstance(content, dict) for content in contents.values()):
        raise ValueError("it is not a mapping of clusters, users and contexts")
    names = [entry["name"] for each in contents.values() for entry in each.get("contexts") or ()]
    current = (content.get("current-context") for content in contents.values())
    context = context or next(filter(None, current), None)
    if not context or context not in names:
        problem = f"it has no context {context!r}" if context else "it has no current-context"
        raise ValueError(f"{problem}. --context takes: {', '.join(names) or 'none'}")
    return list(contents), context


@contextlib.contextmanager
def _logged_errors() -> Iterator[list[logging.LogRecord]]:
    """When a credential plugin fails, the loader only logs it, and goes on as nobody."""
    handler = BufferingHandler(capacity=100)
    handler.setLevel(logging.ERROR)
    logging.root.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.root.removeHandler(handler)
