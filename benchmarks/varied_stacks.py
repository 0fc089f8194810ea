"""The samples of a busy node, made up so that they vary as a real one's do.

A service is a call graph: its functions call each other from a few call sites each, some far more
often than others, and end in libraries and the kernel, which all services share. A sample goes down
one of the service's routes, which is a chain of middleware, and then walks that graph at random,
to stop at one of a function's instructions. So a few stacks are hot, and new ones never stop.
"""

import random
from bisect import bisect
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

from fleetprof.profiles.labels import Pod, process_labels
from fleetprof.profiles.model import Frame, FrameKind, Stack

_SYLLABLES = [a + b + c for a in "bcdfghlmnprstvw" for b in "aeiou" for c in ("", "n", "r", "st")]
_MIDDLEWARE_FRAMES = (6, 20, 120, 12, 40, 300, 10, 80)
"""Of each service in turn: from a C or Go server to Spring."""
_SERVICE_FUNCTIONS, _LIBRARY_FUNCTIONS, _KERNEL_FUNCTIONS = 6000, 1500, 1200
_ROUTES, _CALL_SITES, _INSTRUCTIONS, _LAYERS = 30, 6, 24, 12
_CALLS_ON = 0.9
_CORES_A_SERVICE, _REPLICAS = 4, 3


def _skewed(count: int, power: float) -> list[float]:
    """Cumulative shares that fall with rank."""
    sums = list(accumulate(rank**-power for rank in range(1, count + 1)))
    return [each / sums[-1] for each in sums]


_BY_SITE, _BY_INSTRUCTION = _skewed(_CALL_SITES, 2), _skewed(_INSTRUCTIONS, 1.2)
_BY_ROUTE = _skewed(_ROUTES, 1.2)


class _Function(NamedTuple):
    instructions: list[Frame]
    calls: list[tuple[Frame, "_Function"]]


class Node:
    """Some services, the first of them the busiest, with a few pods each."""

    def __init__(self, cores: int) -> None:
        self._chance = random.Random(cores)
        kernel = self._program("[kernel]", FrameKind.KERNEL, _KERNEL_FUNCTIONS, [])
        libc = self._program("/usr/lib/libc.so.6", FrameKind.NATIVE, _LIBRARY_FUNCTIONS, kernel)
        self._services = []
        self.pods: list[Pod] = []
        for number in range(max(cores // _CORES_A_SERVICE, 3)):
            name, depth = self._word(), _MIDDLEWARE_FRAMES[number % len(_MIDDLEWARE_FRAMES)]
            handlers = self._program(f"/app/{name}", FrameKind.NATIVE, _SERVICE_FUNCTIONS, libc)
            sites = [frame for each in handlers for frame, _ in each.calls]
            common = self._chance.choices(sites, k=depth * 2 // 3)
            routes = [
                (common + self._chance.choices(sites, k=depth // 3), handler)
                for handler in self._chance.sample(handlers, _ROUTES)
            ]
            pods = [
                Pod("shop", f"{name}-{n}", "server", f"{name}:1", "Deployment", name, "5d8c7")
                for n in range(_REPLICAS)
            ]
            owners = [
                Stack((), process_labels(name, 1000 + 9 * number + n, pod))
                for n, pod in enumerate(pods)
            ]
            self.pods += pods
            self._services.append((owners, routes))
        self._by_service = _skewed(len(self._services), 0.7)

    def sample(self, samples: int) -> Counter[Stack]:
        draw, stacks = self._chance.random, []
        for _ in range(samples):
            owners, routes = self._services[bisect(self._by_service, draw())]
            middleware, function = routes[bisect(_BY_ROUTE, draw())]
            path = middleware.copy()
            while function.calls and draw() < _CALLS_ON:
                site, function = function.calls[bisect(_BY_SITE, draw())]
                path.append(site)
            path.append(function.instructions[bisect(_BY_INSTRUCTION, draw())])
            stacks.append(owners[int(draw() * _REPLICAS)].with_frames(tuple(path[::-1])))
        return Counter(stacks)

    def _program(
        self, binary: str, kind: FrameKind, functions: int, below: list[_Function]
    ) -> list[_Function]:
        """Returns its top layer. A function calls into the layer below, or else into `below`."""
        chance, build_id, layer = self._chance, self._chance.randbytes(20).hex(), below
        modules = [self._word() for _ in range(functions // 25)]
        for _ in range(_LAYERS):
            lower, layer = layer, []
            for _ in range(functions // _LAYERS):
                name = f"{chance.choice(modules)}::{self._word().title()}::{self._word()}"
                start = chance.randrange(1 << 24)
                offsets = [start + chance.randrange(1024) for _ in range(_INSTRUCTIONS)]
                frames = [
                    Frame(name, kind, binary, build_id, 0 if kind is FrameKind.KERNEL else offset)
                    for offset in offsets
                ]
                calls = [
                    (site, chance.choice(below[:60] if below and chance.random() < 0.12 else lower))
                    for site in (frames[-_CALL_SITES:] if lower else ())
                ]
                layer.append(_Function(frames, calls))
        return layer

    def _word(self) -> str:
        return "".join(self._chance.choices(_SYLLABLES, k=self._chance.randint(2, 4)))
