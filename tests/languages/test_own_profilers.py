"""JFR, Node's --cpu-prof and rbspy watch the same cart at the same time as the engine does.

They sample by the wall clock, so they need a quiet machine, and many seconds.
"""

import json
import re
import signal
import subprocess
from collections import Counter

import pytest

from tests.support import not_emulated
from tests.support.languages import TIMEOUT_S, finish, let_work, start_cart, watched
from tests.support.waiting import wait_for
from tools import host
from tools.languages import find_rbspy
from tools.shops.builds import Build
from tools.shops.quality import where
from tools.shops.shape import SHARES, Shape

pytestmark = [pytest.mark.bpf, pytest.mark.slow, not_emulated.TOO_LONG]
SECONDS = 10
_EVERY_MILLISECOND = """<?xml version="1.0"?>
<configuration version="2.0"><event name="jdk.ExecutionSample">
<setting name="enabled">true</setting><setting name="period">1 ms</setting>
</event></configuration>"""


def by_jfr(container, build):
    (container.folder / "often.jfc").write_text(_EVERY_MILLISECOND)
    flag = "-XX:StartFlightRecording=settings=/app/often.jfc,filename=/app/cart.jfr"
    start_cart(container, build, seconds=SECONDS, flags=[flag])
    wait_for(lambda: container.has_ended, TIMEOUT_S)
    jfr = [build.program.with_name("jfr"), "print", "--stack-depth", "64"]
    events = host.run([*jfr, container.folder / "cart.jfr"]).stdout.split("jdk.ExecutionSample")
    return Counter(frozenset(re.findall(r"shop\.Cart\.(\w+)", each)) for each in events)


def by_cpu_prof(container, build):
    # In Node.js 20, it gives the time of these inlined functions to their caller.
    flags = [
        "--cpu-prof",
        "--cpu-prof-dir=/app",
        *["--no-turbo-inlining"] * (build.version == "20"),
    ]
    start_cart(container, build, seconds=SECONDS, flags=flags)
    wait_for(lambda: container.has_ended, TIMEOUT_S)
    profile = json.loads(next(container.folder.glob("*.cpuprofile")).read_text())
    callers, functions = {}, {}
    for node in profile["nodes"]:  # A parent comes before its children.
        own = {node["callFrame"]["functionName"]}
        functions[node["id"]] = callers.get(node["id"], frozenset()) | own
        callers |= dict.fromkeys(node.get("children", ()), functions[node["id"]])
    return Counter(functions[each] for each in profile["samples"])


def by_rbspy(container, build):
    start_cart(container, build)
    folded = container.folder / "rbspy.folded"
    flags = [f"--pid={container.pids[0]}", "--rate=299", "--nonblocking", "--silent"]
    files = ["--format=collapsed", f"--file={folded}", f"--raw-file={folded}.raw"]
    with subprocess.Popen([find_rbspy(), "record", *flags, *files]) as rbspy:
        try:
            let_work(container, SECONDS / 2)
        finally:
            rbspy.send_signal(signal.SIGINT)
    counts = Counter()
    for line in folded.read_text().splitlines():
        counts[frozenset(re.findall(r"(\w+) - ", line))] += int(line.split()[-1])
    return counts


@pytest.mark.parametrize(
    ("build", "profile"),
    [
        *((Build("java", version), by_jfr) for version in ("11", "17", "25")),
        *((Build("node", version), by_cpu_prof) for version in ("20", "26")),
        *((Build("ruby", version), by_rbspy) for version in ("3.1", "3.4")),
    ],
    ids=lambda each: getattr(each, "__name__", str(each)),
)
def test_shares_agree_with_the_runtimes_own_profiler(build, profile):
    with watched() as (node, container):
        stacks = profile(container, build)
        counts = where(finish(node, container, build).counts, Shape(build).is_priced)
    ours = Shape(build).shares(counts)
    priced = Counter({names: n for names, n in stacks.items() if {"serve", "price"} <= names})
    assert min(priced.total(), counts.total()) >= 1000
    theirs = {w: sum(n for s, n in priced.items() if w in s) / priced.total() for w in SHARES}
    print(f"{build}: ours {ours}, theirs {theirs}")
    assert ours == pytest.approx(theirs, abs=0.03)
