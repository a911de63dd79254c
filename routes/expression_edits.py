"""Edits to a stored expression, such as bringing it up to date with the knobs that there are now."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from routes.errors import RouteError
from routes.expression import parse
from routes.knobs import Knobs
from routes.route import Route

_COMMENT = re.compile(r"(?<!\S)#[^\r\n]*")
_BETWEEN_TERMS = re.compile(r"\s+(?=-[^\s=]+=)")


@dataclass(frozen=True)
class Narrowed:
    """What is left of an expression."""

    expression: str | None
    """None where no term is left."""
    changes: dict[str, str | None]
    """Each term that had to change, with what it is now, or None where it is left out."""

    def sentences(self) -> list[str]:
        said = []
        for term, now in self.changes.items():
            if now:
                said.append(f"{term} is now {now}.")
            else:
                said.append(f"{term} is left out of the search, as it is gone.")
        return said


def write_term(name: str, values: Sequence[str] | None = None) -> str:
    """The term that varies a knob over these values, or over all that it has."""
    if values is None:
        return f"{name}=*"
    return f"{name}=[{'|'.join(values)}]"


def with_varied(expression: str, choices: Mapping[str, Sequence[str] | None]) -> str:
    """Add a term for each of these knobs, on a line of their own, since the expression may end in a comment."""
    added = " ".join(write_term(name, values) for name, values in choices.items())
    if not expression:
        return added
    return f"{expression}\n{added}".rstrip()


def on_one_line(expression: str) -> str:
    """Without its comments, which would seem to take in the terms after them."""
    return " ".join(_COMMENT.sub("", expression).split())


def with_route(expression: str | None, route: Mapping[str, str]) -> str:
    """An expression that also names this route's knobs and values. It may name a knob twice, so it is no space."""
    return f"{expression or ''}\n{Route(route)}"


def rename_knobs(expression: str, names: Mapping[str, Sequence[str]]) -> str:
    """`names` gives the knobs that take each old name's place, which may be none."""
    terms = [term.rpartition("=") for term in _terms(expression)]
    if not any(name in names for name, _, _ in terms):
        return expression
    values_of = {}
    for name, _, values in terms:
        for new in names.get(name, (name,)):
            values_of[new] = values
    return " ".join(f"{name}={values}" for name, values in values_of.items())


def narrow(expression: str, knobs: Knobs) -> Narrowed:
    """Leave out the knobs and values that are gone."""
    if _parses(expression, knobs):
        return Narrowed(expression, {})
    kept = []
    changes: dict[str, str | None] = {}
    for term in _terms(expression):
        if _parses(term, knobs):
            kept.append(term)
            continue
        name, _, listed = term.rpartition("=")
        values = [value for value in listed.strip("[]").split("|") if _parses(f"{name}={value}", knobs)]
        changes[term] = None
        if values:
            kept.append(write_term(name, values))
            changes[term] = kept[-1]
    return Narrowed(" ".join(kept) or None, changes)


def _terms(expression: str) -> list[str]:
    text = _COMMENT.sub("", expression.replace("\ufeff", ""))
    return list(filter(None, _BETWEEN_TERMS.split(text.strip())))


def _parses(expression: str, knobs: Knobs) -> bool:
    try:
        parse(expression, knobs)
    except RouteError:
        return False
    return True
