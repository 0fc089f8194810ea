"""The CLI and a real API server accept and refuse the same policies, and read them alike."""

import json
import random
import re

import pytest

from fleetprof.api.policy import parse_spec
from fleetprof.api.tenant_policy import parse_tenant_spec
from fleetprof.errors import BadInputError
from fleetprof_client.manifests.policy_file import read_policy_file
from tests.support.policy_cases import CASES, HEAD, NAME_253, cgroup, ok

every_case = pytest.mark.parametrize("n", range(len(CASES)), ids=lambda n: CASES[n].spec[-60:])


def write(folder, cases):
    for n, case in enumerate(cases):
        (folder / f"case-{n}.yaml").write_text(case.manifest(f"case-{n}"))
    return folder


def ask_cli(folder, n):
    """The spec, or the words of the refusal."""
    try:
        [policy] = read_policy_file(str(folder / f"case-{n}.yaml"), for_cluster=True).policies
    except BadInputError as error:
        return str(error)
    return policy.tenant_spec or policy.spec


def ask_server(cluster, folder, *flags):
    """The same for every file, by number, from one run of kubectl."""
    run = cluster.kubectl("create", "--dry-run=server", "-ojson", "-f", folder, *flags, check=False)
    answers = {}
    for refusal in re.split(r"(?m)^(?=Error from server|error)", run.stderr):
        if found := re.search(r"case-(\d+)\.yaml", refusal):
            answers[int(found[1])] = refusal
    for text in re.findall(r"(?ms)^\{$.*?^\}$", run.stdout):
        for policy in json.loads(text).get("items") or [json.loads(text)]:
            answers[int(policy["metadata"]["name"].removeprefix("case-"))] = policy["spec"]
    return answers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("cases"), CASES)


@pytest.fixture(scope="module", params=["--validate=strict", "--validate=false"])
def server(request, cluster, folder):
    return request.param, ask_server(cluster, folder, request.param)


@every_case
def test_the_cli_gives_the_verdict(folder, n):
    answer = ask_cli(folder, n)
    assert isinstance(answer, str) == bool(CASES[n].says), answer
    for words in CASES[n].says:
        assert words in answer


@every_case
def test_the_api_server_gives_the_verdict(server, folder, n):
    flag, answers = server
    case, answer = CASES[n], answers[n]
    assert isinstance(answer, str) == bool(case.says), answer
    for words in case.pruned_says if case.pruned_says and "false" in flag else case.says:
        assert words in answer
    if not case.says:
        parse = parse_spec if case.head == HEAD else parse_tenant_spec
        assert parse(answer) == ask_cli(folder, n)


def test_they_agree_on_random_text(cluster, tmp_path):
    chance = random.Random(19)

    def text(pieces, most):
        return "".join(chance.choices(pieces, k=chance.randint(1, most)))

    cases = []
    for _ in range(60):
        number = text(["0", "1", "5", "10", "99", "."], 3)
        label = text(["a", "b", "Z", "9", "-", ".", "/", "_", "a" * 31], 5)
        path = text(["/", "/a", ".", "/sys/fs/cgroup", "/unified", "/b" * 16], 6)
        cases += [
            ok(f"collection: {{interval: '{number}{text(['s', 'm', 'ms', '30s'], 2)}'}}"),
            ok(f"budget: {{maxCPUTax: '{number}%'}}"),
            ok(f"sampling: {{frequencyHz: {text(['0', '1', '9', '.', '_', 'e1', 'x'], 4)} }}"),
            ok(f"nodeSelector: {{matchLabels: {{'{label}': a}}}}"),
            ok(cgroup(path)),
        ]
    answers = ask_server(cluster, write(tmp_path, cases))
    accepted = 0
    for n, case in enumerate(cases):
        ours, theirs = ask_cli(tmp_path, n), answers[n]
        assert isinstance(ours, str) == isinstance(theirs, str), (case.spec, ours, theirs)
        if not isinstance(ours, str):
            assert parse_spec(theirs) == ours, case.spec
            accepted += 1
    assert 60 < accepted < 240


@pytest.mark.parametrize(
    ("name", "valid"),
    [(NAME_253, True), ("a" * 253, True), ("1.a-b", True)]
    + [(name, False) for name in (NAME_253 + "n", "Web", "a_b", "../a", "a..b", "-a", "123")],
    ids=lambda value: str(value)[-12:],
)
def test_they_agree_on_names(cluster, tmp_path, name, valid):
    path = tmp_path / "case-0.yaml"
    path.write_text(f"{HEAD}metadata: {{name: {name}}}\nspec: {{target: {{all: true}}}}\n")
    run = cluster.kubectl("create", "--dry-run=server", "-f", path, check=False)
    assert (run.returncode == 0) == valid, run.stderr
    assert ("metadata.name" not in str(ask_cli(tmp_path, 0))) == valid
