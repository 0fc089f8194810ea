"""Names come from the profiled programs, and must not be able to act on a terminal or a parser."""


def printable(name: str) -> str:
    """Spells out whatever has no glyph: newlines, terminal escapes, changes of direction."""
    if name.isprintable():
        return name
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in name
    )
