"""PHP's processes as they come and go, and its requests, which reuse each other's memory."""

import contextlib
import itertools
import re
import urllib.request

import pytest

from fleetprof_agent.runtimes.php.functions import PHP
from tests.support import not_emulated
from tests.support.containers import APP, Container
from tests.support.engine import counts_of, names
from tests.support.pythons import gather
from tests.support.unwinding import SampledNode, unwinding
from tests.support.waiting import wait_for
from tools import phps
from tools.languages import SYSTEM
from tools.shops.quality import is_complete, share, where, worst

pytestmark = [pytest.mark.bpf, pytest.mark.shares, not_emulated.TOO_LONG, pytest.mark.timeout(400)]

# Each differs from the next only in the letters of one name. Its depth tells which it is.
PAGE = """<?php
class Cart_{0} {{
    static function total_{1}($depth) {{
        if ($depth) return self::total_{1}($depth - 1) + 1;
        for ($x = $i = 0; $i < 300000; $i++) $x = ($x * 31 + $i) & 0xffff;
        return $x;
    }}
}}
Cart_{0}::total_{1}({2});
echo spl_object_id(new Cart_{0});
if (function_exists('opcache_reset')) opcache_reset();
"""
NAMES = ["aa", "ab", "bb", "ba"]
BRIEF = """
function price() { for ($x = $i = 0; $i < 6000000; $i++) $x = ($x * 31 + $i) & 0xffff; }
price();
"""
_OPCACHE = ("opcache.file_update_protection=0", "opcache.memory_consumption=16")


@pytest.fixture(scope="module")
def node():
    with SampledNode() as node:
        yield node


@contextlib.contextmanager
def sampled(node, name):
    container = Container(node.workloads, name, node)
    node.engine.apply(**{name: unwinding(cgroups=[container.cgroup])})
    yield container
    container.kill()
    node.engine.apply(**{name: None})


@pytest.mark.parametrize("cache", ["arena", "opcache"])
def test_a_function_at_a_reused_address_has_its_own_name(node, cache):
    def own():
        return where(counts_of(node.engine.profiles[cache]), lambda it: len(names(it, PHP)) > 1)

    with sampled(node, cache) as container:
        command = phps.find(SYSTEM).command(*_OPCACHE * (cache == "opcache"))
        container.start([*command, "-q", "-S", "127.0.0.1:0", "-t", APP])
        url = wait_for(lambda: re.search(r"http://127\.0\.0\.1:\d+", container.output))[0]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for depth in itertools.islice(itertools.cycle(range(len(NAMES))), 20_000):
            (container.folder / "index.php").write_text(PAGE.format(*NAMES[depth], depth))
            assert opener.open(url, timeout=60).read() == b"1"
            if own().total() >= 300:
                break
    seen = {tuple(it) for stack in own() if "{main}" in (it := names(stack, PHP))}
    whole = {
        (*[f"Cart_{name[0]}::total_{name[1]}"] * (depth + 1), "{main}")
        for depth, name in enumerate(NAMES)
    }
    # On the way down or up it is less deep.
    partial = {each[at:] for each in whole for at in range(len(each))}
    assert whole <= seen
    assert {each for each in seen if each[0].startswith("Cart_")} <= partial


@pytest.mark.parametrize("jit", ["off", pytest.param("tracing", marks=pytest.mark.slow)])
def test_scripts_that_last_milliseconds_have_frames_once_their_program_is_known(node, jit):
    name = f"brief-{jit}"
    settings = (*_OPCACHE, "opcache.jit_buffer_size=8M", f"opcache.jit={jit}") * (jit != "off")
    with sampled(node, name) as container:
        (container.folder / "brief.php").write_text(f"<?php {BRIEF}")
        again = ["sh", "-c", 'while "$@"; do :; done', "sh"]
        container.start([*again, *phps.find(SYSTEM).command(*settings), APP / "brief.php"])
        profile = node.engine.profiles[name]
        node.engine.wait(lambda: any(names(each, PHP) for each in counts_of(profile)))
        counts = gather(node.engine, name, 600)
    running = where(counts, lambda stack: "zend_execute" in names(stack) or names(stack, PHP))
    assert len({stack.pid for stack in running}) > 2
    assert share(running, lambda stack: "{main}" in names(stack, PHP)) >= 0.98, worst(running, bool)
    # Compiled code is unwound only once the agent has seen the process's own buffer.
    if jit == "off":
        assert share(counts, is_complete) >= 0.99, worst(counts, lambda it: not is_complete(it))
