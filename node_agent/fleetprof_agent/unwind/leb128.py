"""Variable-length numbers. Each reader returns the number and the position after it."""

_MAX_SHIFT = 70


def unsigned(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[at]) & 0x80:
        number |= (byte & 0x7F) << shift
        shift += 7
        at += 1
        if shift > _MAX_SHIFT:
            raise ValueError("a number has no end")
    return number | byte << shift, at + 1


def signed(data: bytes, at: int) -> tuple[int, int]:
    number, end = unsigned(data, at)
    return number - (1 << 7 * (end - at)) if data[end - 1] & 0x40 else number, end
