"""Makes one function of the frames that differ only by the release that they come from."""

from fleetprof.profiles import map_names
from fleetprof.profiles.model import Frame, FrameKind
from fleetprof.profiles.renaming import Rename
from fleetprof_client.reporters.source_files import files_of, frames_in, one_path_each
from fleetprof_client.reporters.totals import Totals

_DIALECTS = (map_names.v8, map_names.dotnet, map_names.erlang, map_names.hotspot)


def lasting_names(totals: Totals, base: Totals | None) -> Rename | None:
    """None if all frames stay as they are."""
    sides = [frames_in(each.stacks()) if each else set() for each in (totals, base)]
    tidy = [{frame: _tidied(frame) if base else frame for frame in side} for side in sides]
    paths = one_path_each(*(files_of(side.values()) for side in tidy))
    changes = {
        old: new._replace(file=paths.get(new.file, new.file))
        for side in tidy
        for old, new in side.items()
        if new is not old or new.file in paths
    }
    if not changes:
        return None
    return lambda stack: stack.with_frames(tuple(map(changes.get, stack.frames, stack.frames)))


def _tidied(frame: Frame) -> Frame:
    """An earlier release kept a perf map's names as they were, with tier and position."""
    if frame.kind is not FrameKind.JIT or frame.binary != map_names.JIT_PATH:
        return frame
    return map_names.frame_for(frame.name[: map_names.MAX_NAME_BYTES], _DIALECTS)
