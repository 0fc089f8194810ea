"""Rewrites the generated files: crds/ from the models, a *_pb2 from each .proto, the chart's
copies of the CRDs and the alert rules, and docs/reference/.

Run it as `python -m tools.generate`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tools.crds import definitions
from tools.reference import reference_files

ROOT = Path(__file__).resolve().parent.parent

_HEADER = (
    "# Generated from the models in fleetprof.api by `python -m tools.generate`. Do not edit.\n"
)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def crd_files() -> dict[Path, str]:
    """Each CRD's path from the root of the checkout, and the text that belongs there."""
    return {
        Path("crds", f"{crd['spec']['names']['plural']}.yaml"): _HEADER
        + yaml.dump(crd, Dumper=_Dumper, sort_keys=False, width=100)
        for crd in definitions()
    }


def chart_files() -> dict[Path, str]:
    """A chart can read only its own folder, and Helm warns of every link in it."""
    rules = Path("examples/alerts/rules.yaml")
    notice = f"# Copied from {rules} by `python -m tools.generate`. Do not edit.\n"
    copies = crd_files() | {Path(rules.name): notice + (ROOT / rules).read_text(encoding="utf-8")}
    return {"charts/fleetprof/files" / name: text for name, text in copies.items()}


def protocol_files() -> dict[Path, str]:
    """The same for each .proto's module and its type stub."""
    with tempfile.TemporaryDirectory() as out:
        options = ["--proto_path=.", f"--python_out={out}", f"--pyi_out={out}"]
        protos = sorted(str(p.relative_to(ROOT / "common")) for p in ROOT.glob("common/**/*.proto"))
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", *options, *protos],
            cwd=ROOT / "common",
            check=True,
        )
        return {
            "common" / path.relative_to(out): path.read_text(encoding="utf-8")
            for path in sorted(Path(out).rglob("*_pb2.py*"))
        }


def main() -> None:
    for name, text in (crd_files() | chart_files() | protocol_files() | reference_files()).items():
        path = ROOT / name
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
            print(f"wrote {name}")


if __name__ == "__main__":
    main()
