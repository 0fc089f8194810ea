"""Builds fleetprof's image from the Containerfile, with buildah on a base that mmdebstrap makes.

The tag is a digest of what the build reads, so an unchanged checkout builds nothing and a changed
one rolls the pods. buildah keeps its layers in our cache, apart from the machine's own images.
"""

import ast
import fcntl
import hashlib
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tools import host
from tools.images.layout import Image, blob_path, store_manifest

PROGRAMS = ("buildah", "mmdebstrap")
REPOSITORY = "localhost/fleetprof"

_DEBIAN_RELEASE = "bookworm"
_BASE = f"localhost/debian:{_DEBIAN_RELEASE}"
_BUILD_TIMEOUT_S = 1800
_IMAGES_KEPT = 8
_APT_SETTING = re.compile(r"Acquire::(https?::|Check-|Retries)")
_PIP_SETTINGS = ("index-url", "extra-index-url", "proxy", "trusted-host", "default-timeout")


def build_image(source: Path | None = None) -> Image:
    """Of the checkout, or of another copy of the repository."""
    store = host.cache_folder() / "images"
    store.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fleetprof-image-") as scratch:
        # A copy, so that an edit during the build can't end up under the tag of what came before.
        context = Path(scratch) / "context"
        tag = copy_context(context, source)
        image = Image(REPOSITORY, tag, store / "oci")
        if not image.record.exists():
            with (store / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not image.record.exists():
                    _build(image, context, Path(scratch))
    image.record.touch()
    return image


def copy_context(context: Path, root: Path | None = None) -> str:
    """Copy what .dockerignore lets in, and return a digest of it."""
    root = root or host.CHECKOUT
    rules = (root / ".dockerignore").read_text().splitlines()
    names = ["Containerfile", ".dockerignore", *(rule[1:] for rule in rules if rule[:1] == "!")]
    digest = hashlib.sha256()
    for source in sorted(path for name in names for path in _files(root / name)):
        relative = source.relative_to(root)
        copy = context / relative
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy, follow_symlinks=False)
        content = bytes(copy.readlink()) if copy.is_symlink() else copy.read_bytes()
        digest.update(bytes(relative) + b"\0" + hashlib.sha256(content).digest())
    return digest.hexdigest()[:12]


def _files(path: Path) -> Iterator[Path]:
    if path.is_symlink() or not path.is_dir():
        yield path
    elif path.name != "__pycache__" and path.suffix != ".egg-info":
        for child in path.iterdir():
            yield from _files(child)


def _build(image: Image, context: Path, scratch: Path) -> None:
    store = image.layout.parent
    apt_settings = scratch / "apt.conf"
    apt_settings.write_text(_apt_settings())
    if _buildah(store, "inspect", "--type=image", _BASE, check=False) is None:
        _make_base(store, apt_settings, scratch)

    print(f"Building {image.name}", file=sys.stderr)
    # How this machine reaches its packages is lent to the build, and is in no layer.
    mounts = {"/etc/apt/apt.conf.d/99host": apt_settings, **_pip_settings(scratch)}
    options = [f"--volume={source}:{target}:ro" for target, source in mounts.items()]
    options += ["--isolation=chroot", "--layers", "--pull-never", f"--build-arg=BASE={_BASE}"]
    _buildah(store, "build", *options, f"--tag={image.name}", str(context))
    _export(image)
    _forget_old_images(image.layout)


def _export(image: Image) -> None:
    """Through a plain folder, the one destination for which buildah compresses nothing."""
    folder = image.layout.with_name("export")
    shutil.rmtree(folder, ignore_errors=True)
    _buildah(folder.parent, "push", "--disable-compression", image.name, f"dir:{folder}")
    blobs = image.layout / blob_path("sha256:")
    blobs.mkdir(parents=True, exist_ok=True)
    for blob in folder.iterdir():
        if re.fullmatch("[0-9a-f]{64}", blob.name) and not (blobs / blob.name).exists():
            blob.rename(blobs / blob.name)
    store_manifest(image, (folder / "manifest.json").read_bytes())
    shutil.rmtree(folder)


