"""Images in OCI layouts: folders of blobs, which images share, named by their digests."""

import hashlib
import io
import json
import tarfile
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from fleetprof.base.private_files import write_privately
from tools import releases

_MEDIA = "application/vnd.oci.image"


@dataclass(frozen=True)
class Image:
    repository: str
    tag: str
    layout: Path

    @property
    def name(self) -> str:
        return f"{self.repository}:{self.tag}"

    @property
    def record(self) -> Path:
        """Holds its manifest's descriptor."""
        return self.layout / f"{self.tag}.descriptor"

    def digests(self) -> list[str]:
        own = json.loads(self.record.read_text())["digest"]
        manifest = json.loads((self.layout / blob_path(own)).read_text())
        return [own, *(part["digest"] for part in (manifest["config"], *manifest["layers"]))]


def blob_path(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


def write_archive(image: Image, output: IO[bytes], known: Container[str]) -> None:
    """Write what containerd imports, less the blobs that it has."""
    descriptor = json.loads(image.record.read_text())
    descriptor["annotations"] = {"io.containerd.image.name": image.name}
    index = {"schemaVersion": 2, "manifests": [descriptor]}
    with tarfile.open(fileobj=output, mode="w|", bufsize=1 << 16) as tar:
        _add(tar, "oci-layout", b'{"imageLayoutVersion": "1.0.0"}')
        _add(tar, "index.json", json.dumps(index).encode())
        for digest in image.digests():
            if digest not in known:
                tar.add(image.layout / blob_path(digest), blob_path(digest))


def store_single_program(image: Image, program: Path, path: str) -> None:
    """Make an image that holds `program` at `path`, and nothing else."""
    files = io.BytesIO()
    with tarfile.open(fileobj=files, mode="w") as tar:
        _add(tar, path.lstrip("/"), program.read_bytes())
    layer = _store(image, "layer.v1.tar", files.getvalue())
    config = {
        "architecture": releases.go_architecture(),
        "os": "linux",
        "config": {"Entrypoint": [path], "User": "65532:65532"},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    }
    manifest = {
        "schemaVersion": 2,
        "config": _store(image, "config.v1+json", json.dumps(config).encode()),
        "layers": [layer],
    }
    store_manifest(image, json.dumps(manifest).encode())


def store_manifest(image: Image, manifest: bytes) -> None:
    """The last step: an image exists once it has its record."""
    descriptor = _store(image, "manifest.v1+json", manifest)
    write_privately(image.record, json.dumps(descriptor).encode())


def _store(image: Image, kind: str, content: bytes) -> dict[str, Any]:
    digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
    path = image.layout / blob_path(digest)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return {"mediaType": f"{_MEDIA}.{kind}", "digest": digest, "size": len(content)}


def _add(tar: tarfile.TarFile, name: str, content: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mode = len(content), 0o755
    tar.addfile(member, io.BytesIO(content))
