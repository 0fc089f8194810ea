"""Profiles of a known shape."""

from collections import Counter

from fleetprof.profiles import merge
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.labels import process_labels
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import (
    INCOMPLETE,
    TRUNCATED,
    Frame,
    FrameKind,
    Interval,
    Profile,
    Stack,
)

START_NS = 1_767_607_200 * 10**9  # 2026-01-05T10:00:00Z
TEN_SECONDS_NS = 10 * 10**9

MAIN = Frame("main", FrameKind.NATIVE, "/usr/bin/shop", "c0ffee", 0x1100)
PRICE = Frame("price", FrameKind.NATIVE, "/usr/bin/shop", "c0ffee", 0x1200)
UNNAMED = Frame("libc.so.6+0x2724a", FrameKind.NATIVE, "/usr/lib/libc.so.6", "93ac61", 0x2724A)
VFS_READ = Frame("vfs_read", FrameKind.KERNEL, "[kernel]", "34dadc")


def stack(*frames, process="shop", pid=4242, state=""):
    return Stack(frames, process_labels(process, pid, state=state))


def interval(number, counts, frequency_hz=19, filtered=0, **drops):
    """The `number`th span of ten seconds."""
    recorded = sum(counts.values())
    ledger = Ledger(recorded + filtered + sum(drops.values()), filtered, recorded, **drops)
    start_ns = START_NS + number * TEN_SECONDS_NS
    return Interval(start_ns, TEN_SECONDS_NS, frequency_hz, ledger, Counter(counts))


def streamed(number, timeline, *args, **drops):
    """The same in Stream mode."""
    made = interval(
        number, {key: len(moments) for key, moments in timeline.items()}, *args, **drops
    )
    made.timeline = {key: list(moments) for key, moments in timeline.items()}
    return made


def blocked(number, counts, recorded=10, one_in=1, **others):
    """The same off-CPU: `counts` are nanoseconds, of stacks that have a state."""
    ledger = Ledger(recorded + sum(others.values()), recorded=recorded, **others)
    return Interval(
        START_NS + number * TEN_SECONDS_NS,
        TEN_SECONDS_NS,
        0,
        ledger,
        Counter(counts),
        kind=ProfileKind.OFF_CPU,
        min_block_ns=10**6,
        one_in=one_in,
    )


def checkout():
    """What tests/common/profiles/fixtures/version-1.pprof holds. Don't change it."""
    sound = {
        stack(PRICE, MAIN, UNNAMED): 120,
        stack(VFS_READ, MAIN, UNNAMED): 50,
        stack(PRICE, PRICE, TRUNCATED): 15,
        stack(UNNAMED, INCOMPLETE, pid=4243): 5,
    }
    lossy = {stack(PRICE, MAIN, UNNAMED): 900}
    return Profile(
        "checkout",
        "worker-1",
        [
            interval(0, sound, filtered=30),
            interval(1, lossy, 97, map_full=60, buffer_full=7, missed=3),
            interval(2, {}, 97),
        ],
    )


def compact(intervals):
    joined = []
    for each in intervals:
        merge.append(joined, each)
    return joined
