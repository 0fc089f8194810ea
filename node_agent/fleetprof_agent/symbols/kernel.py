"""Names the kernel's frames. The worker reads kallsyms once, and again when the modules change."""

import time

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.process.binaries import KERNEL, Binary, BinaryCache
from fleetprof_agent.symbols.early_frames import EarlyFrames
from fleetprof_agent.symbols.frame_cache import FrameCache
from fleetprof_agent.symbols.kallsyms import kernel_build_id, kernel_symbols_problem, loaded_modules
from fleetprof_agent.symbols.loader import Loader
from fleetprof_agent.system.problems import Problem

MODULE_CHECK_S = 10.0

_MAX_EARLY_ADDRESSES = 10_000
_PATH = "[kernel]"
# It carries no address, which would give away where the kernel was loaded.
_UNNAMED = Frame(_PATH, FrameKind.KERNEL, _PATH)


class _Numbers:
    """What stands for an address in an early frame."""

    def __init__(self) -> None:
        self.addresses: list[int] = []
        self._known: dict[int, int] = {}

    def of(self, address: int) -> int | None:
        if address not in self._known and len(self.addresses) < _MAX_EARLY_ADDRESSES:
            self._known[address] = len(self.addresses)
            self.addresses.append(address)
        return self._known.get(address)


class KernelSymbols:
    def __init__(
        self, binaries: BinaryCache, loader: Loader, frames: FrameCache, early: EarlyFrames
    ) -> None:
        self._binaries, self._loader, self._frames, self._early = binaries, loader, frames, early
        self._numbers = _Numbers()
        self._build_id = kernel_build_id()
        self._binary = Binary(_PATH.encode(), KERNEL)
        self._modules: list[tuple[bytes, ...]] | None = None
        self._checked_at_s = float("-inf")
        self.problem: Problem | None = None
        """Why no kernel frame can be named on this node."""

    def request(self) -> None:
        """KERNEL is awaited until its table is kept."""
        if (now_s := time.monotonic()) >= self._checked_at_s + MODULE_CHECK_S:
            self._checked_at_s = now_s
            if self._modules is None or self.problem:
                self.problem = kernel_symbols_problem()
            modules = loaded_modules()
            if self._modules is not None and modules != self._modules:
                self._binaries.discard(KERNEL)
                # A new serial number leaves the cached frames behind.
                self._binary, self._numbers = Binary(self._binary.raw_path, KERNEL), _Numbers()
            self._modules = modules
        if not self.problem and self._binaries.table(KERNEL) is None:
            self._loader.request(self._binary)

    def why_unnamed(self, policy: str) -> Problem | None:
        return self.problem or self._loader.problem_of(KERNEL, policy)

    def frame_at(self, address: int) -> Frame:
        key = (self._binary.serial, address)
        frame = self._frames.get(key)
        if frame is None:
            if (table := self._binaries.table(KERNEL)) is None:
                return self._early_frame(address)
            frame = _UNNAMED
            if found := table.find(address):
                name, _, module = found[0].partition("\t")
                frame = Frame(
                    name, FrameKind.KERNEL, module or _PATH, "" if module else self._build_id
                )
            self._frames.put(key, frame)
        return frame

    def _early_frame(self, address: int) -> Frame:
        numbers = self._numbers
        if self.problem or (number := numbers.of(address)) is None:
            return _UNNAMED
        return self._early.tagged(
            _UNNAMED._replace(offset=number),
            self._binary.serial,
            lambda number: self.frame_at(numbers.addresses[number]),
        )
