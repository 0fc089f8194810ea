"""The manual's policies and fields, and examples/, say what the code does."""

import json
import re
from pathlib import Path

import pytest

from fleetprof_client.manifests.policy_file import read_policy_file
from tests.support.manual import blocks
from tools.crds import policy_definition

ROOT = Path(__file__).parents[3]
REFERENCE = (ROOT / "docs/reference/policy.md").read_text().split("## PodProfilingPolicy")[0]
EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))


def spec_fields(schema=None, path=""):
    if schema is None:
        root = policy_definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        schema = root["properties"]["spec"]
    for name, field in schema.get("items", schema).get("properties", {}).items():
        # An object that only groups settings needs no row.
        if field.get("default") != {}:
            yield path + name, field
        # The pods' selectors are written like nodeSelector, whose rows stand for them.
        if name not in ("selector", "namespaceSelector"):
            yield from spec_fields(field, f"{path}{name}.")


def test_the_reference_has_every_field_with_its_default_and_range():
    rows = {
        name: (default, span)
        for name, default, span in re.findall(r"(?m)^\| `([\w.]+)` \|(.*?)\|(.*?)\|", REFERENCE)
    }
    assert rows.keys() == dict(spec_fields()).keys()
    for name, field in spec_fields():
        default, span = rows[name]
        if "default" in field:
            assert default.strip(" `") == json.dumps(field["default"]).strip('"'), name
        if limit := field.get("maxItems") or field.get("maxProperties"):
            assert re.search(rf"to {limit}\b", span), name
        if "properties" not in field and (choices := field.get("items", field).get("anyOf")):
            assert re.search(r"(?:from |(?=above))(.*?),", choices[0]["enum"][0])[1] in span, name


@pytest.mark.parametrize("page", ["policies.md", "security.md", "../README.md"])
def test_the_policies_in_the_manual_are_valid(tmp_path, page):
    path = tmp_path / "p.yaml"
    path.write_text("---\n".join(blocks(page, "yaml")))
    assert len(read_policy_file(str(path), for_cluster=True).policies) == len(blocks(page, "yaml"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_is_valid_and_named_like_its_file(path):
    file = read_policy_file(str(path), for_cluster=True)
    assert ([policy.name for policy in file.policies], file.notices) == ([path.stem], ())


def test_the_api_server_accepts_every_example(cluster):
    run = cluster.kubectl("apply", "--dry-run=server", "-o", "name", "-f", ROOT / "examples")
    assert [line.split("/")[1] for line in run.stdout.split()] == [path.stem for path in EXAMPLES]
