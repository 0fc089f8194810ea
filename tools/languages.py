"""Real builds of Java, Node.js, Ruby and PHP, and a web framework for each, for the tests.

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

_EXPRESS = "express@5.1.0"
_JETTY = ("libjetty9-java", "libservlet-api-java")
_SINATRA = ("sinatra", "mustermann", "rack", "rack-protection", "ruby2-keywords", "tilt", "webrick")
_SYMFONY = (
    *("psr-event-dispatcher", "psr-log", "symfony-deprecation-contracts", "symfony-error-handler"),
    *("symfony-event-dispatcher", "symfony-event-dispatcher-contracts", "symfony-http-foundation"),
    *("symfony-http-kernel", "symfony-routing", "symfony-var-dumper", "twig"),
)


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


def find_php_fpm() -> Path:
    """The distribution's, unpacked since its package starts a service. conda-forge has none."""
    release = host.run([find_php(), "-n", "-r", "echo PHP_VERSION;"]).stdout
    series = ".".join(release.split(".")[:2])
    # By release, since it loads the extensions that are installed.
    folder = host.cached(f"php-fpm-{release}-debian", partial(debian.unpack, [f"php{series}-fpm"]))
    return folder / "usr" / "sbin" / f"php-fpm{series}"


def find_rbspy() -> Path:
    return host.cached("rbspy-conda", partial(conda.install, ["rbspy"])) / "bin" / "rbspy"


def find_jetty() -> Path:
    """A folder of jars, with the servlet API's."""
    return host.cached("jetty-debian", partial(debian.unpack, _JETTY)) / "usr/share/java"


def find_express() -> Path:
    """A folder for NODE_PATH."""

    def install(folder: Path) -> None:
        options = ["--ignore-scripts", "--no-audit", "--no-fund"]
        host.run(["npm", "install", *options, "--prefix", folder, _EXPRESS], timeout_s=600)

    return host.cached(f"{_EXPRESS}-npm", install) / "node_modules"


def find_sinatra() -> list[Path]:
    """Folders for RUBYLIB, with Rack and WEBrick. They hold no C, so any version can load them."""
    root = host.cached("sinatra-debian", partial(debian.unpack, [f"ruby-{n}" for n in _SINATRA]))
    return sorted(
        [*root.glob("usr/lib/ruby/vendor_ruby"), *root.glob("usr/share/*/all/gems/*/lib")]
    )


def find_symfony() -> Path:
    """A folder for include_path, with Twig."""
    root = host.cached("symfony-debian", partial(debian.unpack, [f"php-{n}" for n in _SYMFONY]))
    return root / "usr/share/php"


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
    ):
        for version in versions:
            print(f"{version:7} {find(version)}")
    for find_other in (
        find_php_fpm,
        find_rbspy,
        find_jetty,
        find_express,
        find_sinatra,
        find_symfony,
    ):
        find_other()


if __name__ == "__main__":
    main()
