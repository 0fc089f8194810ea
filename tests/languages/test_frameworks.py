"""Jetty, Express, Sinatra and Symfony under load, from a cold start and through deoptimization."""

import re

import pytest

from tests.support import not_emulated
from tests.support.languages import BUILDS, sample_service
from tools.shops.quality import share, where, worst

pytestmark = [pytest.mark.bpf, pytest.mark.shares, not_emulated.TOO_LONG, pytest.mark.timeout(400)]

DISPATCHERS = {
    "java": "org.eclipse.jetty.servlet.ServletHandler.doHandle",
    "node": "handleRequest",
    "ruby": "Sinatra::Base#dispatch!",
    "php": r"Symfony\Component\HttpKernel\HttpKernel::handle",
}
ONLY_CALLER = {"render": "catalog", "total": "order", "matches": "search"}
_OWN = re.compile(r"(?:shop\.Service\.|Shop::Service#|Shop\\Service::)?([a-z]+)(?:_page)?")


@pytest.fixture(scope="module", params=BUILDS)
def service(request):
    return sample_service(request.param)


def own_functions(stack):
    frames = [each for each in reversed(stack.frames) if re.search(r"[sS]ervice\.\w+$", each.file)]
    named = [match[1] for each in frames if (match := _OWN.fullmatch(each.name))]
    return [name for name in named if name in (*ONLY_CALLER, *ONLY_CALLER.values())]


def test_stacks_are_complete_and_named_from_the_first_sample(service):
    assert service.quality.samples >= 1000 and service.collections > 0
    assert service.complete >= 0.99 and service.quality.named >= 0.99, str(service)


def test_the_frameworks_own_functions_are_named(service):
    wanted = DISPATCHERS[service.build.language]
    seen = where(service.counts, lambda s: any(f.name.endswith(wanted) for f in s.frames))
    assert seen, worst(service.counts, bool)


def test_no_function_is_seen_below_one_that_never_calls_it(service):
    """Code that was freed or moved would lend its name to what came in its place."""
    paths = [[page, callee] for callee, page in ONLY_CALLER.items()]

    def is_impossible(stack):
        return own_functions(stack) not in (*paths, *(path[:1] for path in paths))

    own = where(service.counts, own_functions)
    assert all(path in map(own_functions, own) for path in paths), worst(own, bool)
    assert share(own, is_impossible) <= 0.005, worst(own, is_impossible)


def test_no_name_holds_an_address_a_position_or_a_tier(service):
    unstable = re.compile(
        r"0x[0-9a-f]{4}|\b0*7f[0-9a-f]{10}\b|\$\$Lambda\W+\d|:\d|^[*~^+]|^\w+:[*~^+]"
    )
    frames = {frame for stack in service.counts for frame in stack.frames}
    names = {each.name for each in frames if each.kind == service.build.kind}
    assert len(names) >= 30
    assert sorted(filter(unstable.search, names)) == []
