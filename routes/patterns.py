"""Regular expressions over knob names, matched without backtracking.

`re` can take years over a pattern such as `(.*)*x`, and cannot be interrupted. Here the names lie end to end in one
text, a set of positions in it is an integer's bits, and each piece of a pattern maps "where may it end" to "where may
it start". `re` only checks the syntax and classifies single characters.
"""

import re
import warnings
from collections import deque
from collections.abc import Callable, Iterable
from functools import reduce
from operator import or_

from routes.errors import RouteError, quoted

MAX_PATTERN_LENGTH = 4000
_MAX_STEPS = 500_000
_TOKEN = re.compile(r"\(\?[:=!]|\(\?|\[\^?\]?(?:\\.|[^\]\\])*\]|\\.|\{(?:\d+|\d*,\d*)\}\??|[*+?]\??|.", re.DOTALL)
_REPEAT = re.compile(r"([*+?])\??|\{(\d*)(,?)(\d*)\}\??")
_UNSUPPORTED = re.compile(r"\(\?|\\[0-9bBAZzxuUN]|[*+?]\??")

_Starts = Callable[[int], int]


class NameMatcher:
    """Matches patterns against a list of names, with a limit on the work for all patterns together."""

    def __init__(self, names: Iterable[str]) -> None:
        self._spans: list[tuple[str, int, int]] = []
        self._places: dict[str, int] = {}
        self._firsts = self._lasts = self._steps = start = 0
        for name in names:
            bare = name.removeprefix("-")
            for place, character in enumerate(bare, start):
                self._places[character] = self._places.get(character, 0) | 1 << place
            self._spans.append((name, start, len(bare)))
            self._firsts |= 1 << start
            self._lasts |= 1 << (start + len(bare))
            start += len(bare) + 1
        self._anywhere = (1 << start) - 1

    def whole(self, pattern: str) -> list[str]:
        """The names that the pattern matches from end to end, less their dash. Case counts unless none does."""
        for flags in (re.NOFLAG, re.IGNORECASE):
            if starts := self._starts(pattern, flags, self._lasts) & self._firsts:
                self.spend(len(self._spans))
                return [name for name, start, _ in self._spans if starts >> start & 1]
        return []

    def spend(self, steps: int) -> None:
        """Count work against the limit."""
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise RouteError("The knob patterns are too many or too complex. Use fewer, and no repeats within repeats.")

    def _starts(self, pattern: str, flags: re.RegexFlag, ends: int) -> int:
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise RouteError(f"The pattern {quoted(pattern)} is over {MAX_PATTERN_LENGTH} characters. Split it up.")
        self.spend(10 * len(pattern))
        try:
            with warnings.catch_warnings(action="ignore"):
                re.compile(pattern)
                return self._alternatives(deque(_TOKEN.findall(pattern)), flags)(ends)
        except (re.error, OverflowError, RecursionError) as error:
            hint = " For any text write .* rather than *." if "*" in pattern.replace(".*", "") else ""
            raise RouteError(f"{quoted(pattern)} is neither a knob nor a usable pattern: {error}.{hint}") from None

    def _alternatives(self, tokens: deque[str], flags: re.RegexFlag) -> _Starts:
        branches: list[list[_Starts]] = [[]]
        while tokens and (token := tokens.popleft()) != ")":
            if token == "|":
                branches.append([])
                continue
            piece = self._atom(token, tokens, flags)
            if tokens and (repeat := _REPEAT.fullmatch(tokens[0])):
                tokens.popleft()
                piece = self._repeated(piece, *_bounds(repeat))
            branches[-1].append(piece)

        def starts(ends: int) -> int:
            self.spend(sum(map(len, branches)) + len(branches))
            return reduce(or_, (reduce(lambda at, piece: piece(at), reversed(branch), ends) for branch in branches))

        return starts

    def _atom(self, token: str, tokens: deque[str], flags: re.RegexFlag) -> _Starts:
        if token in ("(", "(?:"):
            return self._alternatives(tokens, flags)
        if token in ("(?=", "(?!"):
            ahead = self._alternatives(tokens, flags)(self._anywhere)
            return (ahead if token == "(?=" else ~ahead).__and__
        if token in ("^", "$"):
            return (self._firsts if token == "^" else self._lasts).__and__
        if _UNSUPPORTED.fullmatch(token):
            raise re.error(f"{token} is not supported here")
        matches = re.compile(token, flags).fullmatch
        places = reduce(or_, (bits for character, bits in self._places.items() if matches(character)), 0)
        return lambda ends: ends >> 1 & places

    def _repeated(self, piece: _Starts, least: int, most: int) -> _Starts:
        def starts(ends: int) -> int:
            self.spend(least)
            for _ in range(least):
                ends = piece(ends)
            found = ends
            for _ in range(most - least):
                self.spend(1)
                if not (ends := piece(ends) & ~found):
                    break
                found |= ends
            return found

        return starts


def _bounds(repeat: re.Match[str]) -> tuple[int, int]:
    sign, least, comma, most = repeat.groups()
    if sign:
        return int(sign == "+"), 1 if sign == "?" else _MAX_STEPS
    return int(least or 0), int(most or _MAX_STEPS) if comma else int(least)
