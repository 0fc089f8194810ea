"""What is made of a file that holds PHP, and of the names that PHP gives."""

import io
import json
import random
import subprocess

import pytest

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.adoption import UnsupportedError
from fleetprof_agent.runtimes.inspector import inspect
from fleetprof_agent.runtimes.php.builds import Vm, unpack_build
from fleetprof_agent.runtimes.php.functions import name_of
from fleetprof_agent.runtimes.php.layouts import SERIES
from fleetprof_agent.runtimes.php.runtime import process_entry, supported
from fleetprof_agent.worker.jobs import UnusableError
from tools import host, phps
from tools.languages import SYSTEM

BUILDS = [pytest.param(it, marks=[pytest.mark.slow] * (it != SYSTEM)) for it in phps.BUILDS]
pytestmark = pytest.mark.timeout(3600)


def build_in(content):
    found = inspect(io.BytesIO(content))
    return unpack_build(json.loads(found)[1]) if found else None


def php(build=SYSTEM):
    return phps.find(build)


@pytest.mark.parametrize("build", BUILDS)
def test_a_file_gives_what_php_says_of_itself(build):
    said = host.run([*php(build).command(), "-r", "echo PHP_VERSION, ' ', PHP_ZTS + 0;"]).stdout
    found = supported(build_in(php(build).program.read_bytes()))
    assert f"{found.version} {found.is_thread_safe:d}" == said
    assert found.vm == (Vm.CALL if build == phps.THREAD_SAFE else Vm.HYBRID)


@pytest.mark.parametrize("build", [each for each in BUILDS if each.values != ("8.3",)])
def test_offsets_are_those_of_the_headers(build):
    api, layout = SERIES[build_in(php(build).program.read_bytes()).series]
    real = phps.offsets_in(phps.find_headers(build))
    constants = {name: getattr(shared, name) for name in real if name.isupper()}
    assert real == {"api": api, **layout._asdict(), **constants}


@pytest.mark.slow
def test_a_stripped_loop_has_the_cold_part_that_its_symbols_had(tmp_path):
    subprocess.run(["strip", "-o", tmp_path / "php", php("8.5").program], check=True)
    whole, bare = (build_in(it.read_bytes()) for it in (php("8.5").program, tmp_path / "php"))
    assert len(whole.loop_parts) == 2
    assert [start for start, _ in bare.loop_parts] == [start for start, _ in whole.loop_parts]


@pytest.mark.parametrize(
    ("old", "new", "what"),
    [
        (b"X-Powered-By: PHP/8.", b"X-Powered-By: PHP/9.", r"^PHP 9\.\d+\.\d+"),
        (b"X-Powered-By: PHP/8.", b"X-Powered-By: Shop 8", "^an unknown version of PHP$"),
        (b"API202", b"API209", r"^a build of PHP 8\.\S+ with an unknown layout$"),
        (b"\0zend_vm_kind\0", b"\0zend_vm_sort\0", r"^a build of PHP 8\.\S+ with an unknown VM$"),
    ],
)
def test_a_build_that_is_not_known_is_refused_with_its_version(old, new, what):
    with pytest.raises(UnsupportedError, match=what):
        supported(build_in(php().program.read_bytes().replace(old, new)))


def test_an_extension_holds_no_php():
    folder = host.run([*php().command(), "-r", "echo PHP_EXTENSION_DIR;"]).stdout
    with open(f"{folder}/opcache.so", "rb") as extension:
        assert not inspect(extension)


def test_a_damaged_file_gives_a_build_or_a_reason():
    original, chance, outcomes = php().program.read_bytes(), random.Random(5), set()
    for _ in range(40):
        damaged = bytearray(original)
        for _ in range(chance.randrange(1, 40)):
            # The file's and segments' headers, the symbols, and the sections' headers.
            at = chance.choice([chance.randrange(800), chance.randrange(1 << 17)])
            damaged[chance.choice([at, -chance.randrange(1, 2000)])] = chance.randrange(256)
        try:
            build = build_in(bytes(damaged))
            outcomes.add(build and process_entry(supported(build), 0, None) and "read")
        except (UnusableError, UnsupportedError):
            outcomes.add("refused")
    assert outcomes >= {"read", "refused"}


@pytest.mark.parametrize(
    ("class_name", "function", "name"),
    [
        ("", "Shop\\total", "Shop\\total"),
        ("", "Shop\\{closure}", "{closure}"),
        ("", "{closure:/app/shop.php:12}", "{closure}"),
        ("Shop\\Cart", "{closure:{closure:Shop\\Cart::total():7}:8}", "Shop\\Cart::{closure}"),
        ("Shop\\Cart@anonymous\0/app/shop.php:3$1f", "total", "Shop\\Cart@anonymous::total"),
        ("Shop\\Cart", "", "{main}"),
    ],
)
def test_a_name_has_no_file_line_or_counter(class_name, function, name):
    assert name_of(class_name, function) == name
