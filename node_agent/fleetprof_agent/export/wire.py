"""Protobuf's wire format, for the few tiny messages that are not worth a package on every node."""

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet


def field(number: int, content: bytes) -> bytes:
    """A string or a message, as the field of this number, which is below 16."""
    head, length = bytearray([number << 3 | 2]), len(content)
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return b"%b%c%b" % (bytes(head), length, content)


def contents(message: bytes, number: int) -> list[bytes]:
    """The strings or messages in this field. A damaged message has none."""
    return [each for each in _values(message, number) if isinstance(each, bytes)]


def integer(message: bytes, number: int) -> int:
    return next((each for each in _values(message, number) if isinstance(each, int)), 0)


def _values(message: bytes, number: int) -> list[object]:
    try:
        fields = UnknownFieldSet(Empty.FromString(message))
    except DecodeError:
        return []
    found = (fields[at] for at in range(len(fields)))
    return [each.data for each in found if each.field_number == number]
