"""tests/e2e/test_monitoring.py holds the manual's metrics to the ones that are really served."""

import json
import re

import pytest

from tests.support.chart import MONITORING, render
from tests.support.manual import documented_metrics
from tools import host
from tools.promtool import find_promtool


@pytest.fixture(scope="module")
def dashboard():
    return json.loads(render(MONITORING)["ConfigMap/fleetprof-dashboard"]["data"]["fleetprof.json"])


def targets(dashboard):
    return [target for panel in dashboard["panels"] for target in panel["targets"]]


def test_every_metric_and_label_exists(dashboard):
    known = {name: {"instance", *labels} for name, labels in documented_metrics().items()}
    variable = {"expr": dashboard["templating"]["list"][1]["query"], "legendFormat": "{{policy}}"}
    for target in [*targets(dashboard), variable]:
        expression = target["expr"]
        used = re.findall(r'(\w+)=~?"', expression)
        used += re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", expression)))
        used += re.findall(r"\{\{(\w+)\}\}", target.get("legendFormat", ""))
        metrics = re.findall(r"fleetprof_\w+", expression)
        assert metrics
        assert all(set(used) <= known[metric] for metric in metrics), expression


@pytest.mark.promtool
def test_every_query_parses(dashboard, tmp_path):
    rules = [
        {"record": f"query_{number}", "expr": target["expr"].replace("$__rate_interval", "1m")}
        for number, target in enumerate(targets(dashboard))
    ]
    (tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    run = host.run([find_promtool(), "check", "rules", tmp_path / "rules.json"])
    assert f"{len(rules)} rules found" in run.stdout


def test_panels_fit_the_grid_and_do_not_overlap(dashboard):
    cells = [
        (at["x"] + across, at["y"] + down)
        for at in (panel["gridPos"] for panel in dashboard["panels"])
        for across in range(at["w"])
        for down in range(at["h"])
    ]
    assert (len(set(cells)), max(cells)[0]) == (len(cells), 23)
    assert len({panel["id"] for panel in dashboard["panels"]}) == len(dashboard["panels"])
