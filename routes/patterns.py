"""Regular expressions over knob names, within a time limit."""

import math
import re
from collections.abc import Iterable, Mapping

from routes.errors import RouteError, quoted

MAX_PATTERN_LENGTH = 4000
MAX_SECONDS = 0.1  # For one pattern on one name.
_MAX_STEPS = 500_000
_REPEAT = re.compile(r"(\)\s*)?(?:\{(\d+)|\+)")
_TOO_COMPLEX = "The knob patterns are too many or too complex. Use fewer, and no repeats within repeats."


class NameMatcher:
    """Matches patterns against a list of names. All patterns share one limit on the work."""

    def __init__(self, names: Iterable[str], aliases: Mapping[str, str] | None = None) -> None:
        """A name is also matched where its alias is."""
        import regex

        self._compile, self._errors = regex.compile, (regex.error, ValueError, RecursionError, MemoryError)
        self._names, self._steps = list(names), 0
        self._aliases = aliases or {}

    def whole(self, pattern: str) -> list[str]:
        """The names that the pattern matches from end to end, less their dash. Case counts unless none does."""
        if len(pattern) > MAX_PATTERN_LENGTH:
            raise RouteError(f"The pattern {quoted(pattern)} is over {MAX_PATTERN_LENGTH} characters. Split it up.")
        self.spend(len(self._names) + 10 * _unrolled_length(pattern))
        try:
            return self._matching(pattern, 0) or self._matching(pattern, re.IGNORECASE)
        except TimeoutError:
            raise RouteError(_TOO_COMPLEX) from None
        except self._errors as error:
            hint = " For any text write .* rather than *." if "*" in pattern.replace(".*", "") else ""
            raise RouteError(f"{quoted(pattern)} is neither a knob nor a usable pattern: {error}.{hint}") from None

    def _matching(self, pattern: str, flags: int) -> list[str]:
        compiled = self._compile(pattern, flags)

        def matches(name: str) -> bool:
            return bool(compiled.fullmatch(name.removeprefix("-"), concurrent=False, timeout=MAX_SECONDS))

        return [
            name for name in self._names if matches(name) or (name in self._aliases and matches(self._aliases[name]))
        ]

    def spend(self, steps: int) -> None:
        """Count work against the limit."""
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise RouteError(_TOO_COMPLEX)


def _unrolled_length(pattern: str) -> int:
    """An upper bound. `regex` unrolls repeats as it compiles, which its time limit does not cover."""
    repeats = [(bool(group), 1 + int(count or 1)) for group, count in _REPEAT.findall(pattern)]
    flat = len(pattern) + sum(count for of_group, count in repeats if not of_group)
    return flat * math.prod(count for of_group, count in repeats if of_group)
