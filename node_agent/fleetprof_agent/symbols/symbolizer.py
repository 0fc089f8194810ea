"""Turns addresses into frames. It never waits: `prepare` gives what to wait for.

native.py names a place in a file, kernel.py one in the kernel, and the runtimes generated code.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

from fleetprof.profiles.map_names import JIT_PATH
from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame, FrameKind, unnamed
from fleetprof_agent.process.binaries import ANONYMOUS, KERNEL, VDSO, Binary
from fleetprof_agent.process.mappings import Mapping, ProcessImage, reopen
from fleetprof_agent.symbols import causes
from fleetprof_agent.symbols.debug_files import DebugFiles, DebugSources
from fleetprof_agent.symbols.early_frames import EarlyFrames
from fleetprof_agent.symbols.entry_points import EntryPoints
from fleetprof_agent.symbols.frame_cache import FrameCache
from fleetprof_agent.symbols.generated import CodeNames, GeneratedCode, Sampled
from fleetprof_agent.symbols.kernel import KernelSymbols
from fleetprof_agent.symbols.loader import CACHE_FULL, Loader
from fleetprof_agent.symbols.native import NativeSymbols
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler

_MAX_ADDRESSES = 50_000
# Longer than a stack that is not sampled keeps its name.
_OUTDATED_S = 600.0

_ANONYMOUS_PATH = ANONYMOUS.decode()
_LONG_AGO = Sampled()
_UNLISTED = Mapping(0, 0, 0, Binary(ANONYMOUS, None))
# All that is left of a task that is exiting or in an exec, under a policy without kernel stacks.
_NO_USER_STACK = Frame("[no user stack]", FrameKind.MARKER)


class Symbolizer:
    """For one thread. Addresses are leaf first, and all but the first are return addresses."""

    def __init__(
        self,
        scheduler: JobScheduler,
        generated: GeneratedCode | None = None,
        debug_sources: DebugSources | None = None,
    ) -> None:
        self.scheduler, self.generated = scheduler, generated or GeneratedCode()
        self._binaries = scheduler.binaries
        self._loader, self.entries = Loader(scheduler), EntryPoints(scheduler)
        sources = debug_sources or DebugSources()
        self._debug_files = DebugFiles(scheduler, sources, self._loader.keep)
        self._outdated_until_s: dict[str, float] = {}
        self._frames = FrameCache()
        self._by_address = WeakKeyDictionary[ProcessImage, dict[int, Frame]]()
        self._addresses_kept = 0
        self.early = early = EarlyFrames()
        self.kernel = KernelSymbols(self._binaries, self._loader, self._frames, early)
        self._native = NativeSymbols(
            self._binaries, self._loader, self._debug_files, self._frames, early
        )

    def prepare(
        self,
        stacks: Iterable[tuple[ProcessImage | None, Sequence[int], Sequence[int]]],
        policy: str = "",
    ) -> Pending:
        """Asks for the tables that these stacks need, at the cost of the policy with this UID."""
        needs_kernel = False
        visited = defaultdict[ProcessImage, set[int]](set)
        generating: set[ProcessImage] = set()
        # What has no name yet, with one of the processes that it is in.
        nameless: dict[Binary, tuple[ProcessImage, set[int]]] = {}
        mappers = defaultdict[Binary, dict[ProcessImage, Mapping]](dict)
        for image, kernel_addresses, user_addresses in stacks:
            needs_kernel = needs_kernel or bool(kernel_addresses)
            if image is None or visited[image].issuperset(user_addresses):
                continue
            places = list(self._places(image, user_addresses))
            visited[image].update(user_addresses[: len(places) + 1])
            for mapping, offset in places:
                binary = mapping.binary
                if binary.identity is None:
                    if binary.raw_path == ANONYMOUS:
                        generating.add(image)
                elif not (frame := self._frames.get((binary.serial, offset))) or not frame.is_named:
                    nameless.setdefault(binary, (image, set()))[1].add(offset)
                    if frame is None:
                        mappers[binary][image] = mapping
        for image in visited if policy else ():
            image.owner.add([policy])

        pending = Pending(self.scheduler.awaited)
        self.generated.request_names(generating, pending)
        for binary, own in mappers.items():
            self._request_table(binary, own)
        for binary, (image, offsets) in nameless.items():
            pending.add(binary.identity, partial(self._use_table, binary, image, offsets))
        if needs_kernel:
            self.kernel.request()
            pending.add(KERNEL)
        return pending

    def note_waiting(self, stacks: Iterable[tuple[ProcessImage, Sequence[int], int]]) -> None:
        """Takes user stacks with their samples, so that the files most in need are read first."""
        if self.scheduler.is_idle:
            return
        samples = Counter[tuple[Binary, ProcessImage]]()
        for image, addresses, count in stacks:
            for binary in {mapping.binary for mapping, _ in self._places(image, addresses)}:
                samples[binary, image] += count
        for (binary, image), count in samples.items():
            self.scheduler.want(binary, image, count)

    def name(
        self,
        image: ProcessImage | None,
        kernel_addresses: Sequence[int],
        user_addresses: Sequence[int],
        truncated: bool,
        reached_null: bool,
        sampled: Sampled = _LONG_AGO,
    ) -> tuple[Frame, ...]:
        """Kernel frames, user frames, then TRUNCATED or INCOMPLETE where one applies."""
        kernel = [
            self.kernel.frame_at(address - 1 if depth else address)
            for depth, address in enumerate(kernel_addresses)
        ]
        has_code = image and image.runtime_state and self._generates_code(image)
        names = self.generated.names_of(image, sampled) if image and has_code else None
        user = self._user_frames(image, user_addresses, names) if image and user_addresses else []
        if names and names.entries and not names.entries.isdisjoint(user):
            entry = next(at for at, each in enumerate(user) if each in names.entries)
            return (*kernel, *user[: entry + 1])
        if reached_null and not kernel and not user_addresses:
            return (_NO_USER_STACK,)
        was_cut = len(user) < len(user_addresses)
        if truncated and not was_cut:
            return (*kernel, *user, TRUNCATED)
        is_kernel_thread = bool(kernel) and not user_addresses
        if is_kernel_thread or (reached_null and not was_cut):
            return (*kernel, *user)
        return (*kernel, *user, INCOMPLETE)

    def is_lasting(self, image: ProcessImage | None, frames: Sequence[Frame]) -> bool:
        """False for names that are to be looked up anew each time, as generated code's are."""
        if image is None or not self._generates_code(image):
            return True
        return not any(
            each.kind is FrameKind.JIT or each.binary == JIT_PATH or each == INCOMPLETE
            for each in frames
        )

    def outdated_paths(self) -> set[str]:
        """Of binaries whose frames were unnamed for good, until a debug file turned up lately."""
        self._forget_unnamed_if_found()
        now_s = time.monotonic()
        return {path for path, until_s in self._outdated_until_s.items() if now_s < until_s}

    def up_to_date(self, image: ProcessImage, frames: Sequence[Frame]) -> tuple[Frame, ...]:
        """Lasting frames of this process, with the names that such files have for them."""

        def renamed(frame: Frame) -> Frame:
            own = {each.binary for each in image.mappings if each.binary.path == frame.binary}
            if frame.kind is not FrameKind.NATIVE or len(own) != 1:
                return frame
            new = self._native.frame_at(own.pop(), frame.offset)
            return new if new.is_named else frame

        return tuple(each if each.is_named else renamed(each) for each in frames)

    def why_unnamed(self, binary: Binary, policy: str) -> Problem | None:
        """None if all its symbols were read, and a debug file was looked for."""
        if binary.identity is None:
            return causes.UNOPENED
        own = self._loader.problem_of(binary.identity, policy)
        if own and own.reason == CACHE_FULL and self._debug_files.was_missed(binary.debug_key):
            own = None  # Its table has gone since, but it was seen to leave functions out.
        return own or self._debug_files.problem_of(binary, policy)

    def problems(self) -> list[Problem]:
        """Those of the whole node."""
        return [*filter(None, [self.kernel.problem]), *self.scheduler.problems()]

    def close(self) -> None:
        self._debug_files.close()
        self.scheduler.close()

    def _use_table(
        self, binary: Binary, image: ProcessImage, offsets: set[int], pending: Pending
    ) -> None:
        """Names frames at once, since the table may have to go before the others have come."""
        table = self._binaries.table(binary.identity) if binary.identity else None
        if table is None:
            return
        frames = [self._native.frame_at(binary, offset) for offset in offsets]
        if not all(each.is_named for each in frames):
            if self._binaries.table(binary.debug_key) is None:
                self._debug_files.request(binary, table, image.owner)
            pending.add(binary.debug_key, self._forget_unnamed_if_found)

    def _forget_unnamed_if_found(self, _: Pending | None = None) -> None:
        for path in self._debug_files.take_late_finds():
            remember(self._outdated_until_s, path, time.monotonic() + _OUTDATED_S)
            self._frames.clear()
            self._by_address.clear()

    def _request_table(self, binary: Binary, mappers: dict[ProcessImage, Mapping]) -> None:
        if binary.identity is None or self._binaries.table(binary.identity) is not None:
            return
        reopened = (reopen(image, mapping, self._binaries) for image, mapping in mappers.items())
        if binary.identity == VDSO or binary.descriptor or any(reopened):
            self._loader.request(binary, next(iter(mappers)))
            for image in mappers:
                self.scheduler.want(binary, image)

    def _user_frames(
        self, image: ProcessImage, addresses: Sequence[int], names: CodeNames | None
    ) -> list[Frame]:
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
        frames: list[Frame] = []
        before = len(known)
        for key, (mapping, offset) in zip(keys, self._places(image, addresses), strict=False):
            frame = known.get(key) or self._frames.get((mapping.binary.serial, offset))
            if frame:
                known[key] = frame
            elif mapping.binary.raw_path == ANONYMOUS:
                frame = (names and names.frame_at(offset)) or self._anonymous_frame(offset)
                # A leaf is code for certain. A caller is if a runtime has a name for it.
                is_expected = not frames and self.generated.has_compiler(image)
                is_sure = mapping is not _UNLISTED or frame.is_named or is_expected
                if not (is_sure or self.generated.is_reserved(image, offset)):
                    break
            frames.append(frame or self._native.frame_at(mapping.binary, offset))
        self._addresses_kept += len(known) - before
        return frames

    def _anonymous_frame(self, address: int) -> Frame:
        frame = self._frames.get((0, address))
        if frame is None:
            name = unnamed(_ANONYMOUS_PATH, address)
            frame = Frame(name, FrameKind.JIT, _ANONYMOUS_PATH, offset=address)
            self._frames.put((0, address), frame)
        return frame

    def _generates_code(self, image: ProcessImage) -> bool:
        return image.has_generated_code or self.generated.has_compiler(image)

    def _places(
        self, image: ProcessImage, addresses: Sequence[int]
    ) -> Iterator[tuple[Mapping, int]]:
        """Each address's mapping and file offset, up to the first that is not in code.

        A frame-pointer walk through code without frame pointers yields garbage, and nothing beyond
        the first sign of it can be trusted. But the kernel keeps no count of code that is also
        writable, so a JIT compiler may have added some unnoticed: that is left to the caller.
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
                    if not self._generates_code(image):
                        return
                    yield _UNLISTED, address
                    continue
                start, end, shift = mapping.start, mapping.end, mapping.offset - mapping.start
            yield mapping, address + shift
