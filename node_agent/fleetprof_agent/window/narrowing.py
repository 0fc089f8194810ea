"""Cuts an interval down to what a query may see, with a ledger that still balances.

A dropped sample belongs to no known pod, so whatever part is asked for may have lost it.
"""

from collections import Counter
from dataclasses import replace

from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import FrameKind, Interval, Pod, Stack
from fleetprof_agent.window.jobs import Query


def narrowed(interval: Interval, query: Query) -> Interval:
    filters = (query.namespace, query.workload, query.revision, query.pod, query.container)
    if not query.confined_to and not any(filters):
        return interval
    pods = {pod for pod in {stack.pod for stack in interval.counts} if pod and _matches(pod, query)}
    counts = Counter({stack: n for stack, n in interval.counts.items() if stack.pod in pods})
    timeline = {stack: interval.timeline[stack] for stack in counts} if interval.timeline else {}
    part = replace(interval, counts=counts, timeline=timeline)
    # Exact on-CPU. Off-CPU, blocks are not counted by stack, so they are shared out as time is.
    whole, kept, total = interval.ledger, counts.total(), interval.counts.total()
    recorded = _share(whole.recorded, kept, total) if kept else 0
    if not query.confined_to:
        others = whole.recorded - recorded
        part.ledger = replace(whole, recorded=recorded, filtered=whole.filtered + others)
        return part
    drops = [whole.map_full, whole.buffer_full, whole.missed]
    if query.is_guest:
        # The policy's own figures would tell how busy its other targets were.
        drops = [max(_share(each, kept, total), 1) if each else 0 for each in drops]
        part.cpu_tax = None
    part.ledger = Ledger(recorded + sum(drops), 0, recorded, *drops)
    return part.rewritten(_without_kernel)


def _matches(pod: Pod, query: Query) -> bool:
    kind, _, workload = query.workload.rpartition("/")
    return (
        query.confined_to in ("", pod.namespace)
        and query.namespace in ("", pod.namespace)
        and kind.lower() in ("", pod.workload_kind.lower())
        and (not query.workload or workload == pod.workload != "")
        and query.revision in ("", pod.revision)
        and query.pod in ("", pod.name)
        and query.container in ("", pod.container)
    )


def _share(amount: int, part: int, whole: int) -> int:
    """Rounded up."""
    return -(-amount * part // whole) if whole else 0


def _without_kernel(stack: Stack) -> Stack:
    frames = tuple(frame for frame in stack.frames if frame.kind is not FrameKind.KERNEL)
    return stack._replace(frames=frames)
