"""The expression language: trtexec's, plus patterns, `*`, lists on integer knobs and comments."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from routes.errors import RouteError, quoted, suggestion
from routes.knobs import Knob, Knobs
from routes.patterns import NameMatcher
from routes.route import Route
from routes.space import Space

MAX_EXPRESSION_LENGTH = 200_000
MAX_LIST_LENGTH = 1000
_COMMENT = re.compile(r"(?<!\S)#[^\r\n]*")
_TERM = re.compile(r"(?:=\[[^\[\]=]*\]|\S)+")  # Only a list may hold spaces.


@dataclass(frozen=True)
class Term:
    """One `-name=values` of an expression, before it is checked against the knobs."""

    name: str
    values: tuple[str, ...] | None  # None stands for `*`.
    varies: bool

    @property
    def is_one_name(self) -> bool:
        """False for a pattern with alternatives, whose start says nothing of the knobs that it may hit."""
        return "|" not in self.name


def parse(expr: str, knobs: Knobs) -> Space:
    """The space that an expression, or the text of a route file, describes."""
    if not isinstance(knobs, Knobs):
        raise RouteError(f"knobs must come from Knobs.from_json, not be a {type(knobs).__name__}.")
    matcher: NameMatcher | None = None
    literal: set[str] = set()
    chosen: dict[str, tuple[tuple[str, ...], bool]] = {}
    for term in read_terms(expr):
        if knob := knobs.named(term.name):
            if knob.name in literal:
                raise RouteError(f"{knob.name} is named twice. Keep one, or list its values: {knob.name}=[a|b].")
            literal.add(knob.name)
            found = {knob.name: _literal_values(term, knob)}
        else:
            matcher = matcher or knobs.matcher()
            matched = _pattern_values(term, knobs, matcher)
            found = {name: values for name, values in matched.items() if name not in literal}
        for name, values in found.items():
            chosen.pop(name, None)  # A knob stands where the term that decides it was written.
            chosen[name] = values, term.varies
    baseline = Route({name: knobs[name].default if varies else values[0] for name, (values, varies) in chosen.items()})
    return Space(knobs, baseline, {name: values for name, (values, varies) in chosen.items() if varies})


def literal_names(expr: str) -> list[str]:
    """Every name or pattern as it is written, with its dash."""
    return [term.name for term in read_terms(expr)]


def matching_knobs(names: Iterable[str], knobs: Knobs) -> list[str]:
    """The knobs that these names and patterns hit, each once."""
    matcher = knobs.matcher()
    found: list[str] = []
    for name in names:
        knob = knobs.named(name)
        if knob:
            found.append(knob.name)
        else:
            found += matcher.whole(name[1:])
    return list(dict.fromkeys(found))


def read_terms(expr: str) -> tuple[Term, ...]:
    """The expression as plain values, for code that must know what it asks for before the knobs are known."""
    if not isinstance(expr, str):
        raise RouteError(f"An expression must be text, not {type(expr).__name__}.")
    if len(expr) > MAX_EXPRESSION_LENGTH:
        raise RouteError(f"The expression is over {MAX_EXPRESSION_LENGTH:,} characters. Shorten it with patterns.")
    if "\0" in expr:
        raise RouteError("The expression has NUL characters, so its file is probably UTF-16. Save it as UTF-8.")
    uncommented = _COMMENT.sub("", expr.replace("\ufeff", ""))
    return tuple(_read_term(text) for text in _TERM.findall(uncommented))


def _read_term(text: str) -> Term:
    name, _, right = text.rpartition("=")
    if text[0] in "'\"":
        raise RouteError(f"{quoted(text)} starts with a quotation mark. Remove it: only a shell needs one.")
    if len(name) < 2 or name[0] != "-" or not right:
        raise RouteError(f"{quoted(text)} must look like -name=value or -name=[a|b]: a plain dash, no space around =.")
    if right in ("*", "[*]"):
        return Term(name, None, varies=True)
    if not set(right) & set("[|]"):
        return Term(name, (right,), varies=False)
    if right[0] != "[" or right[-1] != "]" or set(right[1:-1]) & set("[]"):
        raise RouteError(f"{quoted(text)} needs one pair of brackets around its list, and a space after: -name=[a|b].")
    values = tuple(value.strip() for value in right[1:-1].split("|"))
    if not all(values):
        raise RouteError(f"{quoted(text)} has an empty list or value. Write -name=[a|b].")
    if len(values) > MAX_LIST_LENGTH:
        raise RouteError(f"{quoted(name)} lists over {MAX_LIST_LENGTH:,} values. List fewer.")
    return Term(name, values, varies=True)


def _literal_values(term: Term, knob: Knob) -> tuple[str, ...]:
    if term.values is None and knob.open_ended:
        raise RouteError(f"{knob.name} takes {knob.allowed}, so * has no end. List the values: {knob.name}=[a|b].")
    for value in term.values or ():
        if knob.spelling(value) is None:
            hint = " Separate values with |." if set(value) & set(", ") else ""
            raise RouteError(f"{knob.name} does not take {quoted(value)}. It takes {knob.allowed}.{hint}")
    return _allowed_values(term, knob)


def _pattern_values(term: Term, knobs: Knobs, matcher: NameMatcher) -> dict[str, tuple[str, ...]]:
    names = matcher.whole(term.name[1:])
    if not names:
        hint = suggestion(term.name, knobs) or " `tuner knobs` lists the names, some only with --model."
        raise RouteError(f"Unknown knob {quoted(term.name)}: no name equals or matches it.{hint}")
    matcher.spend(len(names) * len(term.values or ()))
    example = f"{names[0]}, for one, takes {knobs[names[0]].allowed}."
    for value in term.values or ():
        if all(knobs[name].spelling(value) is None for name in names):
            raise RouteError(f"No knob that matches {quoted(term.name)} takes {quoted(value)}. {example}")
    found = {name: values for name in names if (values := _allowed_values(term, knobs[name]))}
    if not found:
        raise RouteError(f"Every knob that matches {quoted(term.name)} is open-ended, so list the values. {example}")
    return found


def _allowed_values(term: Term, knob: Knob) -> tuple[str, ...]:
    if term.values is None:
        return () if knob.open_ended else knob.values
    values = tuple(filter(None, map(knob.spelling, term.values)))
    if len(set(values)) < len(values):
        raise RouteError(f"The list for {knob.name} repeats {quoted(max(values, key=values.count))}. Keep one.")
    return values
