import errno
import json
import shutil
import time

import pytest

from fleetprof.api import agent_pb2
from fleetprof.base.private_files import write_privately
from fleetprof.errors import FleetprofError
from fleetprof_agent.accounting.account import Account
from fleetprof_agent.assignment import PolicyHistory, policies_from, policy_from
from fleetprof_agent.budgets.enforcer import Breach
from fleetprof_agent.control.state import StateFolder
from fleetprof_agent.engine.snapshot import PolicyFacts
from fleetprof_agent.system.host import boot_id


def assigned(spec_json='{"target":{"pids":[7]}}', **fields):
    return agent_pb2.AssignedPolicy(uid="u", name="p", generation=2, spec_json=spec_json, **fields)


def store_version_1(folder, boot):
    """As version 1 was first written. Later releases must go on reading exactly this."""
    policy = {
        "uid": "u",
        "name": "p",
        "generation": 2,
        "spec": '{"target":{"pids":[7]}}',
        "expiresAt": time.time() + 100,
        "processes": {"7": 1234},
        "suspension": {"at": 1.7e9, "reason": "CPUTax", "generation": "2", "budget": "1%"},
        "lastBreach": None,
    }
    (folder / "v1").mkdir()
    content = {"version": 1, "bootID": boot, "policies": [policy]}
    (folder / "v1" / "assignment.json").write_text(json.dumps(content))


@pytest.mark.parametrize(("boot", "pins"), [(boot_id(), {7: 1234}), ("earlier", {7: None})])
def test_version_1_opens_and_pids_do_not_outlive_a_boot(tmp_path, boot, pins):
    store_version_1(tmp_path, boot)
    [order] = StateFolder(tmp_path).load()
    assert (order.name, order.generation, order.spec.target.pids, order.history.pins) == (
        "p",
        2,
        (7,),
        pins,
    )
    assert order.history.suspension.details.generation == 2
    assert order.deadline_s - time.monotonic() == pytest.approx(100, abs=10)


def test_what_is_saved_comes_back(tmp_path):
    state, order = StateFolder(tmp_path), policy_from(assigned(remaining_s=50))
    details = agent_pb2.Breach(reason="CPUTax", generation=2, measurement={"window_ns": 10**9})
    breach = Breach(details, time.monotonic() - 3600)
    state.save({"u": PolicyFacts(order, PolicyHistory({7: 99}, breach, breach), Account())})
    [loaded] = state.load()
    assert (loaded.spec, loaded.history.pins) == (order.spec, {7: 99})
    for kept in (loaded.history.suspension, loaded.history.last_breach):
        assert kept.details == breach.details
        assert kept.as_of_now().measurement.age_s == pytest.approx(3600, abs=10)
    assert loaded.deadline_s == pytest.approx(order.deadline_s, abs=1)


@pytest.mark.parametrize("step_s", [-3600, 3600])
def test_a_step_of_the_wall_clock_moves_no_stored_deadline(tmp_path, monkeypatch, step_s):
    state, order = StateFolder(tmp_path), policy_from(assigned(remaining_s=50))
    state.save({"u": PolicyFacts(order, order.history, Account())})
    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 + step_s)
    assert state.load()[0].deadline_s == pytest.approx(order.deadline_s, abs=1)


def test_on_a_full_disk_the_assignment_takes_the_room_of_the_last(tmp_path, monkeypatch):
    def with_room_for_one(path, content):
        if path.exists():
            raise OSError(errno.ENOSPC, "No space left on device")
        write_privately(path, content)

    monkeypatch.setattr("fleetprof_agent.control.state.write_privately", with_room_for_one)
    state = StateFolder(tmp_path)
    for order in (policy_from(assigned()), policy_from(assigned('{"target":{"pids":[8]}}'))):
        state.save({"u": PolicyFacts(order, order.history, Account())})
        assert [each.spec for each in state.load()] == [order.spec]


@pytest.mark.parametrize(
    "content", ["", "{", "[]", '{"version": 2}', '{"version":1,"policies":[3]}']
)
def test_an_unreadable_assignment_is_logged_and_stops_nothing(tmp_path, caplog, content):
    state = StateFolder(tmp_path)
    (tmp_path / "v1" / "assignment.json").write_text(content)
    assert state.load() == []
    assert "unreadable" in caplog.text


def test_two_agents_cannot_share_a_folder(tmp_path):
    StateFolder(tmp_path)
    with pytest.raises(FleetprofError, match="another agent"):
        StateFolder(tmp_path)


def test_a_field_from_a_later_release_is_refused_not_ignored():
    order = policy_from(assigned('{"target":{"all":true,"exclude":{"future":["x"]}}}'))
    assert order.spec.reason == "AgentTooOld"
    assert "future" in order.spec.message


def test_a_policy_without_a_spec_stays_as_it_is():
    current = [policy_from(assigned())]
    assignment = agent_pb2.Assignment(policies=[assigned("")])
    assert policies_from(assignment, current) == current
    assert policies_from(assignment, []) == []


def test_a_later_releases_assignment_is_kept_and_said_to_be(tmp_path):
    state, content = StateFolder(tmp_path), '{"version": 2, "orders": []}'
    (tmp_path / "v1" / "assignment.json").write_text(content)
    assert state.load() == []
    state.save({})
    assert (tmp_path / "v1" / "assignment.v2.json").read_text() == content
    assert [each.reason for each in state.problems] == ["NewerState"]


def test_an_emptied_folder_gets_its_assignment_and_its_lock_again(tmp_path):
    state = StateFolder(tmp_path)
    state.save({})
    shutil.rmtree(tmp_path / "v1")
    assert state.is_behind({})
    state.save({})
    assert not state.is_behind({})
    with pytest.raises(FleetprofError, match="another agent"):
        StateFolder(tmp_path)


def test_a_stored_policy_that_waited_for_the_operator_keeps_what_was_known_of_it():
    stored = policy_from(assigned(), PolicyHistory({7: 99}))
    [order] = policies_from(agent_pb2.Assignment(policies=[assigned()]), [stored])
    assert order.history.pins == {7: 99}
