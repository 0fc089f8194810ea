"""Real compilers that write perf maps, sampled by the real engine, with the manual's flags."""

import re
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from fleetprof.profiles.model import FrameKind
from fleetprof_agent.engine import run
from fleetprof_agent.runtimes.adopter import Adopter
from fleetprof_agent.runtimes.adoption import UnsupportedError
from tests.support import not_emulated
from tests.support.engine import counts_of, names, spec
from tests.support.workloads import SOURCES
from tools import jit_compilers, languages
from tools.shops.quality import is_complete, quality_of, share, where, worst

pytestmark = [pytest.mark.bpf, pytest.mark.shares, not_emulated.TOO_LONG]

ERLANG, DOTNET = FrameKind("erlang"), FrameKind("dotnet")
NODE_FLAGS = ("--perf-basic-prof", "--interpreted-frames-native-stack")
JAVA_FLAGS = (
    *("-XX:+PreserveFramePointer", "-XX:CompileCommand=quiet"),
    "-XX:CompileCommand=dontinline,Hot::*",
)
# Its working folder stays the test's, whatever hides it.
OWN_TMP = ("sh", "-c", 'mount -t tmpfs none /tmp && cp ./* /tmp && exec "$@"', "sh")
MOUNTS = ("unshare", "--mount", "--propagation=private")
CONTAINER = (*MOUNTS, "--pid", "--kill-child", "--mount-proc")
ERLANGS = [
    pytest.param(each, marks=() if each == languages.SYSTEM else pytest.mark.slow)
    for each in jit_compilers.ERLANG_VERSIONS
]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def unknown_version(monkeypatch):
    """Injected fault: no reader knows the JVM or Node.js, which leaves them to their maps."""

    def refuse(*_):
        raise UnsupportedError("a later version")

    monkeypatch.setattr(Adopter, "_adopt", refuse)


@pytest.fixture
def sample(engine, workloads):
    def start(*command, hz=499, namespaces=CONTAINER, unwind="Auto"):
        policy = spec(hz, cgroups=[workloads.cgroup("jit")])
        policy["sampling"]["unwind"] = unwind
        workload = workloads.hold("jit", *namespaces, *OWN_TMP, *command)
        engine.apply(p=policy)
        return policy, workload.go()

    return start


def erlang(version, entry, flags=("+JPperf", "true")):
    erl, modules = jit_compilers.erlang_command(version), [SOURCES / "jit/shop.erl"]
    for colour in ("red", "tan"):
        modules.append(Path(f"{colour}.erl"))
        spin = "spin(0) -> 0; spin(Steps) -> spin(Steps - 1)."
        modules[-1].write_text(f"-module({colour}). -export([spin/1]). {spin}\n")
    steps = "".join(f'{{ok, _}} = compile:file("{each}"), ' for each in modules)
    subprocess.run([*erl, "-eval", f"{steps}halt()."], check=True)
    # Idle schedulers would spin, and take a share of their own.
    idle = ("+sbwt", "none", "+sbwtdcpu", "none", "+sbwtdio", "none")
    return [*erl, *flags, *idle, "-pa", "/tmp", "-s", "shop", entry]


def has(name):
    return lambda stack: name in names(stack)


def samples_in(engine, name, since_ns=None):
    return where(counts_of(engine.profiles["p"], since_ns), has(name)).total()


def once_warm(engine, name, samples):
    """What is sampled after its start, when it has come to this function and has its tables."""
    engine.wait(lambda: samples_in(engine, name) >= 100, name)
    since_ns = time.time_ns()
    engine.wait(lambda: sum(counts_of(engine.profiles["p"], since_ns).values()) >= samples)
    return counts_of(engine.profiles["p"], since_ns)


def assert_whole_and_named(counts, kind):
    quality = quality_of(counts, kind)
    assert quality.complete >= 0.99, worst(counts, lambda stack: not is_complete(stack))
    assert quality.named >= 0.99, str(quality)


def assert_shares(counts, caller, *functions):
    counts = where(counts, lambda stack: set(functions).intersection(names(stack)))
    shares = [share(counts, has(each)) for each in functions]
    assert shares == pytest.approx([0.6, 0.3, 0.1], abs=0.03)
    assert share(counts, has(caller)) >= 0.99, worst(counts, lambda stack: not has(caller)(stack))


