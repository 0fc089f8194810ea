"""Which paths are one source file, and what to call each.

A function's name has no position, so its file is all that tells two `<main>` apart. But a file's
path changes from one release to the next, and its functions must not seem new for that.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, product
from typing import NamedTuple

from fleetprof.profiles.model import Frame, Stack

_OF_A_RELEASE = re.compile(
    r"""
    (?:(?<=/releases/) | (?<=/revisions/) | (?<=/deployments/)) [^/]+
    | (?<![0-9a-z]) (?=[a-f]*\d) [0-9a-f]{7,}         # a hash
    | (?<!\d) \d+ (?:\.\d+)+ | \d{4,}                   # a version, a date or a build's number
    """,
    re.VERBOSE,
)
_PACKAGES = frozenset({"node_modules", "gems", "vendor", "site-packages", "dist-packages"})
_MAX_PATH_LENGTH = 1024
_MAX_NAMESAKES = 200
_ROOT = ("",)

_Folders = tuple[str, ...]


class _Path(NamedTuple):
    folders: _Folders
    name: str


def frames_in(stacks: Iterable[Stack]) -> set[Frame]:
    return set(chain.from_iterable(stack.frames for stack in stacks))


def files_of(frames: Iterable[Frame]) -> set[str]:
    return {frame.file for frame in frames if frame.file and frame.kind.is_source}


def one_path_each(files: Collection[str], base_files: Collection[str] = ()) -> dict[str, str]:
    """For each path that is another's file, that other: the profile's own, and the latest."""
    own, base = ({_lasting(file): file for file in sorted(each)} for each in (files, base_files))
    chosen = base | {old: own[new] for old, new in _moves(base, own)} | own
    paths = ((file, chosen[_lasting(file)]) for file in chain(files, base_files))
    return {file: path for file, path in paths if file != path}


def short_names(files: Iterable[str]) -> dict[str, str]:
    """Each file's name, after as many of its folders as tell it from its namesakes."""
    found, length = dict[str, str](), 0
    left = {file: file[-_MAX_PATH_LENGTH:].split("/") for file in files}
    while left:
        length += 1
        by_name = defaultdict[str, list[str]](list)
        for file, parts in left.items():
            by_name["/".join(parts[-length:])].append(file)
        for name, own in by_name.items():
            for file in own:
                if len(own) == 1 or length >= len(left[file]):
                    found[file] = name if len(own) == 1 else file
                    del left[file]
    return found


def place_of(frame: Frame, short: dict[str, str]) -> str:
    """The short name of its source file, or else its binary's."""
    return short.get(frame.function.file) or frame.binary.rpartition("/")[2]


def namesakes(functions: Iterable[tuple[str, str]]) -> set[str]:
    """Takes names and source files. Returns the names that are in more than one."""
    files = Counter(name for name, file in set(functions) if file)
    return {name for name, count in files.items() if count > 1}


def _lasting(file: str) -> _Path:
    folder, _, name = file[-_MAX_PATH_LENGTH:].rpartition("/")
    return _Path(tuple(_OF_A_RELEASE.sub("*", folder).split("/")), name)


def _moves(base: Collection[_Path], own: Collection[_Path]) -> Iterator[tuple[_Path, _Path]]:
    """A file with a name of its own, and those of a whole tree, as from /srv/blue to /srv/green."""
    staying = _folders_of(path for path in base if path in own) - {_ROOT}
    base_folders, own_folders = _folders_of(base), _folders_of(own)

    def is_move(was: _Folders, now: _Folders) -> bool:
        if was in own_folders or now in base_folders or (was[0], now[0]) != ("", ""):
            return False
        # Among files that stay, one that goes and one that comes are two: most are an index.js.
        if _PACKAGES.intersection(was[-2:-1], now[-2:-1]):
            return False
        is_outermost = was[:-1] in own_folders or now[:-1] in base_folders
        return is_outermost and staying.isdisjoint((was[:-1], now[:-1]))

    gone, come = defaultdict[str, list[_Path]](list), defaultdict[str, list[_Path]](list)
    for paths, others, by_name in ((base, own, gone), (own, base, come)):
        for path in paths:
            if path not in others:
                by_name[path.name].append(path)
    counts = Counter(path.name for path in chain(base, own))
    for name, olds in gone.items():
        both = (*olds, *come[name])
        if len(olds) == 1 and len(both) == counts[name] == 2 and all(map(_is_distinctive, both)):
            yield both[0], both[1]
            continue
        pairs = []
        for old, new in product(olds[:_MAX_NAMESAKES], come[name][:_MAX_NAMESAKES]):
            was, now = _without_shared_end(old.folders, new.folders)
            if is_move(was, now):
                pairs.append((len(was) - len(old.folders), old, new))
        taken = set[_Path]()
        for _, old, new in sorted(pairs):
            if taken.isdisjoint((old, new)):
                taken.update((old, new))
                yield old, new


def _is_distinctive(path: _Path) -> bool:
    return not path.name.startswith(("index.", "__init__.")) and _PACKAGES.isdisjoint(path.folders)


def _folders_of(paths: Iterable[_Path]) -> set[_Folders]:
    return {path.folders[: end + 1] for path in paths for end in range(len(path.folders))}


def _without_shared_end(ours: _Folders, theirs: _Folders) -> tuple[_Folders, _Folders]:
    """Each keeps a folder below the root."""
    while min(len(ours), len(theirs)) > 2 and ours[-1] == theirs[-1]:
        ours, theirs = ours[:-1], theirs[:-1]
    return ours, theirs
