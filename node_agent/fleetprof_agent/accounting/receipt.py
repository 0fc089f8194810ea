"""What the accounts are told of each part of a profile that leaves for the writer."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import NamedTuple

from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.accounting.quality import Quality


class Written(NamedTuple):
    quality: Quality
    is_stored: bool = True


class Receipt(NamedTuple):
    """It holds none of the part's stacks, so that they are freed once they are written."""

    kind: ProfileKind
    weight: int
    ledgers: Mapping[int, Ledger]
    """By CPU, as the profile has them."""
    overflow: dict[int, Ledger]
    """Entries that turn the samples into drops, where the writer had no room for them."""
    is_judged: bool
    """Whether its quality is the policy's: that of the first of its kinds."""
    written: Future[Written] | None
    """None if the writer did not even take its ledger."""
