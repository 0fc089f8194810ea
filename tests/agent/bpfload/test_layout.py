"""Python reads the structs of bpf/ as a C compiler lays them out."""

import ctypes

from fleetprof_agent.bpfload.layout import BPF_FOLDER, shared
from tools import host


def test_each_member_is_where_the_compiler_puts_it_and_nothing_is_padded():
    lines = [f'#include "{each}"' for each in sorted(BPF_FOLDER.glob("*/*_shared.h"))]
    for name, struct in vars(shared).items():
        if isinstance(struct, type) and issubclass(struct, ctypes.Structure):
            lines.append(f"_Static_assert(sizeof(struct {name}) == {ctypes.sizeof(struct)});")
            lines += [
                f"_Static_assert(__builtin_offsetof(struct {name}, {member}) == "
                f"{getattr(struct, member).offset});"
                for member, _ in struct._fields_
            ]
    assert len(lines) > 200
    flags = ["-fsyntax-only", "-Werror=padded", f"-I{BPF_FOLDER}", "-includeinclude/linux/types.h"]
    host.run(["gcc", *flags, "-xc", "-"], input="\n".join(lines))
