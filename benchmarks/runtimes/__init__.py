"""What the frames of Java, Node.js, Ruby and PHP cost, and how whole they are."""

from collections.abc import Iterator

from benchmarks.bench import Row
from benchmarks.runtimes import footprint, frameworks, walks
from benchmarks.solo import Ground


def run() -> Iterator[Row]:
    for part in (walks.run, footprint.without_runtimes, footprint.large_jvm, frameworks.run):
        with Ground() as ground:
            yield from part(ground)
