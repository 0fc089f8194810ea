"""The manual's reasons, capabilities and values are those of the source and the chart."""

import ast
import re

import yaml

from fleetprof.api import reasons as declared
from fleetprof.api.protocol import State
from tests.support.chart import CHART
from tests.support.manual import DOCS
from tools import host

VALUES = yaml.safe_load((CHART / "values.yaml").read_text())
SOURCES = (
    "node_agent",
    "operator",
    "common/fleetprof/verdict",
    *(
        f"common/fleetprof/api/{name}.py"
        for name in ("protocol", "reasons", "reply", "profile_request")
    ),
)
NOT_VALUES = {
    "agent.proto",
    "export.yaml",
    "tls.caFile",
    "tls.certFile",
    "tls.keyFile",
    "tls.crt",
    "tls.key",
}
# Words that are shaped like a reason, and are something else.
NOT_REASONS = {
    *(
        "BearerToken",
        "ConfigMap",
        "CronJob",
        "DaemonSet",
        "ReplicaSet",
        "StatefulSet",
        "TokenReview",
        "ProfileRequest",
        "SelfSubjectReview",
    ),
    *("SelfSubjectAccessReview", "DoesNotExist", "NotIn", "NoExecute", "NoSchedule"),
    *("ClusterRole", "RoleBinding", "ClusterRoleBinding", "ServiceAccount"),
    *("CgroupV2", "FramePointer", "CPython", "NotOlderThan", "OffCPU", "NamespaceUID"),
}


def words_in_the_source():
    """Each string in CamelCase but the names of classes, which annotations quote."""
    paths = [host.CHECKOUT / source for source in SOURCES]
    files = [file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path])]
    # A runtime's folder names that runtime's own types, and takes its reasons from the declared.
    files = [file for file in files if file.parents[1].name != "runtimes"]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    texts = {n.value for n in nodes if isinstance(n, ast.Constant) and isinstance(n.value, str)}
    classes = {node.name for node in nodes if isinstance(node, ast.ClassDef)}
    return {text for text in texts if re.fullmatch(r"[A-Z][A-Za-z2]+", text)}, classes


def test_the_reference_has_every_reason_and_no_other():
    words, classes = words_in_the_source()
    two_parts = r"[A-Z]+[a-z]{2,}[A-Z]|No[A-Z]|[A-Z]{2,}[a-z]{2}"
    reasons = {word for word in words if re.match(two_parts, word)} - classes - NOT_REASONS
    page = (DOCS / "reference/reasons.md").read_text().split("## Verdicts")[0]
    listed = set(re.findall(r"(?m)^\| `([A-Z]\w+)` \|", page))
    assert len(reasons) > 50
    assert (reasons | set(State)) - listed == set(), "declare these, or add them to NOT_REASONS"
    assert listed - words == set()


def test_every_reason_that_is_declared_is_given_somewhere():
    folders = [host.CHECKOUT / name for name in ("client", "common", "node_agent", "operator")]
    files = [file for folder in folders for file in folder.rglob("*.py")]
    source = "".join(file.read_text() for file in files if file.name != "reasons.py")
    used = set(re.findall(r'\w+Reason\.\w+|(?<=")\w+(?=")', source))
    enums = [each for name, each in vars(declared).items() if name.endswith("Reason")]
    members = {f"{enum.__name__}.{each.name}": each for enum in enums for each in enum}
    assert len(members) > 50
    assert [name for name, word in members.items() if not {name, word} & used] == []


def test_security_explains_each_capability():
    table = (DOCS / "security.md").read_text().split("| capability |")[1].split("\n\n")[0]
    explained = re.findall(r"[A-Z_]+", " ".join(re.findall(r"(?m)^\| (`.*?) \|", table)))
    assert explained == VALUES["agent"]["capabilities"]


def test_every_value_that_is_named_exists():
    text = "".join(page.read_text() for page in [*DOCS.glob("*.md"), DOCS / "reference/reasons.md"])
    named = re.findall(rf"[`' ,]((?:{'|'.join(VALUES)})\.[A-Za-z.]+)[`=]", text)
    assert len(named) > 40
    for path in set(named) - NOT_VALUES:
        holder = VALUES
        for key in path.split("."):
            assert key in holder, path
            holder = holder[key]
