"""Blocks that outlast a swap.

The kernel counts a block itself only if it begins and ends under one plan. Every other is the
agent's alone: each read shows the part of it that has passed since the last. One party keeps that
mark, so nothing is shown twice or lost, however the block's end and the read fall. The block enters
the ledger once: when it is first shown, or when it ends without having been.

A block belongs to the policies that wanted it when it began, until a census finds otherwise.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fleetprof.profiles.kinds import RUNNABLE, SLEEPING, UNINTERRUPTIBLE
from fleetprof.profiles.labels import STATE
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.bpfload.layout import layout_of, shared, unpacker
from fleetprof_agent.collectors.offcpu.settings import OffCpuSettings
from fleetprof_agent.collectors.plan import Plan, PolicyReading, Slot
from fleetprof_agent.collectors.stacks import RawStack

STATES = {
    shared.STATE_SLEEPING: ((STATE, SLEEPING),),
    shared.STATE_UNINTERRUPTIBLE: ((STATE, UNINTERRUPTIBLE),),
    shared.STATE_RUNNABLE: ((STATE, RUNNABLE),),
}
"""The label of each."""
BLOCK_BYTES = layout_of(shared.block).size
unpack_block = unpacker(shared.block)

_NEVER_NS = 1 << 64


def monotonic_offset_ns() -> int:
    """What a time namespace adds to the agent's clock, and not to the programs'."""
    try:
        words = Path("/proc/self/timens_offsets").read_text(encoding="ascii").split()
    except OSError:
        return 0
    return int(words[1]) * 1_000_000_000 + int(words[2])


class View(NamedTuple):
    """How a policy reads stacks."""

    depth: int
    kernel_stacks: bool
    unwind: str

    @classmethod
    def of(cls, slot: Slot) -> "View":
        return cls(slot.stack_depth, slot.kernel_stacks, slot.unwind)


@dataclass(slots=True)
class Wait:
    """One policy's account of a block."""

    block: Any
    """A struct block that ends when this does, and may be another's. Until then until_ns is 0."""
    uid: str
    since_ns: int
    """When the thread left the CPU, which may be long before the policy covered it."""
    shown_until_ns: int
    view: View
    stack: RawStack | None = None
    """None if it was lost on its way."""
    one_in: int = 1
    covered_until_ns: int = 0
    """Zero while the policy targets the thread."""
    is_in_ledger: bool = False
    is_to_be_read_again: bool = False

    def is_read_as(self, view: View, cgroup_id: int, covering: Collection[str]) -> bool:
        stack = None if self.is_to_be_read_again else self.stack
        place = stack and (stack.cgroup_id, set(stack.covered_by))
        return self.view == view and place == (cgroup_id, set(covering))


class BlockCounter:
    """Adds parts of blocks to the policies' readings. Its times are the kernel's."""

    def __init__(
        self, readings: Mapping[str, PolicyReading], streaming: Collection[str], cut_s: float
    ) -> None:
        self._readings, self._streaming = readings, streaming
        offset_ns = monotonic_offset_ns()
        self.cut_ns = round(cut_s * 1e9) - offset_ns
        """Where the reading ends."""
        self._to_wall_ns = time.time_ns() - time.monotonic_ns() + offset_ns

    def add(self, wait: Wait, to_ns: int) -> None:
        """What has not been shown. A wait for a CPU comes at its end, and is known only then."""
        block, reading, from_ns = wait.block, self._readings[wait.uid], wait.shown_until_ns
        woken_ns = block.until_ns - block.queued_ns if block.until_ns else to_ns
        woken_ns = min(max(woken_ns, from_ns), to_ns)
        for state, start_ns, end_ns in (
            (STATES[block.state], from_ns, woken_ns),
            (STATES[shared.STATE_RUNNABLE], woken_ns, to_ns),
        ):
            if wait.stack and (weight_ns := (end_ns - start_ns) * wait.one_in):
                key = wait.stack.labelled(state)
                reading.counts[key] = reading.counts.get(key, 0) + weight_ns
                if wait.uid in self._streaming:
                    entry = (start_ns + self._to_wall_ns, block.thread, weight_ns)
                    reading.timeline[key].append(entry)

    def enter(self, uid: str, cpu: int, outcome: Ledger) -> None:
        ledgers = self._readings[uid].ledgers
        ledgers[cpu] = ledgers.get(cpu, Ledger()) + outcome


