"""Any on-CPU profile, for property tests."""

from hypothesis import strategies as st

from fleetprof.profiles.labels import Labels, Pod
from fleetprof.profiles.model import Frame, FrameKind, Profile, Stack
from tests.support.profiles import interval, streamed

names = st.text(max_size=6)
frames = st.builds(
    Frame,
    names,
    st.sampled_from([*FrameKind, FrameKind("ruby")]),
    names,
    st.text("0123456789abcdef", max_size=6),
    st.integers(0, 2**64 - 1),
    names,
    st.integers(0, 2**31),
    st.integers(0, 2**32 - 1),
)
pods = st.none() | st.builds(Pod, st.text(min_size=1, max_size=6), *[names] * 7)
later_labels = st.dictionaries(
    st.sampled_from(["route", "thread"]), st.integers(0, 9) | st.just("x")
)
labels = st.builds(
    lambda pod, later, **own: Labels.of(pod, **own, **later),
    pods,
    later_labels,
    process=names,
    pid=st.integers(0, 2**22),
    export=names,
)
stacks = st.builds(Stack, st.lists(frames, max_size=4).map(tuple), labels)
intervals = st.builds(
    interval,
    st.integers(0, 100),
    st.dictionaries(stacks, st.integers(1, 10**9), max_size=4),
    st.integers(1, 10_000),
    map_full=st.integers(0, 9),
    missed=st.integers(0, 9),
)
moments = st.lists(st.tuples(st.integers(0, 2**64 - 1), st.integers(0, 2**32 - 1)), min_size=1)
intervals |= st.builds(streamed, st.integers(0, 100), st.dictionaries(stacks, moments, max_size=4))
profiles = st.builds(Profile, names, names, st.lists(intervals, max_size=3))
