"""HotSpot's compressed numbers, and the tables of lines that are made of them."""

from fleetprof_agent.process.memory import ReadError

MAX_NUMBER_BYTES = 5
_LAST_BYTE_BELOW, _BITS_PER_BYTE = 192, 6
_END, _LONG_PAIR = 0, 0xFF


class Stream:
    """Raises ReadError at its end."""

    def __init__(self, data: bytes, skips_zero: bool) -> None:
        self._bytes, self._skipped = iter(data), int(skips_zero)

    def byte(self) -> int:
        if (byte := next(self._bytes, None)) is None:
            raise ReadError("a table ends early")
        return byte

    def unsigned(self) -> int:
        """UNSIGNED5, which Pack200 defined."""
        number = 0
        for index in range(MAX_NUMBER_BYTES):
            byte = self.byte()
            number += byte - self._skipped << _BITS_PER_BYTE * index
            if byte < _LAST_BYTE_BELOW:
                break
        return number & 0xFFFFFFFF

    def signed(self) -> int:
        number = self.unsigned()
        return number >> 1 ^ -(number & 1)


def line_table(stream: Stream) -> list[tuple[int, int]]:
    """The index of each bytecode at which a line begins, with that line, in the class's order."""
    pairs, index, line = [], 0, 0
    while (byte := stream.byte()) != _END:
        if byte == _LONG_PAIR:
            index += stream.signed()
            line += stream.signed()
        else:
            index, line = index + (byte >> 3), line + (byte & 7)
        pairs.append((index, line))
    return pairs
