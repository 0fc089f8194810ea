"""Blocks that outlast a swap.

The kernel counts a block itself only if it begins and ends under one plan. Every other is the
agent's alone: each read shows the part of it that has passed since the last. One party keeps that
mark, so nothing is shown twice or lost, however the block's end and the read fall. The block enters
the ledger once: when it is first shown, or when it ends without having been.

A block belongs to the policies that wanted it when it began. An edit of what a policy targets, or
of how it reads stacks, ends its blocks there, as if it had just started.
"""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleetprof.profiles.kinds import RUNNABLE, SLEEPING, UNINTERRUPTIBLE
from fleetprof.profiles.labels import STATE
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.bpfload.layout import layout_of, shared, unpacker
from fleetprof_agent.collectors.offcpu.settings import OffCpuSettings
from fleetprof_agent.collectors.plan import PolicyReading
from fleetprof_agent.collectors.stacks import RawStack

STATES = {
    shared.STATE_SLEEPING: ((STATE, SLEEPING),),
    shared.STATE_UNINTERRUPTIBLE: ((STATE, UNINTERRUPTIBLE),),
    shared.STATE_RUNNABLE: ((STATE, RUNNABLE),),
}
"""The label of each."""
BLOCK_BYTES = layout_of(shared.block).size
unpack_block = unpacker(shared.block)

_Key = tuple[int, int, int]


def monotonic_offset_ns() -> int:
    """What a time namespace adds to the agent's clock, and not to the programs'."""
    try:
        words = Path("/proc/self/timens_offsets").read_text(encoding="ascii").split()
    except OSError:
        return 0
    return int(words[1]) * 1_000_000_000 + int(words[2])


@dataclass(slots=True)
class _Open:
    block: Any
    """A struct block, whose until_ns is zero while it lasts."""
    uid: str
    stack: RawStack | None
    """None if it was lost on its way."""
    shown_until_ns: int
    is_in_ledger: bool = False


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

    def add(self, uid: str, stack: RawStack, block: Any, span: tuple[int, int]) -> None:
        """A wait for a CPU comes at a block's end, and is known only then."""
        reading, (from_ns, to_ns) = self._readings[uid], span
        woken_ns = block.until_ns - block.queued_ns if block.until_ns else to_ns
        woken_ns = min(max(woken_ns, from_ns), to_ns)
        for state, start_ns, end_ns in (
            (STATES[block.state], from_ns, woken_ns),
            (STATES[shared.STATE_RUNNABLE], woken_ns, to_ns),
        ):
            if weight_ns := (end_ns - start_ns) * block.one_in:
                key = stack.labelled(state)
                reading.counts[key] = reading.counts.get(key, 0) + weight_ns
                if uid in self._streaming:
                    entry = (start_ns + self._to_wall_ns, block.thread, weight_ns)
                    reading.timeline[key].append(entry)

    def enter(self, each: _Open, outcome: Ledger) -> None:
        """In its policy's ledger, unless it is there already."""
        if not each.is_in_ledger:
            each.is_in_ledger, ledgers = True, self._readings[each.uid].ledgers
            ledgers[each.block.cpu] = ledgers.get(each.block.cpu, Ledger()) + outcome


class OpenBlocks:
    """For the engine's thread."""

    def __init__(self) -> None:
        self._open: dict[_Key, _Open] = {}
        self._ended: list[Any] = []

    def __len__(self) -> int:
        return len(self._open)

    def note_end(self, record: bytes) -> None:
        self._ended.append(unpack_block(record))

    def take_new(self, epoch: int, lasting: Iterable[Any]) -> list[Any]:
        """Brings the known blocks up to date, and returns those that began in `epoch`.

        Call when that has ended, with the map as it was read before the ring was last drained.
        """
        ended, self._ended = self._ended, []
        seen = {_key(block): block for blocks in (lasting, ended) for block in blocks}
        for key, known in list(self._open.items()):
            if key in seen:
                known.block = seen[key]
            elif not known.block.until_ns:
                del self._open[key]  # The kernel found no room for its end, and counted that.
        return [block for block in seen.values() if block.epoch == epoch]

    def adopt(
        self, blocks: Iterable[Any], uids: Sequence[str], stack_of: Callable[[int], RawStack | None]
    ) -> None:
        """`uids` are those of the plan that they began under."""
        for block in blocks:
            stack = stack_of(block.stack_id)
            self._open[_key(block)] = _Open(block, uids[block.policy], stack, block.since_ns)

    def count(self, counter: BlockCounter, settings: Mapping[str, OffCpuSettings]) -> None:
        """Adds what has passed of each block."""
        for key, each in list(self._open.items()):
            block = each.block
            has_ended = 0 < block.until_ns <= counter.cut_ns
            # An end that the kernel noticed late may lie before what has been shown.
            to_ns = max(block.until_ns if has_ended else counter.cut_ns, each.shown_until_ns)
            if to_ns - block.since_ns >= settings[each.uid].min_block_ns:
                counter.enter(each, _RECORDED if each.stack else _LOST)
                if each.stack:
                    counter.add(each.uid, each.stack, block, (each.shown_until_ns, to_ns))
                each.shown_until_ns = to_ns
            if has_ended:
                counter.enter(each, _SHORT)
                del self._open[key]

    def end_all_of(self, uids: Collection[str], counter: BlockCounter) -> None:
        """For policies that have gone, or that might no longer want their blocks."""
        for key, each in list(self._open.items()) if uids else ():
            if each.uid in uids:
                counter.enter(each, _SHORT)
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


def _key(block: Any) -> _Key:
    return block.task, block.since_ns, block.policy
