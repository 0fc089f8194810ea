"""From a profile's file to its flame graph, and the time that a zoom takes in Chromium."""

import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Row
from fleetprof.profiles.labels import process_labels
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Frame, Interval, Profile, Stack
from fleetprof.profiles.pprof import write_profile
from tools import host
from tools.browser import Browser
from tools.localcluster.daemons import FLEETPROF

_STACKS, _FUNCTIONS, _DEPTH = 100_000, 5000, 24
# Each zoom ends by reading a pixel, which makes the browser finish drawing.
_ZOOMS = """[0, 1, 2, 3, 40, 4000, 0].map(node => {
  const start = performance.now();
  zoom(node);
  graph.canvas.getContext("2d").getImageData(0, 0, 1, 1);
  return performance.now() - start;
})"""


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        small_s, large_s = (_draw(Path(scratch), count) for count in (_STACKS // 10, _STACKS))
        what = f"a flame graph of {_STACKS:,} distinct stacks of {_DEPTH} frames"
        yield Row(what, f"{large_s:.1f} s", "under 5 s", large_s < 5)
        ratio = large_s / small_s
        yield Row("against a tenth as many", f"{ratio:.1f} times", "at most 12", ratio <= 12)
        with Browser() as browser:
            browser.open(Path(scratch, "flame.html"))
            zooms_ms = browser.value(_ZOOMS)
        figure = f"{statistics.median(zooms_ms):.0f} ms, at most {max(zooms_ms):.0f}"
        yield Row("a zoom in it", figure, "under 100 ms", max(zooms_ms) < 100)


def _draw(folder: Path, stacks: int) -> float:
    generator = random.Random(stacks)
    frames = [Frame(f"function_{n}", binary="/bin/server", offset=n) for n in range(_FUNCTIONS)]
    paths = [tuple(generator.choices(frames, k=_DEPTH))]
    # Each stack branches off an earlier one, as in a real program.
    while len(paths) < stacks:
        fresh = generator.randrange(2, _DEPTH // 2)
        paths.append((*generator.choices(frames, k=fresh), *generator.choice(paths)[fresh:]))
    counts = Counter(
        {Stack(path, process_labels("server", 1)): generator.randint(1, 9) for path in paths}
    )
    interval = Interval(0, 10**9, 19, Ledger(counts.total(), 0, counts.total()), counts)
    write_profile(Profile("bench", "node", [interval]), folder / "profile")
    start_s = time.monotonic()
    host.run([*FLEETPROF, "report", folder / "profile", "-o", folder / "flame.html"])
    return time.monotonic() - start_s