@pytest.mark.parametrize("version", ERLANGS)
def test_erlang_has_whole_stacks_and_its_known_shares(version, engine, sample):
    sample(*erlang(version, "main"), hz=997)
    counts = once_warm(engine, "shop:price/0", 4500)
    assert_whole_and_named(counts, ERLANG)
    assert_shares(counts, "shop:checkout/0", "shop:price/0", "shop:tax/0", "shop:ship/0")


@pytest.mark.parametrize("version", ERLANGS)
def test_time_in_erlangs_vm_has_its_callers(version, engine, sample):
    sample(*erlang(version, "in_the_vm", ("+JPperf", "map")))
    counts = once_warm(engine, "shop:digest/1", 800)
    assert_whole_and_named(counts, ERLANG)
    in_the_vm = where(counts, lambda stack: stack.frames[0].kind is FrameKind.NATIVE)
    assert in_the_vm.total() > 0.3 * counts.total()
    assert share(in_the_vm, has("shop:digest/1")) > 0.5


@pytest.mark.parametrize("version", ERLANGS)
def test_a_module_in_the_memory_of_a_purged_one_lends_it_no_name(version, engine, sample):
    def turn_to(colour):
        Path("next").write_text(colour)
        Path("next").rename("colour")

    turn_to("red")
    _, workload = sample(*erlang(version, "reloading"), hz=199)
    for colour in ("red", "tan", "red"):
        turn_to(colour)
        goal = samples_in(engine, f"{colour}:spin/1") + 30
        engine.wait(lambda: samples_in(engine, f"{colour}:spin/1") >= goal, colour)  # noqa: B023
    listed = Path(f"/proc/{child_of(workload)}/root/tmp/perf-1.map").read_text()
    addresses = re.findall(r"(?m)^(\S+) \S+ \$(?:red|tan):spin/1$", listed)
    assert len(addresses) == 3 > len(set(addresses))

    pairs = Counter()
    for stack, count in engine.counts("p").items():
        calls = " ".join(names(stack, ERLANG))
        if found := re.match(r"(\w+):spin/1 shop:run_(\w+)/0", calls):
            pairs[found.groups()] += count
    assert set(pairs) == {("red", "red"), ("tan", "tan")}


def test_erlang_without_a_map_is_told_the_flag(engine, sample):
    sample(*erlang(languages.SYSTEM, "main", ()), hz=199)
    assert "+JPperf map" in culprit(engine, "PerfMapMissing")


@pytest.mark.slow
@pytest.mark.parametrize("version", jit_compilers.DOTNET_VERSIONS)
def test_dotnet_has_whole_stacks_and_its_known_shares_in_every_tier(version, engine, sample):
    jit_compilers.compile_csharp(version, SOURCES / "jit/Shop.cs", Path("Shop.dll"))
    dotnet = jit_compilers.dotnet_command(version)
    sample("env", "DOTNET_PerfMapEnabled=3", *dotnet, "/tmp/Shop.dll", hz=997)
    counts = once_warm(engine, "Shop.Cart.Price", 4500)
    assert_whole_and_named(counts, DOTNET)
    assert_shares(counts, "Shop.Cart.Main", "Shop.Cart.Price", "Shop.Cart.Tax", "Shop.Cart.Ship")
    own = {name for stack in engine.counts("p") for name in names(stack) if "Shop" in name}
    written = {"Main", "Main.lambda", "Price", "Ship", "Spin", "Tax", ".cctor", ".ctor"}
    assert {name.removeprefix("Shop.Cart.") for name in own} <= written


@pytest.mark.slow
def test_dotnet_without_a_map_is_told_the_setting(engine, sample):
    version = jit_compilers.DOTNET_VERSIONS[-1]
    jit_compilers.compile_csharp(version, SOURCES / "jit/Shop.cs", Path("Shop.dll"))
    sample(*jit_compilers.dotnet_command(version), "/tmp/Shop.dll", hz=199)
    assert "DOTNET_PerfMapEnabled=3" in culprit(engine, "PerfMapMissing")


def culprit(engine, reason):
    def messages():
        culprits = engine.report("p").measurement.quality.culprits
        return " ".join(each.message for each in culprits if each.reason == reason)

    return engine.wait(messages, reason)


def child_of(workload):
    return Path(f"/proc/{workload.pid}/task/{workload.pid}/children").read_text().strip()


