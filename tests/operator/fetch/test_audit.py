import logging

from prometheus_client import CollectorRegistry

from fleetprof.api.profile_request import Denial
from fleetprof_operator import logs
from fleetprof_operator.fetch.audit import Audit, DeniedError


def test_neither_a_flood_of_anonymous_callers_nor_a_quiet_log_hides_what_a_user_did(
    caplog, monkeypatch
):
    monkeypatch.setattr(logs, "LINES_PER_S", 1e-9)
    caplog.set_level(logging.ERROR)
    caplog.handler.setLevel(logging.NOTSET)  # As the daemons' handler has none.
    registry = CollectorRegistry()
    record, denial = Audit(registry), DeniedError(Denial.BUSY, "busy")
    for _ in range(1000):
        record.refused({"peer": "192.0.2.1"}, denial)
    record.refused({"requester": "ada"}, denial)
    record.started({"requester": "ada"})
    lines = [(line.msg, getattr(line, "requester", None)) for line in caplog.records]
    users = [("fetch refused", "ada"), ("fetch started", "ada")]
    assert lines == [("fetch refused", None)] * 20 + users
    refusals = "fleetprof_operator_fetch_refusals_total"
    assert registry.get_sample_value(refusals, {"reason": "Busy"}) == 1001
