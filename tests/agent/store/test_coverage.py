"""The coverage record, on a clock that the test sets."""

import json
import random
import shutil

import pytest

from fleetprof.coverage.gaps import MAX_GAPS, Question, gaps_in
from fleetprof.coverage.record import ANYONE, NODE, SAMPLED, SOMETHING, Record, Topic
from fleetprof.coverage.stored import Loss, Stored
from fleetprof.coverage.timeline import Timeline
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import write_profile
from fleetprof_agent.store import coverage_file
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.store.recorder import Assigned, Seen
from tests.support.cli import fleetprof
from tests.support.store import HOUR, MINUTE, SECOND_NS, VAULT, at

ON_CPU = ProfileKind.ON_CPU


def told(bench, since_s, policy="p", namespace=""):
    """The gaps by the files' names, which needs no child process. A loss has a `!`."""
    span = bench.now_ns - since_s * SECOND_NS, bench.now_ns
    question = Question(policy.replace("/", "_"), ON_CPU, span, namespace, bool(namespace))
    stored = [each.stored[1:3] for each in bench.store.sources(policy, ON_CPU)]
    return [
        (*((span[1] - ns) // SECOND_NS for ns in gap[:2]), gap.reason + "!" * gap.is_loss)
        for gap in bench.store.gaps(question, stored, ())
    ]


def stop_for(bench, seconds, is_clean=True):
    if is_clean:
        bench.store.close()
    bench.wait(seconds)
    bench.restart()


@pytest.mark.parametrize(
    ("outcome", "gap"),
    [
        ("Failed", "Failed!"),
        ("NodeFull", "NodeFull!"),
        ("BudgetSuspended", "BudgetSuspended!"),
        ("Suspended", "Suspended"),
        ("Ended", "Ended"),
    ],
)
def test_each_state_is_told_with_its_time_and_outlives_the_agent_and_the_policy(
    bench, outcome, gap
):
    bench.run()
    bench.sample({at("f"): 1})
    bench.run(outcome=outcome)
    bench.wait(20)
    bench.remove()
    bench.wait(5)
    stop_for(bench, 5)
    assert told(bench, 60) == [(60, 40, "NotCreated"), (30, 10, gap), (10, 0, "NotProfiling")]


@pytest.mark.parametrize(("is_clean", "cause"), [(True, "AgentStopped!"), (False, "Interrupted!")])
@pytest.mark.parametrize("targets", ["before", "after", "meanwhile", "earlier", "never"])
def test_an_absence_is_a_loss_if_a_target_is_known_of(bench, is_clean, cause, targets):
    bench.run() if targets == "before" else bench.run(outcome="NoTargets", targets=())
    bench.sample({at("f"): 1}) if targets == "before" else bench.wait(10)
    bench.store.tidy()
    ended_ns = bench.now_ns + (5 if targets == "meanwhile" else -5) * SECOND_NS
    ended = (("shop", ended_ns),) if targets in ("meanwhile", "earlier") else ()
    idle = Seen("u", 1, ("NoTargets",), (), ended)
    bench.seen["p"] = Seen("u", targets=(SOMETHING, "shop")) if targets == "after" else idle
    stop_for(bench, 25, is_clean)
    gap = "NoTargets" if targets in ("earlier", "never") else cause
    assert told(bench, 25) == told(bench, 25, namespace="shop") == [(25, 0, gap)]
    assert told(bench, 25, namespace="vault") == [(25, 0, "NoTargets")]


def test_in_a_long_absence_pods_may_have_come_and_gone_where_the_policy_reaches(bench):
    bench.run(outcome="NoTargets", targets=())
    bench.assigned["p"] = Assigned("u", reach=(SOMETHING, "shop"))
    stop_for(bench, HOUR)
    assert told(bench, HOUR) == told(bench, HOUR, namespace="shop") == [(HOUR, 0, "AgentStopped!")]
    assert told(bench, HOUR, namespace="vault") == [(HOUR, 0, "NoTargets")]


def test_a_stop_costs_nothing_of_a_kind_that_is_not_taken_or_after_the_policys_end(bench):
    bench.run()
    bench.assigned["p"] = Assigned("u", deadline_ns=bench.now_ns + 10 * SECOND_NS)
    bench.seen["p"] = Seen("u", outcome=("Ended",))
    stop_for(bench, 25)
    assert told(bench, 25) == [(25, 15, "AgentStopped!"), (15, 0, "Ended")]
    assert bench.fetch(since_s=25, kind="OffCPU").gaps == [(25, 0, "NotProfiling")]


def test_a_policy_made_during_a_stop_loses_the_time_since(bench):
    bench.store.close()
    bench.wait(40)
    bench.assigned["p"] = Assigned("u", created_ns=bench.now_ns - 10 * SECOND_NS)
    bench.seen["p"] = Seen("u")
    bench.restart()
    assert told(bench, 40) == [(40, 10, "NotCreated"), (10, 0, "AgentStopped!")]


@pytest.mark.parametrize("absence", ["Unrecorded", "AgentStopped"])
@pytest.mark.parametrize(
    ("stamped_ms_before", "heard_after_s", "is_whole"),
    [(400, 2, True), (999, 2, True), (1001, 2, False), (3000, 2, False), (999, 20, False)],
)
def test_a_policy_that_may_have_been_made_after_the_agents_start_has_lost_nothing(
    bench, absence, stamped_ms_before, heard_after_s, is_whole
):
    """Its time of creation is rounded down to a second."""
    bench.store.close()
    if absence == "Unrecorded":
        bench.folder = bench.folder.with_name("of a new node") / "profiles"
    bench.wait(60)
    bench.store = ProfileStore(bench.folder, "node", bench.max_bytes)
    bench.assigned["p"] = Assigned("u", created_ns=bench.now_ns - stamped_ms_before * 10**6)
    bench.wait(heard_after_s)
    bench.run()
    bench.sample({at("f"): 1})
    losses = [reason for _, _, reason in told(bench, 60) if reason.endswith("!")]
    assert (not losses) == is_whole
    assert (f"{absence}!" in losses) == (stamped_ms_before > 1000)


@pytest.mark.parametrize(("seconds", "gap"), [(3, "Starting"), (40, "Starting!")])
def test_a_start_is_a_loss_only_if_it_is_slow(bench, seconds, gap):
    bench.run(outcome="Starting", targets=())
    bench.wait(seconds)
    assert told(bench, seconds) == [(seconds, 0, gap)]
    bench.run()
    assert told(bench, seconds) == [(seconds, 0, gap)]


@pytest.mark.parametrize("change", ["made", "resumed"])
def test_what_could_not_reach_the_agent_is_a_loss(bench, change):
    if change == "resumed":
        bench.run(outcome="Suspended")
    away_ns = bench.now_ns
    bench.wait(100)
    created_ns = bench.now_ns - 60 * SECOND_NS if change == "made" else away_ns
    with bench.store.locked() as recorder:
        recorder.assign({"p": Assigned("u", 2, created_ns=created_ns)}, bench.now_ns, away_ns)
        recorder.follow({"p": Seen("u", 2)}, bench.now_ns, bench.now_ns)
    assert told(bench, 100)[-1] == (60 if change == "made" else 100, 0, "OperatorAway!")


def test_a_policy_that_comes_to_select_the_node_has_lost_nothing_there(bench):
    bench.run(age_s=HOUR)
    assert told(bench, 2 * HOUR) == [(2 * HOUR, HOUR, "NotCreated"), (HOUR, 0, "NotProfiling")]


def test_pods_that_could_not_be_identified_are_a_loss_amid_samples(bench):
    for misses_pods in (False, True, False):
        bench.run(misses_pods=misses_pods)
        bench.sample({at("f"): 1})
    assert told(bench, 30) == [(20, 10, "PodsUnknown!")]


def test_a_tenant_is_told_of_its_own_losses_and_cannot_tell_whether_others_had_any(bench):
    bench.run(targets=("shop", "vault"))
    bench.sample({at("f"): 1, at("g", VAULT): 1})
    bench.run(outcome=("Failed", "NoPrivileges"), targets=("shop", "vault"))
    bench.wait(10)
    bench.run(outcome=("Failed", "NoPrivileges"), targets=("vault",))
    bench.wait(10)
    bench.run(targets=("vault",))
    bench.sample({at("g", VAULT): 1})
    bench.files()[-1].unlink()
    stop_for(bench, 10)
    own = bench.fetch(since_s=50, confined_to="shop")
    assert own.gaps == [(40, 30, "Failed"), (30, 0, "NoTargets")]
    assert b"NoPrivileges" not in own.end.SerializeToString()
    assert bench.fetch(confined_to="other") == bench.fetch("absent", confined_to="other")
    causes = [reason for _, _, reason in bench.fetch(confined_to="vault").losses]
    assert causes == ["Failed", "Removed", "AgentStopped"]


@pytest.mark.parametrize("when", ["while it runs", "between runs"])
def test_deleted_profiles_are_a_loss_and_not_taken_for_evicted_or_corrupt(bench, when):
    bench.run()
    for _ in range(3):
        bench.sample({at("f"): 1})
    bench.remove()
    shutil.rmtree(bench.folder)
    if when == "between runs":
        stop_for(bench, 0)
    bench.wait(HOUR)
    for _ in ("as found", "after a round of merges"):
        assert bench.fetch(since_s=2 * HOUR).losses == [(HOUR + 30, HOUR, "Removed")]
        bench.merge()


def test_a_policy_made_again_is_told_from_its_predecessor(bench):
    bench.run(uid="first")
    bench.sample({at("old"): 1})
    assert list(bench.fetch().end.notices) == []
    bench.run(uid="first", outcome="Failed")
    bench.wait(10)
    bench.remove()
    bench.wait(10)
    bench.run(uid="second")
    bench.sample({at("new"): 1})
    stop_for(bench, 0)
    both = bench.fetch(since_s=40)
    assert [each.reason for each in both.end.notices] == ["PolicyReplaced"]
    assert (both.gaps, len(both.counts)) == ([(30, 20, "Failed"), (20, 10, "NotCreated")], 2)
    own = bench.fetch(since_s=10)
    assert (own.gaps, list(own.end.notices), own.counts) == ([], [], {at("new"): 1})


def test_a_report_of_the_folder_warns_of_what_the_record_says(bench):
    bench.run()
    bench.sample({at("f"): 1})
    stop_for(bench, 25)
    bench.sample({at("f"): 1})
    assert "25 s agentstopped" in fleetprof("report", bench.folder / "p").stderr


def test_a_later_releases_profile_is_kept_and_named_as_such(bench):
    for count in (1, 10, 100):
        bench.sample({at("f"): count})
    later = bench.files()[1].rename(bench.files()[1].with_suffix(".denser"))
    stop_for(bench, 0)
    bench.wait(HOUR)
    bench.merge()
    answer = bench.fetch(since_s=2 * HOUR)
    assert (answer.counts.total(), answer.losses) == (101, [(HOUR + 20, HOUR + 10, "NewerFormat")])
    stop_for(bench, 0)
    assert later.exists()
    bench.wait(24 * HOUR)
    bench.store.tidy()
    assert not later.exists()


@pytest.mark.parametrize("name", ["window.json", "coverage.jsonl"])
def test_a_later_releases_state_is_kept_and_said_to_be(bench, name):
    bench.sample({at("f"): 1})
    path, content = bench.folder.with_name(name), '{"version": 2}\n["what", "ever"]\n'
    content = content if name.endswith("l") else content.split("\n")[0]
    path.write_text(content)
    bench.restart()
    assert path.with_name(name.replace(".", ".v2.")).read_text() == content
    [problem] = bench.store.problems
    assert (problem.reason, "version 2" in problem.message) == ("NewerState", True)
    assert told(bench, 20) == [(20, 10, "Unrecorded!" if name.endswith("l") else "NotProfiling")]


def test_the_first_releases_store_opens_with_every_sample_and_every_loss(bench):
    """As first written. Later releases must go on reading exactly this."""
    shutil.rmtree(bench.folder.parent)
    (folder := bench.folder / "p").mkdir(parents=True)
    began_ns = bench.now_ns
    for number in (1, 3, 5):
        bench.wait(10)
        interval = bench.interval({at("f"): number})
        span = interval.start_ns, bench.now_ns
        name = Stored(ON_CPU, *span, number, number, suffix=".pb.gz").name
        write_profile(Profile("p", "node", [interval]), folder / name)
    for start_s, reason in ((0, "Evicted"), (20, "Unwritten")):
        span = began_ns + start_s * SECOND_NS, began_ns + (start_s + 10) * SECOND_NS
        (folder / Loss(ON_CPU, *span, reason).name).touch()
    notes = {
        "version": 1,
        "clock": ["first", bench.store.clock.setting.origin_ns, 0],
        "sampling": [["p", "OnCPU", began_ns]],
        "forgotten": {"team": began_ns},
    }
    bench.folder.with_name("window.json").write_text(json.dumps(notes))
    bench.wait(10)
    losses = [(70, 60, "Evicted"), (50, 40, "Unwritten"), (30, 20, "Unrecorded")]
    for _ in ("migrated", "as it is stored then"):
        bench.restart()
        answer = bench.fetch()
        assert (answer.counts.total(), answer.losses) == (9, [*losses, (10, 0, "Interrupted")])
        assert told(bench, 80, "team/gone")[0] == (80, 70, "Unrecorded!")
    assert len(list(folder.iterdir())) == 3


def test_the_time_of_a_rollback_is_unrecorded_but_for_its_own_files_and_losses(bench):
    bench.run()
    bench.store.close()
    (folder := bench.folder / "p").mkdir(parents=True)
    interval = bench.interval({at("f"): 1})
    name = Stored(ON_CPU, interval.start_ns, bench.now_ns, 0, 0, suffix=".pb.gz").name
    write_profile(Profile("p", "node", [interval]), folder / name)
    (folder / Loss(ON_CPU, bench.now_ns, bench.now_ns + 10 * SECOND_NS, "Corrupt").name).touch()
    clock = ["first", bench.store.clock.setting.origin_ns, 0]
    notes = {"version": 1, "clock": clock, "sampling": [], "forgotten": {}}
    bench.folder.with_name("window.json").write_text(json.dumps(notes))
    bench.wait(20)
    bench.restart()
    assert told(bench, 30) == [(20, 10, "Corrupt!"), (10, 0, "Unrecorded!")]


def test_version_1_of_the_record_opens():
    """As first written. Later releases must go on reading exactly this."""
    record = Record()
    record.read(
        b'{"version":1}\n["p","OnCPU",0,4611686018427387904,["Failed","NoBPF"]]\n'
        b'["p","targets",0,9000000000,["","shop"]]\n["p","OnCPU",5000000000,9000000000,null]\n   '
    )
    [gap] = gaps_in(record, Question("p", ON_CPU, (0, 5 * SECOND_NS), "shop"), ())
    assert gap == (0, 5 * SECOND_NS, "Failed", True, "NoBPF")


def test_a_record_cut_off_anywhere_never_passes_a_loss_for_a_pause(bench):
    bench.run(outcome="NoTargets", targets=())
    bench.wait(10)
    bench.run(outcome="Failed")
    bench.wait(10)
    bench.remove()
    bench.store.close()
    path = bench.folder.with_name("coverage.jsonl")
    content = path.read_bytes().rstrip(b" ")
    bench.wait(10 * MINUTE)
    for size in range(0, len(content), 23):
        path.write_bytes(content[:size])
        bench.restart()
        assert [each[2][-1] for each in told(bench, 10 * MINUTE + 5)[:1]] == ["!"], content[:size]


def test_a_flapping_tenant_cannot_grow_the_record_or_push_out_anothers(bench, monkeypatch):
    monkeypatch.setattr(coverage_file, "MAX_WEIGHT", 30_000)
    bench.run("shop/p", outcome="Failed")
    for number in range(150):
        for policy in ("team/p", f"crowd/p{number}"):
            bench.run(policy, outcome="Failed")
        bench.wait(10)
        bench.run("team/p", outcome="NoTargets", targets=())
        bench.remove(f"crowd/p{number}")
        bench.wait(10)
        bench.store.tidy()
    assert bench.folder.with_name("coverage.jsonl").stat().st_size < 3 * 30_000
    stop_for(bench, 0)
    assert told(bench, 3000, "shop/p") == [(3000, 0, "Failed!")]
    for policy in ("team/p", "crowd/p0"):
        assert told(bench, 3000, policy)[0][::2] == (3000, "Unrecorded!")
    assert told(bench, 20, "team/p") == [(20, 10, "Failed!"), (10, 0, "NoTargets")]


def test_a_day_later_the_record_holds_nothing_of_a_deleted_policy(bench):
    bench.run()
    bench.sample({at("f"): 1})
    bench.remove()
    bench.wait(25 * HOUR)
    store = ProfileStore(bench.folder, "node", 1 << 20)
    assert list(store.recorder.record.owners) == [NODE]


def test_a_timeline_agrees_with_a_value_for_each_instant():
    chance = random.Random(1)
    for _ in range(200):
        timeline, plain = Timeline(), [None] * 30
        for _ in range(12):
            start, end = sorted(chance.sample(range(31), 2))
            value, before = chance.choice([None, ("a",), ("b",)]), list(plain)
            plain[start:end] = [value] * (end - start)
            assert timeline.set(start, end, value) == (plain != before)
        assert [timeline.at(ns) for ns in range(30)] == plain
        changes = [n for n in range(30) if plain[n] and (n == 0 or plain[n - 1] != plain[n])]
        assert [each.start_ns for each in timeline.entries] == changes


@pytest.mark.parametrize("count", [60, 300])
def test_however_many_gaps_there_are_each_lost_time_is_told_with_its_own_cause(count):
    record, causes = Record(), ("DiskFull", "Failed", "Corrupt")
    record.set("p", ON_CPU, 0, 3000 * SECOND_NS, ("NoTargets",))
    record.set("p", Topic.TARGETS, 0, 3000 * SECOND_NS, (ANYONE,))
    covered = [(n * 10 * SECOND_NS, (n * 10 + 4) * SECOND_NS) for n in range(300)]
    losses = [(end, end + SECOND_NS, causes[n % 3]) for n, (_, end) in enumerate(covered[:count])]
    for *span, cause in losses:
        record.set("p", ON_CPU, *span, (cause,))
    gaps = gaps_in(record, Question("p", ON_CPU, (0, 3000 * SECOND_NS)), covered)
    assert len(gaps) == MAX_GAPS
    for start, end, cause in losses:
        assert any(g[0] <= start and end <= g[1] and g[2:4] == (cause, True) for g in gaps)


def test_a_pause_of_under_a_second_is_shown_unless_it_is_at_an_end_of_the_span():
    ms, record = 10**6, Record()
    record.set("p", ON_CPU, 0, 10_000 * ms, ("NoTargets",))
    record.set("p", ON_CPU, 490 * ms, 4000 * ms, SAMPLED)
    covered = [(500 * ms, 2000 * ms), (2001 * ms, 4000 * ms), (4900 * ms, 9500 * ms)]
    gaps = gaps_in(record, Question("p", ON_CPU, (0, 10_000 * ms)), covered)
    assert gaps == [(4000 * ms, 4900 * ms, "NoTargets", False, "")]
