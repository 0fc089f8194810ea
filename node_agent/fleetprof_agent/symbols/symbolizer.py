"""Turns addresses into frames. Only `prepare` ever waits, and only as long as it is told to."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from weakref import WeakKeyDictionary

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame, FrameKind
from fleetprof_agent.preparation.pacing import Pace
from fleetprof_agent.preparation.preparer import Preparer
from fleetprof_agent.symbols.binaries import KERNEL, VDSO, Binary, BinaryCache
from fleetprof_agent.symbols.files import Identity
from fleetprof_agent.symbols.frame_cache import FrameCache
from fleetprof_agent.symbols.kallsyms import kernel_build_id, kernel_symbols_problem, loaded_modules
from fleetprof_agent.symbols.loader import Loader
from fleetprof_agent.symbols.mappings import Mapping, ProcessImage, reopen
from fleetprof_agent.symbols.roots import ends_at_entry
from fleetprof_agent.symbols.table import SymbolTable

__all__ = ["Symbolizer", "kernel_symbols_problem"]

MODULE_CHECK_S = 10.0
_MAX_ADDRESSES = 50_000

_KERNEL_PATH = "[kernel]"
# It carries no address, which would give away where the kernel was loaded.
_UNNAMED_KERNEL = Frame(_KERNEL_PATH, FrameKind.KERNEL, _KERNEL_PATH)


class Symbolizer:
    """For one thread. Addresses are leaf first, and all but the first are return addresses."""

    def __init__(
        self, binaries: BinaryCache, pace: Pace | None = None, preparer: Preparer | None = None
    ) -> None:
        self._binaries = binaries
        self._preparer = preparer or Preparer(binaries, pace)
        self._loader = Loader(self._preparer)
        self._kernel_build_id = kernel_build_id()
        self._frames = FrameCache()
        self._by_address = WeakKeyDictionary[ProcessImage, dict[int, Frame]]()
        self._addresses_kept = 0
        self._kernel = Binary(_KERNEL_PATH.encode(), KERNEL)
        self._kernel_problem: tuple[str, str] | None = None
        self._modules: list[tuple[bytes, ...]] | None = None
        self._kernel_checked_at = float("-inf")

    @property
    def preparation_ns(self) -> int:
        """CPU time spent building tables so far, in workers and in this process."""
        return self._preparer.cpu_ns

    @property
    def worker_cpu_ns(self) -> int:
        """CPU time of child processes so far, finished and running."""
        return self._preparer.worker_cpu_ns

    def prepare(
        self,
        stacks: Iterable[tuple[ProcessImage | None, Sequence[int], Sequence[int]]],
        timeout_s: float,
    ) -> bool:
        """Loads the tables that these stacks need. False if some are still on their way."""
        awaited: set[Identity] = set()
        seen: set[int] = set()
        tried: set[tuple[int, int]] = set()
        visited: defaultdict[ProcessImage, set[int]] = defaultdict(set)
        needs_kernel = False
        for image, kernel_addresses, user_addresses in stacks:
            needs_kernel = needs_kernel or bool(kernel_addresses)
            if image is None or visited[image].issuperset(user_addresses):
                continue
            places = list(_places(image, user_addresses))
            visited[image].update(user_addresses[: len(places) + 1])
            for mapping, offset in places:
                binary = mapping.binary
                if binary.serial in seen or self._frames.get((binary.serial, offset)):
                    continue
                if binary.identity is None or self._binaries.table(binary.identity) is not None:
                    seen.add(binary.serial)
                    continue
                if binary.descriptor is None and binary.identity != VDSO:
                    if (image.pid, binary.serial) not in tried:
                        tried.add((image.pid, binary.serial))
                        reopen(image, mapping, self._binaries)
                    if binary.descriptor is None:
                        continue  # Another process may still map it.
                seen.add(binary.serial)
                if self._loader.request(binary):
                    awaited.add(binary.identity)
        # Last, since it takes longer than most programs' tables together.
        if needs_kernel and self._request_kernel():
            awaited.add(KERNEL)
        return self._loader.wait(awaited, timeout_s)

    def name(
        self,
        image: ProcessImage | None,
        kernel_addresses: Sequence[int],
        user_addresses: Sequence[int],
        truncated: bool,
        reached_null: bool,
    ) -> tuple[Frame, ...]:
        """Kernel frames, user frames, then TRUNCATED or INCOMPLETE where one applies."""
        kernel = [
            self._kernel_frame(address - 1 if depth else address)
            for depth, address in enumerate(kernel_addresses)
        ]
        user = self._user_frames(image, user_addresses) if image and user_addresses else []
        was_cut = len(user) < len(user_addresses)
        if truncated and not was_cut:
            return (*kernel, *user, TRUNCATED)
        is_kernel_thread = bool(kernel) and not user_addresses
        if is_kernel_thread or (reached_null and not was_cut) or ends_at_entry(user):
            return (*kernel, *user)
        return (*kernel, *user, INCOMPLETE)

    def problems(self) -> list[tuple[str, str]]:
        """Why names are missing: each a reason, and a message with the remedy."""
        return ([self._kernel_problem] if self._kernel_problem else []) + self._preparer.problems()

    def close(self) -> None:
        self._preparer.close()

    def _request_kernel(self) -> bool:
        now = time.monotonic()
        if now >= self._kernel_checked_at + MODULE_CHECK_S:
            self._kernel_checked_at = now
            if self._modules is None or self._kernel_problem:
                self._kernel_problem = kernel_symbols_problem()
            modules = loaded_modules()
            if self._modules is not None and modules != self._modules:
                self._binaries.discard(KERNEL)
                # A new serial number leaves the cached frames behind.
                self._kernel = Binary(self._kernel.raw_path, KERNEL)
            self._modules = modules
        if self._kernel_problem or self._binaries.table(KERNEL) is not None:
            return False
        return self._loader.request(self._kernel)

    def _kernel_frame(self, address: int) -> Frame:
        key = (self._kernel.serial, address)
        frame = self._frames.get(key)
        if frame is None:
            table = self._binaries.table(KERNEL)
            if table is None:
                return _UNNAMED_KERNEL
            frame = _name_in_kernel(table, address, self._kernel_build_id)
            self._frames.put(key, frame)
        return frame

    def _user_frames(self, image: ProcessImage, addresses: Sequence[int]) -> list[Frame]:
        """New stacks are mostly old addresses in a new order, so those cost one lookup each."""
        known = self._by_address.get(image)
        if known is None:
            known = self._by_address[image] = {}
        # The leaf is no return address, and so is looked up apart.
        keys = [-addresses[0], *addresses[1:]]
        try:
            return list(map(known.__getitem__, keys))
        except KeyError:
            pass
        if self._addresses_kept > _MAX_ADDRESSES:
            self._by_address.clear()
            self._addresses_kept = 0
        frames, before = [], len(known)
        for key, (mapping, offset) in zip(keys, _places(image, addresses), strict=False):
            frame = known.get(key) or self._frames.get((mapping.binary.serial, offset))
            if frame:
                known[key] = frame
            frames.append(frame or self._user_frame(mapping.binary, offset))
        self._addresses_kept += len(known) - before
        return frames

    def _user_frame(self, binary: Binary, offset: int) -> Frame:
        table = self._binaries.table(binary.identity) if binary.identity else None
        frame = _name_in_binary(table, binary.path, offset)
        if table is not None or binary.identity is None:
            self._frames.put((binary.serial, offset), frame)
        return frame


def _places(image: ProcessImage, addresses: Sequence[int]) -> Iterator[tuple[Mapping, int]]:
    """Each address's mapping and file offset, up to the first that is not in code.

    A frame-pointer walk through code that has no frame pointers yields garbage, and nothing beyond
    the first sign of it can be trusted.
    """
    mapping = None
    start = end = shift = 0
    # A call can be its function's last instruction, so a return address may be in the next one.
    step_back = 0
    for raw_address in addresses:
        address = raw_address - step_back
        step_back = 1
        if mapping is None or not start <= address < end:
            mapping = image.mapping_at(address)
            if mapping is None:
                return
            start, end, shift = mapping.start, mapping.end, mapping.offset - mapping.start
        yield mapping, address + shift


def _name_in_binary(table: SymbolTable | None, path: str, offset: int) -> Frame:
    found = None if table is None else table.find(offset)
    name, start = found or (f"{path.rpartition('/')[2]}+{offset:#x}", offset)
    return Frame(name, FrameKind.NATIVE, path, "" if table is None else table.build_id, start)


def _name_in_kernel(table: SymbolTable, address: int, build_id: str) -> Frame:
    found = table.find(address)
    if found is None:
        return _UNNAMED_KERNEL
    name, _, module = found[0].partition("\t")
    if module:
        return Frame(name, FrameKind.KERNEL, module)
    return Frame(name, FrameKind.KERNEL, _KERNEL_PATH, build_id)
