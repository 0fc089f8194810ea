"""The shipped production policies, with their tight budgets, on nodes as the chart sets them up."""

import json
import time

import pytest

from tests.support.policies import conditions
from tests.support.shop import MARKS
from tools import host

pytestmark = [*MARKS, pytest.mark.slow, pytest.mark.alone]


def test_the_gitops_example_stays_within_its_budget_for_three_minutes(shop):
    folder = host.CHECKOUT / "examples/gitops/policies/production"
    shipped = shop.kubectl("create", "--dry-run=client", "-k", folder, "-o", "json").stdout
    policies = [json.loads(f"{{{each}}}") for each in shipped.strip()[1:-1].split("}\n{")]
    for each in policies:
        each["metadata"]["name"] = f"shipped-{each['metadata']['name']}"
    shop.apply(*policies)
    try:
        names = [f"pp/{each['metadata']['name']}" for each in policies]
        shop.kubectl("wait", "--for=condition=OverBudget=False", *names, "--timeout=60s")
        until_s = time.monotonic() + 180
        while time.monotonic() < until_s:
            for each in json.loads(shop.kubectl("get", *names, "-o", "json").stdout)["items"]:
                status = each["status"]
                assert conditions(status)["OverBudget"]["status"] == "False", status
                assert status["summary"]["frequencyHz"] >= 19, status
            time.sleep(2)
        print(shop.kubectl("get", "pp,pn").stdout)
    finally:
        shop.delete(*policies)
