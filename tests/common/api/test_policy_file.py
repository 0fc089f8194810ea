import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetprof.errors import BadInputError
from fleetprof_client.manifests.policy_file import read_policy_file
from tests.support.policy_cases import HEAD

CLEAN = f"""\
{HEAD}metadata:
  name: web
spec:
  target:
    cgroups: [/caf\u00e9]
  sampling:
    frequencyHz: 97
"""
MEANT = ("web", {"target": {"cgroups": ["/caf\u00e9"]}, "sampling": {"frequencyHz": 97}})
DATA = yaml.safe_load(CLEAN)
OTHER = {"apiVersion": "v1", "kind": "ConfigMap", "data": {"a": "\U0001f525\\ud83d"}}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("policy") / "p.yaml"

    def read(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_policy_file(str(path))

    return read


def meaning(file):
    return [(p.name, p.spec.model_dump(mode="json", exclude_defaults=True)) for p in file.policies]


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "utf-8 with a mark": CLEAN.encode("utf-8-sig"),
    "utf-16 from PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "utf-16 without a mark": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "joined with cat": "\ufeff# one\n---\n\ufeff" + CLEAN,
    "comments": "# top\n" + CLEAN.replace("\n", "  # why\n"),
    "a latin-1 comment": b"# caf\xe9\n" + CLEAN.encode(),
    "empty documents": f"---\n---\n# nothing\n---\n{CLEAN}...\n---\n",
    "a path as ls shows it": CLEAN.replace("/caf\u00e9", "/sys/fs/cgroup/caf\u00e9/"),
    "json": json.dumps(DATA),
    "json with tabs": "\n\t" + json.dumps(DATA, indent="\t"),
    "json objects in a row": json.dumps(OTHER, indent=2) + "\n" + json.dumps(DATA, indent=2),
    "flow style": yaml.safe_dump(DATA, default_flow_style=True),
    "a List": yaml.safe_dump({"apiVersion": "v1", "kind": "List", "items": [OTHER, DATA]}),
    "a typed list": json.dumps({"kind": "ProfilingPolicyList", "items": [DATA]}),
    "a status": CLEAN + "status:\n  observedGeneration: 3\n  ofALaterRelease: true\n",
}


@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_a_file_is_read_as_the_clean_one_is(read, form):
    assert meaning(read(SAME_AS_CLEAN[form])) == [MEANT]


def test_anchors_are_followed_and_a_mapping_s_own_keys_beat_merged_ones(read):
    file = read("""\
kind: List
items:
- &first
  apiVersion: fleetprof.dev/v1alpha1
  kind: ProfilingPolicy
  metadata: {name: a}
  spec: {target: &target {all: true}, sampling: &fast {frequencyHz: 97, stackDepth: 8}}
- <<: *first
  metadata: {name: b}
  spec: {target: *target, sampling: {stackDepth: 9, <<: *fast}}
""")
    assert meaning(file) == [
        ("a", {"target": {"all": True}, "sampling": {"frequencyHz": 97, "stackDepth": 8}}),
        ("b", {"target": {"all": True}, "sampling": {"frequencyHz": 97, "stackDepth": 9}}),
    ]


def test_other_kinds_are_skipped_with_a_notice(read):
    file = read(f"{CLEAN}---\napiVersion: v1\nkind: Service\n")
    assert meaning(file) == [MEANT]
    (notice,) = file.notices
    assert notice.endswith('p.yaml:11: skipped kind "Service"')


def bomb(entry):
    levels = [f"l{n + 1}: &l{n + 1} {entry.replace('X', f'*l{n}')}" for n in range(40)]
    return "\n".join(["l0: &l0 {a: 1}", *levels])


