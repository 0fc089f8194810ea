"""Decodes the names that the JVM keeps."""


def decode(symbol: bytes) -> str:
    """The JVM's UTF-8 has a character beyond 16 bits as two surrogates."""
    try:
        halves = symbol.decode(errors="surrogatepass").encode("utf-16", "surrogatepass")
    except UnicodeDecodeError:
        return symbol.decode(errors="replace")
    return halves.decode("utf-16", "replace")