class OpenBlocks:
    """For the engine's thread."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, int, str], Wait] = {}
        """By the task and the start of the block that the kernel has, and the UID."""
        self._ended: list[Any] = []
        self._owed: list[tuple[str, int, Ledger]] = []
        """Outcomes that came about between two readings, with their UIDs and CPUs."""

    def __len__(self) -> int:
        return len(self._open)

    def note_end(self, record: bytes) -> None:
        self._ended.append(unpack_block(record))

    def take_new(self, epoch: int, lasting: Iterable[Any]) -> list[Any]:
        """Brings the known blocks up to date, and returns those that began in `epoch`.

        Call when that has ended, with the map as it was read before the ring was last drained.
        """
        ended, self._ended = self._ended, []
        blocks = [*lasting, *ended]
        seen = {(block.task, block.since_ns): block for block in blocks}
        for key, known in list(self._open.items()):
            if key[:2] in seen:
                known.block = seen[key[:2]]
            elif not known.block.until_ns:
                # The kernel found no room for its end, and counted that if it knew whose it was.
                del self._open[key]
                if not known.block.policy_id:
                    self._owed.append((known.uid, known.block.cpu, _LOST))
        new = {(b.task, b.since_ns, b.policy): b for b in blocks if b.epoch == epoch}
        return list(new.values())

    def adopt(
        self, blocks: Iterable[Any], plan: Plan, stack_of: Callable[[int], RawStack | None]
    ) -> None:
        """They began under this plan."""
        policies = [(uid, View.of(slot)) for uid, slot in plan.slots.items()]
        for block in blocks:
            (uid, view), since_ns = policies[block.policy], block.since_ns
            stack = stack_of(block.stack_id)
            self.add(Wait(block, uid, since_ns, since_ns, view, stack, block.one_in))

    def add(self, wait: Wait) -> None:
        self._open[wait.block.task, wait.block.since_ns, wait.uid] = wait

    def find(self, uid: str, task: int, starts_ns: Iterable[int]) -> Wait | None:
        """The policy's wait on whichever of these blocks of a task."""
        return next(filter(None, (self._open.get((task, at, uid)) for at in starts_ns)), None)

    def lose(self, uid: str, cpu: int) -> None:
        """A wait for whose marker the map had no room."""
        self._owed.append((uid, cpu, _UNMARKED))

    def end(self, wait: Wait, at_ns: int) -> None:
        """For its policy alone, and no earlier than it has been shown."""
        wait.covered_until_ns = wait.covered_until_ns or max(at_ns, wait.shown_until_ns)

    def end_all_of(self, uids: Collection[str]) -> None:
        for each in self._open.values():
            if each.uid in uids:
                self.end(each, 0)

    def count(
        self,
        counter: BlockCounter,
        settings: Mapping[str, OffCpuSettings],
        held_back: Collection[str],
        leaving: Collection[str],
    ) -> None:
        """Adds what has passed of each block, but for lasting ones of the policies `held_back`."""
        owed, self._owed = self._owed, []
        for entry in owed:
            counter.enter(*entry)
        for key, each in list(self._open.items()):
            block, uid = each.block, each.uid
            end_ns = min(block.until_ns or _NEVER_NS, each.covered_until_ns or _NEVER_NS)
            has_ended = end_ns <= counter.cut_ns or uid in leaving
            if uid in held_back and not has_ended:
                continue
            # An end that the kernel noticed late may lie before what has been shown.
            to_ns = max(min(end_ns, counter.cut_ns), each.shown_until_ns)
            if is_long := to_ns - each.since_ns >= settings[uid].min_block_ns:
                counter.add(each, to_ns)
                each.shown_until_ns = to_ns
            if (is_long or has_ended) and not each.is_in_ledger:
                each.is_in_ledger = True
                outcome = _RECORDED if each.stack else _LOST
                counter.enter(uid, block.cpu, outcome if is_long else _SHORT)
            if has_ended:
                del self._open[key]

    def let_go_of_tables(self) -> None:
        """Call when the table of stacks is replaced, lest a long sleep keep all of it alive."""
        copies: dict[RawStack, RawStack] = {}
        for each in self._open.values():
            if each.stack:
                if each.stack not in copies:
                    copies[each.stack] = each.stack.on_its_own(STATES.values())
                each.stack = copies[each.stack]


_RECORDED, _SHORT, _LOST = Ledger(1, recorded=1), Ledger(1, short=1), Ledger(1, buffer_full=1)
_UNMARKED = Ledger(1, map_full=1)