REFUSALS = {
    ":9: spec.sampling.frequencyHZ: unknown field; did you mean frequencyHz?": CLEAN.replace(
        "Hz", "HZ"
    ),
    ":9: spec.frequencyHz: unknown field here; did you mean spec.sampling.frequencyHz?": (
        CLEAN.replace("    freq", "  freq")
    ),
    ":7: spec.cgroups: unknown field here; did you mean spec.target.cgroups?": CLEAN.replace(
        "    cgroups", "  cgroups"
    ),
    ":9: spec.sampling.hz: unknown field; the fields here are frequencyHz, stackDepth,": (
        CLEAN.replace("frequencyHz", "hz")
    ),
    ":7: spec.target.pods.namespace: unknown field; did you mean namespaces?": CLEAN.replace(
        "cgroups: [/caf\u00e9]", "pods: {namespace: shop}"
    ),
    ":4: metadata.nmae: unknown field; did you mean name?": CLEAN.replace("name", "nmae"),
    ":10: spec.nodeSelector.disk: unknown field; labels go under matchLabels": (
        CLEAN + "  nodeSelector: {disk: ssd}"
    ),
    ':10: "frequencyHz" is given twice, first on line 9': CLEAN + "    frequencyHz: 19\n",
    ':2: "kind" is given twice, first on line 1': '{"kind": "A",\n"kind": "B"}',
    ":9: spec.target.cgroups[1]: must have no '.' or '..'": CLEAN.replace(
        " [/caf\u00e9]", "\n    - /a\n    - /a/.."
    ),
    ":19: spec.sampling.frequencyHz: must be": f"{CLEAN}---\n{CLEAN.replace('97', '0')}".replace(
        "\n", "\r\n"
    ).encode("utf-16"),
    'such as 19, without quotes (got "97")': CLEAN.replace("97", "'97'"),
    ":11: metadata.name: web is also the name of the policy at": f"{CLEAN}---\n{CLEAN}",
    ":4: metadata.name: must be a name of": CLEAN.replace("web", "../../etc/cron.d/x"),
    ":1: metadata.name: is required": CLEAN.replace("metadata:\n  name: web\n", ""),
    ":2: kind: must be ProfilingPolicy": CLEAN.replace("Policy", "Polcy"),
    ':2: kind: is required, but is spelt "Kind"': CLEAN.replace("kind", "Kind"),
    ":1: apiVersion: must be fleetprof.dev/v1alpha1": CLEAN.replace("v1alpha1", "v1"),
    ":1: kind: is required; a policy starts with": "target: {all: true}",
    ":1: expected a manifest, but got a list": "- a",
    ":2: items: must be a list": "kind: List\nitems: 3",
    ": holds no ProfilingPolicy": "# nothing\n",
    "indent with spaces, not tabs": CLEAN.replace("  name", "\tname"),
    "remove the Markdown fence": f"```yaml\n{CLEAN}```\n",
    "replace the no-break space": CLEAN.replace(": ", ":\xa0", 1),
    "render it first": CLEAN.replace("97", "{{ .Values.hz }}"),
    "that starts on line 7": CLEAN.replace("]", ""),
    ":7: has bytes that are not UTF-8": CLEAN.encode("latin-1"),
    ":1: not YAML or JSON text": b"\x7fELF\x02\x01\x01\0",
    "a tag in the file is not UTF-8": "a: !<%ed%a0%80> b",
    "is not supported": "a: !!python/name:os.getpid ''",
    "has no complete anchor above it": "a: &a [*a]",
    "<< needs a mapping": "<<: 1",
    'spec["\\u001b[2J"]: unknown field': CLEAN + '  "\\e[2J": 1',
    "limit of 1 MiB": CLEAN + "#" * (1 << 20),
    "limit of 200000 values": bomb("[X, X, X]"),
    "values, with aliases expanded": bomb("{<<: [X, X, X]}"),
    "nested more than 64 levels": "- " * 100 + "a",
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_refusal_is_one_line_that_says_where_and_why(read, words):
    with pytest.raises(BadInputError, match=r"p\.yaml:") as refusal:
        read(REFUSALS[words])
    assert words in str(refusal.value)
    assert str(refusal.value).isprintable()


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 12),
    st.text("\n :-[]{}&*!|>'\"%?#,<~a1.\t\\\x85\u2028\ufeff", max_size=5),
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(read, at, cut, inserted):
    try:
        assert read(CLEAN[:at] + inserted + CLEAN[at + cut :]).policies
    except BadInputError as refusal:
        assert "p.yaml:" in str(refusal)
        assert str(refusal).isprintable()
