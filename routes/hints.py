"""What a caller expects of single values before any build."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

from routes.errors import RouteError, quoted

Hints = Mapping[str, Mapping[str, float]]


class Hint(NamedTuple):
    """With this value as the only change: the share of the time saved, the loss, and the build time as a multiple.

    `loss_error` is the factor by which the loss may well be off. `odds` is how many times as likely as other values
    this one is to matter at all.
    """

    saving: float | None = None
    loss: float | None = None
    cost: float | None = None
    loss_error: float | None = None
    odds: float | None = None


_RANGES = {
    "saving": (lambda saving: -math.inf < saving < 1, "a share of the time, under 1"),
    "loss": (lambda loss: loss >= 0, "a share of epsilon, 0 or more"),
    "cost": (lambda cost: 0 < cost < math.inf, "a multiple of the default's build time, above 0"),
    "loss_error": (lambda factor: 1 < factor <= 100, "a factor, above 1 and at most 100"),
    "odds": (lambda odds: 0.1 <= odds <= 10, "a factor from 0.1 to 10, so that no value is ruled out"),
}


def read_hints(hints: Hints) -> dict[tuple[str, str], Hint]:
    """Check plain data such as `{"-knob=value": {"saving": 0.1}}`. The values need not be in the space."""
    if not isinstance(hints, Mapping):
        raise RouteError(f"hints must map -name=value to a hint, not be a {type(hints).__name__}.")
    found = {}
    for setting, hint in hints.items():
        name, _, value = str(setting).partition("=")
        if not name.startswith("-") or not value:
            raise RouteError(f"The key {quoted(setting)} in hints must look like -name=value.")
        if not isinstance(hint, Mapping) or not hint.keys() <= _RANGES.keys():
            raise RouteError(f"The hint for {quoted(setting)} must map some of {', '.join(_RANGES)} to numbers.")
        for key, number in hint.items():
            allows, meaning = _RANGES[key]
            if not isinstance(number, Real) or not allows(number):
                raise RouteError(f"The {key} of {quoted(setting)} must be {meaning}, not {quoted(number)}.")
        found[name, value] = Hint(**{key: float(number) for key, number in hint.items()})
    return found
