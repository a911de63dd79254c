"""The one error that bad input raises, and wording that its messages share."""

import difflib
from collections.abc import Iterable

_MAX_QUOTE_LENGTH = 80


class RouteError(ValueError):
    """A knob list, expression, route or result that cannot be used."""


def quoted(text: object) -> str:
    """The user's text, cut short and with control characters made visible."""
    shown = str(text)
    return repr(shown if len(shown) <= _MAX_QUOTE_LENGTH else shown[:_MAX_QUOTE_LENGTH] + "...")


def suggestion(word: str, known: Iterable[str]) -> str:
    """' Did you mean ...?' with the names nearest to `word`, or nothing."""
    by_lower = {name.lower(): name for name in known}
    wanted = word[:_MAX_QUOTE_LENGTH].lower()
    near = difflib.get_close_matches(wanted, by_lower, n=3, cutoff=0.7)
    stem = wanted.strip("-.*")
    if len(stem) > 2:
        near += [name for name in by_lower if stem in name and name not in near]
    return f" Did you mean {' or '.join(by_lower[name] for name in near[:3])}?" if near else ""
