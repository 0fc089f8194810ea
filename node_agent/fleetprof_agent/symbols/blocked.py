"""What is different about naming the stack of a thread that left the CPU."""

from fleetprof.profiles.model import Frame, FrameKind

_SCHEDULER = "__schedule"
_MAX_HOOK_FRAMES = 8


def without_the_hook(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """The kernel's stack is read from inside the tracepoint, whose frames are not the thread's."""
    for at, frame in enumerate(frames[: _MAX_HOOK_FRAMES + 1]):
        if frame.kind is FrameKind.KERNEL and frame.name.partition(".")[0] == _SCHEDULER:
            return frames[at:]
    return frames
