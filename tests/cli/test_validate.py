import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.policy_cases import ok

ROOT = Path(__file__).parents[2]
SERVICE = "apiVersion: v1\nkind: Service\n"


def validate(*args, input="", cwd=ROOT):
    argv = [sys.executable, "-m", "fleetprof_cli", "validate", *args]
    return subprocess.run(argv, input=input, cwd=cwd, text=True, capture_output=True, check=False)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "good.yaml").write_text(ok("target: {cgroups: [a/]}").manifest("web"))
    (tmp_path / "twin.yaml").write_text(ok("suspend: true").manifest("web"))
    (tmp_path / "bad.yaml").write_text(ok("budget: {maxCPUTax: 1}").manifest("bad"))
    (tmp_path / "service.yaml").write_text(SERVICE)
    return tmp_path


def test_it_prints_what_the_reference_shows():
    reference = (ROOT / "docs/policies.md").read_text()
    path, shown = re.search(r"(?s)\$ fleetprof validate (\S+)\n(.*?)```", reference).groups()
    run = validate(path)
    assert (run.returncode, run.stdout, run.stderr) == (0, shown, "")


def test_a_bad_file_gets_one_line_and_the_others_are_still_checked(folder):
    run = validate("bad.yaml", "good.yaml", cwd=folder)
    assert run.returncode == 2
    (line,) = run.stderr.splitlines()
    assert line.startswith("fleetprof: bad.yaml:4: spec.budget.maxCPUTax: must be")
    assert line.endswith("such as 1% (got 1)")
    assert run.stdout.startswith("good.yaml: web is valid\n  target      cgroup /a\n")


def test_json_has_each_file_s_verdict_and_the_defaults(folder):
    run = validate("--json", "good.yaml", "bad.yaml", cwd=folder)
    result = json.loads(run.stdout)
    good, bad = result["files"]
    assert (run.returncode, run.stderr, result["valid"], good["error"]) == (2, "", False, None)
    assert good["policies"][0]["spec"]["sampling"]["frequencyHz"] == 19
    assert bad["error"].startswith("bad.yaml:4: ")


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["good.yaml", "twin.yaml"], "web is also the name of the policy at good.yaml:1"),
        (["service.yaml"], "holds no ProfilingPolicy"),
        (["absent.yaml"], "absent.yaml: cannot be read: No such file"),
        (["."], "is a directory"),
        (["/dev/zero"], "limit of 1 MiB"),
    ],
)
def test_bad_input_exits_with_2(folder, files, words):
    run = validate(*files, cwd=folder)
    assert run.returncode == 2
    (line,) = run.stderr.splitlines()
    assert words in line


def test_a_file_of_other_kinds_may_stand_among_policies(folder):
    run = validate("service.yaml", "good.yaml", cwd=folder)
    assert run.returncode == 0
    assert 'service.yaml:1: skipped kind "Service"' in run.stderr


def test_pids_need_node_names_unless_the_file_is_for_record():
    policy = ok("target: {pids: [42]}").manifest("one")
    for_cluster = validate("-", input=policy)
    assert for_cluster.returncode == 2
    assert re.search("<stdin>:4: .*needs nodeNames.*--for-record", for_cluster.stderr)
    for_record = validate("--for-record", "-", input=policy)
    assert for_record.returncode == 0
    assert "PID 42" in for_record.stdout


def test_a_comment_in_json_is_named_as_the_cause():
    result = validate("-", input='// by hand\n{\n  "kind": "List"\n}\n')
    assert result.returncode == 2 and "remove the comment: JSON has none" in result.stderr
