"""Keeping users' text harmless on a terminal."""


def printable(text: str, keep: str = "") -> str:
    """`text` with control characters spelled out, except those in `keep`."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
