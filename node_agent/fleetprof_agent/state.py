"""What the agent keeps on the host, so that it goes on after a restart with the operator away."""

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
from fleetprof.errors import FleetprofError
from fleetprof.private_files import write_privately
from fleetprof_agent.budgets.warden import Breach
from fleetprof_agent.host import boot_id
from fleetprof_agent.orders import Memory, Order, order_from
from fleetprof_agent.snapshot import PolicyFacts

VERSION = 1
_CONFINED = "confinedPolicies"
"""Those that reach less than their spec says. An agent too old to confine them never sees them."""
_BREACH_SAVED_EVERY_S = 60
_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, json_format.ParseError)

logger = logging.getLogger(__name__)


class StateFolder:
    """Holds a lock on the folder until the process ends."""

    def __init__(self, root: Path, excludes_namespaces: bool = False) -> None:
        self._excludes_namespaces = excludes_namespaces
        folder = root / f"v{VERSION}"
        self.profiles = folder / "profiles"
        self._file = folder / "assignment.json"
        self._saved: object = None
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = (
                f"another agent is using {root}; stop it, or give this one its own --state-dir"
            )
            raise FleetprofError(message) from None
        except OSError as error:
            raise FleetprofError(f"cannot use --state-dir {root}: {error.strerror}") from None

    def load(self) -> list[Order]:
        try:
            stored = json.loads(self._file.read_bytes())
            if stored["version"] != VERSION:
                raise ValueError(f"its version is {stored['version']}, not {VERSION}")
            policies = (*stored["policies"], *stored.get(_CONFINED, ()))
            same_boot, offset_s = stored["bootID"] == boot_id(), _wall_offset_s()
            # Within a boot, the wall clock may have been set since, and the other has not.
            offset_s = stored.get("wallOffset", offset_s) if same_boot else offset_s
            return [_order(each, same_boot, offset_s) for each in policies]
        except FileNotFoundError:
            return []
        except _UNREADABLE as error:
            logger.error(
                "the stored assignment is unreadable; waiting for the operator's",
                extra={"path": self._file, "error": repr(error)},
            )
            return []

    def is_behind(self, policies: Mapping[str, PolicyFacts]) -> bool:
        """Also after a save that failed."""
        return _gist(policies) != self._saved

    def save(self, policies: Mapping[str, PolicyFacts]) -> None:
        lists: dict[str, list[object]] = {"policies": [], _CONFINED: []}
        for facts in policies.values():
            is_confined = self._excludes_namespaces or facts.order.is_tenant
            lists[_CONFINED if is_confined else "policies"].append(
                _stored(facts.order, facts.memory)
            )
        head = {"version": VERSION, "bootID": boot_id(), "wallOffset": _wall_offset_s()}
        content = json.dumps(head | lists).encode()
        try:
            try:
                write_privately(self._file, content)
            except OSError:
                # An outdated one would bring deleted policies back, and a full disk needs its room.
                self._file.unlink(missing_ok=True)
                write_privately(self._file, content)
            self._saved = _gist(policies)
        except OSError as error:
            logger.error("could not store the assignment", extra={"error": error})


def _gist(policies: Mapping[str, PolicyFacts]) -> object:
    """A breach that goes on is new in every interval, and is stored only now and then."""
    gist = []
    for facts in policies.values():
        pins, suspension, breach = facts.memory
        ongoing = breach and (breach.details.reason, breach.at_s // _BREACH_SAVED_EVERY_S)
        gist.append((facts.order, pins, suspension, ongoing))
    return gist


def _stored(order: Order, memory: Memory) -> dict[str, object]:
    return {
        "uid": order.uid,
        "name": order.name,
        "namespace": order.scope.namespace,
        "selectedNamespaces": sorted(order.scope.selected_namespaces),
        "generation": order.generation,
        "spec": order.spec_json,
        "expiresAt": None if order.deadline_s is None else order.deadline_s + _wall_offset_s(),
        "processes": dict(memory.pins),
        "suspension": _stored_breach(memory.suspension),
        "lastBreach": _stored_breach(memory.last_breach),
    }


def _order(stored: dict[str, Any], same_boot: bool, offset_s: float) -> Order:
    expires_at, now_s = stored["expiresAt"], time.monotonic() + offset_s
    policy = agent_pb2.AssignedPolicy(
        uid=stored["uid"],
        name=stored["name"],
        namespace=stored.get("namespace"),
        selected_namespaces=stored.get("selectedNamespaces"),
        generation=stored["generation"],
        spec_json=stored["spec"],
        remaining_s=None if expires_at is None else max(expires_at - now_s, 0),
    )
    # No process outlives a boot, and start times count from it.
    pins = {int(pid): start if same_boot else None for pid, start in stored["processes"].items()}
    breaches = (_breach(stored.get(key), offset_s) for key in ("suspension", "lastBreach"))
    return order_from(policy, Memory(pins, *breaches))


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
