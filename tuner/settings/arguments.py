"""trtexec-style command lines. Their order matters: --profile and --refPair group the flags that follow them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tuner.core.errors import TunerError, suggestion
from tuner.core.flag_kinds import Switch
from tuner.core.plain import Plain
from tuner.core.shape_flags import Profiles
from tuner.settings import trtexec
from tuner.settings.forms import ALIASES
from tuner.settings.table import FLAGS

FILE_ONLY = ("outputs",)
_FLAGS = {flag.name: flag for flag in FLAGS.values() if flag.name not in FILE_ONLY}
_FLAGS |= {alias: FLAGS[name] for alias, name in ALIASES.items()}
_FLAGS |= {short: _FLAGS[name] for short, name in trtexec.SHORT_NAMES.items()}
_GROUPS = {"profile": Profiles.keys, "refPair": ("loadInputs", "loadRefOutputs")}
_EXTRAS = ("helpBuildRoute", "refPair")

_Groups = dict[int, dict[str, list[str]]]


@dataclass
class Arguments:
    """A command line, sorted but not yet read."""

    plain: Plain = field(default_factory=dict)
    config: str | None = None
    help_build_route: str | None = None
    notes: list[str] = field(default_factory=list)


def is_taken(name: str) -> bool:
    """Whether `tuner run` acts on a flag, named without its dashes."""
    return name in _FLAGS or name in _EXTRAS


def read_arguments(words: Sequence[str]) -> Arguments:
    arguments = Arguments()
    groups: dict[str, _Groups] = {"profile": {}, "refPair": {}}
    current: dict[str, int] = {}
    for name, value in _flags(list(words), arguments.notes):
        if name in _GROUPS:
            if not value.isdecimal() or len(value) > 6:
                raise TunerError(f"--{name} takes an index from 0, not {value!r}.")
            current[name] = int(value)
            groups[name].setdefault(int(value), {})
        elif leader := next((leader for leader, members in _GROUPS.items() if name in members), None):
            groups[leader].setdefault(current.get(leader, 0), {}).setdefault(name, []).append(value)
        elif name in _FLAGS and _FLAGS[name].kind.repeatable:
            arguments.plain.setdefault(name, []).append(value)
        elif arguments.plain.setdefault(name, value) != value:
            raise TunerError(f"--{name} is given twice, with different values. Keep one.")
    arguments.config = arguments.plain.pop("config", None)
    arguments.help_build_route = arguments.plain.pop("helpBuildRoute", None)
    arguments.plain |= _profiles(groups["profile"])
    arguments.plain |= _pairs(groups["refPair"]) if "refPair" in current else groups["refPair"].get(0, {})
    return arguments


def _flags(words: list[str], notes: list[str]) -> list[tuple[str, str]]:
    """Each flag under its own name, with its value."""
    found = []
    words.reverse()
    while words:
        word = words.pop()
        if not word.startswith("--"):
            hint = "Quote the whole expression." if word.startswith("-") else "Give a model as --model FILE."
            raise TunerError(f"Unexpected argument {word[:200]!r}: every flag starts with two dashes. {hint}")
        name, has_value, value = word[2:].partition("=")
        flag = _FLAGS.get(name)
        if flag is None and name not in _EXTRAS:
            notes.append(_note_or_refusal(name))
            continue
        follows = bool(words) and not words[-1].startswith("--")
        if has_value:
            pass
        elif flag and isinstance(flag.kind, Switch):
            value = "true"
        elif follows:
            value = words.pop()
        elif name != "helpBuildRoute":
            raise TunerError(f"--{name} needs a value, as in --{name}={flag.kind.metavar if flag else 'VALUE'}.")
        found.append((flag.name if flag else name, value))
    return found


def _note_or_refusal(name: str) -> str:
    if name in trtexec.NO_EFFECT:
        return trtexec.NO_EFFECT[name]
    near = suggestion(f"--{name}", [f"--{known}" for known in (*_FLAGS, *_EXTRAS)])
    raise TunerError(trtexec.explain(name) or f"Unknown flag --{name[:200]}.{near or ' See `tuner run --help`.'}")


def _profiles(groups: _Groups) -> Plain:
    if sorted(groups) != list(range(len(groups))):
        raise TunerError("Number the profiles --profile=0, --profile=1 and so on, with none left out.")
    return {"profile": [groups[index] for index in sorted(groups)]} if len(groups) > 1 else dict(groups.get(0, {}))


def _pairs(groups: _Groups) -> Plain:
    for index, group in groups.items():
        if len(group) < 2:
            raise TunerError(f"--refPair={index} needs both --loadInputs and --loadRefOutputs after it.")
    return {name: [",".join(groups[index][name]) for index in sorted(groups)] for name in _GROUPS["refPair"]}


def write_arguments(plain: Plain) -> list[str]:
    """The flags that give these settings, less those that only a file can hold."""
    words = []
    for name, value in plain.items():
        if name == "profile":
            for index, profile in enumerate(value):
                words += [f"--profile={index}", *write_arguments(profile)]
        elif name not in FILE_ONLY:
            items = value if isinstance(value, list) and _FLAGS[name].kind.repeatable else [value]
            words += [f"--{name}" if item is True else f"--{name}={_text(item)}" for item in items]
    return words


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"'{name}':'{path}'" for name, path in value.items())
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
