"""Keeping users' text harmless on a terminal."""

import os
import shlex
from collections.abc import Iterable


def printable(text: str) -> str:
    """`text` on one line, with control characters spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def shell_command(words: Iterable[str]) -> str:
    """One printable line that a shell reads back as these words."""
    return " ".join(shlex.quote(word) if word.isprintable() else _ansi_c_quote(word) for word in words)


def _ansi_c_quote(word: str) -> str:
    plain = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\!" else f"\\{byte:03o}" for byte in os.fsencode(word))
    return f"$'{''.join(plain)}'"


def megabytes(size: float) -> str:
    """In the unit that size limits are given in."""
    return f"{size / 2**20:.4g} MiB" if size >= 2**20 else f"{size / 2**10:.4g} KiB"


def duration(seconds: float) -> str:
    """An estimate, in the unit that suits it."""
    if seconds < 120:
        return f"{max(1, round(seconds))} s"
    if seconds < 2 * 3600:
        return f"{round(seconds / 60)} minutes"
    return f"{seconds / 3600:,.1f} hours"
