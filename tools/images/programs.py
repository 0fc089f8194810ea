"""The images that hold one static program: the pods' sandbox, and two releases of a workload."""

import hashlib
from pathlib import Path

from tools import host
from tools.images.layout import Image, store_single_program

PAUSE_IMAGE = "localhost/pause:1"
APP_IMAGES = ("localhost/app:1", "localhost/app:2")


def program_images() -> list[Image]:
    return [
        _image(PAUSE_IMAGE, "pause.c", "/pause"),
        *(_image(name, "app.c", "/usr/bin/app") for name in APP_IMAGES),
    ]


def _image(name: str, source_name: str, path: str) -> Image:
    repository, _, tag = name.partition(":")
    source = Path(__file__).with_name(source_name)

    def fill(folder: Path) -> None:
        folder.mkdir()
        options = ["-static", "-O0", "-fno-omit-frame-pointer", f"-DRELEASE={tag}"]
        host.run(["gcc", *options, "-o", folder / "program", source])
        store_single_program(Image(repository, tag, folder), folder / "program", path)

    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    folder = host.cached(f"oci-{source.stem}-{tag}-{digest}", fill)
    return Image(repository, tag, folder)
