"""Processes that are gone before the agent looks, and those that need no word from it."""

import os
import platform
import shlex
import shutil
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.programs import compile_c
from fleetprof.profiles.model import INCOMPLETE, FrameKind
from fleetprof.profiles.pprof import read_profile
from fleetprof_agent.bpfload import btf
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.collectors.processes import Processes
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import read_process
from tests.support import capabilities
from tests.support.engine import counts_of, names, reader_stopped, tally
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.not_emulated import NETWORK_ROOT
from tests.support.unwinding import SampledNode, unwinding
from tests.support.waiting import wait_for

pytestmark = [
    pytest.mark.bpf,
    pytest.mark.shares,
    pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables"),
]
FORKED, STARTED = "leaf fork_and_wait main *", "leaf main *"
A_MOMENT = 2_000_000
PIPELINES = "while :; do cat /etc/passwd | sort | uniq | wc -l; x=$(ls / | tr a b); done >/dev/null"


@pytest.fixture(scope="module")
def running():
    with SampledNode() as node:
        yield node


@pytest.fixture
def node(running):
    yield running
    running.end("")
    policies = running.engine.snapshot.report.policies
    running.engine.apply(**dict.fromkeys(each.uid for each in policies))


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    return compile_c("frameless.c", tmp_path_factory.mktemp("short") / "frameless")


@pytest.fixture
def policy(request):
    """A name of its own for each test, since they share an engine."""
    return request.node.name.replace("[", "-").strip("]")[-40:]


@pytest.fixture
def seen(monkeypatch):
    """The header and the image of each new stack."""
    stacks, image_for = [], Processes.image_for

    def noting(processes, header, *rest):
        stacks.append((header, image_for(processes, header, *rest)))
        return stacks[-1][1]

    monkeypatch.setattr(Processes, "image_for", noting)
    return stacks


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    """A container's image, with paths that the host lacks."""
    app = tmp_path_factory.mktemp("layer") / "opt/app"
    app.mkdir(parents=True)
    compile_c("frameless.c", app / "first", "-static", "-O1")
    compile_c("frameless.c", app / "second", "-static", "-O2")
    shutil.copy(app / "second", app / "copied_up")
    return app.parents[1]


def in_container(layer, folder, *argv):
    """As another user, in a mount namespace of its own whose root is an overlay."""
    script = f"""
        mount -t tmpfs none {folder} && cd {folder} && mkdir upper work root
        mount -t overlay -o lowerdir={layer},upperdir=upper,workdir=work overlay root
        touch root/opt/app/copied_up && chmod 755 root && cd root && mount --move . /
        exec chroot --userspec=4321:4321 . {shlex.join(map(str, argv))}"""
    return "unshare", "--mount", "sh", "-ec", script


def starting(place, program, layer, folder, *arguments):
    """The command that starts one short process after another, and the name that they have."""
    if place == "host":
        child = shutil.copy(program, folder / "second")
        return (program, "forks", child, *arguments), "second"
    argv = ("/opt/app/first", "forks", f"/opt/app/{place}", *arguments)
    return in_container(layer, folder, *argv), place


def stat_of(process):
    """From the state on."""
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2].split()


def wait_for_children(parent, cpu_s):
    """Until those that have ended have had this much more CPU time."""

    def used_s():
        return sum(map(int, stat_of(parent)[13:15])) / os.sysconf("SC_CLK_TCK")

    goal_s = used_s() + cpu_s
    wait_for(lambda: used_s() >= goal_s, 120)


def freeze(node, parent):
    """Stops the parent, and waits until its last child has exited."""
    os.kill(parent.pid, signal.SIGSTOP)
    procs = node.workloads.tree.folder(node.workloads.path("app")) / "cgroup.procs"
    wait_for(lambda: stat_of(parent)[0] == "T" and procs.read_text().split() == [str(parent.pid)])


def share_in_leaf(sampled, chain):
    """Of the samples that are in `leaf`, or in something that has no name."""
    chains = Counter({k: n for k, n in sampled.chains.items() if k.startswith(("leaf", "* ["))})
    return chains[chain] / chains.total()


def test_shell_pipelines_are_complete_and_named(node, policy):
    node.engine.apply(**{policy: unwinding(hz=499, all=True)})
    node.start("ci", "bash", "-c", PIPELINES)

    def has_seen_many():
        stacks = node.sampled(policy).counts
        is_all = {"cat", "sort", "uniq", "wc", "ls", "tr"} <= {stack.process for stack in stacks}
        return is_all and len({stack.pid for stack in stacks}) > 50

    node.engine.wait(has_seen_many)
    sampled = node.wait(policy, 500)

    def is_whole_and_read(stack):
        code = [frame for frame in stack.frames if frame.kind is not FrameKind.MARKER]
        return stack.frames[-1] != INCOMPLETE and all(frame.build_id for frame in code)

    assert tally(sampled.counts, is_whole_and_read)[True] >= 0.95 * sampled.counts.total(), str(
        sampled
    )


