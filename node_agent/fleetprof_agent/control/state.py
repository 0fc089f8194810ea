"""What the agent keeps on the host, so that it goes on after a restart with the operator away.

The folder outlives an uninstall, and policies may be deleted while no agent runs. So the stored
assignment names the installation that it came from: the UID of the agents' ServiceAccount, which
every install makes anew and no upgrade or restart changes.
"""

import base64
import errno
import fcntl
import json
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format

from fleetprof.api import agent_pb2
from fleetprof.base.private_files import write_privately
from fleetprof.errors import FleetprofError
from fleetprof_agent.assignment import AssignedPolicy, PolicyHistory, policy_from
from fleetprof_agent.budgets.enforcer import Breach
from fleetprof_agent.engine.snapshot import PolicyFacts
from fleetprof_agent.system.host import boot_id
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.state_files import set_aside

VERSION = 1
_BREACH_SAVED_EVERY_S = 60
_DISK_TROUBLE = (errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EIO)
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, json_format.ParseError)

logger = logging.getLogger(__name__)


def installation_of(token: str) -> str:
    """Empty unless it is a ServiceAccount's token. It is our own, and so needs no verifying."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return str(claims["kubernetes.io"]["serviceaccount"]["uid"])
    except _UNREADABLE:
        return ""


class StateFolder:
    """Holds a lock on the folder until the process ends. A failing disk does not stop it."""

    def __init__(self, root: Path, installation: str = "") -> None:
        self._installation = installation
        self._folder = root / f"v{VERSION}"
        self.profiles = self._folder / "profiles"
        self._file = self._folder / "assignment.json"
        self._saved: object = None
        self._lock_fd: int | None = None
        self._has_failed = False
        self.problems: list[Problem] = []
        self.is_of_another_installation = False
        """Of what `load` gave."""
        try:
            self._make_and_lock()
        except BlockingIOError:
            message = (
                f"another agent is using {root}; stop it, or give this one its own --state-dir"
            )
            raise FleetprofError(message) from None
        except OSError as error:
            if error.errno not in _DISK_TROUBLE:
                raise FleetprofError(f"cannot use --state-dir {root}: {error.strerror}") from None

    def load(self) -> list[AssignedPolicy]:
        try:
            stored = json.loads(self._file.read_bytes())
            if stored["version"] > VERSION:
                self.problems.append(set_aside(self._file, int(stored["version"])))
                return []
            installations = {stored.get("installation", ""), self._installation} - {""}
            self.is_of_another_installation = len(installations) > 1
            # The first release keeps tenants' policies in a list of their own.
            policies = (*stored["policies"], *stored.get("confinedPolicies", ()))
            same_boot, offset_s = stored["bootID"] == boot_id(), _wall_offset_s()
            # Within a boot, the wall clock may have been set since, and the other has not.
            offset_s = stored.get("wallOffset", offset_s) if same_boot else offset_s
            return [_loaded(each, same_boot, offset_s) for each in policies]
        except FileNotFoundError:
            return []
        except _UNREADABLE as error:
            logger.error(
                "the stored assignment is unreadable; waiting for the operator's",
                extra={"path": self._file, "error": repr(error)},
            )
            return []

    def is_behind(self, policies: Mapping[str, PolicyFacts]) -> bool:
        """Also after a save that failed, or once the folder has been emptied."""
        return _worth_saving(policies) != self._saved or not self._file.exists()

    def save(self, policies: Mapping[str, PolicyFacts]) -> None:
        stored = [_stored(facts.policy, facts.history) for facts in policies.values()]
        head = {"version": VERSION, "bootID": boot_id(), "wallOffset": _wall_offset_s()}
        content = json.dumps(
            head | {"installation": self._installation, "policies": stored}
        ).encode()
        try:
            self._make_and_lock()
            try:
                write_privately(self._file, content)
            except OSError:
                # An outdated one would bring deleted policies back, and a full disk needs space.
                self._file.unlink(missing_ok=True)
                write_privately(self._file, content)
            self._saved, self._has_failed = _worth_saving(policies), False
        except OSError as error:
            if not self._has_failed:
                logger.error("could not store the assignment", extra={"error": error})
            self._has_failed = True

    def _make_and_lock(self) -> None:
        """Again, if the folder that is locked has been deleted."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._lock_fd is not None:
            if os.path.samestat(os.fstat(self._lock_fd), self._folder.stat()):
                return
            os.close(self._lock_fd)
            self._lock_fd = None
        fd = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(fd)
            raise
        self._lock_fd = fd


def _worth_saving(policies: Mapping[str, PolicyFacts]) -> object:
    """A breach that goes on is new in every interval, and is stored only now and then."""
    kept = []
    for facts in policies.values():
        pins, suspension, breach = facts.history
        ongoing = breach and (breach.details.reason, breach.at_s // _BREACH_SAVED_EVERY_S)
        kept.append((facts.policy, pins, suspension, ongoing))
    return kept


def _stored(policy: AssignedPolicy, history: PolicyHistory) -> dict[str, object]:
    return {
        "uid": policy.uid,
        "name": policy.name,
        "namespace": policy.scope.namespace,
        "selectedNamespaces": sorted(policy.scope.selected_namespaces),
        "generation": policy.generation,
        "spec": policy.spec_json,
        "expiresAt": None if policy.deadline_s is None else policy.deadline_s + _wall_offset_s(),
        "createdAt": None if policy.created_s is None else policy.created_s + _wall_offset_s(),
        "processes": dict(history.pins),
        "suspension": _stored_breach(history.suspension),
        "lastBreach": _stored_breach(history.last_breach),
    }


def _loaded(stored: dict[str, Any], same_boot: bool, offset_s: float) -> AssignedPolicy:
    expires_at, now_s = stored["expiresAt"], time.monotonic() + offset_s
    policy = agent_pb2.AssignedPolicy(
        uid=stored["uid"],
        name=stored["name"],
        namespace=stored.get("namespace"),
        selected_namespaces=stored.get("selectedNamespaces"),
        generation=stored["generation"],
        spec_json=stored["spec"],
        remaining_s=None if expires_at is None else expires_at - now_s,
        age_s=None if stored.get("createdAt") is None else now_s - stored["createdAt"],
    )
    # No process outlives a boot, and start times count from it.
    pins = {int(pid): start if same_boot else None for pid, start in stored["processes"].items()}
    breaches = (_breach(stored.get(key), offset_s) for key in ("suspension", "lastBreach"))
    return policy_from(policy, PolicyHistory(pins, *breaches))


def _stored_breach(breach: Breach | None) -> dict[str, object] | None:
    if breach is None:
        return None
    return {"at": breach.at_s + _wall_offset_s(), **json_format.MessageToDict(breach.details)}


def _breach(stored: dict[str, Any] | None, offset_s: float) -> Breach | None:
    if stored is None:
        return None
    details = json_format.ParseDict(stored, agent_pb2.Breach(), ignore_unknown_fields=True)
    return Breach(details, stored["at"] - offset_s)


def _wall_offset_s() -> float:
    """The monotonic clock starts again at each boot, so stored times are by the wall clock."""
    return time.time() - time.monotonic()