@pytest.mark.parametrize(
    ("namespaces", "unwind"), [(CONTAINER, "Auto"), (MOUNTS, "FramePointer")], ids=["pod", "host"]
)
def test_a_node_js_that_has_no_reader(
    namespaces, unwind, unknown_version, engine, workloads, sample, monkeypatch
):
    shutil.copy(SOURCES / "jit/hot.js", ".")
    node = (languages.find_node(), *NODE_FLAGS, "/tmp/hot.js")
    policy, workload = sample(*node, hz=199, namespaces=namespaces, unwind=unwind)
    engine.wait(lambda: samples_in(engine, "early") >= 50)
    # The rest is in one interval, so that nothing of it is named before the process has gone.
    since_ns = time.time_ns()
    monkeypatch.setattr(run, "CHECK_EVERY_S", 300)
    engine.apply(p=policy | {"collection": {"interval": "5m"}})
    Path("late").touch()

    def used_s():
        stat = (workloads.tree.folder(policy["target"]["cgroups"][0]) / "cpu.stat").read_text()
        return int(stat.split()[1]) / 1e6

    goal_s = used_s() + 1
    engine.wait(lambda: used_s() > goal_s)
    Path("end").touch()
    workload.finish()
    engine.stop()
    assert samples_in(engine, "late") >= 50
    counts = counts_of(engine.profiles["p"], since_ns)
    assert share(counts, lambda stack: stack.frames[0].binary == "[anon]") <= 0.01


@pytest.mark.slow
def test_a_node_js_that_is_read_is_not_asked_for_a_map(engine, sample):
    shutil.copy(SOURCES / "jit/hot.js", ".")
    sample(languages.find_node(), "/tmp/hot.js", hz=199)
    engine.wait(lambda: samples_in(engine, "early"))
    stacks = list(engine.sampler._active.table.stacks.values())
    image = next(each.image for each in stacks if each.decode().runtime_words)
    assert engine.sampler.runtimes.why_unnamed(image, "p").reason == "RuntimeNotRead"


@pytest.mark.slow
def test_no_name_is_wrong_while_node_js_reuses_its_memory(unknown_version, engine, sample):
    shutil.copy(SOURCES / "jit/churn.js", ".")
    flags = ("--expose-gc", "--no-turbo-inlining", *NODE_FLAGS)
    _, workload = sample(languages.find_node(), *flags, "/tmp/churn.js")
    engine.wait_for_samples("p", 5000)
    listed = Path(f"/proc/{child_of(workload)}/root/tmp/perf-1.map").read_text()
    addresses = re.findall(r"(?m)^(\S+) \S+ \w+:\W*inner\d", listed)
    assert len(set(addresses)) < len(addresses)

    agreeing = Counter()
    for stack, count in engine.counts("p").items():
        if found := re.search(r"inner(\d+) outer(\d+)", " ".join(names(stack))):
            agreeing[found[1] == found[2]] += count
    assert list(agreeing) == [True]


def test_a_jvm_that_has_no_reader_is_named_only_between_two_snapshots(
    unknown_version, engine, sample
):
    java = languages.find_java()
    javac = (java.with_name("javac"), "-J-XX:TieredStopAtLevel=1", "-d", ".")
    subprocess.run([*javac, SOURCES / "jit/Hot.java"], check=True)
    _, workload = sample(java, *JAVA_FLAGS, "-cp", "/tmp", "Hot")

    def take_snapshot():
        inside = ("nsenter", f"--target={child_of(workload)}", "--mount", "--pid")
        jcmd = (java.with_name("jcmd"), "1", "Compiler.perfmap")
        subprocess.run([*inside, *jcmd], check=True, capture_output=True)

    def unnamed(since_ns=None):
        counts = counts_of(engine.profiles["p"], since_ns)
        return where(counts, lambda stack: stack.frames[0].binary == "[anon]").total()

    engine.wait(lambda: unnamed() >= 150)
    engine.wait(lambda: take_snapshot() or samples_in(engine, "Hot.early") >= 50)
    since_ns = time.time_ns()
    engine.wait(lambda: unnamed(since_ns) >= 50)
    assert samples_in(engine, "Hot.early", since_ns) == 0
    assert "snapshot" in culprit(engine, "PerfMapStale")