@pytest.mark.parametrize("place", [pytest.param("host", marks=NETWORK_ROOT), "second", "copied_up"])
def test_a_new_program_is_named_though_all_its_processes_have_gone(
    node, policy, program, layer, tmp_path, place
):
    command, name = starting(place, program, layer, tmp_path, "once", A_MOMENT)
    parent = node.start("app", *command)
    wait_for(lambda: "forks" in Path(f"/proc/{parent.pid}/cmdline").read_text().split("\0")[:2])
    freeze(node, parent)
    node.engine.apply(**{policy: unwinding(hz=499, all=True)})
    with pytest.MonkeyPatch.context() as patch, reader_stopped(patch):
        os.kill(parent.pid, signal.SIGCONT)
        wait_for_children(parent, 0.1)
        freeze(node, parent)
    sampled = node.wait(policy, 10, process=name)
    assert share_in_leaf(sampled, STARTED) >= 0.9, str(sampled)
    binaries = {stack.frames[0].binary for stack in sampled.counts if names(stack)[0] == "leaf"}
    assert binaries == {str(tmp_path / name) if place == "host" else f"/opt/app/{name}"}


@pytest.mark.parametrize("place", ["forked", "host", "second"])
def test_a_known_program_is_unwound_in_the_kernel_while_the_agent_is_held_up(
    node, policy, program, layer, tmp_path, seen, place
):
    command, name, chain = (program, "forks"), "frameless", FORKED
    if place != "forked":
        (command, name), chain = (
            starting(place, program, layer, tmp_path, "once", A_MOMENT),
            STARTED,
        )
    node.engine.apply(**{policy: unwinding(all=True)})
    parent = node.start("app", *command)
    node.engine.wait(lambda: node.sampled(policy, name).chains[chain] > 100)

    with pytest.MonkeyPatch.context() as patch, reader_stopped(patch) as held:
        assert held.wait(60)
        since_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
        children, pids = Path(f"/proc/{parent.pid}/task/{parent.pid}/children"), set()
        wait_for(lambda: pids.update(children.read_text().split()) or len(pids) > 12, 120)
        freeze(node, parent)
    node.engine.apply(**{policy: unwinding(depth=256, all=True)})
    headers = [header for header, _ in seen if header.start_ns > since_ns]
    whole = [each for each in headers if each.flags & shared.STACK_REACHED_NULL]
    assert len({each.pid for each in whole}) >= 10
    assert len(whole) >= 0.9 * len(headers)
    assert not [each for each in headers if each.flags & shared.STACK_UNFINISHED]


def test_the_charts_capabilities_do_for_short_processes_in_a_container(workloads, layer, tmp_path):
    argv = ("/opt/app/first", "forks", "/opt/app/second", "once", A_MOMENT)
    (tmp_path / "mounts").mkdir()
    parent = workloads.hold("app", *in_container(layer, tmp_path / "mounts", *argv)).go()
    wait_for(lambda: Path(f"/proc/{parent.pid}/comm").read_text() == "first\n")
    with capabilities.mainline_paranoia():
        capabilities.record(workloads.path("app"), capabilities.without(), tmp_path / "out", "2s")
    counts = counts_of(read_profile(tmp_path / "out/profile.oncpu.pb.gz"))
    ends = tally(counts, lambda stack: [*names(stack, FrameKind.NATIVE), "_start"][-2:][0])
    assert sum(n for stack, n in counts.items() if "leaf" in names(stack)) > 20
    assert ends["_start"] >= 0.95 * counts.total(), ends


def test_children_of_a_deleted_program_are_named(node, policy, program, tmp_path):
    copy = Path(shutil.copy(program, tmp_path / "deleted"))
    parent = node.start("app", copy, "forks")
    wait_for(lambda: Path(f"/proc/{parent.pid}/comm").read_text() == "deleted\n")
    copy.unlink()
    # Another file, at the same path.
    compile_c("frameless.c", copy, "-O0")
    node.engine.apply(**{policy: unwinding(all=True)})
    sampled = node.wait(policy, 300)
    assert share_in_leaf(sampled, FORKED) >= 0.95, str(sampled)


def test_children_with_more_mappings_than_a_listing_holds(node, policy, program, tmp_path):
    library = compile_c("plugin.c", tmp_path / "any.so", "-shared", "-fPIC", "-DFRAME_BYTES=64")
    copies = [shutil.copy(library, tmp_path / f"{n}.so") for n in range(shared.MAX_LISTED + 10)]
    parent = node.start("app", "env", f"LD_PRELOAD={':'.join(map(str, copies))}", program, "forks")
    wait_for_children(parent, 0.01)
    node.engine.apply(**{policy: unwinding(all=True)})
    sampled = node.wait(policy, 1000)
    assert share_in_leaf(sampled, FORKED) >= 0.9, str(sampled)


def test_the_kernels_listing_is_what_proc_says(node, policy, seen):
    work = "import ctypes, decimal, ssl, time\nwhile True: time.time()"
    python = node.start("app", "/usr/bin/python3", "-c", work)
    wait_for(lambda: "/_ssl." in Path(f"/proc/{python.pid}/maps").read_text(), 120)

    def described(image):
        listed = (each for each in image.mappings if not each.end >> 63)
        return [(*each[:3], each.binary.raw_path, each.binary.identity) for each in listed]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fleetprof_agent.collectors.processes.read_process", lambda *_: None)
        node.engine.apply(**{policy: unwinding("FramePointer", all=True)})
        node.engine.wait(
            lambda: (
                seen
                and described(seen[-1][1]) == described(read_process(python.pid, BinaryCache()))
            )
        )


def test_proc_serves_where_the_kernel_has_no_tree_of_mappings(program, monkeypatch):
    """Injected fault: its nodes have another layout."""
    monkeypatch.setitem(btf._TREE_NODES, "maple_range_64.slot", 0)
    assert "HAVE_VMA_TREE" not in btf.kernel_offsets()
    with SampledNode() as node:
        sampled = node.sample({"app": [program, "sort"]}, 300)["app"]
    assert sampled.complete_share >= 0.95, str(sampled)
