"""Lays out a cart or a service in a folder, and gives the command that runs it from there."""

import hashlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from tools import host, languages
from tools.shops.builds import Build

SOURCES = host.CHECKOUT / "tests" / "workloads"
CARTS = {"java": "Cart.java", "node": "cart.js", "ruby": "cart.rb", "php": "cart.php"}
FOR_EVER_S = 86_400
SOCKET = "fastcgi.sock"
_COMMENT = "A comment, which moves every line and every position in the file."
_JETTY_PARTS = ("server", "servlet", "security", "http", "io", "util", "util-ajax")
_POOL = """[global]
error_log = {folder}/fpm.log
[shop]
listen = {folder}/{socket}
pm = static
pm.max_children = 2
pm.max_requests = 200
"""


def cart_source(build: Build, is_edited: bool = False) -> str:
    first, rest = (SOURCES / build.language / CARTS[build.language]).read_text().split("\n", 1)
    comment = f"{'#' if build.language == 'ruby' else '//'} {_COMMENT}\n"
    return f"{first}\n{comment * is_edited}{rest}"


def write_cart(build: Build, folder: Path, is_edited: bool = False) -> None:
    source = folder / CARTS[build.language]
    source.write_text(cart_source(build, is_edited))
    if build.language == "java":
        compile_java(source, folder)
    if (relay := SOURCES / build.language / "relay.c").exists():
        # Like most libraries, it keeps no frame pointers.
        flags = ["-O2", "-fno-optimize-sibling-calls", "-shared", "-fPIC"]
        if build.language == "java":
            headers = languages.find_java().parents[1] / "include"
            flags += [f"-I{headers}", f"-I{headers}/linux"]
        host.run(["gcc", *flags, "-o", folder / f"relay.{build.language}", relay])


def cart_command(
    build: Build,
    folder: Path,
    depth: int = 20,
    rest_ms: int = 0,
    seconds: int = FOR_EVER_S,
    flags: Sequence[str] = (),
) -> list[str]:
    """It prints `ready` once it is warm, and then sleeps for `rest_ms` after each round."""
    is_java = build.language == "java"
    main = ["-cp", folder, "shop.Cart"] if is_java else [folder / CARTS[build.language]]
    start = ["env", f"RELAY={folder}/relay.{build.language}", build.program, *build.flags, *flags]
    return [str(each) for each in (*start, *main, depth, rest_ms, seconds)]


def write_service(build: Build, folder: Path, seen_as: Path) -> None:
    source = next((SOURCES / build.language).glob("[sS]ervice.*"))
    shutil.copy(source, folder)
    if build.language == "java":
        compile_java(source, folder, _jetty_path())
    elif build.language == "php":
        (folder / "fpm.conf").write_text(_POOL.format(folder=seen_as, socket=SOCKET))


def service_command(build: Build, folder: Path, flags: Sequence[str] = ()) -> list[str]:
    """It prints `ready on port N`. PHP listens at `SOCKET` in the folder instead."""
    run = [str(build.program), *build.flags, *flags]
    match build.language:
        case "java":
            return [*run, "-Xmx128m", "-cp", f"{folder}:{_jetty_path()}", "shop.Service"]
        case "node":
            return ["env", f"NODE_PATH={languages.find_express()}", *run, f"{folder}/service.js"]
        case "ruby":
            path = ":".join(map(str, languages.find_sinatra()))
            return ["env", f"RUBYLIB={path}", "APP_ENV=production", *run, f"{folder}/service.rb"]
    return _fastcgi_command(build, folder)


def _fastcgi_command(build: Build, folder: Path) -> list[str]:
    settings = [*build.flags, f"-dinclude_path={languages.find_symfony()}", "-derror_reporting=1"]
    # Or a script that was only just copied would not be cached, nor compiled by the JIT.
    settings.append("-dopcache.file_update_protection=0")
    if build.version != languages.SYSTEM:
        # It forks and replaces its workers as FPM does, which this build lacks.
        pool = ["env", "PHP_FCGI_CHILDREN=2", "PHP_FCGI_MAX_REQUESTS=200"]
        return [*pool, str(build.program.with_name("php-cgi")), *settings, f"-b{folder}/{SOCKET}"]
    extensions = host.run([build.program, "-r", "echo PHP_CONFIG_FILE_SCAN_DIR;"]).stdout
    fpm = [str(languages.find_php_fpm()), "--nodaemonize", "--allow-to-run-as-root"]
    return ["env", f"PHP_INI_SCAN_DIR={extensions}", *fpm, *settings, f"-y{folder}/fpm.conf"]


def _jetty_path() -> str:
    jars = [*(f"jetty9-{part}" for part in _JETTY_PARTS), "servlet-api"]
    return ":".join(f"{languages.find_jetty()}/{jar}.jar" for jar in jars)


def compile_java(source: Path, folder: Path, class_path: str = ".") -> None:
    """For Java 8, so that every version runs the same classes."""

    def compile_into(classes: Path) -> None:
        flags = ["-J-XX:TieredStopAtLevel=1", "--release", "8", "-cp", class_path]
        classes.mkdir()
        host.run([languages.find_java().with_name("javac"), *flags, "-d", classes, source])

    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:12]
    shutil.copytree(host.cached(f"classes-{digest}", compile_into), folder, dirs_exist_ok=True)
