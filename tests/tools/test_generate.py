import pytest

from tools.generate import ROOT, chart_files, crd_files, protocol_files
from tools.reference import reference_files


@pytest.mark.parametrize(
    ("generate", "pattern"),
    [
        (crd_files, "crds/*"),
        (protocol_files, "common/fleetprof/*/*_pb2.py*"),
        (reference_files, "docs/reference/*"),
    ],
)
def test_generated_files_have_not_drifted(generate, pattern):
    committed = {path.relative_to(ROOT): path.read_text() for path in ROOT.glob(pattern)}
    assert committed
    assert committed == generate(), "run `python -m tools.generate`"


def test_the_charts_copies_have_not_drifted():
    files = ROOT / "charts" / "fleetprof" / "files"
    copies = [files / "rules.yaml", *files.glob("crds/*")]
    committed = {path.relative_to(ROOT): path.read_text() for path in copies}
    assert committed == chart_files(), "run `python -m tools.generate`"
