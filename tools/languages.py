"""Real builds of Java, Node.js, Ruby and PHP, for the tests of their frames.

`SYSTEM` is the one on PATH, which `tools/setup` installs from the distribution and CI tests. The
numbered versions come from conda-forge. `python -m tools.languages` fetches and lists them all.
"""

from functools import partial
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import conda, debian, host

SYSTEM = "system"
JAVA_VERSIONS = (SYSTEM, "8", "11", "17", "21", "25")
NODE_VERSIONS = (SYSTEM, "20", "22", "24", "26")
RUBY_VERSIONS = (SYSTEM, "3.1", "3.2", "3.3", "3.4", "4.0")
PHP_VERSIONS = (SYSTEM, "8.5")


def find_java(version: str = SYSTEM) -> Path:
    """`javac`, `jcmd` and `jfr` lie beside it, and the JNI headers in `../include`."""
    return _find("java", "openjdk", version)


def find_node(version: str = SYSTEM) -> Path:
    """The headers for addons are in `../include/node`."""
    return _find("node", "nodejs", version)


def find_ruby(version: str = SYSTEM) -> Path:
    return _find("ruby", "ruby", version)


def find_php(version: str = SYSTEM) -> Path:
    return _find("php", "php", version)


def find_php_fpm(version: str = SYSTEM) -> Path:
    """The distribution's is only unpacked, since its package starts a service."""
    if version != SYSTEM:
        return find_php(version).parent.parent / "sbin" / "php-fpm"
    release = host.run([find_php(), "-n", "-r", "echo PHP_VERSION;"]).stdout
    series = ".".join(release.split(".")[:2])
    # By release, since it loads the extensions that are installed.
    folder = host.cached(f"php-fpm-{release}-debian", partial(debian.unpack, [f"php{series}-fpm"]))
    return folder / "usr" / "sbin" / f"php-fpm{series}"


def find_rbspy() -> Path:
    return host.cached("rbspy-conda", partial(conda.install, ["rbspy"])) / "bin" / "rbspy"


def _find(program: str, package: str, version: str) -> Path:
    if version != SYSTEM:
        install = partial(conda.install, [f"{package}={version}"])
        return (host.cached(f"{package}-{version}-conda", install) / "bin" / program).resolve()
    if found := host.find_program(program):
        return Path(found).resolve()
    raise FleetprofError(f"{program} is not installed; run `tools/setup --with-qemu`")


def main() -> None:
    for find, versions in (
        (find_java, JAVA_VERSIONS),
        (find_node, NODE_VERSIONS),
        (find_ruby, RUBY_VERSIONS),
        (find_php, PHP_VERSIONS),
        (find_php_fpm, PHP_VERSIONS),
    ):
        for version in versions:
            print(f"{version:7} {find(version)}")
    print(f"{'':7} {find_rbspy()}")


if __name__ == "__main__":
    main()
