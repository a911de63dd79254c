"""How each kind of simple setting is read from a flag, YAML or Python, and written back as plain data."""

import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tuner.core.errors import TunerError, suggestion

Locate = Callable[[str], Path]
"""Turns a path as written into an absolute one."""
Spell = Callable[[Path], str]
"""Turns an absolute path into the text to store."""

_SWITCH_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Kind:
    """Plain text. `read` raises TunerError with the rest of a sentence that starts with the setting's name."""

    metavar = "TEXT"
    repeatable = False

    def read(self, value: Any, locate: Locate) -> Any:
        return as_text(value)

    def write(self, value: Any, spell: Spell) -> Any:
        return value


def as_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str | int | float):
        raise TunerError(f"takes one value, not a {type(value).__name__}.")
    if "\0" in str(value):
        raise TunerError("cannot hold a NUL character.")
    # The other lone surrogates stand for the bytes of a file name that is not UTF-8.
    if half := re.search("[\ud800-\udc7f\udd00-\udfff]", str(value)):
        raise TunerError(f"holds {half[0]!r}, which is no character. Write the character itself.")
    return str(value)


def as_list(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def as_path(value: object, locate: Locate) -> Path:
    if not as_text(value):
        raise TunerError("needs a path, and was given an empty one.")
    return locate(as_text(value))


class Switch(Kind):
    """On or off. As a flag it needs no value."""

    def read(self, value: Any, locate: Locate) -> bool:
        word = as_text(value).strip().lower()
        if word not in _SWITCH_WORDS:
            raise TunerError(f"takes true or false, not {value!r}.")
        return _SWITCH_WORDS[word]


@dataclass
class Number(Kind):
    """A number within bounds."""

    metavar: str = "N"
    whole: bool = False
    least: float = 0
    most: float = 1e15
    off: bool = False
    """Whether -1 turns the setting off, as in trtexec."""

    def read(self, value: Any, locate: Locate) -> float | None:
        if self.whole and re.fullmatch(r"[1-9]\d{0,2}(\.\d{3})+", text := as_text(value).strip()):
            raise TunerError(f"takes a whole number, and {text} can be read two ways. Write it with no dots.")
        try:
            number = float(as_text(value).lower().replace(".inf", "inf"))  # YAML's spelling
        except (ValueError, OverflowError):
            number = math.nan
        if self.off and number == -1:
            return math.inf if self.most == math.inf else None
        if not self.least <= number <= self.most or (self.whole and not number.is_integer()):
            span = f"from {self.least:g} to {self.most:g}" if self.most < 1e15 else f"of {self.least:g} or more"
            raise TunerError(f"takes a {'whole ' * self.whole}number {span}, not {value!r}.")
        return int(number) if self.whole else number


@dataclass
class Size(Kind):
    """A number of bytes. As in trtexec, a bare number is in MiB."""

    metavar: str = "SIZE"

    def read(self, value: Any, locate: Locate) -> int | None:
        text = as_text(value).strip()
        if text == "-1":
            return None
        match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,15})?)\s*(?:([KMG])(iB|B)?|(B))?", text, re.IGNORECASE)
        if not match or not float(match[1]):
            raise TunerError(f"takes a size such as 50 (MiB), 1.5G or 40MB, not {value!r}.")
        base = 1000 if (match[3] or "").upper() == "B" else 1024
        return int(float(match[1]) * base ** "BKMG".index((match[2] or match[4] or "M").upper())) or 1

    def write(self, value: int, spell: Spell) -> str:
        return f"{value}B"


@dataclass
class Choice(Kind):
    """One of some words, in any letter case."""

    words: Collection[str]
    aliases: Mapping[str, str] = field(default_factory=dict)

    @property
    def metavar(self) -> str:  # type: ignore[override]
        return "|".join(self.words)

    def read(self, value: Any, locate: Locate) -> str:
        known = {word.lower(): word for word in self.words} | dict(self.aliases)
        word = as_text(value).strip()
        if word.lower() not in known:
            raise TunerError(f"takes {', '.join(self.words)}, not {word!r}.{suggestion(word, self.words)}")
        return known[word.lower()]


class File(Kind):
    """One path."""

    metavar = "FILE"

    def read(self, value: Any, locate: Locate) -> Path:
        return as_path(value, locate)

    def write(self, value: Path, spell: Spell) -> str:
        return spell(value)


class Folder(File):
    """One folder."""

    metavar = "DIR"


class Files(Kind):
    """A path for each use of the flag."""

    metavar = "FILE"
    repeatable = True

    def read(self, value: Any, locate: Locate) -> tuple[Path, ...]:
        return tuple(as_path(item, locate) for item in as_list(value))

    def write(self, value: tuple[Path, ...], spell: Spell) -> list[str]:
        return [spell(path) for path in value]


@dataclass
class Joined(Kind):
    """Text that YAML may give as a list of parts."""

    metavar: str
    separator: str = " "
    repeatable: bool = False

    def read(self, value: Any, locate: Locate) -> str:
        return self.separator.join(as_text(item) for item in as_list(value))


class Devices(Kind):
    """Device numbers, none twice."""

    metavar = "N,N,..."

    def read(self, value: Any, locate: Locate) -> tuple[int, ...]:
        words = [word.strip() for item in as_list(value) for word in as_text(item).split(",")]
        if not all(word.isdecimal() and len(word) < 6 for word in words) or len(set(map(int, words))) < len(words):
            raise TunerError(f"takes different device numbers, such as 0,1,2,3, not {value!r}.")
        return tuple(map(int, words))


class Percentages(Kind):
    """Numbers from 0 to 100, with commas between."""

    metavar = "P,P,..."

    def read(self, value: Any, locate: Locate) -> tuple[float | None, ...]:
        words = (word.strip().removesuffix("%") for item in as_list(value) for word in as_text(item).split(","))
        return tuple(Number(most=100).read(word, locate) for word in words)


class Capability(Kind):
    """A GPU's compute capability, as 8.9, 89, SM89 or sm_89."""

    metavar = "X.Y"

    def read(self, value: Any, locate: Locate) -> str:
        found = re.fullmatch(r"(?:sm_?)?([7-9]|1[0-9])\.?([0-9])", as_text(value).strip().lower())
        if not found:
            raise TunerError(f"takes one compute capability from 7.0 up, such as 8.9 or 12.0, not {value!r}.")
        return f"{found[1]}.{found[2]}"


def fold(key: object) -> str:
    """A key without the case, dashes and underscores that people vary."""
    return str(key).strip().lower().replace("_", "").replace("-", "")


def read_parts(value: Any, kinds: Mapping[str, Kind], locate: Locate) -> list[Any]:
    """The values of a small mapping, in the order of `kinds`, with None for those left out."""
    if not isinstance(value, Mapping):
        raise TunerError(f"takes entries with the keys {', '.join(kinds)}.")
    names = {fold(name): name for name in kinds}
    parts: dict[str, Any] = {}
    for key, item in value.items():
        name = names.get(fold(key))
        if name is None:
            raise TunerError(f"has no key {key!r}; it takes {', '.join(kinds)}.{suggestion(str(key), kinds)}")
        if name in parts:
            raise TunerError(f"has the key {name} twice. Keep one.")
        parts[name] = kinds[name].read(item, locate)
    return [parts.get(name) for name in kinds]
