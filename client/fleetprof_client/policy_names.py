"""How a user names a policy of either kind, as kubectl spells it."""

from typing import NamedTuple

from fleetprof.api.names import (
    GROUP,
    NAMESPACE_NAME,
    POD_POLICY_KIND,
    POD_POLICY_PLURAL,
    POLICY_KIND,
    POLICY_PLURAL,
)
from fleetprof.api.values import show
from fleetprof.errors import BadInputError

_KINDS = {
    **dict.fromkeys(("pp", POLICY_KIND.lower(), POLICY_PLURAL), POLICY_KIND),
    **dict.fromkeys(("ppp", POD_POLICY_KIND.lower(), POD_POLICY_PLURAL), POD_POLICY_KIND),
}


class PolicyName(NamedTuple):
    name: str
    kind: str | None
    """None for a bare NAME."""
    namespace: str | None


def checked_namespace(namespace: str | None) -> str | None:
    try:
        return NAMESPACE_NAME.check(namespace) if namespace else None
    except ValueError as error:
        raise BadInputError(f"the namespace {show(namespace)} {error}") from None


def policy_name(argument: str, namespace: str | None = None) -> PolicyName:
    """Reads NAME, pp/NAME, ppp/NAME, ppp/NAMESPACE/NAME, or what `kubectl get -o name` prints."""
    *before, name = argument.split("/")
    kind = _KINDS.get(before[0].lower().removesuffix(f".{GROUP}")) if before else None
    if not name or len(before) > {None: 0, POLICY_KIND: 1, POD_POLICY_KIND: 2}[kind]:
        raise BadInputError(
            f"{show(argument)} does not name a policy. Write NAME or pp/NAME, or ppp/NAME with -n."
        )
    if before[1:] and namespace not in (None, before[1]):
        raise BadInputError(f"{show(argument)} is not in the namespace that -n names, {namespace}.")
    return PolicyName(name, kind, checked_namespace(before[1] if before[1:] else namespace))


def label_of(namespace: str | None, name: str) -> str:
    """What tells a policy from every other, of either kind."""
    return f"{namespace}/{name}" if namespace else name


def reference(label: str) -> str:
    """As `fleetprof status` takes it."""
    return f"{'ppp' if '/' in label else 'pp'}/{label}"
