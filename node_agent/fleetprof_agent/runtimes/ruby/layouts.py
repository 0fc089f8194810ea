"""What differs between Ruby's versions in the structures that are read.

What is the same in all of them is in bpf/runtimes/ruby*. For a new version, run
tools/ruby_layout.rb with it: that prints its layout, and fails if any of the rest has changed.
"""

from typing import NamedTuple


class Layout(NamedTuple):
    """Offsets and sizes are in bytes."""

    frame_bytes: int
    """sizeof(rb_control_frame_t)"""
    body_lines: int
    """rb_iseq_constant_body.insns_info"""
    embedded_text: int
    """RString.as.embed.ary. Where that leaves no room for a length, the flags have it."""
    array_length_mask: int
    """RARRAY_EMBED_LEN_MASK, shifted down."""
    singleton_flag: int
    """FL_SINGLETON"""
    class_name: int
    """rb_classext_t.classpath, from the start of the class. Zero where it is a hidden variable."""
    class_attached: int
    """Likewise, a singleton class's attached_object."""


LAYOUTS = {
    "3.1": Layout(64, 120, 16, 3, 1 << 12, 0, 0),
    "3.2": Layout(64, 112, 24, 127, 1 << 12, 0, 0),
    "3.3": Layout(56, 112, 24, 127, 1 << 12, 152, 128),
    "3.4": Layout(56, 112, 24, 127, 1 << 13, 152, 128),
    "4.0": Layout(56, 112, 24, 127, 1 << 13, 152, 136),
}

SHAPE_LISTS = {"3.2": 376}
"""rb_vm_t.shape_list, where a class's hidden variables are found by its shape."""