def _forget_old_images(layout: Path) -> None:
    records = sorted(layout.glob("*.descriptor"), key=lambda path: -path.stat().st_mtime)
    images = [Image(REPOSITORY, record.stem, layout) for record in records]
    for old in images[_IMAGES_KEPT:]:
        old.record.unlink()
        _buildah(layout.parent, "rmi", old.name, check=False)
    kept = {layout / blob_path(each) for image in images[:_IMAGES_KEPT] for each in image.digests()}
    for blob in set(layout.glob("blobs/*/*")) - kept:
        blob.unlink()


def _make_base(store: Path, apt_settings: Path, scratch: Path) -> None:
    print(f"Making a Debian {_DEBIAN_RELEASE} base image in {store}", file=sys.stderr)
    root = scratch / "base.tar"
    options = [
        "--variant=apt",
        "--mode=root",
        f"--aptopt={apt_settings}",
        "--dpkgopt=force-unsafe-io",
        *(f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "locale", "man")),
        '--customize-hook=cd "$1/etc" && rm apt/apt.conf.d/99mmdebstrap hostname resolv.conf',
    ]
    host.run(
        _contained(["mmdebstrap", *options, _DEBIAN_RELEASE, root]), timeout_s=_BUILD_TIMEOUT_S
    )
    (scratch / "base").mkdir()
    root.rename(scratch / "base" / root.name)
    (scratch / "base" / "Containerfile").write_text(f"FROM scratch\nADD {root.name} /\n")
    _buildah(store, "build", "--isolation=chroot", f"--tag={_BASE}", str(scratch / "base"))


def _buildah(store: Path, *args: str, check: bool = True) -> str | None:
    """What buildah printed, or None if it failed and `check` is off."""
    storage = [f"--root={store}/layers", f"--runroot={store}/run", "--storage-driver=overlay"]
    argv = _contained(["buildah", *storage, *args])
    result = host.run(argv, check=check, timeout_s=_BUILD_TIMEOUT_S)
    return None if result.returncode else result.stdout


def _contained(argv: list[str | Path]) -> list[str | Path]:
    """`argv` in namespaces that end with this process, so that no mount or child outlives it."""
    namespaces = ["unshare", "--mount", "--pid", "--mount-proc", "--kill-child"]
    return ["setpriv", "--pdeathsig=KILL", *namespaces, "--", *argv]


def _apt_settings() -> str:
    if not host.find_program("apt-config"):
        return ""
    lines = host.run(["apt-config", "dump"]).stdout.splitlines()
    return "".join(f"{line}\n" for line in lines if _APT_SETTING.match(line))


def _pip_settings(scratch: Path) -> dict[str, Path]:
    """The files that give the build's pip this machine's index, proxy and CA bundle."""
    listed = host.run([sys.executable, "-m", "pip", "config", "list"]).stdout.splitlines()
    settings = {}
    # The environment's settings come last, to win over the files'.
    for line in sorted(listed, key=lambda line: line.startswith(":env:")):
        key, _, value = line.partition("=")
        settings[key.rpartition(".")[2]] = ast.literal_eval(value)
    lines = ["[global]"]
    for key in _PIP_SETTINGS:
        # An index on this machine's disk is out of the build's sight.
        if words := [word for word in settings.get(key, "").split() if word[:5] != "file:"]:
            lines.append(f"{key} = {' '.join(words)}")
    mounts = {"/etc/pip.conf": scratch / "pip.conf"}
    if "cert" in settings:
        mounts["/etc/pip.crt"] = Path(settings["cert"])
        lines.append("cert = /etc/pip.crt")
    mounts["/etc/pip.conf"].write_text("\n".join([*lines, ""]))
    return mounts
