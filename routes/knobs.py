"""Knobs, and lists of them in the format of TensorRT's `all_build_routes`."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from routes.errors import RouteError, quoted, suggestion
from routes.patterns import NameMatcher

_INTEGER = re.compile(r"[+-]?[0-9]{1,20}")
_DECIMAL = re.compile(r"[+-]?([0-9]{1,20}(\.[0-9]{0,20})?|\.[0-9]{1,20})([eE][+-]?[0-9]{1,2})?")
_NAME = re.compile(r"-[^\s=]+")
_VALUE = re.compile(r"[^\s=|\[\]]+")
_JSON_START = re.compile(r'\{\s*"')
_MAX_JSON_STARTS = 50


@dataclass(frozen=True)
class Knob:
    """A compiler choice. An open-ended one takes any value of its type, from the least listed value upwards."""

    name: str
    values: tuple[str, ...]
    default: str
    help: str = ""
    open_ended: bool = False
    type_name: str = "int"
    alias: str | None = None
    """Another name to which it answers in an expression. Routes and reports give `name`."""

    def allows(self, value: str) -> bool:
        if value == self.default or value in self.values:
            return True
        if not self.open_ended:
            return False
        if self.type_name in ("float", "double"):
            return bool(_DECIMAL.fullmatch(value))
        if "int" not in self.type_name:
            return bool(_VALUE.fullmatch(value))
        limit = 1 << (63 if "64" in self.type_name else 31)
        floor = 0 if self.type_name.startswith("u") else -limit
        least = min((int(listed) for listed in self.values if _INTEGER.fullmatch(listed)), default=floor)
        return bool(_INTEGER.fullmatch(value)) and least <= int(value) < limit

    def spelling(self, value: str) -> str | None:
        """The value as the knob spells it (`ON` is `on`, `+07` is `7`), or None where it is not allowed."""
        listed = {*self.values, self.default}
        if value in listed:
            return value
        alike = [known for known in listed if known.lower() == value.lower()]
        if len(alike) == 1:
            return alike[0]
        if _INTEGER.fullmatch(value):
            value = str(int(value))
        return value if self.allows(value) else None

    @property
    def allowed(self) -> str:
        """The values as a knob list shows them: `[on|off]`, `[1|2|...]` or `int`."""
        if not self.open_ended:
            return f"[{'|'.join(self.values)}]"
        return f"[{'|'.join(self.values)}|...]" if self.values else self.type_name


class Knobs(Mapping[str, Knob]):
    """Knobs by name, in order. Of two with one name the later counts, as in trtexec."""

    def __init__(self, knobs: Iterable[Knob] = (), version: str = "") -> None:
        self._by_name = {knob.name: knob for knob in knobs}
        self._by_alias = {knob.alias: knob for knob in self._by_name.values() if knob.alias}
        self.version = version

    def __getitem__(self, name: str) -> Knob:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __add__(self, other: "Knobs") -> "Knobs":
        return Knobs([*self.values(), *other.values()], self.version)

    def __repr__(self) -> str:
        return f"<{len(self)} knobs, version {self.version!r}>"

    @classmethod
    def from_json(cls, text: str) -> "Knobs":
        """Read the `all_build_routes` format, ignoring log lines around it."""
        document = _find_document(text)
        options = document["tuner_options"]
        if not isinstance(options, list):
            raise RouteError('"tuner_options" in the knob list must be a list.')
        if not options:
            raise RouteError('The knob list has no knobs: "tuner_options" is empty.')
        knobs = [_read_knob(option, number) for number, option in enumerate(options, 1)]
        return cls(knobs, str(document.get("tuner_version") or ""))

    def to_json(self) -> str:
        options = []
        for name, knob in self.items():
            option = {
                "option": name,
                "allowed_values": f"{name}={knob.allowed}",
                "default_value": knob.default,
                "help": knob.help,
            }
            if knob.alias:
                option["alias"] = knob.alias
            options.append(option)
        return json.dumps({"tuner_version": self.version, "tuner_options": options}, indent=2)

    def named(self, name: str) -> Knob | None:
        """The knob of this name or alias, in another letter case too where only one fits."""
        if name in self._by_name:
            return self._by_name[name]
        if name in self._by_alias:
            return self._by_alias[name]
        wanted = name.lower()
        alike = [knob for known, knob in (self._by_alias | self._by_name).items() if known.lower() == wanted]
        return alike[0] if len(alike) == 1 else None

    def matcher(self) -> NameMatcher:
        return NameMatcher(self, {knob.name: alias for alias, knob in self._by_alias.items()})

    def matching(self, pattern: str) -> "Knobs":
        """The knob of that name, else those that contain the text, else those that match it as a pattern."""
        bare = pattern.strip().removeprefix("-")
        if knob := self.named(f"-{bare}"):
            return Knobs([knob], self.version)
        names = [name for name in self if bare.lower() in name.lower()]
        if not names:
            matcher = self.matcher()
            names = matcher.whole(bare) or matcher.whole(f".*(?:{bare}).*")
        if not names:
            raise RouteError(f"No knob matches {quoted(pattern)}.{suggestion(f'-{bare}', self)}")
        return Knobs((self[name] for name in names), self.version)


def _find_document(text: str) -> dict[str, object]:
    if not isinstance(text, str):
        raise RouteError(f"A knob list must be text, not {type(text).__name__}.")
    if not text.strip("\ufeff \t\r\n"):
        raise RouteError("The knob list is empty. TensorRT gives none on Windows or with TensorRT-RTX.")
    if "\0" in text:
        raise RouteError("The knob list has NUL characters, so it is probably UTF-16. Save it as UTF-8.")
    damage, position = "", 0
    for _ in range(_MAX_JSON_STARTS):
        if not (start := _JSON_START.search(text, position)):
            break
        try:
            document, position = json.JSONDecoder().raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            damage, position = damage or str(error), start.end()
            continue
        if "tuner_options" in document:
            return dict(document)
    if damage:
        raise RouteError(f"The knob list is not valid JSON: {damage}.")
    raise RouteError('The knob list has no JSON object with "tuner_options". Save `tuner knobs --json` to get one.')


def _read_knob(option: object, number: int) -> Knob:
    if not isinstance(option, dict):
        raise RouteError(f"Entry {number} of the knob list must be an object.")
    for key in ("option", "allowed_values", "default_value"):
        if type(option.get(key)) not in (str, int):
            raise RouteError(f'Entry {number} of the knob list needs "{key}", as a string.')
    name = "-" + str(option["option"]).strip().removeprefix("-")
    default, help_text = str(option["default_value"]).strip(), str(option.get("help") or "")
    if not _NAME.fullmatch(name):
        raise RouteError(f"Entry {number} of the knob list has the name {quoted(name)}; expected one like -name.")
    if not _VALUE.fullmatch(default):
        raise RouteError(f"{quoted(name)} in the knob list has the default {quoted(default)}; expected one word.")
    allowed = str(option["allowed_values"]).rpartition("=")[2].strip()
    if allowed.isidentifier():
        return Knob(name, (), default, help_text, open_ended=True, type_name=allowed)
    values = [value.strip() for value in allowed[1:-1].split("|")]
    if allowed[:1] + allowed[-1:] != "[]" or not all(map(_VALUE.fullmatch, values)):
        raise RouteError(f"{quoted(name)} in the knob list allows {quoted(allowed)}; expected [a|b] or a type name.")
    listed = tuple(dict.fromkeys(value for value in values if value != "..."))
    alias = str(option.get("alias") or "") or None
    return Knob(name, listed, default, help_text, open_ended="..." in values, alias=alias)
